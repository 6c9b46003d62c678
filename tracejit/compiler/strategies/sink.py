"""The interface between a kernel's loop and its outputs, and the simplest output."""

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
