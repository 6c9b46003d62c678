"""Matrix products: fused as broadcast products and sums, in a GPU's tiles, or by BLAS.

`MatrixProduct` chooses among those. The derivatives are matrix products too, since tracing through
a product would miss BLAS, and in reverse would store a part of the result for every few terms of
each sum. Start at `multiply`.
"""

from __future__ import annotations

from math import prod

import numpy as np

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import record
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd import cublas, folds, host
from tracejit._ops.nd.strided import Frame, Strided, broadcast_shapes, with_derivative
from tracejit.compiler.terms import TILE_SIDE
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, HostArray
from tracejit.ir.function import INPUT
from tracejit.ir.graph import Shape
from tracejit.runtime.context import NOTHING
from tracejit.runtime.cuda.routines import Blas

# A product is fused if one factor has at most so many elements, and its sums so many terms.
_SMALL_FACTOR, _SHORT_SUM = 2**14, 512
_LEAST_ROWS = 48  # Along some axis, for a loop nest.
_LEAST_DENSE = 2**11  # Without one, BLAS is faster from so many multiplications for two matrices.
_LEAST_SIDE = 1024  # Of a matrix that BLAS multiplies by a vector.
_LEAST_TILED, _ENOUGH_TASKS = 16, 512  # On a GPU: along each axis, and to fill any card.
# cuBLAS gets products of so many multiplications in all. A small one must have sides this long.
_LEAST_CARD_WORK, _LEAST_CARD_SIDE = 2**20, 64
_BLAS_TYPES = (FLOAT32, FLOAT64)


