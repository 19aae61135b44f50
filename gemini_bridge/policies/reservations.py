"""Enforces daily request limits, daily token limits and monthly budgets with one rule.

An attempt is sent only if its minimum fits beside all usage and all reservations. It then
reserves its maximum. So before the last admitted request the total was within the limit, and a
limit is exceeded by at most that one request, with any number of workers.
"""

import contextlib
import math
import threading
from collections import deque
from dataclasses import dataclass
from functools import partial

from gemini_bridge.core.clock import POLL_INTERVAL
from gemini_bridge.core.context import Attempt, RequestContext
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.request import AttemptDeferred, Request
from gemini_bridge.engine import Engine
from gemini_bridge.engine.policy import Policy
from gemini_bridge.policies.demand import Demand
from gemini_bridge.policies.scopes import MONEY, Scope, get_scopes, has_budget
from gemini_bridge.store import StoreError
from gemini_bridge.team.pricing.prices import Prices
from gemini_bridge.team.usage import calendar, rollups
from gemini_bridge.team.usage.balances import (
    NANODOLLARS,
    ZERO,
    Amount,
    Balance,
    BalanceRepository,
    get_group_key,
    sum_reservations,
)

_POLL_SECONDS = 0.05
_WAITER_TTL_SECONDS = 3.0
_RECONCILE_SECONDS = 60.0


@dataclass(slots=True)
class _Reservation:
    """The state of one client request, which may make several attempts."""

    request_id: str
    # When it arrived, or reached the front of its member's queue. The earliest waiter goes first.
    arrived: float
    scopes: list[Scope]
    keys: tuple[str, ...]
    amount: Amount = ZERO
    # How many of the request's attempts have been counted as used.
    counted_attempts: int = 0
    # A retry does not count as another request.
    is_request_counted: bool = False
    # Less than half of each limit was taken, so its usage need not be stored at once.
    has_headroom: bool = False
    # It is not first in its member's queue, so it has no entry among a balance's waiters.
    is_behind_others: bool = False
    # The limit that it is waiting for, with that limit's scope.
    blocked_by: tuple[Scope, int] | None = None


