"""Validate Gemini's replies, and read their finish reasons and token usage."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Raw, Struct

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError, Interrupted
from gemini_bridge.core.request import Frames
from gemini_bridge.formats import json, sse
from gemini_bridge.formats.gemini import finish_reasons
from gemini_bridge.formats.gemini.errors import parse_embedded_error
from gemini_bridge.formats.gemini.searches import QueryCounter
from gemini_bridge.formats.gemini.types import ABSENT, Candidate, Response, read_name
from gemini_bridge.formats.gemini.usage_metadata import UsageMetadata


class _OtherReply(Struct, gc=False):
    """An embedding, token count or model reply. It is invalid if none of the fields is set."""

    embedding: Raw = ABSENT
    embeddings: Raw = ABSENT
    totalTokens: Raw = ABSENT
    name: Raw = ABSENT
    usageMetadata: UsageMetadata | None = None
    error: object = None


_RESPONSE = msgspec.json.Decoder(Response, strict=False, dec_hook=read_name)
_OTHER_REPLY = msgspec.json.Decoder(_OtherReply, strict=False)
_MAX_BUFFERED_BYTES = 2**16
_NO_ANSWER = "The upstream returned 200 with no answer in the body."


class ReplyReader:
    """Parses one generation's unary body or stream frames, and updates `attempt`."""

    def __init__(self, attempt: Attempt, request_body: bytes = b"{}") -> None:
        self.attempt = attempt
        self._request_body = request_body
        self.model_version = ""
        # Set if the prompt was blocked.
        self.block_reason = ""
        # By candidate index. `None` until the candidate has finished.
        self.finish_reasons: dict[int, str | None] = {}
        self._query_counter = QueryCounter()
        self._pending_usage: UsageMetadata | None = None

    @property
    def _has_started(self) -> bool:
        return bool(self.finish_reasons or self.block_reason)

    def read_payload(self, payload: bytes) -> Sequence[Candidate]:
        """Return the candidates in `payload`. Raise `ApiError` if it is an error."""
        candidates = self.read_frame(payload)
        self.update_usage()
        return candidates

    def read_frame(self, payload: bytes) -> Sequence[Candidate]:
        """Do as `read_payload`, but leave `attempt.reported` to a later `update_usage`."""
        response, attempt = json.decode_reply(payload, _RESPONSE), self.attempt
        if response.error:
            raise parse_embedded_error(response.error)
        if response.usageMetadata is not None:
            self._pending_usage = response.usageMetadata
        self.model_version = response.modelVersion or self.model_version
        feedback = response.promptFeedback
        if feedback and (feedback.blockReason or feedback.blockReasonMessage):
            self.block_reason = feedback.blockReason or "OTHER"
            attempt.abnormal_finish = finish_reasons.PROMPT_BLOCKED
        candidates = response.candidates or ()
        for position, candidate in enumerate(candidates):
            index = candidate.index = candidate.index or position
            if reason := candidate.finishReason:
                self.finish_reasons[index] = reason
                attempt.abnormal_finish = (
                    attempt.abnormal_finish or finish_reasons.get_failure_code(reason)
                )
            elif index not in self.finish_reasons:
                self.finish_reasons[index] = None
            self._query_counter.add_candidate(candidate)
            for part in candidate.parts:
                if call := part.functionCall:
                    attempt.output_bytes += len(call.args)
                elif part.text:
                    attempt.output_bytes += len(part.text) - 2
        return candidates

    def update_usage(self) -> None:
        """Set `attempt.reported` from the frames so far. Each frame's counts replace the last."""
        if self._pending_usage is not None:
            self.attempt.reported, self._pending_usage = self._pending_usage.to_usage(), None
        self._query_counter.update_usage(self.attempt.reported)

    def read_unary(self, body: bytes) -> Sequence[Candidate]:
        candidates = self.read_payload(body)
        if not (self.block_reason or any(c.content or c.finishReason for c in candidates)):
            raise Interrupted(502, _NO_ANSWER)
        return candidates

    def relay_stream(self, chunks: Iterable[bytes]) -> Frames:
        """Yield `chunks` as complete frames. Raise on an error frame or a truncated stream."""
        try:
            yield from self._relay_blocks(chunks)
        finally:
            if not all(self.finish_reasons.values()):
                self._query_counter.add_unreported_query(self._request_body)
                self._query_counter.update_usage(self.attempt.reported)

    def _relay_blocks(self, chunks: Iterable[bytes]) -> Frames:
        buffer = b""
        for block in sse.iter_blocks(chunks):
            simple_payloads = sse.parse_simple_payloads(block)
            valid = []
            try:
                for payload in (
                    sse.parse_payloads(block) if simple_payloads is None else simple_payloads
                ):
                    if payload != b"[DONE]":
                        self.read_frame(payload)
                        valid.append(payload)
            except ApiError:
                self.update_usage()
                if self._has_started and valid:
                    yield buffer + b"".join(map(sse.encode_frame, valid))
                raise
            self.update_usage()
            # Clients crash on comments and `event:` lines, so any such block is re-encoded.
            buffer += block if valid == simple_payloads else b"".join(map(sse.encode_frame, valid))
            # Frames are buffered until the first candidate, so an empty stream can be retried.
            if buffer and (self._has_started or len(buffer) > _MAX_BUFFERED_BYTES):
                yield buffer
                buffer = b""
        reasons = self.finish_reasons.values()
        if not (self.block_reason or (reasons and all(reasons))):
            raise Interrupted(502, "The upstream's stream stopped before the answer was finished.")


def check_other_reply(body: bytes, attempt: Attempt, *, may_be_empty: bool) -> None:
    """Raise unless `body` is a valid non-generation reply, and record its usage in `attempt`."""
    reply = json.decode_reply(body, _OTHER_REPLY)
    if reply.error:
        raise parse_embedded_error(reply.error)
    if not (reply.embedding or reply.embeddings or reply.totalTokens or reply.name or may_be_empty):
        raise Interrupted(502, _NO_ANSWER)
    if reply.usageMetadata:
        attempt.reported = reply.usageMetadata.to_usage()
