"""Translate `system` and `messages` into Gemini's `systemInstruction` and `contents`."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Raw, Struct

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats.anthropic.frontend.content import (
    Block,
    Content,
    parse_nested_blocks,
    read_texts,
    to_blocks,
    translate_block,
)
from gemini_bridge.formats.gemini.for_frontends import signature_codec
from gemini_bridge.formats.gemini.for_frontends.conversation import Conversation
from gemini_bridge.formats.gemini.for_frontends.turns import Call, CallPart, NewPart
from gemini_bridge.formats.gemini.for_frontends.web_search import includes_server_tool_parts
from gemini_bridge.formats.gemini.types import ABSENT, NULL
from gemini_bridge.formats.texts import encode_text, is_object, is_text, join_texts

# Claude Code's billing header. It varies, so it would invalidate Google's prompt cache.
_ATTRIBUTION = "x-anthropic-billing-header:"
# Gemini does not support assistant prefill, so this instruction replaces it.
_PREFILL_INSTRUCTION = (
    "Continue your last message from exactly where it stops. Do not repeat any of it."
)
# A thinking block's text is only a summary. The signature restores the model's reasoning.
_THINKING_BLOCKS = ("thinking", "redacted_thinking", "fallback")
_SEARCH_BLOCKS = ("server_tool_use", "web_search_tool_result")


class _TurnConfig(Struct, gc=False):
    effort: str | None = None


class Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    # For a system message.
    clear_at: str | None = None
    output_config: _TurnConfig | None = None
    # OpenAI's field, declared so that it is rejected rather than dropped.
    tool_calls: Any = None


class History:
    """One request's conversation, with the tool availability and the effort that it sets."""

    def __init__(self, system: Content | None, messages: Sequence[Message]) -> None:
        self.call_ids: list[str] = []
        # The availability of each tool that the conversation has called, added or removed.
        self.tool_availability: dict[str, bool] = {}
        self.effort: str | None = None
        self._conversation = Conversation()

        for text in read_texts(system, "system"):
            if instruction := text.partition("\n")[2] if text.startswith(_ATTRIBUTION) else text:
                self._conversation.system.append(instruction)
        self._last_user = max((n for n, m in enumerate(messages) if m.role == "user"), default=0)
        prefilled = False
        # Consecutive assistant messages form one turn, whose tool calls are parallel.
        for is_model, run in groupby(enumerate(messages), lambda pair: pair[1].role == "assistant"):
            if is_model:
                prefilled = self._add_model_turn(run)
            else:
                prefilled = False
                for index, message in run:
                    self._add_user_message(index, message)
        if prefilled:
            self._conversation.add_user_turn([{"text": _PREFILL_INSTRUCTION}])

    def add_instruction(self, text: str) -> None:
        self._conversation.system.append(text)

    def build_fields(self, tool_fields: dict[str, Any]) -> dict[str, Any]:
        if not includes_server_tool_parts(tool_fields):
            self._conversation.remove_server_tool_parts()
        self._conversation.merge_user_turns()
        return self._conversation.build_fields("messages")

    def _add_model_turn(self, messages: Iterable[tuple[int, Message]]) -> bool:
        """Add `messages` as one model turn. Return whether it has content but no tool calls."""
        parts: list[NewPart] = []
        uses: list[tuple[Block, str]] = []
        encoded_signatures = []
        # These blocks repeat the turn's `toolCall` and `toolResponse` parts, if it has any.
        search_summary_ids: set[int] = set()
        has_search_parts = False
        for index, message in messages:
            if message.tool_calls:
                problem = "is not part of this format. Send `tool_use` blocks."
                raise BadParameter(f"messages[{index}].tool_calls", problem)
            for position, block in enumerate(to_blocks(message.content)):
                if block.type in _THINKING_BLOCKS:
                    encoded_signatures.append(block.signature)
                    if search_parts := self._conversation.decode_server_tool_parts(block.signature):
                        parts += search_parts
                        has_search_parts = True
                elif block.type == "tool_use":
                    uses.append((block, f"messages[{index}].content[{position}]"))
                else:
                    new_parts = translate_block(block, f"messages[{index}].content[{position}]")
                    parts += new_parts
                    if block.type in _SEARCH_BLOCKS:
                        search_summary_ids.update(map(id, new_parts))
        if has_search_parts:
            parts = [part for part in parts if id(part) not in search_summary_ids]
        signatures = signature_codec.decode_signatures(encoded_signatures)
        calls = [self._read_call(block, path, signatures) for block, path in uses]
        is_text_only = bool(parts) and not calls
        self._conversation.add_model_turn(parts, calls)
        return is_text_only

    def _read_call(self, block: Block, path: str, signatures: dict[str, str]) -> CallPart:
        if not (block.id and block.name):
            raise BadParameter(path, "needs an `id` and a `name`.")
        arguments: Raw | dict[str, Any] = block.input
        if not is_object(block.input):
            if block.input not in (ABSENT, NULL):
                raise BadParameter(f"{path}.input", "must be an object.")
            arguments = {}
        self.call_ids.append(block.id)
        self.tool_availability.setdefault(block.name, True)
        return CallPart(Call(block.id, block.name, arguments), signatures.get(block.id))

    def _add_user_message(self, index: int, message: Message) -> None:
        """Add `message` as a user turn. A system message stays in position, for caching."""
        if message.content is None and not message.output_config:
            raise BadParameter(f"messages[{index}].content", "is missing.")
        if message.output_config:
            self.effort = message.output_config.effort or self.effort
        parts: list[NewPart] = []
        for position, block in enumerate(to_blocks(message.content)):
            path = f"messages[{index}].content[{position}]"
            if block.type == "tool_result":
                self._add_result(block, path)
            elif block.type in ("tool_addition", "tool_removal"):
                if not block.tool or block.tool.type != "tool_reference":
                    raise BadParameter(f"{path}.tool", "must be a `tool_reference`.")
                self.tool_availability[block.tool.name] = block.type == "tool_addition"
            else:
                parts += translate_block(block, path)
        if message.clear_at != "next_user_message" or index >= self._last_user:
            self._conversation.add_user_turn(parts)

    def _add_result(self, result: Block, path: str) -> None:
        text, media = result.content, []
        if not is_text(text):
            parts: list[NewPart] = []
            for index, block in enumerate(parse_nested_blocks(result.content, path)):
                if block.type == "tool_reference" and block.tool_name:
                    self.tool_availability[block.tool_name] = True
                    parts.append(
                        {"text": encode_text(f"The tool {block.tool_name} is now loaded.")}
                    )
                else:
                    parts += translate_block(block, f"{path}.content[{index}]")
            text = join_texts([part["text"] for part in parts if "text" in part], rb"\n")
            media = [part for part in parts if "text" not in part]
        failed = bool(result.is_error) or result.status == "failed"
        self._conversation.add_result(result.tool_use_id, None, text, media, failed=failed)
