"""Reports a failed attempt to the rate-limit gate, and returns what the gate concludes from it."""

import contextlib
import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from gemini_bridge.backends import Backend
from gemini_bridge.core.context import Attempt, RequestContext
from gemini_bridge.core.diagnosis import get_safe_message, get_safe_summary
from gemini_bridge.core.errors import (
    ApiError,
    Interrupted,
    Overloaded,
    QuotaExceeded,
    Unreachable,
    Unsupported,
    UpstreamFailed,
    UpstreamRejection,
)
from gemini_bridge.core.operation import Operation
from gemini_bridge.core.request import Request
from gemini_bridge.formats import json
from gemini_bridge.formats.gemini.errors import has_tool_quota
from gemini_bridge.formats.gemini.token_counts import build_count_body, parse_token_count
from gemini_bridge.ratelimit import Gate, Permit, rules
from gemini_bridge.ratelimit.discovery import MAX_COOLDOWN_SECONDS
from gemini_bridge.ratelimit.outages import Failure
from gemini_bridge.ratelimit.rejections import FlexUnavailable, build_prompt_too_large_error

log = logging.getLogger(__name__)

# An estimate of this many times the token limit is trusted, if the prompt cannot be measured.
_MAX_ESTIMATE_ERROR = 2


@dataclass(slots=True)
class FailureReport:
    error: ApiError
    is_sent: bool = True
    # The target has an outage, or only its flex tier lacks capacity.
    is_down: bool = False
    is_shed: bool = False
    # The seconds before a retry, if the gate's state determines them.
    delay: float | None = None
    # Set if no retry at this target can succeed.
    permanent_error: ApiError | None = None
    # The prompt's size, if it had to be measured.
    prompt_tokens: int = 0


@dataclass(slots=True)
class FailedAttempt:
    gate: Gate
    permit: Permit
    backend: Backend
    request: Request
    context: RequestContext
    tracks_outages: bool

    def report_error(
        self, error: ApiError, get_backoff: Callable[[ApiError], float]
    ) -> FailureReport:
        """Release the permit of an attempt that was sent, and update the target's state."""
        target = self.permit.target
        if target.service_tier == "flex" and self._is_capacity_429(error):
            error = Overloaded.copy_from(error)
        if isinstance(error, UpstreamRejection) and not error.from_bridge:
            return self._report_rejection(error, get_backoff(error))

        is_consumed = not isinstance(error, Unreachable | Unsupported) and error.code != 404
        tokens = None if isinstance(error, Interrupted) else 0
        self.gate.release(self.permit, tokens, failed=True, consumed=is_consumed)
        is_down = self._report_outage(error)
        is_shed = self._is_shed(error, is_down)
        if is_shed and isinstance(error, Overloaded) and not error.from_bridge:
            error = FlexUnavailable(target, str(error), error.retry_after)
        return FailureReport(error, is_down=is_down, is_shed=is_shed)

    def _report_outage(self, error: ApiError) -> bool:
        """Report a failure that other requests may get too. Return whether the target is down."""
        permit = self.permit
        if error.from_bridge or not (permit.target.metered and self.tracks_outages):
            return False
        if isinstance(error, Overloaded):
            details = (self.context.id, 2, get_safe_summary(error), error.retry_after)
        elif isinstance(error, UpstreamFailed | Interrupted):
            # A prompt can cause these, be sent again by its client, and be quoted in the message.
            details = (self._get_fingerprint(), 3, f"{error.code} {error.reason}.", None)
        else:
            return False
        failure = Failure(
            permit.at,
            *details,
            request_count=permit.requests,
            is_unreachable=isinstance(error, Unreachable),
        )
        return self.gate.record_failure(permit.target, failure)

    def _report_rejection(self, error: UpstreamRejection, backoff: float) -> FailureReport:
        """Report a rejection that is about the key, the credit or the quota."""
        request, target = self.request, self.permit.target
        if isinstance(error, QuotaExceeded) and not target.metered:
            error = QuotaExceeded.copy_from(error)  # The limit that it names is no model's.
        error.safe_message = get_safe_message(error)
        source = (
            "" if has_tool_quota(request.body) else self._get_fingerprint() + request.member.name
        )
        report = FailureReport(error)
        report.permanent_error = self.gate.record_rejection(self.permit, error, backoff, source)
        self.gate.release(self.permit)

        # Where the gate delays requests by itself, this one returns to its queue position at once.
        gate_delays = error.cause not in ("tpm", "cooling") and backoff <= MAX_COOLDOWN_SECONDS
        if not report.permanent_error and (tpm := error.limits.get("tpm")):
            estimate = request.metadata.tokens
            default = estimate if estimate > _MAX_ESTIMATE_ERROR * tpm else min(estimate, tpm)
            size = measure_prompt(self.backend, target.model, request, self.context) or default
            gate_delays |= self.gate.get_bucket(target).minute_tokens + size > tpm
            report.prompt_tokens = size
            report.permanent_error = (
                build_prompt_too_large_error(target, size, tpm) if size > tpm else None
            )
        if report.permanent_error:
            log.warning("Backend '%s' rejected a request: %r", target.backend, error.safe_message)
            report.permanent_error.__cause__ = error
        report.delay = 0.0 if gate_delays else max(error.delay or 0.0, backoff)
        return report

    def _is_shed(self, error: ApiError, is_down: bool) -> bool:
        """Return whether `error` shows that the flex tier alone is unavailable."""
        target = self.permit.target
        if target.service_tier != "flex" or isinstance(error, Unreachable):
            return False
        if error.from_bridge:
            return FlexUnavailable.reason in error.reasons
        lacks_capacity = is_down or isinstance(error, Overloaded) or error.code == 504
        return lacks_capacity and rules.is_flex_only(target, self.gate.get_bucket(target))

    def _is_capacity_429(self, error: ApiError) -> bool:
        """Return whether `error` names no quota. Google sheds flex requests with such a 429."""
        if not isinstance(error, QuotaExceeded) or error.cause != "cooling" or error.from_bridge:
            return False
        return not (error.get_details("QuotaFailure") and has_tool_quota(self.request.body))

    def _get_fingerprint(self) -> str:
        """Return a hash that distinguishes prompts. At 16 bits, it cannot identify one."""
        return f"{zlib.crc32(self.request.body) & 0xFFFF:x}"


def measure_prompt(
    backend: Backend, model: str, request: Request, context: RequestContext
) -> int | None:
    """Return the prompt's size by the upstream's free `countTokens`, or `None` if that fails."""
    if request.operation.is_generation:
        with contextlib.suppress(ApiError):
            request = request.translate(request) if request.translate else request
            body = build_count_body(json.decode_request(request.body, json.OBJECT), model)
            count = Request(Operation.COUNT, model, body, metadata=request.metadata)
            reply = backend.send(count, Attempt(model=model, client=context.client))
            return parse_token_count(reply.body)
    return None
