"""The parts of a reduction that stay within one packet's lanes."""

from __future__ import annotations

from tracejit.compiler.lanes import masked
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.sink import Sink, T
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.strategies.totals import Arithmetic, SpanTotal
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.compiler.values import Values
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import BLOCK, size_of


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
        self.total.add(self.values.at(self.term.operands[self.part], place), place.mask)

    def finish_run(self) -> None:
        self.total.finish_run()

    def store_result(self, row: Value, total: Value) -> None:
        index = row * len(self.term.operands) + self.part
        self.b.store(self.output, index, total.cast(self.term.dtype).cast(self.output.dtype))


class ShortReduce(Sink[Tiling]):
    """Short blocks: each lane folds one of its own."""

    def packet(self, place: Place) -> None:
        b = self.b
        self.arithmetic = arithmetic = Arithmetic(self.term.attribute.op, self.term.dtype)
        self.block = b.size("block", size_of(self.position, BLOCK))
        self.size = self.values.size(self.term.operands[0])
        self._total = b.variable("total", b.constant(arithmetic.empty, arithmetic.narrow, VARYING))
        self.fold(place)
        place.store(self.output, self._total.get().cast(self.term.dtype))

    def first_indices(self, place: Place) -> Value:
        counter = self.term.attribute.counter
        return (place.index_as(counter) * self.block.cast(counter)).named("first")

    def fold(self, place: Place) -> None:
        first = self.first_indices(place)
        with self.b.range("element", 0, self.block) as step:
            index = first + step.cast(first.dtype)
            inside = Place(index, (index < self.size.cast(first.dtype)) & place.mask)
            self.add(masked(self.arithmetic.op, inside.mask, self.element(inside)))

    def element(self, place: Place) -> Value:
        return self.values.at(self.term.operands[0], place).cast(self.arithmetic.narrow)

    def add(self, x: Value) -> None:
        self._total.set(self.b.apply(self.arithmetic.op, self._total.get(), x))
