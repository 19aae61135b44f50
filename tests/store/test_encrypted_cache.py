"""The response cache's store keeps its size limit, and its cost per write, when it is full."""

import random

from gemini_bridge.store.encrypted_cache import EncryptedCache
from gemini_bridge.store.memory import MemoryStore

MAX_BYTES = 2 * 2**20
TTL_SECONDS = 3600


def test_a_full_cache_of_small_entries_evicts_the_oldest_and_leaves_no_record_behind():
    store, rng = MemoryStore(), random.Random(0)
    cache, secrets = EncryptedCache(store, MAX_BYTES), [rng.randbytes(32) for _ in range(7000)]
    for secret in secrets:
        cache.put(secret, secret[:4], 0, TTL_SECONDS)

    is_stored = [cache.get(secret) == secret[:4] for secret in secrets]
    assert all(is_stored[-2500:]) and not any(is_stored[:2500])
    records = store.scan_prefix("response:")
    # An entry counts as 552 bytes. Without pages, each index would have 237 rows of 45 bytes.
    assert 0.85 * MAX_BYTES < 552 * sum(is_stored) <= MAX_BYTES
    assert len(records) < 1.03 * sum(is_stored)
    assert max(map(len, records.values())) < 7000

    for secret in secrets[:200]:
        cache.put(secret, b"new", TTL_SECONDS, TTL_SECONDS)
    assert not store.scan_prefix("response:page:")
    assert {cache.get(secret) for secret in secrets[:200]} == {b"new"}
