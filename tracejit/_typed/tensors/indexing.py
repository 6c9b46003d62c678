"""`x[key]`, `x[key] = value`, and the functions that select by index. Results are copies."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit._ops.flat import scopes
from tracejit._ops.flat.arithmetic import clip, floor, lerp
from tracejit._ops.flat.base import ArrayBase, Family, FlatBase, describe, rebind, require_type
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.create import arange
from tracejit._ops.flat.elementwise import (
    OPERANDS,
    check_accepts,
    promoted_type,
    select,
    takes_untyped,
)
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.nd import indexing as nd
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.indexing import is_mask
from tracejit._ops.nd.strided import Strided
from tracejit._typed.tensors.core import as_view, checked_shape, make, tensor_of, view_of
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64
from tracejit.runtime.unasked import before_part

newaxis = None


def _item(operation: str, family: Family, item: object) -> Any:
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if isinstance(item, np.integer):
        return int(item)
    dtype = promoted_type(operation, [item]) if isinstance(item, OPERANDS) else FLOAT64
    if dtype.is_float:
        raise OperandError(
            f"{operation}(): cannot index with this {describe(item)}. Use integers, slices, ..., "
            "None, integer arrays or a mask."
        )
    if isinstance(item, list | tuple | range) and (dtype is not BOOL or not item):
        dtype = INT64
    return as_view(operation, family[dtype], item)


def _key(operation: str, family: Family, key: object) -> list[Any]:
    items = [_item(operation, family, x) for x in (key if isinstance(key, tuple) else (key,))]
    if len(items) > 1 and any(map(is_mask, items)):
        raise OperandError(
            f"{operation}(): a mask must be the only index. To choose along one axis, index with "
            "compress(mask)."
        )
    return items


def _mask(operation: str, tensor: Any, items: list[Any]) -> Any:
    if not items or not is_mask(items[0]):
        return None
    return tensor_of(items[0])._spread(operation, tensor.shape)


def get_item(tensor: Any, key: Any) -> Any:
    operation = f"{describe(tensor)}.__getitem__"
    items = _key(operation, tensor._family.flat, key)
    if _mask(operation, tensor, items) is not None:
        return +tensor  # So that `x[mask] += y` works.
    (found,) = nd.read(operation, [tensor._view], items)
    if found.base is tensor._array:
        before_part(found.base, found.size)
    return tensor_of(found)


def set_item(tensor: Any, key: Any, value: Any) -> None:
    operation = f"{describe(tensor)}.__setitem__"
    items = _key(operation, tensor._family.flat, key)
    value = convert(operation, type(tensor), value)
    if (mask := _mask(operation, tensor, items)) is not None:
        with scopes.lock:
            scopes.await_release(tensor._array)
            chosen = select(mask, value._spread(operation, tensor.shape), tensor)
            rebind(tensor._array, chosen._array._node)
    else:
        before_part(tensor._array, value._array._size, is_write=True)
        nd.write(operation, tensor._view, items, value._view, lanewise=bool(scopes.thread.scope))


def slice_index(dtype: Any, shape: Any, indices: tuple[Any, ...]) -> tuple[tuple[int, ...], Any]:
    """For a tensor of that shape, the shape of `x[indices]` and where in `x.array` it is."""
    require_type("slice_index", dtype, FlatBase)
    shape, items = checked_shape("slice_index", shape), _key("slice_index", dtype._family, indices)
    if not dtype._dtype.is_integer or any(map(is_mask, items)):
        given = ", ".join(map(describe, indices if isinstance(indices, tuple) else [indices]))
        raise OperandError(
            f"slice_index(): this takes an integer type and no masks, and got {dtype.__name__} and "
            f"indices of {given}. Use UInt32, and compress(mask)."
        )
    (found,) = nd.read("slice_index", [Strided(arange(dtype, math.prod(shape)), shape)], items)
    return found.shape, found.flat()


def take_along(operation: str, x: Strided, index: object, axis: int) -> Strided:
    item = _item(operation, x.base._family, index)
    if not isinstance(item, int | Strided) or is_mask(item):
        raise OperandError(
            f"{operation}(): the index is a {describe(index)}. Pass an integer or an integer array."
        )
    return nd.read(operation, [x], [*[slice(None)] * axis, item])[0]


def _without_lane(index: object) -> Any:
    """A flat array of size 1 stands for a number."""
    return make(index, ()) if isinstance(index, FlatBase) and len(index) == 1 else index


def take(value: Any, index: Any, axis: int = 0) -> Any:
    """The tensor at `index` along one axis. A number, or an array of size 1, drops that axis."""
    x = view_of("take", value)
    return tensor_of(take_along("take", x, _without_lane(index), axis_of("take", axis, value.ndim)))


@takes_untyped
def take_interp(value: Any, pos: Any, axis: int = 0) -> Any:
    """`take` at fractional positions: linear between neighbours, and extended past the ends."""
    name = "take_interp"
    x, family = view_of(name, value), value._family.flat.tensors
    check_accepts(name, ops.DIV, type(value))
    axis = axis_of(name, axis, value.ndim)
    if x.shape[axis] < 2:
        raise SizeError(
            f"{name}(): axis {axis} of the shape {x.shape} needs two elements or more. Use take()."
        )
    if not isinstance(pos, (ArrayBase, *NUMBERS)):
        pos = convert(name, family[FLOAT64], pos)
    wide = pos._dtype if isinstance(pos, ArrayBase) and pos._dtype.is_float else FLOAT64
    pos = convert(name, family[wide], _without_lane(pos))
    low = clip(convert(name, family[INT64], floor(pos)), 0, x.shape[axis] - 2)
    weight = convert(name, family[value._dtype], pos - low)
    before, after = (tensor_of(take_along(name, x, index, axis)) for index in (low, low + 1))
    return lerp(before, after, make(weight.array, pos.shape + (1,) * (value.ndim - 1 - axis)))
