"""Caches and batch jobs under a monthly budget."""

import re

import pytest

from gemini_bridge.resources.batch_input import BatchInput, BatchInputReader
from gemini_bridge.team.usage import rollups
from gemini_bridge.team.usage.balances import get_member_key, read_balances
from gemini_bridge.team.usage.limits import read_monthly_spend
from tests.resources.test_batches import build_jsonl, parametrize_input_mode, submit_batch
from tests.support.bridge import MODEL
from tests.support.full_project import encode_event, encode_interaction_events
from tests.support.gemini import HELLO
from tests.support.upstream import FakeResponse

SHORT = HELLO | {"generationConfig": {"maxOutputTokens": 500}}


def test_multiple_jobs_cannot_exceed_a_budget(team, east):
    # Each job of 4 prompts reserves about half of 4 x 500 x $9 a million.
    member = team.add_member("laptop", monthly_budget=0.015)
    name = submit_batch(member, *[SHORT] * 4).json["name"]
    assert "monthly budget" in submit_batch(member, *[SHORT] * 4).text
    east.finish_jobs()
    member.get(name)
    assert submit_batch(member, *[SHORT] * 4).status_code == 200


def test_cache_that_exceeds_the_budget_is_not_created(team, east):
    member = team.add_member("laptop", monthly_budget=0.01)
    rejection = member.create_cache(contents=[{"parts": [{"text": "word " * 8000}]}])
    assert (rejection.status_code, "would cost about $0.025" in rejection.text) == (429, True)
    assert not east.received


@pytest.mark.parametrize("kind", ["background run", "batch of one"])
def test_multiple_small_jobs_cannot_exceed_a_budget(team, kind):
    member = team.add_member("laptop", monthly_budget=0.02)
    for _ in range(12):
        last = (
            submit_batch(member, SHORT)
            if kind == "batch of one"
            else member.create_interaction(background=True)
        )
    assert (last.status_code, "monthly budget" in last.text) == (429, True)


def test_an_interactions_image_is_priced_as_an_image(team, east):
    member = team.add_member("laptop", monthly_budget=1)
    usage = {"total_input_tokens": 1, "total_output_tokens": 1000}
    usage["output_tokens_by_modality"] = [{"modality": "image", "tokens": 1000}]
    east.script.append(FakeResponse({"status": "completed", "usage": usage}))
    member.create_interaction("east", model="gemini-3-pro-image-preview")
    month_spend = read_monthly_spend(
        team.store, [team.member_repository.get_member("laptop")], team.clock.now()
    )
    assert month_spend["laptop"] == pytest.approx(0.12, abs=0.001)


def get_spend(team):
    """Return the member's spend as its budget counts it, which must equal its usage."""
    team.app.service.team.usage.flush()
    team.app.service.team.reservations.balances.flush()
    now, member = team.clock.now(), team.member_repository.get_member("laptop")
    [balance] = read_balances(team.store, [get_member_key(member)], now)
    spend = balance.used.nanodollars / 1e9
    assert spend == pytest.approx(
        rollups.read_month_by_member(team.store, now)["laptop"].cost, abs=1e-8
    )
    return spend


def test_a_caches_storage_must_fit_and_is_charged_extended_and_refunded(team, east):
    member = team.add_member("laptop", monthly_budget=3)
    contents, east.cache_tokens = [{"parts": [{"text": "word " * 400_000}]}], 500_000
    rejection = member.create_cache(contents=contents, ttl=f"{365 * 86400}s", on="east")
    assert (rejection.status_code, "about $4,38" in rejection.text) == (429, True)
    assert not east.received

    # $0.75 to create, and $0.50 an hour.
    name = member.create_cache(contents=contents, on="east").json["name"]
    assert get_spend(team) == pytest.approx(1.25)

    def set_ttl(hours):
        return member.request("PATCH", f"/v1beta/{name}", json={"ttl": f"{hours * 3600}s"})

    assert (set_ttl(5).status_code, set_ttl(4).status_code) == (429, 200)
    assert get_spend(team) == pytest.approx(2.75)
    team.clock.sleep(1800)
    member.delete(name)
    assert get_spend(team) == pytest.approx(1.0)
    metrics = team.admin.request("GET", "/metrics").text
    counters = re.findall(r"\n\w+_(cost|refunded)_usd_total.* (\S+)", metrics)
    assert counters == [("cost", "2.75"), ("refunded", "1.75")]


@pytest.mark.parametrize("lifetime", [{"ttl": "1y"}, {"ttl": 5}, {"expireTime": "soon"}])
def test_caches_ttl_must_be_parsable(laptop, lifetime):
    rejection = laptop.create_cache(**lifetime)
    assert (rejection.status_code, f"`{min(lifetime)}` must be" in rejection.text) == (400, True)


@parametrize_input_mode
def test_a_batchs_files_are_measured_before_it_is_accepted(team, east, input_mode):
    member = team.add_member("laptop", monthly_budget=1)
    request = member.build_prompt(member.upload_file("east")["uri"])
    request["generationConfig"] = {"maxOutputTokens": 10}
    east.count_prompt_tokens = lambda _: 180_000  # $0.135 for each use.
    assert submit_batch(member, *[request] * 8, input_mode=input_mode).status_code == 429
    assert submit_batch(member, *[request] * 7, input_mode=input_mode).status_code == 200


