"""Reductions and scans along axes. Each fuses with whatever computes its input.

`_ops.nd.folds` does the folding. This module adds NumPy's dtypes, complex numbers, and the options
`out`, `where` and `initial`. Start at `_reduce`.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, require_number
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.convert import argument
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.ranges import scale_for_squares
from tracejit._ops.flat.trees import is_tracked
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
from tracejit.numpy.elementwise import FUNCTIONS, imag, lifted, real, store
from tracejit.numpy.elementwise import where as choose
from tracejit.numpy.promotion import DEFAULTS, Dtype, as_dtype
from tracejit.numpy.recipes import with_recipes
from tracejit.numpy.views import along, with_axis

_BOOL, _INDEX = DEFAULTS[bool], DEFAULTS[int]
_ON_BOOLEANS = {ops.ADD: ops.OR, ops.MUL: ops.AND, ops.MIN: ops.AND, ops.MAX: ops.OR}
_PAIRWISE = {ops.ADD: "add", ops.MUL: "multiply", ops.MIN: "minimum", ops.MAX: "maximum"}


def _op_for(op: ops.Op, x: Array) -> ops.Op:
    return _ON_BOOLEANS[op] if x.dtype.kind == "b" else op


def _kept(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A reduction of `x` over `axes`, with those put back at extent 1 if `keepdims` is set."""
    if not keepdims:
        return result
    return boxed(viewing(result, result._view.reshaped(kept(x.shape, axes))))


def require_real(name: str, x: Array) -> None:
    if x.dtype.kind == "c":
        raise OperandError(f"{name}(): complex numbers have no order. Use real or abs().")


def delivered(name: str, result: Array, out: object) -> Array:
    """`result`, or `out` once the result is stored there. Unlike a ufunc's, it cannot broadcast."""
    if isinstance(out, Array) and out.shape != result.shape:
        raise SizeError(f"{name}(): out has the shape {out.shape}. Give it {result.shape}.")
    return result if out is None else store(name, out, result)


def mask_of(name: str, x: Array, where: ArrayLike) -> Array:
    """The option `where=`, as booleans with the shape of `x`."""
    mask = asarray(gathered(name, (x, where))[0][1], _BOOL, device=x.device)
    if broadcast_shapes(name, mask.shape, x.shape) != x.shape:
        raise SizeError(f"{name}(): where has the shape {mask.shape}. It must fit {x.shape}.")
    return make(mask._view.broadcast_to(x.shape))


def inexact(dtype: Dtype) -> Dtype:
    """A float or complex dtype as it is, and float64 for any other."""
    return dtype if dtype.kind in "fc" else DEFAULTS[float]


def squared_magnitude(x: Array) -> Array:
    """`abs(x) ** 2`, with no square root."""
    return real(x) ** 2 + imag(x) ** 2 if x.dtype.kind == "c" else real(x) ** 2


def root_of_squares(x: Array, squares_of: Callable[[Array, bool], Array], keepdims: bool) -> Array:
    """`sqrt(squares_of(x, keepdims))`, where `squares_of` is a reduction of squares.

    Tracked values are rescaled, since the slope is in range even where their squares are not.
    """
    if not is_tracked(x):
        return FUNCTIONS["sqrt"](squares_of(x, keepdims))
    scale = lifted("sqrt", scale_for_squares, [squares_of(x, True)])
    root = FUNCTIONS["sqrt"](squares_of(x * scale, keepdims))
    return root / scale.reshape(root.shape)


