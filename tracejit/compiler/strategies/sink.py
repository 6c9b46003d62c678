"""The interface between a kernel's loop and its outputs, and the simplest output."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.compiler.loops import Span, Tiling
from tracejit.compiler.values import Place, Values
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import DType
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import Size, size_of

LONGEST_RUN = 16  # Packets. A float sum over this many is about as accurate as a pairwise one.
# Gaps of this many elements keep workers off each other's cache lines.
PADDING = 128
# An output this big will have left the cache before it is read, so it is written around it.
_STREAMED_BYTES = 2**24


class Context(NamedTuple):
    b: Builder
    values: Values
    tiling: Tiling
    workers: Size  # How many take part in the main stage.


class Sink:
    """Adds code at fixed points of a kernel. The methods are in the order of that code.

    `packet` may be called twice, for whole packets and for the last one. A *run* is a few packets,
    for sinks that batch their work.
    """

    packets_per_run = 0  # The kernel uses the most that any sink asks for.

    def __init__(self, context: Context, position: int) -> None:
        self.b, self.values, self.tiling, self.workers = context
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

    def finish_run(self) -> None:
        pass

    def finish_span(self, span: Span) -> None:
        pass

    def after(self) -> None:
        """Adds stages behind the main one."""

    def workspace(self, name: str, dtype: DType, count: int) -> Value:
        """Room for `count` elements and some slack, for this worker alone."""
        everyone = self.b.scratch(f"{name}.all", dtype, self.workers * (count + PADDING))
        return self.b.offset(everyone, self.b.worker * (count + PADDING)).named(name)

    def write(self, place: Place, value: Value) -> None:
        """Stores a packet of the output at its own indices."""
        if place.mask.number:
            self._write_whole(place, value)
        elif place.whole is None:
            self.values.store(self.output, place, value)
        else:  # Masked stores are slow on some CPUs, and cannot stream.
            self.b.branch(
                place.whole,
                "whole",
                lambda: self._write_whole(place, value),
                lambda: self.values.store(self.output, place, value),
            )

    def _write_whole(self, place: Place, value: Value) -> None:
        b, output, start = self.b, self.output, place.start
        assert start is not None
        packet = b.splat(value.cast(output.dtype))
        if output.dtype.size * b.lanes < 16:
            return b.store_packet(output, start, packet)
        big = size_of(self.position) // (_STREAMED_BYTES // output.dtype.size)
        return b.branch(
            b.size(f"{output.name}.big", big).ne(0).named("streaming"),
            "stream",
            lambda: b.statement(k.STREAM, output, start, packet),
            lambda: b.store_packet(output, start, packet),
        )


class Store(Sink):
    def packet(self, place: Place) -> None:
        self.write(place, self.values.at(self.position, place))
