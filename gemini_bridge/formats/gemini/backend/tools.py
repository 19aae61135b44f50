"""Normalise a request's function declarations, so that one bad tool cannot fail the request.

The result depends only on the `tools` JSON. It is cached, because an agent sends the same tools on
every turn, and Google's prompt cache needs the same bytes on every turn.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from gemini_bridge.formats import json
from gemini_bridge.formats.bounded_cache import BoundedCache
from gemini_bridge.formats.gemini.backend.schemas import (
    normalize_output_schema,
    normalize_parameters,
)
from gemini_bridge.formats.gemini.for_backends.request import normalize_keys
from gemini_bridge.formats.gemini.for_backends.schema import to_json_schema
from gemini_bridge.formats.gemini.for_backends.schema_repair import repair_schema
from gemini_bridge.formats.gemini.types import to_list
from gemini_bridge.formats.texts import decode_text

_CACHE_BYTES = 16 * 2**20
# From google-genai's `FunctionDeclaration.name`.
is_valid_name = re.compile(r"[A-Za-z_][\w.:-]{0,127}", re.ASCII).fullmatch
# `write_request` puts `tools` first and `contents` second.
_TOOLS_START, _TOOLS_END = b'{"tools":', b',"contents":[{"role":"'
# A JSON string with the shape of a result of `create_alias`.
_ALIAS = re.compile(rb'"(_[\w-]{0,54}_[0-9a-f]{8})"')
_NAMED_PARTS = ("functionCall", "function_call", "functionResponse", "function_response")
_Fields = dict[str, Raw]
_OBJECTS: msgspec.json.Decoder[list[_Fields] | _Fields | None] = msgspec.json.Decoder(
    list[_Fields] | _Fields | None
)


class NormalizedTools(NamedTuple):
    # The new value of `tools`, or of one declaration. It is empty if the original needs no change.
    encoded: bytes = b""
    # The name that Google gets, for each function name that it would reject.
    aliases: Mapping[str, str] = {}


_cache: BoundedCache[NormalizedTools] = BoundedCache(
    _CACHE_BYTES, lambda tools: 2 * len(tools.encoded)
)


def get_cache_key(tools: bytes) -> tuple[int, int]:
    """Return the length and keyed SipHash of `tools`, so the cache need not retain its bytes."""
    return len(tools), hash(tools)


def find_tools(body: bytes, *, translated: bool) -> bytes:
    """Return the JSON value of `tools`, or `b""`. A `translated` body's history is not scanned."""
    if translated and not body.startswith(_TOOLS_START):
        return b""
    if translated:
        tools = body[len(_TOOLS_START) : body.find(_TOOLS_END)]
        if _cache.get((get_cache_key(tools), False)):
            return tools
    # The first request with these tools, or a schema that contains the delimiter.
    return bytes(json.decode_request(body, json.FIELDS).get("tools", b""))


def replace_tools(body: bytes, original: bytes, normalized: NormalizedTools) -> bytes:
    """Return `body` with `normalized` in place of its `original` tools, and with their aliases."""
    if not normalized.encoded:
        return body
    if not normalized.aliases and body.startswith(prefix := _TOOLS_START + original):
        return b"".join((_TOOLS_START, normalized.encoded, memoryview(body)[len(prefix) :]))
    with json.lock_large_decode(body):
        request: dict[str, Any] = json.decode_request(body, json.FIELDS)
        request["tools"] = Raw(normalized.encoded)
        if normalized.aliases:
            _rename_functions(request, normalized.aliases)
        return json.encode(request)


def normalize_tools(tools: bytes, *, simplify: bool = False) -> NormalizedTools:
    """Normalise the JSON value `tools`. `simplify` also moves constraints into descriptions."""
    key = (get_cache_key(tools), simplify)
    if (normalized := _cache.get(key)) is None:
        with json.lock_large_decode(tools):
            entries = list(to_list(json.decode_request(tools, json.ANY)))
            aliases: dict[str, str] = {}
            new_entries = _normalize_entries(entries, aliases, simplify)
            encoded = b"" if new_entries == entries else json.encode(new_entries)
        _cache.put(key, normalized := NormalizedTools(encoded, aliases))
    return normalized


def create_alias(name: str, identity: object) -> str:
    """Return a valid function name that resembles `name` and is unique to `identity`."""
    digest = hashlib.sha256(json.encode(identity)).hexdigest()[:8]
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name[-54:])}_{digest}"


def restore_names(reply: bytes, aliases: Mapping[str, str]) -> bytes:
    """Return `reply` with each JSON string that equals an alias replaced by the client's name."""
    if not _ALIAS.search(reply):
        return reply
    names = {alias.encode(): name for name, alias in aliases.items()}
    return _ALIAS.sub(lambda m: json.encode(names[m[1]]) if m[1] in names else m[0], reply)


