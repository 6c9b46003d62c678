"""Prefix reductions and compaction. Each fuses with whatever computes its input."""

from __future__ import annotations

from typing import Any, TypeVar

from tracejit._ops.flat import evaluation, reads, tracking
from tracejit._ops.flat.arguments import Axis
from tracejit._ops.flat.base import (
    A,
    ArrayBase,
    Compound,
    FlatBase,
    Shaped,
    record,
    require_array,
    require_size,
    require_typed,
)
from tracejit._ops.flat.create import arange, copy, view
from tracejit._ops.flat.elementwise import check_accepts, takes_untyped
from tracejit._ops.flat.reduce import (
    combining,
    count,
    counter_type,
    each_array,
    has_axis,
    require_mask,
)
from tracejit._ops.flat.trees import PyTree
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.reductions import ReduceOp
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.recorder import need_values

T = TypeVar("T")

_DETERMINISTIC = int(JitFlag.Deterministic)
_MOST_SPARE = 2**28
_MOST_WASTE = 3  # A result may sit in a buffer this many times its size.


def as_flagged(fold: g.Fold) -> g.Fold:
    """The attributes of a scan, marked as deterministic if `JitFlag.Deterministic` is set."""
    return fold._replace(deterministic=True) if thread.flags & _DETERMINISTIC else fold


def scanned(operation: str, value: PyTree, fold: g.Fold, axis: Axis = 0) -> Any:
    """Implements the prefix reductions. With blocks, `value` may be a pytree of flat arrays."""

    def scan(array: Any) -> Any:
        check_accepts(operation, fold.op, type(array))
        if isinstance(array, Compound):
            return array._scanned(operation, fold, axis)
        if not has_axis(operation, axis):
            return copy(array)
        return record(type(array), g.SCAN, array.shape, (array._node,), as_flagged(fold))

    if fold.block is None:
        return scan(require_typed(operation, "the value", value))
    return each_array(operation, scan, value)


def prefix_reduce(
    op: ReduceOp, value: ArrayBase, axis: Axis = 0, exclusive: bool = True, reverse: bool = False
) -> Any:
    """For each element, those before it combined by `op`; itself too, unless `exclusive`.

    With `reverse`, those after it.
    """
    fold = g.Fold(combining("prefix_reduce", op), None, bool(exclusive), bool(reverse))
    return scanned("prefix_reduce", value, fold, axis)


@takes_untyped
def prefix_sum(value: ArrayBase | Shaped, axis: Axis = 0, reverse: bool = False) -> Any:
    """For each element, the sum of those before it."""
    return scanned("prefix_sum", value, g.Fold(ops.ADD, None, True, bool(reverse)), axis)


@takes_untyped
def cumsum(value: ArrayBase | Shaped, axis: Axis = 0, reverse: bool = False) -> Any:
    """For each element, the sum of it and those before it."""
    return scanned("cumsum", value, g.Fold(ops.ADD, None, False, bool(reverse)), axis)


def _in_blocks(
    operation: str, op: ops.Op, value: T, size: int, exclusive: bool, reverse: bool
) -> T:
    block = require_size(operation, "block_size", size, least=1)
    return scanned(operation, value, g.Fold(op, block, bool(exclusive), bool(reverse)))


def block_prefix_reduce(
    op: ReduceOp, value: T, block_size: int, exclusive: bool = True, reverse: bool = False
) -> T:
    """`prefix_reduce` within each run of `block_size` elements."""
    combine = combining("block_prefix_reduce", op)
    return _in_blocks("block_prefix_reduce", combine, value, block_size, exclusive, reverse)


def block_prefix_sum(value: T, block_size: int, exclusive: bool = True, reverse: bool = False) -> T:
    """`block_prefix_reduce` with `ReduceOp.Add`."""
    return _in_blocks("block_prefix_sum", ops.ADD, value, block_size, exclusive, reverse)


def compress(mask: ArrayBase, /) -> Any:
    """The indices at which `mask` is true, in order. It evaluates at once, to count them."""
    mask = require_array("compress", "the mask", mask)
    require_mask("compress", mask)
    return extract(mask, arange(counter_type(mask), len(mask)))[0]


def extract(mask: FlatBase, *columns: A) -> list[A]:
    """Each column's elements where `mask` is true. All have its size, and are read in one pass."""
    if any(tracking.if_tracked(x._node.entry) for x in columns):
        places = compress(mask)
        return [reads.read_unchecked("compress", x, places) for x in columns]
    need_values("a result whose size depends on a mask")
    total = count(mask)
    # Room for every element saves a second pass over the mask, until that room becomes a burden.
    room = len(mask) if len(mask) <= _MOST_SPARE else int(total)
    padded = [
        record(type(x), g.COMPRESS, (room,), (mask._node, x._node), x._dtype) for x in columns
    ]
    evaluation.eval(padded, total)
    size = int(total)
    if size * _MOST_WASTE >= room:
        return [record(type(x), g.BUFFER, (size,), (), x._node.data) for x in padded]
    chosen = [view(x, 0, 1, size) for x in padded]  # Copies, so as to free the unused memory.
    evaluation.eval(chosen)
    return chosen
