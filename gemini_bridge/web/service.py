"""The long-lived objects that one worker's requests share."""

import logging

from gemini_bridge.assembly import Team
from gemini_bridge.config import Settings
from gemini_bridge.config.validation import find_config_warnings
from gemini_bridge.core.clock import Clock
from gemini_bridge.core.errors import ConfigError
from gemini_bridge.interface import GeminiInterface
from gemini_bridge.team.store_health.monitor import list_store_warnings
from gemini_bridge.web.semaphore import WeightedSemaphore
from gemini_bridge.web.shared_signatures import SharedSignatures

log = logging.getLogger(__name__)


class Service:
    """Constructed before gunicorn forks, so it must start no thread and keep no connection."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        self.clock = clock
        # The process is about to exit, so each request in progress must end with a 503.
        self.is_aborting = False
        # The process is shutting down, so Live sessions must move to another one.
        self.is_draining = False
        self.interface = GeminiInterface(settings=settings, clock=clock)
        self.engine = self.interface.engine
        self.store = self.engine.stores[0]
        self.team = Team(self.engine)
        self.signatures = SharedSignatures(self.store, self.interface.signatures, clock)
        self.threads = WeightedSemaphore(
            settings.max_requests,
            f"The bridge has too many requests in progress (limit {settings.max_requests} per "
            "worker). Retry later.",
        )
        # A session keeps its thread for minutes, so most threads are left for other requests.
        max_sessions = max(settings.max_requests // 4, 1)
        self.live_sessions = WeightedSemaphore(
            max_sessions,
            f"The bridge has too many Live sessions (limit {max_sessions} per worker). "
            "Retry later.",
        )
        self.memory = WeightedSemaphore(
            settings.body_memory,
            "The bridge has too many large requests in memory "
            f"(limit {settings.body_memory // 2**20} MB per worker). Retry later.",
        )
        self._check_store()
        for warning in find_config_warnings(settings):
            log.warning("%s", warning)

    def _check_store(self) -> None:
        """Raise `ConfigError` if the store has a newer format. Only log other store problems."""
        try:
            problem = self.team.store_watch.poll()
            if problem and problem.kind == "outdated":
                raise ConfigError(problem.detail)
            if problem:
                log.error("%s", problem.full_message)
            else:
                for warning in list_store_warnings(self.settings, self.store):
                    log.warning("%s", warning)
        finally:
            self.store.close()

    def start_draining(self) -> None:
        self.is_draining = True
        self.engine.gate.start_draining()

    def close(self) -> None:
        self.team.close()
        self.interface.close()
        if self.team.tracer:  # Last, because it may wait for the collector.
            self.team.tracer.close()
