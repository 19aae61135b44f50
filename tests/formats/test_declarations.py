"""Any JSON Schema, valid or not, becomes one that Google and the other vendors accept."""

import copy
import json
import random

import pytest
from jsonschema import Draft202012Validator

from gemini_bridge.formats.gemini.backend.schemas import (
    normalize_output_schema,
    normalize_parameters,
)
from gemini_bridge.formats.gemini.for_backends.schema_repair import repair_schema
from tests.support.gemini import list_declarations
from tests.support.gemini_declarations import (
    InvalidDeclaration,
    check_json_schema,
    check_parameters,
)
from tests.support.recordings import load_exchanges

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NAMES = ["a", "b", "items", "required", "$ref"]
TYPES = ["object", "array", "string", "integer", "null"]
REFERENCES = [
    *("#", "#/$defs/a", "#/$defs/b", "#/definitions/a", "#/properties/a", "#/properties"),
    *("#/properties/a/items/0", "#/$defs/a/properties/b", "#/anyOf/0", "#/required/0", "#anchor"),
    *("#/$defs/missing", "https://example.com/schema.json", ""),
]
MALFORMED_VALUES = [None, True, False, 0, -1, 1.5, "", "3", "STRING", "any", [], {}, [1], [[]]]


def build_object(required=(), **properties):
    return {"type": "object", "properties": properties} | (
        {"required": list(required)} if required else {}
    )


def refer_to(name):
    return {"$ref": f"#/$defs/{name}"}


def generate_schema(rng, depth, error_rate):
    def generate_child():
        if depth == 0 or rng.random() < 0.35:
            return rng.choice([STRING, INTEGER, True, {"$ref": rng.choice(REFERENCES)}])
        return generate_schema(rng, depth - 1, error_rate)

    def generate_list():
        return [generate_child() for _ in range(rng.randint(1, 2))]

    def generate_map():
        return {name: generate_child() for name in rng.sample(NAMES, rng.randint(1, 3))}

    generators = {
        "type": lambda: rng.choice([*TYPES, rng.sample(TYPES, 2)]),
        "required": lambda: rng.sample(NAMES, rng.randint(1, 4)),
        "items": rng.choice([generate_child, generate_list]),
        "$ref": lambda: rng.choice(REFERENCES),
        "$anchor": lambda: "anchor",
        "enum": lambda: rng.sample(["", "x", 1, None], rng.randint(0, 3)),
        "description": lambda: "Text.",
        "exclusiveMinimum": lambda: rng.choice([True, False, 1]),
        **dict.fromkeys(("minItems", "minimum"), lambda: rng.randint(0, 2)),
        **dict.fromkeys(("properties", "$defs", "definitions", "patternProperties"), generate_map),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), generate_list),
        **dict.fromkeys(("additionalProperties", "additionalItems", "not"), generate_child),
    }
    keywords = rng.sample(sorted(generators), rng.randint(0, 4))
    keywords += rng.sample(["type", "properties", "required", "$defs"], rng.randint(0, 4))
    return {
        keyword: rng.choice(MALFORMED_VALUES)
        if rng.random() < error_rate
        else generators[keyword]()
        for keyword in keywords
    }


