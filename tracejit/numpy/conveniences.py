"""NumPy's names for the standard's functions, and its everyday combinations of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, listed
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.nd.axes import axes_of
from tracejit.numpy import elementwise, reductions
from tracejit.numpy.core import (
    Array,
    asarray,
    boxed,
    common_type,
    converted,
    copied,
    filled,
    promoted,
)
from tracejit.numpy.datatypes import finfo
from tracejit.numpy.elementwise import FUNCTIONS, isclose, where
from tracejit.numpy.indexing import nonzero
from tracejit.numpy.joining import stack
from tracejit.numpy.promotion import DEFAULTS, as_dtype, floating, promote
from tracejit.numpy.reductions import delivered, mask_of
from tracejit.numpy.views import arrays_of, broadcast_to, expand_dims
from tracejit.numpy.views import copy as copy_of

arccos, arcsin, arctan = FUNCTIONS["acos"], FUNCTIONS["asin"], FUNCTIONS["atan"]
arccosh, arcsinh, arctanh = FUNCTIONS["acosh"], FUNCTIONS["asinh"], FUNCTIONS["atanh"]
arctan2, power, mod = FUNCTIONS["atan2"], FUNCTIONS["pow"], FUNCTIONS["remainder"]
absolute, true_divide = FUNCTIONS["abs"], FUNCTIONS["divide"]
invert = bitwise_not = FUNCTIONS["bitwise_invert"]
left_shift, right_shift = FUNCTIONS["bitwise_left_shift"], FUNCTIONS["bitwise_right_shift"]
degrees, radians = FUNCTIONS["rad2deg"], FUNCTIONS["deg2rad"]
conjugate, around = elementwise.conj, elementwise.round
amax, amin = reductions.max, reductions.min

_isnan = FUNCTIONS["isnan"]


def fabs(x: ArrayLike, /, *, out: Array | None = None) -> Array:
    """The absolute value of a real number, as a float."""
    x = asarray(x)
    if x.dtype.kind == "c":
        raise OperandError(f"fabs(): this has no meaning for {x.dtype}. Use abs().")
    return absolute(converted(x, floating(x.dtype)), out=out)


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. It evaluates at once."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool:
    """Whether the shapes and all the elements are equal. It evaluates at once."""
    a, b = arrays_of("array_equal", (a1, a2))
    if a.shape != b.shape:
        return False
    return bool(((a == b) | _isnan(a) & _isnan(b) if equal_nan else a == b).all())


def nan_to_num(
    x: ArrayLike,
    /,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    """Replaces NaN with 0 and infinities with the extreme floats, or with the given numbers."""
    x = asarray(x, copy=copy or (None if copy is None else False))
    if x.dtype.kind not in "fc":
        return x if x.ndim else x[()]
    limits, x = finfo(x), boxed(copied(x)) if x._is_scalar else x
    for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
        finite = where(part == np.inf, limits.max if posinf is None else posinf, part)
        finite = where(part == -np.inf, limits.min if neginf is None else neginf, finite)
        part[...] = where(_isnan(part), nan, finite)
    return x if x.ndim else x[()]


def flatnonzero(x: ArrayLike, /) -> Array:
    """The indices of the elements that are not zero, in the flattened array."""
    return nonzero(asarray(x).reshape(-1))[0]


def argwhere(x: ArrayLike, /) -> Array:
    """A row of coordinates for each element that is not zero."""
    x = asarray(x)
    return stack(nonzero(x), 1) if x.ndim else argwhere(x[None])[:, :0]


def ptp(
    x: ArrayLike, /, axis: Axes = None, *, out: Array | None = None, keepdims: bool = False
) -> Array:
    """The largest element less the smallest."""
    x = asarray(x)
    return delivered(
        "ptp", amax(x, axis, keepdims=keepdims) - amin(x, axis, keepdims=keepdims), out
    )


def _aligned(weights: Array, x: Array, axis: Axes) -> Array:
    """Weights that are given along `axis` alone, reshaped to broadcast against `x`."""
    if axis is None:
        raise TypeError(
            f"average(): the shapes {x.shape} and {weights.shape} differ. Say which axes the "
            "weights are for, with axis=."
        )
    axes = axes_of("average", axis, x.ndim)
    if weights.shape != (wanted := tuple([x.shape[one] for one in axes])):
        raise SizeError(
            f"average(): the weights have the shape {weights.shape}. Give {wanted} or {x.shape}."
        )
    others = [one for one in range(x.ndim) if one not in axes]
    return expand_dims(weights.transpose(np.argsort(axes).tolist()), others)


def average(
    x: ArrayLike,
    /,
    axis: Axes = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights, which is checked at once."""
    if weights is None:
        x = asarray(x)
        result = reductions.mean(x, axis, keepdims=keepdims)
        total = asarray(x.size / max(result.size, 1), result.dtype, device=x.device)
    else:
        x, weights = arrays_of("average", (x, weights))
        weights = weights if weights.shape == x.shape else _aligned(weights, x, axis)
        dtype = common_type([x, weights])
        dtype = promote(dtype, DEFAULTS[float]) if x.dtype.kind in "biu" else dtype
        total = reductions.sum(weights, axis, dtype, keepdims=keepdims)
        if (total == 0).any():
            raise ZeroDivisionError("average(): the weights add up to 0. Give some that do not.")
        result = reductions.sum(converted(x, dtype) * weights, axis, keepdims=keepdims) / total
    return (result, copy_of(broadcast_to(total, result.shape))) if returned else result


