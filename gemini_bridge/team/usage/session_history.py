"""The requests of each session, which is one agent run or one chat.

A session is a sequence of compressed pages of the request log's lines, so a write does not grow
with the session. Each member has an index of its sessions, which limits it to `MAX_PAGES` pages.
"""

import threading
import zlib
from collections import deque
from collections.abc import Callable
from itertools import chain

from msgspec import Struct

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.errors import CANCELLED
from gemini_bridge.core.labels import hash_label, normalize_label
from gemini_bridge.store import Store, StoreError
from gemini_bridge.store.base import Codec, Values
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.members.repository import load_member_labels
from gemini_bridge.team.usage.request_history import (
    CONTEXT_CACHE_ROUTE,
    TTL_SECONDS,
    LoggedRequest,
    decode_lines,
    is_logged,
    sum_costs,
)

PAGE_LENGTH = 20
MAX_PAGES = 500
# While the store is failing, a worker buffers this many requests and then drops the oldest.
_MAX_PENDING = 10_000


class _Extent(Struct, array_like=True, gc=False):
    # The pages before this one were evicted.
    first_page: int = 0
    # Evicted requests included.
    request_count: int = 0

    @property
    def page_count(self) -> int:
        return -(-self.request_count // PAGE_LENGTH) - self.first_page


# By the digest of the session's id, least recently written first.
_Index = dict[str, _Extent]
_INDEX_CODEC: Codec[_Index] = Codec(_Index, dict, ignore_damage=True)


class SessionTotals(Struct):
    requests: int
    # Requests that ended with an error or were cancelled.
    failed: int
    # Those that a retry or a fallback recovered from are included.
    failed_attempts: int
    input_tokens: int
    output_tokens: int
    # `None` if the price of any request is unknown.
    cost_usd: float | None
    waited: float
    # From the start of the first request to the end of the last.
    seconds: float
    # Earlier requests that were evicted or have expired, which the other totals exclude.
    omitted: int


class SessionHistory(Struct):
    # Oldest first.
    requests: list[LoggedRequest]
    totals: SessionTotals

    def filter_requests(self, outcome: str | None, id: str) -> list[LoggedRequest]:
        """Return the requests that match `outcome` and `id`, as in `find_requests`."""
        outcomes = ("error", "cancelled") if outcome == "failed" else (outcome,)
        return [
            each
            for each in self.requests
            if each.id.startswith(id.strip().lower()) and (not outcome or each.outcome in outcomes)
        ]


class SessionLog:
    """Buffers the requests that have a session id, which a background thread writes."""

    def __init__(self, store: Store, encode_line: Callable[[RequestContext], bytes]) -> None:
        self._store = store
        self._encode_line = encode_line
        self._pending: deque[RequestContext] = deque(maxlen=_MAX_PENDING)
        self._flush_lock = threading.Lock()
        self._flusher = PeriodicTask(self.flush, "sessions are buffered in memory")

    def record_request(self, context: RequestContext) -> None:
        if context.session_id and context.member and is_logged(context):
            self._flusher.start()
            self._pending.append(context)

    def flush(self) -> None:
        """Write the buffered requests. On `StoreError`, keep the rest for the next flush."""
        with self._flush_lock:
            by_member: dict[str, list[RequestContext]] = {}
            for _ in range(len(self._pending)):
                context = self._pending.popleft()
                assert context.member is not None
                by_member.setdefault(context.member.id, []).append(context)
            try:
                for member_id in list(by_member):
                    self._write_requests(member_id, by_member[member_id])
                    del by_member[member_id]
            except StoreError:
                self._pending.extendleft(reversed([*chain(*by_member.values())]))
                raise

    def close(self) -> None:
        self._flusher.stop()
        self._flusher.try_run(self.flush)

    def _write_requests(self, member_id: str, contexts: list[RequestContext]) -> None:
        lines = [(hash_label(each.session_id), self._encode_line(each)) for each in contexts]
        keys: list[str] = []
        required_keys = [_build_index_key(member_id)]

        def append_lines(stored: Values) -> Values:
            nonlocal required_keys
            index = _INDEX_CODEC.decode(stored[0])
            changes = _allocate_pages(index, member_id, lines)
            if (required_keys := [keys[0], *changes]) != keys:
                return stored
            pages = [
                zlib.compress(b"\n".join(_decompress_page(old) + added)) if added else None
                for old, added in zip(stored[1:], changes.values(), strict=True)
            ]
            return [_INDEX_CODEC.encode(index), *pages]

        while keys != required_keys:  # The pages' keys depend on the stored index.
            self._store.update(keys := required_keys, append_lines, TTL_SECONDS)


def _allocate_pages(
    index: _Index, member_id: str, lines: list[tuple[str, bytes]]
) -> dict[str, list[bytes]]:
    """Add `lines`, each with its session's digest, to `index`, and evict pages over the limit.

    Returns the lines to append by page key. An empty list means that the page is evicted.
    """
    changes: dict[str, list[bytes]] = {}
    for digest, line in lines:
        extent = index[digest] = index.pop(digest, _Extent())
        key = _build_page_key(digest, extent.request_count // PAGE_LENGTH, member_id)
        changes.setdefault(key, []).append(line)
        extent.request_count += 1
    for _ in range(sum([extent.page_count for extent in index.values()]) - MAX_PAGES):
        digest, extent = next(iter(index.items()))
        changes[_build_page_key(digest, extent.first_page, member_id)] = []
        extent.first_page += 1
        if not extent.page_count:
            del index[digest]
    return changes


def find_session(
    store: Store, session_id: str, member: str | None = None, name_substring: str = ""
) -> SessionHistory:
    """Return the session's requests and totals. The filters are those of `find_requests`."""
    digest, labels = hash_label(normalize_label(session_id)), load_member_labels(store)
    lines_by_member: dict[str, list[bytes]] = {}
    for key, page in store.scan_prefix(f"session:page:{digest}:").items():
        member_id = key.split(":", 4)[4]
        is_member = member is None or member_id == labels.get_id(member)
        if is_member and name_substring.casefold() in labels.get_label(member_id).casefold():
            lines_by_member.setdefault(member_id, []).extend(_decompress_page(page))
    indexes = store.read([_build_index_key(member_id) for member_id in lines_by_member])
    extents = [_INDEX_CODEC.decode(index).get(digest, _Extent()) for index in indexes]
    # A write may have happened between the two reads, so only whole pages count as omitted.
    missing_count = sum([each.request_count for each in extents]) - sum(
        map(len, lines_by_member.values())
    )
    omitted_count = max(missing_count, 0) // PAGE_LENGTH * PAGE_LENGTH
    # Retrying a write whose response was lost stores its lines twice.
    unique_lines = dict.fromkeys(chain(*lines_by_member.values()))
    requests = sorted(decode_lines(unique_lines), key=lambda each: each.at)
    for request in requests:
        request.member = labels.get_label(request.member)
    return SessionHistory(requests, _sum_requests(requests, omitted_count))


def _sum_requests(requests: list[LoggedRequest], omitted_count: int) -> SessionTotals:
    client_requests = [each for each in requests if each.route != CONTEXT_CACHE_ROUTE]
    attempts = [attempt for each in client_requests for attempt in each.attempts]
    return SessionTotals(
        len(client_requests),
        sum([each.outcome != "ok" for each in client_requests]),
        sum([attempt.status not in (0, 200, CANCELLED) for attempt in attempts]),
        sum([each.input_tokens for each in requests]),
        sum([each.output_tokens for each in requests]),
        sum_costs(requests),
        round(sum([each.waited for each in requests]), 3),
        round(max([each.at + each.seconds - requests[0].at for each in requests], default=0), 3),
        omitted_count,
    )


def _decompress_page(page: bytes | None) -> list[bytes]:
    try:
        return zlib.decompress(page).splitlines() if page else []
    except zlib.error:  # Skip a corrupt page.
        return []


def _build_index_key(member_id: str) -> str:
    return f"session:index:{member_id}"


def _build_page_key(digest: str, page_number: int, member_id: str) -> str:
    return f"session:page:{digest}:{page_number}:{member_id}"
