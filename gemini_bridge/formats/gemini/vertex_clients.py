"""Translate between a Vertex-mode client and the Gemini API's format, where the two differ."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.errors import ApiError
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_backends.request import convert_fields, normalize_keys
from gemini_bridge.formats.gemini.types import to_list
from gemini_bridge.formats.gemini.usage_metadata import UsageMetadata

# Vertex AI's limit for a `predict` request, and the Gemini API's for a batch.
MAX_INSTANCES = 250
_BATCH_SIZE = 100
_EMBEDDING_OPTIONS = ("taskType", "title", "outputDimensionality")

_LOCATION_PREFIX = re.compile(r"\Aprojects/[^/]+/locations/[^/]+/")
_MODEL_PREFIX = re.compile(r"\A(publishers/[^/]+/)?models/")
_has_cache_key = re.compile(rb'"cached(?:C|_c)ontent"').search
_CITATIONS = re.compile(rb'("citationMetadata":\s*\{\s*)"citationSources"')


def strip_location(name: str) -> str:
    return _LOCATION_PREFIX.sub("", name)


def translate_generation(body: bytes) -> bytes:
    """Return `body` with no project or location in the name of its cache."""
    if b'"cached' not in body or not _has_cache_key(body):  # The first search is the faster one.
        return body
    fields: dict[str, Any] = json.decode_request(body, json.FIELDS)
    for field in fields.keys() & {"cachedContent", "cached_content"}:
        if isinstance(name := _decode_field(fields[field]), str):
            fields[field] = strip_location(name)
    return json.encode(fields)


def translate_count(body: bytes, model: str) -> bytes:
    """The Gemini API counts tools and a system instruction only in `generateContentRequest`."""
    fields = json.decode_request(body, json.FIELDS)
    fields.pop("model", None)
    if fields.keys() <= {"contents"}:
        return json.encode(fields)
    return json.encode({"generateContentRequest": {"model": f"models/{model}", **fields}})


def translate_embedding(body: bytes, model: str, *, is_batch: bool) -> bytes:
    fields = json.decode_request(body, json.OBJECT)
    if not is_batch:
        return json.encode(_translate_embedding_request(fields, model))
    requests = convert_fields(to_list(fields.get("requests")), list[dict[str, Any]], "requests")
    return json.encode({"requests": [_translate_embedding_request(r, model) for r in requests]})


def _translate_embedding_request(request: dict[str, Any], model: str) -> dict[str, Any]:
    request = normalize_keys(request) | {"model": f"models/{model}"}
    config = convert_fields(request.pop("embedContentConfig", {}), dict, "embedContentConfig")
    request |= {name: config.pop(name) for name in _EMBEDDING_OPTIONS if name in config}
    # Truncation is the default, and the Gemini API has no top-level field for it.
    if request.pop("autoTruncate", config.pop("autoTruncate", True)) is False:
        config["autoTruncate"] = False
    return request | ({"embedContentConfig": config} if config else {})


def translate_citations(reply: bytes) -> bytes:
    """Return a reply, or a block of its frames, with Vertex AI's name for the citations."""
    return _CITATIONS.sub(rb'\1"citations"', reply) if b"citationSources" in reply else reply


def translate_cache_request(body: bytes) -> bytes:
    fields: dict[str, Any] = json.decode_request(body, json.FIELDS)
    if isinstance(model := _decode_field(fields.get("model", Raw(b"null"))), str):
        fields["model"] = "models/" + _MODEL_PREFIX.sub("", strip_location(model))
    return json.encode(fields)


def translate_cache_reply(body: bytes, prefix: str) -> bytes:
    """Return a cache or a page of caches, with Vertex AI's names under `prefix`."""
    reply = json.decode_reply(body, json.OBJECT)
    for cache in reply.get("cachedContents") or (reply,):
        if "name" in cache:
            cache["name"] = prefix + cache["name"]
        if "model" in cache:
            cache["model"] = f"{prefix}publishers/google/{cache['model']}"
    return json.encode(reply)


def translate_model(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the publisher model for the Gemini API's model `entry`."""
    details = {name: entry[name] for name in entry.keys() & {"displayName", "description"}}
    version = entry.get("version", "default")
    return {"name": f"publishers/google/{entry['name']}", "versionId": version, **details}


def _decode_field(value: Raw) -> Any:
    return json.decode_request(bytes(value), json.ANY)


class _Prediction(Struct):
    instances: list[dict[str, Any]]
    parameters: dict[str, Any] | None = None


class _Vector(Struct):
    values: Raw


class _BatchReply(Struct):
    embeddings: list[_Vector]
    usageMetadata: UsageMetadata | None = None


_PREDICTION = msgspec.json.Decoder(_Prediction)
_BATCH_REPLY = msgspec.json.Decoder(_BatchReply, strict=False)


class EmbeddingPrediction:
    """A `predict` request. Send each body of `iter_batches`, and pass its reply to `add_reply`."""

    def __init__(self, body: bytes) -> None:
        self._request = json.decode_request(body, _PREDICTION)
        if not 0 < len(self._request.instances) <= MAX_INSTANCES:
            raise ApiError(400, f"`instances` must have 1 to {MAX_INSTANCES} items.")
        self._predictions: list[dict[str, Any]] = []

    @property
    def has_only_texts(self) -> bool:
        """Imagen's and the multimodal models' instances have other fields than `content`."""
        return all(isinstance(each.get("content"), str) for each in self._request.instances)

    def iter_batches(self, model: str) -> Iterator[bytes]:
        requests = []
        for instance in self._request.instances:
            options = normalize_keys(instance | (self._request.parameters or {}))
            options.pop("content", None)
            content = {"parts": [{"text": instance["content"]}]}
            request = {"content": content, "embedContentConfig": options}
            requests.append(_translate_embedding_request(request, model))
        for start in range(0, len(requests), _BATCH_SIZE):
            yield json.encode({"requests": requests[start : start + _BATCH_SIZE]})

    def add_reply(self, body: bytes) -> None:
        reply = json.decode_reply(body, _BATCH_REPLY)
        instances = self._request.instances[len(self._predictions) :][:_BATCH_SIZE]
        if len(reply.embeddings) != len(instances):
            raise ApiError(502, "The upstream did not send one embedding for each instance.")
        # Only the batch's token count is reported, so it is divided by the texts' lengths.
        tokens = reply.usageMetadata.promptTokenCount if reply.usageMetadata else 0
        tokens_per_character = tokens / (sum(len(each["content"]) for each in instances) or 1)
        for instance, vector in zip(instances, reply.embeddings, strict=True):
            statistics = {"token_count": round(len(instance["content"]) * tokens_per_character)}
            self._predictions.append(
                {"embeddings": {"values": vector.values, "statistics": statistics}}
            )

    def build_response(self) -> bytes:
        return json.encode({"predictions": self._predictions})
