"""A GPU's scans and compaction, in a single pass over memory.

A lane keeps its elements in registers. Totals go up from rows to warps to the task, `LookBack`
gives the total of the earlier tasks, and prefixes come back down.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tracejit.compiler.gpu.atomics import earlier_lanes
from tracejit.compiler.gpu.tiling import OrderedTiling, share
from tracejit.compiler.lanes import count_bits, masked, reduce_lanes
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.reduce import Arithmetic, Total
from tracejit.compiler.strategies.sink import Sink
from tracejit.compiler.strategies.tiling import Span
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT32, INT64, UINT32, UINT64
from tracejit.ir.kernel import VARYING, Operand, Value
from tracejit.ir.sizes import BLOCK, size_of

_NOTHING, _OWN, _RUNNING = range(3)  # What a task has published: see `LookBack`.
Item = TypeVar("Item")


class Scan(Sink[OrderedTiling]):
    """The sink of a scan.

    *Offsets* count a task's elements in the scan's direction, from 0. An element's *depth* is how
    many come before it in its block, or None if the scan has no blocks.
    """

    def before(self) -> None:
        self._fold = self.term.attribute
        self._arithmetic = Arithmetic(self._fold.op, self.term.dtype)
        self._look_back = LookBack(self.b, self.tiling, self._arithmetic, self._fold.deterministic)
        self._neutral = self.b.constant(self._arithmetic.identity, self._arithmetic.narrow)

    def start_span(self, span: Span) -> None:
        b, slots = self.b, range(self.tiling.unrolling.copies)
        self._elements = [b.variable("element", b.splat(self._neutral)) for _ in slots]

    def packet(self, place: Place) -> None:
        x = self.values.at(self.term.operands[0], place).cast(self._arithmetic.narrow)
        self._elements[place.slot].set(masked(self._fold.op, place.mask, x))

    def _in_order(self, items: list[Item]) -> list[Item]:
        return items[::-1] if self._fold.reverse else items

    def _rank(self, number: Value, count: int) -> Value:
        """From a lane's or a warp's number to its place in the scan's direction, or back."""
        return count - 1 - number if self._fold.reverse else number

    def _depth(self, offset: Operand) -> Value | None:
        if not self._fold.blocked:
            return None
        b, counter, tiling = self.b, self._fold.counter, self.tiling
        block = b.size("block", size_of(self.position, BLOCK)).cast(counter)
        first = tiling.tile_start.cast(counter)
        if self._fold.reverse:
            first = block - 1 - (first + (tiling.tile - 1)) % block
        return ((first + b.coerce(offset, INT32).cast(counter)) % block).named("depth")

    def _next_depth(self, depth: Value | None) -> Value | None:
        if depth is None:
            return None
        block = self.b.size("block", size_of(self.position, BLOCK)).cast(depth.dtype)
        return self.b.select((depth + 1).eq(block), 0, depth + 1)

    def _join(self, earlier: Value, x: Value, depth: Value | None, distance: Operand) -> Value:
        """`x`, combined with what ends `distance` elements `earlier` if that is in its block."""
        joined = self.b.apply(self._fold.op, earlier, x)
        if depth is None:
            return joined
        reaches = depth >= self.b.coerce(distance, INT32).cast(depth.dtype)
        return self.b.select(reaches, joined, x)

    def _earlier_lane(self, x: Value, distance: int) -> Value:
        b = self.b
        source = b.lane_numbers() + (distance if self._fold.reverse else -distance)
        has_one = self._rank(b.lane_numbers(), b.lanes) >= distance
        return b.select(has_one, b.permute(x, source), self._neutral)

    def _across_lanes(self, x: Value, count: int, length: int, depth: Value | None) -> Value:
        """Scans totals of `length` elements each, whose last elements are at `depth`."""
        for step in range(count.bit_length() - 1):
            x = self._join(self._earlier_lane(x, 2**step), x, depth, length * 2**step)
        return x

    def finish_span(self, span: Span) -> None:
        b, tiling, width = self.b, self.tiling, self.tiling.unrolling.width
        elements = self._in_order([variable.get() for variable in self._elements])
        origin = (self._rank(b.warp, b.target.warps) * tiling.step).named("origin")
        prefixes, total = [], self._neutral
        for first in range(0, len(elements), width):
            row, total = self._rows(elements[first : first + width], origin, first * b.lanes, total)
            prefixes += row
        carry = self._carry(total, origin)
        results = [self._join(carry, *prefix) for prefix in prefixes]
        if self._fold.exclusive:
            results = [b.apply(self._fold.op, x, self._arithmetic.empty) for x in results]
        results = self._in_order([x.cast(self.term.dtype).named("prefix") for x in results])
        tiling.revisit(span, lambda at: at.store(self.output, results[at.slot]))

    def _rows(
        self, columns: list[Value], origin: Value, start: int, total: Value
    ) -> tuple[list[tuple[Value, Value | None, Value]], Value]:
        """Scans one row in each lane, which begin `start` elements into the warp's span.

        Gives each element's prefix within the span, its depth and its distance from the span
        before; and the span's `total` with these rows included.
        """
        b, width = self.b, len(columns)
        in_packet = self._rank(b.lane_numbers(), b.lanes) * width
        depths, inclusive = [self._depth(origin + start + in_packet)], [columns[0]]
        for x in columns[1:]:
            depths.append(self._next_depth(depths[-1]))
            inclusive.append(self._join(inclusive[-1], x, depths[-1], 1))
        across = self._across_lanes(inclusive[-1], b.lanes, width, depths[-1])
        before = self._join(total, self._earlier_lane(across, 1), depths[0], in_packet + 1)
        own = inclusive
        if self._fold.exclusive:
            earlier = zip([self._neutral, *inclusive[:-1]], depths, strict=True)
            own = [self._join(x, self._neutral, depth, 1) for x, depth in earlier]
        prefixes = [
            (self._join(before, x, depth, column + 1), depth, in_packet + (start + column + 1))
            for column, (x, depth) in enumerate(zip(own, depths, strict=True))
        ]
        last = 0 if self._fold.reverse else b.lanes - 1
        total = b.extract(self._join(total, across, depths[-1], b.lanes * width), last)
        return prefixes, total

    def _carry(self, total: Value, origin: Value) -> Value:
        """The fold of everything before this warp's span."""
        b, tiling, count = self.b, self.tiling, self.b.target.warps
        rank = self._rank(b.lane_numbers(), b.lanes) & (count - 1)  # Of the warp a lane stands for.
        totals = share(total, self._rank(rank, count))
        depth = self._depth((rank + 1) * tiling.step - 1)
        totals = self._across_lanes(totals, count, tiling.step, depth)
        own = b.extract(totals, self._rank(b.constant(count - 1, UINT32), b.lanes))
        first, last = self._depth(0), self._depth(tiling.tile - 1)
        reach = () if first is None or last is None else (first > 0, last >= tiling.tile)
        incoming = self._look_back.exchange(own, *reach).cast(self._arithmetic.narrow)
        lane = self._rank(self._rank(b.warp, count), b.lanes).bitcast(UINT32)
        in_task = b.extract(self._earlier_lane(totals, 1), lane)
        return self._join(incoming, in_task, self._depth(origin), origin + 1).named("carry")