def _reduce(
    name: str,
    op: ops.Op,
    x: Array,
    axis: Axes,
    keepdims: bool,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """Folds `x` along `axis` with `op`, in its own dtype. `name` is the operation, for errors."""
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


def _complex_product(x: Array, axis: int) -> Array:
    """The product along `axis`, by multiplying its two halves together until one row is left."""
    x = make(x._view.move_axis(axis, 0), x.dtype)
    result = None if len(x) else filled("prod", 1, x.shape[1:], x.dtype, x._family)
    while len(x):
        if len(x) % 2:
            result = x[-1] if result is None else result * x[-1]
        x = x[: len(x) // 2] * x[len(x) // 2 : len(x) // 2 * 2]
    assert result is not None  # Halving ends at a length of 1, which is odd.
    return result


def _accumulable(name: str, x: ArrayLike, dtype: DTypeLike | None, out: object = None) -> Array:
    """`x` in the dtype that a sum or product accumulates in: `dtype`, if that is given."""
    x = asarray(x)
    if dtype is None and isinstance(out, Array):
        dtype = np.promote_types(x.dtype, out.dtype)
    elif dtype is None and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return x if dtype is None else converted(x, as_dtype(name, dtype))


@eager.at_once(eager.sum, computes=True)
@with_recipes()
def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """The sum, as accurate as a pairwise one."""
    x = _accumulable("sum", x, dtype, out)
    return delivered("sum", _reduce("sum", ops.ADD, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.multiply), computes=True)
@with_recipes()
def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """The product."""
    x = _accumulable("prod", x, dtype, out)
    return delivered("prod", _reduce("prod", ops.MUL, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.minimum))
@with_recipes()
def min(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """The smallest element, or NaN if there is one."""
    x = asarray(x)
    return delivered("min", _reduce("min", ops.MIN, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.maximum))
@with_recipes()
def max(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Array:
    """The largest element, or NaN if there is one."""
    x = asarray(x)
    return delivered("max", _reduce("max", ops.MAX, x, axis, keepdims, initial, where), out)


@eager.at_once(eager.reduction(np.logical_and))
@with_recipes()
def all(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    """Whether no element is zero."""
    x = converted(asarray(x), _BOOL)
    return delivered("all", _reduce("all", ops.MUL, x, axis, keepdims, where=where), out)


@eager.at_once(eager.reduction(np.logical_or))
@with_recipes()
def any(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    """Whether some element is not zero."""
    x = converted(asarray(x), _BOOL)
    return delivered("any", _reduce("any", ops.ADD, x, axis, keepdims, where=where), out)


@eager.at_once(eager.count_nonzero)
@with_recipes()
def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    x = converted(asarray(x), _BOOL)
    counter = np.int32 if x.size <= INT32.highest else _INDEX
    return converted(sum(x, axis, counter, keepdims=keepdims), _INDEX)


def _averaged(name: str, x: ArrayLike, dtype: DTypeLike | None, out: object) -> tuple[Array, Dtype]:
    """`x` in a dtype that its sum fits, and the dtype of its mean."""
    x = asarray(x)
    natural = inexact(x.dtype)
    natural = np.promote_types(natural, out.dtype) if isinstance(out, Array) else natural
    dtype = as_dtype(name, dtype or natural)
    return converted(x, np.promote_types(dtype, np.float32)), dtype


def _average(
    name: str, x: Array, axis: Axes, keepdims: bool, where: ArrayLike, ddof: float = 0
) -> Array:
    """The sum along `axis`, divided by the number of its terms less `ddof`."""
    total, cls = _reduce(name, ops.ADD, x, axis, keepdims, where=where), type(x._view.base)
    ddof = ddof if type(ddof) is int else require_number(name, "ddof", ddof)
    if where is True:
        count = math.prod([x.shape[one] for one in axes_of(name, axis, x.ndim)])
        return total / make(Strided(argument(cls, builtins.max(count - ddof, 0)), ()))
    counts = count_nonzero(mask_of(name, x, where), axis, keepdims=keepdims)
    return total / converted(FUNCTIONS["maximum"](counts - ddof, 0), cls._dtype.numpy)


@eager.at_once(eager.mean, computes=True)
@with_recipes()
def mean(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    """The average, which is NaN if there are no elements."""
    wide, dtype = _averaged("mean", x, dtype, out)
    return delivered("mean", converted(_average("mean", wide, axis, keepdims, where), dtype), out)


def _variance(
    name: str,
    x: ArrayLike,
    axis: Axes,
    dtype: DTypeLike | None,
    out: Array | None,
    ddof: float,
    keepdims: bool,
    where: ArrayLike,
) -> Array:
    """`var` or `std`, as `name` says."""
    wide, dtype = _averaged(name, x, dtype, out)
    spread = wide - _average(name, wide, axis, True, where)

    def variance(deviation: Array, keeps: bool) -> Array:
        return _average(name, squared_magnitude(deviation), axis, keeps, where, ddof)

    is_root = name == "std"
    result = root_of_squares(spread, variance, keepdims) if is_root else variance(spread, keepdims)
    return delivered(name, result if dtype.kind == "c" else converted(result, dtype), out)


@eager.at_once(eager.var, computes=True)
@with_recipes()
def var(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    """The variance, in two passes. The divisor is the count less `correction`, or `ddof`."""
    return _variance("var", x, axis, dtype, out, correction or ddof, keepdims, where)


@eager.at_once(eager.std, computes=True)
@with_recipes()
def std(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
    correction: float = 0,
    ddof: float = 0,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> Array:
    """The square root of `var`."""
    return _variance("std", x, axis, dtype, out, correction or ddof, keepdims, where)


def _position(
    name: str,
    op: ops.Op,
    x: ArrayLike,
    axis: SupportsIndex | None,
    out: Array | None,
    keepdims: bool,
) -> Array:
    """`argmin` or `argmax`, as `op` is MIN or MAX."""
    x = asarray(x)
    lines, one = with_axis(name, x, axis)
    require_real(name, x)
    if not lines.shape[one]:
        raise ValueError(f"{name}(): an axis of the shape {x.shape} is empty, so has no extreme.")
    # Two passes over a long axis of 8 or 16 bits are faster than one in a wider word.
    if lines.shape[one] <= {1: 2**16, 2: 2**16, 4: 2**32, 8: 0}[x.dtype.itemsize]:
        first = make(folds.position(lines._view, op, one))
    else:
        is_extreme = (lines == _reduce(name, op, lines, one, keepdims=True)) | (lines != lines)
        counter = INT32 if lines.shape[one] <= INT32.highest else INT64
        indices = make(coordinate(x._family[counter], lines.shape, one))
        first = min(choose(is_extreme, indices, counter.highest), one)
    result = _kept(converted(first, _INDEX), x, axes_of(name, axis, x.ndim), keepdims)
    return delivered(name, result, out)


@eager.at_once(eager.position("argmin"))
@with_recipes()
def argmin(
    x: ArrayLike,
    /,
    axis: SupportsIndex | None = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
) -> Array:
    """The index of the first smallest element, or of the first NaN."""
    return _position("argmin", ops.MIN, x, axis, out, keepdims)


@eager.at_once(eager.position("argmax"))
@with_recipes()
def argmax(
    x: ArrayLike,
    /,
    axis: SupportsIndex | None = None,
    *,
    out: Array | None = None,
    keepdims: bool = False,
) -> Array:
    """The index of the first largest element, or of the first NaN."""
    return _position("argmax", ops.MAX, x, axis, out, keepdims)


def _scan(
    name: str,
    op: ops.Op,
    x: ArrayLike,
    axis: SupportsIndex | None,
    dtype: DTypeLike | None,
    include_initial: bool,
) -> Array:
    """A scan by the Array API's rules, under which only a vector may go without an axis."""
    x = _accumulable(name, x, dtype)
    if axis is None and x.ndim > 1:
        raise ValueError(
            f"{name}(): the array has {x.ndim} dimensions. Say along which, with axis=."
        )
    x = x if x.ndim else x[None]
    axis = axis_of(name, axis or 0, x.ndim)
    if x.dtype.kind == "c" and op is ops.MUL:
        result, reach = copied(x), 1
        while reach < x.shape[axis]:  # Each round doubles how many factors an element has.
            result[along(axis, slice(reach, None))] *= result[along(axis, slice(-reach))]
            reach *= 2
    else:
        result = each_part(lambda part: folds.scan(part, _op_for(op, x), axis), x)
    if not include_initial:
        return result
    shape = tuple([extent + (one == axis) for one, extent in enumerate(x.shape)])
    padded = filled(name, int(op is ops.MUL), shape, x.dtype, x._family)
    padded[along(axis, slice(1, None))] = result
    return padded


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """Running sums. With `include_initial`, they start with a zero."""
    return _scan("cumulative_sum", ops.ADD, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """Running products. With `include_initial`, they start with a one."""
    return _scan("cumulative_prod", ops.MUL, x, axis, dtype, include_initial)


def running(
    name: str,
    op: ops.Op,
    x: ArrayLike,
    axis: SupportsIndex | None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """A scan by NumPy's rules, under which no axis means the flattened array."""
    x = asarray(x)
    if op in (ops.MIN, ops.MAX):
        require_real(name, x)
        dtype = dtype or x.dtype
    x = _accumulable(name, x, dtype, out)
    result = _scan(name, op, x.reshape(-1) if axis is None else x, axis, x.dtype, False)
    return delivered(name, result, out)


@eager.at_once(eager.cumsum, computes=True)
@with_recipes()
def cumsum(
    x: ArrayLike,
    /,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Running sums, of the flattened array if there is no axis."""
    return running("cumsum", ops.ADD, x, axis, dtype, out)


@with_recipes()
def cumprod(
    x: ArrayLike,
    /,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Running products, of the flattened array if there is no axis."""
    return running("cumprod", ops.MUL, x, axis, dtype, out)
