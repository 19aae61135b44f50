"""Parse and encode server-sent events as bytes, so no character is split or re-encoded."""

import re
from collections.abc import Callable, Iterable, Iterator

from gemini_bridge.core.errors import Interrupted

MAX_FRAME_BYTES = 128 * 2**20
_is_event_name = re.compile(b"event:").match


def encode_frame(payload: bytes) -> bytes:
    return b"data: %b\r\n\r\n" % payload


def transform_payloads(block: bytes, transform: Callable[[bytes], bytes]) -> bytes:
    """Return the frames of `block` with `transform` applied to each payload."""
    return b"".join([encode_frame(transform(payload)) for payload in parse_payloads(block)])


def iter_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup `chunks` into blocks of complete events, and yield each without delay."""
    buffer = bytearray()
    for chunk in chunks:
        if not buffer and chunk.endswith((b"\r\n\r\n", b"\n\n")):
            yield chunk
            continue
        # Search only the new bytes, so that a frame of megabytes costs linear time.
        start = max(len(buffer) - 2, 0)
        buffer += chunk
        blank_line = max(buffer.rfind(b"\n\n", start), buffer.rfind(b"\n\r\n", start))
        if blank_line >= 0:
            end = buffer.index(b"\n", blank_line + 1) + 1
            yield bytes(buffer[:end])
            del buffer[:end]
        elif len(buffer) > MAX_FRAME_BYTES:
            raise Interrupted(502, "The upstream sent a stream frame of more than 128 MB.")
    if buffer.strip():
        yield bytes(buffer.rstrip()) + b"\n\n"


def parse_simple_payloads(block: bytes) -> list[bytes] | None:
    """Return the payloads of `block` if it has only one-line `data: ` events, otherwise `None`."""
    return _parse_uniform_events(block.splitlines(), 2)


def _parse_uniform_events(lines: list[bytes], event_size: int) -> list[bytes] | None:
    """Return the payloads if every `event_size` lines end with a `data: ` line and a blank one."""
    data_lines = lines[event_size - 2 :: event_size]
    results = [line[6:].strip() for line in data_lines if line[:6] == b"data: "]
    has_all_events = len(results) * event_size == len(lines) and all(results)
    return results if has_all_events and not any(lines[event_size - 1 :: event_size]) else None


def parse_payloads(block: bytes) -> list[bytes]:
    """Return the data of each event in `block`.

    Bare JSON between events counts as a payload, because Google sends mid-stream errors that way.
    """
    lines = block.splitlines()
    has_names = block.startswith(b"event:") and all(map(_is_event_name, lines[::3]))
    if (results := _parse_uniform_events(lines, 3 if has_names else 2)) is not None:
        return results
    results = []
    event: list[bytes] = []
    for line in (*lines, b""):
        if not line:
            if payload := b" ".join(event).strip():
                results.append(payload)
            event = []
        elif not line.startswith((b"event:", b":", b"id:", b"retry:")):
            event.append(line.removeprefix(b"data:"))
    return results
