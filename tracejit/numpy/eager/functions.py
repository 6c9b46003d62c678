"""The other functions that scripts call most, as NumPy computes them.

Each takes only the arguments for which it gives what the lazy one does. With others it raises.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from math import prod
from typing import Any, TypeVar, cast

import numpy as np

from tracejit._ops.flat.base import Family
from tracejit.ir.graph import is_broadcast
from tracejit.numpy.core import Array, boxed, host_only
from tracejit.numpy.eager.indexing import view_of
from tracejit.numpy.eager.operands import REFUSALS, is_small_together, operands, result
from tracejit.numpy.pins import HOST_ONLY, MOST, SILENCE, held, is_eager, quietly, small_values
from tracejit.numpy.promotion import PARTS
from tracejit.runtime.settings import tracers

F = TypeVar("F", bound=Callable[..., Any])


_PLAIN = frozenset({int, bool, str, type(None), np.int64})
_SHORT_SUM = 128  # NumPy adds so many in a row even in a pairwise sum.
_MOST_IN_MATRIX = 2**21  # Elements of one that BLAS multiplies by a vector at once.
_MOST_PRODUCTS = 2**21
_BLAS_TYPES = frozenset(map(np.dtype, "fdFD"))
_ARRAYS = (Array, np.ndarray)
_SINGLE = frozenset(map(np.dtype, "fF"))
_LONG_PRODUCT = 512  # BLAS may add a matrix's terms in a row, so longer sums are made in float64.
_HALF = np.dtype(np.float16)
# Of the two zeros, that which wins over the other.
_ZEROS: dict[np.ufunc, float] = {np.minimum: -0.0, np.maximum: 0.0}
_run = SILENCE.run
_dot = np.ndarray.dot  # For vectors and matrices, it is quicker than `matmul`.


class _Declined(ValueError):
    """The lazy function has to do this."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Declined


def _are_plain(*options: Any) -> bool:
    for x in options:
        if type(x) not in _PLAIN and not (type(x) is tuple and _PLAIN.issuperset(map(type, x))):
            return False
    return True


def at_once(host: Callable[..., Any], arity: int = 1, computes: bool = False) -> Callable[[F], F]:
    """For a function of so many arrays and plain options, which gives new arrays.

    If `host` may round otherwise, it `computes` small operands that are lazy. Its results then do
    not depend on what has been evaluated. An arity of 0 stands for one sequence of arrays.
    """

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(*args: object, **options: Any) -> Any:
            values: Any = None
            if arity == 1 and args and isinstance(args[0], Array):
                if (x := small_values(args[0], computes)) is not None:
                    values = [x]
            elif arity and len(args) >= arity:
                values = operands(args[:arity], computes)
            elif not arity and args and type(args[0]) in (list, tuple) and args[0]:
                values = (found := operands(args[0])) and [found]
            rest = args[arity or 1 :]
            if values is None or ((rest or options) and not _are_plain(*rest, *options.values())):
                return lazy(*args, **options)
            try:
                found = SILENCE.copy().run(host, *values, *rest, **options)
            except REFUSALS:
                return lazy(*args, **options)
            if type(found) is tuple:
                return tuple(map(result, found))
            return result(found.copy() if found is values[0] else found)

        return cast(F, function)

    return decorate


def viewing_at_once(host: Callable[..., Any]) -> Callable[[F], F]:
    """For a function of one array and plain options, which gives a view if it can."""

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(*args: Any, **options: Any) -> Any:
            x: Any = args[0] if args else None
            values = small_values(x) if type(x) is Array.public and x._pin is not None else None
            if type(values) is np.ndarray and _are_plain(*args[1:], *options.values()):
                try:
                    found = host(values, *args[1:], **options)
                except REFUSALS:
                    return lazy(*args, **options)
                owner = values if x._pin is HOST_ONLY else x._pin.root
                if found.base is owner and values is x._host and values.size:
                    return view_of(x, values, found)
            return lazy(*args, **options)

        return cast(F, function)

    return decorate


def transpose(x: Any, /, axes: Any = None) -> Any:
    return x.transpose(axes)


def reshape(x: Any, /, shape: Any, order: str = "C", *, copy: Any = None) -> Any:
    lowest = shape if type(shape) is int else min(shape, default=0)
    _require(order == "C" and copy is None and lowest >= -1)
    return x.reshape(shape)


def flip(x: Any, /, axis: Any = None) -> Any:
    return x[::-1] if axis is None and x.ndim == 1 else np.flip(x, axis)


