"""The public functions that rearrange elements: reshaping, transposing, joining and repeating.

Each takes its array as a `Strided`, lets `_ops.nd.views` do the work, and wraps the result. That is
an independent copy, which fuses with whatever reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from tracejit._ops.flat import scopes, writes
from tracejit._ops.flat.arguments import Axes, ShapeLike, bound_arguments, listed, shown
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    Nested,
    Shaped,
    Typed,
    an_instance,
    describe,
    require_array,
    require_device,
    require_type,
    require_typed,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.create import arange, copy, empty
from tracejit._ops.flat.elementwise import OPERANDS, promoted_type, takes_untyped
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.reduce import counter_type
from tracejit._ops.flat.trees import PyTree, leaves, map_arrays, map_leaves
from tracejit._ops.nd import views
from tracejit._ops.nd.axes import axis_of, integers
from tracejit._ops.nd.indexing import Key
from tracejit._ops.nd.strided import Strided
from tracejit._typed.tensors.core import as_view, like, tensor_of, view_of
from tracejit._typed.tensors.indexing import take_along
from tracejit.ir.dtypes import INT64
from tracejit.ir.graph import Shape
from tracejit.ir.reductions import ReduceMode


def _is_column_major(operation: str, order: str, like: object) -> bool:
    """Whether `order` means 'F'. So does 'A', if `like` is a nested array or class."""
    if order not in ("A", "C", "F"):
        raise SizeError(f"{operation}(): order is {shown(order)}. Use 'A', 'C' or 'F'.")
    return order == "F" or (order == "A" and hasattr(like, "_dims"))


def _interleaved(operation: str, array: Nested) -> FlatBase:
    """A traced nested array's elements, lane by lane."""
    *dims, lanes = array.shape
    parts, family = leaves(array), array._family.flat
    order = np.arange(len(parts)).reshape(dims).ravel("F").tolist()
    result = empty(family[array._dtype], len(parts) * lanes)
    if not result._size:
        return result
    # It is a value and not an effect, so a loop or branch around it turns no lane off.
    index, mode = arange(counter_type(result), lanes), ReduceMode.NoConflicts
    row = [wrap(type(result), scopes.concrete(operation, parts[place]._node)) for place in order]
    node = writes.updated(operation, None, result, row, index, True, mode, checked=False)
    return wrap(type(result), node)


def _ravelled(operation: str, array: object, is_column_major: bool) -> FlatBase:
    if is_column_major and isinstance(array, Nested) and array._family.is_traced:
        return _interleaved(operation, array)
    x = view_of(operation, array)
    return (views.transpose(x) if is_column_major else x).flat()


def _shaped(
    operation: str, cls: type[Typed], flat: FlatBase, shape: Shape, is_column_major: bool
) -> Typed:
    """The inverse of `_ravelled`: a `cls` of that shape, from the elements of `flat`."""
    x = views.transpose(Strided(flat, shape[::-1])) if is_column_major else Strided(flat, shape)
    if not issubclass(cls, Nested) or not cls._family.is_traced or len(shape) != len(cls._dims) + 1:
        return convert(operation, cls, tensor_of(x))

    def rows(x: Strided) -> object:
        """Each leaf is one view of the source."""
        if len(x.shape) == 1:
            return x.flat()
        return [rows(Key(operation, x, [row]).view) for row in range(x.shape[0])]

    return convert(operation, cls, rows(x))


def ravel(array: ArrayBase | float | np.generic, order: str = "A") -> Any:
    """The elements as a flat array. With the order 'F', the first index changes fastest.

    That is the default for nested arrays, whose components so take turns: x0, y0, z0, x1, ...
    """
    is_column_major = _is_column_major("ravel", order, array)
    if isinstance(array, (*NUMBERS, FlatBase)):
        return copy(array)
    return _ravelled("ravel", array, is_column_major)


