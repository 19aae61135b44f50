"""A request in a backend's own format is relayed as bytes, and so is its reply."""

import contextlib
import gc
import json
import random
import re

import pytest

from bench import bodies
from gemini_bridge.formats.chat.passthrough import ChatPassthrough
from gemini_bridge.formats.gemini.for_frontends.signature_codec import encode_signature
from gemini_bridge.formats.passthrough.request import PassthroughRequest
from tests.support.anthropic_api import NEWEST, OLDER, FakeAnthropic, encode_message_events
from tests.support.bridge import ADMIN_KEY, MODEL
from tests.support.frontends import FRONTENDS, declare_tools, parse_events, parse_reply
from tests.support.gemini import HELLO, build_error
from tests.support.openai_api import DONE, FakeOpenAI, build_completion, build_tool_call
from tests.support.openai_api import encode_chunk as encode_chat_chunk
from tests.support.recordings import iter_recorded_replies, load_exchanges
from tests.support.translation import build_backend_toml
from tests.support.upstream import FakeResponse
from tests.support.vendor import VENDOR_KEY, encode_event

MODELS = {"chat": "gpt-4o", "messages": "claude-sonnet-4-6", "responses": "gpt-5.5"}
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
CLAUDE_REPLY = {
    "type": "message",
    "content": [{"type": "text", "text": "Hi"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 1000, "output_tokens": 0},
}
RESPONSE = {"status": "completed", "output": [], "usage": {"input_tokens": 1000}}
REPLIES = {
    "chat": build_completion({"content": "Hi"}, usage={"prompt_tokens": 1000}),
    "messages": CLAUDE_REPLY,
    "responses": RESPONSE,
}
parametrize_format = pytest.mark.parametrize("format_name", MODELS)


class Gateway:
    """A worker whose route `own` leads to a backend of `format_name`, with Gemini beside it."""

    def __init__(self, worker, upstream, format_name):
        self.worker, self.upstream, self.format_name = worker, upstream, format_name

    def build_body(self, request=HELLO, streamed=False, model="own", **fields):
        return FRONTENDS[self.format_name].translate(request, model, streamed) | fields

    def post(self, body=None, key=ADMIN_KEY, headers=(), buffered=True, **fields):
        body = body or self.build_body(**fields)
        data = body if isinstance(body, bytes) else json.dumps(body)
        path, headers = FRONTENDS[self.format_name].fixed_path, {"x-api-key": key, **dict(headers)}
        return self.worker.request("POST", path, data=data, headers=headers, buffered=buffered)

    def get_sent_body(self, **fields):
        """Return what the upstream receives, in one attempt, for a request with `fields`."""
        self.upstream.received.clear()
        self.upstream.script.append(FakeResponse(REPLIES[self.format_name]))
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        [request] = self.upstream.received
        return request.json

    def get_month_spend(self):
        return self.worker.get_report().members[0].month_spent


@pytest.fixture
def start_gateway(start_worker):
    with contextlib.ExitStack() as upstreams:

        def start(format_name, model=None, options=""):
            is_claude = format_name == "messages"
            upstream = upstreams.enter_context(FakeAnthropic() if is_claude else FakeOpenAI())
            options += '\napi = "responses"' * (format_name == "responses")
            target = f"other/{model or MODELS[format_name]}"
            config = f"""
                [backends.other]
                kind = "{"anthropic" if is_claude else "openai"}"
                base_url = "{upstream.url}{"" if is_claude else "/v1"}"
                api_key_env = "OTHER_KEY"
                [backends.other.options]
                {options}
                [[routes]]
                match = "own"
                to = "{target}"
                [[routes]]
                match = "{model or MODELS[format_name]}"
                to = "other"
                [[routes]]
                match = "own-first"
                to = "{target}"
                fallback = "gemini/{MODEL}"
                [[routes]]
                match = "gemini-first"
                to = "gemini/{MODEL}"
                fallback = "{target}"
            """
            worker = start_worker(config, OTHER_KEY=VENDOR_KEY, BRIDGE_MAX_WAIT=30)
            return Gateway(worker, upstream, format_name)

        yield start


def get_history_name(format_name):
    return "input" if format_name == "responses" else "messages"


@parametrize_format
@pytest.mark.parametrize("indent", [None, 1])
def test_the_history_and_unknown_fields_arrive_as_the_clients_bytes(
    start_gateway, format_name, indent
):
    gateway = start_gateway(format_name)
    request = json.loads(re.sub(rb',"thoughtSignature":"[^"]*"', b"", bodies.build_history(50_000)))
    body = gateway.build_body(request, min_p=0.1)
    history = json.dumps(body[name := get_history_name(format_name)], indent=indent)
    data = json.dumps(body | {name: "HISTORY"}).replace('"HISTORY"', history)

    sent = gateway.get_sent_body(body=data.encode())

    assert history.encode() in gateway.upstream.received[0].body
    assert (sent["model"], sent["min_p"]) == (MODELS[format_name], 0.1)
    assert sent["tools"] == body["tools"]


def test_the_history_is_found_among_fields_that_resemble_it():
    generator, field = random.Random(0), ChatPassthrough.history_field
    texts = ('"messages":[', '}],"role"', "]}", "],", "\\", "role")
    for _ in range(500):
        decoy = {"messages": [USER], "role": [generator.choice(texts)]}
        history = [USER | {"content": generator.choice(texts), "extra": decoy}] * 2
        pairs = [("model", "m"), ("messages", history), ("a", decoy), ("b", [decoy]), ("c", [1])]
        document = dict(generator.sample(pairs[:2] + pairs[generator.randint(2, 5) :], k=2))
        document |= dict(generator.sample(pairs[:2], k=2) + pairs[generator.randint(2, 5) :])
        body = json.dumps(document, indent=generator.choice((None, 1))).encode()

        fields = ChatPassthrough(body, field.split_body(body)).fields

        assert {name: json.loads(bytes(value)) for name, value in fields.items()} == document


@pytest.mark.parametrize(("format_name", "kind"), [("chat", "chat"), ("messages", "claude")])
def test_every_recorded_reply_is_relayed_intact_and_its_usage_counted(
    start_gateway, format_name, kind
):
    gateway, contexts, answer_count = start_gateway(format_name), [], 0
    gateway.worker.service.engine.contexts.listeners.append(contexts.append)
    for source, status, body, documents, streamed in iter_recorded_replies(kind):
        if status != 200 or documents[-1].get("error") or "contentType" in documents[0]:
            continue
        gateway.upstream.script.append(FakeResponse(body.encode()))

        response = gateway.post(model=MODELS[format_name], streamed=streamed)

        if streamed and kind == "chat" and "[DONE]" not in body:
            body = f"{body.rstrip()}\n\ndata: [DONE]"
        assert response.text.rstrip() == body.rstrip(), source
        usage = {}
        for each in documents:
            usage |= each.get("message", each).get("usage") or each.get("x_groq", {}).get(
                "usage", {}
            )
        total = sum(count for name, count in usage.items() if re.search("put_tokens$", name))
        assert contexts[-1].attempts[0].reported.total == usage.get("total_tokens", total), source
        answer_count += 1
    assert answer_count > 100


@pytest.mark.parametrize(
    ("format_name", "file"), [("chat", "openai-chat.jsonl"), ("messages", "anthropic.jsonl")]
)
def test_every_recorded_request_is_relayed_or_rejected_by_name(start_gateway, format_name, file):
    gateway, relayed_count, exchanges = (
        start_gateway(format_name, options="media_urls = true"),
        0,
        load_exchanges(file),
    )
    for exchange in exchanges:
        gateway.upstream.script.clear()
        gateway.upstream.script.append(FakeResponse(REPLIES[format_name]))
        request = exchange["request"] | {"model": "own", "stream": False}

        response = gateway.post(request)

        if response.status_code == 200:
            relayed_count += gateway.upstream.last["messages"] == request["messages"]
        else:
            name = re.search(r"`(?:\S*\.)?(\w+)", response.json["error"]["message"])[1]
            assert name in json.dumps(request), exchange["source"]
    print(f"{relayed_count} of {len(exchanges)} were relayed")
    assert relayed_count > 0.8 * len(exchanges)


@pytest.mark.parametrize("streamed", [False, True])
def test_claudes_reply_names_the_requested_alias(start_gateway, streamed):
    first_event = parse_events(start_gateway("messages").post(streamed=streamed))[0]
    assert first_event.get("message", first_event)["model"] == "own"


def test_claudes_own_features_and_betas_are_relayed(start_gateway):
    gateway = start_gateway("messages")
    document = {"type": "document", "citations": {"enabled": True}}
    document["source"] = {"type": "text", "media_type": "text/plain", "data": "Tides."}
    document["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
    body = gateway.build_body(
        messages=[{"role": "user", "content": [document]}, {"role": "assistant", "content": "A"}],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, {"type": "bash_20250124"}],
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
        output_config={"effort": "max"},
    )
    headers = {"anthropic-beta": "a,b", "anthropic-workspace-id": "other"}

    sent = gateway.get_sent_body(body=body | {"speed": "fast", "fallbacks": [{}]}, headers=headers)

    assert sent == body | {"model": MODELS["messages"]}
    sent_headers = gateway.upstream.received[0].headers
    assert [sent_headers[name] for name in (*headers, "x-api-key")] == ["a,b", None, VENDOR_KEY]


@pytest.mark.parametrize(
    ("format_name", "model", "options", "fields", "expected"),
    [
        ("chat", "qwen3", "", {"max_completion_tokens": 9}, {"max_tokens": 9}),
        ("chat", "qwen3", "", {"top_k": 3, "store": True}, {"top_k": 3, "store": None}),
        ("chat", "qwen3", 'fields = {seed = "s"}', {"seed": 1}, {"s": 1, "seed": None}),
        ("chat", "qwen3", "extra_body = {min_p = 1}", {"min_p": 0}, {"min_p": 1}),
        ("chat", "qwen3", "", {"service_tier": "flex"}, {"service_tier": None}),
        (
            "chat",
            "o3",
            "service_tiers = true",
            {"service_tier": "fast"},
            {"service_tier": "priority"},
        ),
        ("chat", "o3", "", {"max_tokens": 10**6}, {"max_completion_tokens": 100_000}),
        (
            "chat",
            "o3",
            "",
            {"top_p": 1, "reasoning_effort": "none"},
            {"top_p": None, "reasoning_effort": "low"},
        ),
        (
            "messages",
            NEWEST,
            "",
            {"top_k": 3, "max_tokens": 10**6},
            {"top_k": None, "max_tokens": 128_000},
        ),
        ("messages", NEWEST, "", {"thinking": {"type": "disabled"}}, {"thinking": None}),
        ("messages", OLDER, "", {"temperature": 2, "top_p": 1}, {"temperature": 1, "top_p": None}),
        ("messages", OLDER, "", {"output_config": {"effort": "low"}}, {"output_config": {}}),
        ("messages", OLDER, "", {"system": "x" * 5000}, {"cache_control": {"type": "ephemeral"}}),
        (
            "messages",
            OLDER,
            "prompt_cache = false",
            {"system": "x" * 5000},
            {"cache_control": None},
        ),
        ("responses", None, "", {"store": True, "top_p": 1}, {"store": False, "top_p": None}),
        ("responses", None, "", {}, {"include": ["reasoning.encrypted_content"]}),
        (
            "responses",
            "o3",
            "",
            {"reasoning": {"effort": "none"}},
            {"reasoning": {"effort": "low"}},
        ),
    ],
)
def test_top_level_settings_pass_the_quirks_table(
    start_gateway, format_name, model, options, fields, expected
):
    sent = start_gateway(format_name, model, options).get_sent_body(marker=1, **fields)
    assert {name: sent.get(name) for name in (*expected, "marker")} == expected | {"marker": 1}


CALL = {"role": "assistant", "tool_calls": [build_tool_call("call_1", "look", "{}")]}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "ok"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}


