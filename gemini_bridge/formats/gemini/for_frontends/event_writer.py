"""The base class for encoding Gemini's reply in a frontend's format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.usage import Usage
from gemini_bridge.formats import sse
from gemini_bridge.formats.gemini import finish_reasons
from gemini_bridge.formats.gemini.replies import ReplyReader
from gemini_bridge.formats.gemini.types import ABSENT, Candidate, Part, ReplyContent
from gemini_bridge.formats.texts import is_nonblank_text


class EventWriter(ABC):
    """Encodes one reply: `translate_unary`, or `translate_frames` and then `write_final_events`.

    A blocked prompt raises a 400 and an abnormal finish a 502, so subclasses handle neither.
    """

    def __init__(self) -> None:
        self.reader = ReplyReader(Attempt())
        # Whether the model has written any visible text, call or media.
        self.has_answer = False
        # Set if the latest reply ended in `CONTINUATION`.
        self.continuation_token = ABSENT
        self._usage_before_continuation: Usage | None = None

    @abstractmethod
    def write_unary(self, candidates: Sequence[Candidate]) -> bytes:
        """Return the unary response body for `candidates`."""

    @abstractmethod
    def write_delta(self, candidate: Candidate) -> bytes:
        """Return the events for the parts that one frame adds to `candidate`."""

    @abstractmethod
    def write_final_events(self) -> bytes:
        """Return the stream's final events. Frames can follow Gemini's finish reason."""

    @abstractmethod
    def write_stream_error(self, error: ApiError) -> bytes:
        """Return the events that report `error` after the 200 status was sent."""

    def write_keep_alive(self) -> bytes:
        """Return the bytes that prevent an idle stream's timeout, even before its first event."""
        return b"\n"

    @property
    def usage(self) -> Usage:
        """The first request's prompt tokens, and the output tokens of all continuations."""
        self.reader.update_usage()
        latest, earlier = self.reader.attempt.reported, self._usage_before_continuation
        if earlier is None:
            return latest
        output, thoughts = earlier.output + latest.output, earlier.thoughts + latest.thoughts
        return replace(earlier, output=output, thoughts=thoughts)

    def get_finish_kind(self, index: int = 0) -> finish_reasons.FinishKind:
        return finish_reasons.classify_finish_reason(
            self.reader.finish_reasons.get(index) or "STOP"
        )

    def translate_unary(self, body: bytes, follow_up_bodies: Iterable[bytes] = ()) -> bytes:
        """Return the response for `body` and `follow_up_bodies`, which are consumed lazily."""
        candidates = self._check_candidates(self.reader.read_unary(body))
        for follow_up in follow_up_bodies:
            earlier, candidates = (
                candidates[0],
                self._check_candidates(self.reader.read_unary(follow_up)),
            )
            latest = candidates[0]
            latest.content = ReplyContent("model", [*earlier.parts, *latest.parts])
            latest.groundingMetadata = latest.groundingMetadata or earlier.groundingMetadata
        return self.write_unary(candidates)

    def begin_follow_up(self) -> None:
        """Reset the reader for a follow-up reply, whose parts extend those already read."""
        if self.continuation_token:
            self._usage_before_continuation = self.usage
        self.continuation_token = ABSENT
        self.reader = ReplyReader(Attempt())

    def translate_frames(self, block: bytes) -> bytes:
        return b"".join(
            [
                self.write_delta(candidate)
                for payload in sse.parse_payloads(block)
                for candidate in self._check_candidates(self.reader.read_frame(payload))
            ]
        )

    def _check_candidates(self, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        for candidate in candidates:
            self.has_answer = self.has_answer or any(map(is_answer, candidate.parts))
            if candidate.finishReason == finish_reasons.CONTINUATION:
                self.continuation_token = candidate.continuationToken
        if not self.reader.attempt.abnormal_finish:
            return candidates
        if blocked := self.reader.block_reason:
            error = ApiError(
                400, finish_reasons.format_blocked_prompt_message(blocked)
            ).with_reason("CONTENT_FILTER")
            error.reason = finish_reasons.PROMPT_BLOCKED
            raise error
        for candidate in candidates:
            if (reason := candidate.finishReason) and finish_reasons.classify_finish_reason(
                reason
            ) == "failed":
                message = finish_reasons.format_failure_message(reason, candidate.finishMessage)
                raise ApiError(502, message).with_reason(finish_reasons.get_failure_code(reason))
        return candidates


def is_answer(part: Part) -> bool:
    return not part.thought and bool(
        is_nonblank_text(part.text) or part.functionCall or part.inlineData
    )
