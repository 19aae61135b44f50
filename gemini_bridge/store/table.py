"""Typed records under one key prefix, with an optional secondary index."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from gemini_bridge.store.base import Codec, Store, Values

T = TypeVar("T")


class Table(Generic[T]):
    """Methods raise `StoreError`. `index` returns a record's indexed value, or `None` for none."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        kind: type[T],
        index: Callable[[T], str | None] = lambda _: None,
    ) -> None:
        self._store = store
        self._prefix = prefix
        self._index = index
        self._codec: Codec[T | None] = Codec(kind, lambda: None)

    def get(self, name: str) -> T | None:
        return self.get_many([name])[0]

    def get_many(self, names: Sequence[str]) -> list[T | None]:
        with self._translate_errors():
            values = self._store.read([self._prefix + name for name in names]) if names else ()
            return [self._codec.decode(value) for value in values]

    def items(self) -> list[tuple[str, T]]:
        """Return the name and record of each record."""
        with self._translate_errors():
            return [
                (key.removeprefix(self._prefix), record)
                for key, value in self._store.scan_prefix(self._prefix).items()
                if (record := self._codec.decode(value))
            ]

    def find_by_index(self, value: str, start: str = "") -> list[tuple[str, T]]:
        """Read only the `items` indexed under `value` whose names begin with `start`."""
        prefix = f"index:{self._prefix}{value}:"
        with self._translate_errors():
            names = [key.removeprefix(prefix) for key in self._store.scan_prefix(prefix + start)]
        pairs = zip(names, self.get_many(names), strict=True)
        return [(name, each) for name, each in pairs if each and self._index(each) == value]

    def update(
        self, name: str, change: Callable[[T | None], T | None], ttl_seconds: float | None = None
    ) -> T | None:
        """Replace a record and its index entry as `Store.update` does. Returns the old record."""
        old: T | None = None
        keys: list[str] = []
        required_keys = [self._prefix + name]

        def update_values(values: Values) -> Values:
            nonlocal old, required_keys
            old = self._codec.decode(values[0])
            old_keys = self._get_index_keys(name, old)
            new_keys = self._get_index_keys(name, new := change(old))
            required_keys = list(dict.fromkeys(keys + old_keys + new_keys))
            if required_keys != keys:
                return values
            if new is None:
                return [None] * len(keys)
            # A checksum changes with the record, so the index entry gets the same TTL.
            checksum = b"%d" % zlib.crc32(value := self._codec.encode(new))
            return [value, *(checksum if key in new_keys else None for key in keys[1:])]

        with self._translate_errors():
            while keys != required_keys:  # The index keys depend on the stored record.
                self._store.update(keys := required_keys, update_values, ttl_seconds)
        return old

    def put(self, name: str, record: T, ttl_seconds: float) -> None:
        self.update(name, lambda _: record, ttl_seconds)

    def pop(self, name: str) -> T | None:
        return self.update(name, lambda _: None)

    def _get_index_keys(self, name: str, record: T | None) -> list[str]:
        value = None if record is None else self._index(record)
        return [] if value is None else [f"index:{self._prefix}{value}:{name}"]

    def _translate_errors(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
