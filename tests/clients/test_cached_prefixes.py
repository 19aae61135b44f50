"""Real agents keep their prefixes over ten turns, and so are served from automatic caches."""

import json

import pytest

from tests.support.bridge import MODEL, wait_until
from tests.support.caching_project import CachingProject
from tests.support.claude_code import extract_tool_results, run_claude
from tests.support.gemini_cli import DONE, run_cli
from tests.support.prefixes import assert_stable_prefixes
from tests.support.responses_clients import run_codex

pytestmark = pytest.mark.system

TURN_COUNT = 10
# For each agent: how to run it, its tool that reads a file, and the arguments for one file.
AGENTS = {
    "claude-code": (run_claude, "Read", lambda name: {"file_path": name}),
    "codex": (run_codex, "exec_command", lambda name: {"cmd": f"cat {name}"}),
    "gemini-cli": (
        lambda directory, url: run_cli(directory, url, "-m", MODEL),
        "read_file",
        lambda name: {"file_path": name},
    ),
}


@pytest.fixture
def gemini():
    with CachingProject() as project:
        project.min_implicit_tokens = 10**9
        yield project


@pytest.mark.parametrize("agent", AGENTS)
def test_ten_turns_have_stable_prefixes(start_bridge, gemini, tmp_path, agent):
    run_agent, tool, build_arguments = AGENTS[agent]
    (work := tmp_path / "work").mkdir()
    for number in range(TURN_COUNT):
        (work / f"{number}.txt").write_text(f"The text of file {number}.\n")

    bridge = start_bridge(WEB_CONCURRENCY=2, BRIDGE_CONTEXT_CACHE="auto")

    def read_next_file(request):
        if (number := len(extract_tool_results(request))) == TURN_COUNT - 1:
            return DONE
        if number == TURN_COUNT - 2:  # The cache is created in the background.
            bridge.wait_until_stored(wait_until(lambda: list(gemini.cache_bodies))[0])
        return [{"functionCall": {"name": tool, "args": build_arguments(f"{number}.txt")}}]

    gemini.model = read_next_file
    run_agent(tmp_path, bridge.url)

    assert len(gemini.prompts) == TURN_COUNT
    assert "The text of file 8." in str(gemini.prompts[-1])
    assert_stable_prefixes(json.dumps(prompt).encode() for prompt in gemini.prompts)
    # A cache matches only identical bytes. Its creation may overlap the next few turns.
    assert len(gemini.cache_bodies) == 1 and "cachedContent" in gemini.prompts[-1]
