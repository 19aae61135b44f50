"""The admin's view of members, and its forms. `Membership` validates and applies each change."""

import contextlib
import time
from collections.abc import Callable, Sequence

from flask import Response, g, request

from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.formatting import get_last_day
from gemini_bridge.core.member import Group, Member
from gemini_bridge.store import StoreError
from gemini_bridge.team.admin.membership import MemberChange, Membership
from gemini_bridge.team.members.change_log import read_changes
from gemini_bridge.team.members.fields import format_ttl
from gemini_bridge.team.members.repository import MemberEntry, MemberError
from gemini_bridge.web.admin.page import access
from gemini_bridge.web.admin.page.base import build_client_setups, register_page, render_page
from gemini_bridge.web.views import get_current_service

TEXT_FIELDS = (
    "models",
    "daily_requests",
    "daily_tokens",
    "monthly_budget",
    "expires",
    "service_tier",
    "response_cache",
    "group",
)
CHANGES_SHOWN = 200


@register_page("/members", admin_only=True)
def show_members(viewer: Member) -> Response:
    if "name" in request.args:
        return _render_member(_get_entry(request.args["name"]))
    return render_members()


@register_page("/changes", admin_only=True)
def show_changes(viewer: Member) -> Response:
    changes = read_changes(get_current_service().store)
    return render_page("changes.html", changes=changes[:CHANGES_SHOWN], total=len(changes))


@register_page("/members/add", "POST", admin_only=True)
def add_member(viewer: Member) -> Response:
    kinds = {kind: request.form.get("kind") == kind for kind in ("batch", "metrics_only")}
    kinds["admin"] = request.form.get("admin") == "true"
    values = {field: request.form.get(field, "") for field in ("name", *TEXT_FIELDS)}
    try:
        return _render_new_key(get_membership().add_member(values | kinds))
    except (MemberError, StoreError) as error:
        status, field_errors = describe_error(error)
        return render_members(status, values=request.form, field_errors=field_errors)


@register_page("/members/change", "POST", admin_only=True)
def update_member(viewer: Member) -> Response:
    def apply_edits(name: str) -> Response:
        edited = get_edited_fields((*TEXT_FIELDS, "kind", "admin"))
        if "kind" in edited:
            edited["batch"] = str(edited.pop("kind") == "batch")
        changed = get_membership().update_member(name, edited)
        return render_members(success_message=f"Saved the limits of {name}.", notes=changed.notes)

    return _run_member_operation(apply_edits)


@register_page("/members/rotate", "POST", admin_only=True)
def rotate_key(viewer: Member) -> Response:
    def rotate_and_render(name: str) -> Response:
        changed = get_membership().rotate_key(name)
        response = _render_new_key(changed)
        if changed.key and changed.member.id == viewer.id and not g.identity.session.is_oidc:
            # Otherwise the page would reload to the sign-in form before the key is copied.
            token = access.get_sessions().rebind_token(g.identity.session, changed.key)
            access.set_session_cookie(response, token)
        return response

    return _run_member_operation(rotate_and_render)


@register_page("/members/revoke", "POST", admin_only=True)
def revoke_key(viewer: Member) -> Response:
    def revoke_and_render(name: str) -> Response:
        get_membership().revoke_key(name)
        return render_members(success_message=f"Revoked the key of {name}.")

    return _run_member_operation(revoke_and_render)


@register_page("/members/readmit", "POST", admin_only=True)
def readmit_email(viewer: Member) -> Response:
    email = request.form.get("email", "")
    try:
        get_membership().readmit_email(email)
    except MemberError as error:
        raise ApiError(404, error.message) from None
    return render_members(success_message=f"{email} can sign in again.")


