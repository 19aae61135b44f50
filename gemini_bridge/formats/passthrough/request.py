"""The base class of a request that stays in its client's format."""

import functools
import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Raw

from gemini_bridge.core.context import Attempt, Tier, parse_service_tier
from gemini_bridge.core.errors import BadParameter
from gemini_bridge.core.request import MAX_SEARCHES_PER_PROMPT, CostBounds, RequestMetadata
from gemini_bridge.formats.gemini.for_backends.quirks import Quirks, SamplingParameter
from gemini_bridge.formats.gemini.for_backends.schema import has_unsupported_constraints
from gemini_bridge.formats.gemini.for_backends.tools import sanitize_name
from gemini_bridge.formats.gemini.for_frontends import signature_codec
from gemini_bridge.formats.gemini.for_frontends.request import translate_service_tier
from gemini_bridge.formats.gemini.thinking import BUDGETS, find_nearest_effort, parse_effort
from gemini_bridge.formats.gemini.types import ABSENT, NULL
from gemini_bridge.formats.passthrough.reply import ReplyRelay
from gemini_bridge.formats.passthrough.split_body import HistoryField, SplitBody
from gemini_bridge.formats.texts import is_text
from gemini_bridge.formats.token_estimates import estimate_tokens

Q = TypeVar("Q", bound=Quirks)
Fields = dict[str, Any]

# It takes an encoded JSON string.
is_bridge_signature = re.compile(b'"' + re.escape(signature_codec.PREFIX.encode())).match
_is_inline = re.compile(rb'"data:', re.IGNORECASE).match
_is_nine_characters = re.compile(r"[A-Za-z0-9]{9}").fullmatch
_sanitize_name_cached = functools.lru_cache(1024)(sanitize_name)
_EMPTY_VALUES = (ABSENT, NULL, Raw(b"false"), Raw(b"[]"), Raw(b"{}"), Raw(b'""'))
# A gateway or a local server may accept these in any of its APIs.
_REJECTED_PARAMETERS = {
    **dict.fromkeys(
        ("models", "route", "preset", "fallbacks", "api_base", "base_url", "api_key"),
        "cannot be used: the bridge's routes select the model. Omit it.",
    ),
    **dict.fromkeys(
        ("plugins", "search_parameters", "best_of", "n_predict", "max_new_tokens"),
        "cannot be used: the bridge cannot limit its cost. Omit it.",
    ),
}


class _Role(msgspec.Struct):
    role: str | None = None


_ITEMS = msgspec.json.Decoder(list[Raw])
_ROLE = msgspec.json.Decoder(_Role)


class TranslationRequired(Exception):
    """No backend may get the request as it is. Translation repairs it, or rejects it by name."""


