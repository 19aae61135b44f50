"""A scenario's result for each criterion."""

import re
import time

WORKER_LIMIT_MB = 150

_CRASH_PATTERN = re.compile(
    r"^.*(?:Traceback| unexpected |WORKER TIMEOUT|was sent SIG).*\n(?: .*\n)*.*", re.M
)


class Verdict:
    def __init__(self):
        self.lines = []
        self.misses = []

    def add_check(self, passed, message):
        self.lines.append(f"{'ok  ' if passed else 'MISS'}  {message}")
        if not passed:
            self.misses.append(message)

    def add_note(self, message):
        self.lines.append(f"      {message}")

    def check_memory(self, monitor):
        self.add_check(
            monitor.peak_worker_mb <= WORKER_LIMIT_MB,
            f"a worker peaked at {monitor.peak_worker_mb:.0f} MB (limit {WORKER_LIMIT_MB}), "
            f"and all processes at {monitor.peak_pss_mb:.0f} MB PSS",
        )

    def check_health(self, monitor, timeout_seconds):
        self.add_check(
            monitor.health_checks
            and not monitor.health_failures
            and monitor.slowest_health <= timeout_seconds,
            f"/healthz answered {monitor.health_checks - monitor.health_failures} of "
            f"{monitor.health_checks} checks, the slowest in {monitor.slowest_health:.2f} s "
            f"(limit {timeout_seconds:g} s)",
        )

    def check_upstream_requests_end(self, upstream):
        poll_until(30, lambda: not upstream.get_counts()["open"])
        open_count = upstream.get_counts()["open"]
        self.add_check(not open_count, f"{open_count} requests left open at the upstream")

    def check_log(self, bridge):
        crashes = [match[0] for match in _CRASH_PATTERN.finditer(bridge.log)]
        first = "".join(f". The first:\n{each}" for each in crashes[:1])
        self.add_check(not crashes, f"{len(crashes)} tracebacks or lost workers in the log{first}")

    def __str__(self):
        return "\n".join(self.lines)


def poll_until(timeout_seconds, predicate):
    """Poll `predicate`, and return whether it became true within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
