"""The Array API standard's linear algebra extension, and `norm`.

Products, diagonals and norms stay lazy and on the device. Whatever needs a decomposition evaluates
at once and is done by NumPy, through the host for a GPU array. If cuSOLVER is installed, solutions,
inverses, determinants and Cholesky factors stay on the GPU. See `factorisations`.
"""

from __future__ import annotations

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import Axes, require_number, shown
from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.gradients import detached, map_stored
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.axes import axes_of, kept
from tracejit._ops.nd.strided import broadcast_shapes, coordinate
from tracejit.ir.dtypes import INT64
from tracejit.numpy import contractions, factorisations
from tracejit.numpy.contractions import matmul, tensordot, vecdot
from tracejit.numpy.core import Array, asarray, converted, copied, integer, make
from tracejit.numpy.elementwise import where
from tracejit.numpy.promotion import DEFAULTS, PARTS, promote
from tracejit.numpy.reductions import inexact, root_of_squares, squared_magnitude
from tracejit.numpy.spelling import accept_numpys_calls, mirror, missing
from tracejit.numpy.views import arrays_of, matrix_transpose

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _matrices(
    operation: str, x: ArrayLike, square: bool = False, error: type[Exception] = LinAlgError
) -> Array:
    """`x` as an array, which must be a matrix or a stack of them."""
    x = asarray(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise error(
            f"{operation}(): the shape is {x.shape}. Pass a {'square ' * square}matrix, or a stack "
            "of them."
        )
    return x


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower triangular `L` with `x = L @ conj(L).mT`, or with `upper`, that second factor."""
    x = _matrices("cholesky", x, square=True)
    factor = factorisations.cholesky(x.mT if upper else x)
    return factor.mT if upper else factor


def det(x: ArrayLike, /) -> Array:
    """The determinant."""
    return factorisations.det(_matrices("det", x, square=True))


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude."""
    x = _matrices("slogdet", x, square=True)
    return SlogdetResult(*factorisations.slogdet(x))


def _hermitian(operation: str, x: ArrayLike, triangle: str) -> tuple[Array, bool]:
    """`x` as square matrices, and whether `UPLO` names their upper triangle."""
    if triangle not in ("L", "U", "l", "u"):
        raise ValueError(f"{operation}(): UPLO is {shown(triangle)}. Use 'L' or 'U'.")
    return _matrices(operation, x, square=True), triangle in "Uu"


def eigh(x: ArrayLike, /, UPLO: str = "L") -> EighResult:
    """A Hermitian matrix's rising eigenvalues, and its eigenvectors as columns."""
    return EighResult(*factorisations.eigh(*_hermitian("eigh", x, UPLO)))


def eigvalsh(x: ArrayLike, /, UPLO: str = "L") -> Array:
    """A Hermitian matrix's rising eigenvalues. Only its lower or upper triangle is read."""
    return factorisations.eigvalsh(*_hermitian("eigvalsh", x, UPLO))


def inv(x: ArrayLike, /) -> Array:
    """The inverse."""
    return factorisations.inv("inv", _matrices("inv", x, square=True))


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The `y` with `x1 @ y == x2`. The second is one vector, or a stack of matrices."""
    a, b = arrays_of("solve", (x1, x2))
    a, columns = _matrices("solve", a, square=True), b[:, None] if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != a.shape[-1]:
        raise SizeError(
            f"solve(): the shapes {a.shape} and {b.shape} do not fit. The second needs "
            f"{a.shape[-1]} rows."
        )
    broadcast_shapes("solve", a.shape[:-2], columns.shape[:-2])
    columns = columns[(None,) * (a.ndim - columns.ndim)]  # Or NumPy 1 may take them for vectors.
    result = factorisations.solve(a, columns)
    return result[..., 0] if b.ndim == 1 else result


def qr(x: ArrayLike, /, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q` and an upper triangular `R`. The mode 'r' gives `R` alone."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr(): mode is {shown(mode)}. Use 'reduced', 'complete' or 'r'.")
    results = factorisations.qr(_matrices("qr", x), mode)
    return results[0] if mode == "r" else QRResult(*results)


def _singular_values(operation: str, x: ArrayLike) -> Array:
    return factorisations.singular_values(operation, _matrices(operation, x))


def svd(x: ArrayLike, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition, or without `compute_uv`, the values alone."""
    if not compute_uv:
        return _singular_values("svd", x)
    x = _matrices("svd", x)
    return SVDResult(*factorisations.svd(x, full_matrices))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, from the largest."""
    return _singular_values("svdvals", x)


def _rounding(x: Array) -> float:
    """How large a singular value of zero may come out, relative to the largest."""
    return max(x.shape[-2:]) * float(np.finfo(inexact(x.dtype)).eps)


def _tolerance(operation: str, x: Array, rtol: ArrayLike | None) -> Array:
    """`rtol` or its default, as a real array that broadcasts against the stack of matrices `x`."""
    rtol = arrays_of(operation, (x, _rounding(x) if rtol is None else rtol))[1]
    broadcast_shapes(operation, x.shape[:-2], rtol.shape)
    return converted(rtol, PARTS[promote(inexact(x.dtype), np.dtype("float32"))].numpy)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    x = _matrices("pinv", x)
    x = converted(x, inexact(x.dtype))
    return factorisations.pinv(x, _tolerance("pinv", x, rtol), 16 * _rounding(x))


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """How many singular values are above `rtol` times the largest."""
    x = asarray(x)
    if x.ndim < 2:
        return converted(x.any(), DEFAULTS[int])
    values = _singular_values("matrix_rank", x)
    return (values > values[..., :1] * _tolerance("matrix_rank", x, rtol)[..., None]).sum(-1)


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """The product of `n` copies of a matrix, or of `-n` copies of its inverse."""
    x, n = _matrices("matrix_power", x, square=True), integer("matrix_power", "n", n)
    if n == 0:
        row, column = (make(coordinate(x._family[INT64], x.shape, x.ndim - k)) for k in (2, 1))
        return converted(row == column, x.dtype)
    if n < 0:
        x, n = factorisations.inv("matrix_power", x), -n
    result = copied(x)
    for bit in f"{n:b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A view of a diagonal of the last two axes."""
    return contractions.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """The sum of a diagonal of the last two axes."""
    return contractions.trace(x, offset, -2, -1, dtype)


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """Cross products of vectors of 3 elements."""
    return contractions.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of every product of an element of each of two vectors."""
    a, b = arrays_of("outer", (x1, x2))
    if (a.ndim, b.ndim) != (1, 1):
        raise SizeError(f"outer(): the shapes are {a.shape} and {b.shape}. Pass two vectors.")
    return contractions.outer(a, b)


def _widened(x: Array) -> Array:
    return converted(x, promote(inexact(x.dtype), np.dtype("float32")))


def _finished(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A norm of `x` over `axes`, in the real dtype of `x`, and with `keepdims` applied."""
    result = converted(result, PARTS[inexact(x.dtype)].numpy)
    return result.reshape(kept(x.shape, axes)) if keepdims else result


def _power_norm(sizes: Array, axes: tuple[int, ...], order: float) -> Array:
    """`sum(sizes ** order) ** (1 / order)` over `axes`.

    Tracked values are rescaled, since the slope is in range even where their powers are not.
    """
    powers = sizes**order
    if not is_tracked(sizes) or not sizes.size:
        return powers.sum(axes) ** (1 / order)
    fixed, total = map_stored(detached, sizes), powers.sum(axes, keepdims=True)
    leader = fixed.max(axes, keepdims=True) if order > 0 else fixed.min(axes, keepdims=True)
    bound = float(np.finfo(sizes.dtype).max) ** 0.5
    is_far = ((total > bound) | (total < 1 / bound)) & (leader > 0) & (leader < inf)
    unit = where(is_far, leader, 1) ** 0.5  # Its square may have no reciprocal.
    root = ((sizes / unit / unit) ** order).sum(axes) ** (1 / order)
    return root * unit.reshape(root.shape) * unit.reshape(root.shape)


def _vector_norm(
    operation: str, x: Array, axes: tuple[int, ...], order: float | str | None
) -> Array:
    if isinstance(order, str) or order is None:
        raise ValueError(f"{operation}(): ord is {shown(order)}. For vectors, use a number or inf.")
    if order == 2:
        return root_of_squares(
            x, lambda y, keeps: squared_magnitude(y).sum(axes, keepdims=keeps), False
        )
    if order == 0:
        return (x != 0).sum(axes)
    if order == 1 or (order == inf and not prod([x.shape[axis] for axis in axes])):
        return abs(x).sum(axes)
    if order in (inf, -inf):
        return abs(x).max(axes) if order > 0 else abs(x).min(axes)
    return _power_norm(abs(x), axes, require_number(operation, "ord", order))


def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Array:
    """The `ord`-norm over some axes, or all. For 0, it counts the elements that are not zero."""
    x = asarray(x)
    axes = axes_of("vector_norm", axis, x.ndim)
    return _finished(_vector_norm("vector_norm", _widened(x), axes, ord), x, axes, keepdims)


def _matrix_norm(operation: str, x: Array, order: Any) -> Array:
    if order in ("fro", "f", None):
        return _vector_norm(operation, x, (-2, -1), 2)
    if order in (2, -2, "nuc"):
        values = _singular_values(operation, x)
    elif order in (1, -1, inf, -inf):
        values = abs(x).sum(-2 if abs(order) == 1 else -1)
    else:
        raise ValueError(
            f"{operation}(): ord is {shown(order)}. For matrices, use 'fro', 'nuc', or 1, 2 or inf "
            "with either sign."
        )
    return _vector_norm(operation, values, (-1,), 1 if order == "nuc" else order * inf)


def matrix_norm(
    x: ArrayLike, /, *, keepdims: bool = False, ord: float | str | None = "fro"
) -> Array:
    """A norm over the last two axes. Those for 2, -2 and 'nuc' need the singular values."""
    x = _matrices("matrix_norm", x, error=SizeError)
    result = _matrix_norm("matrix_norm", _widened(x), ord)
    return _finished(result, x, (x.ndim - 2, x.ndim - 1), keepdims)


def norm(
    x: ArrayLike, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Array:
    """`vector_norm` over one axis, or `matrix_norm` over two. By default, the 2-norm of all."""
    x = asarray(x)
    axes = axes_of("norm", axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        result = _vector_norm("norm", _widened(x), axes, 2 if ord is None else ord)
    elif len(axes) == 2:
        others = [one for one in range(x.ndim) if one not in axes]
        result = _matrix_norm("norm", _widened(x).transpose([*others, *axes]), ord)
    else:
        raise ValueError(f"norm(): the axes are {axes}. Name one or two, or use vector_norm().")
    return _finished(result, x, axes, keepdims)


accept_numpys_calls(globals(), np.linalg)
__all__ += missing(np.linalg, __all__)
__getattr__ = mirror(__name__, np.linalg)
