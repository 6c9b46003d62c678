"""Chooses each term's attributes from a node's real sizes, such as the strategy of a scatter.

These decisions are made at every evaluation, and enter the cache key. So this is a hot path: each
public function picks plain values out of a node for a cached private one, and the module imports
none of the compiler's bulk.
"""

from __future__ import annotations

import functools
from math import prod
from operator import attrgetter
from typing import Any

from tracejit.compiler.terms import (
    HUGE,
    LONGEST_RUN,
    PLAIN_STRIDES,
    SHORT_BLOCK,
    FoldAttributes,
    GatherAttributes,
    ProductAttributes,
    RollAttributes,
    ScatterAttributes,
    ViewAttributes,
)
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64, DType
from tracejit.ir.reductions import DISTINCT, ReduceMode
from tracejit.ir.sizes import DOMAIN, Size, evaluate

PRIVATE_BYTES = 2**30  # The most that one launch spends on private copies.
_NEAR_BYTES = 2**19  # What a core's own cache can be trusted to hold.
_TINY_BLOCK = 9
_NARROW_EXTENTS = {(1, 0): 256, (0, 1): 8}  # The longest row of a `narrow` view, by its strides.
_LONG_ROW = 32  # An operand with shorter rows is gathered, and not read in tiles or in pieces.
_LEAST_HEIGHT, _TALL_COLUMN = 16, 64
_WORTH_TILES = 2**15
_MOST_IN_RUNS = 2**21  # A larger output gains more from aligned stores, which go around the cache.
_SPARSE = 8  # Storing a few reads of this share of an array beats copying it.
_COPIED_PER_ATOMIC = 8  # Clearing and merging this many elements costs about one atomic.
_PADDED_PER_UPDATE = 10  # Padding costs a third of each thread's copy, and one more copy.
_DENSE_SIZE = 2**26  # Indices into eight such targets have 32 bits.
_ITERATIONS = 8  # A guess at the updates that each lane makes in a region.
_FREE_COPIES = 4096  # So few copied elements cost less than a launch.
# Shared memory for one target. The first size costs no occupancy, even with a few targets.
_BIN_BYTES = (2**13, 2**15)
# Under `JitFlag.Deterministic`, a CPU has about so many tasks, whose lengths are within these.
_TASKS, _SHORTEST_TASK, LONGEST_TASK = 64, 512, 16384
_TABLED_PER_UPDATE = 2  # Merging so many elements of a table costs as much as a queued update.
_LANES_PER_BIN = 128  # With fewer, a block would put about one update in each bin.
# The fields of an `Access` that decide a scatter's attributes. An `Access` cannot be hashed.
_HOW = (
    "combine", "mode", "aggregate", "wraps", "ordered", "narrow", "outer", "deterministic", "slot",
)  # fmt: skip
_how = attrgetter(*_HOW)


def view_attributes(node: g.Node) -> ViewAttributes:
    return _view_attributes(
        node.data.strides, node.data.extents, node.shape[0], node.operands[0].shape[0]
    )


@functools.lru_cache(1024)
def _view_attributes(strides: g.Shape, extents: g.Shape, size: int, source: int) -> ViewAttributes:
    stride = strides[-1] if strides[-1] in PLAIN_STRIDES else None
    crosses = None
    if stride is None and extents and extents[-1] >= _LONG_ROW and size >= _WORTH_TILES:
        near = (axis for axis, outer in enumerate(strides[:-1]) if 0 < abs(outer) <= 2)
        crosses = next(near, None)
    is_long = not extents or extents[-1] >= _LONG_ROW
    narrow = len(strides) == 2 and extents[0] <= _NARROW_EXTENTS.get(strides, 0)
    return ViewAttributes(
        rank=len(strides),
        stride=stride,
        huge=max(size, source) >= HUGE,
        sparse=_SPARSE * size <= source,
        repeats=0 in strides,
        crosses=crosses,
        is_transpose=crosses == 0 and strides[:-1] == (1,),
        narrow=narrow,
        is_long=is_long,
        has_runs=bool(extents) and is_long and stride in (0, 1) and size < _MOST_IN_RUNS,
        is_tall=crosses is not None and size >= _LEAST_HEIGHT * prod(extents[crosses:]),
    )