def filled(shape: object, value: object, dtype: Any, family: Family) -> Any:
    """A new array of one Python number, or of any if that is None. None if it is not small."""
    shape = (shape,) if type(shape) is int else shape
    if type(shape) is not tuple or not is_eager(family):
        return None
    size = 1
    for extent in shape:
        if type(extent) is not int or not 0 < (size := size * extent) <= MOST:
            return None
    try:
        values = np.zeros(shape, dtype)
        _require(values.dtype in PARTS)
        if value is not None and (value or type(value) is not int):
            quietly(values.__setitem__, ..., value)
    except REFUSALS:
        return None
    return boxed(host_only(values))


# Reductions and scans.


def _lined_up(x: Any, axis: object) -> tuple[Any, Any]:
    """An array and an axis along which NumPy's sum is pairwise, or is short."""
    _require(x.size and x.ndim and x.dtype is not _HALF)
    if x.ndim == 1 or x.size <= _SHORT_SUM or x.dtype.kind not in "fc":
        return x, axis
    if axis is None:
        return x.ravel("K"), None
    axes = axis if type(axis) is tuple else (axis,)
    length = prod([x.shape[one] for one in axes])
    if length <= _SHORT_SUM or (len(axes) == 1 and x.strides[axes[0]] == x.itemsize):
        return x, axis
    rows = np.ascontiguousarray(np.moveaxis(x, axes, range(-len(axes), 0)))
    return rows.reshape(*rows.shape[: -len(axes)], length), -1


def _kept(found: Any, x: Any, axis: Any, keepdims: bool) -> Any:
    return (
        np.expand_dims(found, tuple(range(x.ndim)) if axis is None else axis) if keepdims else found
    )


