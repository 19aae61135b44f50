"""Alerts in one process, where each worker simulates a separate server."""

import pytest

from gemini_bridge.team.alerts import webhook
from tests.support.bridge import ADMIN_KEY, MODEL, find_free_port, wait_until
from tests.support.gemini import build_error, build_key_error, build_quota_error, build_response
from tests.support.upstream import FakeResponse

DAY = 24 * 3600


@pytest.fixture
def poll_alerts(caplog):
    """Return a function that polls each worker twice and returns the logged alerts."""

    def poll_workers(*workers):
        caplog.clear()
        for worker in workers * 2:
            worker.service.team.store_watch.poll()
            worker.service.team.alerter.poll()
        return [line.removeprefix("Alert: ") for line in caplog.messages if "Alert: " in line]

    return poll_workers


def test_daily_quota_alerts_at_80_percent_and_when_exhausted_each_day(start_worker, poll_alerts):
    both_workers = start_worker(BRIDGE_RPD=5), start_worker(BRIDGE_RPD=5)
    subject = f"The daily quota of {MODEL} on backend 'gemini' is"
    for _ in range(2):
        both_workers[0].collect_statuses(ADMIN_KEY, 3)
        assert poll_alerts(*both_workers) == []
        both_workers[1].generate()
        [nearly] = poll_alerts(both_workers[1], both_workers[0])
        assert nearly.startswith(f"{subject} at 80% (4 of 5 requests). It resets in 2")
        both_workers[0].generate()
        [exhausted] = poll_alerts(*both_workers)
        assert exhausted.startswith(f"{subject} exhausted")
        assert (
            poll_alerts(start_worker(BRIDGE_RPD=5)) == []
        )  # The alert is not repeated after a restart either.
        both_workers[0].clock.sleep(DAY)


def test_quota_that_google_reports_exhausted_fires_an_alert(start_worker, poll_alerts, gemini):
    worker = start_worker()
    gemini.script.append(
        build_quota_error("GenerateRequestsPerDayPerProjectPerModel-FreeTier", 20, 9)
    )
    assert worker.generate().status_code == 429
    [text] = poll_alerts(worker)
    assert "is exhausted" in text


def test_members_limit_alerts_again_after_it_is_raised(start_worker, poll_alerts):
    worker = start_worker()
    key = worker.add("job", daily_requests=2)
    worker.collect_statuses(key, 2)
    assert poll_alerts(worker)[0].startswith(
        "The 2-request daily limit of 'job' is exhausted (2 used)."
    )
    worker.member_repository.update_member("job", daily_requests=3)
    wait_until(lambda: worker.collect_statuses(key, 1) == [200])
    assert poll_alerts(worker)[0].startswith("The 3-request daily limit of 'job' is exhausted")


def test_group_and_total_budgets_fire_alerts(start_worker, poll_alerts, gemini):
    worker = start_worker(BRIDGE_MONTHLY_BUDGET=1.5)
    key = worker.add("job", group=worker.add_group("lab", monthly_budget=1))

    def spend_tokens(key, token_count):
        gemini.script.append(
            FakeResponse(build_response("a", usage={"promptTokenCount": token_count}))
        )
        worker.generate(key)
        worker.get_report()
        return [text.partition(". It resets")[0] for text in poll_alerts(worker)]

    subject = "The $1.00 monthly budget of the group 'lab' is"
    assert spend_tokens(key, 600_000) == [f"{subject} at 90% ($0.90 used)"]
    worker.generate(key, body={"contents": [{"parts": [{"text": "word " * 80_000}]}]})
    worker.service.team.recent.flush()
    assert poll_alerts(worker) == [
        f"{subject} rejecting requests that do not fit in the remainder ($0.90 used)."
    ]
    assert "budget of the group &#39;lab&#39; is nearly exhausted" in worker.get_page(key).text
    assert spend_tokens(ADMIN_KEY, 400_000) == [
        "The $1.50 monthly budget of the whole bridge is exhausted ($1.50 used)"
    ]


def test_a_limit_that_rejects_requests_with_some_left_fires_an_alert(
    start_worker, poll_alerts, gemini
):
    worker = start_worker()
    key = worker.add("job", daily_tokens=1000)
    gemini.script.append(FakeResponse(build_response("a", usage={"promptTokenCount": 850})))
    worker.generate(key)
    worker.generate(key, body={"contents": [{"parts": [{"text": "word " * 200}]}]})
    worker.service.team.recent.flush()
    nearly, rejecting = poll_alerts(worker)
    assert "is at 85% (850 used)" in nearly
    assert "is rejecting requests that do not fit in the remainder (850 used)" in rejecting
    worker.clock.sleep(600)
    assert poll_alerts(worker) == []


