"""The features that apply to a generation request, through each frontend and the library."""

import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from bench import bodies, replies, reply_parsers
from bench.bodies import KB
from bench.bridge import build_config
from bench.frontends import CHAT, GEMINI, INTERACTIONS, MESSAGES, RESPONSES, Frontend
from bench.scaling.measurement import (
    BUDGET_USD,
    Row,
    build_local_operation,
    check_result,
)
from bench.scaling.upstream import IMPLICIT_CACHE_TEXT
from gemini_bridge import GeminiInterface
from tests.support.bridge import wait_until
from tests.support.collector import Collector
from tests.support.gemini import KEY

_VERTEX_PATH = "/v1beta1/projects/team/locations/global/publishers/google/models/"
VERTEX = replace(
    GEMINI,
    title="Vertex",
    fixed_path=f"{_VERTEX_PATH}{bodies.GEMINI}:streamGenerateContent?alt=sse",
)
_GENERATING = (GEMINI, VERTEX, CHAT, MESSAGES, RESPONSES)
_ALL = (*_GENERATING, INTERACTIONS)
_TEXT = "".join(replies.build_text_chunks())
_MARKER = "#request#"
_request_numbers = itertools.count()


def _build_turn(role, text):
    return {"role": role, "parts": [{"text": text}]}


def _build_chat(size, build_text):
    """Return a request of about `size` bytes, whose turns have the texts `build_text(index)`."""
    turn_count = size // len(bodies.encode(_build_turn("model", build_text(0)))) | 1
    turns = [_build_turn(("user", "model")[n % 2], build_text(n)) for n in range(turn_count)]
    return bodies.encode({"contents": turns})


