"""Authenticates keys against a cache of the members, which a background thread refreshes."""

import math
import threading
import time

from gemini_bridge.config.oidc import OidcConfig
from gemini_bridge.core.clock import Clock
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.formatting import get_last_day
from gemini_bridge.core.member import ADMIN, KEY_PREFIX, Member
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.members.repository import (
    METRICS_ONLY_PREFIX,
    MemberEntry,
    MemberRepository,
    hash_key,
)

# An unknown key may be new, so it waits for a reload from the store. Reloads start at least this
# far apart, which limits the load that invalid keys put on the store.
MIN_RELOAD_SECONDS = 0.05


class KeyRejected(ApiError):
    """The key belongs to `member`, but has expired or is not valid for this endpoint."""

    def __init__(self, code: int, message: str, member: Member) -> None:
        super().__init__(code, message)
        self.member = member


class Authenticator:
    def __init__(
        self,
        admin_key: str,
        repository: MemberRepository,
        clock: Clock,
        oidc: OidcConfig | None = None,
    ) -> None:
        self._oidc = oidc
        self._repository = repository
        self._clock = clock
        # Keyed by digest, so that look-up timing leaks nothing about any key.
        self._admin = self._members = {hash_key(admin_key): ADMIN}
        # The list from which `_members` was built.
        self._entries: list[MemberEntry] | None = None
        self._reloaded_at = -math.inf
        self._reload_lock = threading.Lock()
        self._reload_count = 0
        self._read_lock = threading.Lock()
        self._refresher = PeriodicTask(
            self._load_members, "only keys that are known already will work"
        )

    def start(self) -> None:
        """Start refreshing. Call it after the fork, so that no worker inherits a stale cache."""
        self._refresher.start()

    def authenticate_key(self, key: str, *, for_metrics: bool = False) -> Member | None:
        key_digest = hash_key(key)
        if key_digest not in self._members and not key.startswith(KEY_PREFIX):
            return None
        return self.authenticate_digest(key_digest, for_metrics=for_metrics)

    def authenticate_digest(self, key_digest: str, *, for_metrics: bool = False) -> Member | None:
        """Return the member with `key_digest`, or `None` if it is unknown, revoked or rotated.

        An OIDC session passes `MemberEntry.session_subject` as `key_digest`.
        Raise `KeyRejected`, or a 503 `ApiError` if the store fails and `key_digest` is not cached.
        """
        self.start()
        member = self._members.get(key_digest) or self._reload_and_find(key_digest)
        if member is None:
            return None
        if member.expires and member.has_expired(self._clock.now()):
            expiry = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(member.expires))
            if last_day := get_last_day(member.expires):
                expiry = f"{last_day}, at the end of the day in Pacific time"
            message = f"The key of '{member.name}' expired on {expiry}. The admin can extend it."
            raise KeyRejected(401, message, member).with_reason("KEY_EXPIRED")
        if member.metrics_only and not for_metrics:
            message = f"The key of '{member.name}' can only read /metrics."
            raise KeyRejected(403, message, member).with_reason("METRICS_ONLY")
        return member

    def can_authenticate_members(self) -> bool:
        """Return whether this worker has read the members, and try to read them if it has not."""
        self.start()
        if self._members is self._admin and not self._refresher.is_failing:
            self._refresher.try_run(self._load_members)
        return self._members is not self._admin

    def close(self) -> None:
        self._refresher.stop()

    def _reload_and_find(self, key_digest: str) -> Member | None:
        """Look up `key_digest` after a reload that started during this call, in any thread."""
        reload_count = self._reload_count
        if abs(self._clock.now() - self._reloaded_at) < MIN_RELOAD_SECONDS:
            self._clock.sleep(MIN_RELOAD_SECONDS)
        with self._reload_lock:
            if self._reload_count == reload_count and not self._refresher.is_failing:
                self._reloaded_at = self._clock.now()
                self._reload_count += 1
                self._refresher.try_run(self._load_members)
        if self._refresher.is_failing and key_digest not in self._members:
            message = "The bridge cannot check this key, because its store is failing."
            raise ApiError(503, message, retry_after=5)
        return self._members.get(key_digest)

    def _load_members(self) -> None:
        with self._read_lock:  # An older read must not overwrite a newer one.
            if (entries := self._repository.repair_and_list()) is self._entries:
                return
            members = {}
            for entry in entries:
                member = entry.get_effective_member(self._oidc)
                members[entry.digest.removeprefix(METRICS_ONLY_PREFIX)] = member
                if self._oidc and self._oidc.allows_email(entry.email):
                    members[entry.session_subject] = member
            self._members, self._entries = members | self._admin, entries
