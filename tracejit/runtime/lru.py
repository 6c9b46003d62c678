"""A cache of bounded weight."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class _Entry(Generic[T]):
    __slots__ = ("used", "value", "weight")

    def __init__(self, value: T, weight: int, used: int) -> None:
        self.value = value
        self.weight = weight
        self.used = used


class LruCache(Generic[T]):
    """A hit hashes its key once, which matters for keys with thousands of elements."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._weight = self._clock = 0

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.used = self._clock
        return entry.value

    def add(self, key: Hashable, value: T, weight: int) -> T:
        if (replaced := self._entries.pop(key, None)) is not None:
            self._weight -= replaced.weight
        if self._weight + weight > self._capacity:
            for old, entry in sorted(self._entries.items(), key=lambda item: item[1].used):
                if self._weight + weight <= self._capacity // 2:
                    break
                self._weight -= entry.weight
                del self._entries[old]
        self._clock += 1
        self._weight += weight
        self._entries[key] = _Entry(value, weight, self._clock)
        return value
