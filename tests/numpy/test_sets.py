"""Distinct elements, membership and counting, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit.numpy as xp

on_cpu = pytest.mark.only("cpu")
INTEGERS = np.random.default_rng(0).integers(0, 12, (6, 9))


def test_unique_all():
    got = xp.unique_all(xp.asarray(INTEGERS))
    values, indices, inverse, counts = np.unique(INTEGERS, True, True, True)
    for own, want in zip(got, (values, indices, inverse.reshape(6, 9), counts), strict=True):
        assert_array_equal(own, want, strict=True)


@on_cpu
def test_each_nan_is_distinct_except_in_unique():
    x = xp.asarray([np.nan, 0.0, 1, np.nan, -0.0])
    assert xp.unique_counts(x).counts.tolist() == [2, 1, 1, 1]
    assert_array_equal(xp.unique(x), [0, 1, np.nan])


@on_cpu
def test_unique_slices_and_tiny_arrays():
    a = INTEGERS[:2] % 2
    got, counts = xp.unique(a, return_counts=True, axis=1)
    assert_array_equal(got, np.unique(a, axis=1))
    assert_array_equal(counts, np.unique(a, return_counts=True, axis=1)[1])
    assert [x.shape for x in xp.unique_all(np.zeros((0, 2)))] == [(0,), (0,), (0, 2), (0,)]
    assert [x.tolist() for x in xp.unique_all(7)] == [[7], [0], 0, [1]]


@on_cpu
def test_isin():
    for members in ([], [3], [11, 0, 5, 5]):
        assert_array_equal(xp.isin(INTEGERS, members), np.isin(INTEGERS, members))
    assert xp.isin([np.nan, 1], [np.nan, 1], invert=True).tolist() == [True, False]
    large = np.array([2**64 - 1, 2**62, 2**62 + 1], "u8")
    assert xp.isin(large, [-1, 2**62 + 1]).tolist() == [False, False, True]


@on_cpu
def test_bincount():
    a = INTEGERS.ravel()
    assert_array_equal(xp.bincount(a), np.bincount(a), strict=True)
    assert_array_equal(xp.bincount(a, a / 4, 20), np.bincount(a, a / 4, 20), strict=True)
    assert xp.bincount([], minlength=2).tolist() == [0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"bins": 30, "range": (-1, 2)},
        pytest.param({"bins": 7, "density": True}, marks=on_cpu),
        pytest.param({"bins": "sturges"}, marks=on_cpu),
        pytest.param({"bins": 1}, marks=on_cpu),
        pytest.param({"bins": [-1, 0, 0.1, 2], "weights": np.arange(61, dtype="f4")}, marks=on_cpu),
    ],
)
def test_histogram_of_values_on_the_edges(options):
    a = np.arange(-30, 31, dtype="f4") / np.float32(10)
    for got, want in zip(xp.histogram(a, **options), np.histogram(a, **options), strict=True):
        assert got.dtype == want.dtype
        assert_allclose(got, want, rtol=1e-12)


@pytest.mark.parametrize(
    "error, message, call",
    [
        (ValueError, "bincount.*-2", lambda: xp.bincount([1, -2])),
        (TypeError, "bincount.*float64", lambda: xp.bincount([1.5])),
        (ValueError, "bincount.*one weight", lambda: xp.bincount([1], [1, 2])),
        (ValueError, "histogram.*finite", lambda: xp.histogram([1.0], range=(0, np.inf))),
        (ValueError, "histogram.*rising", lambda: xp.histogram([1.0], [2, 1])),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
