"""A fake Gemini API that rejects the requests that Google is known to reject."""

import base64
import functools
import json
import re

from tests.support.gemini_declarations import (
    InvalidDeclaration,
    check_declarations,
    check_json_schema,
)
from tests.support.upstream import FakeResponse, Upstream

KEY = "upstream-secret-key-0001"
MODELS = [
    "gemini-flash-latest",
    "gemini-3.5-flash",
    "gemini-3-flash-preview",
    "gemini-embedding-001",
]
HELLO = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}

_RPC = "type.googleapis.com/google.rpc."
_STATUS = {
    400: "INVALID_ARGUMENT",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_PLACEHOLDERS = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
_REQUEST_FIELDS = {
    *("contents", "tools", "toolConfig", "safetySettings", "systemInstruction", "generationConfig"),
    *("cachedContent", "model", "continuationToken", "serviceTier", "labels", "store"),
}
RPM_ID = "GenerateRequestsPerMinutePerProjectPerModel-FreeTier"
TPM_ID = "GenerateContentInputTokensPerModelPerMinute-FreeTier"
RPD_ID = "GenerateRequestsPerDayPerProjectPerModel-FreeTier"


def build_error(code, message="This model is currently experiencing high demand.", *details):
    body = {"code": code, "message": message, "status": _STATUS.get(code, "UNAVAILABLE")}
    return FakeResponse({"error": body | ({"details": list(details)} if details else {})}, code)


def build_retry_info(seconds):
    return {"@type": _RPC + "RetryInfo", "retryDelay": f"{seconds}s"}


def build_quota_error(quota_id, value, delay, model="gemini-3.5-flash"):
    violation = {"quotaId": quota_id, "quotaDimensions": {"model": model, "location": "global"}}
    if value:
        violation["quotaValue"] = str(value)
    message = f"You exceeded your current quota.\n* Quota exceeded, limit: {value}, model: {model}"
    failure = {"@type": _RPC + "QuotaFailure", "violations": [violation]}
    return build_error(429, message, failure, build_retry_info(int(delay)))


def build_key_error(key):
    return build_error(
        400,
        "API key not valid. Please pass a valid API key.",
        {"@type": _RPC + "ErrorInfo", "reason": "API_KEY_INVALID", "domain": "googleapis.com"},
        {"@type": _RPC + "DebugInfo", "detail": f"Invalid API key: {key}"},
    )


def build_response(parts, finish="STOP", usage=None):
    """Return a `GenerateContentResponse`. `parts` is a list of parts or a string."""
    parts = [{"text": parts}] if isinstance(parts, str) else parts
    candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
    if finish:
        candidate["finishReason"] = finish
    return {"candidates": [candidate]} | ({"usageMetadata": usage} if usage else {})


def encode_frame(document):
    return b"data: %b\r\n\r\n" % json.dumps(document, ensure_ascii=False).encode()


@functools.cache
def _convert_name(name):
    return re.sub(r"_(\w)", lambda match: match[1].upper(), name)


def to_camel_case(fields):
    return {_convert_name(name): value for name, value in fields.items()}


def to_list(value):
    return value if isinstance(value, list) else [value] if value else []


def list_turns(body):
    """Return each turn of `body` as (role, parts), with camelCase keys."""
    return [
        (turn.get("role") or "user", [to_camel_case(part) for part in to_list(turn.get("parts"))])
        for turn in to_list(body.get("contents"))
    ]


def _find_config_error(name, config):
    """Return Google's error message if the model `name` rejects `config`, otherwise `None`.

    The rules come from Google's model pages and bug reports, independently of the bridge's table.
    """
    thinking = to_camel_case(config.get("thinkingConfig") or {})
    level, budget = (thinking.get("thinkingLevel") or "").upper(), thinking.get("thinkingBudget")
    if config.get("frequencyPenalty") or config.get("presencePenalty"):
        return "Penalty is not enabled for this model"
    output_limit = 1048576 if re.match(r"gemini-(4|helium)", name) else 65536
    if not 0 < int(config.get("maxOutputTokens") or 1) <= output_limit:
        bounds = f"from 1 (inclusive) to {output_limit + 1} (exclusive)"
        return f"The supported range of maxOutputTokens is {bounds}."
    if len(config.get("stopSequences") or ()) > 5:
        return "generation_config.stop_sequences: the number of stop_sequences must not exceed 5."
    if level and budget is not None:
        return "You can only set only one of thinking budget and thinking level."
    if thinking and re.search(r"gemma-3|2\.5-flash-image|-tts", name):
        return "Thinking is not enabled for this model"
    if name.startswith("gemini-2.5"):
        low, high = (128, 32768) if "pro" in name else (512 if "lite" in name else 1, 24576)
        if level:
            return "Thinking level is not supported for this model."
        if budget and budget != -1 and not low <= budget <= high:
            return f"The thinking budget {budget} is invalid. Choose between {low} and {high}."
    if budget == 0 and re.search(r"pro|3\.5-flash-lite|3\.[78]-flash", name):
        return "Budget 0 is invalid. This model only works in thinking mode."
    if budget is not None and name.startswith("gemini-4"):
        return "Thinking budget is not supported for this model."
    unsupported = {
        "XHIGH": r"gemini-3|gemini-4-(?!hydrogen)|banana|gemma",
        "MINIMAL": r"pro|3\.[78]-flash|gemini-4",
        "LOW": r"flash.*image|gemma|banana",
        "MEDIUM": r"flash.*image|gemma|gemini-3-pro",
    }
    if level in unsupported and re.search(unsupported[level], name):
        return f"Thinking level {level} is not supported for this model."
    return None


def list_declarations(body):
    """Return the request's function declarations, with camelCase keys."""
    tools = map(to_camel_case, to_list(body.get("tools")))
    return [
        to_camel_case(each) for tool in tools for each in to_list(tool.get("functionDeclarations"))
    ]


def _find_schema_error(body, config, calling):
    declarations = list_declarations(body)
    try:
        check_declarations(declarations)
        check_json_schema(config.get("responseJsonSchema", {}))
    except InvalidDeclaration as invalid:
        return str(invalid)
    if set(calling.get("allowedFunctionNames", ())) - {each["name"] for each in declarations}:
        return "allowed_function_names should be a subset of the function declaration names."
    return None


class FakeGemini(Upstream):
    """Set `model` to a function that maps a request to the reply's parts or text."""

    request_fields = _REQUEST_FIELDS
    placeholders = _PLACEHOLDERS

    def __init__(self, key=KEY, **options):
        super().__init__(**options)
        self.key = key
        # Valid at this project only.
        self.signature = base64.b64encode(b"\xfb\xff" + self.url.encode()).decode()
        self.reset()

    def reset(self):
        """Restore the initial state, so that tests can share the server."""
        self.received.clear()
        self.script.clear()
        self.model = lambda request: "Hello from Gemini."
        # The usage of each successful generation.
        self.billed = []
        # If set, prompts with more tokens are rejected.
        self.context_limit = None
        # The model that serves each retired name.
        self.rerouted_models = {}
        return self

    def build_default_response(self, request):
        if (key := request.headers.get("x-goog-api-key")) != self.key:
            return build_key_error(key)
        route = re.fullmatch(r"/v1(?:beta)?/models(?:/([\w.-]+)(?::(\w+))?)?", request.path)
        if not route:
            return build_error(404, "Not found.")
        name, action = route.groups()
        if not name:
            return self._list_models(request.query)
        if not name.startswith(("gemini-", "gemma-")):
            return build_error(404, f"models/{name} is not found for API version v1beta.")
        if not action:
            return FakeResponse({"name": f"models/{name}", "inputTokenLimit": 1048576})
        if action == "countTokens":
            return FakeResponse({"totalTokens": self.count_prompt_tokens(request)})
        if action in ("embedContent", "batchEmbedContents"):
            return self._handle_embed(name, request.json)
        return self.handle_generation(request, name, streamed=action == "streamGenerateContent")

    def handle_generation(self, request, name, streamed):
        name = self.rerouted_models.get(name, name)
        body = to_camel_case(request.json)
        config = to_camel_case(body.get("generationConfig") or {})
        if message := self._find_request_error(body) or _find_config_error(name, config):
            return build_error(400, message)
        if (
            self.context_limit
            and (tokens := self.count_prompt_tokens(request)) > self.context_limit
        ):
            return build_error(
                400,
                f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
                f"({self.context_limit}).",
            )
        return self.generate(request, name, streamed=streamed)

    def count_prompt_tokens(self, request):
        return len(request.body) // 4

    def generate(self, request, name, streamed):
        parts = self.model(request)
        parts = [{"text": parts}] if isinstance(parts, str) else [dict(part) for part in parts]
        for first_call in [part for part in parts if "functionCall" in part][:1]:
            first_call["thoughtSignature"] = self.signature
        usage = {
            "promptTokenCount": self.count_prompt_tokens(request),
            "candidatesTokenCount": len(json.dumps(parts)) // 4,
            "thoughtsTokenCount": 3,
        }
        usage["totalTokenCount"] = sum(usage.values())
        usage |= self.get_tier_fields(request)
        self.billed.append(usage)
        metadata = {"modelVersion": name}
        if not streamed:
            return FakeResponse(build_response(parts, usage=usage) | metadata)
        chunks = [
            chunk
            for part in parts
            for chunk in (
                [part | {"text": word} for word in re.findall(r"\S+\s*|\s+", part["text"])]
                if part.get("text")
                else [part]
            )
        ]
        partial_usage = self.get_partial_usage(usage)
        frames = [build_response([chunk], None, partial_usage) for chunk in chunks[:-1]]
        frames.append(build_response(chunks[-1:], usage=usage))
        return FakeResponse(chunks=[encode_frame(each | metadata) for each in frames])

    def get_tier_fields(self, request):
        service_tier = to_camel_case(request.json).get("serviceTier")
        return {"serviceTier": service_tier} if service_tier else {}

    def get_partial_usage(self, usage):
        """Return the `usageMetadata` of a stream's frames before the last."""
        return {"promptTokenCount": usage["promptTokenCount"]}

    def _list_models(self, query):
        start, size = int(query.get("pageToken", 0)), int(query.get("pageSize", 50))
        page = {"models": [{"name": f"models/{name}"} for name in MODELS[start : start + size]]}
        has_more = start + size < len(MODELS)
        return FakeResponse(page | ({"nextPageToken": str(start + size)} if has_more else {}))

    def _handle_embed(self, name, body):
        requests = body.get("requests", [body])
        if any(each.get("model", f"models/{name}") != f"models/{name}" for each in requests):
            return build_error(400, "The model in the request does not match the one in the URL.")
        vectors = [{"values": [len(json.dumps(each["content"])), 0.5]} for each in requests]
        return FakeResponse(
            {"embeddings": vectors} if "requests" in body else {"embedding": vectors[0]}
        )

    def _find_request_error(self, body):
        if unknown := body.keys() - self.request_fields:
            return f'Invalid JSON payload received. Unknown name "{min(unknown)}".'
        config = to_camel_case(body.get("generationConfig") or {})
        calling = to_camel_case(
            to_camel_case(body.get("toolConfig") or {}).get("functionCallingConfig") or {}
        )
        if calling.get("mode") == "ANY" and config.get("responseMimeType") == "application/json":
            return (
                "Forced function calling (ANY mode) with a response mime type: "
                "'application/json' is unsupported"
            )
        if schema_error := _find_schema_error(body, config, calling):
            return schema_error
        history = list_turns(body)
        if not history or not all(parts for _, parts in history):
            return "contents and their parts must not be empty."
        if history[-1][0] == "model":
            return "Requests ending with a model turn are not supported."
        pending_calls, unsigned = 0, False
        if body.get("cachedContent"):  # The cache may end with the calls of the first results.
            pending_calls = sum("functionResponse" in part for part in history[0][1])
        for role, parts in history:
            results = sum("functionResponse" in part for part in parts)
            if role != "model" and results != pending_calls:
                return "The number of function responses must equal that of the function calls."
            if not all(self._is_valid_signature(part.get("thoughtSignature")) for part in parts):
                return "Corrupted thought signature."
            tool_parts = [part for part in parts if part.keys() & {"toolCall", "toolResponse"}]
            if not all(part.get("thoughtSignature") for part in tool_parts):
                return "Tool call part is missing a thought_signature."
            calls = [part for part in parts if "functionCall" in part]
            if role == "model":
                unsigned |= bool(
                    calls and not pending_calls and not calls[0].get("thoughtSignature")
                )
                pending_calls += len(calls)
            else:
                pending_calls, unsigned = 0, unsigned and bool(results)
        return (
            "Function call is missing a thought_signature in functionCall parts."
            if unsigned
            else None
        )

    def _is_valid_signature(self, signature):
        if not signature or signature in self.placeholders:
            return True
        decoded = base64.urlsafe_b64decode(signature + "==")
        return decoded in (
            base64.b64decode(self.signature),
            *(p.encode() for p in self.placeholders),
        )
