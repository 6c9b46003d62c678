"""The parts of a reduction that stay within one packet's lanes."""

from __future__ import annotations

from tracejit.compiler.strategies.lanes import masked
from tracejit.compiler.strategies.sink import LONGEST_RUN, Sink, T
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.strategies.totals import Arithmetic, SpanTotal
from tracejit.compiler.values import Place, Values
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import size_of


class SpanReduce(Sink[T]):
    """Folds each span. What becomes of its `total` is up to a subclass."""

    packets_per_run = LONGEST_RUN

    def __init__(self, values: Values, tiling: T, position: int) -> None:
        super().__init__(values, tiling, position)
        self.arithmetic = Arithmetic(self.term.attribute.op, self.term.dtype)

    def start_span(self, span: Span) -> None:
        self.total = SpanTotal(self.b, self.arithmetic)

    def start_run(self) -> None:
        self.total.start_run()

    def packet(self, place: Place) -> None:
        self.total.add(self.values.at(self.term.operands[0], place), place.mask)

    def finish_run(self) -> None:
        self.total.finish_run()

    def store_result(self, row: Value, total: Value) -> None:
        self.b.store(self.output, row, total.cast(self.term.dtype).cast(self.output.dtype))


class ShortReduce(Sink[Tiling]):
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
