"""Parses the fields of a member or a group from JSON values or from user-entered text."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from gemini_bridge.config import Settings
from gemini_bridge.config.validation import format_suggestion, parse_model_pattern
from gemini_bridge.core.clock import ZONE
from gemini_bridge.core.errors import ConfigError
from gemini_bridge.core.formatting import normalize_text
from gemini_bridge.team.members.repository import MemberError

_NO_LIMIT = ("", "none", "never")
_INTEGER = r"(?:\d{1,18}|\d{1,3}(?:[,_]\d{3}){1,5})"
_COUNT = re.compile(_INTEGER, re.ASCII)
_DOLLARS = re.compile(rf"\$? ?({_INTEGER}(?:\.\d+)?|\.\d+)(?: ?usd)?", re.ASCII | re.IGNORECASE)
_DURATION = re.compile(r"(\d{1,5}) ?(h|d|w|hours?|days?|weeks?)", re.ASCII | re.IGNORECASE)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600, "w": 7 * 24 * 3600}
_TTL = re.compile(
    r"(\d{1,9}) ?(s|m|h|d|w|seconds?|minutes?|hours?|days?|weeks?)?", re.ASCII | re.IGNORECASE
)
_MAX_TTL_SECONDS = 365 * _UNIT_SECONDS["d"]
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_YEAR_3000 = 32503680000
_MAX_PATTERNS = 100
_ALL_MODELS = re.compile(r"(all|any|every)( models?)?|everything|no limit", re.IGNORECASE)
# A quantifier, or the version number of a display name such as "Gemini 3.5 Flash".
_NOT_A_MODEL_ID = re.compile(r"all|any|every|none|[\d.]+", re.IGNORECASE)


def parse_fields(values: Mapping[str, object], now: float) -> dict[str, Any]:
    """Parse `values` into `Member` fields, with the name of the group as `group`.

    Raise `MemberError` naming the first invalid field.
    """
    parsers: dict[str, Callable[[Any], object]] = {
        "name": _parse_name,
        "models": _parse_patterns,
        "daily_requests": _parse_count,
        "daily_tokens": _parse_count,
        "monthly_budget": _parse_dollars,
        "expires": partial(_parse_expiry, now=now),
        "batch": _parse_boolean,
        "metrics_only": _parse_boolean,
        "service_tier": _parse_service_tier,
        "response_cache": _parse_ttl,
        "admin": _parse_boolean,
        "group": lambda value: None if _is_unlimited(value) else _parse_name(value),
    }
    return _apply_parsers(parsers, values, "member")


def parse_group_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Parse `values` into `Group` fields. Raise `MemberError` naming the first invalid field."""
    parsers: dict[str, Callable[[Any], object]] = {
        "name": _parse_name,
        "monthly_budget": _parse_dollars,
        "models": _parse_patterns,
        "member_daily_requests": _parse_count,
        "member_daily_tokens": _parse_count,
        "member_monthly_budget": _parse_dollars,
    }
    return _apply_parsers(parsers, values, "group")


def _apply_parsers(
    parsers: Mapping[str, Callable[[Any], object]], values: Mapping[str, object], kind: str
) -> dict[str, Any]:
    fields = {}
    for field, value in values.items():
        if field not in parsers:
            hint = format_suggestion(field[:40], parsers)
            raise MemberError(f"A {kind} has no field {field[:40]!r}. {hint}")
        try:
            fields[field] = parsers[field](
                normalize_text(value) if isinstance(value, str) else value
            )
        except ValueError as error:
            raise MemberError(f"{value!r:.60} {error}", field) from None
    return fields


def _is_unlimited(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in _NO_LIMIT)


def _parse_name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("is not text.")
    return value


def _parse_boolean(value: object) -> bool:
    if (boolean := _BOOLEANS.get(str(value).lower())) is None:
        raise ValueError("is neither true nor false.")
    return boolean


def _parse_count(value: object) -> int | None:
    if _is_unlimited(value):
        return None
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    if _COUNT.fullmatch(text) and (count := int(text.replace(",", ""))):
        return count
    raise ValueError("is not a whole number of 1 or more, or `none` for no limit.")


def _parse_dollars(value: object) -> float | None:
    if _is_unlimited(value):
        return None
    text = f"{value:.10f}" if isinstance(value, float) else str(value)
    if (match := _DOLLARS.fullmatch(text)) and (amount := float(match[1].replace(",", ""))):
        return amount
    raise ValueError("is not an amount of US dollars above 0, such as 25 or 7.50, or `none`.")


def _parse_service_tier(value: object) -> str | None:
    if _is_unlimited(value) or str(value).lower() == "standard":
        return None
    if str(value).lower() != "flex":
        raise ValueError("is neither `flex` nor `standard`.")
    return "flex"


