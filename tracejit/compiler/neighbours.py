"""Merges a CPU's gathers at fixed distances from one another: a filter's taps, a record's fields.

Such a neighbourhood has one bounds check, for both of its ends. Each lane's address then leaves its
vector once, and elements that are side by side load together. A packet in which some lane reaches
outside takes a slow loop instead, which treats each gather just as it would be treated alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from tracejit.compiler.places import Place
from tracejit.ir import graph as g
from tracejit.ir.dtypes import INT32, INT64
from tracejit.ir.kernel import CPU_ROW, VARYING, Role, Value
from tracejit.ir.sizes import THREADS

if TYPE_CHECKING:
    from tracejit.compiler.values import Values

_WIDEST = 2**28  # Elements from one end of a neighbourhood to the other.
_MOST_MEMBERS = 256
# With more loads, a loop stores them to memory, where most would have spilled anyway.
_MOST_UNROLLED = 8
_GAP = 32  # Elements that keep workers off each other's cache lines.


class Member(NamedTuple):
    """One gather of a neighbourhood."""

    row: int  # Its index, less the lowest in the neighbourhood.
    column: int
    position: int
    checker: int  # The term that reports its bad indices: itself, or the guard of its row.


class Neighbour(NamedTuple):
    """What a gather needs to load its whole neighbourhood, as the first that is computed does."""

    row: int  # As in its `Member`.
    needs: tuple[int, ...]  # The terms of its index and its mask, without any guard.
    members: tuple[Member, ...]  # In the order of memory.


def find(values: Values) -> dict[int, Neighbour]:
    """The gathers that belong to a neighbourhood, by position. A GPU has none."""
    terms, indices, nesting = values.terms, values.indices, values.nesting
    groups: defaultdict[Hashable, list[Member]] = defaultdict(list)
    for position, term in enumerate(() if values.b.target.gpu else terms):
        if term.op is not g.GATHER or not _can_join(values, position):
            continue
        source, index, mask = term.operands
        checker = mask if _is_guarded(values, position) else position
        factors, constant = indices.linear_form(index)
        half = 2 ** (terms[index].dtype.bits - 1)
        key = (
            (source, term.row_length, terms[index].dtype, factors),
            (indices.value_numbers[terms[checker].operands[2]], terms[checker].attribute.checked),
            nesting and nesting.homes[position],
        )
        row = (constant + half) % (2 * half) - half
        groups[key].append(Member(row, term.attribute.column, position, checker))
    found = {}
    for members in groups.values():
        for near in _parted(sorted(members), terms[members[0].position].row_length):
            if near[-1].row or near[-1].column - near[0].column >= CPU_ROW:
                for x in near:
                    needs = (terms[x.position].operands[1], terms[x.checker].operands[2])
                    found[x.position] = Neighbour(x.row, needs, near)
    return found


def _can_join(values: Values, position: int) -> bool:
    term, nesting = values.terms[position], values.nesting
    source, index = (values.terms[operand] for operand in term.operands[:2])
    if source.op is not g.BUFFER or source.single or source.dtype.size != INT32.size:
        return False
    if index.dtype.bits < INT32.bits or term.attribute.wraps or term.attribute.huge:
        return False
    if nesting and not (position in nesting.homes and term.operands[1] in nesting.varying):
        return False
    return values.indices.is_scattered(position)


def _is_guarded(values: Values, position: int) -> bool:
    """Whether a gather's mask is the check that the columns of a row share. See `Access.row`."""
    term, value_numbers = values.terms[position], values.indices.value_numbers
    guard = values.terms[term.operands[2]]
    return (
        term.row_length > 1
        and not term.attribute.checked
        and guard.op is g.GATHER
        and values.terms[guard.operands[0]].op is g.LITERAL
        and value_numbers[guard.operands[1]] == value_numbers[term.operands[1]]
    )


def _parted(members: list[Member], length: int) -> list[tuple[Member, ...]]:
    """Cuts sorted members into neighbourhoods of bounded size, whose rows each count from 0."""
    parts: list[list[Member]] = [[]]
    lowest = members[0].row
    for member in members:
        if len(parts[-1]) == _MOST_MEMBERS or (member.row - lowest) * length >= _WIDEST:
            parts.append([])
            lowest = member.row
        parts[-1].append(member._replace(row=member.row - lowest))
    return list(map(tuple, parts))


def _pieces(offsets: list[int], extent: int) -> list[tuple[int, int]]:
    """The length and the start of each load, within `extent`, that cover these rising offsets."""
    runs: list[list[int]] = []
    for offset in offsets:
        if not runs or offset >= runs[-1][0] + CPU_ROW:
            runs.append([offset, offset])
        runs[-1][1] = offset
    return sorted(
        # Four elements load faster than three.
        (CPU_ROW, min(first, extent - CPU_ROW))
        if last - first == 2 and extent >= CPU_ROW
        else (last - first + 1, first)
        for first, last in runs
    )


