"""Budgets, groups and single sign-on in a large team, against the same members without them."""

import contextlib
import itertools
import resource
import time
from functools import partial
from urllib.parse import parse_qsl, urlencode, urlsplit

from bench import bodies, replies
from bench.scaling.measurement import (
    ADMIN_HEADERS,
    BUDGET_USD,
    Row,
    build_local_operation,
    check_result,
)
from bench.scaling.upstream import CLIENT_ID, EMAIL
from gemini_bridge.core.member import Group, Member
from gemini_bridge.store import SqliteStore
from gemini_bridge.team.members.groups import append_group
from gemini_bridge.team.members.repository import MemberEntry, append_entry, hash_key
from gemini_bridge.team.members.storage import MembersRecord
from gemini_bridge.team.usage import calendar, rollups
from tests.support.bridge import ADMIN_KEY
from tests.support.usage import MODELS

_SIZES = (5, 200)
_GROUP_SIZE = 5
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def read_children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _get_team_bridge(testbed, member_count, is_enabled):
    """Return a bridge whose members have each used three models today."""
    oidc = {
        "BRIDGE_OIDC_ISSUER": f"{testbed.upstream.url}/oidc",
        "BRIDGE_OIDC_CLIENT_ID": CLIENT_ID,
        "BRIDGE_OIDC_CLIENT_SECRET": "client-secret-0001",
        "BRIDGE_OIDC_DOMAINS": "example.com",
        "BRIDGE_OIDC_ADMINS": EMAIL,
    }
    state_directory = testbed.directory / f"team-{member_count}-{is_enabled}"
    if not state_directory.exists():
        state_directory.mkdir()
        with contextlib.closing(SqliteStore(state_directory / "bridge.sqlite3")) as store:
            _populate_store(store, member_count, is_enabled)
    return testbed.get_bridge(
        is_enabled, BRIDGE_STATE_DIR=state_directory, **oidc if is_enabled else {}
    )


def _populate_store(store, member_count, has_groups):
    now = time.time()

    def add_members(draft):
        group = None
        for number in range(member_count):
            if has_groups and number % _GROUP_SIZE == 0:
                group = append_group(draft, Group(f"group-{number}", BUDGET_USD))
            member = Member(f"member-{number}", monthly_budget=group and BUDGET_USD, group=group)
            yield append_entry(draft, MemberEntry(member, hash_key(f"key-{number}"), now))

    members = MembersRecord(store).update(lambda draft: list(add_members(draft)), None)
    counts = rollups.StoredCounts(calls=10, input_tokens=9000, output_tokens=400, cost=0.02)
    rows = [
        rollups.Row(member.id, "google", model, counts, member.group_id)
        for member in members
        for model in MODELS
    ]
    day, [hour] = calendar.get_day(now), rollups.list_hour_starts(now, 1)
    periods = (rollups.get_day_period(day), rollups.get_month_period(day), rollups.ALL_TIME)
    for period in (rollups.get_hour_period(hour), *periods):
        rollups.write_rows(store, period, rows, "fill", 0)


def _prepare_request(path, expected_text, testbed, member_count, is_enabled, body=None):
    bridge = _get_team_bridge(testbed, member_count, is_enabled)
    member_headers = itertools.cycle({"x-goog-api-key": f"key-{n}"} for n in range(member_count))

    def send_request():
        method, headers = ("POST", next(member_headers)) if body else ("GET", ADMIN_HEADERS)
        _, reply = bridge.send_request(method, path, body, headers)
        check_result(expected_text.encode() in reply, reply[-300:])

    return bridge.build_operation(send_request, warm_up_count=1, min_rounds=2)


def _prepare_group_page(testbed, member_count, is_enabled):
    """The baseline is the list of all members."""
    path = "/groups?name=group-0" if is_enabled else "/members"
    return _prepare_request(path, "member-0", testbed, member_count, is_enabled)


def _prepare_sign_in(testbed, member_count, is_enabled):
    bridge = _get_team_bridge(testbed, member_count, is_enabled)

    def get_cookie(headers):
        return {"Cookie": headers["Set-Cookie"].partition(";")[0]}

    def sign_in():
        if is_enabled:
            headers, _ = bridge.send_request("GET", "/login/oidc", headers={})
            flow = dict(parse_qsl(urlsplit(headers["Location"]).query))
            path = f"/login/oidc/callback?state={flow['state']}&code={flow['nonce']}"
            headers, _ = bridge.send_request("GET", path, headers=get_cookie(headers))
        else:
            headers, _ = bridge.send_request(
                "POST", "/sign-in", urlencode({"key": ADMIN_KEY}), _FORM
            )
        _, page = bridge.send_request("GET", "/changes", headers=get_cookie(headers))
        check_result(b"bench-0" in page, page[-300:])

    return bridge.build_operation(sign_in)


def _prepare_command(arguments, testbed, member_count, is_enabled):
    bridge = _get_team_bridge(testbed, member_count, is_enabled)

    def run_command():
        output = bridge.run_command(*arguments)
        check_result("member-0" in output, output[-300:])

    return build_local_operation(run_command, read_children_cpu, warm_up_count=0, min_rounds=1)


def _build_row(interface, prepare, *arguments, **options):
    prepare = partial(prepare, *arguments, **options)
    return Row("Budgets and groups of five", interface, "members", _SIZES, prepare)


ROWS = [
    _build_row(
        "Gemini",
        _prepare_request,
        bodies.build_path(),
        replies.LAST_WORD,
        body=bodies.build_prompt(),
    ),
    *(
        _build_row(f"`{path}`", _prepare_request, path, "member-")
        for path in ("/", "/members", "/costs", "/metrics", "/admin/members")
    ),
    _build_row("`/groups`", _prepare_group_page),
    *(
        _build_row(f"`{command}`", _prepare_command, command.split())
        for command in ("keys list", "usage --days 1")
    ),
    Row("Single sign-on, against a key", "Web page", "members", _SIZES, _prepare_sign_in),
]
