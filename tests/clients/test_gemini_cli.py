"""The real Gemini CLI, through real gunicorn."""

import json
import os

import pytest

from tests.support.bridge import MODEL
from tests.support.clocks import FastClock
from tests.support.gemini import build_error, build_response, encode_frame
from tests.support.gemini_cli import DONE, JOINED, run_cli, simulate_cli_model
from tests.support.upstream import FakeResponse

pytestmark = pytest.mark.system


def test_finishes_a_task_while_the_upstream_returns_503s(start_bridge, gemini, tmp_path):
    gemini.model = simulate_cli_model
    gemini.script.extend([build_error(503), build_error(503), gemini.build_default_response] * 4)
    bridge = start_bridge(clock=FastClock(20), WEB_CONCURRENCY=2)

    finished, written = run_cli(tmp_path, bridge.url, "-o", "json")

    assert written == JOINED, finished.stderr
    report = json.loads(finished.stdout)
    assert report["response"] == DONE
    assert len(gemini.received) == 3 * len(gemini.billed)
    models = report["stats"]["models"].values()
    assert sum(model["api"]["totalErrors"] for model in models) == 0
    for shown, billed in {
        "prompt": "promptTokenCount",
        "candidates": "candidatesTokenCount",
        "thoughts": "thoughtsTokenCount",
        "total": "totalTokenCount",
    }.items():
        assert sum(m["tokens"][shown] for m in models) == sum(u[billed] for u in gemini.billed)


def test_finishes_a_task_across_a_minute_long_outage(start_bridge, gemini, tmp_path):
    clock, generate, started_at = (
        FastClock(1 if os.environ.get("FULL_LENGTH") else 15),
        gemini.generate,
        [],
    )

    def fail_from_second_turn(*arguments, **options):
        if len(gemini.billed) == 1:
            started_at.append(clock.now())
            if clock.now() < started_at[0] + 60:
                return build_error(503)
        return generate(*arguments, **options)

    gemini.model, gemini.generate = simulate_cli_model, fail_from_second_turn
    bridge = start_bridge(clock=clock, WEB_CONCURRENCY=2)

    finished, written = run_cli(tmp_path, bridge.url, "-m", MODEL, "-o", "json")

    assert written == JOINED, finished.stderr
    assert started_at[-1] - started_at[0] >= 60
    [model] = json.loads(finished.stdout)["stats"]["models"].values()
    assert model["api"]["totalErrors"] == 0


def test_tolerates_keep_alives(start_bridge, gemini, tmp_path):
    def respond_slowly(request):
        answer = gemini.build_default_response(request)
        answer.delay = 1.2
        return answer

    gemini.model = simulate_cli_model
    gemini.script.extend(
        [respond_slowly, respond_slowly]
    )  # the router's unary request, then the first stream
    bridge = start_bridge(clock=FastClock(200), BRIDGE_MAX_WAIT=10000)

    finished, written = run_cli(tmp_path, bridge.url)

    assert written == JOINED, finished.stderr
    assert len(gemini.received) == 4


def test_shows_a_failure_that_comes_after_output(bridge, gemini, tmp_path):
    late = json.dumps(build_error(400, "The upstream gave up halfway.").body, indent=2).encode()
    gemini.script.extend(
        [FakeResponse(chunks=[encode_frame(build_response("Half ", None)) + late])] * 5
    )

    finished, _ = run_cli(tmp_path, bridge.url, "-m", MODEL)

    assert finished.returncode != 0
    assert "The upstream gave up halfway." in finished.stderr
