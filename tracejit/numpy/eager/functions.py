"""Eager twins of reductions, products and rearrangements. Start at `Twin` and `at_once`.

The table of twins is at the end. A twin's signature has only the options for which NumPy gives what
the lazy function does. Other calls raise, and so go to the lazy function.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.families import Family
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import is_broadcast
from tracejit.numpy.core import Array, boxed, host_only
from tracejit.numpy.eager.indexing import view_of
from tracejit.numpy.eager.operands import REFUSALS, HostOperand, is_small_together, operands, result
from tracejit.numpy.host_views import (
    HOST_ONLY,
    MOST,
    SILENCE,
    HostValues,
    held,
    is_eager,
    quietly,
    small_values,
)
from tracejit.numpy.promotion import PARTS
from tracejit.runtime.context import tracers

F = TypeVar("F", bound=Callable[..., object])
Axis = int | tuple[int, ...] | None

_PLAIN = frozenset({int, bool, str, type(None), np.int64})
_SHORT_SUM = 128  # NumPy adds so many in a row even in a pairwise sum.
_MOST_IN_MATRIX = 2**21  # Elements of one that BLAS multiplies by a vector at once.
_MOST_PRODUCTS = 2**21
_BLAS_TYPES = frozenset(map(np.dtype, "fdFD"))
_ARRAYS = (Array, np.ndarray)
_SINGLE = frozenset(map(np.dtype, "fF"))
_LONG_PRODUCT = 512  # BLAS may add a matrix's terms in a row, so longer sums are made in float64.
_HALF = np.dtype(np.float16)
_COMPLEX, _HALF_OR_COMPLEX = "FD", "eFD"  # NumPy's type characters.
# The signed zero that each prefers, where NumPy may give either.
_ZEROS: dict[np.ufunc, float] = {np.minimum: -0.0, np.maximum: 0.0}
_run = SILENCE.run
_add_up: Callable[..., HostValues] = np.add.reduce
_dot = np.ndarray.dot  # For vectors and matrices, it is quicker than `matmul`.


class Twin(NamedTuple):
    """NumPy's version of a lazy function, with what that needs of the first operand."""

    compute: Callable[..., HostValues | tuple[HostArray, ...]]
    min_ndim: int = 1  # With 0, the operand is not examined, and may be a number or a list.
    declines: str = ""  # The `dtype.char`s for which NumPy would give another result.


class _Declined(ValueError):
    """Sends a call to the lazy function."""


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def _are_plain(*options: object) -> bool:
    """Whether each is an integer, a string, None or a tuple of those, and so holds no array."""
    for x in options:
        if type(x) not in _PLAIN and not (type(x) is tuple and _PLAIN.issuperset(map(type, x))):
            return False
    return True


def at_once(twin: Twin, arity: int = 1, computes: bool = False) -> Callable[[F], F]:
    """Decorates a lazy function of `arity` arrays, so that small ones go to its `twin`.

    An arity of 0 stands for one sequence of arrays. If the twin may round differently, set
    `computes`: small lazy operands are then evaluated, so that a result never depends on what
    happens to be in memory.
    """
    compute, min_ndim, declines = twin

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(*args: object, **options: object) -> object:
            values: list[Any] | None = None
            if arity == 1 and args and isinstance(args[0], Array):
                if (x := small_values(args[0], computes)) is not None:
                    values = [x]
            elif arity and len(args) >= arity:
                values = operands(args[:arity], computes)
            elif not arity and args and (type(args[0]) is list or type(args[0]) is tuple):
                values = [items] if args[0] and (items := operands(args[0])) else None
            rest = args[arity or 1 :]
            if values is None or ((rest or options) and not _are_plain(*rest, *options.values())):
                return lazy(*args, **options)
            try:
                first = values[0]
                if min_ndim and (first.ndim < min_ndim or first.dtype.char in declines):
                    raise _Declined
                found = SILENCE.copy().run(compute, *values, *rest, **options)
            except REFUSALS:
                return lazy(*args, **options)
            if isinstance(found, tuple):
                return tuple(map(result, found))
            return result(first.copy() if found is first else found)

        return cast(F, function)

    return decorate


def viewing_at_once(compute: Callable[..., HostArray]) -> Callable[[F], F]:
    """`at_once` for a function that gives a view. If `compute` copies, the lazy function runs."""

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(*args: object, **options: object) -> object:
            if args and type(x := args[0]) is Array.public and x._guard is not None:
                values, guard = small_values(x), x._guard
                if type(values) is np.ndarray and _are_plain(*args[1:], *options.values()):
                    try:
                        found = compute(values, *args[1:], **options)
                    except REFUSALS:
                        return lazy(*args, **options)
                    owner = values if guard is HOST_ONLY else guard.root
                    if found.base is owner and values is x._host and values.size:
                        return view_of(x, values, found)
            return lazy(*args, **options)

        return cast(F, function)

    return decorate


def transpose(x: HostArray, /, axes: Axis = None) -> HostArray:
    return x.transpose(axes)


