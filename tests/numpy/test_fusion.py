"""What arrays of higher rank cost: kernels, waits, atomics, and the paths for large operands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp

rng = np.random.default_rng(0)


def whole_numbers(*shape, dtype="float32"):
    return rng.integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize("target", ["llvm", "sm_90"])
def test_any_contiguous_shape_is_the_flat_kernel(target):
    deep = xp.asarray(whole_numbers(3, 5, 5, 2, 7))
    sources = [tj.kernel_source(x * x + x, target=target) for x in (deep, deep.reshape(-1), deep.T)]
    assert sources[0] == sources[1] == sources[2] != ""


def test_a_mask_takes_the_same_kernel_for_any_contiguous_shape(launches):
    a = whole_numbers(12, 50)
    for shape in [(600,), (12, 50), (2, 3, 4, 25)]:
        x = xp.asarray(a.reshape(shape))
        assert_array_equal(np.asarray(x[x > -5]), a[a > -5])
    history = launches()
    assert [entry["input_count"] for entry in history] == [1, 1, 1]
    assert len({entry["hash"] for entry in history}) == 1


def test_views_fuse_and_divide_nothing(launches):
    for side in (12, 20):
        a, b = whole_numbers(side, 7, 3), whole_numbers(7, 2 * side)
        x, y = xp.asarray(a), xp.asarray(b)
        got = (x + 1)[::-1] * y.T[::2, :, None]
        assert_array_equal(np.asarray(got), (a + 1)[::-1] * b.T[::2, :, None])
    (source,) = {entry["ir"].getvalue() for entry in launches()}
    assert not any(word in source for word in ("div ", "div.", "rem ", "rem."))


def test_a_mixed_dot_is_one_launch_with_no_wait_and_no_widening(launches):
    a, b = whole_numbers(5001), (whole_numbers(5001) + 1j * whole_numbers(5001)).astype("c8")
    x, y = xp.asarray(a), xp.asarray(b)
    with tj.scoped_set_flag(tj.JitFlag.ForbidSynchronization):
        tj.eval(product := x @ y)
    assert len(launches()) == 1 and product.dtype == np.complex64 and complex(product) == a @ b
    assert complex(xp.asarray(np.inf) * xp.asarray(1 + 1j)) == complex(np.inf, np.inf)


def test_reductions_of_the_same_data_share_a_kernel(launches):
    a = whole_numbers(12, 200)
    x = xp.asarray(a)
    for axis in (None, 0, 1):
        tj.eval(results := [x.sum(axis), x.max(axis), (x * x).sum(axis)])
        assert len(launches()) == 1
        assert_array_equal(
            [np.asarray(r) for r in results], [a.sum(axis), a.max(axis), (a * a).sum(axis)]
        )


def test_a_unique_complex_set_touches_only_its_entries(launches):
    want, index = np.zeros(50_000, complex), rng.permutation(50_000)[:64]
    x, values = xp.asarray(want), rng.random(64) + 1j
    address = x._stored()._node.data.address
    x = x.at[xp.asarray(index)].set(xp.asarray(values), unique_indices=True)
    tj.eval(x)
    (launch,) = launches()
    source = launch["ir"].getvalue()
    assert not any(word in source for word in ("atom", "red.", "cmpxchg", "initialise"))
    assert launch["size"] == 64 and x._stored()._node.data.address == address
    want[index] = values
    assert_array_equal(np.asarray(x), want)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_the_last_of_repeated_indices_wins_whole(machine, dtype):
    want, index = np.zeros(9, dtype), rng.integers(-7, 7, 700)
    x, values = xp.asarray(want), (np.arange(700) * (1 - 1j)).astype(dtype)
    x[xp.asarray(index)], want[index] = xp.asarray(values), values
    assert_array_equal(np.asarray(x), want)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex128"])
def test_large_transposed_operands(dtype):
    for shape in [(301, 203), (3, 11_001), (1100, 33), (5, 70, 99)]:
        a, b = (whole_numbers(*s, dtype=dtype) for s in (shape, shape[::-1]))
        x, y = xp.asarray(a), xp.asarray(b)
        assert_array_equal(np.asarray(x + y.T), a + b.T)
        assert_array_equal(np.asarray(x[..., ::-2].copy()), a[..., ::-2])
        assert_array_equal(np.asarray((x * x).T[1:] + y[:-1]), (a * a).T[1:] + b[:-1])


@pytest.mark.parametrize("shape", [(301, 3), (100, 17), (9, 129), (2, 70, 40)])
def test_softmax_along_each_axis(shape):
    a = rng.normal(size=shape).astype(np.float32)
    for axis in range(len(shape)):
        results = []
        for m, x in ((xp, xp.asarray(a)), (np, a)):
            weights = m.exp(x - x.max(axis, keepdims=True))
            results.append(np.asarray(weights / weights.sum(axis, keepdims=True)))
        assert_allclose(*results, rtol=2e-6)


def test_scans_down_many_columns():
    a = whole_numbers(2, 5, 4100)
    assert_array_equal(np.asarray(xp.asarray(a).cumsum(1)), a.cumsum(1))


def test_column_sums_do_not_drift():
    x = xp.asarray(np.full((100_000, 3), 0.3, np.float32))
    assert_allclose(np.asarray(x.sum(0)), [np.float32(0.3).item() * 100_000] * 3, rtol=5e-7)


def test_views_of_more_elements_than_32_bits_count():
    counts = xp.arange(2**17)
    table = counts[:, None] * 2**17 + counts
    assert table[-2:, 5 : -1 : 2**16].tolist() == [
        [2**34 - 2**17 * rows + 5 + n for n in (0, 2**16)] for rows in (2, 1)
    ]


def test_time_stepping_repeats_a_few_kernels(launches):
    def run(u):
        for _ in range(200):
            u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u

    a = rng.random(65)
    assert_allclose(np.asarray(run(xp.asarray(a))), run(a.copy()), rtol=1e-12)
    assert len({entry["hash"] for entry in launches()}) < 5


@pytest.mark.only("cpu")
def test_a_loop_of_whole_array_updates_is_not_unrolled(launches):
    def run(m, x):
        v = x * 0
        for _ in range(400):
            v -= 0.01 * m.sin(x)
            x = x + 0.01 * v
        return x

    a = rng.random(50)
    assert_allclose(np.asarray(run(xp, xp.asarray(a))), run(np, a), rtol=1e-10)
    history = launches()
    assert len({entry["hash"] for entry in history}) < 20
    assert max(entry["operation_count"] for entry in history) < 200
