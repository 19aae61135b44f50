"""Prepare a Gemini reply for being stored and replayed."""

from gemini_bridge.core.context import Attempt, generate_id
from gemini_bridge.formats import json, sse
from gemini_bridge.formats.gemini.finish_reasons import CONTINUATION
from gemini_bridge.formats.gemini.for_frontends.event_writer import is_answer
from gemini_bridge.formats.gemini.replies import ReplyReader
from gemini_bridge.formats.gemini.types import to_list

_CALL_FIELD = b'"functionCall"'


def has_final_answer(blocks: list[bytes], is_stream: bool) -> bool:
    """Return whether the reply is neither empty, which clients retry, nor to be continued."""
    payloads = sse.parse_payloads(b"".join(blocks)) if is_stream else blocks
    reader = ReplyReader(Attempt())
    candidates = [candidate for payload in payloads for candidate in reader.read_payload(payload)]
    has_answer = any(is_answer(part) for candidate in candidates for part in candidate.parts)
    return has_answer and CONTINUATION not in reader.finish_reasons.values()


def add_call_ids(payload: bytes) -> bytes:
    """Return `payload` with an id in each function call.

    Otherwise a frontend generates a new id at each replay, and the client's next request differs.
    """
    if _CALL_FIELD not in payload:
        return payload
    response = json.decode_reply(payload, json.OBJECT)
    for candidate in response.get("candidates") or ():
        for part in to_list((candidate.get("content") or {}).get("parts")):
            if (call := part.get("functionCall")) and not call.get("id"):
                call["id"] = f"call_{generate_id()}"
    return json.encode(response)


def add_stream_call_ids(block: bytes) -> bytes:
    if _CALL_FIELD not in block:
        return block
    return sse.transform_payloads(block, add_call_ids)
