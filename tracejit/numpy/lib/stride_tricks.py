"""Views whose elements may overlap. They are lazy, and have derivatives, like any other view."""

from __future__ import annotations

from tracejit._ops.flat.arguments import Axes, ShapeLike
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.strided import Strided, row_major
from tracejit.ir.graph import Shape
from tracejit.numpy.core import Array, asarray, boxed, integers, require_shape, viewing
from tracejit.numpy.promotion import PARTS

__all__ = ["as_strided", "sliding_window_view"]


def _view(x: Array, shape: Shape, strides: Shape, writeable: bool) -> Array:
    view = boxed(viewing(x, Strided(x._view.base, shape, strides, x._view.offset)))
    view._is_locked |= not writeable
    return view


def as_strided(
    x: ArrayLike,
    shape: ShapeLike | None = None,
    strides: ShapeLike | None = None,
    subok: bool = False,
    writeable: bool = True,
) -> Array:
    """A view with that shape and those strides, in bytes. It must stay inside the memory of `x`."""
    x = asarray(x)
    if strides is None and shape is None:
        strides = x.strides
    shape = x.shape if shape is None else integers("as_strided", "the shape", shape)
    size, unit = require_shape("as_strided", shape), PARTS[x.dtype].size
    given = (
        row_major(shape, x.itemsize)
        if strides is None
        else integers("as_strided", "strides", strides)
    )
    if len(given) != len(shape) or any(stride % x.itemsize for stride in given):
        raise SizeError(
            f"as_strided(): the strides are {given}. Give a multiple of {x.itemsize} bytes for "
            f"each axis of the shape {shape}."
        )
    steps, start = tuple([stride // unit for stride in given]), x._view.offset
    reaches = [(extent - 1) * step for extent, step in zip(shape, steps, strict=True)]
    first, last = (start + sum([x for x in reaches if x * sign > 0]) for sign in (-1, 1))
    if size and not 0 <= first <= last < len(x._view.base):
        raise SizeError(
            f"as_strided(): the shape {shape} with the strides {given} reaches outside the memory "
            "of this array. Use smaller ones."
        )
    return _view(x, shape, steps, writeable)


def sliding_window_view(
    x: ArrayLike,
    window_shape: ShapeLike,
    axis: Axes = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Array:
    """A view with a window at each place along some axes. The windows' own axes come last."""
    name, x = "sliding_window_view", asarray(x)
    window = integers(name, "window_shape", window_shape)
    axes = (
        range(x.ndim)
        if axis is None
        else [axis_of(name, one, x.ndim) for one in integers(name, "axis", axis)]
    )
    if len(axes) != len(window):
        raise SizeError(
            f"{name}(): window_shape is {window}. Give one extent for each of {len(axes)} axes."
        )
    shape, strides = list(x.shape), x._view.strides
    for one, extent in zip(axes, window, strict=True):
        if not 0 <= extent <= shape[one]:
            raise SizeError(
                f"{name}(): a window of {window} does not fit the shape {x.shape}. Make it smaller."
            )
        shape[one] -= extent - 1
    return _view(x, (*shape, *window), (*strides, *[strides[one] for one in axes]), writeable)
