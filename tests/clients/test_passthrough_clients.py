"""Real agents' requests reach a backend of their own format as the agents wrote them."""

import json

import pytest
import requests

from tests.support.anthropic_api import NEWEST, FakeAnthropic
from tests.support.claude_code import get_claude_step, run_claude
from tests.support.gemini_cli import DONE, JOINED
from tests.support.openai_api import FakeOpenAI
from tests.support.responses_clients import get_shell_step, run_codex
from tests.support.translation import build_backend_toml
from tests.support.upstream import FakeResponse, Upstream
from tests.support.vendor import VENDOR_KEY

pytestmark = pytest.mark.system


class RecordingProxy(Upstream):
    """Records the requests that a client sends to `bridge`."""

    def __init__(self, bridge):
        super().__init__()
        self._bridge_url = bridge.url

    def build_default_response(self, request):
        url, headers = self._bridge_url + request.target, dict(request.headers)
        reply = requests.request(
            request.method, url, headers=headers, data=request.body, timeout=60
        )
        headers = {"Content-Type": reply.headers["Content-Type"]}
        return FakeResponse(reply.content, reply.status_code, headers=headers)

    def list_posts(self):
        return [request for request in self.received if request.method == "POST"]


def replace_model(request, model):
    field = '"model":%s'
    return request.body.replace(
        (field % json.dumps(request.json["model"])).encode(),
        (field % json.dumps(model)).encode(),
        1,
    )


def test_claude_code_reaches_claude_unchanged_but_for_the_model_and_the_key(start_bridge, tmp_path):
    with FakeAnthropic() as claude:
        claude.model = lambda body, results: get_claude_step(results)
        route = f'[[routes]]\nmatch = "*"\nto = "other/{NEWEST}"'
        bridge = start_bridge(build_backend_toml("anthropic", claude) + route, OTHER_KEY=VENDOR_KEY)
        with RecordingProxy(bridge) as proxy:
            report, written = run_claude(tmp_path, proxy.url, "--model", "claude-sonnet-5-6")

    assert (written, report["result"], claude.rejections) == (JOINED, DONE, [])
    assert [request.body.count(b'"type":"thinking"') for request in claude.received] == [0, 1, 2]
    for sent, received in zip(proxy.list_posts(), claude.received, strict=True):
        assert received.body == replace_model(sent, NEWEST) != sent.body
        for name in ("anthropic-beta", "anthropic-version"):
            assert received.headers[name] == sent.headers[name]
        assert (received.headers["x-api-key"], received.headers["Authorization"]) == (
            VENDOR_KEY,
            None,
        )


def test_codex_reaches_a_responses_backend_unchanged_but_for_the_model(start_bridge, tmp_path):
    with FakeOpenAI() as openai:
        openai.model = lambda body, results: get_shell_step(results)
        route = '[[routes]]\nmatch = "*"\nto = "other/gpt-6.3-astra"'
        bridge = start_bridge(build_backend_toml("openai", openai) + route, OTHER_KEY=VENDOR_KEY)
        with RecordingProxy(bridge) as proxy:
            finished, written = run_codex(tmp_path, proxy.url)

    assert (written, openai.rejections) == (JOINED, []), finished.stderr
    expected = [replace_model(request, "gpt-6.3-astra") for request in proxy.list_posts()]
    assert [request.body for request in openai.received] == expected
