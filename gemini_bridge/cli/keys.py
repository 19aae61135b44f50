"""`gemini-bridge keys`"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from gemini_bridge.cli.terminal import print_table
from gemini_bridge.core.formatting import format_dollars, get_last_day
from gemini_bridge.core.member import Member
from gemini_bridge.interface import GeminiInterface
from gemini_bridge.team.admin.membership import MemberChange, Membership
from gemini_bridge.team.members.fields import format_ttl
from gemini_bridge.team.members.groups import GroupNotFound
from gemini_bridge.team.members.repository import MemberError, MemberNotFound

_COLUMNS = ("Member", "Key created", "Batch", "Requests/day", "Tokens/day", "Models")


def _add_limit_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--response-cache", metavar="TTL", help="Cache responses for a time such as 7d."
        ),
        click.option("--service-tier", metavar="TIER", help="flex, at half price, or standard."),
        click.option("--expires", metavar="WHEN", help="The last day, or a duration such as 30d."),
        click.option("--monthly-budget", metavar="USD", help="US dollars per calendar month."),
        click.option("--daily-tokens", metavar="N", help="Input and output tokens per day."),
        click.option("--daily-requests", metavar="N", help="Requests per day."),
        click.option(
            "--models",
            multiple=True,
            metavar="PATTERNS",
            help="The models allowed, such as 'gemini-*-flash,gemma-*'.",
        ),
        click.option("--admin/--no-admin", default=None, help="Grant the admin's rights."),
        click.option("--group", metavar="NAME", help="The member's group, or `none`."),
        click.option("--batch/--no-batch", default=None, help="Use at most 80% of each quota."),
    ):
        command = option(command)
    return command


def filter_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the provided `options`. Reject empty ones, which are usually unset variables."""
    provided = {name: value for name, value in options.items() if value not in (None, ())}
    if "models" in provided and not "".join(provided["models"]).strip(", "):
        raise MemberError("Name at least one model, or '*' for all.", "models")
    for name, value in provided.items():
        if isinstance(value, str) and not value.strip():
            raise MemberError("It is empty. Pass a value, or `none` for no limit.", name)
    return provided


def require_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the provided `options`. Raise a usage error if there are none."""
    if not (provided := filter_options(options)):
        raise click.UsageError("Pass at least one limit to change.")
    return provided


def print_notes(notes: list[str]) -> None:
    for note in notes:
        click.echo(f"Note: {note}", err=True)


@contextlib.contextmanager
def open_membership() -> Iterator[Membership]:
    user = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    with contextlib.closing(GeminiInterface.from_config()) as interface:
        try:
            yield Membership(interface.engine, f"{user} (command line)")
        except MemberNotFound as error:
            command = "groups" if isinstance(error, GroupNotFound) else "keys"
            hint = f"`gemini-bridge {command} list` shows them all."
            raise click.ClickException(f"{error} {hint}") from None
        except MemberError as error:
            errors = error.list_errors()
            raise click.ClickException("\n".join(map(_format_error, errors))) from None
        click.echo(f"Store: {interface.engine.stores[0].name}", err=True)


def _format_error(error: MemberError) -> str:
    is_option = error.field not in ("", "name")
    return f"--{error.field.replace('_', '-')}: {error.message}" if is_option else error.message


def _print_change(changed: MemberChange) -> None:
    member = changed.member
    if changed.key:
        click.echo(changed.key)
        click.echo(f"That is the key of '{member.name}'. It cannot be shown again.", err=True)
    if member.expires:
        click.echo(f"Its expiry is {_format_local_time(member.expires)}.", err=True)
    print_notes(changed.notes)


def _format_local_time(timestamp: float) -> str:
    if last_day := get_last_day(timestamp):
        return f"the end of {last_day}, Pacific time"
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(timestamp))


@click.group("keys")
def manage_keys() -> None:
    """Manage members' keys. A running bridge sees each change within 2 seconds."""


@manage_keys.command("add")
@click.argument("name")
@_add_limit_options
@click.option("--metrics-only", is_flag=True, help="The key reads /metrics, and nothing else.")
def add_member(name: str, **options: Any) -> None:
    """Create a key for NAME, and print it."""
    with open_membership() as membership:
        _print_change(membership.add_member({"name": name, **filter_options(options)}))


@manage_keys.command("set")
@click.argument("name")
@_add_limit_options
def set_limits(name: str, **options: Any) -> None:
    """Change some of NAME's limits, and keep the key. `none` removes a limit."""
    with open_membership() as membership:
        changed = membership.update_member(name, require_options(options))
        click.echo(f"Changed the limits of '{name}'.", err=True)
        _print_change(changed)


@manage_keys.command("rotate")
@click.argument("name")
def rotate_key(name: str) -> None:
    """Replace NAME's key, and print the new one. Its limits, usage and files are kept."""
    with open_membership() as membership:
        _print_change(membership.rotate_key(name))


@manage_keys.command("list")
def list_members() -> None:
    """Show the members and their limits, including the defaults from their groups."""
    with open_membership() as membership:
        if entries := membership.list_entries():
            rows = [
                _format_row(each.get_effective_member(membership.oidc), each.added)
                for each in entries
            ]
            print_table((*_COLUMNS, "Budget/month", "Expires"), rows)
        else:
            click.echo("No members yet. Add one with `gemini-bridge keys add NAME`.", err=True)
        if emails := membership.list_revoked_emails():
            click.echo(f"Revoked, and unable to sign in: {', '.join(emails)}", err=True)


def _format_row(member: Member, created_at: float) -> tuple[str | int, ...]:
    return (
        _format_name(member),
        time.strftime("%Y-%m-%d", time.localtime(created_at)),
        "yes" if member.batch else "no",
        member.daily_requests or "-",
        member.daily_tokens or "-",
        "(metrics only)" if member.metrics_only else ",".join(member.models) or "all",
        format_dollars(member.monthly_budget) if member.monthly_budget else "-",
        _format_expiry(member),
    )


def _format_name(member: Member) -> str:
    """Return the name of `member`, with the options that only some keys have."""
    options = ["admin"] if member.admin else []
    options += [f"group {member.group.name}"] if member.group else []
    options += [member.service_tier] if member.service_tier else []
    if member.response_cache:
        options.append(f"response cache {format_ttl(member.response_cache)}")
    return f"{member.name} ({', '.join(options)})" if options else member.name


def _format_expiry(member: Member) -> str:
    if member.expires is None:
        return "-"
    suffix = " (expired)" if member.has_expired(time.time()) else ""
    return _format_local_time(member.expires) + suffix


@manage_keys.command("revoke")
@click.argument("name")
def revoke_key(name: str) -> None:
    """Revoke NAME's key. Its past usage is kept."""
    with open_membership() as membership:
        membership.revoke_key(name)
        click.echo(f"Revoked the key of '{name}'.", err=True)


@manage_keys.command("readmit")
@click.argument("email")
def readmit_email(email: str) -> None:
    """Let a revoked person sign in with OIDC again, as a new member."""
    with open_membership() as membership:
        membership.readmit_email(email)
        click.echo(f"{email} can sign in again.", err=True)
