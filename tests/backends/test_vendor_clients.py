"""The real Gemini CLI and google-genai, through gunicorn, on other vendors' models."""

import json

import pytest

from tests.support.anthropic_api import NEWEST
from tests.support.bridge import MODEL
from tests.support.clocks import FastClock
from tests.support.gemini import build_error
from tests.support.gemini_cli import DONE, JOINED, run_cli, simulate_cli_model
from tests.support.translation import BACKEND_VARIANTS, build_backend_toml
from tests.support.vendor import VENDOR_KEY, simulate_agent_model


@pytest.fixture
def start_vendor_bridge(start_bridge, vendor):
    def start_for_api(api_format, route='to = "other/{}"', **options):
        kind, model = BACKEND_VARIANTS[api_format]
        upstream = vendor(kind)
        upstream.model = simulate_agent_model
        config = (
            f'{build_backend_toml(kind, upstream)}[[routes]]\nmatch = "*"\n{route.format(model)}'
        )
        return start_bridge(config, OTHER_KEY=VENDOR_KEY, **options), upstream

    return start_for_api


@pytest.mark.system
@pytest.mark.parametrize(
    ("api_format", "flags"),
    [
        ("chat", []),
        ("chat", ["-m", "qwen3"]),
        ("claude", []),
        ("claude", ["-m", NEWEST]),
        ("responses", []),
    ],
)
def test_cli_finishes_its_task(start_vendor_bridge, tmp_path, api_format, flags):
    bridge, upstream = start_vendor_bridge(api_format)

    finished, written = run_cli(tmp_path, bridge.url, "-o", "json", *flags)

    assert written == JOINED, finished.stderr
    assert upstream.rejections == []
    calls = len(upstream.received)
    assert calls == (3 if flags else 4)
    report = json.loads(finished.stdout)
    assert report["response"] == DONE
    shown = [model["tokens"] for model in report["stats"]["models"].values()]
    each = {"prompt": 100, "cached": 60, "candidates": 20, "thoughts": 10, "total": 130}
    assert {name: sum(tokens[name] for tokens in shown) / calls for name in each} == each
    if api_format != "chat":
        replayed = b'"type":"reasoning"' if api_format == "responses" else b'"type":"thinking"'
        assert upstream.received[-1].body.count(replayed) == 2


@pytest.mark.system
@pytest.mark.parametrize("api_format", ["chat", "older-claude", "ollama"])
def test_cli_switches_to_the_fallback_mid_task_and_back(
    start_vendor_bridge, gemini, tmp_path, api_format
):
    bridge, upstream = start_vendor_bridge(
        api_format, 'to = "gemini"\nfallback = "other/{}"', clock=FastClock(200)
    )

    def fail_second_step(request):
        second = request.body.count(b'"functionResponse"') == 2
        return build_error(503) if second else gemini.build_default_response(request)

    gemini.model = simulate_cli_model
    gemini.script.extend([fail_second_step] * 20)

    finished, written = run_cli(tmp_path, bridge.url, "-m", MODEL)

    assert written == JOINED, finished.stderr
    assert DONE in finished.stdout
    assert (len(gemini.billed), len(upstream.received), upstream.rejections) == (2, 1, [])
    # Gemini accepted the other vendor's turn on the first attempt, and kept its own signature.
    (last,) = [seen for seen in gemini.received if seen.body.count(b'"functionResponse"') == 3]
    assert gemini.signature.encode() in last.body


@pytest.mark.parametrize("api_format", ["chat", "claude"])
def test_python_sdk_runs_tools_streams_and_counts(start_vendor_bridge, api_format):
    bridge, upstream = start_vendor_bridge(api_format)
    written = []

    def read_file(file_path: str) -> str:
        return {"a.txt": "alpha", "b.txt": "beta"}[file_path]

    def write_file(file_path: str, content: str) -> str:
        written.append(content)
        return "ok"

    with bridge.create_sdk_client() as client:
        config = {"tools": [read_file, write_file], "top_k": 3}
        reply = client.models.generate_content(model=MODEL, contents="Join.", config=config)
        assert (reply.text, written, upstream.rejections) == (DONE, [JOINED], [])
        if api_format == "claude":
            assert upstream.received[-1].body.count(b'"type":"thinking"') == 2

        upstream.model = lambda *_: "One, two, three."
        chunks = list(client.models.generate_content_stream(model=MODEL, contents="Count."))
        assert [chunk.text for chunk in chunks] == ["One, ", "two, ", "three", ".", ""]
        assert chunks[-1].usage_metadata.total_token_count == 130

        counted = client.models.count_tokens(model=MODEL, contents="word " * 400).total_tokens
        assert counted == (100 if api_format == "claude" else pytest.approx(500, rel=0.1))
        assert client.models.get(model=MODEL).display_name == BACKEND_VARIANTS[api_format][1]


def test_python_sdk_embeds(start_vendor_bridge):
    bridge, upstream = start_vendor_bridge("chat", 'to = "other/nomic-embed-text"')

    with bridge.create_sdk_client() as client:
        config = {"output_dimensionality": 2, "task_type": "RETRIEVAL_QUERY"}
        reply = client.models.embed_content(model="embedder", contents=["a", "bcd"], config=config)
    one = bridge.generate({"content": {"parts": [{"text": "ef"}]}}, action="embedContent")

    assert [each.values for each in reply.embeddings] == [[1, 0.25], [3, 0.25]]
    assert one.json()["embedding"] == {"values": [2, 0.25, 0.25]}
    assert upstream.last["model"] == "nomic-embed-text"
