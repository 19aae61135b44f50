"""The gate under real threads, processes and signals."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from gemini_bridge.core.clock import Clock
from tests.support.bridge import wait_until
from tests.support.clocks import SimulatedClock
from tests.support.engine_requests import expect_success, get_bucket
from tests.support.fork_server import run_forked_program
from tests.support.gemini import build_response, encode_frame
from tests.support.upstream import FakeResponse

# With queueing disabled, only the limit decides how many requests reach the upstream.
LIMITS = pytest.mark.parametrize(
    ("limit", "allowed"),
    [({"BRIDGE_RPM": 20}, 20), ({"BRIDGE_MIN_INTERVAL": 600}, 1)],
    ids=["rpm", "interval"],
)


@pytest.fixture
def run_race(environment, redis_url, gemini):
    def run_processes(code, limit):
        # A new key starts with a count of zero.
        gemini.key += "x"
        gemini.received.clear()
        variables = environment(
            GEMINI_API_KEY=gemini.key, REDIS_URL=redis_url, BRIDGE_MAX_WAIT=0, **limit
        )
        finished = run_forked_program(["tests.ratelimit.race_workers:run_workers", code], variables)
        assert finished.returncode == 0, finished.stderr
        return len(gemini.received)

    return run_processes


@pytest.mark.system
@LIMITS
def test_64_threads_in_4_processes_never_exceed_a_limit(run_race, limit, allowed):
    assert run_race("intact", limit) == allowed


@pytest.mark.system
@LIMITS
def test_race_exceeds_the_limit_without_locking(run_race, limit, allowed):
    # The race is nondeterministic, so it gets three runs to exceed the limit.
    assert any(run_race("unlocked", limit) > allowed for _ in range(3))


def test_64_clients_of_4_gunicorn_workers_get_exactly_the_limit(start_bridge, gemini):
    bridge = start_bridge(WEB_CONCURRENCY=4, BRIDGE_RPM=20, BRIDGE_MAX_WAIT=0)
    with ThreadPoolExecutor(64) as client_count:
        statuses = Counter(client_count.map(lambda _: bridge.generate().status_code, range(64)))
    assert (statuses, len(gemini.received)) == ({200: 20, 429: 44}, 20)


def test_killed_workers_slots_expire(start_bridge, make_interface, redis_url, gemini):
    config = "[backends.gemini.limits]\nconcurrency = 1"
    bridge = start_bridge(config, REDIS_URL=redis_url)
    observer = make_interface(config, Clock(), REDIS_URL=redis_url)
    gemini.script.append(FakeResponse(chunks=[encode_frame(build_response("Hi", None)), 60]))
    with ThreadPoolExecutor() as client_count, bridge.stream():
        waiting = client_count.submit(bridge.generate)
        wait_until(lambda: get_bucket(observer).queue)
        [worker] = psutil.Process(bridge.process.pid).children()
        os.kill(worker.pid, signal.SIGKILL)
        assert isinstance(waiting.exception(), requests.ConnectionError)

    leaked = get_bucket(observer)
    assert (len(leaked.running), leaked.minute_requests) == (1, 1)
    survivor = make_interface(config, SimulatedClock(observer.clock.now()), REDIS_URL=redis_url)
    assert 0 < expect_success(survivor, member="desktop").waited <= 15.1
    after = get_bucket(survivor)
    assert (after.running, after.queue, after.minute_requests) == ({}, [], 2)
