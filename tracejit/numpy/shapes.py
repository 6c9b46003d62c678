"""Functions that only change how an array's elements are addressed. They give views."""

from __future__ import annotations

from math import prod
from typing import Any

from tracejit._ops.flat.errors import SizeError
from tracejit.numpy.core import asarray, axes_in, axes_of, boxed, copied, integers, make, viewing


def reshape(x: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    """The same elements in another shape. One extent may be -1, for whatever is left."""
    x, given = asarray(x), integers("reshape", "the shape", shape)
    known = prod([extent for extent in given if extent != -1])
    shape = tuple([x.size // known if extent == -1 and known else extent for extent in given])
    if prod(shape) != x.size or given.count(-1) > 1 or min(shape, default=0) < 0:
        raise SizeError(f"reshape(): the shape {x.shape} cannot become {given}. Keep the size.")
    if order != "C":
        if order in ("K", "k"):
            raise ValueError("reshape(): order is 'K'. Use 'C', 'F' or 'A'.")
        if axes_in("reshape", order, max(x.ndim, 2), x)[0]:
            return boxed(reshape(transpose(x), shape[::-1], copy=copy).T)
    view = None if copy else x._view.reshape(shape)
    if view is None and copy is False:
        raise ValueError(f"reshape(): this view needs a copy to become {given}. Allow one.")
    return boxed(viewing(x, view) if view else make(copied(x)._view.reshaped(shape), x.dtype))


def transpose(x: Any, /, axes: Any = None) -> Any:
    """The axes in the given order, or reversed."""
    x = asarray(x)
    order = axes_of("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose(): axes is {axes}. It must name all {x.ndim} axes.")
    return viewing(x, x._view.permute(order[::-1] if axes is None else order))
