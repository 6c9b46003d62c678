"""What all effects have in common, and the scatter that needs no atomics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracejit.compiler import rows
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.sink import Sink, T
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import size_of


class Effect(Sink[T]):
    """The sink of the last effect in a chain on one target. It emits every *link* of the chain."""

    def __init__(self, values: Values, tiling: T, position: int) -> None:
        super().__init__(values, tiling, position)
        self.combine = self.term.attribute.combine
        self.chain = self.values.fusion.chain(position)

    def before(self) -> None:
        """Adds a stage that copies the old target to the output, unless the update is in place."""
        values, first = self.values, self.values.terms[self.chain[0]]
        old = first.operands[0]
        # Stray bytes would not be valid booleans.
        undefined = values.terms[old].op is g.UNDEFINED and first.dtype is not BOOL
        if not first.attribute.in_place and not undefined:

            def copy(place: Place) -> None:
                place.store(self.output, values.at(old, place))

            self.tiling.sweep(self.b, "initialise", size_of(self.position), first.dtype, copy)

    def packet(self, place: Place) -> None:
        if self.term.op is g.UPDATED:
            self.values.at(self.term.operands[1], place)  # The region calls `run`.
        else:
            self.run(self.chain, place)

    def run(self, links: Sequence[int], place: Place) -> None:
        """Runs effects on this target: the chain, or one statement of a region."""
        terms = self.values.terms
        if plain := [link for link in links if not terms[link].is_outer]:
            self.apply(plain, place)
        for link in links:
            if terms[link].is_outer:
                self.values.products.add_outer(link, self.position, place, self.add_packet)

    def apply(self, links: Sequence[int], place: Place) -> None:
        """Emits effects that are not outer products, for one packet."""
        raise NotImplementedError

    def add_packet(self, start: Value, mask: Value, value: Value) -> None:
        """Adds a part of an outer product to consecutive elements."""
        raise NotImplementedError

    def row(self, link: int, place: Place) -> tuple[Place, list[Value]]:
        """A scatter's checked destination, counted in rows, and its value for each column."""
        columns = [self.values.at(x, place) for x in self.values.terms[link].operands[3:]]
        target = self.values.checked_place(link, place, self.position)
        return target, [value.cast(self.output.dtype) for value in columns]

    def updates(self, links: Sequence[int], place: Place) -> Iterator[tuple[Value, Value, Value]]:
        """For each column of each scatter: its indices, the lanes that take part, its values."""
        for link in links:
            target, columns = self.row(link, place)
            for column, value in enumerate(columns):
                yield rows.element(target, len(columns), column).index, target.mask, value

    def only_improving(self, pointer: Value, index: Value, mask: Value, value: Value) -> Value:
        """`mask`, without the lanes whose Min or Max would change nothing: in time, most."""
        if self.combine not in (ops.MIN, ops.MAX):
            return mask
        old = self.b.gather(pointer, index, mask, relaxed=True).named("current")
        low, high = (value, old) if self.combine is ops.MIN else (old, value)
        if not value.dtype.is_float:
            return (mask & (low < high)).named("improves")
        bits = value.dtype.unsigned
        differs = old.bitcast(bits).ne(value.bitcast(bits))
        return (mask & ~(low > high) & differs & old.eq(old)).named("improves")

    def bind_fetched(self, place: Place, found: Value) -> None:
        """Makes `found`, each lane's old element, the value of this effect's `FETCHED` term."""
        for position, other in enumerate(self.values.terms):
            if other.op is g.FETCHED and other.operands[0] == self.position:
                place.known[position] = found.cast(self.term.dtype)


class PlainScatter(Effect[Tiling]):
    """No atomics: either any one value may win, or the caller promised distinct indices."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        if self.term.attribute.ordered and self.b.target.gpu:
            raise ValueError(
                "kernel_source(): an assignment to repeated indices is traced differently for a "
                "GPU. Make the arrays with device='cuda', or pass unique_indices=True."
            )
        target = self._destination(place)
        values = [self.values.at(x, place).cast(self.output.dtype) for x in self.term.operands[3:]]
        if self.combine is not None:
            old = rows.load_all(self.output, target, len(values))
            values = [self.b.apply(self.combine, *pair) for pair in zip(old, values, strict=True)]
        if target.ramp is not None:
            return target.store(self.output, *values)

        def scatter(mask: Value) -> None:
            rows.store(self.output, Place(target.index, mask), values)

        if self.b.target.gpu or not place.mask.is_true:
            return scatter(target.mask)
        # Most CPUs have no scatter, and would test the lanes one by one.
        every = self.b.constant(True, BOOL)
        return self.b.branch(
            self.b.any(~target.mask), "some", lambda: scatter(target.mask), lambda: scatter(every)
        )

    def _destination(self, place: Place) -> Place:
        values, (_, index, active, *_) = self.values, self.term.operands
        kind = values.terms[index].op
        if not self.term.attribute.affine or kind is g.BUFFER:
            where = values.checked_place(self.position, place, self.position)
            return values.as_ramp(self.position, place, where)
        target = values.through_view(index, place) if kind is g.VIEW else place
        mask = values.at(active, place)
        return target if mask.is_true else Place(target.index, target.mask & mask)
