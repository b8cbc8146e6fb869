"""A store for values that are costly to compute, such as an index of the items."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar, cast

Value = TypeVar("Value")

_MAX_VARIANTS = 4  # Each variant may hold an index of the items.


class Cache:
    """Values by key. Two threads may compute the same value, and one of the results then stays."""

    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which is called only the first time that this cache sees `key`."""
        if key not in self._values:
            self._values[key] = compute()
        return cast(Value, self._values[key])

    def variant(self, setting: float) -> "Cache":
        """Return the cache for one value of a continuous setting. For 0, that is this cache.

        Only the most recently used variants are kept.
        """
        if not setting:
            return self
        return self.get("variants", lambda: lru_cache(_MAX_VARIANTS)(lambda _: Cache()))(setting)
