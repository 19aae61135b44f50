import json

import pytest

from gemini_bridge import GeminiInterface
from gemini_bridge.resources.jobs import POLL_INTERVAL_SECONDS
from gemini_bridge.store import StoreError
from gemini_bridge.team.usage.limits import read_daily_usage
from tests.support.bridge import MODEL
from tests.support.full_project import TOKENS, build_interaction_error, encode_event
from tests.support.gemini import KEY
from tests.support.project import GOOGLE
from tests.support.recordings import get_recording_path
from tests.support.upstream import FakeResponse

CREATED = encode_event("interaction.created", interaction={"id": "v1_A", "status": "in_progress"})
TEXT = encode_event("step.delta", index=0, delta={"type": "text", "text": "Half an answer. " * 10})
LIMIT = (
    "Rate limit exceeded for model M (limit: 20 requests per day on Free Tier). Please retry in 9s."
)


def list_posts(*projects):
    return [seen for project in projects for seen in project.received if seen.method == "POST"]


def test_every_recording_is_relayed_intact_and_its_usage_counted(team, laptop, east):
    directory = get_recording_path("interactions")
    files = [
        *directory.glob("vercel-ai/*.json"),
        *directory.glob("*/*.txt"),
        *directory.glob("*/*.sse"),
    ]
    files = [path for path in files if "LICENSE" not in path.name]
    assert len(files) == 18
    for path in files:
        data, request = path.read_bytes(), {"model": MODEL, "input": "Hi"}
        if path.suffix == ".txt":
            named = [(json.loads(line)["event_type"].encode(), line) for line in data.splitlines()]
            data = b"".join(b"event: %b\ndata: %b\n\n" % pair for pair in named)
        request = json.dumps(request | {"stream": path.suffix != ".json"}).encode()
        if path.suffix == ".sse":
            request = path.with_name(path.name.replace("response.sse", "request.json")).read_bytes()
        east.script.append(FakeResponse(chunks=[data[n : n + 97] for n in range(0, len(data), 97)]))
        reply = laptop.request("POST", "/v1beta/interactions", on="east", data=request)
        assert (reply.data, east.received[-1].body) == (data, request), path.name
        total = data.rpartition(b'"total_tokens":')[2].partition(b",")[0]
        assert team.records[-1].usage.total == int(total), path.name


@pytest.mark.parametrize("stream", [False, True])
def test_interaction_belongs_to_its_member_and_stays_in_its_project(
    team, laptop, job, west, stream
):
    laptop.create_interaction("west", stream=stream)
    (identifier,) = west.interactions
    sent, path = len(west.received), f"interactions/{identifier}"
    for other in (job, team.admin):
        for rejected in (
            *(other.get(path), other.get(f"{path}?stream=true"), other.delete(path)),
            *(
                other.post(f"{path}/cancel"),
                other.create_interaction(previous_interaction_id=identifier),
            ),
        ):
            assert (rejected.status_code, rejected.json["error"]["code"]) == (404, "not_found")
    assert len(west.received) == sent
    assert (
        laptop.create_interaction(previous_interaction_id=identifier).json["status"] == "completed"
    )
    assert laptop.get(f"{path}?key=secret").json["id"] == identifier
    assert not west.received[-1].query
    assert team.count_tokens("laptop") == 2 * TOKENS


def test_resource_name_is_found_in_any_field(laptop, job, east):
    names = {
        "FILE": laptop.upload_file("east")["uri"],
        "CACHE": laptop.create_cache(on="east").json["name"],
        "STORE": laptop.post("fileSearchStores", "east").json["name"],
        "TURN": laptop.create_interaction("east").json["id"],
    }
    sent, image = len(east.received), '{"type": "image", "uri": "FILE"}'
    for fields in (
        f'"input": {image}',
        f'"input": [{{"type": "user_input", "content": [{image}]}}]',
        f'"input": [{{"type": "function_result", "result": [{image}]}}]',
        f'"input": [{{"type": "function_result", "result": {{"items": [{image}]}}}}]',
        f'"input": [{{"type": "some_new_step", "things": [[{image}]]}}]',
        f'"input": {image}, "input": "Hi"',
        '"input": {"type": "image", "\\u0075ri": "FILE"}',
        '"input": {"type": "image", "uri"\n : "FILE", "uri": "gs://a/b"}',
        '"tools": [{"type": "file_search", "file_search_store_names": ["STORE"]}]',
        '"tools": {"fileSearchStoreNames": "STORE"}',
        '"cached_content": "CACHE"',
        '"cachedContent": "CACHE"',
        '"previousInteractionId": "TURN"',
        '"previous_interaction_id": "TURN", "previous_interaction_id": null',
        '"environment": "someone-elses"',
        '"environment": {"type": "remote", "environment_id": "someone-elses"}',
        '"environment": {"env": {"TOKEN": {"credential": "the-projects"}}}',
    ):
        for placeholder, name in names.items():
            fields = fields.replace(placeholder, name)
        body = f'{{"model": "{MODEL}", {fields}}}'
        assert job.request("POST", "/v1/interactions", data=body).status_code in (403, 404), body
    assert job.post("interactions", agent="the-projects-own", input="Hi").status_code == 403
    assert len(east.received) == sent


