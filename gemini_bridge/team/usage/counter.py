"""Counts and prices each request and stores the counts, off the request path."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from gemini_bridge.core.clock import Clock
from gemini_bridge.core.context import Attempt, RequestContext, generate_id, get_worker_id
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.usage import Usage
from gemini_bridge.store import Store
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.members.repository import load_member_labels
from gemini_bridge.team.pricing.prices import Prices
from gemini_bridge.team.usage import rollups
from gemini_bridge.team.usage.rollups import ALL_TIME, HOUR, OTHER_MODELS, Period, Row, StoredCounts

log = logging.getLogger(__name__)

# The backend name for a request that was rejected before any attempt.
NO_BACKEND = "(never sent)"
# The backend name for a request that the response cache answered.
RESPONSE_CACHE = "(response cache)"
_COUNTED_OPERATIONS = {Operation.UNSERVED, *(each for each in Operation if each.is_metered)}
_MAX_KNOWN_MODELS = 2 * rollups.MAX_MODELS


def _is_counted_request(context: RequestContext) -> bool:
    if context.action in _COUNTED_OPERATIONS:
        return True
    return context.usage.total > 0 and not context.is_automatic


class UsageCounter:
    """Counts finished requests that consume quota or tokens, and those for unserved routes."""

    def __init__(self, store: Store, clock: Clock, prices: Prices, member: str = "") -> None:
        self._store = store
        self._clock = clock
        self._member = member
        # Runs after requests are counted and before their usage is written.
        self.before_write: Callable[[], None] = lambda: None
        self._id = generate_id()
        self._prices = prices
        # Finished requests with their end times.
        self._uncounted: deque[tuple[float, RequestContext]] = deque()
        # By hour, member and group, backend and model.
        self._pending: dict[tuple[float, tuple[str, str], str, str], StoredCounts] = {}
        # Models that have responded at least once. Other names are counted under `OTHER_MODELS`.
        self._models: set[str] = set()
        self._flush_lock = threading.Lock()
        self._outbox: deque[tuple[Period, list[Row]]] = deque()
        self._batch_number = 0
        self._flusher = PeriodicTask(self.flush, "usage is buffered in memory until it recovers")

    def record_request(self, context: RequestContext) -> None:
        if context.member and (_is_counted_request(context) or context.usage.cache_token_hours):
            self._flusher.start()
            self._uncounted.append((self._clock.now(), context))

    def flush(self) -> None:
        """Write the pending counts. On `StoreError`, keep them for the next flush."""
        with self._flush_lock:
            for _ in range(len(self._uncounted)):
                self._count_request(*self._uncounted.popleft())
            self._write_outbox()
            if self._pending:
                self.before_write()
                self._fill_outbox()
                self._write_outbox()

    def close(self) -> None:
        self._flusher.stop()
        if not any(self._flusher.try_run(self.flush) for _ in range(2)):
            log.error("The store is still failing at shutdown, so some usage is lost.")

    def _count_request(self, at: float, context: RequestContext) -> None:
        assert context.member is not None
        hour = at // HOUR * HOUR
        member = (self._member or context.member.id, context.group_id)
        counts = None
        attempts = context.billed_attempts
        for attempt in attempts:
            # Tokens count for the attempt that consumed them, and the request for its last attempt.
            if (tokens := attempt.usage).total or attempt is attempts[-1]:
                model_exists = attempt.answered or attempt.reported.prompt > 0
                counts = self._get_counts(
                    hour, member, attempt.backend, attempt.model, model_exists
                )
                counts.input_tokens += tokens.prompt
                counts.cached_tokens += tokens.cached
                counts.output_tokens += tokens.output
                counts.thought_tokens += tokens.thoughts
                counts.tool_tokens += tokens.tool_prompt
                if (cost := self._prices.get_cost(attempt, tokens)) is None:
                    counts.unpriced_tokens += tokens.total
                else:
                    counts.cost += cost
                    counts.refunded_usd += max(-cost, 0.0)
                    counts.cache_saving_usd += self._get_cache_saving(attempt, tokens, cost)
        if counts is None:
            is_hit = context.cache_status == "hit"
            backend = RESPONSE_CACHE if is_hit else NO_BACKEND
            counts = self._get_counts(hour, member, backend, context.model[:128], is_hit)
        if not _is_counted_request(context):
            return
        counts.calls += 1
        if context.reason:
            counts.cancelled += context.outcome == "cancelled"
            counts.errors += context.outcome == "error"
        if context.waited > 0:
            counts.waited_ms += round(context.waited * 1000)
        if len(context.attempts) > 1 and context.attempts[-1].answered:
            counts.absorbed_429 += context.failed_attempts.count(429)
            counts.absorbed_503 += context.failed_attempts.count(503)

    def _get_cache_saving(self, attempt: Attempt, usage: Usage, cost: float) -> float:
        """Return the cost that `attempt` would have had with no cache, less its `cost`."""
        if usage.cache_token_hours:  # It created, extended or deleted a cache.
            return -cost
        if not (usage.cached or usage.cache_written):
            return 0.0
        uncached = replace(usage, cached=0, cache_written=0, cached_media=None)
        return (self._prices.get_cost(attempt, uncached) or 0.0) - cost

    def _get_counts(
        self, hour: float, member: tuple[str, str], backend: str, model: str, model_exists: bool
    ) -> StoredCounts:
        if model not in self._models:
            if model_exists and len(self._models) < _MAX_KNOWN_MODELS:
                self._models.add(model)
            elif len(self._pending) > rollups.MAX_ROWS:
                model = OTHER_MODELS
        key = (hour, member, backend, model)
        if (counts := self._pending.get(key)) is None:
            counts = self._pending[key] = StoredCounts()
        return counts

    def _fill_outbox(self) -> None:
        if any(model not in self._models for *_, model in self._pending):
            # The model may have responded in another worker, or before a restart.
            self._models.update(
                [row.model for row in rollups.read_rows(self._store, [ALL_TIME])[0]]
            )
        # A script's usage goes to the member that has its name at this moment, if one does.
        script_id = self._member and load_member_labels(self._store).get_id(self._member)
        pending, self._pending = self._pending, {}
        by_hour: dict[float, list[Row]] = {}
        for (hour, (member, group), backend, model), counts in pending.items():
            known_model = model if model in self._models else OTHER_MODELS
            row = Row(script_id or member, backend, known_model, counts, group)
            by_hour.setdefault(hour, []).append(row)
        for hour, rows in by_hour.items():
            self._outbox += [(period, rows) for period in rollups.list_periods_at(hour)]

    def _write_outbox(self) -> None:
        writer = get_worker_id(self._id[:8])
        while self._outbox:
            rollups.write_rows(self._store, *self._outbox[0], writer, self._batch_number)
            self._outbox.popleft()
            self._batch_number += 1
