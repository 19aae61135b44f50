"""Request bodies, from a one-line prompt to a coding agent's long history."""

import base64
import json
import random

KB, MB = 1000, 1000**2

# The model name selects the backend.
GEMINI, OPENAI, ANTHROPIC = "gemini-3.5-flash", "local-model", "claude-sonnet-4-5"
CHAT_PATH = "/v1/chat/completions"

_NOUNS = ["request", "queue", "window", "limit", "reply", "token", "route", "store", "path", "name"]
_TOOLS = [f"{verb}_{noun}" for verb in ("read", "edit", "search") for noun in _NOUNS[:5]]


def encode(document):
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def build_path(model=GEMINI, streamed=False):
    action = "streamGenerateContent?alt=sse" if streamed else "generateContent"
    return f"/v1beta/models/{model}:{action}"


def build_prompt(text="Say hello in one short sentence.", *extra_parts):
    return encode({"contents": [{"role": "user", "parts": [{"text": text}, *extra_parts]}]})


def build_chat(content="Say hello in one short sentence.", **fields):
    """Return a body for the chat completions frontend."""
    return encode({"model": GEMINI, "messages": [{"role": "user", "content": content}], **fields})


def generate_base64(size):
    """Return about `size` characters of base64. They repeat after 1 MB, to be quick to build."""
    block = base64.b64encode(random.Random(size).randbytes(min(size, 2**20) * 3 // 4)).decode()
    return block if size <= 2**20 else (block * (size // 2**20 + 1))[: size // 4 * 4]


def build_image(size, text="Describe this."):
    return build_prompt(
        text, {"inlineData": {"mimeType": "image/png", "data": generate_base64(size)}}
    )


def build_history(size):
    """Return an agent's request of at least `size` bytes, with 15 tools and signed tool calls."""
    rng = random.Random(0)

    def generate_prose(word_count):
        return " ".join(rng.choices([*_NOUNS, "the", "a", "of", "is", "then"], k=word_count)) + "."

    def generate_code(line_count):
        line = '    {0}_{1} = {2}.get("{3}", {{}})  # the {1} → its {0}\n'
        return "".join(line.format(*rng.sample(_NOUNS, 4)) for _ in range(line_count))

    def build_tool(name):
        properties = {
            "file_path": {"type": "string", "description": generate_prose(25)},
            "limit": {"type": "integer", "minimum": 1, "description": generate_prose(15)},
            "mode": {"type": "string", "enum": _NOUNS[:4], "description": generate_prose(10)},
            "ignore": {
                "type": "array",
                "items": {"type": "string"},
                "description": generate_prose(15),
            },
        }
        schema = {"type": "object", "properties": properties, "required": ["file_path"]}
        return {"name": name, "description": generate_prose(80), "parametersJsonSchema": schema}

    def build_tool_turns(number):
        """Return a model turn with one or two tool calls, and a user turn with their results."""
        calls, results = [], []
        for index in range(rng.choice((1, 1, 1, 2))):
            identity = {"id": f"call_{number}_{index}", "name": rng.choice(_TOOLS)}
            arguments = {"file_path": f"src/{rng.choice(_NOUNS)}.py", "limit": rng.randint(1, 400)}
            output = generate_code(rng.choice((2, 5, 20, 40, 150)))
            calls.append({"functionCall": identity | {"args": arguments}})
            results.append({"functionResponse": identity | {"response": {"output": output}}})
        calls[0]["thoughtSignature"] = base64.b64encode(rng.randbytes(300)).decode()
        return [
            {"role": "model", "parts": [{"text": generate_prose(20)}, *calls]},
            {"role": "user", "parts": results},
        ]

    contents = [{"role": "user", "parts": [{"text": generate_prose(60)}]}]
    request = {
        "contents": contents,
        "systemInstruction": {"parts": [{"text": generate_prose(3000)}]},
        "tools": [{"functionDeclarations": [build_tool(name) for name in _TOOLS]}],
        "generationConfig": {"temperature": 1, "maxOutputTokens": 8192},
    }
    current_size = len(encode(request))
    while current_size < size:
        turns = build_tool_turns(len(contents))
        if rng.random() < 0.1:
            turns += [
                {"role": role, "parts": [{"text": generate_prose(50)}]}
                for role in ("model", "user")
            ]
        contents += turns
        current_size += len(encode(turns))
    return encode(request)
