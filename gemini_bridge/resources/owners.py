"""The owner and backend of each resource."""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from gemini_bridge.backends import Backend
from gemini_bridge.core.clock import Clock
from gemini_bridge.core.errors import ApiError
from gemini_bridge.core.member import ADMIN, Member
from gemini_bridge.resources.batch_input import BatchInput
from gemini_bridge.resources.names import ResourceKind
from gemini_bridge.resources.table import Table, fail_closed
from gemini_bridge.store import Store
from gemini_bridge.store.periodic import PeriodicTask
from gemini_bridge.team.members.repository import MemberRepository

# A record outlives its resource by this many seconds, to allow for clock skew.
_TTL_MARGIN_SECONDS = 600.0
_MAX_UNWRITTEN = 100_000
_ADOPTION_HINT = "If it was created outside the bridge, first send POST /v1beta/{}:adopt."


class BackendReference(msgspec.Struct, frozen=True):
    """A stored reference that still resolves after the backend's key or name changes."""

    name: str
    fingerprint: str

    @classmethod
    def from_backend(cls, backend: Backend) -> "BackendReference":
        return cls(backend.name, backend.provider.quota_id)

    def resolve_name(self, backends: Mapping[str, Backend]) -> str | None:
        # The keys of a pool are named by their position, which changes when one is removed.
        same_key = [
            name for name, each in backends.items() if each.provider.quota_id == self.fingerprint
        ]
        if same_key and self.name not in same_key:
            return same_key[0]
        return self.name if self.name in backends else None


class CacheStorage(msgspec.Struct, frozen=True, omit_defaults=True):
    """The inputs to a cache's hourly storage price."""

    model: str
    tokens: int
    # The group that paid for it last, and that gets any refund.
    group_id: str = ""


class _OwnerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    member: str
    backend: BackendReference = msgspec.field(name="place")
    created: float
    expires: float | None
    shared: bool = False  # Every member may search it.
    generated: bool = False  # A job or a model created it, and Google does not list it.
    # For an uploaded file, a summary of its requests if it is used as batch input.
    lines: BatchInput | None = None
    # For a cache, if its storage has been charged until `expires`.
    storage: CacheStorage | None = None


def build_name_conflict_error(name: str) -> ApiError:
    message = f"The name {name} is taken. Choose another, or omit it to have one generated."
    return ApiError(409, message, status="ALREADY_EXISTS")


