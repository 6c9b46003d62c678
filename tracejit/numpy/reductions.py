"""Reductions and scans along axes. Each fuses with whatever computes its input."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from tracejit.arrays.convert import argument
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64
from tracejit.nd import folds
from tracejit.nd.strided import Strided, coordinate
from tracejit.numpy.core import (
    Array,
    asarray,
    axes_of,
    axis_of,
    converted,
    copied,
    each_part,
    filled,
    from_pairs,
    make,
    parts,
)
from tracejit.numpy.dtypes import DEFAULTS, Dtype, as_dtype
from tracejit.numpy.elementwise import FUNCTIONS, imag, real, where

_BOOL, _INDEX = DEFAULTS[bool], DEFAULTS[int]
_ON_BOOLEANS = {ops.ADD: ops.OR, ops.MUL: ops.AND, ops.MIN: ops.AND, ops.MAX: ops.OR}


def _op_for(op: ops.Op, x: Array) -> ops.Op:
    return _ON_BOOLEANS[op] if x.dtype.kind == "b" else op


def _kept(result: Any, x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    if not keepdims:
        return result
    return result[tuple([None if axis in axes else slice(None) for axis in range(x.ndim)] + [...])]


def _reduce(name: str, op: ops.Op, x: Any, axis: Any, keepdims: bool) -> Any:
    axes = axes_of(name, axis, x.ndim)
    if op in (ops.MIN, ops.MAX) and name not in ("all", "any"):
        if not math.prod([x.shape[one] for one in axes]):
            raise ValueError(
                f"{name}(): an axis of the shape {x.shape} is empty, so has no extreme."
            )
        if x.dtype.kind == "c":
            raise TypeError(f"{name}(): complex numbers have no order. Use real or abs().")
    if x.dtype.kind != "c":
        result = make(folds.reduce(x._view, _op_for(op, x), axes))
    elif op is ops.MUL:
        result = x
        for one in sorted(axes, reverse=True):
            result = _complex_product(result, one)
        result = copied(result)
    elif len(axes) == x.ndim:
        order = x._view.memory_order()
        result = from_pairs(folds.sum_together(*[p.permute(order).flat() for p in parts(x)]), ())
    else:
        result = each_part(lambda part: folds.reduce(part, op, axes), x)
    return _kept(result, x, axes, keepdims)


def _complex_product(x: Any, axis: int) -> Any:
    """Multiplies the halves together, over and over."""
    x = make(x._view.move_axis(axis, 0), x.dtype)
    result = None if len(x) else filled("prod", 1, x.shape[1:], x.dtype, x._family)
    while len(x):
        if len(x) % 2:
            result = x[-1] if result is None else result * x[-1]
        x = x[: len(x) // 2] * x[len(x) // 2 : len(x) // 2 * 2]
    return result


def _summed(name: str, x: Any, dtype: Any) -> Any:
    """Narrow integers are widened first."""
    x = asarray(x)
    if dtype is None and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return x if dtype is None else converted(x, as_dtype(name, dtype))


def sum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The sum, as accurate as a pairwise one."""
    return _reduce("sum", ops.ADD, _summed("sum", x, dtype), axis, keepdims)


