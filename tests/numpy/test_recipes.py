"""A function that is called often takes a shortcut, which must change nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tracejit import functional

CALLS = range(12)  # The last few take the shortcut.
FUNCTIONS = {
    "broadcast": lambda m, x, k: x * x[0] + x[:, :1],
    "numbers": lambda m, x, k: (k - x) * (0.5 * k) // 0.25,
    "moving slice": lambda m, x, k: x[k : k + 3, 1:] - x[k + 1 : k + 4, :-1],
    "moving sum": lambda m, x, k: m.sum(x[k : k + 5], axis=0, keepdims=True),
    "moving product": lambda m, x, k: x[k : k + 4] @ x[k + 1 : k + 7, :3],
    "moving roll": lambda m, x, k: m.roll(x[k : k + 4], (1, -2), (0, 1)),
    "moving cast": lambda m, x, k: (x * 9)[k : k + 2].astype(m.int8),
    "moving copy": lambda m, x, k: +x[k],
    "transposed": lambda m, x, k: m.exp(x.T) + x.T[::-1],
    "where": lambda m, x, k: m.where(x > 0.1 * k, x, k),
    "statistics": lambda m, x, k: m.std(x, axis=1) + x.mean(1) + m.var(x, axis=1, ddof=1),
    "positions": lambda m, x, k: m.argmax(x, axis=0) + m.cumsum(x > 0.5, axis=0),
    "complex": lambda m, x, k: (x + 2j)[k : k + 2] * (x - 1j)[0],
    "power": lambda m, x, k: x**k + m.log1p(x),
    "constant": lambda m, x, k: m.full(x.shape, k)[1:] + x[1:],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_call_matches_numpy(name):
    random = np.random.default_rng(0)
    for k in CALLS:
        x = random.random((20, 6))
        got, want = FUNCTIONS[name](xp, xp.asarray(x), k), FUNCTIONS[name](np, x, k)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert_allclose(np.asarray(got), want, rtol=1e-12)


@pytest.mark.parametrize("name", ["broadcast", "moving product", "statistics", "power", "where"])
def test_every_call_has_the_same_gradient(name):
    x = xp.asarray(np.random.default_rng(0).random((21, 6)))
    slope = functional.grad(lambda x: xp.sum(FUNCTIONS[name](xp, x, 3) ** 2))
    first = np.asarray(slope(x))
    assert first.any()
    for _ in CALLS:
        FUNCTIONS[name](xp, x, 3)
        assert_array_equal(np.asarray(slope(x)), first)


def test_a_number_that_does_not_fit_is_still_noticed():
    x = xp.asarray(np.arange(3, dtype=np.uint8))
    for k in CALLS:
        assert (x + k).tolist() == [k, k + 1, k + 2]
        assert (x < k + 3).all()
    assert (x < 300).all()
    with pytest.raises(OverflowError, match="300"):
        x + 300


def test_options_of_another_type_are_still_refused():
    x = xp.ones((2, 3))
    for _ in CALLS:
        assert x.sum(axis=(1,)).tolist() == [3, 3]
    with pytest.raises(TypeError, match="integer"):
        x.sum(axis=(1.0,))


def test_a_suspended_derivative_stays_suspended():
    x = xp.asarray([1.0, 2.0])
    tj.enable_grad(x)
    for _ in CALLS:
        assert tj.grad_enabled(x * x)
        with tj.suspend_grad():
            assert not tj.grad_enabled(x * x)