def roll_attributes(node: g.Node) -> RollAttributes:
    return _roll_attributes(node.data.extents)


@functools.lru_cache(1024)
def _roll_attributes(extents: g.Shape) -> RollAttributes:
    size, is_long = prod(extents), extents[-1] >= _LONG_ROW
    return RollAttributes(len(extents), 2 * size >= HUGE, is_long, is_long and size < _MOST_IN_RUNS)


def gather_attributes(node: g.Node, is_in_region: bool = False) -> GatherAttributes:
    access, source = node.data, node.operands[0].shape[0]
    sparse = not is_in_region and _SPARSE * node.shape[0] <= source
    return _gather_attributes(
        access.location is not None, source >= HUGE, access.wraps, sparse, access.row
    )


@functools.lru_cache(1024)
def _gather_attributes(
    checked: bool, huge: bool, wraps: bool, sparse: bool, row: tuple[int, int]
) -> GatherAttributes:
    return GatherAttributes(checked, huge, wraps, sparse, *row)


def fold_attributes(node: g.Node, gpu: bool) -> FoldAttributes:
    return _fold_attributes(node.data, node.op is g.REDUCE, node.operands[0].shape[0], gpu)


@functools.lru_cache(1024)
def _fold_attributes(fold: g.Fold, reduces: bool, size: int, gpu: bool) -> FoldAttributes:
    op, block, exclusive, reverse, width, deterministic = fold
    blocked = block is not None and width is None
    short = reduces and blocked and (block or 0) < SHORT_BLOCK[gpu]
    length = block if short and (block or 0) < _TINY_BLOCK and not gpu else None
    counter = INT64 if 2 * max(size, block or 0) >= HUGE else INT32  # With room to step past.
    deep = reduces and width is not None and (block or 0) > LONGEST_RUN * width
    tall = gpu and deep and (block or 0) >= _TALL_COLUMN * (width or 0)
    head = op, counter, blocked, short, exclusive, reverse, length
    return FoldAttributes(*head, bool(width), deep, tall, deterministic and gpu)


def product_attributes(node: g.Node) -> ProductAttributes:
    """Half of `HUGE` already counts as huge, since indices may step a tile past each end."""
    return ProductAttributes(2 * max([x.shape[0] for x in (node, *node.operands)]) >= HUGE)


def scatter_attributes(
    node: g.Node, gpu: bool, threads: int, expand_threshold: int
) -> ScatterAttributes:
    access = node.data
    count = _ITERATIONS if node.op is g.UPDATED else max(len(node.operands) - 3, 1) * access.chained
    head = node.op, node.dtype, node.shape[0], access.lanes[0], count, _is_affine(node)
    return _scatter_attributes(
        *head, access.location is not None, _how(access), gpu, threads, expand_threshold
    )


@functools.lru_cache(1024)
def _scatter_attributes(
    op: ops.Op,
    dtype: DType,
    size: int,
    lanes: int,
    count: int,
    affine: bool,
    checked: bool,
    how: tuple[Any, ...],
    gpu: bool,
    threads: int,
    expand_threshold: int,
) -> ScatterAttributes:
    """For a target of `size` elements, to which each of the `lanes` makes `count` updates."""
    access = g.Access("", None, 0, g.SINGLE, **dict(zip(_HOW, how, strict=True)))
    mode, bin_bytes, updates = access.mode, 0, lanes * count
    if op not in (g.SCATTER, g.UPDATED):
        mode = ReduceMode.Direct
    elif _needs_no_atomics(access):
        mode = ReduceMode.NoConflicts
    elif access.outer or access.deterministic:  # These have one method on each kind of machine.
        mode = ReduceMode.Local if gpu else ReduceMode.Expand
    elif gpu:
        mode, bin_bytes = _on_gpu(access, size, updates, dtype, expand_threshold)
    else:
        mode = _on_cpu(access, size, updates, dtype, expand_threshold, threads)
    # Min and Max read the target as they go, to drop the lanes that would change nothing.
    far = size * dtype.size > _NEAR_BYTES and access.combine not in (ops.MIN, ops.MAX)
    if access.deterministic:
        length = evaluate(task_length(DOMAIN, op is g.UPDATED), lambda _: lanes)
        dense = size <= _TABLED_PER_UPDATE * length * count
    else:
        dense = size < _DENSE_SIZE and size * (threads + 3) <= _PADDED_PER_UPDATE * updates
    return ScatterAttributes(
        checked=checked,
        huge=size >= HUGE,
        wraps=access.wraps,
        combine=access.combine,
        mode=mode,
        prefetches=far and mode is ReduceMode.Expand,
        bin_bytes=bin_bytes,
        ordered=access.ordered,
        affine=affine,
        slot=access.slot,
        narrow=access.narrow,
        outer=access.outer,
        deterministic=access.deterministic,
        dense=dense and mode is ReduceMode.Expand and not gpu and not access.outer,
    )


