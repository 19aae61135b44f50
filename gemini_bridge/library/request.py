"""Translates the arguments of `generate` to those of the SDK's `generate_content`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gemini_bridge.core.errors import ApiError
from gemini_bridge.formats import json
from gemini_bridge.formats.chat.frontend.messages import Message, translate_messages
from gemini_bridge.formats.chat.frontend.tools import Choice, Tool, translate_tools
from gemini_bridge.formats.gemini.backend.tools import normalize_tools
from gemini_bridge.formats.gemini.for_frontends.tool_calls import ToolCallTracker
from gemini_bridge.library.result import ResultBuilder

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | None
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = Mapping[str, Any] | str | None

# The library retries empty replies. The engine retries failed requests.
MAX_EMPTY_REPLIES = 5
_MAX_TOKENS_OPTION = "max_output_tokens"


class _Chat(msgspec.Struct):
    messages: list[Message[Any]]
    tools: list[Tool[dict[str, Any] | None]] | None
    tool_choice: str | Choice | None


def translate_chat_fields(
    messages: Messages,
    prompt: str | None,
    tools: Tools,
    tool_choice: ToolChoice,
    tracker: ToolCallTracker,
) -> dict[str, Any]:
    """Return the request's contents and tools as Gemini JSON. Raises `ValueError` if invalid."""
    if not (messages or prompt):
        raise ValueError("There is nothing to answer. Pass `messages` or `prompt`.")
    if not messages or isinstance(messages, str):
        messages = {"content": messages or prompt}
    arguments = {
        "messages": [messages] if isinstance(messages, Mapping) else messages,
        "tools": [tools] if isinstance(tools, Mapping) else tools,
        "tool_choice": tool_choice,
    }
    try:
        chat = msgspec.convert(arguments, _Chat)
        tool_fields = translate_tools(chat.tools, chat.tool_choice) if chat.tools else {}
        fields: dict[str, Any] = msgspec.to_builtins(translate_messages(chat.messages, tracker))
        return fields | _normalize_schemas(tool_fields)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("$.", "")) from None
    except ApiError as error:
        raise ValueError(error.message) from None


def _normalize_schemas(tool_fields: dict[str, Any]) -> dict[str, Any]:
    """Normalize the schemas to avoid a rejected attempt. The backend aliases invalid names."""
    if "tools" not in tool_fields:
        return tool_fields
    normalized = normalize_tools(json.encode(tool_fields["tools"]))
    if normalized.encoded and not normalized.aliases:
        return tool_fields | {"tools": json.ANY.decode(normalized.encoded)}
    return tool_fields


class SdkRequest:
    """The SDK `arguments` for one `generate` call, and the criteria for accepting its reply."""

    def __init__(
        self,
        model: str,
        fields: dict[str, Any],
        defaults: Mapping[str, Any],
        options: Mapping[str, Any],
        tracker: ToolCallTracker,
        min_reply_chars: int,
    ) -> None:
        from google.genai import types
        from pydantic.alias_generators import to_snake

        overrides = {name if name.islower() else to_snake(name): v for name, v in options.items()}
        config = {**defaults, **overrides}
        for option in map(to_snake, fields):
            if config.get(option):
                raise ValueError(f"The config's `{option}` clashes with `messages` or `tools`.")
        # Converting a long history through the SDK's types is slow, so `extra_body` bypasses them.
        http = types.HttpOptions.model_validate(config.get("http_options") or {})
        extra_body = fields | (http.extra_body or {})
        config["http_options"] = http.model_copy(update={"extra_body": extra_body})
        config.setdefault("automatic_function_calling", {"disable": True})
        self.arguments: dict[str, Any] = {
            "model": model,
            "contents": types.Content(),
            "config": types.GenerateContentConfig(**config),
        }
        self._max_tokens = config.get(_MAX_TOKENS_OPTION)
        self._is_explicit_limit = overrides.get(_MAX_TOKENS_OPTION) is not None
        self._tracker = tracker
        self._min_chars = min_reply_chars

    def create_builder(self) -> ResultBuilder:
        return ResultBuilder(
            self._tracker, self._min_chars, self._max_tokens, self._is_explicit_limit
        )

    def iter_attempts(self) -> Iterator[ResultBuilder]:
        """Yield a builder for each attempt, until one contains a reply that is not retryable."""
        for number in range(1, MAX_EMPTY_REPLIES + 1):
            yield (builder := self.create_builder())
            if not builder.is_retryable:
                return
            log.info("Reply %d of at most %d was empty or too short.", number, MAX_EMPTY_REPLIES)
