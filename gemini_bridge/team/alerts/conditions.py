"""The alert conditions and their messages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gemini_bridge.core.formatting import format_duration
from gemini_bridge.core.member import ADMIN
from gemini_bridge.engine import Engine
from gemini_bridge.team.members.groups import GroupRepository
from gemini_bridge.team.members.repository import MemberRepository
from gemini_bridge.team.reporting.incidents import Incident, find_incidents
from gemini_bridge.team.reporting.quotas import BackendStatus, Quota, QuotaSnapshot
from gemini_bridge.team.store_health.monitor import LOSS_REPORT_SECONDS, StoreProblem
from gemini_bridge.team.usage import request_history
from gemini_bridge.team.usage.limits import (
    WARNING_FRACTION,
    LimitUsage,
    find_near_limits,
    read_daily_usage,
    read_monthly_spend,
    read_shared_budgets,
)

# The page shows a failure streak at once. An alert waits until its attempts span this long.
_FAILING_ALERT_AFTER_SECONDS = 30.0
# An older rejection may have been under a lower limit.
_RECENT_REJECTION_SECONDS = 60.0
_DAY = 24 * 3600.0


class FiringAlert(Struct):
    """Sent once per `key`. The key is retained while it fires, and at least until `until`."""

    key: str
    text: str
    since: float
    until: float


class ResolvedAlert(Struct):
    """A healthy state at time `at`. Sent if the alert with the same `key` fired before then."""

    key: str
    text: str
    at: float


Condition = FiringAlert | ResolvedAlert


def check_upstreams(engine: Engine) -> Iterator[Condition]:
    now = engine.clock.now()
    quotas = QuotaSnapshot(engine)
    backends = quotas.list_backends({}, include_errors=False)
    incidents = {
        (incident.backend, incident.model): incident
        for incident in find_incidents(engine, backends, quotas.read_all_waiting(), ADMIN)
    }
    for backend in backends:
        # Keyed by quota id, so that a new key under an old backend name has no alert history.
        account = engine.backends[backend.name].provider.quota_id
        yield from _check_account(backend, account, incidents.get((backend.name, "")), now)
        for quota in backend.quotas:
            subject = f"{quota.model} on backend '{backend.name}'"
            incident, key = incidents.get((backend.name, quota.model)), f"{account}:{quota.model}"
            yield from _check_outage(quota, incident, f"outage:{key}", subject, now)
            yield from _check_daily_quota(quota, incident, f"day:{key}", subject, now)


def check_members(engine: Engine) -> Iterator[FiringAlert]:
    store, now = engine.stores[0], engine.clock.now()
    members = MemberRepository(store).list_effective_members()
    today, month = read_daily_usage(store, members, now), read_monthly_spend(store, members, now)
    names_by_group: defaultdict[str, list[str | None]] = defaultdict(list)
    for member in members:
        names_by_group[member.group_id].append(name := member.name)
        for limit in find_near_limits(member, today.get(name), month.get(name), now):
            yield from _check_limit(engine, limit, f"member:{member.id}", f"'{name}'", [name])
    groups = GroupRepository(store).list_groups()
    for budget in read_shared_budgets(store, groups, engine.settings.monthly_budget, now):
        if budget.usage.is_near_maximum:
            group = budget.group
            names = names_by_group[group.id] if group else [None]
            key = f"group:{group.id}" if group else "total"
            yield from _check_limit(engine, budget.usage, key, budget.subject, names)


def _check_limit(
    engine: Engine, limit: LimitUsage, key: str, owner: str, names: Sequence[str | None]
) -> Iterator[FiringAlert]:
    """Yield the alerts for `limit`, which applies to the members `names`. `None` means all."""
    now = engine.clock.now()
    kind = " monthly budget" if limit.unit == "dollar" else f"-{limit.unit} daily limit"
    label = limit.format_amount(limit.maximum) + kind
    used = f" ({limit.format_amount(limit.used)} used)"
    key, subject = f"{key}:{label}", f"The {label} of {owner}"
    yield from _check_thresholds(key, subject, limit.used_fraction, used, now, limit.resets_at)
    if not limit.is_exhausted and any(
        entry.reason == limit.rejection_reason and now - entry.at < _RECENT_REJECTION_SECONDS
        for name in names
        for entry in request_history.find_requests(engine.stores[0], name, "error", limit=5)
    ):
        text = f"{subject} is rejecting requests that do not fit in the remainder{used}."
        yield FiringAlert(
            f"{key}:{limit.resets_at // _DAY:.0f}:rejecting", text, now, limit.resets_at
        )


def check_store(problem: StoreProblem | None, now: float) -> Iterator[Condition]:
    """Yield the alerts for a damaged store or lost data. `Alerter` reports an unreachable one."""
    if problem is None:
        yield ResolvedAlert("store:damaged", "The store can be read again.", now)
    elif problem.kind == "damaged":
        yield FiringAlert("store:damaged", problem.full_message, problem.since, now + _DAY)
    elif problem.kind == "lost":
        # A Redis that keeps evicting may lose the record of its loss as well.
        key = f"store:lost:{problem.since // 3600:.0f}"
        yield FiringAlert(key, problem.full_message, problem.since, now + LOSS_REPORT_SECONDS)


def _check_account(
    backend: BackendStatus, account: str, incident: Incident | None, now: float
) -> Iterator[Condition]:
    """Fire once per upstream key, and resolve by backend name, because the key may be replaced."""
    account_key, backend_key = f"account:{account}", f"backend:{backend.name}"
    if incident and backend.suspension:
        advice = f"Replace the key in {backend.key_variable or 'its settings'}, and restart."
        advice = advice if incident.cause == "key" else "Check its billing."
        text = f"Backend '{backend.name}' is suspended: {backend.suspension.explanation}."
        since = incident.since or now
        yield FiringAlert(account_key, f"{text} {incident.impact} {advice}", since, now + _DAY)
        yield FiringAlert(backend_key, "", since, now + _DAY)
    else:
        responded_at = max((quota.last_answer for quota in backend.quotas), default=0.0)
        yield ResolvedAlert(account_key, "", responded_at)
        yield ResolvedAlert(
            backend_key, f"Backend '{backend.name}' is answering again.", responded_at
        )


def _check_outage(
    quota: Quota, incident: Incident | None, key: str, subject: str, now: float
) -> Iterator[Condition]:
    if incident is None or incident.cause not in ("outage", "failing"):
        yield ResolvedAlert(
            key, f"The outage is over: {subject} is answering again.", quota.last_answer
        )
    elif not incident.is_stale:
        since, is_down = incident.since or now, incident.cause == "outage"
        if is_down or incident.last_attempt - since >= _FAILING_ALERT_AFTER_SECONDS:
            state = f"{'down' if is_down else 'failing'} for {format_duration(now - since)}"
            text = f"Outage: {subject} has been {state}. {incident.impact}"
            yield FiringAlert(key, text, since, now + _DAY)


def _check_daily_quota(
    quota: Quota, incident: Incident | None, key: str, subject: str, now: float
) -> Iterator[FiringAlert]:
    gauge, fraction, detail, impact = quota.daily_gauge, 0.0, "", ""
    if gauge.limit and gauge.used <= gauge.limit:
        fraction = gauge.used / gauge.limit
        detail = f" ({gauge.used:,} of {gauge.limit:,} requests)"
    if incident and incident.cause == "day":
        fraction, detail, impact = 1.0, detail if fraction == 1 else "", f" {incident.impact}"
    elif fraction == 1:
        return iter(())  # Its backend is suspended, which has its own alert.
    subject = f"The daily quota of {subject}"
    return _check_thresholds(key, subject, fraction, detail, now, quota.day_ends, impact)


def _check_thresholds(
    key: str, subject: str, fraction: float, detail: str, now: float, end: float, impact: str = ""
) -> Iterator[FiringAlert]:
    """Yield the 80% and 100% alerts for a limit that resets at time `end`."""
    if (percent := int(round(fraction * 100, 6))) >= WARNING_FRACTION * 100:
        key, is_exhausted = f"{key}:{end // _DAY:.0f}", percent >= 100
        state = "exhausted" if is_exhausted else f"at {percent}%"
        text = f"{subject} is {state}{detail}.{impact} It resets in {format_duration(end - now)}."
        # Suppress the 80% message once the limit is exhausted.
        yield FiringAlert(f"{key}:nearly", "" if is_exhausted else text, now, end)
        if is_exhausted:
            yield FiringAlert(f"{key}:spent", text, now, end)
