"""Carries out a request's retry policy: waits at the gate, sends attempts and backs off."""

import contextlib
from functools import partial

from gemini_bridge.config import Settings
from gemini_bridge.core.clock import Clock
from gemini_bridge.core.context import NO_CLIENT, Attempt, RequestContext, get_status_and_reason
from gemini_bridge.core.diagnosis import diagnose_failure
from gemini_bridge.core.errors import ApiError, CacheRejected, Unsupported, UpstreamRejection
from gemini_bridge.core.request import AttemptDeferred, Frames, Reply, Request, RequestMetadata
from gemini_bridge.engine.delays import DelayTracker
from gemini_bridge.engine.feedback import FailedAttempt, FailureReport, measure_prompt
from gemini_bridge.engine.policy import Policy
from gemini_bridge.engine.response_monitor import MonitoredClient, ResponseMonitor
from gemini_bridge.engine.retry_policy import BackOff, Fail, Queue, RetryPolicy
from gemini_bridge.engine.routing import Router
from gemini_bridge.ratelimit import Gate, Permit
from gemini_bridge.ratelimit.rejections import BatchShareExceeded, ServerRestarting

# Google may queue a flex request for 15 minutes.
FLEX_QUEUE_SECONDS = 900.0
# The rate that Anthropic's SDK assumes for its own timeouts.
_OUTPUT_TOKENS_PER_SECOND = 128_000 / 3600
_DEFAULT_OUTPUT_TOKENS = 65_536
_MAX_OUTPUT_SECONDS = 3600.0
_NO_STEP = BackOff(0.0)
# The messages for a lost cache vary, and some resemble those for a rejected key.
_CACHE_REJECTION_STATUSES = (400, 403, 404, 409, 501)


