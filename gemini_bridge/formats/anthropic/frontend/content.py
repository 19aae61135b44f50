"""Translate content blocks into Gemini's parts. Text, media and arguments stay encoded."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_frontends import media
from gemini_bridge.formats.gemini.for_frontends.turns import NewPart
from gemini_bridge.formats.gemini.types import ABSENT, NULL
from gemini_bridge.formats.texts import (
    Text,
    decode_text,
    encode_text,
    format_readable_json,
    has_characters,
    is_text,
)


class _Source(Struct, gc=False):
    type: str = ""
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: Raw = ABSENT


class ToolChange(Struct, gc=False):
    type: str = ""
    name: str = ""


class Block(Struct, gc=False):
    """A content block of any `type`. Each type sets a subset of the fields."""

    type: str = "text"
    text: Raw = ABSENT
    # For media and search results.
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None
    # For `thinking`.
    signature: str | None = None
    # For `tool_use`.
    id: str | None = None
    name: str | None = None
    input: Raw = ABSENT
    # For `tool_result`.
    tool_use_id: str | None = None
    content: Raw = ABSENT
    is_error: bool | None = None
    status: str | None = None
    # For a block that adds or removes a tool.
    tool_name: str | None = None
    tool: ToolChange | None = None


Content = str | list[Block] | Block

_NESTED_BLOCKS: msgspec.json.Decoder[list[Block] | Block] = msgspec.json.Decoder(
    list[Block] | Block
)
_DEFAULT_MIME_TYPES = {"image": "image/jpeg", "document": "application/pdf"}


def to_blocks(content: Content | None) -> Sequence[Block]:
    if isinstance(content, list):
        return content
    if isinstance(content, str):
        return [Block(text=encode_text(content))]
    return [content] if content else []


def parse_nested_blocks(content: Raw, path: str) -> Sequence[Block]:
    """Decode the nested `content` of the block at `path`. Raise a 400 if it is invalid."""
    if is_text(content):
        return [Block(text=content)]
    if content in (ABSENT, NULL):
        return []
    try:
        return to_blocks(json.decode_request(bytes(content), _NESTED_BLOCKS))
    except ApiError as error:
        raise BadParameter(f"{path}.content", f"must be text or blocks. {error.message}") from None


def get_text(block: Block, path: str) -> Text:
    if block.type != "text":
        raise BadParameter(path, f"has the type '{block.type[:100]}', but must be text.")
    if not is_text(block.text):
        raise BadParameter(f"{path}.text", "must be a string.")
    return block.text


def translate_block(block: Block, path: str) -> list[NewPart]:
    """Return Gemini's parts for `block`, omitting empty text, which Gemini rejects."""
    match block.type:
        case "text":
            return _build_text_parts(get_text(block, path))
        case "image" | "document":
            return _build_heading(block.title, block.context) + _translate_media(block, path)
        case "search_result":
            source = block.source if isinstance(block.source, str) else None
            return _build_heading(block.title, source) + _translate_passages(block.content, path)
        # Server-side tools have already run, so their calls and results become text.
        case "server_tool_use":
            return _build_heading(f"[{block.name}: {format_readable_json(block.input or b'{}')}]")
        case "web_search_tool_result":
            pages = [page for page in parse_nested_blocks(block.content, path) if page.url]
            return _build_heading(*[f"[found: {page.title} {page.url}]" for page in pages])
        case "tool_search_tool_result":
            return _build_heading(f"[found: {format_readable_json(block.content or b'{}')}]")
    problem = f"has the type '{block.type[:100]}', which this bridge cannot translate."
    raise BadParameter(path, problem)


def _build_text_parts(text: Text) -> list[NewPart]:
    return [{"text": text}] if has_characters(text) else []


def _build_heading(*lines: str | None) -> list[NewPart]:
    return _build_text_parts(encode_text("".join([f"{line}\n" for line in lines if line])))


def _translate_passages(content: Raw, path: str) -> list[NewPart]:
    parts: list[NewPart] = []
    for index, block in enumerate(parse_nested_blocks(content, path)):
        block_path = f"{path}.content[{index}]"
        # These blocks have no nested blocks, which bounds the recursion depth.
        is_image = block.type == "image"
        parts += (
            _translate_media(block, block_path)
            if is_image
            else _build_text_parts(get_text(block, block_path))
        )
    return parts


def _translate_media(block: Block, path: str) -> list[NewPart]:
    path, default_type = f"{path}.source", _DEFAULT_MIME_TYPES[block.type]
    match block.source:
        case _Source(type="base64", data=str(data), media_type=mime_type) if data:
            return [media.build_inline_part(mime_type or default_type, data)]
        case _Source(type="url", url=str(url)):
            return [media.build_url_part(url, default_type, f"{path}.url")]
        case _Source(type="text", data=str(data)):
            return _build_text_parts(encode_text(data))
        case _Source(type="content", content=content) if block.type == "document":
            return _translate_passages(content, path)
        case _Source(type="file"):
            problem = "names a file that Anthropic stores. Send the file itself, or a link to it."
            raise BadParameter(f"{path}.file_id", problem)
    raise BadParameter(path, "must have the type `base64` or `text` with `data`, or be a `url`.")


def read_texts(content: Content | None, path: str) -> list[str]:
    """Return the decoded texts of `content`. Raise a 400 for any other block type."""
    texts = [get_text(block, f"{path}[{index}]") for index, block in enumerate(to_blocks(content))]
    return list(map(decode_text, texts))
