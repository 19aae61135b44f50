"""The backends and models that cannot answer now, and whether their routes have an alternative.

The headline and the alerts both read these, so they agree.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.member import Member
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Request
from gemini_bridge.engine import Engine
from gemini_bridge.team.reporting.quotas import BackendStatus, Quota, WaitingGroup

Cause = Literal["key", "credit", "outage", "failing", "no_quota", "day", "batch_share"]

# With no request waiting and no attempt for this long, an upstream's present state is unknown.
_STALE_AFTER_SECONDS = 30.0
# Replacing these in a pattern gives a name that the router can resolve.
_WILDCARD = re.compile(r"[*?]|\[!.*?\]|\[(.).*?\]")


class Incident(Struct):
    cause: Cause
    backend: str
    # "" if it affects the whole backend.
    model: str = ""
    since: float | None = None
    # When an exhausted quota resets.
    until: float | None = None
    # An outage or a failure streak that no attempt has confirmed since `last_attempt`.
    is_stale: bool = False
    last_attempt: float = 0.0
    # Some model that the viewer may request has no available target because of it.
    is_blocking: bool = False

    @property
    def impact(self) -> str:
        if self.is_blocking:
            return "No other backend or fallback can take its requests."
        return "Its requests go to another backend or a fallback."


def find_incidents(
    engine: Engine,
    backends: Sequence[BackendStatus],
    waiting: Sequence[WaitingGroup],
    viewer: Member,
) -> list[Incident]:
    """Return all incidents for the admin, and those on the routes of its models for a member."""
    now = engine.clock.now()
    waiting_targets = {(each.backend, each.model) for each in waiting if each.cause != "flex"}
    incidents: list[Incident] = []
    # Indexes into `incidents`, by backend and model name. The name "" stands for every model.
    indexes: dict[tuple[str, str], int] = {}
    for backend in backends:
        if suspension := backend.suspension:
            indexes[backend.name, ""] = len(incidents)
            cause: Cause = "key" if suspension.cause == "key" else "credit"
            incidents.append(Incident(cause, backend.name, since=suspension.since))
            continue
        for quota in backend.quotas:
            if incident := _get_quota_incident(backend.name, quota, viewer):
                targets = [(backend.name, name) for name in quota.names]
                indexes |= dict.fromkeys(targets, len(incidents))
                incidents.append(incident)
                if incident.cause in ("outage", "failing") and not quota.is_probed:
                    is_recent = now - incident.last_attempt < _STALE_AFTER_SECONDS
                    incident.is_stale = not is_recent and waiting_targets.isdisjoint(targets)
    if not incidents:
        return []

    relevant: set[int | None] = set()
    for route in _resolve_routes(engine, backends, viewer):
        route_indexes = [
            indexes.get((name, ""), indexes.get((name, model))) for name, model in route
        ]
        relevant.update(route_indexes)
        current = [
            incidents[i] for i in route_indexes if i is not None and not incidents[i].is_stale
        ]
        if len(current) == len(route):
            for incident in current:
                incident.is_blocking = True
    return [each for index, each in enumerate(incidents) if viewer.admin or index in relevant]


def _get_quota_incident(backend: str, quota: Quota, viewer: Member) -> Incident | None:
    cause, since = (
        (quota.suspension.cause, quota.suspension.since) if quota.suspension else ("", None)
    )
    day = quota.daily_gauge
    if cause == "no_quota":
        return Incident("no_quota", backend, quota.model, since)
    if day.is_exhausted:
        return Incident(
            "day", backend, quota.model, since if cause == "day" else None, quota.day_ends
        )
    if viewer.batch and day.closed_to_batch:
        return Incident("batch_share", backend, quota.model, until=quota.day_ends)
    if cause == "outage":
        return Incident("outage", backend, quota.model, since, last_attempt=quota.last_attempt)
    if since := quota.failing_since:
        return Incident("failing", backend, quota.model, since, last_attempt=quota.last_attempt)
    return None


def _resolve_routes(
    engine: Engine, backends: Sequence[BackendStatus], viewer: Member
) -> Iterator[list[tuple[str, str]]]:
    """Yield each target's backend and model, for a sample of the names `viewer` may request.

    The sample has a name for each route and each of the viewer's patterns, and the names in use.
    """
    settings = engine.settings
    patterns = [*viewer.models, *(route.match for route in settings.routes)]
    if settings.gemini_backend_names - settings.routed_backend_names:
        patterns.append("*")  # The default route is the only use of that backend.
    for pattern in patterns:
        name = _WILDCARD.sub(lambda match: match[1] or "_", pattern)
        if targets := _resolve_name(engine, name, viewer):
            yield targets
    for backend in backends:
        for name in (name for quota in backend.quotas for name in quota.names):
            # Otherwise it is only a route's name for the model, which no client has requested.
            if (backend.name, name) in (targets := _resolve_name(engine, name, viewer)):
                yield targets


def _resolve_name(engine: Engine, name: str, viewer: Member) -> list[tuple[str, str]]:
    if any(fnmatchcase(name, pattern) for pattern in viewer.models or ("*",)):
        # An embedding request does not fall back to another model.
        request = Request(Operation.EMBED if "embed" in name else Operation.GENERATE, name)
        with contextlib.suppress(ApiError):
            return [(t.backend, t.model) for tier in engine.router.get_tiers(request) for t in tier]
    return []
