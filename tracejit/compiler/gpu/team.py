"""What the warps of one task do together. Every warp must reach these calls."""

from __future__ import annotations

from tracejit.compiler.lanes import masked, reduce_lanes
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import UINT64
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op


def thread_numbers(b: Builder) -> Value:
    return (b.warp * b.lanes + b.lane_numbers()).named("thread")


def share(x: Value, warps: Value | int) -> Value:
    """Each warp offers a uniform `x`, and gets the offers of the given warps."""
    b = x.builder
    offers = b.retype(b.shared("offers", UINT64, b.target.warps), x.dtype)
    b.store(offers, b.warp, x)
    b.statement(k.BARRIER)
    taken = b.load(offers, warps)
    b.statement(k.BARRIER)  # The next exchange uses the same memory.
    return taken


def reduce_warps(op: Op, x: Value) -> Value:
    b, count = x.builder, x.builder.target.warps
    totals = share(x, b.lane_numbers() & (count - 1))
    return reduce_lanes(op, masked(op, b.lane_numbers() < count, totals), count)
