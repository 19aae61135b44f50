"""Encode a frontend's translated request, and compute its metadata."""

from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from gemini_bridge.core.context import Tier, parse_service_tier
from gemini_bridge.core.errors import BadParameter
from gemini_bridge.core.request import RequestMetadata
from gemini_bridge.core.usage import Usage
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini import thinking
from gemini_bridge.formats.gemini.for_frontends.turns import CallPart
from gemini_bridge.formats.gemini.metadata import read_metadata

_OUTPUT_FORMAT = ("responseMimeType", "responseJsonSchema")


class GeminiRequest(NamedTuple):
    body: bytes
    metadata: RequestMetadata
    # The model's latest turn called a function, so this request contains its result.
    follows_tool_call: bool = False


def write_request(fields: dict[str, Any]) -> GeminiRequest:
    """Encode `fields`, whose `contents` are `Turn`s. The metadata is read without their text."""
    if "toolConfig" in fields and "generationConfig" in fields:
        fields = _drop_unused_output_format(fields)
    if tools := fields.get("tools"):
        # In this order, a Gemini backend finds the tools without scanning the history.
        fields = {"tools": tools, "contents": fields["contents"]} | fields
    body = json.encode(fields)
    model_turns = (turn for turn in reversed(fields["contents"]) if turn.role == "model")
    follows_tool_call = any(type(turn.parts[-1]) is CallPart for turn in islice(model_turns, 1))
    other_parts, signatures = [], []
    for part in chain.from_iterable(map(attrgetter("parts"), fields["contents"])):
        if (part_type := type(part)) is CallPart:
            if part.thoughtSignature:
                signatures.append(part.thoughtSignature)
        # Frontends put no resource names or media in text, calls or results.
        elif part_type is dict and "text" not in part:
            other_parts.append(part)
    if any("inlineData" in part for part in other_parts):  # Too large to copy.
        return GeminiRequest(body, read_metadata(body), follows_tool_call)
    built_in_tools = [tool for tool in tools or () if "functionDeclarations" not in tool]
    abridged = json.encode(fields | {"contents": {"parts": other_parts}, "tools": built_in_tools})
    return GeminiRequest(body, read_metadata(abridged, body, signatures), follows_tool_call)


def _drop_unused_output_format(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` without JSON output settings if the mode is `ANY`: Google rejects both."""
    if fields["toolConfig"].get("functionCallingConfig", {}).get("mode") != "ANY":
        return fields
    config = fields["generationConfig"]
    remaining = {name: value for name, value in config.items() if name not in _OUTPUT_FORMAT}
    return fields | {"generationConfig": remaining}


_TIERS: dict[str, Tier] = {
    # `auto` and `scale` use prepaid capacity where there is any, which Gemini does not sell.
    **dict.fromkeys(("auto", "default", "scale", "standard", "standard_only"), ""),
    "flex": "flex",
    **dict.fromkeys(("priority", "fast", "ultrafast"), "priority"),
}


def translate_service_tier(service_tier: str | None) -> dict[str, Any]:
    """Return the Gemini request fields for `service_tier`. The standard tier needs none."""
    tier = _TIERS.get(service_tier or "auto")
    if tier is None:
        raise BadParameter("service_tier", f"must be one of: {', '.join(_TIERS)}.")
    return {"serviceTier": tier} if tier else {}


def report_service_tier(usage: Usage) -> dict[str, Any]:
    """Return OpenAI's response field for the tier that served the request, if it was reported."""
    return {"service_tier": parse_service_tier(usage.tier) or "default"} if usage.tier else {}


def translate_effort(effort: str | None, path: str) -> dict[str, Any]:
    """Return the model-independent `thinkingConfig` for `effort`. Errors name `path`."""
    if not effort:
        return {}
    if not (known := thinking.parse_effort(effort)):
        raise BadParameter(path, f"must be one of: {', '.join(thinking.BUDGETS)}.")
    return thinking.build_thinking_config(known)


def translate_response_format(
    format_type: str, schema: dict[str, Any] | None, description: str | None, path: str
) -> dict[str, Any]:
    """Return the output fields for OpenAI's `format_type`: text, json_object or json_schema."""
    if format_type != "json_schema":
        return {} if format_type == "text" else {"responseMimeType": "application/json"}
    if schema is None:
        raise BadParameter(path, "is missing.")
    if description not in (None, existing := schema.get("description")):
        schema = schema | {"description": f"{description}\n{existing or ''}".strip()}
    return {"responseMimeType": "application/json", "responseJsonSchema": schema}


def drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
