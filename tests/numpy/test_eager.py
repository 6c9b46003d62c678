"""Small arrays are computed at once. They get what kernels would give them, and compile nothing."""

import itertools
import pickle
import sys
import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tests.support.samples import EVERY, assert_same, edge_values
from tracejit.functional import grad, scan, vmap
from tracejit.llvm.ad import UInt32
from tracejit.numpy import host_views
from tracejit.numpy.elementwise import FUNCTIONS
from tracejit.runtime.launches import Launch

pytestmark = [
    pytest.mark.only("cpu"),
    pytest.mark.skipif(not host_views.is_eager(), reason="NumPy 1 has other rules of promotion"),
]
LARGE = 4 * host_views.MOST
OPERATORS = "+ - * / // % ** & | ^ << >> == != < <= > >=".split()  # noqa: SIM905
rng = np.random.default_rng(18)


@pytest.fixture
def launched(monkeypatch):
    """The kernels that run, counted without the flag that would have everything traced."""
    found, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, *a: found.append(self) or run(self, *a))
    return found


def edges(dtype):
    if np.dtype(dtype).kind != "c":
        return edge_values(dtype)
    parts = [0.0, -0.0, 1.5, -0.3, np.inf, np.nan]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def outcome(function, *values):
    try:
        found = function(*[xp.array(x) if type(x) is np.ndarray else x for x in values])
        return [np.array(x) for x in (found if isinstance(found, tuple) else [found])]
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        return type(error)


def alike(function, *values, note="", rounds=False):
    eager = outcome(function, *values)
    with host_views.lazily(), tj.scoped_set_flag(tj.JitFlag.FreezingScope, False):
        with tj.scoped_set_flag(tj.JitFlag.KernelHistory):
            traced = outcome(function, *values)
        tj.kernel_history_clear()
    if isinstance(traced, type) or isinstance(eager, type):
        assert eager is traced, note
        return
    for a, b in zip(eager, traced, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), note
        if rounds and a.dtype.kind in "fc":
            assert_allclose(
                a, b, 20 * np.finfo(a.dtype).eps, 20 * np.finfo(a.dtype).eps, err_msg=note
            )
        else:
            assert_same(a.real, b.real, note)
            assert_same(a.imag, b.imag, note)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64", "complex64"])
def test_every_elementwise_function_gives_the_bits_of_its_kernel(dtype):
    x = edges(dtype)
    for name, function in FUNCTIONS.items():
        alike(function, *[x[:, None], x][-function.nin :], note=name)


@pytest.mark.parametrize("symbol", OPERATORS)
def test_operators_promote_and_compute_as_kernels_do(symbol):
    apply, types = eval(f"lambda a, b: a {symbol} b"), [*EVERY, "complex128"]
    for first, second in rng.choice(types, (3, 2)).tolist():
        a, b = edges(first), edges(second)
        note = f"{first} {symbol} {second}"
        alike(apply, a[:, None], b, note=note)
        for number in (3, -1.5, 2**40, b[-1]):
            alike(apply, a, number, note=f"{note} {number}")
        alike(lambda a, b: tuple([apply(a[i], b[-i]) for i in range(2)]), a, b, note=note)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex64"])
@pytest.mark.parametrize("two", [2, 2.0], ids=["int", "float"])
def test_a_square_has_the_type_of_a_power(dtype, two):
    x = np.array([0, 3, 100]).astype(dtype)
    expected = np.power(x, two)
    for square in (lambda x: x**two, lambda x: xp.pow(x, two), lambda x: np.power(x, two)):
        (found,) = outcome(square, x)
        assert found.dtype == expected.dtype
        assert_allclose(found, expected)
        alike(square, x)


@pytest.mark.parametrize("source", ["float64", "int64", "complex64"])
def test_conversions_and_assignments_saturate_as_kernels_do(source):
    def assigned(target, values):
        target[:] = values
        return target

    x = edges(source)
    for dtype in ("bool", "uint8", "int32", "float16", "complex128"):
        alike(lambda x, dtype=dtype: x.astype(dtype), x, note=dtype)
        alike(assigned, np.zeros(len(x), dtype), x, note=dtype)