def test_inline_media_does_not_count_as_text(team):
    small = team.add_member("small", daily_tokens=5000)
    image = {"type": "image", "data": "QUJD" * 50_000}
    assert small.create_interaction(input=[image, image]).status_code == 200
    assert small.create_interaction(input=[{"data": "a word " * 50_000}]).status_code == 429


def test_name_like_text_in_client_data_is_not_a_resource_name(job):
    data = {"uri": "report", "environment_id": "test", "credential": "none"}
    steps = [{"type": "function_call", "arguments": data}, {"type": "function_result"}]
    steps[1]["result"] = data
    tools = [{"type": "function", "name": "open", "parameters": {"properties": data}}]
    citation = {"type": "file_citation", "source": "files/old", "custom_metadata": data}
    steps.append({"type": "model_output", "content": [{"type": "text", "annotations": [citation]}]})
    assert job.create_interaction(input=steps, tools=tools, environment="remote").status_code == 200


def test_generated_resources_belong_to_the_member_and_mentioned_ones_do_not(laptop, job, east):
    video = {"type": "video", "uri": f"{GOOGLE}/v1beta/files/made:download?alt=media"}
    call = {"type": "function_call", "arguments": {"uri": f"{GOOGLE}/v1beta/files/mentioned"}}
    steps = [{"type": "model_output", "content": [video]}, call]
    east.script.append(
        FakeResponse({"status": "completed", "steps": steps, "environment_id": "box"})
    )
    east.contents["files/made"] = b"\x00video"
    laptop.create_interaction("east")
    assert laptop.get("files/made:download?alt=media").data == b"\x00video"
    assert laptop.create_interaction(environment="box").status_code == 200
    assert job.create_interaction(environment="box").status_code == 404
    assert job.get("files/made:download").status_code == 403
    assert laptop.get("files/mentioned").status_code == 403


def test_routes_and_member_limits_apply(make_team, east, west):
    team = make_team('[[routes]]\nmatch = "fast"\nto = ["west/gemini-3.5-flash"]\n')
    one = team.add_member("one", models=("fast",), daily_requests=1)
    assert one.create_interaction().json["error"]["code"] == "permission_denied"
    duplicate_key_body = f'{{"model": "{MODEL}", "model": "fast", "input": "Hi"}}'
    assert one.request("POST", "/v1/interactions", data=duplicate_key_body).status_code == 400
    assert one.create_interaction(model="fast").json["model"] == "gemini-3.5-flash"
    exhausted = one.create_interaction(model="fast")
    assert (exhausted.status_code, exhausted.json["error"]["code"]) == (429, "too_many_requests")
    assert (len(east.received), len(west.received)) == (0, 1)


def test_an_agent_cannot_be_given_a_model_that_its_member_may_not_use(team):
    one = team.add_member("one", models=("antigravity-*", "gemini-*-flash"))
    for model, status in (("gemini-3-pro", 403), ("gemini-3.5-flash", 200)):
        config = {"type": "antigravity", "model": model}
        reply = one.post("interactions", agent="antigravity-1", input="Hi", agent_config=config)
        assert reply.status_code == status


def test_a_full_store_does_not_make_the_sdks_pay_again(team, laptop, east):
    update = team.store.update

    def fail_update(keys, *rest, **options):
        if keys[0].startswith(("owner:environments", "job:")):
            raise StoreError("full")
        update(keys, *rest, **options)

    team.store.update = fail_update
    east.script.append(FakeResponse({"status": "completed", "environment_id": "box"}))
    assert laptop.create_interaction("east").status_code == 200
    assert laptop.create_interaction("east", background=True).status_code == 424
    assert not east.running


def test_googles_error_is_relayed_unchanged(laptop):
    error_body = {"message": "Unknown parameter 'colour'.", "code": "parameter_unknown"}
    assert laptop.create_interaction(colour="red").json == {"error": error_body}


@pytest.mark.parametrize(
    "answer",
    [
        build_interaction_error(429, "too_many_requests", LIMIT),
        FakeResponse(
            encode_event("error", error={"code": "rate_limit_exceeded", "message": LIMIT}), 429
        ),
        FakeResponse(
            chunks=[
                CREATED,
                encode_event("error", error={"code": "quota_exceeded", "message": LIMIT}),
            ]
        ),
    ],
)
def test_limit_in_the_message_text_is_discovered_and_the_other_project_answers(
    laptop, east, west, answer
):
    east.script.append(answer)
    for _ in range(3):
        reply = laptop.create_interaction(stream=True)
        assert reply.data.count(b"event: interaction.created") == 1
    assert laptop.generate_with_files().status_code == 200
    assert (len(east.received), len(west.received)) == (1, 4)