def task_length(lanes: Size, loops: bool) -> Size:
    """How many of the `lanes` one task takes, for a deterministic scatter on a CPU.

    If the scatter is in `loops`, each lane may make any number of updates, so tasks stay short.
    """
    length = lanes // (_TASKS * _SHORTEST_TASK) * _SHORTEST_TASK
    return length.at_least(_SHORTEST_TASK).at_most(_SHORTEST_TASK if loops else LONGEST_TASK)


def _is_affine(node: g.Node) -> bool:
    """Whether a scatter's index is a view of its target's own indices, as in a slice assignment."""
    index = node.operands[1]
    source = index.operands[0] if index.op is g.VIEW else index
    is_own = source.op is g.IOTA and source.shape == node.shape and source.dtype is INT64
    return is_own and index.shape == node.data.lanes and len(node.operands) == 4


def statement_attributes(node: g.Node, is_ordered: bool) -> ScatterAttributes:
    """The attributes of an effect inside a region. If it `is_ordered`, lanes are not combined."""
    access, mode = node.data, ReduceMode.Direct
    if node.op is g.SCATTER:
        if _needs_no_atomics(access):
            mode = ReduceMode.NoConflicts
        elif not is_ordered:
            mode = _with_atomics(access)
    checked, huge = access.location is not None, node.shape[0] >= HUGE
    head = checked, huge, access.wraps, access.combine, mode, False
    return ScatterAttributes(*head, narrow=access.narrow, outer=access.outer)


def _needs_no_atomics(access: g.Access) -> bool:
    return access.combine is None or access.mode in DISTINCT


def _on_cpu(
    access: g.Access, size: int, lanes: int, dtype: DType, expand_threshold: int, threads: int
) -> ReduceMode:
    """Private copies of the target (`Expand`) if clearing and merging them pays, else atomics."""
    if access.mode is not ReduceMode.Auto:
        return access.mode
    copied = size * (threads - 1)
    pays = size <= expand_threshold and copied <= _COPIED_PER_ATOMIC * lanes + _FREE_COPIES
    if copied == 0 or (pays and copied * dtype.size <= PRIVATE_BYTES):
        return ReduceMode.Expand
    return _with_atomics(access)


def _on_gpu(
    access: g.Access, size: int, lanes: int, dtype: DType, expand_threshold: int
) -> tuple[ReduceMode, int]:
    """The mode, and the bytes of shared memory for bins (`Expand`) if the target is crowded."""
    crowded = size <= expand_threshold and size * _LANES_PER_BIN <= lanes
    if access.mode is ReduceMode.Expand or (access.mode is ReduceMode.Auto and crowded):
        for room in _BIN_BYTES:
            if size * max(dtype.size, 4) <= room:  # Narrow types get bins of 32 bits.
                return ReduceMode.Expand, room
    return _with_atomics(access), 0


def _with_atomics(access: g.Access) -> ReduceMode:
    if access.mode is ReduceMode.Direct or (
        access.mode is ReduceMode.Auto and not access.aggregate
    ):
        return ReduceMode.Direct
    return ReduceMode.Local