def _parse_ttl(value: object) -> int | None:
    """Parse a duration, or a number of seconds, into seconds."""
    if _is_unlimited(value) or str(value).lower() == "off":
        return None
    if match := _TTL.fullmatch(str(value)):
        seconds = int(match[1]) * _UNIT_SECONDS[(match[2] or "s")[0].lower()]
        if 0 < seconds <= _MAX_TTL_SECONDS:
            return seconds
    raise ValueError("is not a duration from 1s to 365d, such as 30m, 12h or 7d, or `none`.")


def format_ttl(seconds: int) -> str:
    """Return `seconds` in the largest unit up to days that divides it, such as `7d`."""
    unit = next(unit for unit in "dhms" if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"


def _parse_patterns(value: object) -> tuple[str, ...]:
    """Parse model patterns. `*`, `all` and `any` return `()`, which allows every model."""
    texts = value if isinstance(value, list | tuple) else ["" if value is None else value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("is not a list of models' names.")
    text = normalize_text(" ".join(map(str, texts)).replace(",", " "))
    if _ALL_MODELS.fullmatch(text):
        return ()
    names = text.split()
    if any(map(_NOT_A_MODEL_ID.fullmatch, names)):
        raise ValueError(
            "is not a list of model ids or patterns, such as gemini-3.5-flash, gemma-*. "
            "For no restriction, write only `all`."
        )
    if len(names) > _MAX_PATTERNS or any(len(name) > 200 for name in names):
        raise ValueError(f"is over {_MAX_PATTERNS} patterns, or has one of over 200 characters.")
    try:
        patterns = tuple(dict.fromkeys(parse_model_pattern(name, "") for name in names))
    except ConfigError:
        raise ValueError(
            "would match no model. Write names with `*` and `?` as wildcards, such as gemini-*."
        ) from None
    return () if "*" in patterns else patterns


def _parse_expiry(value: object, now: float) -> float | None:
    if _is_unlimited(value):
        return None
    timestamp = math.nan
    if isinstance(value, str):
        match = _DURATION.fullmatch(value)
        timestamp = (
            now + int(match[1]) * _UNIT_SECONDS[match[2][0].lower()]
            if match
            else _parse_timestamp(value)
        )
    elif isinstance(value, int | float):
        timestamp = value
    if not 1 < timestamp < _YEAR_3000:
        raise ValueError(
            "is not a day (2030-06-30), a time (2030-06-30T18:00Z), a duration (12h, 30d, 2w) "
            "or `never`."
        )
    return float(int(timestamp))


def _parse_timestamp(text: str) -> float:
    """Parse an ISO time, Pacific by default, or a date as its end. Return NaN if invalid."""
    try:
        if len(text) <= len("2030-06-30"):
            parsed = datetime.combine(date.fromisoformat(text) + timedelta(days=1), time())
        else:
            parsed = datetime.fromisoformat(text)
        return parsed.replace(tzinfo=parsed.tzinfo or ZoneInfo(ZONE)).timestamp()
    except (ValueError, OverflowError):
        return math.nan


_WILDCARD = re.compile(r"[*?\[]")
# Google's ids are in lower case and have a hyphen. It adds families, so they are not listed.
_NON_GOOGLE_ID = re.compile(
    r"^[^-*?\[]*$|[A-Z:/]|^(claude|gpt|o\d|llama|qwen|deepseek|mistral|grok)"
)


def find_unmatched_patterns(patterns: Sequence[str], settings: Settings) -> list[str]:
    """Return the `patterns` that match neither a route nor a possible id of a Google model."""
    gemini_backends = settings.gemini_backend_names
    has_default_route = bool(gemini_backends or not settings.backends)

    def can_match(pattern: str) -> bool:
        routes = [route for route in settings.routes if can_overlap(pattern, route.match)]
        targets = (target for route in routes for target in route.to)
        if any(model or backend not in gemini_backends for backend, model in targets):
            return True
        if pattern.startswith("claude") and settings.serves_claude:
            return True
        return has_default_route and not _NON_GOOGLE_ID.search(pattern)

    return [pattern for pattern in patterns if not can_match(pattern)]


def can_overlap(first: str, second: str) -> bool:
    """Return whether a name may match both patterns. Two with wildcards compare by prefix."""
    if _WILDCARD.search(first) and _WILDCARD.search(second):
        shorter, longer = sorted((_WILDCARD.split(each)[0] for each in (first, second)), key=len)
        return longer.startswith(shorter)
    return fnmatchcase(first, second) or fnmatchcase(second, first)
