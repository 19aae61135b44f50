"""Limits and budgets with two gunicorn workers. The model costs $1.50 in and $9 out."""

import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.policies.test_reservations import VIDEO, build_body
from tests.support.bridge import ADMIN_KEY, MODEL, wait_until
from tests.support.clocks import FastClock
from tests.support.full_project import FullProject, build_inline_batch
from tests.support.gemini import HELLO, build_response
from tests.support.upstream import FakeResponse

# A configured limit disables the gate's slow start, which would space the requests 50 ms apart.
PARALLEL_SETTINGS = {"WEB_CONCURRENCY": 2, "BRIDGE_RPM": 100_000}


@pytest.fixture
def gemini():
    with FullProject() as project:
        yield project


@pytest.fixture
def bridge(start_bridge, store_settings):
    return start_bridge(**PARALLEL_SETTINGS, **store_settings)


def add_member(bridge, name, **limits):
    return bridge.request("POST", "/admin/members", json={"name": name, **limits}).json()["key"]


def build_answer(prompt_tokens, output_tokens, delay=0.0):
    usage = {"promptTokenCount": prompt_tokens, "candidatesTokenCount": output_tokens}
    return FakeResponse(build_response("a", usage=usage), delay=delay)


def send_in_parallel(bridge, key, body, count):
    with ThreadPoolExecutor(count) as threads:
        replies = threads.map(lambda _: bridge.generate(body, key=key), range(count))
        return Counter(reply.status_code for reply in replies)


@pytest.mark.system
def test_200_parallel_requests_exceed_a_limit_by_one_request_at_most(bridge, gemini):
    prompt = "word " * 1600
    cases = [
        # $0.075 each, so the fourteenth passes $1.
        ({"monthly_budget": 1}, build_body(prompt), (2000, 8000), 14),
        ({"monthly_budget": 1}, build_body(prompt, maxOutputTokens=8000), (2000, 8000), 14),
        # $0.342 each.
        ({"monthly_budget": 1}, build_body(VIDEO, maxOutputTokens=8000), (180_000, 8000), 3),
        ({"daily_tokens": 100_000}, build_body(prompt), (2000, 8000), 10),
        ({"daily_requests": 7}, HELLO, (2, 8), 6),
    ]
    for index, (limits, body, tokens, expected_count) in enumerate(cases):
        key = add_member(bridge, f"member-{index}", **limits)
        assert bridge.generate(key=key).ok
        gemini.reset()
        gemini.script += [build_answer(*tokens, delay=0.02)] * 200
        statuses = send_in_parallel(bridge, key, body, 200 if index == 0 else 2 * expected_count)
        assert statuses.keys() == {200, 429}
        assert (statuses[200], len(gemini.received)) == (expected_count, expected_count), limits
        gemini.reset()


@pytest.mark.system
def test_200_parallel_requests_from_five_members_exceed_a_shared_budget_by_one_at_most(
    start_bridge, store_settings, gemini
):
    bridge = start_bridge(BRIDGE_MONTHLY_BUDGET=2, **PARALLEL_SETTINGS, **store_settings)
    assert bridge.request("POST", "/admin/groups", json={"name": "lab", "monthly_budget": 1}).ok
    keys = [add_member(bridge, f"member-{index}", group="lab") for index in range(5)]
    outsiders = [ADMIN_KEY, add_member(bridge, "outsider")]
    body = build_body("word " * 1600, maxOutputTokens=8000)
    # $0.075 each, so the fourteenth passes the group's $1, and the twenty-seventh the total's $2.
    for senders, expected_count, subject in (
        (keys * 40, 14, "The group 'lab' has spent $1.05"),
        (outsiders * 13, 13, "The whole bridge has spent $2.0"),
    ):
        gemini.reset()
        gemini.script += [build_answer(2000, 8000, delay=0.02)] * 200
        with ThreadPoolExecutor(len(senders)) as threads:
            replies = list(threads.map(lambda key: bridge.generate(body, key=key), senders))
        rejections = [reply for reply in replies if not reply.ok]
        assert len(replies) - len(rejections) == len(gemini.received) == expected_count
        assert {(each.status_code, subject in each.text) for each in rejections} == {(429, True)}


