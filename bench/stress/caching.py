"""Four members' conversations with automatic context caching, while Google loses caches."""

import csv
import math
import random
import threading

from bench.bridge import Bridge
from bench.cost.workloads import build_conversation
from bench.stress.client import check_answered
from bench.stress.monitor import Monitor
from bench.stress.prompts import answer_with_digest, choose_frontend, run_clients, send_prompt
from bench.stress.verdict import Verdict, poll_until
from tests.support.caching_project import MODEL, CachingProject

SECONDS = 60
MEMBER_COUNT = 4
REQUESTS_PER_CONVERSATION = 8
CONVERSATIONS_PER_LOST_CACHE = 10
COST_TOLERANCE = 0.02


class LockedProject(CachingProject):
    """Handles one request at a time, so that its caches and its bill stay consistent."""

    def __init__(self):
        self._lock = threading.Lock()
        self.lost_cache_count = 0
        super().__init__()
        self.model = answer_with_digest

    def handle_request(self, request):
        with self._lock:
            return super().handle_request(request)

    def delete_newest_cache(self):
        with self._lock:
            if self.resources:
                self.resources.popitem()
                self.lost_cache_count += 1


def run(directory, scale=1.0, timeout_seconds=2.0):
    """Run the scenario. `timeout_seconds` bounds each health check."""
    verdict = Verdict()
    with (
        LockedProject() as project,
        start_bridge(directory, project, BRIDGE_CONTEXT_CACHE="auto") as bridge,
    ):
        members = [bridge.add_member(f"member{index}") for index in range(MEMBER_COUNT)]

        def run_conversation(number):
            rng, growth = random.Random(number), [300] * (REQUESTS_PER_CONVERSATION - 1)
            frontend, member = choose_frontend(rng), rng.choice(members)
            prompts = build_conversation(f"chat{number}", 2000, growth, f"system{number % 3}")
            for index, prompt in enumerate(prompts):
                if index == 5 and number % CONVERSATIONS_PER_LOST_CACHE == 0:
                    project.delete_newest_cache()
                yield send_prompt(bridge, rng, prompt, MODEL, member, frontend)

        with Monitor(bridge) as monitor:
            outcomes = run_clients(run_conversation, SECONDS * scale)
        check_answered(verdict, outcomes)
        cached_count = sum("cachedContent" in prompt for prompt in project.prompts)
        verdict.add_check(
            cached_count and len(project.prompts) == len(outcomes),
            f"{len(project.prompts):,} generations were billed (expected one per request), and "
            f"{cached_count:,} used one of {len(project.cache_bodies)} caches, "
            f"of which {project.lost_cache_count} were lost",
        )
        check_recorded_cost(verdict, bridge, project)
        verdict.check_memory(monitor)
        verdict.check_health(monitor, timeout_seconds)
        verdict.check_log(bridge)
    return verdict


def start_bridge(directory, project, **env):
    """Return a `Bridge` whose only backend is `project`."""
    return Bridge(directory, project, config=f'[backends.google]\nbase_url="{project.url}"', **env)


def check_recorded_cost(verdict, bridge, project):
    """Check that the cost in `gemini-bridge usage` reaches the bill of `project`."""
    recorded_usd = 0.0

    def matches_bill():
        nonlocal recorded_usd
        rows = csv.DictReader(bridge.run_command("usage", "--csv", forked=True).splitlines())
        recorded_usd = sum(float(row["cost_usd"]) for row in rows)
        return math.isclose(recorded_usd, project.get_bill(), rel_tol=COST_TOLERANCE)

    verdict.add_check(
        poll_until(20, matches_bill),
        f"the bridge recorded ${recorded_usd:.4f} for a bill of ${project.get_bill():.4f} "
        f"(tolerance {COST_TOLERANCE:.0%})",
    )
