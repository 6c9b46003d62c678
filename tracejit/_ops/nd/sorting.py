"""Stable sorts, and searches. NaN is the largest number, and -0 equals +0.

NumPy sorts for the CPU. On the GPU nothing waits, and the kernels do not depend on the size. A pass
finds where each element goes and scatters it there: once for short rows, by counting the elements
that go before it, and once for each digit of the key otherwise. Start at `_on_device`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tracejit._ops.flat import evaluation, reads, writes
from tracejit._ops.flat.base import FlatBase, record, wrap
from tracejit._ops.flat.bits import popcnt
from tracejit._ops.flat.convert import argument, cast
from tracejit._ops.flat.create import empty, zeros
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.nd import folds, host
from tracejit._ops.nd.strided import Strided, coordinate
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT64, UINT64, HostArray
from tracejit.ir.reductions import ReduceMode

_LONGEST_COUNTED = 256  # So many comparisons cost an element about as much as the radix passes do.
_DIGIT_BITS = 4  # With more, the table of counts costs what the fewer passes save.
_TILE_BITS = 6
_TILE = 1 << _TILE_BITS  # Elements whose digits' bits share a word.
_STEPS_TOGETHER = 4  # A search's steps are rounded up to a multiple, so that sizes share kernels.
_read = partial(reads.read_unchecked, "sort")


def sort(x: Strided, axis: int, descending: bool = False) -> Strided:
    """The elements in order along an axis."""
    if x.shape[axis] < 2 or not x.size:
        return x.copy()
    if x.is_tracked:
        return reordered(x, argsort(x, axis, descending), axis)
    if x.base._family.device.gpu:
        return _on_device(x, axis, descending, wants_indices=False)

    along = axis - len(x.shape)

    def fill(out: HostArray, values: HostArray) -> None:
        out[...] = values
        out.sort(along, kind="stable" if out.itemsize == 1 else None)
        # NumPy's unstable sort is many times faster, and only zeros can tell the difference.
        if out.dtype.kind == "f" and not out.all():
            before, after = np.moveaxis(values, along, -1), np.moveaxis(out, along, -1)
            after[after == 0] = before[before == 0]

    result = host.call("sort", type(x.base), x.shape, fill, _flipped(x, axis) if descending else x)
    return _flipped(result, axis) if descending else result


@unwatched
def argsort(x: Strided, axis: int, descending: bool = False) -> Strided:
    """The int64 indices that sort along an axis. Equal elements keep their order."""
    cls = x.base._family[INT64]
    if x.shape[axis] < 2 or not x.size:
        return Strided(zeros(cls, x.size), x.shape)
    if cls._family.device.gpu:
        return _on_device(x, axis, descending, wants_indices=True)

    along = axis - len(x.shape)

    def fill(out: HostArray, values: HostArray) -> None:
        order = np.argsort(values, along, kind="stable")
        out[...] = out.shape[along] - 1 - np.flip(order, along) if descending else order

    return host.call("argsort", cls, x.shape, fill, _flipped(x, axis) if descending else x)


def reordered(x: Strided, order: Strided, axis: int) -> Strided:
    """Along an axis, the elements at indices that need no check."""
    strides = tuple([stride * (one != axis) for one, stride in enumerate(x.strides)])
    starts = Strided(x.base, x.shape, strides, x.offset).positions().flat()
    index = starts + order.flat() * argument(type(starts), x.strides[axis])
    return Strided(_read(x.base, index), x.shape)


def _flipped(x: Strided, axis: int) -> Strided:
    strides = tuple([-stride if one == axis else stride for one, stride in enumerate(x.strides)])
    return Strided(x.base, x.shape, strides, x.offset + x.strides[axis] * (x.shape[axis] - 1))


def _on_device(x: Strided, axis: int, descending: bool, wants_indices: bool) -> Strided:
    last, family = len(x.shape) - 1, x.base._family
    x = x.move_axis(axis, last)
    shape = (x.size // x.shape[last], x.shape[last])
    counter = family.counter(2 * x.size)
    columns = [x.flat()]
    evaluation.eval(columns)
    if wants_indices:
        columns.append(coordinate(counter, shape, 1).flat())
    if shape[1] <= _LONGEST_COUNTED:
        places = _places_by_counting(_key(columns[0], descending), counter, shape)
    else:
        bits = 1 if x.base._dtype is BOOL else 8 * x.base._dtype.size
        places = _places_by_digit(columns[0], descending, 0, counter, shape)
        for shift in range(_DIGIT_BITS, bits, _DIGIT_BITS):
            columns = _placed(columns, places)
            places = _places_by_digit(columns[0], descending, shift, counter, shape)
    (flat,) = _placed([cast(family[INT64], columns[1]) if wants_indices else columns[0]], places)
    return Strided(flat, x.shape).move_axis(last, axis)


def _key(values: FlatBase, descending: bool) -> FlatBase:
    """Unsigned integers with the same order. Computing them again is cheaper than moving them."""
    key = folds.ordered_bits(values)
    highest = key._dtype.highest
    key = select(values != values, highest, key) if values._dtype.is_float else key
    return key ^ argument(type(key), highest if descending else 0)


def _placed(columns: Sequence[FlatBase], places: FlatBase) -> list[FlatBase]:
    """Each column with its elements moved to `places`, which is a permutation. It evaluates."""

    def scattered(x: FlatBase) -> FlatBase:
        cls, mode = type(x), ReduceMode.NoConflicts
        target = empty(cls, len(x))
        node = writes.updated("sort", None, target, [x], places, True, mode, checked=False)
        return wrap(cls, node)

    results = [scattered(x) for x in columns]
    evaluation.eval(results)
    return results


def _coordinates(counter: type[FlatBase], shape: g.Shape) -> list[FlatBase]:
    return [coordinate(counter, shape, axis).flat() for axis in range(len(shape))]


def _places_by_counting(keys: FlatBase, counter: type[FlatBase], shape: g.Shape) -> FlatBase:
    """Where each element goes in a stable sort of its row, by comparing it with all the others."""
    rows, length = shape
    pairs = (rows, length, length)
    own = Strided(keys, pairs, (length, 0, 1)).flat()
    other = Strided(keys, pairs, (length, 1, 0)).flat()
    _, other_column, own_column = _coordinates(counter, pairs)
    is_before = select(other_column < own_column, other <= own, other < own)
    ranks = folds.reduce_axis(cast(counter, is_before), ops.ADD, length, length, one_pass=True)
    return _coordinates(counter, shape)[0] * argument(counter, length) + ranks


def _places_by_digit(
    values: FlatBase, descending: bool, shift: int, counter: type[FlatBase], shape: g.Shape
) -> FlatBase:
    """Where each element goes in a stable sort of its row by one digit.

    A tile's digits are stored as one word for each bit. Population counts of those give both how
    often a digit occurs in the tile and an element's rank among its equals, so neither is stored.
    One scan of the counts, ordered by row, digit and tile, says where each run of equals starts.
    """
    (rows, length), word = shape, values._family[UINT64]
    tiles, digits = -(-length // _TILE), 1 << _DIGIT_BITS
    row_length, row_tiles = argument(counter, length), argument(counter, tiles)

    def digit_of(elements: FlatBase) -> FlatBase:
        key = _key(elements, descending)
        return cast(counter, (key >> argument(type(key), shift)) & (digits - 1))

    def bit_at(position: FlatBase) -> FlatBase:
        return word(1) << cast(word, position)

    def members(tile: FlatBase, digit: FlatBase, end: FlatBase) -> FlatBase:
        """How many of a tile's first elements have that digit."""
        found = bit_at(end) - 1  # A shift past the width gives 0, and so every bit.
        for bit, plane in enumerate(planes):
            ones = _read(plane, tile)
            found = found & select((digit & (1 << bit)) != 0, ones, ~ones)
        return cast(counter, popcnt(found))

    row, column = _coordinates(counter, (rows, tiles * _TILE))
    digit = digit_of(_read(values, row * row_length + column, column < row_length))
    own = bit_at(column & (_TILE - 1))
    planes = [
        folds.reduce_axis(own & ((digit & (1 << bit)) != 0), ops.OR, _TILE, 1)
        for bit in range(_DIGIT_BITS)
    ]

    row, digit, tile = _coordinates(counter, (rows, digits, tiles))
    counts = members(row * row_tiles + tile, digit, row_length - tile * _TILE)
    starts = record(counter, g.SCAN, counts.shape, (counts._node,), g.Fold(ops.ADD, None, True))

    row, column = _coordinates(counter, shape)
    digit, tile = digit_of(values), column >> _TILE_BITS
    start = _read(starts, (row * digits + digit) * row_tiles + tile)
    return start + members(row * row_tiles + tile, digit, column & (_TILE - 1))


