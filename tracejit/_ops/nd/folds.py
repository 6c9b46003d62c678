"""Reductions and scans along axes. Lanes always run along the axis that is contiguous."""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby
from math import prod

from tracejit._ops.flat.base import A, FlatBase, record, wrap
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import cast, literal
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.scan import as_flagged
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.strided import Strided, coordinate, inverse, moving_as
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, UINT8, UINT32, UINT64
from tracejit.ir.graph import LEAST_BROADCAST, is_broadcast
from tracejit.ir.reductions import identity

# Rows that a lane folds in one pass. With more, their lines would compete for one cache set.
# On a GPU, a block's warps share them.
_ROWS_PER_PASS = {False: 8, True: 256}
_ROWS_IN_LAST_PASS = {False: 16, True: 512}
_SUM = g.Fold(ops.ADD)
_LEAST_COLUMNS = {False: 32, True: 2**13}  # To keep a CPU busy with a scan, and a GPU.


def reduce(x: Strided, op: ops.Op, axes: Collection[int]) -> Strided:
    """Reduces with `op` along `axes`, which the result no longer has."""
    cls, order = type(x.base), x.memory_order()
    kept = [axis for axis in order if axis not in axes]
    shape = tuple([x.shape[axis] for axis in kept])
    if not x.size:
        empty = 0 if op is ops.ADD else identity(op, cls._dtype)
        flat = wrap(cls, literal("reduce", cls._dtype, empty, (prod(shape),)))
    else:
        flat = x.permute(order).flat()
        flat = cast(cls._family[FLOAT32], flat) if cls._dtype is FLOAT16 else flat
        long = (axis for axis in order if x.shape[axis] > 1)
        runs = [
            (folded, prod([x.shape[axis] for axis in run]))
            for folded, run in groupby(long, axes.__contains__)
        ]
        if len(runs) == 1 and len(x.shape) > 1 and is_broadcast(flat._node):
            first = x.shape[order[0]]  # A loop nest can then take it row by row.
            runs = [(True, first), (True, x.size // first)] if runs[0][0] and first > 1 else runs
        inner = 1
        for folded, extent in reversed(runs):
            flat = reduce_axis(flat, op, extent, inner) if folded else flat
            inner *= 1 if folded else extent
    result = Strided(cast(cls, flat), shape)
    result = result if kept == sorted(kept) else result.permute(inverse(kept))
    if op is ops.MUL and x.size > result.size > 0 and is_tracked(x.base):
        return moving_as(result, _product_at_once(x, axes))
    return result


def _product_at_once(x: Strided, axes: Collection[int]) -> Strided:
    """A product in one step, whose derivative needs no partial products that might overflow."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    flat = x.permute([*kept, *[axis for axis in x.memory_order() if axis in axes]]).flat()
    products = reduce_axis(flat, ops.MUL, prod([x.shape[axis] for axis in axes]), 1)
    return Strided(products, tuple([x.shape[axis] for axis in kept]))


def reduce_axis(flat: A, op: ops.Op, length: int, inner: int, one_pass: bool = False) -> A:
    """Folds the middle axis of a flat array that has the shape (outer, length, inner).

    Columns are folded a few rows at a time, which is as accurate as a pairwise sum and gives every
    lane work. `one_pass` saves the memory for the results in between.
    """
    cls, outer = type(flat), flat._size // (length * inner)
    if inner == 1:
        return record(
            cls, g.REDUCE, (outer,), (flat._node,), g.Fold(op, length if outer > 1 else None)
        )
    gpu = cls._family.device.gpu
    while length > 1:
        is_last = one_pass or length <= _ROWS_IN_LAST_PASS[gpu]
        left = 1 if is_last else -(-length // _ROWS_PER_PASS[gpu])
        if outer * left * inner > LEAST_BROADCAST and is_broadcast(flat._node):
            left = max(LEAST_BROADCAST // (outer * inner), 1)  # Or much of it would be stored.
        fold = g.Fold(op, length * inner, width=left * inner)
        flat, length = record(cls, g.REDUCE, (outer * left * inner,), (flat._node,), fold), left
    return flat


def position(x: Strided, op: ops.Op, axis: int) -> Strided:
    """Along an axis, the index of the first NaN or else of the first extreme, in one pass.

    An element and its index are packed into one unsigned word, so they must fit 64 bits together.
    """
    order, dtype, family = x.memory_order(), x.base._dtype, x.base._family
    bits = 8 * dtype.size
    word = family[UINT32 if x.shape[axis] <= 2 ** (32 - bits) else UINT64]
    shift, values = word._dtype.bits - bits, x.permute(order).flat()
    key = ordered_bits(values) if op is ops.MIN else ~ordered_bits(values)
    key = select(values != values, 0, key) if dtype.is_float else key
    index = coordinate(word, x.shape, axis).permute(order)
    packed = Strided((cast(word, key) << shift) | index.flat(), index.shape).permute(inverse(order))
    least = reduce(packed, ops.MIN, (axis,))
    return Strided(least.base & (2**shift - 1), least.shape, least.strides)


def ordered_bits(values: FlatBase) -> FlatBase:
    """Unsigned integers with the same order, in which -0 equals +0. NaN is at either end."""
    dtype = values._dtype
    cls = values._family[UINT8 if dtype is BOOL else dtype.unsigned]
    key = cast(cls, values) if dtype is BOOL else reinterpret_array(cls, values)
    sign = cls._dtype.highest // 2 + 1
    if dtype.is_float:
        return select(values < 0, ~key, key | sign)
    return key ^ sign if dtype.is_signed else key


def sum_together(*values: A) -> A:
    """The sums of flat arrays of one size and type, as the elements of one array."""
    nodes = tuple([value._node for value in values])
    return record(type(values[0]), g.REDUCE, (len(nodes),), nodes, _SUM)


def scan(
    x: Strided, op: ops.Op, axis: int, exclusive: bool = False, reverse: bool = False
) -> Strided:
    """The prefix reduction with `op` along one axis."""
    if not x.size:
        return x.copy()
    order, length, cls = x.memory_order(), x.shape[axis], type(x.base)
    inner = prod([x.shape[other] for other in order[order.index(axis) + 1 :]])
    is_turned = inner > 1 and x.size // length < _LEAST_COLUMNS[cls._family.device.gpu]
    if is_turned:
        order, inner = [*(other for other in order if other != axis), axis], 1
    x = x.permute(order)
    block = length * inner if x.size > length else None
    fold = g.Fold(op, block, exclusive, reverse, inner if inner > 1 else None)
    flat = record(cls, g.SCAN, (x.size,), (x.flat()._node,), as_flagged(fold))
    result = Strided(flat, x.shape).permute(inverse(order))
    return result.copy() if is_turned else result  # The layout must not depend on the size.
