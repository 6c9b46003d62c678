"""Making arrays, and questions about types, against NumPy."""

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.against_numpy import agree, same

ANYWHERE = {
    "filled": lambda m: [m.zeros((2, 0)), m.ones(3, bool), m.full((2, 2), 1 - 2j)],
    "arange": lambda m: [m.arange(7), m.arange(9, -4, -2), m.arange(0.5, 2.2, 0.25)],
    "linspace": lambda m: [m.linspace(0, 1, 7), m.linspace(1j, 2, 7, endpoint=False)],
    "eye": lambda m: [m.eye(3, 4, k=1), m.eye(3, 4, k=-5, dtype=m.int8)],
    "triangles": lambda m: [m.tril(x := m.asarray(np.arange(24).reshape(2, 3, 4)), -1), m.triu(x)],
}
ON_THE_CPU = {
    "full": lambda m: [m.full((2, 3), [1, 2, 3]), m.full(2, np.float32(2)), m.full(2, 2.7, int)],
    "like": lambda m: [
        m.zeros_like([[1, 2]]), m.ones_like(m.zeros(2, m.int8), shape=(3, 1)),
        m.full_like(m.zeros(2, m.uint8), 7.5),
    ],
    "narrow ranges": lambda m: [
        m.arange(-128, 128, dtype=m.int8), m.arange(255, -1, -1, dtype=m.uint8),
        m.arange(2**64 - 1, 2**64 - 9, -3, dtype=m.uint64), m.arange(2, dtype=bool),
    ],
    "odd ranges": lambda m: [
        m.arange(3, 1), m.arange(0, 1e-300, 1e300), m.arange(0.5, 5, 1.5, dtype=int),
        m.arange(3, dtype=complex),
    ],
    "few points": lambda m: [m.linspace(-3, 2, n, dtype=int) for n in (0, 1, 4)],
    "array ends": lambda m: m.linspace(m.asarray([0.0, 1.0]), 5, 3, retstep=True, axis=-1),
    "logspace": lambda m: [m.logspace(0, 3, 4), m.logspace(0, 3, 4, base=2)],
    "diag": lambda m: [m.diag(m.asarray([1, 2]), k) for k in (-1, 0, 2)],
    "diagonals": lambda m: [m.diag(m.asarray(np.arange(6).reshape(2, 3)), k) for k in (-1, 1, 5)],
    "grids": lambda m: [
        *m.meshgrid([1, 2], [3.0, 4, 5]), *m.meshgrid([1, 2], [3], indexing="ij", sparse=True),
        m.indices((2, 3)), m.identity(2),
    ],
    "array": lambda m: [m.array([1, 2], ndmin=3), m.array(2.5, m.float32)],
}  # fmt: skip


@pytest.mark.parametrize("name", ANYWHERE)
def test_values(name):
    agree(ANYWHERE[name])


@pytest.mark.only("cpu")
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_corners(name):
    agree(ON_THE_CPU[name])


@pytest.mark.only("cpu")
def test_formulas_take_no_memory():
    n = 2**20
    assert xp.eye(n)[n - 1, n - 1] == 1
    assert xp.arange(2**40)[-1] == 2**40 - 1


@pytest.mark.only("cpu")
def test_a_new_size_compiles_nothing(launches):
    def run(n):
        tj.eval(xp.eye(n, k=n // 3) * xp.linspace(0, n, n) + xp.arange(n, 0, -1))
        return launches()

    run(20)
    (kernel,) = run(31)
    assert kernel["cache_hit"]


def test_empty_takes_assignments():
    x = xp.empty((2, 2), complex)
    x[0], x[1] = 1j, 2
    same(x, np.array([[1j, 1j], [2, 2]]))


def test_devices():
    info = xp.__array_namespace_info__()
    assert xp.zeros(1).device == info.default_device() in info.devices()
    x = xp.ones(2, device="cpu")
    made = [
        xp.zeros_like(x),
        xp.full(2, x),
        xp.tril(x),
        xp.linspace(x, 1, 2),
        xp.indices((2,), device="cpu"),
    ]
    assert {y.device for y in made} == {"cpu"}
    assert xp.astype(x, int, device=info.default_device()).device == info.default_device()


@pytest.mark.only("cpu")
def test_questions_about_types():
    x = xp.zeros(1, xp.float32)
    assert xp.result_type(x, 1.0) == xp.float32
    assert xp.result_type(x, 1j, xp.int8) == xp.complex64
    assert xp.can_cast(x, xp.float64) and not xp.can_cast(x, xp.int64)
    assert xp.isdtype(x.dtype, ("bool", "real floating")) and not xp.isdtype(x.dtype, xp.float64)
    assert type(xp.finfo(x).eps) is float and xp.finfo(xp.complex64) == xp.finfo(x)
    assert xp.iinfo(xp.uint64).max == 2**64 - 1
    assert xp.astype(x, x.dtype, copy=False) is x and xp.astype(x, x.dtype) is not x


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("zeros", (-1,), ValueError),
        ("empty", ((2, 2.5),), TypeError),
        ("ones", (2, "U3"), TypeError),
        ("full", (2, 300, xp.int8), OverflowError),
        ("full", (2, [1, 2, 3]), ValueError),
        ("arange", (0, 5, 0), ZeroDivisionError),
        ("arange", (xp.inf,), ValueError),
        ("arange", ("5",), TypeError),
        ("linspace", (0, 1, -1), ValueError),
        ("linspace", (0, 1, 2.0), TypeError),
        ("eye", (-1,), ValueError),
        ("diag", (1,), ValueError),
        ("finfo", (xp.int8,), ValueError),
        ("iinfo", (xp.float32,), ValueError),
        ("isdtype", (xp.int8, "whole"), ValueError),
    ],
)
def test_bad_input(name, arguments, error):
    with pytest.raises(error, match=rf"^{name}\(\)"):
        getattr(xp, name)(*arguments)
