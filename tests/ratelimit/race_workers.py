"""Four processes of 16 threads each send one call at the same moment.

With the argument `unlocked`, the locking is first cut out of the stores' real source.
"""

import contextlib
import inspect
import multiprocessing
import sys
import threading
import time

from gemini_bridge import GeminiInterface
from gemini_bridge.config import load_settings
from gemini_bridge.core.clock import Clock
from gemini_bridge.store import redis_scripts, sqlite
from tests.support.engine_requests import get_outcome

PROCESSES, THREADS = 4, 16


class SlowClock(Clock):
    """A clock whose `now` sleeps, to widen any race between the gate's check and its write."""

    def now(self):
        time.sleep(0.003)
        return super().now()


def patch_source(module, old, new):
    source = inspect.getsource(module)
    assert source.count(old) == 1, f"{old!r} is no longer in {module.__name__}"
    exec(source.replace(old, new), module.__dict__)


def remove_locking():
    patch_source(sqlite, '"BEGIN", "BEGIN IMMEDIATE"', '"BEGIN", ""')
    sys.modules["gemini_bridge.store"].SqliteStore = sqlite.SqliteStore
    patch_source(redis_scripts, "~= ARGV[2 + i] then\n    return", "== nil then\n    return")


def run_worker(start):
    with contextlib.closing(GeminiInterface(settings=load_settings(), clock=SlowClock())) as worker:

        def send_request():
            start.wait()
            get_outcome(worker)

        worker.engine.stores[0].read(["open"])
        threads = [threading.Thread(target=send_request) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def run_workers():
    # Initializing a new store also needs the lock, and is not the race under test.
    with contextlib.closing(GeminiInterface(settings=load_settings())) as first:
        first.engine.stores[0].read(["open"])
    if sys.argv[1] == "unlocked":
        remove_locking()
    forking = multiprocessing.get_context("fork")
    start = forking.Barrier(PROCESSES * THREADS)
    processes = [forking.Process(target=run_worker, args=(start,)) for _ in range(PROCESSES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