class Dispatcher:
    def __init__(
        self,
        router: Router,
        gate: Gate,
        clock: Clock,
        settings: Settings,
        monitor: ResponseMonitor | None,
        delays: DelayTracker,
    ) -> None:
        # Those with a `before_attempt` step.
        self.policies: list[Policy] = []
        self._router = router
        self._backends = router.backends
        self._gate = gate
        self._clock = clock
        self._settings = settings
        self._monitor = monitor
        self._delays = delays

    def dispatch(self, request: Request, context: RequestContext) -> Reply:
        """Return the first successful attempt's reply, or raise the retry policy's error."""
        now = arrived = self._clock.now()
        retry = RetryPolicy(request, context, self._router, self._settings)
        try:
            while not isinstance(step := retry.decide_next_step(now), Fail):
                if reply := self._take_step(retry, context, step, arrived):
                    return reply
                now = self._clock.now()
            raise step.error
        finally:
            self._delays.remove_delay(context)
            # Errors refer back to these frames, and the cycle would keep a large body in memory.
            vars(retry).clear()
            step = _NO_STEP

    def _take_step(
        self, retry: RetryPolicy, context: RequestContext, step: Queue | BackOff, arrived: float
    ) -> Reply | None:
        try:
            if isinstance(step, BackOff):
                self._delays.record_backoff(context, until=self._clock.now() + step.seconds)
                self._gate.sleep(retry.request, context, step.seconds)
            elif permit := self._acquire_permit(retry, context, step, arrived):
                return self._make_attempt(retry, context, permit)
        except ApiError as error:
            retry.record_fatal_error(error)
        return None

    def _acquire_permit(
        self, retry: RetryPolicy, context: RequestContext, step: Queue, arrived: float
    ) -> Permit | None:
        call, (targets, timeout, outage_policy) = retry.request, step
        try:
            return self._gate.acquire(call, context, targets, arrived, timeout, outage_policy)
        except ServerRestarting:
            raise
        except ApiError as rejection:
            if isinstance(rejection, BatchShareExceeded) and not retry.has_measured_prompt:
                backend, model = self._backends[rejection.target.backend], rejection.target.model
                size = measure_prompt(backend, model, call, context)
                retry.record_prompt_size(size or call.metadata.tokens)
            else:
                retry.record_queue_rejection(rejection, targets)
            return None

    def _make_attempt(
        self, retry: RetryPolicy, context: RequestContext, permit: Permit
    ) -> Reply | None:
        """Return the reply, or `None` once `retry` has been given the failure."""
        request, target = retry.request, permit.target
        backend, attempt = (
            self._backends[target.backend],
            self._start_attempt(request, context, permit),
        )
        try:
            request = backend.convert_request(request, attempt)
            for policy in self.policies:
                request = policy.before_attempt(request, context, attempt)
            if self._monitor and target.metered:
                attempt.client = MonitoredClient(
                    self._monitor, context, target, attempt, retry.can_fail_over
                )
            self._delays.record_attempt(context)
            reply = backend.send(request, attempt)
            if reply.frames is not None:
                # Until the first frame arrives, a failure can still be retried.
                reply.frames = _prepend_block(next(reply.frames), reply.frames)
                next(reply.frames)
        except AttemptDeferred as deferred:
            context.attempts.pop()
            self._gate.cancel_permit(permit)
            self._delays.record_deferral(context, attempt)
            try:
                deferred.wait(retry.remaining_wait)
            except Unsupported as error:
                retry.exclude_target(target, error)
            return None
        except ApiError as error:
            has_sent_cache = attempt.sent and attempt.uses_context_cache
            if has_sent_cache and error.code in _CACHE_REJECTION_STATUSES:
                error = CacheRejected.copy_from(error)
            self._end_attempt(attempt, error)
            if not attempt.sent:
                context.attempts.pop()
            # A backend can reject its own credentials without sending anything.
            if attempt.sent or isinstance(error, UpstreamRejection):
                tracks_outages = self._settings.retry_until_deadline
                failed = FailedAttempt(
                    self._gate, permit, backend, request, context, tracks_outages
                )
                now = self._clock.now()
                retry.record_failure(target, failed.report_error(error, retry.get_backoff), now)
            else:
                self._gate.cancel_permit(permit)
                retry.record_failure(target, FailureReport(error, is_sent=False), 0.0)
            return None
        except BaseException as failure:
            self._release_attempt(attempt, permit, failure)
            raise
        attempt.answered, reply.attempt = True, attempt
        self._gate.record_response(permit, _get_input_tokens(attempt))
        return reply.add_done_callback(partial(self._release_attempt, attempt, permit))

    def _start_attempt(self, request: Request, context: RequestContext, permit: Permit) -> Attempt:
        target = permit.target
        attempt = Attempt(
            target.backend,
            request.billed_model or target.model,
            self._clock.now(),
            request.metadata.tokens if target.metered else 0,
            partial(self._gate.record_sent, permit) if target.limits.min_interval else None,
            context.client,
            context.id,
        )
        if target.service_tier:  # The upstream's reported usage replaces it.
            attempt.reported.tier = target.service_tier
        if target.metered and not request.operation.is_embedding:
            attempt.timeout_seconds = get_generation_timeout(request.metadata, self._settings)
        context.attempts.append(attempt)
        return attempt

    def _release_attempt(
        self, attempt: Attempt, permit: Permit, failure: BaseException | None
    ) -> None:
        self._end_attempt(attempt, failure)
        self._gate.release(permit, _get_input_tokens(attempt) or None)

    def _end_attempt(self, attempt: Attempt, failure: BaseException | None) -> None:
        if isinstance(failure, ApiError):
            self._backends[attempt.backend].provider.redact_credentials(failure)
            attempt.diagnosis = diagnose_failure(failure, attempt.backend if attempt.sent else "")
        attempt.status, attempt.reason = get_status_and_reason(failure)
        attempt.ended, attempt.client = self._clock.now(), NO_CLIENT


def get_generation_timeout(metadata: RequestMetadata, settings: Settings) -> float:
    """Return the seconds for which the upstream may send nothing, for the request of `metadata`.

    A stream gets the same timeout, since thinking and a long tool call send no events.
    """
    seconds, bounds = settings.upstream_timeout, metadata.bounds
    if settings.scales_upstream_timeout:
        # Candidates are generated in parallel.
        tokens = bounds.output_tokens / max(bounds.candidates, 1) or _DEFAULT_OUTPUT_TOKENS
        seconds = max(seconds, min(tokens / _OUTPUT_TOKENS_PER_SECOND, _MAX_OUTPUT_SECONDS))
    return seconds + FLEX_QUEUE_SECONDS if metadata.service_tier == "flex" else seconds


def _prepend_block(first: bytes, rest: Frames) -> Frames:
    """The first item is empty, to be taken at once: only a started generator closes `rest`."""
    with contextlib.closing(rest):
        yield b""
        yield first
        yield from rest


def _get_input_tokens(attempt: Attempt) -> int:
    """Return the count that the upstream reported, or 0."""
    return attempt.reported.prompt if attempt.reported.is_plausible else 0
