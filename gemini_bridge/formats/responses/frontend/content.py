"""Translate a message's `content`, or a tool's `output`, into Gemini's parts."""

import re

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_frontends import media
from gemini_bridge.formats.gemini.for_frontends.turns import NewPart
from gemini_bridge.formats.gemini.types import ABSENT, NULL
from gemini_bridge.formats.texts import (
    Text,
    encode_text,
    format_readable_json,
    has_characters,
    is_text,
    join_texts,
)


class _Part(Struct, gc=False):
    type: str
    text: Raw = ABSENT
    refusal: Raw = ABSENT
    # A message between Codex agents. Only OpenAI's own models encrypt it.
    encrypted_content: Raw = ABSENT
    image_url: str | None = None
    audio_url: str | None = None
    file_url: str | None = None
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


_PARTS = msgspec.json.Decoder(list[_Part])
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "encrypted_content")
# For a URL whose MIME type cannot be inferred.
_DEFAULT_MIME_TYPES = {
    "input_image": "image/jpeg",
    "input_audio": "audio/mpeg",
    "input_file": "application/pdf",
}
_is_list = re.compile(rb"\[").match


def translate_content(content: Raw, path: str) -> list[NewPart]:
    """Return Gemini's parts for `content`, omitting empty text, which Gemini rejects."""
    if is_text(content):
        return [{"text": content}] if has_characters(content) else []
    if content == NULL:
        return []
    if not _is_list(content):
        raise BadParameter(path, "must be text or a list of content parts.")
    try:
        decoded = json.decode_request(bytes(content), _PARTS)
    except ApiError as error:
        raise BadParameter(path, f"is not a list of content parts. {error.message}") from None
    parts: list[NewPart] = []
    for index, part in enumerate(decoded):
        if part.type not in _TEXT_TYPES:
            parts.append(_translate_media(part, f"{path}[{index}]"))
        elif has_characters(text := part.text or part.refusal or part.encrypted_content):
            parts.append({"text": text})
        elif not is_text(text):
            raise BadParameter(f"{path}[{index}].text", "must be a string.")
    return parts


def translate_result(output: Raw, path: str) -> tuple[Text, list[NewPart]]:
    """Return the text and the media parts of a tool's `output`."""
    if is_text(output):
        return output, []
    if not output:
        raise BadParameter(path, "is missing.")
    if not _is_list(output):  # Some clients send a result as a JSON value.
        return encode_text(format_readable_json(output)), []
    parts = translate_content(output, path)
    text = join_texts([part["text"] for part in parts if "text" in part], rb"\n")
    return text, [part for part in parts if "text" not in part]


def _translate_media(part: _Part, path: str) -> NewPart:
    if part.type not in _DEFAULT_MIME_TYPES:
        known = ", ".join(("input_text", "output_text", *_DEFAULT_MIME_TYPES))
        raise BadParameter(path, f"has the type '{part.type[:100]}'. Use one of: {known}.")
    default_type = _DEFAULT_MIME_TYPES[part.type]
    if url := part.image_url or part.audio_url or part.file_url:
        return media.build_url_part(url, default_type, path, part.filename)
    return media.build_file_part(part.file_data, part.file_id, default_type, path, part.filename)
