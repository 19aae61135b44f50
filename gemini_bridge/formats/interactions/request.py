"""Parse a request to create an interaction for its model, cost bounds and resource names."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import parse_service_tier
from gemini_bridge.core.errors import ApiError, Unsupported
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import CostBounds, RequestMetadata
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.signatures import PLACEHOLDER
from gemini_bridge.formats.gemini.types import ABSENT, ModelName, Name, read_name, to_list
from gemini_bridge.formats.interactions.references import References, find_references
from gemini_bridge.formats.token_estimates import estimate_tokens

# The client headers that are forwarded to Google.
HEADERS = ("Api-Revision",)

_has_other_media = re.compile(rb'"(?:audio|video|document)"').search
_SEARCH_TOOLS = {"google_search", "google_maps"}
# An agent has no limit of its own, so it reserves as much as this many requests with full contexts.
_MAX_AGENT_STEPS = 5


class _GenerationConfig(Struct, gc=False):
    max_output_tokens: int | None = None


class _Tool(Struct, gc=False):
    type: str | None = None


class _Request(Struct, gc=False):
    service_tier: str | None = None
    generation_config: _GenerationConfig | None = None
    tools: Sequence[_Tool] | _Tool | None = None
    model: ModelName | None = None
    agent: "_AgentName | None" = None
    stream: bool | None = None
    background: bool | None = None


class _AgentName(Name):
    pass


class _TextConfig(_GenerationConfig, gc=False, forbid_unknown_fields=True):
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_sequences: list[str] | None = None
    thinking_level: str | None = None
    thinking_summaries: str | None = None
    tool_choice: str | None = None


class _TextTool(_Tool, gc=False, forbid_unknown_fields=True):
    name: str | None = None
    description: Raw = ABSENT
    parameters: Raw = ABSENT


class _TextStep(Struct, gc=False, forbid_unknown_fields=True):
    """A step, or an item of its content."""

    type: str | None = None
    text: Raw = ABSENT
    content: "list[_TextStep] | str | None" = None
    signature: Raw = ABSENT
    summary: "list[_TextStep] | None" = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Raw = ABSENT
    result: "list[_TextStep] | str | None" = None
    is_error: bool | None = None


class _TextRequest(_Request, gc=False, forbid_unknown_fields=True):
    """A request with no field that can hold media or a resource name, so it needs no search."""

    generation_config: _TextConfig | None = None
    tools: list[_TextTool] | None = None
    agent: None = None
    input: list[_TextStep] | str = ""
    system_instruction: str | None = None
    response_format: Raw = ABSENT
    labels: Raw = ABSENT
    store: bool | None = None


def read_request_fields(body: bytes) -> dict[str, Any]:
    """Return the `Request` fields for `body`. Raise a 400 if it is invalid."""
    body, names = json.strip_bom(body), set()

    def record_name(name_type: type[Name], value: object) -> Name:
        names.add(name := read_name(name_type, value))
        return name

    request: _Request
    try:
        request = msgspec.json.decode(body, type=_TextRequest, dec_hook=record_name)
        steps = request.input if isinstance(request.input, list) else ()
        references = References(sum([len(step.signature) - 2 for step in steps if step.signature]))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        request = json.decode_request(
            body, msgspec.json.Decoder(_Request, strict=False, dec_hook=record_name)
        )
        references = find_references(body)
    if len(names) != 1 or not (name := request.agent or request.model):
        raise ApiError(400, "An interaction needs one `model` or one `agent`.")
    return {
        "operation": Operation.INTERACT,
        "model": name.removeprefix("models/"),
        "body": body,
        "metadata": _build_metadata(body, request, references),
        "streamed": bool(request.stream),
        "creates": bool(request.background),
    }


def _build_metadata(body: bytes, request: _Request, references: References) -> RequestMetadata:
    names = references.names
    uris = tuple(names.get("file", ()))
    media_count = references.media_count + len(uris)
    tokens, max_tokens = estimate_tokens(
        body, references.media_bytes, references.signature_bytes, media_count
    )
    has_stored_input = not names.keys().isdisjoint(("cache", "interaction"))
    is_unbounded = has_stored_input or bool(media_count and _has_other_media(body))
    tools = {tool.type for tool in to_list(request.tools)}
    limit = request.generation_config and request.generation_config.max_output_tokens
    limit = 0 if request.agent else min(max(limit or 0, 0), 2**31)
    steps = _MAX_AGENT_STEPS if request.agent else 1
    return RequestMetadata(
        tokens=tokens,
        bounds=CostBounds(
            prompt_tokens=max_tokens,
            has_media=media_count > 0 or has_stored_input,
            unbounded_prompts=int(is_unbounded),
            tool_prompts=steps if request.agent or tools - {"function", *_SEARCH_TOOLS} else 0,
            search_prompts=steps if request.agent or tools & _SEARCH_TOOLS else 0,
            candidates=steps,
            unlimited_candidates=0 if limit else steps,
            output_tokens=limit,
        ),
        service_tier=parse_service_tier(request.service_tier),
        file_uris=uris,
        caches=tuple(names.get("cache", ())),
        stores=tuple(names.get("store", ())),
        interactions=tuple(names.get("interaction", ())),
        environments=tuple(names.get("environment", ())),
        models=tuple(name.removeprefix("models/") for name in names.get("model", ())),
        ownerless=tuple(sorted(names.keys() & {"agent", "credential"})),
    )


def replace_model(body: bytes, model: str) -> bytes:
    """Return `body` with `model` as its model. Raise `Unsupported` for an agent's request."""
    fields = json.decode_request(body, json.FIELDS)
    if bytes(fields.get("agent", b"null")) != b"null":
        raise Unsupported(400, f"The agent's route leads to '{model}', which cannot replace it.")
    return json.encode({**fields, "model": model})


def replace_signatures(body: bytes) -> bytes:
    """Return `body` without thought steps, and with a placeholder signature on each call."""
    request = json.decode_request(body, json.OBJECT)
    steps = request.get("input")
    if not (isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        return body
    request["input"] = [step for step in steps if step.get("type") != "thought"]
    for step in steps:
        if step.get("type") == "function_call":
            step["signature"] = base64.b64encode(PLACEHOLDER.encode()).decode()
    return json.encode(request)