def _without_nan(name: str, x: Array, where: ArrayLike) -> ArrayLike:
    """The mask `where`, with the elements of `x` that are NaN left out too."""
    if x.dtype.kind not in "fc":
        return where
    return ~_isnan(x) if where is True else ~_isnan(x) & mask_of(name, x, where)


def nansum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    where: ArrayLike = True,
    **options: Any,
) -> Array:
    """The sum of the elements that are not NaN. The options are those of `sum`."""
    x = asarray(x)
    return reductions.sum(x, axis, dtype, where=_without_nan("nansum", x, where), **options)


def _checked_for_nan(name: str, x: ArrayLike, dtype: DTypeLike | None) -> Array:
    """`x` as an array. If it can hold NaN, then so must `dtype`."""
    x = asarray(x)
    if x.dtype.kind in "fc" and dtype is not None and as_dtype(name, dtype).kind not in "fc":
        raise OperandError(
            f"{name}(): {np.dtype(dtype)} cannot hold NaN. Use a float or complex type."
        )
    return x


def nanmean(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    where: ArrayLike = True,
    **options: Any,
) -> Array:
    """The average of the elements that are not NaN, or NaN. The options are those of `mean`."""
    x = _checked_for_nan("nanmean", x, dtype)
    return reductions.mean(x, axis, dtype, where=_without_nan("nanmean", x, where), **options)


def _spread(
    name: str,
    x: ArrayLike,
    axis: Axes,
    dtype: DTypeLike | None,
    where: ArrayLike,
    options: dict[str, Any],
) -> Array:
    """`nanvar` or `nanstd`, as `name` says."""
    x, out = _checked_for_nan(name, x, dtype), options.pop("out", None)
    function = reductions.var if name == "nanvar" else reductions.std
    result = function(x, axis, dtype, where=(mask := _without_nan(name, x, where)), **options)
    if x.dtype.kind in "fc" and (ddof := options.get("correction") or options.get("ddof")):
        count = reductions.count_nonzero(mask, axis, keepdims=options.get("keepdims", False))
        result = elementwise.where(count > ddof, result, np.nan)
    return delivered(name, result, out)


def nanvar(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    where: ArrayLike = True,
    **options: Any,
) -> Array:
    """The variance of the elements that are not NaN, or NaN. The options are those of `var`."""
    return _spread("nanvar", x, axis, dtype, where, options)


def nanstd(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    where: ArrayLike = True,
    **options: Any,
) -> Array:
    """The square root of `nanvar`."""
    return _spread("nanstd", x, axis, dtype, where, options)


def _extreme(
    name: str, x: ArrayLike, axis: Axes, out: Array | None, options: dict[str, Any]
) -> Array:
    """`nanmin` or `nanmax`, as `name` says."""
    x, (reduce, neutral) = asarray(x), (amin, np.inf) if name == "nanmin" else (amax, -np.inf)
    if x.dtype.kind != "f":
        return reduce(x, axis, out=out, **options)
    found = reduce(where(_isnan(x), neutral, x), axis, **options)
    if options.get("initial") is None:
        is_empty = reductions.all(_isnan(x), axis, keepdims=options.get("keepdims", False))
        found = where(is_empty, np.nan, found)
    return delivered(name, found, out)


def nanmin(
    x: ArrayLike, /, axis: Axes = None, *, out: Array | None = None, **options: Any
) -> Array:
    """The smallest element that is not NaN, or NaN. The options are those of `min`."""
    return _extreme("nanmin", x, axis, out, options)


def nanmax(
    x: ArrayLike, /, axis: Axes = None, *, out: Array | None = None, **options: Any
) -> Array:
    """The largest element that is not NaN, or NaN. The options are those of `max`."""
    return _extreme("nanmax", x, axis, out, options)


def select(
    condlist: Iterable[ArrayLike], choicelist: Iterable[ArrayLike], default: ArrayLike = 0
) -> Array:
    """For each element, the choice of the first condition that holds, or else the default."""
    conditions = arrays_of("select", listed("select", "condlist", condlist))
    choices = listed("select", "choicelist", choicelist)
    if not conditions or len(conditions) != len(choices):
        raise SizeError(
            f"select(): got {len(conditions)} conditions and {len(choices)} choices. Give at least "
            "one condition, and a choice for each."
        )
    if any(x.dtype.kind != "b" for x in conditions):
        raise OperandError("select(): the conditions must be booleans. Compare, as in x != 0.")
    *choices, result = promoted("select", *choices, default)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return boxed(result)


def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """A polynomial at `x`. Its coefficients go from the highest power to the lowest."""
    coefficients, x = arrays_of("polyval", (p, x))
    if not coefficients.ndim:
        raise SizeError("polyval(): p is one number. Pass a sequence of coefficients.")
    result = filled("polyval", 0, x.shape, x.dtype, x._family)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result
