"""A worker returns freed memory to the system after a peak, and periodically while it is busy."""

from types import SimpleNamespace

import pytest

from gemini_bridge.server import runtime
from tests.support.bridge import wait_until
from tests.support.clocks import SimulatedClock

INTERVAL = runtime.RELEASE_INTERVAL_SECONDS


@pytest.fixture
def clock(monkeypatch):
    clock = SimulatedClock(0.0)
    monkeypatch.setattr(runtime, "time", SimpleNamespace(monotonic=clock.now))
    return clock


def test_memory_is_released_once_per_interval(clock):
    release_times = []
    pool = runtime.ElasticPool(1, lambda: release_times.append(clock.now()))
    for _ in range(7):
        clock.sleep(INTERVAL / 3)
        pool.release_memory_if_due()
    assert release_times == [INTERVAL, 2 * INTERVAL]


def test_a_release_after_a_peak_restarts_the_interval(clock, monkeypatch):
    monkeypatch.setattr(runtime, "IDLE_SECONDS", 0.01)
    release_times = []
    pool = runtime.ElasticPool(1, lambda: release_times.append(clock.now()))
    pool.submit(clock.sleep, INTERVAL / 3)
    wait_until(lambda: release_times)
    for _ in range(3):
        clock.sleep(INTERVAL / 3)
        pool.release_memory_if_due()
    assert release_times == [INTERVAL / 3, INTERVAL * 4 / 3]
