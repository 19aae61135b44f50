"""The log of recent requests. It contains no prompt or response text.

Each member has one list of successes and one of failures, so that neither a busy member nor a run
of successes evicts a failure. A list is JSON lines that start with the timestamp. It is merged,
truncated and searched as bytes, and only the returned lines are decoded.
"""

import contextlib
import heapq
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from gemini_bridge.core.context import Attempt, Outcome, RequestContext
from gemini_bridge.core.errors import Diagnosis
from gemini_bridge.store import Store, StoreError
from gemini_bridge.store.base import Values
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.members.repository import load_member_labels
from gemini_bridge.team.pricing.prices import Prices
from gemini_bridge.team.usage.reasons import format_failure

MAX_LIST_LENGTH = 200
# The action of an admin API request, which is not logged.
ADMIN_ACTION = "admin"
# The route of an automatic cache operation, whose path would have the cache's name.
CONTEXT_CACHE_ROUTE = "(automatic context cache)"
# "failed" matches both "error" and "cancelled".
OUTCOMES = ("ok", "error", "cancelled", "failed")
TTL_SECONDS = 7 * 24 * 3600.0
_MAX_ATTEMPTS = 20


class LoggedAttempt(Struct, array_like=True, gc=False):
    backend: str
    model: str
    status: int
    reason: str
    input_tokens: int
    # Thoughts included.
    output_tokens: int
    # `None` if the price is unknown.
    cost_usd: float | None
    # The fields of a `Diagnosis`. Lists from before 0.3.0 do not have them.
    rejected_by: str = ""
    cause: str = ""
    field: str = ""

    @property
    def explanation(self) -> str:
        return format_failure(self.status, self.reason, Diagnosis("", self.cause, self.field))


class LoggedRequest(Struct, array_like=True, gc=False):
    at: float
    id: str
    # The member's id in the store, and its label once read. "" if the key was not known.
    member: str
    route: str
    action: str
    model: str
    status: int
    outcome: Outcome
    reason: str
    waited: float
    seconds: float
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    # At most the last `_MAX_ATTEMPTS`.
    attempts: list[LoggedAttempt]
    # The fields of a `Diagnosis`.
    rejected_by: str = ""
    cause: str = ""
    field: str = ""
    # The client's labels.
    session: str = ""
    user: str = ""

    @property
    def explanation(self) -> str:
        diagnosis = Diagnosis(self.rejected_by, self.cause, self.field)
        return format_failure(self.status, self.reason, diagnosis)

    @property
    def cursor(self) -> str:
        """The `before` argument with which `find_requests` continues after this request."""
        return f"{_encode(self.at).decode()}_{self.id}"

    def to_json(self) -> dict[str, Any]:
        attempts = [
            msgspec.structs.asdict(each) | {"why": each.explanation} for each in self.attempts
        ]
        return msgspec.structs.asdict(self) | {"why": self.explanation, "attempts": attempts}


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(LoggedRequest).decode


def sum_costs(entries: Sequence[LoggedAttempt | LoggedRequest]) -> float | None:
    """Return the total cost of `entries` in US dollars, or `None` if one is unknown."""
    costs = [each.cost_usd for each in entries if each.cost_usd is not None]
    return round(sum(costs), 10) if len(costs) == len(entries) else None


def is_logged(context: RequestContext) -> bool:
    """Return `False` for the admin API, and without an action or a member, as for a favicon."""
    return context.action != ADMIN_ACTION and bool(context.action or context.member)


