"""What each vendor's replies report beyond text tokens, and its cost in US dollars."""

import contextlib
import json

import pytest

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import Interrupted
from gemini_bridge.formats.gemini.batches import Output, sum_usage
from gemini_bridge.formats.gemini.replies import ReplyReader
from gemini_bridge.formats.interactions.reply import parse_interaction, relay_stream
from tests.support.bridge import HELLO, MODEL
from tests.support.gemini import build_response, encode_frame
from tests.support.recordings import get_recording_path, load_exchanges
from tests.support.upstream import FakeResponse, Upstream
from tests.team.test_costs import PRO, build_usage, get_usage_rows

STREAM = "streamGenerateContent?alt=sse"
TEXT = {"text": "a"}
FUNCTION_CALL = {"functionCall": {"name": "f", "args": {}}}
SEARCH_METADATA = {"webSearchQueries": ["x"], "searchEntryPoint": {}}
MAPS_METADATA = {"webSearchQueries": ["x", "y"], "groundingChunks": [{"maps": {}}]}
# At the rates of MODEL: 200 x 1.50 + 500 x 9, then 18,000 x 1.50, then $14 for a thousand.
USAGE = build_usage(200, 500, toolUsePromptTokenCount=18_000)
BASE_COST, TOOL_TOKEN_COST, QUERY_FEE = 0.0048, 0.027, 0.014


def build_tool_call(tool_type, *queries):
    return {"toolCall": {"toolType": tool_type, "id": "1", "args": {"queries": queries}}}


def build_reply(parts, finish="STOP", usage=USAGE, **candidate_fields):
    reply = build_response(parts, finish, usage)
    reply["candidates"][0] |= candidate_fields
    return reply


def get_cost(worker):
    [row] = get_usage_rows(worker)
    return row["cost_usd"]


@pytest.mark.parametrize("transport", ["unary", "stream", "batch"])
@pytest.mark.parametrize(
    ("parts", "metadata", "query_count", "bills_tool_tokens"),
    [
        ([TEXT], SEARCH_METADATA, 1, False),
        ([TEXT], {"searchEntryPoint": {}}, 1, False),
        ([TEXT], {"imageSearchQueries": ["x", "y"], "searchEntryPoint": {}}, 2, False),
        ([TEXT], SEARCH_METADATA | {"imageSearchQueries": ["x"]}, 2, False),
        ([build_tool_call("GOOGLE_SEARCH_WEB", "x", "y"), FUNCTION_CALL], None, 2, False),
        ([build_tool_call("GOOGLE_SEARCH_WEB", "x"), TEXT], SEARCH_METADATA, 1, False),
        ([build_tool_call("GOOGLE_SEARCH_WEB", "x", "y") | TEXT], None, 2, False),
        ([build_tool_call("GOOGLE_SEARCH_IMAGE"), TEXT], None, 1, False),
        ([TEXT], MAPS_METADATA, 2, True),
        ([build_tool_call("GOOGLE_MAPS", "x", "y"), TEXT], MAPS_METADATA, 2, True),
        ([build_tool_call("GOOGLE_MAPS", "y"), TEXT], MAPS_METADATA | SEARCH_METADATA, 2, True),
        # The tool-use tokens of Search cannot be separated from those of another tool.
        ([build_tool_call("URL_CONTEXT"), TEXT], SEARCH_METADATA, 1, True),
        ([{"executableCode": {"code": "1"}}, TEXT], SEARCH_METADATA, 1, True),
        ([TEXT], SEARCH_METADATA | {"groundingChunks": [{"retrievedContext": {}}]}, 1, True),
        ([TEXT], {"groundingChunks": [{"web": {}}]}, 0, True),
        ([TEXT], {}, 0, True),
        ([{"toolCall": {"toolType": 7}}, TEXT], {"webSearchQueries": 7}, 0, True),
    ],
)
def test_queries_and_tool_tokens_are_counted(
    transport, parts, metadata, query_count, bills_tool_tokens
):
    fields = {} if metadata is None else {"groundingMetadata": metadata}
    reader = ReplyReader(Attempt())
    if transport == "unary":
        reader.read_unary(json.dumps(build_reply(parts, **fields)).encode())
    elif transport == "stream":
        replies = [build_reply([part], None) for part in parts] + [build_reply([], **fields)]
        list(reader.relay_stream(map(encode_frame, replies)))
    else:
        line = json.dumps({"response": build_reply(parts, **fields)}).encode() + b"\n"
        reader.attempt.reported, *_ = sum_usage(Output(), [line])
    usage = reader.attempt.reported
    assert usage.searches + usage.maps_queries == query_count
    assert usage.unbilled_tool_prompt == (0 if bills_tool_tokens else 18_000)


