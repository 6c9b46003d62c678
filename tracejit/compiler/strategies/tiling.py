"""How a kernel's elements are dealt out: to tasks, then to spans, then to packets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from tracejit.compiler.places import Place
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import INT32, DType
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import Size

Body = Callable[[Place], None]  # Emits the work for one packet.


class Span(NamedTuple):
    """Consecutive elements that one packet's lanes work through."""

    number: Value
    start: Value
    stop: Value


class Tiling(ABC):
    """Emits a kernel's loops. A subclass decides how many tasks there are, and what each visits."""

    tasks: Size
    workers: Size | int = 1  # The most tasks that may run at once, where that matters.
    has_long_spans = True  # A span is long, and can be visited in pieces.

    def before(self, b: Builder) -> None:  # noqa: B027  Most have nothing to add.
        """Adds stages ahead of the main one."""

    @abstractmethod
    def each_span(self, b: Builder) -> AbstractContextManager[Span]:
        """A context that yields the current task's span, inside a loop if it has several."""

    @abstractmethod
    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        """Emits the loop over a span, or a run of it. It may emit `body` several times."""

    @abstractmethod
    def sweep(self, b: Builder, name: str, size: Size, dtype: DType, body: Body) -> None:
        """Adds a stage that visits `size` elements, which are at most as wide as `dtype`."""


def partial_packet(start: Value, stop: Value) -> Place:
    """The packet at `start`, with the lanes from `stop` on masked off."""
    b = start.builder
    remaining = b.minimum(stop - start, b.lanes).cast(INT32).named("remaining")
    return Place.packet(start, (b.lane_numbers() < remaining).named("active"))
