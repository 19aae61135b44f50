"""The Anthropic frontend, with the real `anthropic` SDK through gunicorn."""

import json

import anthropic
import pydantic
import pytest
import requests
from anthropic.types import Message, ModelInfo

from tests.support.bridge import (
    ADMIN_KEY,
    MODEL,
    read_aborted_body,
    wait_until,
)
from tests.support.clocks import FastClock
from tests.support.gemini import (
    MODELS,
    RPD_ID,
    TPM_ID,
    FakeGemini,
    build_error,
    build_quota_error,
    build_response,
    encode_frame,
)
from tests.support.upstream import FakeResponse

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {}}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
parametrize_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["unary", "streamed"])


@pytest.fixture(scope="module")
def servers(start_shared_bridge):
    with FakeGemini() as upstream:
        bridge = start_shared_bridge(upstream, clock=FastClock(20), BRIDGE_MAX_WAIT=400)
        yield bridge, upstream, create_sdk_client(bridge)


def create_sdk_client(bridge, key=ADMIN_KEY):
    return anthropic.Anthropic(base_url=bridge.url, api_key=key, max_retries=0)


def create_message(client, streamed=False, messages=HI, model=MODEL, **options):
    options |= {"model": model, "messages": messages, "max_tokens": 10000}
    if streamed:
        with client.messages.stream(**options) as stream:
            message = stream.get_final_message()
    else:
        message = client.messages.create(**options)
    Message.model_validate(message.model_dump())  # The SDK does not validate responses.
    return message


def post_message(bridge, headers=None, **fields):
    body = {"model": MODEL, "messages": HI, "max_tokens": 100} | fields
    headers = {"x-api-key": ADMIN_KEY} | (headers or {})
    return requests.post(f"{bridge.url}/v1/messages", json=body, headers=headers, stream=True)


def script_reply(upstream, streamed, document):
    upstream.script.append(
        FakeResponse(chunks=[encode_frame(document)]) if streamed else FakeResponse(document)
    )


def build_weather_call(city, **more):
    return {"functionCall": {"name": "weather", "args": {"city": city}, **more}}


@parametrize_streamed
def test_reply_has_the_requested_model_name_and_cached_tokens_counted_once(
    client, upstream, streamed
):
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 7}
    parts = [{"text": "Grüß "}, {"text": '"dich"\n', "thoughtSignature": "c2lnbmVk"}]
    document = build_response(parts, usage=usage | {"thoughtsTokenCount": 5})
    script_reply(upstream, streamed, document | {"modelVersion": "gemini-3.5-flash-001"})

    message = create_message(client, streamed)

    assert [(block.type, block.text) for block in message.content] == [("text", 'Grüß "dich"\n')]
    assert (message.model, message.stop_reason) == (MODEL, "end_turn")
    used = message.usage
    assert (used.input_tokens, used.cache_read_input_tokens, used.output_tokens) == (40, 60, 12)


@parametrize_streamed
def test_parallel_tool_calls_are_replayed_as_one_turn_with_the_real_signature(
    client, upstream, streamed
):
    thought = {"text": "Two cities.", "thought": True}
    upstream.model = lambda _: [thought, build_weather_call("Oslo"), build_weather_call("Lima")]
    options = {"tools": [WEATHER], "thinking": {"type": "enabled", "budget_tokens": 31999}}

    first = create_message(client, streamed, **options)

    thinking, oslo, lima = first.content
    assert (thinking.thinking, first.stop_reason) == ("Two cities.", "tool_use")
    assert (oslo.input, lima.input) == ({"city": "Oslo"}, {"city": "Lima"})

    results = [
        {"type": "tool_result", "tool_use_id": lima.id, "content": "down", "is_error": True},
        {"type": "tool_result", "tool_use_id": oslo.id, "content": "snow"},
    ]
    history = [*HI, first.to_param(), {"role": "user", "content": results}]
    create_message(client, streamed, history, **options)

    _, calls, answers = upstream.received[-1].json["contents"]
    assert [part.get("thoughtSignature") for part in calls["parts"]] == [upstream.signature, None]
    reported = [part["functionResponse"]["response"] for part in answers["parts"]]
    assert reported == [{"output": "snow"}, {"error": "down"}]


def test_tool_call_never_repeats_an_id_of_its_conversation(client, upstream):
    upstream.model = lambda _: [
        build_weather_call(city, id="0usajhl5") for city in ("Oslo", "Lima")
    ]
    history, ids = list(HI), []
    for _ in range(2):
        message = create_message(client, messages=history, tools=[WEATHER])
        new = [block.id for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each} for each in new]
        history += [message.to_param(), {"role": "user", "content": results}]
        ids += new

    assert ids[0] == "0usajhl5"
    assert len(set(ids)) == 4