def build_chat_tools(name="look", schema=SCHEMA):
    return [{"type": "function", "function": {"name": name, "parameters": schema}}]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("", {"messages": [USER, CALL, USER]}),
        ("", {"messages": [USER, RESULT]}),
        ("", {"messages": [USER, CALL, RESULT, CALL, RESULT]}),
        ("", {"messages": [USER, CALL, RESULT | {"content": [IMAGE]}]}),
        ("", {"tools": build_chat_tools("a.b")}),
        ("", {"stop": list("abcde")}),
        ("", {"system": "Be brief."}),
        ('call_ids = "nine_characters"', {"messages": [USER, CALL, RESULT]}),
        ("user_after_tool = false", {"messages": [USER, CALL, RESULT, USER]}),
        ("demands_reasoning = true", {"tools": build_chat_tools()}),
        ('json_output = "none"', {"response_format": {"type": "json_object"}}),
        *(
            ('schema_constraints = "simple"', {"tools": build_chat_tools(schema=SCHEMA | each)})
            for each in ({"pattern": r"^\d+$"}, {"maxLength": 5000})
        ),
    ],
)
def test_a_request_that_needs_repair_is_translated_and_keeps_the_vendors_parameters(
    start_gateway, options, fields
):
    sent = start_gateway("chat", options=options).get_sent_body(min_p=0.1, user="u", **fields)
    assert ("user" in sent, sent["min_p"]) == (False, 0.1)


