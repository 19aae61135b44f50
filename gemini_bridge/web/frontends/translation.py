"""Shared logic of the translating frontends. Each supplies a request parser and an event writer."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from gemini_bridge.core.context import RequestContext
from gemini_bridge.core.errors import ApiError, Unsupported
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import GEMINI_FORMAT, FrontendOptions, Reply, Request
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_frontends.event_writer import EventWriter
from gemini_bridge.formats.gemini.for_frontends.follow_ups import FollowUps
from gemini_bridge.formats.gemini.for_frontends.request import GeminiRequest
from gemini_bridge.formats.gemini.for_frontends.tool_calls import ToolCallTracker
from gemini_bridge.formats.passthrough.request import PassthroughRequest
from gemini_bridge.formats.passthrough.split_body import find_leading_model
from gemini_bridge.web import encoders, request_body
from gemini_bridge.web.exchange import Exchange
from gemini_bridge.web.labels import read_relayed_user

T = TypeVar("T")

# Translating a body takes several times its size in memory. 16 MB of text is 4 million tokens.
MAX_BODY_MB = 50
MAX_TEXT_MB = 16

# The longest delay that is left to an agent's retries. A longer one is shown to its user.
_MAX_RETRYABLE_DELAY = 600

# Clients request their own vendor's models by default, and Google serves none of these.
_match_other_vendor_model = re.compile(r"(?:claude|gpt|chatgpt|codex)-|o\d(?=-|$)").match


class TranslatedRequest(NamedTuple):
    """A frontend request in Gemini's format, and the writer for its reply."""

    model: str
    request: GeminiRequest
    streamed: bool
    options: FrontendOptions
    writer: EventWriter
    # The label that the body gives. One in a header has priority.
    end_user: str = ""


# Translates a request body. The tracker restores the signatures that a client omits.
Translator = Callable[[bytes, ToolCallTracker], TranslatedRequest]


class ControlEvents(Protocol):
    """The events that the bridge itself adds to a stream. Each `EventWriter` has them."""

    def write_keep_alive(self) -> bytes: ...

    def write_stream_error(self, error: ApiError) -> bytes: ...


class Passthrough(NamedTuple):
    """What a frontend needs to relay a request to a backend of its own format."""

    request_type: type[PassthroughRequest[Any]]
    # It is given the requested model.
    build_control_events: Callable[[str], ControlEvents]


class _ModelField(msgspec.Struct):
    model: str


_MODEL_FIELD = msgspec.json.Decoder(_ModelField)


class _Sender:
    """Sends the requests for one reply, each through the gate and the member's limits."""

    def __init__(self, exchange: Exchange, translated: TranslatedRequest) -> None:
        self._exchange = exchange
        self._operation = Operation.STREAM if translated.streamed else Operation.GENERATE
        self._model = translated.model
        self._options = translated.options
        self.writer = translated.writer
        self._follow_ups = FollowUps(translated.request, translated.writer)

    def send(self, request: GeminiRequest, backend: str | None = None) -> Reply:
        return self._exchange.dispatch_request(
            self._operation,
            self._model,
            body=request.body,
            metadata=request.metadata,
            frontend_options=self._options,
            pinned_backend=backend,
        )

    def set_reply(self, reply: Reply) -> Exchange:
        """Respond with the translation of `reply` and its follow-ups."""
        exchange = self._exchange
        if isinstance(exchange.encoder, TranslatedStreamEncoder):
            exchange.encoder.sender = self
            return exchange.set_reply(reply)
        follow_up_bodies = (each.body for each in self.send_follow_ups())
        return exchange.set_reply(Reply(self.writer.translate_unary(reply.body, follow_up_bodies)))

    def send_follow_ups(self) -> Iterator[Reply]:
        """Yield each follow-up reply. The writer must consume one before the next is requested."""
        while follow_up := self._follow_ups.take_next_request():
            # A continuation token holds encrypted state, which another project may not accept.
            backend = self._exchange.context.backend if follow_up.is_continuation else None
            yield self.send(follow_up.request, backend)

    def append_follow_up_frames(self, frames: Iterable[bytes]) -> Iterator[bytes]:
        for block in frames:
            yield block
            self._follow_ups.release_unneeded_request()
        for reply in self.send_follow_ups():
            yield from reply.frames or ()


