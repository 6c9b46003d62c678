"""A GPU's atomic updates, for every operation and type.

`update` emits one for each lane of a mask, in the way that `method` picks; the manual's table of
them is generated from `method`. `combine_lanes` first merges the lanes of a warp that have one
index, so that each index takes a single atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from tracejit.compiler.lanes import common_value, count_bits, first_lane, masked, reduce_lanes
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, UINT32, DType
from tracejit.ir.kernel import SHARED, SLEEP, Target, Value
from tracejit.ir.ops import Op

# The hardware's float32 addition in global memory reads and writes subnormals as zero. With an
# addend this big, a subnormal target is rounded away in any case, and no sum is subnormal.
_LEAST_SAFE_ADDEND = 2.0**-101
_LONGEST_PAUSE = 255  # Microseconds.


class Method(Enum):
    NATIVE = "atomic"
    AS_INTEGERS = "integer atomic"
    IN_WORD = "word atomic"
    LOOP = "loop"


def method(target: Target, op: Op, dtype: DType) -> Method:
    if (op, dtype) in target.atomics:
        return Method.NATIVE
    if op in (ops.MIN, ops.MAX) and (op, dtype.signed) in target.atomics:
        return Method.AS_INTEGERS
    return Method.IN_WORD if op in (ops.AND, ops.OR, ops.XOR) else Method.LOOP


def is_safe_addend(x: Value) -> Value:
    """Whether the hardware's atomic addition of a float32 is exact despite flushing subnormals."""
    return ~(abs(x) < _LEAST_SAFE_ADDEND)


def update(op: Op, pointer: Value, index: Value, mask: Value, value: Value) -> None:
    """Atomically combines each lane's `value` with the element at its `index`, by `op`.

    For Min and Max on floats, the caller must mask off the lanes whose element starts as NaN.
    """
    b = pointer.builder
    way = method(b.target, op, value.dtype)
    if op is ops.ADD and value.dtype is FLOAT32 and pointer.op is not SHARED:
        b.lane_atomic(op, pointer, index, mask & is_safe_addend(value), value)
        mask = (mask & ~is_safe_addend(value)).named("tiny")
        with b.when(b.any(mask), "tiny", rare=True):
            _add_tiny(pointer, index, mask, value)
    elif way is Method.NATIVE:
        b.lane_atomic(op, pointer, index, mask, value)
    elif way is Method.AS_INTEGERS:
        _extreme_as_integers(op, pointer, index, mask, value)
    elif way is Method.IN_WORD:
        field = _Field(pointer, index)
        others = b.constant(UINT32.highest if op is ops.AND else 0, UINT32)
        b.lane_atomic(op, field.words, field.index, mask, field.replaced(others, value))
    else:
        swap_loop(pointer, index, mask, lambda old: b.apply(op, old, value))


def _add_tiny(pointer: Value, index: Value, mask: Value, value: Value) -> None:
    """Adds what `is_safe_addend` refuses. Zero is common, and only changes -0, with no loop."""
    b = pointer.builder
    zero, negative_zero = (b.constant(x, FLOAT32).bitcast(UINT32) for x in (0.0, -0.0))
    is_zero = mask & value.bitcast(UINT32).eq(zero)
    b.lane_swap(b.retype(pointer, UINT32), index, is_zero, negative_zero, zero)
    swap_loop(pointer, index, mask & value.ne(0), lambda old: old + value)


def _extreme_as_integers(op: Op, pointer: Value, index: Value, mask: Value, value: Value) -> None:
    """Min or Max of floats by integer atomics: negative ones order in reverse, as unsigned."""
    b, signed = pointer.builder, value.dtype.signed
    strongest = -1 if op is ops.MIN else signed.highest  # The NaN that nothing replaces.
    bits = b.select(value.ne(value), strongest, value.bitcast(signed))
    b.lane_atomic(op, pointer, index, mask & (bits >= 0), bits)
    opposite = ops.MAX if op is ops.MIN else ops.MIN
    b.lane_atomic(opposite, pointer, index, mask & (bits < 0), bits.bitcast(signed.unsigned))


