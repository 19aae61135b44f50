"""Translate the items of `input` into Gemini's `contents` and `systemInstruction`."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats.gemini.for_frontends import media, signature_codec
from gemini_bridge.formats.gemini.for_frontends.conversation import Conversation, read_arguments
from gemini_bridge.formats.gemini.for_frontends.tool_calls import ToolCallTracker
from gemini_bridge.formats.gemini.for_frontends.turns import Call, CallPart, NewPart
from gemini_bridge.formats.gemini.for_frontends.web_search import includes_server_tool_parts
from gemini_bridge.formats.gemini.signatures import PLACEHOLDER
from gemini_bridge.formats.gemini.types import NULL
from gemini_bridge.formats.responses.frontend.content import translate_content, translate_result
from gemini_bridge.formats.responses.frontend.tools import CUSTOM_INPUT, TOOL_SEARCH, Toolset
from gemini_bridge.formats.responses.frontend.types import Item
from gemini_bridge.formats.texts import decode_text, format_readable_json, is_text

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
# These add no content. Configuration updates are read separately.
_IGNORED_TYPES = ("web_search_call", "configuration_update")
_COMPACTION = (
    "Only OpenAI can create or read it. Let the client write its own summary: Codex does under any "
    "provider that is not named OpenAI."
)
_ADVICE = {"compaction": _COMPACTION, "compaction_trigger": _COMPACTION}


class History:
    """Reads `items` in order, and merges the items of each model reply into one turn."""

    def __init__(
        self,
        instructions: str | None,
        items: Sequence[Item],
        toolset: Toolset,
        tracker: ToolCallTracker,
    ) -> None:
        self._toolset = toolset
        self._tracker = tracker
        self._signatures = signature_codec.decode_signatures(
            [item.encrypted_content for item in items]
        )
        tracker.client_returns_signatures |= bool(self._signatures)
        self._conversation = Conversation()
        self._conversation.system += [instructions] if instructions else []
        self._has_started = False
        # The parts and calls of the current model reply.
        self._parts: list[NewPart] = []
        self._calls: list[CallPart] = []
        for index, item in enumerate(items):
            self._add_item(item, index)
        self._end_reply()
        self._conversation.merge_user_turns()

    def add_instruction(self, text: str) -> None:
        self._conversation.system.append(text)

    def build_fields(self, tool_fields: dict[str, Any]) -> dict[str, Any]:
        if not includes_server_tool_parts(tool_fields):
            self._conversation.remove_server_tool_parts()
        return self._conversation.build_fields("input")

    def _add_item(self, item: Item, index: int) -> None:
        kind, path = item.type or "message", f"input[{index}]"
        if kind in ("message", "agent_message"):  # The second is from another of Codex's agents.
            self._add_message(item, path)
        elif kind in _CALLS:
            if item.execution != "server":
                self._calls.append(self._read_past_call(item, index))
        elif kind in _RESULTS:
            self._add_result(item, *translate_result(item.output, f"{path}.output"))
        elif kind == "reasoning":
            self._parts += self._conversation.decode_server_tool_parts(item.encrypted_content)
        elif kind == "tool_search_output":
            names = ", ".join(self._toolset.add_tools(item.tools or (), f"{path}.tools"))
            if item.execution != "server":
                text = f"You can now call these tools: {names}" if names else "No tool was found."
                self._add_result(item, text)
        elif kind == "additional_tools":
            self._toolset.add_tools(item.tools or (), f"{path}.tools")
        elif kind == "image_generation_call" and item.result:
            image = media.build_inline_part(f"image/{item.output_format or 'png'}", item.result)
            self._parts.append(image | {"thoughtSignature": PLACEHOLDER})
        elif kind not in _IGNORED_TYPES:
            problem = f"has the type '{kind[:100]}', which this bridge cannot translate."
            raise BadParameter(path, f"{problem} {_ADVICE.get(kind, 'Omit it.')}")

    def _add_message(self, item: Item, path: str) -> None:
        if item.tool_calls or item.role == "tool":
            raise BadParameter(
                path, "is a chat message. Use `function_call` and `function_call_output` items."
            )
        parts = translate_content(item.content, f"{path}.content")
        if item.role == "assistant":
            self._parts += parts
            return
        self._end_reply()
        # A later instruction stays in position, to preserve the prefix that Gemini caches.
        if item.role in ("system", "developer") and not self._has_started:
            self._conversation.system += [
                decode_text(part["text"]) for part in parts if "text" in part
            ]
            parts = [part for part in parts if "text" not in part]
        self._has_started |= bool(parts)
        self._conversation.add_user_turn(parts)

    def _read_past_call(self, item: Item, index: int) -> CallPart:
        name = TOOL_SEARCH if item.type == "tool_search_call" else item.name
        if not name:
            raise BadParameter(f"input[{index}].name", "is missing.")
        call_id = item.call_id or f"call_{index}"
        if item.type == "custom_tool_call":
            arguments: dict[str, Any] = {CUSTOM_INPUT: item.input or ""}
        else:
            arguments = read_arguments(_get_arguments_json(item.arguments), keep_raw=True)
        name = self._toolset.get_function_name(name, item.namespace)
        signature = self._signatures.get(call_id)
        # pydantic-ai drops the reasoning of a model that it does not know.
        if not (self._tracker.client_returns_signatures or self._calls):
            signature = self._tracker.find_signature(call_id, name, {})
        return CallPart(Call(call_id, name, arguments), signature)

    def _add_result(self, item: Item, text: str | Raw, files: Sequence[NewPart] = ()) -> None:
        self._end_reply()
        self._has_started = True
        name = item.name and self._toolset.get_function_name(item.name, item.namespace)
        failed = item.status == "failed"
        self._conversation.add_result(item.call_id, name, text, files, failed=failed)

    def _end_reply(self) -> None:
        if self._parts or self._calls:
            self._conversation.add_model_turn(self._parts, self._calls)
            self._parts, self._calls, self._has_started = [], [], True


def _get_arguments_json(arguments: Raw) -> str:
    """Return `arguments` as JSON text. It is a string for a function, an object for a search."""
    if is_text(arguments):
        return decode_text(arguments)
    return format_readable_json(arguments) if arguments and arguments != NULL else ""
