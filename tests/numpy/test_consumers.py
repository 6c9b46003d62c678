"""Other libraries, and our typed functions, take these arrays where they take NumPy's."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tracejit.auto.ad import TensorXf64

VALUES = np.linspace(-0.9, 0.8, 24).reshape(4, 6)
on_cpu = pytest.mark.only("cpu")


@on_cpu
@pytest.mark.parametrize("first", ["einops", "tracejit.numpy"])
def test_einops_whichever_is_imported_first(first):
    pytest.importorskip("einops")
    run_python(f"""
        import {first}
        import einops, numpy as np, tracejit.numpy as xp
        a = np.arange(24.0).reshape(4, 6)
        for call in (
            lambda x: einops.rearrange(x, "a (b c) -> c (a b)", c=2),
            lambda x: einops.reduce(x, "a b -> a", "mean"),
            lambda x: einops.repeat([x, x], "n a b -> n a b c", c=2),
        ):
            found = call(xp.asarray(a))
            assert isinstance(found, xp.ndarray) and found.tolist() == call(a).tolist()
    """)


@on_cpu
@pytest.mark.parametrize("first", ["einops._backends", "tracejit.numpy"])
def test_an_einops_with_other_private_names_still_imports(first, tmp_path):
    (tmp_path / "einops").mkdir()
    for name in ("__init__", "_backends"):
        (tmp_path / "einops" / f"{name}.py").touch()
    run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import {first}
        import einops._backends, tracejit.numpy as xp
        assert xp.arange(3).tolist() == [0, 1, 2]
    """)


@on_cpu
def test_xarray_rolls_and_pandas_masks():
    xarray, pandas = pytest.importorskip("xarray"), pytest.importorskip("pandas")
    x = xp.asarray(VALUES)
    rolled = [xarray.DataArray(y, dims=("a", "b")).rolling(b=3).mean() for y in (x, VALUES)]
    assert_allclose(rolled[0].values, rolled[1].values)
    frame = pandas.DataFrame(VALUES)  # Its columns 0 and 1 are equal to False and True.
    for chosen in (frame, frame.loc, frame[2]):
        assert chosen[x[:, 0] > 0].equals(chosen[VALUES[:, 0] > 0])
    frame["mask"] = x[:, 0] > 0
    assert frame["mask"].tolist() == [False, False, False, True]


@on_cpu
def test_matplotlib_counts_and_jax_takes_a_view():
    figure, jax = pytest.importorskip("matplotlib.figure"), pytest.importorskip("jax")
    x = xp.asarray(VALUES, xp.float32)
    counts = figure.Figure().subplots().hist(x.ravel(), bins=4)[0]
    assert_array_equal(counts, np.histogram(np.asarray(x), 4)[0])
    for key in (np.s_[:, 1:3], np.s_[1], np.s_[::-1]):
        assert_array_equal(jax.numpy.from_dlpack(x[key]), np.asarray(x)[key])


TYPED = """
    erf erfinv lgamma sin rsqrt safe_sqrt sign isnan square maximum step copysign mulsign power clip
    lerp fma sum mean std argmax norm cumsum sort linear_to_srgb
"""


@pytest.mark.parametrize("name", TYPED.split())
def test_typed_functions_treat_them_as_tensors(name):
    function = getattr(tj, name)
    count = sum(x.default is x.empty for x in inspect.signature(function).parameters.values())
    operands = [VALUES + 0.05 * place for place in range(count)]
    found = function(*map(xp.asarray, operands))
    assert isinstance(found, xp.ndarray)
    assert_array_equal(
        np.asarray(found).ravel(), function(*map(TensorXf64, operands)).numpy().ravel()
    )


def test_a_typed_function_keeps_the_derivative():
    x = xp.asarray(VALUES)
    tj.enable_grad(x)
    tj.backward(tj.select(x > 0, tj.erf(x), 0).sum())
    slope = 2 / np.sqrt(np.pi) * np.exp(-(VALUES**2)) * (VALUES > 0)
    assert_allclose(np.asarray(tj.grad(x)), slope)