def precedes(a: FlatBase, b: FlatBase, or_equals: bool = False) -> FlatBase:
    """Where one flat array sorts before another."""
    if a._dtype is BOOL:
        return ~a | b if or_equals else ~a & b
    if not a._dtype.is_float:
        return a <= b if or_equals else a < b
    return (a <= b) | (b != b) if or_equals else ~(a >= b) & (a == a)


def bisect(columns: Sequence[FlatBase], size: int, is_before: Callable[..., FlatBase]) -> FlatBase:
    """For each of `size` lanes, how many leading entries pass a test that no later one passes.

    The test is given an element of each column. The result is int64, and lazy.
    """
    length, family = len(columns[0]), columns[0]._family
    if not length or not size:
        return zeros(family[INT64], size)
    counter = family.counter(length)
    low, steps = zeros(counter, size), (length - 1).bit_length()
    for _ in range(steps + -steps % _STEPS_TOGETHER):
        middle = low + argument(counter, length // 2)
        low = select(is_before(*[_read(x, middle) for x in columns]), middle, low)
        length -= length // 2
    return cast(family[INT64], low + cast(counter, is_before(*[_read(x, low) for x in columns])))


def search(ordered: FlatBase, values: FlatBase, right: bool) -> FlatBase:
    """Where in a sorted flat array each value would go: before its equals, or to their `right`."""
    return bisect([ordered], len(values), lambda found: precedes(found, values, right))
