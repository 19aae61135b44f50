"""Usage accounting and limits across real gunicorn workers."""

import contextlib
import http.client
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.bridge import MODEL, wait_until
from tests.support.gemini import build_error, build_response, encode_frame
from tests.support.upstream import FakeResponse

STREAM = "streamGenerateContent?alt=sse"
# Each kind of request, with its action and its percentage of the workload.
WORKLOAD = {
    "unary": ("generateContent", 50),
    "stream": (STREAM, 35),
    "embedding": ("embedContent", 7),
    "bad": ("generateContent", 3),
    "cancelled": (STREAM, 3),
    "cut": (STREAM, 1),
    "overloaded": ("generateContent", 1),
}


def add_key(bridge, *arguments):
    return bridge.run_command("keys", "add", *arguments).stdout.strip()


def get_status(bridge):
    return json.loads(bridge.run_command("status", "--json", "--days", "2").stdout)


def inject_requested_faults(gemini):
    generate, rejected = gemini.generate, set()

    def answer_request(request, name, streamed):
        kind, number = request.json["contents"][0]["parts"][0]["text"].split()
        if kind == "bad":
            return build_error(400)
        if kind == "overloaded" and number not in rejected:
            rejected.add(number)
            return build_error(503)
        if kind not in ("cut", "cancelled"):
            return generate(request, name, streamed)
        gemini.billed.append(usage := {"promptTokenCount": int(number), "candidatesTokenCount": 1})
        pause = 60.0 if kind == "cancelled" else 0.0
        return FakeResponse(
            chunks=[encode_frame(build_response("a", None, usage)), pause], disconnect=True
        )

    gemini.generate = answer_request


def send_all(bridge, key, calls):
    connection = http.client.HTTPConnection(bridge.url.removeprefix("http://"), timeout=60)
    with contextlib.closing(connection):
        for number, kind in calls:
            content = {"parts": [{"text": f"{kind} {number}"}]}
            body = {"content": content} if kind == "embedding" else {"contents": [content]}
            path = f"/v1beta/models/{MODEL}:{WORKLOAD[kind][0]}"
            connection.request("POST", path, json.dumps(body).encode(), {"x-goog-api-key": key})
            with connection.getresponse() as reply:
                assert reply.status == (400 if kind == "bad" else 200)
                if kind == "cancelled":
                    reply.readline()
                    connection.close()  # This lets the next request reach another worker.
                elif kind == "cut":
                    with pytest.raises(http.client.IncompleteRead):
                        reply.read()
                    connection.close()
                else:
                    reply.read()


@pytest.mark.system
def test_totals_equal_the_upstreams_after_1000_requests_and_a_sigterm(start_bridge, gemini):
    bridge = start_bridge(WEB_CONCURRENCY=4)
    keys = [add_key(bridge, "laptop"), add_key(bridge, "job", "--daily-tokens", "1,000,000,000")]
    inject_requested_faults(gemini)
    kinds = [kind for kind, (_, share) in WORKLOAD.items() for _ in range(share * 10)]
    random.Random(0).shuffle(kinds)
    calls = list(enumerate(kinds))
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda n: send_all(bridge, keys[n % 2], calls[n::20]), range(20)))
    bridge.stop()

    status, billed = get_status(bridge), sum(map(Counter, gemini.billed), Counter())
    # This upstream reports no usage for embeddings, so they count by their size.
    billed["promptTokenCount"] += sum(
        len(s.body) // 4 for s in gemini.received if "embed" in s.path
    )
    written = billed["candidatesTokenCount"] + billed["thoughtsTokenCount"]
    assert status["total"] | {"waited_ms": 0} == {
        "calls": 1000,
        "refunded_usd": 0,
        "cache_saving_usd": 0,
        "errors": kinds.count("bad") + kinds.count("cut"),
        "cancelled": kinds.count("cancelled"),
        "input_tokens": billed["promptTokenCount"],
        "output_tokens": billed["candidatesTokenCount"],
        "thought_tokens": billed["thoughtsTokenCount"],
        # In dollars for a million tokens: 1.50 in, and 9 out.
        "known_cost_usd": pytest.approx((billed["promptTokenCount"] * 1.5 + written * 9) / 1e6),
        "unpriced_tokens": 0,
        "absorbed_503": len(gemini.received) - 1000,
        **dict.fromkeys(("cached_tokens", "tool_tokens", "absorbed_429", "waited_ms"), 0),
    }
    assert [member["counts"]["calls"] for member in status["members"]] == [500, 500]


def test_a_stream_that_ends_after_sigterm_is_counted(start_bridge, store_settings, gemini):
    bridge = start_bridge(**store_settings)
    last = encode_frame(
        build_response("b", usage={"promptTokenCount": 11, "candidatesTokenCount": 22})
    )
    gemini.script.append(FakeResponse(chunks=[encode_frame(build_response("a", None)), 1.0, last]))
    stream = bridge.stream()
    bridge.stop()
    assert stream.content.endswith(last)
    total = get_status(bridge)["total"]
    assert (total["calls"], total["cancelled"], total["output_tokens"]) == (1, 0, 22)


def test_a_daily_limit_holds_against_a_burst_on_three_workers(start_bridge, store_settings, gemini):
    bridge = start_bridge(WEB_CONCURRENCY=3, **store_settings)
    key = add_key(bridge, "job", "--daily-requests", "25")
    with ThreadPoolExecutor(16) as pool:
        statuses = Counter(pool.map(lambda _: bridge.generate(key=key).status_code, range(80)))
    assert statuses == {200: 25, 429: 55}
    assert len(gemini.received) == 25


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
def test_unwritable_disk_fails_no_request_and_loses_no_usage(bridge):
    key = add_key(bridge, "laptop", "--daily-requests", "100")
    assert bridge.generate(key=key).ok
    [worker] = psutil.Process(bridge.process.pid).children()
    default_limit = worker.rlimit(psutil.RLIMIT_FSIZE)
    # Enough for the emptied log, and less than the store's first page.
    bridge.log_file.write_text("")
    worker.rlimit(psutil.RLIMIT_FSIZE, (4000, default_limit[1]))
    assert all(bridge.generate(key=key).ok for _ in range(3))
    assert bridge.generate(key="gb-unknown").status_code == 401
    wait_until(lambda: "usage is buffered in memory" in bridge.log)

    worker.rlimit(psutil.RLIMIT_FSIZE, default_limit)
    wait_until(lambda: get_status(bridge)["total"]["calls"] == 4)