def test_a_forced_call_that_the_backend_cannot_enforce_is_checked(start_gateway):
    gateway = start_gateway("chat", options="forced_tools = false")
    response = gateway.post(tools=build_chat_tools(), tool_choice="required")
    assert response.json["error"]["code"] == "malformed_function_call"


@parametrize_format
def test_the_option_turns_passthrough_off(start_gateway, format_name):
    gateway = start_gateway(format_name, options="passthrough = false")
    assert "user" not in gateway.get_sent_body(user="u")


@parametrize_format
def test_a_rejected_request_is_translated_once_without_changing_later_ones(
    start_gateway, format_name
):
    gateway = start_gateway(format_name)
    message = "Unsupported value: 'verbosity'. Supported values are: 'medium'."
    gateway.upstream.script.append(gateway.upstream.build_error(400, message, "invalid"))

    reply = parse_reply(format_name, gateway.post(user="u"))

    assert reply.text == "Hello from elsewhere."
    assert ["user" in each.json for each in gateway.upstream.received] == [True, False]
    sent = gateway.get_sent_body(user="u", reasoning={"effort": "low"})
    assert (sent["user"], sent["reasoning"]) == ("u", {"effort": "low"})


@pytest.mark.parametrize(
    ("code", "fields"), [("content_filter", {}), ("invalid", {"n": 2}), ("invalid", {"audio": {}})]
)
def test_a_rejection_that_translation_cannot_avoid_reaches_the_client(start_gateway, code, fields):
    gateway = start_gateway("chat")
    gateway.upstream.script.append(gateway.upstream.build_error(400, "No.", "error", code=code))
    response = gateway.post(**fields)
    assert (response.json["error"]["message"], len(gateway.upstream.received)) == ("No.", 1)


