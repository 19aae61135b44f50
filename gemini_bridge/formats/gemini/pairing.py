"""Match tool results to their function calls."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
# A call's or a result's id and its tool's name. A result may lack either.
Label = tuple[str | None, str | None]

# The matching strategies, from the most to the least reliable.
_KEYS: tuple[Callable[[Label], object], ...] = (
    lambda label: all(label) and label,
    lambda label: label[0],
    lambda label: label[1],
)
_BY_ORDER = -1

# The user turn inserted where a history would otherwise start or end with a model turn.
CONTINUE = "Continue."


class OpenCalls(Generic[T]):
    """One turn's unanswered calls, of type `T`. Indexes are built only for out-of-order results."""

    __slots__ = ("_calls", "_indexes", "_labels")

    def __init__(self, labels: Sequence[Label], calls: Sequence[T]) -> None:
        self._labels = labels
        # An answered call is `None`.
        self._calls: list[T | None] = list(calls)
        self._indexes: dict[int, dict[object, deque[int]]] = {}

    def match_results(self, results: Sequence[Label]) -> list[T | None]:
        """Remove and return the call for each of `results`, with `None` for an unmatched result."""
        calls: list[T | None] = [None] * len(results)
        if results == self._labels and not self._indexes:
            calls, self._calls = self._calls, calls
            return calls
        for strategy, key in enumerate(_KEYS):
            for position, result in enumerate(results):
                if calls[position] is None and (key_value := key(result)):
                    calls[position] = self._pop_call(strategy, key_value)
        for position, result in enumerate(results):
            if not any(result):
                calls[position] = self._pop_call(_BY_ORDER, True)
        return calls

    def _pop_call(self, strategy: int, key_value: object) -> T | None:
        if strategy not in self._indexes:
            index = self._indexes[strategy] = {}
            for position, label in enumerate(self._labels):
                key = strategy == _BY_ORDER or _KEYS[strategy](label)
                index.setdefault(key, deque()).append(position)
        queue = self._indexes[strategy].get(key_value)
        while queue:
            if (call := self._calls[position := queue.popleft()]) is not None:
                self._calls[position] = None
                return call
        return None
