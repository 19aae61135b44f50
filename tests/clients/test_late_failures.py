"""Real clients report a failure that follows a 200 as an error, with or without nginx."""

import json
import os
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx2
import openai
import pytest
import requests
from google import genai

from tests.support.bridge import (
    ADMIN_KEY,
    MODEL,
    Bridge,
    build_bridge_environment,
    require_agent,
    require_node_modules,
    require_program,
)
from tests.support.gemini import HELLO, FakeGemini, build_error, build_response, encode_frame
from tests.support.gemini_cli import run_cli
from tests.support.nginx import Nginx
from tests.support.upstream import FakeResponse

# The model name selects the upstream's failure mode.
TRUNCATING_MODEL, LATE_FAILURE_MODEL = "gemini-cut", "gemini-late"
REASONS = {TRUNCATING_MODEL: "broke", LATE_FAILURE_MODEL: "Refused too late."}
DEPLOYMENTS = ("direct", "shipped nginx", "bare nginx")
REQUESTS = [
    (MODEL, True),
    (MODEL, False),
    (TRUNCATING_MODEL, True),
    (LATE_FAILURE_MODEL, True),
    (LATE_FAILURE_MODEL, False),
]


class FailingGemini(FakeGemini):
    def generate(self, request, name, streamed):
        if name == TRUNCATING_MODEL:
            return FakeResponse(
                chunks=[encode_frame(build_response("Half ", None))], disconnect=True
            )
        if name == LATE_FAILURE_MODEL:
            # Long enough for the bridge to have sent its 200, even on a busy machine.
            return FakeResponse(build_error(400, REASONS[LATE_FAILURE_MODEL]).body, 400, delay=1.5)
        return super().generate(request, name, streamed)


class Deployments(NamedTuple):
    urls: dict[str, str]
    authorities: Path


@pytest.fixture(scope="module")
def deployments(tmp_path_factory):
    require_program("nginx")
    directory = tmp_path_factory.mktemp("late")
    with FailingGemini() as upstream:
        bridge = Bridge(
            directory, build_bridge_environment(directory, upstream, BRIDGE_FIRST_BYTE_SECONDS=0.1)
        )
        proxies = [
            Nginx(tmp_path_factory.mktemp("proxy"), bridge.url, shipped=shipped)
            for shipped in (True, False)
        ]
        authorities = directory / "authorities.pem"
        authorities.write_text("".join(Path(each.authority).read_text() for each in proxies))
        urls = [bridge.url, *(each.url for each in proxies)]
        yield Deployments(dict(zip(DEPLOYMENTS, urls, strict=True)), authorities)
        for each in proxies:
            each.stop()
        bridge.kill()


def list_requests(ways):
    return [(url, *call) for url in ways.urls.values() for call in REQUESTS]


def assert_failures(client, requests_sent, outcomes, *, shows_reason):
    for (url, model, streamed), outcome in zip(requests_sent, outcomes, strict=True):
        context = (client, url, model, streamed, outcome)
        if model == MODEL:
            assert outcome == {"text": "Hello from Gemini."}, context
        else:
            assert "error" in outcome, context
            if shows_reason and streamed:
                assert REASONS[model] in outcome["error"], context


def request_with_google_sdk(tls_options, url, model, streamed):
    options = {"base_url": url, "client_args": {"verify": tls_options}}
    with genai.Client(api_key=ADMIN_KEY, http_options=options) as client:
        ask = {"model": model, "contents": "Hi"}
        if not streamed:
            return client.models.generate_content(**ask).text
        return "".join(reply.text for reply in client.models.generate_content_stream(**ask))


def request_with_openai_sdk(tls_options, url, model, streamed):
    options = {"max_retries": 0, "http_client": openai.DefaultHttpxClient(verify=tls_options)}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=ADMIN_KEY, **options) as client:
        messages = [{"role": "user", "content": "Hi"}]
        reply = client.chat.completions.create(model=model, messages=messages, stream=streamed)
        if not streamed:
            return reply.choices[0].message.content
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)


def test_late_failure_follows_a_200(deployments):
    for action in ("generateContent", "streamGenerateContent"):
        path = f"/v1beta/models/{LATE_FAILURE_MODEL}:{action}?alt=sse&key={ADMIN_KEY}"
        address = deployments.urls["direct"] + path
        with requests.post(address, json=HELLO, stream=True, timeout=60) as answer:
            assert answer.status_code == 200


@pytest.mark.parametrize("ask", [request_with_google_sdk, request_with_openai_sdk])
def test_python_sdks_raise(deployments, ask):
    tls_options, requests_sent = (
        ssl.create_default_context(cafile=deployments.authorities),
        list_requests(deployments),
    )

    def get_outcome(call):
        try:
            return {"text": ask(tls_options, *call)}
        except (genai.errors.APIError, openai.APIError, httpx2.TransportError) as failure:
            return {"error": str(failure)}

    with ThreadPoolExecutor(len(requests_sent)) as pool:
        assert_failures(
            ask.__name__, requests_sent, pool.map(get_outcome, requests_sent), shows_reason=True
        )


@pytest.mark.system
def test_javascript_sdks_raise(deployments, tmp_path):
    (tmp_path / "node_modules").symlink_to(require_node_modules())
    script = shutil.copy(Path(__file__).with_name("failing_calls.mjs"), tmp_path)
    requests_sent = list_requests(deployments)
    printed = subprocess.check_output(
        [require_program("node"), script, ADMIN_KEY, json.dumps(requests_sent)],
        env={
            "PATH": os.environ["PATH"],
            "HOME": tmp_path,
            "NODE_EXTRA_CA_CERTS": deployments.authorities,
        },
        timeout=120,
    )
    outcomes = json.loads(printed)
    assert len(outcomes) == 3
    for client, of_client in outcomes.items():
        assert_failures(client, requests_sent, of_client, shows_reason=client != "@ai-sdk/google")


@pytest.mark.system
def test_the_gemini_cli_fails_with_the_reason(deployments, tmp_path_factory):
    require_agent("gemini")
    # `test_javascript_sdks_raise` covers every deployment with the SDK that the CLI uses.
    url = deployments.urls["shipped nginx"]
    runs = [(tmp_path_factory.mktemp("cli"), url, "-m", model) for model in REASONS]
    tls_options = {"NODE_EXTRA_CA_CERTS": deployments.authorities}
    # Run concurrently, because each client sleeps between its own retries.
    with ThreadPoolExecutor(len(runs)) as pool:
        results = pool.map(lambda run: run_cli(*run, **tls_options), runs)
        for run, (finished, _) in zip(runs, results, strict=True):
            assert finished.returncode != 0, run
            assert REASONS[run[-1]] in finished.stderr, run