def reshape(
    x: HostArray, /, shape: int | tuple[int, ...], order: str = "C", *, copy: bool | None = None
) -> HostArray:
    lowest = min(shape, default=0) if isinstance(shape, tuple) else shape
    _require(order == "C" and copy is None and lowest >= -1)
    return x.reshape(shape)


def flip(x: HostArray, /, axis: Axis = None) -> HostArray:
    return x[::-1] if axis is None and x.ndim == 1 else np.flip(x, axis)


def filled(shape: object, value: object, dtype: DTypeLike | None, family: Family) -> Array | None:
    """A small array of one Python number, or of zeros for None. None if it cannot be eager."""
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


def _sum(x: HostArray, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """NumPy only sums pairwise along a contiguous axis, so long sums are laid out along one."""
    _require(x.size)
    if x.ndim == 1 or x.size <= _SHORT_SUM or x.dtype.kind not in "fc":
        return _add_up(x, axis, keepdims=keepdims)
    if axis is None:
        axes, rows = tuple(range(x.ndim)), x.ravel("K")
    else:
        axes = axis if isinstance(axis, tuple) else (axis,)
        length = prod([x.shape[one] for one in axes])
        if length <= _SHORT_SUM or (len(axes) == 1 and x.strides[axes[0]] == x.itemsize):
            return _add_up(x, axis, keepdims=keepdims)
        rows = np.ascontiguousarray(np.moveaxis(x, axes, range(-len(axes), 0)))
        rows = rows.reshape(*rows.shape[: -len(axes)], length)
    total = _add_up(rows, -1)
    return np.expand_dims(total, axes) if keepdims else total


def _mean(x: HostArray, /, axis: Axis = None, *, keepdims: bool = False) -> HostValues:
    total = _sum(x if x.dtype.kind == "f" else x.astype(float), axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _var(
    x: HostArray, /, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False
) -> HostValues:
    _require(type(ddof) is int)
    spread = x - _mean(x, axis, keepdims=True)
    total = _sum(spread * spread, axis, keepdims=keepdims)
    return total / max(x.size // total.size - ddof, 0)


def _std(
    x: HostArray, /, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False
) -> HostValues:
    return np.sqrt(_var(x, axis, ddof=ddof, keepdims=keepdims))


def _reduce(
    ufunc: np.ufunc, x: HostArray, /, axis: Axis = None, *, keepdims: bool = False
) -> HostValues:
    found = ufunc.reduce(x, axis, keepdims=keepdims)
    if ufunc not in _ZEROS or x.dtype.kind != "f" or np.count_nonzero(found) == found.size:
        return found
    zero = _ZEROS[ufunc]
    has_zero = ((x == 0) & (np.signbit(x) == np.signbit(zero))).any(axis, keepdims=keepdims)
    return np.where(found == 0, np.where(has_zero, zero, -zero).astype(x.dtype), found)


def _position(
    method: str, x: HostArray, /, axis: int | None = None, *, keepdims: bool = False
) -> HostValues:
    return getattr(x, method)(axis, keepdims=keepdims)


def _count_nonzero(x: HostArray, /, axis: Axis = None, *, keepdims: bool = False) -> HostArray:
    return np.asarray(np.count_nonzero(x, axis, keepdims=keepdims), np.int64)


def _cumsum(x: HostArray, /, axis: int | None = None) -> HostArray:
    """Floats accumulate in a wider type, since NumPy adds them in a row."""
    if x.dtype.kind != "f":
        return x.cumsum(axis)
    wide = np.longdouble if x.itemsize == 8 and x.size > _SHORT_SUM else np.float64
    return x.cumsum(axis, wide).astype(x.dtype)


# Products.


def product(most_axes: int) -> Callable[[F], F]:
    """`at_once` for a product that is `matmul` up to `most_axes`. A hot path for two vectors."""

    def decorate(lazy: F) -> F:
        @functools.wraps(lazy)
        def function(a: Any, b: Any, /) -> object:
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
            factors = _factors(a, b, most_axes)
            if factors is None or factors[0].dtype is _HALF or factors[1].dtype is _HALF:
                return lazy(a, b)
            try:
                return host_only(quietly(_multiplied, *factors))
            except REFUSALS:
                return lazy(a, b)

        return cast(F, function)

    return decorate


def _by_shapes(x: HostArray, y: HostArray) -> Callable[..., HostValues] | None:
    """NumPy's quickest function for these factors. None unless their product is surely small."""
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
    is_blas = first != second and x.dtype in _BLAS_TYPES  # A matrix and a vector.
    return np.matmul if is_blas and is_moderate and is_accurate else None


def _factors(a: object, b: object, most_axes: int) -> list[HostArray] | None:
    """The two as NumPy's arrays, or None if their product is too much work to do eagerly."""
    if not isinstance(a, _ARRAYS) or not isinstance(b, _ARRAYS) or not is_eager():
        return None
    first, second, most = a.shape, b.shape, MOST
    if not 0 < min(len(first), len(second)) <= max(len(first), len(second)) <= most_axes:
        return None
    if len(first) + len(second) == 3 and a.dtype == b.dtype and a.dtype in _BLAS_TYPES:
        matrix = a if len(first) == 2 else b
        view = getattr(matrix, "_strided", None)
        most = MOST if view is not None and is_broadcast(view.base._node) else _MOST_IN_MATRIX
    batch = prod(first[:-2]) * prod(second[:-2]) if first[:-2] != second[:-2] else prod(first[:-2])
    size = batch * prod(first[-2:-1]) * prod(second[1:][-1:])
    if size > MOST or size * first[-1] > _MOST_PRODUCTS:
        return None
    return operands((a, b), True, most)


def _multiplied(x: HostArray, y: HostArray) -> HostValues:
    """`x @ y`, as accurately as the lazy product, and with its infinities."""
    dtype = np.promote_types(x.dtype, y.dtype)
    may_drift = x.ndim + y.ndim > 2 and (dtype.kind == "c" or x.shape[-1] > _LONG_PRODUCT)
    if may_drift and dtype in _SINGLE and max(x.size, y.size) <= MOST:
        wide = [z.astype(np.promote_types(z.dtype, np.float64)) for z in (x, y)]
        return _multiplied(*wide).astype(dtype)
    if (x.dtype.kind == "c") == (y.dtype.kind == "c"):
        return (_by_shapes(x, y) or np.matmul)(x, y)
    # NumPy would widen the real factor, and so make NaN of an infinity.
    pairs = [(x.real, y), (x.imag, y)] if x.dtype.kind == "c" else [(x, y.real), (x, y.imag)]
    real, imag = [np.matmul(*pair) for pair in pairs]
    found = np.empty(real.shape, dtype)
    found.real, found.imag = real, imag
    return found if found.ndim else found[()]


# Choosing and moving elements.


def _where(condition: HostOperand, a: HostOperand, b: HostOperand, /) -> HostArray:
    dtype = np.result_type(a, b)
    _require(dtype in PARTS and is_small_together(condition, a, b))
    return np.where(condition, np.asarray(a, dtype), np.asarray(b, dtype))


def _join(
    join: Callable[..., HostArray], arrays: Sequence[HostValues], /, *axis: int, **named: int
) -> HostArray:
    """A Python number has no `size`, and so is declined."""
    _require(len(axis) < 2 and named.keys() <= {"axis"})
    _require(builtins.sum([x.size for x in arrays]) <= MOST)
    return np.ascontiguousarray(join(arrays, *axis, **named))


def _roll(x: HostArray, /, shift: int | tuple[int, ...], axis: Axis = None) -> HostArray:
    return np.ascontiguousarray(np.roll(x, shift, axis))


def _tile(x: HostArray, repetitions: int | tuple[int, ...], /) -> HostArray:
    _require(0 < x.size * np.prod(repetitions, dtype=float) <= MOST)
    return np.tile(x, repetitions)


def _repeat(x: HostArray, /, repeats: int, axis: int | None = None) -> HostArray:
    _require(type(repeats) is int and 0 < x.size * repeats <= MOST)
    return x.repeat(repeats, axis)


def _triangle(keep: Callable[..., HostArray], x: HostArray, /, k: int = 0) -> HostArray:
    _require(type(k) is int and abs(k) <= MOST)
    return keep(x, k)


def _sort(sort: Callable[..., HostArray], x: HostArray, /, axis: int | None = -1) -> HostArray:
    return sort(x, axis, kind="stable")


def _searchsorted(
    x: HostArray, values: HostArray, /, side: Literal["left", "right"] = "left"
) -> HostValues:
    _require(values.dtype.kind != "c" and side in ("left", "right"))
    return np.searchsorted(x, values, side)


def _twins(
    compute: Callable[..., HostValues], min_ndim: int = 1, declines: str = ""
) -> Callable[[object], Twin]:
    """A row for several functions, which differ in the first argument of `compute`."""
    return lambda which: Twin(partial(compute, which), min_ndim, declines)


# fmt: off
sum           = Twin(_sum, declines="e")
mean          = Twin(_mean, declines=_HALF_OR_COMPLEX)
var           = Twin(_var, declines=_HALF_OR_COMPLEX)
std           = Twin(_std, declines=_HALF_OR_COMPLEX)
reduction     = _twins(_reduce, declines=_HALF_OR_COMPLEX)  # prod, min, max, all, any
position      = _twins(_position, declines=_COMPLEX)  # argmin, argmax
count_nonzero = Twin(_count_nonzero, min_ndim=0)
cumsum        = Twin(_cumsum, declines=_COMPLEX)
where         = Twin(_where, min_ndim=0)
joining       = _twins(_join, min_ndim=0)  # concat, stack, vstack, hstack, column_stack
roll          = Twin(_roll)
tile          = Twin(_tile, min_ndim=0)
repeat        = Twin(_repeat)
triangle      = _twins(_triangle, min_ndim=2)  # tril, triu
sorting       = _twins(_sort, declines=_COMPLEX)  # sort, argsort
searchsorted  = Twin(_searchsorted, declines=_COMPLEX)
nonzero       = Twin(np.ndarray.nonzero)
# fmt: on
