"""A GPU's `MATMUL`: a matrix product in tiles of shared memory.

A task has 64 by 64 elements of the result, and each of its lanes 4 by 4 in registers. It goes along
the inner axis 16 at a time: all lanes fill a tile of each factor, and then use all of it.
"""

from __future__ import annotations

from typing import NamedTuple

from tracejit.compiler.gpu.tiling import thread_numbers
from tracejit.compiler.places import Place, coordinates
from tracejit.compiler.terms import TILE_SIDE
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.builder import Variable
from tracejit.ir.dtypes import BOOL, INT32, INT64
from tracejit.ir.kernel import VARYING, Kernel, Value
from tracejit.ir.sizes import EXTENTS, size_of

_DEPTH, _OWN = 16, 4  # A tile's length along the inner axis, and the side of a lane's part.
# The row stride of a shared tile. The padding keeps rows aligned, and spreads a column over banks.
_STRIDE = TILE_SIDE + _OWN


class _Factor(NamedTuple):
    """One operand of the product. Its *inner* axis is the one that is summed over."""

    position: int
    tile: Value
    first: Value  # The index of this task's first element, at the start of the inner axis.
    outer_stride: Value
    inner_stride: Value
    room: Value  # What is left of the outer axis.
    runs_inwards: bool  # Neighbours in memory are along the inner axis.


def lower_matmul(values: Values) -> Kernel:
    return _MatmulLowering(values).kernel()


class _MatmulLowering:
    def __init__(self, values: Values) -> None:
        self.b, self._values, (self._position,) = values.b, values, values.fusion.outputs
        self._term = values.terms[self._position]
        self._counter = INT64 if self._term.attribute.huge else INT32

    def kernel(self) -> Kernel:
        b, values = self.b, self._values
        height, depth, width, parts = (size_of(self._position, EXTENTS + n) for n in range(4))
        counts = [parts, height.ceil_div(TILE_SIDE), width.ceil_div(TILE_SIDE)]
        matrices = size_of(self._position) // (height * width)
        with b.stage("main", matrices * counts[1] * counts[2]):
            values.hoist_broadcasts()
            batch, part, top, left = coordinates(b.task.cast(self._counter), counts)
            sizes = zip(g.Product._fields, (height, depth, width, parts), strict=True)
            rows, length, columns, count = (b.size(*x).cast(self._counter) for x in sizes)
            top, left, one = top * TILE_SIDE, left * TILE_SIDE, b.constant(1, self._counter)
            factors = [
                self._factor(0, (batch * rows + top) * length, (length, one), rows - top),
                self._factor(1, batch * length * columns + left, (one, columns), columns - left),
            ]
            share = b.size("share", depth.ceil_div(parts)).cast(self._counter)
            sums = self._sums(factors, part * share, b.minimum(part * share + share, length))
            first = ((batch * count + part) * rows + top) * columns + left
            self._store(sums, first, columns, factors)
            values.forget_broadcasts()
        return b.finish(1)

    def _factor(
        self, slot: int, first: Value, strides: tuple[Value, Value], room: Value
    ) -> _Factor:
        position = self._term.operands[slot]
        term = self._values.terms[position]
        is_transposed = term.op is g.VIEW and term.attribute.stride is None
        tile = self.b.shared(("left", "right")[slot], self._term.dtype, _DEPTH * _STRIDE)
        return _Factor(position, tile, first, *strides, room, is_transposed == bool(slot))

    def _own_corner(self) -> tuple[Value, Value]:
        """This lane's first row and column."""
        thread = thread_numbers(self.b)
        return (thread >> 4) * _OWN, (thread & 15) * _OWN

    def _load(self, factor: _Factor, start: Value, stop: Value) -> list[tuple[Value, Value]]:
        """This lane's part of a tile: where each element goes, and its value, or zero."""
        b, thread, found = self.b, thread_numbers(self.b), []
        for number in range(_OWN):
            if factor.runs_inwards:
                outer, inner = (thread >> 4) + 16 * number, thread & 15
            else:
                outer, inner = (thread & 15) + 16 * number, thread >> 4
            along, across = start + inner.cast(self._counter), outer.cast(self._counter)
            index = factor.first + across * factor.outer_stride + along * factor.inner_stride
            place = Place(index, ((across < factor.room) & (along < stop)).named("inside"))
            x = self._values.at(factor.position, place)
            is_zeroed = self._values.terms[factor.position].op is g.BUFFER and x.kind is VARYING
            found.append((inner * _STRIDE + outer, x if is_zeroed else b.select(place.mask, x, 0)))
        return found

    def _row(self, tile: Value, first: Value) -> list[Value]:
        length = k.ROW_BYTES // tile.dtype.size
        starts = range(0, _OWN, length)
        return [x for at in starts for x in self.b.load_rows(tile, first.cast(INT64) + at, length)]

    def _sums(self, factors: list[_Factor], start: Value, stop: Value) -> list[list[Variable]]:
        b, dtype = self.b, self._term.dtype
        zero, op = b.constant(0, dtype, VARYING), ops.MULADD if dtype.is_float else ops.FMA
        sums = [[b.variable("sum", zero) for _ in range(_OWN)] for _ in range(_OWN)]
        corner = [x.cast(INT64) for x in self._own_corner()]
        with b.range("depth", start.cast(INT64), stop.cast(INT64), _DEPTH) as first:
            loaded = [self._load(x, first.cast(self._counter), stop) for x in factors]
            for factor, elements in zip(factors, loaded, strict=True):
                for place, x in elements:
                    b.scatter(factor.tile, place, x, b.constant(True, BOOL))
            b.statement(k.BARRIER)
            for step in range(_DEPTH):
                down, across = (
                    self._row(x.tile, own + step * _STRIDE)
                    for x, own in zip(factors, corner, strict=True)
                )
                for row, x in zip(sums, down, strict=True):
                    for total, y in zip(row, across, strict=True):
                        total.set(b.apply(op, x, y, total.get()))
            b.statement(k.BARRIER)
        return sums

    def _store(
        self, sums: list[list[Variable]], first: Value, columns: Value, factors: list[_Factor]
    ) -> None:
        top, left = (x.cast(self._counter) for x in self._own_corner())
        output = self._values.pointer(self._position)
        for down, row in enumerate(sums):
            for across, total in enumerate(row):
                inside = (top + down < factors[0].room) & (left + across < factors[1].room)
                index = first + (top + down) * columns + left + across
                self.b.scatter(output, index, total.get(), inside)
