"""Results are copies even where there is nothing to do, and NumPy's arrays keep their meaning."""

import warnings

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.misuse.values import Namespace
from tracejit._ops.flat.trees import leaves
from tracejit.auto import Array3f, Array3i, ArrayXf, Complex2f, Float, Matrix3f, UInt32

DEGENERATE = """
    tj.tile(x, 1); tj.repeat(x, 1); tj.ravel(x); tj.unravel(Float, x); tj.reshape(x, 2); +x; x[:]
    tj.concat([x]); tj.split(x, 1); tj.transpose(x); tj.reverse([x, v]); x ** 1; tj.conj(x)
    tj.select(True, x, 0); tj.select(False, 0, v); tj.select(True, [x, v], [x, v]); tj.meshgrid(x)
    tj.select(True, {'a': t}, {'a': t}); tj.full(Float, x, 2); tj.block_sum(x, 1); tj.sum(one)
    tj.sum(v); tj.max(v); tj.sum(v, ()); tj.cumsum(v); tj.tile(v, 1); Array3f(x); v.xx; v[:]
    tj.diag(Array2f(x, x)); tj.sum(t, ()); tj.squeeze(t); tj.ravel(t); t[()]; TensorXf(x); t ** 1
    tj.resample(t, (2,)); tj.convolve(t, [1], axis=()); tj.sort(one); tj.slice(x, slice(None))
"""


@pytest.mark.only("cpu")
def test_no_result_shares_an_array_with_an_argument_or_with_itself():
    names = Namespace()
    given = {"x": "Float(1, 2)", "one": "Float(1)", "v": "Array1f(x)", "t": "TensorXf(x)"}
    for name, source in given.items():
        names[name] = names.value(source)
    taken = {id(x) for x in leaves([names[name] for name in given])}
    for source in DEGENERATE.strip().replace("\n    ", "; ").split("; "):
        found = list(map(id, leaves(result := names.value(source))))
        assert found and len(set(found) - taken) == len(found), (source, result)


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("rows", [2, 3, 5])
def test_numpy_matrices_transform_vectors(lanes, rows):
    rng = np.random.default_rng(0)
    matrix, points = (rng.integers(-4, 5, x).astype(np.float32) for x in ((rows, 3), (3, lanes)))
    v = Array3f(points)
    for got in (matrix @ v, v @ matrix.T, matrix.tolist() @ v, matrix @ ArrayXf(points)):
        np.testing.assert_array_equal(np.asarray(got), matrix @ points, strict=True)
    np.testing.assert_array_equal(matrix / 2 @ Array3i(points), matrix / 2 @ points)
    np.testing.assert_array_equal(matrix[0] @ v, matrix[0] @ points)
    np.testing.assert_array_equal(np.array(2) @ v, 2 * points)
    with pytest.raises(ValueError, match=r"matmul.*3 columns"):
        np.ones((3, 4)) @ v


def test_numpy_operands_of_flat_arrays_and_matrices():
    values = np.array([[1, 2, 0], [0, 1, 3], [4, 0, 1]], np.float32)
    x, m = Float(values[0]), Matrix3f(values)
    assert list(values @ x) == list(x @ values.T) == list(values @ values[0])
    assert list(x @ 2) == list(np.float32(2) @ x) == [2, 4, 0]
    np.testing.assert_array_equal((m ** np.array(2)).numpy()[..., 0], values @ values)
    np.testing.assert_allclose((m ** Float(0.5)).numpy()[..., 0], values**0.5, 1e-6)
    with pytest.raises(ValueError, match="whole power"):
        (m ** Float(2, 0.5)).numpy()
    assert (values @ tj.scalar.Array3f(1, 2, 0)).numpy().tolist() == list(values @ values[0])


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Variable:
    """Such as one in a netCDF file."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_array([0, 1, 2], [0, 0, 1])


ENTRANCES = """
    Float(a); Array3f(a); Array3f([a, a, a]); Array3f([a] * 3, flip_axes=True); TensorXf(a)
    TensorXf([a, a]); Complex2f(a); scalar.Array3f(a); tj.allclose(a, [0, 1, 2]); xp.asarray(a)
    xp.array([[a], [a]]); xp.mean(a); xp.concatenate([a, a]); xp.full(3, a); xp.zeros(a)
    xp.add(xp.ones(3), a); xp.histogram(xp.ones(3), a); xp.from_dlpack(a); xp.ones(3)[a]
    Float(1, 2, 3) * a; tj.gather(Float, Float(1, 2, 3), a); a @ Array3f(1); [a, a] @ Array3f(1)
    tj.convolve(Float(1, 2, 3), a); Texture1f(a.reshape(3, 1)); xp.ones(3).fill(a)
"""


@pytest.mark.only("cpu")
def test_masks_and_units_are_not_dropped():
    names = Namespace()
    for source in ENTRANCES.strip().replace("\n    ", "; ").split("; "):
        names["a"] = np.ma.masked_array([0, 1, 2], [0, 0, 1])
        with pytest.raises(TypeError, match="masks 1 of its 3"):
            names.value(source)
        names["a"] = np.ma.masked_array([0, 1, 2])
        names.value(source)
    for make in (Float, Array3f, xp.asarray):
        with pytest.raises(TypeError, match="masks 1"):
            make(Variable())
        with pytest.raises(TypeError, match="arithmetic of its own"):
            make(np.ones(3).view(Metres))
        with pytest.raises(TypeError, match="MaskedConstant"):
            make([1.0, 2.0, np.ma.masked])


def test_a_numpy_matrix_multiplies_as_one():
    values = np.array([[1.0, 2], [3, 4]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        matrix = np.matrix(values.T)
    assert (xp.asarray(values) * matrix).tolist() == (values @ values.T).tolist()
    assert (matrix * xp.asarray(values)).tolist() == (values.T @ values).tolist()
    with pytest.raises(TypeError, match="matrix product"):
        matrix * tj.auto.TensorXf(values)


def test_float_indices_are_rounded_down():
    source, index = Float(5, 6, 7, 8), Float(1.9, 0, np.nan)
    assert list(tj.gather(Float, source, index, index >= 0)) == [6, 5, 0]
    assert list(tj.gather(Float, source, np.array([3.0, 0.5]))) == [8, 5]
    assert tj.gather(Complex2f, source, 1.0).numpy().tolist() == [7 + 8j]
    counts = tj.zeros(UInt32, 2)
    tj.scatter_add(counts, 1, Float(0.2, 0.5, 1.5))
    tj.scatter_inc(counts, Float(1.5))
    assert list(counts) == [2, 2]


@pytest.mark.parametrize("bad", [np.nan, -0.5, -1, 2.0**32, 1e30, -np.inf])
def test_float_indices_out_of_range_raise(bad):
    with pytest.raises(IndexError):
        list(tj.gather(Float, Float(5, 6), Float(1, bad)))
    target = Float(5, 6)
    tj.scatter(target, 0, Float(1, bad))
    with pytest.raises(IndexError):
        list(target)