# Each maps a size in bytes to a Gemini request.
HISTORIES = {
    "agent": lambda size: bodies.build_history(size) if size > 50 * KB else HISTORIES["chat"](size),
    "chat": partial(_build_chat, build_text=lambda n: f"Turn {n}. " + "the box is new " * 60),
    "tiny-messages": partial(_build_chat, build_text=lambda n: f"ok {n}"),
    "one-message": lambda size: bodies.build_prompt("the box is new " * (size // 15)),
    "non-ascii": partial(_build_chat, build_text=lambda n: f"{n} " + "箱は新しい, ящик 📦 " * 30),
}


def _build_unique_history(testbed, size, is_enabled):
    request = json.loads(testbed.build_history(size))
    request["contents"][0]["parts"][0]["text"] += _MARKER
    return request


def _build_growing_history(testbed, size, is_enabled, user_text="Go on."):
    """Return a request with two markers. The bytes between them are one more pair of turns."""
    request = json.loads(testbed.build_history(size))
    request["contents"] += [_build_turn("model", _MARKER), _build_turn("user", user_text)] * 2
    return request


def _build_tools_request(testbed, tool_count, is_enabled, are_tools_unique=False):
    """Return a short request whose tools each need two repairs if `is_enabled`."""
    [template, *_] = json.loads(bodies.build_history(0))["tools"][0]["functionDeclarations"]
    schema = template["parametersJsonSchema"]
    items = {"items" if is_enabled else "prefixItems": [{"type": "integer"}] * 2}
    schema["properties"]["range"] = {"type": "array", **items}
    schema["required"].append("undeclared" if is_enabled else "range")
    tools = [template | {"name": f"tool_{number}"} for number in range(tool_count)]
    if is_unique := are_tools_unique and is_enabled:
        tools[0]["description"] = _MARKER
    return {
        "contents": [_build_turn("user", "Hi" if is_unique else _MARKER)],
        "tools": [{"functionDeclarations": tools}],
    }


@functools.cache
def _build_template(build_request, frontend, model, *arguments):
    return bodies.encode(frontend.translate(build_request(*arguments), model, True))


def _iter_bodies(template):
    """Yield `template` with a new number for its marker, or with one more turn each time."""
    head, *repeated, tail = template.split(_MARKER.encode())
    if not repeated:
        yield from (b"%b%d%b" % (head, number, tail) for number in _request_numbers)
    for number in _request_numbers:
        yield b"%b%d%b" % (head, number, tail)
        head = b"%b%d%b" % (head, number, repeated[0])


@dataclass(frozen=True)
class _Feature:
    title: str
    frontends: tuple = _ALL
    # The fields of the member, and a function of the testbed that returns the bridge's settings.
    member: dict = field(default_factory=dict)
    get_settings: Callable = lambda testbed: {}
    get_baseline_settings: Callable = lambda testbed: {}
    # (upstream's request, response's headers, response's body) -> whether the feature was applied
    is_applied: Callable = lambda sent, headers, reply: True
    model: str = bodies.GEMINI
    baseline_frontend: Frontend | None = None
    # (testbed, size, is_enabled) -> a Gemini request with markers
    build_request: Callable = _build_unique_history
    repeats_request: bool = False
    is_traced: bool = False
    unit: str = "bytes"
    sizes: tuple = (5 * KB, 400 * KB)
    warm_up_count: int = 2

    def prepare_operation(self, frontend, testbed, size, is_enabled):
        settings = (self.get_settings if is_enabled else self.get_baseline_settings)(testbed)
        bridge, member = testbed.get_bridge(is_enabled, **settings), dict(self.member)
        if is_enabled and "group" in member:
            member["group"] += f"-{next(_request_numbers)}"
            group = {"name": member["group"], "monthly_budget": BUDGET_USD}
            bridge.send_request("POST", "/admin/groups", bodies.encode(group))
        headers = bridge.create_member(**member if is_enabled else {})
        frontend = frontend if is_enabled else self.baseline_frontend or frontend
        request_bodies = _iter_bodies(
            _build_template(self.build_request, frontend, self.model, testbed, size, is_enabled)
        )
        if self.repeats_request:
            request_bodies = itertools.repeat(next(request_bodies))
        path, request_ids = frontend.get_path(self.model, True), []

        def send_request():
            body = next(request_bodies)
            reply_headers, reply = bridge.send_request("POST", path, body, headers)
            check_result(reply_parsers.extract_text(path, body, reply) == _TEXT, reply)
            request_ids.append(reply_headers["X-Request-Id"])
            if is_enabled and len(request_ids) > self.warm_up_count:
                sent = testbed.upstream.last_generation
                is_applied = self.is_applied(sent, reply_headers, reply)
                check_result(is_applied, f"{self.title} did not apply to {frontend.title}")

        def wait_for_spans():
            wait_until(lambda: request_ids[-1] in _list_traced_ids(_get_collector(testbed)))
            bridge.wait_until_idle()

        operation = bridge.build_operation(send_request, warm_up_count=self.warm_up_count)
        if is_enabled and self.is_traced:
            return operation._replace(wait_until_idle=wait_for_spans)
        return operation

    def build_row(self, frontend):
        row = Row(
            self.title,
            frontend.title,
            self.unit,
            self.sizes,
            partial(self.prepare_operation, frontend),
        )
        return row._replace(average=statistics.mean) if self.is_traced else row


def _get_collector(testbed):
    return testbed.get_resource("collector", Collector)


def _list_traced_ids(collector):
    return [span.attributes.get("gemini_bridge.request.id") for span in collector.spans[-4:]]


def _get_tracing_settings(testbed, **env):
    url = _get_collector(testbed).url
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": 100, **env}


def _get_vertex_settings(testbed):
    return {"config": testbed.upstream.build_config(["eu"]), **testbed.upstream.environment}


def _get_gemini_settings(testbed, **env):
    """Return the settings of a bridge with no config file, and therefore with one backend."""
    return {"config": "#", "BRIDGE_GEMINI_URL": testbed.upstream.url, **env}


def _get_passthrough_settings(testbed, api, is_enabled):
    option = f"passthrough = {str(is_enabled).lower()}"
    options = (
        f'[backends.local.options]\napi = "{api}"\n{option}\n[backends.claude.options]\n{option}'
    )
    return {"config": build_config(testbed.upstream) + options}


def _build_passthrough_feature(frontend, model, encode_reply, api="chat"):
    relayed_reply = b"".join(encode_reply(replies.build_text_chunks(), True))
    return _Feature(
        "Passthrough, against translation",
        (frontend,),
        get_settings=partial(_get_passthrough_settings, api=api, is_enabled=True),
        get_baseline_settings=partial(_get_passthrough_settings, api=api, is_enabled=False),
        is_applied=lambda sent, headers, reply: reply == relayed_reply,
        model=model,
    )


def _prepare_library(build_request, testbed, size, is_enabled):
    """The library sends a request in the calling thread."""
    options = {"base_url": testbed.upstream.url, "min_request_interval": None}
    interface = testbed.enter_context(GeminiInterface(bodies.GEMINI, KEY, **options))
    request = CHAT.translate(build_request(testbed, size, is_enabled), bodies.GEMINI, False)

    def generate_text():
        prompt = f"Hi {next(_request_numbers)}"
        text = interface.generate(prompt=prompt, tools=request["tools"])
        check_result(_TEXT in str(text), text)

    return build_local_operation(generate_text, time.thread_time)


_BUDGET = {"monthly_budget": BUDGET_USD}
_CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"}
_REPAIR = _Feature("Schema repair", build_request=_build_tools_request, unit="tools", sizes=(5, 50))
_CACHE_MISS = _Feature(
    "Response cache, miss",
    _GENERATING,
    {"response_cache": "1h"},
    is_applied=lambda sent, headers, reply: headers["X-Bridge-Cache"] == "miss",
)
_CONTEXT_CACHE = _Feature(
    "Automatic context cache",
    _GENERATING,
    get_settings=partial(_get_gemini_settings, BRIDGE_CONTEXT_CACHE="auto"),
    get_baseline_settings=_get_gemini_settings,
    is_applied=lambda sent, headers, reply: b'"cachedContent"' in sent.body,
    build_request=_build_growing_history,
    sizes=(10 * KB, 400 * KB),
    warm_up_count=4,
)
_FEATURES = (
    _Feature("No feature, to show the noise", (GEMINI, CHAT)),
    _Feature("Budget", member=_BUDGET),
    _Feature("Budget and group budget", member=_BUDGET | {"group": "team"}),
    _REPAIR,
    replace(
        _REPAIR,
        title="Schema repair, one new tool each time",
        frontends=(GEMINI, CHAT, INTERACTIONS),
        build_request=partial(_build_tools_request, are_tools_unique=True),
    ),
    _Feature(
        "Vertex AI as the backend",
        get_settings=_get_vertex_settings,
        get_baseline_settings=_get_gemini_settings,
        is_applied=lambda sent, headers, reply: "/locations/eu/" in sent.path,
    ),
    _Feature("A client in Vertex mode", (VERTEX,), baseline_frontend=GEMINI),
    _build_passthrough_feature(CHAT, bodies.OPENAI, replies.encode_openai),
    _build_passthrough_feature(MESSAGES, bodies.ANTHROPIC, replies.encode_anthropic),
    _build_passthrough_feature(RESPONSES, bodies.OPENAI, replies.encode_responses, "responses"),
    _CONTEXT_CACHE,
    replace(
        _CONTEXT_CACHE,
        title="Automatic context cache, prompt cached implicitly",
        frontends=(GEMINI, MESSAGES),
        is_applied=lambda sent, headers, reply: b'"cachedContent"' not in sent.body,
        build_request=partial(_build_growing_history, user_text=IMPLICIT_CACHE_TEXT),
    ),
    _Feature(
        "Affinity, with two keys",
        _GENERATING,
        get_settings=partial(_get_gemini_settings, GEMINI_API_KEY=f"{KEY},second-key-0002"),
        get_baseline_settings=_get_gemini_settings,
    ),
    _CACHE_MISS,
    replace(
        _CACHE_MISS,
        title="Response cache, hit",
        is_applied=lambda sent, headers, reply: headers["X-Bridge-Cache"] == "hit",
        repeats_request=True,
    ),
    _Feature(
        "Flex",
        member={"service_tier": "flex"},
        is_applied=lambda sent, headers, reply: b'"flex"' in sent.body,
    ),
    _Feature("Tracing", get_settings=_get_tracing_settings, is_traced=True),
    _Feature(
        "Tracing with content",
        _GENERATING,
        get_settings=partial(_get_tracing_settings, **_CAPTURE),
        is_traced=True,
    ),
)
ROWS = [
    *(each.build_row(frontend) for each in _FEATURES for frontend in each.frontends),
    Row(
        _REPAIR.title,
        "Library",
        _REPAIR.unit,
        _REPAIR.sizes,
        partial(_prepare_library, _build_tools_request),
    ),
]
