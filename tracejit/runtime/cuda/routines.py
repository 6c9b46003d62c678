"""Products, Fourier transforms and factorisations on the card, by NVIDIA's `libraries`.

A routine takes an element type, the span of its result and those of its operands. It counts its
matrices or signals from their sizes, since `vmap` makes more of them. Kernels of ours arrange the
operands and the results: see `_ops/nd/cublas.py` and `numpy/card.py`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cached_property, partial
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np

from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.cuda.libraries import Dtype, Library, sample, trial, upload
from tracejit.runtime.device import Buffer, Span

_PLAIN, _LOWER = 0, 0  # CUBLAS_OP_N, which is 1 when transposed, and CUBLAS_FILL_MODE_LOWER.
# cufftType, by the element types of the input and the output.
_TRANSFORM_TYPES = {"FF": 0x29, "fF": 0x2A, "Ff": 0x2C, "DD": 0x69, "dD": 0x6A, "Dd": 0x6C}
_MOST_PLANS = 32
_INT = 4  # Bytes.
_MOST_BATCHED = 2**15  # Matrices in one call. Their addresses are then uploaded with no wait.
_LARGEST_BATCHED = 512  # Rows. A larger matrix fills the card by itself.
MOST_ELEMENTS = 2**31 - 1  # Of a matrix for cuSOLVER, which counts them in an int.
# A matrix to be factorised is stored by columns, each of which ends in some spare elements. Those
# start as zeros, and get an int in their first four bytes. Only the first column has a status.
STATUS_ROW, PIVOT_ROW = 0, 1


def column_length(rows: int) -> int:
    """With the spare elements. Long columns are aligned for wide loads."""
    return rows + 2 if rows < 32 else (rows + 5) // 4 * 4


class Matrices(NamedTuple):
    """Where a stack of matrices is in its buffer, in elements."""

    offset: int
    strides: Shape  # Along the axes of the batch.
    leading: int  # From one row to the next, or from column to column if it is transposed.
    is_transposed: bool
    buffer_size: int  # For one example of `vmap`.


class Product(NamedTuple):
    """Its result is contiguous, and has the shape `(*batch, rows, columns)`."""

    batch: Shape
    rows: int
    columns: int
    length: int  # Of each sum.
    a: Matrices
    b: Matrices


def batch_axes(shape: Shape, a: Shape, b: Shape) -> list[tuple[int, ...]]:
    """The fewest axes, from the innermost, that visit a batch with these two sets of strides.

    Each is an extent, and the strides of the two factors and of the result, the last in matrices.
    """
    axes: list[tuple[int, ...]] = []
    for place in reversed(range(len(shape))):
        extent, strides = shape[place], (a[place], b[place], prod(shape[place + 1 :]))
        if axes and strides == tuple([axes[-1][0] * x for x in axes[-1][1:]]):
            axes[-1] = (axes[-1][0] * extent, *axes[-1][1:])
        elif extent > 1:
            axes.append((extent, *strides))
    return axes


class Blas(Library):
    title, out_of_memory = "cuBLAS", 3
    signatures: ClassVar = {
        "cublasCreate_v2": "p",
        "cublasSetStream_v2": "pp",
        "cublasScopy_v2_64": "plplpl",
        "cublas{}gemmStridedBatched_64": "piilllppllpllpplll",
        "cublas{}getrfBatched": "pipippi",
        "cublas{}getrsBatched": "piiipippipi",
    }

    @cached_property
    def handle(self) -> int | None:
        """Its default math mode keeps all of float32's precision."""
        return self.new_handle("cublasCreate_v2", "cublasSetStream_v2")

    def multiply(self, product: Product, dtype: Dtype, result: Span, a: Span, b: Span) -> None:
        """cuBLAS reads by columns, so it sees every matrix transposed, and multiplies b by a."""
        batch, rows, columns, length, left, right = product
        item, each = dtype.itemsize, rows * columns
        strides = [
            (x.buffer_size * (span.size > x.buffer_size * item), *x.strides)
            for x, span in ((left, a), (right, b))
        ]
        axes = batch_axes((result.size // (item * each * prod(batch)), *batch), *strides)
        if axes and axes[0][1:3] == (rows * left.leading, 0) and not left.is_transposed:
            rows *= axes.pop(0)[0]  # These matrices are the rows of a taller one.
        *looped, (count, step_a, step_b, step) = sorted(axes) or [(1, 0, 0, 0)]
        one, zero = np.ones(1, dtype), np.zeros(1, dtype)
        for index in np.ndindex(*[axis[0] for axis in looped]):
            at_a, at_b, at = (
                sum(i * axis[k] for i, axis in zip(index, looped, strict=True)) for k in (1, 2, 3)
            )
            self.call(
                "cublas{}gemmStridedBatched_64",
                *(self.handle, right.is_transposed, left.is_transposed, columns, rows, length),
                one.ctypes.data,
                *(b.address + (right.offset + at_b) * item, right.leading, step_b),
                *(a.address + (left.offset + at_a) * item, left.leading, step_a),
                zero.ctypes.data,
                *(result.address + at * each * item, columns, step * each or rows * columns, count),
                dtype=dtype,
            )

    def copy_ints(self, count: int, source: int, step: int, target: int, target_step: int) -> None:
        """The steps are in bytes."""
        steps = step // _INT, target_step // _INT
        self.call("cublasScopy_v2_64", self.handle, count, source, steps[0], target, steps[1])

    def verify(self, dtype: Dtype) -> None:
        a, b = sample(dtype, 2, 96, 64), sample(dtype, 80, 64)
        left, right = Matrices(0, (a[0].size,), 64, False, a.size), Matrices(0, (0,), 64, True, 0)
        product = Product((2,), 96, 80, 64, left, right._replace(buffer_size=b.size))
        expected = a @ b.T
        found = trial(partial(self.multiply, product), dtype, expected, a, b)
        self.require_close("product", found, expected)


class Transform(NamedTuple):
    """An unscaled transform of contiguous signals. The spectrum of a real one is halved."""

    lengths: Shape  # Up to three, of which the last is halved. A real inverse has only one.
    is_inverse: bool
    is_real: bool


class Fourier(Library):
    title, out_of_memory = "cuFFT", 2
    signatures: ClassVar = {
        "cufftCreate": "p",
        "cufftSetAutoAllocation": "ii",
        "cufftMakePlanMany64": "iippllpllilp",
        "cufftSetStream": "ip",
        "cufftSetWorkArea": "ip",
        "cufftXtExec": "ippi",
        "cufftDestroy": "i",
    }

    def __init__(self, binary: ctypes.CDLL) -> None:
        super().__init__(binary)
        # Each one's handle and the size of its work area, from the least recently used.
        self._plans: dict[tuple[Shape, int, int], tuple[int, int]] = {}

    def transform(self, what: Transform, dtype: Dtype, result: Span, source: Span) -> None:
        """`dtype` is complex. The input of a real inverse must be the spectrum of a real signal."""
        types, signals = dtype.char * 2, source
        if what.is_real and what.is_inverse:  # cuFFT overwrites such an input.
            types, signals, scratch = dtype.char + dtype.char.lower(), result, _copied(source)
            source = Span(scratch.address, source.size)
        elif what.is_real:
            types = dtype.char.lower() + dtype.char
        count = signals.size * (1 + what.is_real) // (dtype.itemsize * prod(what.lengths))
        key = what.lengths, _TRANSFORM_TYPES[types], count
        plan, size = self._plans.pop(key) if key in self._plans else self._new_plan(*key)
        self._plans[key] = plan, size
        work_area = CUDA.allocate(size)
        self.call("cufftSetWorkArea", plan, work_area.address)
        self.call("cufftXtExec", plan, source.address, result.address, 1 if what.is_inverse else -1)

    def _new_plan(self, lengths: Shape, kind: int, count: int) -> tuple[int, int]:
        if len(self._plans) >= _MOST_PLANS:
            CUDA.wait()  # Queued transforms read their plans' tables.
            for key in list(self._plans)[: _MOST_PLANS // 2]:
                self.call("cufftDestroy", self._plans.pop(key)[0])
        plan, size = ctypes.c_int(), ctypes.c_size_t()
        self.call("cufftCreate", ctypes.byref(plan))
        try:
            self.call("cufftSetAutoAllocation", plan, 0)
            extents, contiguous = (ctypes.c_int64 * len(lengths))(*lengths), (None, 1, 0)
            layout = len(lengths), extents, *contiguous, *contiguous
            self.call("cufftMakePlanMany64", plan, *layout, kind, count, ctypes.byref(size))
            self.call("cufftSetStream", plan, int(CUDA.card.stream))
        except BaseException:
            self.call("cufftDestroy", plan)
            raise
        return plan.value, size.value

    def verify(self, dtype: Dtype) -> None:
        signals = sample(dtype, 2, 4, 8)
        halves = np.fft.rfft(signals.real).astype(dtype)
        for what, given, expected in (
            (Transform((4, 8), True, False), signals, np.fft.ifft2(signals) * 32),
            (Transform((4, 8), False, True), signals.real, np.fft.rfft2(signals.real)),
            (Transform((8,), True, True), halves, signals.real * 8),
        ):
            like = expected.astype(dtype) if expected.dtype.kind == "c" else expected
            found = trial(partial(self.transform, what), dtype, like, given)
            self.require_close("transform", found, expected)


class Solver(Library):
    """Many small matrices are taken in batches, and any others one by one."""

    title, out_of_memory = "cuSOLVER", 2
    signatures: ClassVar = {
        "cusolverDnCreate": "p",
        "cusolverDnSetStream": "pp",
        "cusolverDn{}getrf_bufferSize": "piipip",
        "cusolverDn{}getrf": "piipippp",
        "cusolverDn{}getrs": "piiipippip",
        "cusolverDn{}potrf_bufferSize": "piipip",
        "cusolverDn{}potrf": "piipipip",
        "cusolverDn{}potrfBatched": "piipipi",
    }

    @cached_property
    def _handle(self) -> int | None:
        return self.new_handle("cusolverDnCreate", "cusolverDnSetStream")

    @cached_property
    def _blas(self) -> Blas:
        blas = Blas.on(CUDA)
        assert blas is not None  # cuSOLVER cannot be loaded without it.
        return blas

    def _workspace(self, name: str, dtype: Dtype, *arguments: int) -> tuple[Buffer, int]:
        """With its length in elements."""
        length = ctypes.c_int()
        self.call(name, self._handle, *arguments, ctypes.byref(length), dtype=dtype)
        return CUDA.allocate(length.value * dtype.itemsize), length.value

    def lu(self, n: int, dtype: Dtype, result: Span, source: Span) -> None:
        """Factorises matrices of n rows with partial pivoting. Pivots count from 1."""
        stack, blas = _Stack(n, dtype, result), self._blas
        CUDA.memory.copy(result.address, source.address, source.size)
        statuses, pivots = (CUDA.allocate(stack.count * x * _INT) for x in (1, n))
        is_batched = _suits_batches(n, stack.count)
        for first, count in _pieces(stack.count, _MOST_BATCHED if is_batched else 1):
            outputs = pivots.address + first * n * _INT, statuses.address + first * _INT
            if is_batched:
                table = stack.addresses(first, count)
                arguments = blas.handle, n, table.address, stack.leading, *outputs, count
                blas.call("cublas{}getrfBatched", *arguments, dtype=dtype)
            else:
                matrix = n, n, stack.address(first), stack.leading
                work, _ = self._workspace("cusolverDn{}getrf_bufferSize", dtype, *matrix)
                rest = work.address, *outputs
                self.call("cusolverDn{}getrf", self._handle, *matrix, *rest, dtype=dtype)
        blas.copy_ints(stack.count, statuses.address, _INT, *stack.statuses)
        blas.copy_ints(stack.count * n, pivots.address, _INT, *stack.pivots)

    def solve(self, n: int, k: int, dtype: Dtype, result: Span, lu: Span, sides: Span) -> None:
        """Each matrix takes k contiguous columns. If there are fewer of either, they repeat."""
        stack, blas, column = _Stack(n, dtype, lu), self._blas, n * dtype.itemsize
        k = result.size // column if stack.count == 1 else k
        systems = result.size // (k * column)
        CUDA.memory.copy(result.address, sides.address, sides.size)
        _repeat(result, sides.size)
        pivots, status = CUDA.allocate(systems * n * _INT), CUDA.allocate(_INT)
        blas.copy_ints(stack.count * n, *stack.pivots, pivots.address, _INT)
        _repeat(Span(pivots.address, systems * n * _INT), stack.count * n * _INT)
        is_batched = _suits_batches(max(n, k), systems)
        for first, count in _pieces(systems, _MOST_BATCHED if is_batched else 1):
            own, start = pivots.address + first * n * _INT, result.address + first * k * column
            if is_batched:  # Either status only tells of bad arguments, as the call's own does.
                tables = (
                    stack.addresses(first, count),
                    upload(start + np.arange(count) * k * column),
                )
                factors = tables[0].address, stack.leading, own
                rest = tables[1].address, n, ctypes.byref(ctypes.c_int()), count
                arguments = blas.handle, _PLAIN, n, k, *factors, *rest
                blas.call("cublas{}getrsBatched", *arguments, dtype=dtype)
                continue
            for done, columns in _pieces(k, MOST_ELEMENTS // n):
                factors = stack.address(first), stack.leading, own
                ends = start + done * column, n, status.address
                self.call(
                    "cusolverDn{}getrs",
                    *(self._handle, _PLAIN, n, columns, *factors, *ends),
                    dtype=dtype,
                )

    def cholesky(self, n: int, dtype: Dtype, result: Span, source: Span) -> None:
        """Factorises lower triangles of n rows. What it leaves above them is undefined."""
        stack = _Stack(n, dtype, result)
        CUDA.memory.copy(result.address, source.address, source.size)
        statuses, is_batched = CUDA.allocate(stack.count * _INT), _suits_batches(n, stack.count)
        for first, count in _pieces(stack.count, _MOST_BATCHED if is_batched else 1):
            status = statuses.address + first * _INT
            if is_batched:
                table = stack.addresses(first, count)
                arguments = _LOWER, n, table.address, stack.leading, status, count
                self.call("cusolverDn{}potrfBatched", self._handle, *arguments, dtype=dtype)
            else:
                matrix = _LOWER, n, stack.address(first), stack.leading
                work, length = self._workspace("cusolverDn{}potrf_bufferSize", dtype, *matrix)
                rest = work.address, length, status
                self.call("cusolverDn{}potrf", self._handle, *matrix, *rest, dtype=dtype)
        self._blas.copy_ints(stack.count, statuses.address, _INT, *stack.statuses)

    def verify(self, dtype: Dtype) -> None:
        n = 3
        for count in (1, 2):  # One by itself, and a batch.
            a, b = sample(dtype, count, n, n), sample(dtype, count, 2, n)
            a += 4 * np.roll(np.eye(n), 1, 0)  # Its rows must be exchanged.
            lu = trial(partial(self.lu, n), dtype, _by_columns(a), _by_columns(a))
            found = trial(partial(self.solve, n, 2), dtype, b, lu, b).swapaxes(1, 2)
            self.require_close("solution", found, np.linalg.solve(a, b.swapaxes(1, 2)))
            squares = _by_columns(a @ a.conj().swapaxes(1, 2))
            squares[:, range(n), range(n)] = squares[:, range(n), range(n)].real
            found = trial(partial(self.cholesky, n), dtype, squares, squares)
            found, squares = (np.tril(x[..., :n].swapaxes(1, 2)) for x in (found, squares))
            self.require_close("Cholesky factor", found, np.linalg.cholesky(squares))


class _Stack:
    """Square matrices that are stored for factorising."""

    def __init__(self, n: int, dtype: Dtype, span: Span) -> None:
        self.leading, item = column_length(n), dtype.itemsize
        self._start, self._step = span.address, n * self.leading * item
        self.count = span.size // self._step
        # The address of the first, and the bytes from one to the next.
        self.statuses = span.address + (n + STATUS_ROW) * item, self._step
        self.pivots = span.address + (n + PIVOT_ROW) * item, self.leading * item

    def address(self, index: int) -> int:
        """The indices wrap around."""
        return self._start + index % self.count * self._step

    def addresses(self, first: int, count: int) -> Buffer:
        return upload(self._start + np.arange(first, first + count) % self.count * self._step)


def _suits_batches(rows: int, count: int) -> bool:
    return count > 1 and rows <= min(16 * count, _LARGEST_BATCHED)


def _pieces(total: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and the length of each."""
    return ((first, min(most, total - first)) for first in range(0, total, most))


def _copied(span: Span) -> Buffer:
    buffer = CUDA.allocate(span.size)
    CUDA.memory.copy(buffer.address, *span)
    return buffer


def _repeat(span: Span, filled: int) -> None:
    """Fills a span with copies of its first so many bytes."""
    while filled < span.size:
        CUDA.memory.copy(span.address + filled, span.address, min(filled, span.size - filled))
        filled *= 2


def _by_columns(matrices: HostArray) -> HostArray:
    n = matrices.shape[-1]
    return np.pad(matrices.swapaxes(1, 2), [(0, 0), (0, 0), (0, column_length(n) - n)])
