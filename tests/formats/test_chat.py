"""The Chat Completions translation, which the OpenAI frontend and the library share."""

import json
import random

import pytest
from google.genai import types
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.formats import sse
from gemini_bridge.formats.chat.frontend.completion import Completion
from gemini_bridge.formats.chat.frontend.request import build_gemini_request, read_chat
from gemini_bridge.formats.gemini.for_frontends.tool_calls import SignatureCache, ToolCallTracker
from gemini_bridge.formats.gemini.model_profiles import adapt_to_model
from gemini_bridge.formats.gemini.signatures import PLACEHOLDER
from tests.support.gemini import KEY, build_response
from tests.support.recordings import load_exchanges
from tests.support.translation import parse_checked_body
from tests.support.upstream import RecordedRequest

HI = {"role": "user", "content": "Hi"}


def create_tracker():
    return ToolCallTracker(SignatureCache(), "laptop")


def parse_request(**fields):
    return read_chat(json.dumps({"model": "gemini-3.5-flash", "messages": [HI]} | fields).encode())


def translate_request(*messages, calls=None, **fields):
    request = parse_request(**({"messages": messages} if messages else {}), **fields)
    return parse_checked_body(build_gemini_request(request, calls or create_tracker()))


def build_completion(reply, calls=None, **fields):
    completion = Completion(parse_request(**fields), calls or create_tracker(), "id", 0)
    return ChatCompletion.model_validate_json(
        completion.translate_unary(json.dumps(reply).encode())
    )


def build_tool_call_message(*ids, arguments="{}"):
    function = {"name": "look", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id in ids]}


