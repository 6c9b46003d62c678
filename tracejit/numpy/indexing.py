"""`x[key]`, `x[key] = value` and `x.at[key]`. Start at `get_item`, `set_item` and `At`.

Keys and values are converted here, and `nd.indexing` traces the access. `eager.indexing` takes the
accesses to a few elements first.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tracejit._ops.flat import reads, writes
from tracejit._ops.flat.arguments import as_integer, require_short
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped, describe
from tracejit._ops.flat.elementwise import select
from tracejit._ops.formulas import COMPLEX, Complex
from tracejit._ops.nd import indexing as nd
from tracejit._ops.nd.grouping import grouped
from tracejit._ops.nd.indexing import Key
from tracejit._ops.nd.strided import Strided, broadcast_value
from tracejit.ir import ops
from tracejit.ir.graph import SCATTER
from tracejit.ir.reductions import ReduceMode
from tracejit.numpy.core import (
    Array,
    as_reals,
    as_type,
    asarray,
    before_shifting,
    boxed,
    converted,
    copied,
    flat_parts,
    from_parts,
    gathered,
    make,
    parts,
    to_numpy,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.eager.indexing import assign_row, may_be_swapped, note_row, reader, writer
from tracejit.numpy.host_views import MOST
from tracejit.runtime.auto_eval import before_part
from tracejit.runtime.recorder import count_part, recordings

_PLAIN = frozenset({int, slice, type(None), type(...)})
_HOST_ARRAYS = (np.ndarray, list, tuple, range)
_ARRAYS = (Shaped, ArrayBase, *_HOST_ARRAYS, bool, np.bool_)
# The operation of each update: for booleans, and for other types.
_COMBINE = {
    "add": (ops.OR, ops.ADD),
    "multiply": (ops.AND, ops.MUL),
    "min": (ops.AND, ops.MIN),
    "max": (ops.OR, ops.MAX),
}


def _item(operation: str, x: Array, item: object) -> object:
    """One item of a key for `x`, as `nd.indexing` takes it: an array becomes a `Strided`."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, Array) and item._family is x._family and item.dtype.kind in "biu":
        return item._view
    if not isinstance(item, _ARRAYS) and (position := as_integer(item)) is not None:
        return position
    require_short(operation, item)
    if isinstance(item, list | tuple | range) and not len(item):
        item = np.zeros(0, np.int64)
    index = gathered(operation, [x, item])[0][1] if isinstance(item, _ARRAYS) else None
    index = asarray(index, device=x.device) if isinstance(index, bool) else index
    if index is None or index.dtype.kind not in "biu":
        kind = describe(item) if index is None else f"array of {index.dtype}"
        raise IndexError(
            f"{operation}(): cannot index with a {kind}. Use integers, slices, ..., None, or "
            "arrays of integers or booleans."
        )
    return index._view


def _key(operation: str, x: Array, key: object) -> list[Any]:
    """The items of a key. Host indices are checked at once, so that a bad one spoils nothing."""
    given = key if isinstance(key, tuple) else (key,)
    if _PLAIN.issuperset(map(type, given)):
        return list(given)
    items: list[Any] = [_item(operation, x, item) for item in given]
    for own, item in zip(given, items, strict=True):
        if isinstance(own, _HOST_ARRAYS) and item.size and not nd.is_mask(item):
            axis = nd.axis_of(operation, x.shape, items, item)
            for index in (int(np.min(own)), int(np.max(own))):
                if not -x.shape[axis] <= index < x.shape[axis]:
                    raise nd.out_of_range(operation, index, axis, x.shape[axis])
    return items


def _is_small(view: Strided) -> bool:
    """It reads a symbolic size's present value, since a comparison would add a guard."""
    return prod([getattr(extent, "value", extent) for extent in view.shape]) <= MOST


@reader
def get_item(x: Array, key: object, operation: str, view: Strided | None = None) -> Array:
    """`x[key]`. The caller may pass the `view` that a basic key gives, if it has found that."""
    items: Sequence[object] = key if type(key) is tuple else (key,)
    if view is None and (view := nd.basic_view(x._view, items)) is None:
        items = _key(operation, x, _with_integers(x, key))
        found = nd.read(operation, parts(x), items)
        if (view := found[0]).base is not x._view.base:
            return from_parts(found)
    if recordings and _is_small(view):
        count_part()
    if x._depth and len(view.shape) == x.ndim:
        before_shifting(x)
    if view.base._node.op is SCATTER and view.size < x.size:
        before_part(view.base, view.size)
    result = viewing(x, view)
    # As in NumPy, a single element is a value and not a view, so `x[i], x[j] = x[j], x[i]` works.
    if not view.shape and not any(item is ... for item in items):
        return copied(result)
    if len(items) == 1 and type(items[0]) is int:
        note_row(result)
    return boxed(result)


def _with_integers(x: Array, key: object) -> object:
    """The key with ints for its lazy scalars, where NumPy gives a view: `x[x.sum(1).argmax()]`."""
    items = key if isinstance(key, tuple) else (key,)
    arrays = [item for item in items if isinstance(item, _ARRAYS)]
    if not arrays or not all(
        isinstance(a, Array) and a._is_scalar and a.dtype.kind in "iu" for a in arrays
    ):
        return key
    if len(items) == x.ndim and all(isinstance(item, Array | int | np.integer) for item in items):
        return key
    return tuple([int(to_numpy(item)) if isinstance(item, Array) else item for item in items])


