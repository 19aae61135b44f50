"""The search for resource names and base64 values in a request to create an interaction."""

import json
import random

import pytest

from gemini_bridge.formats.interactions.request import read_request_fields

# Each key, and the field of the metadata that lists its values.
FIELD_BY_KEY = {
    "uri": "file_uris",
    "fileuri": "file_uris",
    "source": "file_uris",
    "cachedcontent": "caches",
    "filesearchstorenames": "stores",
    "previousinteractionid": "interactions",
    "interactionid": "interactions",
    "environmentid": "environments",
    "environment": "environments",
}
TEXTS = ("", "a ? b  : c", '{"uri" : "files/x"}', '"x_1":', "\\", '" :', "é:")
WHITESPACE = ("", "", " ", "\n", "\r\n\t ")


def generate_spelling(key, rng):
    """Return `key` with random case, underscores and escapes, each in only some results."""
    upper_rate, underscore_rate, escape_rate = (rng.choice((0, 0.1, 0.5)) for _ in range(3))
    spelling = "".join(
        (letter.upper() if rng.random() < upper_rate else letter)
        + "_" * (rng.random() < underscore_rate)
        for letter in key
    )
    return "".join(f"\\u{ord(c):04x}" if rng.random() < escape_rate else c for c in spelling)


def read_metadata(text, field):
    body = f'{{"model":"m","input":{json.dumps(text)},{field}}}'
    return read_request_fields(body.encode())["metadata"]


@pytest.mark.parametrize("key", FIELD_BY_KEY)
def test_resource_name_is_found_under_every_spelling_of_its_key(key):
    rng = random.Random(key)
    for _ in range(300):
        field = f'"{generate_spelling(key, rng)}"{rng.choice(WHITESPACE)}:"files/a"'
        metadata = read_metadata(rng.choice(TEXTS), field)
        assert getattr(metadata, FIELD_BY_KEY[key]) == ("files/a",), field


@pytest.mark.parametrize("whitespace", sorted(set(WHITESPACE)))
def test_each_signature_is_excluded_from_the_estimate_exactly_once(whitespace):
    def estimate_tokens(text, signature):
        step = f'{{"text":{json.dumps(text)},"signature"{whitespace}:"{signature}"}}'
        return read_metadata(text, f'"steps":[{step},{step}]').tokens

    for text in TEXTS:
        assert estimate_tokens(text, "QUJD" * 10) == estimate_tokens(text, "")


def build_text_request():
    def build_content():
        return [{"type": "text", "text": "Hello."}]

    return {
        "model": "m",
        "input": [
            {"type": "user_input", "content": build_content()},
            {"type": "thought", "signature": "QUJD" * 50, "summary": build_content()},
            {"type": "function_call", "id": "a", "name": "f", "arguments": {"uri": "files/x"}},
            {"type": "function_result", "call_id": "a", "result": build_content()},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"uri": "files/x"}}],
        "generation_config": {"max_output_tokens": 9},
    }


@pytest.mark.parametrize(
    "path",
    [
        (),
        ("generation_config",),
        ("tools", 0),
        ("input", 0),
        ("input", 0, "content", 0),
        ("input", 1, "summary", 0),
        ("input", 3, "result", 0),
    ],
)
def test_resource_name_is_found_in_any_object_of_a_text_request(path):
    node = request = build_text_request()
    for key in path:
        node = node[key]
    node |= {"type": "image", "uri": "files/a"}
    body = json.dumps(request)
    # A repeated key must not hide its first value.
    repeated = f'{body[:-1]},"input":"Hello.","tools":null,"generation_config":null}}'
    for each in (body, repeated):
        assert read_request_fields(each.encode())["metadata"].file_uris == ("files/a",)


def test_an_unknown_field_does_not_change_the_metadata():
    known, unknown = (
        read_request_fields(json.dumps(build_text_request() | {name: True}).encode())["metadata"]
        for name in ("store", "stork")
    )
    assert known == unknown
    assert (known.file_uris, known.bounds.output_tokens) == ((), 9)
