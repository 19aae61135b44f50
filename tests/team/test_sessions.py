"""Session and end-user labels, and the history of one session."""

import base64
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from gemini_bridge.store import StoreError
from gemini_bridge.team.usage import session_history
from tests.support.anthropic_api import FakeAnthropic
from tests.support.bridge import ADMIN_KEY, MODEL, wait_until
from tests.support.gemini import HELLO, build_error
from tests.support.vendor import VENDOR_KEY

GENERATE = f"/v1beta/models/{MODEL}:generateContent"
MESSAGES = {"model": MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
CLAIMS = base64.urlsafe_b64encode(b'{"sub": "u-7"}').decode().rstrip("=")
TOKEN = f"e30.{CLAIMS}.c2ln"


def send_request(worker, session, key=ADMIN_KEY):
    headers = {"x-goog-api-key": key, "X-Session-Id": session}
    worker.clock.sleep(1)
    return worker.request("POST", GENERATE, json=HELLO, headers=headers).headers["X-Request-Id"]


def get_session(worker, session, **query):
    return worker.admin("GET", "calls", query_string={"session": session, **query}).json


def list_ids(document):
    return [each["id"] for each in document["calls"]]


def test_labels_are_read_from_each_client(worker):
    claude_metadata = {"user_id": json.dumps({"device_id": "d", "session_id": "s-1"})}
    cases = [
        (
            "/v1/messages",
            MESSAGES | {"metadata": claude_metadata},
            {"X-Claude-Code-Session-Id": "s-1"},
            ("s-1", ""),
        ),
        ("/v1/responses", {"model": MODEL, "input": "Hi"}, {"session-id": "s-2"}, ("s-2", "")),
        (
            "/v1/chat/completions",
            MESSAGES | {"user": "ignored"},
            {"X-OpenWebUI-Chat-Id": "s-3", "X-OpenWebUI-User-Id": "u-3"},
            ("s-3", "u-3"),
        ),
        ("/v1/chat/completions", MESSAGES | {"user": "u-4"}, {}, ("", "u-4")),
        ("/v1/messages", MESSAGES | {"metadata": {"user_id": "u-5"}}, {}, ("", "u-5")),
        ("/v1/responses", {"model": MODEL, "input": "Hi", "user": "u-6"}, {}, ("", "u-6")),
        (GENERATE, HELLO, {"X-OpenWebUI-User-Jwt": TOKEN}, ("", "u-7")),
        (GENERATE, HELLO, {"X-Session-Id": "é".encode().decode("latin-1")}, ("é", "")),
        (GENERATE, HELLO, {"X-OpenWebUI-User-Jwt": "a.b", "X-User-Id": ""}, ("", "")),
        ("/v1/chat/completions", MESSAGES | {"user": {"id": 1}}, {}, ("", "")),
        ("/v1/messages", MESSAGES | {"metadata": ["x"]}, {}, ("", "")),
        ("/v1/chat/completions", MESSAGES | {"user": "a\n\x1b[2Jb"}, {}, ("", "a  [2Jb")),
    ]
    for path, body, headers, expected in cases:
        reply = worker.request("POST", path, json=body, headers={"x-api-key": ADMIN_KEY} | headers)
        [entry] = worker.admin("GET", f"calls?id={reply.headers['X-Request-Id']}").json["calls"]
        assert (reply.status_code, entry["session"], entry["user"]) == (200, *expected)


def test_the_end_user_of_a_relayed_request_is_recorded(start_worker):
    with FakeAnthropic() as claude:
        config = f"""
            routes = [{{match = "claude-*", to = "claude"}}]
            backends.claude = {{kind = "anthropic", base_url = "{claude.url}", api_key_env = "KEY"}}
        """
        worker = start_worker(config, KEY=VENDOR_KEY)
        body = MESSAGES | {"model": "claude-sonnet-4-6", "metadata": {"user_id": "u-1"}}
        worker.request("POST", f"/v1/messages?key={ADMIN_KEY}", json=body)

    [entry] = worker.admin("GET", "calls").json["calls"]
    assert (entry["status"], entry["user"], claude.received[0].json) == (200, "u-1", body)


def test_long_ids_are_bounded_and_stay_distinct(worker):
    request_id = send_request(worker, "x" * 5000 + "a")
    send_request(worker, "x" * 5000 + "b")

    [entry] = get_session(worker, "x" * 5000 + "a")["calls"]
    assert (entry["id"], len(entry["session"])) == (request_id, 128)
    assert list_ids(get_session(worker, entry["session"])) == [request_id]


def test_the_api_and_the_command_show_a_session_in_order_with_totals(worker, gemini, run):
    gemini.script += [build_error(503), gemini.build_default_response, build_error(400)]
    request_ids = [send_request(worker, "run") for _ in range(3)]
    send_request(worker, "another")

    document = get_session(worker, "run")
    totals, billed = document["session"], gemini.billed[:2]
    assert list_ids(document) == request_ids
    assert (totals["requests"], totals["failed"], totals["failed_attempts"]) == (3, 1, 2)
    assert totals["input_tokens"] == sum(usage["promptTokenCount"] for usage in billed)
    assert totals["cost_usd"] == pytest.approx(sum(each["cost_usd"] for each in document["calls"]))
    assert totals["seconds"] > totals["waited"] == document["calls"][0]["waited"] > 0
    failed = get_session(worker, "run", outcome="failed")
    assert (list_ids(failed), failed["session"]) == (request_ids[1:2], totals)
    assert list_ids(get_session(worker, "run", limit=2)) == request_ids[:2]

    output = run("calls", "--session", "run").stdout
    assert re.findall(r"\b[0-9a-f]{16}\b", output) == request_ids
    assert re.search(r"Requests +Failed .*\n +3 +1 +2 ", output)
    lines = run("calls", "--session", "run", "--json").stdout.splitlines()
    assert [json.loads(line) for line in lines] == document["calls"]
    assert "another" in run("calls").stdout
    assert "No recent request" in run("calls", "--session", "unknown").stderr


def test_the_page_shows_a_member_only_its_own_part_of_a_session(worker):
    session, key = "<b>run</b>&", worker.add("laptop")
    request_ids = [send_request(worker, session, key), send_request(worker, session)]
    worker.admin("GET", "calls")  # This flushes the logs.

    def get_page(viewer_key, **query):
        return worker.get_page(viewer_key, "/calls", query_string=query).text

    assert re.findall(r'id="call-(\w+)"', get_page(ADMIN_KEY, session=session)) == request_ids
    own_page = get_page(key, session=session, member="admin")
    assert re.findall(r'id="call-(\w+)"', own_page) == request_ids[:1]
    assert "<dt>Requests</dt><dd>1</dd>" in own_page and session not in own_page
    assert 'href="/calls?session=%3Cb%3Erun%3C%2Fb%3E%26"' in get_page(key)


def test_the_least_recently_used_pages_are_evicted(start_worker, store_settings, monkeypatch):
    monkeypatch.setattr(session_history, "MAX_PAGES", 3)
    monkeypatch.setattr(session_history, "PAGE_LENGTH", 2)
    worker = start_worker()
    other_id = send_request(worker, "other member", worker.add("laptop"))
    send_request(worker, "old")
    request_ids = []
    for _ in range(7):
        request_ids.append(send_request(worker, "long"))
        document = get_session(worker, "long")

    assert (list_ids(document), document["session"]["omitted"]) == (request_ids[2:], 2)
    assert list_ids(get_session(worker, "old")) == []
    assert list_ids(get_session(worker, "other member")) == [other_id]
    for number in range(10):
        send_request(worker, f"new-{number}")
    assert get_session(worker, "new-9")["session"]["requests"] == 1
    assert len(worker.store.scan_prefix("session:page:")) == 3 + 1


@pytest.mark.parametrize("is_written", [False, True])
def test_a_failed_write_is_retried_without_duplicates(worker, monkeypatch, is_written):
    update, failures = worker.store.update, []

    def fail_once(keys, *arguments):
        if failures or not keys[-1].startswith("session:page:"):
            return update(keys, *arguments)
        if is_written:
            update(keys, *arguments)
        failures.append(keys)
        raise StoreError("The connection was reset.")

    monkeypatch.setattr(worker.store, "update", fail_once)
    request_id = send_request(worker, "run")
    wait_until(lambda: failures)
    assert list_ids(get_session(worker, "run")) == [request_id]


@pytest.mark.system
def test_a_run_of_250_requests_through_two_workers_stays_whole(start_bridge, store_settings):
    bridge = start_bridge(WEB_CONCURRENCY=2, **store_settings)

    def send_one(_):
        # Not `requests`, which would take most of this test's time.
        with contextlib.closing(HTTPConnection(bridge.url.removeprefix("http://"))) as connection:
            headers = {"x-goog-api-key": ADMIN_KEY, "X-Session-Id": "run"}
            connection.request("POST", GENERATE, json.dumps(HELLO).encode(), headers)
            response = connection.getresponse()
            assert response.read() and response.status == 200
            return response.headers["X-Request-Id"]

    def get_complete_session():
        document = bridge.request("GET", "/admin/calls?session=run").json()
        return document["session"]["requests"] == 250 and document

    with ThreadPoolExecutor(4) as pool:
        request_ids = list(pool.map(send_one, range(250)))

    document = wait_until(get_complete_session)
    assert sorted(list_ids(document)) == sorted(request_ids)
    start_times = [each["at"] for each in document["calls"]]
    assert start_times == sorted(start_times)
    page_ids, path = [], "/calls?session=run"
    while path:
        page = bridge.request("GET", path.replace("&amp;", "&"), auth=("", ADMIN_KEY)).text
        page_ids += re.findall(r'id="call-(\w+)"', page)
        path = (link := re.search(r'rel="next" href="([^"]+)"', page)) and link[1]
    assert page_ids == list_ids(document)
