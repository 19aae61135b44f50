"""Normalise Gemini's turns into a history that every vendor accepts.

Roles alternate, the last turn is the user's, and each tool call has one result and a unique id.
"""

import re
from collections.abc import Sequence

from msgspec import Raw, Struct

from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_backends.media import Media, read_blob
from gemini_bridge.formats.gemini.for_backends.quirks import Quirks
from gemini_bridge.formats.gemini.for_backends.request import (
    build_invalid_error,
    build_unsupported_error,
)
from gemini_bridge.formats.gemini.for_backends.tools import sanitize_name
from gemini_bridge.formats.gemini.pairing import CONTINUE, OpenCalls
from gemini_bridge.formats.gemini.types import (
    ABSENT,
    NULL,
    Blob,
    Content,
    FunctionCall,
    FunctionResponse,
    Part,
    to_list,
)
from gemini_bridge.formats.texts import (
    Text,
    encode_text,
    format_readable_json,
    has_characters,
    is_nonblank_text,
    is_object,
    is_text,
)

_CONTINUE = encode_text(CONTINUE)
NO_RESULT = encode_text("[The call has no result.]")
_MODEL_MEDIA_LABEL = encode_text("[Attached to your last message:]")
_NO_ARGUMENTS = Raw(b"{}")
_VALID_ID = {
    "any": re.compile(r"[\w-]{1,40}", re.ASCII).fullmatch,
    "nine_characters": re.compile(r"[A-Za-z0-9]{9}").fullmatch,
}

TextOrMedia = Text | Media


class PairedCall(Struct, gc=False):
    original: FunctionCall
    id: str
    name: str
    arguments: Raw
    signature: Raw
    result: Text = NO_RESULT
    failed: bool = False
    attachments: Sequence[TextOrMedia] = ()


class TurnPair(Struct, gc=False):
    """A model turn with its tool results, and the next user turn. The first has no model turn."""

    model_text: list[Text]
    calls: list[PairedCall]
    user_parts: list[TextOrMedia]