class Compress(Sink[OrderedTiling]):
    """A lane's slot in the output is a count of ballot bits, so a packet's stores are adjacent."""

    def before(self) -> None:
        self._look_back = LookBack(self.b, self.tiling, Arithmetic(ops.ADD, INT64))
        self._mask, self._value = self.term.operands

    def start_span(self, span: Span) -> None:
        b, slots = self.b, range(self.tiling.unrolling.copies)
        self._chosen = b.variable("chosen", b.constant(0, UINT32, VARYING))  # A bit for each slot.
        zero = b.constant(0, self.output.dtype, VARYING)
        is_free = self.values.terms[self._value].op is g.IOTA  # So it needs no register meanwhile.
        self._kept = [] if is_free else [b.variable("value", zero) for _ in slots]

    def packet(self, place: Place) -> None:
        chosen = self.values.at(self._mask, place) & place.mask
        self._chosen.set(self._chosen.get() | chosen.cast(UINT32) << place.slot)
        if self._kept:
            self._kept[place.slot].set(self.values.at(self._value, place).cast(self.output.dtype))

    def finish_span(self, span: Span) -> None:
        b, lanes, count = self.b, self.b.lane_numbers(), self.b.target.warps
        chosen = self._chosen.get()
        counts = share(reduce_lanes(ops.ADD, count_bits(chosen)), lanes & (count - 1))
        own, filled = (
            reduce_lanes(ops.ADD, masked(ops.ADD, lanes < limit, counts), count)
            for limit in (count, b.warp)
        )
        destination = b.offset(self.output, self._look_back.exchange(own)).named("destination")
        for place in self.tiling.places(span.start):
            value = (
                self._kept[place.slot].get() if self._kept else self.values.at(self._value, place)
            )
            mask = (chosen & 1 << place.slot).ne(0)
            index = filled + count_bits(b.ballot(mask) & earlier_lanes(b))
            b.scatter(destination, index.bitcast(INT32), value.cast(self.output.dtype), mask)
            filled = filled + count_bits(b.ballot(mask))


