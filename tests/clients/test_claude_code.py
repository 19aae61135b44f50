"""The real Claude Code, configured by `gemini-bridge setup`, through two gunicorn workers."""

import base64
import json
import re

import pytest

from tests.support.anthropic_api import FakeAnthropic
from tests.support.bridge import MODEL, wait_until
from tests.support.claude_code import (
    extract_tool_results,
    get_claude_step,
    run_claude,
    simulate_claude_model,
)
from tests.support.clocks import FastClock
from tests.support.gemini import build_error, build_response, encode_frame, list_turns
from tests.support.gemini_cli import DONE, JOINED
from tests.support.openai_api import FakeOpenAI
from tests.support.translation import BACKEND_VARIANTS, build_backend_toml
from tests.support.upstream import FakeResponse
from tests.support.vendor import VENDOR_KEY

pytestmark = pytest.mark.system

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def build_function_call(name, **arguments):
    return {"functionCall": {"name": name, "args": arguments}}


def list_signatures(request):
    parts = [part for _, parts in list_turns(request.json) for part in parts]
    return [part["thoughtSignature"] for part in parts if "thoughtSignature" in part]


def list_declared_tools(request):
    tools = request.json.get("tools", ())
    return [each["name"] for tool in tools for each in tool.get("functionDeclarations", ())]


def test_finishes_a_task_while_the_upstream_returns_503s(start_bridge, gemini, tmp_path):
    gemini.model = simulate_claude_model
    gemini.script.extend([build_error(503), build_error(503), gemini.build_default_response] * 3)
    bridge = start_bridge(clock=FastClock(50), WEB_CONCURRENCY=2, BRIDGE_MAX_WAIT=1000)

    report, written = run_claude(tmp_path, bridge.url)

    assert (written, report["result"]) == (JOINED, DONE)
    assert (len(gemini.received), len(gemini.billed)) == (9, 3)
    assert list_signatures(gemini.received[-1]) == [gemini.signature] * 2
    assert report["usage"]["input_tokens"] == sum(u["promptTokenCount"] for u in gemini.billed)
    assert report["usage"]["output_tokens"] == sum(
        usage["candidatesTokenCount"] + usage["thoughtsTokenCount"] for usage in gemini.billed
    )
    # Google's implicit cache needs each request to have the previous request as its prefix.
    earlier, last = gemini.received[-4].json, gemini.received[-1].json
    assert last["contents"][:3] == earlier["contents"]
    assert last["systemInstruction"] == earlier["systemInstruction"]
    assert not re.search(rb"cache_control|x-anthropic-billing", gemini.received[-1].body)

    bridge.stop()
    run_claude(tmp_path, start_bridge().url, "--continue", task="Thanks.")
    assert list_signatures(gemini.received[-1]) == [gemini.signature] * 2
    assert b"Thanks." in gemini.received[-1].body


def test_a_run_is_found_by_its_session_id(start_bridge, store_settings, gemini, tmp_path):
    gemini.model = simulate_claude_model
    gemini.script.append(build_error(503))
    bridge = start_bridge(clock=FastClock(50), WEB_CONCURRENCY=2, **store_settings)

    report, _ = run_claude(tmp_path, bridge.url)
    bridge.generate()

    def get_complete_totals():
        query = {"session": report["session_id"]}
        totals = bridge.request("GET", "/admin/calls", params=query).json()["session"]
        return totals["requests"] == 3 and totals

    totals = wait_until(get_complete_totals)
    assert (totals["failed"], totals["failed_attempts"]) == (0, 1)
    for name in ("input_tokens", "output_tokens"):
        assert totals[name] == report["usage"][name]
    output = bridge.run_command("calls", "--session", report["session_id"], "--json").stdout
    assert [json.loads(line)["route"] for line in output.splitlines()] == ["/v1/messages"] * 3


def test_the_fable_alias_resolves_to_the_configured_model(bridge, gemini, tmp_path):
    gemini.model = lambda request: DONE

    report, _ = run_claude(tmp_path, bridge.url, "--model", "fable")

    assert report["result"] == DONE
    assert {request.path for request in gemini.received} == {
        f"/v1beta/models/{MODEL}:streamGenerateContent"
    }


def test_finishes_after_long_queue_waits(start_bridge, gemini, tmp_path):
    gemini.model = simulate_claude_model
    slow = {"BRIDGE_MIN_INTERVAL": 900, "BRIDGE_MAX_WAIT": 3000}
    bridge = start_bridge(clock=FastClock(300), WEB_CONCURRENCY=2, **slow)

    report, written = run_claude(tmp_path, bridge.url)

    assert (written, report["result"]) == (JOINED, DONE)
    wait_until(lambda: bridge.log.count("route=/v1/messages") == 3)
    # Longer than Claude Code's timeout for a status, so pings kept the connection open.
    assert max(map(float, re.findall(r"status=200 wait=(\S+)", bridge.log))) > 300


