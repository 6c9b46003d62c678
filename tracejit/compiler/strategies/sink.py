"""The interface between a kernel's loop and its outputs, and the simplest output.

Stores two arrays with their elements in turn, which is how complex numbers lie in memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.values import Values

T = TypeVar("T", bound=Tiling)


class Sink(Generic[T]):
    """Adds code at fixed points of a kernel. The methods are in the order of that code.

    `packet` is called for each copy of the loop's body. A *run* is a few packets, for sinks that
    batch their work.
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
        """Ends the body of a loop that has had this sink apply a statement."""

    def finish_run(self) -> None:
        pass

    def finish_span(self, span: Span) -> None:
        pass

    def after(self) -> None:
        """Adds stages behind the main one."""


MakeSink = Callable[[Values, Any, int], Sink[Any]]  # Also given the tiling and the output.


class Store(Sink[Tiling]):
    def packet(self, place: Place) -> None:
        place.store(self.output, self.values.at(self.position, place))


class Interleave(Sink[Tiling]):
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