class OwnerRepository:
    """A name has one owner across all backends, as if the team had a single project."""

    def __init__(self, store: Store, backends: Mapping[str, Backend], clock: Clock) -> None:
        self._records = Table(
            store, "owner:", _OwnerRecord, lambda r: None if r.generated else r.member
        )
        self._backends = backends
        self._clock = clock
        self._members = MemberRepository(store)
        # Records that could not be written, by resource name. `_writer` retries them.
        self._unwritten: dict[str, _OwnerRecord] = {}
        self._writer = PeriodicTask(
            self._write_unwritten, "new resources' owners are held in memory"
        )

    def close(self) -> None:
        self._writer.stop()
        self._write_unwritten()

    def locate_resources(
        self,
        member: Member,
        kind: ResourceKind,
        names: Sequence[str],
        *,
        allow_shared: bool = False,
    ) -> set[str]:
        """Return the backends of `names`. Raises `ApiError` unless `member` may use them all.

        A name with no record is rejected even for the admin: the store may have lost the record.
        """
        self._write_unwritten()
        backends = set()
        for name, record in zip(names, self._records.get_many(names), strict=True):
            if record and allow_shared and record.shared:
                backend = record.backend.resolve_name(self._backends)
            else:
                backend = self._resolve_backend(member, record)
            if not backend:
                can_adopt = member.admin and kind.not_found_code == 403
                raise kind.build_not_found_error(
                    name, _ADOPTION_HINT.format(name) if can_adopt else ""
                )
            backends.add(backend)
        return backends

    def is_recorded(self, name: str) -> bool:
        return self._records.get(name) is not None

    def has_current_owner(self, name: str) -> bool:
        """Return whether `name` belongs to the admin or to a member that is not revoked."""
        if (record := self._records.get(name)) is None:
            return False
        with fail_closed():
            return record.member == ADMIN.id or bool(self._members.find_by_id(record.member))

    def get_batch_input(self, name: str) -> BatchInput | None:
        record = self._records.get(name)
        return record.lines if record else None

    def set_shared(self, member: Member, kind: ResourceKind, name: str, shared: bool) -> None:
        """Set the `shared` flag. Raises `ApiError` unless `member` is the owner or the admin."""

        def set_flag(record: _OwnerRecord | None) -> _OwnerRecord:
            if not record or not (member.admin or record.member == member.id):
                raise kind.build_not_found_error(name)
            return replace(record, shared=shared)

        self._records.update(name, set_flag)

    def find_backend_for_name(self, member: Member, name: str) -> str | None:
        """Return the backend on which `member` owns `name`. Raises a 409 if another member does."""
        record = self._records.get(name)
        if record and record.member != member.id:
            raise build_name_conflict_error(name)
        return self._resolve_backend(member, record)

    def list_owned(self, member: Member, kind: ResourceKind) -> list[tuple[float, str, str]]:
        """Return the creation time, name and backend of `member`'s resources, newest first."""
        entries = [
            (record.created, name, backend)
            for name, record in self._records.find_by_index(member.id, f"{kind.collection}/")
            if (backend := self._resolve_backend(member, record))
        ]
        return sorted(entries, reverse=True)

    def claim_resource(
        self,
        owner: str,
        kind: ResourceKind,
        backend: str,
        resource: Mapping[str, Any],
        lines: BatchInput | None = None,
        storage: CacheStorage | None = None,
    ) -> float:
        """Record a resource that Google has just created or renewed, until it expires.

        Returns the change in the token hours of `storage` that the owner has paid for.
        """
        name = resource["name"]
        record = replace(
            self._build_record(owner, kind, backend, resource), lines=lines, storage=storage
        )

        def replace_record(old: _OwnerRecord | None) -> _OwnerRecord:
            if old and old.member != owner:
                raise build_name_conflict_error(name)
            return record

        old = self._records.update(name, replace_record, self._get_ttl_seconds(record))
        return self._get_token_hours(record) - self._get_token_hours(old)

    def claim_generated(self, owner: str, kind: ResourceKind, backend: str, name: str) -> None:
        """Record a resource that Google does not list, unless it has an owner already.

        The resource has been billed, so a store failure is not raised: the write is retried.
        """
        record = replace(self._build_record(owner, kind, backend, {}), generated=True)
        try:
            self._insert_record(name, record)
        except ApiError:
            if len(self._unwritten) < _MAX_UNWRITTEN:
                self._unwritten[name] = record
            self._writer.start()

    def transfer_ownership(
        self, owner: str, kind: ResourceKind, backend: str, resource: Mapping[str, Any]
    ) -> None:
        """Make `owner` the owner of `resource`, and keep the rest of an existing record."""
        new = self._build_record(owner, kind, backend, resource)
        self._records.update(
            resource["name"],
            lambda old: replace(old, member=owner) if old else new,
            self._get_ttl_seconds(new),
        )

    def delete_record(self, name: str) -> float:
        """Delete the record. Returns the token hours of storage that were paid for but not used."""
        return self._get_token_hours(self._records.pop(name))

    def get_storage(self, name: str) -> tuple[CacheStorage | None, float]:
        """Return a cache's storage, if it was charged, and its remaining token hours."""
        record = self._records.get(name)
        return record.storage if record else None, self._get_token_hours(record)

    def _get_token_hours(self, record: _OwnerRecord | None) -> float:
        if not (record and record.storage and record.expires):
            return 0.0
        return record.storage.tokens * max(record.expires - self._clock.now(), 0.0) / 3600

    def _insert_record(self, name: str, record: _OwnerRecord) -> None:
        self._records.update(name, lambda old: old or record, self._get_ttl_seconds(record))

    def _write_unwritten(self) -> None:
        with contextlib.suppress(ApiError):  # The store is still failing.
            for name, record in self._unwritten.copy().items():
                self._insert_record(name, record)
                self._unwritten.pop(name, None)

    def _build_record(
        self, owner: str, kind: ResourceKind, backend: str, resource: Mapping[str, Any]
    ) -> _OwnerRecord:
        now = self._clock.now()
        expires = parse_timestamp(resource.get(kind.expiry_field))
        if expires is None and kind.lifetime:
            expires = now + kind.lifetime
        created = parse_timestamp(resource.get("createTime")) or now
        return _OwnerRecord(
            owner, BackendReference.from_backend(self._backends[backend]), created, expires
        )

    def _get_ttl_seconds(self, record: _OwnerRecord) -> float | None:
        return record.expires and max(record.expires - self._clock.now(), 0) + _TTL_MARGIN_SECONDS

    def _resolve_backend(self, member: Member, record: _OwnerRecord | None) -> str | None:
        if record is None or record.member != member.id:
            return None
        return record.backend.resolve_name(self._backends)


def parse_timestamp(text: Any) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp() if text else None
    except (TypeError, ValueError):
        return None
