"""The decisions that depend on sizes. They are made at every evaluation, and enter the cache key.

This module is on the hot path, and imports nothing of the compiler's bulk.
"""

from __future__ import annotations

from math import prod

from tracejit.compiler.terms import HUGE, Folding, Reading, Viewing, Writing
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64
from tracejit.ir.reductions import ReduceMode

PRIVATE_BYTES = 2**30  # The most that one launch spends on private copies.
_NEAR_BYTES = 2**19  # What a core's own cache can be trusted to hold.
_SHORT_BLOCK = 12
_SPARSE = 8  # Storing a few reads of this share of an array beats copying it.
_COPIED_PER_ATOMIC = 8  # Clearing and merging this many elements costs about one atomic.
_FREE_COPIES = 4096  # So few copied elements cost less than a launch.


def _is_sparse(node: g.Node) -> bool:
    return _SPARSE * prod(node.shape) <= prod(node.operands[0].shape)


def viewing(node: g.Node) -> Viewing:
    return Viewing(node.data.strides == (1,), _is_sparse(node))


def reading(node: g.Node) -> Reading:
    size = prod(node.operands[0].shape)
    return Reading(node.data.location is not None, size >= HUGE, _is_sparse(node))


def folding(node: g.Node) -> Folding:
    op, block, exclusive, reverse = node.data
    short = node.op is g.REDUCE and block is not None and block < _SHORT_BLOCK
    huge = 2 * max(prod(node.operands[0].shape), block or 0) >= HUGE  # With room to step past.
    return Folding(op, INT64 if huge else INT32, block is not None, short, exclusive, reverse)


def writing(node: g.Node, threads: int, expand_threshold: int) -> Writing:
    access, size = node.data, prod(node.shape)
    mode = access.mode
    if node.op is not g.SCATTER:
        mode = ReduceMode.Direct
    elif access.combine is None or mode is ReduceMode.Permute:
        mode = ReduceMode.NoConflicts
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
    return Writing(access.location is not None, size >= HUGE, access.combine, mode, prefetches)
