import pytest

from tests.support.bridge import MODEL
from tests.support.frontends import FRONTENDS, parse_reply, post_to_frontend
from tests.support.gemini import HELLO, build_error


@pytest.fixture
def key(worker):
    return worker.add("job", service_tier="flex")


def test_flex_key_sets_the_tier_from_every_frontend(worker, gemini, key):
    for frontend in FRONTENDS:
        for streamed in (False, True):
            response = post_to_frontend(worker, frontend, streamed=streamed, key=key)
            assert parse_reply(frontend, response).text == "Hello from Gemini."
            assert gemini.received[-1].json["serviceTier"] == "flex"


def test_flex_key_overrides_the_tier_of_the_request_and_pays_half(worker, gemini, key):
    gemini.count_prompt_tokens = lambda request: 1000
    worker.generate(key, body=HELLO | {"service_tier": "priority"})
    assert gemini.received[-1].json == HELLO | {"serviceTier": "flex"}
    worker.generate()
    worker.service.team.usage.flush()
    costs = {row["member"]: row["cost_usd"] for row in worker.admin("GET", "usage").json["usage"]}
    assert costs["job"] == pytest.approx(costs["admin"] / 2, rel=0.01)


def test_shed_request_is_retried_in_the_flex_tier_without_a_fallback(start_worker, gemini):
    worker = start_worker(
        '[[routes]]\nmatch = "*"\nto = ["gemini"]\nfallback = "gemini/gemini-3.8-flash"'
    )
    gemini.script += [build_error(503), build_error(429, "Resource has been exhausted.")] * 3
    assert worker.generate(worker.add("job", service_tier="flex")).status_code == 200
    assert len(gemini.received) == 7
    assert {(each.path, each.json["serviceTier"]) for each in gemini.received} == {
        (gemini.received[0].path, "flex")
    }


def test_counts_and_embeddings_have_no_tier(worker, gemini, key):
    worker.generate(key, action="countTokens")
    worker.generate(key, "gemini-embedding-001", "embedContent", {"content": HELLO["contents"][0]})
    assert [b"flex" in each.body for each in gemini.received] == [False, False]


def test_flex_key_sets_the_tier_of_an_interaction(worker, gemini, key):
    body, headers = {"model": MODEL, "input": "Hi"}, {"x-goog-api-key": key}
    worker.request("POST", "/v1beta/interactions", json=body, headers=headers)
    assert gemini.received[-1].json == body | {"service_tier": "flex"}


def test_an_interactions_tier_is_sent_to_vertex_in_a_header(start_worker, vertex):
    worker = start_worker(vertex.build_config(), **vertex.environment)
    body = {"model": MODEL, "input": "Hi"}
    for key, fields in (
        (worker.add("job", service_tier="flex"), {}),
        (worker.add("laptop"), {"service_tier": "flex"}),
    ):
        headers = {"x-goog-api-key": key}
        worker.request("POST", "/v1beta/interactions", json=body | fields, headers=headers)
        sent = vertex.received.pop()
        assert (sent.json, sent.headers.get("X-Vertex-AI-LLM-Shared-Request-Type")) == (
            body,
            "flex",
        )


def test_flex_key_sets_the_tier_on_vertex(start_worker, vertex):
    worker = start_worker(vertex.build_config(), **vertex.environment)
    assert worker.generate(worker.add("job", service_tier="flex")).status_code == 200
    assert vertex.billed[-1]["trafficType"] == "ON_DEMAND_FLEX"
