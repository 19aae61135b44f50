"""Translate `tools` and `tool_choice` into Gemini's `tools` and `toolConfig`."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats.gemini.for_frontends.declarations import (
    MODES,
    Declaration,
    Mode,
    build_tool_fields,
    read_schema,
)

# `Raw` in the frontend, and a dict in the library.
Schema = TypeVar("Schema")


class _Function(Struct, Generic[Schema], gc=False):
    name: str | None = None
    description: str | None = None
    input_schema: Schema = None  # type: ignore[assignment]
    parameters: Schema = None  # type: ignore[assignment]
    strict: bool | None = None


class Tool(_Function[Schema], Generic[Schema], gc=False):
    """A tool declaration, either flat or with OpenAI's nested `function`."""

    type: str | None = None
    function: _Function[Schema] | None = None


class _Allowed(Struct, gc=False):
    mode: str
    tools: list[Tool[Any]]


class Choice(Tool[Any], gc=False):
    allowed_tools: _Allowed | None = None
    disable_parallel_tool_use: bool | None = None


def translate_tools(
    tools: Sequence[Tool[Any]] | None, choice: str | Choice | None
) -> dict[str, Any]:
    mode, names = _read_choice(choice) if choice else (None, [])
    functions = [_read_function(tool, f"tools[{index}]") for index, tool in enumerate(tools or ())]
    return build_tool_fields(functions, mode, names)


def _read_function(tool: Tool[Any], path: str) -> Declaration:
    # Anthropic's type for a function is "custom". OpenAI's custom tools have no schema.
    if tool.type not in (None, "function") and not (tool.type == "custom" and tool.input_schema):
        raise BadParameter(path, f"has the type '{tool.type}'. Only functions are supported.")
    function = tool.function or tool
    if not function.name:
        raise BadParameter(path, "needs a `name`.")
    path += ".parameters"
    schema = _read_parameters(function.input_schema, path) or _read_parameters(
        function.parameters, path
    )
    return Declaration(function.name, function.description, schema, bool(function.strict))


def _read_parameters(schema: Any, path: str) -> Any:
    return read_schema(schema, path) if isinstance(schema, Raw) else schema


def _read_choice(choice: str | Choice) -> tuple[Mode, list[str]]:
    """Return the function calling mode for `choice`, and the names of the allowed tools."""
    if isinstance(choice, Choice):
        if allowed := choice.allowed_tools:
            names = [_read_function(tool, "tool_choice").name for tool in allowed.tools]
            return _read_choice(allowed.mode)[0] if names else "NONE", names
        if name := (choice.function or choice).name:
            return "ANY", [name]
        choice = choice.type or ""
    mode = MODES.get(choice.lower())
    return (mode, []) if mode else ("ANY", [choice])
