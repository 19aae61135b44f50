"""Substitutes a cache for a request's prefix, and carries out the planner's decisions."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from gemini_bridge.core.context import Attempt, RequestContext
from gemini_bridge.core.errors import ApiError, CacheRejected, ClientDisconnected, format_traceback
from gemini_bridge.core.member import Member
from gemini_bridge.core.request import Request, RequestMetadata
from gemini_bridge.core.usage import Usage
from gemini_bridge.engine import Engine
from gemini_bridge.engine.policy import Policy
from gemini_bridge.formats.bounded_cache import BoundedCache
from gemini_bridge.formats.gemini.prefixes import SplitPrompt, split_prompt
from gemini_bridge.policies.affinity import MIN_CACHED_TOKENS
from gemini_bridge.policies.context_cache.client import (
    SUPPORT_TTL_SECONDS,
    CacheClient,
    apply_creation_error,
)
from gemini_bridge.policies.context_cache.planner import (
    IMPLICIT_CACHE_TOKENS,
    MAX_TTL_SECONDS,
    OPERATION_TIMEOUT_SECONDS,
    Cache,
    CacheSupport,
    Creation,
    Extension,
    Planner,
    PrefixRecord,
    TokenRates,
)
from gemini_bridge.policies.reservations import Reservations
from gemini_bridge.store.base import Codec, Values
from gemini_bridge.store.best_effort import BestEffortStore
from gemini_bridge.team.pricing.prices import Prices

log = logging.getLogger(__name__)

T = TypeVar("T")

_RECORD_TTL_SECONDS = MAX_TTL_SECONDS + OPERATION_TIMEOUT_SECONDS
# The following limits are for each worker. The first is for each member and `MAX_TTL_SECONDS`.
_MAX_NEW_CONVERSATIONS = 1000
# A prompt stays in memory until its request ends, since only then is its size in tokens known.
_MAX_RETAINED_BYTES = 32 * 2**20
_MAX_OPERATIONS = 8
_SHUTDOWN_SECONDS = 2.0
# The start of a body identifies its client well enough to predict an implicit cache hit.
_FINGERPRINT_BYTES = 2048

_RECORD: Codec[PrefixRecord] = Codec(PrefixRecord, PrefixRecord, ignore_damage=True)
_SUPPORT: Codec[CacheSupport] = Codec(CacheSupport, CacheSupport, ignore_damage=True)
_DEBT: Codec[float] = Codec(float, float, ignore_damage=True)


@dataclass(slots=True)
class _Observation:
    """One attempt that may use a cache, or lead to one."""

    attempt: Attempt
    member: Member
    metadata: RequestMetadata
    fingerprint: Hashable
    support_key: str
    session_id: str
    end_user: str
    support: CacheSupport | None = None
    # `None` if the prompt is not tracked.
    prompt: SplitPrompt | None = None
    retained_bytes: int = 0
    cache: Cache | None = None
    # The cache with which an earlier attempt of the request failed.
    rejected_cache: Cache | None = None


class ContextCache(Policy):
    def __init__(self, engine: Engine, prices: Prices, reservations: Reservations) -> None:
        self._engine = engine
        self._clock = engine.clock
        self._prices = prices
        self._reservations = reservations
        self._store = BestEffortStore(engine.stores[0], engine.clock)
        # By fingerprint, whether implicit caching served the last large prompt.
        self._implicit_hits: BoundedCache[bool] = BoundedCache(2**20, lambda _: 0)
        self._open: dict[RequestContext, _Observation] = {}
        self._lock = threading.Lock()
        self._retained_bytes = 0
        self._period = 0.0
        self._conversation_counts: Counter[str] = Counter()
        self._executor = ThreadPoolExecutor(_MAX_OPERATIONS, "context-cache")
        self._operations: set[Future[None]] = set()
        self._is_closed = False

    def before_attempt(
        self, request: Request, context: RequestContext, attempt: Attempt
    ) -> Request:
        backend, metadata = self._engine.backends[attempt.backend], request.metadata
        if (
            not (backend.config.has_context_cache and request.operation.is_generation)
            or not backend.config.get_traits(attempt.model).stores_caches
            or (
                metadata.bounds.prompt_tokens < MIN_CACHED_TOKENS
                and not metadata.bounds.unbounded_prompts
            )
        ):
            return request
        target = f"{backend.provider.quota_id}:{attempt.model}"
        fingerprint = (request.member.id, target, hash(request.body[:_FINGERPRINT_BYTES]))
        observation = _Observation(
            attempt,
            request.member,
            metadata,
            fingerprint,
            f"context-cache:support:{target}",
            context.session_id,
            context.end_user,
        )
        if previous := self._take_observation(context):
            # After an overload or a quota error, the same cache is still worth using.
            has_failed = previous.attempt.failed and previous.attempt.status not in (429, 503)
            observation.rejected_cache = previous.rejected_cache or (
                previous.cache if has_failed else None
            )
        self._open[context] = observation
        if metadata.tokens >= IMPLICIT_CACHE_TOKENS and self._implicit_hits.get(fingerprint):
            return request
        may_use_cache = not any(each.reason == CacheRejected.reason for each in context.attempts)
        may_use_cache &= observation.rejected_cache is None
        return replace(request, apply_cache=partial(self._apply_cache, observation, may_use_cache))

    def settle(self, context: RequestContext) -> None:
        if not (observation := self._take_observation(context)):
            return
        attempt = observation.attempt
        usage = attempt.reported
        if not (attempt.answered and usage.prompt and usage.is_plausible):
            return
        if usage.prompt >= IMPLICIT_CACHE_TOKENS:
            is_hit = not observation.cache and 2 * usage.cached >= usage.prompt
            self._implicit_hits.put(observation.fingerprint, is_hit)
        if observation.retained_bytes and (rates := self._get_rates(attempt)):
            self._record_request(observation, rates)

    def wait_for_operations(self, timeout_seconds: float | None = None) -> None:
        """Wait until the creations and extensions that have started have ended."""
        wait(self._operations.copy(), timeout_seconds)

    def poll(self) -> None:
        """Cancel an operation after `close`. This object is the client of its own operations."""
        if self._is_closed:
            raise ClientDisconnected

    def close(self) -> None:
        """Leave the caches to the other workers. Their TTLs end them otherwise."""
        self.wait_for_operations(_SHUTDOWN_SECONDS)
        self._is_closed = True
        self._executor.shutdown()

    def _apply_cache(self, observation: _Observation, may_use_cache: bool, body: bytes) -> bytes:
        """Return `body`, with a cache in place of its prefix if one matches."""
        prompt = split_prompt(body, f"{observation.member.id} {observation.support_key}")
        if prompt is None:
            return body
        *records, support = self._store.read([*_list_record_keys(prompt), observation.support_key])
        observation.support, now = _SUPPORT.decode(support), self._clock.now()
        if now < observation.support.unavailable_until:
            return body
        if self._admit_prompt(observation.member, len(body), is_new=records[1] is None):
            observation.prompt, observation.retained_bytes = prompt, len(body)
        planner = Planner(prompt, _RECORD.decode(records[0]), _RECORD.decode(records[1]), now)
        if not (may_use_cache and (cache := planner.select_cache())):
            return body
        observation.cache, observation.attempt.uses_context_cache = cache, True
        return prompt.build_remainder(cache.turn_count, cachedContent=cache.name)

    def _admit_prompt(self, member: Member, size: int, is_new: bool) -> bool:
        """Return whether the limits on memory and on stored records allow tracking a prompt."""
        with self._lock:
            if (period := self._clock.now() // MAX_TTL_SECONDS) != self._period:
                self._period, self._conversation_counts = period, Counter()
            self._conversation_counts[member.id] += is_new
            if self._retained_bytes + size > _MAX_RETAINED_BYTES:
                return False
            self._retained_bytes += size
            return True

    def _take_observation(self, context: RequestContext) -> _Observation | None:
        observation = self._open.pop(context, None)
        if observation and observation.retained_bytes:
            with self._lock:
                self._retained_bytes -= observation.retained_bytes
        return observation

    def _get_rates(self, attempt: Attempt) -> TokenRates | None:
        """Return the rates for a prompt like that of `attempt`, or `None` if no cache can pay."""
        tokens, tier = attempt.reported.prompt, attempt.reported.tier or ""
        get_tariff = partial(
            self._prices.get_tariff, attempt.backend, attempt.model, attempt.started
        )
        if not ((standard := get_tariff()) and (served := get_tariff(tier))):
            return None
        discount = served.get_cost(Usage(tokens)) - served.get_cost(Usage(tokens, cached=tokens))
        creation, storage = standard.get_cost(Usage(tokens)), standard.cache_storage / 1e6 / 3600
        return TokenRates(creation / tokens, discount / tokens, storage) if discount > 0 else None

    def _record_request(self, observation: _Observation, rates: TokenRates) -> None:
        support, attempt = observation.support, observation.attempt
        assert support is not None
        if len(self._operations) >= _MAX_OPERATIONS:
            support = replace(support, paused_until=self._clock.now() + OPERATION_TIMEOUT_SECONDS)

        def record_request(planner: Planner) -> Creation | Extension | None:
            if observation.rejected_cache:
                planner.remove_cache(observation.rejected_cache.name)
            has_media = observation.metadata.bounds.has_media
            return planner.record_request(
                attempt.reported, observation.cache, rates, support, has_media
            )

        if (plan := self._update_records(observation, record_request)) and not self._is_closed:
            operation = self._executor.submit(self._run_operation, observation, plan)
            self._operations.add(operation)
            operation.add_done_callback(self._operations.discard)

    def _update_records(
        self, observation: _Observation, change: Callable[[Planner], T]
    ) -> T | None:
        """Apply `change` atomically. Return its result, or `None` if the store is failing."""
        prompt, member, result = observation.prompt, observation.member, None
        assert prompt is not None
        may_add = self._conversation_counts[member.id] <= _MAX_NEW_CONVERSATIONS

        def update_values(values: Values) -> Values:
            nonlocal result
            preamble, conversation = _RECORD.decode(values[0]), _RECORD.decode(values[1])
            debt = _DEBT.decode(values[2])
            result = change(
                planner := Planner(prompt, preamble, conversation, self._clock.now(), debt)
            )
            return [
                _RECORD.encode(preamble) if may_add or values[0] else None,
                _RECORD.encode(conversation) if may_add or values[1] else None,
                _DEBT.encode(planner.debt) if planner.debt else None,
            ]

        keys = [*_list_record_keys(prompt), f"context-cache:debt:{member.id}"]
        return result if self._store.update(keys, update_values, _RECORD_TTL_SECONDS) else None

    def _run_operation(self, observation: _Observation, plan: Creation | Extension) -> None:
        attempt = observation.attempt
        client = CacheClient(
            self._engine,
            self._reservations,
            self,
            observation.member,
            attempt.backend,
            attempt.model,
            observation.session_id,
            observation.end_user,
        )
        try:
            with contextlib.suppress(ApiError, ClientDisconnected):
                if isinstance(plan, Creation):
                    self._create_cache(client, observation, plan)
                else:
                    self._extend_cache(client, observation, plan)
        except Exception as bug:  # noqa: BLE001 - the executor would discard it
            log.error("A context cache operation failed: %s", format_traceback(bug))

    def _create_cache(self, client: CacheClient, observation: _Observation, plan: Creation) -> None:
        assert observation.prompt is not None
        max_tokens = observation.attempt.reported.prompt
        try:
            cache = client.create_cache(
                observation.prompt, plan.cache, plan.ttl_seconds, max_tokens
            )
        except ApiError as error:
            self._record_creation_error(observation, error)
            raise

        def add_cache(planner: Planner) -> bool:
            if plan.superseded:
                planner.remove_cache(plan.superseded.name)
            record = planner.get_record(cache.turn_count)
            record.caches.append(cache)
            record.locked_until = 0.0
            return True

        # No request can use a cache that was not stored.
        if obsolete := plan.superseded if self._update_records(observation, add_cache) else cache:
            client.delete_cache(obsolete)

    def _record_creation_error(self, observation: _Observation, error: ApiError) -> None:
        before, now = observation.support, self._clock.now()
        assert before is not None
        if (after := apply_creation_error(before, error, now)) != before:
            value = _SUPPORT.encode(after)
            self._store.update([observation.support_key], lambda _: [value], SUPPORT_TTL_SECONDS)
        if after.unavailable_until > now:
            log.warning(
                "Backend '%s' answered %d to a cache for %s, so context caching is off for a day.",
                observation.attempt.backend,
                error.code,
                observation.attempt.model,
            )

    def _extend_cache(
        self, client: CacheClient, observation: _Observation, plan: Extension
    ) -> None:
        expires = client.extend_cache(plan.cache, plan.ttl_seconds)

        def set_expiry(planner: Planner) -> None:
            for cache in planner.get_record(plan.cache.turn_count).caches:
                if cache.name == plan.cache.name:
                    cache.expires, cache.group_id = expires, client.member.group_id

        self._update_records(observation, set_expiry)


def _list_record_keys(prompt: SplitPrompt) -> list[str]:
    """Return the store keys of the preamble's record and of the conversation's."""
    return [f"context-cache:prefix:{prompt.get_digest(turn_count)}" for turn_count in (0, 1)]
