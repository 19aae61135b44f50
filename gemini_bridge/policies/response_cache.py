"""Answers a member's repeated request with the stored reply to the first one."""

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.request import GEMINI_FORMAT, Frames, Reply, Request
from gemini_bridge.engine import Engine
from gemini_bridge.engine.policy import Policy
from gemini_bridge.formats.gemini import replay
from gemini_bridge.store import StoreError
from gemini_bridge.store.best_effort import FailureCooldown

if TYPE_CHECKING:
    from gemini_bridge.store.encrypted_cache import EncryptedCache

log = logging.getLogger(__name__)

# Before compression. It bounds the memory that a stream's copy takes.
MAX_REPLY_BYTES = 4 * 2**20
_find_directives = re.compile(r"[a-z-]+").findall


class _Entry(msgspec.Struct):
    created: float
    # The body, or the blocks of a stream.
    blocks: list[bytes]
    is_stream: bool
    format: str = GEMINI_FORMAT


class ResponseCache(Policy):
    """A store failure only causes misses. It must precede `Reservations`, so that a hit is free."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._clock = engine.clock
        self._cooldown = FailureCooldown(engine.clock)
        # For each open context, the secret of the entry that holds its latest reply.
        self._secrets: dict[RequestContext, bytes] = {}

    @functools.cached_property
    def _cache(self) -> "EncryptedCache":
        # Imported at first use, since `cryptography` adds to each worker's memory.
        from gemini_bridge.store.encrypted_cache import EncryptedCache

        return EncryptedCache(self._engine.stores[0], self._engine.settings.response_cache_bytes)

    def intercept(
        self, request: Request, context: RequestContext, proceed: Callable[[Request], Reply]
    ) -> Reply:
        ttl_seconds, operation = request.member.response_cache, request.operation
        if not ttl_seconds or not (operation.is_generation or operation.is_embedding):
            return proceed(request)
        self._secrets.pop(context, None)
        directives = _find_directives(context.cache_control.lower())
        # Before the ownership check, only the continuation of a reply is pinned.
        if "no-store" in directives or request.pinned_backend is not None:
            context.cache_status = "miss"
            return proceed(request)

        route = self._engine.router.get_route(request.model)
        models = [model or request.model for _, model in route.to]
        secret = self._compute_secret(request, route.to)
        if "no-cache" not in directives and (entry := self._find_entry(secret, ttl_seconds)):
            context.cache_status = context.cache_status or "hit"
            self._secrets[context] = secret
            if entry.is_stream:
                return Reply(frames=(block for block in entry.blocks), format=entry.format)
            return Reply(entry.blocks[0], format=entry.format)

        context.cache_status = "miss"
        reply = proceed(request)
        attempt, is_stream = reply.attempt, reply.frames is not None
        if attempt is None or attempt.model not in models:
            return reply  # Another model's answer must not outlast the outage that caused it.

        reply_format, is_relayed = reply.format, reply.format != GEMINI_FORMAT

        def store_blocks(blocks: list[bytes]) -> None:
            if not (attempt.abnormal_finish or attempt.is_truncated) and (
                attempt.output_bytes
                if is_relayed
                else operation.is_embedding or replay.has_final_answer(blocks, is_stream)
            ):
                entry = _Entry(self._clock.now(), blocks, is_stream, reply_format)
                self._store_entry(secret, entry, ttl_seconds)
                self._secrets[context] = secret

        needs_call_ids = not is_relayed and bool(request.frontend_options or request.translate)
        if reply.frames is not None:
            reply.frames = _record_stream(reply.frames, needs_call_ids, store_blocks)
            next(reply.frames)  # A generator that was never started skips its clean-up.
        elif len(reply.body) <= MAX_REPLY_BYTES:
            reply.body = replay.add_call_ids(reply.body) if needs_call_ids else reply.body
            store_blocks([reply.body])
        return reply

    def settle(self, context: RequestContext) -> None:
        """Delete a reply that the frontend rejected, such as text in place of an image."""
        if (secret := self._secrets.pop(context, None)) and context.outcome == "error":
            try:
                self._cache.delete(secret)
            except StoreError as error:
                self._record_failure(error)

    def _compute_secret(self, request: Request, destinations: object) -> bytes:
        """Return a digest of all that determines the reply, including the route's targets."""
        fields = (
            *(request.member.id, request.operation, request.model, request.version, destinations),
            *(request.format, request.headers, request.frontend_options),
        )
        digest = hashlib.sha256(msgspec.msgpack.encode(fields, order="deterministic"))
        digest.update(request.body)
        return digest.digest()

    def _find_entry(self, secret: bytes, ttl_seconds: int) -> _Entry | None:
        try:
            value = None if self._cooldown.is_active() else self._cache.get(secret)
        except StoreError as error:
            self._record_failure(error)
            return None
        entry = msgspec.msgpack.decode(value, type=_Entry) if value else None
        # The key's TTL may have been lowered since the entry was stored.
        return entry if entry and self._clock.now() - entry.created < ttl_seconds else None

    def _store_entry(self, secret: bytes, entry: _Entry, ttl_seconds: int) -> None:
        try:
            if not self._cooldown.is_active():
                self._cache.put(secret, msgspec.msgpack.encode(entry), entry.created, ttl_seconds)
        except StoreError as error:
            self._record_failure(error)

    def _record_failure(self, error: StoreError) -> None:
        self._cooldown.record_failure()
        log.warning("The store is failing, so the response cache is skipped. %s", error)


def _record_stream(
    frames: Frames, needs_call_ids: bool, store_blocks: Callable[[list[bytes]], None]
) -> Frames:
    """Yield an empty item and then `frames`. Call `store_blocks` only if they end normally."""
    blocks: list[bytes] = []
    size = 0
    with contextlib.closing(frames):
        yield b""
        for block in map(replay.add_stream_call_ids, frames) if needs_call_ids else frames:
            size += len(block)
            if size <= MAX_REPLY_BYTES:
                blocks.append(block)
            yield block
    if size <= MAX_REPLY_BYTES:
        store_blocks(blocks)
