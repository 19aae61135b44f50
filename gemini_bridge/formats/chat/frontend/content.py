"""Translate a message's `content`, `Raw` or the library's Python values, into Gemini's parts."""

from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.errors import BadParameter
from gemini_bridge.formats import json
from gemini_bridge.formats.chat.types import ToolCall
from gemini_bridge.formats.gemini.for_frontends import media
from gemini_bridge.formats.gemini.for_frontends.turns import NewPart
from gemini_bridge.formats.texts import decode_text, has_characters, is_text, join_texts


class _Link(Struct, gc=False):
    url: str


class _Audio(Struct, gc=False):
    data: str
    format: str


class _File(Struct, gc=False):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class _Source(Struct, gc=False):
    url: str | None = None
    data: str | None = None
    media_type: str = "image/jpeg"


class _Item(Struct, gc=False):
    """A content part, whose `type` names the field that contains its value."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: _Link | str | None = None
    video_url: _Link | str | None = None
    document_url: _Link | str | None = None
    input_audio: _Audio | None = None
    file: _File | None = None
    image: _Source | None = msgspec.field(default=None, name="source")


class _TextItem(Struct, gc=False):
    type: Literal["text"]
    text: Raw


_TYPES = _Item.__struct_fields__[1:]
_FIELD_BY_TYPE = dict(zip(_TYPES, _Item.__struct_encode_fields__[1:], strict=True))
# For a URL whose MIME type cannot be inferred.
_DEFAULT_MIME_TYPES = {
    "image_url": "image/jpeg",
    "video_url": "video/mp4",
    "document_url": "application/pdf",
}
_TEXT_ITEMS = msgspec.json.Decoder(list[_TextItem])


def decode_content(content: Any) -> Any:
    """Decode `content`. A string, or each string of a text-only list, stays `Raw`."""
    if type(content) is not Raw or is_text(content):
        return content
    if not content:
        return None
    try:
        texts = [item.text for item in _TEXT_ITEMS.decode(content)]
        if all(map(is_text, texts)):
            return texts
    except msgspec.DecodeError:
        pass
    return json.decode_request(bytes(content), json.ANY)


def translate_content(content: Any, path: str) -> list[NewPart]:
    """Return the parts for the decoded `content`, omitting empty text, which Gemini rejects."""
    if type(content) is Raw:
        return [{"text": content}] if has_characters(content) else []
    if isinstance(content, str):
        return [{"text": content}] if content else []
    if content is None:
        return []
    parts = []
    for index, item in enumerate(content if isinstance(content, list | tuple) else [content]):
        if isinstance(item, Raw | str):
            parts += translate_content(item, path)
        elif (part := _translate_item(item, f"{path}[{index}]")).get("text") != "":
            parts.append(part)
    return parts


def read_texts(content: Any, path: str) -> list[str]:
    """Return the texts of a system message's `content`. Raise a 400 if it has media."""
    texts = [part.get("text") for part in translate_content(content, path)]
    if not all(texts):
        raise BadParameter(path, "must be text in a system message.")
    return [decode_text(text) if isinstance(text, Raw) else str(text) for text in texts]


def translate_result(content: Any, path: str) -> tuple[str | Raw, list[NewPart]]:
    """Return the text and the media parts of a tool result's `content`."""
    if type(content) is Raw or content is None or isinstance(content, str):
        return content or "", []
    if isinstance(content, list) and content and type(content[0]) is Raw:
        return join_texts(content, rb"\n"), []
    if _is_part_list(content):
        parts = translate_content(content, path)
        text = "\n".join(part["text"] for part in parts if "text" in part)
        return text, [part for part in parts if "text" not in part]
    try:
        return json.encode(content).decode(), []
    except TypeError as error:
        raise BadParameter(path, f"must be text or a JSON value: {error}.") from None


def _is_part_list(content: Any) -> bool:
    """Whether `content` is a list of content parts, rather than a tool's JSON array."""
    return isinstance(content, list) and all(
        isinstance(item, dict)
        and item.get("type") in _TYPES
        and _FIELD_BY_TYPE[item["type"]] in item
        and not isinstance(item.get("source"), str)
        for item in content or [None]
    )


def _translate_item(fields: Any, path: str) -> NewPart:
    try:
        item = msgspec.convert(fields, _Item)
    except msgspec.ValidationError as error:
        raise BadParameter(path, f"is neither text nor a content part: {error}.") from None
    if item.type not in _TYPES:
        raise BadParameter(path, f"has the type '{item.type}'. Use one of: {', '.join(_TYPES)}.")
    value, path = getattr(item, item.type), f"{path}.{_FIELD_BY_TYPE[item.type]}"
    if value is None:
        raise BadParameter(path, "is missing.")
    if isinstance(value, _Audio):
        return media.build_inline_part(f"audio/{value.format}", value.data)
    if isinstance(value, _File):
        default_type = _DEFAULT_MIME_TYPES["document_url"]
        return media.build_file_part(
            value.file_data, value.file_id, default_type, path, value.filename
        )
    if isinstance(value, _Source):
        if value.data:
            return media.build_inline_part(value.media_type, value.data)
        return media.build_url_part(value.url or "", value.media_type, path)
    if item.type in _DEFAULT_MIME_TYPES:
        url = value if isinstance(value, str) else value.url
        return media.build_url_part(url, _DEFAULT_MIME_TYPES[item.type], path)
    return {"text": value}


T = TypeVar("T")


class _ToolUse(Struct, gc=False):
    name: str
    id: str | None = None
    input: str | dict[str, Any] | None = None


class ToolResult(Struct, gc=False):
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None
    status: str | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.is_error) or self.status == "failed"


class Blocks(NamedTuple):
    calls: list[ToolCall]
    results: list[ToolResult]
    # The content with "" in place of each extracted block, so that error paths keep their indexes.
    remaining_content: list[Any]


def split_blocks(content: list[Any], path: str) -> Blocks:
    blocks = Blocks([], [], [])
    for index, item in enumerate(content):
        block_type = item.get("type") if isinstance(item, dict) else None
        if block_type == "tool_use":
            use = _convert_block(item, _ToolUse, f"{path}[{index}]")
            blocks.calls.append(ToolCall(name=use.name, arguments=use.input, id=use.id))
        elif block_type == "tool_result":
            blocks.results.append(_convert_block(item, ToolResult, f"{path}[{index}]"))
        # Replayed thinking blocks are dropped, like `reasoning_content`.
        is_extracted = block_type in ("tool_use", "tool_result", "thinking", "redacted_thinking")
        blocks.remaining_content.append("" if is_extracted else item)
    return blocks


def _convert_block(item: dict[str, Any], struct_type: type[T], path: str) -> T:
    try:
        return msgspec.convert(item, struct_type)
    except msgspec.ValidationError as error:
        raise BadParameter(path, f"is not a valid `{item['type']}` block: {error}.") from None
