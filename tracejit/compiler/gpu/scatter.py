"""A GPU's effects that update their target with atomics, directly or through shared memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tracejit.compiler import rows
from tracejit.compiler.gpu.atomics import (
    combine_if_agreed,
    combine_lanes,
    earlier_lanes,
    is_safe_addend,
    peers,
    swap_loop,
    update,
)
from tracejit.compiler.gpu.tiling import WarpTiling, thread_numbers
from tracejit.compiler.lanes import count_bits
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.effect import Effect
from tracejit.compiler.strategies.tiling import Span
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT32
from tracejit.ir.kernel import Value
from tracejit.ir.reductions import ReduceMode, identity
from tracejit.ir.sizes import size_of

_MOST_BYTES = 47 * 1024  # For all targets. A block has 48 KiB, and the warps' exchanges need some.
_ROW = k.ROW_BYTES // FLOAT32.size


class AtomicScatter(Effect[WarpTiling]):
    """One atomic for each lane (`Direct`), or for each distinct index in a warp."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        for link in links:
            term = self.values.terms[link]
            is_wide = term.row_length % 2 == 0 and self.b.target.adds_rows
            if is_wide and self.combine is ops.ADD and term.dtype is FLOAT32:
                self._add_rows(*self.row(link, place))
                continue
            for index, mask, value in self.updates([link], place):
                self._update(index, self.only_improving(self.output, index, mask, value), value)

    def add_packet(self, start: Value, mask: Value, value: Value) -> None:
        index = start + self.b.lane_numbers(start.dtype)
        update(ops.ADD, self.output, index, mask, value.cast(self.output.dtype))

    def _update(self, index: Value, mask: Value, value: Value) -> None:
        if self.term.attribute.mode is not ReduceMode.Direct:
            mask, (value,) = combine_lanes(self.combine, index, mask, value)
        update(self.combine, self.output, index, mask, value)

    def _add_rows(self, target: Place, columns: list[Value]) -> None:
        """Emits one vector atomic for each piece of a row, or scalar ones if an addend is tiny."""
        b, mask = self.b, target.mask
        if self.term.attribute.mode is not ReduceMode.Direct:
            mask, columns = combine_lanes(ops.ADD, target.index, mask, *columns)
        for start, stop in rows.pieces(self.output, len(columns)):
            first, piece = rows.element(target, len(columns), start).index, columns[start:stop]
            whole = functools.reduce(operator.and_, map(is_safe_addend, piece), mask)
            b.statement(k.ADD_ROWS, self.output, *map(b.splat, (first, whole, *piece)))
            with b.when(b.any(mask & ~whole), "apart"):
                for column, value in enumerate(piece):
                    update(ops.ADD, self.output, first + column, mask & ~whole, value)


