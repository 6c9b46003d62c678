"""Reductions, of a whole array or of each of its blocks."""

from __future__ import annotations

from tracejit.compiler.loops import Span, Tiling
from tracejit.compiler.strategies.lanes import masked
from tracejit.compiler.strategies.sink import LONGEST_RUN, Context, Sink
from tracejit.compiler.strategies.totals import Arithmetic, SpanTotal, Total
from tracejit.compiler.values import Place
from tracejit.ir.dtypes import INT64
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import size_of

_ROWS_PER_TASK = 4096


class Reduce(Sink):
    """Each span leaves a partial result, and a last stage folds those in order."""

    packets_per_run = LONGEST_RUN

    def __init__(self, context: Context, position: int) -> None:
        super().__init__(context, position)
        self._arithmetic = Arithmetic(self.term.attribute.op, self.term.dtype)
        self._partials = self.b.scratch("partials", self._arithmetic.wide, self.tiling.spans)

    def start_span(self, span: Span) -> None:
        self._total = SpanTotal(self.b, self._arithmetic)

    def start_run(self) -> None:
        self._total.start_run()

    def packet(self, place: Place) -> None:
        self._total.add(self.values.at(self.term.operands[0], place), place.mask)

    def finish_run(self) -> None:
        self._total.finish_run()

    def finish_span(self, span: Span) -> None:
        self.b.store(self._partials, span.number, self._total.value())

    def after(self) -> None:
        b = self.b
        if not self.term.attribute.blocked:
            with b.stage("finish", 1):
                self._finish_row(b.constant(0, INT64))
            return
        rows = Tiling(size_of(self.position), _ROWS_PER_TASK)
        with (
            b.stage("finish", rows.tasks),
            rows.each_span(b) as span,
            b.range("row", span.start, span.stop) as row,
        ):
            self._finish_row(row)

    def _finish_row(self, row: Value) -> None:
        b, arithmetic = self.b, self._arithmetic
        count = b.size("spans_per_row", self.tiling.spans_per_row)
        total = Total(b, arithmetic, arithmetic.initial(arithmetic.empty))
        with b.range("span", row * count, row * count + count) as span:
            total.add(b.load(self._partials, span))
        b.store(self.output, row, total.value().cast(self.term.dtype).cast(self.output.dtype))


class ShortReduce(Sink):
    """Blocks too short to fill packets: each lane folds one of its own."""

    def packet(self, place: Place) -> None:
        b, source = self.b, self.term.operands[0]
        arithmetic = Arithmetic(self.term.attribute.op, self.term.dtype)
        block = b.size("block", size_of(self.position, 1))
        counter = self.term.attribute.counter
        size = self.values.size(source).cast(counter)
        first = (place.index_as(counter) * block.cast(counter)).named("first")
        result = b.variable("total", b.constant(arithmetic.empty, arithmetic.narrow, VARYING))
        with b.range("element", 0, block) as step:
            index = first + step.cast(counter)
            inside = Place(index, (index < size) & place.mask)
            x = self.values.at(source, inside).cast(arithmetic.narrow)
            result.set(b.apply(arithmetic.op, result.get(), masked(arithmetic.op, inside.mask, x)))
        self.values.store(self.output, place, result.get().cast(self.term.dtype))
