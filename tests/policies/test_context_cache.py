"""Automatic context caching, through two in-process workers that share a store and a clock."""

import copy
import json
import random
import re
import threading

import pytest

from bench.cost.workloads import build_conversation, build_turn
from gemini_bridge.core.errors import ConfigError
from gemini_bridge.store import StoreError
from tests.support.bridge import ADMIN_KEY
from tests.support.caching_project import MODEL, CachingProject, list_segments
from tests.support.frontends import FRONTENDS, declare_tools, parse_reply, post_to_frontend
from tests.support.gemini import build_error, build_key_error, build_quota_error
from tests.support.upstream import FakeResponse


class Cluster:
    """Sends requests to its workers alternately, and waits for their cache operations."""

    def __init__(self, workers, *projects):
        self.workers, self.clock = workers, workers[0].clock
        self.request_count = 0
        for project in projects:
            project.clock = self.clock

    def post(self, body, frontend="gemini", interval_seconds=5, **options):
        worker = self.workers[self.request_count % len(self.workers)]
        self.request_count += 1
        response = post_to_frontend(worker, frontend, body, **{"model": MODEL} | options)
        if context_cache := worker.service.team.context_cache:
            context_cache.wait_for_operations()
        worker.service.team.reservations.balances.flush()
        worker.service.team.usage.flush()
        self.clock.sleep(interval_seconds)
        return response

    def post_all(self, bodies, **options):
        statuses = [self.post(body, **options).status_code for body in bodies]
        assert statuses == [200] * len(statuses)

    def get_report(self):
        return [worker.get_report() for worker in self.workers][-1]


@pytest.fixture
def gemini():
    with CachingProject() as project:
        yield project


@pytest.fixture
def second_project():
    with CachingProject("second-project-key-0002") as project:
        yield project


@pytest.fixture
def start_cluster(start_worker, gemini):
    def start(config="", *projects, **overrides):
        settings = {"BRIDGE_CONTEXT_CACHE": "auto"} | overrides
        return Cluster([start_worker(config, **settings) for _ in range(2)], gemini, *projects)

    return start


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


def build_questions(count, system_tokens=3000, name="handbook"):
    return [build_conversation(f"q{n}", system_tokens, [], name)[0] for n in range(count)]


def build_two_project_config(second_project):
    url = second_project.url
    return f'[backends.first]\n[backends.second]\nbase_url="{url}"\napi_key_env="SECOND"\n'


def list_cached_flags(project):
    return ["cachedContent" in prompt for prompt in project.prompts]


def test_a_shared_system_prompt_is_cached_once_for_all_workers(
    start_cluster, store_settings, gemini
):
    cluster, questions = start_cluster(), build_questions(8)

    cluster.post_all(questions)

    assert list_cached_flags(gemini) == [False] * 2 + [True] * 6
    assert list(map(list_segments, gemini.prompts)) == list(map(list_segments, questions))
    assert len(gemini.cache_bodies) == 1


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("streamed", [False, True])
def test_the_cache_holds_adapted_tools_and_the_client_sees_its_own_names(
    cluster, gemini, frontend, streamed
):
    name = "read file" if frontend == "gemini" else "1st_tool"
    tools = declare_tools((name, {"type": "object", "properties": {}}))["tools"]

    def call_first_tool(request):
        declared = request.json["tools"][0]["functionDeclarations"][0]["name"]
        return [{"functionCall": {"name": declared, "args": {}}}]

    gemini.model = call_first_tool
    for body in build_conversation("chat", 2000, [100] * 5):
        response = cluster.post(body | {"tools": tools}, frontend, streamed=streamed)
        assert parse_reply(frontend, response).tool_names == [name]

    assert list_cached_flags(gemini)[-1]
    assert gemini.prompts[-1]["tools"] == gemini.prompts[0]["tools"] != tools
    assert cluster.get_report().total.cached_tokens == gemini.quantities["cached"]


def test_usage_reports_the_full_prompt(cluster, gemini):
    cluster.post_all(build_questions(3), frontend="chat")

    usage = cluster.post(build_questions(4)[-1], "chat").json["usage"]

    assert usage["prompt_tokens"] > usage["prompt_tokens_details"]["cached_tokens"] >= 3000


