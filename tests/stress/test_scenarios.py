"""Short runs of `make stress`. They check behaviour, and only the full runs check speed."""

import sys

import psutil
import pytest

from bench.bodies import MB
from bench.bridge import Bridge
from bench.stress import budgets, caching, faults, live, memory, passthrough, store, streams, vertex
from tests.support.fork_server import fork_program

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="the scenarios read /proc"),
]

TIMEOUT_SECONDS = 30


class ForkedProcess(psutil.Process):
    def poll(self):
        return None if self.is_running() else 0


@pytest.fixture
def fork_bridges(monkeypatch):
    """Skip gunicorn's imports. Pages shared with the fork server lower PSS, but not RSS."""

    def start_process(bridge, command, cwd, log):
        command = ["gunicorn", *command[1:]]
        return ForkedProcess(fork_program(command, bridge.env, log.name, log.name))

    monkeypatch.setattr(Bridge, "_start_process", start_process)


@pytest.mark.usefixtures("fork_bridges")
def test_slow_streams_all_finish_and_the_excess_is_rejected(tmp_path):
    verdict = streams.run(tmp_path, scale=0.03, timeout_seconds=TIMEOUT_SECONDS)
    assert not verdict.misses, str(verdict)


@pytest.mark.parametrize("scenario", [vertex, passthrough, caching, budgets])
@pytest.mark.usefixtures("fork_bridges")
def test_concurrent_clients_get_correct_answers_and_bills(tmp_path, scenario):
    verdict = scenario.run(tmp_path, scale=0, timeout_seconds=TIMEOUT_SECONDS)
    assert not verdict.misses, str(verdict)


@pytest.mark.usefixtures("fork_bridges")
def test_live_sessions_and_requests_run_together(tmp_path):
    verdict = live.run(tmp_path, scale=0.04, max_added_ms=TIMEOUT_SECONDS * 1000)
    assert not verdict.misses, str(verdict)


@pytest.mark.usefixtures("fork_bridges")
def test_faults_and_misbehaving_clients_fail_no_retryable_request_and_leak_nothing(tmp_path):
    verdict = faults.run(tmp_path, scale=0, timeout_seconds=TIMEOUT_SECONDS, idle_seconds=0)
    assert not verdict.misses, str(verdict)


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ("image", 100 * MB),
        ("endless-gzip", 100 * MB),
        ("tiny-parts", 48 * MB),
        ("chat-tiny-schema", 1 * MB),
        ("openai-image", 48 * MB),
    ],
)
def test_large_bodies_cannot_exhaust_a_small_machine(tmp_path, case, size):
    verdict = memory.run(tmp_path, scale=0.5, cases=[case], sizes=[size])
    assert not verdict.misses, str(verdict)


@pytest.mark.parametrize("fault", store.FAULTS)
@pytest.mark.usefixtures("fork_bridges")
def test_failing_store_fails_no_request_and_corrupts_nothing(tmp_path, fault):
    verdict = store.run(tmp_path, scale=0.02, timeout_seconds=TIMEOUT_SECONDS, faults=[fault])
    assert not verdict.misses, str(verdict)
