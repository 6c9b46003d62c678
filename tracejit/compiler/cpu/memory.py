"""Workspaces that stay in a core's cache, and streaming (non-temporal) stores that bypass it."""

from __future__ import annotations

from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.sink import Sink
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import VIEW
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import Size, size_of

# Gaps of this many elements keep workers off each other's cache lines.
PADDING = 128
READ_AHEAD = 512  # Elements between a load and its prefetch.
# An output this big will have left the cache before it is read, so it is written around it.
_STREAMED_BYTES = 2**24
# On Intel's CPUs a gather waits for earlier streamed stores to reach memory, which takes as long as
# some dozens of packets. A view gathers at the end of each row, so its rows must be this long.
_STREAMED_ROW = 256


def workspace(b: Builder, tiling: ChunkTiling, name: str, dtype: DType, count: int) -> Value:
    """Room for `count` elements and some slack, for this worker alone."""
    everyone = b.scratch(f"{name}.all", dtype, tiling.busy * (count + PADDING))
    return b.offset(everyone, b.worker * (count + PADDING)).named(name)


class CpuSink(Sink[ChunkTiling]):
    """A sink with workspaces, which streams its output if that is large."""

    def workspace(self, name: str, dtype: DType, count: int) -> Value:
        return workspace(self.b, self.tiling, name, dtype, count)

    def write(self, place: Place, value: Value) -> None:
        """Stores a packet of the output at its own indices."""
        if place.mask.is_true:
            self._write_whole(place, value)
        elif place.whole is None:
            place.store(self.output, value)
        else:  # Masked stores are slow on some CPUs, and cannot stream.
            self.b.branch(
                place.whole,
                "whole",
                lambda: self._write_whole(place, value),
                lambda: place.store(self.output, value),
            )

    def _write_whole(self, place: Place, value: Value) -> None:
        b, output, start = self.b, self.output, place.start
        assert start is not None
        packet = b.splat(value.cast(output.dtype))
        if output.dtype.size * b.lanes < 16 or not self.tiling.is_aligned:
            return b.store_packet(output, start, packet)
        big = size_of(self.position) // (_STREAMED_BYTES // output.dtype.size)
        for row in self._gathered_rows():
            big = big.at_most(row // _STREAMED_ROW)
        return b.branch(
            b.size(f"{output.name}.big", big).ne(0).named("streaming"),
            "stream",
            lambda: b.statement(k.STREAM, output, start, packet),
            lambda: b.store_packet(output, start, packet),
        )

    def _gathered_rows(self) -> list[Size]:
        """The lengths of the rows at whose ends the kernel's views gather."""
        views = [(p, x.attribute) for p, x in enumerate(self.values.terms) if x.op is VIEW]
        rows = {x.like: p for p, x in views if x.rank > 1 and not x.narrow}
        return [self.values.extents(position)[-1] for position in rows.values()]


class StreamingStore(CpuSink):
    def packet(self, place: Place) -> None:
        self.write(place, self.values.at(self.position, place))


def _gathers(block: list[Value]) -> bool:
    """Whether a block has a gather outside its rare paths."""
    for value in block:
        usual = value.blocks[1:] if value.blocks and value.attribute == "rare" else value.blocks
        if value.op is k.GATHER or any(map(_gathers, usual)):
            return True
    return False


def stop_streaming_beside_gathers(block: list[Value], gathers: bool = False) -> None:
    """Replaces streaming stores by ordinary ones, in loops that gather for every packet."""
    kept = []
    for value in block:
        if gathers and value.op is k.IF and [x.op for x in value.blocks[0]] == [k.STREAM]:
            kept += value.blocks[1]
            continue
        kept.append(value)
        for inner in value.blocks:
            stop_streaming_beside_gathers(inner, _gathers(inner) if value.op is k.LOOP else gathers)
    block[:] = kept
