"""The rules of gathers, views, rolls, interleaving and scatters.

A region's scatter target may be written at many sites, and at each many times. So the derivative of
a target is a `Writes` object that is shown each write: in program order in forward mode, and in the
opposite one in reverse mode. A scatter outside a region is one write.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase, iota, record, wrap
from tracejit._ops.flat.convert import argument, cast
from tracejit._ops.flat.create import empty, view
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.writes import scatter_exch
from tracejit._ops.nd import folds
from tracejit._ops.nd.strided import Strided, interleave
from tracejit._transforms.autodiff.accumulator import Accumulator, Indexing, claim
from tracejit._transforms.autodiff.factors import (
    Derivative,
    Factor,
    at_least,
    at_most,
    result,
    saved,
    times,
    total,
)
from tracejit._transforms.autodiff.folds import group_partials
from tracejit._transforms.autodiff.matvec import pull_outer, push_outer
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.control.tapes import NeedsValues
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64, working_type
from tracejit.ir.reductions import ReduceMode


def _source(entry: TapeEntry) -> TapeEntry:
    source = entry.sources[0]
    assert source is not None
    return source


def _gather_forward(entry: TapeEntry, tangents: list[FlatBase | None]) -> FlatBase:
    source = at_full_size(tangents[0], _source(entry).shape)
    return Indexing(entry.data, *entry.saved[1:]).read(source, *entry.data.row)


def _gather_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    accumulator.add_at(
        _source(entry), Indexing(entry.data, *entry.saved[1:]), cotangent, entry.data.row
    )


def _view_forward(entry: TapeEntry, tangents: list[FlatBase]) -> FlatBase:
    (tangent,) = tangents
    if tangent._size == 1:
        return tangent
    return record(entry.cls, g.VIEW, entry.shape, (tangent._node,), entry.data)


def _view_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    """Broadcast axes are summed. What is left is turned back if it can be, or else scattered."""
    source, (size,), (offset, strides, extents) = _source(entry), entry.shape, entry.data
    if not size:
        return
    values, are_distinct = at_full_size(cotangent, entry.shape), False
    if size % prod(extents) == 0:
        shape = (size // prod(extents), *extents)
        kept = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
        if len(kept) < sum(extent > 1 for extent in shape):
            values = at_least(working_type(entry.dtype), values)
        x = folds.reduce(Strided(values, shape), ops.ADD, set(range(len(shape))) - set(kept))
        x, places = _in_memory_order(x, [strides[axis] for axis in kept], offset, source)
        if places.is_whole:
            return accumulator.add(source, x.flat())
        values, index, are_distinct = x.flat(), places.positions().flat(), _are_distinct(places)
    else:
        counter = entry.family[INT64]
        every = iota(counter, source.shape[0])
        index = record(counter, g.VIEW, entry.shape, (every._node,), entry.data)
    indexing = Indexing(
        g.Access("view", None, 0, index.shape), index._node, entry.family[BOOL](True)._node
    )
    mode = ReduceMode.NoConflicts if are_distinct else ReduceMode.Auto
    return accumulator.add_at(source, indexing, values, mode=mode)


def _in_memory_order(
    x: Strided, strides: list[int], offset: int, source: TapeEntry
) -> tuple[Strided, Strided]:
    """The values, and their places in the source, both turned so that those places rise."""
    own, start = list(x.strides), x.offset
    for axis, extent in enumerate(x.shape):
        if strides[axis] < 0:
            offset, start = offset + strides[axis] * (extent - 1), start + own[axis] * (extent - 1)
            strides[axis], own[axis] = -strides[axis], -own[axis]
    places = Strided(empty(source.cls, source.shape), x.shape, tuple(strides), offset)
    order = places.memory_order()
    return Strided(x.base, x.shape, tuple(own), start).permute(order), places.permute(order)


def _are_distinct(places: Strided) -> bool:
    reach = 0
    for extent, stride in zip(places.shape[::-1], places.strides[::-1], strict=True):
        if stride <= reach:
            return False
        reach += (extent - 1) * stride
    return True


def _rolled(values: FlatBase, entry: TapeEntry, rotation: g.Rotation) -> FlatBase:
    if values._size == 1:
        return values
    return record(type(values), g.ROLL, entry.shape, (values._node,), rotation)


def _roll_forward(entry: TapeEntry, tangents: list[FlatBase]) -> FlatBase:
    return _rolled(tangents[0], entry, entry.data)


def _roll_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    extents, shifts = entry.data
    back = tuple([(extent - shift) % extent for extent, shift in zip(extents, shifts, strict=True)])
    accumulator.add(_source(entry), _rolled(cotangent, entry, g.Rotation(extents, back)))


def _interleave_forward(entry: TapeEntry, tangents: list[Derivative]) -> FlatBase:
    real, imag = (entry.cls(0) if x is None else x for x in tangents)
    return interleave(real, imag, entry.shape[0] // 2)


def _interleave_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    half = entry.shape[0] // 2
    for start, source in enumerate(entry.sources):
        if source in accumulator.wanted:
            accumulator.add(
                source, cotangent if cotangent._size == 1 else view(cotangent, start, 2, half)
            )


RULES[g.GATHER] = Rules(_gather_forward, _gather_backward, takes_wide=True)
RULES[g.VIEW] = Rules(_view_forward, _view_backward, takes_wide=True)
RULES[g.ROLL] = Rules(_roll_forward, _roll_backward, takes_wide=True)
RULES[g.INTERLEAVE] = Rules(_interleave_forward, _interleave_backward, takes_wide=True)


Visitor = Callable[[Indexing, Sequence[FlatBase]], None]


class Writes:
    """The derivative of a scatter target.

    Call `start_forward`, `push` for each write, and `end_forward`; or the like with `pull`.
    """

    is_ordered = False  # Whether `pull` minds the order.

    def __init__(self, cls: Any, shape: g.Shape, old: Any, new: Any) -> None:
        """The contents before and after are only there if the operation needs them."""
        self._cls, self._shape, self._old, self._new = cls, shape, old, new

    def _own(self, values: Derivative) -> FlatBase:
        """A full array that may be scattered to."""
        values = at_full_size(self._cls(0) if values is None else values, self._shape)
        return wrap(type(values), values._node)

    def tally(self) -> Visitor | None:
        """A function to show every write to before anything else, if one is needed."""
        return None

    def start_forward(self, tangent: FlatBase | None) -> None:
        self._derivative = self._own(tangent)

    def push(
        self, indexing: Indexing, row: Sequence[FlatBase], tangents: Sequence[Derivative]
    ) -> None:
        """Takes the tangents of one write's row of values into the target's."""
        raise NotImplementedError

    def end_forward(self) -> FlatBase:
        return self._derivative

    def start_backward(self, cotangent: FlatBase) -> None:
        self._derivative = self._own(cotangent)

    def pull(self, indexing: Indexing, row: Sequence[FlatBase]) -> list[FlatBase]:
        """The cotangents of one write's row of values."""
        raise NotImplementedError

    def end_backward(self) -> FlatBase:
        """The cotangent of the old contents."""
        return self._derivative


