import re

import pytest

from tests.support.bridge import ADMIN_KEY, wait_until
from tests.support.gemini import (
    RPD_ID,
    RPM_ID,
    TPM_ID,
    build_error,
    build_quota_error,
    build_response,
)
from tests.support.jobs import echo_prompt
from tests.support.quota import QuotaGemini
from tests.support.upstream import FakeResponse

PROMPTS = [f"Prompt {n}" for n in range(40)]
ANSWERS = {f"line-{n}": f"Re: {prompt}" for n, prompt in enumerate(PROMPTS, 1)}


@pytest.mark.parametrize(
    ("options", "rejection", "cause"),
    [
        ({"key": "wrong-key-0001"}, None, "Your API key was rejected"),
        ({"model": "gemnii"}, None, "models/gemnii is not found"),
        ({"model": "no name"}, None, "not a model's name"),
        ({}, build_quota_error(RPD_ID, 0, 5), "no quota for this model"),
        ({}, build_error(429, "Your prepayment credits are depleted."), "credit is depleted"),
        ({}, build_error(400, "User location is not supported for the API use."), "location"),
    ],
)
def test_error_that_affects_every_line_stops_the_job(job, gemini, options, rejection, cause):
    job.write(*PROMPTS)
    gemini.script.extend([rejection] * 100 if rejection else [])
    done = job.run(**options)
    assert done.exit_code == 1 and cause in done.stderr and "wrong-key" not in done.output
    assert len(gemini.received) <= 8 and job.results == {}


@pytest.mark.parametrize(
    ("rejection", "cause"),
    [
        (build_error(503), "overloaded"),
        (build_error(429, "Resource exhausted."), "quota"),
        (build_quota_error(RPD_ID, 20, 30), "daily quota is exhausted"),
    ],
)
def test_job_waits_through_a_long_retry_delay_and_reports_it(job, gemini, clock, rejection, cause):
    answer = gemini.build_default_response
    # Measured from the first request, however late a busy machine sends it.
    gemini.build_default_response = lambda request: (
        rejection if request.at < gemini.received[0].at + 300 else answer(request)
    )
    job.write(*PROMPTS)
    done = job.run()
    assert done.exit_code == 0 and job.results == ANSWERS
    assert re.search(f"Waiting. .*{cause}", done.stderr)


def test_small_quota_is_discovered_and_the_remaining_time_is_shown(job, clock):
    clock.speed = 50  # At 200, delays of 0.1 s move enough requests across windows to add 429s.
    with QuotaGemini(rpm=10, clock=clock) as google:
        google.model = echo_prompt
        job.write(*PROMPTS)
        done = job.run(url=google.url)
    assert job.results == ANSWERS and len(google.rejection_times) < 20
    assert re.search(r"\[#+-+\] \d+ of 40, \d+ (s|min) left", done.stderr)


def test_one_prompts_own_failure_does_not_stop_the_others(job, gemini):
    file = {"contents": [{"parts": [{"fileData": {"fileUri": "files/gone"}}]}]}
    job.write(file, "x" * 8000, "Fine")
    gemini.script.append(build_error(403, "You do not have permission to access the File gone."))
    gemini.script.extend([gemini.build_default_response, build_quota_error(TPM_ID, 1000, 5)])
    assert job.run("--concurrency", "1").exit_code == 1
    assert job.results == {"line-1": 403, "line-2": 429, "line-3": "Re: Fine"}


def test_blocked_prompt_keeps_googles_response_and_is_not_counted_as_answered(job, gemini):
    job.write("One", "Two")
    gemini.script.append(FakeResponse({"promptFeedback": {"blockReason": "SAFETY"}}))
    gemini.script.append(FakeResponse(build_response("Half", "RECITATION")))
    for _ in range(2):
        done = job.run()
        assert done.exit_code == 1 and "0 of 2 answered" in done.stderr
        assert "2 blocked or left incomplete" in done.stderr and len(gemini.received) == 2


def test_job_runs_through_a_bridge(job, gemini, clock, start_bridge):
    bridge = start_bridge(clock=clock, BRIDGE_RPM=20, BRIDGE_TPM=1000, BRIDGE_MAX_WAIT=10)
    member = {"name": "nightly-job", "batch": True, "models": ["gemini-*-flash"]}
    key = bridge.request("POST", "/admin/members", json=member).json()["key"]
    wait_until(lambda: bridge.generate(key=key).ok)
    job.write(*PROMPTS, "x" * 8000)
    assert "does not know this key" in job.run(url=bridge.url, key="unknown").stderr
    assert "may not use the model" in job.run(url=bridge.url, key=key, model="gemini-pro").stderr
    assert "not a model's name" in job.run(url=bridge.url, key=ADMIN_KEY, model="a/b").stderr
    assert job.results == {}
    job.run(url=bridge.url, key=key)
    assert job.results == ANSWERS | {"line-41": 429}

    job.output.unlink()
    gemini.script.extend([build_quota_error(RPM_ID, 0, 5)] * 10)
    assert "no quota for this model" in job.run(url=bridge.url, key=key).stderr
    assert job.results == {}