class RequestLog:
    """Buffers finished requests, which a background thread writes to the store."""

    def __init__(self, store: Store, prices: Prices) -> None:
        self._store = store
        self._prices = prices
        self._pending: dict[str, deque[RequestContext]] = {}
        self._pending_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._flusher = PeriodicTask(self.flush, "recent requests are buffered in memory")

    def record_request(self, context: RequestContext) -> None:
        if is_logged(context):
            self._flusher.start()
            key = _build_list_key(not context.reason, context.member.id if context.member else "")
            with self._pending_lock:
                if (buffer := self._pending.get(key)) is None:
                    buffer = self._pending[key] = deque(maxlen=MAX_LIST_LENGTH)
                buffer.append(context)

    def flush(self) -> None:
        """Write the buffered requests. On `StoreError`, keep them for the next flush."""
        with self._flush_lock:
            with self._pending_lock:
                batch, self._pending = self._pending, {}
            try:
                if batch:
                    self._write_entries(batch)
            except StoreError:
                with self._pending_lock:
                    for key, newer in self._pending.items():
                        batch.setdefault(key, deque(maxlen=MAX_LIST_LENGTH)).extend(newer)
                    self._pending = batch
                raise

    def close(self) -> None:
        self._flusher.stop()
        self._flusher.try_run(self.flush)

    def encode_line(self, context: RequestContext) -> bytes:
        return _encode(self._build_entry(context))

    def _write_entries(self, batch: dict[str, deque[RequestContext]]) -> None:
        added = [[self.encode_line(context) for context in each] for each in batch.values()]

        def append_lines(stored: Values) -> Values:
            # Deduplicate, so that retrying a write whose response was lost is idempotent.
            return [
                b"\n".join(
                    sorted(dict.fromkeys((old or b"").splitlines() + new))[-MAX_LIST_LENGTH:]
                )
                for old, new in zip(stored, added, strict=True)
            ]

        self._store.update(list(batch), append_lines, TTL_SECONDS)

    def _build_entry(self, context: RequestContext) -> LoggedRequest:
        attempts = [self._build_attempt(attempt) for attempt in context.billed_attempts]
        return LoggedRequest(
            context.started,
            context.id,
            context.member.id if context.member else "",
            context.route,
            context.action,
            context.model[:128],
            context.status,
            context.outcome,
            context.reason,
            round(context.waited, 3),
            round(context.ended - context.started, 3),
            sum([each.input_tokens for each in attempts]),
            sum([each.output_tokens for each in attempts]),
            sum_costs(attempts),
            attempts[-_MAX_ATTEMPTS:],
            *context.diagnosis,
            context.session_id,
            context.end_user,
        )

    def _build_attempt(self, attempt: Attempt) -> LoggedAttempt:
        usage = attempt.usage
        cost = self._prices.get_cost(attempt, usage)
        return LoggedAttempt(
            attempt.backend,
            attempt.model,
            attempt.status,
            attempt.reason or attempt.abnormal_finish,
            usage.prompt + usage.tool_prompt,
            usage.output + usage.thoughts,
            cost and round(cost, 10),
            *attempt.diagnosis,
        )


def _build_list_key(is_success: bool, member_id: str) -> str:
    return f"calls:{'ok' if is_success else 'failed'}:{member_id}"


def find_requests(
    store: Store,
    member: str | None = None,
    outcome: str | None = None,
    id: str = "",
    limit: int = 100,
    *,
    name_substring: str = "",
    before: str = "",
) -> list[LoggedRequest]:
    """Return at most `limit` requests, the newest first.

    `outcome` is one of `OUTCOMES`, and `id` is a prefix. `name_substring` matches members' names
    case-insensitively. `before` is the `cursor` of the previous page's last request.
    """
    kinds = [outcome == "ok"] if outcome else [True, False]
    labels = load_member_labels(store)
    if member is None:
        lists = list(
            store.scan_prefix(_build_list_key(kinds[0], "") if outcome else "calls:").values()
        )
    else:
        keys = [_build_list_key(kind, labels.get_id(member)) for kind in kinds]
        lists = list(filter(None, store.read(keys)))
    if name_substring:
        text = name_substring.casefold()
        lists = [
            each for each in lists if text in labels.get_label(_get_member_id(each)).casefold()
        ]
    id = id.strip().lower()
    outcomes = (outcome,) if outcome in ("error", "cancelled") else OUTCOMES
    id_marker = b',"' + id.encode(errors="replace")
    outcome_marker = _encode(outcome) if len(outcomes) == 1 else b""

    def can_match(text: bytes) -> bool:
        return id_marker in text and outcome_marker in text

    newest_first = [
        filter(can_match, _iter_reversed_lines(each)) for each in filter(can_match, lists)
    ]
    if before:
        # Lines are sorted as bytes, and each starts with its time and id.
        boundary = b"[" + before.replace("_", ',"', 1).encode(errors="replace")
        newest_first = [filter(boundary.__gt__, each) for each in newest_first]
    lines = heapq.merge(*newest_first, reverse=True)
    matches = (
        entry
        for entry in decode_lines(lines)
        if entry.id.startswith(id) and entry.outcome in outcomes
    )
    entries = list(islice(matches, limit))
    for entry in entries:
        entry.member = labels.get_label(entry.member)
    return entries


def _get_member_id(lines: bytes) -> str:
    """Return the id of the member whose list is `lines`."""
    return next((entry.member for entry in decode_lines(_iter_reversed_lines(lines))), "")


def _iter_reversed_lines(lines: bytes) -> Iterator[bytes]:
    end = len(lines)
    while end > 0:
        start = lines.rfind(b"\n", 0, end)
        yield lines[start + 1 : end]
        end = start


def decode_lines(lines: Iterable[bytes]) -> Iterator[LoggedRequest]:
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # Skip a corrupt line.
            yield _decode(line)