def test_a_growing_chat_replaces_its_cache_and_is_billed_what_google_bills(cluster, gemini):
    key = cluster.workers[0].add("laptop", monthly_budget=50, daily_requests=60)

    cluster.post_all(build_conversation("chat", 1400, [100] * 59), key=key, interval_seconds=30)

    assert len(gemini.cache_bodies) > 3 and len(gemini.resources) == 1
    assert gemini.count_requests("PATCH") > 0
    report = cluster.get_report()
    uncached_input = sum(usage["promptTokenCount"] for usage in gemini.billed)
    bill_without = (1.5 * uncached_input + 7.5 * gemini.quantities["output"]) / 1e6
    assert bill_without > 2 * gemini.get_bill()
    assert report.total.cost == pytest.approx(gemini.get_bill())
    assert report.total.cache_saving_usd == pytest.approx(bill_without - gemini.get_bill())
    [member] = [each for each in report.members if each.name == "laptop"]
    assert member.month_spent == pytest.approx(gemini.get_bill(), abs=1e-6)
    assert (report.total.calls, report.total.errors) == (60, 0)


def test_no_cache_is_created_that_would_exceed_the_budget(cluster, gemini):
    # Two requests cost $0.010, and the cache would cost $0.005 more.
    key = cluster.workers[0].add("laptop", monthly_budget=0.013)

    cluster.post_all(build_questions(2), key=key)

    assert gemini.count_requests("POST") == 0


def test_every_budget_counts_caches_and_refunds_once(start_cluster, gemini):
    cluster = start_cluster(BRIDGE_MONTHLY_BUDGET=100)
    group = cluster.workers[0].add_group("lab", monthly_budget=100)
    key = cluster.workers[0].add("laptop", group=group, monthly_budget=100, daily_requests=100)
    bodies = build_conversation("chat", 3000, [500] * 16)

    cluster.post_all(bodies, key=key)

    report = cluster.get_report()
    [member] = report.members
    assert gemini.count_requests("DELETE") and member.daily_usage.requests == len(bodies)
    spends = [member.month_spent, *(budget.usage.used for budget in report.budgets)]
    assert spends == [pytest.approx(gemini.get_bill(), rel=1e-3)] * 3


def test_a_refund_goes_to_the_group_that_paid_for_the_storage(cluster, gemini):
    worker = cluster.workers[0]
    old_group, new_group = (worker.add_group(name, monthly_budget=100) for name in ("old", "new"))
    key = worker.add("laptop", group=old_group)
    bodies = iter(build_conversation("chat", 3000, [500] * 16))

    def get_old_group_spend():
        budgets = cluster.get_report().budgets
        return next(each.usage.used for each in budgets if each.group.name == "old")

    while not gemini.cache_bodies:
        cluster.post(next(bodies), key=key)
    spend_before_move = get_old_group_spend()
    for each in cluster.workers:
        each.update_member("laptop", key, group=new_group)
    while not gemini.count_requests("DELETE"):
        cluster.post(next(bodies), key=key)

    assert get_old_group_spend() < spend_before_move
    spends = [budget.usage.used for budget in cluster.get_report().budgets]
    assert sum(spends) == pytest.approx(gemini.get_bill(), rel=1e-3)


def test_a_sessions_cost_includes_its_caches(cluster, gemini):
    worker, bodies = cluster.workers[0], build_conversation("chat", 3000, [500] * 16)
    headers = {"x-goog-api-key": ADMIN_KEY, "X-Session-Id": "run"}
    for body in bodies:
        worker.request(
            "POST", f"/v1beta/models/{MODEL}:generateContent", json=body, headers=headers
        )
        worker.service.team.context_cache.wait_for_operations()

    totals = worker.admin("GET", "calls?session=run").json["session"]
    assert gemini.count_requests("DELETE") and totals["requests"] == len(bodies)
    assert totals["cost_usd"] == pytest.approx(worker.get_report().total.cost)


def test_an_interrupted_creation_is_charged(cluster, gemini):
    gemini.reject_cache = lambda body: FakeResponse(disconnect=True)

    cluster.post_all(build_questions(2))

    assert cluster.get_report().total.cost - gemini.get_bill() > 2900 * 1.5 / 1e6


@pytest.mark.parametrize(
    "bodies",
    [
        [build_conversation(f"unique{n}", 3000, [])[0] for n in range(5)],
        [body for n in range(5) for body in build_conversation(f"chat{n}", 3000, [100])],
        build_questions(1) * 2,
        build_questions(5, system_tokens=800),
        build_conversation("large", 30_000, [500] * 20),
    ],
    ids=["unique", "two turns", "one repetition", "too small", "cached implicitly"],
)
def test_nothing_is_cached_where_it_cannot_pay(cluster, gemini, bodies):
    cluster.post_all(bodies)

    assert gemini.count_requests("POST") == 0


