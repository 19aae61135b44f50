"""The admin's forms for groups. The Members view lists them."""

from flask import Response, request

from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.member import Member
from gemini_bridge.store import StoreError
from gemini_bridge.team.admin.membership import GroupChange
from gemini_bridge.team.members.repository import MemberError
from gemini_bridge.web.admin.page.base import register_page, render_page
from gemini_bridge.web.admin.page.members import (
    add_original_values,
    describe_error,
    format_limit,
    get_edited_fields,
    get_membership,
    render_members,
)

_LIMITS = (
    "monthly_budget",
    "member_monthly_budget",
    "member_daily_requests",
    "member_daily_tokens",
)


@register_page("/groups", admin_only=True)
def show_group(viewer: Member) -> Response:
    return _render_group(request.args.get("name", ""))


@register_page("/groups/add", "POST", admin_only=True)
def add_group(viewer: Member) -> Response:
    values = {field: request.form.get(field, "") for field in ("name", "models", *_LIMITS)}
    try:
        changed = get_membership().add_group(values)
    except (MemberError, StoreError) as error:
        status, errors = describe_error(error)
        return render_members(status, group_values=request.form, group_errors=errors)
    return _render_change("Added", changed)


@register_page("/groups/change", "POST", admin_only=True)
def update_group(viewer: Member) -> Response:
    name = request.form.get("name", "")
    try:
        changed = get_membership().update_group(name, get_edited_fields(("models", *_LIMITS)))
    except (MemberError, StoreError) as error:
        status, errors = describe_error(error)
        return render_page(
            "group.html", status, name=name, values=request.form, field_errors=errors
        )
    return _render_change("Saved the limits of", changed)


@register_page("/groups/remove", "POST", admin_only=True)
def remove_group(viewer: Member) -> Response:
    name = request.form.get("name", "")
    try:
        get_membership().remove_group(name)
    except MemberError as error:
        return _render_group(name, 400, removal_error=error.message)
    return render_members(success_message=f"Removed the group {name}.")


def _render_change(verb: str, changed: GroupChange) -> Response:
    message = f"{verb} the group {changed.group.name}."
    return render_members(success_message=message, notes=changed.notes)


def _render_group(name: str, status: int = 200, **context: object) -> Response:
    for summary in get_membership().summarize_groups():
        if (group := summary.group).name == name:
            stored = {field: format_limit(getattr(group, field)) for field in _LIMITS}
            values = add_original_values(stored | {"models": ", ".join(group.models)})
            return render_page(
                "group.html", status, name=name, summary=summary, values=values, **context
            )
    raise ApiError(404, "There is no group of that name. It may have been removed.")
