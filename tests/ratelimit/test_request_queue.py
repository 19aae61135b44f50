"""The request queue: ordering, length limits and rejections."""

import threading
from collections import Counter
from functools import partial

import pytest

from gemini_bridge.config import Limits, Settings
from gemini_bridge.core.errors import ApiError, ClientDisconnected
from gemini_bridge.core.request import RequestMetadata
from gemini_bridge.ratelimit import Gate, StateStore, Target
from gemini_bridge.store import MemoryStore
from tests.support.engine_requests import (
    build_prompt,
    expect_success,
    get_bucket,
    get_outcome,
    get_quota_id,
    make_request,
)


def test_100_queued_requests_delay_another_member_by_one_turn(make_worker, gemini, clock):
    workers = [make_worker(BRIDGE_MIN_INTERVAL=0.1) for _ in range(4)]
    for number in range(100):
        clock.start(partial(expect_success, workers[number % 4], member="nightly-job"))
    single = clock.start(partial(expect_success, workers[0], member="laptop"), after=1)
    clock.run()
    assert single.result().waited <= 2 * 0.102
    assert len(gemini.billed) == 101


def test_simultaneously_released_capacity_is_shared_evenly(make_worker, clock):
    workers = {name: make_worker(BRIDGE_RPM=10) for name in ("nightly-job", "laptop")}
    for _ in range(10):
        expect_success(workers["laptop"])
    clock.time += 55
    for name, worker in workers.items():
        for _ in range(10):
            clock.start(partial(expect_success, worker, member=name))
    first_window = Counter(request.member.name for request in clock.run() if request.waited < 10)
    assert sorted(first_window.values()) in ([5, 5], [4, 6])


def test_one_members_requests_are_sent_in_order_across_workers(make_worker, clock):
    busy, idle_worker = make_worker(BRIDGE_MIN_INTERVAL=1), make_worker(BRIDGE_MIN_INTERVAL=1)
    for number, worker in enumerate([busy] * 6 + [idle_worker] * 2 + [busy]):
        clock.start(partial(expect_success, worker), after=number / 1000)
    assert [round(request.waited) for request in clock.run()] == list(range(9))


def test_large_prompt_does_not_inflate_the_estimates_of_later_requests(make_worker, clock):
    worker, other = make_worker(BRIDGE_TPM=1000), make_worker(BRIDGE_TPM=1000)
    expect_success(worker, build_prompt(900))
    clock.time += 55
    for tokens in (700, 20, 20, 20):
        clock.start(partial(expect_success, worker, build_prompt(tokens)))
    clock.start(partial(expect_success, other), after=1)
    assert max(request.waited for request in clock.run()) < 7


def test_interactive_members_precede_a_batch_key(make_worker, clock):
    worker = make_worker(BRIDGE_MIN_INTERVAL=1)
    expect_success(worker)
    for batch in (True, False):
        for _ in range(3):
            clock.start(partial(expect_success, worker, member=f"batch-{batch}", batch=batch))
    waits = [request.waited for request in clock.run()]
    assert min(waits[:3]) > max(waits[3:])


def test_small_prompts_do_not_starve_a_large_one(make_worker, clock):
    worker, other = make_worker(BRIDGE_TPM=1000), make_worker(BRIDGE_TPM=1000)

    def send_small_prompts():
        while not large.done():
            expect_success(worker, build_prompt(50), member="nightly-job")
            clock.sleep(4)

    clock.start(send_small_prompts)
    large = clock.start(partial(expect_success, other, build_prompt(900)), after=70)
    clock.run()
    assert large.result().waited <= 61


def test_predicted_wait_counts_the_requests_of_each_queue_entry(make_worker, clock):
    workers = [make_worker(BRIDGE_RPM=4, BRIDGE_MAX_WAIT=70) for _ in range(2)]

    def time_request(worker):
        return isinstance(get_outcome(worker), ApiError), round(clock.elapsed)

    for number in range(14):
        clock.start(partial(time_request, workers[number % 2]))
    results = Counter(clock.run())
    assert results[False, 0] == results[False, 61] == 4
    assert results[True, 0] + results[True, 1] == 6


def test_disconnected_client_is_removed_from_the_queue(make_worker, clock):
    worker = make_worker(BRIDGE_RPM=1, BRIDGE_MAX_WAIT=70)
    expect_success(worker)

    class DisconnectingClient:
        def poll(self):
            if clock.elapsed > 5:
                raise ClientDisconnected

    with pytest.raises(ClientDisconnected):
        expect_success(worker, caller=DisconnectingClient())
    assert (get_bucket(worker).queue, get_bucket(worker).minute_requests) == ([], 1)
    expect_success(worker, member="desktop")
    assert round(clock.elapsed) == 61


def test_queue_length_is_limited_per_member_and_in_total(make_interface, clock):
    worker = make_interface(clock=clock, BRIDGE_MIN_INTERVAL=1, BRIDGE_THREADS=10)
    expect_success(worker)
    for member in ["nightly-job"] * 5 + ["laptop"] * 3:
        clock.start(partial(get_outcome, worker, member=member))
    results = clock.run()
    rejections = {n: each for n, each in enumerate(results) if isinstance(each, ApiError)}
    assert {n: each.code for n, each in rejections.items()} == {4: 429, 7: 503}
    assert get_quota_id(rejections[4]) == "BridgeWaitingCallsPerMember"
    assert all(each.retry_after for each in rejections.values())
    assert expect_success(worker, member="nightly-job").waited > 0


def test_by_default_one_member_may_have_100_requests_waiting_in_one_worker():
    settings = Settings()
    assert 100 <= settings.max_waiting_per_member < settings.max_waiting < settings.threads


def test_restart_rejects_queued_requests(make_interface, clock):
    worker = make_interface(clock=clock, BRIDGE_RPM=1)
    expect_success(worker)
    waiting = clock.start(partial(get_outcome, worker))
    clock.start(worker.engine.gate.start_draining, after=3)
    clock.run()
    assert waiting.result().code == 503
    assert clock.elapsed < 4


def test_queue_drains_through_all_its_targets(clock):
    gate = Gate(StateStore([MemoryStore()], clock), clock, threading.Lock())
    targets = tuple(Target(name, name, "model", Limits(rpm=3)) for name in ("free", "paid"))
    request = make_request(metadata=RequestMetadata(tokens=1))
    for _ in range(12):
        clock.start(
            lambda: (
                gate.acquire(request.call, request.record, targets, clock.now(), 70).target.backend
            )
        )
    assert Counter(clock.run()) == {"free": 6, "paid": 6}


def test_an_attempt_that_is_never_sent_does_not_delay_the_next_in_slow_start(clock):
    gate = Gate(StateStore([MemoryStore()], clock), clock, threading.Lock())
    targets = (Target("b", "b", "model", reports_limits=True),)
    request = make_request(metadata=RequestMetadata(tokens=1))

    def acquire_permit():
        return gate.acquire(request.call, request.record, targets, clock.now(), 70)

    for _ in range(4):
        acquire_permit()
    for _ in range(100):  # As when a budget rejects each queued request.
        gate.cancel_permit(acquire_permit())
    assert clock.elapsed == pytest.approx(0.05, abs=0.001)  # The delay after the fourth permit.
    acquire_permit()
    acquire_permit()
    assert clock.elapsed == pytest.approx(0.1, abs=0.001)
