"""Products, transforms and solutions by NVIDIA's libraries, or on the simulator by stand-ins."""

import functools
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose

import tracejit as tj
import tracejit.numpy as xp
from tests.support import devices
from tracejit.functional import grad, jvp, vmap
from tracejit.runtime.cuda import libraries, routines
from tracejit.runtime.cuda.libraries import Library, LibraryError
from tracejit.runtime.cuda.routines import Blas, Fourier, Solver
from tracejit.runtime.launches import Call

stand_in = pytest.mark.only("simulator")
TYPES = ["float32", "float64", "complex64", "complex128"]
GEMM = "cublas{}gemmStridedBatched_64"


@functools.cache
def stand_ins():
    from tools.simulator.libraries import Libraries

    return Libraries(devices.stand_in())


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """Nothing may go through the host."""
    monkeypatch.setattr(Call, "_on_host", None)
    if devices.name() == "gpu":
        if not all(x.find() for x in (Blas, Fourier, Solver)):
            pytest.skip("NVIDIA's libraries are not installed")
        yield
        return
    monkeypatch.setattr(libraries, "load", lambda name: stand_ins())
    Library.find.cache_clear()
    yield
    Library.find.cache_clear()


@contextmanager
def counting():
    """The libraries' calls during the block."""
    calls, call = Counter(), Library.call

    def counted(self, name, *arguments, **keywords):
        calls[name] += 1
        call(self, name, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Library, "call", counted)
        yield calls


def noise(*shape, dtype="float64"):
    real, imag = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def invertible(*shape, dtype="float64"):
    """Well conditioned, with rows that must be exchanged."""
    n = shape[-1]
    return (noise(*shape, n, dtype=dtype) + 3 * n * np.roll(np.eye(n), 1, 0)).astype(dtype)


def definite(*shape, dtype="float64"):
    a = invertible(*shape, dtype=dtype)
    return a @ a.conj().swapaxes(-1, -2)