@pytest.mark.parametrize(
    ("model", "fields", "usage", "expected"),
    [
        (MODEL, {"groundingMetadata": SEARCH_METADATA}, USAGE, 0.0188),
        (
            MODEL,
            {"groundingMetadata": SEARCH_METADATA, "urlContextMetadata": {}},
            USAGE,
            BASE_COST + TOOL_TOKEN_COST + QUERY_FEE,
        ),
        (MODEL, {"groundingMetadata": MAPS_METADATA}, build_usage(1000), 0.0015 + 2 * QUERY_FEE),
        # 1,000 x 0.30 + 1 prompt at $25 for a thousand
        ("gemini-2.5-flash", {"groundingMetadata": MAPS_METADATA}, build_usage(1000), 0.0253),
        # 190,000 x 2: the retrieved tokens do not select the long-context rate either.
        (
            PRO,
            {"groundingMetadata": SEARCH_METADATA},
            USAGE | build_usage(190_000),
            0.38 + QUERY_FEE,
        ),
    ],
)
def test_grounded_reply_is_priced(worker, gemini, model, fields, usage, expected):
    gemini.script.append(FakeResponse(build_reply([TEXT], usage=usage, **fields)))
    worker.generate(model=model)
    assert get_cost(worker) == pytest.approx(expected)


@pytest.mark.parametrize(
    "finish_reason", ["upstream disconnects", "client disconnects", "complete"]
)
@pytest.mark.parametrize(
    ("request_fields", "estimated_queries"),
    [
        ({"tools": [{"googleSearch": {}}]}, 1),
        ({"tools": [{"google_maps": {}}]}, 1),
        # A search would have appeared as a `toolCall` part.
        (
            {
                "tools": [{"googleSearch": {}}],
                "toolConfig": {"includeServerSideToolInvocations": True},
            },
            0,
        ),
        ({}, 0),
    ],
)
def test_a_truncated_stream_counts_one_unreported_query(
    worker, gemini, finish_reason, request_fields, estimated_queries
):
    chunks = [encode_frame(build_reply([TEXT], None, build_usage(1000)))]
    if finish_reason == "complete":
        chunks.append(encode_frame(build_reply([TEXT], usage=build_usage(1000))))
        estimated_queries = 0
    elif finish_reason == "client disconnects":
        chunks.append(30.0)
    gemini.script.append(FakeResponse(chunks=chunks))
    reply = worker.generate(action=STREAM, body=HELLO | request_fields, buffered=False)
    with contextlib.closing(reply):
        if finish_reason == "client disconnects":
            next(reply.response)
        else:
            list(reply.response)
    assert get_cost(worker) == pytest.approx(0.0015 + estimated_queries * QUERY_FEE)


