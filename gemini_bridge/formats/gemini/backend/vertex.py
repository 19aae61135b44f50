"""Convert between the Gemini API's bodies and Vertex AI's, only where the two differ."""

import re
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.request import RequestMetadata
from gemini_bridge.formats import json, sse
from gemini_bridge.formats.gemini.for_backends.request import build_unsupported_error
from gemini_bridge.formats.gemini.for_frontends.media_types import get_type_from_name
from gemini_bridge.formats.gemini.types import ABSENT, to_list

Object = dict[str, Any]

# Vertex AI rejects these fields of a request. None of them changes the prompt.
_OMITTED_FIELDS = ("store", "cacheControl", "serviceTier", "model")
_COUNT_FIELDS = ("contents", "systemInstruction", "tools", "generationConfig")
_UNSUPPORTED_TOOLS = ("fileSearch", "mcpServers")
_YOUTUBE_HOST = re.compile(r"(\w+\.)?(youtube\.com|youtu\.be)")
_SNAKE_CASE = re.compile(r"[a-z]+(_[a-z]+)+")
_CACHE_NAME = re.compile(r"^projects/[^/]+/locations/[^/]+/(?=cachedContents/)")


class _Part(Struct, gc=False):
    partMetadata: Raw = ABSENT
    part_metadata: Raw = ABSENT
    toolCall: Raw = ABSENT
    tool_call: Raw = ABSENT


class _Turn(Struct, gc=False):
    role: Literal["user", "model"]
    parts: list[_Part]


_PLAIN_PART = _Part()
# The keys in `tools` and `generationConfig` that need a change.
_has_unsupported_key = re.compile(
    rb'"(?:file_?[sS]earch|mcp_?[sS]ervers|time_?[rR]ange_?[fF]ilter|enable_?[eE]nhanced\w+)"'
).search
_SETTINGS_FIELDS = ("tools", "generationConfig", "generation_config")
_PLAIN_FIELDS = (
    *("labels", "systemInstruction", "system_instruction", "toolConfig", "tool_config"),
    "safetySettings",
)
_CHANGED_FIELDS = (*_OMITTED_FIELDS, "cachedContent")
_GENERATION: msgspec.json.Decoder[Any] = msgspec.json.Decoder(
    msgspec.defstruct(
        "_Generation",
        [
            ("contents", list[_Turn]),
            *((name, Raw, ABSENT) for name in _SETTINGS_FIELDS + _PLAIN_FIELDS + _CHANGED_FIELDS),
        ],
        forbid_unknown_fields=True,
    )
)


def _to_camel_case(fields: Any) -> Object:
    """Return a copy of the object `fields` with camelCase keys and no null values."""
    items = fields.items() if isinstance(fields, dict) else ()
    return {_convert_key(key): value for key, value in items if value is not None}


def _convert_key(key: str) -> str:
    """Convert only exact snake_case. Any other spelling has bypassed the ownership check."""
    if not _SNAKE_CASE.fullmatch(key):
        return key
    return re.sub(r"_(\w)", lambda match: match[1].upper(), key)


def _pop_field(fields: Object, name: str) -> Any:
    """Remove both spellings of the camelCase `name` from `fields`, and return its value."""
    value = fields.pop(re.sub(r"[A-Z]", lambda m: f"_{m[0].lower()}", name), None)
    return fields.pop(name, value)


def _decode_if_history_is_compatible(body: bytes) -> Any:
    """Return the request if its fields are known and its history needs no change, or `None`."""
    try:
        request = _GENERATION.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    parts = list(chain.from_iterable(map(attrgetter("parts"), request.contents)))
    return request if parts.count(_PLAIN_PART) == len(parts) else None


def adapt_generation(body: bytes, metadata: RequestMetadata, parent_path: str) -> bytes:
    """Return the generation `body` for the location at `parent_path`."""
    request = None if metadata.file_uris else _decode_if_history_is_compatible(body)
    if request and not (
        any(getattr(request, name) for name in _CHANGED_FIELDS)
        or any(_has_unsupported_key(getattr(request, name)) for name in _SETTINGS_FIELDS)
    ):
        return body
    with json.lock_large_decode(body):
        history = {}
        if request:  # Its text stays encoded.
            fields = json.decode_request(body, json.FIELDS)
            history, body = {"contents": fields.pop("contents")}, json.encode(fields)
        adapted = _adapt_prompt(json.decode_request(body, json.OBJECT), parent_path)
        return json.encode(adapted | history)


