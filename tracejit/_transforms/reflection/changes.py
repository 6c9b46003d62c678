"""Detects what has changed since a `Snapshot`, attributes each change, and undoes changes.

Other threads may change the same objects meanwhile. A change is only attributed to the traced code
if the bytecode of that code has a store that could have made it. Start at `Baseline`.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import NamedTuple

import numpy as np

from tracejit._ops.flat.trees import field_names
from tracejit._transforms.reflection.accessors import (
    CELL,
    EVERY_ATTRIBUTE,
    MISSING,
    Place,
    State,
    is_same,
)
from tracejit._transforms.reflection.bytecode import (
    ANY_MEMBER,
    ANY_STORE,
    IN_PLACE,
    ITEM_STORE,
    Receiver,
)
from tracejit._transforms.reflection.libraries import DELEGATES
from tracejit._transforms.reflection.snapshot import Reading, Snapshot, is_atom

_CONTAINERS = (list, dict, set, deque, np.ndarray)


class Change(NamedTuple):
    """One accessor of one object, whose state has gone from `old` to `new`."""

    reading: Reading
    old: State
    new: State

    def places(self) -> list[tuple[Place, object, object]] | None:
        """Each place that differs, with its old and new value. None for a change of the whole."""
        holder, accessor = self.reading[:2]
        before, after = accessor.keys(self.old), accessor.keys(self.new)
        if before is None or after is None or (type(before) is range and before != after):
            return None
        old = dict(zip(before, self.old[1], strict=False))
        new = dict(zip(after, self.new[1], strict=False))
        rows = [(key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new]
        store = accessor.store(holder)
        found = [(Place(store, key, accessor.is_item), x, y) for key, x, y in rows if x is not y]
        return found or None

    def undo(self) -> None:
        accessor = self.reading.accessor
        accessor.write(self.reading.holder, accessor.entries(self.new, self.old))


class Baseline:
    """A copy of the mutable state in a snapshot. Make it at once, before any other code runs."""

    def __init__(
        self,
        snapshot: Snapshot,
        is_foreign: Callable[[object, object], bool] = lambda old, new: False,
    ) -> None:
        """`is_foreign(old, new)` says whether a place's values show a write by another thread."""
        self._snapshot, self._is_foreign = snapshot, is_foreign
        self._saved = [
            (x, x.accessor.save(x.holder, x.state))
            for x in snapshot.readings
            if x.accessor.is_watched
            and (type(x.holder) is not np.ndarray or self._may_change_items(x, True))
        ]

    def changes(self) -> list[Change]:
        """All that differs now, whoever has changed it."""
        found = []
        for reading, old in self._saved:
            holder, accessor = reading[:2]
            if not is_same(old, new := accessor.save(holder, accessor.read(holder))):
                found.append(Change(reading, old, new))
        return found

    def covers(self, store: object) -> bool:
        """Whether any place in the object `store` is compared."""
        return any(x.accessor.store(x.holder) is store for x, _ in self._saved)

    def restore(self) -> None:
        """Undoes what the snapshot's code has changed."""
        for change in self.changes():
            if self.may_have_made(change):
                change.undo()
                continue
            for place, old, new in change.places() or ():
                if self.may_assign(change.reading, place, old, new):
                    place.set(old)

    def may_have_made(self, change: Change) -> bool:
        """Whether the snapshot's code could have made the whole change, and not another thread."""
        if (places := change.places()) is None:
            return self._may_change_items(change.reading, is_whole=True)
        return all(self.may_assign(change.reading, *each) for each in places)

    def may_assign(self, reading: Reading, place: Place, old: object, new: object) -> bool:
        """Whether the snapshot's code could have changed `place` from `old` to `new`."""
        may_delegate = not self._snapshot.policy.usage.names.isdisjoint(DELEGATES)
        return self._has_store(reading, place) and (may_delegate or not self._is_foreign(old, new))

    def _has_store(self, reading: Reading, place: Place) -> bool:
        """Whether any of the code has an instruction that could write to `place`."""
        usage, (holder, accessor) = self._snapshot.policy.usage, reading[:2]
        if accessor is not CELL and not accessor.has_names:
            return self._may_change_items(reading, is_whole=False)
        name = self._snapshot.name_at(reading.position) if accessor is CELL else place.key
        if name is None or accessor is EVERY_ATTRIBUTE or ANY_STORE in usage.names:
            return True
        if _is_cached_property(type(holder), name) or name in (field_names(type(holder)) or ()):
            return True
        if accessor is CELL or place.is_item or isinstance(holder, type):
            return name in usage.stores
        return any(self._may_be(holder, x, set()) for x in usage.stores.get(name, ()))

    def _may_change_items(self, reading: Reading, is_whole: bool) -> bool:
        """Whether any of the code, or a library, could mutate the container that was read."""
        snapshot, kind = self._snapshot, type(reading.holder)
        names = snapshot.policy.usage.names
        if reading.holder is sys.modules:
            return False
        if kind not in _CONTAINERS or not names.isdisjoint((ITEM_STORE, ANY_STORE, ANY_MEMBER)):
            return True
        if IN_PLACE in names and is_whole and kind is not dict:
            return True
        return snapshot.is_shown_to_library(reading.position)

    @functools.cached_property
    def _by_name(self) -> dict[Hashable, list[int]]:
        """Positions in the snapshot: of values by their names, and of functions by code id."""
        positions = defaultdict(list)
        for position, value in enumerate(self._snapshot.found):
            positions[self._snapshot.name_at(position)].append(position)
            if type(value) is FunctionType:
                positions[id(value.__code__)].append(position)
        return positions

    def _may_be(self, holder: object, receiver: Receiver, seen: set[Receiver]) -> bool:
        """Whether `holder` could be the `x` of a store `x.name = ...`, where `x` is `receiver`.

        This tells apart threads that run the same method on different objects.
        """
        snapshot, usage = self._snapshot, self._snapshot.policy.usage
        if receiver in seen:
            return False
        seen.add(receiver)
        if receiver is None or receiver in usage.stores or usage.is_reflective:
            return True
        if "__getattr__" in self._by_name or "__getattribute__" in self._by_name:
            return True
        for position in self._by_name.get(receiver) or [-1]:
            if (origin := snapshot.origin_at(position)) is None:
                return True
            value, owner, name = snapshot.found[position], origin.holder, snapshot.name_at(position)
            if isinstance(receiver, str):
                is_possible = value is holder or isinstance(owner, type) or isinstance(value, type)
            elif type(owner) is MethodType:
                is_possible = owner.__self__ is holder
            elif isinstance(owner, type) and name in usage.loads and not _is_override(owner, name):
                is_possible = any(self._may_be(holder, x, seen) for x in usage.loads[name])
            else:
                is_possible = True
            if is_possible:
                return True
        return False

    def is_memo(self, reading: Reading, place: Place, value: object) -> bool:
        """Whether `place` is a cache that code fills when empty, and not a mere "visited" flag."""
        usage = self._snapshot.policy.usage
        name = place.key if reading.accessor.has_names else self._snapshot.name_at(reading.position)
        is_declared = not place.is_item and _is_cached_property(type(reading.holder), name)
        is_used = any(name in x for x in (usage.passed, usage.opened, usage.indexed))
        if is_atom(value) and not is_used and not is_declared:
            return False
        return (is_declared or name in usage.tested) and name not in usage.overwritten


def _is_override(kind: type, name: str) -> bool:
    """Whether a method is special or inherited, so that unanalysed code may call it."""
    return name.startswith("__") or any(name in vars(base) for base in kind.__mro__[1:])


def _is_cached_property(kind: type, name: str) -> bool:
    return any(isinstance(vars(x).get(name), functools.cached_property) for x in kind.__mro__)
