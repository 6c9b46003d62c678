"""Fourier transforms and factorisations that stay on the GPU, by cuFFT and cuSOLVER.

A library only sees contiguous stacks. Whatever else NumPy's functions do, such as cutting, padding,
transposing and scaling, is traced here and fuses with its neighbours. No result has a derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from tracejit._ops.flat import reads, tracking
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.nd import cublas
from tracejit._ops.nd.strided import Strided, broadcast_shapes
from tracejit.ir.dtypes import INT32, INT64
from tracejit.ir.graph import BUFFER, Shape
from tracejit.numpy.contractions import diagonal
from tracejit.numpy.core import Array, as_reals, converted, copied, from_flat, from_pairs, make
from tracejit.numpy.creation import arange, eye, tril
from tracejit.numpy.elementwise import FUNCTIONS, where
from tracejit.numpy.promotion import DEFAULTS, PARTS, Dtype, promote
from tracejit.numpy.rearranging import pad, resized
from tracejit.numpy.reductions import inexact
from tracejit.numpy.views import broadcast_to, moveaxis
from tracejit.runtime.context import NOTHING, JitFlag
from tracejit.runtime.cuda.routines import (
    MOST_ELEMENTS,
    PIVOT_ROW,
    STATUS_ROW,
    Fourier,
    Solver,
    Transform,
    column_length,
)
from tracejit.runtime.evaluate import evaluate
from tracejit.runtime.recorder import is_recording
from tracejit.runtime.settings import flag

FROM_REALS, TO_REALS = ("rfft", "ihfft"), ("irfft", "hfft")
_INVERSES = ("ifft", "irfft", "ihfft")
_MOST_AXES = 3  # That cuFFT transforms at once.


class Pass(NamedTuple):
    """A Fourier transform along one axis."""

    name: str  # Of NumPy's function, such as "rfft".
    length: int  # Of the signal.
    axis: int


def _call(name: str, shape: Shape, dtype: Dtype, run: Callable[..., None], *arrays: Array) -> Array:
    """`nd.card.call` on contiguous copies of arrays that may be complex."""
    operands = [as_reals(x).copy() for x in arrays]
    if dtype.kind != "c":
        return make(cublas.call(name, shape, run, *operands))
    return from_pairs(cublas.call(name, (*shape, 2), run, *operands).base, shape)


def can_transform(x: Array) -> bool:
    """Whether cuFFT can transform `x` on its device."""
    return Fourier.on(x._family.device) is not None and x.size > 0


@tracking.in_grad_mode(NOTHING)
def transform(x: Array, passes: Sequence[Pass], norm: str | None, dtype: Dtype) -> Array:
    """Applies the passes to `x` in turn, and scales by `norm`. `dtype` is the complex type used."""
    groups: list[list[Pass]] = []
    for name, length, axis in passes:
        axes = [one.axis for one in groups[-1]] if groups else []
        # Over several axes, cuFFT needs a symmetry of the spectrum that NumPy does not.
        if len(axes) in (0, _MOST_AXES) or axis in axes or name in TO_REALS:
            groups.append([])
        groups[-1].append(Pass(name, int(length), axis))
    for group in groups:
        x = _transformed(x, group, dtype)
    points = prod([int(one.length) for one in passes])
    is_divided = (passes[0].name in _INVERSES) != (norm == "forward")
    scale = points**-0.5 if norm == "ortho" else 1 / points if is_divided else 1
    flat = as_reals(x).flat()
    flat = flat if scale == 1 else flat * scale
    return from_flat(flat, x.shape, x.dtype.kind == "c")


def _transformed(x: Array, group: list[Pass], dtype: Dtype) -> Array:
    """Applies a group of passes in one call of cuFFT, unscaled. Only the first can be real."""
    name, length, first = group[0]
    for _, extent, axis in group:
        x = resized(x, axis, extent // 2 + 1 if name in TO_REALS else extent)
    if length == 1 and name in TO_REALS:
        return x.real
    is_real = name in FROM_REALS + TO_REALS and length > 1
    # A signal of one point is its own spectrum.
    lengths = {axis: n for _, n, axis in sorted(group, key=lambda one: one.axis) if n > 1}
    if is_real:
        lengths[first] = lengths.pop(first)
    if not is_real or name in TO_REALS:
        x = converted(x, dtype)
    if not lengths:
        return x
    axes, ends = tuple(lengths), tuple(range(-len(lengths), 0))
    x, extent, result_type = moveaxis(x, axes, ends), lengths[axes[-1]], dtype
    if name in TO_REALS:  # NumPy ignores the imaginary parts that a real signal cannot have.
        index = arange(x.shape[-1], device=x.device)
        x = where((index == 0) | (2 * index == length), x.real, x.conj() if name == "hfft" else x)
        result_type = PARTS[dtype].numpy
    elif is_real:
        extent = length // 2 + 1
    is_inverse = name in TO_REALS if is_real else name in _INVERSES
    fourier = Fourier.on(x._family.device)
    assert fourier is not None
    work = partial(fourier.transform, Transform(tuple(lengths.values()), is_inverse, is_real))
    y = _call(name, (*x.shape[:-1], extent), result_type, fourier.routine(work, dtype), x)
    return moveaxis(y.conj() if name == "ihfft" else y, ends, axes)


def can_factorise(*arrays: Array) -> bool:
    """Whether cuSOLVER can take these operands, of which the first is the matrix to factorise."""
    n = arrays[0].shape[-1]
    return (
        Solver.on(arrays[0]._family.device) is not None
        and all(x.size and x.dtype != np.float16 for x in arrays)
        and n * column_length(n) <= MOST_ELEMENTS
    )


def _solver(x: Array) -> Solver:
    solver = Solver.on(x._family.device)
    assert solver is not None
    return solver


def _factorised(operation: str, work: Callable[..., None], a: Array) -> Array:
    """Runs a factorisation of the `Solver`, and gives the factors transposed.

    Each row is a column of the factors, followed by spare elements for the status and the pivots.
    """
    n = int(a.shape[-1])
    columns = pad(a.mT, [(0, 0)] * (a.ndim - 1) + [(0, column_length(n) - n)])
    run = _solver(a).routine(partial(work, n), a.dtype)
    return _call(operation, columns.shape, a.dtype, run, columns)


def _spare_ints(factors: Array, row: int) -> Array:
    """The integer that cuSOLVER left in spare element number `row` of each column."""
    reals = factors[..., factors.shape[-2] + row].real
    cls = factors._family[INT32 if reals.dtype == np.float32 else INT64]
    return make(Strided(reinterpret_array(cls, reals._view.flat()), reals.shape))


def _checked(operation: str, result: Array, factors: Array, problem: str, advice: str) -> Array:
    """`result`, guarded so that a matrix that could not be factorised raises `LinAlgError`.

    Where synchronisation is allowed, the check is made now. Otherwise a kernel reports the failure
    as it would a bad index, or leaves NaN if indices are not checked.
    """
    has_failed = _spare_ints(factors, STATUS_ROW)[..., 0] != 0
    if not is_recording() and not flag(JitFlag.ForbidSynchronization):
        node = factors._view.base._node
        evaluate(factors._family.device, [node])
        if node.op is BUFFER:  # Under `vmap` it has no values.
            if has_failed.any():
                raise np.linalg.LinAlgError(f"{operation}(): {problem}. {advice}")
            return copied(result)
    is_bad = has_failed._view.flat()
    is_good = reads.required(operation, ~is_bad, is_bad, problem, advice, 0, np.linalg.LinAlgError)
    return where(make(Strided(is_good, (*has_failed.shape, 1, 1))), copied(result), np.nan)


@tracking.in_grad_mode(NOTHING)
def solve(operation: str, a: Array, b: Array | None, advice: str) -> Array:
    """The `x` with `a @ x == b`. With no `b`, the inverse."""
    b = eye(a.shape[-1], dtype=inexact(a.dtype), device=a.device) if b is None else b
    dtype, (n, k) = promote(inexact(a.dtype), inexact(b.dtype)), map(int, b.shape[-2:])
    batch = broadcast_shapes(operation, a.shape[:-2], b.shape[:-2])
    a, b, solver = converted(a, dtype), converted(b, dtype), _solver(a)
    if a.size == n * n:  # It is factorised once, and takes all the columns together.
        columns = k * int(prod(batch))
    else:
        a, columns = broadcast_to(a, (*batch, n, n)), k
    factors = _factorised(operation, solver.lu, a)
    run = solver.routine(partial(solver.solve, n, columns), dtype)
    x = _call(operation, (*batch, k, n), dtype, run, factors, broadcast_to(b.mT, (*batch, k, n)))
    return _checked(operation, x.mT, factors, "Singular matrix", advice)


@tracking.in_grad_mode(NOTHING)
def cholesky(a: Array, advice: str) -> Array:
    """The lower factor. Only the lower triangle of `a` and its diagonal's real part are read."""
    a, n = converted(a, inexact(a.dtype)), a.shape[-1]
    if a.dtype.kind == "c":
        a = where(eye(n, dtype=bool, device=a.device), a.real, a)
    factors = _factorised("cholesky", _solver(a).cholesky, a)
    problem = "Matrix is not positive definite"
    return _checked("cholesky", tril(factors[..., :n].mT), factors, problem, advice)


