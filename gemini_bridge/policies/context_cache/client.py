"""Creates, extends and deletes one member's automatic caches, and bills the member for it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from gemini_bridge.core.context import Attempt, Client, RequestContext, get_status_and_reason
from gemini_bridge.core.errors import ApiError, ClientDisconnected, Interrupted, UpstreamRejection
from gemini_bridge.core.member import Member
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import AttemptDeferred, CostBounds, Request, RequestMetadata
from gemini_bridge.core.usage import Usage
from gemini_bridge.engine import Engine
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.prefixes import SplitPrompt
from gemini_bridge.policies.context_cache.planner import (
    OPERATION_TIMEOUT_SECONDS,
    Cache,
    CacheSupport,
    Ending,
)
from gemini_bridge.policies.reservations import Reservations
from gemini_bridge.team.usage.request_history import CONTEXT_CACHE_ROUTE

SUPPORT_TTL_SECONDS = 24 * 3600.0
_MIN_TOKENS = re.compile(r"(?:min_total_token_count=|minimum token count\D{0,40})(\d{1,7})")
_NO_STORAGE_QUOTA = re.compile(r"FreeTier|limit[=:] ?0\b")
_MODEL_UNSUPPORTED = re.compile(r"(?i)model\b.{0,100}(?:not support\w*) .{0,30}cach")


class _UsageMetadata(msgspec.Struct, frozen=True):
    totalTokenCount: int = 0


class _CreatedCache(msgspec.Struct):
    name: str
    usageMetadata: _UsageMetadata = _UsageMetadata()


_CREATED_CACHE = msgspec.json.Decoder(_CreatedCache, strict=False)


@dataclass(slots=True)
class CacheClient:
    """It bypasses the dispatcher, so a failure is neither retried nor reported to the gate.

    Methods raise `ApiError`, also if the member's limits do not admit the operation at once.
    """

    engine: Engine
    reservations: Reservations
    client: Client
    member: Member
    backend: str
    model: str
    # The labels of the request that caused the operation.
    session_id: str
    end_user: str

    def create_cache(
        self, prompt: SplitPrompt, planned: Cache, ttl_seconds: float, max_tokens: int
    ) -> Cache:
        """Return `planned` with its name and its true size, which is at most `max_tokens`."""
        hours, ttl = ttl_seconds / 3600, f"{ttl_seconds:.0f}s"
        body = prompt.build_cache_body(planned.turn_count, model=f"models/{self.model}", ttl=ttl)
        bounds = CostBounds(max_tokens, has_media=True, cache_token_hours=max_tokens * hours)
        with self._open_attempt("POST", "cachedContents", body, bounds) as (request, attempt):
            try:
                created = json.decode_reply(self._send(request, attempt), _CREATED_CACHE)
            except (Interrupted, ClientDisconnected):  # The upstream may have billed it.
                attempt.reported = Usage(planned.tokens, cache_token_hours=planned.tokens * hours)
                raise
            tokens = created.usageMetadata.totalTokenCount or planned.tokens
            attempt.reported = Usage(tokens, cache_token_hours=tokens * hours)
        expires, group_id = attempt.started + ttl_seconds, self.member.group_id
        return replace(
            planned, name=created.name, tokens=tokens, expires=expires, group_id=group_id
        )

    def extend_cache(self, cache: Cache, ttl_seconds: float) -> float:
        """Set the lifetime of `cache` to `ttl_seconds` from now, and return its new expiry."""
        expires = self.engine.clock.now() + ttl_seconds
        token_hours = cache.tokens * (expires - cache.expires) / 3600
        path, body = f"{cache.name}?updateMask=ttl", json.encode({"ttl": f"{ttl_seconds:.0f}s"})
        bounds = CostBounds(cache_token_hours=token_hours)
        with self._open_attempt("PATCH", path, body, bounds) as (request, attempt):
            self._send(request, attempt)
            attempt.reported = Usage(cache_token_hours=token_hours)
        return expires

    def delete_cache(self, cache: Cache) -> None:
        """Delete `cache`, and refund its unused storage to the group that paid for it."""
        with self._open_attempt("DELETE", cache.name, group_id=cache.group_id) as (
            request,
            attempt,
        ):
            self._send(request, attempt)
            unused_seconds = max(cache.expires - self.engine.clock.now(), 0.0)
            attempt.reported = Usage(cache_token_hours=-cache.tokens * unused_seconds / 3600)

    def _send(self, request: Request, attempt: Attempt) -> bytes:
        return self.engine.backends[self.backend].send(request, attempt).body

    @contextlib.contextmanager
    def _open_attempt(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        bounds: CostBounds | None = None,
        group_id: str | None = None,
    ) -> Iterator[tuple[Request, Attempt]]:
        """Reserve `bounds` in a context of its own, and settle what the attempt reports.

        If `group_id` is set, the usage is attributed to that group and not to the member's.
        """
        request = Request(
            Operation.RESOURCE,
            self.model,
            body,
            member=self.member,
            method=method,
            path=f"/v1beta/{path}",
            billed_model=self.model if bounds else "",
            metadata=RequestMetadata(bounds.prompt_tokens, bounds, prompts=0)
            if bounds
            else RequestMetadata(),
        )
        context = RequestContext(
            member=self.member,
            route=CONTEXT_CACHE_ROUTE,
            session_id=self.session_id,
            end_user=self.end_user,
            action=Operation.RESOURCE,
            model=self.model,
            original_group_id=group_id,
            is_automatic=True,
        )
        self.engine.contexts.open(context)
        attempt = Attempt(self.backend, self.model, context.started, client=self.client)
        attempt.timeout_seconds = OPERATION_TIMEOUT_SECONDS
        context.attempts.append(attempt)
        failure = None
        try:
            try:
                self.reservations.check(request, context)
                self.reservations.before_attempt(request, context, attempt)
            except (ApiError, AttemptDeferred):
                context.attempts.clear()
                error = ApiError(429, "The member's limits do not admit a cache operation now.")
                raise error.with_reason("BUDGET_IN_USE") from None
            yield request, attempt
            attempt.answered = True
        except BaseException as raised:
            failure = raised
            raise
        finally:
            attempt.status, attempt.reason = get_status_and_reason(failure)
            attempt.ended = self.engine.clock.now()
            self.engine.contexts.close(context, failure)


def apply_creation_error(support: CacheSupport, error: ApiError, now: float) -> CacheSupport:
    """Return `support` with what `error` shows about all caches of its model and backend."""
    message = error.message
    if error.code == 400 and (minimum := _MIN_TOKENS.search(message)):
        return replace(support, min_tokens=int(minimum[1]))
    if error.code == 400 and "ending with a model turn" in message:
        return replace(support, ending=Ending(min(support.ending + 1, max(Ending))))
    if (
        (error.code == 429 and _NO_STORAGE_QUOTA.search(f"{message} {error.details}"))
        or (error.code == 400 and _MODEL_UNSUPPORTED.search(message))
        or (error.code in (403, 404, 501) and "file" not in message.lower())
    ):
        return replace(support, unavailable_until=now + SUPPORT_TTL_SECONDS)
    if isinstance(error, UpstreamRejection) or error.code == 503:
        return replace(support, paused_until=now + OPERATION_TIMEOUT_SECONDS)
    return support