EXACT = """
    x.min(0); x.max(); (x * 0).min(1); (x * 0).max(axis=(0, 1), keepdims=True); x.argmin()
    x.argmax(1); x.any(0); x.all(); xp.count_nonzero(x, 1); xp.where(x > 0, x, 1)
    xp.where(x, 1, 2.5); xp.concatenate([x, x[:1]]); xp.stack([x, x], axis=-1)
    xp.hstack([x[0], x[1] > 0]); xp.vstack([x[0], x]); xp.column_stack([x[0], x[1]])
    xp.roll(x, (1, -2), (0, 1)); xp.tile(x, (2, 1)); xp.repeat(x, 2, 0); xp.tril(x, 1); xp.triu(x)
    xp.sort(x, 0); xp.argsort(x); xp.nonzero(x > 0); xp.searchsorted(xp.sort(x[0]), x)
    x.T.reshape(-1); x.reshape(2, -1)[1]; xp.flip(x, 1); x[x > 0]; x[[2, 0], 1:]
    x[x[:, 0].argsort()]; x[..., None, ::-2]; x[xp.array([[0], [3]]), [1, -1]]; xp.zeros_like(x.T)
    xp.full((2, 2), 7, x.dtype); x.copy(); xp.clip(x, 1, 2); xp.diff(x); x[9]
"""
ROUNDED = """
    x.real @ (x.T * 1j); (x[0] + 1j) @ x[1].real
    x.sum(); x.sum(0); x.T.sum(1, keepdims=True); x[:2, :4].prod(1); x.mean(1); x.var()
    x.std(0, ddof=1); x.cumsum(1); x @ x.T; x[0] @ x[1]; xp.dot(x, x[0]); x[:, None] @ x.T; x @ x
    x[:0].mean(); x[:0].max()
"""


@pytest.mark.parametrize("dtype", ["int16", "float32", "complex128"])
@pytest.mark.parametrize("table", [EXACT, ROUNDED], ids=["exact", "rounded"])
def test_other_functions_give_what_kernels_do(table, dtype):
    x = (rng.integers(-3, 4, (4, 6)) / (1 if dtype == "int16" else 4)).astype(dtype)
    for source in table.strip().replace("\n", ";").split(";"):
        alike(eval(f"lambda x: {source}", {"xp": xp}), x, note=source, rounds=table is ROUNDED)