def assert_close(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    assert_allclose(found, expected, 0, 200 * np.finfo(found.dtype).eps * abs(expected).max())


def check(function, *values):
    """`function(module, *arrays)` gives NumPy's result, and leaves its operands alone."""
    arrays = [xp.asarray(x) for x in values]
    found, expected = function(xp, *arrays), function(np, *values)
    assert found.dtype == expected.dtype or np.__version__ < "2"
    assert_close(found, expected)
    for array, value in zip(arrays, values, strict=True):
        assert np.array_equal(np.asarray(array), value, equal_nan=True)


# For each, the shapes, what is multiplied, and how many calls and kernels of ours that takes.
PRODUCTS = {
    "plain": ((130, 70), (70, 120), lambda a, b: a @ b, 1, 0),
    "transposed": ((70, 130), (120, 70), lambda a, b: a.T @ b.T, 1, 0),
    "slices": ((140, 90), (131, 80), lambda a, b: a[3:133, 1:71] @ b[1:, 5:75].T, 1, 0),
    "stacks": ((4, 65, 66), (4, 67, 66), lambda a, b: a @ b.swapaxes(1, 2), 1, 0),
    "shared left": ((65, 66), (2, 2, 66, 67), lambda a, b: a @ b, 1, 0),
    "shared right": ((2, 2, 65, 66), (66, 67), lambda a, b: a @ b, 1, 0),
    "crossed": ((2, 1, 65, 66), (3, 66, 67), lambda a, b: a @ b, 2, 0),
    "rows and a loop": ((3, 65, 66), (2, 1, 66, 67), lambda a, b: a @ b, 1, 0),
    "heads": ((2, 65, 3, 66), (2, 3, 66, 67), lambda a, b: a.swapaxes(1, 2) @ b, 2, 0),
    "steps": ((130, 140), (70, 120), lambda a, b: a[:, ::2] @ b[::-1], 1, 2),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_read_their_factors_in_place(name, launches):
    left, right, function, call_count, kernel_count = PRODUCTS[name]
    for dtype in TYPES if name in ("plain", "slices") else ["float32", "complex128"]:
        a, b = noise(*left, dtype=dtype), noise(*right, dtype=dtype)
        check(lambda _, a, b: function(a, b), a, b)
        launches()
        with counting() as calls:
            tj.eval(function(xp.asarray(a), xp.asarray(b)))
        assert (calls, len(launches())) == ({GEMM: call_count}, kernel_count)


def test_a_batch_that_would_take_many_calls_is_copied(monkeypatch):
    monkeypatch.setattr("tracejit._ops.nd.cublas._MOST_CALLS", 1)
    check(lambda _, a, b: a @ b, a := noise(2, 1, 64, 65), b := noise(2, 65, 66))
    with counting() as calls:
        tj.eval(xp.asarray(a) @ xp.asarray(b))
    assert calls == {GEMM: 1}


def test_small_products_and_those_of_integers_stay_kernels():
    with counting() as calls:
        check(lambda _, a, b: a @ b, noise(20, 8), noise(8, 9))
        integers = xp.ones((128, 128), dtype="int32")
        assert ".entry" in tj.kernel_source(integers @ integers, target="sm_90")
    assert not calls


def test_derivatives_of_a_product_are_products():
    a, b, weights = noise(130, 70), noise(70, 120), noise(130, 120)
    loss = grad(lambda a, b: (a @ b * xp.asarray(weights)).sum(), (0, 1))
    with counting() as calls:
        da, db = loss(xp.asarray(a), xp.asarray(b))
        assert_close(da, weights @ b.T)
        assert_close(db, a.T @ weights)
    assert calls[GEMM] >= 2


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_makes_one_batch_of_products(axes):
    a, b = noise(3, 131, 70), noise(3, 70, 120)
    a, b = (x if axis == 0 else x[0] for x, axis in zip((a, b), axes, strict=True))
    mapped = vmap(lambda a, b: a[1:] @ b, axes)
    assert_close(mapped(xp.asarray(a), xp.asarray(b)), a[..., 1:, :] @ b)
    with counting() as calls:
        tj.eval(mapped(xp.asarray(a), xp.asarray(b)))
    assert calls == {GEMM: 1}


@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("fft", "complex64", {}),
        ("fft", "float64", {"n": 9, "axis": 0, "norm": "forward"}),
        ("ifft", "complex128", {"n": 4, "norm": "ortho"}),
        ("ifft", "int32", {"n": 1}),
        ("rfft", "float32", {"axis": 1}),
        ("ihfft", "float64", {}),
        ("irfft", "complex64", {}),
        ("irfft", "complex128", {"n": 7, "norm": "forward"}),
        ("irfft", "complex128", {"n": 1}),
        ("hfft", "complex128", {"axis": 1}),
        ("hfft", "float64", {}),
        ("fftn", "complex128", {}),
        ("ifftn", "complex128", {"s": (4, 3, 2), "axes": (1, 3, 1)}),
        ("rfftn", "float64", {"axes": (3, 0, 1)}),
        ("rfftn", "float64", {"s": (3, 1), "axes": (2, 3)}),
        ("irfftn", "complex128", {"axes": (1, 2, 3)}),
    ],
)
def test_transforms(name, dtype, options):
    check(lambda m, x: getattr(m.fft, name)(x, **options), noise(2, 3, 5, 6, dtype=dtype))


def test_a_contiguous_transform_is_one_call_and_no_kernel(launches):
    x = xp.asarray(noise(2, 4, 5, 6))
    tj.eval(xp.fft.rfftn(x, axes=(1, 2, 3)))
    with counting() as calls:
        tj.eval(xp.fft.rfftn(x, axes=(1, 2, 3)))
    assert calls == {"cufftSetWorkArea": 1, "cufftXtExec": 1} and not launches()


def test_transforms_have_derivatives_and_are_mapped():
    x, weights = noise(3, 8), noise(5)
    slope = grad(lambda x: (xp.fft.rfft(x).imag * xp.asarray(weights)).sum())
    assert_close(slope(xp.asarray(x[0])), np.fft.rfft(np.eye(8)).imag @ weights)
    assert_close(vmap(lambda x: xp.fft.irfft(xp.fft.rfft(x)))(xp.asarray(x)), x)


def test_only_the_recent_plans_are_kept(monkeypatch):
    monkeypatch.setattr(routines, "_MOST_PLANS", 4)
    monkeypatch.setattr(Fourier.find(), "_plans", {})
    signals = [noise(n, dtype="complex128") for n in range(2, 12)]
    with counting() as calls:
        spectra = [xp.fft.fft(xp.asarray(x)) for x in signals]
        tj.eval(spectra)
    assert 0 < calls["cufftCreate"] - calls["cufftDestroy"] <= 4
    for spectrum, signal in zip(spectra, signals, strict=True):
        assert_close(spectrum, np.fft.fft(signal))


@pytest.mark.parametrize(
    "left, right, dtype",
    [
        ((5,), (5, 2), "float32"),
        ((3, 5), (3, 5, 2), "complex64"),
        ((5,), (3, 5, 2), "float64"),
        ((2, 1, 5), (1, 3, 5, 2), "float64"),
        ((2, 35), (2, 35, 1), "complex128"),  # Too large for a batch of two.
    ],
)
def test_solutions(left, right, dtype):
    a, b = invertible(*left, dtype=dtype), noise(*right, dtype=dtype)
    check(lambda m, a, b: m.linalg.solve(a, b), a, b)


