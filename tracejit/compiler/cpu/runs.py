"""Visits slices and rolls run by run, so that a packet needs no index arithmetic.

Within a *run*, no operand reaches the end of a row, and so each is read at a fixed distance from
the output. A run's last packet is whole too. What it writes past the run is wrong, and is written
again by the next one. Where whole rows are gathered, a wrong lane could report a bad index, so that
packet is masked.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from tracejit.compiler.cpu.tiling import ChunkTiling, each_packet
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Body, partial_packet
from tracejit.compiler.terms import Output, Term
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir.builder import Variable
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import DOMAIN


def terms_in_runs(values: Values) -> list[int]:
    """The views and rolls that a `RunTiling` should follow, or none if it is unsafe or useless."""
    fusion, terms = values.fusion, values.terms
    if len(fusion.outputs_of(Output.STORE)) < len(fusion.outputs) or fusion.single:
        return []
    if any(term.op in g.SEVERAL_RESULTS for term in terms):
        return []
    lanewise = fusion.lanewise()
    moved = [position for position in lanewise if terms[position].op in (g.VIEW, g.ROLL)]
    if any(map(values.indices.has_rows, lanewise)):
        views = {p: terms[p].attribute for p in moved if terms[p].op is g.VIEW}
        return [p for p, x in views.items() if x.rank > 1 and x.is_long and x.stride in (0, 1)]
    if any(term.op is g.GATHER for term in terms):
        return []
    return [position for position in moved if terms[position].attribute.has_runs]


def _stride(term: Term) -> int:
    return 1 if term.op is g.ROLL else term.attribute.stride


class _Run(NamedTuple):
    first: Value
    length: Value
    sources: dict[int, Value]  # For each member, where it reads the first element.


class RunTiling(ChunkTiling):
    """Visits each span in runs, within which each of the `members` stays in one row."""

    is_aligned = False

    def __init__(self, values: Values, members: list[int], chunk: int) -> None:
        super().__init__(DOMAIN, chunk)
        self._values, self._members = values, members

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        b, values = start.builder, self._values
        visit = (
            self._visit_masked
            if any(x.op is g.GATHER for x in values.terms)
            else self._visit_overshooting
        )
        cursor = b.variable("run", start)
        with b.loop("run"):
            b.loop_while((first := cursor.get()) < stop)
            sources, lengths = {}, []
            for position in self._members:
                source, length = (x.cast(INT64) for x in values.locator(position)(first))
                sources[position] = source.named("source")
                lengths.append(length)
            visit(_Run(first, functools.reduce(b.minimum, lengths), sources), stop, cursor, body)

    def _visit_overshooting(self, run: _Run, stop: Value, cursor: Variable, body: Body) -> None:
        """Emits a run as whole packets, the last of which may pass its end. Advances `cursor`."""
        b, values, (first, length, sources) = stop.builder, self._values, run
        rooms = [stop - first]
        for position, source in sources.items():
            if _stride(term := values.terms[position]):
                rooms.append(values.size(term.operands[0]) - source)
        room = functools.reduce(b.minimum, rooms)
        span = (b.minimum(length + (b.lanes - 1), room) & -b.lanes).named("whole")

        def whole_packets() -> None:
            with b.range("packet", 0, span, b.lanes) as step:
                body(self._place(Place.packet(first + step, b.constant(True, BOOL)), run, step))
            cursor.set(first + b.minimum(length, span))

        def last_packet() -> None:
            body(partial_packet(first, stop))
            cursor.set(first + b.lanes)

        b.branch(span.eq(0), "at_an_end", last_packet, whole_packets, rare=True)

    def _visit_masked(self, run: _Run, stop: Value, cursor: Variable, body: Body) -> None:
        """Emits a run whose last packet is masked. Advances `cursor`."""
        end = stop.builder.minimum(run.first + run.length, stop).named("end")

        def visit(place: Place) -> None:
            assert place.start is not None
            body(self._place(place, run, place.start - run.first))

        each_packet(run.first, end, visit)
        cursor.set(end)

    def _place(self, place: Place, run: _Run, step: Value) -> Place:
        for position, source in run.sources.items():
            if _stride(self._values.terms[position]):
                place.sources[position] = Place.packet(source + step, place.mask)
            else:  # What is computed from this is the same in all lanes, and stays scalar.
                place.sources[position] = Place(source, step.builder.constant(True, BOOL))
        return place
