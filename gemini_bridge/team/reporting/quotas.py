"""The rate-limit gate's state for reports: gauges, suspensions and the request queue."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gemini_bridge.backends import Backend
from gemini_bridge.config import Limits
from gemini_bridge.core.errors import Overloaded, QuotaExceeded
from gemini_bridge.engine import Engine
from gemini_bridge.engine.delays import Delay
from gemini_bridge.ratelimit import rules
from gemini_bridge.ratelimit.outages import OUTAGE_TTL_SECONDS
from gemini_bridge.ratelimit.permit import Target
from gemini_bridge.ratelimit.quota_state import UNMETERED, QuotaState
from gemini_bridge.ratelimit.scheduling import Demand
from gemini_bridge.ratelimit.state import Bucket, Outage, QueueEntry, Streak, Suspension
from gemini_bridge.ratelimit.window import get_next_midnight
from gemini_bridge.store import StoreError
from gemini_bridge.team.usage.reasons import describe_reason

UNITS = {
    "rpm": "requests a minute",
    "tpm": "input tokens a minute",
    "rpd": "requests a day",
    "concurrency": "concurrent requests",
}
_CAUSES = {
    "key": "the upstream rejected the bridge's key",
    "credit": "the account has no credit left, or has reached its spending cap",
    "no_quota": "the project has no quota for this model",
    "day": "the upstream's daily quota is exhausted",
    "cooling": "the upstream answered 429 and is in cooldown",
    "min_interval": "requests are spaced out by a minimum interval",
    "outage": "the upstream has an outage, so requests go one at a time to probe it",
    "flex": "the upstream has no capacity in the flex service tier",
    "reservation": "the member's requests in progress have reserved the rest of its own limit",
    "pacing": "requests are paced, so that competing members share each minute's quota",
    "recovery": "the upstream is recovering, so requests are admitted gradually",
    "probe": "requests go one at a time until the limit is known",
}
# The label for members that have no entry yet in a long queue.
OTHER_MEMBERS = "(others)"
# Fewer requests than this in a minute are too few to estimate a rate.
_MIN_RATE_SAMPLES = 5
# Failed attempts in a row, with no answer since, from which a model is reported as failing.
_FAILING_ATTEMPT_COUNT = 3

# Requests in the last hour, by backend and model.
HourlyRates = Mapping[tuple[str, str], float]


class Gauge(Struct):
    kind: str
    used: int
    limit: int | None
    source: Literal["configured", "learnt"] | None
    # Set if the daily quota will be exhausted before its reset at the current rate.
    runs_out_at: float | None = None
    closed_to_batch: bool = False
    # Only for "rpd": the day has no requests left.
    is_exhausted: bool = False

    @property
    def unit(self) -> str:
        return UNITS[self.kind]


class SuspensionStatus(Struct):
    """A state in which a backend or model receives only probe requests, or none."""

    cause: str
    explanation: str = msgspec.field(name="why")
    until: float
    upstream_error: str = msgspec.field(default="", name="upstream_said")
    since: float | None = None


class Quota(Struct):
    # The pattern, for a configured limit that no request has matched yet.
    model: str
    # Every name that is counted in it, which Google's 429s reveal.
    names: list[str]
    gauges: list[Gauge]
    min_interval: float | None
    suspension: SuspensionStatus | None = msgspec.field(name="benched")
    # When its daily count resets, as reported by Google if it has reported a time.
    day_ends: float = 0.0
    # An outage without requests expires. This time distinguishes expiry from recovery.
    last_answer: float = 0.0
    # The start of a failure streak that is not an outage, such as one request's retries.
    failing_since: float | None = None
    # The time of the last failed attempt of its outage or failure streak.
    last_attempt: float = 0.0
    # The bridge itself sends probe requests to it, whether or not clients do.
    is_probed: bool = False

    @property
    def daily_gauge(self) -> Gauge:
        return next(gauge for gauge in self.gauges if gauge.kind == "rpd")


class BackendStatus(Struct):
    name: str
    kind: str
    suspension: SuspensionStatus | None = msgspec.field(name="benched")
    quotas: list[Quota]
    # The variable that holds its key.
    key_variable: str = ""


class WaitingGroup(Struct):
    # `None` if the viewer may not see the name.
    member: str | None
    calls: int
    backend: str
    model: str
    explanation: str = msgspec.field(name="why")
    # 0 while an attempt is in progress, or if the time is unknown.
    next_attempt_at: float = msgspec.field(name="next_turn_at")
    # A cause of the gate's, "pacing", "flex", "retry" or "reservation". "" is first in the queue.
    cause: str = ""


class QuotaSnapshot:
    """A point-in-time view of every backend's quotas and queue."""

    def __init__(self, engine: Engine) -> None:
        self._backends = list(engine.backends.values())
        self._states = engine.gate.get_snapshot(
            [backend.provider.quota_id for backend in self._backends]
        )
        self._now = engine.clock.now()
        self._delay_tracker = engine.delays

    def list_backends(self, rates: HourlyRates, *, include_errors: bool) -> list[BackendStatus]:
        def build_suspension(hold: Suspension | None) -> SuspensionStatus | None:
            if hold is None:
                return None
            error = hold.upstream_message if include_errors else ""
            return SuspensionStatus(
                hold.cause, _describe_cause(hold.cause), hold.until, error, hold.began or hold.since
            )

        statuses = []
        for backend in self._backends:
            state = self._states[backend.provider.quota_id]
            in_use = [pair for pair in self._iter_buckets(backend) if _has_activity(*pair)]
            quotas = []
            for target, bucket in (*in_use, *_iter_unused_limits(backend, in_use)):
                names = _list_names(state, state.get_bucket_name(target))
                hourly_rate = sum(rates.get((backend.name, name), 0.0) for name in names)
                gauges = self._build_gauges(target, bucket, hourly_rate)
                suspension = build_suspension(bucket.suspension)
                outage = _get_model_outage(bucket)
                if outage and not suspension:
                    error = outage.last_error if include_errors else ""
                    suspension = SuspensionStatus(
                        "outage",
                        _describe_cause("outage"),
                        outage.next_probe_at,
                        error,
                        outage.since,
                    )
                if not suspension and bucket.cooldown_until > self._now:
                    suspension = SuspensionStatus(
                        "cooling", _describe_cause("cooling"), bucket.cooldown_until
                    )
                quota = Quota(target.model, names, gauges, target.limits.min_interval, suspension)
                day_ends = bucket.day_ends
                if suspension and suspension.cause == "day":
                    day_ends = suspension.until
                quota.day_ends = day_ends or get_next_midnight(self._now)
                quota.last_answer = bucket.latest_response_at
                if outage:
                    quota.is_probed = outage.is_unresponsive
                    quota.last_attempt = outage.expires_at - OUTAGE_TTL_SECONDS
                elif streak := _get_failure_streak(bucket):
                    quota.failing_since, quota.last_attempt = streak.first, streak.last
                quotas.append(quota)
            statuses.append(
                BackendStatus(
                    backend.name,
                    backend.config.kind,
                    build_suspension(state.suspension),
                    quotas,
                    backend.config.api_key_env,
                )
            )
        return statuses

    def list_queued(self) -> list[WaitingGroup]:
        """Return the queued requests, each group under the target that will admit it first."""
        queues: dict[str, tuple[QueueEntry, list[Target]]] = {}
        for backend in self._backends:
            for target, bucket in self._iter_buckets(backend):
                for entry in bucket.queue:
                    tier_target = replace(target, service_tier=entry.service_tier)
                    queues.setdefault(entry.queue_id, (entry, []))[1].append(tier_target)
        groups = [self._build_group(entry, targets) for entry, targets in queues.values()]
        groups += [
            replace(group, member=OTHER_MEMBERS, calls=entry.unlisted_count)
            for group, (entry, _) in zip(groups, queues.values(), strict=True)
            if entry.unlisted_count
        ]
        # Each worker has a separate queue for a member.
        merged: dict[tuple[str | None, str, str], WaitingGroup] = {}
        for group in sorted(groups, key=lambda each: each.next_attempt_at):
            first = merged.setdefault((group.member, group.backend, group.model), group)
            if first is not group:
                first.calls += group.calls
        return list(merged.values())

    def read_all_waiting(self) -> list[WaitingGroup]:
        """Return the queue, then the requests delayed outside it if the store can be read."""
        delays = []
        with contextlib.suppress(StoreError):
            delays = self._delay_tracker.read_delays(self._now)
        # Like the queue's, these are listed under the name of the quota that counts them.
        quota_models = {
            (backend.name, name): target.model
            for backend in (self._backends if delays else ())
            for state in [self._states[backend.provider.quota_id]]
            for target, _ in self._iter_buckets(backend)
            for name in _list_names(state, state.get_bucket_name(target))
        }
        merged: dict[tuple[str, ...], WaitingGroup] = {}
        for delay in sorted(delays, key=lambda each: each.until):
            model = quota_models.get((delay.backend, delay.model), delay.model)
            cause, explanation = _describe_delay(delay)
            row = WaitingGroup(
                delay.member, 0, delay.backend, model, explanation, delay.until, cause
            )
            merged.setdefault((delay.member, delay.backend, model, cause), row).calls += 1
        return self.list_queued() + [merged[key] for key in sorted(merged)]

    def _build_group(self, entry: QueueEntry, targets: list[Target]) -> WaitingGroup:
        arrived = entry.arrivals[0]
        demand = Demand(entry.queue_id, entry.member, arrived, entry.tokens, batch=entry.batch)
        decision = rules.decide_admission(self._states, targets, demand, self._now)
        target, cause = decision.target, str(decision.cause or "")
        bucket = self._states[target.quota_id].get_bucket(target, self._now)
        if bucket.get_health(target.service_tier).outage:
            cause = "flex" if rules.is_flex_only(target, bucket) else "outage"
        elif cause in ("rpm", "tpm"):
            # Pacing never delays a request past its deadline, so this decision is without it.
            unpaced = replace(demand, queue_deadline=self._now)
            if rules.decide_admission(self._states, [target], unpaced, self._now).cause is None:
                cause = "pacing"
        if cause in UNITS and decision.limit:
            text = _describe_limit(cause, decision.limit, _get_usage(bucket)[cause], entry.batch)
        else:
            text = _describe_cause(cause)
        return WaitingGroup(
            entry.member, entry.queued, target.backend, target.model, text, decision.at, cause
        )

    def _iter_buckets(self, backend: Backend) -> Iterator[tuple[Target, Bucket]]:
        """Yield the buckets of `backend`, busiest first, each with its configured model name."""
        state = self._states[backend.provider.quota_id]
        for name, bucket in sorted(state.buckets.items(), key=lambda b: -b[1].day_requests):
            metered = name != UNMETERED
            known = [(n, backend.config.get_limits(n)) for n in _list_names(state, name) if metered]
            model, limits = next((k for k in known if k[1] != Limits()), (name, Limits()))
            yield Target(backend.name, backend.provider.quota_id, model, limits, metered), bucket

    def _build_gauges(self, target: Target, bucket: Bucket, hourly_rate: float) -> list[Gauge]:
        gauges = []
        for kind, used in _get_usage(bucket).items():
            if limit := rules.get_limit(kind, target, bucket):
                configured = limit == getattr(target.limits, kind)
                gauge = Gauge(kind, used, limit, "configured" if configured else "learnt")
                batch_used = used + (bucket.inherited if kind == "rpd" else 0)
                gauge.closed_to_batch = batch_used >= (
                    rules.get_limit(kind, target, bucket, batch=True) or 0
                )
                gauges.append(gauge)
            elif kind != "concurrency":
                gauges.append(gauge := Gauge(kind, used, None, None))
            if kind == "rpd":
                # Usage above a discovered limit shows that the upstream no longer applies it.
                is_reached = used == limit or used >= (target.limits.rpd or math.inf)
                gauge.is_exhausted = is_reached or bool(
                    bucket.suspension and bucket.suspension.cause == "day"
                )
                if limit and (is_reached or used < limit):
                    gauge.runs_out_at = self._forecast_exhaustion(bucket, limit, hourly_rate)
        return gauges

    def _forecast_exhaustion(self, bucket: Bucket, limit: int, hourly_rate: float) -> float | None:
        if (remaining := limit - bucket.day_requests) <= 0:
            return self._now
        if bucket.minute_requests >= _MIN_RATE_SAMPLES:
            hourly_rate = max(hourly_rate, bucket.minute_requests * 60)
        exhausted_at = (
            self._now + remaining / hourly_rate * 3600 if hourly_rate else bucket.day_ends
        )
        return exhausted_at if exhausted_at < bucket.day_ends else None


