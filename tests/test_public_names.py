"""Snapshots of the names that are stored or public, which no refactoring may change.

The tests name no internal module or class. To add a name, add it to its snapshot.
"""

import ast
import base64
import collections
import json
import re
import time
from pathlib import Path

import click
import msgspec
import pytest

import gemini_bridge
from gemini_bridge.cli import main
from tests.resources.conftest import User
from tests.support.bridge import MODEL, wait_until
from tests.support.full_project import FullProject, build_file_batch
from tests.support.gemini import HELLO, build_error, build_key_error, build_quota_error

LIMITS = {"BRIDGE_RPM": 100, "BRIDGE_RPD": 1000, "BRIDGE_TPM": 10**6}

STORE_FIELDS = {
    "alerts:told": "since until",
    "balance:member:": "day_end jobs month_end used write_numbers",
    "calls:failed:admin": "",
    "calls:failed:": "",
    "calls:ok:": "",
    "gate:": """
        admissions aliases began buckets cause day_ends day_requests hold is_unreachable lapses
        last_answer last_error last_member last_rpd last_sent learnt minute next_trial outage people
        probe_until proven rpd silent since slowest strikes trial_every trials tried until
        upstream_said
    """,
    "gate:named:gemini": "latest",
    "home:": "fingerprint name",
    "index:owner:": "",
    "job:": """
        balance_keys deadline files group_id member model next_look output_tokens prompts record
        tokens version searches maps_queries
    """,
    "owner:": """
        bounds cache_token_hours candidates created expires fingerprint generated lines lines_read
        member model name place prompt_tokens prompts storage tokens unlimited_candidates
    """,
    "team:roster": """
        added admin batch daily_requests daily_tokens digest expires id member metrics_only models
        monthly_budget name response_cache service_tier group_id
    """,
    "team:roster-history": "ended restored revoked_identities revoked_names",
    "team:changes": """
        action at author daily_requests daily_tokens fields is_self_service kind monthly_budget name
    """,
    "upload:": """
        chosen_name chunks_begun expires failed_chunk file fingerprint key_added lines member name
        offset path place store
    """,
    "use:day:": "batches rows",
    "use:hour:": "batches rows",
    "use:month:": "batches rows",
    "use:total": "batches rows",
}
REPORT_FIELDS = {
    "/admin/calls": """
        action at attempts backend calls cause cost_usd field id input_tokens member model outcome
        output_tokens reason rejected_by route seconds session status user waited why
    """,
    "/admin/members": """
        batch daily_requests daily_tokens expires id key_made members metrics_only models
        month_cost_usd monthly_budget name response_cache service_tier admin group oidc
    """,
    "/admin/usage": """
        absorbed_429 absorbed_503 backend cached_tokens calls cancelled cost_usd errors hour
        input_tokens member model output_tokens thought_tokens tool_tokens unpriced_tokens usage
        waited_ms cached_share cache_saving_usd
    """,
    "status --json": """
        budgets cache_saving_usd group groups
        absorbed_429 absorbed_503 admin at backend backends batch benched cached_tokens calls
        cancelled cause closed_to_batch counts daily_requests daily_tokens day_ends days errors
        ever_used expires failing_since gauges hours id incidents input_tokens is_blocking
        is_exhausted is_probed is_stale key_variable kind known_cost_usd last_answer last_attempt
        limit member members metrics_only min_interval model models month_spent monthly_budget name
        names output_tokens period quotas refunded_usd requests runs_out_at since source spent start
        store_problem thought_tokens tokens tool_tokens total unpriced_tokens until upstream_said
        used waited_ms waiting why response_cache service_tier
    """,
    "backup": "expires gemini_bridge_backup key made records text",
    "reasons": "OVERLOADED UPSTREAM_KEY_REJECTED UPSTREAM_REQUESTS_PER_DAY",
    "metrics": """
        absorbed_failures_total backend_benched cached_tokens_total calls_total cost_usd_total
        outage_start_time_seconds quota_limit quota_used refunded_usd_total tokens_total
        unpriced_tokens_total wait_seconds_total waiting_calls cache_saving_usd cached_input_ratio
    """,
    "metric labels": "backend code kind last_status member model outcome quota",
    "metric label values": "429 503 cancelled error input ok output rpd rpm thought tool tpm",
}
CSV_COLUMNS = {
    "": """
        hour member backend model calls errors cancelled input_tokens cached_tokens output_tokens
        thought_tokens tool_tokens waited_ms absorbed_429 absorbed_503 unpriced_tokens cost_usd
        cached_share cache_saving_usd
    """,
    "days=2": """
        day member backend model calls errors cancelled input_tokens cached_tokens output_tokens
        thought_tokens tool_tokens waited_ms absorbed_429 absorbed_503 unpriced_tokens cost_usd
        cached_share cache_saving_usd
    """,
    "month=2026-01": """
        month member backend model calls errors cancelled input_tokens cached_tokens output_tokens
        thought_tokens tool_tokens waited_ms absorbed_429 absorbed_503 unpriced_tokens cost_usd
        cached_share cache_saving_usd
    """,
}
COMMANDS = {
    "serve": "--bind",
    "setup": "--context --key --model --url",
    "check": "--test-alert",
    "keys add": """
        --batch --daily-requests --daily-tokens --expires --metrics-only --models --monthly-budget
        --no-batch --response-cache --service-tier --admin --no-admin --group
    """,
    "keys set": """
        --batch --daily-requests --daily-tokens --expires --models --monthly-budget --no-batch
        --response-cache --service-tier --admin --no-admin --group
    """,
    "keys rotate": "",
    "keys list": "",
    "keys revoke": "",
    "keys readmit": "",
    "status": "--days --json",
    "calls": "--failed --id --json --limit --member --session",
    "usage": "--csv --day --days --group --member --month",
    "changes": "--json --limit",
    **dict.fromkeys(
        ("groups add", "groups set"),
        "--member-daily-requests --member-daily-tokens --member-monthly-budget --models "
        "--monthly-budget",
    ),
    "groups list": "",
    "groups remove": "",
    "run": (
        "--concurrency --drop-stale --dry-run --encoding --model --prompt --schema "
        "--service-tier --sheet --system"
    ),
    "backup": "",
    "restore": "--replace",
}
BACKEND_OPTIONS = {
    "openai": """
        api call_ids demands_reasoning demands_signatures distrusts_ollama effort_with_tools efforts
        extra_body fields forced_tools images json_mode json_output max_output_tokens max_request_mb
        pdfs phases reasoning_summaries schema_constraints service_tiers stream_options think_tags
        user_after_tool passthrough media_urls restores_reasoning special_tools
    """,
    "anthropic": """
        call_ids default_output_tokens efforts extra_body fields forced_tools images json_output
        max_output_tokens max_request_mb pdfs prompt_cache schema_constraints strict_tools
        think_tags thinking top_p_with_temperature passthrough media_urls other_thinking_types
    """,
    "ollama": """
        api call_ids efforts extra_body fields forced_tools images json_output max_output_tokens
        max_request_mb pdfs schema_constraints think_tags passthrough media_urls
    """,
}
STRUCT_FIELDS = {
    "queued requests": "member calls backend model why next_turn_at cause",
    "suspension": "cause why until upstream_said since",
    "incident": "cause backend model since until is_stale last_attempt is_blocking",
    "heartbeat": "origins beats evictions lost_at how_lost",
    "balance": "day_end month_end used in_flight jobs waiters write_numbers",
    "sign-outs": "started all_up_to",
    "member history": "ended restored revoked_identities revoked_names",
    "group": """
        name monthly_budget models member_daily_requests member_daily_tokens member_monthly_budget
        id removed
    """,
    "delays": "at delays",
    "quota state": "buckets aliases hold latest",
    "bucket": """
        outage recovered last_answer failures unsteady_until silences probing_until refusals
        cool_until minute day_ends day_requests last_sent running line learnt hold
        rate_limited_until tier_health proven last_rpm probe_until token_scale last_rpd inherited
        people last_member admissions crowded_until paced_to
    """,
    "stored suspension": "cause upstream_said since until tried trial_every strikes began",
    "failure streak": "first last count sources slowest request_count last_error is_unreachable",
    "outage": "since last_error next_trial lapses silent slowest trials is_unreachable",
    "tier health": """
        outage recovered last_answer failures unsteady_until silences probing_until refusals
        cool_until minute
    """,
    "resource owner": "member place created expires shared generated lines storage",
    "upload": """
        member key_added place path expires file store chosen_name lines offset failed_chunk
        chunks_begun
    """,
    "batch input": """
        problem prompts tokens files caches stores models bounds reference_counts lines_read
        unfinished
    """,
    "cost bounds": """
        prompt_tokens has_media unbounded_prompts tool_prompts inline_media_bytes search_prompts
        candidates unlimited_candidates output_tokens cache_token_hours
    """,
    "TOML limits": "rpm tpm rpd min_interval concurrency",
    "TOML prices": """
        input output cached_input cache_write audio_input image_input video_input audio_output
        image_output video_output cache_storage
    """,
    "TOML backend": "kind base_url api_key_env limits options prices free context_cache",
    "TOML route": "match to fallback context",
    "job result": "key response error fingerprint",
    "chat signature": "reasoning_content reasoning_details signature",
    "Anthropic signature": "type thinking signature data",
    "Responses reasoning signature": "id encrypted_content summary",
    "Responses message signature": "phase",
}
LITERALS = {
    "reason codes": """
        ASKED_AGAIN BAD_PARAMETER BRIDGE_MEMBER_REQUESTS_PER_DAY BRIDGE_MEMBER_TOKENS_PER_DAY
        BRIDGE_MIN_INTERVAL BUDGET_IN_USE BUDGET_SPENT CANCELLED CONTENT_FILTER FLEX_UNAVAILABLE
        INTERNAL INTERRUPTED KEY_EXPIRED MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE MEDIA_IN_REPLY
        METRICS_ONLY MODEL_NOT_ALLOWED NO_CREDIT NO_ROUTE NO_UPSTREAM_KEY OVERLOADED
        OVER_BATCH_SHARE PRICE_UNKNOWN PROMPT_BLOCKED PROMPT_TOO_LONG RESTARTING ROUTE_NOT_SERVED
        SHARED_BY_THE_PROJECT SIGNATURE_REJECTED UNAUTHENTICATED UNREACHABLE UNSUPPORTED_BY_BACKEND
        UPSTREAM_CREDIT_PER_DAY UPSTREAM_FAILED UPSTREAM_KEY_REJECTED UPSTREAM_OUTAGE UPSTREAM_QUOTA
        GROUP_BUDGET_SPENT TOTAL_BUDGET_SPENT WRONG_ENDPOINT
    """,
    "quota ids": """
        BridgeBatchTokensPerMinute BridgeConcurrentRequests BridgeInputTokensPerMinute
        BridgeMemberTokensPerDay BridgeMinInterval BridgeRequestsPerDay BridgeRequestsPerMinute
        BridgeWaitingCallsPerMember UpstreamCooling UpstreamCreditPerDay
        UpstreamInputTokensPerMinute UpstreamNoQuotaPerDay UpstreamRecovering UpstreamRequestsPerDay
        Group Total Member RequestsPerDay TokensPerDay BudgetPerMonth
    """,
    "signature and key prefixes": """
        gemini-bridge:1: gemini-bridge:part:1: v001 gemini-bridge: signature: store:pulse delays
        team:signed-out: team:probe metrics: usage:total usage:day: outage: day: member: account:
        backend: store:damaged team:groups balance:group: balance:total
    """,
}


