"""Reductions and scans down the columns of matrices. Each lane has a column of its own.

The input is *groups* of elements, each read as rows of one *width*. A reduction's last row may be
short, so a long axis can be folded a few rows at a time, with contiguous loads for any shape.
"""

from __future__ import annotations

from tracejit.compiler.lanes import masked
from tracejit.compiler.places import Place, ViewMap, coordinates, through
from tracejit.compiler.strategies.reduce import Arithmetic, Total
from tracejit.compiler.strategies.sink import Sink
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.ir import ops
from tracejit.ir.dtypes import INT64
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import BLOCK, WIDTH, size_of

_ROWS_AT_ONCE = 8  # On a GPU, which must be told to start several loads.
_MOST_COST = 100  # Of a fusion whose loop over rows is unrolled for that.


class _Columns(Sink[Tiling]):
    def before(self) -> None:
        self.fold = self.term.attribute
        self.arithmetic = Arithmetic(self.fold.op, self.term.dtype)
        self.group, self.width = size_of(self.position, BLOCK), size_of(self.position, WIDTH)
        self.rows = self.b.size("rows", self.group // self.width)

    def in_row(self, place: Place, row: Value) -> Place:
        """The place in the input of each lane's column, in the given row of its group."""
        b = self.b
        strides = b.size("group", self.group), b.constant(1, INT64)
        width, counter = b.size("width", self.width), self.fold.counter
        if not b.target.gpu:
            return through(b, place, ViewMap(row * width, strides, [self.width], 1, counter))
        first = through(b, place, ViewMap(b.constant(0, INT64), strides, [self.width], 1, counter))
        return Place(row.cast(counter) * width.cast(counter) + first.index, place.mask)

    def element(self, place: Place) -> Value:
        return self.values.at(self.term.operands[0], place).cast(self.arithmetic.narrow)


class ColumnReduce(_Columns):
    def packet(self, place: Place) -> None:
        self.finish(place, self.folded(place, self.b.constant(0, INT64), self.rows))

    def folded(self, place: Place, start: Value, stop: Value) -> Value:
        """The fold of each lane's column over the whole rows from `start` to `stop`."""
        b, arithmetic = self.b, self.arithmetic
        if not self.fold.deep:
            return self._fold(place, start, stop)
        total = Total(b, arithmetic, arithmetic.initial(), VARYING)
        with b.range("run", start, stop, LONGEST_RUN) as first:
            total.add(self._fold(place, first, b.minimum(first + LONGEST_RUN, stop)))
        return total.value().cast(arithmetic.narrow)

    def finish(self, place: Place, folded: Value) -> None:
        """Adds the short last row, if any, to the fold of all whole rows, and stores the result."""
        b, arithmetic = self.b, self.arithmetic
        result = b.variable("result", folded)
        rest = b.size("rest", self.group - self.group // self.width * self.width)
        with b.when(rest.ne(0), "short_row"):
            _, column = coordinates(place.index_as(self.fold.counter), [self.width])
            last = self.in_row(place, self.rows).restricted(column < rest.cast(column.dtype))
            x = masked(arithmetic.op, last.mask, self.element(last))
            result.set(b.apply(arithmetic.op, folded, x))
        place.store(self.output, result.get().cast(self.term.dtype))

    def _fold(self, place: Place, start: Value, stop: Value) -> Value:
        b, arithmetic = self.b, self.arithmetic
        total = b.variable("subtotal", b.constant(arithmetic.empty, arithmetic.narrow, VARYING))

        def add(*elements: Value) -> None:
            for x in elements:
                total.set(b.apply(arithmetic.op, total.get(), x))

        if b.target.gpu and self.values.fusion.cost <= _MOST_COST:
            first, start = start, stop - ((stop - start) & _ROWS_AT_ONCE - 1)
            with b.range("rows", first, start, _ROWS_AT_ONCE) as row:
                add(*[self.element(self.in_row(place, row + n)) for n in range(_ROWS_AT_ONCE)])
        with b.range("row", start, stop) as row:
            add(self.element(self.in_row(place, row)))
        return total.get()


class Dot(_Columns):
    """A matrix product with too few rows for a loop nest."""

    def packet(self, place: Place) -> None:
        b = self.b
        total = b.variable("total", b.constant(0, self.term.dtype, VARYING))
        with b.range("row", 0, self.rows) as row:
            here = self.in_row(place, row)
            factors = [self.values.at(x, here) for x in self.term.operands]
            total.set(b.apply(ops.MULADD, *factors, total.get()))
        place.store(self.output, total.get())


class ColumnScan(_Columns):
    def packet(self, place: Place) -> None:
        b, arithmetic = self.b, self.arithmetic
        start = arithmetic.empty if self.fold.exclusive else None
        total = Total(b, arithmetic, arithmetic.initial(start), VARYING)
        with b.range("row", 0, self.rows) as step:
            here = self.in_row(place, self.rows - 1 - step if self.fold.reverse else step)
            before = total.value()
            total.add(self.element(here))
            prefix = before if self.fold.exclusive else total.value()
            here.store(self.output, prefix.cast(self.term.dtype))
