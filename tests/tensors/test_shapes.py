"""The functions that rearrange, join, multiply and sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracejit as tj
from tracejit.auto import Float, TensorXf, TensorXf16, TensorXi, UInt32

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 7 % 11
cpu_only = pytest.mark.only("cpu")


def same(found, wanted):
    assert found.shape == np.shape(wanted)
    assert_array_equal(found.numpy(), wanted)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("transpose", ()),
        ("tile", ((2, 1, 1, 2),)),
        *[
            pytest.param(*case, marks=cpu_only)
            for case in [
                ("swapaxes", (0, -2)),
                ("moveaxis", ((0, 1), (2, 0))),
                ("expand_dims", ((0, -1),)),
                ("squeeze", ()),
                ("reshape", ((4, -1), "F")),
                ("ravel", ("F",)),
                ("repeat", (2,)),
                ("repeat", ([2, 0, 1], 1)),
                ("take", ([2, 0], 1)),
                ("sort", (1,)),
            ]
        ],
    ],
)
def test_as_in_numpy(name, arguments):
    same(getattr(tj, name)(TensorXf(A), *arguments), getattr(np, name)(A, *arguments))


@cpu_only
@pytest.mark.parametrize("name", ["stack", "vstack", "hstack", "dstack", "column_stack"])
def test_stacking(name):
    for a in (A[0, 0], A[0]):
        same(getattr(tj, name)([TensorXf(a), TensorXf(a + 1)]), getattr(np, name)([a, a + 1]))


def test_concat_undoes_a_split():
    parts = tj.array_split(TensorXf(A), 5, axis=-1)
    assert [x.shape for x in parts] == [x.shape for x in np.array_split(A, 5, axis=-1)]
    same(tj.concat(parts, axis=-1), A)


@cpu_only
def test_flat_arrays_stay_flat_and_fuse(launches):
    x = Float(1, 2, 3)
    y = tj.reshape(tj.tile(tj.repeat(tj.reverse(x), 2), 2), 7, shrink=True)
    assert type(y) is type(tj.concat([x, x])) is type(tj.sort(x)) is Float
    launches()
    same(y, [3, 3, 2, 2, 1, 1, 3])
    assert len(launches()) == 1
    assert tj.opaque_width(x).state is tj.VarState.Evaluated and tj.opaque_width(x)[0] == 3


@cpu_only
def test_positions():
    same(tj.take_interp(TensorXf(A), Float(0.5, 2), 1), np.stack([A[:, :2].mean(1), A[:, 2]], 1))
    shape, index = tj.slice_index(UInt32, (2, 3), (tj.newaxis, ..., slice(1, None)))
    assert (shape, list(index)) == ((1, 2, 2), [1, 2, 4, 5])


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 1, 3, 4), (3, 4, 2)), ((3, 4), (4,)), ((4,), (2, 4, 3)), ((16, 16), (16, 16))],
)
def test_matmul(left, right):
    a, b = (np.random.default_rng(0).integers(0, 5, shape) for shape in (left, right))
    same(TensorXf(a) @ TensorXf(b), a @ b)


@cpu_only
def test_matmul_transposes_and_widens():
    same(tj.matmul(TensorXf(A), TensorXi(A), At=True), A.swapaxes(1, 2) @ A)
    same(Float(1, 2, 3) @ TensorXf(A[0]), [1, 2, 3] @ A[0])
    same(TensorXf16([300, -300]) @ TensorXf16([300, 300]), 0)


@cpu_only
def test_argsort_and_median():
    same(tj.argsort(TensorXf(A), descending=True), np.argsort(-A, kind="stable"))
    rows = A.swapaxes(0, 1).reshape(3, 8)
    values, index = tj.median(TensorXf(A), (0, 2), return_index=True)
    same(values, np.sort(rows)[:, 3])
    same(index, np.argsort(rows, kind="stable")[:, 3])
    same(tj.median(Float(4, 1, 3, 2)), [2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: tj.reshape(t, (5, -1)), "cannot become"),
        (lambda t: tj.reshape(t.array, (4, 6)), "Name a tensor type"),
        (lambda t: tj.concat([t, t[0]]), "do not fit"),
        (lambda t: tj.concat([t, TensorXi(t)]), "one type"),
        (lambda t: tj.stack([]), "empty"),
        (lambda t: tj.split(t, 3), "array_split"),
        (lambda t: tj.squeeze(t, 0), "extent 1"),
        (lambda t: tj.transpose(t, (0, 0, 1)), "twice"),
        (lambda t: tj.tile(t, -1), "-1 times"),
        (lambda t: t @ t, "do not fit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(TensorXf(A))
