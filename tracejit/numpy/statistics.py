"""Medians and quantiles, which sort, and covariances."""

from __future__ import annotations

from math import prod
from typing import Any

from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.axes import axes_of
from tracejit.numpy.core import (
    Array,
    asarray,
    common_type,
    converted,
    host_array,
    integer,
    make,
    parts,
)
from tracejit.numpy.creation import diag
from tracejit.numpy.elementwise import FUNCTIONS, clip, where
from tracejit.numpy.hosted import moving_as
from tracejit.numpy.joining import concat, stack
from tracejit.numpy.promotion import DEFAULTS, as_dtype, promote
from tracejit.numpy.rearranging import take_along_axis
from tracejit.numpy.reductions import count_nonzero, delivered, mean, require_real
from tracejit.numpy.sorting import sort
from tracejit.numpy.views import arrays_of, atleast_2d, expand_dims, with_trailing_axes

_FLOAT, _INDEX = DEFAULTS[float], DEFAULTS[int]
_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "rint"}
_METHODS = ("linear", "midpoint", *_ROUNDINGS)  # Of `quantile`.


def _sorted_rows(operation: str, x: Array, axis: Axes) -> tuple[Array, tuple[int, ...]]:
    """`x` with the axes in `axis` merged into a sorted last axis, and the numbers of those axes."""
    axes = axes_of(operation, axis, x.ndim)
    kept = [one for one in range(x.ndim) if one not in axes]
    shape = [*[x.shape[one] for one in kept], prod([x.shape[one] for one in axes])]
    return sort(x.transpose([*kept, *axes]).reshape(shape)), axes


def _spoiled_by_nan(result: Array, rows: Array) -> Array:
    """`result`, with NaN for each of the sorted `rows` that ends in NaN."""
    if not rows.shape[-1] or rows.dtype.kind not in "fc":
        return result
    last = rows[..., -1]
    return where(last != last, last, result)


