"""The OpenAI frontend, with the real `openai` SDK through gunicorn."""

import base64
import json
import math

import openai
import pydantic
import pytest

from tests.support.bridge import MODEL, wait_until
from tests.support.clocks import FastClock
from tests.support.gemini import FakeGemini, build_error, build_response, encode_frame, list_turns
from tests.support.upstream import FakeResponse

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}},
}


@pytest.fixture(scope="module")
def servers(start_shared_bridge):
    with FakeGemini() as upstream:
        bridge = start_shared_bridge(upstream)
        yield bridge, upstream, bridge.create_openai_client()


def create_completion(client, messages=HI, **options):
    return client.chat.completions.create(model=MODEL, messages=messages, **options)


def collect_stream(client, messages=HI, **options):
    """Return the completion that the SDK assembles from a stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in create_completion(client, messages, stream=True, stream_options=usage, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


parametrize_streamed = pytest.mark.parametrize("complete_chat", [create_completion, collect_stream])


def answer_with_weather_calls(request):
    results = [
        part["functionResponse"]
        for part in list_turns(request.json)[-1][1][:2]
        if "functionResponse" in part
    ]
    if results:
        return " and ".join(result["response"]["output"] for result in results)
    return [{"functionCall": {"name": "weather", "args": {"city": c}}} for c in ("Oslo", "Lima")]


@parametrize_streamed
def test_answers_with_usage(client, upstream, complete_chat):
    completion = complete_chat(client)
    choice, usage, billed = completion.choices[0], completion.usage, upstream.billed[-1]
    assert (choice.message.content, choice.finish_reason) == ("Hello from Gemini.", "stop")
    assert usage.prompt_tokens == billed["promptTokenCount"]
    assert usage.completion_tokens == billed["candidatesTokenCount"] + 3
    assert usage.completion_tokens_details.reasoning_tokens == 3
    assert usage.total_tokens == billed["totalTokenCount"]
    assert upstream.received[0].json == {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}


def test_streams_increments_and_closes_the_upstream_connection(client, upstream):
    upstream.script.append(FakeResponse(chunks=[encode_frame(build_response("First", None)), 30]))
    with create_completion(client, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "First"
    assert upstream.received[0].dropped.wait(10)


def test_usage_chunk_is_sent_only_on_request(client):
    assert all(chunk.choices for chunk in create_completion(client, stream=True))


@parametrize_streamed
@pytest.mark.parametrize("drops_signatures", [False, True])
def test_tool_loop_keeps_the_real_signature(client, upstream, complete_chat, drops_signatures):
    upstream.model = answer_with_weather_calls
    choice = complete_chat(client, tools=[WEATHER]).choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
    replay = choice.message.model_dump(exclude_none=True)
    if drops_signatures:
        del replay["tool_calls"][0]["extra_content"]
    results = [
        {"role": "tool", "tool_call_id": calls[1].id, "content": "warm"},
        {"role": "tool", "tool_call_id": calls[0].id, "content": "cold"},
    ]
    final = complete_chat(client, [*HI, replay, *results], tools=[WEATHER]).choices[0]
    assert final.message.content == "cold and warm"
    assert list_turns(upstream.received[-1].json)[1][1][0]["thoughtSignature"] == upstream.signature


def test_tool_call_unknown_to_the_bridge_is_accepted(client, upstream):
    upstream.model = answer_with_weather_calls
    call = {"id": "x", "type": "function", "function": {"name": "weather", "arguments": ""}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "x", "content": "wet"},
    ]
    assert create_completion(client, HI + history).choices[0].message.content == "wet"


@parametrize_streamed
def test_parallel_tool_calls_can_be_disabled(client, upstream, complete_chat):
    upstream.model = answer_with_weather_calls
    completion = complete_chat(client, tools=[WEATHER], parallel_tool_calls=False)
    assert len(completion.choices[0].message.tool_calls) == 1


def test_image_schema_and_effort_are_translated(client, upstream):
    class Animal(pydantic.BaseModel):
        legs: int

    upstream.model = lambda request: [{"text": "Hmm", "thought": True}, {"text": '{"legs": 4}'}]
    data = base64.b64encode(b"\x89PNG\xfb\xff").decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    completion = client.chat.completions.parse(
        model=MODEL,
        messages=[{"role": "user", "content": [image]}],
        response_format=Animal,
        reasoning_effort="low",
    )
    assert completion.choices[0].message.parsed == Animal(legs=4)
    assert completion.choices[0].message.reasoning_content == "Hmm"
    sent = upstream.received[0].json
    assert sent["contents"][0]["parts"] == [{"inlineData": {"mimeType": "image/png", "data": data}}]
    assert sent["generationConfig"]["thinkingConfig"] == {"thinkingLevel": "LOW"}
    assert sent["generationConfig"]["responseJsonSchema"]["required"] == ["legs"]


def test_errors_have_openais_shape(client, upstream):
    with pytest.raises(openai.AuthenticationError) as caught:
        create_completion(client.with_options(api_key="wrong"))
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.BadRequestError) as caught:
        create_completion(client, logit_bias={"50256": -100})
    assert (caught.value.param, caught.value.type) == ("logit_bias", "invalid_request_error")
    assert not upstream.received
    with pytest.raises(openai.NotFoundError, match="unheard-of is not found"):
        client.chat.completions.create(model="unheard-of", messages=HI, stream=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "raised", "code"),
    [
        ({"promptFeedback": {"blockReason": "SAFETY"}}, openai.BadRequestError, "content_filter"),
        (
            build_response([], "MALFORMED_FUNCTION_CALL"),
            openai.InternalServerError,
            "malformed_function_call",
        ),
    ],
)
def test_a_failure_under_a_200_is_an_error(client, upstream, stream, reply, raised, code):
    upstream.script.append(
        FakeResponse(chunks=[encode_frame(reply)]) if stream else FakeResponse(reply)
    )
    with pytest.raises(raised) as caught:
        create_completion(client, stream=stream)
    assert caught.value.code == code


@pytest.mark.parametrize("rest", [[], [json.dumps(build_error(500, "It broke.").body).encode()]])
def test_a_stream_that_fails_after_output_raises(client, upstream, rest):
    upstream.script.append(FakeResponse(chunks=[encode_frame(build_response("Half", None)), *rest]))
    stream = create_completion(client, stream=True)
    assert next(stream).choices[0].delta.content == "Half"
    with pytest.raises(openai.APIError, match="It broke" if rest else "stopped before"):
        next(stream)


def test_keep_alives_and_errors_after_them(start_bridge, gemini):
    bridge = start_bridge(clock=FastClock(100), BRIDGE_FIRST_BYTE_SECONDS=0.1)
    client = bridge.create_openai_client()
    # The backoff after each 503 exceeds BRIDGE_FIRST_BYTE_SECONDS.
    overload, rejection = build_error(503), build_error(400, "Too late.")

    gemini.script += [overload, FakeResponse(build_response("Slow"))]
    raw = client.chat.completions.with_raw_response.create(model=MODEL, messages=HI)
    assert raw.text.startswith("\n")
    assert raw.parse().choices[0].message.content == "Slow"

    gemini.script += [overload, FakeResponse(chunks=[encode_frame(build_response("Slow"))])]
    assert collect_stream(client).choices[0].message.content == "Slow"

    gemini.script += [overload, rejection]
    stream = create_completion(client, stream=True)
    with pytest.raises(openai.APIError, match="Too late"):
        list(stream)

    gemini.script += [overload, rejection]
    with pytest.raises(openai.APIConnectionError):
        create_completion(client)


def test_frontend_is_rate_limited(start_bridge, gemini):
    bridge = start_bridge(BRIDGE_RPM=1, BRIDGE_MAX_WAIT=1)
    create_completion(bridge.create_openai_client())
    with pytest.raises(openai.RateLimitError) as caught:
        create_completion(bridge.create_openai_client())
    assert int(caught.value.response.headers["Retry-After"]) > 1
    assert len(gemini.received) == 1
    wait_until(lambda: "429" in bridge.log)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_keep_their_order_across_batches(client, upstream, encoding):
    texts = ["x" * size for size in range(1, 251)]
    answer = client.embeddings.create(
        model="gemini-embedding-001", input=texts, encoding_format=encoding
    )
    shortest = answer.data[0].embedding[0]
    assert [(each.index, each.embedding) for each in answer.data] == [
        (index, [shortest + index, 0.5]) for index in range(250)
    ]
    assert [len(each.json["requests"]) for each in upstream.received] == [100, 100, 50]


def test_shortened_embeddings_have_unit_length(client, upstream):
    answer = client.embeddings.create(model="gemini-embedding-001", input="a", dimensions=2)
    assert upstream.received[0].json["requests"][0]["outputDimensionality"] == 2
    assert math.hypot(*answer.data[0].embedding) == pytest.approx(1)


@pytest.mark.parametrize("texts", [[[1, 2]], [1, 2], [], "", ["a"] * 2049])
def test_unusable_embedding_input_is_rejected(client, texts):
    with pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(model="gemini-embedding-001", input=texts)
    assert caught.value.param == "input"


def test_missing_embeddings_are_an_error(client, upstream):
    upstream.script.append(FakeResponse({"embeddings": [{"values": [1]}]}))
    with pytest.raises(openai.InternalServerError, match="one embedding for each"):
        client.embeddings.create(model="gemini-embedding-001", input=["a", "b"])


def test_a_prompt_over_the_context_has_the_code_that_agents_compact_on(client, upstream):
    upstream.context_limit = 100
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="length is 100 tokens") as caught:
            create_completion(client, [{"role": "user", "content": "word " * 200}], stream=stream)
        assert caught.value.code == "context_length_exceeded"


def test_unsupported_hints_are_omitted(client, upstream):
    create_completion(client, frequency_penalty=0.3, verbosity="low", reasoning_effort="xhigh")
    config = upstream.received[0].json["generationConfig"]
    assert config == {"thinkingConfig": {"thinkingLevel": "HIGH"}}


def test_googles_own_path_is_served(servers, client):
    google_path_client = client.with_options(base_url=f"{servers[0].url}/v1beta/openai/")
    assert collect_stream(google_path_client).choices[0].message.content == "Hello from Gemini."
    assert (
        google_path_client.embeddings.create(model="gemini-embedding-001", input="a")
        .data[0]
        .embedding
    )
    assert MODEL in [model.id for model in google_path_client.models.list()]
    assert google_path_client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.AuthenticationError) as caught:
        create_completion(google_path_client.with_options(api_key="wrong"))
    assert caught.value.code == "invalid_api_key"
