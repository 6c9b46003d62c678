"""The decisions that depend on sizes. They are made at every evaluation, and enter the cache key.

This module is on the hot path, and imports nothing of the compiler's bulk.
"""

from __future__ import annotations

from math import prod

from tracejit.compiler.terms import HUGE, Folding, Reading, Viewing, Writing
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64, DType
from tracejit.ir.reductions import ReduceMode

PRIVATE_BYTES = 2**30  # The most that one launch spends on private copies.
_NEAR_BYTES = 2**19  # What a core's own cache can be trusted to hold.
_SHORT_BLOCK = {False: 129, True: 33}  # On a CPU, and on a GPU.
_TINY_BLOCK = 9
_NARROW_EXTENTS = {(1, 0): 256, (0, 1): 8}  # The most, by strides.
_LONG_ROW = 32  # A transposed operand with shorter rows is gathered from a few streams.
_WORTH_TILES = 2**15
_SPARSE = 8  # Storing a few reads of this share of an array beats copying it.
_COPIED_PER_ATOMIC = 8  # Clearing and merging this many elements costs about one atomic.
_FREE_COPIES = 4096  # So few copied elements cost less than a launch.
# Shared memory for one target. The first size costs no occupancy, even with a few targets.
_BIN_BYTES = (2**13, 2**15)
_LANES_PER_BIN = 128  # With fewer, a block would put about one update in each bin.


def _is_sparse(node: g.Node) -> bool:
    return _SPARSE * prod(node.shape) <= prod(node.operands[0].shape)


def viewing(node: g.Node) -> Viewing:
    strides = node.data.strides
    step = strides[-1] if -1 <= strides[-1] <= 2 else None
    huge = max(node.shape[0], node.operands[0].shape[0]) >= HUGE
    crosses = None
    if step is None and node.data.extents[-1:] >= (_LONG_ROW,) and node.shape[0] >= _WORTH_TILES:
        crosses = next((axis for axis, stride in enumerate(strides) if 0 < abs(stride) <= 2), None)
    narrow = len(strides) == 2 and node.data.extents[0] <= _NARROW_EXTENTS.get(strides, 0)
    is_transpose = crosses == 0 and strides[:-1] == (1,)
    repeats = 0 in strides
    return Viewing(
        len(strides), step, huge, _is_sparse(node), repeats, crosses, is_transpose, narrow
    )


def reading(node: g.Node) -> Reading:
    size = prod(node.operands[0].shape)
    return Reading(node.data.location is not None, size >= HUGE, _is_sparse(node))


def folding(node: g.Node, gpu: bool) -> Folding:
    op, block, exclusive, reverse, width = node.data
    blocked = block is not None and width is None
    short = node.op is g.REDUCE and blocked and block < _SHORT_BLOCK[gpu]
    huge = 2 * max(prod(node.operands[0].shape), block or 0) >= HUGE  # With room to step past.
    length = block if short and block < _TINY_BLOCK and not gpu else None
    counter = INT64 if huge else INT32
    return Folding(op, counter, blocked, short, exclusive, reverse, length, bool(width))


def writing(node: g.Node, gpu: bool, threads: int, expand_threshold: int) -> Writing:
    access, size = node.data, prod(node.shape)
    mode, bin_bytes = access.mode, 0
    if node.op is not g.SCATTER:
        mode = ReduceMode.Direct
    elif access.combine is None or mode is ReduceMode.Permute:
        mode = ReduceMode.NoConflicts
    elif gpu:
        mode, bin_bytes = _on_gpu(access, size, node.dtype, expand_threshold)
    elif mode is ReduceMode.Auto:
        copied = size * (threads - 1)
        if copied == 0 or (
            size <= expand_threshold
            and copied <= _COPIED_PER_ATOMIC * prod(access.lanes) + _FREE_COPIES
            and copied * node.dtype.size <= PRIVATE_BYTES
        ):
            mode = ReduceMode.Expand
        else:
            mode = ReduceMode.Local if access.aggregate else ReduceMode.Direct
    # Min and Max read the target as they go, to drop the lanes that would change nothing.
    far = size * node.dtype.size > _NEAR_BYTES and access.combine not in (ops.MIN, ops.MAX)
    prefetches = far and mode is ReduceMode.Expand
    checked = access.location is not None
    index = node.operands[1]
    source = index.operands[0] if index.op is g.VIEW else index
    affine = source.op is g.IOTA and source.shape == node.shape and source.dtype is INT64
    affine = affine and index.shape == access.lanes
    huge = size >= HUGE
    return Writing(
        checked, huge, access.combine, mode, prefetches, bin_bytes, access.ordered, affine
    )


def _on_gpu(
    access: g.Access, size: int, dtype: DType, expand_threshold: int
) -> tuple[ReduceMode, int]:
    automatic = access.mode is ReduceMode.Auto
    crowded = size <= expand_threshold and size * _LANES_PER_BIN <= prod(access.lanes)
    if access.mode is ReduceMode.Expand or (automatic and crowded):
        for room in _BIN_BYTES:
            if size * max(dtype.size, 4) <= room:  # Narrow types get bins of 32 bits.
                return ReduceMode.Expand, room
    if automatic:
        return ReduceMode.Local if access.aggregate else ReduceMode.Direct, 0
    return ReduceMode.Local if access.mode is ReduceMode.Expand else access.mode, 0