@pytest.mark.parametrize(
    ("api_format", "vendor"), [("chat", FakeOpenAI), ("claude", FakeAnthropic)]
)
def test_switches_to_the_fallback_mid_task_and_back(
    start_bridge, gemini, tmp_path, api_format, vendor
):
    def fail_second_step(request):
        return (
            build_error(500)
            if len(extract_tool_results(request)) == 2
            else gemini.build_default_response(request)
        )

    gemini.model = simulate_claude_model
    gemini.script.extend([fail_second_step] * 20)
    kind, model = BACKEND_VARIANTS[api_format]
    route = f'[[routes]]\nmatch = "*"\nto = "gemini"\nfallback = "other/{model}"'
    with vendor() as other:
        other.model = lambda body, results: get_claude_step(results)
        config = build_backend_toml(kind, other) + route
        bridge = start_bridge(config, FastClock(100), WEB_CONCURRENCY=2, OTHER_KEY=VENDOR_KEY)

        report, written = run_claude(tmp_path, bridge.url)

    assert (written, report["result"]) == (JOINED, DONE)
    assert (len(gemini.billed), len(other.received), other.rejections) == (2, 1, [])
    assert list_signatures(gemini.received[-1]) == [
        gemini.signature,
        "skip_thought_signature_validator",
    ]


def test_replays_thinking_blocks_to_claude(start_bridge, tmp_path):
    kind, model = BACKEND_VARIANTS["claude"]
    with FakeAnthropic() as other:
        other.model = lambda body, results: get_claude_step(results)
        config = f'{build_backend_toml(kind, other)}[[routes]]\nmatch = "*"\nto = "other/{model}"'
        bridge = start_bridge(config, WEB_CONCURRENCY=2, OTHER_KEY=VENDOR_KEY)

        report, written = run_claude(tmp_path, bridge.url)

    assert (written, report["result"], other.rejections) == (JOINED, DONE, [])
    assert other.received[-1].body.count(b'"type":"thinking"') == 2


def test_never_accepts_a_truncated_stream(start_bridge, gemini, tmp_path):
    bridge = start_bridge(clock=FastClock(20), WEB_CONCURRENCY=2)
    write = build_function_call("Write", file_path="out.txt", content="half")
    # A thought is a complete block before the truncation, so Claude Code recovers differently.
    for start in ([], [{"text": "Hmm.", "thought": True}]):
        half = encode_frame(build_response([*start, {"text": "Half "}, write], None))

        def truncate_reply(request, half=half):
            return FakeResponse(chunks=[half] if request.query else None, disconnect=True)

        gemini.script.clear()
        gemini.script.extend([truncate_reply] * 50)

        report, written = run_claude(
            tmp_path, bridge.url, variables={"CLAUDE_CODE_MAX_RETRIES": "1"}
        )

        assert (report["is_error"], written) == (True, None)
        assert "Half" not in report["result"]


def test_loads_a_tool_searches_the_web_and_sees_an_image(bridge, gemini, tmp_path):
    def answer_search(request):
        found = build_response("It snows.")
        page = {"web": {"uri": "https://example.com/oslo", "title": "Oslo today"}}
        found["candidates"][0]["groundingMetadata"] = {"groundingChunks": [page]}
        return FakeResponse(chunks=[encode_frame(found)])

    steps = iter(
        [
            [
                build_function_call("ToolSearch", query="select:WebSearch"),
                build_function_call("Read", file_path="dot.png"),
            ],
            [build_function_call("WebSearch", query="weather in Oslo")],
            DONE,
        ]
    )
    gemini.model = lambda request: next(steps)
    gemini.script.extend(
        [gemini.build_default_response, gemini.build_default_response, answer_search]
    )
    (tmp_path / "work").mkdir()
    (tmp_path / "work/dot.png").write_bytes(base64.b64decode(PIXEL))

    report, _ = run_claude(tmp_path, bridge.url, "--allowedTools", "WebSearch")

    assert report["result"] == DONE
    first, second, searched, last = gemini.received
    assert set(list_declared_tools(second)) - set(list_declared_tools(first)) == {"WebSearch"}
    assert {"inlineData": {"mimeType": "image/png", "data": PIXEL}} in list_turns(second.json)[-1][
        1
    ]
    assert searched.json["tools"] == [{"googleSearch": {}}]
    assert re.search("(?=.*It snows)(?=.*example.com/oslo)", extract_tool_results(last)[-1])


def test_compacts_when_the_prompt_is_too_long(bridge, gemini, tmp_path):
    def reject_long_prompt(request):
        counts = "(1100000) exceeds the maximum number of tokens allowed (1048576)."
        return build_error(400, f"The input token count {counts}")

    summary = FakeResponse(
        chunks=[encode_frame(build_response("<summary>Read both, wrote out.txt.</summary>"))]
    )
    gemini.model = lambda request: (
        DONE if b"Read both" in request.body else simulate_claude_model(request)
    )
    gemini.script.extend(
        [gemini.build_default_response, gemini.build_default_response, reject_long_prompt, summary]
    )

    report, written = run_claude(tmp_path, bridge.url)

    assert (written, report["result"]) == (JOINED, DONE)
    assert "Read both" in json.dumps(gemini.received[-1].json["contents"][0])
