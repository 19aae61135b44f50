"""Stored usage: one rollup for each hour, day and month, and one for all time.

Format 1 stored rollups without costs, under `usage:`. Its workers would drop the costs from any
rollup that they rewrote, so the current prefix is `use:`, and reads add the legacy rollups.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from itertools import chain, groupby, islice
from typing import Self, TypeVar

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from gemini_bridge.core.formatting import format_dollars
from gemini_bridge.store import Store
from gemini_bridge.store.base import Codec, Values
from gemini_bridge.team.members.repository import load_member_labels
from gemini_bridge.team.members.storage import read_groups
from gemini_bridge.team.usage import calendar

HOUR = 3600
DAY = 24 * HOUR
HOURLY_DAYS = 7

# Clients choose model names, so a rollup is bounded. The excess counts under `OTHER_MODELS`.
MAX_MODELS = 200
MAX_ROWS = 5000
OTHER_MODELS = "(other)"
_MAX_WRITERS = 128

K = TypeVar("K")


class Counts(Struct, gc=False):
    calls: int = 0
    errors: int = 0
    cancelled: int = 0
    input_tokens: int = 0
    # These are part of the input tokens.
    cached_tokens: int = 0
    output_tokens: int = 0
    thought_tokens: int = 0
    tool_tokens: int = 0
    waited_ms: int = 0
    absorbed_429: int = 0
    absorbed_503: int = 0
    # US dollars, for the tokens whose price is known.
    cost: float = field(default=0.0, name="known_cost_usd")
    unpriced_tokens: int = 0
    # Unused cache storage, which has been subtracted from `cost`.
    refunded_usd: float = 0.0
    # The discount on cached input, less the cost of creating and storing caches.
    cache_saving_usd: float = 0.0

    @property
    def cost_usd(self) -> float | None:
        """The cost in US dollars, or `None` if no token has a known price."""
        return None if self.unpriced_tokens and not self.cost else round(self.cost, 10)

    @property
    def formatted_cost(self) -> str:
        return format_dollars(self.cost_usd) + (
            " + unknown" if self.unpriced_tokens and self.cost else ""
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.thought_tokens + self.tool_tokens

    @property
    def cached_share(self) -> float:
        """The share of the input tokens that was read from a cache, from 0 to 1."""
        return round(self.cached_tokens / (self.input_tokens or 1), 4)

    @property
    def absorbed(self) -> int:
        return self.absorbed_429 + self.absorbed_503

    @property
    def mean_wait(self) -> float:
        return self.waited_ms / 1000 / (self.calls or 1)

    @classmethod
    def sum_all(cls, counts: Iterable["Counts"]) -> Self:
        return cls(*map(sum, zip(*map(astuple, counts), strict=True)))


class StoredCounts(Counts, array_like=True):
    """`Counts` encoded as an array, because field names would take most of the space."""


class Row(Struct, array_like=True, gc=False):
    member: str
    backend: str
    model: str
    counts: StoredCounts
    # The member's group when the usage was incurred, or "".
    group: str = ""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.member, self.backend, self.model, self.group

    def is_in_group(self, label: str | None) -> bool:
        """Return whether `group` is `label`, ignoring case. `None` matches every row."""
        return label is None or label.casefold() == self.group.casefold()


class Rollup(Struct):
    rows: list[Row] = []
    # Each writer's latest batch number, which makes retrying a write idempotent.
    batches: dict[str, int] = {}

    def add_rows(self, rows: Iterable[Row]) -> None:
        rows_by_key = {row.key: row for row in self.rows}
        models = {row.model for row in self.rows}
        for row in rows:
            too_many_models = row.model not in models and len(models) >= MAX_MODELS
            if row.key not in rows_by_key and (too_many_models or len(rows_by_key) >= MAX_ROWS):
                row = replace(row, model=OTHER_MODELS)
            models.add(row.model)
            if old := rows_by_key.get(row.key):
                row = replace(row, counts=StoredCounts.sum_all((old.counts, row.counts)))
            row.counts.cost = round(row.counts.cost, 12)
            row.counts.cache_saving_usd = round(row.counts.cache_saving_usd, 10)
            rows_by_key[row.key] = row
        self.rows = list(rows_by_key.values())


class Period(Struct, frozen=True):
    """The store key of a rollup, and its TTL after the last write."""

    key: str
    ttl_seconds: float | None = None
    # The keys of format 1's rollups for the same period.
    legacy_keys: tuple[str, ...] = ()


ALL_TIME = Period("use:total", legacy_keys=("usage:total",))
_CODEC: Codec[Rollup] = Codec(Rollup, Rollup)


def get_hour_period(timestamp: float) -> Period:
    hour = f"hour:{timestamp // HOUR:.0f}"
    return Period(f"use:{hour}", HOURLY_DAYS * DAY + HOUR, (f"usage:{hour}",))


def get_day_period(day: date) -> Period:
    return Period(f"use:day:{day}", (calendar.RETENTION_DAYS + 1) * DAY, (_build_legacy_key(day),))


@functools.lru_cache(64)
def get_month_period(day: date) -> Period:
    older = tuple(map(_build_legacy_key, calendar.list_month_days(day)))
    return Period(f"use:month:{day:%Y-%m}", (calendar.RETENTION_DAYS + 32) * DAY, older)


def _build_legacy_key(day: date) -> str:
    return f"usage:day:{calendar.get_day_end(day):.0f}"


def list_periods_at(timestamp: float) -> tuple[Period, ...]:
    """Return every period that contains `timestamp`."""
    day = calendar.get_day(timestamp)
    return get_hour_period(timestamp), get_day_period(day), get_month_period(day), ALL_TIME


def list_covering_periods(days: Sequence[date], now: float) -> list[Period]:
    """Return periods that cover exactly the consecutive `days`, using months where possible."""
    periods: list[Period] = []
    for _, group in groupby(days, lambda day: day.month):
        month = list(group)
        last = min(calendar.list_month_days(month[0])[-1], calendar.get_day(now))
        is_full_month = month[0].day == 1 and month[-1] >= last
        periods += [get_month_period(month[0])] if is_full_month else map(get_day_period, month)
    return periods


def list_hour_starts(now: float, count: int) -> list[int]:
    """Return the start times of the last `count` hours, ending with the current hour."""
    return [(int(now // HOUR) - offset) * HOUR for offset in reversed(range(count))]


def read_rows(store: Store, periods: Sequence[Period]) -> list[list[Row]]:
    """Return each period's rows, with labels in place of the ids in `member` and `group`."""
    get_label = functools.cache(load_member_labels(store).get_label)
    period_rows = read_by_member_id(store, periods)
    group_labels = {group.id: group.label for group in read_groups(store).values()}
    for row in chain.from_iterable(period_rows):
        row.member, row.group = get_label(row.member), group_labels.get(row.group, row.group)
    return period_rows


