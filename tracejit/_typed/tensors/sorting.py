"""Sorts and medians, of flat arrays and tensors. They evaluate their input at once."""

from __future__ import annotations

from math import prod
from typing import Any, TypeVar

from tracejit._ops.flat import reads
from tracejit._ops.flat.arguments import Axes, require_short
from tracejit._ops.flat.base import ArrayBase, ArrayLike, FlatBase, Shaped
from tracejit._ops.flat.convert import NUMBERS, argument, cast
from tracejit._ops.flat.create import arange
from tracejit._ops.flat.elementwise import takes_untyped
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.nd import sorting
from tracejit._ops.nd.axes import axes_of, axis_of, kept
from tracejit._ops.nd.indexing import Key
from tracejit._ops.nd.strided import Strided
from tracejit._typed.tensors.core import like, make, view_of
from tracejit.ir.dtypes import INT64, UINT32, UINT64

Array = TypeVar("Array", bound=ArrayBase | Shaped)


def _unsigned(indices: FlatBase, length: int) -> FlatBase:
    """Indices into an axis of that length, as `UInt32` if they fit and else as `UInt64`."""
    return cast(indices._family[UINT32 if length <= UINT32.highest else UINT64], indices)


@takes_untyped
def sort(value: Array, /, axis: int = -1, descending: bool = False) -> Array:
    """The elements in order along an axis. The sort is stable, and NaN is the largest number."""
    x = view_of("sort", value)
    return like(value, sorting.sort(x, axis_of("sort", axis, len(x.shape)), bool(descending)))


@takes_untyped
def argsort(value: ArrayLike, /, axis: int = -1, descending: bool = False) -> Any:
    """The indices along the axis that `sort` takes its elements from, as unsigned integers."""
    x = view_of("argsort", value)
    axis = axis_of("argsort", axis, len(x.shape))
    order = sorting.argsort(x, axis, bool(descending))
    return like(value, Strided(_unsigned(order.flat(), x.shape[axis]), x.shape))


def _median_of_numbers(value: Any, return_index: bool) -> object:
    require_short("median", value)
    items = [value] if isinstance(value, NUMBERS) else value
    if not items or not all(isinstance(item, NUMBERS) for item in items):
        raise OperandError("median(): a sequence must hold numbers, and at least one.")
    order = sorted(range(len(items)), key=lambda i: (items[i] != items[i], items[i]))
    place = order[(len(items) - 1) // 2]
    return (items[place], place) if return_index else items[place]


@takes_untyped
def median(
    value: ArrayLike, /, axis: Axes = -1, keepdims: bool = False, return_index: bool = False
) -> Any:
    """The middle element in sorted order, or the lower of the two. None means every axis.

    With `return_index`, also where it is among the reduced elements, in row-major order.
    """
    if isinstance(value, (*NUMBERS, list, tuple, range)):
        return _median_of_numbers(value, return_index)
    x = view_of("median", value)
    axes = sorted(axes_of("median", axis, len(x.shape)))
    others = [one for one in range(len(x.shape)) if one not in axes]
    shape, length = tuple([x.shape[one] for one in others]), prod([x.shape[one] for one in axes])
    if not length:
        raise SizeError(f"median(): an axis of the shape {x.shape} is empty, so has no middle.")
    rows = Strided(x.permute(others + axes).flat(), (prod(shape), length))

    def middle(ordered: Strided) -> FlatBase:
        return Key("median", ordered, [slice(None), (length - 1) // 2]).view.flat()

    def shaped(flat: FlatBase) -> ArrayBase:
        if isinstance(value, FlatBase):
            return flat
        return make(flat, kept(x.shape, axes) if keepdims else shape)

    if not return_index:
        return shaped(middle(sorting.sort(rows, 1)))
    index, wide = middle(sorting.argsort(rows, 1)), x.base._family[INT64]
    place = arange(wide, len(index)) * argument(wide, length) + index
    values = reads.read("median", type(x.base), rows.base, place, checked=False)
    return shaped(values), shaped(_unsigned(index, length))
