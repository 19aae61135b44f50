"""The OpenAI frontend for images, speech and transcription."""

import io
import re
from collections.abc import Callable
from typing import Any, cast

from flask import Blueprint
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import FrontendOptions, Reply
from gemini_bridge.formats import json
from gemini_bridge.formats.media.frontend.base import MediaTranslator, Upload, Uploads
from gemini_bridge.formats.media.frontend.images import ImageEdit, ImageGeneration
from gemini_bridge.formats.media.frontend.speech import Speech
from gemini_bridge.formats.media.frontend.transcriptions import Transcription
from gemini_bridge.web import request_body
from gemini_bridge.web.exchange import Exchange
from gemini_bridge.web.frontends.chat import OPENAI, OpenAIEncoder
from gemini_bridge.web.frontends.translation import MAX_BODY_MB, build_no_route_error, read_request
from gemini_bridge.web.views import api_view

blueprint = Blueprint("media", __name__, url_prefix="/v1")

_MULTIPART_TYPE = "multipart/form-data"
_MAX_FORM_PARTS = 1100
_MAX_FORM_FIELD_BYTES = 2**20
# An upload is held as itself, as base64, in the request, and in the request for its model.
_UPLOAD_MEMORY_FACTOR = 5

_is_openai_model = re.compile(r"(?:dall-e|gpt|chatgpt|tts|whisper)-").match

TranslatorClass = Callable[[bytes, Uploads, float], MediaTranslator]


class _MediaEncoder(OpenAIEncoder):
    def __init__(self, translator: MediaTranslator) -> None:
        self.content_type = translator.content_type
        self._translator = translator

    def encode_keep_alive(self) -> bytes:
        return self._translator.write_keep_alive()


@blueprint.post("/images/generations")
@api_view(Operation.GENERATE, OPENAI)
def generate_image(exchange: Exchange) -> Exchange:
    return _generate_media(exchange, ImageGeneration)


@blueprint.post("/images/edits")
@api_view(Operation.GENERATE, OPENAI)
def edit_image(exchange: Exchange) -> Exchange:
    return _generate_media(exchange, ImageEdit)


@blueprint.post("/audio/speech")
@api_view(Operation.GENERATE, OPENAI)
def create_speech(exchange: Exchange) -> Exchange:
    return _generate_media(exchange, Speech)


@blueprint.post("/audio/transcriptions")
@api_view(Operation.GENERATE, OPENAI)
def create_transcription(exchange: Exchange) -> Exchange:
    return _generate_media(exchange, Transcription)


def _generate_media(exchange: Exchange, translator_class: TranslatorClass) -> Exchange:
    now = exchange.context.started
    content_type, options = parse_options_header(exchange.environ.get("CONTENT_TYPE"))
    if content_type.lower() == _MULTIPART_TYPE:
        translator = translator_class(*_read_form(exchange, options), now)
    else:
        translator = read_request(exchange, lambda body: translator_class(body, {}, now))
    _check_route(exchange, translator)
    # Reserved first, so that a lack of memory never discards a reply that was billed.
    exchange.reserve_memory(translator.response_memory_bytes)
    exchange.encoder = _MediaEncoder(translator)
    for _ in range(translator.request_count):
        reply = exchange.dispatch_request(
            Operation.GENERATE,
            translator.model,
            body=translator.request.body,
            metadata=translator.request.metadata,
            frontend_options=FrontendOptions(),
        )
        translator.add_reply(reply.body)
        exchange.context.cache_control = "no-store"  # A cached reply would repeat the first image.
    return exchange.set_reply(Reply(translator.write_body()))


def _check_route(exchange: Exchange, translator: MediaTranslator) -> None:
    """Raise a 400 that names a Gemini model if the model is OpenAI's and matches no route."""
    settings, model = exchange.service.settings, translator.model[:128]
    if _is_openai_model(model) and not settings.find_route(model):
        advice = f"Set the client's model to {translator.suggested_model}."
        raise build_no_route_error(exchange, model, advice, model, translator.suggested_model)


def _read_form(exchange: Exchange, options: dict[str, str]) -> tuple[bytes, Uploads]:
    """Return a multipart request's fields as a JSON object, and its files."""
    if len(body := exchange.read_body()) > MAX_BODY_MB * 2**20:
        raise ApiError(413, f"A request with files can be up to {MAX_BODY_MB} MB.")
    if len(body) > request_body.LARGE_BODY_BYTES:
        exchange.reserve_memory(_UPLOAD_MEMORY_FACTOR * len(body))
    parser = FormDataParser(
        lambda *_, **__: io.BytesIO(),  # The default would write a user's files to disk.
        max_form_memory_size=_MAX_FORM_FIELD_BYTES,
        max_form_parts=_MAX_FORM_PARTS,
        silent=False,
    )
    try:
        _, form, files = parser.parse(io.BytesIO(body), _MULTIPART_TYPE, len(body), options)
    except RequestEntityTooLarge:
        limits = f"{_MAX_FORM_PARTS} parts, and 1 MB in each that is not a file"
        raise ApiError(413, f"A multipart request can have up to {limits}.") from None
    except ValueError:
        raise ApiError(400, "The request body is not valid multipart/form-data.") from None
    fields: dict[str, Any] = {}
    for name, values in form.lists():
        if any(values):  # `chunking_strategy[type]` is a member of `chunking_strategy`.
            fields[name.partition("[")[0]] = values if name.endswith("[]") else values[-1]
    uploads: dict[str, list[Upload]] = {}
    for name, file in files.items(multi=True):
        data = cast(io.BytesIO, file.stream).getvalue()  # Unlike `read`, it makes no copy.
        upload = Upload(file.filename or "", file.mimetype, data)
        uploads.setdefault(name.partition("[")[0], []).append(upload)
    return json.encode(fields), uploads