def test_an_output_limit_is_read_from_a_line_that_spans_two_chunks():
    line = build_jsonl(HELLO | {"generationConfig": {"maxOutputTokens": 4321, "candidateCount": 2}})
    for index in range(len(line)):
        reader = BatchInputReader(BatchInput(), list)
        reader.read(line[:index])
        reader.read(line[index:])
        assert reader.finish_reading().bounds.output_tokens == 8642


def test_a_failed_batch_releases_its_requests(team, east):
    member = team.add_member("laptop", daily_requests=1000)
    name = submit_batch(member, *[HELLO] * 1000).json["name"]
    rejection = member.generate(HELLO)
    assert (rejection.status_code, "Batch jobs" in rejection.text) == (429, True)
    east.resources[name]["metadata"]["state"] = "BATCH_STATE_FAILED"
    member.get(name)
    assert submit_batch(member, *[HELLO] * 1000).status_code == 200


def test_a_finished_batch_counts_its_answers_as_requests(team, east):
    member = team.add_member("laptop", daily_requests=5)
    name = submit_batch(member, *[HELLO] * 4).json["name"]
    east.finish_jobs()
    member.get(name)
    assert [member.generate(HELLO).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("final_status", ["completed", "in_progress"])
def test_an_interrupted_interaction_stream_is_counted_once(team, east, final_status):
    member = team.add_member("laptop", monthly_budget=5)
    step = {"type": "model_output", "content": [{"type": "text", "text": "Hello"}]}
    interaction = east.interactions["v1_a"] = {
        "id": "v1_a",
        "status": final_status,
        "steps": [step],
    }
    interaction["usage"] = {"total_input_tokens": 200_000, "total_output_tokens": 8000}
    east.script.append(
        FakeResponse(chunks=[b"".join(encode_interaction_events(interaction)[:3]), 30.0])
    )
    body = {"model": MODEL, "input": "Hi", "stream": True}
    headers = {"x-goog-api-key": member.key, "X-Bridge-Backend": "east"}
    team.app.test_client().post("/v1beta/interactions", json=body, headers=headers).close()

    for _ in range(2):
        team.app.service.team.resources.poller.poll_due_jobs()
        member.get("interactions/v1_a")
        team.clock.sleep(1000)
    # An unfinished stream counts the estimates of its prompt and of the output that arrived.
    assert team.count_tokens("laptop") == (208_000 if final_status == "completed" else 16)
    assert get_spend(team) > 0


@pytest.mark.parametrize("settled_by", ["creation", "stream", "resumed stream", "timeout"])
def test_a_streamed_interactions_searches_are_charged(team, east, settled_by):
    member = team.add_member("laptop", monthly_budget=5)
    search = {"type": "google_search_call", "arguments": {"queries": ["x", "y"]}}
    usage = {"total_input_tokens": 1}
    interaction = {"id": "v1_a", "status": "completed", "steps": [search], "usage": usage}
    east.interactions["v1_a"] = interaction
    created, *_, completed, done = encode_interaction_events(interaction | {"steps": []})
    events = [created, encode_event("step.start", index=0, step=search), completed, done]

    east.script.append(FakeResponse(chunks=events if settled_by == "creation" else events[:2]))
    member.create_interaction("east", stream=True, background=settled_by != "timeout")
    if settled_by == "timeout":
        east.interactions["v1_a"] = {"id": "v1_a", "status": "in_progress"}
        team.clock.sleep(1000)
        team.app.service.team.resources.poller.poll_due_jobs()
    elif settled_by != "creation":
        east.script.append(FakeResponse(chunks=events if settled_by == "stream" else events[2:]))
        member.get("interactions/v1_a?stream=true")

    assert get_spend(team) == pytest.approx(2 * 0.014, abs=0.001)


@pytest.mark.parametrize("agent", ["deep-research-preview-04-2026", "antigravity-preview-05-2026"])
def test_an_agent_without_a_price_is_rejected_under_a_budget(team, east, west, agent):
    member = team.add_member("laptop", monthly_budget=5)
    rejection = member.post("interactions", agent=agent, input="Why?", background=True)
    assert (rejection.status_code, "no price" in rejection.text) == (403, True)
    assert not east.received and not west.received


def test_a_jobs_reservation_is_released_by_any_worker(make_team, east):
    first, second = make_team(), make_team()
    member = first.add_member("laptop", monthly_budget=0.5, daily_tokens=10**7, daily_requests=500)
    # Half of 100 x 500 x $12 a million, and a little for the prompts.
    name = submit_batch(member, *[SHORT] * 100, model="gemini-3.1-pro-preview").json["name"]
    rejection = submit_batch(
        second.rebind_user(member), *[SHORT] * 100, model="gemini-3.1-pro-preview"
    )
    assert "Batch jobs or background runs in progress" in rejection.text
    east.finish_jobs()
    second.rebind_user(member).get(name)
    assert get_spend(second) == 0.025
    assert submit_batch(member, *[SHORT] * 100, model="gemini-3.1-pro-preview").status_code == 200
