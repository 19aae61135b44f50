"""People who sign in with OIDC: who may enter, and which member each one is."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from gemini_bridge.config import Settings
from gemini_bridge.config.oidc import OidcConfig
from gemini_bridge.core.clock import Clock
from gemini_bridge.core.errors import ApiError, ConfigError
from gemini_bridge.core.member import Group, Member
from gemini_bridge.store import Store
from gemini_bridge.team.members.admin_key import generate_key
from gemini_bridge.team.members.change_log import Author, Change
from gemini_bridge.team.members.groups import append_group, check_group_name, find_group
from gemini_bridge.team.members.repository import (
    IDENTITY_PREFIX,
    MAX_NAME_LENGTH,
    MemberEntry,
    MemberError,
    MemberRepository,
    append_entry,
    hash_key,
    list_draft_entries,
    normalize_name,
)
from gemini_bridge.team.members.storage import Draft, MembersRecord

GOOGLE_ISSUER = "https://accounts.google.com"


class Identity(NamedTuple):
    # A digest of the issuer and its permanent id for the person, since an address can change.
    id: str
    email: str


def check_oidc_settings(settings: Settings, config: OidcConfig) -> None:
    """Raise `ConfigError` if no one who signs in could be stored as a member."""
    if settings.platform and not settings.redis_url:
        raise ConfigError(
            f"Sign-in with OIDC requires REDIS_URL. {settings.platform.disk_warning}."
        )
    try:
        check_group_name(config.group)
    except MemberError as error:
        raise ConfigError(f"BRIDGE_OIDC_GROUP is {config.group!r}. {error.message}") from None


def read_identity(claims: Mapping[str, Any], config: OidcConfig) -> Identity:
    """Return the identity in a validated ID token's `claims`. Raise a 403 if it may not enter."""
    issuer, subject, email = config.issuer.rstrip("/"), claims["sub"], claims.get("email")
    is_verified = _is_true(claims.get("email_verified"))
    if claims.get("tid") and claims.get("oid"):
        # Entra has no `email_verified`, and its `email` is free text unless `xms_edov` is true.
        subject = f"{claims['tid']}:{claims['oid']}"
        if "email_verified" not in claims:
            is_verified = True
            if not (email and _is_true(claims.get("xms_edov"))):
                email = claims.get("preferred_username")
    if not (email and isinstance(email, str)):
        raise ApiError(403, "The provider sent no verified email address for this account.")
    if not is_verified:
        raise ApiError(403, f"The provider has not verified the address {email[:128]!r}.")
    if not config.allows_email(email):
        raise ApiError(
            403, f"The domain of {email[:128]!r} may not sign in. Use your work account."
        )
    # A personal Google account can have a company's address, but has no `hd` claim.
    needs_hosted_domain = issuer == GOOGLE_ISSUER or "hd" in claims
    if needs_hosted_domain and str(claims.get("hd")).lower() not in config.domains:
        raise ApiError(
            403,
            f"The account {email!r} is not managed by your organisation. Use your work account.",
        )
    return Identity(IDENTITY_PREFIX + hash_key(f"{issuer} {subject}"), email.lower())


def admit_identity(store: Store, clock: Clock, identity: Identity, group_name: str) -> MemberEntry:
    """Return the entry of `identity`, which is added to the group `group_name` if it is new.

    Raise a 403 if the identity, or another with the same address, has been revoked.
    """

    # A sign-in that changes nothing needs no transaction, which would rewrite every member.
    matches = [
        entry
        for entry in MemberRepository(store).list_entries()
        if entry.identity == identity.id or entry.email == identity.email
    ]
    if [(entry.identity, entry.email) for entry in matches] == [identity]:
        return matches[0]

    def find_or_add_entry(draft: Draft) -> MemberEntry:
        entries = list_draft_entries(draft)
        own = next((entry for entry in entries if entry.identity == identity.id), None)
        revoked = draft.revoked_identities
        if not own and (revoked.get(identity.id) or identity.email in revoked.values()):
            raise ApiError(
                403, f"The access of {identity.email} was revoked. Ask an admin to readmit you."
            )
        for entry, raw in zip(entries, draft.raw_entries, strict=True):
            # An address has one holder, because `BRIDGE_OIDC_ADMINS` grants rights by address.
            if (entry is own) != (entry.email == identity.email):
                raw["email"] = identity.email if entry is own else ""
                fields = {"email": (entry.email or None, raw["email"] or None)}
                draft.changes.append(Change("update", "member", entry.member.name, fields))
        if own:
            return own
        group = find_group(draft.groups, group_name) or append_group(draft, Group(group_name))
        member = Member(_choose_name(identity.email, entries), group=group)
        # The key is discarded, so the digest matches nothing until the person creates a key.
        own = MemberEntry(member, hash_key(generate_key()), clock.now(), has_key=False)
        own.identity, own.email = identity
        own.member = append_entry(draft, own)
        return own

    author = Author(identity.email, clock, is_self_service=True)
    return MembersRecord(store).update(find_or_add_entry, author)


def _choose_name(email: str, entries: list[MemberEntry]) -> str:
    """Return `email` as a member's name, with a number appended if another member has that name."""
    taken = {normalize_name(entry.member.name) for entry in entries}
    suffixes = itertools.chain([""], (f" ({number})" for number in itertools.count(2)))
    names = (
        email.replace("/", "_")[: MAX_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes
    )
    return next(name for name in names if name not in taken)


def _is_true(claim: object) -> bool:
    """Some providers encode booleans as strings."""
    return str(claim).lower() in ("true", "1")
