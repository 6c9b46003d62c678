"""Small algorithms across the lanes of a packet: reductions, transposes and votes."""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op
from tracejit.ir.reductions import identity


def masked(op: Op, mask: Value, x: Value) -> Value:
    """`x`, with the identity of `op` in the lanes outside `mask`."""
    return x.builder.splat(x.builder.select(mask, x, identity(op, x.dtype)))


def reduce_lanes(op: Op, x: Value, count: int | None = None) -> Value:
    """Folds the lanes of `x` by `op`, into a uniform value.

    If only the first `count` lanes matter, a power of two, the others must hold the identity.
    """
    b = x.builder
    if (op, x.dtype) in b.target.lane_folds:
        return b.fold_lanes(op, x)
    distance = (count or b.lanes) // 2
    while distance:
        if b.target.gpu:
            opposite = b.permute(x, b.lane_numbers() ^ distance)
        else:
            opposite = b.shuffle(x, x, [lane ^ distance for lane in range(b.lanes)])
        x = b.apply(op, x, opposite)
        distance //= 2
    return b.extract(x, 0)


def transposed(packets: list[Value]) -> list[Value]:
    """Transposes a square of packets on a CPU, in one round of shuffles for each index bit."""
    b, lanes, packets = packets[0].builder, len(packets), packets[:]
    for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
        lower = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        upper = [source + bit for source in lower]
        for low in (number for number in range(lanes) if not number & bit):
            pair = packets[low], packets[low + bit]
            packets[low], packets[low + bit] = b.shuffle(*pair, lower), b.shuffle(*pair, upper)
    return packets


def regrouped(packets: list[Value], sources: list[int]) -> Value:
    """On a CPU, a packet whose lanes are those at `sources` in the packets laid end to end."""
    b, lanes = packets[0].builder, len(sources)
    result = packets[sources[0] // lanes]
    for number in sorted({source // lanes for source in sources}):
        order = [lanes + x % lanes if x // lanes == number else n for n, x in enumerate(sources)]
        result = b.shuffle(result, packets[number], order)
    return result


def first_lane(mask: Value) -> Value:
    """The number of the lowest lane in `mask`, or of any lane if there is none."""
    b = mask.builder
    return (b.apply(ops.TZCNT, b.ballot(mask)) & b.lanes - 1).named("first_lane")


def common_value(x: Value, mask: Value) -> tuple[Value, Value]:
    """The `x` of the first lane in `mask`, and whether all lanes in `mask` have the same."""
    b = x.builder

    def compare() -> tuple[Value, Value]:
        first = b.extract(x, first_lane(mask))
        return first, (~b.any(mask & x.ne(first))).named("agree")

    return b.once(("common value", x, mask), compare)


def count_bits(bits: Value) -> Value:
    return bits.builder.apply(ops.POPCNT, bits)