class TranslatedStreamEncoder(encoders.EventStreamEncoder):
    """Encodes a writer's events and its frontend's errors. Each exchange needs an instance."""

    def __init__(self, unary_encoder: encoders.ResponseEncoder, writer: ControlEvents) -> None:
        self.aborts_after_late_error = unary_encoder.aborts_after_late_error
        self._unary_encoder = unary_encoder
        self._writer = writer
        # Set for a reply in Gemini's format. Any other is relayed as it is.
        self.sender: _Sender | None = None

    def encode_keep_alive(self) -> bytes:
        return self._writer.write_keep_alive()

    def encode_error(self, error: ApiError) -> bytes:
        return self._unary_encoder.encode_error(error)

    def get_error_status(self, error: ApiError) -> int:
        return self._unary_encoder.get_error_status(error)

    def get_error_headers(self, error: ApiError, context: RequestContext) -> dict[str, str]:
        return self._unary_encoder.get_error_headers(error, context)

    def encode_late_error(self, error: ApiError) -> bytes:
        return self._writer.write_stream_error(error)

    def encode_stream(self, frames: Iterable[bytes]) -> Iterable[bytes]:
        # The sender refers to the exchange, so keeping it here would form a reference cycle.
        sender, self.sender = self.sender, None
        if sender is None:
            return frames
        self._writer = sender.writer
        return _translate_stream(sender.writer, sender.append_follow_up_frames(frames))


def _translate_stream(writer: EventWriter, frames: Iterable[bytes]) -> Iterator[bytes]:
    yield from filter(None, map(writer.translate_frames, frames))
    yield writer.write_final_events()


class _ClientRequest:
    """A `body` that is translated at most once. `source` is set if its route may relay it."""

    def __init__(
        self,
        exchange: Exchange,
        translate: Translator,
        body: bytes,
        source: PassthroughRequest[Any] | None = None,
    ) -> None:
        self.body = body
        self.source = source
        self._exchange = exchange
        self._translate_body = translate
        self._translated: TranslatedRequest | None = None

    def translate(self) -> TranslatedRequest:
        if self._translated is None:
            self._translated = self._translate_known_fields()
        return self._translated

    def translate_for_backend(self, request: Request) -> Request:
        """Return `request` in Gemini's format. Raise `Unsupported` if that cannot express it."""
        try:
            translated = self.translate()
        except ApiError as error:
            raise Unsupported.copy_from(error) from None
        metadata = translated.request.metadata
        # The ownership check has seen only the resources in the original's metadata.
        if metadata.caches or not set(metadata.file_uris) <= set(request.metadata.file_uris):
            raise Unsupported(400, "The request has a file reference in an unexpected field.")
        return replace(
            request,
            body=translated.request.body,
            format=GEMINI_FORMAT,
            translate=None,
            passthrough=None,
            metadata=replace(metadata, service_tier=request.metadata.service_tier),
            frontend_options=translated.options,
            headers=None,
        )

    def _translate_known_fields(self) -> TranslatedRequest:
        source = self.source
        if not (source and (extra_fields := source.extra_fields)):
            return self._translate_with_signatures(self.body)
        known = {name: value for name, value in source.fields.items() if name not in extra_fields}
        translated = self._translate_with_signatures(json.encode(known))
        options = replace(translated.options, format=source.format, extra_fields=extra_fields)
        return translated._replace(options=options)

    def _translate_with_signatures(self, body: bytes) -> TranslatedRequest:
        """Translate `body`, and again if the store has signatures that the client omitted."""
        exchange, shared = self._exchange, self._exchange.service.signatures
        tracker = ToolCallTracker(
            exchange.service.interface.signatures, exchange.member.id, shared.publish_signature
        )
        translated = _parse_body(exchange, body, lambda body: self._translate_body(body, tracker))
        # Translating a large body blocks other requests, so the store is read outside that lock.
        if shared.fetch_signatures(tracker.missing_keys):
            return _parse_body(exchange, body, lambda body: self._translate_body(body, tracker))
        return translated


def get_retry_delay(error: ApiError, max_delay: int) -> int | None:
    """Return the retry delay for `error`, at most `max_delay`, or `None` for no retry."""
    delay = error.retry_after
    if delay is None or delay > _MAX_RETRYABLE_DELAY:
        return None
    return min(max(math.ceil(delay), 1), max_delay)


def read_request(exchange: Exchange, parse: Callable[[bytes], T]) -> T:
    """Return `parse(body)` within the size limits. `parse` must not retain the decoded JSON."""
    body = json.strip_bom(exchange.read_body())
    if len(body) > request_body.LARGE_BODY_BYTES:
        if (
            len(body) > MAX_BODY_MB * 2**20
            or request_body.estimate_text_size(body) > MAX_TEXT_MB * 2**20
        ):
            limits = f"{MAX_BODY_MB} MB, of which {MAX_TEXT_MB} MB may be text"
            raise ApiError(413, f"A request in this format can be up to {limits}.")
        exchange.reserve_memory(request_body.estimate_translation_memory(body))
    return _parse_body(exchange, body, parse)