@pytest.mark.parametrize(
    "config",
    [
        "[backends.gemini]\nfree = true",
        "[backends.gemini]\ncontext_cache = 'off'",
        "[backends.gemini.prices.'*']\ninput = 1\noutput = 1",
        "[backends.gemini.prices.'*']\ninput=1\noutput=1\ncached_input=0\ncache_storage=900",
    ],
)
def test_the_backends_setting_and_prices_decide(start_cluster, gemini, config):
    start_cluster(config).post_all(build_questions(6))

    assert gemini.count_requests("POST") == 0


def test_caches_that_do_not_pay_stop_further_ones(cluster, gemini):
    cluster.post_all(body for n in range(20) for body in build_conversation(n, 3000, [50, 50]))

    assert 0 < len(gemini.cache_bodies) <= 4


@pytest.mark.parametrize("has_implicit_cache", [True, False])
def test_a_conversation_that_grows_large_tries_implicit_caching(
    cluster, gemini, has_implicit_cache
):
    gemini.min_implicit_tokens = 17_000 if has_implicit_cache else 10**9

    cluster.post_all(build_conversation("agent", 7000, [1000] * 23))

    flags = list_cached_flags(gemini)
    assert all(flags[3:12]) and not flags[13]
    assert flags[-8:] == [not has_implicit_cache] * 8