def _list_names(state: QuotaState, bucket_name: str) -> list[str]:
    """Return `bucket_name`, then the names of the models that Google counts in that bucket."""
    aliases = [
        model
        for model, (alias_target, _) in state.aliases.items()
        if alias_target == bucket_name != model
    ]
    return [bucket_name, *aliases]


def _describe_delay(delay: Delay) -> tuple[str, str]:
    """Return the `cause` and the `explanation` of the `WaitingGroup` for `delay`."""
    if delay.kind == "deferred":
        return "reservation", _describe_cause("reservation")
    if delay.service_tier == "flex" and delay.reason in (Overloaded.reason, QuotaExceeded.reason):
        return "flex", _describe_cause("flex")
    reason = describe_reason(delay.status, delay.reason).removesuffix(".")
    return "retry", f"being retried after a {delay.status}. {reason}"


def _get_model_outage(bucket: Bucket) -> Outage | None:
    """Return the standard or the priority tier's outage. Flex shedding is normal operation."""
    return bucket.outage or bucket.get_health("priority").outage


def _get_failure_streak(bucket: Bucket) -> Streak | None:
    """Return the standard or the priority tier's streak, if it is long enough to report."""
    streaks = filter(None, (bucket.failures, bucket.get_health("priority").failures))
    return next((each for each in streaks if each.count >= _FAILING_ATTEMPT_COUNT), None)