def build_tool_message(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def list_function_responses(turn):
    return [part["functionResponse"]["response"] for part in turn["parts"]]


def assert_gemini_accepts(gemini, body):
    config = body.get("generationConfig", {})
    types.GenerationConfig.model_validate_json(json.dumps(config))
    other_fields = {k: v for k, v in body.items() if k not in ("contents", "generationConfig")}
    types.GenerateContentConfig.model_validate_json(json.dumps(other_fields))
    for turn in body["contents"]:
        types.Content.model_validate_json(json.dumps(turn))
    path = "/v1beta/models/gemini-3.5-flash:generateContent"
    sent = adapt_to_model("gemini-3.5-flash", json.dumps(body).encode())
    answer = gemini.build_default_response(
        RecordedRequest("POST", path, {"x-goog-api-key": KEY}, sent, 0)
    )
    assert answer.status == 200, answer.body


@pytest.mark.filterwarnings("error::UserWarning")  # The SDK only warns of an unknown enum value.
def test_every_recorded_request_is_translated_or_rejected_by_name(gemini):
    recorded, rejected = load_exchanges("openai-chat.jsonl"), []
    for request in (exchange["request"] for exchange in recorded):
        try:
            body = build_gemini_request(
                read_chat(json.dumps(request).encode()), create_tracker()
            ).body
        except BadParameter as error:
            rejected.append(error.parameter)
            assert error.parameter.partition("[")[0] in request
        else:
            assert_gemini_accepts(gemini, json.loads(body))
    vendor_fields = {
        *("clear_thinking", "models", "moderation", "preset", "provider", "reasoning", "thinking"),
        *("reasoning_format", "search_settings", "transforms", "web_search_options", "tools[0]"),
    }
    assert set(rejected) <= vendor_fields
    print(f"{len(recorded) - len(rejected)} translated, {len(rejected)} refused")


def test_every_recorded_gemini_reply_becomes_a_completion_or_an_error():
    checked = 0
    for exchange in load_exchanges("gemini.jsonl"):
        if exchange["status"] != 200 or "enerateContent" not in exchange["path"]:
            continue
        body = exchange["body"].encode()
        completion = Completion(parse_request(stream=exchange["stream"]), create_tracker(), "id", 0)
        try:
            if exchange["stream"]:
                for payload in sse.parse_payloads(completion.translate_frames(body)):
                    ChatCompletionChunk.model_validate_json(payload)
            else:
                usage = ChatCompletion.model_validate_json(completion.translate_unary(body)).usage
                assert usage.total_tokens == json.loads(body)["usageMetadata"]["totalTokenCount"]
            checked += 1
        except ApiError as error:
            assert error.reasons, error
    assert checked > 100


@pytest.mark.parametrize("seed", range(4))
def test_any_history_becomes_valid_and_loses_no_text(gemini, seed):
    rng = random.Random(seed)
    for _ in range(100):
        messages, texts = [HI], []
        for number in range(rng.randrange(10)):
            text, ids = f"<{number}>", rng.choices(["a", "b", "c", None], k=rng.randint(1, 3))
            role = rng.choice(["user", "assistant", "system", None])
            options = [
                {"role": role},
                build_tool_call_message(*ids),
                build_tool_message(ids[0], None),
                build_tool_message(ids[0], None),
            ]
            content = rng.choice([text, text, [{"type": "text", "text": text}], "", None])
            messages.append(rng.choice(options) | {"content": content})
            texts += [text] * bool(content)
        body = translate_request(*messages)
        assert_gemini_accepts(gemini, body)
        assert [json.dumps(body).count(text) for text in texts] == [1] * len(texts)
        assert body == translate_request(*messages)


def test_results_are_paired_by_id_in_one_turn():
    turns = translate_request(
        HI,
        build_tool_call_message("a", "b", "c"),
        build_tool_message("c", ""),
        HI,
        build_tool_message("a", "A"),
    )["contents"]
    first, missing, empty = list_function_responses(turns[2])
    assert (first, list(missing), empty) == ({"output": "A"}, ["error"], {"output": ""})
    assert turns[3]["parts"] == [{"text": "Hi"}]


def test_tool_calls_always_follow_a_user_turn():
    turns = translate_request(
        {"role": "assistant", "content": "Looking."}, build_tool_call_message("a")
    )["contents"]
    assert [turn["role"] for turn in turns] == ["user", "model", "user"]
    assert [next(iter(part)) for part in turns[1]["parts"]] == ["text", "functionCall"]


def test_tool_calls_without_ids_are_paired_in_order():
    turns = translate_request(
        HI,
        build_tool_call_message(None, None),
        build_tool_message(None, "1"),
        build_tool_message(None, "2"),
    )["contents"]
    assert len({part["functionCall"]["id"] for part in turns[1]["parts"]}) == 2
    assert list_function_responses(turns[2]) == [{"output": "1"}, {"output": "2"}]


@pytest.mark.parametrize("content", ['{"$ref":"#/a"}', {"$ref": "#/a"}])
def test_a_result_with_a_ref_stays_text(content):
    turns = translate_request(HI, build_tool_call_message("a"), build_tool_message("a", content))[
        "contents"
    ]
    assert list_function_responses(turns[2]) == [{"output": '{"$ref":"#/a"}'}]


def test_an_image_in_a_result_arrives_as_an_image():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,+/+/"}}
    turns = translate_request(
        HI,
        build_tool_call_message("a", "b"),
        build_tool_message("a", [image]),
        build_tool_message("b", [1]),
    )["contents"]
    assert list_function_responses(turns[2]) == [{"output": ""}, {"output": "[1]"}]
    assert turns[3]["parts"][1] == {"inlineData": {"mimeType": "image/png", "data": "+/+/"}}


@pytest.mark.parametrize(
    ("provided", "args"),
    [(" ", {}), (None, {}), ({"a": 1}, {"a": 1}), ('{"a', {"unparsed_arguments": '{"a'})],
)
def test_tool_call_arguments_in_a_history_are_parsed(provided, args):
    turns = translate_request(HI, build_tool_call_message("a", arguments=provided))["contents"]
    assert turns[1]["parts"][0]["functionCall"]["args"] == args


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (
            {"type": "image_url", "image_url": "https://example.com/a.png?size=2"},
            {"fileData": {"fileUri": "https://example.com/a.png?size=2", "mimeType": "image/png"}},
        ),
        (
            {"type": "input_audio", "input_audio": {"data": "AA\nAA\n", "format": "wav"}},
            {"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}},
        ),
        (
            {"type": "file", "file": {"file_data": "AAAA", "filename": "a.csv"}},
            {"inlineData": {"mimeType": "text/csv", "data": "AAAA"}},
        ),
        (
            {"type": "file", "file": {"file_data": "data:text/plain;charset=utf-8,a%20b"}},
            {"inlineData": {"mimeType": "text/plain", "data": "YSBi"}},
        ),
    ],
)
def test_media_is_translated(part, expected):
    assert translate_request({"content": [part]})["contents"][0]["parts"] == [expected]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "old"}]}, "functions"),
        ({"max_token": 5}, "max_token"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ({"extra_body": {"google": {"other": 1}}}, "other"),
        ({"tools": [{"name": "a", "parameters": "none"}]}, "parameters"),
        ({"messages": [{"content": [{"type": "text", "text": 5}]}]}, "text"),
        ({"messages": []}, "messages"),
        ({"messages": [{"parts": [{"text": "Hi"}]}]}, "parts"),
        ({"messages": [{"content": [{"type": "tool_use"}]}]}, "tool_use"),
        ({"messages": [{"content": [{"type": "file", "file": {"file_id": "file-1"}}]}]}, "file_id"),
        ({"messages": [{"content": [{"type": "image_url", "image_url": "a.png"}]}]}, "image_url"),
    ],
)
def test_unsupported_fields_are_rejected_by_name(fields, named):
    with pytest.raises(ApiError, match=named) as caught:
        translate_request(**fields)
    assert caught.value.code == 400