def _parse_body(exchange: Exchange, body: bytes, parse: Callable[[bytes], T]) -> T:
    try:
        with json.lock_large_decode(body):
            return parse(body)
    except ApiError:
        with contextlib.suppress(ApiError):
            exchange.context.model = json.decode_request(body, _MODEL_FIELD).model
        raise
    except RecursionError:  # The nesting passed the first decoder, but not a later step.
        raise ApiError(400, "The request body is nested too deeply.") from None


def check_route(exchange: Exchange, model: str) -> None:
    """Raise a 400 if `model` belongs to another vendor and matches no route."""
    settings = exchange.service.settings
    family = _match_other_vendor_model(model)
    if not family or settings.find_route(model):
        return
    if model.startswith("claude-") and settings.serves_claude:
        return
    advice = (
        "Set the client's model to one that the bridge serves: `gemini-bridge setup CLIENT` prints "
        "the settings."
    )
    raise build_no_route_error(exchange, model, advice, f"{family[0]}*", "gemini-flash-latest")


def build_no_route_error(
    exchange: Exchange, model: str, advice: str, pattern: str, gemini_model: str
) -> ApiError:
    """Return a 400 with `advice`, and a route from `pattern` to `gemini_model`. Log `model`."""
    exchange.context.model = model = model[:128]
    backends = exchange.service.settings.backends
    gemini = next((each.name for each in backends if each.traits.serves_gemini), None)
    target = f"{gemini}/{gemini_model}" if gemini else "BACKEND/MODEL"
    # Not a 404, for which Claude Code displays its own message.
    return ApiError(
        400,
        f"The bridge has no route for the model '{model}'. {advice} Or add a route to the "
        f"bridge's config file: [[routes]] with match = '{pattern}' and to = ['{target}'].",
    ).with_reason("NO_ROUTE")


def generate_reply(
    exchange: Exchange,
    translate: Translator,
    encoder_class: type[TranslatedStreamEncoder] = TranslatedStreamEncoder,
    passthrough: Passthrough | None = None,
) -> Exchange:
    """Answer a generation request. With `passthrough`, a backend of its format gets it as it is."""
    request = read_request(exchange, partial(_read_generation, exchange, translate, passthrough))
    if passthrough and request.source and request.source.metadata:
        return _relay_request(exchange, request, encoder_class, passthrough.build_control_events)
    translated = request.translate()
    exchange.context.end_user = exchange.context.end_user or translated.end_user
    check_route(exchange, translated.model)
    sender = _Sender(exchange, translated)
    if translated.streamed:
        exchange.encoder = encoder_class(exchange.encoder, translated.writer)
    return sender.set_reply(sender.send(translated.request))


def _read_generation(
    exchange: Exchange, translate: Translator, passthrough: Passthrough | None, body: bytes
) -> _ClientRequest:
    router = exchange.service.engine.router
    source = None
    if passthrough and router.may_relay:
        request_type = passthrough.request_type
        model = find_leading_model(body)
        if model is None or router.accepts_format(model, request_type.format):
            parts = request_type.history_field.split_body(body)
            if router.accepts_format(parts.get_model(), request_type.format):
                source = request_type(body, parts)
    return _ClientRequest(exchange, translate, body, source)


def _relay_request(
    exchange: Exchange,
    request: _ClientRequest,
    encoder_class: type[TranslatedStreamEncoder],
    build_control_events: Callable[[str], ControlEvents],
) -> Exchange:
    """Dispatch `request` in its own format. It is translated only if a backend needs that."""
    source = request.source
    assert source is not None
    exchange.context.end_user = exchange.context.end_user or read_relayed_user(source.fields)
    check_route(exchange, source.model)
    if source.is_streamed:
        exchange.encoder = encoder_class(exchange.encoder, build_control_events(source.model))
    headers = {
        name: value
        for name in source.forwarded_headers
        if (value := exchange.environ.get(f"HTTP_{name.upper().replace('-', '_')}"))
    }
    reply = exchange.dispatch_request(
        Operation.STREAM if source.is_streamed else Operation.GENERATE,
        source.model,
        body=request.body,
        format=source.format,
        translate=request.translate_for_backend,
        passthrough=source,
        metadata=source.metadata,
        headers=headers,
    )
    if reply.format == source.format:
        return exchange.set_reply(reply)
    return _Sender(exchange, request.translate()).set_reply(reply)
