"""Relay a Messages request and its reply without translation."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt, Tier
from gemini_bridge.core.usage import BYTES_PER_TOKEN
from gemini_bridge.formats import json, vendor_errors
from gemini_bridge.formats.anthropic.backend.quirks import (
    EFFORTS,
    SAMPLING,
    AnthropicQuirks,
    restrict_sampling,
)
from gemini_bridge.formats.anthropic.backend.reply import FINISH_REASONS, TokenCounts
from gemini_bridge.formats.anthropic.backend.request import CACHE_CONTROL, MIN_THINKING_BUDGET
from gemini_bridge.formats.gemini.finish_reasons import STOP
from gemini_bridge.formats.gemini.types import ABSENT, NULL
from gemini_bridge.formats.passthrough.reply import ReplyRelay
from gemini_bridge.formats.passthrough.request import (
    Fields,
    PassthroughRequest,
    adapt_effort,
    check_tool_names,
    is_bridge_signature,
    limit_output_tokens,
    rename_parameters,
    require_passthrough,
)
from gemini_bridge.formats.passthrough.split_body import HistoryField
from gemini_bridge.formats.texts import is_object, is_text

# The types that Anthropic defines and the client runs, without their dates.
_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "browser_toolset_", "memory_", "wait_")
# Anthropic runs these, and bills their results as input tokens.
_HOSTED_TOOLS = ("web_fetch_", "tool_search_tool_")
# An upper bound for the definition that Anthropic adds to the prompt for one such tool.
_TOOL_DEFINITION_TOKENS = 10_000
_MIN_CACHEABLE_BYTES = 1024 * BYTES_PER_TOKEN
_is_valid_id = re.compile(r"[\w-]+", re.ASCII).fullmatch


class _Typed(Struct, gc=False):
    type: str = ""


class _Source(_Typed, gc=False):
    data: Raw = ABSENT
    url: Raw = ABSENT
    content: Raw = ABSENT
    file_id: None = None


class _Block(Struct, gc=False):
    type: str
    id: str = ""
    tool_use_id: str = ""
    signature: Raw = ABSENT
    source: _Source | str | None = None
    content: Raw = ABSENT
    tool: _Typed | None = None
    file_id: None = None


class _Message(Struct, gc=False):
    role: str
    content: list[_Block] | str = ""
    tool_calls: None = None


class _Tool(Struct, gc=False):
    type: str | None = None
    name: str = ""
    strict: bool | None = None
    max_uses: int | None = None


class _Thinking(_Typed, gc=False):
    budget_tokens: int | None = None


class _ContextManagement(Struct, gc=False):
    edits: list[_Typed] = []


class _Resumption(Struct, gc=False):
    token: None = None


class _Settings(Struct, gc=False):
    model: str
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stream: bool | None = None
    system: Raw = ABSENT
    tools: list[_Tool] | None = None
    tool_choice: _Typed | None = None
    thinking: _Thinking | None = None
    output_config: dict[str, Raw] | None = None
    temperature: float | None = None
    stop_sequences: list[str] | None = None
    service_tier: str | None = None
    context_management: _ContextManagement | None = None
    resumption: _Resumption | None = None


_SETTINGS = msgspec.json.Decoder(_Settings)
_BLOCKS: msgspec.json.Decoder[list[_Block]] = msgspec.json.Decoder(list[_Block])
_BLOCK = msgspec.json.Decoder(_Block)
_EFFORT: msgspec.json.Decoder[str | None] = msgspec.json.Decoder(str | None)
# Deeper than a document in a search result in a tool result.
_MAX_DEPTH = 6


class MessagesPassthrough(PassthroughRequest[AnthropicQuirks]):
    format = "messages"
    path = "/v1/messages"
    history_field = HistoryField("messages", "role")
    history_decoder = msgspec.json.Decoder(list[_Message])
    forwarded_headers = ("anthropic-beta",)
    translated_fields = ("container", "thread", "mcp_servers")
    # These select another model, account or price, or belong to Vertex AI's request.
    removed_fields = (
        *("fallbacks", "speed", "billing_policy", "user_profile_id", "workspace_id"),
        "anthropic_version",
    )

    def _read_request(self, settings: bytes, history: list[_Message]) -> None:
        self._settings = parsed = _SETTINGS.decode(settings)
        self.is_streamed = bool(parsed.stream)
        self._effort = _EFFORT.decode((parsed.output_config or {}).get("effort", NULL))
        self._is_tool_forced = (parsed.tool_choice or _Typed()).type in ("any", "tool")
        self._read_tools(parsed.tools or ())
        require_passthrough(not any(map(str.isspace, parsed.stop_sequences or ())))
        edits = parsed.context_management.edits if parsed.context_management else ()
        # A compaction reads the whole prompt once more.
        self._has_hosted_tools |= any(edit.type.startswith("compact") for edit in edits)
        self._read_nested_blocks(parsed.system, 0)
        self._read_messages(history)

    def _read_tools(self, tools: Sequence[_Tool]) -> None:
        self._has_tools = bool(tools)
        check_tool_names([tool.name for tool in tools if tool.type in (None, "custom")])
        for tool in tools:
            if tool.type is None or tool.type == "custom":
                continue
            self._hidden_tokens += _TOOL_DEFINITION_TOKENS
            if tool.type.startswith("web_search_"):
                self._add_web_search(tool.max_uses)
            elif tool.type.startswith(_HOSTED_TOOLS):
                self._has_hosted_tools = True
            else:
                require_passthrough(tool.type.startswith(_CLIENT_TOOLS))

    def _read_messages(self, messages: Sequence[_Message]) -> None:
        """Require that each tool call has a unique id, and its result in the next user turn."""
        open_ids: set[str] = set()
        role = ""
        for message in messages:
            if message.role == "assistant" and role != "assistant":
                require_passthrough(not open_ids)
            role = message.role
            for block in message.content if isinstance(message.content, list) else ():
                if block.type == "tool_use":
                    require_passthrough(_is_valid_id(block.id) and block.id not in self._call_ids)
                    self._call_ids.add(block.id)
                    open_ids.add(block.id)
                elif block.type == "tool_result":
                    require_passthrough(block.tool_use_id in open_ids)
                    open_ids.remove(block.tool_use_id)
                self._read_block(block, 0)
        require_passthrough(messages and not open_ids)

    def _read_block(self, block: _Block, depth: int) -> None:
        if block.signature:
            self._signature_bytes += len(block.signature)
            self.has_bridge_signatures |= bool(is_bridge_signature(block.signature))
        if block.content:
            self._read_nested_blocks(block.content, depth + 1)
        if block.tool:
            require_passthrough(block.tool.type == "tool_reference")
        if isinstance(source := block.source, _Source):
            if source.type in ("base64", "url"):
                self._has_pdfs |= block.type == "document"
                is_base64 = source.type == "base64"
                data = source.data if is_base64 else source.url
                self._add_media(data, is_image=block.type == "image", is_base64=is_base64)
            else:
                require_passthrough(source.type in ("text", "content"))
                self._read_nested_blocks(source.content, depth + 1)

    def _read_nested_blocks(self, content: Raw, depth: int) -> None:
        if is_text(content) or content in (ABSENT, NULL):
            return
        require_passthrough(depth <= _MAX_DEPTH)
        for block in [_BLOCK.decode(content)] if is_object(content) else _BLOCKS.decode(content):
            self._read_block(block, depth)

    def _get_limits(self) -> tuple[int | None, int, str | None]:
        return self._settings.max_tokens, 1, self._settings.service_tier

    def fits_backend(self, quirks: AnthropicQuirks) -> bool:
        settings = self._settings
        has_strict_tools = any(tool.strict for tool in settings.tools or ())
        has_schema = "format" in (settings.output_config or ()) or self.has_field("output_format")
        return (
            super().fits_backend(quirks)
            and (quirks.json_output == "schema" or not (has_schema or has_strict_tools))
            and (quirks.strict_tools or not has_strict_tools)
            and bool(quirks.fields.get("stopSequences") or not settings.stop_sequences)
            and self._fits_thinking(quirks)
        )

    def _fits_thinking(self, quirks: AnthropicQuirks) -> bool:
        thinking = self._settings.thinking
        if thinking is None or thinking.type == "disabled":
            return True
        if thinking.type != "enabled":
            return quirks.thinking == "adaptive"
        return (
            (quirks.thinking == "budget" or "enabled" in quirks.other_thinking_types)
            and not self._is_tool_forced
            and MIN_THINKING_BUDGET <= (thinking.budget_tokens or 0) < self._get_limit(quirks)
        )

    def _get_limit(self, quirks: AnthropicQuirks) -> int:
        limit = self._settings.max_tokens or quirks.default_output_tokens
        return limit_output_tokens(limit, quirks)

    def build_fields(self, model: str, quirks: AnthropicQuirks, service_tier: Tier) -> Fields:
        settings = self._settings
        fields: Fields = self.fields | {"model": model, "max_tokens": self._get_limit(quirks)}
        for name in self.removed_fields:
            fields.pop(name, None)
        if settings.service_tier not in ("auto", "standard_only"):
            fields.pop("service_tier", None)
        thinking = settings.thinking.type if settings.thinking else ""
        if thinking == "disabled" and not quirks.accepts_disabled_thinking:
            del fields["thinking"]
        if settings.temperature is None:
            fields.pop("temperature", None)
        elif settings.temperature > 1:
            fields["temperature"] = settings.temperature
        rename_parameters(fields, {**SAMPLING, "stopSequences": "stop_sequences"}, quirks)
        restrict_sampling(fields, quirks, is_thinking=thinking in ("enabled", "adaptive"))
        # The default list has only the efforts that all such models share.
        if self._effort and settings.output_config and quirks.efforts != EFFORTS:
            fields["output_config"] = output_config = dict(settings.output_config)
            adapt_effort(output_config, "effort", self._effort, quirks)
        if quirks.prompt_cache and self._needs_cache_control():
            fields["cache_control"] = CACHE_CONTROL
        return fields

    def _needs_cache_control(self) -> bool:
        """Return whether the prompt is long enough to cache, and the client marked no part."""
        parts = [self.fields.get(name, ABSENT) for name in ("system", "tools", "messages")]
        return (
            "cache_control" not in self.fields
            and sum(map(len, parts)) >= _MIN_CACHEABLE_BYTES
            and not any(b'"cache_control"' in bytes(part) for part in parts)
        )

    def create_relay(self, attempt: Attempt, quirks: AnthropicQuirks) -> ReplyRelay:
        return _MessagesRelay(attempt, self.model)


class _Delta(Struct, gc=False):
    text: Raw = ABSENT
    thinking: Raw = ABSENT
    partial_json: Raw = ABSENT
    stop_reason: str | None = None


class _Started(Struct, gc=False):
    type: str = ""
    name: str | None = None


class _Event(Struct, gc=False):
    """A stream event, or a whole message."""

    type: str | None = None
    delta: _Delta | None = None
    content_block: _Started | None = None
    message: "_Event | None" = None
    error: Any = None
    model: Raw = ABSENT
    content: Raw = ABSENT
    stop_reason: str | None = None
    usage: TokenCounts | None = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)
# These end a turn of a feature that only a relayed request can use.
_FINISH_REASONS = FINISH_REASONS | dict.fromkeys(("pause_turn", "compaction"), STOP)


class _MessagesRelay(ReplyRelay):
    final_event = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'

    def __init__(self, attempt: Attempt, requested_model: str) -> None:
        super().__init__(attempt)
        self._counts = TokenCounts()
        # On resuming, Claude Code discards the thinking blocks of a reply from another model.
        self._alias = b"" if requested_model == attempt.model else json.encode(requested_model)
        self._served_model = b""

    def relay_unary(self, body: bytes) -> bytes:
        return self._restore_alias(super().relay_unary(body))

    def read_block(self, block: bytes) -> bytes:
        return self._restore_alias(super().read_block(block))

    def _restore_alias(self, data: bytes) -> bytes:
        """Return `data` with the requested name in the `model` field that was just read."""
        served_model, self._served_model = self._served_model, b""
        if not (served_model and self._alias):
            return data
        pattern = rb'("model"\s*:\s*)' + re.escape(served_model)
        return re.sub(pattern, lambda match: match[1] + self._alias, data, count=1)

    def read_payload(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            return
        event, attempt = json.decode_reply(payload, _EVENT), self.attempt
        if event.error:
            raise vendor_errors.parse_embedded_error(event.error)
        if (delta := event.delta) and not delta.stop_reason:
            attempt.output_bytes += (
                max(len(delta.text or delta.thinking or delta.partial_json), 3) - 2
            )
        elif (block := event.content_block) and block.type == "server_tool_use":
            # A stream that is cut short never reports its searches.
            attempt.reported.searches += block.name == "web_search"
        elif event.type == "message_stop":
            self.has_final_event = True
        if event.content:
            attempt.output_bytes += len(event.content) - len(b"[]")
        message = event.message or event
        if message.model:
            self._served_model = bytes(message.model)
        if message.usage:
            self._counts.merge_into_usage(message.usage, attempt.reported)
        if reason := (delta or message).stop_reason:
            self.finish_reason = _FINISH_REASONS.get(reason, "OTHER")