@pytest.fixture
def gemini():
    with FullProject() as project:
        yield project


def assert_names_match(actual, snapshot):
    """Compare a dict of name collections with `snapshot`, whose values are space-separated."""
    expected = {key: set(names.split()) for key, names in snapshot.items()}
    assert {key: set(names) for key, names in actual.items()} == expected


def collect_field_names(document):
    """Return the keys of all objects in `document`, except keys that are data, such as ids."""
    if isinstance(document, list):
        return set().union(*map(collect_field_names, document))
    if not isinstance(document, dict):
        return set()
    names = {key for key in document if re.fullmatch(r"[a-z]+(_[a-z]+|_\d{3})*", str(key))}
    return names | collect_field_names(list(document.values()))


@pytest.fixture
def worker(start_worker, gemini, monkeypatch):
    """A worker that has used members, resources and quotas, and met each kind of failure."""
    worker = start_worker(**LIMITS)
    monkeypatch.setattr(time, "time", worker.clock.now)  # For the commands.
    gemini.clock = worker.clock
    limits = {"daily_requests": 50, "daily_tokens": 10**6, "monthly_budget": 5}
    worker.admin("POST", "members", json={"name": "revoked-1"})
    worker.admin("DELETE", "members/revoked-1")
    key = worker.admin("POST", "members", json={"name": "laptop-1", **limits}).json["key"]
    worker.clock.sleep(2)
    user = User(worker.app, key)
    batch_input = user.upload_file(data=json.dumps({"key": "a", "request": HELLO}).encode())
    responses = [
        user.post(f"models/{MODEL}:batchGenerateContent", **build_file_batch(batch_input["name"])),
        user.start_upload(),
        user.create_cache(),
        user.create_interaction(),
    ]
    gemini.script.append(build_error(503))
    assert {response.status_code for response in [*responses, user.generate_with_files()]} == {200}
    gemini.script.append(
        build_quota_error("GenerateRequestsPerDayPerProject", 20, 9, "gemini-2.5-pro")
    )
    assert user.generate(HELLO, "gemini-2.5-pro").status_code == 429
    gemini.script.extend([build_error(503)] * 200)
    assert [user.generate_with_files().status_code, worker.generate().status_code] == [503, 503]
    gemini.script.clear()
    gemini.script.append(build_key_error(gemini.key))
    assert user.generate(HELLO, "gemini-2.5-flash").status_code == 502
    return worker


