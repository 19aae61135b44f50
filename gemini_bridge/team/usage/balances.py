"""The usage and reservations of each scope, shared by all workers through the store.

A scope is an entity with limits: a member, a group or the whole bridge. Each worker stores the
total of its own reservations under a lease, so a dead worker's reservations expire.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec import Struct

from gemini_bridge.core.clock import Clock
from gemini_bridge.core.context import generate_id, get_worker_id
from gemini_bridge.core.member import Member
from gemini_bridge.store import Store
from gemini_bridge.store.base import Codec, Values
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.usage import calendar

T = TypeVar("T")

NANODOLLARS = 10**9
TOTAL_KEY = "balance:total"
LEASE_SECONDS = 25.0
_RENEW_AFTER_SECONDS = 5.0
# A batch job expires at Google after two days.
_JOB_TTL_SECONDS = 3 * 24 * 3600.0
_TTL_SECONDS = 40 * 24 * 3600.0
_WRITE_NUMBER_TTL_SECONDS = 3600.0


class Amount(NamedTuple):
    """Requests and tokens per day, and nanodollars per month. As a limit, 0 means unlimited."""

    requests: int = 0
    tokens: int = 0
    # Integers, so that sums of reservations return to exactly zero.
    nanodollars: int = 0

    def add(self, other: "Amount", sign: int = 1) -> "Amount":
        return Amount(
            self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2]
        )


ZERO = Amount()


class Balance(Struct, omit_defaults=True):
    day_end: float = 0.0
    month_end: float = 0.0
    used: Amount = ZERO
    # By worker: the total that its requests have reserved, and when its lease expires.
    in_flight: dict[str, tuple[Amount, float]] = {}
    # By the id of the request that created a job: its reservation, and when that expires.
    jobs: dict[str, tuple[Amount, float]] = {}
    # By the id of a request that waits for this scope: its arrival, and when the entry expires.
    waiters: dict[str, tuple[float, float]] = {}
    # By worker: the number of its last write of usage, and when the entry expires.
    write_numbers: dict[str, tuple[int, float]] = {}

    def drop_expired(self, now: float) -> None:
        if now >= self.day_end:
            self.day_end = calendar.get_period_ends(now)[0]
            self.used = Amount(nanodollars=self.used.nanodollars)
            # A job's requests and tokens belong to the day of its creation.
            for job_id, (amount, expiry) in self.jobs.items():
                self.jobs[job_id] = (Amount(nanodollars=amount.nanodollars), expiry)
        if now >= self.month_end:
            self.month_end = calendar.get_period_ends(now)[1]
            self.used = Amount(self.used.requests, self.used.tokens)
        if self.in_flight:
            self.in_flight = _drop_expired(self.in_flight, now, LEASE_SECONDS)
        if self.jobs:
            self.jobs = _drop_expired(self.jobs, now, _JOB_TTL_SECONDS)
        if self.waiters:
            self.waiters = _drop_expired(self.waiters, now, LEASE_SECONDS)
        if self.write_numbers:
            self.write_numbers = _drop_expired(self.write_numbers, now, _WRITE_NUMBER_TTL_SECONDS)


def _drop_expired(
    entries: dict[str, tuple[T, float]], now: float, ttl_seconds: float
) -> dict[str, tuple[T, float]]:
    """Return unexpired `entries`, capped at `now + ttl_seconds` in case the clock was set back."""
    latest = now + ttl_seconds
    return {key: (value, min(end, latest)) for key, (value, end) in entries.items() if end > now}


def sum_reservations(entries: dict[str, tuple[Amount, float]], total: Amount = ZERO) -> Amount:
    """Return the sum of the amounts in `entries`, added to `total`."""
    for amount, _ in entries.values():
        total = total.add(amount)
    return total


def get_member_key(member: Member) -> str:
    return f"balance:member:{member.id}"


def get_group_key(group_id: str) -> str:
    return f"balance:group:{group_id}"


_CODEC: Codec[Balance] = Codec(Balance, Balance)


def read_balances(store: Store, keys: Sequence[str], now: float) -> list[Balance]:
    balances = [_CODEC.decode(value) for value in store.read(keys)]
    for balance in balances:
        balance.drop_expired(now)
    return balances


@dataclass(slots=True)
class _Changes:
    """Changes to one balance that the store has not acknowledged."""

    # Usage and new jobs.
    added: Balance = field(default_factory=Balance)
    # The id and the final usage of each ended job.
    ended_jobs: tuple[tuple[str, Amount], ...] = ()
    # The first write that included them, or 0. A write that raised may still have been applied.
    write_number: int = 0

    def apply_to(self, balance: Balance, now: float) -> None:
        self.added.drop_expired(now)
        balance.used = balance.used.add(self.added.used)
        balance.jobs |= self.added.jobs
        for job_id, used in self.ended_jobs:
            job = balance.jobs.pop(job_id, None)
            is_from_today = job is None or job[0].requests > 0
            balance.used = balance.used.add(used if is_from_today else Amount(0, 0, used[2]))


@dataclass(slots=True)
class _LocalState:
    """One worker's cached balance and pending changes for one scope."""

    reserved: Amount = ZERO
    # Used when the store is failing, or has lost the record.
    last_stored: bytes | None = None
    stored_at: float = -math.inf
    last_used: Amount | None = None
    # The oldest first. It has more than one element only after a failed write.
    unstored: list[_Changes] = field(default_factory=list)


# Takes the balances, which it may mutate, and the time. Returns the amount to reserve and a result.
DecisionFunction = Callable[[list[Balance], float], tuple[Amount, T]]


