"""`x[key]` and `x[key] = value`, for a few elements of an array of any size.

Start at `reader` and `writer`. Each inlines the usual case, and leaves the rest to `_read` or
`_write`, which may first evaluate the array.

The last section makes `x[i], x[j] = x[j], x[i]` swap two rows, as every `shuffle` expects of a
sequence. Rows are views, so the first assignment overwrites what the second is about to read. When
one of the last two rows that were read is assigned to the other, the old values are therefore kept.
They are used only if the very next write copies that row back, which would otherwise do nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from math import prod
from operator import setitem
from sys import getrefcount
from typing import Any

import numpy as np

from tracejit._ops.flat.scopes import lock
from tracejit._ops.nd.indexing import basic_view
from tracejit.ir.dtypes import HostArray
from tracejit.numpy.core import Array, cast_on_host, copied, host_only
from tracejit.numpy.eager.operands import (
    NUMPY_SCALARS,
    PYTHON_NUMBERS,
    REAL_NUMBERS,
    REFUSALS,
    operand,
    result,
)
from tracejit.numpy.host_views import (
    HELD_BY_BASE,
    HOST_ONLY,
    MOST,
    SILENCE,
    guard_of,
    held,
    in_memory,
    is_eager,
    owned,
    quietly,
    small_values,
)
from tracejit.runtime.context import tracers

Get = Callable[..., Array]  # Of the array, the key and the operation's name.
Set = Callable[..., None]  # Of the array, the key, the value and the operation's name.

_INTEGERS = frozenset({int, *[x for x in NUMPY_SCALARS if np.dtype(x).kind in "iu"]})
_BASIC = _INTEGERS | {slice, type(None), type(...)}
_assign: Callable[..., None] = setitem
_MOST_MASKED = 4 * MOST  # A mask's kernels are launched at once, and their sizes are always new.
_NOTHING = np.zeros(1, np.uint8)
_new, _run, _host_array = object.__new__, SILENCE.run, np.ndarray


def view_of(x: Array, host: HostArray, values: HostArray) -> Array:
    """The view of `x` that NumPy's `values` is of `host`, the host view of `x`."""
    view = _new(type(x))
    view._host = values
    view._guard = x._guard if x._guard is not HOST_ONLY and x._host is host else guard_of(x, host)
    view.dtype = values.dtype
    view._strided = view._signature = None
    view._is_boxed = True
    view._is_locked = x._is_locked
    view._depth = 0
    return view


def _basic(key: object) -> tuple[object, ...] | None:
    """A basic key as a tuple, with NumPy's scalars in place of ours. None for any other key."""
    items = []
    for item in key if type(key) is tuple else (key,):
        item = item._host if type(item) is Array.scalar else item
        if type(item) not in _BASIC:
            return None
        items.append(item)
    return tuple(items)


def reader(lazy: Get) -> Get:
    """Decorates the lazy `__getitem__`."""

    def get_item(self: Array, key: Any, operation: str = "getitem") -> Array:
        """A hot path, in which `held`, `host_only` and `view_of` are inlined."""
        guard, host, items = self._guard, self._host, key
        if tracers or guard is None or type(host) is not _host_array:
            return _read(self, key, operation, lazy)
        if guard is not HOST_ONLY:
            node = guard.base._node
            if node.data is not guard.data or node.entry is not None:
                del node  # The reference would keep the array from being updated in place.
                return _read(self, key, operation, lazy)
        if type(key) is tuple:
            for item in key:
                if type(item) is not int and type(item) is not slice and item is not None:
                    items = _basic(key)
                    break
        elif type(key) is type(self):
            return _taken(self, host, key, operation, lazy)
        elif type(key) is not int and type(key) is not slice:
            items = _basic(key)
        if items is None:
            return _read(self, key, operation, lazy)
        try:
            values = host[items]
        except REFUSALS:
            return lazy(self, key, operation)
        if type(values) is not _host_array:
            if type(values) not in REAL_NUMBERS:
                return host_only(values)
            x = _new(Array.scalar)
            x._host = values
            return x
        x = _new(type(self))
        x._host = values
        x._guard = guard if guard is not HOST_ONLY else guard_of(self, host)
        x.dtype = self.dtype
        x._strided = x._signature = None
        x._is_boxed = True
        x._is_locked = self._is_locked
        x._depth = 0
        x._key = key
        x._source = host
        if type(key) is not tuple and type(key) is not slice:
            note_row(x)
        return x

    return get_item