def wrap_content(*parts):
    return [{"role": "user", "content": list(parts)}]


STORED_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}


@pytest.mark.parametrize(
    ("format_name", "fields", "name"),
    [
        ("chat", {"messages": wrap_content({"type": "file", "file": {"file_id": "f"}})}, "file_id"),
        ("chat", {"messages": [{"role": "assistant", "audio": {"id": "a"}}, USER]}, "audio"),
        ("chat", {"Model": "o1-pro"}, "Model"),
        (
            "chat",
            {"messages": wrap_content(IMAGE | {"image_url": {"url": "http://a/b"}})},
            "fileData",
        ),
        ("chat", {"models": ["o1-pro"]}, "models"),
        ("chat", {"plugins": [{"id": "web"}]}, "plugins"),
        ("chat", {"tools": [{"type": "openrouter:web_search"}]}, "openrouter:web_search"),
        ("messages", {"container": "container_1"}, "container"),
        ("messages", {"thread": {"type": "create"}}, "thread"),
        ("messages", {"resumption": {"token": "t"}}, "resumption.token"),
        ("messages", {"tools": [{"type": "code_execution_20250825"}]}, "code_execution"),
        ("messages", {"messages": wrap_content(STORED_IMAGE)}, "file_id"),
        (
            "messages",
            {
                "messages": [
                    USER,
                    {"role": "assistant", "content": [TOOL_USE]},
                    *wrap_content(
                        {"type": "tool_result", "tool_use_id": "a", "content": [STORED_IMAGE]}
                    ),
                ]
            },
            "file_id",
        ),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "prompt"),
        ("responses", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("responses", {"input": wrap_content({"type": "input_file", "file_id": "f"})}, "file_id"),
        (
            "responses",
            {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]},
            "file_search",
        ),
        (
            "responses",
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "shell",
        ),
        (
            "responses",
            {
                "input": [
                    USER,
                    {"type": "additional_tools", "tools": [{"type": "code_interpreter"}]},
                ]
            },
            "code_interpreter",
        ),
    ],
)
def test_stored_resources_and_unmetered_tools_are_rejected_by_name(
    start_gateway, format_name, fields, name
):
    gateway = start_gateway(format_name)
    response = gateway.post(**fields)
    assert (response.status_code, gateway.upstream.received) == (400, [])
    assert name in response.json["error"]["message"]


