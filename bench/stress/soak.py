"""30 minutes of the fault scenario's traffic on one core, to check that memory use stabilises."""

import contextlib
import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.bridge import Bridge
from bench.stress import faults
from bench.stress.traffic import Traffic
from bench.stress.verdict import Verdict
from bench.upstream import Upstream

MINUTES = 30
CLIENT_COUNT = 12
# The maximum growth of the peak from the first half of the run, which includes warm-up.
GROWTH_LIMIT = 0.02

_SAMPLES_PER_MINUTE = 20


def run(directory, scale=1.0):
    """Run the scenario. `scale` multiplies the duration of each minute."""
    verdict, minute = Verdict(), 60 * scale
    with contextlib.ExitStack() as stack:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])  # The servers and clients inherit the affinity.
        stack.callback(os.sched_setaffinity, 0, cores)
        upstream = stack.enter_context(Upstream(directory))
        bridge = stack.enter_context(Bridge(directory, upstream, **faults.build_environment()))
        traffic = stack.enter_context(contextlib.closing(Traffic(bridge, upstream, CLIENT_COUNT)))
        workers = set(bridge.list_processes())
        running = stack.enter_context(ThreadPoolExecutor(1)).submit(traffic.run, math.inf)
        stack.callback(traffic.stop)
        print("Minute Requests Anon, MB  Threads  Sockets and files", flush=True)
        memory = [_sample_minute(n, minute, bridge, traffic) for n in range(1, MINUTES + 1)]
        traffic.stop()
        running.result()
        # A new worker would start with little memory, and so hide a leak.
        verdict.add_check(workers <= set(bridge.list_processes()), "no worker was replaced")
        check_memory(verdict, memory)
        faults.check_requests(verdict, traffic)
        verdict.check_log(bridge)
    return verdict


def _sample_minute(number, seconds, bridge, traffic):
    """Print the minute's statistics, and return its median anonymous PSS."""
    samples, deadline = [], time.monotonic() + seconds
    while not samples or time.monotonic() < deadline:
        time.sleep(seconds / _SAMPLES_PER_MINUTE)
        samples.append(bridge.get_anonymous_pss_mb())
    pss = statistics.median(samples)
    threads, files = (
        sum(bridge.map_processes(metric))
        for metric in (psutil.Process.num_threads, psutil.Process.num_fds)
    )
    print(f"{number:6} {len(traffic.results):8,} {pss:8.1f} {threads:8} {files:18}", flush=True)
    return pss


def check_memory(verdict, memory):
    """Compare the peak of `memory`, one value for each minute, with that of its first half.

    Memory drops whenever an outage lets idle threads exit, and then climbs back. A mean or a
    median would therefore depend on when the outages happen. A leak raises the peaks.
    """
    half = len(memory) // 2
    first_peak, second_peak = max(memory[:half]), max(memory[half:])
    growth = second_peak / first_peak - 1
    is_stable = growth <= GROWTH_LIMIT
    verdict.add_check(
        is_stable,
        f"memory {'levels off' if is_stable else 'is still growing'}: a peak of {first_peak:.1f} "
        f"MB in the first half and {second_peak:.1f} MB in the second, {growth:+.1%} "
        f"(limit {GROWTH_LIMIT:+.0%})",
    )