def test_inverses_and_mixed_types():
    check(lambda m, a: m.linalg.inv(a), invertible(3, 5))
    check(lambda m, a, b: m.linalg.solve(a, b), invertible(5, dtype="int32"), np.ones(5, "float32"))


def test_long_stacks_and_wide_sides_are_cut_into_pieces(monkeypatch):
    monkeypatch.setattr(routines, "_MOST_BATCHED", 2)
    monkeypatch.setattr(routines, "MOST_ELEMENTS", 10)
    check(lambda m, a: m.linalg.inv(a), invertible(3, 5))
    check(lambda m, a: m.linalg.inv(a), invertible(5))
    check(lambda m, a: m.linalg.cholesky(a), definite(3, 5))


@pytest.mark.parametrize("shape, dtype", [((5,), "float32"), ((3, 5), "complex128")])
def test_cholesky_reads_one_triangle_and_a_real_diagonal(shape, dtype):
    a = definite(*shape, dtype=dtype)
    spoiled = np.tril(a) + np.triu(noise(5, 5, dtype=dtype), 1)
    spoiled += 1j * np.eye(5) if a.dtype.kind == "c" else 0
    assert_close(xp.linalg.cholesky(xp.asarray(spoiled)), np.linalg.cholesky(a))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_determinants(dtype):
    a = invertible(3, 4, dtype=dtype)
    a[1, 0], a[2, :, 1] = -a[1, 0], 0
    check(lambda m, a: m.linalg.det(a), a)
    sign, logarithm = xp.linalg.slogdet(xp.asarray(a))
    assert_close(sign, np.linalg.slogdet(a)[0])
    assert_allclose(np.asarray(logarithm), np.linalg.slogdet(a)[1], 1e-5)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_of_a_stack_of_solutions(axes):
    a, b = invertible(3, 2, 5), noise(3, 2, 5, 2)
    a, b = (x if axis == 0 else x[:1] for x, axis in zip((a, b), axes, strict=True))
    given = [xp.asarray(x if axis == 0 else x[0]) for x, axis in zip((a, b), axes, strict=True)]
    assert_close(vmap(xp.linalg.solve, axes)(*given), np.linalg.solve(a, b))


def test_derivatives_of_a_solution():
    a, b = invertible(5), noise(5, 2)
    x, inverse = np.linalg.solve(a, b), np.linalg.inv(a)
    slope = grad(lambda a: xp.linalg.solve(a, xp.asarray(b)).sum())(xp.asarray(a))
    assert_close(slope, -inverse.T @ np.ones((5, 2)) @ x.T)
    _, change = jvp(lambda b: xp.linalg.solve(xp.asarray(a), b), (xp.asarray(b),), (xp.asarray(b),))
    assert_close(change, x)


