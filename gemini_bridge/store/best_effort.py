"""Store access for optimisations, which must neither fail a request nor keep delaying it."""

import math
from collections.abc import Sequence

from gemini_bridge.core.clock import Clock
from gemini_bridge.store.base import Store, StoreError, UpdateFunction, Values

_FAILURE_COOLDOWN_SECONDS = 10.0


class FailureCooldown:
    """The `_FAILURE_COOLDOWN_SECONDS` after a store's failure, in which it is skipped."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._failed_at = -math.inf

    def record_failure(self) -> None:
        self._failed_at = self._clock.now()

    def is_active(self) -> bool:
        return 0 <= self._clock.now() - self._failed_at < _FAILURE_COOLDOWN_SECONDS


class BestEffortStore:
    """After a `StoreError`, it skips the store during a `FailureCooldown`."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._cooldown = FailureCooldown(clock)

    def read(self, keys: Sequence[str]) -> Values:
        """Return the values of `keys`. All are `None` while the store is failing."""
        if not self._cooldown.is_active():
            try:
                return self._store.read(keys)
            except StoreError:
                self._cooldown.record_failure()
        return [None] * len(keys)

    def update(self, keys: Sequence[str], change: UpdateFunction, ttl_seconds: float) -> bool:
        """Call `Store.update`, and return whether it succeeded."""
        if not self._cooldown.is_active():
            try:
                self._store.update(keys, change, ttl_seconds)
                return True
            except StoreError:
                self._cooldown.record_failure()
        return False