class PassthroughRequest(ABC, Generic[Q]):
    """A request whose history is sent as the client's bytes.

    The constructor finds the metadata, and the facts for `fits_backend`, in one pass.
    """

    format: ClassVar[str]
    # Relative to the backend's `base_url`.
    path: ClassVar[str]
    history_field: ClassVar[HistoryField]
    history_decoder: ClassVar[msgspec.json.Decoder[Any]]
    forwarded_headers: ClassVar[tuple[str, ...]] = ()
    # The top-level fields that only the translator implements or rejects.
    translated_fields: ClassVar[tuple[str, ...]] = ()
    # The top-level fields that `build_fields` removes.
    removed_fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, body: bytes, parts: SplitBody) -> None:
        self.fields = parts.fields
        self.is_streamed = False
        # It has a signature from a bridge, which only a bridge can read.
        self.has_bridge_signatures = False
        self._has_tools = self._has_images = self._has_pdfs = self._is_tool_forced = False
        self._call_ids: set[str] = set()
        self._urls: list[str] = []
        self._media_count = self._media_bytes = self._signature_bytes = 0
        self._has_unbounded_media = self._has_hosted_tools = False
        self._max_searches = self._hidden_tokens = 0
        # `None` if the request needs translation for every backend.
        self.metadata: RequestMetadata | None = None
        try:
            parts, history = self.history_field.decode_history(body, parts, self.history_decoder)
            self.fields = parts.fields
            self._read_request(parts.settings, history)
            require_passthrough(not any(map(self.has_field, self.translated_fields)))
            require_passthrough(all(map(is_normalized_name, self.fields)))
            self.metadata = self._build_metadata(body)
        except (TranslationRequired, ValueError, RecursionError):
            pass
        self.model = parts.get_model()
        for name in sorted(self.fields.keys() & _REJECTED_PARAMETERS):
            if self.has_field(name) and name not in self.removed_fields:
                raise BadParameter(name, _REJECTED_PARAMETERS[name])
        self.extra_fields = self.list_extra_fields()

    def list_extra_fields(self) -> dict[str, Raw]:
        """Return the vendor's own parameters, which the translator would reject."""
        return {}

    @abstractmethod
    def _read_request(self, settings: bytes, history: Any) -> None:
        """Read the top-level `settings` and the `history`. May raise `TranslationRequired`."""

    @abstractmethod
    def _get_limits(self) -> tuple[int | None, int, str | None]:
        """Return the output token limit, the number of candidates and the service tier."""

    @abstractmethod
    def build_fields(self, model: str, quirks: Q, service_tier: Tier) -> Fields:
        """Return the upstream request, with the top-level settings adapted to `quirks`."""

    @abstractmethod
    def create_relay(self, attempt: Attempt, quirks: Q) -> ReplyRelay:
        """Return the reader of the reply. It must not refer to the request's body."""

    def fits_backend(self, quirks: Q) -> bool:
        """Return whether a backend with `quirks` needs no change below the top-level settings."""
        return (
            quirks.passthrough
            and (quirks.images or not self._has_images)
            and (quirks.media_urls or not self._urls)
            and (quirks.pdfs or not self._has_pdfs)
            and (quirks.forced_tools or not self._is_tool_forced)
            and (quirks.call_ids == "any" or all(map(_is_nine_characters, self._call_ids)))
            and not any(
                has_unsupported_constraints(self.fields[name], quirks.schema_constraints)
                for name in ("tools", "response_format", "text", "output_config")
                if name in self.fields
            )
        )

    def get_conversation_id(self, scope: str) -> str:
        """Return a digest of `scope` and of the prompt up to its first user message."""
        digest = hashlib.sha256(scope.encode())
        for name in ("system", "instructions"):
            digest.update(self.fields.get(name, b""))
        history = self.fields[self.history_field.name]
        for item in () if is_text(history) else _ITEMS.decode(history):
            digest.update(item)
            if _ROLE.decode(item).role == "user":
                break
        return digest.hexdigest()[:32]

    def has_field(self, name: str) -> bool:
        return self.fields.get(name, ABSENT) not in _EMPTY_VALUES

    def _add_media(self, source: Raw, *, is_image: bool, is_base64: bool = False) -> None:
        """Count media whose `source` is a URL, a data URL or, with `is_base64`, its data."""
        self._media_count += 1
        self._has_images |= is_image
        self._has_unbounded_media |= not is_image
        if is_base64 or _is_inline(source):
            self._media_bytes += len(source)
        else:
            self._urls.append(url := msgspec.json.decode(source, type=str))
            require_passthrough(url.startswith(("https://", "http://")))

    def _add_web_search(self, max_searches: int | None) -> None:
        self._has_hosted_tools = True
        self._max_searches += max(max_searches or MAX_SEARCHES_PER_PROMPT, 1)

    def _build_metadata(self, body: bytes) -> RequestMetadata:
        limit, candidate_count, tier = self._get_limits()
        tokens, max_tokens = estimate_tokens(
            body, self._media_bytes, self._signature_bytes, self._media_count
        )
        bounds = CostBounds(
            prompt_tokens=max_tokens + self._hidden_tokens,
            has_media=self._media_count > 0,
            unbounded_prompts=int(self._has_unbounded_media),
            tool_prompts=int(self._has_hosted_tools),
            search_prompts=math.ceil(min(self._max_searches, 10**6) / MAX_SEARCHES_PER_PROMPT),
            candidates=candidate_count,
            unlimited_candidates=0 if limit else candidate_count,
            output_tokens=min(limit or 0, 2**31) * candidate_count,
        )
        service_tier = parse_service_tier(translate_service_tier(tier).get("serviceTier"))
        return RequestMetadata(
            tokens, bounds, file_uris=tuple(self._urls), service_tier=service_tier
        )

    def _adapt_service_tier(self, fields: Fields, tier: Tier, is_accepted: bool) -> None:
        """Set OpenAI's `service_tier` to `tier`, which was reserved, if the field `is_accepted`."""
        if is_accepted and tier:
            fields["service_tier"] = tier
        elif not is_accepted or (self.metadata and self.metadata.service_tier):
            fields.pop("service_tier", None)


def require_passthrough(condition: object) -> None:
    if not condition:
        raise TranslationRequired


def is_normalized_name(name: str) -> bool:
    """Return whether `name` cannot alias another field on a server that ignores case."""
    return name == name.casefold()


def check_tool_names(names: Iterable[str]) -> None:
    """Require unique `names` that every vendor accepts."""
    seen: set[str] = set()
    for name in names:
        require_passthrough(len(name) <= 64 and _sanitize_name_cached(name) == name)
        require_passthrough(name not in seen)
        seen.add(name)


def rename_parameters(
    fields: Fields, names: Mapping[SamplingParameter, str], quirks: Quirks
) -> None:
    """Give each parameter in `names` its name in `quirks.fields`. An empty name removes it."""
    for parameter, name in names.items():
        if name in fields and (vendor_name := quirks.fields.get(parameter, name)) != name:
            value = fields.pop(name)
            if vendor_name:
                fields[vendor_name] = value


def adapt_effort(fields: Fields, name: str, effort: str | None, quirks: Quirks) -> None:
    """Set `fields[name]` to the supported effort nearest to `effort`, or remove it if none is."""
    if not quirks.efforts:
        fields.pop(name, None)
    elif effort and effort not in quirks.efforts and (known := parse_effort(effort)):
        fields[name] = find_nearest_effort(BUDGETS[known], quirks.efforts)


def limit_output_tokens(limit: int, quirks: Quirks) -> int:
    return min(limit, quirks.max_output_tokens or limit)
