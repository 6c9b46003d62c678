"""Calls of NVIDIA's libraries, which read a GPU's arrays where they are."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from tracejit._ops.flat.base import record
from tracejit._ops.flat.gradients import detached
from tracejit._ops.nd.strided import Strided, broadcast_shapes
from tracejit.ir import graph as g
from tracejit.ir.function import INPUT
from tracejit.runtime.cuda.libraries import Dtype
from tracejit.runtime.cuda.routines import Blas, Matrices, Product, batch_axes

_MOST_CALLS = 16  # For one product. Beyond that, its factors are copied into one batch.


def call(name: str, shape: g.Shape, run: Callable[..., None], *operands: Strided) -> Strided:
    """A lazy array with no derivative, of the operands' type. `run` gets the spans of their bases.

    A frozen function is recorded again for other sizes.
    """
    shape = tuple(map(int, shape))
    sizes = (prod(shape), *[len(x.base) for x in operands])
    nodes = tuple([detached(x.base)._node for x in operands])
    routine = g.Routine(name, run, sizes, is_on_card=True)
    return Strided(record(type(operands[0].base), g.CALL, sizes[:1], nodes, routine), shape)


def product(a: Strided, b: Strided, is_complex: bool = False) -> Strided:
    """`a @ b` by cuBLAS, for matrices of one type. Complex ones have a last axis for the parts."""
    blas, parts = Blas.on(a.base._family.device), (2,) * is_complex
    assert blas is not None
    *first, rows, length = map(int, a.shape[: len(a.shape) - is_complex])
    *second, _, columns = map(int, b.shape[: len(b.shape) - is_complex])
    batch = broadcast_shapes("matmul", tuple(first), tuple(second))
    (a, left), (b, right) = (_readable(x, batch, is_complex) for x in (a, b))
    extents = sorted(axis[0] for axis in batch_axes(batch, left.strides, right.strides))
    if prod(extents[:-1]) > _MOST_CALLS:
        whole = (x.broadcast_to(batch + x.shape[-2 - is_complex :]).copy() for x in (a, b))
        (a, left), (b, right) = (_readable(x, batch, is_complex) for x in whole)
    part = a.base._dtype.numpy
    dtype: Dtype = np.result_type(part, np.complex64) if is_complex else part
    work = partial(blas.multiply, Product(batch, rows, columns, length, left, right))
    return call("matmul", (*batch, rows, columns, *parts), blas.routine(work, dtype), a, b)


def _readable(x: Strided, batch: g.Shape, is_complex: bool) -> tuple[Strided, Matrices]:
    """`x` and its layout for cuBLAS. A copy, if there is none or to spare computing the base."""
    node = x.base._node
    is_at_hand = node.op in (g.BUFFER, g.CALL, INPUT) or x.size >= node.shape[0]
    if not is_at_hand or (layout := _layout(x, batch, is_complex)) is None:
        layout = _layout(x := x.copy(), batch, is_complex)
    assert layout is not None
    return x, layout


def _layout(x: Strided, batch: g.Shape, is_complex: bool) -> Matrices | None:
    x, unit = x.broadcast_to(batch + x.shape[-2 - is_complex :]), 1 + is_complex
    numbers = [int(n) for n in (len(x.base), x.offset, *x.strides[: len(batch) + 2])]
    if any(n < 0 or n % unit for n in numbers) or (is_complex and x.strides[-1] != 1):
        return None
    size, offset, *strides, down, across = (n // unit for n in numbers)
    rows, columns = x.shape[len(batch) :][:2]
    if across == 1 and down >= columns:
        return Matrices(offset, tuple(strides), down, False, size)
    if down == 1 and across >= rows:
        return Matrices(offset, tuple(strides), across, True, size)
    return None
