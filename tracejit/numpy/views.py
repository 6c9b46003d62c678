"""Views that add, drop, move and cut axes, and queries about an array's layout.

Wherever NumPy gives a view, so do these functions. The queries (`shape`, `Flags`, `shares_memory`)
evaluate nothing. The helpers at the top serve the other modules of functions too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, ShapeLike
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.nd import strided, views
from tracejit._ops.nd.axes import axes_of, axis_of
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape
from tracejit.numpy.core import (
    Array,
    as_type,
    asarray,
    axes_in,
    boxed,
    common_type,
    copied,
    gathered,
    host_array,
    in_order,
    integer,
    integers,
    is_contiguous,
    make,
    require_shape,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.hosted import on_behalf_of
from tracejit.numpy.promotion import PARTS
from tracejit.runtime.cpu.memory import Window

_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "A": "aligned"}
_ANYWHERE = 2**20  # An address that is never read.


def arrays_of(operation: str, values: Iterable[object]) -> list[Array]:
    """The values as arrays on one device. Each keeps its own dtype."""
    items, family = gathered(operation, values)
    return [as_type(operation, x, common_type([x]), family) for x in items]


def along(axis: int, item: slice | int) -> tuple[slice | int | EllipsisType, ...]:
    """The key that indexes only `axis`, with `item`. It gives a view even for an integer."""
    return (*[slice(None)] * axis, item, ...)


def with_axis(operation: str, x: ArrayLike, axis: SupportsIndex | None) -> tuple[Array, int]:
    """`x` as an array, and `axis` counted from the start. For None, the flattened array and 0."""
    x = asarray(x)
    return (x.reshape(-1), 0) if axis is None else (x, axis_of(operation, axis, x.ndim))


def with_trailing_axes(x: Array, count: int) -> Array:
    """A view of `x` with `count` more axes of extent 1 at the end."""
    return x[(..., *[None] * count)]


@unwatched
def shape(x: ArrayLike, /) -> Shape:
    """The extent of each axis."""
    if isinstance(x, ArrayBase | Shaped):
        return asarray(x).shape
    own = getattr(x, "shape", None)
    return own if isinstance(own, tuple) else host_array("shape", x).shape


def ndim(x: ArrayLike, /) -> int:
    """The number of axes."""
    return len(shape(x))


def size(x: ArrayLike, /, axis: Axes = None) -> int:
    """The number of elements, in all or along some axes."""
    extents = shape(x)
    return require_shape("size", tuple([extents[i] for i in axes_of("size", axis, len(extents))]))


def copy(x: ArrayLike, /, order: str = "K") -> Array:
    """An independent array. In the same layout, it is free until one of the two is changed."""
    return in_order("copy", asarray(x), order, copy=True)


def ascontiguousarray(x: ArrayLike, /, dtype: DTypeLike | None = None) -> Array:
    """`x` if its elements are adjacent and in row-major order, and otherwise a copy."""
    return atleast_1d(asarray(x, dtype, "C"))


@eager.viewing_at_once(eager.reshape)
def reshape(
    x: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None
) -> Array:
    """The same elements in another shape. One extent may be -1, for whatever is left."""
    x, given = asarray(x), integers("reshape", "the shape", shape)
    shape = views.completed_shape(x.shape, given)
    if order != "C":
        if order in ("K", "k"):
            raise ValueError("reshape(): order is 'K'. Use 'C', 'F' or 'A'.")
        if axes_in("reshape", order, max(x.ndim, 2), x)[0]:
            return boxed(reshape(transpose(x), shape[::-1], copy=copy).T)
    view = None if copy else x._view.reshape(shape)
    if view is None and copy is False:
        raise ValueError(f"reshape(): this view needs a copy to become {given}. Allow one.")
    return boxed(viewing(x, view) if view else make(copied(x)._view.reshaped(shape), x.dtype))


@eager.viewing_at_once(eager.transpose)
def transpose(x: ArrayLike, /, axes: Axes = None) -> Array:
    """The axes in the given order, or reversed."""
    x = asarray(x)
    return viewing(x, views.transpose(x._view, axes))


permute_dims = transpose


def ravel(x: ArrayLike, /, order: str = "C") -> Array:
    """The elements along one axis: a view if they are contiguous, and otherwise a copy."""
    x = asarray(x)
    return ascontiguousarray(transpose(x, axes_in("ravel", order, x.ndim, x))).reshape(-1)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    given = [integers("broadcast_shapes", "a shape", one) for one in shapes]
    for one in given:
        require_shape("broadcast_shapes", one)
    return strided.broadcast_shapes("broadcast_shapes", *given)


def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """A view that repeats `x` along new axes, and along those of extent 1."""
    x, shape = asarray(x), integers("broadcast_to", "the shape", shape)
    require_shape("broadcast_to", shape)
    if strided.broadcast_shapes("broadcast_to", x.shape, shape) != shape:
        raise SizeError(
            f"broadcast_to(): the shape {x.shape} cannot become {shape}. Only extents of 1 can "
            "change, and no axis can go."
        )
    return viewing(x, x._view.broadcast_to(shape))


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """Views of the arrays, all of one shape."""
    found = arrays_of("broadcast_arrays", arrays)
    common = strided.broadcast_shapes("broadcast_arrays", *[x.shape for x in found])
    return [broadcast_to(x, common) for x in found]


def expand_dims(x: ArrayLike, /, axis: ShapeLike = 0) -> Array:
    """A view with a new axis of extent 1 at each position in `axis`, counted in the result."""
    x = asarray(x)
    return boxed(viewing(x, views.expand_dims(x._view, axis)))


def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """A view without those axes of extent 1, or without any."""
    x = asarray(x)
    return viewing(x, views.squeeze(x._view, axis))


def _at_least(arrays: Iterable[ArrayLike], ndim: int) -> Any:
    """The arrays with at least `ndim` axes: one by itself, or several as a tuple."""
    found = [asarray(x) for x in arrays]
    found = [
        x if x.ndim >= ndim else boxed(viewing(x, views.at_least(x._view, ndim))) for x in found
    ]
    return found[0] if len(found) == 1 else tuple(found)


def atleast_1d(*arrays: ArrayLike) -> Any:
    """Each array, with a number as a vector."""
    return _at_least(arrays, 1)


def atleast_2d(*arrays: ArrayLike) -> Any:
    """Each array, with a number or a vector as a row."""
    return _at_least(arrays, 2)


def atleast_3d(*arrays: ArrayLike) -> Any:
    """Each array as `atleast_2d` gives it, and a matrix with a last axis of extent 1."""
    return _at_least(arrays, 3)


def moveaxis(x: ArrayLike, source: ShapeLike, destination: ShapeLike, /) -> Array:
    """A view with some axes in new places. The others keep their order."""
    x = asarray(x)
    return viewing(x, views.moveaxis(x._view, source, destination))


def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    """A view in which two axes have changed places."""
    x = asarray(x)
    return viewing(x, views.swapaxes(x._view, axis1, axis2))


def matrix_transpose(x: ArrayLike, /) -> Array:
    """A view with the last two axes swapped."""
    return asarray(x).mT


def _flip(operation: str, x: ArrayLike, axis: Axes) -> Array:
    x = asarray(x)
    view = views.flip(x._view, axes_of(operation, axis, x.ndim))
    return viewing(x, view) if x.ndim else copied(x)


@eager.viewing_at_once(eager.flip)
def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """A view that runs backwards along those axes, or along all."""
    return _flip("flip", x, axis)


def flipud(x: ArrayLike, /) -> Array:
    """A view with the rows in reverse order."""
    return _flip("flipud", x, 0)


def fliplr(x: ArrayLike, /) -> Array:
    """A view with the columns in reverse order."""
    return _flip("fliplr", x, 1)


def rot90(x: ArrayLike, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """A view after `k` quarter turns, from the first of two axes towards the second."""
    x, k = asarray(x), integer("rot90", "k", k) % 4
    plane = axes_of("rot90", integers("rot90", "axes", axes), x.ndim)
    if len(plane) != 2:
        raise ValueError(f"rot90(): axes is {axes}. Name two.")
    x = flip(x, [(), plane[1:], plane, plane[:1]][k])
    return swapaxes(x, *plane) if k % 2 else x


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each index along an axis. Of a vector, they are scalars."""
    x = asarray(x)
    axis = axis_of("unstack", axis, x.ndim)
    return tuple([x[(*[slice(None)] * axis, index)] for index in range(x.shape[axis])])


