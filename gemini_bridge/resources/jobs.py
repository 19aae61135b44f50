"""Batches and background interactions whose usage is not yet settled.

A job consumes tokens after its request has ended. Its estimate stays reserved against the member's
limits, and its usage is billed to the first request that finds it finished.
"""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gemini_bridge.core.clock import Clock
from gemini_bridge.core.context import Attempt, JobResult, RequestContext, Tier
from gemini_bridge.core.usage import Usage
from gemini_bridge.resources.client import ResourceClient
from gemini_bridge.resources.table import Table
from gemini_bridge.store import Store

_TTL_SECONDS = 44 * 24 * 3600.0
# The bridge polls each job at this interval, in case its owner never does.
POLL_INTERVAL_SECONDS = 120.0
_INTERRUPTED_TIMEOUT_SECONDS = 900.0


class Job(msgspec.Struct):
    member: str
    version: str
    # The backend's name for the model.
    model: str
    prompts: int
    # The estimated input tokens.
    tokens: int
    # The request that holds the job's reservation.
    request_id: str = msgspec.field(name="record")
    next_poll_at: float = msgspec.field(name="next_look")
    files: Sequence[str] = ()
    # For an interrupted stream: the estimated output tokens and queries received, and the time
    # after which the estimates are billed if the upstream still reports no usage.
    output_tokens: int = 0
    searches: int = 0
    maps_queries: int = 0
    deadline: float | None = None
    # The member's group and balances when the job was created.
    group_id: str = ""
    balance_keys: tuple[str, ...] = ()


class JobRepository:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._jobs = Table(store, "job:", Job)
        self._clock = clock

    def add_job(
        self,
        client: ResourceClient,
        name: str,
        model: str,
        tokens: int,
        prompts: int = 1,
        files: Sequence[str] = (),
    ) -> None:
        member, context, due = (
            client.member.id,
            client.context,
            self._clock.now() + POLL_INTERVAL_SECONDS,
        )
        job = Job(member, client.version, model, prompts, tokens, context.id, due, files)
        self._put_job(context, name, job)

    def add_interrupted_job(self, client: ResourceClient, name: str, attempt: Attempt) -> None:
        """Record an interaction whose stream ended early, since the upstream may finish it."""
        now, usage, context = self._clock.now(), attempt.usage, client.context
        job = Job(client.member.id, client.version, attempt.model, 1, usage.prompt, context.id, now)
        job.output_tokens, job.deadline = usage.output, now + _INTERRUPTED_TIMEOUT_SECONDS
        job.searches, job.maps_queries = usage.searches, usage.maps_queries
        self._put_job(context, name, job)

    def _put_job(self, context: RequestContext, name: str, job: Job) -> None:
        job.group_id, job.balance_keys = context.group_id, context.balance_keys
        self._jobs.put(name, job, _TTL_SECONDS)
        context.has_running_job = True

    def is_overdue(self, name: str) -> bool:
        job = self._jobs.get(name)
        return bool(job and job.deadline and job.deadline <= self._clock.now())

    def check_store(self) -> None:
        """Raise a 503 if the store is failing, before a job starts that cannot be recorded."""
        self._jobs.get("")

    def get_unsettled(self, name: str) -> Job | None:
        return self._jobs.get(name)

    def settle_job(
        self,
        client: ResourceClient,
        name: str,
        usage: Usage | None,
        tier: Tier = "",
        answer_count: int = 0,
    ) -> None:
        """Bill `usage` for the job `name` to this request, unless the job is already settled.

        If `usage` is `None`, the results are unavailable and the estimate is billed.
        """
        if not (job := self._jobs.pop(name)):
            return
        context = client.context
        if usage is None:
            usage = Usage(
                job.tokens, job.output_tokens, searches=job.searches, maps_queries=job.maps_queries
            )
        context.job_result = JobResult(
            job.request_id, job.model, usage, tier, answer_count or job.prompts, job.balance_keys
        )
        if job.request_id != context.id:
            context.original_group_id = job.group_id
        context.has_running_job = False

    def is_file_in_use(self, file: str) -> bool:
        return any(file in job.files for _, job in self._jobs.items())

    def claim_due_jobs(self) -> dict[str, Job]:
        """Return the jobs that are due for a poll, and postpone them so other workers skip them."""
        now = self._clock.now()

        def postpone_poll(job: Job | None) -> Job | None:
            return (
                replace(job, next_poll_at=now + POLL_INTERVAL_SECONDS)
                if job and job.next_poll_at <= now
                else job
            )

        return {
            name: job
            for name, job in self._jobs.items()
            if job.next_poll_at <= now
            and self._jobs.update(name, postpone_poll, _TTL_SECONDS) == job
        }
