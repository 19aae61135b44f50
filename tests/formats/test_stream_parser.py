"""Any chunking of a Gemini stream yields the same frames and the same final error or success."""

import itertools
import json
import random

import pytest

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError
from gemini_bridge.formats import sse
from gemini_bridge.formats.gemini.replies import ReplyReader
from tests.support.gemini import build_error, build_response, encode_frame

EDGE_CASE_TEXTS = [
    "é",
    "😀",
    "\u2028",
    "\u0085",
    "\n\n",
    "\r\n\r\n",
    "data: ",
    '"error"',
    "finishReason",
    "x" * 300,
]


def generate_stream(rng):
    count = rng.randint(1, 12)
    documents = [
        build_response(
            "".join(rng.choices(EDGE_CASE_TEXTS, k=4)),
            "STOP" if n == count else None,
            {"promptTokenCount": n},
        )
        for n in range(1, count + 1)
    ]
    newline = rng.choice([b"\n", b"\r\n"])
    noise = [b"", b"", b"", newline, b": ping" + newline * 2, b"event: message" + newline]
    frames = [rng.choice(noise) + encode_frame(each).rstrip() + newline * 2 for each in documents]
    return documents, frames


def split_randomly(data, rng):
    offsets = sorted(rng.choices(range(len(data)), k=rng.choice([0, 3, 40, len(data)])))
    return [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


def parse_stream(chunks, attempt=None):
    """Return the documents parsed from `chunks`, and the error that ended the stream, if any."""
    output, failure = [], None
    try:
        output.extend(ReplyReader(attempt or Attempt()).relay_stream(chunks))
    except ApiError as raised:
        failure = raised
    assert all(block.endswith((b"\n\n", b"\r\n\r\n")) for block in output)
    lines = [line for line in b"".join(output).splitlines() if line]
    assert all(line.startswith(b"data: ") for line in lines)
    return [json.loads(line[6:]) for line in lines], failure


def test_any_chunking_gives_the_same_frames():
    rng = random.Random(1)
    for _ in range(300):
        documents, frames = generate_stream(rng)
        data, attempt = b"".join(frames), Attempt()
        data = rng.choice([data, data.rstrip(), data + b"data: [DONE]\n\n"])
        assert parse_stream(split_randomly(data, rng), attempt) == (documents, None)
        usage = attempt.usage
        assert usage.prompt == len(documents)


def test_stream_truncated_at_any_offset_fails():
    rng = random.Random(2)
    for _ in range(300):
        documents, frames = generate_stream(rng)
        data = b"".join(frames).rstrip()
        seen, failure = parse_stream(split_randomly(data[: rng.randrange(1, len(data))], rng))
        assert failure.code == 502
        assert seen == documents[: len(seen)]


def test_an_error_surfaces_after_the_frames_before_it():
    rng = random.Random(3)
    problem = build_error(429, "Slow down.").body
    for _ in range(100):
        documents, frames = generate_stream(rng)
        finish_reason = rng.choice([encode_frame(problem), json.dumps(problem, indent=2).encode()])
        seen, failure = parse_stream(split_randomly(b"".join(frames) + finish_reason, rng))
        assert (seen, failure.code, failure.message) == (documents, 429, "Slow down.")


def test_every_candidate_must_finish():
    two_candidates = {"candidates": [{"index": 0, "finishReason": "STOP"}, {"index": 1}]}
    assert parse_stream([encode_frame(two_candidates)])[1].code == 502
    assert (
        parse_stream(
            [
                encode_frame(two_candidates),
                encode_frame({"candidates": [{"index": 1, "finishReason": "STOP"}]}),
            ]
        )[1]
        is None
    )


def test_large_frame_passes_and_an_unbounded_frame_is_rejected(monkeypatch):
    large = build_response("x" * 8_000_000)
    data = encode_frame(large)
    chunks = [data[at : at + 1000] for at in range(0, len(data), 1000)]
    assert parse_stream(chunks) == ([large], None)
    monkeypatch.setattr(sse, "MAX_FRAME_BYTES", 2**20)
    with pytest.raises(ApiError, match="frame of more than"):
        list(sse.iter_blocks(chunks))


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_payloads_do_not_depend_on_the_other_events_in_a_block(line_end):
    payloads_by_event = {
        b"data: 1": [b"1"],
        b"data:  2 ": [b"2"],
        b"data: ": [],
        b": comment": [],
        b"event: a\ndata: 3": [b"3"],
        b"event: a\ndata:4": [b"4"],
        b"event: ping\ndata: ": [],
        b"event: ping": [],
        b"data: 5\ndata: 6": [b"5  6"],
        b'{"error":\n7}': [b'{"error": 7}'],
    }
    for events in itertools.product(payloads_by_event, repeat=3):
        block = b"".join(event + b"\n\n" for event in events).replace(b"\n", line_end)
        expected = [payload for event in events for payload in payloads_by_event[event]]
        assert sse.parse_payloads(block) == expected, block
