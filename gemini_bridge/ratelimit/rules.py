"""Admission rules: computes a `Decision` from the quota state, and applies its result."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from gemini_bridge.ratelimit import outages, scheduling, window
from gemini_bridge.ratelimit.permit import Permit, Target
from gemini_bridge.ratelimit.quota_state import QuotaState
from gemini_bridge.ratelimit.scheduling import Demand, OutagePolicy
from gemini_bridge.ratelimit.state import Bucket, Outage, Streak, Suspension, SuspensionCause

BATCH_SHARE = 0.8
SLOT_TTL_SECONDS = 15.0
# Polling intervals for when the time of available capacity is unknown.
POLL_SECONDS = 0.05
OUTAGE_POLL_SECONDS = 0.25
# Daily usage of this multiple of a discovered limit indicates that the project was upgraded.
STALE_LIMIT_FACTOR = 1.5
LAST_RESORT_PROBE_INTERVAL = 3.0

# Slow start: while the rpm limit is unknown, each request waits for the previous response or for
# SLOW_START_INTERVAL, so that the first 429 precedes most of a burst. Bursts exceed only small
# quotas, so it ends at SLOW_START_MAX_RPM. After a discovered limit expires, it starts there.
SLOW_START_MIN_RPM = 4
SLOW_START_MAX_RPM = 64
SLOW_START_INTERVAL = 0.05

QuotaStates = Mapping[str, QuotaState]
Cause = (
    SuspensionCause
    | Literal["rpm", "tpm", "rpd", "min_interval", "concurrency", "cooling", "outage"]
    | Literal["batch_share", "probe", "recovery"]
)


class Decision(Struct):
    """An admission to `target` if `cause` is `None`, otherwise a delay until at least `at`."""

    target: Target
    at: float
    cause: Cause | None = None
    limit: int | None = None
    # The request is rejected instead of queued.
    is_unavailable: bool = False
    outage: Outage | None = None
    # Failed attempts that occupy most of the window, if there is no outage yet.
    failures: Streak | None = None
    # `outage` or `failures` affects only the flex tier.
    is_flex_only: bool = False


class _Backlog(NamedTuple):
    """The queue length, request count and tokens that precede a request."""

    length: int
    requests: int
    tokens: int


def get_limit(name: str, target: Target, bucket: Bucket, batch: bool = False) -> int | None:
    """Return the lower of the configured and discovered limit `name`, scaled down if `batch`."""
    value: int | None = getattr(target.limits, name)
    if discovered := bucket.discovered_limits.get(name):
        value = min(value or discovered[0], discovered[0])
    elif name == "rpd":
        value = value or bucket.last_rpd or None
    return max(int(value * BATCH_SHARE), 1) if value and batch else value


def is_at_concurrency_limit(target: Target, bucket: Bucket, batch: bool = False) -> bool:
    return len(bucket.running) >= (get_limit("concurrency", target, bucket, batch) or math.inf)


def decide_admission(
    states: QuotaStates, targets: Sequence[Target], demand: Demand, now: float
) -> Decision:
    """Return a decision for the first of `targets` with capacity now, or else the earliest one."""
    # If every target is unavailable, check again with the last-resort rules.
    for last_resort in (False, True):
        rejections = [
            _check_availability(states[t.quota_id], t, demand, now, last_resort) for t in targets
        ]
        if None in rejections:
            break
    else:
        # Report an exhausted daily quota or an outage in preference to a rejected key: they end.
        temporary_causes = ("outage", "day", "rpd")
        return min(filter(None, rejections), key=lambda c: (c.cause not in temporary_causes, c.at))
    usable = [
        (target, states[target.quota_id].get_bucket(target, now))
        for target, rejection in zip(targets, rejections, strict=True)
        if rejection is None
    ]
    delays: list[Decision] = []
    for target, bucket in usable:
        backlog = _get_backlog(target, bucket, demand, now, target_count=1)
        decision = _check_capacity(target, bucket, demand, now, backlog)
        if decision.cause is None:
            if _is_in_slow_start(target, bucket) and now < bucket.probe_until <= demand.deadline:
                return Decision(target, bucket.probe_until, "probe")
            if not (delay := _check_pacing(target, bucket, demand, now, backlog)):
                # Pacing only distributes capacity, so it never selects a lower-priority target.
                paced = (each.target for each in delays if each.cause != "recovery")
                return Decision(next(paced, target), now)
            delays.append(delay)
    if delays:
        return min(delays, key=lambda each: each.at)
    if len(usable) == 1:
        return decision

    def check_shared_capacity(target_count: float, target: Target, bucket: Bucket) -> Decision:
        return _check_capacity(
            target, bucket, demand, now, _get_backlog(target, bucket, demand, now, target_count)
        )

    # The queue drains through all targets that can meet the deadline. Dividing it evenly never
    # overestimates the wait, so no request is rejected that could have been admitted.
    feasible = [
        pair for pair in usable if check_shared_capacity(math.inf, *pair).at <= demand.deadline
    ]
    shared = (check_shared_capacity(max(len(feasible), 1), *pair) for pair in feasible or usable)
    best = min(shared, key=lambda each: each.at)
    return best if best.cause else Decision(best.target, now + POLL_SECONDS, "concurrency")


def _check_availability(
    state: QuotaState, target: Target, demand: Demand, now: float, last_resort: bool
) -> Decision | None:
    bucket = state.get_bucket(target, now)
    for suspension in (state.suspension, bucket.suspension):
        if suspension and now < (
            probe_at := _get_next_probe_time(
                suspension, last_resort and demand.outage_policy in ("wait", "ignore")
            )
        ):
            return Decision(
                target,
                probe_at if suspension is state.suspension else suspension.until,
                suspension.cause,
                is_unavailable=True,
            )
    # Google's reset time is uncertain, so a discovered daily limit blocks only batch keys.
    per_day = get_limit("rpd", target, bucket, batch=True) if demand.batch else target.limits.rpd
    used = bucket.day_requests + (bucket.inherited if demand.batch else 0)
    if per_day and used + min(target.count_requests(demand.requests), per_day) > per_day:
        return Decision(target, bucket.day_ends, "rpd", per_day, is_unavailable=True)
    if demand.batch and demand.tokens > (
        share := get_limit("tpm", target, bucket, True) or math.inf
    ):
        return Decision(target, math.inf, "batch_share", int(share), is_unavailable=True)
    outage = bucket.get_health(target.service_tier).outage
    if outage and _should_skip_target(target, bucket, demand, now, last_resort):
        return Decision(target, outage.next_probe_at, "outage", is_unavailable=True, outage=outage)
    return None


def _resolve_outage_policy(target: Target, bucket: Bucket, demand: Demand) -> OutagePolicy:
    if demand.outage_policy != "wait_for_flex":
        return demand.outage_policy
    return "wait" if is_flex_only(target, bucket) else "avoid"


def is_flex_only(target: Target, bucket: Bucket) -> bool:
    """Return whether `target` is the flex tier of a model whose standard tier has no outage."""
    return target.service_tier == "flex" and bucket.outage is None


def _should_skip_target(
    target: Target, bucket: Bucket, demand: Demand, now: float, last_resort: bool
) -> bool:
    """Return whether `demand` skips `target`, which has an outage."""
    outage = bucket.get_health(target.service_tier).outage
    assert outage is not None
    is_probe_due = now >= outage.next_probe_at
    if _resolve_outage_policy(target, bucket, demand) == "avoid":
        # The request serves as a probe only if it can be sent without queueing.
        backlog = _get_backlog(target, bucket, demand, now, target_count=1)
        return (
            not is_probe_due
            or _check_capacity(target, bucket, demand, now, backlog).cause is not None
        )
    # A slow local server also appears unresponsive, so it remains available as a last resort.
    may_be_slow = outage.is_unresponsive and not target.reports_limits
    return demand.outage_policy == "wait" and may_be_slow and not (is_probe_due or last_resort)


def _get_next_probe_time(suspension: Suspension, last_resort: bool) -> float:
    if last_resort and suspension.cause in ("key", "credit"):
        # A single spurious rejection must not suspend the only backend.
        return (
            suspension.last_probe_at + LAST_RESORT_PROBE_INTERVAL
            if suspension.rejection_count > 1
            else -math.inf
        )
    return suspension.last_probe_at + suspension.probe_interval


def _get_backlog(
    target: Target, bucket: Bucket, demand: Demand, now: float, target_count: float
) -> _Backlog:
    """Return the backlog before `demand`, divided evenly among `target_count` targets."""
    tpm = get_limit("tpm", target, bucket, demand.batch)
    length, requests = demand.position, demand.requests_ahead
    tokens = _get_token_cost(demand.tokens_ahead // (length or 1), target, bucket, tpm) * length
    length, requests = length + demand.members_ahead, requests + demand.members_ahead
    head_costs = []
    for entry, count in scheduling.iter_entries_ahead(demand, bucket, target.service_tier, now):
        if count:
            length += count
            requests += count * entry.mean_request_count
            head_costs.append(_get_token_cost(entry.tokens, target, bucket, tpm))
            tokens += head_costs[-1] + (count - 1) * _get_token_cost(
                entry.mean_tail_tokens, target, bucket, tpm
            )
    if tpm and head_costs and not (demand.position or demand.members_ahead):
        # A small request may overtake large ones if it delays none of them.
        used = [(slot.last, slot.tokens) for slot in bucket.minute]
        with_request = [*used, (now, _get_token_cost(demand.tokens, target, bucket, tpm))]
        if all(
            window.get_available_time(with_request, tpm, amount, now)
            == window.get_available_time(used, tpm, amount, now)
            for amount in {*head_costs, tokens}
        ):
            tokens = 0
    requests = requests if target.reports_limits else length
    return _Backlog(
        int(length / target_count), int(requests / target_count), int(tokens / target_count)
    )


def _check_capacity(
    target: Target, bucket: Bucket, demand: Demand, now: float, backlog: _Backlog
) -> Decision:
    """Return a decision for the time when `bucket` has capacity for `backlog` and `demand`."""
    health = bucket.get_health(target.service_tier)
    cooldown_end = max(health.cooldown_until, bucket.rate_limited_until)
    waits: list[tuple[float, Cause, int | None]] = [(cooldown_end, "cooling", None)]
    if rpm := get_limit("rpm", target, bucket, demand.batch):
        used = [(slot.last, slot.requests) for slot in bucket.minute]
        required = backlog.requests + min(target.count_requests(demand.requests), rpm)
        waits.append((window.get_available_time(used, rpm, required, now), "rpm", rpm))
    tpm = get_limit("tpm", target, bucket, demand.batch)
    if tpm and (cost := _get_token_cost(demand.tokens, target, bucket, tpm)):
        used = [(slot.last, slot.tokens) for slot in bucket.minute]
        waits.append((window.get_available_time(used, tpm, backlog.tokens + cost, now), "tpm", tpm))
    if interval := target.limits.min_interval:
        # The margin keeps requests `min_interval` apart on arrival despite network jitter.
        spacing = interval + min(interval / 50, 0.05)
        waits.append(
            (max(bucket.last_sent + spacing, now) + backlog.length * spacing, "min_interval", None)
        )
    max_concurrency = get_limit("concurrency", target, bucket, demand.batch)
    if max_concurrency and len(bucket.running) + backlog.length >= max_concurrency:
        waits.append((now + POLL_SECONDS, "concurrency", max_concurrency))
    if (
        (outage := health.outage)
        and _resolve_outage_policy(target, bucket, demand) == "wait"
        and (target.reports_limits or not outage.is_unresponsive)
    ):
        # The outage's end is unknown, so queue position alone never causes a rejection.
        next_poll = now + OUTAGE_POLL_SECONDS
        at = (
            next_poll
            if outage.is_unresponsive
            else max(outage.next_probe_at, next_poll if backlog.length else 0.0)
        )
        waits.append((at, "outage", None))

    at, cause, value = max(waits, key=lambda wait: wait[0])
    if cause == "cooling" and rpm and waits[1][0] > now:
        cause, value = "rpm", rpm
    if at <= now:
        return Decision(target, now)
    decision = Decision(target, at, cause, value, outage=outage)
    decision.is_flex_only = is_flex_only(target, bucket)
    if (failures := health.failures) and cause in ("rpm", "min_interval"):
        decision.failures = (
            failures if 2 * failures.request_count >= bucket.minute_requests else None
        )
    return decision


def _check_pacing(
    target: Target, bucket: Bucket, demand: Demand, now: float, backlog: _Backlog
) -> Decision | None:
    """Return a pacing or recovery delay, or `None` if none applies or it exceeds the deadline."""
    waits: list[tuple[float, Cause, int | None]] = []
    if spacing := outages.get_recovery_interval(bucket.get_health(target.service_tier), now):
        waits.append((bucket.last_sent + spacing * (backlog.length + 1), "recovery", None))
    if scheduling.is_paced(bucket, demand, now):
        if rpm := get_limit("rpm", target, bucket, demand.batch):
            waits.append(
                (
                    scheduling.get_paced_time(bucket, "rpm", rpm, backlog.requests, 1, demand),
                    "rpm",
                    rpm,
                )
            )
        if tpm := get_limit("tpm", target, bucket, demand.batch):
            at = scheduling.get_paced_time(
                bucket, "tpm", tpm, backlog.tokens, demand.tokens, demand
            )
            waits.append((at, "tpm", tpm))
    deadline = min(demand.deadline, demand.queue_deadline)
    at, cause, value = max(waits, key=lambda wait: wait[0], default=(now, None, None))
    return Decision(target, at, cause, value) if now < at <= deadline else None


def _get_token_cost(estimate: int, target: Target, bucket: Bucket, tpm: int | None) -> int:
    """Return the tokens to reserve for `estimate`: at most `tpm`, so that it can be admitted."""
    tokens = int(estimate * bucket.token_scale)
    if tpm is None:
        return tokens
    discovered = (
        bucket.discovered_limits["tpm"][0] if "tpm" in bucket.discovered_limits else math.inf
    )
    if discovered < estimate and discovered <= (target.limits.tpm or math.inf):
        return 0  # A rejection is likely, and waiting for an empty window would block others.
    return min(tokens, tpm)


def _is_in_slow_start(target: Target, bucket: Bucket) -> bool:
    if not target.reports_limits or target.limits.min_interval or get_limit("rpm", target, bucket):
        return False
    start = bucket.last_rpm or max(bucket.max_accepted_rpm, SLOW_START_MIN_RPM)
    return (
        max(start, bucket.max_accepted_rpm)
        <= bucket.minute_requests
        < bucket.last_rpm + SLOW_START_MAX_RPM
    )


def record_demand(target: Target, bucket: Bucket, demand: Demand, now: float) -> None:
    """Record the member of `demand` and the utilization of `bucket`, for pacing."""
    rpm, tpm = (get_limit(name, target, bucket) for name in ("rpm", "tpm"))
    shares = (rpm and bucket.minute_requests / rpm, tpm and bucket.minute_tokens / tpm)
    scheduling.record_demand(bucket, demand, max(filter(None, shares), default=0.0), now)


def admit_request(
    state: QuotaState, target: Target, demand: Demand, slot_id: str, now: float
) -> Permit:
    """Reserve the quota and concurrency slot for `demand` in `state`, and return the permit."""
    bucket = state.get_bucket(target, now)
    tokens = _get_token_cost(
        demand.tokens, target, bucket, get_limit("tpm", target, bucket, demand.batch)
    )
    requests = target.count_requests(demand.requests)
    if scheduling.is_paced(bucket, demand, now):
        for kind, units in (("rpm", requests), ("tpm", tokens)):
            if maximum := get_limit(kind, target, bucket, demand.batch):
                scheduling.advance_schedule(bucket, kind, maximum, units, now)
    bucket.add_usage(now, requests, tokens, target.service_tier)
    bucket.last_sent, bucket.last_member = now, demand.member
    scheduling.record_admission(bucket, demand.member, now)
    permit = Permit(target, now, demand.tokens, tokens, bucket.minute_requests, requests=requests)
    if _is_in_slow_start(target, bucket):
        bucket.probe_until, permit.is_probe = now + SLOW_START_INTERVAL, True
    for suspension in filter(None, (state.suspension, bucket.suspension)):
        suspension.last_probe_at, permit.is_probe = now, True
    health = bucket.get_health(target.service_tier)
    if outage := health.outage:
        share = outages.FLEX_PROBE_SHARE if target.service_tier == "flex" else 1.0
        probe_rpm = share * (get_limit("rpm", target, bucket) or 0)
        has_waiters = _resolve_outage_policy(target, bucket, demand) == "wait"
        outages.record_probe_sent(health, outage, probe_rpm, has_waiters, now)
        permit.is_probe = True
    if target.limits.concurrency:
        bucket.running[slot_id], permit.slot_id = now + SLOT_TTL_SECONDS, slot_id
    return permit


def cancel_probe(state: QuotaState, permit: Permit, now: float) -> None:
    """Allow an immediate probe if the unsent `permit` was one."""
    bucket = state.get_bucket(permit.target, now)
    if bucket.probe_until == permit.at + SLOW_START_INTERVAL:
        bucket.probe_until = 0.0
    for suspension in (state.suspension, bucket.suspension):
        if suspension and suspension.last_probe_at == permit.at:
            suspension.last_probe_at = now - suspension.probe_interval
    outage = bucket.get_health(permit.target.service_tier).outage
    if outage and not outage.is_unresponsive and bucket.last_sent == permit.at:
        outage.next_probe_at = now
        outage.probe_times = [sent for sent in outage.probe_times if sent != permit.at]


def record_response(state: QuotaState, permit: Permit, input_tokens: int, now: float) -> None:
    """Record a response for `permit`. `input_tokens` is the reported count, or 0 if unknown."""
    bucket = state.get_bucket(permit.target, now)
    bucket.max_accepted_rpm = max(bucket.max_accepted_rpm, permit.ordinal)
    outages.record_response(bucket.get_health(permit.target.service_tier), permit.at, now)
    if permit.target.service_tier:
        outages.record_connection(bucket, permit.at, now)
    if bucket.last_sent == permit.at:
        bucket.probe_until = 0.0
    if bucket.suspension and bucket.suspension.since <= permit.at:
        bucket.suspension = None
    if bucket.day_requests > STALE_LIMIT_FACTOR * bucket.last_rpd:
        bucket.last_rpd = 0
    # Token counting is free, so its success validates the key but not the credit.
    suspension = state.suspension
    if (
        suspension
        and suspension.since <= permit.at
        and (permit.target.metered or suspension.cause == "key")
    ):
        state.suspension = None
    if input_tokens and permit.estimate >= 100:
        ratio = min(max(input_tokens / permit.estimate, 1.0), 2.0)
        bucket.token_scale += (ratio - bucket.token_scale) / 2
