"""Real agents finish their task although it involves input that Google rejects."""

import base64
import json
import sys

import pytest

from tests.support import mcp_server
from tests.support.bridge import MODEL
from tests.support.claude_code import extract_tool_results, run_claude
from tests.support.frontends import build_search_parts
from tests.support.gemini import (
    build_error,
    build_response,
    encode_frame,
    list_declarations,
    list_turns,
)
from tests.support.gemini_cli import DONE, run_cli
from tests.support.responses_clients import run_codex
from tests.support.translation import build_call_part
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system

PNG_PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
ALL_TOOLS_LOADED = {"ENABLE_TOOL_SEARCH": "false"}
# Claude Code and Codex themselves exclude a tool whose `items` is a list.
TOOLS_WITHOUT_TUPLES = ["add_items", "3dviewer_open"]


@pytest.fixture
def mcp_log(tmp_path):
    return tmp_path / "mcp_calls.jsonl"


@pytest.fixture
def mcp_command(mcp_log):
    return {"command": sys.executable, "args": [mcp_server.__file__, str(mcp_log)]}


def call_each_mcp_tool(request):
    """A `FakeGemini.model` that calls one declared MCP tool in each turn."""
    steps = [
        [build_call_part(declaration["name"], **arguments)]
        for name, (_, arguments) in mcp_server.TOOLS.items()
        for declaration in list_declarations(request.json)
        if name in declaration["name"]
    ]
    return [*steps, DONE][len(extract_tool_results(request))]


def assert_tools_ran(gemini, mcp_log, tool_names, rejection_count):
    expected_calls = [[name, mcp_server.TOOLS[name][1]] for name in tool_names]
    assert [json.loads(line) for line in mcp_log.read_text().splitlines()] == expected_calls
    assert len(gemini.received) == len(gemini.billed) + rejection_count
    # Google's implicit cache needs identical tools on every turn.
    assert len({json.dumps(seen.json["tools"]) for seen in gemini.received[rejection_count:]}) == 1


def test_claude_code_uses_mcp_tools_with_rejected_schemas(
    start_bridge, gemini, tmp_path, mcp_command, mcp_log
):
    gemini.model = call_each_mcp_tool
    config = json.dumps({"mcpServers": {"shop": mcp_command}})
    arguments = ("--mcp-config", config, "--allowedTools", "mcp__shop")
    url = start_bridge(WEB_CONCURRENCY=2).url

    report, _ = run_claude(tmp_path, url, *arguments, variables=ALL_TOOLS_LOADED)

    assert report["result"] == DONE
    assert_tools_ran(gemini, mcp_log, TOOLS_WITHOUT_TUPLES, rejection_count=0)


def test_codex_uses_mcp_tools_with_rejected_schemas(
    start_bridge, gemini, tmp_path, mcp_command, mcp_log
):
    gemini.model = call_each_mcp_tool
    settings = (mcp_command | {"required": True}).items()
    overrides = [f"--config=mcp_servers.shop.{key}={json.dumps(value)}" for key, value in settings]

    finished, _ = run_codex(tmp_path, start_bridge(WEB_CONCURRENCY=2).url, *overrides)

    assert finished.stdout.strip() == DONE, finished.stderr
    assert_tools_ran(gemini, mcp_log, TOOLS_WITHOUT_TUPLES, rejection_count=0)


def test_gemini_cli_uses_mcp_tools_with_rejected_schemas(
    bridge, gemini, tmp_path, mcp_command, mcp_log
):
    gemini.model = call_each_mcp_tool
    (tmp_path / "work/.gemini").mkdir(parents=True)
    settings = json.dumps({"mcpServers": {"shop": mcp_command}})
    (tmp_path / "work/.gemini/settings.json").write_text(settings)

    finished, _ = run_cli(tmp_path, bridge.url, "-m", MODEL)

    assert finished.stdout.strip() == DONE, finished.stderr
    assert_tools_ran(gemini, mcp_log, mcp_server.TOOLS, rejection_count=1)


def test_codex_gets_an_answer_after_an_empty_reply(bridge, gemini, tmp_path):
    replies = iter([[build_call_part("exec_command", cmd="cat a.txt")], [{"text": ""}], DONE])
    gemini.model = lambda request: next(replies)

    finished, _ = run_codex(tmp_path, bridge.url)

    assert (finished.stdout.strip(), len(gemini.received)) == (DONE, 3), finished.stderr


def test_codex_sends_back_a_search_beside_its_functions(bridge, gemini, tmp_path):
    search_parts = build_search_parts(gemini)
    replies = iter([[*search_parts, build_call_part("exec_command", cmd="cat a.txt")], DONE])
    gemini.model = lambda request: next(replies)

    finished, _ = run_codex(tmp_path, bridge.url, '--config=web_search="live"')

    assert finished.stdout.strip() == DONE, finished.stderr
    assert list_turns(gemini.received[-1].json)[1][1][:2] == search_parts
    assert "web search: tides" in finished.stderr


def test_claude_code_searches_only_the_allowed_domains(bridge, gemini, tmp_path):
    search_reply = build_response("It snows.")
    pages = [{"web": {"uri": f"https://{host}/oslo"}} for host in ("example.com", "example.org")]
    search_reply["candidates"][0]["groundingMetadata"] = {"groundingChunks": pages}
    search_call = build_call_part(
        "WebSearch", query="weather in Oslo", allowed_domains=["example.org"]
    )
    gemini.model = lambda request: DONE if extract_tool_results(request) else [search_call]
    gemini.script.extend(
        [gemini.build_default_response, FakeResponse(chunks=[encode_frame(search_reply)])]
    )

    report, _ = run_claude(
        tmp_path, bridge.url, "--allowedTools", "WebSearch", variables=ALL_TOOLS_LOADED
    )

    assert report["result"] == DONE
    [result] = extract_tool_results(gemini.received[-1])
    assert "example.org/oslo" in result
    assert "example.com" not in result


@pytest.mark.parametrize(
    ("file_name", "rejection"),
    [
        ("a.pdf", "The document has no pages."),
        ("a.pdf", "The document contains 1200 pages which exceeds the supported page limit."),
        ("a.png", "Unable to process input image. Please retry."),
    ],
)
def test_claude_code_recovers_from_a_rejected_file(bridge, gemini, tmp_path, file_name, rejection):
    def reject_media(request):
        return (
            build_error(400, rejection)
            if b"inlineData" in request.body
            else gemini.build_default_response(request)
        )

    read_file = [build_call_part("Read", file_path=file_name)]
    gemini.model = lambda request: DONE if extract_tool_results(request) else read_file
    gemini.script.extend([reject_media] * 10)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a.pdf").write_bytes(b"%PDF-1.4\n%%EOF\n")
    (tmp_path / "work/a.png").write_bytes(base64.b64decode(PNG_PIXEL))

    report, _ = run_claude(tmp_path, bridge.url)

    assert report["result"] == DONE
    assert [b"inlineData" in request.body for request in gemini.received] == [False, True, False]
