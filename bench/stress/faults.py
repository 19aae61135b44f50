"""Ten minutes on all frontends, with faults, outages and clients that disconnect or never read."""

import collections
import contextlib
import time
from dataclasses import dataclass, replace

import psutil

from bench.bridge import Bridge
from bench.stress.client import ANSWERED, FALSE_ANSWER, NO_RESPONSE, OpenStreams, format_outcomes
from bench.stress.monitor import Monitor
from bench.stress.traffic import AMBIGUOUS_FAULTS, MODELS, SAFE_FAULTS, Traffic
from bench.stress.verdict import Verdict, poll_until
from bench.upstream import Upstream
from gemini_bridge.config import Settings
from gemini_bridge.server.runtime import IDLE_SECONDS

SECONDS = 600
WARM_UP_SECONDS = 30
CLIENT_COUNT = 32
STALL_SECONDS = 3.0
MIN_SUCCESS_RATE = 0.999
MEMORY_TOLERANCE = 0.15

# Few enough threads to saturate quickly, but enough for one worker to queue every client.
_SETTINGS = Settings(threads=72)
_CAPACITY = _SETTINGS.workers * _SETTINGS.max_requests


@dataclass(frozen=True)
class Footprint:
    capacity: int
    pss_mb: float
    threads: int
    descriptors: int

    @classmethod
    def from_bridge(cls, bridge, upstream, idle_seconds, baseline=None):
        """Measure with all upstream connection pools full, so that measurements are comparable."""
        capacity = min(_measure_capacity(bridge, upstream, model) for model in MODELS)
        time.sleep(idle_seconds)
        poll_until(30, lambda: not any(bridge.map_processes(_has_clients)))

        def sum_metric(metric):
            return sum(bridge.map_processes(metric))

        threads, descriptors = psutil.Process.num_threads, psutil.Process.num_fds
        if baseline:  # Under load, the last idle threads exit later.
            poll_until(idle_seconds, lambda: sum_metric(threads) <= baseline.threads)
        return cls(capacity, bridge.get_pss_mb(), sum_metric(threads), sum_metric(descriptors))


def _has_clients(process):
    connections = process.net_connections()
    ports = {each.laddr.port for each in connections if not each.raddr}
    return any(each.raddr and each.laddr.port in ports for each in connections)


def build_environment():
    """Return settings with short timeouts for unresponsive upstreams and clients."""
    return {
        "BRIDGE_THREADS": _SETTINGS.threads,
        "BRIDGE_UPSTREAM_TIMEOUT": STALL_SECONDS,
        "BRIDGE_CLIENT_TIMEOUT": STALL_SECONDS,
    }


def run(directory, scale=1.0, timeout_seconds=2.0, idle_seconds=IDLE_SECONDS + 2):
    """Run the scenario. Idle threads get `idle_seconds` to exit before each measurement."""
    verdict = Verdict()
    with (
        Upstream(directory) as upstream,
        Bridge(directory, upstream, **build_environment()) as bridge,
    ):
        baseline = Footprint.from_bridge(bridge, upstream, idle_seconds)
        verdict.add_note(f"{baseline.pss_mb:.0f} MB PSS before any mixed traffic")
        with contextlib.closing(Traffic(bridge, upstream, CLIENT_COUNT)) as traffic:
            thread_limit = baseline.threads + _SETTINGS.workers
            if scale:
                # A new worker loads prices and copies pages on write, which is not a leak. Nor is
                # the thread that starts with its first retry, to publish the delayed requests.
                traffic.run(WARM_UP_SECONDS * scale)
                warm = Footprint.from_bridge(bridge, upstream, idle_seconds, baseline)
                thread_limit = min(warm.threads, thread_limit)
            baseline = replace(baseline, threads=thread_limit)
            with Monitor(bridge) as monitor:
                traffic.run(SECONDS * scale)
            # The clients that never read are still connected. The bridge must disconnect them.
            verdict.check_upstream_requests_end(upstream)
            after = Footprint.from_bridge(bridge, upstream, idle_seconds, baseline)
        check_requests(verdict, traffic)
        _check_footprint(verdict, baseline, after, was_idle=idle_seconds > IDLE_SECONDS)
        if scale:  # A short run cannot distinguish a leak from warm-up.
            _check_growth(
                verdict, "MB PSS", after.pss_mb, warm.pss_mb, warm.pss_mb * MEMORY_TOLERANCE
            )
        verdict.check_health(monitor, timeout_seconds)
        verdict.check_log(bridge)
    return verdict


def _measure_capacity(bridge, upstream, model):
    """Return the number of concurrent requests admitted, to detect leaked threads or permits."""
    open_streams = OpenStreams(bridge, upstream, model=model)
    open_streams.fill_capacity(_CAPACITY)
    capacity = open_streams.open_count
    open_streams.finish_all()
    return capacity


def _check_footprint(verdict, before, after, was_idle):
    verdict.add_check(
        after.capacity == before.capacity == _CAPACITY,
        f"capacity {after.capacity} afterwards, and {before.capacity} before",
    )
    # Without the idle period, the threads that only reject requests may still exist.
    extra_threads = 0 if was_idle else _SETTINGS.workers * _SETTINGS.threads - _CAPACITY
    _check_growth(verdict, "threads", after.threads, before.threads, extra_threads)
    _check_growth(verdict, "sockets and files", after.descriptors, before.descriptors, 0)


def _check_growth(verdict, label, current, baseline, tolerance):
    verdict.add_check(
        current <= baseline + tolerance,
        f"{label}: {current:.0f}, from {baseline:.0f} (limit {baseline + tolerance:.0f})",
    )


def check_requests(verdict, traffic):
    results = traffic.results
    fault_counts = collections.Counter(fault for result in results for fault in result.faults)
    verdict.add_note(
        f"{len(results):,} requests: {format_outcomes(result.outcome for result in results)}"
    )
    verdict.add_note(
        f"by frontend: {dict(collections.Counter(result.frontend for result in results))}"
    )
    verdict.add_note(
        f"faults planned: {dict(fault_counts)}; other clients: {dict(traffic.misbehaving)}"
    )
    for title, predicate in (
        ("no fault", lambda result: not result.faults and not result.during_outage),
        (
            "only safely retryable faults",
            lambda result: result.faults and _is_retryable(result.faults),
        ),
        # Every outage is shorter than BRIDGE_MAX_WAIT, so no request may fail.
        (
            f"an outage (there were {traffic.outages})",
            lambda result: result.during_outage and _is_retryable(result.faults),
        ),
    ):
        group = [result.outcome for result in results if predicate(result)]
        success_rate = sum(each.kind == ANSWERED for each in group) / max(len(group), 1)
        verdict.add_check(
            success_rate >= MIN_SUCCESS_RATE,
            f"{success_rate:.3%} answered of the requests with {title}: {format_outcomes(group)}",
        )
    for kind in (FALSE_ANSWER, NO_RESPONSE):
        found = [
            (result.frontend, result.faults) for result in results if result.outcome.kind == kind
        ]
        verdict.add_check(not found, f"{len(found)} requests got {kind} {found[:5] or ''}")


def _is_retryable(faults):
    others = [fault for fault in faults if fault not in SAFE_FAULTS]
    return not others or (len(others) == 1 and others[0] in AMBIGUOUS_FAULTS)
