"""Arrays that are made of several others, or of one many times over."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tracejit._ops.flat.base import record, require_size
from tracejit._ops.flat.create import empty
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd.indexing import assign
from tracejit._ops.nd.strided import Strided
from tracejit.ir.graph import ROLL, SCALARS, Rotation, Shape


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
