"""Vectors: making them, their components, operators, reductions and shapes."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tracejit import scalar
from tracejit._ops.flat.trees import leaves
from tracejit.auto import (
    Array0f,
    Array1f,
    Array2f,
    Array3b,
    Array3f,
    Array3f64,
    Array3i,
    Array3u,
    Array4f,
    Array22f,
    Array33f,
    Array43f,
    ArrayXf,
    Bool,
    Complex2f,
    Float,
    Float64,
    Int,
    Matrix2f,
    TensorXf,
    UInt32,
    ad,
)  # fmt: skip
from tracejit.ir import ops

rng = np.random.default_rng(0)
A, B = rng.uniform(0.5, 2, (2, 3, 5)).astype(np.float32)
cpu_only = pytest.mark.only("cpu")


def same(*pairs):
    """Each result beside what NumPy gives. They share kernels."""
    tj.eval([found for found, _ in pairs])
    for place, (found, wanted) in enumerate(pairs):
        assert found.shape == np.shape(wanted), place
        assert_allclose(found.numpy(), wanted, rtol=2e-5, atol=1e-6, err_msg=str(place))


def test_construction():
    x, column = Float(1, 2, 3), [[1], [2], [3]]
    same(
        (Array3f(1, 2, 3), column),
        (Array3f([1, 2, 3]), column),
        (Array3f(np.arange(1, 4)), column),
        (Array3f(scalar.Array3i(1, 2, 3)), column),
        (Array3f(scalar.ArrayXf(1, 2, 3)), column),
        (Array3f(x), [[1, 2, 3]] * 3),
        (Array3f(x, 0, [4, 5, 6]), [[1, 2, 3], [0, 0, 0], [4, 5, 6]]),
        (Array3f(A), A),
        (Array3f(A.T, flip_axes=True), A),
        (Array3f(TensorXf(A)), A),
        (Array3f(TensorXf(A.T), flip_axes=True), A),
        (Array3f(xp.asarray(A.T), flip_axes=True), A),
        (Array3f(xp.asarray(A)), A),
        (Array3i(Array3f(A * 9)), (A * 9).astype(int)),
        (ArrayXf(A), A),
        (Complex2f(A[0]).array, [A[0], [0] * 5]),
        (ArrayXf(x), [[1, 2, 3]]),
        (Array43f(Array3f(A)), [A] * 4),
        (TensorXf(Array3f(A)), A),
        (TensorXf(Array3f(x, 0, 1), flip_axes=True), [[1, 0, 1], [2, 0, 1], [3, 0, 1]]),
        (tj.full(Array3f, (1, 2, 3), 2), [[1, 1], [2, 2], [3, 3]]),
        (tj.ones(ArrayXf, (5, 2)), np.ones((5, 2))),
        (tj.zeros_like(Array22f(x)), np.zeros((2, 2, 3))),
    )
    assert_array_equal(np.asarray(xp.asarray(Array3f(A))), A)
    assert_array_equal(np.asarray(xp.asarray(Complex2f(A[:2]))), A[0] + 1j * A[1])
    assert (Array3f().shape, Array0f().shape, ArrayXf().shape) == ((3, 0), (0, 0), (0, 0))
    assert tj.zeros(Array3f, 9).state is tj.VarState.Literal
    assert tj.empty(Array3f, 9).state is tj.VarState.Undefined
    assert tj.opaque(Array3f, 2, 9).state is tj.VarState.Evaluated


@cpu_only
@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Array3f(1, 2), "3 components, and got 2"),
        (lambda: Array3f(Array2f(1)), "3 components, and got 2"),
        (lambda: Array3f(A.T), "flip_axes"),
        (lambda: Array3f("abc"), "from a str"),
        (lambda: Array3f(1j), "complex"),
        (lambda: Array3u(-1), "does not fit"),
        (lambda: Float(Array3f(1)), "ravel"),
        (lambda: scalar.Array3f(Array3f(1)), "slice"),
        (lambda: Array3f(1) + Array4f(1), "Array3f and Array4f"),
        (lambda: Array3f(1) + TensorXf(1), "Array3f and TensorXf"),
        (lambda: ArrayXf(1, 2) + ArrayXf(1, 2, 3), "2 and 3 components"),
        (lambda: tj.dot(ArrayXf(1, 2), ArrayXf(1, 2, 3)), "2 and 3 components"),
        (lambda: Array3i(1) / 2, "takes floats"),
        (lambda: bool(Array3b(True)), "all"),
        (lambda: Array2f([1, 2], [1, 2, 3]).shape, "ragged"),
        (lambda: Array3f(1).w, "does not have"),
        (lambda: Array3f(1)[UInt32(0)], "gather"),
        (lambda: Array3f(1)[:, 0], "last index"),
        (lambda: tj.zeros(Array3f, (5, 3)), "components first"),
        (lambda: tj.sum(Array3f(1), keepdims=True), "tensor"),
        (lambda: tj.sum(Array3f(1), axis=2), "out of range"),
        (lambda: tj.select(Float(1), Array3f(1), 0), "mask"),
        (lambda: tj.unravel(Array3f, Float(1, 2)), "not divisible"),
        (lambda: tj.arange(Array3f, 3), "flat array type"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(RuntimeError, match=message):
        attempt()


@cpu_only
def test_promotion():
    assert type(Array3i(1) + 0.5) is type(Float(1) * Array3u(1)) is Array3f
    assert type(scalar.Array3i(1) + Float(1)) is type(Array3i(1) + [Float(1), 1, 1]) is Array3f  # noqa: RUF005
    assert type(Array3f(1) * Float64(1)) is type(Array3f(1) + np.ones(3)) is Array3f64
    assert type(Array3f(1) * scalar.Array3f64(1)) is Array3f64
    assert type(Array3f(1) * ad.Float(1)) is ad.Array3f
    assert type(Array3f(1) + ArrayXf(1)) is type(Float(1) + scalar.ArrayXf(1, 2)) is ArrayXf
    assert type(Array3f(1) + Array33f(1)) is Array33f
    assert type(Array3f(1) < 2) is type(Bool(True) & Array3b(True)) is Array3b
    assert type(tj.select(Array3b(True), 1, 2)) is Array3i


@pytest.mark.parametrize(("cls", "size"), [(Array3f, 3), (Array2f, 2), (ArrayXf, 3)])
def test_operators_match_numpy(cls, size):
    a, b, pairs = A[:size], B[:size], []
    u, v, numbers = cls(a), cls(b), [1.0, 2.0, 4.0][:size]
    column = np.array(numbers)[:, None]
    for name in ("add", "sub", "mul", "truediv", "lt", "ge"):
        op = getattr(operator, name)
        for other, value in ((v, b), (v.y, b[1]), (1.25, 1.25), (numbers, column)):
            pairs += [(op(u, other), op(a, value)), (op(other, u), op(value, a))]
            if hasattr(operator, f"i{name}"):
                pairs.append((getattr(operator, f"i{name}")(+u, other), op(a, value)))
    same(*pairs, (-u, -a), (abs(-u), a), (u**3, a**3))


def test_functions_go_component_by_component():
    u, v, i = Array3f(A), Array3f(B), Array3u(A * 50)
    bits = (A * 50).astype(np.uint32)
    same(
        (tj.sqrt(u), np.sqrt(A)),
        (tj.atan2(u, v.x), np.arctan2(A, B[0])),
        (tj.lerp(u, v, 0.25), A + (B - A) / 4),
        (tj.fma(2, u, v.z), 2 * A + B[2]),
        (tj.clip(u, 1, v), np.minimum(np.maximum(A, 1), B)),
        (tj.sign(u - v), np.sign(A - B)),
        (tj.select(u.x > 1, u, v), np.where(A[0] > 1, A, B)),
        (tj.select(u > v, u, 0), np.where(A > B, A, 0)),
        (tj.select(u > v, v.x, u.y), np.where(A > B, B[0], A[1])),
        (u & (v.x > 1), np.where(B[0] > 1, A, 0)),
        (i | (v > 1), np.where(B > 1, np.uint32(2**32 - 1), bits)),
        ((i >> 1) ^ i // 3, (bits >> 1) ^ bits // 3),
        (tj.reinterpret_array(Array3u, u), A.view(np.uint32)),
        (ArrayXf(2) * ArrayXf(A), 2 * A),
        (Array1f(2) * u, 2 * A),
        (Array33f(u, v, u) * v, np.array([A, B, A]) * B),
    )


def test_assigning_to_a_component_leaves_the_old_one_alone():
    v, m = Array3f(A), Array33f(A, B, A)
    first, second = v.x, v.y
    v.x, v.y = v.y, v.x
    m[0], m[1] = m[1], m[0]
    m[2, 0], m[2, 1] = m[2, 1], m[2, 0]
    same((v, A[[1, 0, 2]]), (first, A[0]), (second, A[1]), (m, np.array([B, A, A[[1, 0, 2]]])))
    third = v.z
    v += 1
    v[v.x > 0] = 5
    assert third is v.z


def test_assignment_changes_the_vector_in_place():
    v = Array3f(A)
    alias, before = v, Array3f(v)
    wanted = A.copy()
    v.x = 1
    v[1] += v.z
    v.zx = v.xz
    v[v.y > 2.5] = Array3f(B)
    v[v > 1.5] -= 1
    v *= v.x
    v[1:] = Float(B[0]) + v[:2]
    wanted[0] = 1
    wanted[1] += wanted[2]
    wanted[[2, 0]] = wanted[[0, 2]]
    wanted = np.where(wanted[1] > 2.5, B, wanted)
    wanted[wanted > 1.5] -= 1
    wanted = wanted * wanted[0]
    wanted[1:] = B[0] + wanted[:2]
    assert v is alias
    same((v, wanted), (before, A), (v.zyxxy, wanted[[2, 1, 0, 0, 1]]))


@cpu_only
def test_results_and_copies_share_no_component():
    x = Float(1, 2)
    v = Array3f(x)
    results = [v, +v, copy.copy(v), copy.deepcopy(v), v.xyz, v[:], v[v > 0], Array3f(v)]
    results += [tj.select(True, v, v), tj.reverse(v), tj.full(Array3f, v, 2), Array33f(v)]
    results += [tj.sum(v, axis=()), tj.cumsum(v), Complex2f(x, x).array, tj.conj(v), v**1]
    handles = [x, tj.sum(Array1f(x)), *leaves(results)]
    assert len(set(map(id, handles))) == len(handles)


@cpu_only
def test_in_place_operators_that_change_the_type_or_length():
    i = alias = Array3i(1)
    i += 0.5
    assert type(i) is Array3f and alias.numpy().tolist() == [[1]] * 3
    grown = alias = ArrayXf(1)
    grown += ArrayXf(1, 2, 3)
    filled = Array2f([1, 2, 3], 4)
    filled[:] = 0
    assert filled.shape == (2, 3) and tj.zeros_like((filled, 1.5))[1] == 0
    assert grown is alias and grown.numpy().tolist() == [[2], [3], [4]]


@cpu_only
@pytest.mark.parametrize("cls", [Array3f, Array2f, ArrayXf])
def test_operators_round_as_numpys_do(cls):
    rows = np.random.default_rng(0).standard_normal((2 if cls is Array2f else 3, 50), np.float32)
    rows[:, 0] = 1e-40  # Its reciprocal overflows.
    a, first = cls(rows), rows[0]
    total = +a
    total += a * a.x
    total /= a.x
    found = [a * a + a, a - a * a, a / a.x, total]
    wanted = [rows * rows + rows, rows - rows * rows, rows / first, (rows + rows * first) / first]
    np.testing.assert_array_equal(found, wanted)
    assert tj.dot(a, a)._node.op is ops.MULADD


@cpu_only
def test_reductions_and_scans():
    u, v, grid = Array3f(A), Array3f(B), np.array([A, B, A * B])
    nested = Array33f(grid)
    same(
        (tj.sum(u), A.sum(0)),
        (tj.prod(u), A.prod(0)),
        (tj.max(u, axis=-1), A.max(1, keepdims=True)),
        (tj.min(u, axis=None), [A.min()]),
        (tj.mean(u), A.mean(0)),
        (tj.mean(Array2f([1, 2], 4), axis=1), [[1.5], [4]]),
        (tj.std(u), A.std(0)),
        (tj.var(u, axis=1), A.var(1, keepdims=True)),
        (tj.sum(nested, axis=1), grid.sum(1)),
        (tj.sum(nested, axis=(0, 2)), grid.sum((0, 2))[:, None]),
        (tj.count(nested > 1), (grid > 1).sum(0)),
        (tj.any(u > 1.8), (A > 1.8).any(0)),
        (tj.dot(u, v), (A * B).sum(0)),
        (u @ [1, 0, 2], A[0] + 2 * A[2]),
        (tj.norm(u), np.linalg.norm(A, axis=0)),
        (tj.squared_norm(u, axis=1), (A * A).sum(1, keepdims=True)),
        (tj.cumsum(u, reverse=True), A[::-1].cumsum(0)[::-1]),
        (tj.prefix_sum(u), A.cumsum(0) - A),
        (tj.cumsum(u, axis=1), A.cumsum(1)),
        (tj.block_sum(u, 3), np.add.reduceat(A, [0, 3], 1)),
        (tj.sum(ArrayXf()), [0]),
    )
    assert tj.allclose(u, A) and not tj.allclose(u, v)


def test_shapes():
    u, flat = Array3f(A), Float(A.ravel())
    same(
        (tj.ravel(u), A.T.ravel()),
        (tj.ravel(u, "C"), A.ravel()),
        (tj.ravel(Matrix2f([1, 5], 2, 3, 4)), [1, 3, 2, 4, 5, 3, 2, 4]),
        (tj.unravel(Array3f, flat), A.reshape(5, 3).T),
        (tj.unravel(Array3f, flat, "C"), A),
        (tj.reshape(ArrayXf, u, (5, -1)), A.reshape((5, 3), order="F")),
        (tj.reshape(u, 2, shrink=True), A[:, :2]),
        (tj.reverse(u), A[::-1]),
        (tj.tile(u, 2), np.tile(A, 2)),
        (tj.repeat(u, 2), np.repeat(A, 2, 1)),
        (tj.slice(u, Int(4, 0)), A[:, [4, 0]]),
    )
    assert (len(u), u.ndim, tj.width(u), tj.shape([u, u])) == (3, 2, 5, (2, 3, 5))
    assert tj.ravel(Array3f()).shape == (0,)


def test_printing_and_pickling():
    v = Array3f([1, 2], 0.5, [5, 6])
    assert repr(v) == "[[1, 0.5, 5],\n [2, 0.5, 6]]"
    assert repr(Array1f(Float(range(99)))).split("\n")[3:5] == [" .. 93 skipped ..,", " [96],"]
    assert repr(Matrix2f(1, 2, 3, 4)) == "[[[1, 2],\n  [3, 4]]]"
    assert repr(Complex2f([1, 0, 0], [-2, 1, 0])) == "[1-2j,\n 1j,\n 0]"
    assert (repr(Array3f()), repr(Array2f([1, 2], [1, 2, 3]))) == ("[]", "[ragged array]")
    for value in (v, Matrix2f(1, 2, 3, [4, 5]), Complex2f(1, 2), ArrayXf(), scalar.Matrix3f(2)):
        back = pickle.loads(pickle.dumps(value))
        assert type(back) is type(value)
        assert_array_equal(back.numpy(), value.numpy())
