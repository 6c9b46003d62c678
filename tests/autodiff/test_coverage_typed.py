"""Every function of the typed front end has the derivative that differences of its values give."""

import inspect

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.sweeps import as_arrays, lines, mentioned, sweep
from tracejit.auto import ad

random = np.random.default_rng(3)


def reals(*shape):
    return random.normal(size=shape)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=0)


TURN = np.array([[0.36, 0.48, -0.8], [-0.8, 0.6, 0], [0.48, 0.64, 0.6]])

# Each has its class, and its values with the lanes last.
TYPED = {
    "x": ("Float64", np.array([-1.7, -0.4, 0.3, 0.9, 2.2, 1.4])),
    "y": ("Float64", np.array([0.6, -1.1, 1.3, -0.7, 0.8, 2.9])),
    "p": ("Float64", np.array([0.2, 0.45, 1.1, 1.6, 2.5, 10.0])),
    "u": ("Float64", np.array([0.0, -0.0, 1e-9, -0.31, 0.33, 0.7])),
    "s": ("Float64", np.array([0.7])),
    "t": ("Float64", np.array([0.4])),
    "A": ("TensorXf64", reals(2, 3)),
    "B": ("TensorXf64", reals(3, 2)),
    "T": ("TensorXf64", reals(2, 3, 2)),
    "L": ("TensorXf64", reals(2, 13, 14)),
    "M": ("TensorXf64", reals(12, 14)),
    "V": ("TensorXf64", reals(2, 2, 3, 1)),
    "a": ("Array3f64", unit(reals(3, 1))),
    "b": ("Array3f64", unit(reals(3, 1))),
    "c": ("Array2f64", np.array([[0.3, 0.95, -0.2], [0.6, 0.1, 1.4]])),
    "m": ("Matrix3f64", (TURN + reals(3, 3) / 9)[..., None]),
    "n": ("Matrix2f64", reals(2, 2, 1)),
    "h": ("Matrix4f64", (np.eye(4) + reals(4, 4) / 5)[..., None]),
    "z": ("Complex2f64", np.array([[0.5, 0, -1.2], [0, 0.6, 0.7]])),
    "w": ("Complex2f64", reals(2, 3)),
    "q": ("Quaternion4f64", unit(reals(4, 1))),
    "r": ("Quaternion4f64", unit(reals(4, 1))),
    "o": ("Quaternion4f64", np.array([[0.0], [0], [0], [1]])),
}
SAMPLES = {name: values for name, (_, values) in TYPED.items()}

