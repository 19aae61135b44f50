"""Decides which cache a request uses, and when to create or extend one. It does no I/O.

A prefix is cached once the premium paid for sending it uncached has reached the cost of creating
the cache. A cache cannot grow, so the same rule replaces that of a growing conversation.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from gemini_bridge.core.usage import Usage
from gemini_bridge.formats.gemini.prefixes import SplitPrompt
from gemini_bridge.policies.affinity import MIN_CACHED_TOKENS

MIN_TTL_SECONDS, MAX_TTL_SECONDS = 300.0, 900.0
# The time for one upstream operation, after which another worker may repeat it.
OPERATION_TIMEOUT_SECONDS = 60.0
# Implicit caching is reliable on Gemini 3 from about this size.
# https://github.com/googleapis/python-genai/issues/2064
IMPLICIT_CACHE_TOKENS = 17_000
_EXPIRY_MARGIN_SECONDS = 5.0
# A request is remembered by the digests of its prefixes that omit this many turns.
_CHECKPOINT_OFFSETS = (0, 1, 2, 4, 8, 16, 64)
_MAX_BRANCHES = 8
# The share of a member's debt that is added to the premium which the next cache requires.
_DEBT_WEIGHT = 0.25


class Ending(IntEnum):
    """The turn with which a cache ends. Each rejection by the upstream selects the next."""

    # The remainder begins with a user turn. The Gemini API is known to accept this.
    BEFORE_USER_TURN = 0
    # Vertex AI reportedly rejects a cache that ends with a model turn or a tool result.
    # https://github.com/BerriAI/litellm/pull/35172
    AFTER_USER_TURN = 1
    AFTER_USER_MESSAGE = 2


class CacheSupport(Struct, omit_defaults=True):
    """What failed creations have shown about one model on one backend."""

    min_tokens: int = MIN_CACHED_TOKENS
    ending: Ending = Ending.BEFORE_USER_TURN
    # It has no caches at all until the first time, and accepts no new one until the second.
    unavailable_until: float = 0.0
    paused_until: float = 0.0


class Cache(Struct, array_like=True):
    name: str
    digest: str
    turn_count: int
    tokens: int
    # The prefix's size in a request. It includes restored reasoning, which no cache holds.
    prompt_tokens: int
    # A conversation of this size is sent uncached, since an explicit cache hides implicit caching.
    probe_tokens: int
    expires: float
    locked_until: float = 0.0
    # The group that last paid for its storage, and receives a refund. `None` if it is unknown.
    group_id: str | None = None


class Branch(Struct, array_like=True):
    """The latest request of one conversation."""

    digests: dict[int, str]
    turn_count: int
    tokens: int
    seen_at: float
    # The requests that have led to this one, and the turns that it shared with the previous one.
    request_count: int = 1
    repeated_turn_count: int = 0
    # US dollars that a cache of the repeated prefix would have saved beyond `cache_name`.
    premium: float = 0.0
    cache_name: str = ""
    # Its client rewrites recent turns, as those do that drop a finished turn's signatures.
    is_rewritten: bool = False


class PrefixRecord(Struct, omit_defaults=True):
    """The requests and caches that share a preamble, or a preamble and a first turn."""

    branches: list[Branch] = []
    caches: list[Cache] = []
    # No creation may start before this time.
    locked_until: float = 0.0


class TokenRates(NamedTuple):
    """US dollars for one token."""

    creation: float
    # Saved each time that it is read from a cache.
    discount: float
    storage_per_second: float


class Creation(NamedTuple):
    # It has no `name`, and its `tokens` are an estimate.
    cache: Cache
    ttl_seconds: float
    # The cache to delete afterwards, which no other conversation uses.
    superseded: Cache | None


class Extension(NamedTuple):
    cache: Cache
    ttl_seconds: float


class _Match(NamedTuple):
    branch: Branch
    turn_count: int
    # The request is the branch's next one, and not another conversation with the same beginning.
    is_continuation: bool


@dataclass(slots=True)
class Planner:
    """The stored state for one `prompt`. `record_request` changes it in place."""

    prompt: SplitPrompt
    preamble: PrefixRecord
    conversation: PrefixRecord
    now: float
    # US dollars that the member's recent caches have cost beyond what they have saved.
    debt: float = 0.0

    def select_cache(self) -> Cache | None:
        """Return the cache with the longest prefix of the prompt, unless none should be used."""
        caches = [
            cache
            for cache in self.preamble.caches + self.conversation.caches
            if cache.turn_count < self.prompt.turn_count
            and cache.expires > self.now + _EXPIRY_MARGIN_SECONDS
        ]
        digests = self.prompt.get_digests([cache.turn_count for cache in caches])
        matching = [cache for cache in caches if digests[cache.turn_count] == cache.digest]
        cache = max(matching, key=lambda each: each.turn_count, default=None)
        if cache and any(each.tokens >= cache.probe_tokens for each in self.conversation.branches):
            match = self._find_match()
            if match and match.is_continuation and match.branch.tokens >= cache.probe_tokens:
                return None
        return cache

    def remove_cache(self, name: str) -> None:
        for record in (self.preamble, self.conversation):
            record.caches = [cache for cache in record.caches if cache.name != name]

    def get_record(self, turn_count: int) -> PrefixRecord:
        """Return the record that holds a cache of `turn_count` turns."""
        return self.conversation if turn_count else self.preamble

    def record_request(
        self,
        usage: Usage,
        used_cache: Cache | None,
        rates: TokenRates,
        support: CacheSupport,
        has_media: bool,
    ) -> Creation | Extension | None:
        """Record an answered request, and return the operation that it makes worthwhile."""
        for record in (self.preamble, self.conversation):
            record.caches = [cache for cache in record.caches if cache.expires > self.now]
            record.branches = [
                each for each in record.branches if self.now - each.seen_at < MAX_TTL_SECONDS
            ]
        if used_cache:
            self.debt = max(self.debt - usage.cached * rates.discount, 0.0)
        cache, match = self.select_cache(), self._find_match()
        branch = self._add_branch(match, usage.prompt, cache)
        interval = max(self.now - match.branch.seen_at, 0.0) if match else 0.0
        ttl_seconds = min(max(3 * interval, MIN_TTL_SECONDS), MAX_TTL_SECONDS) // 1
        if match is None:
            return self._plan_extension(cache, ttl_seconds)

        turn_count = self._find_cache_boundary(match, branch, support.ending)
        if cache and turn_count <= cache.turn_count:
            return self._plan_extension(cache, ttl_seconds)
        prompt_tokens = int(usage.prompt * self.prompt.estimate_share(turn_count, has_media))
        repeated_tokens = min(prompt_tokens, match.branch.tokens)
        if not used_cache and 2 * usage.cached >= repeated_tokens:
            branch.premium = 0.0  # Implicit caching serves it.
            return None
        cacheable_share = min(cache.tokens / cache.prompt_tokens, 1.0) if cache else 1.0
        uncached_tokens = repeated_tokens - (cache.prompt_tokens if cache else 0)
        gain = rates.discount - rates.storage_per_second * interval
        # A prefix that two different prompts share will probably recur, so both of them count.
        count = 2 if branch.request_count == 2 and self._is_divergent(match) else 1
        premium = count * max(uncached_tokens, 0) * cacheable_share * gain
        branch.premium = max(branch.premium + premium, 0.0)

        tokens = int(prompt_tokens * cacheable_share)
        cost = tokens * (rates.creation + rates.storage_per_second * ttl_seconds)
        record = self.get_record(turn_count)
        if (
            tokens < support.min_tokens
            or branch.premium < cost + _DEBT_WEIGHT * self.debt
            or self.now < max(record.locked_until, support.paused_until)
        ):
            return self._plan_extension(cache, ttl_seconds)
        record.locked_until = self.now + OPERATION_TIMEOUT_SECONDS
        self.debt += cost
        probe_tokens = cache.probe_tokens if cache else max(IMPLICIT_CACHE_TOKENS, 2 * usage.prompt)
        digest, expires = self.prompt.get_digest(turn_count), self.now + ttl_seconds
        planned = Cache("", digest, turn_count, tokens, prompt_tokens, probe_tokens, expires)
        user_count = sum(each.cache_name == branch.cache_name for each in record.branches)
        is_superseded = cache and cache.turn_count and user_count == 1
        return Creation(planned, ttl_seconds, cache if is_superseded else None)

    def _find_match(self) -> _Match | None:
        """Return the earlier request with the longest common prefix, and the latest of several."""
        branches, best = self.conversation.branches, None
        digests = self.prompt.get_digests([count for each in branches for count in each.digests])
        for branch in branches if self.prompt.turn_count > 1 else ():
            common = [n for n, digest in branch.digests.items() if digests.get(n) == digest]
            turn_count = max(common, default=1)
            if best is None or turn_count >= best.turn_count:
                is_longer = self.prompt.turn_count > branch.turn_count
                is_continuation = is_longer and turn_count >= branch.repeated_turn_count
                best = _Match(branch, turn_count, is_continuation)
        if best is None and self.preamble.branches:
            return _Match(self.preamble.branches[0], 0, is_continuation=False)
        return best

    def _is_divergent(self, match: _Match) -> bool:
        """Return whether the prompt neither continues nor repeats an earlier one."""
        if not match.turn_count:
            return len(self.conversation.branches) == 1
        return match.turn_count < min(match.branch.turn_count, self.prompt.turn_count)

    def _add_branch(self, match: _Match | None, tokens: int, cache: Cache | None) -> Branch:
        """Remember the prompt. Return the branch that accumulates the premium for `match`."""
        turn_count, cache_name = self.prompt.turn_count, cache.name if cache else ""
        checkpoints = (turn_count - offset for offset in _CHECKPOINT_OFFSETS)
        digests = self.prompt.get_digests(count for count in checkpoints if count > 1)
        branch = Branch(digests, turn_count, tokens, self.now, cache_name=cache_name)
        continued = match.branch if match and match.is_continuation else None
        others = [each for each in self.conversation.branches if each is not continued]
        self.conversation.branches = [*others, branch][-_MAX_BRANCHES:]
        if not (match and match.turn_count):
            branch = Branch({}, 0, tokens, self.now, cache_name=cache_name)
            self.preamble.branches = [branch]
        if match:
            previous = match.branch
            branch.request_count = previous.request_count + 1
            branch.repeated_turn_count = match.turn_count
            if continued:
                branch.is_rewritten = (
                    previous.is_rewritten or match.turn_count < previous.turn_count
                )
            if (
                match.turn_count >= previous.repeated_turn_count
                and cache_name == previous.cache_name
            ):
                branch.premium = previous.premium
        return branch

    def _find_cache_boundary(self, match: _Match, branch: Branch, ending: Ending) -> int:
        """Return the turn count for a new cache: the repeated turns, and the reply to them."""
        prompt = self.prompt
        has_stable_reply = match.is_continuation and not branch.is_rewritten
        for count in range(min(match.turn_count + has_stable_reply, prompt.turn_count - 1), 0, -1):
            if ending == Ending.BEFORE_USER_TURN:
                if not prompt.is_model_turn(count):
                    return count
            elif not prompt.is_model_turn(count - 1) and (
                ending == Ending.AFTER_USER_TURN or not prompt.has_tool_result(count - 1)
            ):
                return count
        return 0

    def _plan_extension(self, cache: Cache | None, ttl_seconds: float) -> Extension | None:
        if not cache or cache.expires - self.now > ttl_seconds * 2 / 3:
            return None
        if self.now < cache.locked_until:
            return None
        cache.locked_until = self.now + OPERATION_TIMEOUT_SECONDS
        return Extension(cache, ttl_seconds)
