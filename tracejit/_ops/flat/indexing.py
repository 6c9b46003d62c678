"""`x[key]` and `x[key] = value`. Slices are values like any other, and never alias their source."""

from __future__ import annotations

from typing import Any, SupportsIndex, TypeGuard

import numpy as np

from tracejit._ops.flat import reads, scopes, writes
from tracejit._ops.flat.arguments import slice_error
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    an_instance,
    describe,
    rebind,
    wrap,
)
from tracejit._ops.flat.convert import argument, convert, host_view
from tracejit._ops.flat.create import arange, view
from tracejit._ops.flat.elementwise import as_mask, promoted_type, select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.reductions import ReduceMode
from tracejit.runtime.context import thread


def _is_position(key: object) -> TypeGuard[SupportsIndex]:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _position(operation: str, array: FlatBase, key: int) -> int:
    if not -array._size <= key < array._size:
        raise IndexError(
            f"{operation}(): index {key} is out of range for an array of size {array._size}."
        )
    return key % array._size


def sliced(operation: str, size: int, key: slice) -> tuple[int, int, int]:
    """The start, the step and the length of `range(size)[key]`. The size may be symbolic."""
    try:
        chosen = range(size)[key] if type(size) is int else range(0)[:: key.step]
    except (TypeError, ValueError):
        raise slice_error(operation, key) from None
    step = chosen.step
    if type(size) is int:
        start, count = chosen.start, len(chosen)
    else:
        low, high = (0, size) if step > 0 else (-1, size - 1)
        defaults = (low, high) if step > 0 else (high, low)
        start, stop = (
            default if end is None else max(end + size, low) if end < 0 else min(end, high)
            for end, default in zip((key.start, key.stop), defaults, strict=True)
        )
        count = max(-((start - stop) // step), 0)
    return start, step if count > 1 else 1, count


def _array_key(operation: str, array: FlatBase, key: object) -> FlatBase:
    """A key that is an array or a list: as a mask, or as indices that are not negative."""
    if not isinstance(key, ArrayBase | np.ndarray | list | bool | np.bool_):
        raise OperandError(
            f"{operation}(): cannot index with {an_instance(key)}. Use an integer, a slice, an "
            "integer array or a mask."
        )
    is_empty_list = isinstance(key, list) and not key
    if not is_empty_list and promoted_type(operation, [key]) is BOOL:
        mask = as_mask(operation, array._family, key)
        _check_size(operation, "mask", mask, array._size, broadcasts=array._size == 1)
        return mask
    index = reads.as_index(operation, array._family, key)
    if not index._dtype.is_signed:
        return index
    if array._size > index._dtype.highest:
        index = array._family[INT64](index)
    size = argument(type(index), array._size)
    # An index that is too negative stays as it is, for the error message.
    return select((index < 0) & (index >= -size), index + size, index)


def _check_size(
    operation: str, name: str, part: FlatBase, size: int, broadcasts: bool = False
) -> None:
    if part._size not in (1, size) and not broadcasts:
        raise SizeError(
            f"{operation}(): the {name} has size {part._size}. It must have size {size}, or 1."
        )


def _one_axis(key: object) -> object:
    key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    return slice(None) if key is Ellipsis else key


def get_item(array: FlatBase, key: object) -> Any:
    operation, key = f"{describe(array)}.__getitem__", _one_axis(key)
    if _is_position(key):
        position = _position(operation, array, int(key))
        return host_view(array, position, 1).item()
    if isinstance(key, slice):
        start, step, count = sliced(operation, array.shape[0], key)
        if step == 1 and count == array._size:
            return wrap(type(array), array._node)
        return view(array, start, step, count)
    key = _array_key(operation, array, key)
    if key._dtype is BOOL:
        return wrap(type(array), array._node)  # So that `x[mask] += y` works.
    return reads.read_broadcasting(operation, type(array), array, key)


def set_item(array: FlatBase, key: object, value: ArrayLike) -> None:
    operation, key = f"{describe(array)}.__setitem__", _one_axis(key)
    value, mode = convert(operation, type(array), value), ReduceMode.Permute
    if _is_position(key):
        _check_size(operation, "value", value, 1)
        key = argument(array._family[INT64], _position(operation, array, int(key)))
    elif isinstance(key, slice):
        start, step, count = sliced(operation, array.shape[0], key)
        _check_size(operation, "value", value, count)
        if step == 1 and count == array._size == value._size and thread.scope is None:
            with scopes.lock:  # Nothing is left of the old value, or of its derivative.
                scopes.await_release(array)
                rebind(array, value._node)
            return
        key = arange(array._family[INT64], count) * step + argument(array._family[INT64], start)
    else:
        key, mode = _array_key(operation, array, key), ReduceMode.Auto
    if key._dtype is BOOL:
        with scopes.lock:
            scopes.await_release(array)
            rebind(array, select(key, value, array)._node)
    else:
        writes.write(operation, None, array, [value], key, True, mode)
