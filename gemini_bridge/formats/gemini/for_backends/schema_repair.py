"""Convert a malformed or older JSON Schema into a valid, self-contained one of draft 2020-12.

MCP servers generate schemas that no validator has checked, and a vendor rejects the whole request
for one of them. A keyword that cannot be repaired moves into the description. A valid schema is
returned equal, and no `$ref` is expanded.
"""

import itertools
import re
from collections.abc import Container
from typing import Any
from urllib.parse import unquote

from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_backends.schema import (
    NUMBERS,
    SCHEMA_MAPS,
    SUBSCHEMAS,
    UNIONS,
    Schema,
    append_to_description,
    parse_number,
)
from gemini_bridge.formats.gemini.types import to_list

DEFINITION_KEYWORDS = ("$defs", "definitions")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNT_KEYWORDS = {name for name in NUMBERS if name.endswith(("Items", "Length", "Properties"))}
_VALUE_TYPES: dict[str, type] = {
    **dict.fromkeys(("description", "title", "format", "pattern"), str),
    **dict.fromkeys(("$ref", "$id", "$anchor", "$schema", "$comment"), str),
    "enum": list,
    "uniqueItems": bool,
}
_INCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_MAX_REFERENCE_CHAIN = 8
_is_definition_pointer = re.compile(r"#/(\$defs|definitions)/[^/]+").fullmatch
# The `$defs` and `definitions` objects that enclose a schema, innermost first.
_Scopes = tuple[Schema, ...]


def repair_schema(schema: Any) -> Schema:
    """Return a repaired copy of `schema`. Each `$ref` in it is `#` or names a root definition."""
    return _SchemaRepairer(schema if isinstance(schema, dict) else {}).repair_root()


def resolve_pointer(root: Schema, reference: str) -> Any:
    """Return the value in `root` that the JSON pointer `reference` names, or `None`."""
    document, *segments = reference.split("/")
    value: Any = root if document == "#" else None
    for segment in map(_unescape_segment, segments):
        if isinstance(value, list) and re.fullmatch(r"[0-9]{1,9}", segment):
            value = value[int(segment)] if int(segment) < len(value) else None
        else:
            value = value.get(segment) if isinstance(value, dict) else None
    return value


def move_to_description(schema: Schema, keywords: Container[str]) -> None:
    """Remove `keywords` from `schema` in place, and append them to its description as JSON."""
    moved = {keyword: schema.pop(keyword) for keyword in list(schema) if keyword in keywords}
    schema.update(append_to_description(schema, moved))


def inline_root_reference(schema: Schema) -> Schema:
    """Return the repaired `schema` with the definition that its root refers to merged into it."""
    merged = dict(schema)
    for _ in range(_MAX_REFERENCE_CHAIN):
        if not (reference := merged.pop("$ref", None)):
            return merged
        if reference != "#" and isinstance(target := resolve_pointer(schema, reference), dict):
            combined = target | merged
            if "properties" in target:
                combined["properties"] = target["properties"] | merged.get("properties", {})
            if "required" in target:
                names = [*target["required"], *merged.get("required", ())]
                combined["required"] = list(dict.fromkeys(names))
            merged = combined
    move_to_description(merged, ["$ref"])
    return merged


def convert_to_object_schema(schema: Schema) -> Schema:
    """Return the repaired `schema` as one object without a union, as function parameters must be.

    The properties of a union's branches are merged, and the union moves into the description.
    """
    schema = inline_root_reference(schema)
    properties = dict(schema.get("properties", {}))
    if unions := {keyword: schema.pop(keyword) for keyword in UNIONS if keyword in schema}:
        branches = [item for union in unions.values() for item in union if type(item) is dict]
        targets = [resolve_pointer(schema, item["$ref"]) for item in branches if "$ref" in item]
        branches += {id(target): target for target in targets if type(target) is dict}.values()
        for branch in branches:
            for name, item in branch.get("properties", {}).items():
                properties.setdefault(name, item)
        requirement = f"The arguments must also fit {json.encode(unions).decode()}"
        schema["description"] = f"{schema.get('description', '')} {requirement}".lstrip()
    return {**schema, "type": "object", "properties": properties}


