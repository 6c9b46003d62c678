"""Scatters that go straight to their target, and what all effects have in common."""

from __future__ import annotations

from collections.abc import Iterator

from tracejit.compiler.loops import sweep
from tracejit.compiler.strategies.lanes import each_group, each_lane, masked, reduce_lanes
from tracejit.compiler.strategies.sink import Context, Sink
from tracejit.compiler.values import Place
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.kernel import Value
from tracejit.ir.reductions import ReduceMode
from tracejit.ir.sizes import size_of


class Effect(Sink):
    """The last of a chain of effects on one target. It runs the whole chain."""

    def __init__(self, context: Context, position: int) -> None:
        super().__init__(context, position)
        self.combine = self.term.attribute.combine
        self.chain = self.values.fusion.chain(position)

    def before(self) -> None:
        values, first = self.values, self.values.terms[self.chain[0]]
        old = first.operands[0]
        # Stray bytes would not be valid booleans.
        undefined = values.terms[old].op is g.UNDEFINED and first.dtype is not BOOL
        if not first.attribute.in_place and not undefined:

            def copy(place: Place) -> None:
                values.store(self.output, place, values.at(old, place))

            sweep(self.b, "initialise", size_of(self.position), copy)

    def updates(self, place: Place) -> Iterator[tuple[Value, Value, Value]]:
        """For each scatter of the chain: its indices, the lanes that take part, and its values."""
        for position in self.chain:
            value = self.values.at(self.values.terms[position].operands[3], place)
            target = self.values.checked_place(position, place, self.position)
            yield target.index, target.mask, value.cast(self.output.dtype)

    def only_improving(self, pointer: Value, index: Value, mask: Value, value: Value) -> Value:
        """For Min and Max, drops the lanes that would change nothing. In time, that is most."""
        if self.combine not in (ops.MIN, ops.MAX):
            return mask
        old = self.b.load(pointer, index, mask).named("current")
        low, high = (value, old) if self.combine is ops.MIN else (old, value)
        if not value.dtype.is_float:
            return (mask & (low < high)).named("improves")
        bits = value.dtype.unsigned
        differs = old.bitcast(bits).ne(value.bitcast(bits))
        return (mask & ~(low > high) & differs & old.eq(old)).named("improves")


class PlainScatter(Effect):
    """No atomics: either any one value may win, or the caller promised distinct indices."""

    def packet(self, place: Place) -> None:
        b = self.b
        for index, mask, value in self.updates(place):
            if self.combine is not None:
                value = b.apply(self.combine, b.load(self.output, index, mask), value)
            b.scatter(self.output, index, value, mask)


class AtomicScatter(Effect):
    """One atomic for each lane (`Direct`), or for each distinct index in a packet (`Local`)."""

    def packet(self, place: Place) -> None:
        for index, mask, value in self.updates(place):
            mask = self.only_improving(self.output, index, mask, value)
            if self.term.attribute.mode is ReduceMode.Local:
                self._by_group(index, mask, value)
                continue
            with each_lane(mask) as lane:
                self._update(self.b.extract(index, lane), self.b.extract(value, lane))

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
