"""Real Codex, the Agents SDK and Vercel's `openai()`, through two workers of real gunicorn."""

import json

import pytest
import requests

from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import FakeGemini, build_error, build_response, encode_frame, list_turns
from tests.support.gemini_cli import DONE, JOINED, get_next_step
from tests.support.openai_api import FakeOpenAI
from tests.support.responses_clients import (
    get_shell_step,
    make_gemini_model,
    run_agents_sdk,
    run_codex,
    run_vercel,
)
from tests.support.upstream import FakeResponse
from tests.support.vendor import VENDOR_KEY

pytestmark = pytest.mark.system

CONFIG = """
[backends.team]
kind = "gemini"
api_key_env = "GEMINI_API_KEY"
base_url = "{gemini}"
limits."gemini-queued".min_interval = 200

[backends.other]
kind = "openai"
api_key_env = "OTHER_KEY"
base_url = "{other}/v1"

[[routes]]
match = "gemini-with-fallback"
to = ["team"]
fallback = ["other/qwen3"]

[[routes]]
match = "gpt-*"
to = ["team/gemini-3.5-flash"]
"""


@pytest.fixture(scope="module")
def servers(start_shared_bridge):
    with FakeGemini(clock=FastClock(50)) as gemini, FakeOpenAI() as other:
        config = CONFIG.format(gemini=gemini.url, other=other.url)
        variables = {"OTHER_KEY": VENDOR_KEY, "BRIDGE_MAX_WAIT": 300, "WEB_CONCURRENCY": 2}
        yield start_shared_bridge(gemini, config, gemini.clock, **variables), gemini, other


@pytest.fixture
def url(servers):
    return servers[0].url


@pytest.fixture
def gemini(servers):
    upstream = servers[1].reset()
    upstream.model = make_gemini_model(get_shell_step)
    return upstream


def list_model_turns(request):
    """Return the text and the tool call signatures of each model turn in `request`."""
    return [
        (
            "".join(part.get("text", "") for part in parts),
            [part.get("thoughtSignature") for part in parts if "functionCall" in part],
        )
        for role, parts in list_turns(request.json)
        if role == "model"
    ]


def build_expected_history(gemini):
    return [("On it.", [gemini.signature, None]), ("On it.", [gemini.signature])]


@pytest.mark.parametrize("run", [run_agents_sdk, run_vercel])
def test_an_sdk_finishes_unary_and_streamed_through_503s(run, url, gemini, tmp_path):
    gemini.model = make_gemini_model(get_next_step)
    gemini.script.extend([build_error(503), gemini.build_default_response] * 6)

    finished = run(tmp_path, url)

    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == [[DONE, JOINED]] * 2
    assert len(gemini.received) == 12
    assert (
        list_model_turns(gemini.received[5])
        == list_model_turns(gemini.received[11])
        == build_expected_history(gemini)
    )


def test_vercel_rejects_a_truncated_stream(url, gemini, tmp_path):
    gemini.script.append(FakeResponse(chunks=[encode_frame(build_response("Half ", None))]))
    script = """
        import { openai } from "@ai-sdk/openai";
        import { streamText } from "ai";
        console.log(await streamText({ model: openai("gemini-3.5-flash"), prompt: "Hi" }).text);
    """

    finished = run_vercel(tmp_path, url, script)

    assert (finished.returncode, finished.stdout, len(gemini.received)) == (1, "", 1)


def test_codex_finishes_through_503s(url, gemini, tmp_path):
    gemini.script.extend([build_error(503), gemini.build_default_response] * 3)

    finished, written = run_codex(tmp_path, url, "--json")

    assert written == JOINED, finished.stdout
    assert len(gemini.received) == 6
    assert list_model_turns(gemini.received[-1]) == build_expected_history(gemini)
    assert b"googleSearch" not in gemini.received[-1].body
    *_, answer, end = map(json.loads, finished.stdout.splitlines())
    assert answer["item"]["text"] == DONE
    shown = end["usage"]["input_tokens"] + end["usage"]["output_tokens"]
    assert shown == sum(usage["totalTokenCount"] for usage in gemini.billed)
    thread_id = json.loads(finished.stdout.splitlines()[0])["thread_id"]
    query = {"session": thread_id, "key": ADMIN_KEY}
    wait_until(lambda: len(requests.get(f"{url}/admin/calls", query).json()["calls"]) == 3)


