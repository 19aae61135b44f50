"""Restricts the buckets and retrieval sources that a request to Vertex AI may name.

Vertex AI reads and writes them with the project's permissions, and not with the member's.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt, RequestContext
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.request import Request
from gemini_bridge.engine.policy import Policy
from gemini_bridge.engine.routing import Router
from gemini_bridge.formats.gemini.types import ABSENT
from gemini_bridge.formats.json import Pairs, decode_request_pairs, lock_large_decode

# A body with none of these, and no key that is spelt with an escape, is not decoded. The first
# five are the ends of `_URI_KEYS`, in both camelCase and snake_case.
_MARKERS = (b'ri"', b'ris"', b'refix"', b'ource"', b'estination"', b'"retrieval"', b'"gs:')
_has_escaped_letter = re.compile(rb"\\u00[4-7]").search
# All keys are in lowercase and without underscores. These hold the client's own data.
_FREE_FORM_KEYS = frozenset(
    (
        *("args", "arguments", "response", "result", "labels", "partmetadata", "annotations"),
        *("functiondeclarations", "parameters", "schema", "responseschema", "responsejsonschema"),
        "properties",
    )
)
_URI_KEYS = ("uri", "uris", "uriprefix", "source", "destination")
_SOURCE_KEYS = ("datastore", "datastores", "engine", "ragcorpus", "ragcorpora", "secretversion")
_WEB_URL = re.compile(r"https?://(?:[^/?#]*@)?([^/?#:]*)[^/?#]*(.*)", re.IGNORECASE | re.DOTALL)
_STORAGE_HOST = re.compile(
    r"(?:(.+)\.)?(?:[\w-]*storage[\w.-]*\.googleapis|storage\.(?:mtls\.)?cloud\.google)\.com"
    r"|www\.googleapis\.com"
)
_PLAIN_HOST = re.compile(r"[a-z0-9_.-]{1,253}")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:", re.IGNORECASE)
_UNNAMED_SOURCE = "a retrieval tool with no data store or corpus"

_StepType = Literal[
    "text", "thought", "user_input", "model_output", "function_call", "function_result", "function"
]


class _PlainItem(Struct, gc=False, forbid_unknown_fields=True):
    """A turn, a step, a tool or an object in one, with only keys that hold no reference."""

    role: str | None = None
    parts: "list[_PlainItem] | None" = None
    text: Raw = ABSENT
    thought: bool | None = None
    functionCall: "_PlainItem | None" = None
    functionResponse: "_PlainItem | None" = None
    thoughtSignature: Raw = ABSENT
    id: str | None = None
    name: str | None = None
    args: Raw = ABSENT
    response: Raw = ABSENT
    inlineData: "_PlainItem | None" = None
    mimeType: str | None = None
    data: Raw = ABSENT
    functionDeclarations: Raw = ABSENT
    # The Interactions API's keys.
    type: _StepType | None = None
    content: "list[_PlainItem] | None" = None
    signature: Raw = ABSENT
    call_id: str | None = None
    arguments: Raw = ABSENT
    result: Raw = ABSENT
    description: Raw = ABSENT
    parameters: Raw = ABSENT


class _PlainConfig(Struct, gc=False, forbid_unknown_fields=True):
    """The generation and tool settings that agents send, and the objects in them."""

    temperature: float | None = None
    topP: float | None = None
    topK: float | None = None
    maxOutputTokens: int | None = None
    max_output_tokens: int | None = None
    stopSequences: list[str] | None = None
    responseMimeType: str | None = None
    responseJsonSchema: Raw = ABSENT
    thinkingConfig: "_PlainConfig | None" = None
    includeThoughts: bool | None = None
    thinkingBudget: int | None = None
    thinkingLevel: str | None = None
    thinking_level: str | None = None
    functionCallingConfig: "_PlainConfig | None" = None
    mode: str | None = None
    allowedFunctionNames: list[str] | None = None


class _PlainRequest(Struct, gc=False, forbid_unknown_fields=True):
    """A request that needs no search. The decoder also validates each value of a duplicate key."""

    contents: list[_PlainItem] | None = None
    systemInstruction: _PlainItem | None = None
    tools: list[_PlainItem] | None = None
    toolConfig: _PlainConfig | None = None
    generationConfig: _PlainConfig | None = None
    serviceTier: str | None = None
    model: str | None = None
    input: list[_PlainItem] | str | None = None
    system_instruction: str | None = None
    generation_config: _PlainConfig | None = None
    service_tier: str | None = None
    stream: bool | None = None
    store: bool | None = None


_PLAIN_REQUEST = msgspec.json.Decoder(_PlainRequest)


class CloudResourceAccess(Policy):
    def __init__(self, router: Router) -> None:
        self._router = router

    def check(self, request: Request, context: RequestContext) -> Request:
        """Reject media before the request queues, since the gate may have its tokens counted."""
        if request.metadata.file_uris:
            for tier in self._router.get_tiers(request):
                for target in tier:
                    self._check_references(request, target.backend, target.model, scans_body=False)
        return request

    def before_attempt(
        self, request: Request, context: RequestContext, attempt: Attempt
    ) -> Request:
        self._check_references(request, attempt.backend, attempt.model, scans_body=True)
        return request

    def _check_references(
        self, request: Request, backend: str, model: str, *, scans_body: bool
    ) -> None:
        config = self._router.backends[backend].config
        if not (config.location and config.get_traits(model).serves_gemini):
            return
        references = list(map(_parse_storage_uri, request.metadata.file_uris))
        references += _find_references(request.body) if scans_body else ()
        for reference in filter(None, references):
            if not any(_has_prefix(reference, prefix) for prefix in config.allowed_resources):
                raise ApiError(
                    403,
                    f"The request names {reference[:200]!r}, which Vertex AI would access with "
                    "the project's permissions. The admin can add its prefix to "
                    f"`allowed_resources` of the backend '{config.pool_name or backend}'.",
                ).with_reason("RESOURCE_NOT_ALLOWED")


def _has_prefix(reference: str, prefix: str) -> bool:
    """Match whole path segments, and no path that could resolve outside `prefix`."""
    is_ambiguous = ".." in re.split(r"[/\\]", unquote(reference))
    return f"{reference}/".startswith(prefix.rstrip("/") + "/") and not is_ambiguous


def _parse_storage_uri(uri: str) -> str | None:
    """Return `uri` as gs://BUCKET/OBJECT, or `None` if it is a public URL or an uploaded file."""
    uri = uri.strip()
    if not (url := _WEB_URL.fullmatch(uri)):
        return None if uri.startswith(("files/", "data:")) else uri
    hostname = unquote(url[1]).lower().rstrip(".")
    if "\\" in uri or not _PLAIN_HOST.fullmatch(hostname):
        return uri  # Google's parser could find another host in it.
    if not (host := _STORAGE_HOST.fullmatch(hostname)):
        return None
    return f"gs://{host[1]}{url[2]}" if host[1] else f"gs:/{url[2]}"


