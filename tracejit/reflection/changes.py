"""What has changed since a snapshot, who can have changed it, and how to undo that."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from tracejit.arrays.base import Shaped
from tracejit.arrays.trees import field_names
from tracejit.reflection.bytecode import ANY_STORE
from tracejit.reflection.facets import CELL, EVERY_ATTRIBUTE, MISSING, Place, State, is_same
from tracejit.reflection.snapshot import Snapshot
from tracejit.reflection.trail import Reading


class Change(NamedTuple):
    reading: Reading
    old: State
    new: State

    def places(self) -> list[tuple[Place, Any, Any]] | None:
        """Each that differs, with its old and new values. None if it has changed as a whole."""
        holder, facet = self.reading[:2]
        before, after = facet.keys(self.old), facet.keys(self.new)
        if before is None or after is None or (type(before) is range and before != after):
            return None
        old = dict(zip(before, self.old[1], strict=False))
        new = dict(zip(after, self.new[1], strict=False))
        rows = [(key, old.get(key, MISSING), new.get(key, MISSING)) for key in old | new]
        store = facet.store(holder)
        found = [(Place(store, key, facet.is_item), x, y) for key, x, y in rows if x is not y]
        return found or None

    def undo(self) -> None:
        facet = self.reading.facet
        facet.write(self.reading.holder, facet.entries(self.new, self.old))


class Baseline:
    """A copy of all that can change in a snapshot. No code may run between the two."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._saved = [
            (x, x.facet.save(x.holder, x.state)) for x in snapshot.readings if x.facet.is_watched
        ]

    def changes(self) -> list[Change]:
        found = []
        for reading, old in self._saved:
            holder, facet = reading[:2]
            if not is_same(old, new := facet.save(holder, facet.read(holder))):
                found.append(Change(reading, old, new))
        return found

    def covers(self, store: Any) -> bool:
        """Whether it has places in this object."""
        return any(x.facet.store(x.holder) is store for x, _ in self._saved)

    def restore(self) -> None:
        """Undoes what the snapshot's code has changed."""
        for change in self.changes():
            if self.may_have_made(change):
                change.undo()
                continue
            for place, old, _ in change.places() or ():
                if self.may_assign(change.reading, place):
                    place.set(old)

    def may_have_made(self, change: Change) -> bool:
        return all(self.may_assign(change.reading, place) for place, *_ in change.places() or ())

    def may_assign(self, reading: Reading, place: Place) -> bool:
        """Whether any of the snapshot's code could. If not, it was another thread that did."""
        usage, (holder, facet) = self._snapshot.reach.usage, reading[:2]
        name = self._snapshot.name_at(reading.position) if facet is CELL else place.key
        if holder is sys.modules:
            return False
        if name is None or not (facet is CELL or facet.has_names) or facet is EVERY_ATTRIBUTE:
            return True
        if name in usage.stores or ANY_STORE in usage.names or isinstance(holder, Shaped):
            return True
        return _is_cached_property(type(holder), name) or name in (field_names(type(holder)) or ())

    def is_memo(self, reading: Reading, place: Place) -> bool:
        """Whether code only ever stores to it after finding it empty."""
        usage = self._snapshot.reach.usage
        name = place.key if reading.facet.has_names else self._snapshot.name_at(reading.position)
        if name in usage.memos and name not in usage.overwrites:
            return True
        return not place.is_item and _is_cached_property(type(reading.holder), name)


def _is_cached_property(kind: type, name: Any) -> bool:
    return any(isinstance(vars(x).get(name), functools.cached_property) for x in kind.__mro__)
