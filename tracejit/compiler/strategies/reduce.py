"""The parts of reductions and scans that CPUs and GPUs share: accumulators, and two sinks.

Float sums stay accurate in two levels. A run of a few packets is summed in the input's own type.
Runs are then summed in float64, with compensation where the input is float64 too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracejit.compiler.lanes import masked, reduce_lanes
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.sink import Sink, T
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.compiler.values import Values
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT32, DType
from tracejit.ir.kernel import UNIFORM, VARYING, Kind, Operand, Value
from tracejit.ir.ops import Op
from tracejit.ir.reductions import identity
from tracejit.ir.sizes import BLOCK, size_of


class Arithmetic:
    """The types in which `op` folds a `dtype`: `narrow` within a run, and `wide` across runs."""

    def __init__(self, op: Op, dtype: DType) -> None:
        self.op = op
        self.narrow = {BOOL: UINT32, FLOAT16: FLOAT32}.get(dtype, dtype)
        self.wide = FLOAT64 if op is ops.ADD and dtype.is_float else self.narrow
        self.compensated = op is ops.ADD and dtype is FLOAT64
        self.identity = identity(op, self.wide)
        # What an empty fold gives. Unlike the identity, it is never -0.
        self.empty = 0 if op is ops.ADD else self.identity

    def initial(self, value: Operand | None = None) -> list[Operand]:
        """The state of a fresh `Total`."""
        return [self.identity if value is None else value] + [0.0] * self.compensated


class Total:
    """An accumulator in the wide type. Its state is the total and, if compensated, the error."""

    def __init__(
        self, b: Builder, arithmetic: Arithmetic, state: Sequence[Operand], kind: Kind = UNIFORM
    ) -> None:
        self._b, self._arithmetic = b, arithmetic
        self._state = [
            b.variable(name, b.coerce(value, arithmetic.wide, kind))
            for name, value in zip(("total", "excess"), state, strict=False)
        ]

    def state(self) -> list[Value]:
        return [variable.get() for variable in self._state]

    def add(self, x: Value) -> None:
        b, old = self._b, self._state[0].get()
        x = x.cast(self._arithmetic.wide)
        new = b.apply(self._arithmetic.op, old, x)
        self._state[0].set(new)
        if self._arithmetic.compensated:
            added = new - old
            excess = ((new - added) - old) + (added - x)  # Exact, unless the sum is not finite.
            self._state[1].set(self._state[1].get() + b.select(abs(excess) < math.inf, excess, 0))

    def restart_unless(self, condition: Value) -> None:
        """Resets the total to the identity where `condition` is false."""
        for variable, fresh in zip(self._state, self._arithmetic.initial(), strict=True):
            variable.set(self._b.select(condition, variable.get(), fresh))

    def plus(self, x: Operand) -> Value:
        """The total with `x` included. The total itself does not change."""
        total, *excess = self.state()
        return self._b.apply(self._arithmetic.op, total, x - excess[0] if excess else x)

    def value(self) -> Value:
        return self.plus(self._arithmetic.identity)


class SpanTotal:
    """The fold of one span. A sink calls its methods from the hooks of the same names."""

    def __init__(self, b: Builder, arithmetic: Arithmetic) -> None:
        self._b, self._arithmetic = b, arithmetic
        self._total = Total(b, arithmetic, arithmetic.initial(), VARYING)

    def start_run(self) -> None:
        start = self._b.constant(self._arithmetic.identity, self._arithmetic.narrow, VARYING)
        self._run = self._b.variable("subtotal", start)

    def add(self, x: Value, mask: Value) -> None:
        op = self._arithmetic.op
        x = masked(op, mask, x.cast(self._arithmetic.narrow))
        self._run.set(self._b.apply(op, self._run.get(), x))

    def finish_run(self) -> None:
        self._total.add(self._run.get())

    def value(self) -> Value:
        return reduce_lanes(self._arithmetic.op, self._total.value())


class SpanReduce(Sink[T]):
    """A sink that folds each span into `total`. A subclass stores or combines those totals."""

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
    """A reduction of short blocks, in which each lane folds a block of its own."""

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
        """Calls `add` with each element of the lanes' blocks. Subclasses read them faster."""
        first = self.first_indices(place)
        with self.b.range("element", 0, self.block) as step:
            index = first + step.cast(first.dtype)
            inside = Place(index, (index < self.size.cast(first.dtype)) & place.mask)
            self.add(masked(self.arithmetic.op, inside.mask, self.element(inside)))

    def element(self, place: Place) -> Value:
        return self.values.at(self.term.operands[0], place).cast(self.arithmetic.narrow)

    def add(self, x: Value) -> None:
        self._total.set(self.b.apply(self.arithmetic.op, self._total.get(), x))
