"""Monitor a bridge's memory and health checks from outside its processes."""

import json
import subprocess
import sys
import threading
import time

from bench.stress import health_checks

# Listing reads every process on the host, which costs more than a sample.
_PROCESS_LIST_TTL_SECONDS = 0.25


class Monitor:
    """A context manager that kills the bridge above `stop_at_mb`, to protect the host."""

    def __init__(self, bridge, interval_seconds=0.25, stop_at_mb=2048):
        self._bridge, self._interval_seconds, self._stop_at_mb = (
            bridge,
            interval_seconds,
            stop_at_mb,
        )
        self.peak_pss_mb = self.peak_worker_mb = self.slowest_health = 0.0
        self.health_checks = self.health_failures = 0
        self._processes, self._listed_at = [], 0.0
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_done)

    def __enter__(self):
        # A subprocess, because a thread's timings would include contention with client threads.
        command = [sys.executable, "-I", health_checks.__file__, str(self._bridge.port)]
        self._checker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._checker.stdout.readline()
        self._sampler.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._sampler.join()
        self._sample_memory()
        checks = json.loads(self._checker.communicate()[0])
        self.health_checks = len(checks)
        self.health_failures = sum(not passed for passed, _ in checks)
        self.slowest_health = max(seconds for _, seconds in checks)

    def _sample_until_done(self):
        self._sample_memory()
        while not self._done.wait(self._interval_seconds):
            self._sample_memory()

    def _sample_memory(self):
        if self._bridge.process.poll() is None:
            if time.monotonic() - self._listed_at >= _PROCESS_LIST_TTL_SECONDS:
                self._processes, self._listed_at = self._bridge.list_processes(), time.monotonic()
            self.peak_pss_mb = max(self.peak_pss_mb, self._bridge.get_pss_mb(self._processes))
            peak_rss_mb = self._bridge.get_peak_rss_mb(self._processes)
            self.peak_worker_mb = max(self.peak_worker_mb, peak_rss_mb)
            if self.peak_pss_mb > self._stop_at_mb:
                self._bridge.stop()
