"""Clients on one simulated clock. One runs at a time, and time advances when all sleep.

Each is a greenlet, since switching between threads would take a third of a simulation's time.
"""

import random
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from operator import attrgetter

from greenlet import getcurrent, greenlet

from tests.support.clocks import START_TIME, SimulatedClock

# A simulation that exceeds this many context switches is assumed to be in an endless loop.
_MAX_SWITCHES = 5_000_000


@dataclass(eq=False, slots=True)
class _Sleeper:
    task: greenlet
    until: float
    wake: threading.Event | None = None


class Simulation(SimulatedClock):
    def __init__(self, seed=0):
        super().__init__()
        self._rng = random.Random(seed)
        self._scheduler = getcurrent()
        self._sleepers = []
        self._futures = []

    @property
    def elapsed(self):
        return self.time - START_TIME

    def start(self, function, after=0.0):
        """Return a future for `function()`, which starts `after` seconds into the next `run`."""
        future = Future()

        def run_task():
            try:
                future.set_result(function())
            except Exception as error:  # noqa: BLE001 (`run` raises it)
                future.set_exception(error)

        self._sleepers.append(_Sleeper(greenlet(run_task, self._scheduler), self.time + after))
        self._futures.append(future)
        return future

    start_thread = start

    def step_clock(self, seconds):
        """Step the wall clock by `seconds`, without changing the duration of any sleep."""
        self.time += seconds
        for sleeper in self._sleepers:
            sleeper.until += seconds

    def run(self):
        """Run every started task, and return the results in start order."""
        for _ in range(_MAX_SWITCHES):
            if not self._sleepers:
                break
            self._resume_next()
        assert not self._sleepers, f"tasks are still running after {_MAX_SWITCHES} switches"
        futures, self._futures = self._futures, []
        return [future.result() for future in futures]

    def sleep(self, seconds, wake=None):
        if not self._futures:
            super().sleep(seconds)
            return
        self._sleepers.append(_Sleeper(getcurrent(), self.time + seconds, wake))
        self._scheduler.switch()

    def _resume_next(self):
        if signalled := [each for each in self._sleepers if each.wake and each.wake.is_set()]:
            sleeper = self._rng.choice(signalled)
        else:
            sleeper = min(self._sleepers, key=attrgetter("until"))
            self.time = max(self.time, sleeper.until)
        self._sleepers.remove(sleeper)
        sleeper.task.switch()