def test_long_sums_stay_accurate():
    x = xp.full((host_views.MOST // 2, 2), 0.1, xp.float32)
    total = host_views.MOST // 2 * float(np.float32(0.1))
    for found in (
        x.sum(0)[0],
        x.cumsum(0)[-1, 0],
        x[:, 0].sum(),
        x.mean(0)[1] * len(x),
        (xp.ones(len(x), xp.float32) @ x)[0],
    ):
        assert_allclose(float(found), total, 1e-6)


def test_a_small_script_never_loads_the_compiler():
    run_python("""
        import sys
        import tracejit.numpy as xp
        a = xp.eye(4) * 3 + xp.linspace(0, 1, 4)
        for i in range(4):
            a[i, i] = xp.sqrt(a[i] @ a[:, i]) if a[i, 0] > 0 else -1
            a[:, i] /= xp.maximum(abs(a[:, i]).sum(), 1)
        b = xp.concatenate([a, xp.zeros((1, 4))])[xp.arange(5) % 2 == 0]
        assert b.shape == (3, 4) and float(b.mean()) > 0 and "llvmlite" not in sys.modules
    """)


def test_a_loop_over_the_parts_of_a_large_array_updates_it_in_place(launched):
    def relax(m):
        a = m.zeros((2000, 1000)) + m.arange(1000.0)
        for i in range(1, 2000):
            a[i, : i // 2] += 0.5 * a[i - 1, : i // 2]
            a[i, 7] = a[i, :5].sum()
        return a

    assert_allclose(np.asarray(relax(xp)), relax(np))
    assert len(launched) < 12


def test_time_steps_on_large_arrays_repeat_one_kernel(launched):
    def diffuse(u):
        for _ in range(50):
            u[1:-1] = 0.5 * (u[:-2] + u[2:])
            u[0] = u[1]
        return u

    values = rng.random(LARGE)
    assert_array_equal(np.asarray(diffuse(xp.array(values))), diffuse(values))
    assert len({launch.variants for launch in launched}) == 1


@pytest.mark.parametrize("size", [8, LARGE, 40 * LARGE])
@pytest.mark.parametrize(
    "snapshot",
    [xp.copy, np.asarray, lambda x: x + xp.zeros((3, 1)), tj.llvm.Float64, lambda x: x[::-1] * 1],
    ids=["copy", "numpy", "lazy", "typed", "reversed"],
)
def test_a_write_is_seen_by_views_and_by_nothing_else(size, snapshot):
    x = xp.array(np.ones(size))
    x[0] = 1
    head, bits, before = x[:4], x.view("i8"), snapshot(x)
    for _ in range(40):
        x[1] += 1
        head[2:] *= 2
    assert np.asarray(before).max() == 1
    assert head.tolist() == np.asarray(x)[:4].tolist() == [1, 41, 2**40, 2**40]
    assert int(bits[1]) == np.float64(41).view("i8")


def test_views_of_a_result_follow_it_into_the_graph():
    x = xp.arange(12.0).reshape(3, 4).T + 1
    row, column = x[1], x[::-1, 2]
    tj.enable_grad(x)
    tj.backward((row * row).sum() + column[0])
    expected = np.zeros((4, 3))
    expected[1], expected[3, 2] = [4, 12, 20], 1
    assert_array_equal(np.asarray(tj.grad(x)), expected)


def test_a_scalar_is_an_array_to_everything_else():
    x = xp.arange(4.0)
    assert isinstance(x[2], xp.ndarray) and x[2].shape == () and {x[2]: 1}[2.0] == 1
    assert float(grad(lambda s: s * s)(x[3])) == 6 and pickle.loads(pickle.dumps(x[3])) == 3
    assert float(scan(lambda total, y: (total + y, total), x[1], x)[0]) == 7
    assert vmap(lambda y: y * x[2])(x).tolist() == [0, 2, 4, 6]
    twice = tj.freeze(lambda s: 2 * s)
    assert [float(twice(x[i % 4] + 1)) for i in range(20)] == [2, 4, 6, 8] * 5
    assert twice.n_recordings == 1


def test_a_frozen_function_follows_writes_between_its_calls():
    weights = xp.ones(3) * 2
    apply = tj.freeze(lambda x: x * weights[0])
    for step in range(20):
        weights[0] = step
        assert apply(xp.ones(2) + 1).tolist() == [2 * step] * 2
    assert apply.n_recordings == 1


@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_a_body_cannot_write_to_a_small_array_unseen(mode):
    counts = xp.zeros(2) + 1

    def body(i):
        counts[0] += 1
        return (i + 1,)

    with pytest.raises(RuntimeError, match=r"tracejit\.numpy"):
        tj.while_loop((UInt32(0, 5),), lambda i: i < 3, body, mode=mode)
    assert counts.tolist() == [1, 1]


def test_threads_lose_no_write_while_others_take_copies(request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    table, total = xp.zeros((4, 600)) + 0, xp.zeros(1) + 0

    def fill(row):
        for column in range(600):
            table[row, column] = 1
            total[...].__iadd__(1)
            if column % 7 == row:
                np.asarray(table)

    threads = [threading.Thread(target=fill, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert float(table.sum()) == float(total[0]) == 2400


def test_asking_for_kernels_has_small_arrays_traced(launches):
    assert (xp.arange(3.0) * 2 + 1).tolist() == [1, 3, 5] and len(launches()) == 1