class BalanceRepository:
    """Changes the balances of several scopes atomically.

    While the store is failing, a worker continues from the balances that it last read, and adds
    its changes to the store later.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._id = generate_id()[:8]
        self._lock = threading.RLock()  # The garbage collector may settle an abandoned stream.
        self._local: defaultdict[str, _LocalState] = defaultdict(_LocalState)
        self._timer = PeriodicTask(self.flush, "limits and budgets are being counted locally", 0.5)

    @property
    def is_store_failing(self) -> bool:
        return self._timer.is_failing

    def get_last_used(self, key: str) -> Amount | None:
        """Return the usage that this worker last saw for `key`, without reading the store."""
        return self._local[key].last_used

    def update(
        self,
        keys: Sequence[str],
        decide: DecisionFunction[T],
        released: Amount = ZERO,
        used: Amount = ZERO,
    ) -> T:
        """Release `released`, count `used`, then reserve what `decide` returns, in one step."""
        with self._lock:
            self.release(keys, released, used)
            results: list[tuple[Amount, T]] = []
            if self._timer.is_failing or not self._timer.try_run(
                lambda: self._write_balances(keys, decide, results)
            ):
                now = self._clock.now()
                results.append(decide([self._load_balance(key, None, now) for key in keys], now))
            reserved, result = results[-1]
            for key in keys if reserved is not ZERO else ():
                self._local[key].reserved = self._local[key].reserved.add(reserved)
        self._timer.start()
        return result

    def release(self, keys: Sequence[str], released: Amount, used: Amount) -> None:
        """Release `released` and count `used`. The next `update` or `flush` stores that."""
        if released is ZERO and used is ZERO:
            return
        with self._lock:
            for key in keys:
                local = self._local[key]
                local.reserved = local.reserved.add(released, -1)
                added = self._get_open_changes(local).added
                added.used = added.used.add(used)

    def begin_job(self, keys: Sequence[str], job_id: str, amount: Amount) -> None:
        """Keep `amount` reserved until `end_job`. The next `update` of `keys` stores it."""
        with self._lock:
            for key in keys:
                expiry = self._clock.now() + _JOB_TTL_SECONDS
                self._get_open_changes(self._local[key]).added.jobs[job_id] = (amount, expiry)

    def end_job(self, keys: Sequence[str], job_id: str, used: Amount) -> None:
        """Replace the job's reservation with `used`. The next `update` of `keys` stores it."""
        with self._lock:
            for key in keys:
                self._get_open_changes(self._local[key]).ended_jobs += ((job_id, used),)

    def flush(self) -> None:
        """Renew this worker's leases, and store its delayed changes."""
        if self._timer.is_failing:
            # Tested without the lock, so that no request waits for a store that is still down.
            self._store.update(["team:probe"], lambda stored: [b"0" if stored[0] == b"1" else b"1"])
        with self._lock:
            now = self._clock.now()
            for key, local in list(self._local.items()):
                is_due = abs(now - local.stored_at) >= _RENEW_AFTER_SECONDS
                is_outdated = local.unstored or self._timer.is_failing
                if is_outdated or (is_due and local.reserved != ZERO):
                    self._write_balances([key], lambda balances, now: (ZERO, None), [])

    def close(self) -> None:
        self._timer.stop()
        self._timer.try_run(self.flush)

    def _get_open_changes(self, local: _LocalState) -> _Changes:
        """Return the changes of `local` that no write has included yet."""
        if not local.unstored or local.unstored[-1].write_number:
            local.unstored.append(_Changes())
        local.unstored[-1].added.drop_expired(self._clock.now())
        return local.unstored[-1]

    def _write_balances(
        self, keys: Sequence[str], decide: DecisionFunction[T], results: list[tuple[Amount, T]]
    ) -> None:
        written: list[tuple[Balance, bytes]] = []
        # Unlike a counter, this still increases if a new worker reuses a process id.
        write_number = time.monotonic_ns()

        def apply_decision(stored: Values) -> Values:
            now = self._clock.now()
            balances = [self._load_balance(*pair, now) for pair in zip(keys, stored, strict=True)]
            results.append(decide(balances, now))
            written.clear()
            for key, balance in zip(keys, balances, strict=True):
                if results[-1][0] is not ZERO:
                    self._set_lease(balance, self._local[key].reserved.add(results[-1][0]), now)
                if unstored := self._local[key].unstored:
                    number = unstored[-1].write_number = unstored[-1].write_number or write_number
                    expiry = now // 1 + _WRITE_NUMBER_TTL_SECONDS
                    balance.write_numbers[get_worker_id(self._id)] = (number, expiry)
                written.append((balance, _CODEC.encode(balance)))
            return [value for _, value in written]

        self._store.update(keys, apply_decision, _TTL_SECONDS)
        for key, (balance, value) in zip(keys, written, strict=True):
            local = self._local[key]
            local.last_stored, local.last_used = value, balance.used
            local.stored_at, local.unstored = self._clock.now(), []

    def _load_balance(self, key: str, stored: bytes | None, now: float) -> Balance:
        """Decode `stored`, and add this worker's reservations and unstored changes."""
        local = self._local[key]
        balance = _CODEC.decode(stored or local.last_stored)
        stored_number, _ = balance.write_numbers.get(get_worker_id(self._id), (0, 0.0))
        balance.drop_expired(now)
        for changes in local.unstored:
            if not 0 < changes.write_number <= stored_number:
                changes.apply_to(balance, now)
        self._set_lease(balance, local.reserved, now)
        return balance

    def _set_lease(self, balance: Balance, reserved: Amount, now: float) -> None:
        worker_id = get_worker_id(self._id)
        if reserved == ZERO:
            balance.in_flight.pop(worker_id, None)
        else:
            # In whole seconds, so that a request that polls seldom changes the record.
            balance.in_flight[worker_id] = (reserved, now // 1 + LEASE_SECONDS)