@pytest.mark.parametrize("seed", range(2))
def test_any_schema_gives_an_accepted_declaration(seed):
    rng, rejection_count = random.Random(seed), 0
    for index in range(250):
        schema = json.loads(json.dumps(generate_schema(rng, 3, rng.choice([0, 0.2]))))
        original = copy.deepcopy(schema)
        try:
            check_parameters(schema)
        except InvalidDeclaration:
            rejection_count += 1

        normalized = normalize_parameters(schema)

        check_parameters(normalized)
        check_parameters(normalize_parameters(schema, simplify=True))
        check_json_schema(normalize_output_schema(schema))
        assert schema == original
        assert normalize_parameters(normalized) == normalized
        assert json.dumps(normalize_parameters(original)) == json.dumps(normalized)
        if index % 25 == 0:  # The validator is slow.
            Draft202012Validator.check_schema(repair_schema(schema))
    assert rejection_count > 200


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "object", "required": ["sku"]}, build_object(["sku"], sku={})),
        (
            build_object(["a", "b"], a=STRING) | {"additionalProperties": False},
            build_object(["a"], a=STRING) | {"additionalProperties": False},
        ),
        (
            {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
            {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        ({"maximum": 1, "exclusiveMaximum": False}, {"maximum": 1}),
        (STRING | {"enum": []}, STRING),
        ({"type": "object", "properties": [], "required": None}, {"type": "object"}),
        (build_object(a=STRING | {"required": True}), build_object(["a"], a=STRING)),
        (build_object(a="string"), build_object(a=STRING)),
        ({"type": "int", "description": "Age."}, {"description": 'Age. {"type":"int"}'}),
        ({"$ref": "https://example.com/a"}, {"description": '{"$ref":"https://example.com/a"}'}),
    ],
)
def test_a_rejected_subschema_keeps_its_meaning(schema, expected):
    with pytest.raises(InvalidDeclaration):
        check_parameters(build_object(value=schema))
    assert normalize_parameters(build_object(value=schema)) == build_object(value=expected)


def test_references_point_to_root_definitions():
    embedded = build_object(size=refer_to("Size")) | {"$defs": {"Size": INTEGER}}
    schema = build_object(a=dict(STRING), b={"$ref": "#/properties/a", "title": "B"}, c=embedded)

    assert normalize_parameters(schema) == build_object(
        a=refer_to("a_1"),
        b={"title": "B", "anyOf": [refer_to("a_1")]},
        c=build_object(size=refer_to("Size_2")),
    ) | {"$defs": {"a_1": STRING, "Size_2": INTEGER}}


def test_the_root_becomes_an_object_with_its_properties():
    definitions = {"$defs": {"A": build_object(["a"], a=dict(STRING))}}
    by_reference = normalize_parameters(refer_to("A") | {"properties": {}} | definitions)
    by_union = normalize_parameters(
        {"oneOf": [refer_to("A"), build_object(b=INTEGER)]} | definitions
    )

    assert by_reference == build_object(["a"], a=STRING) | definitions
    assert by_union["properties"] == {"a": STRING, "b": INTEGER}
    assert "oneOf" in by_union["description"]


def test_a_mandatory_cycle_is_relaxed_and_an_optional_one_is_unchanged():
    def build_schema(node):
        return build_object(["root"], root=refer_to("Node")) | {"$defs": {"Node": node}}

    children = {"type": "array", "items": refer_to("Node")}
    nullable = {"anyOf": [refer_to("Node"), {"type": "null"}]}
    for node, expected in [
        (build_object(next=refer_to("Node")),) * 2,
        (build_object(["next"], next=nullable),) * 2,
        (build_object(["children"], children=children),) * 2,
        (
            build_object(["id", "next"], id=STRING, next=refer_to("Node")),
            build_object(["id"], id=STRING, next=refer_to("Node"))
            | {"description": '{"required":["id","next"]}'},
        ),
        (children | {"minItems": 1}, children | {"description": '{"minItems":1}'}),
        (
            {"additionalProperties": refer_to("Node")},
            {"additionalProperties": {"description": '{"$ref":"#/$defs/Node"}'}},
        ),
    ]:
        schema = json.loads(json.dumps(build_schema(node)))
        assert normalize_parameters(schema) == build_schema(expected)


def test_levels_below_the_maximum_depth_move_into_the_description():
    schema = {"type": "string", "description": "The innermost value."}
    for _ in range(60):
        schema = build_object(["child"], child=schema)

    normalized = normalize_parameters(schema)

    check_parameters(normalized)
    assert "The innermost value." in json.dumps(normalized)


def test_references_are_not_expanded():
    count = 3000
    definitions = {
        str(index): build_object("ab", a=refer_to((index + 1) % count), b=refer_to(index // 2))
        for index in range(count)
    }
    schema = build_object(root=refer_to(0)) | {"$defs": definitions}
    assert len(json.dumps(normalize_parameters(schema))) < 2 * len(json.dumps(schema))


def test_schemas_that_google_accepted_pass_the_simulation_and_are_unchanged():
    schemas = [
        schema
        for exchange in load_exchanges("gemini.jsonl")
        if exchange["status"] == 200 and "enerateContent" in exchange["path"]
        for declaration in list_declarations(exchange["request"])
        if (schema := declaration.get("parametersJsonSchema"))
    ]
    assert len(schemas) > 50
    for schema in schemas:
        check_parameters(schema)
        assert normalize_parameters(schema) == schema
