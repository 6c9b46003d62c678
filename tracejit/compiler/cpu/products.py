"""A CPU's register tiles for `compiler.products`. Vectors are kept in a workspace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tracejit.compiler.cpu.memory import workspace
from tracejit.compiler.cpu.regions import CpuLocalMemory
from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.lanes import transposed
from tracejit.compiler.products import AddPacket, Products, Visit, tiles
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, DType
from tracejit.ir.kernel import VARYING, Value

_TALLEST = 8  # Rows of an outer product's tile. That many sums keep two multipliers busy.


class CpuProducts(Products):
    tiling: ChunkTiling

    def tile_height(self, dtype: DType) -> int:
        return self.b.target.registers // 2 * FLOAT32.size // dtype.size

    def vector(self, name: str, dtype: DType, length: int) -> LocalMemory:
        return CpuLocalMemory(self.b, self.tiling, name, dtype, length)

    def _stored(self, name: str, packets: Sequence[Value]) -> Value:
        b = self.b
        memory = workspace(b, self.tiling, name, packets[0].dtype, len(packets) * b.lanes)
        for number, packet in enumerate(packets):
            b.store_packet(memory, number * b.lanes, packet)
        return memory

    def visitor(self, inputs: Sequence[Value]) -> Visit:
        memory = self._stored("inputs", inputs)
        return lambda: [self._each(memory, len(inputs))]

    @contextmanager
    def _each(self, memory: Value, count: int) -> Iterator[tuple[Value, Value]]:
        with self.b.range("input", 0, count) as number:
            yield number, self.b.load_packet(memory, number * self.b.lanes)

    def _transposed(self, vector: list[Value]) -> Value:
        """Stores a vector in transposed squares, whose packet n has elements of lane n."""
        b, zero = self.b, self.b.constant(0, vector[0].dtype, VARYING)
        padded = vector + [zero] * (-len(vector) % b.lanes)
        memory = self._stored("turned", padded)
        with b.range("square", 0, len(padded), b.lanes) as first:
            square, starts = b.offset(memory, first * b.lanes), range(0, b.lanes**2, b.lanes)
            packets = transposed([b.load_packet(square, start) for start in starts])
            for start, packet in zip(starts, packets, strict=True):
                b.store_packet(square, start, packet)
        return memory

    def sum_outer(self, left: list[Value], right: list[Value], add: AddPacket) -> None:
        b, dtype, columns = self.b, left[0].dtype, len(right)
        factors, by_lane = self._stored("factors", left), self._transposed(right)
        room = self.tile_height(dtype)
        packets = min(-(-columns // b.lanes), max(room // 4, 1))

        def add_tile(row: Value, height: int, column: Value, width: int) -> None:
            starts = range(0, width, b.lanes)
            corner = b.offset(factors, row * b.lanes), b.offset(by_lane, column * b.lanes)
            for down, sums in enumerate(self._tile(*corner, height, len(starts))):
                for start, total in zip(starts, sums, strict=True):
                    inside = b.lane_numbers() < width - start
                    add(row * columns + column + (down * columns + start), inside, total)

        for strip in tiles(b, "columns", columns, packets * b.lanes):
            with strip as (column, width):
                height = min(room // -(-width // b.lanes), _TALLEST)
                for tile in tiles(b, "rows", len(left), height):
                    with tile as rows:
                        add_tile(*rows, column, width)

    def _tile(self, factors: Value, by_lane: Value, height: int, packets: int) -> list[list[Value]]:
        """The sums over all lanes for a tile of `height` rows and so many `packets` of columns."""
        b, zero = self.b, self.b.constant(0, factors.dtype, VARYING)
        totals = [[b.variable("total", zero) for _ in range(packets)] for _ in range(height)]
        with b.range("lane", 0, b.lanes) as lane:
            own, lefts = b.offset(by_lane, lane * b.lanes), b.offset(factors, lane)
            rights = [b.load_packet(own, number * b.lanes**2) for number in range(packets)]
            for down, row in enumerate(totals):
                factor = b.load(lefts, down * b.lanes)
                for total, x in zip(row, rights, strict=True):
                    total.set(b.apply(ops.MULADD, factor, x, total.get()))
        return [[total.get() for total in row] for row in totals]