ON_THE_CPU = {
    "elementwise": """
        tj.abs(x), tj.sign(x), tj.step(x, y), tj.ceil(x), tj.floor(x), tj.round(x), tj.trunc(x)
        tj.sqrt(p), tj.rsqrt(p), tj.cbrt(x), tj.rcp(x), tj.square(x), tj.power(p, y), u**3
        tj.exp(u), tj.exp2(u), tj.log(p), tj.log2(p), tj.erf(u), tj.erfinv(u), tj.lgamma(x)
        tj.sin(u), tj.cos(u), tj.sincos(u), tj.tan(u), tj.asin(u), tj.acos(u), tj.atan(u)
        tj.sinh(u), tj.cosh(u), tj.sincosh(u), tj.tanh(u), tj.asinh(u), tj.acosh(p + 1), tj.atanh(u)
        tj.safe_sqrt(x), tj.safe_asin(x), tj.safe_acos(x), tj.deg2rad(x), tj.rad2deg(x), tj.arg(x)
        tj.atan2(x, y), tj.hypot(x, y), tj.copysign(x, y), tj.mulsign(x, y), tj.fma(x, y, s)
        tj.minimum(x, y), tj.maximum(x, y), tj.fmin(x, y), tj.fmax(x, y), tj.clip(x, -s, p + 0.1)
        tj.lerp(x, y, s), tj.select(x > 0, x, y), x & (y > 0), tj.reinterpret_array(Float64, x)
    """,
    "harmonics": """
        tj.sh_eval(a, 3)
    """,
    "creation and memory": """
        !Float64(s, 2, s * t), Float64([A[1, 2], t]), TensorXf64([x, y]), x + [s, 1, 2, 3, t, 5]
        tj.copy(x), tj.full(Float64, s, 3), tj.opaque(Float64, s), tj.meshgrid(x[:2], y[:3])
        tj.reorder_threads(INDEX, 3, x), x[1::2], tj.reverse(x)
        tj.gather(Float64, x, INDEX), tj.gather(Array3f64, x, INDEX & 1), tj.slice(x, INDEX)
        changed(tj.scatter, x, y, 5 - tj.arange(UInt32, 6), y > 0)
        changed(tj.scatter_add, x, y, INDEX)
        changed(lambda *args: tj.scatter_reduce(tj.ReduceOp.Max, *args), x, y, INDEX)
    """,
    "reductions": """
        tj.sum(x), tj.prod(x), tj.min(x), tj.max(x), tj.mean(x), tj.var(x), tj.std(x), tj.norm(x)
        tj.dot(x, y), tj.abs_dot(x, y), tj.squared_norm(x), tj.reduce(tj.ReduceOp.Mul, A, 0)
        tj.sum(T, (0, 2)), tj.max(T, 1), tj.mean(A, 1, keepdims=True), tj.median(A, 1), tj.median(x)
        tj.cumsum(A, 0), tj.prefix_sum(x), tj.prefix_reduce(tj.ReduceOp.Mul, A, 1)
        tj.block_sum(x, 4), tj.block_reduce(tj.ReduceOp.Min, x, 3), tj.block_prefix_sum(x, 4)
        tj.block_prefix_reduce(tj.ReduceOp.Mul, x, 3)
    """,
    "tensors": """
        T[1, ::-1], T[:, INDEX[:3] & 1], put(A, np.s_[:, 1], s), put(A, A > 0, B.T), A * B.T[0]
        put(A, UInt32(1, 0, 1), T[0].T[UInt32(0, 1, 1)]), tj.take(A, 1, 1), tj.take_interp(T, s, 1)
        tj.reshape(A, (3, 2), order='F'), tj.reshape(x, 4, shrink=True), tj.tile(A, 2)
        tj.repeat(x, 2), tj.repeat(A, [2, 0, 1], 1), tj.ravel(c), tj.unravel(Array3f64, x)
        tj.transpose(T), tj.swapaxes(T, 0, 1), tj.moveaxis(T, 0, 2)
        tj.squeeze(tj.expand_dims(A, 1))
        tj.concat([x, y]), tj.stack([x, y]), tj.hstack([x, y]), tj.vstack([x, y]), tj.dstack([x, y])
        tj.column_stack([x, y]), tj.split(x, 2), tj.array_split(x, 4), TensorXf64(c), Array2f64(A)
        tj.matmul(L, M, Bt=True), A @ B[:, 0]
    """,
    "vectors and matrices": """
        tj.cross(a, b), tj.normalize(a), tj.unit_angle(a, b), tj.sphdir(s, t), a / s, a.zyx * b
        m @ a, m.T @ m, tj.det(h), tj.rcp(m), tj.diag(m), tj.diag(a), tj.trace(m), tj.frob(m), n**-2
        tj.polar_decomp(n, 3), tj.transform_decompose(h, 1), tj.transform_compose(m, q, a)
    """,
    "complex numbers and quaternions": """
        z * w, z / w, abs(z), tj.arg(z), tj.conj(z), tj.real(z), tj.imag(z), tj.sqrt(z), tj.sin(z)
        q * r, q / r, abs(q), tj.exp(q), tj.sqrt(q)
        !tj.exp(o), tj.log(o)
        tj.rotate(Quaternion4f64, a, s), tj.quat_apply(q, a), tj.slerp(q, r, s)
        tj.quat_to_matrix(Matrix3f64, q), tj.matrix_to_quat(m), tj.euler_to_quat(a)
        tj.quat_to_euler(q)
    """,
    "textures": """
        !Texture2f64(T).eval(c)
        Texture2f64(T, filter_mode=tj.FilterMode.Nearest).eval(c), Texture2f64(T).eval_fetch(c)
        Texture2f64(T, wrap_mode=tj.WrapMode.Repeat).eval_cubic(c, c.x > 0)
        Texture1f64(A, wrap_mode=tj.WrapMode.Mirror).eval_cubic_hessian(s), Texture3f64(V).eval(a)
        texture('set_tensor', A).eval(s), texture('set_value', x).tensor()
        texture('write', UInt32(1), [s, t, s * t]).eval(t)
    """,
    "random numbers": """
        tj.rng(1).uniform(Float64, 6, x, p + 3), tj.rng(2).normal(Float64, 6, s, p)
        tj.rng(3).permutation(x)
    """,
}

