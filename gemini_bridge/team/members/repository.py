"""The members and their key digests, stored as one record so that a read is atomic."""

import functools
import hashlib
import math
import secrets
import unicodedata
from collections.abc import Mapping
from typing import Any

import msgspec

from gemini_bridge.config.oidc import OidcConfig
from gemini_bridge.core.formatting import format_utc_time, normalize_text
from gemini_bridge.core.member import ADMIN, Group, Member
from gemini_bridge.store import Store
from gemini_bridge.store.base import Codec
from gemini_bridge.team.members.admin_key import generate_key
from gemini_bridge.team.members.change_log import Author, Change, diff_fields
from gemini_bridge.team.members.storage import (
    HISTORY_KEY,
    MEMBERS_KEY,
    Draft,
    MembersRecord,
    decode_member_names,
)

MAX_NAME_LENGTH = 64
# Prefixes the digest of a metrics-only key, so that a worker of an earlier release, which would
# let that key call models, cannot match it.
METRICS_ONLY_PREFIX = "metrics:"
# Prefixes the id of an OIDC identity, which therefore never equals the digest of a key.
IDENTITY_PREFIX = "oidc:"
_LIMITS = ("daily_requests", "daily_tokens", "monthly_budget")


class MemberError(Exception):
    """A change to a member or a group is invalid. `field` names the invalid field, if any."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(f"`{field}`: {message}" if field else message)
        self.message = message
        self.field = field

    def list_errors(self) -> "list[MemberError]":
        """Return one error for each invalid field."""
        return [self]


class MemberNotFound(MemberError):
    pass


class DuplicateName(MemberError):
    pass


class MemberEntry(msgspec.Struct, omit_defaults=True):
    # With its own limits only. `Member.apply_group_defaults` returns those that are enforced.
    member: Member
    digest: str
    # The key's creation time. Each rotation changes it, which invalidates the old key's uploads.
    added: float
    group_id: str = ""
    # For a member that signs in with OIDC: the id of its identity, and its latest address.
    identity: str = ""
    email: str = ""
    has_key: bool = True

    @property
    def session_subject(self) -> str:
        """What an OIDC session names. A readmitted person's earlier sessions do not match it."""
        return f"{self.identity}:{self.member.id}"

    def is_oidc_admin(self, oidc: OidcConfig | None) -> bool:
        return oidc is not None and self.email in oidc.admin_emails

    def get_effective_member(self, oidc: OidcConfig | None) -> Member:
        """Return the member with its group's defaults, and the rights that `oidc` grants it."""
        member = self.member.apply_group_defaults()
        return msgspec.structs.replace(member, admin=True) if self.is_oidc_admin(oidc) else member


_CODEC: Codec[list[MemberEntry]] = Codec(list[MemberEntry], list)