def test_a_reasoning_item_is_never_looked_up_by_its_id(start_gateway):
    history = [USER, {"type": "reasoning", "id": "rs_stored", "summary": []}, USER]
    assert "rs_stored" not in json.dumps(start_gateway("responses").get_sent_body(input=history))


def test_another_members_gemini_file_is_rejected_on_a_route_that_can_relay(start_gateway, gemini):
    gateway = start_gateway("chat")
    image = IMAGE | {"image_url": {"url": f"{gemini.url}/v1beta/files/abc"}}
    key = gateway.worker.add("laptop")
    response = gateway.post(key=key, model="gemini-first", messages=wrap_content(image))
    assert (response.status_code, gemini.received, gateway.upstream.received) == (403, [], [])


def test_a_target_that_lacks_a_parameter_is_skipped(start_gateway, gemini):
    gateway = start_gateway("chat")
    assert gateway.get_sent_body(model="gemini-first", min_p=0.1)["min_p"] == 0.1
    assert gateway.get_sent_body(model="gemini-first", audio={"voice": "ash"})["audio"]
    assert gemini.received == []


def append_tool_turn(format_name, history, reply):
    """Append the unary `reply`, which has one tool call, and a result for it to `history`."""
    if format_name == "chat":
        message = reply["choices"][0]["message"]
        history += [
            {name: message[name] for name in ("role", "content", "tool_calls")},
            RESULT | {"tool_call_id": message["tool_calls"][0]["id"]},
        ]
    elif format_name == "messages":
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "ok"}
        history += [{"role": "assistant", "content": reply["content"]}, *wrap_content(result)]
    else:
        result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"]}
        history += [*reply["output"], result | {"output": "ok"}]


@parametrize_format
@pytest.mark.parametrize("model", ["own-first", "gemini-first"])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_conversation_falls_back_and_returns(start_gateway, gemini, format_name, model, streamed):
    gateway = start_gateway(format_name, NEWEST if format_name == "messages" else None)
    gateway.upstream.model = lambda *_: [("look", {})]
    gemini.model = lambda _: [{"functionCall": {"name": "look", "args": {}}}]
    first = gateway.upstream if model == "own-first" else gemini
    body = gateway.build_body(declare_tools(("look", SCHEMA)), model=model)
    backends = []
    for fails in (False, True, False, True):
        first.script.extend([build_error(500)] * 10 * fails)
        is_last = len(backends) == 3
        response = gateway.post(body | {"stream": streamed and is_last})
        first.script.clear()
        assert parse_reply(format_name, response).tool_names == ["look"]
        backends.append(response.headers["X-Bridge-Backend"])
        if not is_last:
            append_tool_turn(format_name, body[get_history_name(format_name)], response.json)
    expected = ["other", "gemini"] if model == "own-first" else ["gemini", "other"]
    assert (backends, gateway.upstream.rejections) == (expected * 2, [])
    assert gemini.signature.encode() not in gateway.upstream.received[-1].body


def test_a_bridges_signatures_are_relayed_to_another_bridge(start_gateway):
    gateway = start_gateway("messages")
    gateway.upstream.script.append(FakeResponse(CLAUDE_REPLY, headers={"X-Bridge-Attempts": "1"}))
    gateway.post()
    thought = {"type": "thinking", "thinking": "", "signature": encode_signature("a", "sealed")}
    history = [USER, {"role": "assistant", "content": [thought]}, USER]
    assert gateway.get_sent_body(messages=history)["messages"] == history


def test_the_usage_chunk_is_requested_but_sent_only_to_a_client_that_asks(start_gateway):
    gateway = start_gateway("chat")
    key = gateway.worker.add("laptop", monthly_budget=10)
    gateway.upstream.tokens = (100_000, 0, 0, 0)
    response = gateway.post(key=key, streamed=True, stream_options=None)
    assert all(event["choices"] for event in parse_events(response))
    assert response.data.endswith(b"}\n\n" + DONE)
    assert gateway.get_month_spend() == pytest.approx(0.25)
    assert parse_events(gateway.post(streamed=True))[-1]["usage"]["prompt_tokens"] == 100_000


