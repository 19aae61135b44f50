"""Build Gemini's `contents` and `systemInstruction` from another format's history."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Raw

from gemini_bridge.core.errors import ApiError, BadParameter
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.for_frontends.signature_codec import decode_server_tool_part
from gemini_bridge.formats.gemini.for_frontends.turns import (
    CallPart,
    Failure,
    NewPart,
    Output,
    Result,
    ResultPart,
    Turn,
)
from gemini_bridge.formats.gemini.pairing import CONTINUE, OpenCalls
from gemini_bridge.formats.gemini.signatures import PLACEHOLDER
from gemini_bridge.formats.texts import decode_text

_NO_RESULT = Failure("The tool gave no result for this call.")


class Conversation:
    """Builds turns so that each turn of function calls is followed by one with as many results.

    The result turn is created with placeholders, which `add_result` replaces.
    """

    def __init__(self) -> None:
        self.system: list[str] = []
        self._turns: list[Turn] = []
        self._server_tool_parts: list[NewPart] = []
        self._latest_results: list[ResultPart] = []
        # The rest of `_latest_results`, for as long as results arrive in the order of their calls.
        self._expected_results: Iterator[ResultPart] = iter(())
        # Any other result is found by its id, and can still answer an earlier turn. Some models
        # give parallel calls the same id, so each id has a stack of slots.
        self._slots_by_id: dict[str, list[Result]] = {}
        self._unindexed_results: list[list[ResultPart]] = []
        # It is built only for a result that has no id.
        self._open_calls: OpenCalls[Result] | None = None

    def decode_server_tool_parts(self, value: str | None) -> list[NewPart]:
        """Return the server-side tool part in a thought's signature `value`, as a list."""
        parts = [part] if (part := decode_server_tool_part(value)) else []
        self._server_tool_parts += parts
        return parts

    def remove_server_tool_parts(self) -> None:
        """Remove server-side tool parts, which Google rejects unless the request enables them."""
        if removed_ids := set(map(id, self._server_tool_parts)):
            for turn in self._turns:
                turn.parts = [part for part in turn.parts if id(part) not in removed_ids]
            self._turns = [turn for turn in self._turns if turn.parts]

    def add_user_turn(self, parts: list[NewPart]) -> None:
        if parts:
            self._turns.append(Turn("user", parts))

    def add_model_turn(self, parts: list[NewPart], calls: Sequence[CallPart] = ()) -> None:
        """Append a model turn with `parts`, followed by the parallel function `calls`."""
        turns = self._turns
        if turns and turns[-1].role == "model":
            # Gemini accepts function calls only directly after a user turn.
            turns[-1].parts += [*parts, *calls]
        elif parts or calls:
            turns.append(Turn("model", [*parts, *calls]))
        if not calls:
            return
        if not calls[0].thoughtSignature:  # Of parallel calls, only the first must be signed.
            calls[0].thoughtSignature = PLACEHOLDER
        results = []
        for part in calls:
            call = part.functionCall
            results.append(ResultPart(Result(call.id, call.name, _NO_RESULT)))
        turns.append(Turn("user", results))
        self._unindexed_results.append(results)
        self._latest_results, self._expected_results = results, iter(results)
        self._open_calls = None

    def add_result(
        self,
        call_id: str | None,
        name: str | None,
        text: str | Raw,
        media: Sequence[NewPart] = (),
        *,
        failed: bool = False,
    ) -> None:
        """Set the result of the call `call_id`, or of the first open call to `name` if no id."""
        expected = next(self._expected_results, None)
        slot = expected.functionResponse if expected else None
        if not (slot and call_id and slot.id == call_id):
            self._expected_results = iter(())
            slot = self._find_open_slot(call_id, name)
        if slot:
            slot.response = Failure(text) if failed else Output(text)
            if media:  # A separate turn, since only some models accept media inside a result.
                label = f"Attached to the result of {call_id or name or 'a tool'}:"
                self.add_user_turn([{"text": label}, *media])
        else:
            result_text = text if isinstance(text, str) else decode_text(text)
            label = f"The result of {call_id or name or 'a tool'}:"
            self.add_user_turn([{"text": f"{label}\n{result_text}"}, *media])

    def merge_user_turns(self) -> None:
        """Merge consecutive user turns of the complete history.

        Tool results go last, since Vertex AI reportedly rejects a turn in which text follows them.
        """
        merged = []
        for _, turns in groupby(self._turns, attrgetter("role")):
            first, *others = turns
            if others:
                later = [part for turn in others for part in turn.parts]
                has_results = isinstance(first.parts[0], ResultPart)
                first.parts = later + first.parts if has_results else first.parts + later
            merged.append(first)
        self._turns = merged

    def build_fields(self, parameter: str) -> dict[str, Any]:
        """Return the request's history fields. Raise a 400 naming `parameter` if it is empty."""
        system = [{"text": "\n".join(self.system)}] if self.system else []
        if not self._turns:
            if not system:
                raise BadParameter(parameter, "has no content: every message is empty.")
            # Gemini requires a turn, so the system instruction becomes the user turn.
            return {"contents": [Turn("user", system)]}
        if self._turns[-1].role == "model":
            self.add_user_turn([{"text": CONTINUE}])
        if isinstance(self._turns[0].parts[-1], CallPart):
            self._turns.insert(0, Turn("user", [{"text": CONTINUE}]))
        if system:
            return {"contents": self._turns, "systemInstruction": {"parts": system}}
        return {"contents": self._turns}

    def _find_open_slot(self, call_id: str | None, name: str | None) -> Result | None:
        for results in self._unindexed_results:
            slots_by_id: dict[str, list[Result]] = {}
            for part in reversed(results):
                slots_by_id.setdefault(part.functionResponse.id, []).append(part.functionResponse)
            self._slots_by_id |= slots_by_id
        self._unindexed_results.clear()
        while slot := self._pop_slot(call_id, name):
            if slot.response is _NO_RESULT:  # It may have been matched in another way.
                return slot
        return None

    def _pop_slot(self, call_id: str | None, name: str | None) -> Result | None:
        if call_id:
            slots = self._slots_by_id.get(call_id)
            return slots.pop() if slots else None
        if self._open_calls is None:
            slots = [part.functionResponse for part in self._latest_results]
            self._open_calls = OpenCalls([(slot.id, slot.name) for slot in slots], slots)
        return self._open_calls.match_results([(None, name)])[0]


def read_arguments(
    arguments: str | dict[str, Any] | None, *, keep_raw: bool = False
) -> dict[str, Any]:
    """Decode a past call's `arguments`. With `keep_raw`, the values, maybe large, stay `Raw`."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        return json.decode_request(
            arguments.strip().encode() or b"{}", json.FIELDS if keep_raw else json.OBJECT
        )
    except ApiError:
        # A model generated this invalid JSON. Rejecting it would fail every later turn.
        return {"unparsed_arguments": arguments}