def test_a_history_that_another_project_signed_is_still_answered(laptop):
    tools = [{"type": "function", "name": "weather"}]
    steps = laptop.create_interaction("east", tools=tools, store=False).json["steps"]
    steps.append({"type": "function_result", "call_id": "call_1", "result": "sunny"})
    assert "sunny" in laptop.create_interaction("west", input=steps, tools=tools, store=False).text


def test_possibly_started_background_run_is_not_sent_again(laptop, east, west):
    east.script.append(FakeResponse(disconnect=True))
    assert laptop.create_interaction(background=True).status_code == 424
    assert len(list_posts(east, west)) == 1


@pytest.mark.parametrize("seen_by", ["polls", "stream", "delete", "nobody"])
def test_a_background_run_is_counted_once(team, laptop, east, seen_by):
    path = f"interactions/{laptop.create_interaction('east', background=True).json['id']}"
    assert laptop.get(path).json["status"] == "in_progress"
    assert team.count_tokens("laptop") == 0
    east.finish_jobs()
    if seen_by == "delete":
        laptop.delete(path)
    elif seen_by == "nobody":
        team.clock.sleep(POLL_INTERVAL_SECONDS)
        team.app.service.team.resources.poller.poll_due_jobs()
    else:
        laptop.get(f"{path}?stream={seen_by == 'stream'}".replace("True", "true"))
    assert team.count_tokens("laptop") == TOKENS
    laptop.get(path)
    laptop.get(f"{path}?stream=true&last_event_id=3")
    assert team.count_tokens("laptop") == TOKENS


def test_a_streamed_background_run_is_counted_once_even_if_its_stream_breaks(team, laptop, east):
    laptop.create_interaction("east", background=True, stream=True)
    assert team.count_tokens("laptop") == TOKENS

    def truncate_stream(request):
        return FakeResponse(chunks=east.build_default_response(request).chunks[:3], disconnect=True)

    east.script.append(truncate_stream)
    assert b"event: error" in laptop.create_interaction("east", background=True, stream=True).data
    assert team.count_tokens("laptop") == TOKENS
    for identifier in list(east.interactions):
        laptop.get(f"interactions/{identifier}?stream=true&last_event_id=3")
    assert team.count_tokens("laptop") == 2 * TOKENS


def test_run_counted_by_a_poll_during_its_stream_reserves_nothing_more(team, east):
    member = team.add_member("laptop", daily_tokens=10_000)
    east.script.append(
        lambda request: FakeResponse(
            chunks=east.build_default_response(request).chunks[:3], disconnect=True
        )
    )
    headers = {"x-goog-api-key": member.key, "X-Bridge-Backend": "east"}
    body = {"model": MODEL, "input": "Hi", "background": True, "stream": True}
    with team.app.test_client().post("/v1/interactions", headers=headers, json=body):
        member.get(f"interactions/{min(east.interactions)}")
    exhausted = read_daily_usage(
        team.store, [team.member_repository.get_member("laptop")], team.clock.now()
    )["laptop"]
    assert (exhausted.requests, exhausted.tokens) == (1, TOKENS)


def test_scripts_download_follows_a_redirect_and_raises_if_truncated(east):
    east.contents["files/made"] = b"results"
    with GeminiInterface(MODEL, KEY, base_url=east.url) as interface:
        assert interface.client.files.download(file="files/made") == b"results"
        east.script.append(FakeResponse(chunks=[b"res"], disconnect=True))
        with pytest.raises(Exception, match="broke"):
            interface.client.files.download(file="files/made")


@pytest.mark.filterwarnings("ignore")
def test_scripts_client_is_gated_counted_and_notified_of_a_late_failure(east):
    records = []
    limits = {"rpd": 3, "max_wait": 0, "min_request_interval": 0}
    with GeminiInterface(MODEL, KEY, base_url=east.url, **limits) as interface:
        interface.engine.contexts.listeners.append(records.append)
        interactions = interface.client.interactions
        first = interactions.create(model=MODEL, input="Hi", system_instruction="Be brief.")
        assert list(interactions.get(first.id, stream=True))[-1].interaction.id == first.id
        events = interactions.create(model=MODEL, input="Hi", stream=True)
        assert list(events)[-1].event_type == "interaction.completed"
        assert sum(record.usage.total for record in records) == 2 * TOKENS

        east.script.append(FakeResponse(chunks=[CREATED, TEXT]))
        with pytest.raises(Exception, match=r"Connection|stopped before"):
            list(interactions.create(model=MODEL, input="Hi", stream=True))
        with pytest.raises(Exception, match="429"):
            interface.client.models.generate_content(model=MODEL, contents="Hi")
    assert len(list_posts(east)) == 3