def _sign_and_logarithm(operation: str, a: Array) -> tuple[Array, Array]:
    """The sign of the determinant and the logarithm of its magnitude, in double precision."""
    factors = _factorised(operation, _solver(a).lu, converted(a, inexact(a.dtype)))
    n, is_singular = a.shape[-1], _spare_ints(factors, STATUS_ROW)[..., 0] != 0
    pivots = diagonal(factors[..., :n], 0, -2, -1)
    pivots = converted(pivots, promote(pivots.dtype, DEFAULTS[float]))
    is_exchanged = _spare_ints(factors, PIVOT_ROW) != arange(1, n + 1, device=a.device)
    signs = FUNCTIONS["sign"](where(is_exchanged, -pivots, pivots))
    logarithm = FUNCTIONS["log"](abs(pivots)).sum(-1)
    return where(is_singular, 0, signs.prod(-1)), where(is_singular, -np.inf, logarithm)


@tracking.in_grad_mode(NOTHING)
def slogdet(a: Array) -> list[Array]:
    sign, logarithm = _sign_and_logarithm("slogdet", a)
    return [converted(sign, inexact(a.dtype)), converted(logarithm, PARTS[inexact(a.dtype)].numpy)]


@tracking.in_grad_mode(NOTHING)
def det(a: Array) -> Array:
    sign, logarithm = _sign_and_logarithm("det", a)
    return converted(sign * FUNCTIONS["exp"](logarithm), inexact(a.dtype))
