"""Reductions and scans along axes. Each fuses with whatever computes its input."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tracejit._ops.flat.arguments import require_number
from tracejit._ops.flat.convert import argument
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd import folds
from tracejit._ops.nd.axes import axes_of, axis_of, kept
from tracejit._ops.nd.strided import Strided, broadcast_shapes, coordinate
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64
from tracejit.numpy.core import (
    Array,
    asarray,
    boxed,
    converted,
    copied,
    each_part,
    filled,
    from_pairs,
    gathered,
    made_from,
    make,
    parts,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.elementwise import FUNCTIONS, imag, real, store
from tracejit.numpy.elementwise import where as choose
from tracejit.numpy.hosted import root_of_squares
from tracejit.numpy.promotion import DEFAULTS, Dtype, as_dtype
from tracejit.numpy.recipes import with_recipes

_BOOL, _INDEX = DEFAULTS[bool], DEFAULTS[int]
_ON_BOOLEANS = {ops.ADD: ops.OR, ops.MUL: ops.AND, ops.MIN: ops.AND, ops.MAX: ops.OR}
_PAIRWISE = {ops.ADD: "add", ops.MUL: "multiply", ops.MIN: "minimum", ops.MAX: "maximum"}


def _op_for(op: ops.Op, x: Array) -> ops.Op:
    return _ON_BOOLEANS[op] if x.dtype.kind == "b" else op


def _kept(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if not keepdims:
        return result
    return boxed(viewing(result, result._view.reshaped(kept(x.shape, axes))))


def require_real(name: str, x: Array) -> None:
    if x.dtype.kind == "c":
        raise TypeError(f"{name}(): complex numbers have no order. Use real or abs().")


def delivered(name: str, result: Array, out: object) -> Array:
    """For the `out=` of a reduction, which does not broadcast."""
    if isinstance(out, Array) and out.shape != result.shape:
        raise SizeError(f"{name}(): out has the shape {out.shape}. Give it {result.shape}.")
    return result if out is None else store(name, out, result)


def mask_of(name: str, x: Array, where: Any) -> Array:
    """`where=`, as booleans with the shape of `x`."""
    mask = asarray(gathered(name, (x, where))[0][1], _BOOL, device=x.device)
    if broadcast_shapes(name, mask.shape, x.shape) != x.shape:
        raise SizeError(f"{name}(): where has the shape {mask.shape}. It must fit {x.shape}.")
    return make(mask._view.broadcast_to(x.shape))


def _reduce(
    name: str, op: ops.Op, x: Any, axis: Any, keepdims: bool, initial: Any = None, where: Any = True
) -> Array:
    axes, is_extreme = axes_of(name, axis, x.ndim), op in (ops.MIN, ops.MAX)
    if is_extreme:
        require_real(name, x)
    if initial is not None:
        initial = asarray(initial, x.dtype, device=x.device)
        if initial.ndim:
            raise SizeError(f"{name}(): initial has the shape {initial.shape}. Give one number.")
    elif is_extreme and where is not True:
        raise ValueError(f"{name}(): where= may leave no element. Give initial= too.")
    elif is_extreme and not math.prod([x.shape[one] for one in axes]):
        raise ValueError(
            f"{name}(): an axis of the shape {x.shape} is empty, so has no extreme. Give initial=."
        )
    if where is not True:
        x = choose(mask_of(name, x, where), x, initial if is_extreme else op is ops.MUL)
    if x.dtype.kind != "c":
        result = made_from(x, folds.reduce(x._view, _op_for(op, x), axes))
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
    result = result if initial is None else FUNCTIONS[_PAIRWISE[op]](result, initial)
    return _kept(result, x, axes, keepdims)


def _complex_product(x: Array, axis: int) -> Any:
    """Multiplies the halves together, over and over."""
    x = make(x._view.move_axis(axis, 0), x.dtype)
    result = None if len(x) else filled("prod", 1, x.shape[1:], x.dtype, x._family)
    while len(x):
        if len(x) % 2:
            result = x[-1] if result is None else result * x[-1]
        x = x[: len(x) // 2] * x[len(x) // 2 : len(x) // 2 * 2]
    return result


def _summed(name: str, x: Any, dtype: Any, out: object = None) -> Array:
    """Narrow integers are widened first, and anything is to suit `out`."""
    x = asarray(x)
    if dtype is None and isinstance(out, Array):
        dtype = np.promote_types(x.dtype, out.dtype)
    elif dtype is None and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return x if dtype is None else converted(x, as_dtype(name, dtype))


@eager.at_once(eager.sum, computes=True)
@with_recipes()
def sum(
    x: Any,
    /,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """The sum, as accurate as a pairwise one."""
    x = _summed("sum", x, dtype, out)
    return delivered("sum", _reduce("sum", ops.ADD, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.multiply), computes=True)
@with_recipes()
def prod(
    x: Any,
    /,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """The product."""
    x = _summed("prod", x, dtype, out)
    return delivered("prod", _reduce("prod", ops.MUL, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.minimum))
@with_recipes()
def min(
    x: ArrayLike,
    /,
    axis: Any = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """The smallest element, or NaN if there is one."""
    x = asarray(x)
    return delivered("min", _reduce("min", ops.MIN, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.maximum))
@with_recipes()
def max(
    x: ArrayLike,
    /,
    axis: Any = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> Any:
    """The largest element, or NaN if there is one."""
    x = asarray(x)
    return delivered("max", _reduce("max", ops.MAX, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.logical_and))
@with_recipes()
def all(
    x: ArrayLike,
    /,
    axis: Any = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Any:
    """Whether no element is zero."""
    x = converted(asarray(x), _BOOL)
    return delivered("all", _reduce("all", ops.MUL, x, axis, keepdims, where=where), out)


@eager.at_once(eager.reduction(np.logical_or))
@with_recipes()
def any(
    x: ArrayLike, /, axis: Any = None, *, out: Any = None, keepdims: bool = False, where: Any = True
) -> Any:
    """Whether some element is not zero."""
    x = converted(asarray(x), _BOOL)
    return delivered("any", _reduce("any", ops.ADD, x, axis, keepdims, where=where), out)


@eager.at_once(eager.count_nonzero)
@with_recipes()
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """How many elements are not zero."""
    x = converted(asarray(x), _BOOL)
    counter = np.int32 if x.size <= INT32.highest else _INDEX
    return converted(sum(x, axis, counter, keepdims=keepdims), _INDEX)


def _averaged(name: str, x: Any, dtype: Any, out: object) -> tuple[Any, Dtype]:
    """`x` in a type that its sum fits, and the type of the result."""
    x = asarray(x)
    natural = DEFAULTS[float] if x.dtype.kind in "biu" else x.dtype
    natural = np.promote_types(natural, out.dtype) if isinstance(out, Array) else natural
    dtype = as_dtype(name, dtype or natural)
    return converted(x, np.promote_types(dtype, np.float32)), dtype


def _average(name: str, x: Any, axis: Any, keepdims: bool, where: Any, lost: float = 0) -> Any:
    total, cls = _reduce(name, ops.ADD, x, axis, keepdims, where=where), type(x._view.base)
    lost = lost if type(lost) is int else require_number(name, "ddof", lost)
    if where is True:
        count = math.prod([x.shape[one] for one in axes_of(name, axis, x.ndim)])
        return total / make(Strided(argument(cls, builtins.max(count - lost, 0)), ()))
    counts = count_nonzero(mask_of(name, x, where), axis, keepdims=keepdims)
    return total / converted(FUNCTIONS["maximum"](counts - lost, 0), cls._dtype.numpy)


@eager.at_once(eager.mean, computes=True)
@with_recipes()
def mean(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
    keepdims: bool = False,
    where: Any = True,
) -> Any:
    """The average. That of no elements is NaN."""
    wide, dtype = _averaged("mean", x, dtype, out)
    return delivered("mean", converted(_average("mean", wide, axis, keepdims, where), dtype), out)


def _variance(
    name: str, x: Any, axis: Any, dtype: Any, out: Any, lost: float, keepdims: bool, where: Any
) -> Array:
    wide, dtype = _averaged(name, x, dtype, out)
    spread = wide - _average(name, wide, axis, True, where)

    def variance(deviation: Array, keeps: bool) -> Any:
        squares = real(deviation) ** 2
        squares = squares + imag(deviation) ** 2 if dtype.kind == "c" else squares
        return _average(name, squares, axis, keeps, where, lost)

    is_root = name == "std"
    result = root_of_squares(spread, variance, keepdims) if is_root else variance(spread, keepdims)
    return delivered(name, result if dtype.kind == "c" else converted(result, dtype), out)


@eager.at_once(eager.var, computes=True)
@with_recipes()
def var(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Any:
    """The variance, in two passes. The divisor is the count less `correction`, or `ddof`."""
    return _variance("var", x, axis, dtype, out, correction or ddof, keepdims, where)


@eager.at_once(eager.std, computes=True)
@with_recipes()
def std(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Any:
    """The square root of `var`."""
    return _variance("std", x, axis, dtype, out, correction or ddof, keepdims, where)


def _position(name: str, op: ops.Op, x: Any, axis: Any, out: Array | None, keepdims: bool) -> Array:
    x = asarray(x)
    along, one = (x, axis_of(name, axis, x.ndim)) if axis is not None else (x.reshape(-1), 0)
    require_real(name, x)
    if not along.shape[one]:
        raise ValueError(f"{name}(): an axis of the shape {x.shape} is empty, so has no extreme.")
    # Two passes over a long axis of 8 or 16 bits are faster than one in a wider word.
    if along.shape[one] <= {1: 2**16, 2: 2**16, 4: 2**32, 8: 0}[x.dtype.itemsize]:
        first = make(folds.position(along._view, op, one))
    else:
        is_extreme = (along == _reduce(name, op, along, one, keepdims=True)) | (along != along)
        counter = INT32 if along.shape[one] <= INT32.highest else INT64
        places = make(coordinate(x._family[counter], along.shape, one))
        first = min(choose(is_extreme, places, counter.highest), one)
    result = _kept(converted(first, _INDEX), x, axes_of(name, axis, x.ndim), keepdims)
    return delivered(name, result, out)


@eager.at_once(eager.position("argmin"))
@with_recipes()
def argmin(x: ArrayLike, /, axis: Any = None, *, out: Any = None, keepdims: bool = False) -> Any:
    """The index of the first smallest element, or of the first NaN."""
    return _position("argmin", ops.MIN, x, axis, out, keepdims)


@eager.at_once(eager.position("argmax"))
@with_recipes()
def argmax(x: ArrayLike, /, axis: Any = None, *, out: Any = None, keepdims: bool = False) -> Any:
    """The index of the first largest element, or of the first NaN."""
    return _position("argmax", ops.MAX, x, axis, out, keepdims)


def _scan(name: str, op: ops.Op, x: Any, axis: Any, dtype: Any, include_initial: bool) -> Array:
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
    x: ArrayLike,
    /,
    *,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Any:
    """Running sums. With `include_initial`, they start with a zero."""
    return _scan("cumulative_sum", ops.ADD, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Any:
    """Running products. With `include_initial`, they start with a one."""
    return _scan("cumulative_prod", ops.MUL, x, axis, dtype, include_initial)


def running(name: str, op: ops.Op, x: Any, axis: Any, dtype: Any = None, out: Any = None) -> Any:
    """A scan by NumPy's rules."""
    x = asarray(x)
    if op in (ops.MIN, ops.MAX):
        require_real(name, x)
        dtype = dtype or x.dtype
    x = _summed(name, x, dtype, out)
    result = _scan(name, op, x.reshape(-1) if axis is None else x, axis, x.dtype, False)
    return delivered(name, result, out)


@eager.at_once(eager.cumsum, computes=True)
@with_recipes()
def cumsum(
    x: ArrayLike, /, axis: Any = None, dtype: DTypeLike | None = None, *, out: Any = None
) -> Any:
    """Running sums, of the flattened array if there is no axis."""
    return running("cumsum", ops.ADD, x, axis, dtype, out)


@with_recipes()
def cumprod(
    x: ArrayLike, /, axis: Any = None, dtype: DTypeLike | None = None, *, out: Any = None
) -> Any:
    """Running products, of the flattened array if there is no axis."""
    return running("cumprod", ops.MUL, x, axis, dtype, out)
