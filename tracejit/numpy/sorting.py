"""Sorting and searching.

Every sort is stable, and none waits for the GPU. NaN is the largest number. Complex numbers are
ordered by their real parts and then their imaginary ones, except that those with a NaN go last, as
in NumPy. Start at `sort_keys`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit._ops.flat import reads
from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.base import ArrayBase, ArrayLike, FlatBase, Shaped
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import leaves
from tracejit._ops.nd import sorting as nd
from tracejit._ops.nd.strided import Strided
from tracejit.ir.dtypes import UINT8, HostArray
from tracejit.numpy.core import (
    Array,
    asarray,
    each_part,
    flat_parts,
    host_array,
    make,
    parts,
    promoted,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.elementwise import where
from tracejit.numpy.reductions import require_real
from tracejit.numpy.views import arrays_of, with_axis

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def sort_keys(x: Array) -> list[Strided]:
    """The real arrays that `x` is sorted by, starting with the most significant."""
    if x.dtype.kind != "c":
        return [x._view]
    real, imag = flat_parts(x)
    byte = x._family[UINT8]
    return [Strided(cast(byte, real != real) * 2 + cast(byte, imag != imag), x.shape), *parts(x)]


def lexical_order(keys: Sequence[Strided], axis: int, descending: bool = False) -> Strided:
    """The indices that sort by the first key, its ties by the second, and so on."""
    order = nd.argsort(keys[-1], axis, descending)
    for key in reversed(keys[:-1]):
        order = nd.reordered(
            order, nd.argsort(nd.reordered(key, order, axis), axis, descending), axis
        )
    return order


def _require_kind(operation: str, kind: str | None) -> None:
    if kind not in _KINDS:
        raise ValueError(
            f"{operation}(): kind is {shown(kind)}. Use one of {_KINDS}; all are stable."
        )


@eager.at_once(eager.sorting(np.sort))
def sort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Array:
    """The elements in order along an axis, or all of them if it is None."""
    _require_kind("sort", kind)
    x, one = with_axis("sort", x, axis)
    if x.dtype.kind != "c":
        return make(nd.sort(x._view, one, descending))
    order = lexical_order(sort_keys(x), one, descending)
    return each_part(lambda part: nd.reordered(part, order, one), x)


@eager.at_once(eager.sorting(np.argsort))
def argsort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Array:
    """The indices that would sort. Equal elements keep their order, also when `descending`."""
    _require_kind("argsort", kind)
    x = asarray(x)
    x, one = with_axis("argsort", x if x.ndim else x[None], axis)
    return make(lexical_order(sort_keys(x), one, descending))


@eager.at_once(eager.searchsorted, 2)
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike | None = None
) -> Array:
    """Where each of `x2` would go in `x1`, which is sorted, or would be by the indices `sorter`."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted(): side is {shown(side)}. Use 'left' or 'right'.")
    ordered, values = promoted("searchsorted", *arrays_of("searchsorted", (x1, x2)))
    if ordered.ndim != 1:
        raise SizeError(
            f"searchsorted(): the sorted array has the shape {ordered.shape}. Pass a vector."
        )
    if sorter is not None:
        _, order = arrays_of("searchsorted", (ordered, sorter))
        if order.dtype.kind not in "iu" or order.shape != ordered.shape:
            raise (SizeError if order.dtype.kind in "iu" else OperandError)(
                f"searchsorted(): sorter is {order.dtype} of shape {order.shape}. Pass "
                f"{ordered.size} integers, as argsort() gives."
            )
        ordered = ordered[order]
    wanted = [key.flat() for key in sort_keys(values)]

    def is_before(*found: FlatBase) -> FlatBase:
        result = nd.precedes(found[-1], wanted[-1], side == "right")
        for a, b in zip(found[-2::-1], wanted[-2::-1], strict=True):
            result = select(result, nd.precedes(a, b, or_equals=True), nd.precedes(a, b))
        return result

    columns = [key.flat() for key in sort_keys(ordered)]
    return make(Strided(nd.bisect(columns, values.size, is_before), values.shape))


def _is_above(a: Array | HostArray, b: Array | HostArray) -> Any:
    """`a > b`, where NaN is the largest number."""
    return (a > b) | (a != a) & (b == b)


def digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    """The bin of each element. The edges must rise or fall."""
    given = bins
    x, bins = arrays_of("digitize", (x, bins))
    require_real("digitize", x)
    require_real("digitize", bins)
    if bins.ndim != 1:
        raise SizeError(f"digitize(): bins has the shape {bins.shape}. Pass a vector.")
    falls = _is_above(bins[0], bins[-1]) if len(bins) else False
    rising = where(falls, bins[::-1], bins)
    found = searchsorted(rising, x, "left" if right else "right")
    found = where(falls, len(bins) - found, found)
    problem, way_out = "the edges neither rise nor fall", "Sort them first."
    if not isinstance(given, ArrayBase | Shaped) and not leaves(given):
        edges = host_array("digitize", given)
        if _is_above(edges[1:], edges[:-1]).any() and _is_above(edges[:-1], edges[1:]).any():
            raise ValueError(f"digitize(): {problem}, and are {shown(given)}. {way_out}")
        return found
    is_bad = _is_above(rising[:-1], rising[1:]).any()._view.flat()
    checked = reads.required("digitize", found._view.flat(), is_bad, problem, way_out)
    return make(Strided(checked, found.shape))
