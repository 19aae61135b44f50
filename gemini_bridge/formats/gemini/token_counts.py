"""The request and the reply with which the bridge measures a prompt by `countTokens`."""

from collections.abc import Mapping
from typing import Any

from gemini_bridge.formats import json


def build_count_body(generation: Mapping[str, Any], model: str) -> bytes:
    """Return the `countTokens` body for the fields of the request `generation`."""
    return json.encode({"generateContentRequest": {**generation, "model": f"models/{model}"}})


def parse_token_count(reply_body: bytes) -> int | None:
    """Return `totalTokens`, or `None` if it is missing or is not an integer."""
    token_count = json.decode_reply(reply_body, json.OBJECT).get("totalTokens")
    return token_count if type(token_count) is int else None
