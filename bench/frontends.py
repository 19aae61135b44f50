"""Translate a Gemini request to each frontend's format, so that benchmarks do equal work."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from bench import bodies
from gemini_bridge.formats.gemini.for_frontends import signature_codec


@dataclass(frozen=True)
class Frontend:
    name: str
    title: str
    # (Gemini request, model, streamed) -> request in the frontend's format
    translate: Callable[[dict, str, bool], dict]
    # Empty for the Gemini frontend, whose path depends on the model.
    fixed_path: str = ""

    def get_path(self, model=bodies.GEMINI, streamed=False):
        return self.fixed_path or bodies.build_path(model, streamed)

    def build_body(self, gemini_body, model=bodies.GEMINI, streamed=False):
        return bodies.encode(self.translate(json.loads(gemini_body), model, streamed))


def _to_chat(request, model, streamed):
    """Translate as OpenAI's SDK would. Only tool calls for a Gemini model carry signatures."""
    messages = [{"role": "system", "content": text} for text in _get_instructions(request)]
    for role, text, calls, results in _iter_turns(request):
        messages += [{"role": "tool", "tool_call_id": id, "content": out} for id, out in results]
        if text:
            messages.append({"role": role, "content": text})
        for call, signature in calls:
            function = {"name": call["name"], "arguments": json.dumps(call["args"])}
            tool_call = {"id": call["id"], "type": "function", "function": function}
            if signature and model == bodies.GEMINI:
                tool_call["extra_content"] = {"google": {"thought_signature": signature}}
            messages[-1].setdefault("tool_calls", []).append(tool_call)
    config = request.get("generationConfig", {})
    return _omit_empty(
        model=model,
        messages=messages,
        tools=[
            {"type": "function", "function": tool}
            for tool in _translate_tools(request, "parameters")
        ],
        temperature=config.get("temperature"),
        max_completion_tokens=config.get("maxOutputTokens"),
        stream=streamed,
        stream_options=streamed and {"include_usage": True},
    )


def _to_messages(request, model, streamed):
    """Translate as Claude Code would: a thinking block before each call holds its signature."""
    messages = []
    for role, text, calls, results in _iter_turns(request):
        blocks = [{"tool_use_id": id, "type": "tool_result", "content": o} for id, o in results]
        blocks += [{"type": "text", "text": text}] if text else []
        for call, signature in calls:
            if signature:
                is_claudes = model == bodies.ANTHROPIC
                encoded = signature_codec.encode_signature(call["id"], signature)
                encoded = signature if is_claudes else encoded
                blocks.append({"type": "thinking", "thinking": "", "signature": encoded})
            identity = {"id": call["id"], "name": call["name"]}
            blocks.append({"type": "tool_use", **identity, "input": call["args"]})
        messages.append({"role": role, "content": blocks})
    system = [{"type": "text", "text": text} for text in _get_instructions(request)]
    if system:
        system[-1]["cache_control"] = {"type": "ephemeral"}
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    return _omit_empty(
        model=model,
        messages=messages,
        system=system,
        tools=_translate_tools(request, "input_schema"),
        max_tokens=request.get("generationConfig", {}).get("maxOutputTokens", 1024),
        stream=streamed,
    )


def _to_responses(request, model, streamed):
    """Translate as Codex would: a reasoning item before each call holds its signature."""

    def build_message(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    items = [build_message("developer", text) for text in _get_instructions(request)]
    for role, text, calls, results in _iter_turns(request):
        items += [{"type": "function_call_output", "call_id": i, "output": o} for i, o in results]
        items += [build_message(role, text)] if text else []
        for call, signature in calls:
            if signature:
                encoded = signature_codec.encode_signature(call["id"], signature)
                encoded = signature if model == bodies.OPENAI else encoded
                item = {"type": "reasoning", "id": f"rs_{call['id']}", "summary": []}
                items.append(item | {"encrypted_content": encoded})
            identity = {"call_id": call["id"], "name": call["name"]}
            items.append(
                {"type": "function_call", **identity, "arguments": json.dumps(call["args"])}
            )
    tools = [
        {"type": "function", "strict": False, **t} for t in _translate_tools(request, "parameters")
    ]
    return {"store": False} | _omit_empty(
        model=model,
        input=items,
        tools=tools,
        include=tools and ["reasoning.encrypted_content"],
        stream=streamed,
    )


def _to_interaction(request, model, streamed):
    """Translate with the full history in `input`, as a stateless client would."""
    steps, names = [], {}
    for role, text, calls, results in _iter_turns(request):
        for id, output in results:
            result = {"name": names[id], "result": [{"type": "text", "text": output}]}
            steps.append({"type": "function_result", "call_id": id, **result})
        if text:
            kind = "model_output" if role == "assistant" else "user_input"
            steps.append({"type": kind, "content": [{"type": "text", "text": text}]})
        for call, signature in calls:
            steps += [{"type": "thought", "signature": signature}] if signature else []
            identity = {"id": call["id"], "name": call["name"]}
            steps.append({"type": "function_call", **identity, "arguments": call["args"]})
            names[call["id"]] = call["name"]
    return _omit_empty(
        model=model,
        input=steps,
        system_instruction="".join(_get_instructions(request)),
        tools=[{"type": "function", **tool} for tool in _translate_tools(request, "parameters")],
        stream=streamed,
    )


def _iter_turns(request):
    """Yield each turn's role, text, (call, signature) pairs and (call id, output) pairs."""
    for content in request["contents"]:
        parts = content["parts"]
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        yield (
            "assistant" if content["role"] == "model" else "user",
            "".join(part.get("text", "") for part in parts),
            [(p["functionCall"], p.get("thoughtSignature")) for p in parts if "functionCall" in p],
            [(result["id"], result["response"]["output"]) for result in results],
        )


def _get_instructions(request):
    return [part["text"] for part in request.get("systemInstruction", {}).get("parts", ())]


def _translate_tools(request, schema_field):
    return [
        {
            "name": f["name"],
            "description": f["description"],
            schema_field: f["parametersJsonSchema"],
        }
        for tool in request.get("tools", ())
        for f in tool["functionDeclarations"]
    ]


def _omit_empty(**fields):
    return {name: value for name, value in fields.items() if value}


GEMINI = Frontend("gemini", "Gemini", lambda request, model, streamed: request)
CHAT = Frontend("chat", "Chat completions", _to_chat, bodies.CHAT_PATH)
MESSAGES = Frontend("messages", "Messages", _to_messages, "/v1/messages")
RESPONSES = Frontend("responses", "Responses", _to_responses, "/v1/responses")
INTERACTIONS = Frontend("interactions", "Interactions", _to_interaction, "/v1beta/interactions")
ALL = (GEMINI, CHAT, MESSAGES, RESPONSES, INTERACTIONS)
