"""google-genai, sync and async, and @google/genai, through real gunicorn."""

import asyncio
import json
import os
import subprocess

import httpx2
import pytest
from google.genai import errors

from tests.support.bridge import ADMIN_KEY, MODEL, require_node_modules, require_program
from tests.support.clocks import FastClock
from tests.support.gemini import MODELS, build_error, build_response, encode_frame
from tests.support.upstream import FakeResponse

REQUEST = {"model": MODEL, "contents": "Hi"}
PARTIAL_FRAME = encode_frame(build_response("Half ", None))

JAVASCRIPT = """
const {GoogleGenAI} = require("@google/genai");
const [baseUrl, apiKey, model, streamed] = process.argv.slice(1);
const {models} = new GoogleGenAI({apiKey, httpOptions: {baseUrl}});
(async () => {
  const ask = {model, contents: "Hi"};
  const replies = streamed
    ? await models.generateContentStream(ask)
    : [await models.generateContent(ask)];
  for await (const reply of replies) process.stdout.write(reply.text);
})();
"""


class JavaScriptError(Exception):
    pass


def generate_sync(bridge, streamed):
    with bridge.create_sdk_client() as client:
        models = client.models
        replies = (
            models.generate_content_stream(**REQUEST)
            if streamed
            else [models.generate_content(**REQUEST)]
        )
        return "".join(reply.text for reply in replies)


def generate_async(bridge, streamed):
    async def generate_text():
        async with bridge.create_sdk_client().aio as client:
            if not streamed:
                return (await client.models.generate_content(**REQUEST)).text
            return "".join(
                [r.text async for r in await client.models.generate_content_stream(**REQUEST)]
            )

    return asyncio.run(generate_text())


def generate_in_javascript(bridge, streamed):
    finished = subprocess.run(
        [require_program("node"), "-e", JAVASCRIPT, bridge.url, ADMIN_KEY, MODEL, "yes" * streamed],
        env={"PATH": os.environ["PATH"], "NODE_PATH": str(require_node_modules())},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if finished.returncode:
        raise JavaScriptError(finished.stderr)
    return finished.stdout


every_sdk = pytest.mark.parametrize(
    "ask",
    [generate_sync, generate_async, pytest.param(generate_in_javascript, marks=pytest.mark.system)],
)


@every_sdk
def test_answers_arrive_through_retries_and_keep_alives(start_bridge, gemini, ask):
    bridge = start_bridge(BRIDGE_FIRST_BYTE_SECONDS=0.1)
    for streamed in (False, True):
        gemini.script.append(build_error(503))
        assert ask(bridge, streamed) == "Hello from Gemini."


@every_sdk
def test_failed_or_truncated_stream_raises(bridge, gemini, ask):
    late = json.dumps(build_error(500, "It broke halfway.").body).encode()
    for answer, cause in [
        (FakeResponse(chunks=[PARTIAL_FRAME, late]), "It broke halfway."),
        (FakeResponse(chunks=[PARTIAL_FRAME], disconnect=True), "broke"),
        (FakeResponse(chunks=[PARTIAL_FRAME]), "stopped before the answer was finished"),
    ]:
        gemini.script.append(answer)
        with pytest.raises((errors.ServerError, JavaScriptError), match=cause):
            ask(bridge, streamed=True)


@every_sdk
def test_a_failure_after_the_200_was_committed_raises(start_bridge, gemini, ask):
    bridge = start_bridge(clock=FastClock(2), BRIDGE_FIRST_BYTE_SECONDS=0.1)
    # The backoff after the 503 exceeds BRIDGE_FIRST_BYTE_SECONDS, so the 200 precedes the retry.
    gemini.script.extend([build_error(503), build_error(400, "Too late.")] * 2)
    with pytest.raises((httpx2.RemoteProtocolError, JavaScriptError)):
        ask(bridge, streamed=False)
    with pytest.raises((errors.ClientError, JavaScriptError), match="Too late"):
        ask(bridge, streamed=True)


def test_models_are_listed_and_tokens_are_counted(bridge):
    with bridge.create_sdk_client() as client:
        listed = client.models.list(config={"page_size": 3})
        assert [model.name for model in listed] == [f"models/{name}" for name in MODELS]
        assert client.models.get(model=MODEL).input_token_limit == 1048576
        assert client.models.count_tokens(**REQUEST).total_tokens > 0
