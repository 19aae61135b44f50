"""Parse a unary or streamed interaction for its id, status, token usage and output files."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt, Tier
from gemini_bridge.core.errors import ApiError, Interrupted
from gemini_bridge.core.request import Frames
from gemini_bridge.core.usage import Media, Usage
from gemini_bridge.formats import json, sse
from gemini_bridge.formats.gemini.errors import parse_embedded_error
from gemini_bridge.formats.gemini.searches import QueryCounter
from gemini_bridge.formats.gemini.types import ABSENT, to_list
from gemini_bridge.formats.interactions.errors import attach_upstream_code

_DONE = b"[DONE]"
_RUNNING = ("queued", "in_progress")
_FAILED_STATUSES = ("failed", "budget_exceeded")
_TIERS: dict[str | None, Tier] = {"flex": "flex", "priority": "priority"}
# The steps up to the last of these are the history, which an earlier request paid for.
_INPUT_STEPS = ("user_input", "function_result")
_MAX_BUFFERED_BYTES = 2**16
_may_contain_update = re.compile(rb'"(?:interaction|uri)"').search


class _ToolCount(Struct, gc=False):
    type: str | None = None
    count: int | None = None


class _Modality(Struct, gc=False):
    modality: str | None = None
    tokens: int | None = None


class _Usage(Struct, gc=False):
    total_input_tokens: int = 0
    total_output_tokens: int = 0
    total_thought_tokens: int = 0
    total_cached_tokens: int = 0
    total_tool_use_tokens: int = 0
    input_tokens_by_modality: list[_Modality] | None = None
    cached_tokens_by_modality: list[_Modality] | None = None
    output_tokens_by_modality: list[_Modality] | None = None
    tool_use_tokens_by_modality: list[_Modality] | None = None
    grounding_tool_count: list[_ToolCount] | None = None


class _Content(Struct, gc=False):
    """A content item, or a delta of one in a stream."""

    type: str | None = None
    uri: str | None = None
    text: Raw = ABSENT
    arguments: Raw = ABSENT
    search_type: str | None = None


class _Step(Struct, gc=False):
    type: str = ""
    content: list[_Content] | _Content | str | None = None
    arguments: Raw = ABSENT
    search_type: str | None = None


class Interaction(Struct, gc=False):
    id: str | None = None
    status: str | None = None
    usage: _Usage | None = None
    service_tier: str | None = None
    environment_id: str | None = None
    steps: list[_Step] | None = None
    error: Any = None

    @property
    def is_running(self) -> bool:
        return self.status in _RUNNING

    @property
    def has_ended(self) -> bool:
        return bool(self.status) and not self.is_running

    @property
    def reported_usage(self) -> Usage:
        usage = self.usage or _Usage()
        tool_counts = usage.grounding_tool_count or ()
        result = Usage(
            usage.total_input_tokens,
            usage.total_output_tokens,
            usage.total_thought_tokens,
            usage.total_cached_tokens,
            usage.total_tool_use_tokens,
            prompt_media=_convert_modalities(usage.input_tokens_by_modality),
            cached_media=_convert_modalities(usage.cached_tokens_by_modality),
            output_media=_convert_modalities(usage.output_tokens_by_modality),
            tool_prompt_media=_convert_modalities(usage.tool_use_tokens_by_modality),
            searches=sum(item.count or 0 for item in tool_counts if item.type == "google_search"),
            maps_queries=sum(item.count or 0 for item in tool_counts if item.type == "google_maps"),
        )
        # `grounding_tool_count` is often absent, so the steps count too.
        query_counter = QueryCounter()
        for step in takewhile(lambda s: s.type not in _INPUT_STEPS, reversed(self.steps or ())):
            query_counter.add_step(step.type, step.arguments, step.search_type)
        query_counter.update_usage(result)
        return result

    @property
    def tier(self) -> Tier:
        return _TIERS.get(self.service_tier, "")

    @property
    def output_uris(self) -> list[str]:
        """The URIs of the media files that the model generated."""
        outputs = [step.content for step in self.steps or () if step.type == "model_output"]
        contents = [item for output in outputs for item in to_list(output)]
        return [item.uri for item in contents if isinstance(item, _Content) and item.uri]


class _Event(Struct, gc=False):
    interaction: Interaction | None = None
    status: str | None = None
    step: _Step | None = None
    delta: _Content | None = None
    error: Any = None


_INTERACTION = msgspec.json.Decoder(Interaction, strict=False)
_EVENT = msgspec.json.Decoder(_Event, strict=False)


def parse_interaction(body: bytes) -> Interaction:
    return json.decode_reply(body, _INTERACTION)


def iter_updates(block: bytes) -> Iterator[Interaction]:
    """Yield the interaction updates and the generated files in the event `block`."""
    if not _may_contain_update(block):
        return
    for payload in filter(_may_contain_update, sse.parse_payloads(block)):
        event = json.decode_reply(payload, _EVENT)
        steps = [event.step or _Step("model_output", event.delta)]
        yield event.interaction or Interaction(steps=steps)


def check_unary_reply(body: bytes, attempt: Attempt) -> None:
    """Raise unless `body` is an interaction, and record its usage in `attempt`."""
    interaction = parse_interaction(body)
    if not interaction.status:
        if interaction.error:
            raise _parse_error(interaction.error)
        raise Interrupted(502, "The upstream returned 200 with no interaction in the body.")
    _update_attempt(interaction, attempt)


def relay_stream(
    chunks: Iterable[bytes],
    attempt: Attempt,
    *,
    buffer_start: bool,
    resumed: bool = False,
    request_body: bytes = b"{}",
) -> Frames:
    """Yield `chunks` as complete events. Raise on an error event or a truncated stream.

    With `buffer_start`, events are buffered until the first step, so that an early failure can be
    retried. A `resumed` stream can start after its last event.
    """
    buffer, has_ended = b"", False
    query_counter = QueryCounter()
    try:
        for block in sse.iter_blocks(chunks):
            for payload in sse.parse_payloads(block):
                if payload == _DONE:
                    has_ended |= resumed
                    continue
                event = json.decode_reply(payload, _EVENT)
                if event.error:
                    if not buffer_start and (before := _get_events_before(payload, block)):
                        yield buffer + before
                    raise _parse_error(event.error)
                if delta := event.delta:
                    attempt.output_bytes += len(delta.text) + len(delta.arguments)
                    query_counter.add_step(delta.type or "", delta.arguments, delta.search_type)
                elif step := event.step:
                    query_counter.add_step(step.type, step.arguments, step.search_type)
                else:
                    update = event.interaction or Interaction(status=event.status)
                    _update_attempt(update, attempt)
                    has_ended |= update.has_ended
                buffer_start = buffer_start and not (event.step or delta or has_ended)
            buffer += block
            if not buffer_start or len(buffer) > _MAX_BUFFERED_BYTES:
                yield buffer
                buffer, buffer_start = b"", False
    finally:
        if not has_ended and attempt.output_bytes:
            query_counter.add_unreported_query(request_body)
        query_counter.update_usage(attempt.reported)
    if not has_ended:
        raise Interrupted(502, "The upstream's stream stopped before the interaction was finished.")


def _get_events_before(payload: bytes, block: bytes) -> bytes:
    start = max(block.find(payload), 0)
    blank_line = max(block.rfind(b"\n\n", 0, start), block.rfind(b"\n\r\n", 0, start))
    return block[: block.index(b"\n", blank_line + 1) + 1] if blank_line >= 0 else b""


def _convert_modalities(counts: list[_Modality] | None) -> tuple[Media, ...]:
    if not counts:
        return ()
    return tuple([Media(str(item.modality).upper(), item.tokens) for item in counts])


def _update_attempt(interaction: Interaction, attempt: Attempt) -> None:
    if interaction.usage:
        attempt.reported, attempt.tier = interaction.reported_usage, interaction.tier
    if interaction.status in _FAILED_STATUSES:
        attempt.abnormal_finish = interaction.status.upper()


def _parse_error(upstream_error: Any) -> ApiError:
    return attach_upstream_code(parse_embedded_error(upstream_error), upstream_error)
