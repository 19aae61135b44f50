"""Members of two groups send concurrently, until one group has exhausted its shared budget."""

import random

from bench.cost.workloads import build_turn
from bench.stress.caching import LockedProject, check_recorded_cost, start_bridge
from bench.stress.client import ANSWERED, check_answered, format_outcomes
from bench.stress.monitor import Monitor
from bench.stress.prompts import run_clients, send_prompt
from bench.stress.verdict import Verdict
from tests.support.caching_project import MODEL, RATES

BUDGET_USD = 5.0
MEMBER_COUNT = 3
PROMPT_TOKENS = 500
# Every tenth request is from the group whose budget is never reached.
OTHER_GROUP_INTERVAL = 10


def run(directory, scale=1.0, timeout_seconds=2.0):
    """Run the scenario. `timeout_seconds` bounds each health check."""
    verdict, budget_usd = Verdict(), max(round(BUDGET_USD * scale, 2), 0.1)
    with LockedProject() as project, start_bridge(directory, project) as bridge:
        bridge.run_command(
            "groups", "add", "limited", "--monthly-budget", str(budget_usd), forked=True
        )
        bridge.run_command("groups", "add", "other", "--monthly-budget", "100000", forked=True)
        members = [bridge.add_member(f"m{n}", "--group", "limited") for n in range(MEMBER_COUNT)]
        other_member, other_outcomes = bridge.add_member("other", "--group", "other"), []
        # The prompts have nearly equal sizes, so this is more than the budget pays for.
        request_count = round(1.5 * budget_usd / _get_cost(PROMPT_TOKENS, project.output_tokens))
        limited_costs, generate = [], project.generate

        def record_cost(request, name, streamed):
            response, usage = generate(request, name, streamed), project.billed[-1]
            if b"Other group." not in request.body:
                limited_costs.append(_get_cost(usage["promptTokenCount"], project.output_tokens))
            return response

        def send_one(number):
            rng, turn = random.Random(number), build_turn("user", PROMPT_TOKENS, f"b{number}")
            prompt = {"contents": [turn], "generationConfig": {"maxOutputTokens": 1000}}
            if number % OTHER_GROUP_INTERVAL:
                return [send_prompt(bridge, rng, prompt, MODEL, rng.choice(members))]
            turn["parts"][0]["text"] += " Other group."
            other_outcomes.append(send_prompt(bridge, rng, prompt, MODEL, other_member))
            return []

        project.generate = record_cost
        with Monitor(bridge) as monitor:
            outcomes = run_clients(send_one, 0, request_count)
        spend_usd, request_usd = sum(limited_costs), max(limited_costs, default=0)
        verdict.add_check(
            abs(spend_usd - budget_usd) <= request_usd,
            f"the group was billed ${spend_usd:.4f} with a budget of ${budget_usd:.2f} "
            f"(tolerance: one request, ${request_usd:.4f})",
        )
        rejected = [each for each in outcomes if each.kind != ANSWERED]
        verdict.add_check(
            {each.status for each in rejected} == {429}
            and len(outcomes) - len(rejected) == len(limited_costs),
            f"its requests: {format_outcomes(outcomes)}; {len(limited_costs):,} were billed",
        )
        check_answered(verdict, other_outcomes, "the other group's requests")
        check_recorded_cost(verdict, bridge, project)
        verdict.check_memory(monitor)
        verdict.check_health(monitor, timeout_seconds)
        verdict.check_log(bridge)
    return verdict


def _get_cost(input_tokens, output_tokens):
    return (input_tokens * RATES["input"] + output_tokens * RATES["output"]) / 1e6