def unravel(dtype: type[Typed], array: ArrayBase, order: str = "A") -> Typed:
    """The inverse of `ravel`, for a type that knows its shape. For tensors, use `reshape`."""
    is_column_major = _is_column_major("unravel", order, dtype)
    array = require_array("unravel", "the array", array)
    if not (isinstance(dtype, type) and issubclass(dtype, Nested)):
        require_type("unravel", dtype, FlatBase)
        return copy(array) if type(array) is dtype else convert("unravel", dtype, array)
    size = prod(dtype._dims)
    if size < 1:
        raise OperandError(
            f"unravel(): an {dtype.__name__} has no length to go by. Use reshape, with a shape."
        )
    shape = dtype._dims + (array._size // size,) * dtype._family.is_traced
    if prod(shape) != array._size:
        raise SizeError(
            f"unravel(): the size {len(array)} is not divisible into arrays of {dtype.__name__}, "
            f"which have {size} elements."
        )
    return _shaped("unravel", dtype, array, shape, is_column_major)


def reshape(*args: Any, **kwargs: Any) -> Any:
    """`reshape([dtype,] value, shape, order="A", shrink=False)`: the elements in another shape.

    One extent may be -1, for whatever is left. `shrink` allows a smaller size, and keeps the first
    elements. `dtype` converts, as between flat arrays and tensors. `value` may be a structure.
    """
    if "dtype" not in kwargs and not (args and isinstance(args[0], type)):
        args = (None, *args)
    try:
        return _reshape(*args, **kwargs)
    except TypeError:
        bound_arguments("reshape", _reshape, args, kwargs)
        raise


def _reshape(
    dtype: type[ArrayBase] | None,
    value: PyTree,
    shape: ShapeLike,
    order: str = "A",
    shrink: bool = False,
) -> PyTree:
    given = integers("reshape", "each extent", shape)

    def reshaped(array: Any) -> ArrayBase:
        cls = dtype if array is value and dtype else type(array)
        require_type("reshape", cls)
        if issubclass(cls, FlatBase) and len(given) != 1:
            raise SizeError(
                f"reshape(): a {cls.__name__} has one axis, and cannot have the shape {given}. "
                "Name a tensor type first, as in reshape(TensorXf, x, shape)."
            )
        if isinstance(array, Nested) and cls is type(array) and len(given) == 1:
            return map_leaves(reshaped, array)  # The number of lanes.
        model = array if isinstance(array, Nested) else cls
        is_column_major = _is_column_major("reshape", order, model)
        old = require_typed("reshape", "the value", array).shape
        new = views.completed_shape(old, given, shrink)
        flat = _ravelled("reshape", array, is_column_major)
        return _shaped("reshape", cls, flat, new, is_column_major)

    return map_arrays(reshaped, _require_arrays("reshape", value))


def _require_arrays(operation: str, tree: PyTree) -> PyTree:
    """Returns `tree` if it is an array, or a structure that holds some."""
    return tree if leaves(tree) else require_typed(operation, "the value", tree)


@takes_untyped
def reverse(value: ArrayBase | Shaped | Sequence[object], axis: int = 0) -> Any:
    """An array, a tensor, a list or a tuple, backwards along an axis."""
    if isinstance(value, list | tuple):
        axis_of("reverse", axis, 1)
        return copy(value[::-1])
    if isinstance(value, Nested):
        items, axis = (
            value._items,
            axis_of("reverse", axis, len(value._dims) + value._family.is_traced),
        )
        return value._of([reverse(x, axis - 1) for x in items] if axis else copy(items[::-1]))
    x = view_of("reverse", value)
    return like(value, views.flip(x, [axis_of("reverse", axis, len(x.shape))]))


@takes_untyped
def transpose(value: ArrayBase | Shaped, /, axes: Axes = None) -> Any:
    """The axes in the given order, or reversed."""
    return like(value, views.transpose(view_of("transpose", value), axes))


def swapaxes(value: ArrayBase, /, axis1: int, axis2: int) -> Any:
    """Two axes exchanged."""
    return like(value, views.swapaxes(view_of("swapaxes", value), axis1, axis2))


def moveaxis(arg: ArrayBase, /, source: ShapeLike, destination: ShapeLike) -> Any:
    """Some axes moved to new places. The others keep their order."""
    return like(arg, views.moveaxis(view_of("moveaxis", arg), source, destination))


@takes_untyped
def squeeze(value: ArrayBase | Shaped, /, axis: Axes = None) -> Any:
    """A tensor without those axes, which must have extent 1. By default, without all such."""
    return tensor_of(views.squeeze(view_of("squeeze", value), axis))


def expand_dims(value: ArrayBase, /, axis: ShapeLike) -> Any:
    """A tensor with new axes of extent 1, at those places of the result."""
    return tensor_of(views.expand_dims(view_of("expand_dims", value), axis))


def _split(operation: str, value: ArrayBase, cuts: ArrayLike, axis: int) -> list[ArrayBase]:
    return [like(value, x) for x in views.split(operation, view_of(operation, value), cuts, axis)]


def split(value: ArrayBase, indices_or_sections: ArrayLike, /, axis: int = 0) -> list[Any]:
    """So many equal parts along an axis, or the parts between those indices."""
    return _split("split", value, indices_or_sections, axis)


def array_split(value: ArrayBase, sections: ArrayLike, /, axis: int = 0) -> list[Any]:
    """`split`, except that the first parts may be one longer than the others."""
    return _split("array_split", value, sections, axis)


def _join(operation: str, arrays: Iterable[ArrayBase], axis: int | None = 0) -> Strided:
    """What `concat` or the stacking function named `operation` makes of the arrays."""
    pieces = [view_of(operation, x) for x in listed(operation, "the sequence of arrays", arrays)]
    for x in pieces:
        require_device(operation, pieces[0].base._family, x.base)
        if type(x.base) is not type(pieces[0].base):
            a, b = (f"{type(y).__module__}.{describe(y)}" for y in (pieces[0].base, x.base))
            raise OperandError(
                f"{operation}(): the arrays hold both {a} and {b}. Convert them to one type."
            )
    if axis is None and operation == "concat":
        pieces, axis = [x.reshaped((x.size,)) for x in pieces], 0
    return views.join(operation, *views.arranged(operation, pieces, axis))


def concat(arr: Iterable[ArrayBase], /, axis: int | None = 0) -> Any:
    """Arrays of one type, end to end along an axis. If that is None, the result is flat."""
    arrays = listed("concat", "the sequence of arrays", arr)
    result = _join("concat", arrays, axis)
    is_flat = axis is None or all(isinstance(x, FlatBase) for x in arrays)
    return result.flat() if is_flat else tensor_of(result)


def stack(arrays: Iterable[ArrayBase], /, axis: int = 0) -> Any:
    """A tensor of arrays that have one shape and type, side by side along a new axis."""
    return tensor_of(_join("stack", arrays, axis))


def vstack(arrays: Iterable[ArrayBase], /) -> Any:
    """A tensor of the arrays joined along the first axis. One with a single axis is a row."""
    return tensor_of(_join("vstack", arrays))


row_stack = vstack


def hstack(arrays: Iterable[ArrayBase], /) -> Any:
    """A tensor of the arrays joined along the second axis, or along their only one."""
    return tensor_of(_join("hstack", arrays))


def column_stack(arrays: Iterable[ArrayBase], /) -> Any:
    """A tensor of the arrays joined along the second axis. One with a single axis is a column."""
    return tensor_of(_join("column_stack", arrays))


def dstack(arrays: Iterable[ArrayBase], /) -> Any:
    """A tensor of the arrays joined along the third axis. The shape (n,) counts as (1, n, 1)."""
    return tensor_of(_join("dstack", arrays))


def _map_leaves(
    operation: str, function: Callable[[ArrayBase], ArrayBase], value: PyTree
) -> PyTree:
    """`map_leaves`, which raises for what is neither a number nor holds an array."""
    return (
        value
        if isinstance(value, NUMBERS)
        else map_leaves(function, _require_arrays(operation, value))
    )


def tile(value: PyTree, reps: ShapeLike) -> Any:
    """Copies of the whole, so many along each of the last axes. `value` may be a structure."""
    counts = integers("tile", "reps", reps)

    def tiled(array: ArrayBase) -> ArrayBase:
        x = view_of("tile", array)
        x = x.reshaped((1,) * (len(counts) - len(x.shape)) + x.shape)
        each_axis = (1,) * (len(x.shape) - len(counts)) + counts
        return like(array, views.repeated("tile", x, each_axis, each=False))

    return _map_leaves("tile", tiled, value)


def repeat(value: PyTree, repeats: ArrayLike, axis: int | None = None) -> Any:
    """Each element so many times in a row, along an axis or else after flattening.

    `repeats` may hold a count for each element, and is then evaluated at once. `value` may be a
    structure.
    """

    def repeated(array: ArrayBase) -> ArrayBase:
        x = view_of("repeat", array)
        x = x.reshaped((x.size,)) if axis is None else x
        along = axis_of("repeat", 0 if axis is None else axis, len(x.shape))
        if isinstance(repeats, NUMBERS):
            (count,) = integers("repeat", "repeats", repeats)
            counts = [count if one == along else 1 for one in range(len(x.shape))]
            return like(array, views.repeated("repeat", x, counts, each=True))
        sources = _sources(x.base._family[INT64], repeats, x.shape[along])
        return like(array, take_along("repeat", x, sources, along))

    return _map_leaves("repeat", repeated, value)


def _sources(cls: type[FlatBase], repeats: object, length: int) -> FlatBase:
    """For each element of `repeat`'s result, its index among the `length` original ones."""
    if not isinstance(repeats, OPERANDS) or not promoted_type("repeat", [repeats]).is_integer:
        raise OperandError(
            f"repeat(): repeats is {an_instance(repeats)}. Pass an integer, or an array of them."
        )
    counts = as_view("repeat", cls, repeats)
    if counts.shape != (length,):
        raise SizeError(
            f"repeat(): repeats has the shape {counts.shape}. Give an integer, or a count for each "
            f"of the {length} elements."
        )
    return views.sources_of_repeats(counts.base)