def sum(x: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
    rows, along = _lined_up(x, axis)
    if rows is x:
        return np.add.reduce(x, axis, keepdims=keepdims)
    return _kept(np.add.reduce(rows, along), x, axis, keepdims)


def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = sum(x if x.dtype.kind in "fc" else x.astype(float), axis, keepdims=keepdims)
    _require(total.dtype.kind == "f")
    return total / (x.size // total.size)


def var(x: Any, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    spread = x - mean(x, axis, keepdims=True)
    total = sum(spread * spread, axis, keepdims=keepdims)
    _require(type(ddof) is int)
    return total / max(x.size // total.size - ddof, 0)


def std(x: Any, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    """For one whose order does not matter, or for products."""

    def reduce(x: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
        _require(x.ndim and x.dtype.kind != "c" and x.dtype is not _HALF)
        found = ufunc.reduce(x, axis, keepdims=keepdims)
        if ufunc in _ZEROS and x.dtype.kind == "f" and np.count_nonzero(found) < found.size:
            wins = (x == 0) & (np.signbit(x) == np.signbit(_ZEROS[ufunc]))
            has_won = wins.any(axis, keepdims=keepdims)
            found = np.where(
                found == 0, np.where(has_won, _ZEROS[ufunc], -_ZEROS[ufunc]).astype(x.dtype), found
            )
        return found

    return reduce


def position(method: str) -> Callable[..., Any]:
    def find(x: Any, /, axis: Any = None, *, keepdims: Any = False) -> Any:
        _require(x.ndim and x.dtype.kind != "c")
        return getattr(x, method)(axis, keepdims=keepdims)

    return find


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.asarray(np.count_nonzero(x, axis, keepdims=keepdims), np.int64)


def cumsum(x: Any, /, axis: Any = None) -> Any:
    _require(x.ndim and x.dtype.kind != "c")
    if x.dtype.kind != "f":
        return x.cumsum(axis)
    wide = np.longdouble if x.itemsize == 8 and x.size > _SHORT_SUM else np.float64
    return x.cumsum(axis, wide).astype(x.dtype)


# Products.


def product(most_axes: int) -> Callable[[F], F]:
    """For `matmul`, or for `dot`, which is the same up to two axes. A hot path for two vectors."""

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(a: object, b: object, /) -> Any:
            if (
                type(a) is type(b) is Array.public
                and a.dtype is b.dtype is not _HALF
                and not tracers
            ):
                x, y = held(a), held(b)
                if x is not None and y is not None and (host := _by_shapes(x, y)):
                    try:
                        return host_only(_run(host, x, y))
                    except REFUSALS:
                        pass
            x, y = _factors(a, b, most_axes)
            if x is None or x.dtype is _HALF or y.dtype is _HALF:
                return lazy(a, b)
            try:
                return host_only(quietly(_multiplied, x, y))
            except REFUSALS:
                return lazy(a, b)

        return cast(F, function)

    return decorate


def _by_shapes(x: Any, y: Any) -> Any:
    """NumPy's quickest function for the usual factors, if their product is surely small."""
    first, second = x.ndim, y.ndim
    if first == 1 == second:
        return _dot if x.size <= MOST else None
    if not (0 < first < 3 and 0 < second < 3):
        return None
    if x.size * y.size <= MOST:
        return _dot
    matrix = x if first == 2 else y
    is_moderate = matrix.size <= _MOST_IN_MATRIX and max(matrix.shape) <= MOST
    is_accurate = x.dtype not in _SINGLE or x.shape[-1] <= _LONG_PRODUCT
    return (
        np.matmul
        if first != second and is_moderate and is_accurate and x.dtype in _BLAS_TYPES
        else None
    )


def _factors(a: object, b: object, most_axes: int) -> tuple[Any, Any]:
    if not isinstance(a, _ARRAYS) or not isinstance(b, _ARRAYS) or not is_eager():
        return None, None
    first, second, most = a.shape, b.shape, MOST
    if not 0 < min(len(first), len(second)) <= max(len(first), len(second)) <= most_axes:
        return None, None
    if len(first) + len(second) == 3 and a.dtype == b.dtype and a.dtype in _BLAS_TYPES:
        matrix = a if len(first) == 2 else b
        view = getattr(matrix, "_strided", None)
        most = MOST if view is not None and is_broadcast(view.base._node) else _MOST_IN_MATRIX
    batch = prod(first[:-2]) * prod(second[:-2]) if first[:-2] != second[:-2] else prod(first[:-2])
    size = batch * prod(first[-2:-1]) * prod(second[1:][-1:])
    if size > MOST or size * first[-1] > _MOST_PRODUCTS:
        return None, None
    x, y = operands((a, b), True, most) or (None, None)
    return x, y


def _multiplied(x: Any, y: Any) -> Any:
    dtype, is_mixed = (
        np.promote_types(x.dtype, y.dtype),
        (x.dtype.kind == "c") != (y.dtype.kind == "c"),
    )
    may_drift = x.ndim + y.ndim > 2 and (dtype.kind == "c" or x.shape[-1] > _LONG_PRODUCT)
    if may_drift and dtype in _SINGLE and max(x.size, y.size) <= MOST:
        wide = [z.astype(np.promote_types(z.dtype, np.float64)) for z in (x, y)]
        return _multiplied(*wide).astype(dtype)
    if not is_mixed:
        return (_by_shapes(x, y) or np.matmul)(x, y)
    # NumPy would widen the real factor, and so make NaN of an infinity.
    pairs = [(x.real, y), (x.imag, y)] if x.dtype.kind == "c" else [(x, y.real), (x, y.imag)]
    real, imag = [np.matmul(*pair) for pair in pairs]
    found = np.empty(real.shape, dtype)
    found.real, found.imag = real, imag
    return found if found.ndim else found[()]


# Choosing and moving elements.


def _are_arrays(values: Any) -> bool:
    return all([hasattr(x, "dtype") for x in values])


def where(condition: Any, a: Any, b: Any, /) -> Any:
    _require(is_small_together(condition, a, b))
    dtype = np.result_type(a, b)
    _require(dtype in PARTS)
    return np.where(condition, np.asarray(a, dtype), np.asarray(b, dtype))


def joining(join: Callable[..., Any]) -> Callable[..., Any]:
    def joined(arrays: Any, /, *axis: Any, **named: Any) -> Any:
        _require(_are_arrays(arrays) and len(axis) < 2 and named.keys() <= {"axis"})
        _require(builtins.sum([x.size for x in arrays]) <= MOST)
        return np.ascontiguousarray(join(arrays, *axis, **named))

    return joined


def roll(x: Any, /, shift: Any, axis: Any = None) -> Any:
    _require(x.ndim)
    return np.ascontiguousarray(np.roll(x, shift, axis))


def tile(x: Any, repetitions: Any, /) -> Any:
    _require(0 < x.size * np.prod(repetitions, dtype=float) <= MOST)
    return np.tile(x, repetitions)


def repeat(x: Any, /, repeats: Any, axis: Any = None) -> Any:
    _require(type(repeats) is int and x.ndim and 0 < x.size * repeats <= MOST)
    return x.repeat(repeats, axis)


def triangle(keep: Callable[..., Any]) -> Callable[..., Any]:
    def kept(x: Any, /, k: object = 0) -> Any:
        _require(x.ndim > 1 and type(k) is int and abs(k) <= MOST)
        return keep(x, k)

    return kept


def sorting(sort: Callable[..., Any]) -> Callable[..., Any]:
    def in_order(x: Any, /, axis: Any = -1) -> Any:
        _require(x.ndim and x.dtype.kind != "c")
        return sort(x, axis, kind="stable")

    return in_order


def searchsorted(ordered: Any, values: Any, /, side: Any = "left") -> Any:
    _require(_are_arrays([ordered, values]) and side in ("left", "right"))
    _require("c" not in (ordered.dtype.kind, values.dtype.kind))
    return np.searchsorted(ordered, values, side)


def nonzero(x: Any, /) -> Any:
    _require(x.ndim)
    return x.nonzero()
