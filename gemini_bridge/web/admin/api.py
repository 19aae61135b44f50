"""The admin API: members, groups, changes, recent requests and usage. Only admins may use it."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from flask import Blueprint, Response, request

from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.formatting import format_utc_time
from gemini_bridge.core.member import Group
from gemini_bridge.core.request import Reply
from gemini_bridge.formats import json
from gemini_bridge.store import StoreError
from gemini_bridge.team.admin.membership import GroupChange, MemberChange, Membership
from gemini_bridge.team.members.change_log import read_changes
from gemini_bridge.team.members.repository import (
    DuplicateName,
    MemberError,
    MemberNotFound,
    serialize_member,
)
from gemini_bridge.team.reporting import usage_table
from gemini_bridge.team.usage import request_history, rollups, session_history
from gemini_bridge.team.usage.calendar import RETENTION_DAYS
from gemini_bridge.web.encoders import ResponseEncoder
from gemini_bridge.web.exchange import Exchange
from gemini_bridge.web.request_body import get_content_length
from gemini_bridge.web.views import api_view

_MAX_BODY_BYTES = 2**16
_MAX_LIMIT = 10_000
# Ignored in a PATCH, so that a client can read a member, edit it and send it back.
_READ_ONLY = ("id", "key_made", "members", "month_cost_usd", "notes", "oidc")

blueprint = Blueprint("admin_api", __name__, url_prefix="/admin")


class _CsvEncoder(ResponseEncoder):
    content_type = "text/csv; charset=utf-8"


def _require_admin(view: Callable[..., object]) -> Callable[..., Response]:
    """Restrict `view` to the admin key, and send its result: JSON values or encoded bytes."""

    @api_view(request_history.ADMIN_ACTION)
    @functools.wraps(view)
    def handle_request(exchange: Exchange, **values: str) -> Exchange:
        if not exchange.member.admin:
            raise ApiError(403, "Only an admin's key may use the admin API.")
        try:
            result = view(exchange, **values)
        except MemberNotFound as error:
            raise ApiError(404, str(error)) from None
        except DuplicateName as error:
            raise ApiError(409, error.message, status="ALREADY_EXISTS") from None
        except MemberError as error:
            raise ApiError(400, str(error)) from None
        except StoreError as error:
            raise ApiError(503, f"The store is failing. {error}", retry_after=5) from None
        body = result if isinstance(result, bytes) else json.encode(result)
        return exchange.set_reply(Reply(body), {"Cache-Control": "no-store"})

    return handle_request


@blueprint.get("/members")
@_require_admin
def list_members(exchange: Exchange) -> object:
    service = exchange.service
    entries = service.team.membership.list_entries()
    month = rollups.read_month_by_member(service.store, service.clock.now())
    members = [
        serialize_member(entry.member)
        | {
            "key_made": format_utc_time(entry.added),
            "month_cost_usd": month[entry.member.name].cost_usd,
            "oidc": {
                "email": entry.email,
                "admin": entry.is_oidc_admin(service.settings.oidc),
                "has_key": entry.has_key,
            }
            if entry.identity
            else None,
        }
        for entry in entries
    ]
    return {"members": members}


@blueprint.post("/members")
@_require_admin
def add_member(exchange: Exchange) -> object:
    return _serialize_member_change(_get_membership(exchange).add_member(_read_json_body(exchange)))


@blueprint.patch("/members/<path:name>")
@_require_admin
def update_member(exchange: Exchange, name: str) -> object:
    return _serialize_member_change(
        _get_membership(exchange).update_member(name, _read_edits(exchange))
    )


@blueprint.post("/members/<path:name>/rotate")
@_require_admin
def rotate_key(exchange: Exchange, name: str) -> object:
    return _serialize_member_change(_get_membership(exchange).rotate_key(name))


@blueprint.delete("/members/<path:name>")
@_require_admin
def revoke_member(exchange: Exchange, name: str) -> object:
    _get_membership(exchange).revoke_key(name)
    return {}


@blueprint.post("/members/<path:name>/readmit")
@_require_admin
def readmit_email(exchange: Exchange, name: str) -> object:
    _get_membership(exchange).readmit_email(name)
    return {}


@blueprint.get("/groups")
@_require_admin
def list_groups(exchange: Exchange) -> object:
    groups = [
        _serialize_group(each.group)
        | {"members": each.member_names, "month_cost_usd": each.month.cost_usd}
        for each in _get_membership(exchange).summarize_groups()
    ]
    return {"groups": groups}


@blueprint.post("/groups")
@_require_admin
def add_group(exchange: Exchange) -> object:
    changed = _get_membership(exchange).add_group(_read_json_body(exchange))
    return _serialize_group_change(changed)


@blueprint.patch("/groups/<path:name>")
@_require_admin
def update_group(exchange: Exchange, name: str) -> object:
    changed = _get_membership(exchange).update_group(name, _read_edits(exchange))
    return _serialize_group_change(changed)


@blueprint.delete("/groups/<path:name>")
@_require_admin
def remove_group(exchange: Exchange, name: str) -> object:
    _get_membership(exchange).remove_group(name)
    return {}


@blueprint.get("/changes")
@_require_admin
def list_changes(exchange: Exchange) -> object:
    limit = _parse_integer(_parse_query("limit"), "limit", _MAX_LIMIT) or 100
    return {"changes": [each.to_json() for each in read_changes(exchange.service.store)[:limit]]}


@blueprint.get("/calls")
@_require_admin
def list_requests(exchange: Exchange) -> object:
    query = _parse_query("member", "outcome", "id", "limit", "session")
    if (outcome := query.get("outcome")) not in (None, *request_history.OUTCOMES):
        raise ApiError(400, f"`outcome` must be one of: {', '.join(request_history.OUTCOMES)}.")
    limit = _parse_integer(query, "limit", _MAX_LIMIT)
    exchange.service.team.recent.flush()
    exchange.service.team.session_log.flush()
    store = exchange.service.store
    if session_id := query.get("session"):
        history = session_history.find_session(store, session_id, query.get("member"))
        entries = history.filter_requests(outcome, query.get("id", ""))[:limit]
        return {"session": history.totals, "calls": [entry.to_json() for entry in entries]}
    entries = request_history.find_requests(
        store, query.get("member"), outcome, query.get("id", ""), limit or 100
    )
    return {"calls": [entry.to_json() for entry in entries]}


@blueprint.get("/usage")
@_require_admin
def list_usage(exchange: Exchange) -> object:
    service, query = (
        exchange.service,
        _parse_query("days", "day", "month", "member", "group", "format"),
    )
    if len(query.keys() & {"days", "day", "month"}) > 1:
        raise ApiError(400, "Give only one of `days`, `day` and `month`.")
    if query.get("format", "json") not in ("json", "csv"):
        raise ApiError(400, "`format` must be json or csv.")
    days, period = (
        _parse_integer(query, "days", RETENTION_DAYS),
        query.get("day") or query.get("month", ""),
    )
    try:
        now = service.clock.now()
        table = usage_table.build_table(
            service.store, now, days, period, query.get("member"), query.get("group")
        )
    except ValueError as error:
        raise ApiError(400, str(error)) from None
    if query.get("format") == "csv":
        exchange.encoder = _CsvEncoder()
        return usage_table.format_csv(table).encode()
    # Row by row, because a large team's year would take much memory as objects.
    return b'{"usage":[%b]}' % b",".join(map(json.encode, table))


def _get_membership(exchange: Exchange) -> Membership:
    return Membership(exchange.service.engine, exchange.member.name)


def _read_edits(exchange: Exchange) -> dict[str, Any]:
    body = _read_json_body(exchange)
    return {field: value for field, value in body.items() if field not in _READ_ONLY}


def _read_json_body(exchange: Exchange) -> dict[str, Any]:
    too_large = ApiError(413, "The request's body is over 64 KB.")
    if (get_content_length(exchange.environ) or 0) > _MAX_BODY_BYTES:
        raise too_large
    if len(body := exchange.read_body()) > _MAX_BODY_BYTES:
        raise too_large
    return json.decode_request(json.strip_bom(body), json.OBJECT)


def _parse_query(*allowed: str) -> dict[str, str]:
    """Return the query parameters. Reject unknown ones: a mistyped filter would match all rows."""
    if unknown := request.args.keys() - {*allowed, "key"}:
        raise ApiError(
            400, f"There is no parameter {min(unknown)[:40]!r}. Use: {', '.join(allowed)}."
        )
    return {name: value for name, value in request.args.items() if value}


def _parse_integer(query: dict[str, str], name: str, maximum: int) -> int | None:
    if (text := query.get(name)) is None:
        return None
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= maximum):
        raise ApiError(400, f"`{name}` must be a whole number from 1 to {maximum}.")
    return int(text)


def _serialize_group(group: Group) -> dict[str, Any]:
    fields = msgspec.structs.asdict(group)
    del fields["removed"]
    return fields


def _serialize_group_change(change: GroupChange) -> dict[str, Any]:
    return _serialize_group(change.group) | {"notes": change.notes}


def _serialize_member_change(change: MemberChange) -> dict[str, Any]:
    key = {"key": change.key} if change.key else {}
    return serialize_member(change.member) | key | {"notes": change.notes}