def test_no_op_values_change_nothing():
    idle = {"n": 1, "presence_penalty": 0, "stop": [], "logit_bias": {}, "audio": None, "user": "a"}
    assert (
        translate_request(**idle, tools=[], tool_choice="auto")
        == translate_request(messages=HI)
        == translate_request()
    )


def test_generation_config_is_translated():
    fields = {
        "max_tokens": 9,
        "max_completion_tokens": "7",
        "temperature": 0,
        "stop": "END",
        "n": 2,
    }
    body = translate_request(**fields, reasoning_effort="low", seed=0)
    assert body["generationConfig"] == {
        "maxOutputTokens": 7,
        "temperature": 0,
        "stopSequences": ["END"],
        "candidateCount": 2,
        "seed": 0,
        "thinkingConfig": {"thinkingLevel": "LOW"},
    }


def test_schemas_pass_unchanged():
    schema = {"properties": {"type": {"enum": ["STRING"]}, "next": {"$ref": "#"}}}
    tools = [{"function": {"name": name, "parameters": schema, "strict": True}} for name in "ab"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    body = translate_request(tools=tools, tool_choice=allowed)
    (declared,) = body["tools"][0]["functionDeclarations"]
    assert (declared["name"], declared["parametersJsonSchema"]) == ("b", schema)
    assert body["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}


def test_cached_signature_is_scoped_to_one_member_and_one_tool_call():
    memory = SignatureCache()
    signed = {"functionCall": {"id": "a", "name": "look"}, "thoughtSignature": "AAAA"}
    calls = (
        build_completion(build_response([signed, signed]), ToolCallTracker(memory, "laptop"))
        .choices[0]
        .message.tool_calls
    )
    assert calls[0].id == "a" != calls[1].id

    def get_replayed_signature(member, arguments="{}"):
        body = translate_request(
            HI,
            build_tool_call_message("a", arguments=arguments),
            calls=ToolCallTracker(memory, member),
        )
        return body["contents"][1]["parts"][0]["thoughtSignature"]

    assert get_replayed_signature("laptop") == "AAAA"
    assert (
        get_replayed_signature("nightly-job")
        == get_replayed_signature("laptop", '{"other": 1}')
        == PLACEHOLDER
    )


def test_signature_cache_is_bounded():
    memory = SignatureCache(size=25_000)
    for key in (b"a", b"b", b"b", b"c"):
        memory.put(key, "x" * 10_000)
    assert [bool(memory.get(key)) for key in (b"a", b"b", b"c")] == [False, True, True]


@pytest.mark.parametrize(
    ("reason", "finish"), [("STOP", "stop"), ("MAX_TOKENS", "length"), ("SAFETY", "content_filter")]
)
def test_finish_reasons_and_signed_text(reason, finish):
    (choice,) = build_completion(
        build_response([{"text": "Hi", "thoughtSignature": "AAAA"}], reason)
    ).choices
    assert (choice.message.content, choice.finish_reason) == ("Hi", finish)


def test_logprobs_and_cached_tokens():
    token = {"token": "é", "logProbability": -0.5}
    reply = build_response("é", usage={"promptTokenCount": 10, "cachedContentTokenCount": 4})
    logprobs = {"chosenCandidates": [token], "topCandidates": [{"candidates": [token]}]}
    reply["candidates"][0]["logprobsResult"] = logprobs
    completion = build_completion(reply, logprobs=True)
    (entry,) = completion.choices[0].logprobs.content
    assert (entry.bytes, entry.top_logprobs[0].logprob) == ([195, 169], -0.5)
    assert completion.usage.prompt_tokens == 10
    assert completion.usage.prompt_tokens_details.cached_tokens == 4


def test_results_with_no_id_are_paired_by_name():
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "ab"]}
    results = [{"role": "tool", "name": name, "content": name} for name in "ba"]
    answered = translate_request(HI, calls, *results)["contents"][2]
    assert list_function_responses(answered) == [{"output": "a"}, {"output": "b"}]