def read_store(run):
    """Return the documents of each record in a backup, by key. Binary records are MessagePack."""
    return {
        record["key"]: [json.loads(line) for line in record["text"].splitlines()]
        if "text" in record
        else msgspec.msgpack.decode(base64.b64decode(record["base64"]))
        for record in json.loads(run("backup", "-").stdout)["records"]
    }


def test_store_keys_and_stored_fields_are_unchanged(worker, run):
    worker.service.team.start()
    wait_until(lambda: "alerts:told" in read_store(run))
    worker.service.close()
    fields_by_prefix = collections.defaultdict(set)
    for key, documents in read_store(run).items():
        prefix = re.match(r"([a-z-]+(:|$))+", key)[0]
        fields_by_prefix[prefix] |= collect_field_names(documents)
    assert_names_match(fields_by_prefix, STORE_FIELDS)


def test_report_fields_and_metric_names_are_unchanged(worker, start_worker, run):
    worker.service.close()  # This flushes the usage and the recent requests.
    worker = start_worker(**LIMITS)
    metrics = worker.scrape_metrics().text
    requests = worker.admin("GET", "calls").json
    names = {
        f"/admin/{path}": collect_field_names(worker.admin("GET", path).json)
        for path in ("calls", "members", "usage")
    }
    names["status --json"] = collect_field_names(json.loads(run("status", "--json").stdout))
    names["backup"] = collect_field_names(json.loads(run("backup", "-").stdout))
    names["reasons"] = {request["reason"] for request in requests["calls"]} - {"", None}
    names["metrics"] = re.findall(r"# TYPE gemini_bridge_(\w+)", metrics)
    names["metric labels"] = re.findall(r'(\w+)="', metrics)
    names["metric label values"] = re.findall(r'(?:outcome|kind|code|quota)="(\w+)"', metrics)
    assert_names_match(names, REPORT_FIELDS)
    for query, columns in CSV_COLUMNS.items():
        header = worker.admin("GET", f"usage?format=csv&{query}").text.splitlines()[0]
        assert header.split(",") == columns.split()