def _split(operation: str, x: ArrayLike, cuts: ShapeLike, axis: int) -> list[Array]:
    x = asarray(x)
    return [viewing(x, part) for part in views.split(operation, x._view, cuts, axis)]


def split(x: ArrayLike, /, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Views of a number of equal sections, or of the sections between some indices."""
    return _split("split", x, indices_or_sections, axis)


def array_split(x: ArrayLike, /, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """As `split`, except that the first sections may be longer by one."""
    return _split("array_split", x, indices_or_sections, axis)


class Flags:
    """`x.flags`. Each is an attribute, and an item under its name or its first letter."""

    aligned = True

    def __init__(self, x: Array) -> None:
        self._x = x

    @property
    def c_contiguous(self) -> bool:
        return is_contiguous(self._x, range(self._x.ndim))

    contiguous = c_contiguous

    @property
    def f_contiguous(self) -> bool:
        return is_contiguous(self._x, range(self._x.ndim)[::-1])

    @property
    def writeable(self) -> bool:
        repeats = self._x._view.repeats
        return not (self._x._is_locked or self._x._is_scalar or repeats)

    @writeable.setter
    def writeable(self, value: bool) -> None:
        x = self._x
        if value and x._origin is not None and x._is_locked:
            raise ValueError("flags: this view() as another type is read-only. Change a copy().")
        x._strided, x._is_locked = x._view, not value
        x._host = x._guard = None

    def _name(self, key: object) -> str:
        name = _LETTERS.get(key, key.lower()) if isinstance(key, str) else ""
        if name not in (*_LETTERS.values(), "contiguous"):
            raise KeyError(
                f"flags: there is no flag {key!r}. Use one of {list(_LETTERS.values())}."
            )
        return name

    def __getitem__(self, key: str) -> bool:
        return getattr(self, self._name(key))

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, self._name(key), value)

    def __repr__(self) -> str:
        return "".join(
            [f"  {name.upper()} : {getattr(self, name)}\n" for name in _LETTERS.values()]
        )


def strides_of(x: Array) -> tuple[int, ...]:
    """The strides in bytes, as NumPy gives them."""
    return tuple([stride * PARTS[x.dtype].size for stride in x._view.strides])


def _owner(x: Array) -> Array:
    """The array that `x` shows as another dtype, or else `x` itself."""
    return x if x._origin is None else _owner(x._origin.source)


def _phantom(x: Array) -> HostArray:
    """A NumPy array with the offset and strides that `x` has in its base. It must not be read."""
    window = Window(_ANYWHERE + x._view.offset * PARTS[x.dtype].size, PARTS[x.dtype], 0, None)
    window.__array_interface__ |= {
        "shape": x.shape,
        "strides": strides_of(x),
        "typestr": x.dtype.str,
    }
    return np.asarray(window)


def _overlap(test: Callable[..., bool], a: object, b: object, max_work: int | None) -> bool:
    """Applies one of NumPy's tests for shared memory, to our arrays or to its own."""
    if isinstance(a, Array) and isinstance(b, Array):
        if a._origin is not b._origin:  # Another type's view has a base of its own.
            a, b = _owner(a), _owner(b)
        if a._view.base is not b._view.base:
            return False
        a, b = _phantom(a), _phantom(b)
    elif isinstance(a, Array) or isinstance(b, Array):
        return False
    with on_behalf_of(test.__name__, "Pass two arrays."):
        return test(a, b) if max_work is None else test(a, b, max_work)


def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = None) -> bool:
    """Whether a write to one array could change the other."""
    return _overlap(np.shares_memory, a, b, max_work)


def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = None) -> bool:
    """`shares_memory`, judged only by the lowest and highest address of each array."""
    return _overlap(np.may_share_memory, a, b, max_work)


def isscalar(element: object) -> bool:
    """Whether `element` is a number, a string, or an array where NumPy would have a scalar."""
    return element._is_scalar if isinstance(element, Array) else np.isscalar(element)


def iscomplexobj(x: Any) -> bool:
    """Whether the dtype of `x` is complex."""
    with on_behalf_of("iscomplexobj", "Pass an array or a number."):
        return np.iscomplexobj(np.empty(0, x.dtype) if isinstance(x, Array) else x)


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype of `x` is not complex."""
    return not iscomplexobj(x)
