"""Translate chat messages into Gemini's `contents` and `systemInstruction`."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats.chat.frontend.content import (
    decode_content,
    read_texts,
    split_blocks,
    translate_content,
    translate_result,
)
from gemini_bridge.formats.chat.types import ToolCall
from gemini_bridge.formats.gemini import signatures
from gemini_bridge.formats.gemini.for_frontends.conversation import Conversation, read_arguments
from gemini_bridge.formats.gemini.for_frontends.tool_calls import ToolCallTracker
from gemini_bridge.formats.gemini.for_frontends.turns import Call, CallPart, NewPart
from gemini_bridge.formats.gemini.types import ABSENT
from gemini_bridge.formats.texts import has_characters

# `Raw` in the frontend, and any value in the library.
Content = TypeVar("Content")


class Message(Struct, Generic[Content], gc=False):
    role: str | None = None
    content: Content = ABSENT  # type: ignore[assignment]
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # Generated images, as the frontend returns them.
    images: list[Any] | None = None
    # Declared so that they are rejected rather than dropped.
    function_call: Any = None
    audio: Any = None
    parts: Any = None


_ROLES: dict[str | None, str] = {
    "user": "user",
    **dict.fromkeys(("assistant", "model"), "model"),
    **dict.fromkeys(("tool", "function"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}


def translate_messages(
    messages: Sequence[Message[Any]],
    tracker: ToolCallTracker,
    system: Any = None,
    *,
    keep_raw: bool = False,
    keep_system_order: bool = False,
) -> dict[str, Any]:
    """Return Gemini's fields for `messages`. With `keep_raw`, call arguments contain `Raw`.

    With `keep_system_order`, only the leading system messages join `systemInstruction`. A later one
    stays in position as user text, so that it does not change the prefix that Gemini caches.
    """
    history = _History(tracker, keep_raw, keep_system_order)
    history.conversation.system += read_texts(decode_content(system), "system")
    for index, message in enumerate(messages):
        try:
            history.add_message(message, index)
        except BadParameter as error:
            raise error.add_parent(f"messages[{index}]") from None
    history.restore_signatures()
    return history.conversation.build_fields("messages")


class _History:
    """Reads the messages in order. An error's parameter is relative to its message."""

    def __init__(self, tracker: ToolCallTracker, keep_raw: bool, keep_system_order: bool) -> None:
        self.conversation = Conversation()
        self._tracker = tracker
        self._keep_raw = keep_raw
        self._keep_system_order = keep_system_order
        self._system_message_count = 0
        # Signatures matter only from the user message before the latest calls.
        self._has_new_user_message = False
        # Each such unsigned call's part, with the arguments as the client sent them.
        self._unsigned_calls: list[tuple[CallPart, str | dict[str, Any] | None]] = []

    def add_message(self, message: Message[Any], index: int) -> None:
        if message.function_call or message.audio or message.parts:
            name = next(n for n in ("function_call", "audio", "parts") if getattr(message, n))
            raise BadParameter(name, "is not supported. Use content or tool_calls.")
        role = _ROLES.get(message.role) or _ROLES.get((message.role or "").lower(), "user")
        media: Sequence[NewPart]
        content, calls, has_results = message.content, message.tool_calls, False
        # Nearly every message has such content, which is forwarded with no further inspection.
        is_raw_text = type(content) is Raw and has_characters(content)
        if not is_raw_text:
            content = decode_content(content)
            if type(content) is list and (role != "tool" or _has_tool_results(content)):
                block_calls, results, content = split_blocks(content, "content")
                calls, has_results = [*(calls or ()), *block_calls], bool(results)
                for result in results:
                    text, media = translate_result(result.content, "content")
                    self.conversation.add_result(
                        result.tool_use_id, None, text, media, failed=result.has_failed
                    )
        if calls or role == "model":
            parts = [{"text": content}] if is_raw_text else translate_content(content, "content")
            self._add_model_turn(message, parts, calls or (), index)
        elif message.images:
            raise BadParameter("images", "is not supported. Use `image_url` parts.")
        elif role == "tool" and not has_results:
            text, media = (content, ()) if is_raw_text else translate_result(content, "content")
            self.conversation.add_result(message.tool_call_id, message.name or None, text, media)
        elif message.content is ABSENT:
            raise BadParameter("content", "is missing.")
        elif role == "system" and (
            index == self._system_message_count or not self._keep_system_order
        ):
            self._system_message_count += 1
            self.conversation.system += read_texts(content, "content")
        else:
            self._has_new_user_message |= role == "user" and not has_results
            parts = translate_content(content, "content")
            if parts and message.name and role != "system":
                parts.insert(0, {"text": f"{message.name}: "})
            self.conversation.add_user_turn(parts)

    def restore_signatures(self) -> None:
        """Replace the placeholders in the latest turn with the signatures that are cached."""
        for part, arguments in self._unsigned_calls:
            call = part.functionCall
            if found := self._tracker.find_signature(call.id, call.name, read_arguments(arguments)):
                part.thoughtSignature = found

    def _add_model_turn(
        self, message: Message[Any], parts: list[NewPart], calls: Sequence[ToolCall], index: int
    ) -> None:
        if message.refusal and not parts:
            parts = [{"text": message.refusal}]
        if message.images:
            # Image models require a signature on each generated image.
            images = translate_content(message.images, "images")
            parts += [part | {"thoughtSignature": signatures.PLACEHOLDER} for part in images]
        past_calls: list[CallPart] = []
        for call in calls:
            function = call.function or call
            if not function.name:
                path = f"tool_calls[{len(past_calls)}]"
                raise BadParameter(path, "must be a function call with a name.")
            call_id = call.id or f"call_{index}_{len(past_calls)}"
            if signature := call.signature or None:
                self._tracker.client_returns_signatures = True
            arguments = read_arguments(function.arguments, keep_raw=self._keep_raw)
            past_calls.append(CallPart(Call(call_id, function.name, arguments), signature))
        if past_calls:
            if self._has_new_user_message:
                self._unsigned_calls, self._has_new_user_message = [], False
            if not past_calls[0].thoughtSignature:  # Of parallel calls, only the first has one.
                first = calls[0].function or calls[0]
                self._unsigned_calls.append((past_calls[0], first.arguments))
        self.conversation.add_model_turn(parts, past_calls)


def _has_tool_results(content: list[Any]) -> bool:
    """Whether `content` has a `tool_result` block. Any other list is the tool's JSON output."""
    return any(isinstance(item, dict) and item.get("type") == "tool_result" for item in content)