def median(
    x: ArrayLike, /, axis: Axes = None, *, out: Array | None = None, keepdims: bool = False
) -> Array:
    """The middle element, or the mean of the middle two. It is NaN if any element is."""
    rows, axes = _sorted_rows("median", asarray(x), axis)
    length = rows.shape[-1]
    result = _spoiled_by_nan(mean(rows[..., (length - 1) // 2 : length // 2 + 1], -1), rows)
    return delivered("median", expand_dims(result, axes) if keepdims else result, out)


def nanmedian(
    x: ArrayLike, /, axis: Axes = None, *, out: Array | None = None, keepdims: bool = False
) -> Array:
    """The median of the elements that are not NaN, or NaN if there are none."""
    x = asarray(x)
    if x.dtype.kind not in "fc" or not x.size:
        return median(x, axis, out=out, keepdims=keepdims)
    rows, axes = _sorted_rows("nanmedian", x, axis)
    count = count_nonzero(rows == rows, -1, keepdims=True)
    low, high = (take_along_axis(rows, place)[..., 0] for place in ((count - 1) // 2, count // 2))
    result = where(count[..., 0] % 2 == 1, low, mean(stack([low, high]), 0))
    return delivered("nanmedian", expand_dims(result, axes) if keepdims else result, out)


def _fractions(operation: str, x: Array, q: object, whole: int) -> Array:
    """`q / whole` in float64. If `q` is one of our arrays, checking its range evaluates it."""
    given: Any = asarray(q) if isinstance(q, Array) or is_tracked(q) else host_array(operation, q)
    if given.dtype.kind not in "biuf" or not ((given >= 0) & (given <= whole)).all():
        raise ValueError(f"{operation}(): q is {shown(q)}. Use numbers from 0 to {whole}.")
    return converted(arrays_of(operation, (x, given))[1], _FLOAT) / whole


def _quantile(
    operation: str, x: ArrayLike, q: ArrayLike, whole: int, axis: Axes, method: str, keepdims: bool
) -> Array:
    """The quantiles `q`, which run from 0 to `whole`."""
    if method not in _METHODS:
        raise NotImplementedError(
            f"{operation}(): there is no method {shown(method)} here. Use one of {_METHODS}."
        )
    require_real(operation, x := asarray(x))
    if x.dtype.kind == "b" and method not in _ROUNDINGS:
        raise OperandError(f"{operation}(): nothing lies between booleans. Use astype() first.")
    fractions = _fractions(operation, x, q, whole)
    rows, axes = _sorted_rows(operation, x, axis)
    if not rows.shape[-1]:
        raise SizeError(
            f"{operation}(): an axis of the shape {x.shape} is empty. Pass some values."
        )
    ranked = rows.transpose(-1, *range(rows.ndim - 1))
    place = fractions.reshape(-1) * (len(ranked) - 1)

    def at(rounding: str) -> Array:
        return ranked[converted(FUNCTIONS[rounding](place), _INDEX)]

    if method in _ROUNDINGS:
        result = at(_ROUNDINGS[method])
    else:
        own = getattr(q, "dtype", _FLOAT)
        dtype = promote(x.dtype, float if type(q) in DEFAULTS else promote(own, float))
        low, high = converted(at("floor"), dtype), converted(at("ceil"), dtype)
        weight = place % 1 if method == "linear" else (place % 1 != 0) / 2
        weight = with_trailing_axes(converted(weight, dtype), rows.ndim - 1)
        step = high - low  # From the nearer end, so that the result stays between the two.
        result = where(weight < 0.5, low + step * weight, high - step * (1 - weight))
        result = where(low == high, low, result)
        if method == "linear" and place._view.is_tracked and len(ranked) > 1:
            # On a sample `low` is `high`, and the slope is that of a chord from there.
            below = clip(converted(place, _INDEX), 0, len(ranked) - 2)
            weight = with_trailing_axes(place - below, rows.ndim - 1)
            chord = ranked[below] * (1 - weight) + ranked[below + 1] * weight
            result = moving_as(result, chord)
    result = _spoiled_by_nan(result, rows)
    result = expand_dims(result, [one + 1 for one in axes]) if keepdims else result
    return result.reshape(*fractions.shape, *result.shape[1:]) if fractions.ndim else result[0]


def quantile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    out: Array | None = None,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """The value below which a fraction `q` lies. The axes of `q` come first in the result."""
    return delivered("quantile", _quantile("quantile", x, q, 1, axis, method, keepdims), out)


def percentile(
    x: ArrayLike,
    /,
    q: ArrayLike,
    axis: Axes = None,
    *,
    out: Array | None = None,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return delivered("percentile", _quantile("percentile", x, q, 100, axis, method, keepdims), out)


def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """The covariances of the rows of `m` and `y`, or without `rowvar`, of their columns."""
    groups = arrays_of("cov", [m] if y is None else [m, y])
    if any(x.ndim > 2 for x in groups):
        raise SizeError(f"cov(): the shapes are {[x.shape for x in groups]}. Pass matrices.")
    dtype = promote(common_type(groups), _FLOAT) if dtype is None else as_dtype("cov", dtype)
    rows = concat([atleast_2d(x if rowvar else x.T) for x in groups], dtype=dtype)
    ddof = int(not bias) if ddof is None else integer("cov", "ddof", ddof)
    deviations = rows - mean(rows, 1, keepdims=True)
    adjoint = deviations.T.conj() if dtype.kind == "c" else deviations.T  # BLAS sees a view.
    result = deviations @ adjoint / max(rows.shape[1] - ddof, 0)
    return result.squeeze()


def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Array:
    """Pearson's correlations, for the same arguments as `cov`."""
    result = cov(x, y, rowvar, dtype=dtype)
    if not result.ndim:
        return result / result
    spread = FUNCTIONS["sqrt"](diag(result).real)
    result = result / spread[:, None] / spread
    for part in map(make, parts(result)):
        clip(part, -1, 1, out=part)
    return result
