"""Recognises a call that is just like an earlier one, by straight-line code written for that one.

It repeats the readings of that call's `Snapshot`, and the tests of `Inputs`, with no key to build
or look up. A call that it does not recognise takes that longer way.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from tracejit._ops.writing import Writer
from tracejit._transforms.capture.inputs import Inputs
from tracejit._transforms.reflection.facets import MISSING, Chosen
from tracejit._transforms.reflection.reach import IDENTITY
from tracejit._transforms.reflection.snapshot import Snapshot, is_atom
from tracejit._transforms.reflection.trail import Reading
from tracejit.runtime.symints import SymInt

# From the roots after the function, the snapshot's objects and the inputs' arrays.
Guard = Callable[..., tuple[list[Any], list[Any]] | None]


class _Writer(Writer):
    """The value at position n of the snapshot is called `vn`."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return None")

    def unpack(self, start: int, count: int, source: str) -> None:
        positions = range(start, start + count)
        self.lines.append(f"({''.join(f'v{n}, ' for n in positions)}) = {source}")
        for position in positions:
            self._check(position)

    def _check(self, position: int) -> None:
        name, value = f"v{position}", self._snapshot.found[position]
        first = self._snapshot.positions.get(id(value), position)
        same_type = f"type({name}) is {self.constant(type(value))}"
        if is_atom(value) or type(value) is SymInt:
            self.require(same_type, f"{name} == {self.constant(value)}")
        else:
            self.require(same_type if first == position else f"{name} is v{first}")

    def repeat(self, reading: Reading) -> None:
        holder, facet, (token, values), position, start, is_fixed = reading
        name = self.constant(holder) if is_fixed else f"v{position}"
        if facet is IDENTITY:
            self.require(f"{name} is {self.constant(holder)}")
        elif isinstance(facet, Chosen):
            absent = self.constant(MISSING)
            items = "".join(f"{name}.get({self.constant(key)}, {absent}), " for key in token)
            self.unpack(start, len(values), f"({items})")
        elif type(holder) is FunctionType and facet.has_names and not values:
            self.require(f"not {name}.__dict__")
        elif position == 0 and type(holder) is FunctionType and _has_only_cells(reading):
            defaults = "not v0.__defaults__", "not v0.__kwdefaults__"
            self.require(f"v0.__code__ is {self.constant(holder.__code__)}", *defaults)
            self.unpack(start, len(values), self.constant(values))
        else:
            self.lines.append(f"token, values = {self.constant(facet.read)}({name})")
            self.require(f"token == {self.constant(token)}", f"len(values) == {len(values)}")
            self.unpack(start, len(values), "values")

    def differ(self, names: list[str]) -> None:
        if len(names) > 1:
            self.require(f"len({{{', '.join(f'id({x})' for x in names)}}}) == {len(names)}")


def _has_only_cells(reading: Reading) -> bool:
    """The frozen function is always the same object, and so has the same cells."""
    cells, values = reading.holder.__closure__ or (), reading.state[1]
    return len(cells) == len(values) and all(
        value is None or value is cell for cell, value in zip(cells, values, strict=True)
    )


def guard_for(count: int, snapshot: Snapshot, inputs: Inputs, opaque: set[int]) -> Guard:
    """For a snapshot of so many roots. If an input is tracked, it leaves the arrays untested."""
    writer = _Writer(snapshot)
    writer.require(f"len(roots) == {count - 1}")
    writer.lines.append(f"v0 = {writer.constant(snapshot.found[0])}")
    writer.unpack(1, count - 1, "roots")
    for reading in snapshot.readings:
        writer.repeat(reading)
    names = {key: f"v{position}" for key, position in snapshot.positions.items()}
    fixed = {id(x.holder) for x in snapshot.readings if x.facet is IDENTITY}
    writer.differ([name for key, name in names.items() if key not in fixed])
    objects, arrays = ", ".join(names.values()), list[str]()
    if inputs.entries:
        found = ", ".join(names[id(array)] for array in snapshot.arrays)
        writer.lines.append(f"return [{objects}], [{found}]")
        return writer.function("roots")
    for array, place in zip(snapshot.arrays, inputs.places, strict=True):
        name, node = names[id(array)], array._node
        if place < len(arrays):
            writer.require(f"{name}._node is n{place}")
            continue
        arrays.append(name)
        writer.lines.append(f"n{place} = {name}._node")
        same = [f"n{place}.op is {writer.constant(node.op)}", f"n{place}.entry is None"]
        same.append(f"n{place}.shape == {writer.constant(node.shape)}")
        data = ".failure is None" if place in opaque else f" == {writer.constant(node.data)}"
        writer.require(*same, f"n{place}.data{data}")
    writer.differ([f"n{place}" for place in range(len(arrays))])
    writer.lines.append(f"return [{objects}], [{', '.join(arrays)}]")
    return writer.function("roots")