def test_an_interaction_counts_the_queries_of_its_own_steps():
    def build_step(step_type, *queries, **fields):
        return {"type": step_type, "arguments": {"queries": queries}, **fields}

    def get_usage(steps, **usage):
        interaction = {"steps": steps, "usage": {"total_tool_use_tokens": 50, **usage}}
        result = parse_interaction(json.dumps(interaction).encode()).reported_usage
        return result.searches, result.maps_queries, result.unbilled_tool_prompt

    history = [build_step("google_search_call", "earlier"), {"type": "user_input"}]
    search = build_step("google_search_call", "x", "y")
    image_search = build_step("google_search_call", "x", search_type="image_search")
    assert get_usage([*history, search, image_search, build_step("function_call")]) == (3, 0, 50)
    assert get_usage([search, build_step("url_context_call")]) == (2, 0, 0)
    assert get_usage([build_step("google_maps_call", "x")]) == (0, 1, 0)
    tool_counts = [{"type": "google_search", "count": 5}, {"type": "google_maps", "count": 4}]
    assert get_usage([search], grounding_tool_count=tool_counts)[:2] == (5, 4)


def test_a_truncated_interaction_counts_one_unreported_query():
    attempt, request_body = Attempt(), b'{"tools": [{"type": "google_search"}]}'
    chunks = [encode_frame({"delta": {"type": "text", "text": "a"}})]
    with pytest.raises(Interrupted):
        list(relay_stream(chunks, attempt, buffer_start=False, request_body=request_body))
    assert attempt.reported.searches == 1


def test_recorded_replies_have_the_expected_query_counts():
    events = (
        get_recording_path("interactions/vercel-ai/google-search.chunks.txt")
        .read_text()
        .splitlines()
    )
    list(
        relay_stream(
            [encode_frame(json.loads(event)) for event in events],
            attempt := Attempt(),
            buffer_start=False,
        )
    )
    assert (attempt.reported.searches, attempt.reported.unbilled_tool_prompt) == (4, 198)

    maps_reply = get_recording_path(
        "gemini-edge/unary-success-google-maps-grounding.json"
    ).read_bytes()
    ReplyReader(attempt).read_unary(maps_reply)
    assert (attempt.reported.searches, attempt.reported.maps_queries) == (0, 1)

    unbilled_counts = []
    for exchange in load_exchanges("gemini.jsonl"):
        if "toolUsePromptTokenCount" in exchange["body"] and not exchange["stream"]:
            ReplyReader(attempt).read_unary(exchange["body"].encode())
            has_search_tool = "googleSearch" in json.dumps(exchange["request"])
            assert attempt.reported.searches == has_search_tool
            unbilled_counts.append(attempt.reported.unbilled_tool_prompt)
    assert list(filter(None, unbilled_counts)) == [119, 286, 86]


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("model", "input_details", "output_details", "service_tier", "expected"),
    [
        # 10,000 x 5 + 1,000 x 30
        ("gpt-5.6-sol", {}, {}, "default", 0.08),
        ("gpt-5.6-sol", {}, {}, "fast", 0.16),
        # 2,000 x 5 + 8,000 x 6.25 + 1,000 x 30
        ("gpt-5.6-sol", {"cache_write_tokens": 8000}, {}, None, 0.09),
        # 6,000 x 2.50 + 4,000 x 32 + 500 x 10 + 500 x 64
        ("gpt-audio", {"audio_tokens": 4000}, {"audio_tokens": 500}, None, 0.18),
    ],
)
def test_openai_token_classes_and_tiers(
    start_worker, api, model, input_details, output_details, service_tier, expected
):
    if api == "chat":
        body = {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]}
        input_name, output_name = "prompt_tokens", "completion_tokens"
    else:
        message = {"type": "message", "content": [{"type": "output_text", "text": "a"}]}
        body = {"status": "completed", "output": [message]}
        input_name, output_name = "input_tokens", "output_tokens"
    usage = {input_name: 10_000, f"{input_name}_details": input_details}
    usage |= {output_name: 1000, f"{output_name}_details": output_details}
    with contextlib.closing(Upstream()) as upstream:
        upstream.script.append(FakeResponse(body | {"usage": usage, "service_tier": service_tier}))
        worker = start_worker(
            f'[backends.other]\nkind = "openai"\nbase_url = "{upstream.url}/v1"\n'
            f'options.api = "{api}"\n[[routes]]\nmatch = "gpt-*"\nto = "other"'
        )
        assert worker.generate(model=model).status_code == 200
    assert get_cost(worker) == pytest.approx(expected)
