"""The tensor types, and the functions that they share with flat arrays."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto import Float, TensorXb, TensorXf, TensorXf64, TensorXi, TensorXu, UInt32, ad

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 7 % 11
cpu_only = pytest.mark.only("cpu")


def same(tensor, wanted):
    assert tensor.shape == np.shape(wanted)
    assert_allclose(tensor.numpy(), wanted, rtol=1e-5)


def test_constructors_and_protocols():
    t = TensorXf(A)
    for other in (TensorXf(A.tolist()), TensorXf(t.array, shape=A.shape), TensorXf(t)):
        same(other, A)
    same(pickle.loads(pickle.dumps(t)), A)
    same(TensorXf([Float(1, 2), [3, 4]]), [[1, 2], [3, 4]])
    assert (len(t), t.ndim, tj.width(t), tj.shape(t)) == (2, 3, 24, A.shape)
    assert (TensorXf().shape, TensorXf(3).shape, TensorXf(3).item()) == ((0,), (), 3)
    assert repr(TensorXi([[1, 2], [3, 4]])) == "[[1, 2],\n [3, 4]]"
    assert ".. 24 skipped ..,\n" in repr(tj.zeros(TensorXf, (30, 2)))
    assert tj.empty(TensorXf, (2, 3)).state is tj.VarState.Undefined
    assert_array_equal(np.asarray(t), A)


def test_promotion():
    t = TensorXi([[1, 2]])
    assert type(t + 0.5) is type(Float(1) + t) is type(t + [[0.5], [1]]) is TensorXf  # noqa: RUF005
    assert type(np.ones((2, 1)) + t) is TensorXf64
    assert type(t * ad.Float(1)) is ad.TensorXf
    assert type(t > 1) is TensorXb


@cpu_only
def test_conversions_to_and_from_the_numpy_front_end_are_lazy(launches):
    x = xp.asarray(TensorXf(A) + 1)
    t = TensorXf(x.T)
    assert not launches()
    same(t, (A + 1).T)
    (duplicate,), zeros = tj.copy([x]), tj.zeros_like(x)
    x[...] = 5
    assert_array_equal(np.asarray(duplicate), A + 1)
    assert zeros.shape == A.shape and not np.asarray(zeros).any()


def test_a_broadcast_expression_is_one_kernel(launches):
    t, column = TensorXf(A), TensorXf(A[0, :, :1])
    result = tj.select(t > 3, tj.lerp(t, column, 0.5), tj.sqrt(Float(1, 4, 9, 16))) ** 2
    same(result, np.where(A > 3, (A + A[0, :, :1]) / 2, [1, 2, 3, 4]) ** 2)
    assert len(launches()) == 1


@cpu_only
def test_elementwise_functions_agree_with_flat_arrays():
    t, u = TensorXf(A / 11), TensorXu(A)
    calls = [(f, t) for f in (tj.sign, tj.rsqrt, tj.safe_asin, tj.isinf, tj.deg2rad, abs)]
    calls += [(f, t, t) for f in (tj.step, tj.copysign, tj.mulsign, tj.power, tj.hypot)]
    calls += [(tj.fma, t, t, t), (tj.log2i, u), (tj.mul_wide, u, u), (lambda x: x | (x > 3), u)]
    pairs = [(f(*xs), f(*[x.array for x in xs])) for f, *xs in calls]
    pairs.append((tj.reinterpret_array(TensorXu, t), tj.reinterpret_array(UInt32, t.array)))
    tj.eval(pairs)
    for tensor, flat in pairs:
        assert_array_equal(tensor.numpy(), flat.numpy().reshape(A.shape), strict=True)


@cpu_only
def test_only_other_names_see_a_change():
    t = TensorXf(A)
    name, flat, copies = t, t.array, [TensorXf(t), tj.copy(t), copy.copy(t), t[...]]
    t += 1
    same(name, A + 1)
    same(flat, A.ravel() + 1)
    for other in copies:
        same(other, A)


@pytest.mark.parametrize(
    "key", [(1, 2, 3), np.s_[..., None, ::-2], np.s_[[1, 0], :, [-1, 2]]], ids=str
)
def test_indexing_and_assignment(key):
    t, wanted = TensorXf(A), A.copy()
    same(t[key], A[key])
    t[key] += 100
    wanted[key] += 100
    same(t, wanted)


@cpu_only
def test_a_mask_selects():
    t = TensorXf(A)
    t[t > 3] *= Float(1, 2, 3, 4)
    same(t, np.where(A > 3, A * [1, 2, 3, 4], A))


@pytest.mark.parametrize("axis", [1, *[pytest.param(x, marks=cpu_only) for x in (None, (0, 2))]])
def test_reductions(axis):
    t = TensorXf(A)
    same(tj.sum(t, axis), A.sum(axis))
    same(tj.std(t, axis, keepdims=True, ddof=1), A.std(axis, keepdims=True, ddof=1))


@cpu_only
def test_reductions_that_are_built_on_others():
    t = TensorXf(A)
    same(tj.count(t > 3, axis=-1), (A > 3).sum(-1))
    same(tj.argmax(t, axis=1), A.argmax(1))
    same(tj.argmin(t + 1), [A.argmin()])
    same(tj.dot(t, t), (A * A).sum(0))
    assert tj.allclose(t, A) and not tj.allclose(t, A[0])
    with pytest.raises(AssertionError, match=r"index \(1, 0, 0\)"):
        tj.assert_allclose(t, A[0])


def test_scans():
    same(tj.prefix_sum(TensorXf(A)), A.cumsum(0) - A)
    same(tj.cumsum(TensorXf(A), axis=-1), A.cumsum(-1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t + Float(1, 2), "do not broadcast"),
        (lambda t: TensorXf([[1], [2, 3]]), "different shapes"),
        (lambda t: TensorXu([[-1]]), "-1"),
        (lambda t: TensorXf(t.array, (5, 5)), "holds 25"),
        (lambda t: Float(t), "Pass its .array"),
        (lambda t: tj.gather(Float, t, 0), "flat array"),
        (lambda t: tj.gather(TensorXf, t.array, 0), "flat array type"),
        (lambda t: tj.scatter(t, 1, 0), "flat array"),
        (lambda t: tj.scatter(t.array, t, 0), "Pass its .array"),
        (lambda t: tj.block_sum([t], 2), "flat array"),
        (lambda t: tj.block_prefix_sum(t, 2), "flat array"),
        (lambda t: tj.compress(t > 0), "flat array"),
        (lambda t: tj.sum(t, 3), "axis is 3"),
        (lambda t: tj.zeros(TensorXf, (-1, -1)), "from 0"),
        (lambda t: t[:, t > 0], "only index"),
        (lambda t: t[0.5], "cannot index"),
        (lambda t: t.T, "mT"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(TensorXf(A))


def test_a_later_write_to_numpys_array_is_not_seen():
    source = A.copy()
    t = TensorXf(source)
    pending = t * 2
    source[...] = -1
    same(pending, A * 2)
    same(t, A)


def test_a_broadcast_may_have_more_elements_than_32_bits_count():
    side = 70_000
    table = TensorXf(np.arange(side).reshape(side, 1)) - TensorXf(np.arange(side))
    assert tj.width(table) == len(table.array) == side**2
    same(table[-1, :3], [side - 1, side - 2, side - 3])
