"""Adapt generation requests to what a Gemini model accepts, and learn from its rejections.

A translated request is adapted before its first attempt. A request in Gemini's own format is
relayed unchanged, and only its tools are repaired, once Google has rejected them.
"""

import contextlib
from collections.abc import Hashable
from enum import IntEnum
from functools import partial

from gemini_bridge.backends.profiles import Profiles
from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Reply, Request, transform_reply
from gemini_bridge.formats.bounded_cache import BoundedCache
from gemini_bridge.formats.gemini import model_profiles
from gemini_bridge.formats.gemini.backend import tools
from gemini_bridge.formats.gemini.for_backends.stops import StopSequenceFilter
from gemini_bridge.formats.gemini_fixes import find_profile_fix, is_declaration_error

_REPAIR_LEVELS_BYTES = 2**20


class _RepairLevel(IntEnum):
    UNCHANGED = 0
    NORMALIZED = 1
    SIMPLIFIED = 2


class AdaptedRequest:
    """The `body` for one attempt, and what its reply needs."""

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.repair_level = _RepairLevel.UNCHANGED
        self.tools = tools.NormalizedTools()
        self.stop_filter: StopSequenceFilter | None = None

    def restore_reply(self, reply: Reply) -> Reply:
        """Return `reply` as it would be had Google accepted the client's own request."""
        if self.tools.aliases:
            restore_names = partial(tools.restore_names, aliases=self.tools.aliases)
            reply = transform_reply(reply, restore_names, restore_names)
        if stop_filter := self.stop_filter:
            reply = transform_reply(reply, stop_filter.filter_response, stop_filter.filter_frames)
        return reply


class GeminiAdapter:
    """Each worker learns by itself, since a forgotten correction costs one rejected attempt."""

    def __init__(self) -> None:
        self._profiles = Profiles(model_profiles.get_default_profile)
        # By member, model and tools. An entry for the member alone means that it has others, so
        # that no other member's requests are searched for their tools.
        self._repair_levels: BoundedCache[_RepairLevel] = BoundedCache(
            _REPAIR_LEVELS_BYTES, lambda level: 0
        )

    def adapt_request(self, request: Request, attempt: Attempt, body: bytes) -> AdaptedRequest:
        model = attempt.model
        adapted = AdaptedRequest(body)
        has_repairs = self._repair_levels.get(request.member.id) is not None
        translated = request.frontend_options is not None
        original = (
            tools.find_tools(body, translated=translated) if translated or has_repairs else b""
        )
        if original:
            level = _RepairLevel.NORMALIZED if translated else _RepairLevel.UNCHANGED
            if has_repairs:
                level = self._repair_levels.get(_get_key(request, model, original)) or level
            adapted.repair_level, adapted.tools = level, _repair_tools(original, level)
            adapted.body = body = tools.replace_tools(body, original, adapted.tools)
        if translated and request.metadata.has_generation_config:
            profile = self._profiles.get_profile(attempt)
            adapted.body = model_profiles.adapt_to_model(
                model, body, profile, streamed=request.operation == Operation.STREAM
            )
            if adapted.body is not body and (
                sequences := model_profiles.find_excess_stop_sequences(body)
            ):
                adapted.stop_filter = StopSequenceFilter(sequences)
        return adapted

    def learn_from_rejection(
        self, request: Request, attempt: Attempt, adapted: AdaptedRequest, message: str
    ) -> bool:
        """Return whether the next attempt will differ from `request`, which got a 400."""
        if request.frontend_options is not None:
            sent_config = model_profiles.read_generation_config(adapted.body)
            profile, streamed = (
                self._profiles.get_profile(attempt),
                request.operation == Operation.STREAM,
            )
            if fix := find_profile_fix(message, sent_config, profile, streamed=streamed):
                self._profiles.apply_fix(attempt, fix)
                return True
        return self._raise_repair_level(request, attempt.model, adapted, message)

    def _raise_repair_level(
        self, request: Request, model: str, adapted: AdaptedRequest, message: str
    ) -> bool:
        translated = request.frontend_options is not None
        if not (original := tools.find_tools(request.body, translated=translated)):
            return False
        key = _get_key(request, model, original)
        for level in list(_RepairLevel)[adapted.repair_level + 1 :]:
            if is_declaration_error(message, for_complexity=level == _RepairLevel.SIMPLIFIED):
                with contextlib.suppress(ApiError, RecursionError):  # Google's error is clearer.
                    if _repair_tools(original, level).encoded != adapted.tools.encoded:
                        self._repair_levels.put(key, level)
                        self._repair_levels.put(request.member.id, level)
                        return True
        if self._repair_levels.get(key):
            # The repair did not help, so it is not applied to later requests.
            self._repair_levels.put(key, _RepairLevel.UNCHANGED)
        return False


def _get_key(request: Request, model: str, original_tools: bytes) -> Hashable:
    return request.member.id, model, tools.get_cache_key(original_tools)


def _repair_tools(original: bytes, level: _RepairLevel) -> tools.NormalizedTools:
    if level == _RepairLevel.UNCHANGED:
        return tools.NormalizedTools()
    return tools.normalize_tools(original, simplify=level == _RepairLevel.SIMPLIFIED)