class Reservations(Policy):
    def __init__(self, engine: Engine, prices: Prices) -> None:
        self._engine = engine
        self._clock = engine.clock
        self._prices = prices
        self.balances = BalanceRepository(engine.stores[0], engine.clock)
        self._open: dict[RequestContext, _Reservation] = {}
        self._reconciled_at: dict[str, float] = {}
        # By member id, an event for each request that is waiting. Only the first polls the store.
        self._queues: dict[str, deque[threading.Event]] = {}
        self._queue_lock = threading.Lock()

    def check(self, request: Request, context: RequestContext) -> Request:
        if _is_billed(request) and (scopes := get_scopes(request.member, self._engine.settings)):
            self._open_reservation(request, context, scopes)
        return request

    def before_attempt(
        self, request: Request, context: RequestContext, attempt: Attempt
    ) -> Request:
        if (reservation := self._open.get(context)) and _is_billed(request):
            self._reserve_attempt(request, context, reservation, attempt)
        return request

    def settle(self, context: RequestContext) -> None:
        """Replace the reservation of a closed `context` with what its attempts used."""
        reservation = self._open.pop(context, None)
        if reservation is None or context.original_group_id is not None:
            self._count_unreserved_usage(context, reservation)
        if reservation is None:
            return
        used = self._take_usage(reservation, context.billed_attempts)
        if context.has_running_job:
            self.balances.begin_job(reservation.keys, context.id, reservation.amount)
        elif reservation.amount == used == ZERO and not reservation.blocked_by:
            return
        elif reservation.has_headroom and all(map(int.__le__, used, reservation.amount)):
            # Until this is stored, other workers see the reservation, which is larger.
            self.balances.release(reservation.keys, reservation.amount, used)
            return

        def remove_waiter(balances: list[Balance], now: float) -> tuple[Amount, None]:
            for balance in balances:
                balance.waiters.pop(context.id, None)
            return ZERO, None

        self.balances.update(reservation.keys, remove_waiter, reservation.amount, used)
        if self._queues:
            self._wake_first_waiters()

    def _count_unreserved_usage(
        self, context: RequestContext, reservation: _Reservation | None
    ) -> None:
        """Count a job's usage or a cache's refund in the scopes of the request that created it.

        Since then, its member may have been revoked, or moved to another group.
        """
        if not (member := context.member):
            return
        job, scopes = context.job_result, get_scopes(member, self._engine.settings)
        keys = {scope.key for scope in scopes if scope.includes(member.id, context.group_id)}
        keys.update(job.balance_keys if job else ())
        if context.group_id not in ("", member.group_id):
            keys.add(get_group_key(context.group_id))
        attempts, start = context.billed_attempts, 0
        if reservation:
            start, reservation.counted_attempts = reservation.counted_attempts, len(attempts)
        if not keys or ((used := self._measure_usage(attempts[start:], True)) == ZERO and not job):
            return
        if used.tokens:
            used = used._replace(requests=job.prompts if job else 1)
        if job:
            self.balances.end_job(sorted(keys), job.request_id, used)
        self.balances.update(sorted(keys), _reserve_nothing, used=ZERO if job else used)
        self._wake_first_waiters()

    def _open_reservation(
        self, request: Request, context: RequestContext, scopes: list[Scope]
    ) -> None:
        """Reject a request for an exhausted limit now, so that it does not queue for quota."""
        if reservation := self._open.get(context):
            used = self._take_usage(reservation, context.attempts)
            self.balances.update(reservation.keys, _reserve_nothing, reservation.amount, used)
            reservation.amount, reservation.is_request_counted = ZERO, False
        else:
            keys = context.balance_keys = tuple(scope.key for scope in scopes)
            reservation = self._open[context] = _Reservation(
                context.id, context.started, scopes, keys, is_request_counted=context.is_automatic
            )
        if request.billed_model:
            return  # It takes no quota, and its rejection needs the model's price.
        minimum = Amount(request.metadata.prompts, request.metadata.tokens)
        maximum = Amount(minimum.requests, minimum.tokens, not self._prices.has_free_models)
        for scope in scopes:
            last_used = self.balances.get_last_used(scope.key)
            is_reconciled = self._reconcile(scope)
            if (
                is_reconciled
                or last_used is None
                or (scope.find_exceeded_limit(last_used, minimum, maximum) is not None)
            ):
                balance = self.balances.update([scope.key], lambda found, now: (ZERO, found[0]))
                index = scope.find_exceeded_limit(balance.used, minimum, maximum)
                if index is not None:
                    raise scope.build_exhausted_error(index, balance, minimum, self._clock.now())

    def _reserve_attempt(
        self, request: Request, context: RequestContext, reservation: _Reservation, attempt: Attempt
    ) -> None:
        """Reserve the attempt's maximum. Raises `AttemptDeferred` if it must wait for others."""
        if request.billed_model:
            for scope in reservation.scopes:
                self._reconcile(scope)
        prices = self._prices if has_budget(reservation.scopes) else None
        output_limit = self._engine.backends[attempt.backend].config.traits.max_output_tokens
        demand = Demand(request.metadata, attempt, output_limit, prices)
        used = self._take_usage(reservation, context.attempts[:-1])
        if used == ZERO and all(map(int.__le__, demand.maximum, reservation.amount)):
            return
        reservation.is_behind_others = request.member.id in self._queues
        if not self._try_reserve(reservation, demand, used):
            raise AttemptDeferred(partial(self._wait, request, context, reservation, demand))

    def _try_reserve(self, reservation: _Reservation, demand: Demand, used: Amount) -> bool:
        """Replace the request's reservation with `demand`. Return `False` if it must wait."""
        minimum, maximum = demand.get_minimum(), demand.maximum
        if reservation.is_request_counted:
            minimum, maximum = minimum._replace(requests=0), maximum._replace(requests=0)
        request_id, arrived = reservation.request_id, reservation.arrived

        def decide(balances: list[Balance], now: float) -> tuple[Amount, ApiError | None]:
            reservation.blocked_by, reservation.has_headroom = None, True
            for balance in balances:
                balance.waiters.pop(request_id, None)
            pairs = list(zip(reservation.scopes, balances, strict=True))
            if error := _find_rejection(pairs, demand, minimum, maximum, now):
                reservation.has_headroom = False
                return ZERO, error
            for scope, balance in pairs:
                taken = sum_reservations(balance.in_flight | balance.jobs, balance.used)
                if reservation.is_behind_others or any(
                    (since, other) < (arrived, request_id)
                    for other, (since, _) in balance.waiters.items()
                ):
                    taken = scope.limits
                total = taken.add(maximum)
                if scope.find_exceeded_limit(total, total, maximum) is None:
                    continue
                reservation.has_headroom = False
                if (index := scope.find_exceeded_limit(taken, minimum, maximum)) is not None:
                    reservation.blocked_by = (scope, index)
                    if not reservation.is_behind_others:
                        balance.waiters[request_id] = (arrived, now // 1 + _WAITER_TTL_SECONDS)
                    return ZERO, None
            return maximum, None

        released, reservation.amount = reservation.amount, ZERO
        if error := self.balances.update(reservation.keys, decide, released, used):
            raise error
        if not reservation.blocked_by:
            reservation.amount = maximum
        return not reservation.blocked_by

    def _wait(
        self,
        request: Request,
        context: RequestContext,
        reservation: _Reservation,
        demand: Demand,
        timeout: float,
    ) -> None:
        """Wait in the member's queue until `demand` is reserved. Raises a 429 after `timeout`."""
        deadline, wake = context.waited + timeout, threading.Event()
        with self._queue_lock:
            queue = self._queues.setdefault(request.member.id, deque())
            queue.append(wake)
        try:
            if queue[0] is not wake and not reservation.is_behind_others:
                # Another request was queued first. Remove the waiter entry that would block it.
                reservation.is_behind_others = True
                self._try_reserve(reservation, demand, ZERO)
            while True:
                remaining = deadline - context.waited
                # At its deadline every request tries, which finds the scope that blocks it.
                if reservation.is_behind_others and (queue[0] is wake or remaining <= 0):
                    # Members that share a scope are served round-robin, whatever their backlogs.
                    reservation.is_behind_others, reservation.arrived = False, self._clock.now()
                if not reservation.is_behind_others and self._try_reserve(
                    reservation, demand, ZERO
                ):
                    return
                if remaining <= 0:
                    assert reservation.blocked_by is not None
                    scope, index = reservation.blocked_by
                    raise scope.build_reserved_error(index, by_jobs=False)
                pause = POLL_INTERVAL if reservation.is_behind_others else _POLL_SECONDS
                self._engine.gate.sleep(request, context, min(max(remaining, 0.001), pause), wake)
        finally:
            with self._queue_lock:
                queue.remove(wake)
                if queue:
                    queue[0].set()
                else:
                    del self._queues[request.member.id]

    def _wake_first_waiters(self) -> None:
        for queue in list(self._queues.values()):
            with contextlib.suppress(IndexError):  # Its last request has just left.
                queue[0].set()

    def _take_usage(self, reservation: _Reservation, attempts: list[Attempt]) -> Amount:
        """Return the usage of those `attempts` that have not been counted, and mark them."""
        if len(attempts) == reservation.counted_attempts:
            return ZERO
        new_attempts = attempts[reservation.counted_attempts :]
        used = self._measure_usage(new_attempts, has_budget(reservation.scopes))
        reservation.counted_attempts = len(attempts)
        # A request that the upstream only rejected uses nothing.
        is_new_request = used.tokens > 0 and not reservation.is_request_counted
        reservation.is_request_counted |= is_new_request
        return Amount(int(is_new_request), used.tokens, used.nanodollars)

    def _measure_usage(self, attempts: list[Attempt], with_cost: bool) -> Amount:
        tokens, cost = 0, 0.0
        for attempt in attempts:
            attempt_usage = attempt.usage
            tokens += attempt_usage.total
            cost += (self._prices.get_cost(attempt, attempt_usage) or 0.0) if with_cost else 0.0
        return Amount(0, tokens, round(cost * NANODOLLARS))

    def _reconcile(self, scope: Scope) -> bool:
        """Raise the scope's spend to this month's usage, once a minute. Return whether it ran.

        The usage also has what was spent before the budget was set, and by scripts.
        """
        now = self._clock.now()
        elapsed = abs(now - self._reconciled_at.get(scope.key, -math.inf))
        if (
            not scope.limits[MONEY]
            or elapsed < _RECONCILE_SECONDS
            or self.balances.is_store_failing
        ):
            return False
        month = rollups.get_month_period(calendar.get_day(now))
        try:
            costs = rollups.read_costs(self._engine.stores[0], month)
        except StoreError:
            costs = {}
        cost = round(sum(usd for ids, usd in costs.items() if scope.includes(*ids)) * NANODOLLARS)

        def raise_spend(balances: list[Balance], later: float) -> tuple[Amount, None]:
            # A request is in the balance before it is in the usage, so the maximum counts it once.
            if calendar.format_month(later) == calendar.format_month(now):
                used = balances[0].used
                balances[0].used = used._replace(nanodollars=max(used.nanodollars, cost))
            return ZERO, None

        self.balances.update([scope.key], raise_spend)
        self._reconciled_at[scope.key] = now
        return True


def _is_billed(request: Request) -> bool:
    return request.operation.is_metered or bool(request.billed_model)


def _reserve_nothing(balances: list[Balance], now: float) -> tuple[Amount, None]:
    return ZERO, None


def _find_rejection(
    pairs: list[tuple[Scope, Balance]], demand: Demand, minimum: Amount, maximum: Amount, now: float
) -> ApiError | None:
    """Return the error if `minimum` would not fit even after all requests in flight have ended."""
    committed = [sum_reservations(balance.jobs, balance.used) for _, balance in pairs]

    def fits(amount: Amount) -> bool:
        return all(
            scope.find_exceeded_limit(taken, amount, maximum) is None
            for (scope, _), taken in zip(pairs, committed, strict=True)
        )

    for (scope, balance), taken in zip(pairs, committed, strict=True):
        if (index := scope.find_exceeded_limit(taken, minimum, maximum)) is None:
            continue
        advice = ""
        if demand.is_batch and (output_limit := demand.find_output_limit(fits)):
            advice = (
                " A batch must fit with the longest output that it allows. This one fits with "
                f"generationConfig.maxOutputTokens={output_limit} or less in each request."
            )
        if (exhausted := scope.find_exceeded_limit(balance.used, minimum, maximum)) is not None:
            return scope.build_exhausted_error(exhausted, balance, minimum, now, advice)
        return scope.build_reserved_error(index, by_jobs=True, advice=advice)
    return None
