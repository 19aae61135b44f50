"""The request queue, which is the only part of the gate that blocks.

In each worker, one member's requests for one set of targets form a member queue. Only its head
accesses the store, where it keeps one entry for the whole queue. Entries slow every transaction, so
only `MAX_ACTIVE_QUEUES` queues have one, in rotation, plus as many for members that were idle.
"""

import bisect
import math
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gemini_bridge.core.clock import POLL_INTERVAL, Clock
from gemini_bridge.core.context import RequestContext, generate_id
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.request import Request
from gemini_bridge.ratelimit import rejections, rules, scheduling
from gemini_bridge.ratelimit.leases import QuotaLease, QuotaLeases, reserve_lease
from gemini_bridge.ratelimit.permit import Permit, Target
from gemini_bridge.ratelimit.quota_state import QuotaState
from gemini_bridge.ratelimit.rules import Decision
from gemini_bridge.ratelimit.scheduling import Demand, OutagePolicy, QueuedRequest
from gemini_bridge.ratelimit.state import is_clock_step
from gemini_bridge.ratelimit.state_store import StateStore

MAX_ACTIVE_QUEUES = 10
PREDICTION_INTERVAL = 2.0
_CLOCK_RESOLUTION = 1e-6


@dataclass(slots=True, eq=False)
class _Waiter:
    request: Request
    context: RequestContext
    arrived: float
    deadline: float
    wake: threading.Event = field(default_factory=threading.Event)
    is_counted: bool = False
    predicted_at: float = -math.inf


class _QueueKey(NamedTuple):
    """The properties that requests must have in common to share a queue."""

    targets: tuple[Target, ...]
    batch: bool
    outage_policy: OutagePolicy


@dataclass(slots=True, eq=False)
class _MemberQueue:
    """One member's waiters with the same key, in order of arrival."""

    key: _QueueKey
    id: str = field(default_factory=generate_id)
    waiters: list[_Waiter] = field(default_factory=list)
    has_entry: bool = False
    is_active: bool = False
    # Its member was idle when it joined, and has not been admitted since.
    has_priority: bool = True


@dataclass(slots=True, eq=False)
class _QueueGroup:
    """A worker's member queues with the same key. Only the active ones access the store."""

    active: list[_MemberQueue] = field(default_factory=list)
    inactive: deque[_MemberQueue] = field(default_factory=deque)
    inactive_request_count: int = 0
    # The quota states that a queue head last read. Other waiters predict their delays from them.
    snapshot: dict[str, QuotaState] = field(default_factory=dict)


