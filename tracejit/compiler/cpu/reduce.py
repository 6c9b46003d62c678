"""Reductions, of a whole array or of each of its blocks."""

from __future__ import annotations

from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.strategies.reduce import SpanReduce
from tracejit.compiler.strategies.tiling import Span
from tracejit.compiler.strategies.totals import Total
from tracejit.ir.dtypes import INT64
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import size_of

_ROWS_PER_TASK = 4096


class Reduce(SpanReduce[ChunkTiling]):
    """Each span leaves a partial result, and a last stage folds those in order."""

    def before(self) -> None:
        self._partials = self.b.scratch("partials", self.arithmetic.wide, self.tiling.spans)

    def finish_span(self, span: Span) -> None:
        self.b.store(self._partials, span.number, self.total.value())

    def after(self) -> None:
        b = self.b
        if not self.term.attribute.blocked:
            with b.stage("finish", 1):
                self._finish_row(b.constant(0, INT64))
            return
        rows = ChunkTiling(size_of(self.position), _ROWS_PER_TASK)
        with (
            b.stage("finish", rows.tasks),
            rows.each_span(b) as span,
            b.range("row", span.start, span.stop) as row,
        ):
            self._finish_row(row)

    def _finish_row(self, row: Value) -> None:
        b, arithmetic = self.b, self.arithmetic
        count = b.size("spans_per_row", self.tiling.spans_per_row)
        total = Total(b, arithmetic, arithmetic.initial(arithmetic.empty))
        with b.range("span", row * count, row * count + count) as span:
            total.add(b.load(self._partials, span))
        self.store_result(row, total.value())