def hash_key(key: str) -> str:
    """Return the SHA-256 digest of `key`. Keys are 256 random bits, so a fast hash is safe."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class MemberRepository:
    def __init__(self, store: Store, author: Author | None = None) -> None:
        """Each change is logged under `author`."""
        self._record = MembersRecord(store)
        self._author = author
        self._last_records: object = None
        self._last_entries: list[MemberEntry] = []

    def list_entries(self) -> list[MemberEntry]:
        return _decode_entries(*self._record.read_with_groups())

    def list_effective_members(self) -> list[Member]:
        """Return the members with the defaults of their groups applied."""
        return [entry.member.apply_group_defaults() for entry in self.list_entries()]

    def repair_and_list(self) -> list[MemberEntry]:
        """Restore the entries that the store lost since the last call, and return all entries.

        While the records are unchanged, each call returns the same list object.
        """
        if (records := self._record.repair_and_read()) != self._last_records:
            self._last_entries, self._last_records = _decode_entries(*records), records
        return self._last_entries

    def find_by_id(self, member_id: str) -> MemberEntry | None:
        return next((entry for entry in self.list_entries() if entry.member.id == member_id), None)

    def get_member(self, name: str) -> Member:
        entries = self.list_entries()
        return entries[_get_index(entries, name)].member

    def check_new_name(self, name: str) -> None:
        """Raise the `MemberError` that `add_member` would raise for `name`."""
        _check_member_name(name)
        _check_name_is_unique(self.list_entries(), name)

    def add_member(self, member: Member, now: float) -> str:
        """Store `member` and return its new key, of which only the digest is stored."""
        key = generate_key()
        entry = MemberEntry(member, _build_stored_digest(member, key), now)
        self._record.update(lambda draft: append_entry(draft, entry), self._author)
        return key

    def update_member(self, name: str, /, **fields: object) -> Member:
        def update_entry(draft: Draft) -> Member:
            entry, raw = _get_entry(draft, name)
            old = msgspec.structs.asdict(entry.member)
            for field in ("id", "name", "metrics_only"):
                if fields.get(field, old[field]) != old[field]:
                    raise MemberError("It cannot be changed. Add another member.", field)
            member = _build_valid_member(old | fields)
            _set_member(draft, raw, member)
            if changed := diff_fields(serialize_member(entry.member), serialize_member(member)):
                draft.changes.append(Change("update", "member", member.name, changed))
            return member

        return self._record.update(update_entry, self._author)

    def rotate_key(self, name: str, now: float) -> str:
        """Replace the key of the member `name`, and return the new key."""
        key = generate_key()

        def update_entry(draft: Draft) -> None:
            old, raw = _get_entry(draft, name)
            added = max(now, math.nextafter(old.added, math.inf))
            raw |= {"digest": _build_stored_digest(old.member, key), "added": added}
            raw.pop("has_key", None)
            draft.changes.append(Change("rotate", "member", old.member.name))

        self._record.update(update_entry, self._author)
        return key

    def revoke_key(self, name: str) -> None:
        def remove_entry(draft: Draft) -> None:
            entry, raw = _get_entry(draft, name)
            draft.raw_entries.remove(raw)
            if entry.identity:
                draft.revoked_identities[entry.identity] = entry.email or entry.member.name
            draft.changes.append(Change("revoke", "member", entry.member.name))

        self._record.update(remove_entry, self._author)

    def list_revoked_emails(self) -> list[str]:
        return self._record.list_revoked_emails()

    def readmit_email(self, email: str) -> None:
        """Let the revoked person with the address `email` sign in again, as a new member."""

        def clear_revocation(draft: Draft) -> None:
            revoked = draft.revoked_identities
            ids = [key for key, each in revoked.items() if each and each == email.lower()]
            if not ids:
                raise MemberNotFound(f"No revoked person has the address {email[:128]!r}.")
            revoked |= dict.fromkeys(ids, "")
            draft.changes.append(Change("readmit", "member", email.lower()))

        self._record.update(clear_revocation, self._author)


def serialize_member(member: Member) -> dict[str, Any]:
    """Return the fields of `member` as the admin API and the change log show them."""
    return msgspec.structs.asdict(member) | {
        "expires": member.expires and format_utc_time(member.expires),
        "group": member.group and member.group.name,
    }


def list_draft_entries(draft: Draft) -> list[MemberEntry]:
    return _decode_entries(draft.stored_members, draft.groups)


def append_entry(draft: Draft, entry: MemberEntry) -> Member:
    """Validate the member of `entry`, add it to `draft`, and return it with its new id."""
    _check_member_name(entry.member.name)
    member = _build_valid_member(
        msgspec.structs.asdict(entry.member) | {"id": f"m-{secrets.token_hex(8)}"}
    )
    _check_name_is_unique(list_draft_entries(draft), member.name)
    draft.raw_entries.append(raw := msgspec.to_builtins(entry))
    _set_member(draft, raw, member)
    fields = diff_fields(serialize_member(Member(member.name)), serialize_member(member))
    draft.changes.append(Change("add", "member", member.name, fields))
    return member


def _set_member(draft: Draft, raw: dict[str, Any], member: Member) -> None:
    if member.group and ((group := draft.groups.get(member.group.id)) is None or group.removed):
        raise MemberError(f"The group '{member.group.name}' has been removed.", "group")
    raw["member"] |= msgspec.to_builtins(member)
    del raw["member"]["group"]
    raw["group_id"] = member.group_id


def _decode_entries(stored: bytes | None, groups: Mapping[str, Group]) -> list[MemberEntry]:
    entries = _CODEC.decode(stored)
    for entry in entries if groups else ():
        entry.member = msgspec.structs.replace(entry.member, group=groups.get(entry.group_id))
    return entries


def _get_entry(draft: Draft, name: str) -> tuple[MemberEntry, dict[str, Any]]:
    """Return the decoded entry of the member `name`, and the raw entry that an edit mutates."""
    entries = list_draft_entries(draft)
    index = _get_index(entries, name)
    return entries[index], draft.raw_entries[index]


def _build_stored_digest(member: Member, key: str) -> str:
    return (METRICS_ONLY_PREFIX if member.metrics_only else "") + hash_key(key)


def _build_valid_member(fields: dict[str, Any]) -> Member:
    """Validate `fields` as a `Member`: one invalid stored value would lock out every member."""
    if unknown := fields.keys() - Member.__struct_fields__:
        raise MemberError(f"A member has no field {min(unknown)!r}.")
    try:
        member = msgspec.convert(fields, Member)
    except msgspec.ValidationError as error:
        raise MemberError(f"A member's field has the wrong type. {error}.") from None
    for field in (*_LIMITS, "expires"):
        if (value := getattr(member, field)) is not None and not 0 < value < 10**19:
            raise MemberError("It must be above 0, and have fewer than 20 digits.", field)
    has_limits = member.batch or member.models or any(getattr(member, each) for each in _LIMITS)
    if member.metrics_only and (has_limits or member.service_tier or member.response_cache):
        raise MemberError("A metrics-only key calls no model, so it takes no limit but an expiry.")
    if member.metrics_only and (member.admin or member.group):
        raise MemberError("A metrics-only key cannot be an admin's, or belong to a group.")
    return member


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _get_index(entries: list[MemberEntry], name: str) -> int:
    if (index := _find_index(entries, name)) is None:
        raise MemberNotFound(f"There is no member {name[:MAX_NAME_LENGTH]!r}.")
    return index


def _find_index(entries: list[MemberEntry], name: str) -> int | None:
    """Match `name` with its spacing first: stored names may differ in nothing else."""
    for normalize in (normalize_name, lambda text: normalize_name(normalize_text(text))):
        names = [normalize(entry.member.name) for entry in entries]
        if normalize(name) in names:
            return names.index(normalize(name))
    return None


def _check_name_is_unique(entries: list[MemberEntry], name: str) -> None:
    if (index := _find_index(entries, name)) is not None:
        message = f"'{entries[index].member.name}' has a key already. To replace it, rotate it."
        raise DuplicateName(message, "name")


def _check_member_name(name: str) -> None:
    check_name(name)
    if normalize_name(name) == ADMIN.name:
        raise MemberError("That name belongs to the admin's own key. Choose another.", "name")


def check_name(name: str) -> None:
    """Raise `MemberError` unless `name` is valid for a member or a group."""
    if unprintable := next((each for each in name if not each.isprintable()), None):
        message = f"The name contains U+{ord(unprintable):04X}, which is not a printable character."
        raise MemberError(message, "name")
    if not 0 < len(name) <= MAX_NAME_LENGTH or name != name.strip():
        raise MemberError(
            f"A name has 1 to {MAX_NAME_LENGTH} printable characters, and no space at either end.",
            "name",
        )
    if name.startswith("/") or {".", ".."} & set(name.split("/")):
        raise MemberError("That name could not be part of a URL. Choose another.", "name")


class MemberLabels:
    def __init__(self, names_by_id: dict[str, str]) -> None:
        """`names_by_id` lists revoked members first, oldest first, and then current members."""
        self._names_by_id = names_by_id = {ADMIN.id: ADMIN.name} | names_by_id
        self._ids_by_name = {normalize_name(name): id_ for id_, name in names_by_id.items()}
        self._ids_by_label = {normalize_name(self.get_label(id_)): id_ for id_ in names_by_id}

    def get_label(self, member_id: str) -> str:
        name = self._names_by_id.get(member_id, member_id)
        if self._ids_by_name.get(normalize_name(name), member_id) == member_id:
            return name
        return f"{name} (revoked)" if member_id == name else f"{name} (revoked {member_id[-6:]})"

    def get_id(self, label: str) -> str:
        """Return the id whose label is `label`, ignoring case where the member is known."""
        return self._ids_by_label.get(normalize_name(label)) or label.removesuffix(" (revoked)")


def load_member_labels(store: Store) -> MemberLabels:
    return _decode_labels(*store.read([MEMBERS_KEY, HISTORY_KEY]))


@functools.lru_cache(2)
def _decode_labels(members: bytes | None, history: bytes | None) -> MemberLabels:
    return MemberLabels(decode_member_names(members, history))