def test_commands_and_options_are_unchanged():
    def list_commands(group, prefix=""):
        for name, command in group.commands.items():
            if isinstance(command, click.Group):
                yield from list_commands(command, f"{name} ")
            else:
                options = [each for each in command.params if isinstance(each, click.Option)]
                flags = [flag for each in options for flag in each.opts + each.secondary_opts]
                yield prefix + name, flags

    assert_names_match(dict(list_commands(main)), COMMANDS)


def test_backend_options_are_unchanged(run):
    def list_options(kind, extra_line=""):
        table = f'[backends.other]\nkind = "{kind}"\nbase_url = "http://127.0.0.1:9"\n'
        config = f"{table}[backends.other.options]\n{extra_line}\nzzzz = 1"
        output = run("status", config=config).output
        return re.search(r"Use one of: (.*)\.", output)[1].split(", ")

    options = {kind: list_options(kind) for kind in ("openai", "anthropic")}
    options["ollama"] = list_options("openai", 'api = "ollama"')
    assert_names_match(options, BACKEND_OPTIONS)


def list_struct_types(base=msgspec.Struct):
    for subclass in base.__subclasses__():
        yield subclass
        yield from list_struct_types(subclass)


def test_serialised_structs_keep_their_wire_names(start_worker):
    """A workload does not write the fields that are omitted while they have their defaults."""
    start_worker()  # It imports the modules that define the structs.
    wire_names = {frozenset(each.__struct_encode_fields__) for each in list_struct_types()}
    missing = [key for key, names in STRUCT_FIELDS.items() if set(names.split()) not in wire_names]
    assert not missing


def test_codes_and_prefixes_are_still_literals_in_the_source():
    """Keys of dicts do not count, since a table of descriptions repeats the reason codes."""
    literals = set()
    for path in Path(gemini_bridge.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        keys = {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys}
        literals |= {n.value for n in nodes if isinstance(n, ast.Constant) and n not in keys}
    assert {name for names in LITERALS.values() for name in names.split()} - literals == set()
    assert b"x-bridge:" in literals
