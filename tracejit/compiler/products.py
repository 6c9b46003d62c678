"""The matrix products of a neural network's layer, inside a flat kernel. Start at `Products`.

`matvec` multiplies a matrix with each lane's vector: it broadcasts weights to the lanes, for a
register tile of outputs at a time. `add_outer` accumulates the matrix's gradient. That sums over
the lanes, so it first transposes one vector: each lane then has a column of the matrix, and the
packet makes one update for each element. Both are loops, whose code grows with the sides of the
matrix and not with its area. Float16 is multiplied and summed as float32.
"""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from tracejit.compiler.places import Place
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.compiler.terms import Term, operands_first
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.builder import Builder, Variable
from tracejit.ir.dtypes import FLOAT16, INT64, DType, working_type
from tracejit.ir.kernel import UNIFORM, VARYING, Value
from tracejit.ir.sizes import size_of

_MOST_UNROLLED = 64  # A matrix with up to so many weights gets no loops.

Tile = AbstractContextManager[tuple[Value, int]]  # Yields its start and its length.
# Takes a start, a mask and a packet, and adds the lanes to consecutive elements of a target.
AddPacket = Callable[[Value, Value, Value], None]
# Gives contexts that together cover a vector, as a loop or unrolled. Each yields an element's
# number and its value.
Visit = Callable[[], list[AbstractContextManager[tuple[Value | int, Value]]]]


@contextmanager
def _looped(b: Builder, name: str, count: int, size: int) -> Iterator[tuple[Value, int]]:
    with b.range(name, 0, count, size) as start:
        yield start, size


def tiles(b: Builder, name: str, count: int, size: int) -> list[Tile]:
    """The tiles of `range(count)`: a loop over whole ones, then the rest.

    Each gives its start and its length to the code that is built inside it.
    """
    whole = count - count % size

    def single(start: int, stop: int) -> list[Tile]:
        return [nullcontext((b.constant(start, INT64), stop - start))] if stop > start else []

    first = [_looped(b, name, whole, size)] if whole > size else single(0, whole)
    return [*first, *single(whole, count)]


class Weights(NamedTuple):
    """A matrix or a bias: in memory from an `offset` on, or else one value for all elements."""

    source: Value
    offset: Value | None
    mask: Value  # The lanes with an offset, if it varies.

    def at(self, start: Value, distance: int) -> Value:
        """Loads the element at `start + distance`."""
        if self.offset is None:
            return self.source
        b = self.source.builder
        if self.offset.kind is VARYING:
            return b.gather(self.source, self.offset + start + distance, self.mask)
        return b.load(b.offset(self.source, self.offset + start), distance)


class Results(NamedTuple):
    """A `MATVEC`'s results. Each is loaded where it is needed, so that few wait in registers."""

    load: Callable[[int], Value]
    dtype: DType
    is_uniform: bool

    def get(self, slot: int) -> Value:
        value = self.load(slot)
        return (value.builder.extract(value, 0) if self.is_uniform else value).cast(self.dtype)