def test_makes_one_tool_call_when_parallel_calls_are_disabled(client, upstream):
    upstream.model = lambda _: [build_weather_call("Oslo"), build_weather_call("Lima")]
    choice = {"type": "any", "disable_parallel_tool_use": True}

    message = create_message(client, tools=[WEATHER], tool_choice=choice)

    assert [block.input for block in message.content[1:]] == [{"city": "Oslo"}]
    assert upstream.received[0].json["toolConfig"] == {"functionCallingConfig": {"mode": "ANY"}}


def test_parses_structured_output(client, upstream):
    class City(pydantic.BaseModel):
        name: str

    upstream.model = lambda _: '{"name": "Oslo"}'

    parsed = client.messages.parse(model=MODEL, messages=HI, max_tokens=99, output_format=City)

    assert parsed.parsed_output == City(name="Oslo")
    assert upstream.received[0].json["generationConfig"]["responseJsonSchema"]["required"] == [
        "name"
    ]


@parametrize_streamed
def test_web_search_gives_pages_and_citations_that_can_be_sent_back(client, upstream, streamed):
    document = build_response("It snows.")
    document["candidates"][0]["groundingMetadata"] = {
        "webSearchQueries": ["oslo weather"],
        "groundingChunks": [{"web": {"uri": "https://example.com/oslo", "title": "Oslo"}}],
        "groundingSupports": [{"segment": {"text": "It snows."}, "groundingChunkIndices": [0]}],
    }
    script_reply(upstream, streamed, document)

    message = create_message(client, streamed, tools=[SEARCH])

    assert upstream.received[0].json["tools"] == [{"googleSearch": {}}]
    blocks = {block.type: block for block in message.content}
    assert blocks["server_tool_use"].input == {"query": "oslo weather"}
    (page,), (citation,) = blocks["web_search_tool_result"].content, blocks["text"].citations
    assert (page.title, page.url, citation.url) == ("Oslo", *["https://example.com/oslo"] * 2)
    assert message.usage.server_tool_use.web_search_requests == 1

    create_message(client, messages=[*HI, message.to_param(), *HI])
    assert b"https://example.com/oslo" in upstream.received[-1].body


@parametrize_streamed
@pytest.mark.parametrize(
    ("provided", "reported"), [("MAX_TOKENS", "max_tokens"), ("SAFETY", "refusal")]
)
def test_reports_the_stop_reason_of_an_incomplete_reply(
    client, upstream, streamed, provided, reported
):
    script_reply(upstream, streamed, build_response([], provided))

    message = create_message(client, streamed)

    assert (message.stop_reason, message.content) == (reported, [])


@parametrize_streamed
def test_an_image_in_the_reply_is_an_error_and_not_an_empty_answer(client, upstream, streamed):
    upstream.model = lambda _: [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]

    with pytest.raises(anthropic.BadRequestError, match="answered with image/png"):
        create_message(client, streamed)


def test_truncated_stream_raises_and_has_finished_no_block(servers, client, upstream):
    half = [encode_frame(build_response([{"text": "Half "}, build_weather_call("Oslo")], None))]
    upstream.script.extend([FakeResponse(chunks=half)] * 2)

    with pytest.raises(anthropic.APIStatusError, match="stopped before the answer"):
        create_message(client, streamed=True)

    received = read_aborted_body(post_message(servers[0], stream=True))
    assert b"Half " in received
    assert not any(mark in received for mark in (b"block_stop", b"tool_use", b"message_stop"))


def test_pings_start_only_near_the_clients_timeout(servers, client, upstream):
    def respond_slowly(request):
        answer = upstream.build_default_response(request)
        answer.delay = 1.5
        return answer

    upstream.script.extend([respond_slowly] * 3)

    assert post_message(servers[0], stream=True).text.startswith("event: message_start")
    short_timeout = {"X-Stainless-Timeout": "2"}
    assert post_message(servers[0], short_timeout, stream=True).text.startswith("event: ping")
    assert (
        create_message(client, True, extra_headers=short_timeout).content[0].text
        == "Hello from Gemini."
    )


@parametrize_streamed
def test_long_prompt_is_rejected_with_the_message_that_triggers_compaction(
    client, upstream, streamed
):
    upstream.context_limit = 10

    with pytest.raises(anthropic.BadRequestError) as raised:
        create_message(client, streamed)

    tokens = upstream.count_prompt_tokens(upstream.received[0])
    message = raised.value.body["error"]["message"]
    assert message.startswith(f"prompt is too long: {tokens} tokens > 10 maximum")