class RequestQueue:
    """A worker's waiting requests. Every method requires `lock`, and releases it only to sleep."""

    def __init__(
        self,
        state_store: StateStore,
        leases: QuotaLeases,
        clock: Clock,
        lock: threading.Lock,
        max_waiting: float,
        max_waiting_per_member: float,
    ) -> None:
        self.is_draining = False
        self._state_store = state_store
        self._leases = leases
        self._clock = clock
        self._lock = lock
        self._max_waiting = max_waiting
        self._max_waiting_per_member = max_waiting_per_member
        self._member_queues: dict[tuple[str, _QueueKey], _MemberQueue] = {}
        self._groups: dict[_QueueKey, _QueueGroup] = {}
        self._waiting_counts: Counter[str] = Counter()
        self._total_waiting_count = 0
        self._last_clock_reading = clock.now()
        self._clock_step_count = 0

    def wait_for_permit(
        self,
        request: Request,
        context: RequestContext,
        targets: tuple[Target, ...],
        arrived: float,
        timeout_seconds: float,
        outage_policy: OutagePolicy,
    ) -> Permit:
        now = self._read_clock()
        waiter = _Waiter(request, context, min(arrived, now), now + timeout_seconds)
        key = _QueueKey(targets, request.member.batch, outage_policy)
        member_key = (request.member.name, key)
        group = self._groups.get(key) or self._groups.setdefault(key, _QueueGroup())
        if (queue := self._member_queues.get(member_key)) is None:
            queue = self._member_queues[member_key] = _MemberQueue(key)
            self._add_inactive_queue(group, queue, request.member.name, now)
        bisect.insort(queue.waiters, waiter, key=lambda each: each.arrived)
        group.inactive_request_count += not queue.is_active
        if waiter.deadline < queue.waiters[0].deadline:
            queue.waiters[0].wake.set()
        self._activate_next(group)
        try:
            while not isinstance(outcome := self._try_acquire(group, queue, waiter), Permit):
                context.is_queued = True
                self._sleep_unlocked(waiter, outcome)
            return outcome
        finally:
            context.is_queued = False
            self._stop_waiting(waiter)
            queue.waiters.remove(waiter)
            queue.has_priority = False
            group.inactive_request_count -= not queue.is_active
            if not queue.waiters:
                del self._member_queues[member_key]
                self._remove_queue(group, queue, waiter)
            elif queue.is_active and group.inactive:
                self._remove_queue(group, queue, waiter)
                group.inactive.append(queue)
                group.inactive_request_count += len(queue.waiters)
            else:
                queue.waiters[0].wake.set()
            self._activate_next(group)
            if not group.active:
                del self._groups[key]

    def sleep(
        self,
        request: Request,
        context: RequestContext,
        seconds: float,
        wake: threading.Event | None,
    ) -> None:
        waiter = _Waiter(request, context, 0.0, math.inf, wake or threading.Event())
        end = context.waited + seconds
        self._start_waiting(waiter)
        try:
            while (remaining := end - context.waited) > _CLOCK_RESOLUTION:
                self._sleep_unlocked(waiter, remaining)
                if wake:
                    break
        finally:
            self._stop_waiting(waiter)

    def wake_heads(self) -> None:
        for group in self._groups.values():
            for queue in group.active:
                queue.waiters[0].wake.set()

    def _read_clock(self) -> float:
        """Return the time. If the clock has stepped, shift the waiters' times by the step."""
        now = self._clock.now()
        interval, self._last_clock_reading = now - self._last_clock_reading, now
        if is_clock_step(interval):
            self._clock_step_count += 1
            for queue in self._member_queues.values():
                for waiter in queue.waiters:
                    waiter.arrived += interval
                    waiter.deadline += interval
            for group in self._groups.values():
                for state in group.snapshot.values():
                    state.remove_expired(now)
        return now

    def _add_inactive_queue(
        self, group: _QueueGroup, queue: _MemberQueue, member: str, now: float
    ) -> None:
        """Add `queue` to `group.inactive`, where those with priority come first."""
        index = len(group.inactive)
        if group.snapshot:
            target = queue.key.targets[0]
            bucket = group.snapshot[target.quota_id].get_bucket(target, now)
            queue.has_priority = scheduling.is_idle(bucket, member, now)
        while queue.has_priority and index and not group.inactive[index - 1].has_priority:
            index -= 1
        group.inactive.insert(index, queue)

    def _can_activate(self, group: _QueueGroup, queue: _MemberQueue) -> bool:
        competing = [each for each in group.active if each.has_priority or not queue.has_priority]
        return len(competing) < MAX_ACTIVE_QUEUES

    def _activate_next(self, group: _QueueGroup) -> None:
        while group.inactive and self._can_activate(group, group.inactive[0]):
            group.active.append(queue := group.inactive.popleft())
            group.inactive_request_count -= len(queue.waiters)
            queue.is_active = True
            queue.waiters[0].wake.set()

    def _try_acquire(
        self, group: _QueueGroup, queue: _MemberQueue, waiter: _Waiter
    ) -> Permit | float:
        """Return a permit, or the seconds to sleep before the next try."""
        is_head = queue.is_active and waiter is queue.waiters[0]
        step_count = self._clock_step_count
        if is_head:
            decision, permit = self._request_admission(group, queue, waiter)
            if permit:
                return permit
        now = self._read_clock()
        if self._clock_step_count != step_count:
            return 0.0  # `decision` may have compared times from before and after the step.
        if not is_head:
            # A prediction is expensive in a long queue, and changes slowly.
            if abs(now - waiter.predicted_at) < PREDICTION_INTERVAL and now < waiter.deadline:
                return min(waiter.deadline - now, POLL_INTERVAL)
            waiter.predicted_at = now
            decision = self._predict_decision(group, queue, waiter, now)
        if decision.cause not in (None, "probe"):
            if decision.is_unavailable or decision.at > waiter.deadline:
                raise rejections.build_rejection(decision, now, waiter.request.member.batch)
            self._start_waiting(waiter)
        elif not is_head:
            waiter.predicted_at = -math.inf
        return max(decision.at - now, 0.001) if is_head else POLL_INTERVAL

    def _predict_decision(
        self, group: _QueueGroup, queue: _MemberQueue, waiter: _Waiter, now: float
    ) -> Decision:
        demand = self._build_demand(queue, waiter)
        if not queue.is_active:
            demand.members_ahead = group.inactive.index(queue)
        decision = rules.decide_admission(group.snapshot, queue.key.targets, demand, now)
        if not queue.is_active and decision.cause is None:
            return Decision(decision.target, now + rules.POLL_SECONDS, "concurrency")
        return decision

    def _request_admission(
        self, group: _QueueGroup, queue: _MemberQueue, waiter: _Waiter
    ) -> tuple[Decision, Permit | None]:
        demand, targets = self._build_demand(queue, waiter), queue.key.targets
        requests = [
            QueuedRequest(
                each.arrived, each.request.metadata.tokens, each.request.metadata.requests
            )
            for each in queue.waiters
        ]
        demand.queue_deadline = min([each.deadline for each in queue.waiters])
        unlisted_count = group.inactive_request_count if queue is group.active[0] else 0
        size = max(map(self._leases.close, targets))

        def update_states(
            states: dict[str, QuotaState], now: float
        ) -> tuple[Decision, Permit | None, QuotaLease | None, dict[str, QuotaState]]:
            decision = rules.decide_admission(states, targets, demand, now)
            state = states[decision.target.quota_id]
            permit = None
            if decision.cause is None:
                permit = rules.admit_request(state, decision.target, demand, generate_id(), now)
            for target in targets:
                bucket = states[target.quota_id].get_bucket(target, now)
                is_admitted = permit is not None and target is permit.target
                remaining = requests[1:] if permit else requests
                scheduling.update_queue_entry(
                    bucket, demand, remaining, is_admitted, now, unlisted_count, target.service_tier
                )
                rules.record_demand(target, bucket, demand, now)
            first_choice = permit if decision.target is targets[0] else None
            lease = reserve_lease(state, first_choice, size) if first_choice else None
            return decision, permit, lease, states

        names = [target.quota_id for target in targets]
        decision, permit, lease, group.snapshot = self._state_store.update(names, update_states)
        queue.has_entry = len(requests) > 1 or not permit
        if lease:
            self._leases.open(lease)
        return decision, permit

    def _build_demand(self, queue: _MemberQueue, waiter: _Waiter) -> Demand:
        member, position = waiter.request.member, queue.waiters.index(waiter)
        ahead = [each.request.metadata for each in queue.waiters[:position]]
        return Demand(
            queue_id=queue.id,
            member=member.name,
            arrived=waiter.arrived,
            tokens=waiter.request.metadata.tokens,
            deadline=waiter.deadline,
            batch=member.batch,
            position=position,
            tokens_ahead=sum([metadata.tokens for metadata in ahead]),
            requests=waiter.request.metadata.requests,
            requests_ahead=sum([metadata.requests for metadata in ahead]),
            outage_policy=queue.key.outage_policy,
        )

    def _remove_queue(self, group: _QueueGroup, queue: _MemberQueue, last: _Waiter) -> None:
        (group.active if queue.is_active else group.inactive).remove(queue)
        had_entry, queue.has_entry, queue.is_active = queue.has_entry, False, False
        if had_entry:
            demand = Demand(queue.id, last.request.member.name, last.arrived, 0)

            def update_states(states: dict[str, QuotaState], now: float) -> None:
                for target in queue.key.targets:
                    bucket = states[target.quota_id].get_bucket(target, now)
                    scheduling.update_queue_entry(bucket, demand, (), False, now)

            self._state_store.update(
                [target.quota_id for target in queue.key.targets], update_states
            )

    def _sleep_unlocked(self, waiter: _Waiter, seconds: float) -> None:
        if self.is_draining:
            raise rejections.ServerRestarting
        self._lock.release()
        started, seconds = self._clock.now(), min(seconds, POLL_INTERVAL)
        try:
            self._clock.sleep(seconds, waiter.wake)
            waiter.wake.clear()
            waiter.context.client.poll()
        finally:
            slept = self._clock.now() - started
            waiter.context.waited += seconds if is_clock_step(slept) else slept
            self._lock.acquire()

    def _start_waiting(self, waiter: _Waiter) -> None:
        if waiter.is_counted:
            return
        name = waiter.request.member.name
        if self._waiting_counts[name] >= self._max_waiting_per_member:
            limit = self._max_waiting_per_member
            message = f"Too many requests of '{name}' are queued (limit {limit}). Send fewer."
            raise rejections.build_quota_error(message, "BridgeWaitingCallsPerMember", 5)
        if self._total_waiting_count >= self._max_waiting:
            message = f"The request queue is full (max_waiting={self._max_waiting}). Retry later."
            raise ApiError(503, message, retry_after=5)
        self._waiting_counts[name] += 1
        self._total_waiting_count += 1
        waiter.is_counted = True

    def _stop_waiting(self, waiter: _Waiter) -> None:
        if waiter.is_counted:
            self._waiting_counts[waiter.request.member.name] -= 1
            self._total_waiting_count -= 1
