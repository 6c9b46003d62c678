"""A GPU's products of a network. Inputs stay in registers, and turn over in shared memory.

A matrix product in shared tiles.

A task has 64 by 64 elements of the result, and each of its lanes 4 by 4 in registers. It goes along
the inner axis 16 at a time: all lanes fill a tile of each factor, and then use all of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from tracejit.compiler.gpu.regions import Private
from tracejit.compiler.gpu.tiling import WarpTiling, thread_numbers
from tracejit.compiler.places import Place, coordinates
from tracejit.compiler.products import AddPacket, Products, Visit, Weights, tiles
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.terms import TILE_SIDE
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.builder import Variable
from tracejit.ir.dtypes import BOOL, INT32, INT64, DType, working_type
from tracejit.ir.kernel import VARYING, Kernel, Value
from tracejit.ir.sizes import EXTENTS, size_of

_HEIGHT = 4  # Outputs in a register tile.
_SHARED_ROWS = 16  # Of each warp's tile. A row has an element for each lane, and 16 bytes more.
_BLOCKS = 2  # Of columns, which each lane keeps in registers at once.


class GpuProducts(Products):
    def __init__(self, values: Values, tiling: WarpTiling) -> None:
        """It takes its shared memory now, since bins only take what is left."""
        super().__init__(values, tiling)
        self._vectors = 0
        terms, b = values.terms, self.b
        types = [working_type(terms[x.operands[3]].dtype) for x in terms if x.is_outer]
        if types:
            widest = max(types, key=lambda dtype: dtype.size)
            self._tiles = b.shared("tiles", widest, b.target.warps * self._room(widest))

    def _stride(self, dtype: DType) -> int:
        return self.b.lanes + k.ROW_BYTES // dtype.size

    def _room(self, dtype: DType) -> int:
        return _SHARED_ROWS * self._stride(dtype)

    def tile_height(self, dtype: DType) -> int:
        return _HEIGHT

    def vector(self, name: str, dtype: DType, length: int) -> LocalMemory:
        self._vectors += 1
        return Private(self.b, f"{name}{self._vectors}", dtype, length)

    def visitor(self, inputs: Sequence[Value]) -> Visit:
        return lambda: [nullcontext(pair) for pair in enumerate(inputs)]

    def weight(self, weights: Weights, matrix: g.Matrix, start: Value, distance: int) -> Value:
        """Where the rows are aligned, one load brings 16 bytes of them."""
        pointer, offset, _ = weights
        length = k.ROW_BYTES // pointer.dtype.size
        if offset is None or offset.number is None or (offset.number | matrix.columns) % length:
            return weights.at(start, distance)
        b, column = self.b, distance % length
        first = b.splat(offset + start) + (distance - column)
        return b.once((pointer, first), lambda: b.load_rows(pointer, first, length))[column]

    def _share(self, tile: Value, rows: Sequence[Value]) -> None:
        b, stride = self.b, self._stride(tile.dtype)
        b.statement(k.WARP_BARRIER)  # Other lanes may still be reading the rows from before.
        for number, x in enumerate(rows):
            b.scatter(tile, b.lane_numbers() + number * stride, x, b.constant(True, BOOL))
        b.statement(k.WARP_BARRIER)

    def _row(self, tile: Value, number: Value) -> list[Value]:
        """What each lane has shared in that row."""
        b, length = self.b, k.ROW_BYTES // tile.dtype.size
        first = b.splat(number.cast(INT32) * self._stride(tile.dtype))
        return [
            x for at in range(0, b.lanes, length) for x in b.load_rows(tile, first + at, length)
        ]

    def _turned(self, tile: Value, block: Sequence[Value]) -> list[Value]:
        """Lane n gets element n of every lane's block, or any values if there is none."""
        b, found = self.b, list[Value]()
        for start in range(0, len(block), _SHARED_ROWS):
            self._share(tile, rows := block[start : start + _SHARED_ROWS])
            own = self._row(tile, b.minimum(b.lane_numbers() & _SHARED_ROWS - 1, len(rows) - 1))
            is_own = b.lane_numbers() >= start
            found = [b.select(is_own, *x) for x in zip(own, found, strict=False)] or own
        return found

    def sum_outer(self, left: list[Value], right: list[Value], add: AddPacket) -> None:
        b, dtype, columns = self.b, left[0].dtype, len(right)
        home = b.offset(self._tiles, b.warp * self._room(self._tiles.dtype))
        tile, factors = b.retype(home, dtype), self.vector("factors", dtype, len(left))
        for number, x in enumerate(left):
            factors.store_row(number, x)

        def add_rows(first: Value, height: int, blocks: dict[int, list[Value]]) -> None:
            self._share(tile, [factors.load_row(first + down) for down in range(height)])
            for scope in tiles(b, "row", height, 1):
                with scope as (down, _):
                    row = self._row(tile, down)
                    for start, block in blocks.items():
                        inside = b.lane_numbers() < columns - start
                        add((first + down) * columns + start, inside, _dot(row, block))

        for column in range(0, columns, _BLOCKS * b.lanes):
            starts = range(column, columns, b.lanes)[:_BLOCKS]
            blocks = {x: self._turned(tile, right[x : x + b.lanes]) for x in starts}
            for scope in tiles(b, "rows", len(left), _SHARED_ROWS):
                with scope as rows:
                    add_rows(*rows, blocks)


def _dot(left: list[Value], right: list[Value]) -> Value:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = total.builder.apply(ops.MULADD, *pair, total)
    return total


_DEPTH, _OWN = 16, 4
_STRIDE = (
    TILE_SIDE + _OWN
)  # Of a shared tile. It keeps rows aligned, and spreads a column over banks.


class _Factor(NamedTuple):
    """A matrix, by its outer and its inner axis."""

    position: int
    tile: Value
    first: Value  # The index of this task's first element, at the start of the inner axis.
    outer_stride: Value
    inner_stride: Value
    room: Value  # What is left of the outer axis.
    runs_inwards: bool  # Neighbours in memory are along the inner axis.


def lower_matmul(values: Values) -> Kernel:
    return _Product(values).kernel()


class _Product:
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
        is_turned = term.op is g.VIEW and term.attribute.stride is None
        tile = self.b.shared(("left", "right")[slot], self._term.dtype, _DEPTH * _STRIDE)
        return _Factor(position, tile, first, *strides, room, is_turned == bool(slot))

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
