"""The type modules, their stubs, the scalar types, and the questions that can be asked of types."""

import math
import operator
import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracejit as tj
from tests.support.processes import ROOT
from tracejit import llvm, scalar

pytestmark = pytest.mark.only("cpu")
MODULES = [llvm, llvm.ad, tj.cuda, tj.cuda.ad, scalar]


def classes(module):
    return {x for x in vars(module).values() if isinstance(x, type) and tj.is_array_v(x)}


def test_the_stubs_are_current():
    for path, text in runpy.run_path(ROOT / "tools/write_stubs.py")["stubs"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run tools/write_stubs.py."


def test_importing_makes_no_class():
    code = "from tracejit._ops.flat.families import *; assert not any(TYPE_MODULES.values())"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_class_is_where_its_name_says(module):
    assert len(classes(module)) == 162 - 12 * (module is scalar)
    for cls in classes(module):
        assert (getattr(module, cls.__name__), cls.__module__) == (cls, module.__name__)
        related = {tj.mask_t(cls), tj.array_t(cls), tj.leaf_t(cls), tj.tensor_t(cls)}
        assert related <= classes(module) and cls.__name__ in dir(module)
        assert tj.replace_type_t(tj.float64_array_t(cls), tj.type_v(cls)) is cls
    with pytest.raises(AttributeError, match="Array5f"):
        module.Array5f  # noqa: B018


@pytest.mark.parametrize("module", [llvm, scalar], ids=["llvm", "scalar"])
def test_every_class_makes_arrays_as_its_traits_say(module):
    for cls in classes(module) - {x for x in classes(module) if tj.is_tensor_v(x)}:
        zeros = tj.zeros(cls, 2)
        assert type(zeros) is cls and len(zeros.shape) == tj.depth_v(cls) == cls().ndim
        assert tj.size_v(cls) in (len(zeros), tj.Dynamic) and not zeros.numpy().any()
        assert all(type(item) is tj.value_t(cls) for item in zeros)


def test_traits():
    assert " ".join(llvm.ad.Array3f.__meta__.split()) == (
        "ArrayMeta[ type=float32, backend=llvm, is_jit=1, is_vector=1, is_diff=1, shape=(3, *) ]"
    )
    assert tj.is_special_v(llvm.Complex2f) and not tj.is_vector_v(llvm.Matrix2f(1))
    assert tj.is_dynamic_v(scalar.ArrayXf) and not tj.is_jit_v(scalar.ArrayXf)
    assert tj.is_unsigned_v(llvm.Array3u) and tj.is_float_v(1.5) and not tj.is_arithmetic_v("x")
    assert tj.backend_v(tj.cuda.Matrix3f) is tj.JitBackend.CUDA
    assert tj.detached_t(tj.diff_array_t(llvm.Matrix43f)) is llvm.Matrix43f
    assert tj.matrix_t(llvm.Array334f) is llvm.Matrix34f and tj.matrix_t(llvm.Float) is None
    assert tj.uint_array_t(scalar.Array3f64) is scalar.Array3u64 and tj.uint_array_t(float) is int
    assert tj.replace_shape_t(llvm.Float, (2, 2, -1), "matrix") is llvm.Matrix2f
    assert tj.expr_t(scalar.Array3i, llvm.ad.Float, 1) is llvm.ad.Array3f
    assert tj.expr_t(bool, 1.5) is tj.reinterpret_array_t(int, tj.VarType.Float32) is float
    for attempt in (
        lambda: tj.expr_t(llvm.Array2f, llvm.Array3f),
        lambda: tj.expr_t(llvm.Float, None),
        lambda: tj.replace_shape_t(llvm.Float, (2, 3, -1), "matrix"),
        lambda: tj.float_array_t(llvm.Int8),
    ):
        with pytest.raises(TypeError):
            attempt()


@pytest.mark.parametrize("suffix", ["f16", "f", "f64"])
def test_scalar_floats_have_the_bits_of_their_type(suffix):
    cls, rng = getattr(scalar, f"Array4{suffix}"), np.random.default_rng(3)
    kind = cls().numpy().dtype
    special = np.array([[1, 0, np.finfo(kind).max, -0.0], [0, 0, np.finfo(kind).max, 1]], kind)
    with tj.scoped_set_flag(tj.JitFlag.KernelHistory), np.errstate(all="ignore"):
        for a, b in [special, *rng.normal(size=(20, 2, 4)).astype(kind)]:
            for op in (operator.add, operator.sub, operator.mul, operator.truediv):
                assert_array_equal(list(op(cls(a), cls(*b.tolist()))), op(a, b))
                assert_array_equal(list(op(0.1, cls(b))), op(kind.type(0.1), b))
            assert_array_equal(list(tj.sqrt(cls(a))), np.sqrt(a))
    assert not tj.kernel_history()


def test_scalar_types_hold_python_values():
    v = alias = scalar.Array3i(-7, 2, 3)
    assert (scalar.Float, scalar.UInt32, scalar.Bool) == (float, int, bool)
    assert (list(v // 2), list(v % 2), list(v & (v > 0))) == ([-4, 1, 1], [1, 0, 1], [0, 2, 3])
    v[v > 2] = 5
    v.y += 1
    v *= 2
    assert v is alias and repr(v) == "[-14, 6, 10]"
    assert (tj.sum(v), tj.dot(v, v), tj.all(v > 0), tj.count(v > 0)) == (2, 332, False, 2)
    assert tj.norm(scalar.Array2f64(1, 1)) == math.sqrt(2) and tj.mean(scalar.Array2f(1, 2)) == 1.5
    assert list(tj.unravel(scalar.Array3i, tj.ravel(v))) == list(v)


def test_dynamic_scalar_arrays():
    x = scalar.ArrayXf(3, 1, 2)
    results = [tj.sum(x), tj.mean(x), tj.argmin(x), tj.any(x > 2), tj.norm(x[:1])]
    assert results == [6, 2, 1, True, 3] and list(map(type, results))[1:4] == [float, int, bool]
    assert list(x + scalar.Array3f(1)) == [4, 2, 3] and list(tj.compress(x > 1)) == [0, 2]
    assert type(tj.sum(scalar.TensorXf([x, x]), axis=0)) is scalar.TensorXf
