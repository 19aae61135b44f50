"""Day and month boundaries for usage and budgets, in Pacific time like Google's quotas."""

import functools
import re
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from gemini_bridge.core.clock import ZONE
from gemini_bridge.ratelimit.window import get_next_midnight

RETENTION_DAYS = 366


def get_day(timestamp: float) -> date:
    return datetime.fromtimestamp(timestamp, ZoneInfo(ZONE)).date()


def format_month(timestamp: float) -> str:
    """Return the month of `timestamp` as YYYY-MM."""
    return get_day(timestamp).isoformat()[:7]


def get_day_end(day: date) -> float:
    return get_next_midnight(datetime.combine(day, time(), ZoneInfo(ZONE)).timestamp())


def get_month_end(now: float) -> float:
    return get_day_end(list_month_days(get_day(now))[-1])


def get_period_ends(now: float) -> tuple[float, float]:
    """Return the ends of the day and the month that contain `now`."""
    return _get_hour_period_ends(now // 3600 * 3600)


@functools.lru_cache(2)
def _get_hour_period_ends(hour_start: float) -> tuple[float, float]:
    return get_day_end(get_day(hour_start)), get_month_end(hour_start)


def list_month_days(day: date) -> list[date]:
    days = (day.replace(day=1) + timedelta(days=n) for n in range(31))
    return [each for each in days if each.month == day.month]


def list_last_days(now: float, count: int) -> list[date]:
    """Return `count` days ending today. Raise `ValueError` if `count` is out of range."""
    if not 1 <= count <= RETENTION_DAYS:
        raise ValueError(f"The number of days must be from 1 to {RETENTION_DAYS}.")
    today = get_day(now)
    return [today - timedelta(days=offset) for offset in reversed(range(count))]


def parse_period(period: str, now: float) -> list[date]:
    """Return the days of `period`, YYYY-MM or YYYY-MM-DD. Raise `ValueError` if it is invalid."""
    parts = re.fullmatch(r"(20\d\d)[-/](\d\d?)(?:[-/](\d\d?))?", period.strip(), re.ASCII)
    try:
        year, month, day = parts.groups() if parts else ("", "", "")
        first = date(int(year), int(month), int(day or 1))
    except ValueError:
        raise ValueError(
            f"{period[:40]!r} is neither a month, such as 2027-01, nor a day, such as 2027-01-05."
        ) from None
    days, today = [first] if day else list_month_days(first), get_day(now)
    if first > today:
        raise ValueError(f"{period} has not begun. In Pacific time, today is {today}.")
    if (today - days[-1]).days >= RETENTION_DAYS:
        raise ValueError(f"{period} is too long ago. Usage is kept for {RETENTION_DAYS} days.")
    return days


def format_period(days: list[date]) -> str:
    """Return the period string that `parse_period` converts to `days`."""
    return f"{days[0]:%Y-%m}" if len(days) > 1 else days[0].isoformat()
