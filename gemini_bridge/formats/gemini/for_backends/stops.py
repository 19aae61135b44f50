"""Apply stop sequences in the bridge, for a backend that does not support them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gemini_bridge.formats import json, sse
from gemini_bridge.formats.gemini.finish_reasons import STOP
from gemini_bridge.formats.gemini.for_backends.request import build_unsupported_error
from gemini_bridge.formats.gemini.types import to_list

_MAX_SEQUENCES, _MAX_SEQUENCE_LENGTH = 16, 1000


class StopSequenceMatcher:
    def __init__(self, sequences: Sequence[str]) -> None:
        self.has_matched = False
        self.buffered_text = ""
        self._sequences = sequences
        self._overlap = max(map(len, sequences)) - 1
        if len(sequences) > _MAX_SEQUENCES or self._overlap >= _MAX_SEQUENCE_LENGTH:
            raise build_unsupported_error(
                f"over {_MAX_SEQUENCES} `stopSequences`, "
                f"or one of over {_MAX_SEQUENCE_LENGTH} characters"
            )

    def filter_text(self, text: str) -> str:
        """Return the part of `text` that can be sent, buffering a possible stop sequence prefix."""
        if self.has_matched:
            return ""
        text = self.buffered_text + text
        # The sequence that ends first applies, regardless of chunk boundaries.
        spans = [(i + len(stop), i) for stop in self._sequences if (i := text.find(stop)) >= 0]
        self.has_matched = bool(spans)
        end = min(spans)[1] if spans else max(len(text) - self._overlap, 0)
        self.buffered_text = "" if spans else text[end:]
        return text[:end]


class StopSequenceFilter:
    """Filters one reply. Raises `UnsupportedFeature` if `sequences` exceeds the limits."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self._stops_by_index = defaultdict(
            lambda: StopSequenceMatcher(sequences), {0: StopSequenceMatcher(sequences)}
        )

    def filter_frames(self, block: bytes) -> bytes:
        return sse.transform_payloads(block, lambda each: self.filter_response(each, streamed=True))

    def filter_response(self, payload: bytes, *, streamed: bool = False) -> bytes:
        response = json.decode_reply(payload, json.OBJECT)
        for position, candidate in enumerate(response.get("candidates") or ()):
            matcher = self._stops_by_index[candidate.get("index") or position]
            is_final = not streamed or bool(candidate.get("finishReason"))
            content = candidate.get("content") or {"role": "model"}
            parts = _filter_parts(to_list(content.get("parts")), matcher, is_final)
            candidate["content"] = content | {"parts": parts}
            if is_final and matcher.has_matched:
                candidate["finishReason"] = STOP
        return json.encode(response)


def _filter_parts(parts: Sequence[Any], matcher: StopSequenceMatcher, is_final: bool) -> list[Any]:
    filtered = []

    def flush_buffer() -> None:
        if matcher.buffered_text:
            filtered.append({"text": matcher.buffered_text})
            matcher.buffered_text = ""

    for part in parts:
        if matcher.has_matched:
            break
        if isinstance(part.get("text"), str) and not part.get("thought"):
            part["text"] = matcher.filter_text(part["text"])
        elif not part.get("thought"):
            flush_buffer()
        filtered.append(part)
    if is_final:
        flush_buffer()
    return filtered