class MatrixProduct:
    """`a @ b` is the sum along `axis` of `rows * columns`, which are views of the two."""

    def __init__(self, a: Strided, b: Strided) -> None:
        if not a.shape or not b.shape or a.shape[-1] != b.shape[max(len(b.shape) - 2, 0)]:
            raise SizeError(
                f"matmul(): the shapes {a.shape} and {b.shape} do not fit. The first's last extent "
                "must be the second's last but one."
            )
        self._length, self._of_matrices = a.shape[-1], min(len(a.shape), len(b.shape)) > 1
        self._operands = a, b
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        self.shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
        self.axis = len(self.shape) - (len(b.shape) > 1)
        self.rows = a if len(b.shape) == 1 else a.reshaped((*a.shape, 1))
        self.columns = b.reshaped((*b.shape[:-2], 1, *b.shape[-2:])) if self._of_matrices else b

    @property
    def has_vector(self) -> bool:
        """Whether a factor is a vector or is empty, so that the product is an ordinary sum."""
        return not self._of_matrices or 1 in self.shape[-2:] or not prod(self.shape) * self._length

    @property
    def needs_rule(self) -> bool:
        """Whether `multiply` must compute it, for the sake of its derivative."""
        a, b = self._operands
        return (a.is_tracked or b.is_tracked) and self._of_matrices and a.size * b.size > 0

    @property
    def _is_small(self) -> bool:
        return self._length <= _SHORT_SUM and min(self.shape[-2:]) * self._length <= _SMALL_FACTOR

    @property
    def _streams_matrix(self) -> bool:
        """Whether it is a vector and a large matrix in memory, with which nothing could fuse."""
        vector, matrix = sorted(self._operands, key=lambda x: len(x.shape))
        if (
            (len(vector.shape), len(matrix.shape)) != (1, 2)
            or vector.is_tracked
            or matrix.is_tracked
        ):
            return False
        is_stored = matrix.base._node.op in (g.BUFFER, INPUT) and 1 in matrix.strides
        return is_stored and min(matrix.strides) > 0 and min(matrix.shape) >= _LEAST_SIDE

    def suits_blas(self, dtype: DType, is_complex: bool = False) -> bool:
        """Whether NumPy or cuBLAS is the faster, for elements or complex parts of that type."""
        if dtype not in _BLAS_TYPES:
            return False
        if (device := self.rows.base._family.device).gpu:
            return self._suits_cublas(is_complex) and Blas.on(device) is not None
        if self.has_vector:
            return not is_complex and self._streams_matrix
        is_dense = prod(self.shape[-2:]) * self._length >= _LEAST_DENSE
        if is_complex:
            return is_dense
        has_rows = max(prod(self.shape[:-2]), *self.shape[-2:]) >= _LEAST_ROWS
        return not self._is_small or (is_dense and not has_rows)

    def _suits_cublas(self, is_complex: bool) -> bool:
        if self.has_vector or self._length == 1:
            return False
        if prod(self.shape) * self._length < _LEAST_CARD_WORK:
            return False
        if is_complex:
            return prod(self.shape[-2:]) * self._length >= _LEAST_DENSE
        return not self._is_small or min(*self.shape[-2:], self._length) >= _LEAST_CARD_SIDE

    def sum(self, products: Strided) -> Strided:
        """Adds up the elementwise products of `rows` and `columns`."""
        op = ops.OR if products.base._dtype is BOOL else ops.ADD
        if self.has_vector:
            return folds.reduce(products, op, [self.axis])
        flat = folds.reduce_axis(products.flat(), op, self._length, self.shape[-1], one_pass=True)
        return Strided(flat, self.shape)

    @property
    def _suits_tiles(self) -> bool:
        base = self.rows.base
        if not base._family.device.gpu or base._dtype.size < FLOAT32.size or self.has_vector:
            return False
        return min(*self.shape[-2:], self._length) >= _LEAST_TILED and not self._is_small

    def _tiled(self) -> Strided:
        """The product in a GPU's shared tiles. A long inner axis is split, if tasks are too few."""
        *batch, rows, columns = self.shape
        tasks = prod(batch) * -(-rows // TILE_SIDE) * -(-columns // TILE_SIDE)
        parts = max(min(_ENOUGH_TASKS // tasks, self._length // _SHORT_SUM), 1)
        factors = [x.broadcast_to((*batch, *x.shape[-2:])).flat()._node for x in self._operands]
        extents, size = g.Product(rows, self._length, columns, parts), prod(self.shape) * parts
        flat = record(type(self.rows.base), g.MATMUL, (size,), tuple(factors), extents)
        return Strided(folds.reduce_axis(flat, ops.ADD, parts, rows * columns), self.shape)

    def computed(self) -> Strided:
        """The product by the fastest method, without the derivative that `multiply` adds."""
        cls = type(self.rows.base)
        if self.suits_blas(cls._dtype):
            if cls._family.device.gpu:
                return cublas.product(*self._operands)
            return host.call("matmul", cls, self.shape, fill_with_product, *self._operands)
        if self._suits_tiles:
            return self._tiled()
        shape = broadcast_shapes("matmul", self.rows.shape, self.columns.shape)
        if (
            self.has_vector
            or self._length == 1
            or not (cls._dtype in _BLAS_TYPES and self._is_small)
        ):
            frame = Frame("matmul", [self.rows, self.columns])
            return self.sum(frame.result(frame.flat(self.rows) * frame.flat(self.columns)))
        factors = [x.broadcast_to(shape).flat()._node for x in (self.rows, self.columns)]
        fold = g.Fold(ops.ADD, self._length * self.shape[-1], width=self.shape[-1])
        return Strided(record(cls, g.DOT, (prod(self.shape),), tuple(factors), fold), self.shape)


def fill_with_product(out: HostArray, a: HostArray, b: HostArray) -> None:
    np.matmul(a, b, out=out)


def multiply(a: Strided, b: Strided) -> Strided:
    """`a @ b`, for one real type that sums can be made in."""
    product = MatrixProduct(a, b)
    if not product.needs_rule:
        return product.computed()
    with tracking.in_grad_mode(NOTHING):
        result = product.computed()
    return with_derivative([result], [a, b], _forward, _backward)[0]


def _forward(inputs: list[Strided], _: object, tangents: list[Strided | None]) -> list[Strided]:
    (a, b), (da, db) = inputs, tangents
    terms = [multiply(x, y) for x, y in ((da, b), (a, db)) if x and y]
    return [Strided(terms[0].flat() + terms[1].flat(), terms[0].shape)] if da and db else terms


def _backward(
    inputs: list[Strided], _: object, cotangents: list[Strided], wanted: list[bool]
) -> list[Strided | None]:
    (a, b), (seed,) = inputs, cotangents
    return [
        _summed_product(seed, _transposed(b), a.shape) if wanted[0] else None,
        _summed_product(_transposed(a), seed, b.shape) if wanted[1] else None,
    ]


def _transposed(x: Strided) -> Strided:
    return x.move_axis(len(x.shape) - 1, len(x.shape) - 2)


def _summed_product(a: Strided, b: Strided, shape: Shape) -> Strided:
    """`a @ b` added up to that shape. The leading axes that it lacks join the inner one."""
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    rank, own = len(batch), (1,) * (len(batch) + 2 - len(shape)) + shape
    lost = [axis for axis in range(rank) if own[axis] != batch[axis]]
    if lost:
        kept = [axis for axis in range(rank) if axis not in lost]
        outer, length = [batch[n] for n in kept], a.shape[-1] * prod([batch[n] for n in lost])
        a = a.broadcast_to(batch + a.shape[-2:]).permute([*kept, rank, *lost, rank + 1])
        b = b.broadcast_to(batch + b.shape[-2:]).permute([*kept, *lost, rank, rank + 1])
        a, b = a.reshaped((*outer, shape[-2], length)), b.reshaped((*outer, length, shape[-1]))
    return multiply(a, b).reshaped(shape)