class Products(ABC):
    """Emits a fusion's products. A subclass says how vectors are kept and transposed."""

    def __init__(self, values: Values, tiling: Tiling) -> None:
        self.b, self.values, self.tiling = values.b, values, tiling
        self._tables: dict[int, Value] = {}

    @abstractmethod
    def tile_height(self, dtype: DType) -> int:
        """How many outputs a register tile accumulates at once."""

    @abstractmethod
    def vector(self, name: str, dtype: DType, length: int) -> LocalMemory:
        """New memory, with so many elements for each lane."""

    @abstractmethod
    def visitor(self, inputs: Sequence[Value]) -> Visit:
        """Prepares each lane's input vector to be read many times, once for each tile."""

    @abstractmethod
    def sum_outer(self, left: list[Value], right: list[Value], add: AddPacket) -> None:
        """Sums the lanes' outer products, and calls `add` with each packet of the flat matrix."""

    def weight(self, weights: Weights, matrix: g.Matrix, start: Value, distance: int) -> Value:
        """Loads one weight. A subclass may load its neighbours with it."""
        return weights.at(start, distance)

    def before(self) -> None:
        """Adds a stage for each matrix that is not in memory in the type that it is needed in."""
        terms = self.values.terms
        sources = [x for term in terms if term.op is g.MATVEC for x in term.operands[:2]]
        for source in dict.fromkeys(sources):
            if terms[source].op is g.BUFFER and terms[source].dtype is not FLOAT16:
                self._tables[source] = self.values.pointer(source)
            elif terms[source].op not in g.SCALARS:
                self._tabulate(source)

    def _tabulate(self, source: int) -> None:
        values, dtype = self.values, working_type(self.values.terms[source].dtype)
        table = self._tables[source] = self.b.scratch("weights", dtype, size_of(source))

        def fill(place: Place) -> None:
            values.hoist_broadcasts(operands_first(values.terms, [source]))
            place.store(table, values.at(source, place))
            values.forget_broadcasts()

        self.tiling.sweep(self.b, "weights", size_of(source), dtype, fill)

    def _weights(self, term: Term, which: int, place: Place) -> Weights:
        source, offset = term.operands[which], place.known[term.operands[2 + which]]
        if source in self._tables:
            return Weights(self._tables[source], offset, place.mask)
        return Weights(self.values.scalar(source).cast(working_type(term.dtype)), None, place.mask)

    def matvec(self, position: int, place: Place) -> Results:
        """Emits a `MATVEC`. Each result is one chain of multiply-adds, which starts at its bias."""
        b, term = self.b, self.values.terms[position]
        matrix: g.Matrix = term.attribute
        dtype, zero = working_type(term.dtype), b.constant(0, INT64)
        weights, bias = (self._weights(term, which, place) for which in (0, 1))
        inputs = [place.known[x].cast(dtype) for x in term.operands[4:]]
        is_uniform = all(place.known[x].kind is UNIFORM for x in term.operands[2:])
        down, across = (1, matrix.columns) if matrix.is_transposed else (matrix.columns, 1)
        if matrix.rows * matrix.columns <= _MOST_UNROLLED:

            def unrolled(slot: int) -> Value:
                total = bias.at(zero, slot)
                for number, x in enumerate(inputs):
                    weight = self.weight(weights, matrix, zero, slot * down + number * across)
                    total = b.apply(ops.MULADD, weight, x, total)
                return total

            return Results(unrolled, term.dtype, is_uniform)
        b.comment(f"matvec {matrix.outputs}x{matrix.inputs}")
        visit, outputs = self.visitor(inputs), self.vector("outputs", dtype, matrix.outputs)

        def accumulate(totals: list[Variable], start: Value, number: Value | int, x: Value) -> None:
            skip = number * across if isinstance(number, int) else 0
            start = start if isinstance(number, int) else start + number * across
            for row, variable in enumerate(totals):
                weight = self.weight(weights, matrix, start, row * down + skip)
                variable.set(b.apply(ops.MULADD, weight, x, variable.get()))

        for tile in tiles(b, "tile", matrix.outputs, self.tile_height(dtype)):
            with tile as (first, height):
                totals = [b.variable("total", b.splat(bias.at(first, n))) for n in range(height)]
                for scope in visit():
                    with scope as element:
                        accumulate(totals, first * down, *element)
                for row, variable in enumerate(totals):
                    outputs.store_row(first + row, variable.get())
        return Results(outputs.load_row, term.dtype, is_uniform)

    def add_outer(self, link: int, target: int, place: Place, add: AddPacket) -> None:
        """Emits the outer-product scatter at `link`, once for each distinct offset in a packet."""
        b, values, term = self.b, self.values, self.values.terms[link]
        row = [values.at(x, place) for x in term.operands[3:]]
        row = [x.cast(working_type(x.dtype)) for x in row]
        left, right = row[: term.attribute.outer], row[term.attribute.outer :]
        where = values.checked_place(link, place, target)
        # As in the chain rule, a cotangent of zero beats whatever NaN an idle lane has computed.
        waiting = b.variable(
            "waiting", b.splat(where.mask & _is_nonzero(left) & _is_nonzero(right))
        )
        b.comment(f"outer product {len(left)}x{len(right)}")

        def run(start: Value, mask: Value) -> None:
            down, across = ([b.splat(b.select(mask, x, 0)) for x in xs] for xs in (left, right))
            self.sum_outer(down, across, lambda index, *rest: add(start.cast(INT64) + index, *rest))

        if where.index.kind is UNIFORM:
            with b.when(b.any(waiting.get()), "used"):
                return run(where.index, waiting.get())
        with b.loop("matrix"):
            b.loop_while(b.any(lanes := waiting.get()))
            start = b.extract(where.index, b.apply(ops.TZCNT, b.ballot(lanes)))
            run(start, lanes & where.index.eq(start))
            return waiting.set(lanes & where.index.ne(start))


def _is_nonzero(vector: list[Value]) -> Value:
    bits = functools.reduce(operator.or_, [x.bitcast(x.dtype.unsigned) for x in vector])
    return (bits << 1).ne(0)