class _SchemaRepairer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        # The repaired copy of each subschema, by the `id` of the original.
        self._copies: dict[int, Schema] = {}
        self._anchors: dict[str, Schema] = {}
        self._references: list[tuple[Schema, _Scopes]] = []
        # The copies that move to the root's `$defs`, with their names there, by `id`.
        self._hoisted: dict[int, tuple[str, Schema]] = {}
        self._name_suffixes = itertools.count(1)

    def repair_root(self) -> Schema:
        result = self._repair_object(self._root, ())
        for schema, scopes in self._references:  # Repairing a target can append to this list.
            self._repair_reference(schema, scopes)
        for name, schema in self._hoisted.values():
            result.setdefault("$defs", {})[name] = dict(schema)
            schema.clear()
            schema["$ref"] = f"#/$defs/{name}"
        return result

    def _repair_subschema(self, value: Any, scopes: _Scopes) -> Schema | bool:
        if isinstance(value, bool):
            return value
        if not isinstance(value, dict):
            if isinstance(value, str) and value.lower() in _TYPES:
                return {"type": value.lower()}
            return {"description": json.encode(value).decode()} if value else {}
        if id(value) in self._copies:
            return {"$ref": self._hoist_schema(self._copies[id(value)], "schema")}
        return self._repair_object(value, scopes)

    def _repair_object(self, original: Schema, scopes: _Scopes) -> Schema:
        schema: Schema = self._copies.setdefault(id(original), {})
        for keyword in DEFINITION_KEYWORDS:
            if isinstance(original.get(keyword), dict):
                scopes = (original[keyword], *scopes)
        invalid = {}
        for keyword, value in _upgrade_older_drafts(original).items():
            try:
                schema[keyword] = self._repair_keyword(keyword, value, scopes)
            except ValueError:
                invalid[keyword] = value
        schema.update(append_to_description(schema, invalid))
        for keyword, prefix in (("$id", ""), ("$anchor", "#")):
            if keyword in schema:
                self._anchors.setdefault(prefix + schema[keyword], original)
        schema.pop("$anchor", None)
        if original is not self._root:
            # References to these are rewritten, and a nested `$id` would change their base URI.
            for keyword in ("$id", *DEFINITION_KEYWORDS):
                schema.pop(keyword, None)
        if "$ref" in schema:
            self._references.append((schema, scopes))
        return schema

    def _repair_keyword(self, keyword: str, value: Any, scopes: _Scopes) -> Any:
        """Return the repaired `value`. Raise `ValueError` if it cannot be repaired."""
        if keyword in _VALUE_TYPES:
            if not isinstance(value, _VALUE_TYPES[keyword]):
                raise ValueError(keyword)
            return value
        if keyword == "type":
            return value if value in _TYPES else _repair_type(value)
        if keyword in SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise ValueError(keyword)
            return {name: self._repair_subschema(item, scopes) for name, item in value.items()}
        if keyword in UNIONS or keyword == "prefixItems":
            return [self._repair_subschema(item, scopes) for item in to_list(value)]
        if keyword in SUBSCHEMAS:
            return self._repair_subschema(value, scopes)
        if keyword in NUMBERS:
            return _repair_number(keyword, value)
        if keyword == "required":
            return list(dict.fromkeys(name for name in to_list(value) if isinstance(name, str)))
        return value

    def _repair_reference(self, schema: Schema, scopes: _Scopes) -> None:
        reference = schema["$ref"]
        target = resolve_pointer(self._root, reference)
        if _is_definition_pointer(reference) and self._is_root_definition(reference, target):
            return
        # Generators embed a schema in another without rewriting its pointers.
        name = _unescape_segment(reference.rpartition("/")[2])
        candidates = (target, self._anchors.get(reference), *(scope.get(name) for scope in scopes))
        target = next((item for item in candidates if isinstance(item, dict)), None)
        if target is None:
            move_to_description(schema, ["$ref"])
        elif target is self._root:
            schema["$ref"] = "#"
        else:
            if id(target) not in self._copies:
                self._repair_object(target, scopes)
            schema["$ref"] = self._hoist_schema(self._copies[id(target)], name)

    def _is_root_definition(self, reference: str, target: Any) -> bool:
        return target is not None and isinstance(self._root[reference.split("/")[1]], dict)

    def _hoist_schema(self, schema: Schema, name_hint: str) -> str:
        """Schedule the move of `schema` to the root's `$defs`, and return its new pointer."""
        if id(schema) not in self._hoisted:
            existing_names = self._copies[id(self._root)].get("$defs", ())
            stem = re.sub(r"\W", "", name_hint[:40], flags=re.ASCII)
            names = (f"{stem}_{suffix}" for suffix in self._name_suffixes)
            self._hoisted[id(schema)] = next(n for n in names if n not in existing_names), schema
        return f"#/$defs/{self._hoisted[id(schema)][0]}"


def _upgrade_older_drafts(original: Schema) -> Schema:
    """Return the keywords of `original` as draft 2020-12 has them, without unset or empty ones."""
    schema = {key: value for key, value in original.items() if not _is_unset(key, value)}
    if isinstance(schema.get("items"), list):
        schema.setdefault("prefixItems", schema.pop("items"))
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for exclusive, inclusive in _INCLUSIVE_BOUNDS.items():
        if type(schema.get(exclusive)) is bool and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    # Draft 3 marks a required property in the property's own schema.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(schema.get("properties"), dict):
        required_names = [
            name
            for name, item in schema["properties"].items()
            if isinstance(item, dict) and item.get("required") is True
        ]
        if required_names:
            schema["required"] = [*to_list(schema.get("required")), *required_names]
    return schema


def _is_unset(keyword: str, value: Any) -> bool:
    if value is None:
        return keyword not in ("const", "default")
    if keyword == "type":
        return not value or value == "TYPE_UNSPECIFIED"
    # PHP encodes an empty object as `[]`. An empty `enum` or union accepts no value at all.
    return value == [] and (keyword in SCHEMA_MAPS or keyword in SUBSCHEMAS or keyword == "enum")


def _repair_type(value: Any) -> Any:
    names = list(dict.fromkeys(str(name or "null").lower() for name in to_list(value)))
    if not set(names).issubset(_TYPES):
        raise ValueError("type")
    return names if isinstance(value, list) else names[0]


def _repair_number(keyword: str, value: Any) -> Any:
    number = parse_number(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(keyword)
    if keyword in _COUNT_KEYWORDS and (number < 0 or number % 1):
        raise ValueError(keyword)
    return number


def _unescape_segment(segment: str) -> str:
    return unquote(segment).replace("~1", "/").replace("~0", "~")