def test_a_generated_image_is_replayed_and_other_images_are_not_lost():
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    image_message = build_completion(build_response([image])).choices[0].message.model_dump()
    replayed = translate_request(HI, image_message, HI)["contents"][1]
    assert replayed["parts"] == [image | {"thoughtSignature": PLACEHOLDER}]
    with pytest.raises(BadParameter, match="images"):
        translate_request(HI | {"images": ["AAAA"]})


def test_required_tool_call_needs_tools():
    with pytest.raises(BadParameter, match="tool_choice"):
        translate_request(tool_choice="required")


def test_stream_finishes_once_although_gemini_sends_stop_twice():
    completion = Completion(parse_request(stream=True), create_tracker(), "id", 0)
    replies = build_response("Let me look."), build_response([{"functionCall": {"name": "look"}}])
    sent = b"".join(
        completion.translate_frames(sse.encode_frame(json.dumps(each).encode())) for each in replies
    )
    *chunks, _ = sse.parse_payloads(sent + completion.write_final_events())
    finishes = [json.loads(each)["choices"][0]["finish_reason"] for each in chunks]
    assert finishes == [None, None, "tool_calls"]


def test_cursors_blocks_and_tools_give_the_same_request_as_openais():
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    uses = [{"type": "tool_use", "id": id, "name": "look", "input": {"path": "é"}} for id in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "B"}]},
        {"type": "tool_result", "tool_use_id": "a", "content": "A", "cache_control": {}},
    ]
    blocks = [{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": "Looking."}]
    cursors = translate_request(
        HI,
        {"role": "assistant", "content": blocks + uses},
        {"role": "user", "content": [*results, {"type": "image", "source": source}]},
        system=[{"type": "text", "text": "Be brief."}],
        tools=[{"name": "look", "input_schema": schema}],
        tool_choice={"type": "any"},
    )
    assert cursors == translate_request(
        {"role": "system", "content": "Be brief."},
        HI,
        build_tool_call_message("a", "b", arguments='{"path": "é"}') | {"content": "Looking."},
        build_tool_message("a", "A"),
        build_tool_message("b", "B"),
        {"content": [{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]},
        tools=[{"type": "function", "function": {"name": "look", "parameters": schema}}],
        tool_choice="required",
    )


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_result_block_can_report_a_failure(role):
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "No file.", "is_error": True}
    turns = translate_request(
        HI, build_tool_call_message("a"), {"role": role, "content": [failed]}
    )["contents"]
    assert (list_function_responses(turns[2]), len(turns)) == ([{"error": "No file."}], 3)


def test_text_is_the_same_however_its_json_is_written():
    text = 'é "a"\\\n\t😀\u2028'
    parts = [{"type": "text", "text": text}] * 2
    messages = [{"role": "system", "content": parts}, {"content": parts}]
    messages += [
        build_tool_call_message("a", arguments=json.dumps({"text": text})),
        build_tool_message("a", parts),
    ]
    for layout in ({}, {"indent": 2, "ensure_ascii": False}):
        sent = json.dumps({"model": "a", "messages": messages}, **layout).encode()
        body = json.loads(build_gemini_request(read_chat(sent), create_tracker()).body)
        assert body["systemInstruction"]["parts"] == [{"text": f"{text}\n{text}"}]
        assert body["contents"][0]["parts"] == [{"text": text}] * 2
        assert body["contents"][1]["parts"][0]["functionCall"]["args"] == {"text": text}
        assert list_function_responses(body["contents"][2]) == [{"output": f"{text}\n{text}"}]


def test_lone_surrogate_is_repaired_and_another_encoding_is_rejected():
    assert translate_request({"content": "a\ud83d"})["contents"][0]["parts"] == [
        {"text": "a\ufffd"}
    ]
    with pytest.raises(ApiError, match="UTF-8"):
        read_chat('{"model": "a", "messages": [{"content": "é"}]}'.encode("latin-1"))


@pytest.mark.parametrize("parameters", [None, {}])
def test_tool_without_parameters_is_declared(parameters):
    tools = translate_request(tools=[{"function": {"name": "a", "parameters": parameters}}])[
        "tools"
    ]
    assert tools[0]["functionDeclarations"][0]["parametersJsonSchema"]["type"] == "object"


def test_image_output_can_be_requested():
    body = translate_request(modalities=["image", "text"], image_config={"aspect_ratio": "16:9"})
    assert body["generationConfig"] == {
        "responseModalities": ["TEXT", "IMAGE"],
        "imageConfig": {"aspectRatio": "16:9"},
    }


def test_only_the_latest_turns_signatures_are_looked_up():
    tracker = create_tracker()
    earlier = [HI, build_tool_call_message("a"), build_tool_message("a", "")]
    latest = [
        HI,
        build_tool_call_message("b", "c"),
        build_tool_message("b", ""),
        build_tool_message("c", ""),
        build_tool_call_message("d"),
        HI,
    ]
    translate_request(*earlier, *latest, calls=tracker)
    assert len(tracker.missing_keys) == 2


@pytest.mark.parametrize("padding", range(4))
def test_utf8_is_validated_throughout_a_long_body(padding):
    start = b'{"model":"a","messages":[{"content":"' + b"a" * padding + "😀".encode() * 20_000
    assert read_chat(start + b'"}]}').model == "a"
    with pytest.raises(ApiError, match=f"not valid UTF-8.* at byte {len(start)}"):
        read_chat(start + b'\xf0\x9f"}]}')


def test_results_with_a_repeated_id_or_no_id_answer_the_open_calls_in_order():
    calls = [{"id": "0", "function": {"name": name}} for name in "abc"]
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": text}
        for call_id, text in ((None, "first"), ("0", "second"), (None, "third"), ("0", "extra"))
    ]
    body = translate_request({"content": "Go."}, {"tool_calls": calls}, *results)
    assert list_function_responses(body["contents"][2]) == [
        {"output": text} for text in ("first", "second", "third")
    ]
    assert body["contents"][3]["parts"] == [{"text": "The result of 0:\nextra"}]