def _adapt_prompt(fields: Object, parent_path: str) -> Object:
    request = _to_camel_case(fields)
    for name in _OMITTED_FIELDS:
        request.pop(name, None)
    if cache := request.get("cachedContent"):
        identifier = cache.rpartition("/")[2]
        request["cachedContent"] = f"{parent_path[1:]}/cachedContents/{identifier}"
    if isinstance(config := request.get("generationConfig"), dict):
        _pop_field(config, "enableEnhancedCivicAnswers")
    for tool in map(_to_camel_case, to_list(request.get("tools"))):
        for name in _UNSUPPORTED_TOOLS:
            if name in tool:
                raise build_unsupported_error(f"the `{name}` tool, which Vertex AI lacks")
        if "timeRangeFilter" in _to_camel_case(tool.get("googleSearch")):
            raise build_unsupported_error("`googleSearch.timeRangeFilter`, which Vertex AI lacks")
    for content in to_list(request.get("contents")):
        if content.get("role") in (None, "", "function", "tool"):
            content["role"] = "user"
        _adapt_parts(to_list(content.get("parts")))
    _adapt_parts(to_list(request.get("systemInstruction", {}).get("parts")))
    return request


def _adapt_parts(parts: Sequence[Object]) -> None:
    for part in parts:
        _pop_field(part, "partMetadata")
        if isinstance(call := part.get("toolCall") or part.get("tool_call"), dict):
            _pop_field(call, "toolName")
        if file := part.get("fileData") or part.get("file_data"):
            _adapt_file(file)
        if result := part.get("functionResponse") or part.get("function_response"):
            _adapt_parts(to_list(result.get("parts")))


def _adapt_file(file: Object) -> None:
    """Add the `mimeType` that Vertex AI requires, where the URI implies one."""
    uri = file.get("fileUri") or file.get("file_uri") or ""
    if uri.startswith("files/") or "/v1beta/files/" in uri:
        raise build_unsupported_error("an uploaded file, because Vertex AI has no Files API")
    if file.get("mimeType") or file.get("mime_type"):
        return
    try:
        parts = urlsplit(uri)
    except ValueError:
        return
    is_youtube = _YOUTUBE_HOST.fullmatch(parts.hostname or "")
    if mime_type := "video/mp4" if is_youtube else get_type_from_name(parts.path):
        file.pop("mime_type", None)
        file["mimeType"] = mime_type


def remove_service_tier(body: bytes) -> bytes:
    """Return the interaction `body` without its tier, which Vertex AI takes in a header."""
    fields = json.decode_request(body, json.FIELDS)
    _pop_field(fields, "serviceTier")
    return json.encode(fields)


def adapt_count(body: bytes) -> bytes:
    """Return the `countTokens` body with its prompt at the top level."""
    with json.lock_large_decode(body):
        fields = _to_camel_case(json.decode_request(body, json.OBJECT))
        request = _adapt_prompt(fields.get("generateContentRequest") or fields, "")
        if "cachedContent" in request:
            raise build_unsupported_error("`cachedContent` in `countTokens`, which Vertex AI lacks")
        return json.encode({name: request[name] for name in _COUNT_FIELDS if name in request})


def adapt_cache(body: bytes, parent_path: str) -> bytes:
    """Return the body that creates a cache, whose `model` must be a full path."""
    with json.lock_large_decode(body):
        fields = json.decode_request(body, json.OBJECT)
        model = str(fields.get("model")).removeprefix("models/")
        model_path = f"{parent_path[1:]}/publishers/google/models/{model}"
        return json.encode(_adapt_prompt(fields, parent_path) | {"model": model_path})


