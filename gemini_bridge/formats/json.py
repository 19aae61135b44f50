"""JSON encoding and decoding. Invalid JSON is a 400 in a request and a 502 in a reply."""

import codecs
import contextlib
import json
import re
import threading
from typing import Any, TypeVar

import msgspec

from gemini_bridge.core.errors import ApiError, Interrupted

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
ANY: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
OBJECT = msgspec.json.Decoder(dict[str, Any])
# Decodes an object and leaves its values encoded.
FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])

# An escaped backslash or a whole surrogate pair (group 1, kept), or else half a pair.
_SURROGATES = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


_UTF8_CHUNK_BYTES = 2**14
_DECODE_LOCK = threading.RLock()
_NO_LOCK = contextlib.nullcontext()


def lock_large_decode(body: bytes) -> contextlib.AbstractContextManager[object]:
    """Return a lock to hold while a large `body` is decoded, which can take 30 times its size.

    It limits peak memory to one decoded request, and costs no parallelism under the GIL.
    """
    return _DECODE_LOCK if len(body) > 2**15 else _NO_LOCK


def _decode_leniently(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # JavaScript clients truncate text inside a surrogate pair. The JSON is valid, but msgspec
        # rejects it.
        return decoder.decode(_SURROGATES.sub(lambda match: match[1] or rb"\ufffd", data))


def strip_bom(body: bytes) -> bytes:
    return body.removeprefix(codecs.BOM_UTF8)


def check_utf8(body: bytes) -> None:
    """Raise a 400 unless `body` is UTF-8. Decoders do not validate `Raw` fields."""
    if body.isascii():
        return
    # In chunks, since one wide character makes Python allocate 2 or 4 bytes for every other.
    view, offset = memoryview(body), 0
    try:
        while chunk := view[offset : offset + _UTF8_CHUNK_BYTES]:
            offset += codecs.utf_8_decode(chunk, None, len(chunk) < _UTF8_CHUNK_BYTES)[1]
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {offset + error.start}"
        raise ApiError(400, f"The request body is not valid UTF-8 JSON: {cause}.") from None


def decode_request(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode a client's `body` with `decoder`. Raise a 400 if it is invalid."""
    try:
        return _decode_leniently(body, decoder)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"Invalid request body: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = error if body else "it is empty"
        raise ApiError(400, f"The request body is not valid UTF-8 JSON: {cause}.") from None
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.") from None


class Pairs(list[tuple[str, Any]]):
    """A JSON object that retains every value of a duplicate key, since Google may use any."""


def decode_request_pairs(body: bytes) -> Any:
    """Decode a client's `body` with each object as `Pairs`. Integers lose their values."""
    try:
        return json.loads(body, object_pairs_hook=Pairs, parse_int=len)
    except (ValueError, RecursionError):
        raise ApiError(400, "The request body is nested too deeply, or is not UTF-8.") from None


def decode_reply(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode an upstream's successful `body` with `decoder`. Raise a 502 if it is invalid."""
    try:
        return _decode_leniently(body, decoder)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Interrupted(502, f"The upstream's reply is not the JSON expected: {error}.") from None
