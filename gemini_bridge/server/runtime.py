"""A worker's runtime: its shrinking thread pool, thread scheduling and memory allocator."""

import contextlib
import ctypes
import gc
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

IDLE_SECONDS = 10.0
# Under steady traffic, freed but unreturned memory grows by a quarter in about six minutes.
RELEASE_INTERVAL_SECONDS = 15.0
_SWITCH_SECONDS_PER_THREAD = 0.0001
# The minimum is CPython's default.
_MIN_SWITCH_SECONDS, _MAX_SWITCH_SECONDS = 0.005, 0.05


def enable_batch_scheduling() -> None:
    """Set SCHED_BATCH on Linux, so that a waking thread does not preempt the GIL's holder.

    Hundreds that wake at once would otherwise starve it for seconds. New threads inherit this.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _scale_switch_interval(thread_count: int) -> None:
    """Set the GIL's switch interval in proportion to `thread_count`.

    Each thread that waits for the GIL wakes once per interval. When hundreds of streams end at
    once, those wakeups take more CPU time at the default interval than the streams do.
    """
    seconds = thread_count * _SWITCH_SECONDS_PER_THREAD
    sys.setswitchinterval(min(max(seconds, _MIN_SWITCH_SECONDS), _MAX_SWITCH_SECONDS))


class ElasticPool(Executor):
    """A thread pool that, unlike `ThreadPoolExecutor`, ends threads after `IDLE_SECONDS`.

    It calls `release_memory` after a peak in its thread count, and from `release_memory_if_due`.
    """

    def __init__(self, max_threads: int, release_memory: Callable[[], None]) -> None:
        self._max_threads = max_threads
        self._release_memory = release_memory
        self._next_release_at = time.monotonic() + RELEASE_INTERVAL_SECONDS
        self._peak_count = 0
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = 0
        # Jobs that are running or queued.
        self.load = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self.load += 1
            self._jobs.put((future, lambda: fn(*args, **kwargs)))
            if self._thread_count < min(self.load, self._max_threads):
                threading.Thread(target=self._run_worker_loop, daemon=True).start()
                self._thread_count += 1
                self._peak_count = max(self._peak_count, self._thread_count)
                _scale_switch_interval(self._thread_count)
        return future

    def release_memory_if_due(self) -> None:
        """Call `release_memory`, unless it ran within `RELEASE_INTERVAL_SECONDS`."""
        if time.monotonic() >= self._next_release_at:
            self._release_memory_now()

    def _release_memory_now(self) -> None:
        self._next_release_at = time.monotonic() + RELEASE_INTERVAL_SECONDS
        self._release_memory()

    def _run_worker_loop(self) -> None:
        while True:
            try:
                self._run_job(*self._jobs.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                if self._try_retire_thread():
                    return

    def _try_retire_thread(self) -> bool:
        with self._lock:
            if self._thread_count <= self.load:
                return False
            self._thread_count -= 1
            _scale_switch_interval(self._thread_count)
            if peak_is_over := self._thread_count * 2 < self._peak_count:
                self._peak_count = self._thread_count
        if peak_is_over:
            self._release_memory_now()
        return True

    def _run_job(self, future: Future[Any], job: Callable[[], Any]) -> None:
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - the future carries it to its owner
            future.set_exception(error)
        finally:
            with self._lock:
                self.load -= 1


_LIBC = ctypes.CDLL(None)
# M_MMAP_THRESHOLD, M_TRIM_THRESHOLD and M_ARENA_MAX, from malloc.h.
_MALLOC_OPTIONS = {-3: 2 * 2**20, -1: 16 * 2**20, -8: 1}


def tune_allocator() -> None:
    """Configure glibc, which by default keeps freed buffers of up to 32 MB in per-thread heaps."""
    # Translating one long history makes thousands of objects that are all freed at once. At the
    # default threshold of 700, the collector would traverse each of them needlessly.
    gc.set_threshold(5000)
    if mallopt := getattr(_LIBC, "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def release_memory() -> None:
    gc.collect()
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
