"""Matrix products. Those with a vector are sums, and fuse like any other."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tracejit.arrays.errors import SizeError
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.nd import folds
from tracejit.nd.strided import Strided, broadcast_shapes
from tracejit.numpy.core import (
    Array,
    as_type,
    common_type,
    converted,
    each_part,
    from_pairs,
    gathered,
    make,
    parts,
    to_numpy,
)
from tracejit.numpy.dtypes import Dtype
from tracejit.numpy.elementwise import FUNCTIONS
from tracejit.numpy.formulas import COMPLEX, Complex
from tracejit.numpy.hosted import written
from tracejit.numpy.reductions import sum

# From this many multiplications in each product of two matrices, NumPy's BLAS is faster.
_LEAST_DENSE = 2**11


def matmul(x1: Any, x2: Any, /) -> Any:
    """The matrix product. Leading axes broadcast, and a vector is a row or a column as needed."""
    if isinstance(x1, Array) and isinstance(x2, Array) and (found := _dot(x1, x2)) is not None:
        return found
    items, family = gathered("matmul", (x1, x2))
    dtype = common_type(items)
    a, b = (as_type("matmul", x, common_type([x]), family) for x in items)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise SizeError(
            f"matmul(): the shapes {a.shape} and {b.shape} do not fit. The first's last extent "
            "must be the second's last but one."
        )
    if b.ndim == 1:
        return sum_of_products(a, b, -1, dtype)
    if a.ndim == 1:
        return sum_of_products(a[:, None], b, -2, dtype)
    shape = (*broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    length = a.shape[-1]
    is_dense = prod(shape[-2:]) * length >= _LEAST_DENSE and min(shape[-2:]) > 1
    if is_dense and not family.device.gpu and dtype.kind in "fc" and dtype.itemsize > 2:
        return _by_numpy(converted(a, dtype), converted(b, dtype), shape)
    rows, columns = a[..., None], b[..., None, :, :]
    if shape[-1] == 1 or not prod(shape) * length:
        return sum_of_products(rows, columns, -2, dtype)
    op = ops.OR if dtype.kind == "b" else ops.ADD

    def fold(part: Strided) -> Strided:
        return Strided(folds.reduce_axis(part.flat(), op, length, shape[-1], one_pass=True), shape)

    return converted(each_part(fold, _products(rows, columns, dtype)), dtype)


def _dot(a: Array, b: Array) -> Any:
    """The usual case, quickly: two vectors, whose parts have one type that sums can be made in."""
    cls, shape = type(a._view.base), a._view.shape
    if len(shape) != 1 or b._view.shape != shape or type(b._view.base) is not cls:
        return None
    if cls._dtype not in (FLOAT32, FLOAT64):
        return None
    x, y = ([part.flat() for part in parts(vector)] for vector in (a, b))
    if len(x) == len(y) == 2:
        terms = list(COMPLEX["multiply"](Complex(*x), Complex(*y)))
    else:
        terms = [left * right for left in x for right in y]
    sums = folds.sum_together(*terms)
    return from_pairs(sums, ()) if len(terms) == 2 else make(Strided(sums, ()))


def _products(a: Any, b: Any, dtype: Dtype) -> Any:
    return FUNCTIONS["multiply"](a, b, dtype=np.float32 if dtype == np.float16 else None)


def sum_of_products(a: Any, b: Any, axis: Any, dtype: Dtype) -> Any:
    products = _products(a, b, dtype)
    return converted(sum(products, axis, products.dtype), dtype)


def _by_numpy(a: Any, b: Any, shape: tuple[int, ...]) -> Any:
    operands = to_numpy(a), to_numpy(b)
    with np.errstate(all="ignore"):
        return written(shape, a.dtype, a._family, lambda out: np.matmul(*operands, out=out))
