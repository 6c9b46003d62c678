"""Visits slices and rolls run by run, so that a packet needs no index arithmetic.

Within a *run*, no operand reaches the end of a row, and so each is read at a fixed distance from
the output. A run's last packet is whole too. What it writes past the run is wrong, and is written
again by the next one.
"""

from __future__ import annotations

import functools

from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.places import Place, Ramp
from tracejit.compiler.strategies.tiling import Body, partial_packet
from tracejit.compiler.terms import Output, Term
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import DOMAIN


def terms_in_runs(values: Values) -> list[int]:
    """Those that the outputs read, if wrong lanes can do no harm."""
    fusion, terms = values.fusion, values.terms
    if len(fusion.outputs_of(Output.STORE)) < len(fusion.outputs) or fusion.single:
        return []
    if any(term.op in (g.GATHER, g.REGION) for term in terms):
        return []
    moved = (position for position in fusion.lanewise() if terms[position].op in (g.VIEW, g.ROLL))
    return [position for position in moved if terms[position].attribute.has_runs]


def _stride(term: Term) -> int:
    return 1 if term.op is g.ROLL else term.attribute.stride


class RunTiling(ChunkTiling):
    is_aligned = False

    def __init__(self, values: Values, members: list[int], chunk: int) -> None:
        super().__init__(DOMAIN, chunk)
        self._values, self._members = values, members

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        b, values = start.builder, self._values
        cursor = b.variable("run", start)
        with b.loop("run"):
            b.loop_while((first := cursor.get()) < stop)
            sources, lengths, rooms = {}, [], [stop - first]
            for position in self._members:
                source, length = (x.cast(INT64) for x in values.locator(position)(first))
                sources[position] = source.named("source")
                lengths.append(length)
                if _stride(term := values.terms[position]):
                    rooms.append(values.size(term.operands[0]) - source)
            length, room = (functools.reduce(b.minimum, x) for x in (lengths, rooms))
            span = (b.minimum(length + (b.lanes - 1), room) & -b.lanes).named("whole")

            def whole_packets() -> None:
                with b.range("packet", 0, span, b.lanes) as step:
                    body(self._place(first, sources, step))
                cursor.set(first + b.minimum(length, span))

            def last_packet() -> None:
                body(partial_packet(first, stop))
                cursor.set(first + b.lanes)

            b.branch(span.eq(0), "at_an_end", last_packet, whole_packets, rare=True)

    def _place(self, first: Value, sources: dict[int, Value], step: Value) -> Place:
        every = step.builder.constant(True, BOOL)
        place = Place.packet(first + step, every)
        for position, source in sources.items():
            if _stride(self._values.terms[position]):
                place.sources[position] = Place.packet(source + step, every)
            else:
                repeated = functools.partial(step.builder.splat, source)
                place.sources[position] = Place(repeated, every, Ramp(source, 0, every))
        return place