def test_codex_waits_in_the_queue_past_its_idle_timeout(url, gemini, tmp_path):
    # Its second request waits for 4 s of real time, and keep-alives start after 0.5 s.
    short_timeout = "model_providers.bridge.stream_idle_timeout_ms=2500"
    gemini.model = make_gemini_model(lambda results: get_shell_step(["alpha", "beta", *results]))

    finished, written = run_codex(tmp_path, url, "-c", short_timeout, model="gemini-queued")

    assert (written, finished.stdout.strip()) == (JOINED, DONE), finished.stderr
    assert gemini.received[-1].at - gemini.received[0].at > 150
    assert "Reconnecting" not in finished.stderr


def test_codex_switches_to_a_fallback_mid_task(servers, url, gemini, tmp_path):
    other = servers[2]
    other.model = lambda body, results: get_shell_step(results)
    gemini.script.extend([gemini.build_default_response, *[build_error(503)] * 50])

    finished, written = run_codex(tmp_path, url, model="gemini-with-fallback")

    assert (written, finished.stdout.strip()) == (JOINED, DONE), finished.stderr
    assert (len(gemini.billed), len(other.received), other.rejections) == (1, 2, [])


def test_codex_works_with_its_default_models_tools(url, gemini, tmp_path):
    def build_exec_call(results):
        if len(results) == 2:
            return DONE
        step = get_shell_step(results and [results[0], ""])
        calls = ", ".join(f"tools.{name}({json.dumps(arguments)})" for name, arguments in step)
        script = f"for (const each of await Promise.all([{calls}])) text(each.output);"
        return [("exec", {"input": script})]

    gemini.model = make_gemini_model(build_exec_call)

    finished, written = run_codex(tmp_path, url, model="gpt-6.3-astra")

    assert (written, finished.stdout.strip()) == (JOINED, DONE), finished.stderr


def test_codex_finds_a_tool_calls_it_in_its_namespace_and_applies_a_patch(url, gemini, tmp_path):
    patch = "*** Begin Patch\n*** Add File: out.txt\n+patched\n*** End Patch\n"
    steps = [
        [("tool_search", {"query": "get_goal", "limit": 3.0})],
        [("goals__get_goal", {})],
        [("apply_patch", {"input": patch})],
        DONE,
    ]
    gemini.model = make_gemini_model(lambda results: steps[len(results)])

    finished, written = run_codex(tmp_path, url, model="gpt-5.5")

    assert written == "patched\n", finished.stderr
    assert [b'"name":"goals__get_goal"' in seen.body for seen in gemini.received[:2]] == [
        False,
        True,
    ]
    result = list_turns(gemini.received[2].json)[-1][1][0]["functionResponse"]["response"]["output"]
    assert json.loads(result)["goal"] is None


def test_codex_rejects_a_truncated_stream_and_shows_a_permanent_failure(url, gemini, tmp_path):
    write = {"functionCall": {"name": "exec_command", "args": {"cmd": "echo half > out.txt"}}}
    truncated = FakeResponse(
        chunks=[encode_frame(build_response([{"text": "Half "}, write], None))]
    )
    rejected = json.dumps(build_error(400, "The upstream gave up halfway.").body).encode()
    gemini.script.extend(
        [
            truncated,
            FakeResponse(chunks=[encode_frame(build_response("Half ", None)), 0.05, rejected]),
        ]
    )

    finished, written = run_codex(tmp_path, url)

    assert (finished.returncode, written, finished.stdout) == (1, None, "")
    assert "The upstream gave up halfway." in finished.stderr
    assert len(gemini.received) == 2
