"""Reductions of blocks too short to be worth a span each. A packet has one block for each lane.

Gathers are slow, so the input is read in packets, and shuffles bring each block's parts together.
"""

from __future__ import annotations

from collections.abc import Callable

from tracejit.compiler.cpu.memory import CpuSink
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.lanes import masked
from tracejit.compiler.strategies.reduce import ShortReduce
from tracejit.ir.dtypes import BOOL, INT32
from tracejit.ir.kernel import VARYING, Value

_MOST_COST = 400  # Of the copies of the input's computation.


class PacketReduce(ShortReduce, CpuSink):
    def fold(self, place: Place) -> None:
        assert place.start is not None
        b, length, start = self.b, self.term.attribute.length, place.start
        by_gathers = super().fold
        is_whole = ((start + b.lanes) * self.block <= self.size).named("whole")
        if length is None:
            self._by_block(start, is_whole if place.mask.number else b.constant(False, BOOL))
        elif place.mask.number and self.values.fusion.cost * length <= _MOST_COST:
            b.branch(
                is_whole, "whole", lambda: self._tiny(start, length), lambda: by_gathers(place)
            )
        else:
            by_gathers(place)

    def _tiny(self, start: Value, length: int) -> None:
        """The terms come in the order that the gathers give them, and so round alike."""
        b, lanes, every = self.b, self.b.lanes, self.b.constant(True, BOOL)
        places = [Place.packet(start * length + number * lanes, every) for number in range(length)]
        packets = [self.element(place) for place in places]
        for term in range(length):
            sources, column = (
                [divmod(lane * length + term, lanes) for lane in range(lanes)],
                packets[0],
            )
            for number in sorted({number for number, _ in sources}):
                order = [
                    lanes + at if packet == number else lane
                    for lane, (packet, at) in enumerate(sources)
                ]
                column = b.shuffle(column, packets[number], order)
            self.add(column)

    def _by_block(self, start: Value, is_whole: Value) -> None:
        """Folds each block to a packet first."""
        b, op, lanes = self.b, self.arithmetic.op, self.b.lanes
        folded = self.workspace("folded", self.arithmetic.narrow, lanes * lanes)
        neutral = b.constant(self.arithmetic.identity, self.arithmetic.narrow, VARYING)

        def fold_each(length_from: Callable[[Value], Value]) -> None:
            with b.range("block", 0, lanes) as lane:
                first = ((start + lane) * self.block).named("first")
                total, length = b.variable("subtotal", neutral), length_from(first)

                def add(place: Place) -> None:
                    x = masked(op, place.mask, self.element(place))
                    total.set(b.apply(op, total.get(), x))

                with b.range("packet", 0, length & -lanes, lanes) as step:
                    add(Place.packet(first + step, b.constant(True, BOOL)))
                rest = (b.lane_numbers() < (length & lanes - 1).cast(INT32)).named("rest")
                with b.when((length & lanes - 1).ne(0), "tail"):
                    add(Place.packet(first + (length & -lanes), rest))
                b.store_packet(folded, lane * lanes, total.get())

        def clipped() -> None:
            fold_each(lambda first: b.maximum(b.minimum(self.size - first, self.block), 0))

        # With one length for all, the mask of a block's last packet is made once.
        b.branch(is_whole, "whole", lambda: fold_each(lambda first: self.block), clipped)
        self._add_across([b.load_packet(folded, lane * lanes) for lane in range(lanes)])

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
