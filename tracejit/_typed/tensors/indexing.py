"""`x[key]`, `x[key] = value`, and the functions that select by index. Results are copies."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit._ops.flat import scopes
from tracejit._ops.flat.arguments import ShapeLike
from tracejit._ops.flat.arithmetic import clip, floor, lerp
from tracejit._ops.flat.base import (
    A,
    ArrayBase,
    ArrayLike,
    FlatBase,
    Shaped,
    an_instance,
    describe,
    rebind,
    require_type,
    require_typed,
)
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
from tracejit._ops.flat.families import Family
from tracejit._ops.nd import indexing as nd
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.indexing import is_mask
from tracejit._ops.nd.strided import Strided
from tracejit._typed.tensors.core import (
    TensorBase,
    as_view,
    checked_shape,
    make,
    tensor_of,
    view_of,
)
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT64, INT64
from tracejit.ir.graph import Shape
from tracejit.runtime.auto_eval import before_part
from tracejit.runtime.context import thread

newaxis = None


def _item(operation: str, family: Family, item: object) -> object:
    """One index of a key as `nd` takes it: an array or a sequence becomes a `Strided`."""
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
    """The indices of a key, each as `_item` gives it."""
    items = [_item(operation, family, x) for x in (key if isinstance(key, tuple) else (key,))]
    if len(items) > 1 and any(map(is_mask, items)):
        raise OperandError(
            f"{operation}(): a mask must be the only index. To choose along one axis, index with "
            "compress(mask)."
        )
    return items


def _mask(operation: str, tensor: TensorBase, items: list[Any]) -> TensorBase | None:
    """The key's mask, broadcast to the tensor's shape. None for a key that is no mask."""
    if not items or not is_mask(items[0]):
        return None
    return tensor_of(items[0])._spread(operation, tensor.shape)


def get_item(tensor: TensorBase, key: object) -> Any:
    operation = f"{describe(tensor)}.__getitem__"
    items = _key(operation, tensor._family.flat, key)
    if _mask(operation, tensor, items) is not None:
        return tensor_of(tensor._view)  # So that `x[mask] += y` works.
    (found,) = nd.read(operation, [tensor._view], items)
    if found.base is tensor._array:
        before_part(found.base, found.size)
    return tensor_of(found)


def set_item(tensor: TensorBase, key: object, value: ArrayLike) -> None:
    operation = f"{describe(tensor)}.__setitem__"
    items = _key(operation, tensor._family.flat, key)
    value = tensor._converted(operation, value)
    if (mask := _mask(operation, tensor, items)) is not None:
        with scopes.lock:
            scopes.await_release(tensor._array)
            chosen = select(mask, value._spread(operation, tensor.shape), tensor)
            rebind(tensor._array, chosen._array._node)
    else:
        before_part(tensor._array, value._array._size, is_write=True)
        nd.write(operation, tensor._view, items, value._view, lanewise=bool(thread.scope))


def slice_index(dtype: type[A], shape: ShapeLike, indices: tuple[object, ...]) -> tuple[Shape, A]:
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
    """`x[:, ..., :, index]`, with the integer or integer array at `axis`."""
    item = _item(operation, x.base._family, index)
    if not isinstance(item, int | Strided) or is_mask(item):
        raise OperandError(
            f"{operation}(): the index is {an_instance(index)}. Pass an integer or an "
            "integer array."
        )
    return nd.read(operation, [x], [*[slice(None)] * axis, item])[0]


def _without_lane(index: object) -> object:
    """A flat array of size 1 as a tensor with no axes, and anything else as it is."""
    return make(index, ()) if isinstance(index, FlatBase) and len(index) == 1 else index


def take(value: ArrayBase, index: ArrayLike, axis: int = 0) -> Any:
    """The tensor at `index` along one axis. A number, or an array of size 1, drops that axis."""
    x = view_of("take", value)
    axis = axis_of("take", axis, len(x.shape))
    return tensor_of(take_along("take", x, _without_lane(index), axis))


@takes_untyped
def take_interp(value: ArrayBase | Shaped, pos: ArrayLike, axis: int = 0) -> Any:
    """`take` at fractional positions: linear between neighbours, and extended past the ends."""
    name = "take_interp"
    array = require_typed(name, "the value", value)
    x, family = view_of(name, array), array._family.tensors
    check_accepts(name, ops.DIV, type(array))
    axis = axis_of(name, axis, len(x.shape))
    if x.shape[axis] < 2:
        raise SizeError(
            f"{name}(): axis {axis} of the shape {x.shape} needs two elements or more. Use take()."
        )
    if not isinstance(pos, (ArrayBase, *NUMBERS)):
        pos = convert(name, family[FLOAT64], pos)
    wide = pos._dtype if isinstance(pos, ArrayBase) and pos._dtype.is_float else FLOAT64
    at = convert(name, family[wide], _without_lane(pos))
    low = clip(convert(name, family[INT64], floor(at)), 0, x.shape[axis] - 2)
    weight = convert(name, family[array._dtype], at - low)
    before, after = (tensor_of(take_along(name, x, index, axis)) for index in (low, low + 1))
    return lerp(before, after, make(weight.array, at.shape + (1,) * (len(x.shape) - 1 - axis)))
