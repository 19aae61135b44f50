"""A fake Google project that caches and bills as recorded traffic of gemini-3.8-flash shows.

It keeps its own bill, and each full prompt that its model saw.
"""

import hashlib
import json
import re
from collections import Counter
from dataclasses import replace
from datetime import datetime

from tests.support.gemini import build_error, build_response, encode_frame
from tests.support.project import FakeProject
from tests.support.upstream import FakeResponse

PREAMBLE_FIELDS = ("systemInstruction", "tools", "toolConfig")
# US dollars for a million tokens, and for storage for a million tokens and one hour.
RATES = {"input": 1.5, "cached": 0.15, "output": 7.5, "storage": 1.0}
MODEL = "gemini-3.8-flash"
_IMPLICIT_BLOCK_TOKENS, _IMPLICIT_LAG_TOKENS, _IMPLICIT_TTL_SECONDS = 4096, 1200, 300
_SIGNATURE = re.compile(r'"thoughtSignature":"([^"]*)"')


def encode_canonical(value):
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def list_segments(body):
    """Return the preamble of `body` and then each turn, as canonical JSON."""
    preamble = {name: body[name] for name in PREAMBLE_FIELDS if body.get(name)}
    return [encode_canonical(each) for each in (preamble, *body.get("contents", ()))]


def count_tokens(segment):
    """Return a quarter of the length of `segment`, without its signatures and their commas."""
    unsigned = _SIGNATURE.sub("", segment)
    return (len(unsigned) - segment.count(',"thoughtSignature":"')) // 4


class CachingProject(FakeProject):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.min_cache_tokens = 1024
        # Implicit caching serves a repeated prefix from this size.
        self.min_implicit_tokens = 17_000
        self.output_tokens = 68
        # By signature, the reasoning that it restores. That is billed as input, even in a cache.
        self.reasoning_tokens = {}
        # Returns the error for a cache with the given body, if any.
        self.reject_cache = lambda body: None
        self.prompts = []
        # The body of each cache that has existed, by name.
        self.cache_bodies = {}
        # By the keys of `RATES`. Storage is counted in advance, until each cache's expiry.
        self.quantities = Counter()
        self._prefix_times = {}

    def get_bill(self):
        return sum(RATES[name] * quantity for name, quantity in self.quantities.items()) / 1e6

    def count_requests(self, method, pattern="cachedContents"):
        return sum(each.method == method and pattern in each.path for each in self.received)

    def build_default_response(self, request):
        for name in list(self.resources):
            if self._get_remaining_token_hours(name) <= 0:
                self.resources.pop(name, None)
        if b'"system_instruction"' in request.body:
            body = request.body.replace(b'"system_instruction"', b'"systemInstruction"', 1)
            request = replace(request, body=body)
        name = request.path.partition("/v1beta/")[2]
        if name in self.resources:
            self.quantities["storage"] -= self._get_remaining_token_hours(name)
            response = super().build_default_response(request)
            self.quantities["storage"] += self._get_remaining_token_hours(name)
            return response
        if ":" in request.path and request.json.get("cachedContent"):
            if any(request.json.get(field) for field in PREAMBLE_FIELDS):
                return build_error(400, "CachedContent can not be used with system_instruction.")
            if error := self._check_references(request):
                return error
            if not request.json.get("contents"):
                return build_error(400, "contents is not specified")
            request = replace(request, body=json.dumps(self._expand_cache(request.json)).encode())
        return super().build_default_response(request)

    def generate(self, request, name, streamed):
        self.prompts.append(body := request.json)
        segments = list_segments(body)
        signatures = _SIGNATURE.findall("".join(segments))
        tokens = sum(map(count_tokens, segments))
        tokens += sum(self.reasoning_tokens.get(each, 0) for each in signatures)
        cached = self._record_prefixes(name, segments)
        if cache := body.get("cachedContent"):
            cached = self.resources[cache]["usageMetadata"]["totalTokenCount"]
        self.quantities.update(input=tokens - cached, cached=cached, output=self.output_tokens)
        usage = {
            "promptTokenCount": tokens,
            "cachedContentTokenCount": cached,
            "candidatesTokenCount": self.output_tokens,
            "totalTokenCount": tokens + self.output_tokens,
        }
        self.billed.append(usage)
        parts = self.model(request)
        for part in [] if isinstance(parts, str) else parts[:1]:
            part["thoughtSignature"] = self.signature
        response = build_response(parts, usage=usage)
        return FakeResponse(chunks=[encode_frame(response)]) if streamed else FakeResponse(response)

    def _expand_cache(self, body):
        cache = self.cache_bodies[body["cachedContent"]]
        preamble = {name: cache[name] for name in PREAMBLE_FIELDS if name in cache}
        return body | preamble | {"contents": cache.get("contents", []) + body["contents"]}

    def _create_cache(self, body):
        if error := self.reject_cache(body):
            return error
        if unknown := body.keys() - {"model", "ttl", "displayName", "contents", *PREAMBLE_FIELDS}:
            return build_error(
                400, f'Invalid JSON payload received. Unknown name "{min(unknown)}".'
            )
        # A cache may end with any turn, but its tools and signatures are validated.
        validated = {name: body[name] for name in PREAMBLE_FIELDS if name in body}
        if message := self._find_request_error(validated | {"contents": {"parts": {"text": "."}}}):
            return build_error(400, message)
        segments = list_segments(body)
        if not all(map(self._is_valid_signature, _SIGNATURE.findall("".join(segments)))):
            return build_error(400, "Corrupted thought signature.")
        self.cache_tokens = tokens = sum(map(count_tokens, segments))
        if tokens < self.min_cache_tokens:
            counts = f"total_token_count={tokens}, min_total_token_count={self.min_cache_tokens}"
            return build_error(400, f"Cached content is too small. {counts}")
        response = super()._create_cache(body | {"contents": True})
        self.cache_bodies[name := response.body["name"]] = body
        self.quantities.update(input=tokens, storage=self._get_remaining_token_hours(name))
        return response

    def _get_remaining_token_hours(self, name):
        if not (cache := self.resources.get(name)):
            return 0.0
        seconds = datetime.fromisoformat(cache["expireTime"]).timestamp() - self.clock.now()
        return cache["usageMetadata"]["totalTokenCount"] * seconds / 3600

    def _record_prefixes(self, model, segments):
        """Remember each prefix of a prompt, and return the tokens that were cached implicitly."""
        state, now, tokens, repeated = hashlib.sha256(model.encode()), self.clock.now(), 0, 0
        for segment in segments:
            state.update(segment.encode())
            tokens += count_tokens(segment)
            if now - self._prefix_times.get(digest := state.digest(), 0) < _IMPLICIT_TTL_SECONDS:
                repeated = tokens
            self._prefix_times[digest] = now
        if repeated < self.min_implicit_tokens:
            return 0
        return (repeated - _IMPLICIT_LAG_TOKENS) // _IMPLICIT_BLOCK_TOKENS * _IMPLICIT_BLOCK_TOKENS