class _Field:
    """An element as a part of the narrowest word that can be swapped."""

    def __init__(self, pointer: Value, index: Value) -> None:
        self._dtype = dtype = pointer.dtype
        self._word = dtype.unsigned if dtype.size >= UINT32.size else UINT32
        count = self._word.size // dtype.size
        self.words = pointer.builder.retype(pointer, self._word)
        self.index = index >> count.bit_length() - 1
        self._shift = (index & count - 1).cast(self._word) * dtype.bits

    def of(self, word: Value) -> Value:
        return (word >> self._shift).cast(self._dtype.unsigned).bitcast(self._dtype)

    def replaced(self, word: Value, value: Value) -> Value:
        bits = value.bitcast(self._dtype.unsigned).cast(self._word)
        if self._word.size == self._dtype.size:
            return bits
        return word & ~(self._dtype.unsigned.highest << self._shift) | bits << self._shift


def swap_loop(pointer: Value, index: Value, mask: Value, change: Callable[[Value], Value]) -> Value:
    """Replaces each element with `change` of it, and gives what it replaced.

    Comparing bits ends the loop on NaN too. A lane that would change nothing does not swap.
    """
    b, field = pointer.builder, _Field(pointer, index)
    seen = b.variable("seen", b.gather(field.words, field.index, mask, relaxed=True))
    waiting = b.variable("waiting", b.splat(mask))
    pause = None if pointer.op is SHARED else b.variable("pause", b.constant(0, UINT32))
    with b.loop("retry"):
        expected = seen.get()
        wanted = field.replaced(expected, change(field.of(expected)))
        trying = (waiting.get() & wanted.ne(expected)).named("trying")
        b.loop_while(b.any(trying))
        found = b.lane_swap(field.words, field.index, trying, expected, wanted)
        failed = (trying & found.ne(expected)).named("failed")
        waiting.set(failed)
        seen.set(b.select(failed, found, expected))
        if pause is not None:
            # If every warp retried at once, n updates to one word would take n * n attempts.
            stuck, length = ~b.any(trying & ~failed), pause.get()
            pause.set(b.select(stuck, b.minimum(length * 2 + 1, _LONGEST_PAUSE), length >> 1))
            with b.when(stuck & length.ne(0), "back_off", rare=True):
                b.statement(SLEEP, length)
                fresh = b.gather(field.words, field.index, failed, relaxed=True)
                seen.set(b.select(failed, fresh, expected))
    return field.of(seen.get())


def peers(index: Value, mask: Value) -> Value:
    """For each lane of `mask`, the ballot of those with its index. The others get zero."""
    b = mask.builder
    return b.select(mask, b.match(b.select(mask, index, -1)), 0).named("peers")


def earlier_lanes(b: Builder) -> Value:
    """For each lane, the ballot of the lanes below it."""
    return ((1 << b.lane_numbers(UINT32)) - 1).named("earlier_lanes")


def combine_lanes(op: Op, index: Value, mask: Value, *columns: Value) -> tuple[Value, list[Value]]:
    """Folds the lanes with equal indices. Gives a mask of one lane for each, and the totals."""
    b, group = mask.builder, peers(index, mask)
    leaders = b.variable("leaders", b.splat(mask))
    totals = [b.variable("totals", b.splat(x)) for x in columns]

    def fold(method: Callable[[Value], Value]) -> None:
        for total, x in zip(totals, columns, strict=True):
            total.set(method(x))

    with b.when(b.any(count_bits(group) > 1), "crowded"):
        leaders.set(leads := mask & (group & earlier_lanes(b)).eq(0))
        b.branch(
            count_bits(b.ballot(leads)).eq(1),
            "one_index",
            lambda: fold(lambda x: reduce_lanes(op, masked(op, mask, x))),
            lambda: fold(lambda x: _fold_groups(op, group, x)),
        )
    return leaders.get(), [total.get() for total in totals]


def combine_if_agreed(op: Op, index: Value, mask: Value, value: Value) -> tuple[Value, Value]:
    """Like `combine_lanes`, but it only folds a warp whose lanes all have one index."""
    b = mask.builder
    leaders, totals = b.variable("leaders", b.splat(mask)), b.variable("totals", b.splat(value))
    with b.when(common_value(index, mask)[1], "one_index"):
        leaders.set(mask & b.lane_numbers(UINT32).eq(first_lane(mask)))
        totals.set(reduce_lanes(op, masked(op, mask, value)))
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
