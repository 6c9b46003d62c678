"""Joining arrays. Each piece is computed straight into its place in the result."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import listed
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.nd.axes import axis_of
from tracejit._ops.nd.views import arranged, join, joined_shape
from tracejit.numpy.core import (
    Array,
    as_reals,
    asarray,
    common_type,
    converted,
    copied,
    from_pairs,
    integer,
    make,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.promotion import as_dtype
from tracejit.numpy.views import along, arrays_of, broadcast_to


def _join(
    operation: str,
    arrays: Iterable[ArrayLike],
    axis: int | None = 0,
    dtype: DTypeLike | None = None,
) -> Array:
    """Joins the arrays as NumPy's function `operation` does. An `axis` of None flattens them."""
    pieces = arrays_of(operation, listed(operation, "the sequence of arrays", arrays))
    if axis is None and operation != "stack":
        pieces, axis = [x.reshape(-1) for x in pieces], 0
    views, axis = arranged(operation, [x._view for x in pieces], axis)
    pieces = [make(view, x.dtype) for view, x in zip(views, pieces, strict=True)]
    shape = joined_shape(operation, [x.shape for x in pieces], axis)
    dtype = common_type({x.dtype: x for x in pieces}.values()) if dtype is None else dtype
    dtype = as_dtype(operation, dtype)
    for x in pieces:
        if not np.can_cast(x.dtype, dtype, "same_kind"):
            raise OperandError(f"{operation}(): {dtype} cannot hold {x.dtype}. Use astype() first.")
    pieces = [converted(x, dtype) for x in [x for x in pieces if x.shape[axis]] or pieces[:1]]
    if len(pieces) == 1:
        return copied(pieces[0])
    reals = join(operation, [as_reals(x) for x in pieces], axis)
    return from_pairs(reals.base, shape) if dtype.kind == "c" else make(reals)


@eager.at_once(eager.joining(np.concatenate), 0)
def concat(
    arrays: Iterable[ArrayLike], /, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    """The arrays one after another along an axis. If that is None, they are flattened."""
    return _join("concat", arrays, axis, dtype)


concatenate = concat


@eager.at_once(eager.joining(np.stack), 0)
def stack(
    arrays: Iterable[ArrayLike], /, axis: int = 0, *, dtype: DTypeLike | None = None
) -> Array:
    """Arrays of one shape, side by side along a new axis."""
    return _join("stack", arrays, axis, dtype)


@eager.at_once(eager.joining(np.vstack), 0)
def vstack(arrays: Iterable[ArrayLike], /, *, dtype: DTypeLike | None = None) -> Array:
    """Joins along the first axis. A vector is a row."""
    return _join("vstack", arrays, dtype=dtype)


@eager.at_once(eager.joining(np.hstack), 0)
def hstack(arrays: Iterable[ArrayLike], /, *, dtype: DTypeLike | None = None) -> Array:
    """Joins along the second axis, or vectors end to end."""
    return _join("hstack", arrays, dtype=dtype)


def dstack(arrays: Iterable[ArrayLike], /) -> Array:
    """Joins along the third axis, after `atleast_3d`."""
    return _join("dstack", arrays)


@eager.at_once(eager.joining(np.column_stack), 0)
def column_stack(arrays: Iterable[ArrayLike], /) -> Array:
    """Joins along the second axis. A vector is a column."""
    return _join("column_stack", arrays)


def append(x: ArrayLike, /, values: ArrayLike, axis: int | None = None) -> Array:
    """A new array with `values` after `x`. Without an axis, both are flattened."""
    return _join("append", (x, values), axis)


def diff(
    x: ArrayLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """The differences of neighbours, `n` times over. For booleans, whether they differ."""
    x, n = asarray(x), integer("diff", "n", n)
    if n < 0:
        raise ValueError(f"diff(): n is {n}. Ask for 0 differences or more.")
    if not n:
        return x
    axis = axis_of("diff", axis, x.ndim)
    if prepend is not None or append is not None:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        pieces = arrays_of("diff", [one for one in (prepend, x, append) if one is not None])
        x = _join("diff", [one if one.ndim else broadcast_to(one, edge) for one in pieces], axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x
