"""A one-minute sliding window of time slots, whose size is independent of the limit."""

from collections.abc import Sequence
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from msgspec import Struct

from gemini_bridge.core.clock import ZONE

MINUTE = 60.0
# The upstream counts a request on arrival, so the window has a margin for network latency.
WINDOW_SECONDS = MINUTE + 1.0
# Requests in one slot expire together, so longer slots would waste quota.
SLOTS_PER_SECOND = 4


class Slot(Struct, array_like=True, gc=False):
    """The usage of one time slot. It expires `WINDOW_SECONDS` after `last`."""

    last: float
    requests: int
    tokens: int


def get_slot_index(at: float) -> int:
    return int(at * SLOTS_PER_SECOND)


def add_usage(slots: list[Slot], at: float, requests: int, tokens: int) -> None:
    """Add `requests` and `tokens` to the slot for time `at`. Negative values are refunds."""
    index = len(slots)
    while index and get_slot_index(slots[index - 1].last) > get_slot_index(at):
        index -= 1
    if not index or get_slot_index(slots[index - 1].last) != get_slot_index(at):
        slots.insert(index, Slot(at, 0, 0))
        index += 1
    slot = slots[index - 1]
    slot.last = max(slot.last, at)
    slot.requests = max(slot.requests + requests, 0)
    slot.tokens = max(slot.tokens + tokens, 0)


def remove_expired(slots: list[Slot], now: float) -> None:
    while slots and slots[0].last + WINDOW_SECONDS <= now:
        del slots[0]


def count_requests_between(slots: Sequence[Slot], first: float, last: float) -> int:
    indexes = range(get_slot_index(first), get_slot_index(last) + 1)
    return sum([slot.requests for slot in slots if get_slot_index(slot.last) in indexes])


def get_available_time(
    used: Sequence[tuple[float, int]], limit: int, amount: int, now: float
) -> float:
    """Return the earliest time at which `limit` admits the last of `amount` further units."""
    full_windows, remainder = divmod(max(amount, 1) - 1, limit)
    excess = sum(units for _, units in used) + remainder + 1 - limit
    at = now
    for last, units in used:
        if excess <= 0:
            break
        excess -= units
        at = max(last + WINDOW_SECONDS, now)
    return at + full_windows * WINDOW_SECONDS


def get_next_midnight(now: float) -> float:
    """Return the next midnight Pacific time after `now`, when Google resets daily quotas."""
    today = datetime.fromtimestamp(now, ZoneInfo(ZONE))
    return datetime.combine(today.date() + timedelta(days=1), time(), today.tzinfo).timestamp()
