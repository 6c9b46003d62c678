"""`Sink`, the interface between a kernel's loop and its outputs, and the two simplest sinks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.values import Values

T = TypeVar("T", bound=Tiling, covariant=True)


class Sink(Generic[T]):
    """Emits the code for one output, through hooks that are listed in the order of that code.

    A task works through *spans* of elements, and a span is cut into *runs* of a few packets, for
    sinks that batch their work. `packet` is called for each copy of the loop's body.
    """

    packets_per_run = 0  # The kernel uses the most that any sink asks for.
    part = 0  # A reduction of several values has a sink for each.

    def __init__(self, values: Values, tiling: T, position: int) -> None:
        self.b, self.values, self.tiling = values.b, values, tiling
        self.position = position
        self.term = self.values.terms[position]
        self.output = self.values.pointer(position)

    def before(self) -> None:
        """Adds stages ahead of the main one."""

    def start_span(self, span: Span) -> None:
        pass

    def start_run(self) -> None:
        pass

    def packet(self, place: Place) -> None:
        raise NotImplementedError

    def finish_iteration(self) -> None:
        """Ends the body of a user's loop that has run a statement through this sink."""

    def finish_run(self) -> None:
        pass

    def finish_span(self, span: Span) -> None:
        pass

    def after(self) -> None:
        """Adds stages behind the main one."""


# Takes the tiling and the output's position too.
MakeSink = Callable[[Values, Any, int], Sink[Tiling]]


class Store(Sink[Tiling]):
    """Stores an elementwise result."""

    def packet(self, place: Place) -> None:
        place.store(self.output, self.values.at(self.position, place))


class Interleave(Sink[Tiling]):
    """Stores the elements of two arrays alternately, as complex numbers lie in memory."""

    def packet(self, place: Place) -> None:
        b, output, start = self.b, self.output, place.start
        parts = [self.values.at(part, place).cast(output.dtype) for part in self.term.operands]

        def by_lane() -> None:
            for number, part in enumerate(parts):
                b.scatter(output, place.index * 2 + number, part, place.mask)

        def whole() -> None:
            if b.target.gpu:
                return b.store_rows(output, place.index * 2, parts)
            assert start is not None
            order = [lane // 2 + lane % 2 * b.lanes for lane in range(2 * b.lanes)]
            for skip in (0, b.lanes):
                packet = b.shuffle(parts[0], parts[1], order[skip : skip + b.lanes])
                b.store_packet(output, start * 2 + skip, packet)
            return None

        if place.mask.is_true or place.whole is not None:
            b.branch(
                place.whole if place.whole is not None else place.mask, "whole", whole, by_lane
            )
        else:
            by_lane()
