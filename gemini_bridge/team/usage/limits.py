"""The usage of members' limits, of groups' budgets and of the total budget."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from gemini_bridge.core.formatting import format_dollars
from gemini_bridge.core.member import Group, Member
from gemini_bridge.store import Store
from gemini_bridge.team.usage import rollups
from gemini_bridge.team.usage.balances import (
    NANODOLLARS,
    TOTAL_KEY,
    Balance,
    get_group_key,
    get_member_key,
    read_balances,
    sum_reservations,
)
from gemini_bridge.team.usage.calendar import get_period_ends


class DailyUsage(Struct, frozen=True):
    """The usage that counts against one member's daily limits."""

    requests: int = 0
    tokens: int = 0


def read_daily_usage(store: Store, members: Sequence[Member], now: float) -> dict[str, DailyUsage]:
    """Return usage by name for `members` with a daily limit, counting running jobs' prompts."""
    limited = [member for member in members if member.daily_requests or member.daily_tokens]
    balances = read_balances(store, list(map(get_member_key, limited)), now)
    return {
        member.name: DailyUsage(
            balance.used.requests + sum_reservations(balance.jobs).requests, balance.used.tokens
        )
        for member, balance in zip(limited, balances, strict=True)
    }


def read_monthly_spend(store: Store, members: Sequence[Member], now: float) -> dict[str, float]:
    """Return this month's spend in US dollars by name, for the `members` that have a budget."""
    if not (budgeted := [member for member in members if member.monthly_budget]):
        return {}
    counts = rollups.read_month_by_member(store, now)
    balances = read_balances(store, list(map(get_member_key, budgeted)), now)
    return {
        member.name: _get_spend(balance, counts[member.name].cost)
        for member, balance in zip(budgeted, balances, strict=True)
    }


def _get_spend(balance: Balance, recorded_cost: float) -> float:
    return round(max(balance.used.nanodollars / NANODOLLARS, recorded_cost), 9)


WARNING_FRACTION = 0.8


class LimitUsage(Struct):
    unit: Literal["request", "token", "dollar"]
    used: float
    maximum: float
    resets_at: float
    # The reason code of a request that this limit rejects, possibly before exhaustion.
    rejection_reason: str

    @property
    def used_fraction(self) -> float:
        return self.used / self.maximum

    @property
    def is_near_maximum(self) -> bool:
        return bool(self.maximum) and round(self.used_fraction, 8) >= WARNING_FRACTION

    @property
    def is_exhausted(self) -> bool:
        return round(self.used_fraction, 8) >= 1

    def format_amount(self, amount: float) -> str:
        return format_dollars(amount) if self.unit == "dollar" else f"{amount:,}"


def find_near_limits(
    member: Member, today: DailyUsage | None, month: float | None, now: float
) -> Iterator[LimitUsage]:
    """Return the limits of `member` whose used fraction is at least `WARNING_FRACTION`."""
    today = today or DailyUsage()
    day_end, month_end = get_period_ends(now)
    limits = (
        LimitUsage(
            "request",
            today.requests,
            member.daily_requests or 0,
            day_end,
            "BRIDGE_MEMBER_REQUESTS_PER_DAY",
        ),
        LimitUsage(
            "token", today.tokens, member.daily_tokens or 0, day_end, "BRIDGE_MEMBER_TOKENS_PER_DAY"
        ),
        LimitUsage("dollar", month or 0.0, member.monthly_budget or 0, month_end, "BUDGET_SPENT"),
    )
    return (limit for limit in limits if limit.is_near_maximum)


class SharedBudget(Struct):
    # `None` for `BRIDGE_MONTHLY_BUDGET`.
    group: Group | None
    usage: LimitUsage

    @property
    def subject(self) -> str:
        return f"the group '{self.group.name}'" if self.group else "the whole bridge"


def read_shared_budgets(
    store: Store, groups: Sequence[Group], total_budget: float | None, now: float
) -> list[SharedBudget]:
    """Return the usage of `total_budget`, if it is set, and of the budgets of `groups`."""
    budgets: list[tuple[Group | None, float]] = [(None, total_budget)] if total_budget else []
    budgets += [(group, group.monthly_budget) for group in groups if group.monthly_budget]
    if not budgets:
        return []
    counts = rollups.read_month_by_group(store, now)
    total_cost = sum(each.cost for each in counts.values())
    keys = [get_group_key(group.id) if group else TOTAL_KEY for group, _ in budgets]
    shared, (_, month_end) = [], get_period_ends(now)
    for (group, maximum), balance in zip(budgets, read_balances(store, keys, now), strict=True):
        spend = _get_spend(balance, counts[group.id].cost if group else total_cost)
        reason = "GROUP_BUDGET_SPENT" if group else "TOTAL_BUDGET_SPENT"
        usage = LimitUsage("dollar", spend, maximum, month_end, reason)
        shared.append(SharedBudget(group, usage))
    return shared
