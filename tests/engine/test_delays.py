"""Requests in a retry backoff or a repeated attempt, as other workers read them from the store."""

import json
from types import SimpleNamespace

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.member import Member
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import AttemptDeferred, Request
from gemini_bridge.store import periodic
from tests.support.bridge import MODEL
from tests.support.engine_requests import add_policy
from tests.support.gemini import HELLO, build_error


def build_request(**fields):
    return Request(
        Operation.GENERATE, MODEL, json.dumps(HELLO).encode(), member=Member("job"), **fields
    )


def test_a_retry_is_visible_to_another_worker_until_it_ends(start_worker, store_settings, gemini):
    worker, other = start_worker(), start_worker()
    seen = {}

    def read_from_other_worker():
        worker.service.engine.delays.publish_snapshot()
        return other.service.engine.delays.read_delays(other.clock.now())

    def record_delays():
        seen.update({delay.kind: delay for delay in read_from_other_worker()})

    gemini.script += [
        build_error(503),
        lambda request: record_delays() or gemini.build_default_response(request),
    ]
    started = worker.clock.now()
    worker.service.interface.handle(
        build_request(), RequestContext(client=SimpleNamespace(poll=record_delays))
    )

    assert list(seen) == ["backoff", "attempt"]
    for delay in seen.values():
        assert (delay.member, delay.backend, delay.model) == ("job", "gemini", MODEL)
        assert (delay.status, delay.reason) == (503, "OVERLOADED")
    assert started + 0.5 <= seen["backoff"].until <= started + 1
    assert read_from_other_worker() == []


def test_a_worker_reports_its_own_retries_without_publishing_lag(start_worker, gemini, monkeypatch):
    monkeypatch.setattr(periodic, "INTERVAL_SCALE", 1000)  # Only this test publishes.
    worker = start_worker()
    tracker, delay_counts = worker.service.engine.delays, []

    def count_then_publish(request):
        delay_counts.append(len(tracker.read_delays(worker.clock.now())))
        tracker.publish_snapshot()
        delay_counts.append(len(tracker.read_delays(worker.clock.now())))
        return gemini.build_default_response(request)

    gemini.script += [build_error(503), count_then_publish]
    worker.service.interface.handle(build_request())
    assert delay_counts == [1, 1]
    assert tracker.read_delays(worker.clock.now()) == []


def test_a_snapshot_that_is_not_renewed_expires(start_worker):
    worker, other = start_worker(), start_worker()
    engine, kinds = worker.service.engine, []

    def wait(timeout_seconds):
        engine.delays.publish_snapshot()
        for age in (4, 6):
            delays = other.service.engine.delays.read_delays(worker.clock.now() + age)
            kinds.append([delay.kind for delay in delays])

    def defer_once(request, record, attempt):
        if not kinds:
            raise AttemptDeferred(wait)

    add_policy(engine, before_attempt=defer_once)
    worker.service.interface.handle(build_request())
    assert kinds == [["deferred"], []]


def test_a_retried_request_is_listed_once_between_its_steps(start_worker, gemini, monkeypatch):
    worker, other = start_worker(BRIDGE_MIN_INTERVAL=10), start_worker()
    engine, counts_by_step = worker.service.engine, {}

    def record_count(step):
        engine.delays.publish_snapshot()
        for each in (worker, other) if len(gemini.received) > 1 else ():
            count = sum(group.calls for group in each.get_report().waiting)
            counts_by_step.setdefault(step, set()).add(count)

    def record_around(name):
        method = getattr(engine.gate, name)

        def call_method(*arguments):
            record_count(f"before {name}")
            result = method(*arguments)
            record_count(f"after {name}")
            return result

        monkeypatch.setattr(engine.gate, name, call_method)

    record_around("acquire")
    record_around("record_failure")
    gemini.script += [build_error(503)] * 2
    client = SimpleNamespace(poll=lambda: record_count("wait"))
    worker.service.interface.handle(build_request(), RequestContext(client=client))

    assert list(counts_by_step.values()) == [{1}] * 5, counts_by_step
    assert worker.get_report().waiting == []
