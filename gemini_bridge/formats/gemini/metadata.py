"""Validate a Gemini request and read its cost bounds and resource names in one pass."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from operator import methodcaller

import msgspec
from msgspec import Struct

from gemini_bridge.core.context import parse_service_tier
from gemini_bridge.core.request import CostBounds, RequestMetadata
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.signatures import FOREIGN_PREFIX
from gemini_bridge.formats.gemini.types import (
    ABSENT,
    Blob,
    CacheName,
    Content,
    FileData,
    FileSearch,
    FileUri,
    ModelName,
    Name,
    Part,
    StoreName,
    read_name,
    to_list,
)
from gemini_bridge.formats.token_estimates import estimate_tokens

# OpenAI allows this many choices, and Google fewer.
_MAX_CANDIDATES = 128

_is_foreign = re.compile(b'"' + FOREIGN_PREFIX.encode()).match
_is_foreign_text = methodcaller("startswith", FOREIGN_PREFIX)


class Tool(Struct, gc=False):
    fileSearch: FileSearch | None = None
    file_search: FileSearch | None = None
    googleSearch: msgspec.Raw = ABSENT
    google_search: msgspec.Raw = ABSENT
    googleSearchRetrieval: msgspec.Raw = ABSENT
    google_search_retrieval: msgspec.Raw = ABSENT
    googleMaps: msgspec.Raw = ABSENT
    google_maps: msgspec.Raw = ABSENT
    urlContext: msgspec.Raw = ABSENT
    url_context: msgspec.Raw = ABSENT
    codeExecution: msgspec.Raw = ABSENT
    code_execution: msgspec.Raw = ABSENT

    @property
    def is_search(self) -> bool:
        return bool(
            self.googleSearch
            or self.google_search
            or self.googleSearchRetrieval
            or self.google_search_retrieval
            or self.googleMaps
            or self.google_maps
        )

    @property
    def adds_input(self) -> bool:
        """Whether Google runs this tool and bills its results as input tokens."""
        return bool(
            self.urlContext
            or self.url_context
            or self.codeExecution
            or self.code_execution
            or self.fileSearch
            or self.file_search
        )


class OutputLimits(Struct, gc=False):
    maxOutputTokens: int | None = None
    max_output_tokens: int | None = None
    candidateCount: int | None = None
    candidate_count: int | None = None


_OUTPUT_LIMITS = msgspec.json.Decoder(OutputLimits, strict=False)


class Request(Struct, gc=False):
    """A generation, token count, embedding or cache request, or one entry of a batch."""

    model: ModelName | None = None
    tools: list[Tool] | Tool | None = None
    generationConfig: msgspec.Raw = ABSENT
    generation_config: msgspec.Raw = ABSENT
    serviceTier: str | int | None = None
    service_tier: str | int | None = None
    request: "Request | None" = None
    contents: list[Content] | Content | None = None
    content: Content | None = None
    systemInstruction: Content | None = None
    system_instruction: Content | None = None
    cachedContent: CacheName | None = None
    cached_content: CacheName | None = None
    generateContentRequest: "Request | None" = None
    generate_content_request: "Request | None" = None
    requests: "list[Request] | Request | None" = None


class _Totals(Struct, gc=False):
    """Sums over the requests in one body. Most fields are those of `CostBounds`."""

    media_count: int = 0
    media_bytes: int = 0
    signatures: list[msgspec.Raw] = []
    unmeasured_references: list[str] = []
    unbounded_prompts: int = 0
    tool_prompts: int = 0
    inline_media_bytes: int = 0
    search_prompts: int = 0
    candidates: int = 0
    unlimited_candidates: int = 0
    output_tokens: int = 0

    def add_request(self, request: Request) -> None:
        unmeasured_before = len(self.unmeasured_references) + self.inline_media_bytes
        others = (request.content, request.systemInstruction, request.system_instruction)
        self._add_contents(filter(None, (*to_list(request.contents), *others)))
        if cache := request.cachedContent or request.cached_content:
            self.unmeasured_references.append(str(cache))
        self.unbounded_prompts += (
            len(self.unmeasured_references) + self.inline_media_bytes > unmeasured_before
        )
        if request.tools:
            self.tool_prompts += any(tool.adds_input for tool in to_list(request.tools))
            self.search_prompts += any(tool.is_search for tool in to_list(request.tools))
        if request.contents:
            self._add_output(request.generationConfig, request.generation_config)

    def _add_contents(self, contents: Iterable[Content]) -> None:
        parts: list[Part] = []
        for content in contents:
            parts += value if type(value := content.parts) is list else to_list(value)
        for part in parts:
            if signature := part.thoughtSignature or part.thought_signature:
                self.signatures.append(signature)
            if blob := part.inlineData or part.inline_data:
                self.media_bytes += len(blob.data)
                self.media_count += 1
                if not _is_image(blob):
                    self.inline_media_bytes += len(blob.data)
            elif file := part.fileData or part.file_data:
                self.media_count += 1
                if not _is_image(file):
                    self.unmeasured_references.append(str(file.fileUri or file.file_uri or ""))
            elif (result := part.functionResponse or part.function_response) and result.parts:
                parts += to_list(result.parts)

    def _add_output(self, *configs: msgspec.Raw) -> None:
        """Add the output limit in `configs`. The largest applies, and an invalid one is ignored."""
        limit, count = 0, 1
        for config in filter(None, configs):
            with contextlib.suppress(msgspec.DecodeError):
                limits = _OUTPUT_LIMITS.decode(config)
                limit = max(limit, limits.maxOutputTokens or 0, limits.max_output_tokens or 0)
                count = max(count, limits.candidateCount or 0, limits.candidate_count or 0)
        count = min(count, _MAX_CANDIDATES)
        self.candidates += count
        self.unlimited_candidates += 0 if limit else count
        self.output_tokens += min(limit, 2**31) * count


def _is_image(media: Blob | FileData) -> bool:
    return (media.mimeType or media.mime_type or "").startswith("image/")


def read_metadata(
    body: bytes, full_body: bytes = b"", signatures: Sequence[str] = ()
) -> RequestMetadata:
    """Return the metadata of `body`. Raise a 400 if it is not a valid request object.

    `full_body` is the complete request, if `body` omits some of its text. `signatures` are the
    thought signatures that `body` omits.
    """
    names: list[Name] = []

    def record_name(cls: type[Name], value: object) -> Name:
        """Record every `value` of a duplicate key, as Google may use any. Structs keep the last."""
        names.append(read_name(cls, value))
        return names[-1]

    decoder = msgspec.json.Decoder(Request, strict=False, dec_hook=record_name)
    requests = [json.decode_request(body, decoder)]
    totals = _Totals()
    for request in requests:
        inner = (request.generateContentRequest, request.generate_content_request, request.request)
        requests += filter(None, inner)
        requests += to_list(request.requests)
        totals.add_request(request)
    # The length of an encoded signature includes its quotes.
    signature_bytes = sum(map(len, totals.signatures)) + sum(
        map(len, signatures), 2 * len(signatures)
    )
    tokens, max_tokens = estimate_tokens(
        full_body or body, totals.media_bytes, signature_bytes, totals.media_count
    )

    def get_names(cls: type[Name]) -> tuple[str, ...]:
        return tuple([str(name) for name in names if name and type(name) is cls]) if names else ()

    return RequestMetadata(
        tokens=tokens,
        bounds=CostBounds(
            max_tokens,
            totals.media_count > 0 or any(type(name) is CacheName for name in names),
            totals.unbounded_prompts,
            totals.tool_prompts,
            totals.inline_media_bytes,
            totals.search_prompts,
            totals.candidates,
            totals.unlimited_candidates,
            totals.output_tokens,
        ),
        unmeasured_references=tuple(totals.unmeasured_references),
        file_uris=get_names(FileUri),
        caches=get_names(CacheName),
        stores=get_names(StoreName),
        models=get_names(ModelName),
        has_foreign_signatures=any(map(_is_foreign, totals.signatures))
        or any(map(_is_foreign_text, signatures)),
        has_generation_config=bool(requests[0].generationConfig),
        service_tier=parse_service_tier(requests[0].serviceTier or requests[0].service_tier),
        requests=len(to_list(requests[0].requests)) or 1,
    )