class LookBack:
    """Decoupled look-back (Merrill and Garland): how a task learns the total of all before it.

    A task first publishes its own total, and later the running total that includes it. It adds up
    what its predecessors have published, a warp's worth at a time, back to the nearest running
    total. So it waits only for their loads, and never for their look-back. For a deterministic
    scan, only every 32nd task publishes a running total, and those after it wait for that.

    A published value is cut into 32-bit pieces, and each shares a 64-bit word with the status. Each
    status is written once, so words that agree on it belong together, and no fence is needed.
    """

    def __init__(
        self, b: Builder, tiling: OrderedTiling, arithmetic: Arithmetic, deterministic: bool = False
    ) -> None:
        self._deterministic = deterministic
        self._b, self._tiling, self._arithmetic = b, tiling, arithmetic
        self._pieces = max(arithmetic.wide.size // 4, 1)  # For each value of a total's state.
        self._length = self._pieces * len(arithmetic.initial())
        self._earlier = tiling.reserve(self._length)

    def exchange(self, own: Value, needs: Operand = True, extends: Operand = True) -> Value:
        """The total of the earlier tasks. Every warp must call this, with the same arguments.

        In a scan of blocks, `needs` says whether the task's first block began earlier, and
        `extends` whether its last one did.
        """
        b, arithmetic, ticket = self._b, self._arithmetic, self._tiling.ticket
        first = b.size("tasks", self._tiling.tasks) * self._earlier + 1
        self._words = b.offset(self._tiling.progress, first).named("published")
        needs, extends = (ticket.ne(0) & b.coerce(x, BOOL) for x in (needs, extends))
        own = own.cast(arithmetic.wide)
        incoming = b.variable("incoming", b.constant(arithmetic.identity, arithmetic.wide))
        with b.when(b.warp.eq(0), "first_warp"):
            status = b.select(extends, b.constant(_OWN, UINT32), _RUNNING)
            self._publish(status, arithmetic.initial(own))
            with b.when(needs, "look_back"):
                total = self._look_back()
                incoming.set(total.value())
                with b.when(extends & self._has_running_total(ticket), "extends"):
                    total.add(own)
                    self._publish(b.constant(_RUNNING, UINT32), total.state())
        return share(incoming.get(), 0).named("incoming")

    def _has_running_total(self, task: Value) -> Value:
        b = self._b
        return (task & b.lanes - 1).eq(0) if self._deterministic else b.constant(True, BOOL)

    def _publish(self, status: Value, state: Sequence[Operand]) -> None:
        b, wide = self._b, self._arithmetic.wide
        index = self._tiling.ticket * self._length
        for number, value in enumerate(state):
            bits = b.coerce(value, wide).bitcast(wide.unsigned).cast(UINT64)
            for piece in range(self._pieces):
                word = status.cast(UINT64) << 32 | (bits >> 32 * piece) & UINT32.highest
                place = index + (number * self._pieces + piece)
                b.scatter(self._words, place, word, b.lane_numbers().eq(0), relaxed=True)

    def _read(self, task: Value) -> tuple[Value, list[Value]]:
        """The status and state of a task for each lane. Lanes before the first task repeat it."""
        b, wide = self._b, self._arithmetic.wide
        index, every = b.maximum(task, 0) * self._length, b.constant(True, BOOL)
        words = [
            b.gather(self._words, index + number, every, relaxed=True)
            for number in range(self._length)
        ]
        status = (words[0] >> 32).cast(UINT32)
        for word in words[1:]:
            status = b.select((word >> 32).cast(UINT32).eq(status), status, _NOTHING)
        if self._deterministic:
            is_early = status.eq(_OWN) & self._has_running_total(task)
            status = b.select(is_early, _NOTHING, status)
        values = words
        if self._pieces == 2:
            pairs = zip(words[::2], words[1::2], strict=True)
            values = [low & UINT32.highest | high << 32 for low, high in pairs]
        return status.named("status"), [x.cast(wide.unsigned).bitcast(wide) for x in values]

    def _look_back(self) -> Total:
        b, arithmetic, op = self._b, self._arithmetic, self._arithmetic.op
        nearest = b.variable("nearest", self._tiling.ticket - 1)
        between = b.variable("between", b.constant(arithmetic.identity, arithmetic.wide))
        running = b.variable("running", b.constant(0, UINT32))  # The lanes with a running total.
        seen = [
            b.variable("seen", b.coerce(value, arithmetic.wide, VARYING))
            for value in arithmetic.initial()
        ]
        with b.loop("window"):
            with b.loop("wait"):
                status, state = self._read(nearest.get() - b.lane_numbers(INT64))
                for variable, value in zip(seen, state, strict=True):
                    variable.set(value)
                running.set(b.ballot(status.eq(_RUNNING)))
                b.loop_while((b.ballot(status.eq(_NOTHING)) & _below_lowest(running.get())).ne(0))
            nearer = (_below_lowest(running.get()) >> b.lane_numbers(UINT32) & 1).ne(0)
            part = reduce_lanes(op, masked(op, nearer, seen[0].get()))
            between.set(b.apply(op, between.get(), part))
            b.loop_while(running.get().eq(0))
            nearest.set(nearest.get() - b.lanes)
        lane = b.apply(ops.TZCNT, running.get())
        total = Total(b, arithmetic, [b.extract(variable.get(), lane) for variable in seen])
        total.add(between.get())
        return total


def _below_lowest(bits: Value) -> Value:
    """The bits below the lowest one that is set. If none is, that is all of them."""
    return (bits - 1) & ~bits
