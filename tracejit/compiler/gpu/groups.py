"""Combines the lanes of a warp that have one index, so that each index takes a single atomic."""

from __future__ import annotations

from tracejit.compiler.lanes import masked, reduce_lanes
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import UINT32
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op


def peers(index: Value, mask: Value) -> Value:
    """For each lane of `mask`, the ballot of those with its index. The others get zero."""
    b = mask.builder
    return b.select(mask, b.match(b.select(mask, index, -1)), 0).named("peers")


def earlier_lanes(b: Builder) -> Value:
    return ((1 << b.lane_numbers(UINT32)) - 1).named("earlier_lanes")


def combine_lanes(
    op: Op, index: Value, mask: Value, value: Value, every_group: bool
) -> tuple[Value, Value]:
    """The lanes that still have an update to make, and their values.

    A warp with a single index is the cheapest to recognise and to combine. Without `every_group`,
    no other is combined.
    """
    b = mask.builder
    leaders, totals = b.variable("leaders", b.splat(mask)), b.variable("totals", b.splat(value))
    first = (b.apply(ops.TZCNT, b.ballot(mask)) & (b.lanes - 1)).named("first_lane")

    def one_index() -> None:
        leaders.set(mask & b.lane_numbers(UINT32).eq(first))
        totals.set(reduce_lanes(op, masked(op, mask, value)))

    def several() -> None:
        if every_group:
            group = peers(index, mask)
            leaders.set(mask & (group & earlier_lanes(b)).eq(0))
            totals.set(_fold_groups(op, group, value))

    scattered = b.any(mask & index.ne(b.extract(index, first)))
    b.branch(~scattered, "one_index", one_index, several)
    return leaders.get(), totals.get()


def _fold_groups(op: Op, group: Value, value: Value) -> Value:
    """A group's total, in its lowest lane.

    Each lane points to its next peer, takes that one's total, and then points where that one
    does. The reach doubles each round, and a warp of distinct indices needs no round at all.
    """
    b = group.builder
    later = group & ~(earlier_lanes(b) << 1 | 1)
    following = b.variable("following", b.apply(ops.TZCNT, later))  # `b.lanes` if there is none.
    total = b.variable("total", b.splat(value))
    with b.loop("combine"):
        source, own = following.get(), total.get()
        has_peer = source < b.lanes
        b.loop_while(b.any(has_peer))
        lane = source.bitcast(UINT32.signed)
        total.set(b.select(has_peer, b.apply(op, own, b.permute(own, lane)), own))
        following.set(b.select(has_peer, b.permute(source, lane), source))
    return total.get()
