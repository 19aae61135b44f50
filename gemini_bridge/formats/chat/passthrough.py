"""Relay a Chat Completions request and its reply without translation."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt, Tier
from gemini_bridge.formats import json, vendor_errors
from gemini_bridge.formats.chat.backend import reply
from gemini_bridge.formats.chat.backend.quirks import SAMPLING, OpenAIQuirks, fits_json_format
from gemini_bridge.formats.chat.frontend.request import KNOWN_PARAMETERS, Count
from gemini_bridge.formats.gemini.finish_reasons import STOP
from gemini_bridge.formats.gemini.for_backends.prompt import can_forward_stop_sequences
from gemini_bridge.formats.gemini.for_backends.quirks import SamplingParameter
from gemini_bridge.formats.gemini.types import ABSENT, NULL, to_list
from gemini_bridge.formats.passthrough.reply import ReplyRelay
from gemini_bridge.formats.passthrough.request import (
    Fields,
    PassthroughRequest,
    TranslationRequired,
    adapt_effort,
    check_tool_names,
    is_normalized_name,
    limit_output_tokens,
    rename_parameters,
    require_passthrough,
)
from gemini_bridge.formats.passthrough.split_body import HistoryField
from gemini_bridge.formats.texts import is_text

_PARAMETERS: dict[SamplingParameter, str] = {**SAMPLING, "topK": "top_k"}
# These change the reply's cost or structure, so they are valid only in a relayed request.
_PASSTHROUGH_ONLY = frozenset(("web_search_options", "audio", "functions", "function_call"))
_ROLES = frozenset(("user", "assistant", "system", "developer", "function"))
_find_line_ends = re.compile(rb"[\r\n]*").match


class _Function(Struct, gc=False):
    name: Raw
    arguments: Raw


class _Call(Struct, gc=False):
    id: str
    function: _Function | None = None
    custom: Raw = ABSENT
    extra_content: Raw = ABSENT


class _Message(Struct, gc=False):
    role: str
    content: Raw = ABSENT
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    # A stored reply of OpenAI's, and the fields of other formats.
    audio: None = None
    images: None = None
    parts: None = None


class _Source(Struct, gc=False):
    url: Raw = ABSENT
    data: Raw = ABSENT
    file_data: Raw = ABSENT
    file_id: None = None


class _Part(Struct, gc=False):
    type: str
    image_url: _Source | None = None
    video_url: _Source | None = None
    audio_url: _Source | None = None
    input_audio: _Source | None = None
    file: _Source | None = None


class _Declaration(Struct, gc=False):
    name: str


class _Tool(Struct, gc=False):
    type: str = "function"
    function: _Declaration | None = None
    custom: _Declaration | None = None


class _Format(Struct, gc=False):
    type: str


class _Audio(Struct, gc=False):
    # An object would name a stored custom voice.
    voice: str = ""


class _Settings(Struct, gc=False):
    model: str
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Format | None = None
    response_format: _Format | None = None
    reasoning_effort: str | None = None
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    service_tier: str | None = None
    web_search_options: dict[str, Any] | None = None
    audio: _Audio | None = None


_SETTINGS = msgspec.json.Decoder(_Settings)
_PARTS = msgspec.json.Decoder(list[_Part])


class ChatPassthrough(PassthroughRequest[OpenAIQuirks]):
    format = "chat"
    path = "/chat/completions"
    history_field = HistoryField("messages", "role")
    history_decoder = msgspec.json.Decoder(list[_Message])
    # Cursor's and Google's extensions, which only the translator implements.
    translated_fields = ("system", "extra_body", "image_config")

    def list_extra_fields(self) -> dict[str, Raw]:
        return {
            name: self.fields[name]
            for name in self.fields
            if name not in KNOWN_PARAMETERS
            and name not in _PASSTHROUGH_ONLY
            and is_normalized_name(name)
            and self.fields[name] != NULL
            and (name != "logit_bias" or self.has_field(name))
        }

    def _read_request(self, settings: bytes, history: list[_Message]) -> None:
        self._settings = parsed = _SETTINGS.decode(settings)
        self.is_streamed = bool(parsed.stream)
        if parsed.tools:
            self._has_tools = True
            check_tool_names(map(_get_tool_name, parsed.tools))
        choice = parsed.tool_choice
        if isinstance(choice, _Format):
            require_passthrough(choice.type in ("function", "custom", "allowed_tools"))
        self._is_tool_forced = choice not in (None, "auto", "none")
        self._is_choice_named = isinstance(choice, _Format)
        if parsed.web_search_options is not None:
            self._add_web_search(1)
        self._has_user_after_tool = False
        self._read_messages(history)

    def _read_messages(self, messages: Sequence[_Message]) -> None:
        """Require that each tool call has a unique id, and exactly one result after it."""
        open_ids: set[str | None] = set()
        call_ids, call_count, is_after_tool = self._call_ids, 0, False
        for message in messages:
            role = message.role
            if not is_text(message.content):
                self._read_parts(message)
            if role == "tool":
                if message.tool_call_id not in open_ids:
                    raise TranslationRequired
                open_ids.remove(message.tool_call_id)
                is_after_tool = True
                continue
            if open_ids or role not in _ROLES:
                raise TranslationRequired
            if is_after_tool and role != "assistant":
                self._has_user_after_tool = True
            is_after_tool = False
            for call in message.tool_calls or ():
                open_ids.add(call.id)
                call_ids.add(call.id)
                call_count += 1
                if call.extra_content:
                    self.has_bridge_signatures |= call.extra_content != NULL
                    self._signature_bytes += len(call.extra_content)
                if not (is_text(call.function.arguments) if call.function else call.custom):
                    raise TranslationRequired
        require_passthrough(messages and not open_ids)
        require_passthrough(len(call_ids) == call_count and "" not in call_ids)

    def _read_parts(self, message: _Message) -> None:
        if message.content in (ABSENT, NULL):
            require_passthrough(message.role == "assistant")
            return
        for part in _PARTS.decode(message.content):
            source = (
                part.image_url or part.video_url or part.audio_url or part.input_audio or part.file
            )
            if source is None:
                require_passthrough(part.type in ("text", "refusal", "thinking"))
                continue
            # Other roles cannot have media, and some servers would drop it silently.
            require_passthrough(message.role == "user" and getattr(part, part.type, 0) is source)
            self._has_pdfs |= part.type == "file"
            self._add_media(
                source.url or source.data or source.file_data,
                is_image=part.type == "image_url",
                is_base64=bool(source.data),
            )

    def _get_limits(self) -> tuple[int | None, int, str | None]:
        settings = self._settings
        limit = settings.max_completion_tokens or settings.max_tokens
        # The rejected tokens of a prediction are billed as output.
        predicted_tokens = len(self.fields.get("prediction", b""))
        return limit and limit + predicted_tokens, settings.n or 1, settings.service_tier

    def fits_backend(self, quirks: OpenAIQuirks) -> bool:
        settings, output_format = self._settings, self._settings.response_format
        stop_sequences = to_list(settings.stop or None)
        # The translator restores the reasoning that clients drop from their history.
        restores_reasoning = (
            quirks.demands_reasoning or quirks.demands_signatures or quirks.restores_reasoning
        )
        return (
            super().fits_backend(quirks)
            and not (restores_reasoning and (self._has_tools or self._call_ids))
            and (quirks.user_after_tool or not self._has_user_after_tool)
            # llama.cpp ignores a `tool_choice` that names a tool.
            and not (self._is_choice_named and quirks.schema_constraints == "simple")
            and fits_json_format(output_format.type if output_format else None, quirks)
            and (not stop_sequences or can_forward_stop_sequences(stop_sequences, quirks))
        )

    def build_fields(self, model: str, quirks: OpenAIQuirks, service_tier: Tier) -> Fields:
        settings = self._settings
        fields: Fields = self.fields | {"model": model}
        rename_parameters(fields, _PARAMETERS, quirks)
        # Stored completions are visible to every user of the vendor's account.
        for name in ("max_completion_tokens", "max_tokens", "store", "metadata"):
            fields.pop(name, None)
        limit = settings.max_completion_tokens or settings.max_tokens
        if limit and (name := quirks.fields.get("maxOutputTokens", "")):
            fields[name] = limit_output_tokens(limit, quirks)
        adapt_effort(fields, "reasoning_effort", settings.reasoning_effort, quirks)
        if self._has_tools and quirks.effort_with_tools:
            fields["reasoning_effort"] = quirks.effort_with_tools
        self._adapt_service_tier(fields, service_tier, quirks.service_tiers)
        if self.is_streamed and quirks.stream_options:
            fields["stream_options"] = (settings.stream_options or {}) | {"include_usage": True}
        else:
            fields.pop("stream_options", None)
        return fields

    def create_relay(self, attempt: Attempt, quirks: OpenAIQuirks) -> ReplyRelay:
        return _ChatRelay(attempt, quirks, self._settings)


def _get_tool_name(tool: _Tool) -> str:
    declaration = {"function": tool.function, "custom": tool.custom}.get(tool.type)
    return declaration.name if declaration else ""


class _Output(Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    audio: dict[str, Raw] | None = None
    tool_calls: "list[_OutputCall] | None" = None


class _OutputCall(Struct, gc=False):
    function: Raw = ABSENT


class _Choice(Struct, gc=False):
    delta: _Output | None = None
    message: _Output | None = None
    finish_reason: str | None = None
    error: Any = None


class _Reply(reply.Envelope, gc=False):
    choices: list[_Choice] | None = None


_REPLY = msgspec.json.Decoder(_Reply, strict=False)
_EMPTY_CALL_BYTES = len('{"arguments":""}')


class _ChatRelay(ReplyRelay):
    final_event = b"data: [DONE]\n\n"

    def __init__(self, attempt: Attempt, quirks: OpenAIQuirks, settings: _Settings) -> None:
        super().__init__(attempt)
        self._may_be_truncated = reply.may_be_truncated(attempt, quirks)
        self._includes_usage = (settings.stream_options or {}).get("include_usage")
        self._unfinished_count = settings.n or 1
        self._has_search_fee = settings.web_search_options is not None
        self._usage_payloads: list[bytes] = []
        self._has_choices = False

    def read_block(self, block: bytes) -> bytes:
        """Remove the usage chunk unless the client requested it, since it has no `choices[0]`."""
        block = super().read_block(block)
        while self._usage_payloads:
            before, payload, after = block.rpartition(self._usage_payloads.pop())
            if payload and (line_ends := _find_line_ends(after)):
                block = before[: before.rfind(b"\n") + 1] + after[line_ends.end() :]
        return block

    def read_payload(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self.has_final_event = True
            self.finish_reason = self.finish_reason or (STOP if self._has_choices else "")
            return
        chunk, attempt = json.decode_reply(payload, _REPLY), self.attempt
        chunk.read_status(payload, attempt, self._may_be_truncated)
        if not chunk.choices:
            if chunk.usage and not self._includes_usage:
                self._usage_payloads.append(payload)
            return
        if not self._has_choices:
            self._has_choices, attempt.reported.searches = True, int(self._has_search_fee)
        for choice in chunk.choices:
            if output := choice.delta or choice.message:
                text = output.content or output.reasoning_content or output.reasoning
                attempt.output_bytes += len(text or output.refusal or "")
                if output.tool_calls or output.audio:
                    attempt.output_bytes += _measure_other_output(output)
            if choice.error:
                raise vendor_errors.parse_embedded_error(choice.error)
            if choice.finish_reason or (choice.message and not choice.delta):
                reason = reply.read_finish_reason(choice.finish_reason or "stop")
                self._unfinished_count -= 1
                if self._unfinished_count <= 0 or choice.message:
                    self.finish_reason = reason


def _measure_other_output(output: _Output) -> int:
    sizes = [max(len(call.function) - _EMPTY_CALL_BYTES, 1) for call in output.tool_calls or ()]
    return sum(sizes) + len(output.audio or ())