def test_rejected_key_alert_omits_the_key(start_worker, poll_alerts, gemini):
    worker = start_worker()
    gemini.script.append(build_key_error(gemini.key))
    worker.generate()
    assert poll_alerts(worker) == [
        "Backend 'gemini' is suspended: the upstream rejected the bridge's key. "
        "No other backend or fallback can take its requests. "
        "Replace the key in GEMINI_API_KEY, and restart."
    ]
    worker.clock.sleep(2 * 3600)
    assert poll_alerts(worker) == []
    assert worker.generate().status_code == 200
    assert poll_alerts(worker) == ["Backend 'gemini' is answering again."]


def test_outage_resolves_only_when_a_request_succeeds(start_worker, poll_alerts, gemini):
    worker = start_worker()
    gemini.script.extend([build_error(503)] * 1000)
    worker.collect_statuses(ADMIN_KEY, 3)
    [text] = poll_alerts(worker)
    assert text.startswith(f"Outage: {MODEL} on backend 'gemini' has been down for")
    worker.clock.sleep(3600)
    assert poll_alerts(worker) == []
    gemini.script.clear()
    worker.generate()
    assert poll_alerts(worker) == [
        f"The outage is over: {MODEL} on backend 'gemini' is answering again."
    ]


def test_alert_sent_while_the_store_was_down_is_not_repeated(
    start_worker, poll_alerts, redis_server
):
    worker = start_worker(REDIS_URL=redis_server.url, BRIDGE_RPD=1)
    redis_server.stop()
    worker.generate()
    exhausted, failing = poll_alerts(worker)
    assert "is exhausted" in exhausted
    assert "The store is failing" in failing
    assert poll_alerts(worker) == []
    redis_server.start()
    worker.clock.sleep(10)
    lost, resolved = poll_alerts(worker, worker)
    assert "The store lost data" in lost
    assert "The store answers again" in resolved


def test_names_stay_text(start_worker, hook):
    worker = start_worker(BRIDGE_ALERT_URL=hook.address)
    worker.generate(worker.add("<!channel> <b>=1+1 & @here", daily_requests=1))
    worker.service.team.alerter.poll()
    [text] = wait_until(lambda: hook.texts)
    assert "'&lt;!channel&gt; &lt;b&gt;=1+1 &amp; @\u200bhere'" in text


def test_webhook_is_retried_only_if_it_did_not_accept_the_alert(
    start_worker, hook, caplog, monkeypatch
):
    def set_next_timeout(timeout_seconds, response):
        return lambda _: (
            monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", timeout_seconds) or response
        )

    worker = start_worker(BRIDGE_ALERT_URL=hook.address)
    hook.script.extend(
        [
            FakeResponse(status=503),
            FakeResponse(disconnect=True),
            set_next_timeout(0.5, FakeResponse()),
            set_next_timeout(webhook.TIMEOUT_SECONDS, FakeResponse(delay=30)),
        ]
    )
    hook.script.append(FakeResponse(status=404))
    for name in "abcd":
        worker.generate(worker.add(name, daily_requests=1))
    worker.service.team.alerter.poll()
    wait_until(lambda: worker.clock.sleep(1) or hook.count_messages("'d'"))
    assert [hook.count_messages(f"'{name}'") for name in "abcd"] == [3, 1, 1, 1]
    assert "answered 404" in caplog.text
    assert "hook-secret" not in caplog.text


def test_check_can_test_the_webhook_and_never_shows_its_url(run, hook):
    assert run("check", BRIDGE_ALERT_URL=hook.address).exit_code == 0
    assert hook.texts == []
    assert run("check", "--test-alert", BRIDGE_ALERT_URL=hook.address).exit_code == 0
    assert len(hook.texts) == 1
    for url in (f"http://127.0.0.1:{find_free_port()}/hook-secret", "127.0.0.1/hook-secret", None):
        result = run("check", "--test-alert", BRIDGE_ALERT_URL=url)
        assert result.exit_code == 1
        assert "BRIDGE_ALERT_URL" in result.output
        assert "hook-secret" not in result.output
