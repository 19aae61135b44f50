"""Measures the caches and media that a request references, with the free `countTokens` method."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gemini_bridge.config import GOOGLE_URL
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import MAX_PROMPT_TOKENS, RequestMetadata
from gemini_bridge.formats.gemini.token_counts import build_count_body, parse_token_count
from gemini_bridge.resources.client import ResourceClient
from gemini_bridge.resources.names import CACHES, FILES

_MAX_COUNT_REQUESTS = 50


def count_references(
    request: RequestMetadata, find_files: Callable[[Iterable[str]], list[str]]
) -> Counter[str]:
    """Count the uses of each cache and uploaded file of unknown size. Other URIs count as ""."""
    names: Counter[str] = Counter()
    for reference, count in Counter(request.unmeasured_references).items():
        if reference in request.caches:
            names[CACHES.normalize_name(reference)] += count
        else:
            names[next(iter(find_files([reference] if reference else [])), "")] += count
    return names


def measure_references(
    client: ResourceClient, model: str, backend: str | None, reference_counts: Mapping[str, int]
) -> int:
    """Return an upper bound of the tokens of all uses in `reference_counts`."""
    total = reference_counts.get("", 0) * MAX_PROMPT_TOKENS
    files = sorted(
        (name for name in reference_counts if name.startswith(f"{FILES.collection}/")),
        key=reference_counts.__getitem__,
    )
    group_size = math.ceil(len(files) / _MAX_COUNT_REQUESTS) or 1
    for start in range(0, len(files), group_size):
        group = files[start : start + group_size]
        parts = [{"fileData": {"fileUri": f"{GOOGLE_URL}/v1beta/{name}"}} for name in group]
        tokens = count_tokens(client, model, backend, {"contents": [{"parts": parts}]})
        total += (tokens or len(group) * MAX_PROMPT_TOKENS) * reference_counts[group[-1]]
    for name, count in reference_counts.items():
        if name.startswith(f"{CACHES.collection}/"):
            request = {"cachedContent": name, "contents": [{"parts": [{"text": "."}]}]}
            total += (count_tokens(client, model, backend, request) or MAX_PROMPT_TOKENS) * count
    return total


def count_tokens(
    client: ResourceClient, model: str, backend: str | None, request: Mapping[str, Any]
) -> int | None:
    """Return the prompt tokens of the generation `request`, or `None` if counting fails."""
    body = build_count_body(request, model)
    try:
        reply = client.dispatch_request(Operation.COUNT, model, body=body, pinned_backend=backend)
    except ApiError:
        return None
    return parse_token_count(reply.body)
