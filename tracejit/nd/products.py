"""What a matrix product multiplies, and how the products are added up."""

from __future__ import annotations

from math import prod

from tracejit.arrays.errors import SizeError
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from tracejit.nd import folds
from tracejit.nd.strided import Strided, broadcast_shapes

# From this many multiplications in each product of two matrices, NumPy's BLAS is faster.
_LEAST_DENSE = 2**11


class MatrixProduct:
    """`a @ b` is the sum along `axis` of `rows * columns`, which are views of the two."""

    def __init__(self, a: Strided, b: Strided) -> None:
        if not a.shape or not b.shape or a.shape[-1] != b.shape[max(len(b.shape) - 2, 0)]:
            raise SizeError(
                f"matmul(): the shapes {a.shape} and {b.shape} do not fit. The first's last extent "
                "must be the second's last but one."
            )
        self._length, self._of_matrices = a.shape[-1], min(len(a.shape), len(b.shape)) > 1
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        self.shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
        self.axis = len(self.shape) - (len(b.shape) > 1)
        self.rows = a if len(b.shape) == 1 else a.reshaped((*a.shape, 1))
        self.columns = b.reshaped((*b.shape[:-2], 1, *b.shape[-2:])) if self._of_matrices else b

    @property
    def has_vector(self) -> bool:
        """If so, it is a sum like any other."""
        return not self._of_matrices or 1 in self.shape[-2:] or not prod(self.shape) * self._length

    def suits_blas(self, dtype: DType) -> bool:
        """Whether NumPy is the faster, for elements or complex parts of that type."""
        return (
            self._of_matrices
            and not self.rows.base._family.device.gpu
            and dtype in (FLOAT32, FLOAT64)
            and prod(self.shape[-2:]) * self._length >= _LEAST_DENSE
            and min(self.shape[-2:]) > 1
        )

    def sum(self, products: Strided) -> Strided:
        op = ops.OR if products.base._dtype is BOOL else ops.ADD
        if self.has_vector:
            return folds.reduce(products, op, [self.axis])
        flat = folds.reduce_axis(products.flat(), op, self._length, self.shape[-1], one_pass=True)
        return Strided(flat, self.shape)