def _rename_functions(request: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """Apply `aliases` in place to the history and the `toolConfig` of `request`."""
    contents: Any = _decode_objects(request.get("contents"))
    for content in contents:
        content["parts"] = _decode_objects(content.get("parts"))
        for part in content["parts"]:
            for key in filter(part.get, _NAMED_PARTS):
                for fields in _decode_objects(part[key]):
                    if alias := aliases.get(decode_text(fields.get("name", Raw()))):
                        part[key] = fields | {"name": alias}
    request["contents"] = contents
    for key in request.keys() & {"toolConfig", "tool_config"}:
        config = _convert_keys(json.decode_request(bytes(request[key]), json.ANY))
        calling = _convert_keys(config.get("functionCallingConfig"))
        if names := to_list(calling.get("allowedFunctionNames")):
            calling["allowedFunctionNames"] = [aliases.get(str(name), name) for name in names]
            request[key] = config | {"functionCallingConfig": calling}


def _normalize_entries(entries: list[Any], aliases: dict[str, str], simplify: bool) -> list[Any]:
    """Return the entries of `tools`, in the shape of `generateContent` or of Interactions."""
    declarations = [item for entry in entries for item in _get_declarations(entry)]
    # Google rejects a repeated name. The last declaration replaces the earlier ones.
    last_by_name = {item["name"]: item for item in declarations if _is_named(item)}

    def is_current(declaration: Any) -> bool:
        return not _is_named(declaration) or last_by_name[declaration["name"]] is declaration

    def normalize(declaration: Any, rewrite: Callable[[Any, bool], NormalizedTools]) -> Any:
        """Cache each `declaration` too: an agent that loads one more tool sends a new `tools`."""
        key = (get_cache_key(json.encode(declaration)), simplify, rewrite)
        if (normalized := _cache.get(key)) is None:
            _cache.put(key, normalized := rewrite(declaration, simplify))
        aliases.update(normalized.aliases)
        return Raw(normalized.encoded) if normalized.encoded else declaration

    new_entries = []
    for entry in entries:
        if not (declarations := _get_declarations(entry)):
            new_entries.append(entry)
        elif declarations[0] is entry:
            if is_current(entry):
                new_entries.append(normalize(entry, _rewrite_interaction_function))
        else:
            current = filter(is_current, declarations)
            new_declarations = [
                normalize(item, _rewrite_declaration) if _is_named(item) else item
                for item in current
            ]
            new_entry = _convert_keys(entry) | {"functionDeclarations": new_declarations}
            if new_declarations == declarations:
                new_entries.append(entry)
            elif new_declarations or len(new_entry) > 1:
                new_entries.append(new_entry)
    return new_entries


def _get_declarations(entry: Any) -> list[Any]:
    fields = _convert_keys(entry)
    if fields.get("type") == "function":
        return [entry]
    return list(to_list(fields.get("functionDeclarations")))


def _is_named(declaration: Any) -> bool:
    return isinstance(declaration, dict) and isinstance(declaration.get("name"), str)


def _rewrite_declaration(declaration: dict[str, Any], simplify: bool) -> NormalizedTools:
    original = _convert_keys(declaration)
    fields, aliases = dict(original), {}
    if not is_valid_name(name := fields["name"]):
        fields["name"] = aliases[name] = create_alias(name, name)
    # `parameters` and `response` take only a subset of OpenAPI, so they become JSON Schema.
    for key in ("parameters", "response"):
        if key in fields:
            schema = to_json_schema(repair_schema(fields.pop(key)), f"{name[:128]}.{key}")
            fields.setdefault(f"{key}JsonSchema", schema)
    if "parametersJsonSchema" in fields:
        schema = fields["parametersJsonSchema"]
        fields["parametersJsonSchema"] = normalize_parameters(schema, simplify=simplify)
    if "responseJsonSchema" in fields:
        fields["responseJsonSchema"] = normalize_output_schema(fields["responseJsonSchema"])
    return NormalizedTools(b"" if fields == original else json.encode(fields), aliases)


def _rewrite_interaction_function(function: dict[str, Any], simplify: bool) -> NormalizedTools:
    """Normalise `function` without an alias, since Google stores its name for later requests."""
    if (original := function.get("parameters")) is None:
        return NormalizedTools()
    schema = normalize_parameters(original, simplify=simplify)
    return NormalizedTools(
        b"" if schema == original else json.encode(function | {"parameters": schema})
    )


def _convert_keys(value: Any) -> dict[str, Any]:
    return normalize_keys(value) if isinstance(value, dict) else {}


def _decode_objects(value: Raw | None) -> list[_Fields]:
    return list(to_list(json.decode_request(bytes(value), _OBJECTS))) if value else []