@pytest.mark.parametrize(
    "error",
    [None, build_error(400, "Cache content 1 is expired."), build_error(403, "Denied.")],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_rejected_cache_is_replaced_by_the_full_prompt_at_once(cluster, gemini, error, streamed):
    questions = build_questions(9)
    cluster.post_all(questions[:3])
    gemini.resources.clear()
    gemini.script.extend([error] if error else [])
    started = cluster.clock.now()

    cluster.post_all(questions[3:], streamed=streamed, interval_seconds=0)

    assert cluster.clock.now() - started < 0.5  # The shortest backoff.
    assert gemini.count_requests("POST", "ontent") == len(questions) + 1 + 2
    assert list_cached_flags(gemini)[3] is False and list_cached_flags(gemini)[-1] is True


def test_an_invalid_request_gets_its_own_error_and_the_cache_remains(cluster, gemini):
    questions = build_questions(4)
    cluster.post_all(questions[:2])

    response = cluster.post(questions[2] | {"generationConfig": {"presencePenalty": 1}})

    assert response.status_code == 400 and "Penalty is not enabled" in response.text
    cluster.post_all(questions[3:])
    assert list_cached_flags(gemini)[-1]


@pytest.mark.parametrize(
    "error",
    [
        build_error(429, "TotalCachedContentStorageTokensPerModelFreeTier limit=0"),
        build_error(403, "Permission denied."),
        build_error(501, "Explicit cache is not supported for this model."),
    ],
)
def test_a_tier_without_caches_is_discovered_once(cluster, gemini, error):
    gemini.reject_cache = lambda body: error
    key = cluster.workers[0].add("laptop")

    cluster.post_all(build_questions(6), interval_seconds=100)
    cluster.post_all(build_questions(6, name="other"), key=key, interval_seconds=100)

    assert gemini.count_requests("POST") == 1


def test_the_minimum_size_is_discovered_once(cluster, gemini):
    gemini.min_cache_tokens = 4096

    cluster.post_all(build_conversation("chat", 1500, [300] * 14), interval_seconds=70)

    assert gemini.count_requests("POST") == len(gemini.cache_bodies) + 1 > 1


def test_an_upstream_that_rejects_a_final_model_turn_gets_other_boundaries(cluster, gemini):
    error = build_error(400, "Requests ending with a model turn are not supported.")
    gemini.reject_cache = lambda body: body["contents"][-1]["role"] == "model" and error

    cluster.post_all(build_conversation("chat", 1500, [300] * 9), interval_seconds=70)

    assert gemini.count_requests("POST") == len(gemini.cache_bodies) + 1 > 1


def test_a_slow_creation_delays_no_request_and_is_not_repeated(cluster, gemini):
    release = threading.Event()
    gemini.reject_cache = lambda body: not release.wait(30)

    statuses = [
        cluster.workers[index % 2].generate(model=MODEL, body=body).status_code
        for index, body in enumerate(build_questions(6))
    ]

    assert statuses == [200] * 6 and not gemini.cache_bodies
    release.set()
    cluster.post_all(build_questions(3))
    assert gemini.count_requests("POST") == 1 and list_cached_flags(gemini)[-1]


def test_a_cache_is_private_to_its_member_and_the_store_has_no_prompt(cluster, gemini):
    worker, questions = cluster.workers[0], build_questions(3)
    key = worker.add("laptop")
    cluster.post_all(questions)
    [name] = gemini.resources

    cluster.post_all(questions[:1], key=key)

    assert list_cached_flags(gemini)[-2:] == [True, False]
    for each in (key, ADMIN_KEY):
        headers = {"x-goog-api-key": each}
        assert worker.request("GET", "/v1beta/cachedContents", headers=headers).json == {}
    stolen = {"contents": questions[0]["contents"], "cachedContent": name}
    assert cluster.post(stolen, key=key).status_code == 403
    assert not re.search("box | box", str(worker.store.dump_records()))


def test_a_failing_store_fails_no_request(cluster, gemini, monkeypatch):
    cluster.post_all(build_questions(3))

    def raise_store_error(*arguments):
        raise StoreError("The store is down.")

    for worker in cluster.workers:
        monkeypatch.setattr(worker.store, "read", raise_store_error)
        monkeypatch.setattr(worker.store, "update", raise_store_error)
        assert worker.generate(model=MODEL, body=build_questions(1)[0]).status_code == 200

    assert list_cached_flags(gemini)[2:] == [True, False, False]


def test_an_exhausted_project_sends_the_full_prompt_elsewhere(
    start_cluster, gemini, second_project
):
    config, questions = build_two_project_config(second_project), build_questions(4)
    cluster = start_cluster(config, second_project, SECOND=second_project.key)
    cluster.post_all(questions[:3])
    gemini.script.append(build_quota_error("GenerateRequestsPerDayPerModel", 3, 9000, MODEL))

    cluster.post_all(questions[3:])

    assert "cachedContent" in gemini.received[-1].json
    assert second_project.received[0].json == questions[3]


@pytest.mark.parametrize("frontend", ["gemini", "messages"])
def test_a_conversation_is_cached_in_its_vertex_location(start_cluster, vertex, frontend):
    cluster = start_cluster(vertex.build_config(), vertex, **vertex.environment)
    bodies = build_conversation("chat", 2000, [100] * 5)
    vertex.get_fault = lambda location: location == "eu" and build_error(503)
    cluster.post_all(bodies[:1], frontend=frontend)
    vertex.get_fault = lambda location: None

    cluster.post_all(bodies[1:4], frontend=frontend)

    [(location, identifier)] = vertex.caches
    remainder = vertex.received[-1].json
    assert remainder["cachedContent"].endswith(f"/europe-west4/cachedContents/{identifier}")
    assert vertex.received[-2].json["contents"] + remainder["contents"] == bodies[3]["contents"]
    vertex.caches.clear()
    cluster.post_all(bodies[4:5], frontend=frontend)
    assert bodies[4]["contents"] in [each.json["contents"] for each in vertex.received[-2:]]
    assert location == "europe-west4" and not vertex.rejections


def test_the_page_the_usage_and_the_metrics_show_the_saving(cluster, gemini):
    cluster.post_all(build_questions(10))
    worker, total = cluster.workers[0], cluster.get_report().total

    assert total.cache_saving_usd > 0.02 and 0.7 < total.cached_share < 0.8
    page = worker.get_page(path="/costs").text
    assert f"Cached input</dt><dd>{total.cached_share:.0%}" in page
    assert f"Net saving from caches</dt><dd>${total.cache_saving_usd:.3f}" in page
    [row] = worker.admin("GET", "usage?days=1").json["usage"]
    assert row["cached_share"] == total.cached_share
    assert row["cache_saving_usd"] == total.cache_saving_usd
    samples = {sample.name: sample.value for sample in worker.get_samples()}
    assert samples["gemini_bridge_cached_input_ratio"] == total.cached_share
    assert samples["gemini_bridge_cache_saving_usd"] == total.cache_saving_usd


@pytest.mark.parametrize(("mode", "has_hint"), [(None, True), ("auto", False)])
def test_the_page_suggests_the_feature_for_much_uncached_input(
    start_worker, gemini, mode, has_hint
):
    worker = start_worker(BRIDGE_CONTEXT_CACHE=mode)
    worker.generate(model=MODEL, body=build_questions(1)[0])
    assert "BRIDGE_CONTEXT_CACHE" not in worker.get_page(path="/costs").text

    gemini.reasoning_tokens[gemini.signature] = 10**6
    part = {"text": "Hi", "thoughtSignature": gemini.signature}
    worker.generate(model=MODEL, body={"contents": [{"role": "user", "parts": [part]}]})

    assert ("BRIDGE_CONTEXT_CACHE=auto" in worker.get_page(path="/costs").text) == has_hint


def mutate_conversation(rng, body):
    """Return the next request after `body`: mostly a longer one, and sometimes an edited one."""
    body, seed = copy.deepcopy(body), rng.random()
    contents = body["contents"]
    match rng.choices(["grow", "edit", "rewind", "system", "tools", "repeat"], [24, *[1] * 5])[0]:
        case "grow":
            contents += [
                build_turn(role, rng.choice((20, 400)), seed) for role in ("model", "user")
            ]
        case "edit":
            rng.choice(contents)["parts"][0]["text"] += "!"
        case "rewind":
            del contents[rng.randrange(0, len(contents), 2) + 1 :]
        case "system":
            body["systemInstruction"]["parts"][0]["text"] += "!"
        case "tools":
            body["tools"] = declare_tools((f"tool_{rng.randrange(2)}", {"type": "object"}))["tools"]
            body["toolConfig"] = {"functionCallingConfig": {"mode": rng.choice(("AUTO", "NONE"))}}
    return body | {"generationConfig": {"seed": rng.randrange(1000)}}


@pytest.mark.parametrize("seed", range(2))
def test_cache_and_remainder_equal_the_request(start_cluster, gemini, second_project, seed):
    rng, projects = random.Random(seed), (gemini, second_project)
    route = '[[routes]]\nmatch = "*"\nto = ["first", "second"]\nfallback = "first/gemini-3.5-flash"'
    config = build_two_project_config(second_project) + route
    cluster = start_cluster(config, second_project, SECOND=second_project.key)
    keys = [ADMIN_KEY, cluster.workers[0].add("laptop", monthly_budget=100)]
    bodies = [build_conversation(f"chat{n % 2}", 1500, [], "shared")[0] for n in range(4)]
    owners, hit_count = {}, 0
    faults = [build_error(code) for code in (500, 503)] + [build_error(503)] * 5

    for _ in range(150):
        index = rng.randrange(len(bodies))
        bodies[index] = body = mutate_conversation(rng, bodies[index])
        project, key = rng.choice(projects), keys[index // 3]
        if rng.random() < 0.04:
            project.resources.clear()
        if rng.random() < 0.06:
            for each in rng.choice(([project], projects)):
                each.script.extend(faults[rng.randrange(len(faults)) :][:4])
        cluster.request_count = rng.randrange(2)
        interval_seconds = rng.choices((1, 20, 400), (30, 10, 1))[0]
        response = cluster.post(
            body, key=key, streamed=rng.random() < 0.5, interval_seconds=interval_seconds
        )

        assert response.status_code == 200, response.text
        [seen] = [each.prompts.pop() for each in projects if each.prompts]
        if name := seen.pop("cachedContent", None):
            hit_count += 1
            assert owners[name] == key
        assert seen == body
        for each in projects:
            each.script.clear()
            owners = dict.fromkeys(each.cache_bodies, key) | owners

    assert hit_count > 30 and len(owners) > 5
    assert gemini.count_requests("POST", "gemini-3.5-flash") > 0


@pytest.mark.parametrize(
    ("config", "mode", "message"),
    [
        ("", "on", "BRIDGE_CONTEXT_CACHE is 'on'"),
        ("[backends.gemini]\ncontext_cache = 'yes'", None, "`context_cache` is 'yes'"),
        ("[backends.a]\nkind = 'openai'\ncontext_cache = 'auto'", None, "only for the kinds"),
    ],
)
def test_an_invalid_setting_is_named(start_worker, config, mode, message):
    with pytest.raises(ConfigError, match=message):
        start_worker(config, BRIDGE_CONTEXT_CACHE=mode)


def test_json_that_cannot_be_split_is_relayed_unchanged(cluster, gemini):
    [body] = build_questions(1)
    variants = [body | {"contents": body["contents"][0]}, body | {"continuationToken": "abc"}]

    for variant in variants * 4:
        cluster.post_all([variant])
        assert gemini.received[-1].body == json.dumps(variant).encode()


def test_a_rejected_key_is_still_recognised(cluster, gemini):
    cluster.post_all(build_questions(3))
    gemini.script.extend([build_key_error("key")] * 2)

    assert "UPSTREAM_KEY_REJECTED" in cluster.post(build_questions(1)[0]).text
