"""A queue of scatter updates, for a target that only one worker writes. Start at `Queue`.

Updates are applied in one tight loop, which has no masks to test and can prefetch. Consecutive
updates with one index, such as the samples of a pixel, are first joined into one, since each would
have to wait for the store before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracejit.compiler import rows
from tracejit.compiler.cpu.lanes import append, shift_lanes
from tracejit.compiler.cpu.memory import PADDING
from tracejit.compiler.lanes import count_bits, reduce_lanes
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64, UINT32, DType
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.ops import MAX, MIN, Op
from tracejit.ir.sizes import Size

_UNROLL = 8
_PREFETCH_DISTANCE = 64
_BATCH = 32  # Packets, which should all stay in the nearest cache.
_SHORT_BATCH = 8  # So few let cache misses on the inputs overlap with those on the target.


def packets_per_run(pushes: int, prefetches: bool) -> int:
    """How many packets to queue between drains, if the kernel pushes so many times for each."""
    return min(max(_BATCH // pushes, 1), _SHORT_BATCH if prefetches else LONGEST_RUN)


class QueueLayout(NamedTuple):
    """An index counts rows of `width` elements, and an update has the first `columns` of one."""

    index_type: DType
    dtype: DType  # The type of queued values. It may be narrower than the target's.
    columns: int
    width: int
    pushes: int  # For each packet.
    prefetches: bool


class QueueStorage:
    """Scratch for `count` queues. Each is full at `most` updates, or by default a few packets."""

    def __init__(self, b: Builder, layout: QueueLayout, count: Size, most: int = 0) -> None:
        self.layout = layout
        # Entries that stay in the queue between runs, so that their prefetches have time to arrive.
        # A packet of rows has enough loads under way by itself.
        self.lag = _PREFETCH_DISTANCE if layout.prefetches and layout.width == 1 else 0
        self.full = self.lag + (most or _SHORT_BATCH * b.lanes)
        # An odd number of packets, or the columns would compete for the same cache sets.
        packets = self.full // b.lanes + (LONGEST_RUN + 1) * layout.pushes + 1
        self._room = (packets + PADDING // b.lanes | 1) * b.lanes
        self._indices = b.scratch("queued_indices", layout.index_type, count * self._room)
        self._values = b.scratch("queued_values", layout.dtype, count * self._room * layout.columns)

    def queue(self, number: Value) -> list[Value]:
        """Pointers to the indices of the queue with this number, and to each of its columns."""
        b, columns = number.builder, self.layout.columns
        starts = [(number * columns + column) * self._room for column in range(columns)]
        values = [b.offset(self._values, start).named("queued_values") for start in starts]
        return [b.offset(self._indices, number * self._room).named("queued_indices"), *values]


class Queue:
    """Emits the code for queue `number` of a storage, whose updates go to `target` by `combine`."""

    def __init__(self, storage: QueueStorage, number: Value, target: Value, combine: Op) -> None:
        self.b = b = target.builder
        self._target, self._combine = target, combine
        self._lag, self._full, self._width = storage.lag, storage.full, storage.layout.width
        self._indices, *self._columns = storage.queue(number)
        self._length = b.variable("queued", b.constant(0, INT64))
        # Narrow updates are joined only once, or the first would become a running sum.
        self._is_narrow = storage.layout.dtype is not target.dtype
        self._settled = b.variable("settled", b.constant(0, INT64))

    def push(
        self, index: Value, mask: Value, values: Sequence[Value], usually_all: bool = False
    ) -> None:
        """Appends the lanes in `mask`. With `usually_all`, whole packets get a faster path."""
        b, entries = self.b, [index.cast(self._indices.dtype)]
        entries += [value.cast(self._columns[0].dtype) for value in values]

        def put(mask: Value) -> None:
            self._length.set(append(self._length.get(), mask, self._placed(entries)))

        if not usually_all:
            return put(mask)
        return b.branch(
            b.any(~mask), "some", lambda: put(mask), lambda: put(b.constant(True, BOOL))
        )

    def _placed(self, entries: Sequence[Value]) -> list[tuple[Value, Value]]:
        return list(zip((self._indices, *self._columns), entries, strict=True))

    def _move(self, source: Value, destination: Value) -> None:
        for column in (self._indices, *self._columns):
            self.b.store_packet(column, destination, self.b.load_packet(column, source))

    def join_runs(self) -> None:
        """Combines consecutive updates with one index, in place. That keeps it out of each push."""
        b, length = self.b, self._length.get()
        settled = self._settled.get() if self._is_narrow else b.constant(0, INT64)
        whole = (((length - settled) & -b.lanes) + settled).named("whole")
        end = b.variable("joined", settled)
        with b.range("entry", settled, whole, b.lanes) as first:
            index, start = b.load_packet(self._indices, first).named("index"), end.get()
            # The lanes that have the index of the one before them.
            repeats = (b.ballot(index.eq(shift_lanes(index, 1, 0))) & 2**b.lanes - 2).named("runs")

            def join() -> None:
                values = [b.load_packet(column, first) for column in self._columns]
                b.branch(
                    repeats.eq(2**b.lanes - 2),
                    "one_run",
                    lambda: end.set(self._as_one(start, index, values)),
                    lambda: end.set(self._as_several(start, index, values, repeats)),
                )

            def keep() -> None:
                with b.when(start < first, "moves"):
                    self._move(first, start)
                end.set(start + b.lanes)

            b.branch(count_bits(repeats) >= max(b.lanes * 3 // 8, 2), "in_runs", join, keep)
        with b.when(end.get() < whole, "shorter"):
            self._move(whole, end.get())
        self._length.set(end.get() + (length - whole))

    def _as_one(self, end: Value, index: Value, values: list[Value]) -> Value:
        """Stores a packet that has a single index as one update at `end`. Gives the new end."""
        totals = [reduce_lanes(self._combine, x) for x in values]
        for column, value in self._placed([self.b.extract(index, 0), *totals]):
            self.b.store(column, end, value)
        return end + 1

    def _as_several(self, end: Value, index: Value, totals: list[Value], repeats: Value) -> Value:
        """Stores a packet's runs as one update each, by a segmented scan. Gives the new end."""
        b, joined = self.b, repeats
        for distance in (1 << step for step in range(b.lanes.bit_length() - 1)):
            sums = [b.apply(self._combine, shift_lanes(x, distance, x), x) for x in totals]
            totals = [b.select(_lanes(joined), *x) for x in zip(sums, totals, strict=True)]
            joined = joined & joined << distance
        return append(end, _lanes(~(repeats >> 1)), self._placed([index, *totals]))

    @property
    def length(self) -> Value:
        return self._length.get()

    @property
    def is_full(self) -> Value:
        return self._length.get() >= self._full

    def drain(self, joins: bool = True) -> None:
        """Applies all but the last few updates, which move to the front."""
        if joins and self._combine not in (MIN, MAX):  # Few of theirs get as far as the queue.
            self.join_runs()
        b, length = self.b, self._length.get()
        step = _UNROLL if self._width == 1 else b.lanes
        due = (b.maximum(length - self._lag, 0) & -step).named("due")
        with b.range("batch", 0, due, step) as first:
            if self._width > 1:
                values = [b.load_packet(column, first) for column in self._columns]
                values += [b.constant(0, values[0].dtype, VARYING)] * (self._width - len(values))
                _add_rows(self._target, b.load_packet(self._indices, first), values)
            else:
                for number in range(_UNROLL):
                    if self._lag:
                        coming = b.load(self._indices, first + (number + self._lag))
                        b.statement(k.PREFETCH, self._target, coming)
                    self._apply(first + number)
        self._length.set(length - due)
        if self._is_narrow:
            self._settled.set(length - due)
        with b.range("kept", 0, length - due, b.lanes) as entry:
            self._move(due + entry, entry)

    def empty(self) -> None:
        """Applies the remaining updates one by one. The queue cannot be used afterwards."""
        with self.b.range("rest", 0, self._length.get()) as entry:
            self._apply(entry)

    def _apply(self, entry: Value) -> None:
        b, target = self.b, self._target
        first = b.load(self._indices, entry).named("index") * self._width
        for number, column in enumerate(self._columns):
            value = b.load(column, entry).cast(target.dtype).named("update")
            old = b.load(target, first + number)
            b.store(target, first + number, b.apply(self._combine, old, value))


def _lanes(bits: Value) -> Value:
    """The mask whose ballot is `bits`."""
    b = bits.builder
    return (bits & b.constant_array(2 ** np.arange(b.lanes), UINT32)).ne(0)


def _add_rows(pointer: Value, index: Value, columns: Sequence[Value]) -> None:
    """Every lane adds its row, to memory that only this worker has."""
    b, length = pointer.builder, len(columns)
    ends = rows.pieces(pointer, length)
    if ends[-1][0] == length - 1:  # A single element is no row.
        ends[-2:] = [(ends[-2][0], length - 2), (length - 2, length)]
    for start, stop in ends:
        operands = (index * length + start, b.constant(True, BOOL), *columns[start:stop])
        b.statement(k.ADD_ROWS, pointer, *map(b.splat, operands))
