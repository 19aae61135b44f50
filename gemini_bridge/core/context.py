"""The mutable state of a request. The log line and the usage counts are derived from it.

A record holds no prompt, no answer and none of an upstream's words, which may quote either.
"""

import dataclasses
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from gemini_bridge.core.errors import (
    CANCELLED,
    NO_DIAGNOSIS,
    ApiError,
    ClientDisconnected,
    Diagnosis,
    Interrupted,
)
from gemini_bridge.core.member import Member
from gemini_bridge.core.usage import BYTES_PER_TOKEN, Usage

Outcome = Literal["ok", "error", "cancelled"]
# The rate at which a vendor bills an attempt. "" is the standard one.
Tier = Literal["", "batch", "flex", "priority"]


def parse_service_tier(value: object) -> Tier:
    """Return the tier that a `serviceTier` value names, in any of Google's spellings."""
    name = str(value).lower().removeprefix("service_tier_")
    return "flex" if name == "flex" else "priority" if name == "priority" else ""


def get_worker_id(instance_id: str) -> str:
    """Return `instance_id`, which forked workers share, qualified by this process's id."""
    return f"{instance_id}-{os.getpid()}"


def generate_id() -> str:
    return f"{random.getrandbits(64):016x}"


def get_status_and_reason(failure: BaseException | None) -> tuple[int, str]:
    if failure is None:
        return 200, ""
    if isinstance(failure, ApiError):
        return failure.code, failure.reason
    if isinstance(failure, ClientDisconnected | GeneratorExit):
        return CANCELLED, "CANCELLED"
    return 500, "INTERNAL"


class Client(Protocol):
    def poll(self) -> None:
        """Run in the request's own thread at least every `POLL_INTERVAL` while it waits or reads.

        It may send a keep-alive, and raises `ClientDisconnected` to abandon the request.
        """


class _NoClient:
    def poll(self) -> None:
        pass


NO_CLIENT: Client = _NoClient()


@dataclass(slots=True, eq=False)
class Attempt:
    """One attempt with one model on one backend. The backend updates it as the reply arrives."""

    backend: str = ""
    model: str = ""
    started: float = 0.0
    # The size of the prompt by estimate. Zero for a request that spends no tokens.
    estimated_tokens: int = 0
    # Runs when the request has been written to the upstream.
    on_sent: Callable[[], None] | None = None
    client: Client = NO_CLIENT
    request_id: str = ""
    ended: float = 0.0
    # The backend went to its upstream, rather than rejecting or answering by itself.
    sent: bool = False
    # The upstream began to answer.
    answered: bool = False
    reported: Usage = field(default_factory=Usage)
    # Text and calls that the model has written so far.
    output_bytes: int = 0
    # Why the model gave no complete answer, though the upstream worked: a filter or a bad ending.
    abnormal_finish: str = ""
    # Its stream ended between the finish reason and the final event, so it may lack token counts.
    is_truncated: bool = False
    # Zero while it runs.
    status: int = 0
    reason: str = ""
    diagnosis: Diagnosis = NO_DIAGNOSIS
    # Seconds that the response may stay silent. Zero selects the backend's own timeout.
    timeout_seconds: float = 0.0
    tier: Tier = ""
    # How many prompts its usage is the sum of. A long prompt can cost more for each token.
    prompts: int = 1
    # An automatic context cache replaced the prefix of its prompt.
    uses_context_cache: bool = False

    @property
    def failed(self) -> bool:
        return self.status not in (0, 200, CANCELLED)

    @property
    def usage(self) -> Usage:
        """The tokens consumed. An estimate replaces counts that the upstream never reported.

        An attempt that the upstream rejected is free. An interrupted one may have been billed.
        """
        usage = self.reported if self.reported.is_plausible else Usage()
        if (self.status == 200 and usage.prompt) or not self.sent:
            return usage
        if self.failed and not self.answered and self.reason != Interrupted.reason:
            return usage
        written = self.output_bytes // BYTES_PER_TOKEN - usage.thoughts
        return replace(
            usage, prompt=usage.prompt or self.estimated_tokens, output=max(usage.output, written)
        )


class JobResult(NamedTuple):
    # The id of the request that began the job, and holds its reservation.
    request_id: str
    model: str
    usage: Usage
    tier: Tier
    prompts: int
    # The balances in which the job's reservation was made.
    balance_keys: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class RequestContext:
    """One client request, which may dispatch several requests, each with several attempts."""

    id: str = field(default_factory=generate_id)
    member: Member | None = None
    client: Client = NO_CLIENT
    # The path that the client asked for. A script has none.
    route: str = ""
    # Labels that the client sent, from `normalize_label`.
    session_id: str = ""
    end_user: str = ""
    action: str = ""
    # As the client named it.
    model: str = ""
    started: float = 0.0
    ended: float = 0.0
    # Seconds in the queue and between attempts.
    waited: float = 0.0
    # It is waiting for a permit in the gate's queue.
    is_queued: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    # What the client got. Zero until the record is closed.
    status: int = 0
    # One of the bridge's reason codes for why it was no complete answer.
    reason: str = ""
    diagnosis: Diagnosis = NO_DIAGNOSIS
    # It began a job that runs on upstream, so what it reserved of its member's limits stays so.
    has_running_job: bool = False
    # The usage of a job that this request saw end.
    job_result: "JobResult | None" = None
    # The balances in which it reserves.
    balance_keys: tuple[str, ...] = ()
    # Set if it settles a job or a refund that belongs to an earlier request's group.
    original_group_id: str | None = None
    # The bridge made it on the member's behalf. It is billed, but is not counted as a request.
    is_automatic: bool = False
    # The client's `Cache-Control` header, and the result if the member has a response cache.
    cache_control: str = ""
    cache_status: Literal["", "hit", "miss"] = ""

    @property
    def group_id(self) -> str:
        """The group to which its usage is attributed, or ""."""
        if self.original_group_id is not None:
            return self.original_group_id
        return self.member.group_id if self.member else ""

    @property
    def billed_attempts(self) -> list[Attempt]:
        """`attempts`, with a job's usage billed to the request that saw the job end."""
        if job := self.job_result:
            last = self.attempts[-1] if self.attempts else Attempt(status=200)
            changes: dict[str, Any] = {"model": job.model, "tier": job.tier, "prompts": job.prompts}
            return [
                *self.attempts[:-1],
                dataclasses.replace(last, reported=job.usage, sent=False, **changes),
            ]
        if self.has_running_job and self.attempts:
            last = dataclasses.replace(self.attempts[-1], reported=Usage(), sent=False)
            return [*self.attempts[:-1], last]
        return self.attempts

    @property
    def backend(self) -> str:
        """The backend that answered, or that was tried last."""
        return self.attempts[-1].backend if self.attempts else ""

    @property
    def served_model(self) -> str:
        return self.attempts[-1].model if self.attempts else ""

    @property
    def failed_attempts(self) -> list[int]:
        """The HTTP status of each failed attempt."""
        return [attempt.status for attempt in self.attempts if attempt.failed]

    @property
    def usage(self) -> Usage:
        if len(attempts := self.billed_attempts) == 1:
            return attempts[0].usage
        return sum([attempt.usage for attempt in attempts], Usage())

    @property
    def outcome(self) -> Outcome:
        if self.status == CANCELLED:
            return "cancelled"
        return "error" if self.reason else "ok"
