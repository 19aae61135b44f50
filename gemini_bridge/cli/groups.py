"""`gemini-bridge groups`"""

from collections.abc import Callable
from typing import Any

import click

from gemini_bridge.cli.keys import filter_options, open_membership, print_notes, require_options
from gemini_bridge.cli.terminal import print_table
from gemini_bridge.core.formatting import format_dollars
from gemini_bridge.team.admin.membership import GroupChange, GroupSummary

_COLUMNS = ("Group", "Members", "This month", "Budget/month", "Models")
_DEFAULT_COLUMNS = ("Member budget", "Member requests/day", "Member tokens/day")


def _add_limit_options(command: Callable[..., None]) -> Callable[..., None]:
    default_help = "The default for each member's --{}."
    for name, metavar, help_text in (
        ("member-daily-tokens", "N", default_help.format("daily-tokens")),
        ("member-daily-requests", "N", default_help.format("daily-requests")),
        ("member-monthly-budget", "USD", default_help.format("monthly-budget")),
        ("models", "PATTERNS", "The models allowed to its members, such as 'gemini-*-flash'."),
        ("monthly-budget", "USD", "US dollars per calendar month, for all its members together."),
    ):
        option = click.option(
            f"--{name}", metavar=metavar, help=help_text, multiple=name == "models"
        )
        command = option(command)
    return command


def _print_change(verb: str, changed: GroupChange) -> None:
    click.echo(f"{verb} the group '{changed.group.name}'.", err=True)
    print_notes(changed.notes)


@click.group("groups")
def manage_groups() -> None:
    """Manage groups of members, which share a budget. `keys set --group` moves a member."""


@manage_groups.command("add")
@click.argument("name")
@_add_limit_options
def add_group(name: str, **options: Any) -> None:
    """Create the group NAME."""
    with open_membership() as membership:
        _print_change("Added", membership.add_group({"name": name, **filter_options(options)}))


@manage_groups.command("set")
@click.argument("name")
@_add_limit_options
def update_group(name: str, **options: Any) -> None:
    """Change some of the limits of the group NAME. `none` removes a limit."""
    with open_membership() as membership:
        _print_change("Changed", membership.update_group(name, require_options(options)))


@manage_groups.command("list")
def list_groups() -> None:
    """Show the groups, their limits and this month's cost."""
    with open_membership() as membership:
        if summaries := membership.summarize_groups():
            print_table((*_COLUMNS, *_DEFAULT_COLUMNS), map(_format_row, summaries))
        else:
            click.echo("No groups yet. Add one with `gemini-bridge groups add NAME`.", err=True)


def _format_row(summary: GroupSummary) -> tuple[str | int, ...]:
    group = summary.group
    return (
        group.name,
        len(summary.member_names),
        summary.month.formatted_cost,
        format_dollars(group.monthly_budget) if group.monthly_budget else "-",
        ",".join(group.models) or "all",
        format_dollars(group.member_monthly_budget) if group.member_monthly_budget else "-",
        group.member_daily_requests or "-",
        group.member_daily_tokens or "-",
    )


@manage_groups.command("remove")
@click.argument("name")
def remove_group(name: str) -> None:
    """Remove the group NAME, which must have no members. Its past usage is kept."""
    with open_membership() as membership:
        membership.remove_group(name)
        click.echo(f"Removed the group '{name}'.", err=True)
