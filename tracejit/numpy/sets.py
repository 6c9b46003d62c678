"""Distinct elements, membership and counting.

The elements stay on their device. Where a result's size depends on them, that number is waited for.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tracejit._ops.flat import evaluation, reads, writes
from tracejit._ops.flat.arguments import listed, require_plain
from tracejit._ops.flat.base import ArrayLike, FlatBase, wrap
from tracejit._ops.flat.convert import argument, cast
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.strided import Strided, coordinate
from tracejit.ir import ops
from tracejit.ir.dtypes import INT32, INT64, HostArray
from tracejit.ir.reductions import ReduceMode
from tracejit.numpy.core import (
    Array,
    asarray,
    converted,
    each_part,
    filled,
    from_numpy,
    integer,
    make,
    promoted,
    require_shape,
    to_numpy,
)
from tracejit.numpy.creation import linspace, variable
from tracejit.numpy.elementwise import clip, where
from tracejit.numpy.hosted import moving_as, on_behalf_of
from tracejit.numpy.promotion import DEFAULTS, promote
from tracejit.numpy.reductions import require_real
from tracejit.numpy.sorting import lexical_order, searchsorted, sort, sort_keys
from tracejit.numpy.views import arrays_of, ndim

_BOOL, _INDEX, _FLOAT = DEFAULTS[bool], DEFAULTS[int], DEFAULTS[float]


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _positions(x: Array) -> Array:
    """`arange(len(x))`, on the device of `x`."""
    return make(coordinate(x._family[INT64], x.shape[:1], 0))


def _read(x: Array, index: Array, active: FlatBase | bool = True) -> Array:
    """`x[index]` for a vector, with no check of the range. Inactive lanes give zero."""

    def read(part: Strided) -> Strided:
        flat = reads.read("take", type(part.base), part.flat(), index._view.flat(), active, False)
        return Strided(flat, index.shape)

    return each_part(read, x)


def _sorting_order(x: Array) -> Array:
    """The indices that sort the slices along the first axis, lexically."""
    columns = x.reshape(len(x), prod(x.shape[1:])).T
    keys = [key for column in columns for key in sort_keys(column)]
    return make(lexical_order(keys, 0)) if keys else _positions(x)


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements in order, or the distinct slices along an axis.

    Asked for more, it gives a tuple: also where each first occurs, which of them each element of
    `x` is, and how often each occurs. With `equal_nan`, NaN elements count as one.
    """
    x = asarray(x)
    one = 0 if axis is None else axis_of("unique", axis, x.ndim)
    items = x.reshape(-1) if axis is None else make(x._view.move_axis(one, 0), x.dtype)
    if items.ndim == 1 and not (return_index or return_inverse):
        ordered = sort(items)
    else:
        order = _sorting_order(items)
        ordered = items[order]
    lanes = _positions(items)
    previous = ordered[clip(lanes - 1, 0)]
    differs = ordered != previous
    if equal_nan and items.ndim == 1:
        differs = differs & (previous == previous)
    if items.ndim > 1:
        differs = differs.any(tuple(range(1, items.ndim)))
    is_first = differs | (lanes == 0)
    (starts,) = is_first.nonzero()
    results = [make(ordered[starts]._view.move_axis(0, one), x.dtype) if one else ordered[starts]]
    if return_index:
        results.append(_read(order, starts))
    if return_inverse:
        inverse = lanes.at[order].set(is_first.cumsum() - 1, unique_indices=True)
        results.append(inverse.reshape(x.shape) if axis is None else inverse)
    if return_counts:
        following = _positions(starts) + 1
        has_next = following < variable(len(starts), _INDEX, x._family)
        end = variable(len(items), _INDEX, x._family)
        results.append(
            where(has_next, _read(starts, following, has_next._view.flat()), end) - starts
        )
    return tuple(results) if len(results) > 1 else results[0]


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """All that `unique` can give. Each NaN is distinct."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct elements in order, and how often each occurs. Each NaN is distinct."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct elements in order, and indices that rebuild `x`. Each NaN is distinct."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: ArrayLike, /) -> Array:
    """The distinct elements in order. Each NaN is distinct."""
    return unique(x, equal_nan=False)


def isin(
    x1: ArrayLike, x2: ArrayLike, /, assume_unique: bool = False, invert: bool = False
) -> Array:
    """Where an element of `x1` equals some element of `x2`, or with `invert`, none."""
    x, members = arrays_of("isin", (x1, x2))
    if not members.size:
        return filled("isin", invert, x.shape, _BOOL, x._family)
    # No type holds both uint64 and signed integers, but int64 holds all that they have in common.
    kinds = {x.dtype.kind, members.dtype.kind}
    wraps = kinds == {"i", "u"} and promote(x.dtype, members.dtype) == _FLOAT
    x, members = (
        [converted(y, _INDEX) for y in (x, members)] if wraps else promoted("isin", x, members)
    )
    members = sort(members, None)
    # Leaving the last member out of the search keeps every index in range.
    found = _read(members, searchsorted(members[:-1], x)) == x
    found = found & (x >= 0) if wraps else found
    return ~found if invert else found


def _tally(
    operation: str, index: Array, weights: Array | None, length: int, active: FlatBase | bool = True
) -> Array:
    """The sum of the weights in each bin, in 64 bits. Without weights, the count."""
    require_shape(operation, (length,))
    if weights is None:  # Narrow counters make for faster atomics, and more bins in a cache.
        counter = INT32 if index.size <= INT32.highest else INT64
        addends = filled(operation, 1, index.shape, counter.numpy, index._family)
    else:
        kind = weights.dtype.kind
        addends = converted(weights, promote(weights.dtype, _FLOAT) if kind in "fc" else _INDEX)

    def add(part: Strided) -> Strided:
        cls, lanes = type(part.base), ([part.flat()], index._view.flat(), active)
        if not index.size:
            return Strided(zeros(cls, length), (length,))
        node = writes.updated(
            operation, ops.ADD, zeros(cls, length), *lanes, ReduceMode.Auto, checked=False
        )
        return Strided(wrap(cls, node), (length,))

    totals = each_part(add, addends)
    return converted(totals, _INDEX) if weights is None else totals


def _with_weights(
    operation: str, x: ArrayLike, weights: ArrayLike | None
) -> tuple[Array, Array | None]:
    if weights is None:
        return asarray(x), None
    x, weights = arrays_of(operation, (x, weights))
    if weights.shape != x.shape:
        raise SizeError(
            f"{operation}(): the weights have the shape {weights.shape}, and the values "
            f"{x.shape}. Give one weight for each value."
        )
    return x, weights


def _extremes(x: Array) -> HostArray:
    """The least and the greatest element, from one kernel. For an empty array, neither."""
    ends = [x.min(), x.max()] if x.size else []
    evaluation.eval(ends)
    return np.array([end.item() for end in ends], x.dtype)


def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    """How often each of 0, 1, 2 and so on occurs, or the float64 sum of its weights."""
    x, weights = _with_weights("bincount", x, weights)
    if x.ndim != 1:
        raise SizeError(f"bincount(): the shape is {x.shape}. Pass a vector, as ravel() gives.")
    if x.size and x.dtype.kind not in "biu":
        raise OperandError(f"bincount(): the values are {x.dtype}. Use integers, or histogram().")
    if weights is not None and weights.dtype.kind == "c":
        raise OperandError(f"bincount(): the weights are {weights.dtype}. Use real or imag first.")
    if (minlength := integer("bincount", "minlength", minlength)) < 0:
        raise ValueError(f"bincount(): minlength is {minlength}. It must not be negative.")
    least, greatest = map(int, _extremes(x)) if x.size else (0, -1)
    if least < 0:
        raise ValueError(f"bincount(): one value is {least}. Shift them so that none is negative.")
    index = x if x.dtype.kind in "iu" else converted(x, _INDEX)
    weights = None if weights is None else converted(weights, _FLOAT)
    return _tally("bincount", index, weights, max(greatest + 1, minlength))


@unwatched
def _edges(x: Array, bins: Any, limits: Any) -> HostArray:
    """The edges of `histogram`'s bins, which NumPy chooses. `limits` is the option `range`."""
    require_plain("histogram", [bins, limits])
    if limits is not None:
        limits = [
            to_numpy(end)[()] if isinstance(end, Array) else end
            for end in listed("histogram", "range", limits)
        ]
    if isinstance(bins, str):
        sample = to_numpy(x)
    else:
        sample = _extremes(x) if limits is None and not ndim(bins) else np.empty(0, x.dtype)
    with on_behalf_of("histogram", "Pass a count of bins and a finite range, or rising edges."):
        return np.histogram_bin_edges(sample, bins, limits)