def _get_usage(bucket: Bucket) -> dict[str, int]:
    return {
        "rpm": bucket.minute_requests,
        "tpm": bucket.minute_tokens,
        "rpd": bucket.day_requests,
        "concurrency": len(bucket.running),
    }


def _has_activity(target: Target, bucket: Bucket) -> bool:
    """Return whether `bucket` has state to report. A mistyped model name leaves an empty one."""
    used = (
        bucket.day_requests
        or bucket.minute_requests
        or bucket.discovered_limits
        or bucket.suspension
    )
    is_failing = _get_model_outage(bucket) or _get_failure_streak(bucket)
    return target.metered and bool(used or is_failing or bucket.last_rpd or bucket.inherited)


def _iter_unused_limits(
    backend: Backend, in_use: list[tuple[Target, Bucket]]
) -> Iterator[tuple[Target, Bucket]]:
    for pattern, limits in backend.config.limits:
        if limits != Limits() and not any(fnmatchcase(t.model, pattern) for t, _ in in_use):
            yield Target(backend.name, backend.provider.quota_id, pattern, limits), Bucket()


def _describe_cause(cause: str) -> str:
    return _CAUSES.get(cause, "it is next in the queue")


def _describe_limit(kind: str, limit: int, used: int, is_batch: bool) -> str:
    subject = f"{'the share for batch keys' if is_batch else 'the limit'}, {limit:,} {UNITS[kind]},"
    if used >= limit:
        return f"{subject} is fully used"
    return f"{subject} has {limit - used:,} left, too few for the next request and those ahead"
