"""Scans and compaction, in a single pass over memory.

A task computes its span into a workspace that stays in the cache, and totals it. It then waits its
turn, takes the total of all earlier spans and passes the new one on. Only then does it write its
output. Tasks start in order, so the one that is waited for is always running.
"""

from __future__ import annotations

from tracejit.compiler.cpu.lanes import append, reverse_lanes, shift_lanes
from tracejit.compiler.cpu.memory import CpuSink
from tracejit.compiler.cpu.tiling import ChunkTiling, each_packet, waiting
from tracejit.compiler.lanes import masked
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.reduce import Arithmetic, SpanTotal, Total
from tracejit.compiler.strategies.tiling import Span
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.compiler.values import Values
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import UNIFORM, VARYING, Value
from tracejit.ir.sizes import BLOCK, size_of


class _CarryChain:
    """Hands a running total from each task to the next. The constructor adds its reset stage."""

    def __init__(self, b: Builder, arithmetic: Arithmetic) -> None:
        self._b, self._arithmetic = b, arithmetic
        self._turn = b.scratch("turn", INT64, 1)
        self._carry = b.scratch("carry", arithmetic.wide, len(arithmetic.initial()))
        with b.stage("reset", 1):
            b.store(self._turn, 0, 0)
            for slot, value in enumerate(arithmetic.initial()):
                b.store(self._carry, slot, value)

    def exchange(self, own: Value, continues: Value) -> list[Value]:
        """Waits for the state of the earlier tasks' total, and gives it.

        The next task gets `own`, added to that total if the same block `continues` through the
        span.
        """
        b, zero = self._b, self._b.constant(0, INT64)
        with waiting(b) as stay:
            stay(b.emit(k.ACQUIRE, INT64, UNIFORM, self._turn, zero).ne(b.task))
        slots = range(len(self._arithmetic.initial()))
        incoming = [b.load(self._carry, slot).named("incoming") for slot in slots]
        total = Total(b, self._arithmetic, incoming)
        total.restart_unless(continues)
        total.add(own)
        for slot, value in enumerate(total.state()):
            b.store(self._carry, slot, value)
        b.statement(k.RELEASE, self._turn, zero, b.task + 1)
        return incoming


class Scan(CpuSink):
    packets_per_run = LONGEST_RUN

    def __init__(self, values: Values, tiling: ChunkTiling, position: int) -> None:
        super().__init__(values, tiling, position)
        self._fold = self.term.attribute
        self._arithmetic = Arithmetic(self._fold.op, self.term.dtype)
        self._counter = self._fold.counter

    def before(self) -> None:
        self._carry_chain = _CarryChain(self.b, self._arithmetic)

    def start_span(self, span: Span) -> None:
        b = self.b
        workspace = self.workspace("elements", self._arithmetic.narrow, self.tiling.chunk)
        self._elements = b.offset(workspace, -span.start).named("span_elements")
        self._total = SpanTotal(b, self._arithmetic)
        self._continues = b.constant(True, BOOL)
        if self._fold.blocked:
            # Only the block that reaches into the next task's span counts towards the carry.
            self._block = block = b.size("block", size_of(self.position, BLOCK))
            last = span.start + block - 1 if self._fold.reverse else span.stop
            self._edge = edge = (last // block * block).named("edge")
            self._continues = edge >= span.stop if self._fold.reverse else edge <= span.start

    def start_run(self) -> None:
        self._total.start_run()

    def packet(self, place: Place) -> None:
        assert place.start is not None
        x = self.values.at(self.term.operands[0], place).cast(self._arithmetic.narrow)
        x, counts = masked(self._fold.op, place.mask, x), self.b.constant(True, BOOL)
        self.b.store_packet(self._elements, place.start, x)
        if self._fold.blocked:
            index, edge = place.index_as(self._counter), self._edge.cast(self._counter)
            counts = index < edge if self._fold.reverse else index >= edge
        self._total.add(x, counts)

    def finish_run(self) -> None:
        self._total.finish_run()

    def finish_span(self, span: Span) -> None:
        b = self.b
        incoming = self._carry_chain.exchange(self._total.value(), self._continues)
        self._carry = Total(b, self._arithmetic, incoming, VARYING)
        if self._fold.blocked:
            first = (span.stop - 1) & -b.lanes if self._fold.reverse else span.start
            self._period = period = self._block.cast(self._counter)
            phase = (first % self._block).cast(self._counter)
            behind = self._wrapped(phase + b.lane_numbers(self._counter) % period)
            if self._fold.reverse:
                behind = reverse_lanes(period - 1 - behind)
            self._behind = b.variable("behind", behind)  # Earlier elements in each lane's block.
        each_packet(span.start, span.stop, self._scan_packet, backwards=self._fold.reverse)

    def _wrapped(self, x: Value) -> Value:
        return self.b.select(x >= self._period, x - self._period, x)

    def _scan_packet(self, place: Place) -> None:
        b = self.b
        far_behind = b.constant(b.lanes, self._counter, VARYING)
        if not self._fold.blocked:
            return self._scan(place, far_behind)
        behind = self._behind.get()
        b.branch(
            b.any(behind.eq(0)),
            "block_starts",
            lambda: self._scan(place, behind),
            lambda: self._scan(place, far_behind),  # The same result, with no lanes to select.
        )
        advance = b.constant(b.lanes, self._counter) % self._period
        return self._behind.set(self._wrapped(behind + advance))

    def _scan(self, place: Place, behind: Value) -> None:
        """Scans and stores a packet. `behind` counts the earlier elements in a lane's block."""
        assert place.start is not None
        b, fold, neutral = self.b, self._fold, self._arithmetic.identity

        def earlier(x: Value, distance: int) -> Value:
            return b.select(behind >= distance, shift_lanes(x, distance, neutral), neutral)

        x = b.load_packet(self._elements, place.start).cast(self._arithmetic.wide)
        x = reverse_lanes(x) if fold.reverse else x
        for step in range(b.lanes.bit_length() - 1):
            x = b.apply(fold.op, x, earlier(x, 2**step))
        result = b.apply(fold.op, earlier(x, 1), self._arithmetic.empty) if fold.exclusive else x
        carries = behind > b.lane_numbers(self._counter)
        result = b.select(carries, self._carry.plus(result), result).named("prefix")
        result = result.cast(self.term.dtype)
        self.write(place, reverse_lanes(result) if fold.reverse else result)
        self._carry.restart_unless(b.extract(carries, b.lanes - 1))
        self._carry.add(b.shuffle(x, x, [b.lanes - 1] * b.lanes))


class Compress(CpuSink):
    """Packs a span's chosen values in a workspace, and copies them out after the earlier spans'."""

    def before(self) -> None:
        self._carry_chain = _CarryChain(self.b, Arithmetic(ops.ADD, INT64))

    def start_span(self, span: Span) -> None:
        self._chosen = self.workspace("chosen", self.output.dtype, self.tiling.chunk)
        self._count = self.b.variable("count", self.b.constant(0, INT64))

    def packet(self, place: Place) -> None:
        mask, value = (self.values.at(operand, place) for operand in self.term.operands)
        columns = [(self._chosen, value.cast(self.output.dtype))]
        self._count.set(append(self._count.get(), mask & place.mask, columns))

    def finish_span(self, span: Span) -> None:
        b, count = self.b, self._count.get()
        (offset,) = self._carry_chain.exchange(count, b.constant(True, BOOL))
        destination = b.offset(self.output, offset).named("destination")

        def copy(place: Place) -> None:
            place.store(destination, place.load(self._chosen))

        each_packet(b.constant(0, INT64), count, copy)
