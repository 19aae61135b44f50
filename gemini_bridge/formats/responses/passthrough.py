"""Relay a Responses API request and its reply without translation."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt, Tier
from gemini_bridge.formats import json, vendor_errors
from gemini_bridge.formats.chat.backend.quirks import OpenAIQuirks, fits_json_format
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
from gemini_bridge.formats.responses.backend.reply import Status
from gemini_bridge.formats.responses.backend.request import ENCRYPTED_REASONING, MIN_OUTPUT_TOKENS
from gemini_bridge.formats.texts import is_object, is_text

# The client runs these tools, so they have no fee and no stored state.
_CLIENT_TOOLS = frozenset(
    ("function", "custom", "namespace", "local_shell", "apply_patch", "computer")
) | {"computer_use_preview"}
_CALLS = frozenset(
    ("function_call", "custom_tool_call", "local_shell_call", "shell_call", "apply_patch_call")
) | {"computer_call"}
_RESULTS = frozenset(f"{name}_output" for name in _CALLS)
_ENCRYPTED_ITEMS = ("reasoning", "compaction")
_OTHER_ITEMS = frozenset(
    ("message", "agent_message", "web_search_call", "tool_search_call", "tool_search_output")
) | {"additional_tools", "configuration_update", "compaction_trigger"}


class _Typed(Struct, gc=False):
    type: str


class _Tool(_Typed, gc=False):
    name: str = ""
    tools: "list[_Tool] | None" = None
    execution: str | None = None
    environment: _Typed | str | None = None


class _Part(Struct, gc=False):
    type: str = ""
    image_url: Raw = ABSENT
    file_url: Raw = ABSENT
    file_data: Raw = ABSENT
    input_audio: Raw = ABSENT
    file_id: None = None


class _Item(Struct, gc=False):
    type: str | None = None
    role: str | None = None
    content: Raw = ABSENT
    output: Raw = ABSENT
    call_id: str | None = None
    encrypted_content: Raw = ABSENT
    tools: list[_Tool] | None = None
    tool_calls: None = None


class _Text(Struct, gc=False):
    format: _Typed | None = None


class _Settings(Struct, gc=False):
    model: str
    stream: bool | None = None
    include: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Typed | None = None
    reasoning: dict[str, Any] | None = None
    text: _Text | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_tool_calls: int | None = None
    service_tier: str | None = None


_SETTINGS = msgspec.json.Decoder(_Settings)
_PARTS = msgspec.json.Decoder(list[_Part])
_PART = msgspec.json.Decoder(_Part)


class ResponsesPassthrough(PassthroughRequest[OpenAIQuirks]):
    format = "responses"
    path = "/responses"
    history_field = HistoryField("input", "call_id", "role")
    history_decoder = msgspec.json.Decoder(list[_Item] | str)
    translated_fields = (
        *("previous_response_id", "conversation", "prompt", "background"),
        *("messages", "response_format", "max_tokens", "reasoning_effort"),
    )

    def _read_request(self, settings: bytes, history: list[_Item] | str) -> None:
        self._settings = parsed = _SETTINGS.decode(settings)
        self.is_streamed = bool(parsed.stream)
        self._is_tool_forced = parsed.tool_choice not in (None, "auto", "none")
        # A compaction reads the whole prompt once more.
        self._has_hosted_tools = self.has_field("context_management")
        self._has_special_tools = False
        self._read_tools(parsed.tools or ())
        require_passthrough(history)
        if isinstance(history, list):
            self._read_items(history)

    def _read_tools(self, tools: Sequence[_Tool]) -> None:
        check_tool_names([tool.name for tool in tools if tool.type == "function"])
        for tool in tools:
            self._has_special_tools |= tool.type != "function"
            if tool.type.startswith("web_search"):
                self._add_web_search(self._settings.max_tool_calls)
            elif tool.type == "tool_search":
                self._has_hosted_tools |= tool.execution != "client"
            elif tool.type == "shell":
                require_passthrough(tool.environment == _Typed("local"))
            else:
                require_passthrough(tool.type in _CLIENT_TOOLS)
            self._read_tools(tool.tools or ())

    def _read_items(self, items: Sequence[_Item]) -> None:
        """Require that each tool call has a unique id and one result, and no item is stored."""
        open_ids: set[str | None] = set()
        for item in items:
            item_type = item.type or (item.role and "message")
            if item_type in _CALLS:
                require_passthrough(item.call_id and item.call_id not in self._call_ids)
                self._call_ids.add(item.call_id or "")
                open_ids.add(item.call_id)
            elif item_type in _RESULTS:
                require_passthrough(item.call_id in open_ids)
                open_ids.remove(item.call_id)
                self._read_parts(item.output)
            elif item_type in _ENCRYPTED_ITEMS:
                # Without its content, the vendor would look the item up by its id.
                require_passthrough(len(item.encrypted_content) > len(NULL))
                self._signature_bytes += len(item.encrypted_content)
                self.has_bridge_signatures |= bool(is_bridge_signature(item.encrypted_content))
            else:
                require_passthrough(item_type in _OTHER_ITEMS and item.role != "tool")
                self._read_parts(item.content)
                if item.tools:
                    self._has_special_tools = True
                    self._read_tools(item.tools)
        require_passthrough(not open_ids)

    def _read_parts(self, content: Raw) -> None:
        if is_text(content) or content in (ABSENT, NULL):
            return
        for part in [_PART.decode(content)] if is_object(content) else _PARTS.decode(content):
            self._has_pdfs |= part.type == "input_file"
            for source in (part.image_url, part.file_url, part.file_data, part.input_audio):
                if source and source != NULL:
                    is_image, is_audio = source is part.image_url, source is part.input_audio
                    self._add_media(source, is_image=is_image, is_base64=is_audio)

    def _get_limits(self) -> tuple[int | None, int, str | None]:
        limit = self._settings.max_output_tokens
        return limit and max(limit, MIN_OUTPUT_TOKENS), 1, self._settings.service_tier

    def fits_backend(self, quirks: OpenAIQuirks) -> bool:
        output_format = (self._settings.text or _Text()).format
        return (
            super().fits_backend(quirks)
            and (quirks.special_tools or not self._has_special_tools)
            and fits_json_format(output_format.type if output_format else None, quirks)
        )

    def build_fields(self, model: str, quirks: OpenAIQuirks, service_tier: Tier) -> Fields:
        settings = self._settings
        # A stored response would be readable by every user of the vendor's key.
        fields: Fields = self.fields | {"model": model, "store": False}
        fields.pop("storage_routing", None)
        rename_parameters(fields, {"temperature": "temperature", "topP": "top_p"}, quirks)
        if (limit := self._get_limits()[0]) and quirks.fields.get("maxOutputTokens"):
            fields["max_output_tokens"] = limit_output_tokens(limit, quirks)
        else:
            fields.pop("max_output_tokens", None)
        self._adapt_service_tier(fields, service_tier, quirks.service_tiers)
        if not quirks.efforts:
            fields.pop("reasoning", None)
            return fields
        if ENCRYPTED_REASONING not in (include := settings.include or []):
            fields["include"] = [*include, ENCRYPTED_REASONING]
        if settings.reasoning:
            fields["reasoning"] = reasoning = dict(settings.reasoning)
            adapt_effort(reasoning, "effort", str(reasoning.get("effort") or ""), quirks)
            if not quirks.reasoning_summaries:
                reasoning.pop("summary", None)
        return fields

    def create_relay(self, attempt: Attempt, quirks: OpenAIQuirks) -> ReplyRelay:
        return _ResponsesRelay(attempt)


class ByReferencePassthrough(ResponsesPassthrough):
    """For a client that sends back only the ids of items, unless it has set `store` to false."""

    def _read_request(self, settings: bytes, history: list[_Item] | str) -> None:
        require_passthrough(self.fields.get("store") == Raw(b"false"))
        super()._read_request(settings, history)


class _Action(Struct, gc=False):
    type: str = "search"


class _OutputItem(Struct, gc=False):
    type: str = ""
    action: Raw = ABSENT


class _Event(Status, gc=False):
    """A stream event, or a whole response."""

    type: str = ""
    delta: Raw = ABSENT
    item: _OutputItem | None = None
    response: "_Event | None" = None
    output: list[_OutputItem] | None = None


_EVENT = msgspec.json.Decoder(_Event, strict=False)
_ACTION: msgspec.json.Decoder[_Action | None] = msgspec.json.Decoder(_Action | None)


class _ResponsesRelay(ReplyRelay):
    def read_payload(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            return
        event, usage = json.decode_reply(payload, _EVENT), self.attempt.reported
        if event.delta:
            self.attempt.output_bytes += max(len(event.delta), 3) - 2
        elif event.type == "error":
            raise vendor_errors.parse_embedded_error(
                event.error or json.decode_reply(payload, json.ANY)
            )
        elif event.item and event.type == "response.output_item.done":
            self.attempt.output_bytes += 1
            usage.searches += _is_billed_search(event.item)
        elif event.response or not event.type:
            response = event.response or event
            self.attempt.output_bytes += len(response.output or ())
            search_count = sum(map(_is_billed_search, response.output or ()))
            usage.searches = max(usage.searches, search_count)
            self.finish_reason = response.read_status(usage) or self.finish_reason


def _is_billed_search(item: _OutputItem) -> bool:
    """Return whether `item` is a search. Opening a page, or finding text in one, has no fee."""
    if item.type != "web_search_call":
        return False
    action = json.decode_reply(bytes(item.action or NULL), _ACTION)
    return action is None or action.type == "search"
