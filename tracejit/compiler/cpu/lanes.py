"""Moving values between a CPU's lanes, and working through them one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tracejit.compiler.lanes import count_bits
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64, UINT32
from tracejit.ir.kernel import Operand, Value


def shift_lanes(x: Value, distance: int, fill: Operand) -> Value:
    """Moves every element up by `distance` lanes. The lowest lanes take theirs from `fill`."""
    lanes = x.builder.lanes
    sources = [lane - distance if lane >= distance else lanes + lane for lane in range(lanes)]
    return x.builder.shuffle(x, fill, sources)


def reverse_lanes(x: Value) -> Value:
    return x.builder.shuffle(x, x, range(x.builder.lanes)[::-1])


@contextmanager
def each_lane(mask: Value) -> Iterator[Value]:
    """Loops over the numbers of the lanes in `mask`."""
    b = mask.builder
    waiting = b.variable("waiting", b.ballot(mask))
    with b.loop("lane"):
        bits = waiting.get()
        b.loop_while(bits.ne(0))
        yield b.apply(ops.TZCNT, bits).named("lane")
        waiting.set(bits & (bits - 1))


class Group(NamedTuple):
    """The lanes of a packet that have one index."""

    leader: Value  # The lowest lane's number.
    members: Value
    bits: Value  # `members` as a ballot.


@contextmanager
def each_group(index: Value, mask: Value) -> Iterator[Group]:
    """Loops over the sets of lanes in `mask` that have equal indices."""
    b = mask.builder
    waiting = b.variable("waiting", b.ballot(mask))
    with b.loop("group"):
        bits = waiting.get()
        b.loop_while(bits.ne(0))
        leader = b.apply(ops.TZCNT, bits).named("leader")
        members = (index.eq(b.extract(index, leader)) & mask).named("members")
        yield Group(leader, members, b.ballot(members))
        waiting.set(bits ^ b.ballot(members))


def append(count: Value, mask: Value, columns: Sequence[tuple[Value, Value]]) -> Value:
    """Stream compaction: for each (pointer, value), packs the lanes in `mask` at index `count`.

    Gives the new count. Up to a packet beyond it is overwritten.
    """
    b = count.builder
    bits = b.ballot(mask)
    for pointer, value in columns:
        if mask.is_true:
            b.store_packet(pointer, count, value)
        elif b.target.compress and value.dtype.size >= 4:
            b.statement(k.COMPRESS_STORE, pointer, count, b.splat(mask), b.splat(value))
        elif b.target.permute and value.dtype.size == 4 and b.lanes <= 8:
            b.store_packet(pointer, count, b.permute(value, _packing_order(bits)))
        else:
            place = count
            for lane in range(b.lanes):
                b.store(pointer, place, b.extract(value, lane))
                place = place + (bits >> lane & 1).cast(INT64)
    return count + count_bits(bits).cast(INT64)


def _packing_order(bits: Value) -> Value:
    """The permutation that moves the lanes of a ballot to the front, from a table."""
    b = bits.builder

    def look_up() -> Value:
        # For each ballot, the numbers of its lanes, four bits apiece.
        chosen = [[n for n in range(b.lanes) if mask >> n & 1] for mask in range(2**b.lanes)]
        orders = [sum(lane << 4 * place for place, lane in enumerate(lanes)) for lanes in chosen]
        order = b.load(b.table("packing_orders", orders, UINT32), bits.cast(INT64))
        return (order >> b.lane_numbers(UINT32) * 4 & b.lanes - 1).bitcast(INT32).named("order")

    return b.once(("packing order", bits), look_up)
