"""`linalg` and `fft`, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit.numpy as xp

on_cpu = pytest.mark.only("cpu")
REAL = np.random.default_rng(0).random((2, 4, 4), "f4")
COMPLEX = REAL + 1j * REAL[::-1]
POSITIVE = COMPLEX @ COMPLEX.conj().swapaxes(1, 2) + np.eye(4, dtype="f4")


def check(got, want, dtype=None):
    assert (got.shape, got.dtype) == (want.shape, dtype or want.dtype)
    assert got.device == xp.zeros(1).device
    assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["cholesky", "det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet", "svd"]
)
def test_decompositions(name):
    got, want = getattr(xp.linalg, name)(xp.asarray(POSITIVE)), getattr(np.linalg, name)(POSITIVE)
    for own, other in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        check(own, other)


@on_cpu
def test_the_options_that_the_standard_adds():
    upper = np.linalg.cholesky(POSITIVE).conj().swapaxes(1, 2)
    check(xp.linalg.cholesky(POSITIVE, upper=True), upper)
    check(xp.linalg.solve(POSITIVE, REAL[0, 0]), np.linalg.inv(POSITIVE) @ REAL[0, 0])
    check(xp.linalg.solve(POSITIVE, REAL[0]), np.linalg.inv(POSITIVE) @ REAL[0])
    scales = np.diag([1, 0.1, 0])
    assert xp.linalg.matrix_rank([scales] * 2, rtol=xp.asarray([0.5, 0.01])).tolist() == [1, 2]
    check(xp.linalg.pinv(scales, rtol=0.5), np.diag([1.0, 0, 0]))


@on_cpu
@pytest.mark.parametrize("n", [-1, 0, 5])
def test_matrix_power(n):
    check(xp.linalg.matrix_power(REAL, n), np.linalg.matrix_power(REAL, n))


@on_cpu
@pytest.mark.parametrize(
    "order, axis",
    [(None, None), (0, 1), (3, 1), (-np.inf, 1), (1, (2, 0)), (-2, (1, 2)), ("nuc", (1, 2))],
)
def test_norm(order, axis):
    check(xp.linalg.norm(REAL, order, axis, True), np.linalg.norm(REAL, order, axis, True))


@on_cpu
def test_what_needs_no_decomposition_is_lazy(launches):
    x = xp.asarray(COMPLEX)
    length, frequencies = xp.linalg.vector_norm(x), xp.fft.fftshift(xp.fft.fftfreq(5, d=0.5))
    xp.linalg.matrix_power(x, 3), xp.linalg.matrix_norm(x, ord=1), xp.linalg.trace(x)
    assert not launches()
    check(length, np.linalg.norm(COMPLEX))
    check(frequencies, np.fft.fftshift(np.fft.fftfreq(5, 0.5)))


@pytest.mark.parametrize(
    "name, source, dtype, options",
    [
        ("fft", REAL, "c8", {"n": 7, "axis": 1}),
        ("ifft", COMPLEX, "c8", {"norm": "ortho"}),
        ("rfft", REAL.astype("f8"), "c16", {"n": 3}),
        ("irfft", COMPLEX, "f4", {}),
        ("hfft", COMPLEX, "f4", {"n": 5, "norm": "forward"}),
        ("ihfft", REAL, "c8", {}),
        ("fftn", COMPLEX, "c8", {"s": (3, 5), "axes": (2, 0)}),
        ("rfft2", REAL, "c8", {}),
        ("irfft2", COMPLEX, "f4", {"norm": "ortho"}),
        ("ifft2", COMPLEX, "c8", {}),
        ("rfftn", REAL, "c8", {"axes": (2, 1)}),
        ("irfftn", COMPLEX, "f4", {"s": (3, 5), "axes": (0, 1)}),
    ],
)
def test_transforms(name, source, dtype, options):
    got = getattr(xp.fft, name)(xp.asarray(source), **options)
    check(got, getattr(np.fft, name)(source, **options), dtype)


@pytest.mark.parametrize(
    "error, message, call",
    [
        (np.linalg.LinAlgError, "inv.*pinv", lambda: xp.linalg.inv(np.zeros((2, 2)))),
        (np.linalg.LinAlgError, "det.*square", lambda: xp.linalg.det(np.zeros((2, 3)))),
        (TypeError, "qr.*float32", lambda: xp.linalg.qr(REAL.astype("f2"))),
        (ValueError, "solve.*4 rows", lambda: xp.linalg.solve(REAL, [1.0])),
        (ValueError, "matrix_norm.*ord is 3", lambda: xp.linalg.matrix_norm(REAL, ord=3)),
        (ValueError, "irfft.*0 points", lambda: xp.fft.irfft([1j])),
        (TypeError, "rfftn.*complex64", lambda: xp.fft.rfftn(COMPLEX)),
        (ValueError, "fft.*'unit'", lambda: xp.fft.fft(REAL, norm="unit")),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