def _taken(x: Array, host: HostArray, key: Array, operation: str, lazy: Get) -> Array:
    """`x[key]` for an array key. It is quick for a mask of all axes, or indices of a vector."""
    index = small_values(key)
    if (
        index is not None
        and index.ndim
        and (host.ndim == 1 or (index.dtype.kind, index.ndim) == ("b", host.ndim))
    ):
        try:
            return host_only(host[index])
        except REFUSALS:
            pass
    return _read(x, key, operation, lazy)


def _selection(x: Array, key: object) -> tuple[tuple[Any, ...], int, bool] | None:
    """NumPy's key, a bound on how many elements it selects, and whether it has arrays.

    None if that is not small, or an item has no values at hand.
    """
    items, arrays, shape = [], [], x.shape
    size = prod(shape)
    most = _MOST_MASKED if size <= _MOST_MASKED and _is_mask(key) else MOST
    for item in key if type(key) is tuple else (key,):
        if type(item) not in _BASIC:
            item = operand(item, size <= most, most)
            if type(item) is _host_array and item.dtype.kind in "biu":
                arrays.append(item)
            elif item is None or type(item) not in _BASIC:
                return None
        items.append(item)
    try:
        count = _count(shape, items, arrays)
    except REFUSALS:
        return None
    return (tuple(items), count, bool(arrays)) if count <= most else None


def _is_mask(key: object) -> bool:
    return type(key) is Array.public and key.dtype.kind == "b"


def _count(shape: tuple[int, ...], items: list[Any], arrays: list[HostArray]) -> int:
    """A bound on how many elements a key selects. `arrays` has the arrays among its `items`."""
    if len(items) == 1 == len(arrays):
        taken = arrays[0].ndim if arrays[0].dtype.kind == "b" else 1
        return arrays[0].size * prod(shape[taken:])
    plain: list[int] = []  # This key selects what goes with each element of the arrays.
    for item in items:
        is_mask = type(item) is _host_array and item.dtype.kind == "b"
        plain += [0] * item.ndim if is_mask else [0] if type(item) is _host_array else [item]
    count = np.ndarray(shape, np.uint8, _NOTHING, 0, (0,) * len(shape))[tuple(plain)].size
    indices = [x for x in arrays if x.dtype.kind != "b"]
    masks = [x.size for x in arrays if x.dtype.kind == "b"]
    return count * (np.broadcast(*indices).size if indices else 1) * max(masks, default=1)


def _read(x: Array, key: object, operation: str, lazy: Get) -> Array:
    """`x[key]` for any key: by NumPy if few elements are selected, and otherwise by `lazy`."""
    if x._guard is None and not tracers:
        view = basic_view(x._view, key if type(key) is tuple else (key,))
        if view is not None and view.size > MOST:  # As usual for a large array.
            return lazy(x, key, operation, view)
    if ((tracers or x._guard is None) and not is_eager(x._family)) or x._is_scalar:
        return lazy(x, key, operation)
    if (selection := _selection(x, key)) is None:
        return lazy(x, key, operation)
    items, count, has_arrays = selection
    if (host := held(x)) is None:
        # A view of all of a lazy array, such as `means[:, None]`, may yet fuse with its source.
        is_whole = not has_arrays and x._view.base._node.operands and count >= x.size
        if is_whole or (host := in_memory(x, count)) is None:
            return lazy(x, key, operation)
    try:
        values = host[items]
    except REFUSALS:
        return lazy(x, key, operation)
    if has_arrays or type(values) is not _host_array:
        return result(values)
    found = view_of(x, host, values)
    if len(items) == 1 and type(items[0]) in _INTEGERS:
        note_row(found)
    return found


def writer(lazy: Set) -> Set:
    """Decorates the lazy `__setitem__`."""

    def set_item(self: Array, key: Any, value: Any, operation: str = "setitem") -> None:
        """A hot path, in which `owned` is inlined."""
        guard, host, items = self._guard, self._host, key
        if tracers or guard is None:
            return _write(self, key, value, operation, lazy)
        if type(key) is tuple:
            for item in key:
                if type(item) is not int and type(item) is not slice and item is not None:
                    items = _basic(key)
                    break
        elif type(key) is not int and type(key) is not slice:
            items = _basic(key)
        if items is None or type(host) is not _host_array:
            return _write(self, key, value, operation, lazy)
        if type(value) is Array.scalar and type(value._host) is self.dtype.type:
            given = value._host
        elif type(value) is float or type(value) is int:
            given = value
        elif type(value) is not type(self) or value.dtype is not self.dtype:
            return _write(self, key, value, operation, lazy)
        elif value._guard is HOST_ONLY and value is not self:
            given = value._host
        elif (
            value._guard is guard
            and getattr(value, "_key", _NOTHING) is key
            and value._source is host
        ):
            return None  # The second half of `x[key] += y`.
        else:
            return (
                None if _copied(self, items, value) else _write(self, key, value, operation, lazy)
            )
        # It takes no lock. If another thread has got at the base meanwhile, it writes again.
        node = None
        if guard is HOST_ONLY or (
            (node := guard.base._node).data is guard.data
            and getrefcount(node) == HELD_BY_BASE
            and not (node.entry or node.data.shared or node.__weakref__)
        ):
            try:
                if given is value:
                    _run(_assign, host, items, given)
                else:
                    host[items] = given
            except REFUSALS:
                pass
            else:
                if self._guard is guard and (
                    node is None or (guard.base._node is node and getrefcount(node) == HELD_BY_BASE)
                ):
                    return None
        del node  # The reference would keep the array from being updated in place.
        return _write(self, key, value, operation, lazy)

    return set_item


