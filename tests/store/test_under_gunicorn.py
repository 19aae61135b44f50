"""A sequence of store, worker and webhook failures, with two gunicorn workers."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.bridge import wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import build_error, build_key_error
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system

# The simulated Gemini answers with 8 tokens and 3 of thought, so a request costs $1.10.
PRICED = """
[backends.gemini.prices."*"]
input = 0
output = 100_000
"""


@pytest.fixture
def bridge(start_bridge, store_settings, hook):
    command = ["gunicorn", "tests.store.quick_app:app", "--bind", "127.0.0.1:0"]
    settings = {"WEB_CONCURRENCY": 2, "BRIDGE_ALERT_URL": hook.address, "BRIDGE_RPD": 50}
    bridge = start_bridge(PRICED, FastClock(20), command, **settings | store_settings)
    wait_until(lambda: len(psutil.Process(bridge.process.pid).children()) == 2)
    return bridge


def run_on_each_worker(request):
    with ThreadPoolExecutor(4) as threads:
        return set(threads.map(lambda _: request(), range(8)))


def get_store_health(bridge):
    return run_on_each_worker(lambda: bridge.request("GET", "/healthz").json()["store"])


def test_each_failure_is_survived_and_alerted_once(
    bridge, gemini, hook, run, store_settings, by_hand, tmp_path, request
):
    def add_key(*arguments):
        return run("keys", "add", *arguments, config=PRICED, **store_settings).stdout.strip()

    def get_statuses(key):
        return run_on_each_worker(
            lambda: bridge.generate(key=key, action="countTokens").status_code
        )

    def wait_for_alert(expected_text):
        wait_until(lambda: hook.count_messages(expected_text), timeout_seconds=60)

    laptop, job = add_key("laptop"), add_key("<b>job", "--monthly-budget", "5.5")
    wait_until(lambda: get_statuses(job) == {200})
    assert [bridge.generate(key=job).status_code for _ in range(4)] == [200] * 4
    wait_for_alert("The $5.50 monthly budget of '&lt;b&gt;job' is at 80% ($4.40 used)")
    bridge.generate(key=job)
    wait_for_alert("monthly budget of '&lt;b&gt;job' is exhausted")
    backup = str(tmp_path / "backup.json")
    assert run("backup", backup, **store_settings).exit_code == 0

    # The store fails and recovers.
    with contextlib.ExitStack() as failure:
        if store_settings:
            server = request.getfixturevalue("redis_server").process
            server.send_signal(signal.SIGSTOP)
            failure.callback(server.send_signal, signal.SIGCONT)
        else:
            failure.enter_context(by_hand({})).execute("BEGIN EXCLUSIVE")
        wait_for_alert("The store is failing")
        assert bridge.generate(key=laptop).status_code == 200
    wait_for_alert("The store answers again")

    # The data is lost, a member is added, and the backup is restored.
    if store_settings:
        by_hand(store_settings).flushall()
    else:
        (tmp_path / "state/bridge.sqlite3").unlink()
    added = add_key("added-since")
    wait_until(lambda: get_store_health(bridge) == {"lost"} and get_statuses(added) == {200})
    assert get_statuses(laptop) == {200}
    wait_for_alert("The store lost data")
    assert run("restore", "--replace", backup, **store_settings).exit_code == 0
    wait_until(lambda: get_store_health(bridge) == {"ok"} and get_statuses(added) == {401})
    assert get_statuses(laptop) == {200}
    assert bridge.generate(key=job).status_code == 429

    # The worker that sends the alerts is killed, whichever it is.
    for worker in psutil.Process(bridge.process.pid).children():
        worker.kill()
    gemini.script.extend([build_error(503)] * 1000)
    with ThreadPoolExecutor(3) as threads:
        for _ in range(3):
            threads.submit(bridge.generate)
        wait_for_alert("Outage:")
        gemini.script.clear()
    assert bridge.generate().status_code == 200
    wait_for_alert("The outage is over")

    # Requests continue while the webhook hangs.
    hook.script.append(FakeResponse(delay=60))
    while (
        not hook.count_messages("The daily quota")
        and bridge.generate(model="gemini-3.1-flash-lite").ok
    ):
        pass
    wait_for_alert("The daily quota")
    assert bridge.generate().status_code == 200
    assert not hook.received[-1].dropped.is_set()

    gemini.script.append(build_key_error(gemini.key))
    bridge.generate()
    wait_until(lambda: "Alert: Backend 'gemini' is suspended" in bridge.log)
    bridge.stop()
    alerts = [line.partition("Alert: ")[2] for line in bridge.log.splitlines() if "Alert: " in line]
    for expected_text in (
        "at 80% ($",
        "job' is exhausted",
        "The store is failing",
        "answers again",
        "lost data",
        "Outage:",
        "is over",
        "suspended",
    ):
        assert sum(expected_text in each for each in alerts) == 1, (expected_text, alerts)
        assert hook.count_messages(expected_text) <= 1
    assert "hook-secret" not in bridge.log