def restore_cache_names(body: bytes) -> bytes:
    """Return a cache, or a page of caches, with the Gemini API's `name` and `model`."""
    document = json.decode_reply(body or b"{}", json.OBJECT)
    for cache in document.get("cachedContents") or [document]:
        if "name" in cache:
            cache["name"] = _CACHE_NAME.sub("", cache["name"])
        if "model" in cache:
            cache["model"] = f"models/{cache['model'].rpartition('/')[2]}"
    return json.encode(document)


def add_citation_sources(body: bytes) -> bytes:
    """Copy each candidate's `citations` to `citationSources`, the Gemini API's name for them."""
    if b'"citationMetadata"' not in body:
        return body
    response = json.decode_reply(body, json.OBJECT)
    for candidate in response.get("candidates") or ():
        if "citations" in (citations := candidate.get("citationMetadata") or {}):
            citations["citationSources"] = citations["citations"]
    return json.encode(response)


def add_stream_citation_sources(block: bytes) -> bytes:
    if b'"citationMetadata"' not in block:
        return block
    return sse.transform_payloads(block, add_citation_sources)


def build_model_entry(publisher_model: Object) -> Object:
    """Return the Gemini API's entry for an element of `publisherModels`, which has no methods."""
    name = str(publisher_model.get("name")).rpartition("/")[2]
    methods = ["predict"]
    if "embedding" in name and not name.startswith("multimodal"):
        methods = ["embedContent", "batchEmbedContents"]
    elif name.startswith("gemini-"):
        methods = ["bidiGenerateContent"] if "-live" in name else ["generateContent", "countTokens"]
    return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods}


def _read_embedding_requests(body: bytes, is_batch: bool) -> list[Object]:
    """Return each request in `body`, with its options under `embedContentConfig`."""
    document = json.decode_request(body, json.OBJECT)
    requests = []
    for fields in map(_to_camel_case, to_list(document.get("requests") if is_batch else document)):
        fields.pop("model", None)
        content = fields.pop("content", {})
        _adapt_parts(to_list(content.get("parts")))
        config = _to_camel_case(fields.pop("embedContentConfig", None)) | fields
        requests.append({"content": content} | ({"embedContentConfig": config} if config else {}))
    return requests


def adapt_embedding(body: bytes, is_batch: bool) -> bytes:
    requests = _read_embedding_requests(body, is_batch)
    return json.encode({"requests": requests} if is_batch else requests[0])


def build_prediction(body: bytes, is_batch: bool) -> bytes:
    """Return the `:predict` body for an embedding request. Such models take only text."""
    instances, all_parameters = [], []
    for request in _read_embedding_requests(body, is_batch):
        parts = to_list(request["content"].get("parts"))
        if not all(isinstance(part.get("text"), str) for part in parts):
            raise build_unsupported_error("media in an embedding, since the model takes only text")
        parameters = request.get("embedContentConfig", {})
        instance = {
            "content": "\n".join(part["text"] for part in parts),
            "task_type": parameters.pop("taskType", None),
            "title": parameters.pop("title", None),
        }
        instances.append({name: value for name, value in instance.items() if value is not None})
        all_parameters.append(parameters)
    if any(parameters != all_parameters[0] for parameters in all_parameters):
        raise build_unsupported_error("different `outputDimensionality` values in one batch")
    return json.encode({"instances": instances, "parameters": next(iter(all_parameters), {})})


class _Statistics(Struct, frozen=True):
    token_count: float = 0


class _Embedding(Struct):
    values: Raw
    statistics: _Statistics = _Statistics()


class _Prediction(Struct):
    embeddings: _Embedding


class _Predictions(Struct):
    predictions: list[_Prediction]


_PREDICTIONS = msgspec.json.Decoder(_Predictions)


def translate_predictions(body: bytes, is_batch: bool) -> bytes:
    """Return the embedding reply for the `:predict` reply `body`."""
    embeddings = [each.embeddings for each in json.decode_reply(body, _PREDICTIONS).predictions]
    vectors = [{"values": each.values} for each in embeddings]
    if not vectors:
        return b"{}"
    reply: Object = {"embeddings": vectors} if is_batch else {"embedding": vectors[0]}
    if token_count := int(sum(each.statistics.token_count for each in embeddings)):
        reply["usageMetadata"] = {"promptTokenCount": token_count}
    return json.encode(reply)