def _value(operation: str, x: Array, value: object) -> Array:
    """The value to assign to `x`, as an array of its dtype and on its device."""
    if isinstance(value, Array) and value._family is x._family and value.dtype == x.dtype:
        return value
    if isinstance(value, np.floating) and x.dtype.kind in "iu":
        value = float(value)  # NaN, or one that does not fit, then raises.
    if isinstance(value, list | tuple):
        value = asarray(value, x.dtype, device=x.device)
    (_, value), family = gathered(operation, [x, value])
    if isinstance(value, Array) and value.dtype.kind == "c" and x.dtype.kind not in "cb":
        raise TypeError(
            f"{operation}(): an array of {x.dtype} cannot hold complex values. Use real."
        )
    return as_type(operation, value, x.dtype, family)


def _write(
    operation: str, x: Array, items: list[Any], value: Array, combine: ops.Op | None, distinct: bool
) -> None:
    """Assigns `value` to `x[items]`, or with `combine`, accumulates it there."""
    if x.dtype.kind == "c":  # Both parts go in one pass, so one value wins whole.
        if combine is None and Strided in map(type, items) and not any(map(nd.is_mask, items)):
            return nd.write_pairs(operation, x._view, items, parts(value), distinct)
        items = [*nd.expanded(operation, x.shape, items), slice(None)]
    return nd.write(operation, as_reals(x), items, as_reals(value), combine, distinct)


@writer
def set_item(x: Array, key: object, value: object, operation: str) -> None:
    if x._is_locked:
        raise ValueError(
            f"{operation}(): this array is read-only, as are windows, the imaginary part of real "
            "numbers and a view() of booleans as another type. Change a copy() of it."
        )
    is_row = type(key) is int or isinstance(key, np.integer)
    if is_row and isinstance(value, Array) and may_be_swapped(x, value):
        return assign_row(get_item(x, (key, ...), operation), value)
    if x._origin is not None:
        return x._origin.write(operation, x, key, _value(operation, x, value))
    items, value, view = _key(operation, x, key), _value(operation, x, value), x._view
    if recordings and _is_small(value._view):
        count_part()
    x._host = x._guard = None  # Or they would keep its old memory.
    if value._view.base is not view.base and key is not ...:
        before_part(view.base, value.size, is_write=True)
    _write(operation, x, items, value, None, False)


def _multiply_complex(
    x: Array, key: Sequence[Strided | slice], value: Array, distinct: bool
) -> Array:
    """Multiplies `x[key]` in place, and returns `x`. No atomic multiplies both parts at once.

    So the factors for a repeated index are multiplied together first, unless all are `distinct`.
    """
    operation, multiply = "at.multiply", COMPLEX["multiply"]
    applied = Key(operation, x._view, key)
    if not applied.arrays:
        view = make(applied.view, x.dtype)
        factors = Complex(*[broadcast_value(operation, p, view.shape) for p in parts(value)])
        new = multiply(Complex(*flat_parts(view)), factors)
        result = from_parts([Strided(flat, view.shape) for flat in new])
        nd.assign(operation, as_reals(view), as_reals(result))
        return x
    shape, index, active, _ = applied.selection()
    factors = Complex(*[broadcast_value(operation, part, shape) for part in parts(value)])
    if not prod(shape):
        return x
    if not (distinct or applied.is_distinct):
        index, active, factors = grouped(
            index if active is True else select(active, index, -1), factors
        )
    base, mode = x._view.base, ReduceMode.NoConflicts
    places = (index, index + 1)
    old = [reads.read(operation, type(base), base, x, active, checked=False) for x in places]
    new = multiply(Complex(*old), factors)
    for place, flat in zip(places, new, strict=True):
        base._node = writes.updated(
            operation, None, base, [flat], place, active, mode, checked=False
        )
    return x


class At:
    """`x.at[key]`: updates that give a new array, and leave `x` as it is.

    The update is made in place if nothing else needs the old values, as in `x = x.at[i].add(1)`.
    Repeated indices all count, and in `set` the last one wins. `unique_indices=True` promises that
    there are none, which makes the update faster.
    """

    def __init__(self, x: Array, key: object = ...) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: object) -> At:
        return At(self._x, key)

    def get(self, *, unique_indices: bool = False, indices_are_sorted: bool = False) -> Array:
        return copied(get_item(self._x, self._key, "at.get"))

    def _update(self, name: str, value: ArrayLike, distinct: bool, negates: bool = False) -> Array:
        operation, x = f"at.{'subtract' if negates else name}", copied(self._x)
        value = _value(operation, x, value)
        value = -value if negates else value
        if x.dtype.kind == "c" and name in ("min", "max"):
            raise TypeError(f"{operation}(): complex numbers have no order. Use real or abs().")
        if x.dtype.kind == "c" and name == "multiply":
            return _multiply_complex(x, _key(operation, x, self._key), value, distinct)
        combine = _COMBINE[name][x.dtype.kind != "b"] if name in _COMBINE else None
        _write(operation, x, _key(operation, x, self._key), value, combine, distinct)
        return x

    def set(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("set", value, unique_indices)

    def add(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("add", value, unique_indices)

    def subtract(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("add", value, unique_indices, negates=True)

    def multiply(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("multiply", value, unique_indices)

    def min(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("min", value, unique_indices)

    def max(
        self, value: ArrayLike, *, unique_indices: bool = False, indices_are_sorted: bool = False
    ) -> Array:
        return self._update("max", value, unique_indices)


@eager.at_once(eager.nonzero, computes=True)
def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """For each axis, the coordinates of the elements that are not zero. It evaluates at once."""
    x = asarray(x)
    if not x.ndim:
        raise ValueError("nonzero(): the array has no dimensions. Use reshape(x, (1,)) first.")
    found = nd.nonzero(converted(x, np.dtype(bool))._view)
    return tuple([make(Strided(flat, (len(flat),))) for flat in found])