START_EVENTS = {
    "chat": encode_chat_chunk({"role": "assistant", "content": ""}),
    "messages": encode_message_events(CLAUDE_REPLY)[0],
    "responses": encode_event({"type": "response.created", "response": {}}),
}
TEXT_EVENTS = {
    "chat": encode_chat_chunk({"content": "Half"}),
    "messages": encode_event({"type": "content_block_delta", "delta": {"text": "Half"}}),
    "responses": encode_event({"type": "response.output_text.delta", "delta": "Half"}),
}


@parametrize_format
def test_a_stream_that_fails_before_its_output_is_retried(start_gateway, format_name):
    gateway = start_gateway(format_name)
    error = encode_event({"type": "error", "error": {"type": "overloaded_error", "message": "No"}})
    gateway.upstream.script.append(FakeResponse(chunks=[START_EVENTS[format_name], 0.01, error]))
    response = gateway.post(streamed=True)
    assert parse_reply(format_name, response).text == "Hello from elsewhere."
    assert response.headers["X-Bridge-Attempts"] == "2"


@parametrize_format
@pytest.mark.parametrize("headers", [{}, {"Originator": "codex"}])
def test_a_truncated_stream_ends_with_an_error_and_is_charged(start_gateway, format_name, headers):
    gateway = start_gateway(format_name)
    key = gateway.worker.add("laptop", monthly_budget=10)
    chunks = [START_EVENTS[format_name], TEXT_EVENTS[format_name]]
    gateway.upstream.script.append(FakeResponse(chunks=chunks))
    response = gateway.post(key=key, streamed=True, headers=headers)
    assert response.data.startswith(b"".join(chunks))
    assert "stopped before the answer" in parse_events(response)[2]["error"]["message"]
    assert gateway.get_month_spend() > 0


@parametrize_format
def test_keep_alives_precede_a_relayed_stream(start_gateway, format_name):
    gateway = start_gateway(format_name)
    error = FakeResponse({"error": {"message": "Busy."}}, 503, headers={"Retry-After": "28"})
    gateway.upstream.script.append(error)
    response = gateway.post(streamed=True, headers={"X-Stainless-Timeout": "10"}, buffered=False)
    assert response.data.startswith((b"\n", b"event: ping", b"event: response.created"))
    assert response.headers["X-Bridge-Attempts"] == "1"
    assert parse_reply(format_name, response).text == "Hello from elsewhere."


def test_a_response_is_created_once_if_keep_alives_precede_a_translation(start_gateway, gemini):
    gateway = start_gateway("responses")
    gemini.script.append(lambda request: gateway.worker.clock.sleep(28) or build_error(503))
    events = parse_events(gateway.post(model="gemini-first", streamed=True, buffered=False))
    assert [event["type"] for event in events].count("response.created") == 1
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


SEARCHES = [{"type": "web_search_call", "action": {"type": each}} for each in ("search", "find")]
LONG_CACHE = {"cache_creation": {"ephemeral_1h_input_tokens": 1000}}


@pytest.mark.parametrize(
    ("format_name", "fields", "reply_fields", "expected_cost"),
    [
        ("chat", {"web_search_options": {}}, {}, 0.0025 + 0.01),
        ("responses", {}, {"output": SEARCHES * 3}, 0.005 + 0.03),
        ("messages", {}, {"server_tool_use": {"web_search_requests": 3}}, 0.003 + 0.03),
        ("messages", {}, {"cache_creation_input_tokens": 1000} | LONG_CACHE, 0.003 + 0.006),
        ("messages", {}, {"iterations": [{"type": "compaction", "input_tokens": 1000}]}, 0.006),
    ],
)
def test_fees_count_against_the_budget(
    start_gateway, format_name, fields, reply_fields, expected_cost
):
    gateway, reply = start_gateway(format_name), REPLIES[format_name]
    if format_name == "messages":
        reply_fields = {"usage": reply["usage"] | reply_fields}
    gateway.upstream.script.append(FakeResponse(reply | reply_fields))
    key = gateway.worker.add("laptop", monthly_budget=expected_cost * 0.99)
    assert [gateway.post(key=key, **fields).status_code for _ in range(2)] == [200, 429]
    assert gateway.get_month_spend() == pytest.approx(expected_cost)


PDF = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}


