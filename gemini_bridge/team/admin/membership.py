"""The operations on members and groups, shared by the CLI, the admin API and the admin page."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from gemini_bridge.core.member import ADMIN, Group, Member
from gemini_bridge.engine import Engine
from gemini_bridge.team.members.change_log import Author
from gemini_bridge.team.members.fields import (
    can_overlap,
    find_unmatched_patterns,
    parse_fields,
    parse_group_fields,
)
from gemini_bridge.team.members.groups import GroupNotFound, GroupRepository
from gemini_bridge.team.members.repository import MemberEntry, MemberError, MemberRepository
from gemini_bridge.team.reporting.quotas import QuotaSnapshot
from gemini_bridge.team.usage import rollups


class InvalidFields(MemberError):
    """Several fields are invalid."""

    def __init__(self, errors: list[MemberError]) -> None:
        super().__init__(" ".join(map(str, errors)))
        self._errors = errors

    def list_errors(self) -> list[MemberError]:
        return self._errors


class MemberChange(Struct):
    member: Member
    # A new key. Only its digest is stored, so it can be shown only once.
    key: str | None = None
    # Warnings for the admin about limits that will have no effect.
    notes: list[str] = []


class GroupChange(Struct):
    group: Group
    notes: list[str]


class GroupSummary(Struct):
    group: Group
    member_names: list[str]
    month: rollups.Counts


class Membership:
    """Validates and applies changes, given as JSON values or user-entered text.

    Each method raises `MemberError` for invalid input, and `StoreError` if the store is failing.
    """

    def __init__(
        self, engine: Engine, author: str = ADMIN.name, *, is_self_service: bool = False
    ) -> None:
        """`author` is the name under which the changes are logged."""
        self._engine = engine
        log_author = Author(author, engine.clock, is_self_service)
        self._repository = MemberRepository(engine.stores[0], log_author)
        self._groups = GroupRepository(engine.stores[0], log_author)
        self.oidc = engine.settings.oidc

    def list_entries(self) -> list[MemberEntry]:
        return sorted(
            self._repository.list_entries(), key=lambda entry: entry.member.name.casefold()
        )

    def add_member(self, values: Mapping[str, object]) -> MemberChange:
        self._check_store_is_durable()
        member = Member(**self._parse_and_validate({"name": "", **values}))
        key = self._repository.add_member(member, self._engine.clock.now())
        return MemberChange(member, key, self._list_warnings(member))

    def update_member(self, name: str, values: Mapping[str, object]) -> MemberChange:
        """Set the fields in `values` on the member `name`, and leave the others unchanged."""
        member = self._repository.update_member(
            name, **self._parse_and_validate(values, self._repository.get_member(name))
        )
        notes, entry = self._list_warnings(member), self._repository.find_by_id(member.id)
        if "admin" in values and not member.admin and entry and entry.is_oidc_admin(self.oidc):
            notes.append(f"It remains an admin while BRIDGE_OIDC_ADMINS lists {entry.email}.")
        return MemberChange(member, notes=notes)

    def rotate_key(self, name: str) -> MemberChange:
        """Replace the key, and keep the member's limits, usage and files."""
        now = self._engine.clock.now()
        member = self._repository.get_member(name)
        if member.has_expired(now):
            raise MemberError(
                f"The key of '{member.name}' has expired, and a new one would have too. "
                "Give the member a later expiry first."
            )
        return MemberChange(member, self._repository.rotate_key(name, now))

    def revoke_key(self, name: str) -> None:
        self._repository.revoke_key(name)

    def list_revoked_emails(self) -> list[str]:
        return self._repository.list_revoked_emails()

    def readmit_email(self, email: str) -> None:
        self._repository.readmit_email(email.strip())

    def list_groups(self) -> list[Group]:
        return self._groups.list_groups()

    def summarize_groups(self) -> list[GroupSummary]:
        month = rollups.read_month_by_group(self._engine.stores[0], self._engine.clock.now())
        names_by_group: defaultdict[str, list[str]] = defaultdict(list)
        for entry in self.list_entries():
            names_by_group[entry.group_id].append(entry.member.name)
        return [
            GroupSummary(group, names_by_group[group.id], month[group.id])
            for group in self.list_groups()
        ]

    def add_group(self, values: Mapping[str, object]) -> GroupChange:
        self._check_store_is_durable()
        group = self._groups.add_group(Group(**self._parse_group({"name": "", **values})))
        return GroupChange(group, self._list_pattern_warnings(group.models))

    def update_group(self, name: str, values: Mapping[str, object]) -> GroupChange:
        """Set the fields in `values` on the group `name`, and leave the others unchanged."""
        group = self._groups.update_group(name, **self._parse_group(values))
        return GroupChange(group, self._list_pattern_warnings(group.models))

    def remove_group(self, name: str) -> None:
        self._groups.remove_group(name)

    def _check_store_is_durable(self) -> None:
        settings = self._engine.settings
        if settings.platform and not settings.redis_url:
            raise MemberError(
                f"Members need Redis here. {settings.platform.disk_warning}, so the key would be "
                "lost. Add Redis, and set REDIS_URL."
            )

    def _parse_and_validate(
        self, values: Mapping[str, object], old: Member | None = None
    ) -> dict[str, Any]:
        def parse_field(field: str, value: object) -> object:
            if old and field == "name" and value == old.name:
                return value  # An earlier release may have stored it without normalisation.
            parsed = parse_fields({field: value}, self._engine.clock.now())[field]
            if field == "group" and parsed:
                try:
                    return self._groups.get_group(parsed)
                except GroupNotFound as error:
                    raise MemberError(f"{error} Add it first.", field) from None
            if old is None or parsed != getattr(old, field):
                self._validate_field(field, parsed, value, is_new_member=old is None)
            return parsed

        return _parse_each(values, parse_field)

    def _parse_group(self, values: Mapping[str, object]) -> dict[str, Any]:
        def parse_field(field: str, value: object) -> object:
            parsed = parse_group_fields({field: value})[field]
            self._validate_field(field, parsed, value, is_new_member=False)
            return parsed

        return _parse_each(values, parse_field)

    def _validate_field(
        self, field: str, parsed: Any, raw_value: object, *, is_new_member: bool
    ) -> None:
        """Raise `MemberError` if `parsed` conflicts with the members, the time or the routes."""
        if field == "name" and is_new_member:
            self._repository.check_new_name(parsed)
        elif field == "expires" and parsed and parsed <= self._engine.clock.now():
            raise MemberError(f"{raw_value!r} is in the past.", field)
        elif field == "models" and parsed:
            unmatched = find_unmatched_patterns(parsed, self._engine.settings)
            if len(unmatched) == len(parsed):
                raise MemberError(
                    f"{', '.join(parsed)!r:.60} matches no route and no id of a Google model, so "
                    "the key could call nothing. Use ids or patterns, such as gemini-3.5-flash or "
                    "gemini-*-flash, or `all`.",
                    field,
                )

    def _list_pattern_warnings(self, patterns: Sequence[str]) -> list[str]:
        return [
            f"The pattern '{pattern}' matches no route and no id of a Google model."
            for pattern in find_unmatched_patterns(patterns, self._engine.settings)
        ]

    def _list_warnings(self, member: Member) -> list[str]:
        notes = self._list_pattern_warnings(member.models)
        if (group := member.group) and group.models:
            notes += [
                f"The group '{group.name}' allows no model that matches '{pattern}'."
                for pattern in member.models
                if not any(can_overlap(pattern, allowed) for allowed in group.models)
            ]
        if member.batch and not self._has_known_daily_limit(member):
            notes += [
                "No daily limit is known yet, so this batch key can use up the whole day's quota. "
                "The bridge learns the limit from Google's first 429 for it. "
                "To keep the reserve from now, set BRIDGE_RPD."
            ]
        return notes

    def _has_known_daily_limit(self, member: Member) -> bool:
        """Return whether any model that `member` may use has a known daily limit."""
        return any(
            fnmatchcase(quota.model, pattern) or fnmatchcase(pattern, quota.model)
            for backend in QuotaSnapshot(self._engine).list_backends({}, include_errors=False)
            for quota in backend.quotas
            if quota.daily_gauge.limit
            for pattern in member.models or ("*",)
        )


def _parse_each(
    values: Mapping[str, object], parse_field: Callable[[str, object], object]
) -> dict[str, Any]:
    """Apply `parse_field` to each item of `values`. The error names all that are invalid."""
    fields, errors = {}, []
    for field, value in values.items():
        try:
            fields[field] = parse_field(field, value)
        except MemberError as error:
            errors.append(error)
    if errors:
        raise InvalidFields(errors) if len(errors) > 1 else errors[0]
    return fields