class BinnedScatter(AtomicScatter):
    """Scatter-reduces into bins in shared memory, which each task finally adds to the target.

    Bins are at least 32 bits wide, since narrower ones have no atomics. A small target fills its
    room with several copies, so that the lanes of a warp do not meet. If other targets have left no
    room, or a scan keeps tasks short, this is just an `AtomicScatter`.
    """

    def before(self) -> None:
        super().before()
        b, dtype, room = self.b, self.output.dtype, self.term.attribute.bin_bytes
        self._fits = self.tiling.has_long_spans and b.shared_bytes + room <= _MOST_BYTES
        if not self._fits:
            return
        narrow = FLOAT32 if dtype is FLOAT16 else INT32 if dtype.is_signed else UINT32
        wide = narrow if dtype.size < narrow.size else dtype
        self._neutral = b.constant(identity(self.combine, dtype), wide)
        self._bins = b.shared(f"{self.output.name}.bins", wide, room // wide.size)
        # With an odd stride, the copies of one bin are in different banks.
        stride = (size_of(self.position) // 2 * 2 + 1).at_most(room // wide.size)
        copies = (room // wide.size // stride).at_most(b.lanes)
        self._stride, self._copies = b.size("stride", stride), b.size("copies", copies)

    def start_span(self, span: Span) -> None:
        if not self._fits:
            return
        b, used = self.b, self._stride * self._copies
        with b.range("clear", 0, used, b.target.warps * b.lanes) as first:
            index = first.cast(INT32) + thread_numbers(b)
            b.scatter(self._bins, index, self._neutral, index < used.cast(INT32))
        b.statement(k.BARRIER)
        copy = b.lane_numbers() % self._copies.cast(INT32)
        self._own = (copy * self._stride.cast(INT32)).named("own_copy")

    def apply(self, links: Sequence[int], place: Place) -> None:
        if not self._fits:
            return super().apply(links, place)
        for index, mask, value in self.updates(links, place):
            index, value = index.cast(INT32), value.cast(self._bins.dtype)
            # Any other atomic in shared memory is a loop, which lanes that meet would go round.
            if self.combine is ops.MUL or value.dtype not in (INT32, UINT32):
                mask, value = combine_if_agreed(self.combine, index, mask, value)
            update(self.combine, self._bins, self._own + index, mask, value)
        return None

    def finish_span(self, span: Span) -> None:
        if not self._fits:
            return
        b, size = self.b, self.values.size(self.position)
        threads = b.target.warps * b.lanes
        b.statement(k.BARRIER)
        with b.range("merge", b.warp.cast(size.dtype) * b.lanes, size, threads) as first:
            index = first.cast(INT32) + b.lane_numbers()
            inside = (index < size.cast(INT32)).named("inside")
            total = b.variable("total", b.splat(self._neutral))
            with b.range("copy", 0, self._copies) as copy:
                part = b.load(self._bins, (copy * self._stride).cast(INT32) + index, inside)
                total.set(b.apply(self.combine, total.get(), part))
            self._merge(index, inside, total.get().cast(self.output.dtype))

    def _merge(self, index: Value, inside: Value, total: Value) -> None:
        b, bits = self.b, total.dtype.unsigned
        mask = inside & total.bitcast(bits).ne(self._neutral.cast(total.dtype).bitcast(bits))
        if self.combine is ops.ADD and total.dtype is FLOAT32 and b.target.adds_rows:
            mask = mask & ~self._merge_rows(index, mask & is_safe_addend(total), total)
        mask = self.only_improving(self.output, index, mask, total)
        update(self.combine, self.output, index, mask, total)

    def _merge_rows(self, index: Value, mask: Value, total: Value) -> Value:
        """Adds each whole row of `mask` with one instruction, and gives the lanes so dealt with."""
        b, lanes, full = self.b, self.b.lane_numbers(), 2**_ROW - 1
        whole = (b.ballot(mask) >> (lanes & -_ROW).bitcast(UINT32) & full).eq(full)
        columns = [total] + [b.permute(total, lanes + column) for column in range(1, _ROW)]
        b.statement(k.ADD_ROWS, self.output, index, whole & (lanes & _ROW - 1).eq(0), *columns)
        return whole


class Fetch(Effect[WarpTiling]):
    """Atomic updates that tell each lane what it replaced. Masked-off lanes get zero."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        dtype = self.output.dtype
        operands = [self.values.at(x, place).cast(dtype) for x in self.term.operands[3:]]
        target = self.values.checked_place(self.position, place, self.position)
        if self.term.op is g.INCREMENT:
            found = self._increment(target.index, target.mask)
        elif self.term.op is g.EXCHANGE:
            found = self._exchange(target.index, target.mask, *operands)
        else:
            found = self._compare_swap(target.index, target.mask, *operands)
        self.bind_fetched(place, self.b.select(target.mask, found, 0).named("found"))

    @property
    def _is_narrow(self) -> bool:
        return self.output.dtype.size < UINT32.size

    def _increment(self, index: Value, mask: Value) -> Value:
        """Lanes often share one counter, so each group takes its slots in one step."""
        b, dtype, group = self.b, self.output.dtype, peers(index, mask)
        rank, count = count_bits(group & earlier_lanes(b)), count_bits(group).cast(dtype)
        leads = (mask & rank.eq(0)).named("leads")
        if self._is_narrow:
            first = swap_loop(self.output, index, leads, lambda old: old + count)
        else:
            first = b.lane_atomic(ops.ADD, self.output, index, leads, count)
        return b.permute(first, b.apply(ops.TZCNT, group).bitcast(INT32)) + rank.cast(dtype)

    def _exchange(self, index: Value, mask: Value, value: Value) -> Value:
        if self._is_narrow:
            return swap_loop(self.output, index, mask, lambda old: value)
        return self.b.lane_atomic(None, self.output, index, mask, value)

    def _compare_swap(self, index: Value, mask: Value, value: Value, expected: Value) -> Value:
        b, dtype = self.b, self.output.dtype
        value, expected = value.bitcast(dtype.unsigned), expected.bitcast(dtype.unsigned)
        bits = b.retype(self.output, dtype.unsigned)
        if self._is_narrow:
            found = swap_loop(bits, index, mask, lambda old: b.select(old.eq(expected), value, old))
        else:
            found = b.lane_swap(bits, index, mask, expected, value)
        return found.bitcast(dtype)
