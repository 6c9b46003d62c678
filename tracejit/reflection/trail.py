"""What a walk has read, and how it came to each value."""

from __future__ import annotations

from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

from tracejit.reflection.facets import CELL, Facet, Place, State


class Reading(NamedTuple):
    """One facet of one object."""

    holder: Any
    facet: Facet
    state: State
    position: int  # Of the holder, among the values that were `found`. -1 for a class or a module.
    start: int  # The position of the first of its values.
    is_fixed: bool  # The holder is the same in any walk whose other readings are equal.


class Trail:
    def __init__(self, roots: Sequence[Any]) -> None:
        self.found: list[Any] = list(roots)  # Every value, as often as it was met.
        self.readings: list[Reading] = []
        self.codes: set[int] = set()  # The identities of the code objects that were read.
        self._origins: list[Reading | None] = [None] * len(roots)

    def origin_at(self, position: int) -> Reading | None:
        """The reading that found a value. A root has none."""
        return self._origins[position] if position >= 0 else None

    def name_at(self, position: int) -> Any:
        """That of the variable or the attribute in which a value was found, or else None."""
        origin = self.origin_at(position)
        if origin is None:
            return None
        holder, facet, state, outer, start, _ = origin
        if type(holder) is CellType:
            return self.name_at(outer)
        if type(holder) is FunctionType and not facet.has_names:
            names = holder.__code__.co_freevars
            is_variable = position - start < len(names) and id(holder.__code__) in self.codes
            return names[position - start] if is_variable else None
        keys = facet.keys(state) if facet.has_names else None
        return None if keys is None else keys[position - start]

    def path_at(self, position: int) -> str:
        """How the user might write a value. It starts from a variable, or else from a type."""
        path = ""
        while (origin := self.origin_at(position)) is not None:
            holder, facet, state, outer, start, _ = origin
            name = self.name_at(position)
            if name is not None and (facet.is_item or not facet.has_names):
                return name + path
            keys = facet.keys(state) if name is not None or facet.is_item else None
            if keys is not None and position - start < len(keys):
                path = _spelled(keys[position - start], facet.is_item) + path
            elif isinstance(holder, tuple) and self.name_at(outer) is not None:
                path = f"[{position - start}]{path}"
            elif not facet.is_watched:
                break
            if outer < 0:
                return getattr(holder, "__name__", "") + path
            position = outer
        return type(self.found[position]).__name__ + path

    def path_of(self, reading: Reading, place: Place) -> str:
        if reading.facet is CELL:
            return str(self.name_at(reading.position))
        if reading.position >= 0:
            return self.path_at(reading.position) + _spelled(place.key, place.is_item)
        owner = getattr(reading.holder, "__name__", None)
        return place.key if owner is None else f"{owner}.{place.key}"


def _spelled(key: Any, is_item: bool) -> str:
    return f"[{key!r}]" if is_item else f".{key}"