class _Distinct(Writes):
    """Plain writes, of which no two have one index."""

    def push(
        self, indexing: Indexing, row: Sequence[FlatBase], tangents: Sequence[Derivative]
    ) -> None:
        indexing.write(None, self._derivative, tangents, indexing.access.mode)

    def pull(self, indexing: Indexing, row: Sequence[FlatBase]) -> list[FlatBase]:
        self._written = indexing, len(row)
        return indexing.read_row(self._derivative, len(row))

    def end_backward(self) -> FlatBase:
        indexing, length = self._written
        indexing.write(None, self._derivative, [None] * length, indexing.access.mode)
        return self._derivative


class _Racing(Writes):
    """A region's plain writes. Of those whose value is there in the end, the last has won."""

    is_ordered = True

    def _survivors(
        self, indexing: Indexing, row: Sequence[FlatBase]
    ) -> list[tuple[FlatBase, FlatBase]]:
        """For each column, the indices of its elements, and the lanes that may have won."""
        family, found = self._cls._family, indexing.read_row(self._new, len(row))
        index = cast(family[INT64], wrap(family[indexing.indices.dtype], indexing.indices))
        if indexing.access.wraps:
            rows = argument(family[INT64], self._shape[0] // len(row))
            index = select(index < 0, index + rows, index)
        mask = wrap(family[BOOL], indexing.mask)
        return [
            (index * len(row) + column, mask & ((x == y) | ((x != x) & (y != y))))
            for column, (x, y) in enumerate(zip(row, found, strict=True))
        ]

    def push(
        self, indexing: Indexing, row: Sequence[FlatBase], tangents: Sequence[Derivative]
    ) -> None:
        access = replace(indexing.access, wraps=False)
        for (index, mask), tangent in zip(self._survivors(indexing, row), tangents, strict=True):
            Indexing(access, index._node, mask._node).write(None, self._derivative, [tangent])

    def pull(self, indexing: Indexing, row: Sequence[FlatBase]) -> list[FlatBase]:
        scope = scopes.symbolic_scope()
        assert scope is not None
        if tracking.is_on():
            raise NeedsValues("it is a second derivative of a plain scatter in a body")
        claim(scope, self._derivative)
        return [
            scatter_exch(self._derivative, 0, index, mask)
            for index, mask in self._survivors(indexing, row)
        ]


class _Combining(Writes):
    """Scatter-reductions. Each element's group is its old value and all that is written to it."""

    def __init__(self, op: ops.Op, *args: Any) -> None:
        super().__init__(*args)
        self._partials = group_partials(op, self._cls._dtype)
        # Tangents that are shared out afterwards must not be lost in their sum.
        self._summed_in = self._cls if op is ops.ADD else self._cls._family[FLOAT64]
        self._tallies = [(op, self._own(x)) for op, x in self._partials.tallies(*args[-2:])]

    def _members(
        self, indexing: Indexing, row: Sequence[FlatBase], method: Callable[..., Any]
    ) -> list[Any]:
        """What a method of the partials gives, as a row for each of its items."""
        needs = self._partials.needs_result
        results = indexing.read_row(self._new, len(row)) if needs else [None] * len(row)
        return list(zip(*map(method, row, results), strict=True))

    def tally(self) -> Visitor | None:
        def visit(indexing: Indexing, row: Sequence[FlatBase]) -> None:
            found = self._members(indexing, row, self._partials.tallies)
            for (op, target), values in zip(self._tallies, found, strict=True):
                indexing.write(op, target, [value for _, value in values])

        return visit if self._tallies else None

    def _common(self, is_forward: bool) -> Sequence[Factor]:
        return self._partials.common([values for _, values in self._tallies], is_forward)

    def start_forward(self, tangent: FlatBase | None) -> None:
        cls, factors = self._summed_in, self._partials.own(self._old, self._new, True)
        tangent = at_least(cls._dtype, tangent)
        self._parts = [self._own(cls(0) if tangent is None else times(tangent, x)) for x in factors]

    def push(
        self,
        indexing: Indexing,
        row: Sequence[FlatBase],
        tangents: Sequence[Derivative],
    ) -> None:
        if indexing.access.outer:
            push_outer(indexing, self._parts[0], row, tangents)
        elif any(tangent is not None for tangent in tangents):
            factors = self._members(indexing, row, partial(self._partials.own, is_forward=True))
            for part, own in zip(self._parts, factors, strict=True):
                indexing.write(ops.ADD, part, list(map(times, tangents, own)), indexing.access.mode)

    def end_forward(self) -> FlatBase:
        return at_most(self._cls._dtype, total(map(times, self._parts, self._common(True))))

    def start_backward(self, cotangent: FlatBase) -> None:
        self._parts = [times(cotangent, common) for common in self._common(False)]
        self._whole = [at_full_size(part, self._shape) for part in self._parts]

    def pull(self, indexing: Indexing, row: Sequence[FlatBase]) -> list[FlatBase]:
        if indexing.access.outer:
            return pull_outer(indexing, self._whole[0], row)
        factors = self._members(indexing, row, partial(self._partials.own, is_forward=False))
        terms = [
            map(times, indexing.read_row(part, len(row)), own)
            for part, own in zip(self._whole, factors, strict=True)
        ]
        return list(map(total, zip(*terms, strict=True)))

    def end_backward(self) -> FlatBase:
        return total(map(times, self._parts, self._partials.own(self._old, self._new, False)))


def region_writes(
    combine: ops.Op | None,
    cls: type[FlatBase],
    shape: g.Shape,
    old: FlatBase | None,
    new: FlatBase | None,
) -> Writes:
    if combine is None:
        return _Racing(cls, shape, old, new)
    return _Combining(combine, cls, shape, old, new)


def _scatter(entry: TapeEntry) -> tuple[Writes, Indexing, list[FlatBase]]:
    old, _, _, *row = saved(entry)
    indexing, contents = Indexing(entry.data, *entry.saved[1:3]), (entry.cls, entry.shape, old)
    if entry.data.combine is None:
        return _Distinct(*contents, None), indexing, row
    writes = _Combining(entry.data.combine, *contents, result(entry))
    if (visit := writes.tally()) is not None:
        visit(indexing, row)
    return writes, indexing, row


def _scatter_forward(entry: TapeEntry, tangents: list[FlatBase | None]) -> FlatBase:
    writes, indexing, row = _scatter(entry)
    writes.start_forward(tangents[0])
    writes.push(indexing, row, tangents[3:])
    return writes.end_forward()


def _scatter_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    writes, indexing, row = _scatter(entry)
    writes.start_backward(cotangent)
    for source, value in zip(entry.sources[3:], writes.pull(indexing, row), strict=True):
        accumulator.add(source, value, entry.data.lanes)
    if entry.sources[0] in accumulator.wanted:
        accumulator.add(entry.sources[0], writes.end_backward())


RULES[g.SCATTER] = Rules(_scatter_forward, _scatter_backward, takes_wide=True)