def _copied(x: Array, items: object, value: Array) -> bool:
    """`_wrote`, for a basic key and a value of the same dtype."""
    is_row = type(items) is not slice and (type(items) is not tuple or len(items) == 1)
    if (given := small_values(value)) is None or (is_row and _is_noted(value)):
        return False
    with lock:
        if (host := owned(x)) is None:
            return False
        try:
            host[items] = given
        except REFUSALS:
            return False
    return True


def _write(x: Array, key: object, value: object, operation: str, lazy: Set) -> None:
    if not _wrote(x, key, value):
        lazy(x, key, value, operation)


def _wrote(x: Array, key: object, value: object) -> bool:
    """Tries `x[key] = value` in NumPy, and says whether that was done."""
    most = _MOST_MASKED if _is_mask(key) else MOST
    if isinstance(value, Array) and value.size > most:
        return False
    if _is_mask(key) and x.size > MOST and getattr(value, "size", 1) == 1:
        return False  # That is a choice between two values, which fuses.
    if not is_eager(x._family) or x._is_scalar or x._is_locked:
        return False
    if isinstance(key, int | np.integer) and isinstance(value, Array) and may_be_swapped(x, value):
        return False
    if (selection := _selection(x, key)) is None or (given := _given(x, value, most)) is None:
        return False
    with lock:
        host = owned(x)
        if host is None and (host := in_memory(x, selection[1], is_write=True)) is None:
            return False
        try:
            quietly(_assign, host, selection[0], given)
        except REFUSALS:
            return False
    return True


def _given(x: Array, value: object, most: int) -> object:
    """The value to assign to `x`, in a form that NumPy converts as we do. None if it has none."""
    given = operand(value, True, most)
    if given is None or type(given) in PYTHON_NUMBERS:
        return given
    if type(value) in (list, tuple):
        return value if x.dtype.kind in "fc" else None
    if given.dtype == x.dtype:
        return given
    if given.dtype.kind == "c" and x.dtype.kind != "c":
        return None
    if isinstance(value, np.floating) and x.dtype.kind in "iu":  # One that does not fit raises.
        return float(value)
    return quietly(cast_on_host, given, x.dtype)


# Swapping rows.


class _Recent(threading.local):
    """The last two rows that this thread has read, held weakly so that no array stays alive."""

    rows: tuple[weakref.ref[Array] | None, weakref.ref[Array] | None] = (None, None)


_recent = _Recent()


def note_row(row: Array) -> None:
    """Notes that `row` has just been read with an integer key."""
    _recent.rows = _recent.rows[1], weakref.ref(row)


def _place(x: Array) -> object:
    """A value that is equal for two views of the same elements."""
    view = x._view
    return id(view.base), view.shape, view.strides, view.offset, x.dtype


def _partner(value: Array) -> Array | None:
    """If `value` is one of the last two rows that were read, the other."""
    older, newer = _recent.rows
    first, second = older() if older else None, newer() if newer else None
    return second if first is value else first if second is value else None


def _is_noted(value: Array) -> bool:
    """Whether `value` may be one of two rows that are being swapped."""
    return _partner(value) is not None or hasattr(value, "_displaced")


def may_be_swapped(x: Array, value: Array) -> bool:
    """Whether assigning `value` to a row of `x` could be one half of a swap."""
    return _is_noted(value) and value._view.base is x._view.base


def assign_row(target: Array, value: Array) -> None:
    """`target[...] = value`, for two rows of one array."""
    if hasattr(value, "_displaced"):
        old, place, version = value._displaced
        del value._displaced
        if place == _place(target) and version() is target._view.base._node:
            target[...] = old
            return
    partner = _partner(value)
    if partner is None or _place(partner) != _place(target):
        target[...] = value
        return
    old = copied(target)
    target[...] = value
    partner._displaced = old, _place(value), weakref.ref(target._view.base._node)