@pytest.mark.parametrize(
    ("format_name", "fields", "allows_second"),
    [
        ("chat", {"max_tokens": 1000}, True),
        ("chat", {"max_tokens": 1000, "n": 128}, False),
        ("chat", {}, False),
        ("chat", {"max_tokens": 1000, "web_search_options": {}}, False),
        ("messages", {}, True),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, False),
        ("messages", {"messages": wrap_content(PDF)}, False),
        ("responses", {"max_output_tokens": 1000}, True),
        ("responses", {"max_output_tokens": 1000, "tools": [{"type": "web_search"}]}, False),
    ],
)
def test_a_request_in_flight_reserves_its_maximum(
    start_gateway, format_name, fields, allows_second
):
    gateway, statuses = start_gateway(format_name, options="media_urls = true"), []
    key = gateway.worker.add("laptop", monthly_budget=1)

    def send_second_request(request):
        statuses.append(gateway.post(key=key).status_code)
        return FakeResponse(REPLIES[format_name])

    gateway.upstream.script.extend([send_second_request, FakeResponse(REPLIES[format_name])])
    assert gateway.post(key=key, **fields).status_code == 200
    assert statuses == [200 if allows_second else 429]


@parametrize_format
def test_a_relayed_reply_is_replayed_from_the_response_cache(start_gateway, format_name):
    gateway = start_gateway(format_name)
    key = gateway.worker.add("laptop", response_cache=60)
    for streamed in (False, True):
        first, second = (gateway.post(key=key, streamed=streamed) for _ in range(2))
        assert (second.data, second.headers["X-Bridge-Cache"]) == (first.data, "hit")


@pytest.mark.parametrize("disconnect", [False, True])
@pytest.mark.parametrize("format_name", ["chat", "messages"])
def test_a_stream_truncated_after_its_finish_reason_is_completed_but_not_cached(
    start_gateway, format_name, disconnect
):
    gateway = start_gateway(format_name)
    key = gateway.worker.add("laptop", response_cache=60)

    def omit_final_event(request):
        chunks = gateway.upstream.build_default_response(request).chunks
        return FakeResponse(chunks=chunks[:-1], disconnect=disconnect)

    gateway.upstream.script.append(omit_final_event)
    first, second = (gateway.post(key=key, streamed=True) for _ in range(2))
    assert second.headers["X-Bridge-Cache"] == "miss"
    assert re.search(r'data: (\[DONE]|\{"type": ?"message_stop"})\s+$', first.text)


def test_a_finish_reason_that_is_lost_with_a_malformed_event_is_an_error(start_gateway):
    gateway = start_gateway("chat")
    last_block = encode_chat_chunk({"content": "lo"}, "stop") + b"data: {\n\n"
    chunks = [encode_chat_chunk({"content": "Hel"}), 0.05, last_block]
    gateway.upstream.script.append(FakeResponse(chunks=chunks))
    with gateway.post(streamed=True, buffered=False) as response:
        assert any(b'"error"' in block for block in response.response)


def test_a_keys_service_tier_overrides_the_relayed_requests(start_gateway):
    gateway = start_gateway("chat", options="service_tiers = true")
    key = gateway.worker.add("nightly", service_tier="flex")
    assert gateway.get_sent_body(key=key, service_tier="priority")["service_tier"] == "flex"


def test_a_relayed_conversation_stays_on_the_backend_that_cached_it(start_worker):
    with FakeAnthropic() as first, FakeAnthropic() as second:
        config = build_backend_toml("anthropic", first)
        config += build_backend_toml("anthropic", second).replace("other", "second")
        config += f'[[routes]]\nmatch = "own"\nto = ["other/{OLDER}", "second/{OLDER}"]'
        gateway = Gateway(start_worker(config, OTHER_KEY=VENDOR_KEY), first, "messages")
        first.script.append(build_error(500))
        history = [USER, {"role": "assistant", "content": "Yes?"}, USER]
        responses = [
            gateway.post(system=letter * 5000, messages=history[:length])
            for letter, length in (("a", 1), ("a", 3), ("b", 1))
        ]
    assert [each.headers["X-Bridge-Backend"] for each in responses] == ["second", "second", "other"]


@parametrize_format
def test_a_relayed_stream_does_not_retain_its_request(start_gateway, format_name):
    gateway = start_gateway(format_name)
    response = gateway.post(streamed=True, buffered=False)
    gc.collect()
    assert not any(isinstance(each, PassthroughRequest) for each in gc.get_objects())
    response.close()
