"""Requests that are delayed outside the gate's queue, shared between workers through the store.

The queue is visible in the gate's state. A request in a retry backoff, in a repeated attempt or
deferred by a policy is not in it, so each worker publishes those from a background thread.
"""

import threading
from typing import Literal

from msgspec import Struct

from gemini_bridge.core.clock import Clock
from gemini_bridge.core.context import Attempt, RequestContext, generate_id, get_worker_id
from gemini_bridge.store import Store
from gemini_bridge.store.base import Codec, CorruptStoreError, Values
from gemini_bridge.store.periodic import PeriodicTask

_KEY = "delays"
_PUBLISH_INTERVAL_SECONDS = 0.5
# A dead worker's snapshot is ignored after this long.
_TTL_SECONDS = 5.0

_Kind = Literal["backoff", "attempt", "deferred"]


class Delay(Struct, frozen=True, array_like=True):
    kind: _Kind
    member: str
    backend: str
    model: str
    # The last failed attempt's.
    status: int = 0
    reason: str = ""
    # When a backoff ends.
    until: float = 0.0
    service_tier: str = ""


class _Snapshot(Struct):
    at: float
    delays: list[Delay]


_CODEC: Codec[dict[str, _Snapshot]] = Codec(dict[str, _Snapshot], dict)


class DelayTracker:
    """Its thread starts with the first delay. With `store=None` it publishes nothing.

    A delay lasts until the next one replaces it, so no snapshot misses a request between two steps.
    """

    def __init__(self, store: Store | None, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._id = generate_id()
        self._delays: dict[RequestContext, Delay] = {}
        self._has_snapshot = False
        self._publish_lock = threading.Lock()
        self._publisher = self._build_publisher()

    def record_attempt(self, context: RequestContext) -> None:
        """Record the latest attempt of `context` as a delay, if the one before it failed."""
        attempts = context.attempts
        if len(attempts) > 1 and attempts[-2].failed:
            self._record_delay(context, "attempt", attempts[-1], attempts[-2])
        else:
            self.remove_delay(context)

    def record_backoff(self, context: RequestContext, until: float) -> None:
        if context.attempts:
            failed = context.attempts[-1]
            self._record_delay(context, "backoff", failed, failed, until)

    def record_deferral(self, context: RequestContext, attempt: Attempt) -> None:
        self._record_delay(context, "deferred", attempt, Attempt())

    def remove_delay(self, context: RequestContext) -> None:
        self._delays.pop(context, None)

    def publish_snapshot(self) -> None:
        """Replace this worker's snapshot in the store, or delete it if nothing is delayed."""
        with self._publish_lock:
            delays = self._list_delays()
            if not (self._store and (delays or self._has_snapshot)):
                return

            def replace_snapshot(stored: Values) -> Values:
                now = self._clock.now()
                snapshots = _decode_live_snapshots(stored[0], now)
                snapshots[get_worker_id(self._id)] = _Snapshot(now, delays)
                snapshots = {id_: each for id_, each in snapshots.items() if each.delays}
                return [_CODEC.encode(snapshots) if snapshots else None]

            self._store.update([_KEY], replace_snapshot, _TTL_SECONDS)
            self._has_snapshot = bool(delays)

    def read_delays(self, now: float) -> list[Delay]:
        """Return the delayed requests of all workers. Raises `StoreError`.

        This worker's are read from memory, since its snapshot can list a request that has ended.
        """
        stored = self._store.read([_KEY])[0] if self._store else None
        snapshots = _decode_live_snapshots(stored, now)
        snapshots[get_worker_id(self._id)] = _Snapshot(now, self._list_delays())
        return [delay for snapshot in snapshots.values() for delay in snapshot.delays]

    def close(self) -> None:
        """Stop the thread and publish the last changes. A later delay starts a new thread."""
        publisher, self._publisher = self._publisher, self._build_publisher()
        publisher.stop()
        if not publisher.is_failing:
            publisher.try_run(self.publish_snapshot)

    def _list_delays(self) -> list[Delay]:
        return [delay for context, delay in self._delays.copy().items() if not context.is_queued]

    def _record_delay(
        self,
        context: RequestContext,
        kind: _Kind,
        current: Attempt,
        failed: Attempt,
        until: float = 0.0,
    ) -> None:
        if self._store:
            self._publisher.start()
        self._delays[context] = Delay(
            kind,
            _get_member_name(context),
            current.backend,
            current.model,
            failed.status,
            failed.reason,
            until,
            current.reported.tier or "",
        )

    def _build_publisher(self) -> PeriodicTask:
        return PeriodicTask(
            self.publish_snapshot, "retries are not shown", _PUBLISH_INTERVAL_SECONDS
        )


def _get_member_name(context: RequestContext) -> str:
    return context.member.name if context.member else ""


def _decode_live_snapshots(stored: bytes | None, now: float) -> dict[str, _Snapshot]:
    try:
        snapshots = _CODEC.decode(stored)
    except CorruptStoreError:  # Each worker's next snapshot repairs it.
        return {}
    return {id_: each for id_, each in snapshots.items() if abs(now - each.at) < _TTL_SECONDS}