def test_prompt_over_the_minute_token_limit_is_also_too_long(client, upstream):
    upstream.script.append(build_quota_error(TPM_ID, 1000, 30, "gemini-small"))

    with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 1000 maximum"):
        create_message(
            client, messages=[{"role": "user", "content": "word " * 4000}], model="gemini-small"
        )


def test_permanent_error_has_a_no_retry_header(servers, client, upstream):
    upstream.script.append(build_quota_error(RPD_ID, 20, 30, "gemini-spent"))
    with pytest.raises(anthropic.RateLimitError) as exhausted:
        create_message(client, model="gemini-spent")
    with pytest.raises(anthropic.AuthenticationError) as unknown:
        create_message(create_sdk_client(servers[0], "wrong"))
    with pytest.raises(anthropic.BadRequestError, match=r"no route.*claude-\*") as unrouted:
        create_message(client, model="claude-haiku-5-5")
    upstream.script.extend([build_error(500)] * 20)
    with pytest.raises(anthropic.InternalServerError) as retried:
        create_message(client, model="gemini-broken")

    failures = [each.value for each in (exhausted, unknown, unrouted, retried)]
    assert [each.response.headers["X-Should-Retry"] for each in failures] == ["false"] * 4
    assert [each.body["error"]["type"] for each in failures] == [
        *("rate_limit_error", "authentication_error", "invalid_request_error", "api_error")
    ]


def test_long_retry_delay_is_capped_to_what_claude_code_obeys(start_bridge):
    client = create_sdk_client(start_bridge(BRIDGE_MIN_INTERVAL=200, BRIDGE_MAX_WAIT=1))
    create_message(client)

    with pytest.raises(anthropic.RateLimitError) as raised:
        create_message(client)

    headers = raised.value.response.headers
    assert (headers["Retry-After"], headers.get("X-Should-Retry")) == ("60", None)


def test_overload_is_retryable_and_a_rejected_upstream_key_is_not(start_bridge, gemini):
    client = create_sdk_client(start_bridge(clock=FastClock(100), BRIDGE_MAX_WAIT=30))
    gemini.script.extend([build_error(503)] * 100)
    with pytest.raises(anthropic.APIStatusError) as overloaded:
        create_message(client)
    gemini.script.clear()
    gemini.key = "replaced"
    with pytest.raises(anthropic.APIStatusError, match="upstream key") as rejected:
        create_message(client, model="gemini-flash-latest")

    assert overloaded.value.body["error"]["type"] == "overloaded_error"
    assert "X-Should-Retry" not in overloaded.value.response.headers
    assert rejected.value.response.headers["X-Should-Retry"] == "false"


def test_counting_tokens_consumes_none_of_a_members_daily_limit(servers, upstream):
    added = servers[0].run_command("keys", "add", "laptop", "--daily-requests", "1")
    client = create_sdk_client(servers[0], added.stdout.strip())

    for _ in range(3):
        client.messages.count_tokens(model=MODEL, messages=HI)

    assert create_message(client).stop_reason == "end_turn"
    with pytest.raises(anthropic.RateLimitError):
        create_message(client)


def test_counts_tokens_without_the_upstream(servers, client, upstream):
    long = [{"role": "user", "content": "word " * 4000}]

    counted = client.messages.count_tokens(model=MODEL, messages=long).input_tokens
    with_tools = client.messages.count_tokens(model=MODEL, messages=long, tools=[WEATHER])

    assert counted == pytest.approx(5000, rel=0.05)
    assert with_tools.input_tokens > counted
    assert upstream.received == []
    wait_until(lambda: f"action=countTokens model={MODEL} " in servers[0].log)


def test_lists_models_page_by_page(client):
    models = list(client.models.list(limit=3))

    assert [ModelInfo.model_validate(each.model_dump()).id for each in models] == MODELS
    before = client.models.list(limit=1, before_id=MODELS[2])
    assert ([each.id for each in before.data], before.has_more) == ([MODELS[1]], True)
    assert client.models.retrieve(MODEL).max_input_tokens == 1048576
    with pytest.raises(anthropic.NotFoundError) as raised:
        client.models.retrieve("nothing")
    assert raised.value.body["error"]["type"] == "not_found_error"


def test_bearer_token_overrides_the_users_own_anthropic_key(servers, upstream):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}", "x-api-key": "for-anthropic"}

    assert json.loads(post_message(servers[0], headers).content)["stop_reason"] == "end_turn"


def test_answers_claude_codes_probes_without_a_key(servers):
    assert requests.head(f"{servers[0].url}/api/hello").status_code == 200
    assert requests.head(f"{servers[0].url}/").status_code in (200, 401)
