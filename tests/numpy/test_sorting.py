"""Sorts, searches and medians against NumPy, and the scatter that needs a sort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp

on_cpu = pytest.mark.only("cpu")
on_gpu = pytest.mark.only("simulator", "gpu")


def sample(dtype, shape):
    """Many ties, and each type's special values."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "c":
        return rng.choice([0, 1, -2, np.nan], (*shape, 2)).astype("f4").view("c8")[..., 0]
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    pool = np.frombuffer(rng.bytes(40 * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        pool[np.isnan(pool)] = np.nan
        pool[:6] = 0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf
    else:
        pool[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice(pool, shape)


def stable_order(a, axis, descending):
    if not descending:
        return np.argsort(a, axis, kind="stable")
    return a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, kind="stable"), axis)


@pytest.mark.parametrize(
    "dtype, shape, axis",
    [
        ("f4", (3, 321), 1),
        ("f4", (40, 3), 0),
        pytest.param("i1", (50,), 0, marks=on_cpu),
        pytest.param("?", (257,), 0, marks=on_cpu),
        pytest.param("u8", (50,), 0, marks=on_cpu),
    ],
)
def test_sorts_are_stable_both_ways(dtype, shape, axis):
    a = sample(dtype, shape)
    for descending in (False, True):
        order = stable_order(a, axis, descending)
        assert_array_equal(xp.argsort(xp.asarray(a), axis, descending=descending), order)
        got = np.asarray(xp.sort(xp.asarray(a), axis, descending=descending))
        want = np.take_along_axis(a, order, axis)
        assert_array_equal(got, want, strict=True)
        assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@on_gpu
def test_a_gpu_sort_never_waits_and_has_few_kernels(launches):
    hashes = []
    for size in (300, 1100):
        a = sample("f8", (size,))
        x = xp.asarray(a)
        with tj.scoped_set_flag(tj.JitFlag.ForbidSynchronization):
            result = xp.sort(x)
        history = launches()
        assert len(history) == 3 * 16
        hashes.append({launch["hash"] for launch in history})
        assert_array_equal(result, np.sort(a))
    assert hashes[0] == hashes[1] and len(hashes[0]) == 3


@on_cpu
def test_complex_numbers_sort_by_parts_with_nan_last():
    a = sample("c8", (60, 2))
    x, ordered = xp.asarray(a), np.sort(a[:, 0])
    assert_array_equal(xp.argsort(x, 0, descending=True), stable_order(a, 0, True))
    assert_array_equal(np.array(xp.sort(x, 0)).view("f4"), np.sort(a, 0).view("f4"))
    for side in ("left", "right"):
        assert_array_equal(xp.searchsorted(ordered, x, side), np.searchsorted(ordered, a, side))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_is_one_kernel(side, launches):
    a = sample("f4", (5, 40))
    for length in (200, 129, 17):
        ordered = np.sort(a.ravel()[:length])
        got = xp.searchsorted(xp.asarray(ordered), xp.asarray(a), side=side)
        assert_array_equal(got, np.searchsorted(ordered, a, side), strict=True)
    hashes = [launch["hash"] for launch in launches()]
    assert hashes == hashes[:1] * 3


@on_cpu
def test_small_and_empty_inputs():
    assert xp.sort(np.zeros((0, 3))).shape == xp.argsort(np.zeros((0, 3)), 0).shape == (0, 3)
    assert xp.sort([[3, 1], [2, 0]], None).tolist() == [0, 1, 2, 3]
    assert xp.searchsorted(np.zeros(0), [1, 2]).tolist() == [0, 0]
    assert xp.searchsorted([5], [4, 5, 6], "right").tolist() == [0, 1, 1]
    assert xp.searchsorted([3, 1, 2], 2.5, sorter=[1, 2, 0]).item() == 2
    assert np.isnan(xp.median(np.zeros(0)).item())


@on_cpu
@pytest.mark.parametrize("axis", [None, 1, (2, 0)])
def test_median(axis):
    a = np.random.default_rng(0).random((3, 4, 5), "f4")
    for a[0, 1, 2] in (0.5, np.nan):
        want = np.median(a, axis, keepdims=True)
        assert_array_equal(xp.median(a, axis, keepdims=True), want, strict=True)


def test_repeated_indices_multiply_as_complex_numbers():
    rng = np.random.default_rng(0)
    index, factors = rng.integers(-3, 3, 200), rng.choice([1j, -1, -1j], 200).astype("c8")
    want = np.arange(9, dtype="c8") + 1j
    x = xp.asarray(want)
    np.multiply.at(want, index, factors)
    assert_array_equal(x.at[xp.asarray(index)].multiply(factors), want)
    assert_array_equal(x, np.arange(9) + 1j)


@on_cpu
@pytest.mark.parametrize(
    "key", [np.s_[1:, ::2], np.s_[:, [0, 0]], np.s_[[True, False, True], :2], []]
)
def test_complex_multiplication_through_any_key(key):
    want = np.arange(12).reshape(3, 4) + 1j
    got = xp.asarray(want).at[key].multiply(2 - 1j)
    np.multiply.at(want, key, 2 - 1j)
    assert_allclose(got, want)


@on_cpu
def test_a_bad_index_is_reported_and_multiplies_nothing():
    x, index = xp.asarray([1j, 2]), xp.asarray([1, 5, 1])
    with pytest.raises(IndexError):
        x.at[index].multiply(1j).tolist()
    with tj.scoped_set_flag(tj.JitFlag.BoundsCheck, False):
        assert x.at[index].multiply(1j).tolist() == [1j, -2]


@pytest.mark.parametrize(
    "error, message, call",
    [
        (np.exceptions.AxisError, "sort.*axis is 1", lambda: xp.sort([1], 1)),
        (ValueError, "argsort.*'bubble'", lambda: xp.argsort([1], kind="bubble")),
        (ValueError, "searchsorted.*'up'", lambda: xp.searchsorted([1], 1, "up")),
        (ValueError, "searchsorted.*vector", lambda: xp.searchsorted([[1]], 1)),
        (TypeError, "searchsorted.*float64", lambda: xp.searchsorted([1], 1, sorter=[0.0])),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