def test_a_members_backlog_does_not_delay_the_rest_of_its_group(start_bridge, gemini):
    bridge, is_queued = start_bridge(), threading.Event()
    # One request's reservation takes the whole budget, so requests run one at a time.
    bridge.request("POST", "/admin/groups", json={"name": "lab", "monthly_budget": 0.5})
    keys = {name: add_member(bridge, name, group="lab") for name in ("job", "laptop")}
    gemini.reset()
    gemini.script.append(lambda _: (is_queued.wait(60), build_answer(10, 1))[1])
    gemini.script += [build_answer(10, 1, delay=0.02)] * 20
    with ThreadPoolExecutor(21) as threads:
        replies = []
        for name, count, waiting_count in (("job", 20, 19), ("laptop", 1, 20)):
            body = build_body(name)
            replies += [threads.submit(bridge.generate, body, key=keys[name]) for _ in range(count)]
            title = f"{waiting_count} requests are waiting for reservations"
            wait_until(lambda title=title: title in bridge.request("GET", "/").text)
        is_queued.set()
        assert all(reply.result().ok for reply in replies)
    senders = [each.json["contents"][0]["parts"][0]["text"] for each in gemini.received]
    assert senders.index("laptop") == 2


def test_a_batch_must_fit_with_its_maximum_output(bridge, gemini):
    def submit_batch(key, count, output_limit):
        batch = build_inline_batch(
            *[build_body("Classify this.", maxOutputTokens=output_limit)] * count
        )
        return bridge.generate(batch, MODEL, "batchGenerateContent", key=key)

    # Each prompt is about 30 tokens. A batch costs $0.75 in and $4.50 out.
    for limits, expected_limit in (({"monthly_budget": 1}, 511), ({"daily_tokens": 100_000}, 201)):
        key = add_member(bridge, next(iter(limits)), **limits)
        rejection = submit_batch(key, 430, 8192)
        assert rejection.status_code == 429
        assert f"maxOutputTokens={expected_limit} or less" in rejection.text
        assert not gemini.running
        assert submit_batch(key, 430, expected_limit + 2).status_code == 429
        assert submit_batch(key, 430, expected_limit).ok
        gemini.running.clear()
    assert submit_batch(add_member(bridge, "short-answers", monthly_budget=1), 2000, 5).ok


def test_30_agent_requests_run_at_once_on_25_dollars(bridge, gemini):
    key = add_member(bridge, "laptop", monthly_budget=25)
    history = "The function returns a list of records, and the test reads each one. " * 5800
    barrier = threading.Barrier(30, timeout=30)
    gemini.script += [lambda _: (barrier.wait(), build_answer(100_000, 500))[1]] * 30
    assert send_in_parallel(bridge, key, build_body(history), 30) == {200: 30}


def test_killed_workers_leave_no_spend_and_their_reservations_expire(
    start_bridge, store_settings, gemini
):
    clock = FastClock(10)
    bridge = start_bridge(clock=clock, WEB_CONCURRENCY=2, **store_settings)
    key = add_member(bridge, "laptop", monthly_budget=1)
    body = build_body("word " * 1600, maxOutputTokens=8000)
    gemini.reset()
    gemini.script += [build_answer(2000, 8000, delay=60)] * 13

    def send_until_killed(_):
        with pytest.raises(requests.ConnectionError):
            bridge.generate(body, key=key)

    with ThreadPoolExecutor(13) as threads:
        results = threads.map(send_until_killed, range(13))
        wait_until(lambda: len(gemini.received) == 13)
        for worker in bridge.process.children():
            os.kill(worker.pid, signal.SIGKILL)
        list(results)

    [member] = json.loads(bridge.run_command("status", "--json").stdout)["members"]
    assert (member["month_spent"], member["counts"]["known_cost_usd"]) == (0, 0)
    gemini.script.append(build_answer(2000, 8000))
    assert bridge.generate(body, key=key).ok