def _even_bins(x: Array, edges: Array, ends: HostArray) -> Array:
    """Each element's bin among equal ones: an estimate, corrected against the rounded `edges`.

    `ends` holds the same edges on the host.
    """
    count, cls = len(edges) - 1, type(x._view.base)
    low, width, bins = (
        argument(cls, number) for number in (float(ends[0]), float(ends[-1] - ends[0]), count)
    )
    counter = x._family[INT32 if count < INT32.highest else INT64]
    last = variable(count - 1, counter._dtype.numpy, x._family)
    guess = cast(counter, (x._view.flat() - low) / width * bins)
    index = clip(make(Strided(guess, x.shape)), 0, last)
    return index - (x < _read(edges, index)) + ((x >= _read(edges, index + 1)) & (index < last))


def histogram(
    x: ArrayLike,
    /,
    bins: ArrayLike = 10,
    range: Iterable[ArrayLike] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The count or weight in each bin, and the edges. Only the last bin includes its upper edge.

    `bins` is a count of equal bins over `range`, their edges, or the name of one of NumPy's rules.
    """
    x, weights = _with_weights("histogram", x, weights)
    require_real("histogram", x)
    x = converted(x, np.dtype("uint8")) if x.dtype.kind == "b" else x
    given, bins = bins, unwatched(to_numpy)(bins) if isinstance(bins, Array) else bins
    ends = _edges(x, bins, range)
    edges, count = from_numpy(ends, x._family), len(ends) - 1
    if count < 0:
        raise ValueError("histogram(): bins is empty. Pass a count of bins, or their edges.")
    if ndim(bins):
        edges = moving_as(edges, asarray(given, device=x.device)) if is_tracked(given) else edges
    elif is_tracked(x if range is None else range) and (x.size or range is not None):
        low, high = (x.min(), x.max()) if range is None else range
        edges = moving_as(edges, linspace(low, high, count + 1, device=x.device))
    x, limits = promoted("histogram", x, edges)
    is_inside = (x >= limits[0]) & (x <= limits[-1])
    # The estimate is within one bin only while the type has bits to spare.
    if not ndim(bins) and count * np.finfo(x.dtype).eps < 1 / 16:
        index = _even_bins(x, limits, ends)
    else:
        index = searchsorted(limits[1:-1], x, "right")
    totals = _tally("histogram", index, weights, count, is_inside._view.flat())
    if density:
        return totals / converted(edges[1:] - edges[:-1], _FLOAT) / totals.sum(), edges
    return (totals if weights is None else converted(totals, weights.dtype)), edges
