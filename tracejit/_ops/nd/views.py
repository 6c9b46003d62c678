"""Adding, dropping, moving and cutting axes. Each result shares its argument's base."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from tracejit._ops.flat.arguments import require_few
from tracejit._ops.flat.base import require_integer
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd.axes import AxisError, axes_of, axis_of, integers
from tracejit._ops.nd.keys import Key
from tracejit._ops.nd.strided import Strided
from tracejit.ir.graph import Shape

# For each rank that `at_least` raises an array to, the new axes by the rank that it has.
_ADDED: dict[int, list[Shape]] = {1: [(0,)], 2: [(0, 1), (0,)], 3: [(0, 1, 2), (0, 2), (2,)]}


def transpose(x: Strided, axes: Any = None) -> Strided:
    order = axes_of("transpose", axes, len(x.shape))
    if len(order) != len(x.shape):
        raise AxisError(f"transpose(): axes is {axes}. It must name all {len(x.shape)} axes.")
    return x.permute(order[::-1] if axes is None else order)


def swapaxes(x: Strided, axis1: Any, axis2: Any) -> Strided:
    a, b = (axis_of("swapaxes", axis, len(x.shape)) for axis in (axis1, axis2))
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


def moveaxis(x: Strided, source: Any, destination: Any) -> Strided:
    moved, places = (
        axes_of("moveaxis", integers("moveaxis", name, axes), len(x.shape))
        for name, axes in (("source", source), ("destination", destination))
    )
    if len(moved) != len(places):
        raise AxisError(
            f"moveaxis(): source is {source} and destination is {destination}. Give a place for "
            "each axis."
        )
    order = [axis for axis in range(len(x.shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return x.permute(order)


def squeeze(x: Strided, axis: Any) -> Strided:
    named = axes_of("squeeze", axis, len(x.shape))
    dropped = [one for one in named if x.shape[one] == 1]
    if axis is not None and len(dropped) < len(named):
        raise SizeError(
            f"squeeze(): axis is {axis}, and the shape is {x.shape}. Name only axes of extent 1."
        )
    return x.permute([one for one in range(len(x.shape)) if one not in dropped])


def expand_dims(x: Strided, axis: Any) -> Strided:
    added = integers("expand_dims", "axis", axis)
    shape, strides = list(x.shape), list(x.strides)
    for place in sorted(axes_of("expand_dims", added, len(shape) + len(added))):
        shape.insert(place, 1)
        strides.insert(place, 0)
    return Strided(x.base, tuple(shape), tuple(strides), x.offset)


def at_least(x: Strided, ndim: int) -> Strided:
    """With up to three axes. A vector becomes a row, and a matrix gets a last axis."""
    return expand_dims(x, _ADDED[ndim][len(x.shape)]) if len(x.shape) < ndim else x


def sliced(operation: str, x: Strided, axis: int, part: slice) -> Strided:
    return Key(operation, x, [*[slice(None)] * axis, part]).view


def flip(x: Strided, axes: Collection[int]) -> Strided:
    key = [slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape))]
    return Key("flip", x, key).view


def split(operation: str, x: Strided, cuts: Any, axis: Any) -> list[Strided]:
    """So many sections, or those between some indices. Only `split` needs equal ones."""
    axis = axis_of(operation, axis, len(x.shape))
    if not getattr(cuts, "ndim", hasattr(cuts, "__iter__")):
        is_whole = isinstance(cuts, float) and cuts.is_integer()
        count = int(cuts) if is_whole else require_integer(operation, "the count", cuts)
        if count < 1:
            raise SizeError(f"{operation}(): cannot make {count} sections. Ask for 1 or more.")
        require_few(operation, "the number of sections", count)
        each, spare = divmod(x.shape[axis], count)
        if spare and operation == "split":
            raise SizeError(
                f"split(): axis {axis} of the shape {x.shape} does not divide into {count} equal "
                "sections. Use array_split()."
            )
        cuts = list(accumulate([each + (section < spare) for section in range(count - 1)]))
    ends = pairwise([0, *integers(operation, "each index", cuts), None])
    return [sliced(operation, x, axis, slice(*pair)) for pair in ends]


def completed_shape(old: Shape, given: Shape, shrink: bool = False) -> Shape:
    """The shape that `reshape` is asked for, in which -1 stands for whatever is left."""
    size, known = prod(old), prod([extent for extent in given if extent != -1])
    shape = tuple([size // known if extent == -1 and known else extent for extent in given])
    fits = prod(shape) <= size if shrink else prod(shape) == size
    if not fits or given.count(-1) > 1 or min(shape, default=0) < 0:
        raise SizeError(
            f"reshape(): the shape {old} cannot become {given}. Keep the size. One extent may be "
            "-1."
        )
    return shape
