"""Atomic updates that tell each lane what it replaced. Masked-off lanes get zero."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.compiler.cpu.lanes import each_group, each_lane
from tracejit.compiler.lanes import count_bits
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.effect import Effect
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import UINT32
from tracejit.ir.kernel import VARYING


class Fetch(Effect[Tiling]):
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
        self.give(place, found.get())
