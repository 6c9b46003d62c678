"""On a CPU, moves elements between runs in memory, one for each lane, and packets of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tracejit.compiler.lanes import regrouped, transposed
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import partial_packet
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import Value
from tracejit.ir.nest import Transfer

_MOST_REGROUPED = 5  # It takes the square of this in shuffles.


class Runs(NamedTuple):
    transfer: Transfer
    start: Value  # Of the first lane's.
    stride: Value
    length: Value

    @property
    def packets(self) -> list[Place] | None:
        """If the runs are so short that they are best taken as a few whole packets, those."""
        b, count = self.start.builder, self.length.number
        if not self.transfer.is_dense or count > _MOST_REGROUPED:
            return None
        return [
            Place.packet(self.start + x * b.lanes, b.constant(True, BOOL)) for x in range(count)
        ]

    @contextmanager
    def squares(self) -> Iterator[tuple[Value, list[Place]]]:
        """Loops over columns, a packet at a time. Gives the first, and where each lane has them."""
        b, count = self.start.builder, self.length
        starts = [self.start + self.stride * lane for lane in range(b.lanes)]
        if not self.transfer.is_long:
            mask = partial_packet(b.constant(0, INT64), count).mask
            yield b.constant(0, INT64), [Place.packet(x, mask) for x in starts]
            return
        with b.range("square", 0, count, b.lanes) as column:
            column = b.minimum(column, count - b.lanes)  # The last overlaps the one before.
            yield column, [Place.packet(x + column, b.constant(True, BOOL)) for x in starts]


def fill(local: Value, runs: Runs, read: Callable[[Place], Value]) -> None:
    """The local array has room for a square, however short the runs are."""
    b = local.builder

    def load(places: list[Place]) -> list[Value]:
        return [b.splat(read(place).cast(local.dtype)) for place in places]

    if (places := runs.packets) is not None:
        count, packets = len(places), load(places)
        for column in range(count):
            packet = regrouped(packets, [lane * count + column for lane in range(b.lanes)])
            b.store_packet(local, column * b.lanes, packet)
        return
    with runs.squares() as (first, places):
        for column, packet in enumerate(transposed(load(places))[: runs.length.number]):
            b.store_packet(local, first * b.lanes + column * b.lanes, packet)


def flush(local: Value, runs: Runs, write: Callable[[Place, Value], None]) -> None:
    b = local.builder

    def load(first: Value, count: int) -> list[Value]:
        return [b.load_packet(local, first * b.lanes + x * b.lanes) for x in range(count)]

    if (places := runs.packets) is not None:
        count, columns = len(places), load(b.constant(0, INT64), len(places))
        sources = [x % count * b.lanes + x // count for x in range(count * b.lanes)]
        for number, place in enumerate(places):
            write(place, regrouped(columns, sources[number * b.lanes :][: b.lanes]))
        return
    with runs.squares() as (first, places):
        columns = load(first, min(runs.length.number or b.lanes, b.lanes))
        columns += columns[:1] * (b.lanes - len(columns))
        for place, packet in zip(places, transposed(columns), strict=True):
            write(place, packet)