def prod(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The product."""
    return _reduce("prod", ops.MUL, _summed("prod", x, dtype), axis, keepdims)


def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The smallest element, or NaN if there is one."""
    return _reduce("min", ops.MIN, asarray(x), axis, keepdims)


def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The largest element, or NaN if there is one."""
    return _reduce("max", ops.MAX, asarray(x), axis, keepdims)


def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Whether no element is zero."""
    return _reduce("all", ops.MIN, converted(asarray(x), _BOOL), axis, keepdims)


def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Whether some element is not zero."""
    return _reduce("any", ops.MAX, converted(asarray(x), _BOOL), axis, keepdims)


def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """How many elements are not zero."""
    x = converted(asarray(x), _BOOL)
    counter = np.int32 if x.size <= INT32.highest else _INDEX
    return converted(sum(x, axis, counter, keepdims=keepdims), _INDEX)


def _averaged(name: str, x: Any, dtype: Any) -> tuple[Any, Dtype]:
    """`x` in a type that its sum fits, and the type of the result."""
    x = asarray(x)
    dtype = as_dtype(name, dtype or (np.float64 if x.dtype.kind in "biu" else x.dtype))
    return converted(x, np.promote_types(dtype, np.float32)), dtype


def _average(name: str, x: Any, axis: Any, keepdims: bool, lost: float = 0) -> Any:
    count = math.prod([x.shape[one] for one in axes_of(name, axis, x.ndim)])
    divisor = argument(type(x._view.base), builtins.max(count - lost, 0))
    return _reduce(name, ops.ADD, x, axis, keepdims) / make(Strided(divisor, ()))


def mean(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """The average. That of no elements is NaN."""
    wide, dtype = _averaged("mean", x, dtype)
    return converted(_average("mean", wide, axis, keepdims), dtype)


def _variance(name: str, x: Any, axis: Any, dtype: Any, lost: float, keepdims: bool) -> Any:
    wide, dtype = _averaged(name, x, dtype)
    deviation = wide - _average(name, wide, axis, keepdims=True)
    squares = real(deviation) ** 2
    squares = squares + imag(deviation) ** 2 if dtype.kind == "c" else squares
    result = _average(name, squares, axis, keepdims, lost)
    result = FUNCTIONS["sqrt"](result) if name == "std" else result
    return result if dtype.kind == "c" else converted(result, dtype)


def var(
    x: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    """The variance, in two passes. The divisor is the count less `correction`, or `ddof`."""
    return _variance("var", x, axis, dtype, correction or ddof, keepdims)


def std(
    x: Any,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    """The square root of `var`."""
    return _variance("std", x, axis, dtype, correction or ddof, keepdims)


def _position(name: str, op: ops.Op, x: Any, axis: Any, keepdims: bool) -> Any:
    x = asarray(x)
    along, one = (x, axis_of(name, axis, x.ndim)) if axis is not None else (x.reshape(-1), 0)
    is_extreme = (along == _reduce(name, op, along, one, keepdims=True)) | (along != along)
    counter = INT32 if along.shape[one] <= INT32.highest else INT64
    places = make(coordinate(x._family[counter], along.shape, one))
    first = converted(min(where(is_extreme, places, counter.highest), one), _INDEX)
    return _kept(first, x, axes_of(name, axis, x.ndim), keepdims)


def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first smallest element, or of the first NaN."""
    return _position("argmin", ops.MIN, x, axis, keepdims)


def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The index of the first largest element, or of the first NaN."""
    return _position("argmax", ops.MAX, x, axis, keepdims)


def _scan(name: str, op: ops.Op, x: Any, axis: Any, dtype: Any, include_initial: bool) -> Any:
    x = _summed(name, x, dtype)
    if axis is None and x.ndim > 1:
        raise ValueError(
            f"{name}(): the array has {x.ndim} dimensions. Say along which, with axis=."
        )
    x = x if x.ndim else x[None]
    axis = axis_of(name, axis or 0, x.ndim)
    before = (slice(None),) * axis
    if x.dtype.kind == "c" and op is ops.MUL:
        result, reach = copied(x), 1
        while reach < x.shape[axis]:  # Each round doubles how many factors an element has.
            result[(*before, slice(reach, None))] *= result[(*before, slice(-reach))]
            reach *= 2
    else:
        result = each_part(lambda part: folds.scan(part, _op_for(op, x), axis), x)
    if not include_initial:
        return result
    shape = tuple([extent + (one == axis) for one, extent in enumerate(x.shape)])
    padded = filled(name, int(op is ops.MUL), shape, x.dtype, x._family)
    padded[(*before, slice(1, None))] = result
    return padded


def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running sums. With `include_initial`, they start with a zero."""
    return _scan("cumulative_sum", ops.ADD, x, axis, dtype, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running products. With `include_initial`, they start with a one."""
    return _scan("cumulative_prod", ops.MUL, x, axis, dtype, include_initial)


def cumsum(x: Any, /, axis: Any = None, dtype: Any = None) -> Any:
    """Running sums, of the flattened array if there is no axis."""
    return _scan(
        "cumsum", ops.ADD, asarray(x).reshape(-1) if axis is None else x, axis, dtype, False
    )


def cumprod(x: Any, /, axis: Any = None, dtype: Any = None) -> Any:
    """Running products, of the flattened array if there is no axis."""
    return _scan(
        "cumprod", ops.MUL, asarray(x).reshape(-1) if axis is None else x, axis, dtype, False
    )
