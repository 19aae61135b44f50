"""Translate a `/v1/chat/completions` request into a Gemini request."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.core.request import FrontendOptions
from gemini_bridge.formats import json
from gemini_bridge.formats.chat.frontend.messages import Message, translate_messages
from gemini_bridge.formats.chat.frontend.tools import (
    Choice,
    Tool,
    translate_tools,
)
from gemini_bridge.formats.gemini.for_frontends.request import (
    GeminiRequest,
    drop_nulls,
    translate_effort,
    translate_response_format,
    translate_service_tier,
    write_request,
)
from gemini_bridge.formats.gemini.for_frontends.tool_calls import ToolCallTracker
from gemini_bridge.formats.gemini.types import ABSENT, to_list

T = TypeVar("T", bound=Struct)
Count = Annotated[int, msgspec.Meta(ge=1)]

# These configure OpenAI's billing, storage or latency, and do not affect the output.
_IGNORED = frozenset(
    {
        *("user", "safety_identifier", "metadata", "store", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "verbosity",  # A hint that Gemini has no field for.
    }
)
# Unsupported parameters, which are accepted only at these no-op values.
_NEUTRAL_VALUES: Mapping[str, Any] = {
    "logit_bias": {},
    "functions": [],
}


class _Schema(Struct):
    schema: dict[str, Any] | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _ImageConfig(Struct, forbid_unknown_fields=True):
    aspect_ratio: str | None = None
    image_size: str | None = None


class _ThinkingConfig(Struct, forbid_unknown_fields=True):
    thinking_level: str | None = None
    thinkingLevel: str | None = None
    thinking_budget: int | None = None
    thinkingBudget: int | None = None
    include_thoughts: bool | None = None
    includeThoughts: bool | None = None

    def build_fields(self) -> dict[str, Any]:
        budget = self.thinkingBudget if self.thinking_budget is None else self.thinking_budget
        config: dict[str, Any] = {} if budget is None else {"thinkingBudget": budget}
        if level := self.thinking_level or self.thinkingLevel:
            config = translate_effort(level, "extra_body.google.thinking_config.thinking_level")
        if self.include_thoughts or self.includeThoughts:
            config["includeThoughts"] = True
        return config


class _Google(Struct, forbid_unknown_fields=True):
    thinking_config: _ThinkingConfig | None = None
    safety_settings: list[dict[str, Any]] | None = None
    cached_content: str | None = None


class _ExtraBody(Struct, forbid_unknown_fields=True):
    google: _Google | None = None


class ChatRequest(Struct):
    model: str
    messages: list[Message[Raw]] | Message[Raw]
    # Anthropic's field, which Cursor sends.
    system: Raw = ABSENT
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    tools: list[Tool[Raw]] | Tool[Raw] | None = None
    tool_choice: str | Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    reasoning_effort: str | None = None
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    n: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    service_tier: str | None = None
    modalities: list[str] | None = None
    image_config: _ImageConfig | None = None
    extra_body: _ExtraBody | None = None
    # Only a label, which is not sent upstream.
    user: Any = None

    @property
    def one_call_only(self) -> bool:
        choice = self.tool_choice
        return self.parallel_tool_calls is False or (
            isinstance(choice, Choice) and bool(choice.disable_parallel_tool_use)
        )


KNOWN_PARAMETERS = _IGNORED.union(ChatRequest.__struct_fields__)


def read_parameters(body: bytes, cls: type[T]) -> T:
    """Decode `body` as the struct `cls`. Raise a 400 naming any parameter that would be dropped."""
    json.check_utf8(body := json.strip_bom(body))
    known_only: msgspec.json.Decoder[T] = _get_decoder(cls, known_only=True)
    with contextlib.suppress(ApiError):
        return json.decode_request(body, known_only)  # One pass, for nearly every request.
    request: T = json.decode_request(body, _get_decoder(cls, known_only=False))
    for name, raw in json.decode_request(body, json.FIELDS).items():
        if name not in request.__struct_fields__ and name not in _IGNORED:
            value = json.decode_request(bytes(raw), json.ANY)
            if value is not None and value != _NEUTRAL_VALUES.get(name):
                raise BadParameter(name[:100], "cannot be used with this bridge. Omit it.")
    return request


@functools.cache
def _get_decoder(cls: type[Struct], *, known_only: bool) -> msgspec.json.Decoder[Any]:
    if known_only:
        ignored = [(name, Raw, ABSENT) for name in _IGNORED - set(cls.__struct_fields__)]
        cls = msgspec.defstruct("Known", ignored, bases=(cls,), forbid_unknown_fields=True)
    return msgspec.json.Decoder(cls, strict=False)


def read_chat(body: bytes) -> ChatRequest:
    request = read_parameters(body, ChatRequest)
    request.model = request.model.removeprefix("models/")
    return request


def build_gemini_request(request: ChatRequest, tracker: ToolCallTracker) -> GeminiRequest:
    messages = to_list(request.messages)
    body = translate_messages(
        messages, tracker, request.system, keep_raw=True, keep_system_order=True
    )
    body |= translate_tools(to_list(request.tools), request.tool_choice)
    body |= translate_service_tier(request.service_tier)
    config = _build_generation_config(request)
    if request.extra_body and (google := request.extra_body.google):
        extras = {"safetySettings": google.safety_settings, "cachedContent": google.cached_content}
        body |= {name: value for name, value in extras.items() if value}
        if google.thinking_config and (thinking := google.thinking_config.build_fields()):
            if request.reasoning_effort and thinking != {"includeThoughts": True}:
                raise BadParameter("reasoning_effort", "and `thinking_config` overlap. Send one.")
            config["thinkingConfig"] = config.get("thinkingConfig", {}) | thinking
    if config:
        body["generationConfig"] = config
    return write_request(body)


def build_frontend_options(request: ChatRequest) -> FrontendOptions:
    schema = request.response_format and request.response_format.json_schema
    functions = [tool.function or tool for tool in to_list(request.tools)]
    strict_tools = [function.name for function in functions if function.strict and function.name]
    return FrontendOptions(bool(schema and schema.strict), frozenset(strict_tools))


def _build_generation_config(request: ChatRequest) -> dict[str, Any]:
    stop, seed = request.stop or None, request.seed
    config: dict[str, Any] = {
        "maxOutputTokens": request.max_completion_tokens or request.max_tokens,
        "temperature": request.temperature,
        "topP": request.top_p,
        "topK": request.top_k,
        "stopSequences": [stop] if isinstance(stop, str) else stop,
        "seed": seed and seed % 2**31,  # OpenAI's seeds have 64 bits, and Gemini's 32.
        # Some models reject these even at the values that many clients send by default.
        "candidateCount": None if request.n == 1 else request.n,
        "frequencyPenalty": request.frequency_penalty or None,
        "presencePenalty": request.presence_penalty or None,
        "responseLogprobs": request.logprobs or None,
        "logprobs": request.top_logprobs or None,
        "thinkingConfig": translate_effort(request.reasoning_effort, "reasoning_effort") or None,
    }
    modalities = {name.upper() for name in request.modalities or ()}
    if modalities - {"TEXT", "IMAGE"}:
        raise BadParameter("modalities", "can contain only text and image.")
    if "IMAGE" in modalities:
        config["responseModalities"] = sorted(modalities, reverse=True)
    if image := request.image_config:
        size = {"aspectRatio": image.aspect_ratio, "imageSize": image.image_size}
        config["imageConfig"] = {name: value for name, value in size.items() if value} or None
    if output := request.response_format:
        spec, path = output.json_schema or _Schema(), "response_format.json_schema.schema"
        config |= translate_response_format(output.type, spec.schema, spec.description, path)
    return drop_nulls(config)
