"""Thought signatures, which are opaque to clients and valid only at their origin."""

import base64
import binascii
import re
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.types import to_list

# Google's documented value for a function call without a real signature.
PLACEHOLDER = "skip_thought_signature_validator"
# The prefix of a signature that encodes another vendor's state. It consists of complete base64
# groups of letters, so it is the same in the standard and URL-safe alphabets that SDKs mix.
FOREIGN_PREFIX = base64.b64encode(b"x-bridge:").decode()

_FIELDS = ("thoughtSignature", "thought_signature")
_SERVER_TOOL_FIELDS = frozenset(("toolCall", "tool_call", "toolResponse", "tool_response"))


def _drop_server_tool_parts(contents: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `contents` without `toolCall` and `toolResponse` parts, or turns with no others."""
    remaining_contents = []
    for content in contents:
        parts = to_list(content.get("parts"))
        remaining_parts = [part for part in parts if _SERVER_TOOL_FIELDS.isdisjoint(part)]
        if len(remaining_parts) == len(parts):
            remaining_contents.append(content)
        elif remaining_parts:
            remaining_contents.append(content | {"parts": remaining_parts})
    return remaining_contents


def replace_signatures(body: bytes, *, only_foreign: bool) -> bytes:
    """Return `body` without its signatures, and with `PLACEHOLDER` on the affected calls."""
    request = json.decode_request(body, json.OBJECT)
    wrapped = request.get("generateContentRequest") or request.get("generate_content_request")
    generation = wrapped or request
    if not only_foreign and generation.get("contents"):
        # The signature of such a part contains the tool's result, and has no placeholder.
        generation["contents"] = _drop_server_tool_parts(to_list(generation["contents"]))
    for content in to_list(generation.get("contents")):
        for part in to_list(content.get("parts")):
            signature = part.get(_FIELDS[0]) or part.get(_FIELDS[1])
            if only_foreign and not str(signature).startswith(FOREIGN_PREFIX):
                continue
            for name in _FIELDS:
                part.pop(name, None)
            if part.get("functionCall") or part.get("function_call"):
                part[_FIELDS[0]] = PLACEHOLDER
    return json.encode(request)


T = TypeVar("T")
_VERSION = "v001"


class SignatureCodec:
    """Encodes a vendor's reasoning state as a signature that only the same `origin` decodes.

    Vendors require the state with a tool result, and Gemini's clients always return signatures. The
    bridge therefore stores nothing, and any worker can serve the next turn.
    """

    def __init__(self, origin: str) -> None:
        self._prefix = f"{FOREIGN_PREFIX}{_VERSION}{zlib.crc32(origin.encode()):08x}"
        self._has_prefix = re.compile(b'"' + self._prefix.encode()).match

    def encode_state(self, state: Any) -> str:
        # Groups of four hex digits are valid in both base64 alphabets.
        data = json.encode(state)
        return self._prefix + (data + b" " * (len(data) % 2)).hex()

    def decode_state(self, signature: Raw, decoder: msgspec.json.Decoder[T]) -> T | None:
        if not self._has_prefix(signature):
            return None
        try:
            return decoder.decode(
                binascii.unhexlify(memoryview(signature)[len(self._prefix) + 1 : -1])
            )
        except (ValueError, RecursionError):
            return None
