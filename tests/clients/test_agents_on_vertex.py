"""Real agents finish a tool task on Vertex AI, through two gunicorn workers."""

import pytest

from tests.support.anthropic_api import NEWEST
from tests.support.claude_code import get_claude_step, run_claude, simulate_claude_model
from tests.support.gemini_cli import JOINED, run_cli, simulate_cli_model
from tests.support.responses_clients import get_shell_step, make_gemini_model, run_codex
from tests.support.vertex import LOCATIONS, build_capacity_error, get_location

pytestmark = pytest.mark.system

FIRST, SECOND = LOCATIONS


@pytest.mark.parametrize(
    ("run_agent", "gemini_model", "options"),
    [
        pytest.param(run_cli, simulate_cli_model, {}, id="gemini-cli"),
        pytest.param(run_codex, make_gemini_model(get_shell_step), {}, id="codex"),
        pytest.param(run_claude, simulate_claude_model, {}, id="claude-code-on-gemini"),
        pytest.param(run_claude, None, {"model": NEWEST}, id="claude-code-on-claude"),
    ],
)
def test_a_task_survives_a_revocation_and_an_outage(
    start_bridge, vertex, tmp_path, run_agent, gemini_model, options
):
    # The bridge is not shared, because the 429s of two cases can add up to a cooldown.
    variables = vertex.environment | {"WEB_CONCURRENCY": 2, "GEMINI_API_KEY": None}
    bridge = start_bridge(vertex.build_config(), **variables)
    served_locations = []

    def fail_after_the_first_tool_call(location):
        if location == FIRST and b"alpha" in vertex.received[-1].body:
            vertex.revoke_tokens()
            return build_capacity_error()
        served_locations.append(location)
        return None

    vertex.model, vertex.get_fault = gemini_model, fail_after_the_first_tool_call
    vertex.claude.model = lambda body, results: get_claude_step(results)

    finished, written = run_agent(tmp_path, bridge.url, **options)

    assert written == JOINED, finished
    assert not vertex.rejections
    assert (served_locations[0], served_locations[-1]) == (FIRST, SECOND)
    # Affinity keeps the later turns on the second location.
    shed_index = max(i for i, each in enumerate(vertex.received) if get_location(each) == FIRST)
    revoked, refreshed = vertex.received[shed_index + 1 : shed_index + 3]
    assert get_location(revoked) == get_location(refreshed) == SECOND
    assert revoked.body == refreshed.body
    assert revoked.headers["Authorization"] != refreshed.headers["Authorization"]