def read_by_member_id(store: Store, periods: Sequence[Period]) -> list[list[Row]]:
    """Return each period's rows, with one for each member id, backend, model and group id."""
    stored = iter(store.read([key for each in periods for key in (each.key, *each.legacy_keys)]))
    period_rows = []
    for period in periods:
        rows = _CODEC.decode(next(stored)).rows
        legacy_values = filter(None, islice(stored, len(period.legacy_keys)))
        if legacy_rows := [row for rollup in legacy_values for row in _CODEC.decode(rollup).rows]:
            for row in legacy_rows:
                row.counts.unpriced_tokens = row.counts.tokens
            rows = merge_rows(rows + legacy_rows)
        period_rows.append(rows)
    return period_rows


def read_costs(store: Store, period: Period) -> Mapping[tuple[str, str], float]:
    """Return the period's US dollars by member id and group id."""
    return _sum_costs(*store.read([period.key, *period.legacy_keys]))


@functools.lru_cache(1)
def _sum_costs(*stored: bytes | None) -> Mapping[tuple[str, str], float]:
    """The result is cached, since each budget in use reads the same rollup once a minute."""
    costs: defaultdict[tuple[str, str], float] = defaultdict(float)
    for row in chain.from_iterable(_CODEC.decode(value).rows for value in filter(None, stored)):
        costs[row.member, row.group] += row.counts.cost
    return costs


def merge_rows(rows: Iterable[Row]) -> list[Row]:
    """Sum `rows` into one row for each member, backend, model and group."""
    rows_by_key: dict[tuple[str, str, str, str], list[StoredCounts]] = {}
    for row in rows:
        rows_by_key.setdefault(row.key, []).append(row.counts)
    return [
        Row(member, backend, model, StoredCounts.sum_all(counts), group)
        for (member, backend, model, group), counts in rows_by_key.items()
    ]


def write_rows(store: Store, period: Period, rows: Sequence[Row], writer: str, batch: int) -> None:
    def add_batch(stored: Values) -> Values:
        rollup = _CODEC.decode(stored[0])
        if rollup.batches.pop(writer, None) == batch:
            return stored
        rollup.add_rows(rows)
        rollup.batches = dict([*rollup.batches.items(), (writer, batch)][-_MAX_WRITERS:])
        return [_CODEC.encode(rollup)]

    store.update([period.key], add_batch, period.ttl_seconds)


def sum_by_key(rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, Counts]:
    groups: dict[K, list[Counts]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row.counts)
    return {name: Counts.sum_all(group) for name, group in groups.items()}


def read_month_by_member(store: Store, now: float) -> defaultdict[str, Counts]:
    """Return the current month's counts by member label."""
    [rows] = read_rows(store, [get_month_period(calendar.get_day(now))])
    return defaultdict(Counts, sum_by_key(rows, lambda row: row.member))


def read_month_by_group(store: Store, now: float) -> defaultdict[str, Counts]:
    """Return the current month's counts by group id, with "" for usage outside any group."""
    [rows] = read_by_member_id(store, [get_month_period(calendar.get_day(now))])
    return defaultdict(Counts, sum_by_key(rows, lambda row: row.group))
