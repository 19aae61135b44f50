"""Deferred status lines, keep-alives and cleanup after a client disconnects."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests

from tests.support.bridge import ADMIN_KEY, MODEL, read_aborted_body, wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import HELLO, build_error, build_response, encode_frame
from tests.support.upstream import FakeResponse

FIRST, LAST_FRAME = encode_frame(build_response("one ", None)), encode_frame(build_response("two"))


def open_request(bridge, action="generateContent", headers=""):
    body = json.dumps(HELLO)
    client = socket.create_connection(("127.0.0.1", urlsplit(bridge.url).port), 20)
    client.sendall(
        f"POST /v1beta/models/{MODEL}:{action} HTTP/1.1\r\nHost: b\r\n{headers}"
        f"x-goog-api-key: {ADMIN_KEY}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return client


def test_stream_defers_its_status_until_there_is_output(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(5))
    overloaded, rejected = (json.dumps(build_error(code).body).encode() for code in (503, 400))
    gemini.script.extend(
        [FakeResponse(chunks=[0.1, overloaded]), FakeResponse(chunks=[0.1, rejected])]
    )
    reply = bridge.stream()
    assert (reply.status_code, reply.headers["X-Bridge-Attempts"]) == (400, "2")


def test_idle_stream_is_kept_alive_with_bare_newlines(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(60))
    body = bytearray()

    def iter_chunks():
        yield from (b": ping\n\n", FIRST)
        wait_until(lambda: body.partition(FIRST)[2])
        yield b"event: x\n" + LAST_FRAME

    gemini.script.append(lambda _: wait_until(lambda: body) and FakeResponse(chunks=iter_chunks()))
    for chunk in bridge.stream().iter_content(None):
        body.extend(chunk)
    before, after = body.split(FIRST)
    assert set(before) == set(after.removesuffix(LAST_FRAME)) == {ord("\n")}


def test_a_queued_stream_is_kept_alive_too(start_bridge, gemini):
    bridge = start_bridge(
        "[backends.gemini.limits]\nconcurrency = 1", FastClock(30), BRIDGE_MAX_WAIT=900
    )
    gemini.script.append(FakeResponse(chunks=[FIRST, 30]))
    with bridge.stream():
        chunks = bridge.stream().iter_content(None)
        body = next(chunks) + next(chunks)
        assert len(gemini.received) == 1
    body += b"".join(chunks)
    assert body.startswith(b"\n\n")
    assert b"Gemini." in body


@pytest.mark.parametrize(
    ("agent", "settings", "commits"),
    [
        ("script", {}, False),
        ("GeminiCLI/0.72.0", {}, True),
        ("script", {"BRIDGE_FIRST_BYTE_SECONDS": 25}, True),
        ("script", {"DYNO": "web.1"}, True),
    ],
)
def test_slow_unary_request_commits_its_status_only_where_required(
    start_bridge, gemini, agent, settings, commits
):
    bridge = start_bridge(clock=FastClock(200), **settings)
    has_status = threading.Event()

    def respond_slowly(request):
        has_status.wait(30 if commits else 1.1)
        return FakeResponse(build_response("Done."))

    gemini.script.append(respond_slowly)
    reply = bridge.generate(headers={"User-Agent": agent}, stream=True)
    has_status.set()
    assert reply.json() == build_response("Done.")
    assert reply.content.startswith(b"\n") == commits


def test_failure_after_output_is_not_retried_and_ends_with_a_bare_error_and_an_abort(
    bridge, gemini
):
    for disconnect in (True, False):
        gemini.script.append(FakeResponse(chunks=[FIRST, LAST_FRAME[:20]], disconnect=disconnect))
        late = read_aborted_body(bridge.stream()).removeprefix(FIRST)
        assert late.startswith(b'{"error":{"code":502')
        assert late.endswith(b"}\n")
    assert len(gemini.received) == 2
    wait_until(lambda: bridge.log.count("status=502") == 2)


def test_failed_json_array_is_not_terminated(bridge, gemini):
    gemini.script.append(FakeResponse(chunks=[FIRST]))
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        bridge.generate(action="streamGenerateContent")


def test_unresponsive_upstream_times_out_and_is_retried_once(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(10), BRIDGE_UPSTREAM_TIMEOUT=0.2)
    gemini.script.extend([FakeResponse(delay=30)] * 3)
    assert bridge.generate().status_code == 504
    assert len(gemini.received) == 2


@pytest.mark.parametrize("answer", [FakeResponse(delay=30), FakeResponse(chunks=[FIRST, 30])])
def test_client_disconnect_releases_the_upstream_connection(bridge, gemini, answer):
    gemini.script.append(answer)
    with open_request(bridge, "streamGenerateContent?alt=sse"):
        wait_until(lambda: gemini.received)
    assert gemini.received[0].dropped.wait(10)
    wait_until(lambda: "status=499" in bridge.log)
    assert len(gemini.received) == 1


def test_client_that_disconnects_while_queued_consumes_nothing(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(20), BRIDGE_RPM=1, BRIDGE_MAX_WAIT=70)
    bridge.generate()
    open_request(bridge).close()
    wait_until(lambda: "status=499" in bridge.log)
    assert bridge.generate().status_code == 200
    assert len(gemini.received) == 2


def test_wait_past_the_deadline_is_a_429_with_the_reason(start_bridge):
    bridge = start_bridge(BRIDGE_RPM=1, BRIDGE_MAX_WAIT=30)
    bridge.generate()
    reply = bridge.stream(timeout=15)
    problem = reply.json()["error"]
    details = {each["@type"].rpartition(".")[2]: each for each in problem["details"]}
    assert reply.status_code == 429
    assert 31 <= int(reply.headers["Retry-After"]) <= 61
    assert details["RetryInfo"]["retryDelay"] == reply.headers["Retry-After"] + "s"
    assert "PerMinute" in details["QuotaFailure"]["violations"][0]["quotaId"]
    assert "the bridge's limit on requests per minute (rpm=1)" in problem["message"]


def test_bridge_at_its_thread_limit_rejects_requests_and_answers_health_checks(
    start_bridge, gemini
):
    bridge = start_bridge(GUNICORN_CMD_ARGS="--threads 6")
    release = threading.Event()
    gemini.model = lambda _: "Done." if release.wait(30) else ""
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(bridge.generate) for _ in range(4)]
        wait_until(lambda: len(gemini.received) == 4)
        rejected = bridge.generate(timeout=10)
        health = requests.get(f"{bridge.url}/healthz", timeout=10)
        release.set()
    assert (rejected.status_code, health.status_code) == (503, 200)
    assert [call.result().status_code for call in running] == [200] * 4


def test_lingering_clients_do_not_stall_the_worker(bridge):
    # On gunicorn's main loop, each of these would block the worker for 2 s.
    lingering = [open_request(bridge, headers="Connection: close\r\n") for _ in range(15)]
    for client in lingering:
        assert client.recv(12) == b"HTTP/1.1 200"
    assert requests.get(f"{bridge.url}/healthz", timeout=10).ok
    for client in lingering:
        client.close()