# What a GPU does in its own way.
EVERYWHERE = {
    "sorting": "tj.sort(x, descending=True)",
    "matrices": "tj.matmul(T, B, At=True)",
    "complex scatters": "changed(multiply_at, z, w, UInt32(2, 0, 2))",
}

# Their results are integers, booleans, types or settings, or do not depend on the values of floats.
NOTHING_TO_DIFFERENTIATE = """
    all allclose any arange argmax argmin argsort array_t assert_allclose assert_equal assert_false
    assert_true backend_v binary_search brev compress count depth_v detached_t diff_array_t empty
    empty_like epsilon eval expand_threshold expr_t flag float16_array_t float32_array_t
    float64_array_t float_array_t flush_kernel_cache flush_malloc_cache flush_thread format
    has_backend identity int32_array_t int64_array_t int8_array_t int_array_t is_arithmetic_v
    is_array_v is_complex_v is_diff_v is_dynamic_v is_float_v is_half_v is_integral_v is_jit_v
    is_mask_v is_matrix_v is_quaternion_v is_signed_v is_special_v is_struct_v is_tensor_v
    is_unsigned_v is_vector_v isfinite isinf isnan itemsize_v kernel_history kernel_history_clear
    kernel_source largest leaf_t linspace log2i log_level lzcnt make_opaque mask_t matrix_t mul_hi
    mul_wide none one_minus_epsilon ones ones_like opaque_width popcnt print recip_overflow
    reinterpret_array_t replace_shape_t replace_type_t scalar_t scatter_inc schedule scoped_set_flag
    set_backend set_expand_threshold set_flag set_label set_log_level set_thread_count shape size_v
    slice_index smallest sync_thread tensor_t thread_count type_v tzcnt uint32_array_t
    uint64_array_t uint8_array_t uint_array_t value_t width zeros zeros_like
"""
REFUSED = "scatter_cas scatter_exch"
# Derivatives themselves and control flow have their own tests.
ELSEWHERE = (
    "_transforms", "_ops.flat.gradients", "_typed.arrays.copying", "_libraries.colour",
    "_libraries.resampling", "_libraries.census", "_libraries.profiling", "interop",
)  # fmt: skip


def changed(function, array, *arguments):
    array = tj.copy(array)
    function(array, *arguments)
    return array


def put(array, key, value):
    return changed(type(array).__setitem__, array, key, value)


def multiply_at(*arguments):
    tj.scatter_reduce(tj.ReduceOp.Mul, *arguments)


def texture(method, *arguments):
    result = ad.Texture1f64([2], 3, writable=True)
    getattr(result, method)(*arguments)
    return result


def ours(code, arguments):
    names = {"tj": tj, "np": np, "INDEX": ad.UInt32(0, 2, 2, 5, 1, 2)}
    names |= {f.__name__: f for f in (changed, put, multiply_at, texture)}
    names |= {name: getattr(ad, name) for name in code.co_names if name in ad.__all__}
    names |= {name: getattr(ad, TYPED[name][0])(xp.asarray(x)) for name, x in arguments.items()}
    return as_arrays(eval(code, names))


def untracked(code, arguments):
    results = ours(code, arguments)
    tj.eval(results)
    return results


@pytest.mark.only("cpu")
@pytest.mark.parametrize("group", ON_THE_CPU)
def test_derivatives_match_differences(group):
    sweep(lines(ON_THE_CPU[group]), SAMPLES, ours, untracked)


@pytest.mark.parametrize("group", EVERYWHERE)
def test_derivatives_match_on_every_device(group):
    sweep(lines(EVERYWHERE[group]), SAMPLES, ours, untracked)


def test_every_function_is_swept_or_has_nothing_to_differentiate():
    names = mentioned([*ON_THE_CPU.values(), *EVERYWHERE.values()], "tj")
    known = [getattr(tj, x) for x in [*names, *NOTHING_TO_DIFFERENTIATE.split(), *REFUSED.split()]]
    missing = [
        name
        for name in tj.__all__
        if inspect.isfunction(function := getattr(tj, name))
        and not function.__module__.removeprefix("tracejit.").startswith(ELSEWHERE)
        and function not in known
    ]
    assert not missing