def _run_member_operation(operation: Callable[[str], Response]) -> Response:
    """Run `operation(name)`. If it fails, render the member's form again with what was typed."""
    entry = None
    try:
        entry = _get_entry(request.form.get("name", ""))
        # Resubmitting a form must not rotate the key that it has just created.
        if request.form.get("added") != repr(entry.added):
            raise ApiError(
                409, "The key was replaced after this form was opened, so nothing was changed."
            )
        return operation(entry.member.name)
    except (MemberError, ApiError, StoreError) as error:
        status, field_errors = describe_error(error)
        if "old_expires" in request.form:
            return render_page(
                "member.html",
                status,
                entry=entry,
                groups=_list_groups(),
                values=request.form,
                field_errors=field_errors,
            )
        if entry is None:
            raise
        return _render_member(entry, status, key_error=" ".join(field_errors.values()))


def describe_error(error: MemberError | ApiError | StoreError) -> tuple[int, dict[str, str]]:
    """Return the HTTP status, and the messages by field. The key "" is for the whole form."""
    if isinstance(error, ApiError):
        return error.code, {"": error.message}
    if isinstance(error, StoreError):
        return 503, {"": f"The store is failing, so the change may not have been saved. {error}"}
    return 400, {each.field: each.message for each in error.list_errors()}


def _get_entry(name: str) -> MemberEntry:
    for entry in get_membership().list_entries():
        if entry.member.name == name:
            return entry
    raise ApiError(404, "There is no member of that name. Its key may have been revoked.")


def get_membership() -> Membership:
    """Return the operations on members, with the viewer as their author."""
    return Membership(get_current_service().engine, g.identity.viewer.name)


def get_edited_fields(names: Sequence[str]) -> dict[str, str]:
    """Return only the edited fields, so that a stale tab does not overwrite a newer change."""
    form = request.form
    return {
        name: form[name] for name in names if name in form and form[name] != form.get(f"old_{name}")
    }


def add_original_values(stored: dict[str, str]) -> dict[str, str]:
    """Return a form's values, with the hidden copies that `get_edited_fields` compares."""
    return stored | {f"old_{field}": text for field, text in stored.items()}


def render_members(status: int = 200, **values: object) -> Response:
    membership, entries, summaries = get_membership(), [], []
    try:
        entries, summaries = membership.list_entries(), membership.summarize_groups()
        values["revoked_emails"] = membership.list_revoked_emails()
    except StoreError:
        if status == 200:  # A failed form is shown regardless, with what was typed.
            raise
    groups = [summary.group for summary in summaries]
    return render_page(
        "members.html", status, entries=entries, summaries=summaries, groups=groups, **values
    )


def _list_groups() -> list[Group]:
    with contextlib.suppress(StoreError):
        return get_membership().list_groups()
    return []


def _render_member(entry: MemberEntry, status: int = 200, **context: object) -> Response:
    values = add_original_values(_format_form_values(entry.member))
    return render_page(
        "member.html", status, entry=entry, groups=_list_groups(), values=values, **context
    )


def _render_new_key(changed: MemberChange) -> Response:
    assert changed.key
    setups = {} if changed.member.metrics_only else build_client_setups(changed.member, changed.key)
    return render_page("new_key.html", changed=changed, setups=setups)


def _format_form_values(member: Member) -> dict[str, str]:
    """Return the limits of `member` as the text values of the form's fields."""
    expires = member.expires
    expiry_time = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(expires)) if expires else ""
    return {
        "kind": "batch" if member.batch else "person",
        "models": ", ".join(member.models),
        "daily_requests": format_limit(member.daily_requests),
        "daily_tokens": format_limit(member.daily_tokens),
        "monthly_budget": format_limit(member.monthly_budget),
        "group": member.group.name if member.group else "",
        "admin": str(member.admin).lower(),
        "expires": (expires and get_last_day(expires)) or expiry_time,
        "service_tier": member.service_tier or "",
        "response_cache": format_ttl(member.response_cache) if member.response_cache else "",
    }


def format_limit(limit: float | None) -> str:
    if isinstance(limit, float):
        return f"{limit:,f}".rstrip("0").rstrip(".")
    return f"{limit:,}" if limit else ""