def _find_references(body: bytes) -> list[str | None]:
    """Return the storage URIs and the retrieval sources in `body`, at any depth."""
    if _is_plain_request(body) or not (
        any(marker in body for marker in _MARKERS) or _has_escaped_letter(body)
    ):
        return []
    references: list[str | None] = []
    with lock_large_decode(body):
        for key, value in _iter_values(decode_request_pairs(body)):
            if isinstance(value, str):
                if key.endswith(_URI_KEYS) and _SCHEME.match(value.strip()):
                    references.append(_parse_storage_uri(value))
                elif key.endswith(_SOURCE_KEYS):
                    references.append(value)
            elif (key == "retrieval" or ("type", "retrieval") in value) and not _has_source(value):
                references.append(_UNNAMED_SOURCE)
    return references


def _is_plain_request(body: bytes) -> bool:
    """This takes one pass, and unlike `_MARKERS` it ignores a tool's parameter named `source`."""
    try:
        with lock_large_decode(body):
            _PLAIN_REQUEST.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return True


def _iter_values(root: Any) -> Iterator[tuple[str, str | Pairs]]:
    """Yield each string and object under `root` with its key, skipping the client's own data."""
    stack = [("", root)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, str | Pairs):
            yield key, value
        if isinstance(value, Pairs):
            fields = ((name.replace("_", "").lower(), each) for name, each in value)
            stack += [field for field in fields if field[0] not in _FREE_FORM_KEYS]
        elif isinstance(value, list):
            stack += [(key, each) for each in value]


def _has_source(tool: Pairs) -> bool:
    strings = ((key, value) for key, value in _iter_values(tool) if isinstance(value, str))
    return any(value and key.endswith(_SOURCE_KEYS) for key, value in strings)
