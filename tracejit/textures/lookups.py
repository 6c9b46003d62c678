"""A texture lookup as a function of flat arrays, so that it can be traced once as a composite.

The filters are separable: an `Axis` holds the texels that a coordinate reads and their weights, and
`filtered` blends along one axis after another. Start at `look_up`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracejit._ops.flat import reads
from tracejit._ops.flat.arithmetic import clip, floor, fma, maximum, minimum
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit.ir.dtypes import INT32, UINT8
from tracejit.textures.modes import WrapMode

NEAREST, LINEAR, CUBIC = 1, 2, 4  # The texels that each reads along an axis.


class Axis(NamedTuple):
    """What a lookup reads along one axis of the texture."""

    offsets: list[FlatBase]  # Of the texels that are read, in the flat storage.
    weights: list[list[FlatBase]]  # Theirs, for the value and then for each derivative.


def wrapped(mode: WrapMode, cell: FlatBase, size: int, steps: range) -> list[FlatBase]:
    """The texels that stand for `cell + step`, for each of those steps."""
    if mode is WrapMode.Clamp:
        cell = clip(cell, -steps[-1], size - 1 - steps[0])
        cells = [cell + step if step else cell for step in steps]
        cells[:-1] = [maximum(x, 0) for x in cells[:-1]]
        cells[1:] = [minimum(x, size - 1) for x in cells[1:]]
        return cells
    period = size if mode is WrapMode.Repeat else 2 * size
    cell = cell + steps[0] if steps[0] else cell
    if period & (period - 1) == 0:
        cells = [(cell + step if step else cell) & (period - 1) for step in range(len(steps))]
    else:  # One remainder, by a scalar, which compiles to a product. The other texels follow on.
        cell = cell % period
        cells = [select(cell < 0, cell + period, cell)]
        for _ in steps[1:]:
            cells.append(select(cells[-1] == period - 1, 0, cells[-1] + 1))
    return cells if mode is WrapMode.Repeat else [minimum(x, period - 1 - x) for x in cells]


def _spline(t: FlatBase, size: int, order: int) -> list[list[FlatBase]]:
    """The four uniform cubic B-splines at `t`, and their derivatives by the position."""
    s = 1 - t
    rows = [[u * u * u * (1 / 6), fma(u * u, fma(u, 0.5, -1), 2 / 3)] for u in (s, t)]
    weights = [[rows[0][0], rows[1][1], rows[0][1], rows[1][0]]]
    if order >= 1:
        slopes = [s * s * -0.5, t * fma(t, 1.5, -2), s * fma(s, -1.5, 2), t * t * 0.5]
        weights.append([slope * float(size) for slope in slopes])
    if order >= 2:
        weights.append([x * float(size) ** 2 for x in (s, fma(t, 3, -2), fma(s, 3, -2), t)])
    return weights


def axis_for(
    mode: WrapMode, x: FlatBase, size: int, stride: int, taps: int, order: int = 0
) -> Axis:
    """One axis of a lookup at the coordinate `x`, with derivatives up to `order`."""
    position = x * float(size) if taps == NEAREST else fma(x, float(size), -0.5)
    below = floor(position)
    first = -1 if taps == CUBIC else 0
    cells = wrapped(mode, cast(x._family[INT32], below), size, range(first, first + taps))
    offsets = cells if stride == 1 else [cell * stride for cell in cells]
    if taps == NEAREST:
        return Axis(offsets, [])
    t = position - below
    return Axis(offsets, [[1 - t, t]] if taps == LINEAR else _spline(t, size, order))


def linear_axis(mode: WrapMode, x: FlatBase, size: int, stride: int) -> Axis:
    """`axis_for` with linear filtering.

    It clamps the weights in place of the texels, which so stay neighbours and load together.
    """
    if mode is not WrapMode.Clamp or size < 2:
        return axis_for(mode, x, size, stride, LINEAR)
    position = fma(x, float(size), -0.5)
    cell = clip(cast(x._family[INT32], position), 0, size - 2)
    t = minimum(1, maximum(0, position - cast(type(x), cell)))
    offset = cell if stride == 1 else cell * stride
    return Axis([offset, offset + stride], [[1 - t, t]])


def corners(axes: Sequence[Axis]) -> list[FlatBase]:
    """The offset of every texel that is read. The first axis varies fastest."""
    offsets = axes[-1].offsets
    for axis in axes[-2::-1]:
        offsets = [outer + inner for outer in offsets for inner in axis.offsets]
    return offsets


def filtered(
    axes: Sequence[Axis], texel: Callable[[FlatBase], list[FlatBase]], order: int = 0
) -> dict[tuple[int, ...], list[FlatBase]]:
    """The channels of each derivative up to `order`, by how often it is taken along each axis."""
    results: dict[tuple[int, ...], list[list[FlatBase]]] = {(): list(map(texel, corners(axes)))}
    for axis in axes:
        results = {
            (*taken, times): _contracted(texels, weights)
            for taken, texels in results.items()
            for times, weights in enumerate(axis.weights[: order - sum(taken) + 1])
        }
    return {taken: channels for taken, (channels,) in results.items()}


def _contracted(texels: list[list[FlatBase]], weights: list[FlatBase]) -> list[list[FlatBase]]:
    """The weighted sum of each run of `len(weights)` texels."""
    sums = []
    for start in range(0, len(texels), len(weights)):
        total = [channel * weights[0] for channel in texels[start]]
        for step, weight in enumerate(weights[1:], 1):
            total = [fma(x, weight, y) for x, y in zip(texels[start + step], total, strict=True)]
        sums.append(total)
    return sums


class Lookup(NamedTuple):
    """All that decides the graph of a lookup, apart from the types of its arrays."""

    operation: str
    wrap_mode: WrapMode
    sizes: tuple[int, ...]  # In the order of a position's coordinates.
    channels: int
    taps: int  # `NEAREST`, `LINEAR` or `CUBIC`.
    order: int | None  # The highest derivative by the position. With None, no texels are blended.
    is_masked: bool


def is_alpha(channel: int) -> bool:
    """Whether a channel of an sRGB texture is stored as linear."""
    return channel % 4 == 3


def derivatives(lookup: Lookup) -> list[tuple[int, ...]]:
    """For each derivative that a lookup gives, how often it is taken along each axis."""
    counts = itertools.product(range((order := lookup.order or 0) + 1), repeat=len(lookup.sizes))
    return [taken for taken in counts if sum(taken) <= order]


def look_up(lookup: Lookup, arrays: Sequence[FlatBase]) -> list[FlatBase]:
    """The channels of each of the `derivatives`, or of each texel.

    The arrays are the texels, the mask, the coordinates, and for sRGB the table that decodes it.
    """
    storage, active, *rest = arrays
    coordinates, tables = rest[: len(lookup.sizes)], rest[len(lookup.sizes) :]
    cls, operation, axes, stride = type(coordinates[0]), lookup.operation, [], 1
    for x, size in zip(coordinates, lookup.sizes, strict=True):
        along = (lookup.wrap_mode, x, size, stride)
        if lookup.taps == LINEAR and lookup.order is not None:
            axes.append(linear_axis(*along))
        else:
            axes.append(axis_for(*along, lookup.taps, lookup.order or 0))
        stride *= size

    def decoded(channel: int, x: FlatBase) -> FlatBase:
        if tables and not is_alpha(channel):
            return reads.read(operation, cls, tables[0], x, checked=False)
        return cast(cls, x) * (1 / 255) if storage._dtype is UINT8 else cast(cls, x)

    def texel(offset: FlatBase) -> list[FlatBase]:
        row = reads.read_rows(operation, type(storage), storage, offset, active, lookup.channels)
        return [decoded(channel, x) for channel, x in enumerate(row)]

    if lookup.order is None or lookup.taps == NEAREST:
        rows = list(map(texel, corners(axes)))
    else:
        found = filtered(axes, texel, lookup.order)
        rows = [found[taken] for taken in derivatives(lookup)]
    # A lane that is off reads zeros, but its weights may be NaN.
    return [select(active, x, 0) if lookup.is_masked else x for row in rows for x in row]
