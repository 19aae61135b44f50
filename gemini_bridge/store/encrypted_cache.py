"""A size-limited cache in the store, whose entries only the holder of their secret can read."""

import hmac
import os
import zlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from gemini_bridge.store.base import RESPONSE_CACHE_PREFIX, Codec, Store, Values

# Each shard has an index and an equal part of the size limit, which keeps an index small.
_SHARD_COUNT = 16
# Each write rewrites an index, so its older entries move to pages, which are evicted whole.
_MAX_INDEX_ENTRIES, _PAGE_ENTRIES = 128, 32
_PAGE_PREFIX = "page:"
_NONCE_BYTES = 12
# An entry's key, its row in the index, and the store's own bookkeeping.
_ENTRY_OVERHEAD_BYTES = 512


class _IndexRow(Struct, array_like=True, gc=False):
    """An entry, or a page of entries with their total size and their latest expiry."""

    name: str
    size: int
    expires: float

    @property
    def key(self) -> str:
        return RESPONSE_CACHE_PREFIX + self.name

    @property
    def is_page(self) -> bool:
        return self.name.startswith(_PAGE_PREFIX)


# Oldest first.
_INDEX_CODEC: Codec[list[_IndexRow]] = Codec(list[_IndexRow], list, ignore_damage=True)


class EncryptedCache:
    """An entry's name and encryption key are derived from `secret`. Methods raise `StoreError`."""

    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store = store
        self._shard_bytes = max_bytes // _SHARD_COUNT

    def get(self, secret: bytes) -> bytes | None:
        if not (stored := self._store.read([RESPONSE_CACHE_PREFIX + _derive_name(secret)])[0]):
            return None
        try:
            nonce, ciphertext = stored[:_NONCE_BYTES], stored[_NONCE_BYTES:]
            return zlib.decompress(_derive_cipher(secret).decrypt(nonce, ciphertext, None))
        except (InvalidTag, ValueError):  # The entry is damaged.
            return None

    def put(self, secret: bytes, value: bytes, now: float, ttl_seconds: float) -> None:
        """Store `value` and evict the oldest entries of its shard, unless it cannot fit."""
        nonce = os.urandom(_NONCE_BYTES)
        stored = nonce + _derive_cipher(secret).encrypt(nonce, zlib.compress(value, 1), None)
        row = _IndexRow(
            _derive_name(secret), len(stored) + _ENTRY_OVERHEAD_BYTES, now + ttl_seconds
        )
        if row.size <= self._shard_bytes and self._store.has_spare_memory(row.size):
            self._reserve_space(row, now)
            self._store.update([row.key], lambda _: [stored], ttl_seconds)

    def delete(self, secret: bytes) -> None:
        """Delete the entry. Its row stays in the index until it expires or is replaced."""
        self._store.update([RESPONSE_CACHE_PREFIX + _derive_name(secret)], lambda _: [None])

    def _reserve_space(self, row: _IndexRow, now: float) -> None:
        """Add `row` to its index, and delete the evicted entries in the same transaction."""
        index_key = f"{RESPONSE_CACHE_PREFIX}index:{int(row.name, 16) % _SHARD_COUNT}"
        page_name = _PAGE_PREFIX + os.urandom(16).hex()
        keys: list[str] = []
        required_keys = [index_key]

        def update_index(values: Values) -> Values:
            nonlocal required_keys
            old_rows, stored = _INDEX_CODEC.decode(values[0]), dict(zip(keys, values, strict=True))
            rows = [each for each in old_rows if each.expires > now and each.name != row.name]
            excess = sum(each.size for each in rows) + row.size - self._shard_bytes
            # The store deletes an expired entry by itself, but not a page.
            deleted = [each for each in old_rows if each.expires <= now and each.is_page]
            while excess > 0:
                deleted.append(evicted := rows.pop(0))
                excess -= evicted.size
                page_rows = _INDEX_CODEC.decode(stored.get(evicted.key)) if evicted.is_page else ()
                deleted += [each for each in page_rows if each.expires > now]
            changes: dict[str, bytes | None] = {each.key: None for each in deleted}
            changes |= _move_rows_to_page(rows, page_name)
            required_keys = [index_key, *changes]
            if required_keys != keys:
                return values
            return [_INDEX_CODEC.encode([*rows, row]), *changes.values()]

        while keys != required_keys:  # The evicted keys depend on the stored index and pages.
            self._store.update(keys := required_keys, update_index)


def _move_rows_to_page(rows: list[_IndexRow], page_name: str) -> dict[str, bytes]:
    """If `rows` has too many entries, replace the oldest with a page, and return its record."""
    if len(rows) < _MAX_INDEX_ENTRIES or rows[-_MAX_INDEX_ENTRIES].is_page:
        return {}
    start = next(index for index, each in enumerate(rows) if not each.is_page)
    moved = rows[start : start + _PAGE_ENTRIES]
    size, expires = sum(each.size for each in moved), max(each.expires for each in moved)
    rows[start : start + _PAGE_ENTRIES] = [page := _IndexRow(page_name, size, expires)]
    return {page.key: _INDEX_CODEC.encode(moved)}


def _derive_name(secret: bytes) -> str:
    return hmac.digest(secret, b"name", "sha256")[:16].hex()


def _derive_cipher(secret: bytes) -> AESGCM:
    return AESGCM(hmac.digest(secret, b"key", "sha256"))
