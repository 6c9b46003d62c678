"""Functions in which each element of the result is read from a place that a formula gives.

They are gathers, rolls or broadcasts, so they fuse with whatever reads them. A CPU gathers slowly,
so there `pad` copies slices instead.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tracejit._ops.flat import reads
from tracejit._ops.flat.arguments import Axes, ShapeLike, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.strided import Strided
from tracejit._ops.nd.views import repeated, rolled, sources_of_repeats
from tracejit.compiler.terms import LARGE
from tracejit.ir.dtypes import INT32, HostArray
from tracejit.ir.graph import Shape
from tracejit.numpy.core import (
    Array,
    asarray,
    before_shifting,
    converted,
    copied,
    each_part,
    filled,
    from_parts,
    host_array,
    integers,
    make,
    parts,
    require_shape,
)
from tracejit.numpy.creation import counter, undefined, variable
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.elementwise import FUNCTIONS, where
from tracejit.numpy.indexing import get_item
from tracejit.numpy.promotion import DEFAULTS
from tracejit.numpy.recipes import with_recipes
from tracejit.numpy.views import along, arrays_of, broadcast_to, with_axis, with_trailing_axes

_MOST_SLICED_AXES = 3  # Each doubles or triples the number of slices.
_SHORTEST_SLICED_ROW = 16  # Rows under a packet are gathered anyway, and then scattered too.
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "empty")
_PAD_MODES_OF_NUMPY = ("linear_ramp", "maximum", "mean", "median", "minimum")


def _number(value: int, like: Array) -> Array:
    """`value` as a launch argument, with the dtype and device of `like`."""
    return variable(value, like.dtype, like._family)


def _lying_along(vector: Array, axis: int, ndim: int) -> Array:
    """A view of `vector` that broadcasts along all of `ndim` axes but `axis`."""
    return with_trailing_axes(vector, ndim - axis - 1)


def _remapped(operation: str, x: Array, sources: dict[int, Array]) -> Array:
    """Gathers from `x`, with a vector of unchecked indices for each axis in `sources`."""
    view = x._view
    shape = tuple([len(sources[i]) if i in sources else n for i, n in enumerate(x.shape)])
    if not require_shape(operation, shape):
        return filled(operation, 0, shape, x.dtype, x._family)
    dtype = np.dtype("int32" if len(view.base) <= INT32.highest else "int64")
    strides = tuple([0 if i in sources else stride for i, stride in enumerate(view.strides)])
    index = converted(make(Strided(view.base, shape, strides, view.offset).positions()), dtype)
    for axis, source in sources.items():
        steps = converted(source, dtype) * _number(view.strides[axis], index)
        index = index + _lying_along(steps, axis, x.ndim)
    flat, cls = index._view.flat(), type(view.base)
    flats = [
        reads.read(operation, cls, view.base, flat + part if part else flat, checked=False)
        for part in range(len(parts(x)))
    ]
    return from_parts([Strided(flat, shape) for flat in flats])


def _as_indices(operation: str, x: Array, indices: object) -> Array | HostArray:
    """`indices` as an integer array. Host data stays there, so that a bad index raises at once."""
    found: Array | HostArray
    if isinstance(indices, int | list | tuple | range | np.ndarray | np.generic):
        found = host_array(operation, indices)
        found = found if found.size else found.astype(np.int64)
    else:
        found = arrays_of(operation, (x, indices))[1]
    if found.dtype.kind not in "biu":
        raise OperandError(f"{operation}(): got an array of {found.dtype}. Use integers.")
    return found.astype(np.int64) if found.dtype.kind == "b" else found


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The elements at some indices along an axis, or in the flattened array."""
    x, axis = with_axis("take", x, axis)
    return get_item(x, (*[slice(None)] * axis, _as_indices("take", x, indices)), "take")


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """From each line along an axis, the elements that the same line of `indices` names."""
    x, axis = with_axis("take_along_axis", x, axis)
    indices = indices if isinstance(indices, Array) else host_array("take_along_axis", indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis(): the indices are {indices.dtype}. Use integers.")
    if indices.ndim != x.ndim:
        raise SizeError(
            f"take_along_axis(): the shapes are {x.shape} and {indices.shape}. Give the indices "
            "as many dimensions as the array."
        )
    key = [
        indices if one == axis else _lying_along(counter(extent, x._family), one, x.ndim)
        for one, extent in enumerate(x.shape)
    ]
    return get_item(x, tuple(key), "take_along_axis")


@eager.at_once(eager.roll)
def roll(x: ArrayLike, /, shift: ShapeLike, axis: Axes = None) -> Array:
    """Moves elements towards the end of some axes, or of the flattened array, and around."""
    x = asarray(x)
    before_shifting(x)
    return _roll(x, shift, axis)


@with_recipes()
def _roll(x: Array, shift: ShapeLike, axis: Axes) -> Array:
    if axis is None:
        return _roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = integers("roll", "shift", shift), integers("roll", "axis", axis)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise ValueError(f"roll(): shift is {shift} and axis {axis}. Give one shift for each axis.")
    totals = [0] * x.ndim
    for one, amount in zip(axes, shifts, strict=True):
        totals[axis_of("roll", one, x.ndim)] += amount
    return each_part(lambda part: rolled(part, totals), x)


def _suits_slices(x: Array, axes: Collection[int]) -> bool:
    """Whether to pad by copying slices. A large array may never be needed whole, so stays lazy."""
    return not x._family.device.gpu and 0 < x.size < LARGE and len(axes) <= _MOST_SLICED_AXES


def _repeated(operation: str, x: Array, counts: tuple[int, ...], each: bool) -> Array:
    """Repeats along every axis: each element in turn, or else the whole axis."""
    return each_part(lambda part: repeated(operation, part, counts, each), x)


@eager.at_once(eager.tile)
def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Array:
    """Copies of the array side by side: `repetitions` has a count for each of the last axes."""
    x, counts = asarray(x), integers("tile", "repetitions", repetitions)
    x = x[(*[None] * (len(counts) - x.ndim), ...)]
    return _repeated("tile", x, (1,) * (x.ndim - len(counts)) + counts, each=False)


@eager.at_once(eager.repeat)
def repeat(x: ArrayLike, /, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Each element `repeats` times in a row. An array of counts is evaluated at once."""
    x, axis = with_axis("repeat", x, axis)
    repeats = _as_indices("repeat", x, repeats)
    if repeats.shape in ((), (1,)):
        counts = tuple([repeats.item() if one == axis else 1 for one in range(x.ndim)])
        return _repeated("repeat", x, counts, each=True)
    if repeats.shape != (x.shape[axis],):
        raise SizeError(
            f"repeat(): repeats has the shape {repeats.shape}. Give one count, or one for each of "
            f"the {x.shape[axis]} elements."
        )
    sources = sources_of_repeats(asarray(repeats, DEFAULTS[int], device=x.device)._view.flat())
    return _remapped("repeat", x, {axis: make(Strided(sources, sources.shape))})


def _pairs(name: str, given: Any, ndim: int) -> Any:
    """An option of `pad` as a (before, after) pair for each axis, in our array or in NumPy's."""
    try:
        return (broadcast_to if isinstance(given, Array) else np.broadcast_to)(given, (ndim, 2))
    except ValueError:
        raise SizeError(
            f"pad(): {name} has the shape {given.shape}. Give one number, one pair, or a pair for "
            f"each of the {ndim} axes."
        ) from None


def _folded(index: Array, extent: int, mode: str) -> Array:
    """Maps indices that may lie outside an axis of `extent` into it, as `pad`'s `mode` says."""
    if mode in ("constant", "empty", "edge") or extent == 1:
        return FUNCTIONS["minimum"](FUNCTIONS["maximum"](index, 0), _number(extent - 1, index))
    if mode == "wrap":
        return index % extent
    period = 2 * extent - 2 * (mode == "reflect")
    index = index % period
    return FUNCTIONS["minimum"](index, _number(period - (mode == "symmetric"), index) - index)


def pad(
    x: ArrayLike,
    /,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: ArrayLike | None = None,
) -> Array:
    """The array with a border: 'constant', 'edge', 'reflect', 'symmetric', 'wrap' or 'empty'."""
    x, given = asarray(x), host_array("pad", pad_width)
    if mode not in _PAD_MODES:
        error = NotImplementedError if mode in _PAD_MODES_OF_NUMPY or callable(mode) else ValueError
        raise error(f"pad(): there is no mode {shown(mode)} here. Use one of {_PAD_MODES}.")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"pad(): the mode {shown(mode)} has no constant_values. Leave them out.")
    if given.dtype.kind not in "iu":
        raise OperandError(f"pad(): pad_width is {shown(pad_width)}. Use integers.")
    if (given < 0).any():
        raise SizeError(f"pad(): pad_width is {shown(pad_width)}. Use widths of 0 or more.")
    pairs = enumerate(_pairs("pad_width", given, x.ndim).tolist())
    widths = {axis: pair for axis, pair in pairs if any(pair)}
    for axis in widths:
        if not x.shape[axis] and mode not in ("constant", "empty"):
            raise SizeError(f"pad(): axis {axis} is empty. Only 'constant' can extend it.")
    values = asarray(0 if constant_values is None else constant_values, x.dtype, device=x.device)
    ends = _pairs("constant_values", values, x.ndim)
    is_narrow = all(max(pair) < x.shape[axis] for axis, pair in widths.items())
    if widths and _suits_slices(x, widths) and (is_narrow or mode in ("constant", "edge")):
        return _padded_by_slices(x, widths, mode, ends)
    return _padded_by_gather(x, widths, mode, ends)


def resized(x: Array, axis: int, extent: int) -> Array:
    """`x` with that extent along `axis`: cut short, or padded with zeros at the end."""
    if (missing := int(extent - x.shape[axis])) > 0:
        return pad(x, [(0, missing * (one == axis)) for one in range(x.ndim)])
    return x[along(axis, slice(extent))] if missing else x


def _padded_shape(x: Array, widths: dict[int, list[int]]) -> Shape:
    return tuple([extent + sum(widths.get(axis, ())) for axis, extent in enumerate(x.shape)])


def _padded_by_gather(x: Array, widths: dict[int, list[int]], mode: str, ends: Array) -> Array:
    shape, places, sources = _padded_shape(x, widths), {}, {}
    for axis, (before, _) in widths.items():
        index = counter(shape[axis], x._family)
        places[axis] = index - _number(before, index)
        sources[axis] = _folded(places[axis], x.shape[axis], mode)
    if x.size:
        result = _remapped("pad", x, sources) if sources else copied(x)
    else:
        result = filled("pad", 0, shape, x.dtype, x._family)
    if mode != "constant":
        return result
    for axis, place in places.items():  # In a corner, the last axis wins.
        place, (border, after) = _lying_along(place, axis, x.ndim), ends[axis]
        border = where(place < 0, border, after) if ends._view.strides[1] else border
        result = where((place < 0) | (place >= _number(x.shape[axis], place)), border, result)
    return result


def _borders(x: Array, axis: int, before: int, after: int, mode: str) -> list[Array]:
    """Views of `x` that pad `axis` before and after. Both widths are less than its extent."""
    if mode == "wrap":
        return [x[along(axis, slice(x.shape[axis] - before, None))], x[along(axis, slice(after))]]
    backwards, skip = x[along(axis, slice(None, None, -1))], int(mode == "reflect")
    if mode in ("edge", "empty"):
        return [side[along(axis, slice(1))] for side in (x, backwards)]
    first = x[along(axis, slice(skip, before + skip))][along(axis, slice(None, None, -1))]
    return [first, backwards[along(axis, slice(skip, after + skip))]]


def _padded_by_slices(x: Array, widths: dict[int, list[int]], mode: str, ends: Array) -> Array:
    result = undefined("pad", _padded_shape(x, widths), x.dtype, x._family)
    starts = [widths.get(axis, [0])[0] for axis in range(x.ndim)]
    middle = [slice(start, start + extent) for start, extent in zip(starts, x.shape, strict=True)]
    # Borders are cut from these, since reading the result's own would copy all of it.
    blocks: list[tuple[Sequence[object], Array]] = [(middle, x)]
    for axis, (before, after) in widths.items():
        sides = slice(before), slice(before + x.shape[axis], None)
        if mode == "constant":
            blocks += [(along(axis, side), ends[axis, end]) for end, side in enumerate(sides)]
            continue
        blocks += [
            ([*key[:axis], side, *key[axis + 1 :]], border)
            for key, block in blocks
            for side, border in zip(sides, _borders(block, axis, before, after, mode), strict=True)
        ]
    for key, block in blocks:
        result[tuple(key)] = block
    return result
