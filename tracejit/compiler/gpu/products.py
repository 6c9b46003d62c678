"""A GPU's register tiles for `compiler.products`.

Input vectors stay in registers, and are transposed through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tracejit.compiler.gpu.regions import GpuLocalMemory
from tracejit.compiler.gpu.tiling import WarpTiling
from tracejit.compiler.products import AddPacket, Products, Visit, Weights, tiles
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT32, DType, working_type
from tracejit.ir.kernel import Value

_HEIGHT = 4  # Outputs in a register tile.
_SHARED_ROWS = 16  # Of each warp's tile. A row has an element for each lane, and 16 bytes more.
_BLOCKS = 2  # Of columns, which each lane keeps in registers at once.


class GpuProducts(Products):
    def __init__(self, values: Values, tiling: WarpTiling) -> None:
        """Reserves shared memory at once, since a scatter's bins take whatever is left."""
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
        return GpuLocalMemory(self.b, f"{name}{self._vectors}", dtype, length)

    def visitor(self, inputs: Sequence[Value]) -> Visit:
        return lambda: [nullcontext(pair) for pair in enumerate(inputs)]

    def weight(self, weights: Weights, matrix: g.Matrix, start: Value, distance: int) -> Value:
        """Loads one weight, with 16 bytes of its row at once if the rows are aligned."""
        pointer, offset, _ = weights
        length = k.ROW_BYTES // pointer.dtype.size
        if offset is None or offset.number is None or (offset.number | matrix.columns) % length:
            return weights.at(start, distance)
        b, column = self.b, distance % length
        first = b.splat(offset + start) + (distance - column)
        return b.once((pointer, first), lambda: b.load_rows(pointer, first, length))[column]

    def _share(self, tile: Value, rows: Sequence[Value]) -> None:
        """Writes each value to one row of the warp's shared tile, a lane to each column."""
        b, stride = self.b, self._stride(tile.dtype)
        b.statement(k.WARP_BARRIER)  # Other lanes may still be reading the rows from before.
        for number, x in enumerate(rows):
            b.scatter(tile, b.lane_numbers() + number * stride, x, b.constant(True, BOOL))
        b.statement(k.WARP_BARRIER)

    def _row(self, tile: Value, number: Value) -> list[Value]:
        """Reads a row of the shared tile: one value for each lane that wrote to it."""
        b, length = self.b, k.ROW_BYTES // tile.dtype.size
        first = b.splat(number.cast(INT32) * self._stride(tile.dtype))
        return [
            x for at in range(0, b.lanes, length) for x in b.load_rows(tile, first + at, length)
        ]

    def _transposed(self, tile: Value, block: Sequence[Value]) -> list[Value]:
        """Gives lane n element n of every lane's `block`, or any values past its end."""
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
            blocks = {x: self._transposed(tile, right[x : x + b.lanes]) for x in starts}
            for scope in tiles(b, "rows", len(left), _SHARED_ROWS):
                with scope as rows:
                    add_rows(*rows, blocks)


def _dot(left: list[Value], right: list[Value]) -> Value:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = total.builder.apply(ops.MULADD, *pair, total)
    return total
