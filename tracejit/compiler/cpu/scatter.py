"""A CPU's effects that update their target with atomics."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.compiler.cpu.lanes import each_group, each_lane
from tracejit.compiler.lanes import count_bits, masked, reduce_lanes
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.effect import Effect
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import UINT32
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.reductions import ReduceMode


class AtomicScatter(Effect[Tiling]):
    """One atomic for each lane (`Direct`), or for each distinct index in a packet (`Local`)."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        for index, mask, value in self.updates(links, place):
            mask = self.only_improving(self.output, index, mask, value)
            if self.term.attribute.mode is ReduceMode.Local:
                self._by_group(index, mask, value)
                continue
            with each_lane(mask) as lane:
                self._update(self.b.extract(index, lane), self.b.extract(value, lane))

    def add_packet(self, start: Value, mask: Value, value: Value) -> None:
        with each_lane(mask) as lane:
            addend = self.b.extract(value, lane).cast(self.output.dtype)
            self._update(start + lane.cast(start.dtype), addend)

    def _by_group(self, index: Value, mask: Value, value: Value) -> None:
        b = self.b
        with each_group(index, mask) as group:
            combined = b.variable("combined", b.extract(value, group.leader))
            with b.when((group.bits & (group.bits - 1)).ne(0), "several"):
                combined.set(reduce_lanes(self.combine, masked(self.combine, group.members, value)))
            self._update(b.extract(index, group.leader), combined.get())

    def _update(self, index: Value, value: Value) -> None:
        b, dtype = self.b, value.dtype
        if (self.combine, dtype) in b.target.atomics:
            b.atomic(self.combine, self.output, index, value)
            return
        seen = b.variable("seen", b.load(self.output, index).bitcast(dtype.unsigned))
        with b.loop("retry"):
            expected = seen.get()
            updated = b.apply(self.combine, expected.bitcast(dtype), value)
            found = b.compare_swap(self.output, index, expected, updated)
            b.loop_while(found.ne(expected))  # Comparing bits ends the loop on NaN too.
            seen.set(found)


class Fetch(Effect[Tiling]):
    """Atomic updates that tell each lane what it replaced. Masked-off lanes get zero."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        b, term, dtype = self.b, self.term, self.output.dtype
        operands = [self.values.at(operand, place).cast(dtype) for operand in term.operands[3:]]
        target = self.values.checked_place(self.position, place, self.position)
        found = b.variable("found", b.constant(0, dtype, VARYING))
        if term.op is g.INCREMENT:
            # Lanes often share one counter, so each group takes its slots in one step.
            with each_group(target.index, target.mask) as group:
                index, count = b.extract(target.index, group.leader), count_bits(group.bits)
                first = b.atomic(ops.ADD, self.output, index, count.cast(dtype))
                rank = count_bits(group.bits & ((1 << b.lane_numbers(UINT32)) - 1)).named("rank")
                found.set(b.select(group.members, first + rank.cast(dtype), found.get()))
        else:
            with each_lane(target.mask) as lane:
                index, value, *expected = (b.extract(x, lane) for x in (target.index, *operands))
                if expected:
                    old = b.compare_swap(self.output, index, expected[0], value).bitcast(dtype)
                else:
                    old = b.atomic(None, self.output, index, value)
                found.set(b.insert(found.get(), lane, old))
        self.bind_fetched(place, found.get())
