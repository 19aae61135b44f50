"""Relay a vendor's reply as bytes, and read its usage and finish reason."""

import contextlib
from abc import ABC, abstractmethod

from gemini_bridge.core.context import Attempt
from gemini_bridge.core.errors import ApiError, Interrupted
from gemini_bridge.core.request import Frames
from gemini_bridge.formats import sse
from gemini_bridge.formats.gemini.finish_reasons import format_failure_message, get_failure_code
from gemini_bridge.formats.gemini.for_backends.reply_translator import (
    MalformedOutput,
    build_unfinished_error,
)

# A stream's events are buffered up to this size until the model's first output.
_MAX_BUFFERED_BYTES = 2**20


class ReplyRelay(ABC):
    """A subclass updates `attempt` from each payload, and sets `finish_reason`."""

    # The event that ends a stream after its finish reason, if the format has one.
    final_event = b""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        # In Gemini's terms. It is empty until the vendor has finished the reply.
        self.finish_reason = ""
        self.has_final_event = not self.final_event

    @abstractmethod
    def read_payload(self, payload: bytes) -> None:
        """Parse `payload`, a unary body or one stream event. Raise `ApiError` if it is an error."""

    def read_block(self, block: bytes) -> bytes:
        """Parse the events in `block`, and return those that the client receives."""
        for payload in sse.parse_payloads(block):
            self.read_payload(payload)
        return block

    def relay_unary(self, body: bytes) -> bytes:
        self.read_payload(body)
        self._check_finish()
        return body

    def relay_stream(self, chunks: Frames) -> Frames:
        """Yield nothing before the first output, so that an earlier failure can be retried."""
        buffer: bytearray | None = bytearray()
        has_relayed_finish = False
        with contextlib.closing(chunks):
            try:
                for block in map(self.read_block, sse.iter_blocks(chunks)):
                    if buffer is not None:
                        has_output = self.attempt.output_bytes or self.finish_reason
                        if not has_output and len(buffer) < _MAX_BUFFERED_BYTES:
                            buffer += block
                            continue
                        block, buffer = bytes(buffer) + block, None
                    if block:
                        yield block
                    has_relayed_finish = bool(self.finish_reason)
            except Interrupted:
                # A disconnect after the finish reason loses at most the token counts.
                if not has_relayed_finish:
                    raise
            except MalformedOutput as error:
                raise self.convert_output_error(error) from None
        self._check_finish()
        if not self.has_final_event:
            self.attempt.is_truncated = True
            yield self.final_event

    def convert_output_error(self, error: MalformedOutput) -> ApiError:
        """Return the client's error for output that the vendor generated but could not parse."""
        self.attempt.answered, reason = True, error.finish_reason
        return ApiError(502, format_failure_message(reason, error.message)).with_reason(reason)

    def _check_finish(self) -> None:
        if not self.finish_reason:
            raise build_unfinished_error()
        self.attempt.abnormal_finish = get_failure_code(self.finish_reason)
