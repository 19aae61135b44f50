"""Keys, costs and recent requests through the admin API, with two gunicorn workers."""

import csv
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.bridge import MODEL, ROOT, require_program, wait_until
from tests.support.gemini import build_response
from tests.support.project import FakeProject, build_chunk_headers, build_start_headers
from tests.support.upstream import FakeResponse

# $0.0015 + $0.018 at the model's rates
USAGE = {"promptTokenCount": 1000, "candidatesTokenCount": 2000}


@pytest.fixture
def gemini():
    with FakeProject() as project:
        yield project


def add_member(bridge, name, **fields):
    key = bridge.request("POST", "/admin/members", json={"name": name, **fields}).json()["key"]
    wait_until(lambda: all(bridge.request("GET", "/v1beta/files", key).ok for _ in range(6)))
    return key


def send_burst(bridge, key, calls):
    with ThreadPoolExecutor(calls) as pool:
        return Counter(pool.map(lambda _: bridge.generate(key=key).status_code, range(calls)))


def test_member_lifecycle_from_key_creation_to_monthly_cost(start_bridge, store_settings, gemini):
    promtool = require_program("promtool")
    bridge = start_bridge(WEB_CONCURRENCY=2, **store_settings)
    old = add_member(bridge, "=1+1", monthly_budget="$0.10", expires="30d")
    sdk = bridge.create_sdk_client(old)
    file = sdk.files.upload(file=__file__, config={"mime_type": "text/plain"})
    upload = bridge.request("POST", "/upload/v1beta/files", old, build_start_headers(5), json={})

    gemini.script += [FakeResponse(build_response("a", usage=USAGE), delay=0.1)] * 6
    assert send_burst(bridge, old, 20) == {200: 6, 429: 14}

    new = bridge.run_command("keys", "rotate", "=1+1").stdout.strip()
    wait_until(lambda: send_burst(bridge, old, 6) == {401: 6})
    assert bridge.request("GET", f"/v1beta/{file.name}", new).ok
    chunk = requests.post(
        upload.headers["X-Goog-Upload-URL"], b"hello", headers=build_chunk_headers()
    )
    assert chunk.status_code == 404
    rejected = bridge.generate(key=new)
    assert (rejected.status_code, "spent $0.12" in rejected.text) == (429, True)

    def get_admin_json(path):
        return bridge.request("GET", f"/admin/{path}").json()

    id_ = rejected.headers["X-Request-Id"]
    [call] = wait_until(lambda: get_admin_json(f"calls?id={id_}")["calls"])
    assert (call["member"], "monthly budget" in call["why"]) == ("=1+1", True)
    wait_until(lambda: get_admin_json("members")["members"][0]["month_cost_usd"] == 0.117)
    wait_until(lambda: sum(row["input_tokens"] for row in get_admin_json("usage")["usage"]) == 6000)

    scraper = bridge.request("POST", "/admin/members", json={"name": "p", "metrics_only": True})
    metrics = wait_until(lambda: bridge.request("GET", "/metrics", scraper.json()["key"])).text
    assert f'cost_usd_total{{backend="gemini",member="=1+1",model="{MODEL}"}}' in metrics
    checked = subprocess.run(
        [promtool, "check", "metrics"], input=metrics, text=True, capture_output=True, env={}
    )
    assert (checked.returncode, checked.stderr.strip()) == (0, "")

    bridge.stop()
    table = csv.DictReader(bridge.run_command("usage", "--days", "2", "--csv").stdout.splitlines())
    costs = [(row["member"], float(row["cost_usd"])) for row in table if row["backend"] == "gemini"]
    assert costs == [("'=1+1", 0.117)]
    failed = bridge.run_command("calls", "--member", "=1+1", "--failed", "--json").stdout
    assert id_ in [json.loads(line)["id"] for line in failed.splitlines()]


def test_queued_requests_cost_nothing_when_their_worker_is_killed(start_bridge, gemini):
    bridge = start_bridge(BRIDGE_RPM=4)
    key = add_member(bridge, "job", daily_requests=8, daily_tokens=100_000, monthly_budget=5)
    gemini.script += [FakeResponse(build_response("a", usage=USAGE))] * 4
    assert send_burst(bridge, key, 4) == {200: 4}

    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(bridge.generate, key=key)
        waiting = 'waiting_calls{backend="gemini"} 4'
        wait_until(lambda: waiting in bridge.request("GET", "/metrics").text)
        [worker] = psutil.Process(bridge.process.pid).children()
        worker.kill()

    [job] = json.loads(bridge.run_command("status", "--json").stdout)["members"]
    assert (job["spent"], job["month_spent"]) == ({"requests": 4, "tokens": 12_000}, 0.078)


def test_the_price_list_is_not_loaded_at_the_start(environment):
    script = "import sys, app; sys.exit('genai_prices' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], env=environment(), cwd=ROOT, check=True)