class History:
    def __init__(self, system: Content | None, contents: Sequence[Content], quirks: Quirks) -> None:
        self.pairs = [TurnPair([], [], [])]
        self._quirks = quirks
        self._is_valid_id = _VALID_ID[quirks.call_ids]
        self._ids: set[str] = set()
        self._safe_names: dict[str, str] = {}
        self._next_id_number = 1
        self._results: list[FunctionResponse] = []

        items = self._read_texts_and_media(to_list(system.parts)) if system else []
        self.system = [item for item in items if isinstance(item, Raw)]
        # A system prompt can contain only text.
        self.pairs[0].user_parts += [item for item in items if isinstance(item, Media)]
        self._read_contents(contents)

    def _read_contents(self, contents: Sequence[Content]) -> None:
        pair, is_user_turn = self.pairs[0], True
        for content in contents:
            role = content.role
            is_model = role != "user" and role is not None and role.lower() == "model"
            parts = content.parts
            for part in parts if type(parts) is list else to_list(parts):
                text = part.text
                if text and _has_text(text) and not part.thought:
                    if not (is_model or part.functionCall or part.function_call):
                        pair.user_parts.append(text)
                        is_user_turn = True
                    else:
                        if is_user_turn:
                            pair, is_user_turn = self._start_pair(), False
                        pair.model_text.append(text)
                if call := part.functionCall or part.function_call:
                    if is_user_turn:
                        pair, is_user_turn = self._start_pair(), False
                    pair.calls.append(self._read_call(call, part))
                if result := part.functionResponse or part.function_response:
                    self._results.append(result)
                    is_user_turn = True
                has_media = part.inlineData or part.inline_data or part.fileData or part.file_data
                if has_media and (blob := _get_blob(part)) and not part.thought:
                    # Only user messages can contain media.
                    item = read_blob(blob, self._quirks)
                    pair.user_parts += (_MODEL_MEDIA_LABEL, item) if is_model else (item,)
                    is_user_turn = is_user_turn or not is_model
        if self._results:
            self._pair_results()
        if not (pair.model_text or pair.calls or pair.user_parts or self.system):
            raise build_invalid_error("`contents` is empty")
        if not is_user_turn or not (pair.user_parts or pair.calls):
            pair.user_parts.append(_CONTINUE)

    def _start_pair(self) -> TurnPair:
        if self._results:
            self._pair_results()
        self.pairs.append(started := TurnPair([], [], []))
        return started

    def _read_texts_and_media(self, parts: Sequence[Part]) -> list[TextOrMedia]:
        items: list[TextOrMedia] = []
        for part in parts:
            if part.functionCall or part.function_call:
                raise build_invalid_error(
                    "a `functionCall` belongs in `contents`, as a part of a turn"
                )
            if part.functionResponse or part.function_response:
                raise build_invalid_error(
                    "a `functionResponse` belongs in `contents`, as a part of a turn"
                )
            text = part.text
            if text and _has_text(text) and not part.thought:
                items.append(text)
            if blob := _get_blob(part):
                items.append(read_blob(blob, self._quirks))
        return items

    def _read_call(self, call: FunctionCall, part: Part) -> PairedCall:
        if not call.name:
            raise build_invalid_error("a `functionCall` has no `name`")
        arguments = call.args
        if not is_object(arguments):
            if arguments not in (ABSENT, NULL):
                raise build_invalid_error("`functionCall.args` must be an object")
            arguments = _NO_ARGUMENTS
        id_ = call.id
        if not id_ or id_ in self._ids or not self._is_valid_id(id_):
            id_ = self._generate_id()
        self._ids.add(id_)
        signature = part.thoughtSignature
        if not signature or signature == NULL:
            signature = part.thought_signature
        name = self._safe_names.get(call.name) or self._safe_names.setdefault(
            call.name, sanitize_name(call.name)
        )
        return PairedCall(call, id_, name, arguments, signature)

    def _generate_id(self) -> str:
        """Return an id that depends only on earlier calls, so replays still hit prompt caches."""
        while (id_ := f"call{self._next_id_number:05d}") in self._ids:
            self._next_id_number += 1
        return id_

    def _pair_results(self) -> None:
        pair, results, self._results = self.pairs[-1], self._results, []
        labels, result_labels = [], []
        for call in pair.calls:
            labels.append((call.original.id, call.original.name))
        for result in results:
            result_labels.append((result.id, result.name))
        orphans = []
        for position, paired in enumerate(
            OpenCalls(labels, pair.calls).match_results(result_labels)
        ):
            if paired:
                self._set_result(paired, results[position])
            else:
                orphans += self._render_orphan_result(results[position])
        if orphans:
            pair.user_parts[:0] = orphans

    def _set_result(self, call: PairedCall, result: FunctionResponse) -> None:
        response = result.response or {}
        output = response.get("output") if len(response) == 1 else None
        if output and is_nonblank_text(output):
            call.result = output
        else:
            call.result = encode_text(_format_response(response))
            call.failed = response.get("error", NULL) != NULL
        if result.parts:
            call.attachments = self._read_texts_and_media(to_list(result.parts))

    def _render_orphan_result(self, result: FunctionResponse) -> list[TextOrMedia]:
        """Render `result` as text, since vendors reject a tool result without a matching call."""
        text = encode_text(
            f"[tool result: {result.name or ''} {_format_response(result.response or {})}]"
        )
        return [text, *self._read_texts_and_media(to_list(result.parts))]


def _has_text(text: Raw) -> bool:
    if has_characters(text):
        return True
    if not is_text(text) and text != NULL:
        raise build_invalid_error("a part's `text` must be a string")
    return False


def _format_response(response: dict[str, Raw]) -> str:
    return format_readable_json(json.encode(response))


def _get_blob(part: Part) -> Blob | None:
    if part.fileData or part.file_data:
        raise build_unsupported_error("`fileData`")
    return part.inlineData or part.inline_data
