"""The Procfile's command with a dyno's variables, behind a fake Heroku router."""

import json
import os
import shlex
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
from google import genai
from google.genai import errors

from tests.support.bridge import ADMIN_KEY, MODEL, ROOT, find_free_port, wait_until
from tests.support.gemini import HELLO, build_error, build_response, encode_frame
from tests.support.router import HerokuRouter
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system

FIRST_FRAME = encode_frame(build_response("Begun. ", finish=None))


@pytest.fixture
def start_dyno(start_bridge, redis_server):
    """Return a function that starts a dyno with the variables of app.json and of Heroku."""

    def start_server(**overrides):
        kind, _, command = (ROOT / "Procfile").read_text().partition(":")
        manifest = json.loads((ROOT / "app.json").read_text())
        assert kind in manifest["formation"]
        required = {name for name, each in manifest["env"].items() if each.get("required", True)}
        assert required == {"GEMINI_API_KEY", "BRIDGE_API_KEY"}
        heroku = {
            "PORT": find_free_port(),
            "DYNO": "web.1",
            "WEB_CONCURRENCY": 2,
            "REDIS_URL": redis_server.url,
            "FORWARDED_ALLOW_IPS": "*",
            "GUNICORN_CMD_ARGS": "--access-logfile -",
        }
        return start_bridge(command=shlex.split(command), **heroku | overrides)

    return start_server


def create_sdk_client(router):
    return genai.Client(api_key=ADMIN_KEY, http_options={"base_url": router.url})


def stream_text(client, prompt):
    chunks = client.models.generate_content_stream(model=MODEL, contents=prompt)
    return "".join(chunk.text for chunk in chunks)


def test_slow_requests_survive_the_routers_timeouts(start_dyno, gemini, full_length):
    first_byte, idle, idle_seconds = (30, 55, 90) if full_length else (3, 3, 4)
    dyno = start_dyno(BRIDGE_FIRST_BYTE_SECONDS=None if full_length else 0.2)
    last_frame = encode_frame(build_response("Done."))
    late_failure = build_error(400, "Refused late.")
    late_failure.delay = idle_seconds
    answers = {
        "unary": FakeResponse(build_response("Done."), delay=idle_seconds),
        "before": FakeResponse(chunks=[idle_seconds, FIRST_FRAME, last_frame]),
        "between": FakeResponse(chunks=[FIRST_FRAME, idle_seconds, last_frame]),
        "failing": late_failure,
    }
    gemini.build_default_response = lambda request: answers[
        request.json["contents"][0]["parts"][0]["text"]
    ]

    def post_to_upstream(router, prompt):
        body = {"contents": [{"parts": [{"text": prompt}]}]}
        return requests.post(router.url, json=body, timeout=120)

    with (
        HerokuRouter(dyno.url, first_byte, idle) as router,
        HerokuRouter(gemini.url, first_byte, idle) as without_bridge,
        ThreadPoolExecutor(6) as pool,
    ):
        client = create_sdk_client(router)
        unary, failing = (
            pool.submit(client.models.generate_content, model=MODEL, contents=prompt)
            for prompt in ("unary", "failing")
        )
        streams = [pool.submit(stream_text, client, prompt) for prompt in ("before", "between")]
        for prompt in ("unary", "between"):
            pool.submit(post_to_upstream, without_bridge, prompt)
        assert unary.result().text == "Done."
        assert [stream.result() for stream in streams] == ["Begun. Done."] * 2
        assert failing.exception()
    assert (router.errors, sorted(without_bridge.errors)) == ([], ["H12", "H15"])


def test_a_slow_upload_keeps_its_status_header(start_dyno, gemini, tmp_path):
    def respond_slowly(request):
        time.sleep(1.1)
        return gemini.build_default_response(request)

    gemini.script.extend([respond_slowly, respond_slowly])
    (tmp_path / "notes.txt").write_text("hello")
    with HerokuRouter(start_dyno(BRIDGE_FIRST_BYTE_SECONDS=0.2).url) as router:
        client = create_sdk_client(router)
        assert client.files.upload(file=tmp_path / "notes.txt").size_bytes == 5
    assert len(gemini.received) == 2


def test_sigterm_finishes_streams_rejects_queued_requests_and_loses_no_usage(start_dyno, gemini):
    dyno = start_dyno(BRIDGE_RPM=3)
    may_end = threading.Event()
    usage = {"promptTokenCount": 700, "candidatesTokenCount": 90}

    def iter_long_stream():
        yield FIRST_FRAME
        may_end.wait(60)
        yield encode_frame(build_response("Done.", usage=usage))

    def get_report():
        # A dyno has the requirements and the checkout, but no installed command.
        command = ["python", "-m", "gemini_bridge", "status", "--json"]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=dyno.env, timeout=60))

    def count_queued_requests():
        report = json.loads(dyno.run_command("status", "--json").stdout)
        return sum(each["calls"] for each in report["waiting"])

    with HerokuRouter(dyno.url) as router, ThreadPoolExecutor(4) as pool:
        try:
            client = create_sdk_client(router)
            path = f"/v1beta/models/{MODEL}:generateContent"
            assert requests.post(f"{router.url}{path}?key={ADMIN_KEY}", json=HELLO, timeout=60).ok
            gemini.script.extend(FakeResponse(chunks=iter_long_stream()) for _ in range(2))
            streams = [pool.submit(stream_text, client, "Go") for _ in range(2)]
            wait_until(lambda: len(gemini.received) == 3)
            waiters = [
                pool.submit(client.models.generate_content, model=MODEL, contents="Hi"),
                pool.submit(stream_text, client, "Hi"),
            ]
            wait_until(lambda: count_queued_requests() == 2)
            assert len(psutil.Process(dyno.process.pid).children()) == 2

            os.killpg(dyno.process.pid, signal.SIGTERM)  # Heroku signals every process.
            for waiter in waiters:
                rejection = waiter.exception(20)
                assert isinstance(rejection, errors.ServerError)
                assert (rejection.code, rejection.response.headers["Retry-After"]) == (503, "1")
        finally:
            may_end.set()
        assert [stream.result() for stream in streams] == ["Begun. Done."] * 2
        assert dyno.process.wait(30) == 0

    total, (first,) = get_report()["total"], gemini.billed
    assert (total["calls"], total["errors"]) == (5, 2)
    assert total["input_tokens"] == first["promptTokenCount"] + 2 * 700
    assert total["output_tokens"] == first["candidatesTokenCount"] + 2 * 90
    assert f'"POST {path} HTTP/1.1" 200' in dyno.log
    assert ADMIN_KEY not in dyno.log
