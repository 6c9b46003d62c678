"""A CPU's reductions, of a whole array or of each of its blocks."""

from __future__ import annotations

from tracejit.compiler.cpu.memory import READ_AHEAD, CpuSink
from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.lanes import masked, regrouped
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.reduce import ShortReduce, SpanReduce, Total
from tracejit.compiler.strategies.tiling import Span, partial_packet
from tracejit.compiler.terms import SHORT_BLOCK
from tracejit.ir.dtypes import BOOL, INT32, INT64
from tracejit.ir.graph import BUFFER
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import size_of

_ROWS_PER_TASK = 4096
_MOST_COST = 400  # Of the input's computation, times its copies for a tiny block.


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


class PacketReduce(ShortReduce, CpuSink):
    """A reduction of blocks too short to be worth a span each. Each lane gets one block's result.

    Gathers are slow, so the input is read in packets, and shuffles bring each block's parts
    together.
    """

    def fold(self, place: Place) -> None:
        assert place.start is not None
        b, length, start = self.b, self.term.attribute.length, place.start
        by_gathers = super().fold
        is_whole = ((start + b.lanes) * self.block <= self.size).named("whole")
        if length is None:
            self._by_block(start, is_whole)
        elif place.mask.is_true and self.values.fusion.cost * length <= _MOST_COST:
            b.branch(
                is_whole, "whole", lambda: self._tiny(start, length), lambda: by_gathers(place)
            )
        else:
            by_gathers(place)

    def _tiny(self, start: Value, length: int) -> None:
        """Folds blocks of a compiled-in length, in the gathers' order, so as to round alike."""
        lanes, every = self.b.lanes, self.b.constant(True, BOOL)
        places = [Place.packet(start * length + number * lanes, every) for number in range(length)]
        packets = [self.element(place) for place in places]
        for term in range(length):
            self.add(regrouped(packets, [lane * length + term for lane in range(lanes)]))

    def _by_block(self, start: Value, is_whole: Value) -> None:
        """Folds each block to one packet, and then each of those packets to one lane."""
        b, op, lanes = self.b, self.arithmetic.op, self.b.lanes
        elements, tail = self._elements(start * self.block, is_whole), self.block & -lanes
        rest = (b.lane_numbers() < (self.block - tail).cast(INT32)).named("rest")
        folded = self.workspace("folded", self.arithmetic.narrow, lanes * lanes)
        with b.range("block", 0, lanes) as lane:
            block = b.offset(elements, self.block * lane).named("block")
            neutral = b.constant(self.arithmetic.identity, self.arithmetic.narrow, VARYING)
            total = b.variable("subtotal", neutral)
            with b.range("packet", 0, tail, lanes) as step:
                Place.packet(step, rest).prefetch(block, READ_AHEAD)
                total.set(b.apply(op, total.get(), b.load_packet(block, step)))
            last = masked(op, rest, b.load_packet(block, tail, rest))
            b.store_packet(folded, lane * lanes, b.apply(op, total.get(), last))
        self._add_across([b.load_packet(folded, lane * lanes) for lane in range(lanes)])

    def _elements(self, first: Value, is_whole: Value) -> Value:
        """A pointer to a packet's blocks, in the input or else computed into a workspace."""
        b, source, narrow = self.b, self.term.operands[0], self.arithmetic.narrow
        staged = self.workspace("staged", narrow, b.lanes * SHORT_BLOCK[False])

        def stage(clips: bool) -> None:
            with b.range("element", 0, self.block * b.lanes, b.lanes) as step:
                place = Place.packet(first + step, b.constant(True, BOOL))
                if clips:
                    place = partial_packet(first + step, b.maximum(self.size, first + step))
                x = masked(self.arithmetic.op, place.mask, self.element(place))
                b.store_packet(staged, step, x)

        if self.values.terms[source].op is not BUFFER or self.term.dtype is not narrow:
            b.branch(is_whole, "whole", lambda: stage(False), lambda: stage(True))
            return staged
        with b.when(~is_whole, "last", rare=True):
            stage(True)
        return b.choose(is_whole, b.offset(self.values.pointer(source), first), staged)

    def _add_across(self, packets: list[Value]) -> None:
        """Folds each packet to one lane. Every round halves their number."""
        b, op, lanes = self.b, self.arithmetic.op, self.b.lanes
        while half := len(packets) // 2:
            # A lane keeps to the first packet if its number lacks this bit, and else to the second.
            own = [lane + lanes * bool(lane & half) for lane in range(lanes)]
            other = [source ^ half for source in own]
            packets = [
                b.apply(op, b.shuffle(low, high, own), b.shuffle(low, high, other))
                for low, high in zip(packets[:half], packets[half:], strict=True)
            ]
        self.add(packets[0])
