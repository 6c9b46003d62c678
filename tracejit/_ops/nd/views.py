"""Functions that rearrange an array, with their axes as users name them.

Those up to `split` add, drop, move or cut axes, and return views of their argument's base. The rest
join, repeat or roll arrays, and return new ones.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from tracejit._ops.flat import evaluation, reduce, writes
from tracejit._ops.flat.arguments import require_few
from tracejit._ops.flat.base import FlatBase, record, require_integer, require_size, wrap
from tracejit._ops.flat.convert import argument
from tracejit._ops.flat.create import empty, zeros
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.scan import cumsum
from tracejit._ops.nd.axes import AxisError, axes_of, axis_of, integers
from tracejit._ops.nd.indexing import Key, assign
from tracejit._ops.nd.strided import Strided
from tracejit.ir import ops
from tracejit.ir.graph import ROLL, SCALARS, Rotation, Shape
from tracejit.ir.reductions import ReduceMode

# For each rank that `at_least` raises an array to, the new axes by the rank that it has.
_ADDED: dict[int, list[Shape]] = {1: [(0,)], 2: [(0, 1), (0,)], 3: [(0, 1, 2), (0, 2), (2,)]}


def transpose(x: Strided, axes: object = None) -> Strided:
    order = axes_of("transpose", axes, len(x.shape))
    if len(order) != len(x.shape):
        raise AxisError(f"transpose(): axes is {axes}. It must name all {len(x.shape)} axes.")
    return x.permute(order[::-1] if axes is None else order)


def swapaxes(x: Strided, axis1: object, axis2: object) -> Strided:
    a, b = (axis_of("swapaxes", axis, len(x.shape)) for axis in (axis1, axis2))
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


def moveaxis(x: Strided, source: object, destination: object) -> Strided:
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


def squeeze(x: Strided, axis: object) -> Strided:
    named = axes_of("squeeze", axis, len(x.shape))
    dropped = [one for one in named if x.shape[one] == 1]
    if axis is not None and len(dropped) < len(named):
        raise SizeError(
            f"squeeze(): axis is {axis}, and the shape is {x.shape}. Name only axes of extent 1."
        )
    return x.permute([one for one in range(len(x.shape)) if one not in dropped])


def expand_dims(x: Strided, axis: object) -> Strided:
    added = integers("expand_dims", "axis", axis)
    shape, strides = list(x.shape), list(x.strides)
    for place in sorted(axes_of("expand_dims", added, len(shape) + len(added))):
        shape.insert(place, 1)
        strides.insert(place, 0)
    return Strided(x.base, tuple(shape), tuple(strides), x.offset)


def at_least(x: Strided, ndim: int) -> Strided:
    """A view with at least `ndim` axes, up to 3. A vector becomes a row, a matrix gains a last."""
    return expand_dims(x, _ADDED[ndim][len(x.shape)]) if len(x.shape) < ndim else x


def sliced(operation: str, x: Strided, axis: int, part: slice) -> Strided:
    return Key(operation, x, [*[slice(None)] * axis, part]).view


def flip(x: Strided, axes: Collection[int]) -> Strided:
    key = [slice(None, None, -1 if axis in axes else 1) for axis in range(len(x.shape))]
    return Key("flip", x, key).view


def split(operation: str, x: Strided, cuts: Any, axis: object) -> list[Strided]:
    """Views of `cuts` sections, or of those between the indices in it. `split` needs equal ones."""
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


def arranged(
    operation: str, pieces: Sequence[Strided], axis: object = 0
) -> tuple[list[Strided], int]:
    """The views that one of the joining functions puts end to end, and along which axis."""
    if not pieces:
        raise SizeError(f"{operation}(): the sequence is empty. Pass at least one array.")
    if operation == "stack":
        shape = pieces[0].shape
        if others := [x.shape for x in pieces if x.shape != shape]:
            raise SizeError(
                f"stack(): the shapes {shape} and {others[0]} differ. Make them the same, or use "
                "concat()."
            )
        axis = axis_of("stack", axis, len(shape) + 1)
        return [expand_dims(x, axis) for x in pieces], axis
    if operation == "hstack":
        return [at_least(x, 1) for x in pieces], int(len(pieces[0].shape) > 1)
    if operation == "column_stack":
        return [x if len(x.shape) > 1 else transpose(at_least(x, 2)) for x in pieces], 1
    if operation in ("vstack", "dstack"):
        ndim, axis = (2, 0) if operation == "vstack" else (3, 2)
        return [at_least(x, ndim) for x in pieces], axis
    return list(pieces), axis_of(operation, axis, len(pieces[0].shape))


def joined_shape(operation: str, shapes: Sequence[Shape], axis: int) -> Shape:
    first = shapes[0]
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if (len(shape), shape[:axis], shape[axis + 1 :]) != (len(first), before, after):
            raise SizeError(
                f"{operation}(): the shapes {first} and {shape} do not fit. They may differ only "
                f"along axis {axis}."
            )
    return (*before, sum([shape[axis] for shape in shapes]), *after)


def join(operation: str, pieces: Sequence[Strided], axis: int) -> Strided:
    """Pieces of one type, end to end. Each is computed straight into its place."""
    shape = joined_shape(operation, [x.shape for x in pieces], axis)
    size = require_size(operation, "the number of elements", prod(shape))
    result, start = Strided(empty(type(pieces[0].base), size), shape), 0
    for x in pieces:
        if x.size:
            place = Strided(result.base, x.shape, result.strides, start * result.strides[axis])
            assign(operation, place, x)
        start += x.shape[axis]
    return result


def repeated(operation: str, x: Strided, counts: Sequence[int], each: bool) -> Strided:
    """Along each axis, so many copies of the whole, or of `each` element. It is one lazy view."""
    if min(counts, default=0) < 0:
        raise SizeError(f"{operation}(): cannot repeat {min(counts)} times. Use 0 or more.")
    axes = []
    for extent, stride, count in zip(x.shape, x.strides, counts, strict=True):
        axes += [(extent, stride), (count, 0)] if each else [(count, 0), (extent, stride)]
    view = Strided(x.base, tuple([n for n, _ in axes]), tuple([s for _, s in axes]), x.offset)
    require_size(operation, "the number of elements", view.size)
    shape = tuple([extent * count for extent, count in zip(x.shape, counts, strict=True)])
    return Strided(view.flat(), shape)


def sources_of_repeats(counts: FlatBase) -> FlatBase:
    """For elements that are repeated `counts` times, each copy's source. It evaluates at once."""
    ends, least = cumsum(counts), reduce.min(counts)
    evaluation.eval(ends, least)
    if int(least) < 0:
        raise SizeError(f"repeat(): cannot repeat {int(least)} times. Use 0 or more.")
    total = require_size("repeat", "the sum of repeats", ends[-1] if len(ends) else 0)
    # The source of an element is the number of runs that have ended before it.
    ended, is_inside = zeros(type(counts), total), ends < argument(type(counts), total)
    node = writes.updated("repeat", ops.ADD, ended, [1], ends, is_inside, ReduceMode.Auto)
    return cumsum(wrap(type(counts), node))


def rolled(x: Strided, shifts: Sequence[int]) -> Strided:
    """Along each axis, the elements move so far towards the end, and around. It is one node."""
    flat = x.flat()
    if 0 in x.shape or flat._node.op in SCALARS:
        return Strided(flat, x.shape)
    extents, sources = [1], [0]
    for extent, shift in zip(x.shape, shifts, strict=True):
        if (source := -shift % extent) and extents[-1] != 1:
            extents.append(extent)
            sources.append(source)
        else:  # It moves as part of the axis before it.
            extents[-1], sources[-1] = extents[-1] * extent, sources[-1] * extent + source
    if any(sources):
        rotation = Rotation(tuple(extents), tuple(sources))
        flat = record(type(flat), ROLL, flat._node.shape, (flat._node,), rotation)
    return Strided(flat, x.shape)
