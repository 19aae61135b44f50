"""Search a request to create an interaction for resource names and base64 values, at any depth."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.types import to_list

# Any other agent belongs to the project, with its creator's instructions, files and credentials.
_BUILT_IN_AGENTS = ("deep-research-", "antigravity-")
_NEW_ENVIRONMENT = "remote"
_MEDIA = ("image", "audio", "video", "document")
# The keys whose values can be resource names, in lowercase and without underscores.
_KIND_BY_KEY = {
    "uri": "file",
    "fileuri": "file",
    "source": "file",
    "cachedcontent": "cache",
    "filesearchstorenames": "store",
    "previousinteractionid": "interaction",
    "interactionid": "interaction",
    "environmentid": "environment",
    "environment": "environment",
    "credential": "credential",
    "agent": "agent",
    "agentconfig": "model",
}
# These contain client data or citations, which can have arbitrary keys.
_FREE_FORM = (
    *("arguments", "parameters", "schema", "labels", "responseformat", "headers"),
    *("annotations", "usermetadata", "customconfig"),
)
_BASE64_KEYS = (b"data", b"signature")
# A key, and the opening quote of its value if that is a string.
_KEY = re.compile(rb'"(?<!\\")([\w\\]{1,200}+)"\s*:\s*("?)')
_KEY_SUFFIXES = sorted({key[-3:] for key in (*map(str.encode, _KIND_BY_KEY), *_BASE64_KEYS)})
# A colon that may follow a key of `_KIND_BY_KEY` or `_BASE64_KEYS`. An underscore or an escape
# within a key's suffix leaves `_` or a digit in its last four bytes. After whitespace, the key's
# position is unknown, so the colon always matches.
_CANDIDATE_COLON = re.compile(
    rb"""
    : (?<=["\s]:)
    # The most frequent other keys, with `result`, `arguments` and `description` by their suffixes.
    (?<!(?:type|text|name|."id|sult|ents|tion)":) (?<!"(?:content|call_id)":)
    (?<= \w": | ["\s]\s: )
    (?: (?<=\s:) | (?<=(?i:%b)":) | (?<![^\d_]{4}":) )
    """
    % b"|".join(_KEY_SUFFIXES),
    re.VERBOSE | re.DOTALL,
)


class References(Struct, gc=False):
    signature_bytes: int = 0
    media_bytes: int = 0
    media_count: int = 0
    # The resource names, by kind.
    names: Mapping[str, list[str]] = {}


def find_references(body: bytes) -> References:
    """Return the references in `body`, which is decoded only if a key can name a resource."""
    encoded_bytes, media_count, keys = dict.fromkeys(_BASE64_KEYS, 0), 0, set()
    for match in _iter_candidate_keys(body):
        keys.add(key := match[1])
        if key in _BASE64_KEYS and match[2]:
            start = match.end()
            if body.find(b" ", start, end := body.index(b'"', start)) < 0:
                encoded_bytes[key] += end - start  # Base64, since text would have spaces.
                media_count += key == b"data" and end - start > 64
    # A key can also be spelt with escapes.
    may_have_names = any(
        b"\\u" in key or _normalize_key(key.decode()) in _KIND_BY_KEY for key in keys
    )
    with json.lock_large_decode(body):
        names = _collect_resource_names(body) if may_have_names else {}
    return References(encoded_bytes[b"signature"], encoded_bytes[b"data"], media_count, names)


def _iter_candidate_keys(body: bytes) -> Iterator[re.Match[bytes]]:
    """Yield a `_KEY` match for each key that may name a resource or hold base64, and some others.

    The search is for colons, since a history has several times as many quotes.
    """
    offset = 0
    while colon := _CANDIDATE_COLON.search(body, offset):
        key_end = max(body.rfind(b'"', offset, colon.start()), offset)
        if not (match := _KEY.search(body, max(body.rfind(b'"', offset, key_end), offset))):
            return
        yield match
        offset = match.end()


def _collect_resource_names(body: bytes) -> dict[str, list[str]]:
    """Return the resource names in `body` by kind, at any depth, to cover unknown step types."""
    root = json.decode_request_pairs(body)
    names: dict[str, list[str]] = {}
    # Each unvisited value, and whether it is inside a tool result.
    stack: list[tuple[Any, bool]] = [(root, False)]
    while stack:
        node, in_result = stack.pop()
        if not isinstance(node, json.Pairs):
            stack += [(item, in_result) for item in node if isinstance(item, list)]
            continue
        # A result is either content or any JSON at all.
        is_data = in_result and not any(k == "type" and str(v).lower() in _MEDIA for k, v in node)
        for key, value in node:
            key = _normalize_key(key)
            if not is_data and (kind := _get_resource_kind(key, value, node is root)):
                values = (
                    [v for k, v in value if k == "model"] if kind == "model" else to_list(value)
                )
                names.setdefault(kind, []).extend(v for v in values if v and isinstance(v, str))
            if isinstance(value, list) and key not in _FREE_FORM:
                stack.append((value, in_result or key == "result"))
    return names


def _normalize_key(key: str) -> str:
    return key.replace("_", "").lower()


def _get_resource_kind(key: str, value: Any, is_root: bool) -> str | None:
    """Return the kind of resource that `value` names under `key`, or `None`."""
    match key:
        case "source":
            is_name = isinstance(value, str) and "files/" in unquote(value).lower()
        case "environment":
            is_name = is_root and value != _NEW_ENVIRONMENT
        case "agent":
            is_name = is_root and not str(value).startswith(_BUILT_IN_AGENTS)
        case "agentconfig":
            is_name = isinstance(value, json.Pairs)
        case _:
            is_name = True
    return _KIND_BY_KEY.get(key) if value and is_name else None
