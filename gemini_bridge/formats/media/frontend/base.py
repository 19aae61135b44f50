"""The base class of the media translators, and the decoding of Gemini's media replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.core.usage import Media, Usage
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini import finish_reasons
from gemini_bridge.formats.gemini.for_frontends.request import GeminiRequest, write_request
from gemini_bridge.formats.gemini.for_frontends.turns import Turn
from gemini_bridge.formats.gemini.types import PromptFeedback
from gemini_bridge.formats.gemini.usage_metadata import UsageMetadata

JSON_TYPE = "application/json"
EVENT_STREAM_TYPE = "text/event-stream"


class Upload(NamedTuple):
    """A file in a multipart request."""

    name: str
    content_type: str
    data: bytes


# By field name, without a trailing `[]`.
Uploads = Mapping[str, Sequence[Upload]]


class Blob(Struct):
    mimeType: str = ""
    data: bytes = b""


class Word(Struct):
    word: str = ""
    startOffset: str = "0s"
    endOffset: str = "0s"


class Transcript(Struct):
    text: str = ""
    languageCode: str = ""
    words: list[Word] = []


class Part(Struct):
    text: str = ""
    thought: bool = False
    inlineData: Blob | None = None
    audioTranscription: Transcript | None = None


class _Content(Struct):
    parts: list[Part] = []


class _Candidate(Struct):
    content: _Content | None = None
    finishReason: str = finish_reasons.STOP
    finishMessage: str | None = None


class _Response(Struct):
    candidates: list[_Candidate] = []
    promptFeedback: PromptFeedback | None = None
    usageMetadata: UsageMetadata | None = None


_RESPONSE = msgspec.json.Decoder(_Response)


class MediaTranslator(ABC):
    """Send `request` `request_count` times, pass each reply to `add_reply`, then `write_body`."""

    # A Gemini model for this endpoint, which error messages suggest.
    suggested_model: str
    request: GeminiRequest
    request_count = 1
    # An estimate of the memory that the replies and the response need.
    response_memory_bytes = 0
    content_type = JSON_TYPE

    def __init__(self, model: str) -> None:
        if not model:
            raise BadParameter("model", f"is required, such as {self.suggested_model}.")
        self.model = model.removeprefix("models/")
        self.usage = Usage()

    def add_reply(self, body: bytes) -> None:
        """Read Gemini's reply `body`. Raise `ApiError` unless it is a complete answer."""
        response = json.decode_reply(body, _RESPONSE)
        if response.usageMetadata:
            self.usage += response.usageMetadata.to_usage()
        if response.promptFeedback and (reason := response.promptFeedback.blockReason):
            raise _build_filter_error(reason)
        candidate = response.candidates[0] if response.candidates else _Candidate()
        kind = finish_reasons.classify_finish_reason(reason := candidate.finishReason)
        if kind == "filtered":
            raise _build_filter_error(reason)
        if kind != "finished":
            detail = "Split the input." if kind == "truncated" else candidate.finishMessage
            raise build_incomplete_error(finish_reasons.format_failure_message(reason, detail))
        parts = candidate.content.parts if candidate.content else []
        self.add_parts([part for part in parts if not part.thought])

    @abstractmethod
    def add_parts(self, parts: Sequence[Part]) -> None:
        """Read the `parts` of one complete reply, which exclude its thoughts."""

    @abstractmethod
    def write_body(self) -> bytes:
        """Return the response body, or the rest of it after any keep-alives."""

    def write_keep_alive(self) -> bytes:
        """Return bytes that are valid at the start of the response body."""
        return b"\n"

    def get_blobs(self, parts: Sequence[Part], media_type: str) -> list[Blob]:
        """Return the data in `parts` whose MIME type is of `media_type`. Raise if there is none."""
        blobs = [
            blob
            for part in parts
            if (blob := part.inlineData) and blob.data and blob.mimeType.startswith(media_type)
        ]
        if blobs:
            return blobs
        text = "".join(part.text for part in parts).strip()[:500]
        raise build_incomplete_error(
            f"The model returned no {media_type}. Check that '{self.model}' leads to a model such "
            f"as {self.suggested_model}." + (f" Its reply was: {text}" if text else "")
        )


def build_request(parts: list[dict[str, Any]], config: dict[str, Any]) -> GeminiRequest:
    return write_request({"contents": [Turn("user", parts)], "generationConfig": config})


def build_incomplete_error(message: str) -> ApiError:
    """Return the error for a billed reply with no usable answer. SDKs do not retry a 422."""
    return ApiError(422, message).with_reason("INCOMPLETE_MEDIA")


def check_uploads(uploads: Uploads, allowed_name: str = "") -> None:
    """Raise a 400 if `uploads` has an empty file, or a field other than `allowed_name`."""
    for name, files in uploads.items():
        if name != allowed_name:
            raise BadParameter(name[:100], "cannot be used with this bridge. Omit it.")
        if not all(file.data for file in files):
            raise BadParameter(name, "is an empty file.")


def count_tokens(media: Iterable[Media] | None, modality: str) -> int:
    return sum(each.tokens or 0 for each in media or () if each.modality == modality)


def format_usage(usage: Usage) -> dict[str, Any]:
    output = usage.output + usage.thoughts
    return {"input_tokens": usage.prompt, "output_tokens": output, "total_tokens": usage.total}


def encode_event(event_type: str, **fields: Any) -> bytes:
    data = json.encode({"type": event_type, **fields})
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), data)


def _build_filter_error(reason: str) -> ApiError:
    message = f"The model's content filter blocked the request ({reason})."
    return ApiError(400, message).with_reason("CONTENT_FILTER")
