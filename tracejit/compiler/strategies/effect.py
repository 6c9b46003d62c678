"""What all effects have in common, and the scatter that needs no atomics."""

from __future__ import annotations

from collections.abc import Iterator

from tracejit.compiler.strategies.sink import Sink, T
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.compiler.values import Place, Values
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import size_of


class Effect(Sink[T]):
    """The last of a chain of effects on one target. It runs the whole chain."""

    def __init__(self, values: Values, tiling: T, position: int) -> None:
        super().__init__(values, tiling, position)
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

            self.tiling.sweep(self.b, "initialise", size_of(self.position), first.dtype, copy)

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
        old = self.b.gather(pointer, index, mask, relaxed=True).named("current")
        low, high = (value, old) if self.combine is ops.MIN else (old, value)
        if not value.dtype.is_float:
            return (mask & (low < high)).named("improves")
        bits = value.dtype.unsigned
        differs = old.bitcast(bits).ne(value.bitcast(bits))
        return (mask & ~(low > high) & differs & old.eq(old)).named("improves")

    def give(self, place: Place, found: Value) -> None:
        """For effects that fetch: makes known what each lane found in the target."""
        for position, other in enumerate(self.values.terms):
            if other.op is g.FETCHED and other.operands[0] == self.position:
                place.known[position] = found.cast(self.term.dtype)


class PlainScatter(Effect[Tiling]):
    """No atomics: either any one value may win, or the caller promised distinct indices."""

    def packet(self, place: Place) -> None:
        b = self.b
        for index, mask, value in self.updates(place):
            if self.combine is not None:
                value = b.apply(self.combine, b.load(self.output, index, mask), value)
            b.scatter(self.output, index, value, mask)
