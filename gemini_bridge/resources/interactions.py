"""Interactions. The owner is recorded before the client receives the id."""

import contextlib
from collections.abc import Mapping
from typing import Any

from gemini_bridge.core.context import Attempt, JobResult
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.request import Frames, Reply
from gemini_bridge.core.usage import Usage
from gemini_bridge.formats.interactions.reply import (
    Interaction,
    iter_updates,
    parse_interaction,
    relay_stream,
)
from gemini_bridge.resources.client import ResourceClient
from gemini_bridge.resources.job_collection import JobCollection
from gemini_bridge.resources.names import ENVIRONMENTS, FILES, INTERACTIONS


class Interactions(JobCollection):
    cancel_suffix = "/cancel"

    def create_interaction(self, client: ResourceClient, fields: Mapping[str, Any]) -> Reply:
        """Create an interaction. `fields` are the fields of its `Request`."""
        pinned = self.placement.get_requested_backend(client)
        if is_background := fields["creates"]:
            self.jobs.check_store()
        reply = client.dispatch_request(
            **fields, version=client.version, pinned_backend=pinned, headers=client.headers
        )
        if reply.frames is not None:
            return Reply(frames=self._relay_creation_stream(client, reply.frames, is_background))
        interaction = parse_interaction(reply.body)
        name = self._register_interaction(client, interaction, is_job=interaction.is_running)
        self._claim_generated_resources(client, client.context.backend, interaction)
        self._release_if_settled(client, name)
        return reply

    def stream_events(self, client: ResourceClient, identifier: str, query: str) -> Reply:
        """Stream an interaction's events, from the start or from `last_event_id` in `query`."""
        name, backend = self.locate_resource(client, identifier)
        with self.settle_if_not_found(client, name):
            chunks = client.send(backend, "GET", name + query, streamed=True).frames
        assert chunks is not None

        def iter_frames() -> Frames:
            with contextlib.closing(chunks):
                for block in relay_stream(chunks, Attempt(), buffer_start=False, resumed=True):
                    for event in iter_updates(block):
                        self._claim_generated_resources(client, backend, event)
                    yield block
            # A resumed stream omits earlier steps, whose search queries only a poll can count.
            with contextlib.suppress(ApiError):  # The next poll retries.
                if self.jobs.get_unsettled(name):
                    self.get(client, identifier)

        return Reply(frames=iter_frames())

    def _relay_creation_stream(
        self, client: ResourceClient, blocks: Frames, is_background: bool
    ) -> Frames:
        name, final_update = "", None
        try:
            for block in blocks:
                for event in iter_updates(block):
                    name = name or self._register_interaction(client, event, is_job=is_background)
                    self._claim_generated_resources(client, client.context.backend, event)
                    if event.has_ended:
                        final_update = event
                yield block
        finally:
            blocks.close()
            attempt = client.context.attempts[-1]
            if name and is_background and final_update:
                # The final update has no steps, so only `attempt` has counted the search queries.
                usage = attempt.reported if final_update.usage else None
                with contextlib.suppress(ApiError):  # If the store fails, a poll settles the job.
                    self.jobs.settle_job(client, name, usage, final_update.tier)
            elif name and not (is_background or final_update):
                with contextlib.suppress(ApiError):  # If the store fails, bill the estimate now.
                    self.jobs.add_interrupted_job(client, name, attempt)
            self._release_if_settled(client, name)

    def _register_interaction(
        self, client: ResourceClient, interaction: Interaction, is_job: bool
    ) -> str:
        """Record a new `interaction`, and return its name, or "" if it is not stored."""
        if not interaction.id:
            return ""
        name, attempt = f"{INTERACTIONS.collection}/{interaction.id}", client.context.attempts[-1]
        if is_job:
            self._register_job(client, name, attempt.estimated_tokens)
        else:
            self.owners.claim_generated(client.member.id, INTERACTIONS, attempt.backend, name)
        return name

    def _process_job_status(
        self, client: ResourceClient, backend: str, name: str, body: bytes
    ) -> None:
        self._claim_generated_resources(client, backend, interaction := parse_interaction(body))
        if interaction.has_ended:
            usage = interaction.reported_usage if interaction.usage else None
            self.jobs.settle_job(client, name, usage, interaction.tier)
        elif self.jobs.is_overdue(name):
            self.jobs.settle_job(client, name, None)

    def _claim_generated_resources(
        self, client: ResourceClient, backend: str, interaction: Interaction
    ) -> None:
        owner = client.member.id
        for uri in interaction.output_uris:
            with contextlib.suppress(ApiError):  # The URI is not a file reference.
                for file in self.ownership_check.parse_file_uris([uri]):
                    self.owners.claim_generated(owner, FILES, backend, file)
        if interaction.environment_id:
            environment = f"{ENVIRONMENTS.collection}/{interaction.environment_id}"
            self.owners.claim_generated(owner, ENVIRONMENTS, backend, environment)

    def _release_if_settled(self, client: ResourceClient, name: str) -> None:
        """Release this request's reservation if a poll has already settled the job `name`."""
        context = client.context
        if context.has_running_job:
            with contextlib.suppress(ApiError):
                if self.jobs.get_unsettled(name) is None:
                    context.job_result = JobResult(context.id, context.served_model, Usage(), "", 1)
                    context.has_running_job = False
