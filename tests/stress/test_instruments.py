"""The measurement tools must detect a faulty gateway, such as the bare relay."""

import sys

import pytest

from bench import bodies, reply_parsers
from bench.speed import load
from bench.speed.gateways import GATEWAYS
from bench.speed.workloads import Workload
from bench.stress import client, soak
from bench.stress.verdict import Verdict
from bench.upstream import Upstream, build_plan
from tests.support.bridge import require_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tools read /proc")


@pytest.fixture
def upstream(tmp_path):
    with Upstream(tmp_path) as server:
        yield server


@pytest.fixture
def relay(tmp_path, upstream):
    with GATEWAYS["floor"].start(tmp_path, upstream, None) as server:
        server.headers = {}
        yield server


def test_client_distinguishes_answers_errors_and_invalid_answers(relay):
    expected = {
        ("ok", False): client.ANSWERED,
        ("ok", True): client.ANSWERED,
        ("503", True): client.REJECTED,
        ("page200", False): client.FAILED_LATE,
        ("cut", True): client.FAILED_LATE,
        ("stop", True): client.FALSE_ANSWER,
    }
    found = {
        (step, streamed): client.send_request(
            relay,
            bodies.build_path(streamed=streamed),
            bodies.build_prompt(build_plan("A", step)),
            "A",
        ).kind
        for step, streamed in expected
    }
    assert found == expected


def test_one_invalid_reply_under_load_invalidates_the_rate(relay, upstream):
    require_program("wrk")
    # The first two attempts are the check before wrk starts.
    body = bodies.build_prompt(build_plan("A", "ok", "ok", "stop", "ok"))
    workload = Workload(
        "row", "Row", make_body=lambda: body, expected_text="finishReason", connections=2
    )
    with pytest.raises(load.UnexpectedReply, match=r"^1 wrong and 0 broken"):
        load.prepare_rate(relay, upstream, workload, workload.path, {}, seconds=1, warm_up=1)()


_ERROR = b'{"error":{"message":"Down."}}'


@pytest.mark.parametrize(
    ("path", "reply", "is_noticed"),
    [
        (bodies.build_path(streamed=True), _ERROR, True),
        (bodies.build_path(streamed=True), b"data: " + _ERROR, False),
        ("/v1/chat/completions", b"data: " + _ERROR, True),
        ("/v1/chat/completions", _ERROR, False),
        ("/v1/messages", b"event: error\ndata: " + _ERROR, True),
        ("/v1/messages", b"data: " + _ERROR, False),
        ("/v1/responses", b'data: {"type":"response.failed"}', True),
        ("/v1/responses", _ERROR, False),
        ("/v1beta/interactions", b"event: error\ndata: " + _ERROR, False),
    ],
)
def test_stream_error_counts_only_in_the_form_that_its_client_detects(path, reply, is_noticed):
    assert reply_parsers.extract_text(path, b'{"stream":true}', reply) == (
        None if is_noticed else ""
    )


@pytest.mark.parametrize("phase", range(6))
@pytest.mark.parametrize("cycle_mb", [0, 4])
def test_soak_test_distinguishes_warmup_and_cycles_from_a_leak(phase, cycle_mb):
    stable = [100 + 3 * min(minute, 8) + cycle_mb * ((minute + phase) % 6) for minute in range(30)]
    warming, leaking = Verdict(), Verdict()
    soak.check_memory(warming, stable)
    soak.check_memory(leaking, [size + minute / 2 for minute, size in enumerate(stable)])
    assert (len(warming.misses), len(leaking.misses)) == (0, 1)
