"""The rows of the benchmark, the servers that they share, and the measurement of one size."""

import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from bench import bodies
from bench.bridge import Bridge, build_config
from bench.scaling.upstream import ScalingUpstream
from bench.speed.load import UnexpectedReply
from tests.support.bridge import ADMIN_KEY

ADMIN_HEADERS = {"x-goog-api-key": ADMIN_KEY}
BUDGET_USD = 10**9
# A new worker is slower, until the interpreter has specialised its code.
_WARM_UP_REQUESTS = 60
# A worker is idle if it uses less than 2% of a core for this long.
_IDLE_SECONDS = 0.01


class Operation(NamedTuple):
    # Does the work once, and raises `UnexpectedReply` unless the result is correct.
    run: Callable[[], None]
    # Returns the CPU seconds so far of the process that does the work.
    read_cpu: Callable[[], float]
    wait_until_idle: Callable[[], None] = lambda: None
    warm_up_count: int = 2
    min_rounds: int = 5


class Row(NamedTuple):
    feature: str
    interface: str
    unit: str
    # The small size and the usual size.
    sizes: tuple[int, int]
    # (testbed, size, is_enabled) -> Operation
    prepare: Callable
    # The median resists noise, but would omit work that a background thread does in batches.
    average: Callable = statistics.median


def check_result(is_correct, detail):
    if not is_correct:
        raise UnexpectedReply(f"incorrect result: {str(detail)[:500]}")


def measure_row(row, testbed, size, seconds):
    """Return the CPU milliseconds of one operation with the feature, and then without it."""
    operations = [row.prepare(testbed, size, is_enabled) for is_enabled in (True, False)]
    for operation in operations:
        for _ in range(operation.warm_up_count):
            operation.run()
        operation.wait_until_idle()
    readings, deadline = [[] for _ in operations], time.monotonic() + seconds
    while len(readings[0]) < operations[0].min_rounds or time.monotonic() < deadline:
        for operation, times in zip(operations, readings, strict=True):
            times.append(operation.read_cpu())
            operation.run()
    for operation, times in zip(operations, readings, strict=True):
        operation.wait_until_idle()
        times.append(operation.read_cpu())
    return [1000 * row.average(b - a for a, b in itertools.pairwise(each)) for each in readings]


def build_local_operation(run, clock, **fields):
    """Return an `Operation` that counts only the time that `clock` advances during `run`."""
    durations = []

    def run_and_record():
        started = clock()
        run()
        durations.append(clock() - started)

    return Operation(run_and_record, lambda: sum(durations), **fields)


class MeasuredBridge(Bridge):
    """A bridge with one worker, which has loaded its price list."""

    def __init__(self, directory, upstream, config, **env):
        self._member_numbers = itertools.count()
        super().__init__(directory, upstream, config=config, WEB_CONCURRENCY=1, **env)

    def warm_up(self):
        [_, worker] = self.list_processes()
        # The id that Linux's clock_getcpuclockid returns. psutil's times have 10 ms steps.
        self._cpu_clock = ~worker.pid << 3 | 2
        self.connection = self.connect()
        headers = self.create_member(monthly_budget=BUDGET_USD)
        for _ in range(_WARM_UP_REQUESTS):
            self.send_request(
                "POST", bodies.build_path(streamed=True), bodies.build_prompt(), headers
            )

    def send_request(self, method, path, body=None, headers=ADMIN_HEADERS):
        """Return the response's headers and body. Raise `UnexpectedReply` for an error status."""
        self.connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
        response = self.connection.getresponse()
        reply = response.read()
        check_result(response.status < 400, (path, response.status, reply))
        return response.headers, reply

    def create_member(self, **fields):
        """Return the headers that authenticate a new member with `fields`."""
        body = bodies.encode({"name": f"bench-{next(self._member_numbers)}", **fields})
        _, reply = self.send_request("POST", "/admin/members", body)
        return {"x-goog-api-key": json.loads(reply)["key"]}

    def build_operation(self, run, **fields):
        return Operation(run, self._read_worker_cpu, self.wait_until_idle, **fields)

    def wait_until_idle(self):
        used_seconds = _IDLE_SECONDS
        while used_seconds > _IDLE_SECONDS / 50:
            before = self._read_worker_cpu()
            time.sleep(_IDLE_SECONDS)
            used_seconds = self._read_worker_cpu() - before

    def _read_worker_cpu(self):
        return time.clock_gettime(self._cpu_clock)


class Testbed(contextlib.ExitStack):
    """`build_history(size)` returns the Gemini request that the generation rows send."""

    def __init__(self, directory, build_history):
        super().__init__()
        self.directory, self.build_history = directory, functools.cache(build_history)
        self.upstream = self.enter_context(ScalingUpstream())
        self._resources = {}

    def get_resource(self, key, create):
        """Return the context manager that `create` returned at the first call with `key`."""
        if key not in self._resources:
            self._resources[key] = self.enter_context(create())
        return self._resources[key]

    def get_bridge(self, is_enabled, config="", **env):
        """Return a bridge for one side of a row, so that no background work crosses sides."""

        @contextlib.contextmanager
        def start_bridge():
            arguments = (self.directory, self.upstream, config or build_config(self.upstream))
            with MeasuredBridge(*arguments, **env) as bridge:
                bridge.warm_up()
                yield bridge

        bridge = self.get_resource((is_enabled, config, *env.items()), start_bridge)
        bridge.connection.close()  # The server may have closed it while it was idle.
        return bridge
