"""Tool sets that share declarations, as an agent's do when it loads another tool."""

import json

from gemini_bridge.formats.gemini.backend.tools import normalize_tools, restore_names


def normalize_declarations(*declarations):
    normalized = normalize_tools(json.dumps([{"functionDeclarations": declarations}]).encode())
    return json.loads(normalized.encoded)[0]["functionDeclarations"], normalized.aliases


def test_a_declaration_has_the_same_repair_and_alias_in_every_tool_set():
    invalid = {"name": "read file", "parameters": {"type": "OBJECT"}}
    [first], aliases = normalize_declarations(invalid)
    [valid, second], later_aliases = normalize_declarations({"name": "search"}, invalid)
    assert (valid, second, later_aliases) == ({"name": "search"}, first, aliases)
    assert aliases == {"read file": first["name"]}
    assert "parametersJsonSchema" in first


def test_only_a_whole_string_that_is_an_alias_is_restored():
    _, aliases = normalize_declarations({"name": "é" * 200}, {"name": 'a "b"'})
    others = ["_a_0123abcd", *(f"Call {alias}" for alias in aliases.values())]
    reply = restore_names(json.dumps([*aliases.values(), *others]).encode(), aliases)
    assert json.loads(reply) == [*aliases, *others]