FAILURES = {
    "inv": (invertible, r"inv\(\): Singular matrix.*pinv"),
    "cholesky": (definite, r"cholesky\(\): Matrix is not positive definite.*eigenvalue"),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_a_matrix_that_cannot_be_factorised_raises_at_the_call(name, shape):
    make, message = FAILURES[name]
    a = make(*shape)
    a.reshape(-1, 5, 5)[-1, :, 2] = 0
    tj.set_flag(tj.JitFlag.BoundsCheck, False)
    with pytest.raises(LinAlgError, match=message):
        getattr(xp.linalg, name)(xp.asarray(a))


@pytest.mark.parametrize("name", FAILURES)
def test_where_nothing_may_wait_it_raises_at_the_next_wait(name):
    (make, message), function = FAILURES[name], getattr(xp.linalg, name)
    good, bad = make(3, 5), make(3, 5) * [[[1]], [[0]], [[1]]]
    with tj.scoped_set_flag(tj.JitFlag.ForbidSynchronization, True):
        first, second = function(xp.asarray(good)), function(xp.asarray(bad))
        tj.eval(first, second)
    for read in (tj.sync_thread, second.tolist, vmap(function)(xp.asarray(bad)).tolist):
        with pytest.raises(LinAlgError, match=message):
            read()
    assert_close(first, getattr(np.linalg, name)(good))
    tj.set_flag(tj.JitFlag.BoundsCheck, False)
    is_nan = np.isnan(np.asarray(vmap(function)(xp.asarray(bad))))
    assert is_nan.all((1, 2)).tolist() == is_nan.any((1, 2)).tolist() == [False, True, False]


def test_a_bad_index_spoils_what_a_library_computes_from_it():
    x = noise(8, dtype="complex128")
    good, bad = (xp.fft.fft(xp.asarray(x)[xp.arange(8) + shift]) for shift in (0, 1))
    tj.eval(good, bad)
    for read in (tj.sync_thread, bad.tolist):
        with pytest.raises(IndexError, match="out of range"):
            read()
    assert_close(good, np.fft.fft(x))


def step(m, a, b):
    gram = (b * 2) @ b.T
    sides = m.fft.irfft(m.fft.rfft(gram[:5, :4] + 1))
    return m.linalg.solve(a * 2, sides) + 1


def test_a_frozen_function_replays_its_library_calls():
    frozen, b = tj.freeze(lambda a, b: step(xp, a, b)), noise(65, 250)
    inputs = [(invertible(5) + turn, b / (turn + 1)) for turn in range(4)]
    results = [frozen(*map(xp.asarray, x)) for x in inputs]
    for result, x in zip(results, inputs, strict=True):
        assert_close(result, step(np, *x))
    with pytest.raises(LinAlgError, match="Singular"):
        frozen(xp.asarray(np.zeros((5, 5))), xp.asarray(b)).tolist()
    assert_close(frozen(*map(xp.asarray, inputs[0])), step(np, *inputs[0]))
    assert frozen.n_recordings == 1


@stand_in
def test_the_kernels_between_library_calls_are_replayed_as_graphs():
    def doubled_twice(x):
        for _ in range(2):
            tj.eval(x := x * 2)
        return x

    frozen = tj.freeze(lambda x: doubled_twice(xp.fft.rfft(doubled_twice(x)).real))
    inputs, driver = [noise(8) + turn for turn in range(5)], devices.stand_in()
    results = [frozen(xp.asarray(x)) for x in inputs[:2]]
    calls, waits = driver.calls.copy(), driver.waits
    results += [frozen(xp.asarray(x)) for x in inputs[2:]]
    calls = driver.calls - calls
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], driver.waits) == (6, 0, waits)
    assert_close([x.tolist() for x in results], 16 * np.fft.rfft(inputs).real)


@stand_in
def test_nothing_waits_or_is_copied_to_the_host():
    a, b, driver = xp.asarray(invertible(5)), xp.asarray(noise(65, 250)), devices.stand_in()
    with tj.scoped_set_flag(tj.JitFlag.ForbidSynchronization, True):
        tj.eval(step(xp, a, b))
        before = driver.waits, driver.calls["cuMemcpyDtoHAsync"]
        tj.eval(result := step(xp, a, b))
    assert (driver.waits, driver.calls["cuMemcpyDtoHAsync"]) == before
    del a, b
    tj.flush_malloc_cache()  # The work that is queued still has its temporaries.
    assert_close(result, step(np, invertible(5), noise(65, 250)))


@stand_in
def test_a_library_that_runs_out_of_memory_is_given_the_idle_blocks():
    x = noise(8, dtype="complex128")
    stand_ins().failures["cufftMakePlanMany64"] = Fourier.out_of_memory
    with counting() as calls:
        check(lambda m, x: m.fft.fft(x), x)
    assert calls["cufftDestroy"] == 1


@stand_in
def test_a_failure_names_the_function_and_the_next_call_works():
    spectrum = xp.fft.fft(xp.asarray(x := noise(8, dtype="complex128")))
    stand_ins().failures["cufftXtExec"] = 6
    with pytest.raises(LibraryError, match=r"cufftXtExec failed with the status 6.*LIBRARIES=0"):
        tj.eval(spectrum)
    assert_close(spectrum, np.fft.fft(x))


@stand_in
@pytest.mark.parametrize(
    "name, function",
    [
        ("cublasDgemmStridedBatched_64", lambda x: x @ x),
        ("cufftXtExec", xp.fft.rfft),
        ("cublasDgetrsBatched", xp.linalg.inv),
        ("cusolverDnDpotrf", xp.linalg.inv),
    ],
)
def test_a_library_that_does_nothing_fails_its_self_check(name, function):
    stand_ins().failures[name] = 0
    with pytest.raises(LibraryError, match="failed a self-check"):
        tj.eval(function(xp.asarray(invertible(103))))


@stand_in
def test_without_the_libraries_all_goes_as_before(monkeypatch):
    monkeypatch.undo()
    assert libraries.load("cublas") is None
    with counting() as calls:
        check(lambda m, a: m.fft.rfft(m.linalg.inv(a)), invertible(5))
    assert not calls