class NeighbourLoads:
    """The constructor emits a neighbourhood's loads for a packet. `read` gives a member's value."""

    def __init__(self, values: Values, near: Neighbour, place: Place) -> None:
        self._values, self._members, self.b = values, near.members, values.b
        b, term = values.b, values.terms[near.members[0].position]
        self._pointer, self._length = values.pointer(term.operands[0]), term.row_length
        self._index = b.splat(values.at(near.needs[0], place) - near.row).named("lowest")
        self._mask = values.at(near.needs[1], place)
        self._active = b.splat(self._mask & place.mask)
        self._size = values.size(term.operands[0]) // self._length
        offsets = {x.position: x.row * self._length + x.column for x in near.members}
        span = near.members[-1].row
        self._loads = _pieces(sorted({*offsets.values()}), (span + 1) * self._length)
        loaded = [start + n for length, start in self._loads for n in range(length)]
        self._count = len(loaded)
        # For each member, which of the loaded elements it is.
        self._slots = {position: loaded.index(offset) for position, offset in offsets.items()}
        room = b.maximum(self._size - span, 0)
        unsigned = self._index.bitcast(self._index.dtype.unsigned)
        beyond = self._active & (unsigned >= room.cast(unsigned.dtype))
        self._read = self._load((b.any(beyond) | room.eq(0)).named("near_edge"))

    def read(self, position: int) -> Value:
        return self.b.select(self._mask, self._read(self._slots[position]), 0)

    def _load(self, is_near_edge: Value) -> Callable[[int], Value]:
        """Emits the slow and the fast path. Gives a function from a slot to its loaded value."""
        b, dtype = self.b, self._pointer.dtype
        memory = self._workspace()

        def stored(slot: int) -> Value:
            return b.load_packet(memory, slot * b.lanes)

        def slowly() -> None:
            self._each_alone(memory)

        if len(self._loads) > _MOST_UNROLLED:
            b.branch(is_near_edge, "edge", slowly, lambda: self._in_loops(memory), rare=True)
            return stored
        blank = b.constant(0, dtype, VARYING)
        used = sorted({*self._slots.values()})
        found = {slot: b.variable("neighbour", blank) for slot in used}

        def through_memory() -> None:
            slowly()
            for slot, variable in found.items():
                variable.set(stored(slot))

        def directly() -> None:
            first = self._first()
            columns = [x for n, start in self._loads for x in self._piece(first, start, n)]
            for slot, variable in found.items():
                variable.set(columns[slot])

        b.branch(is_near_edge, "edge", through_memory, directly, rare=True)
        return {slot: variable.get() for slot, variable in found.items()}.__getitem__

    def _workspace(self) -> Value:
        """This worker's room for loaded values, which all unrolled neighbourhoods share."""
        b, dtype = self.b, self._pointer.dtype
        stride = max(self._count, _MOST_UNROLLED * CPU_ROW) * b.lanes + _GAP
        if len(self._loads) > _MOST_UNROLLED:
            everyone = b.scratch("neighbours", dtype, THREADS * stride)
        else:
            everyone = b.parameter(f"edges.{dtype}", dtype, Role.SCRATCH, THREADS * stride)
        return b.offset(everyone, b.worker * stride).named("near")

    def _first(self) -> Value:
        """The index of each lane's first element. Masked-off lanes read the start of the array."""
        row = self.b.select(self._active, self._index.cast(INT32), 0)
        return (row * self._length).named("first")

    def _piece(self, first: Value, start: Value | int, length: int) -> list[Value]:
        b = self.b
        pointer = b.offset(self._pointer, b.coerce(start, INT64)).named(self._pointer.name)
        if length == 1:
            return [b.gather(pointer, first, self._active)]
        return b.load_rows(pointer, first, length)

    def _in_loops(self, memory: Value) -> None:
        b, first, done = self.b, self._first(), 0
        for length, loads in groupby(self._loads, lambda load: load[0]):
            starts = [start for _, start in loads]
            slots = range(done, done + len(starts) * length)
            needed = {(slot - done) % length for slot in self._slots.values() if slot in slots}
            with b.range("neighbour", 0, len(starts)) as number:
                start = b.load(b.table("distances", starts, INT64), number)
                columns = self._piece(first, start, length)
                for column in sorted(needed):
                    slot = number * length + (done + column)
                    b.store_packet(memory, slot * b.lanes, columns[column])
            done = slots.stop

    def _each_alone(self, memory: Value) -> None:
        """The slow path: a loop that checks and gathers each member, and stores it to `memory`."""
        b, reports, members = self.b, self._values.reports, self._members
        is_checked = members[0].checker in reports.slots
        facts = [
            (x.row, x.column, self._slots[x.position], reports.slots.get(x.checker, 0))
            for x in members
        ]
        table = b.table("members", [number for row in facts for number in row], INT64)
        with b.range("member", 0, 4 * len(members), 4) as entry:
            row, column, slot, report = (b.load(table, entry + n) for n in range(4))
            index = self._index + row.cast(self._index.dtype)
            inside = index.bitcast(index.dtype.unsigned) < self._size.cast(index.dtype.unsigned)
            if is_checked:
                reports.add(report, index, self._active & ~inside)
            element = index.cast(INT32) * self._length + column.cast(INT32)
            found = b.gather(self._pointer, element, self._active & inside)
            b.store_packet(memory, slot * b.lanes, found)
