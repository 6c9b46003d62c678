"""Every function of `tracejit.numpy` has the derivative of NumPy's, or refuses to give one."""

import inspect

import numpy as np
import pytest

import tracejit.numpy as xp
from tests.support.sweeps import as_arrays, lines, listed, mentioned, sweep

random = np.random.default_rng(7)


def reals(*shape):
    return random.normal(size=shape)


def complexes(*shape):
    return reals(*shape) + 1j * reals(*shape)


SAMPLES = {
    # Vectors of one size, so that their elementwise functions share a kernel.
    "x": np.array([-1.7, -0.43, 0.3, 0.95, 2.2, 1.45]),
    "y": np.array([0.6, -1.1, 1.3, -0.7, 0.8, 2.9]),
    "p": np.array([0.2, 0.5, 1.0, 1.6, 2.5, 10.0]),
    "u": np.array([0.0, -0.0, 1e-9, -0.31, 0.33, 0.7]),
    "z": np.array([0, 0.5, -0.6j, -0.3 + 0.4j, 1.2 - 0.7j, -2 - 1.5j]),
    "w": np.array([1, 2, 0.5j, -1j, -0.8 + 0.3j, 3 - 2j]),
    "s": np.array(0.7),
    "t": np.array(2.9),
    "A": reals(2, 3),
    "B": reals(3, 2),
    "S": reals(3, 3) + 2 * np.eye(3),
    "T": reals(2, 3, 3) + 2 * np.eye(3),
    "P": reals(3, 3) / 2 + 3 * np.eye(3),
    "C": complexes(2, 3),
    "Z": complexes(3, 3) / 2 + 3 * np.eye(3),
    "D": np.arange(1.0, 10).reshape(3, 3),  # Singular.
    "L": reals(2, 13, 14),  # Large enough for BLAS.
    "M": reals(14, 12),
    "N": complexes(14, 12),
}

ON_THE_CPU = {
    "real functions": """
        xp.abs(x), xp.fabs(x), xp.sign(x), xp.negative(x), xp.positive(x), xp.square(x)
        xp.sqrt(p), xp.cbrt(x), xp.reciprocal(x), xp.deg2rad(x), xp.rad2deg(x), xp.angle(x)
        xp.ceil(x), xp.floor(x), xp.trunc(x), xp.rint(x), xp.round(x), xp.round(x / 7, 1)
        xp.exp(u), xp.exp2(u), xp.log(p), xp.log2(p), xp.sin(u), xp.cos(u), xp.tan(u)
        xp.asin(u), xp.acos(u), xp.atan(u), xp.sinh(u), xp.cosh(u), xp.tanh(u)
        xp.asinh(u), xp.acosh(p + 1), xp.atanh(u)
        !xp.expm1(u), xp.expm1(x), xp.log1p(u), xp.log10(p), xp.sinc(u), xp.sinc(p)
        xp.add(x, y), xp.subtract(x, s), xp.multiply(x, y), xp.divide(x, y), xp.pow(p, y), u**3
        xp.atan2(x, y), xp.hypot(x, y), xp.copysign(x, y), xp.heaviside(x, y), xp.nextafter(u, y)
        xp.maximum(x, y), xp.minimum(x, y), xp.fmax(x, y), xp.fmin(x, y), xp.clip(x, -s, y + 3),
        xp.select([x > y, x < 0], [x * y, y], s), xp.polyval(x, y),
        xp.lib.stride_tricks.sliding_window_view(x, 3) * 2
        !xp.logaddexp(x, y), xp.logaddexp(u, 0.0), xp.logaddexp2(s, 0.7), xp.logaddexp2(x, y * 900)
        xp.remainder(x, y), xp.fmod(x, s), xp.fmod(u, y), xp.floor_divide(x, y)
        xp.where(x > 0, x, s)
        xp.nan_to_num(xp.where(x > 0, x, np.nan), nan=s), xp.astype(x, complex)
    """,
    "complex functions": """
        xp.abs(w), xp.angle(w), xp.sign(w), xp.conj(z), xp.real(z), xp.imag(z), xp.square(z)
        z * w, z - x, z / w, x / w, xp.reciprocal(w), xp.maximum(z, w + 0.1), xp.where(x > 0, z, y)
        !xp.exp(z), xp.sqrt(w), xp.log(w)
        xp.exp2(z), xp.expm1(z), xp.log1p(z), xp.log2(w), xp.log10(w)
        xp.sin(z), xp.cos(z), xp.tan(z), xp.sinh(z), xp.cosh(z), xp.tanh(z), xp.tanh(z * 400 - 1)
        xp.asin(z), xp.acos(z), xp.atan(z), xp.asinh(z), xp.acosh(w + 0.25), xp.atanh(z)
        xp.pow(w, w), z**3
    """,
    "creation": """
        xp.asarray([s, 2, t]), xp.array([[s, 1j], (t, x[2])]), xp.asarray([A, A * A], order='F')
        xp.full((2, 3), s), xp.full_like(A, t), xp.copy(A.T), xp.ascontiguousarray(A.T)
        xp.arange(s, 2.0, t / 9), xp.linspace(s, t, 4), xp.logspace(s, 1, 3, base=t)
        xp.meshgrid(x[:2], y[:3]), xp.diag(x[:3], 1), xp.tril(S), xp.triu(S), xp.from_dlpack(x)
        z.view(float), x.view(complex), x[1:5].view(complex), x.flat[1:4], x + [s, 1, 2, 3, t, 5]
    """,
    "views": """
        xp.reshape(A.T, (2, 3)), xp.ravel(A, 'F'), xp.transpose(A), xp.matrix_transpose(A)
        xp.moveaxis(T, 0, 2), xp.swapaxes(T, 0, 1), xp.squeeze(xp.expand_dims(A, 1)), xp.flip(A)
        xp.fliplr(A), xp.flipud(A), xp.rot90(A), xp.diagonal(T, 1, 1, 2), xp.unstack(A)
        xp.atleast_1d(s), xp.atleast_2d(x), xp.atleast_3d(A), xp.split(x, 2), xp.array_split(x, 4)
        xp.broadcast_to(x[:3], (2, 3)), xp.broadcast_arrays(s, A)
    """,
    "rearranging": """
        xp.concat([x, y]), xp.stack([x, z]), xp.append(x, s), xp.diff(x, 2, prepend=s)
        xp.vstack([x, y]), xp.hstack([x, y]), xp.dstack([x, y]), xp.column_stack([x, y])
        xp.tile(A, 2), xp.repeat(x, 2), xp.repeat(A, [2, 0, 1], 1), xp.roll(A, 1, 0), xp.roll(z, 2)
        xp.pad(x, 2, constant_values=s), xp.pad(A, 1, 'reflect'), xp.pad(x, 7, 'wrap')
        xp.take(x, [1, 1, -1]), xp.take_along_axis(A, np.array([[0, 0], [2, 1]]), 1), x[x > 0]
    """,
    "updates": """
        !put(x, [1, 4, 1], y[:3]), put(x, x > 0, s), put(x, y > 0, p[:4]), put(A, np.s_[:, 1], s)
        put(z, [2, 2, 0], w[:3]), put(x, [3, 3], [s, t]), changed(xp.fill_diagonal, S, x[:3])
        at(x, 'add', [1, 4, 1], y[:3]), at(x, 'subtract', [0, 0], s), at(z, 'add', [1, 1], w[:2])
        at(x, 'min', [1, 4, 4], y[:3]), at(x, 'max', [1, 4, 1], y[:3])
        at(u, 'multiply', [1, 4, 1], y[:3]), at(w, 'multiply', np.s_[1:4], z[:3])
    """,
    "reductions": """
        xp.sum(A, 0), xp.sum(z), xp.sum(x, where=y > 0, initial=s), xp.mean(A, 1), xp.ptp(x)
        xp.prod(A, 1), xp.prod(u[1:]), xp.prod(w[:3]), xp.min(A, 0), xp.max(x, initial=s)
        xp.var(x, ddof=1), xp.std(z), xp.average(x, weights=p), xp.trace(S)
        xp.cumsum(A, 0), xp.cumulative_sum(z), xp.cumulative_prod(x), xp.cumprod(w[:3])
        !xp.cumprod(u[::-1]), xp.maximum.accumulate(x), xp.add.outer(x, y)
        xp.nansum(gaps(x)), xp.nanmean(gaps(x)), xp.nanvar(gaps(x)), xp.nanstd(gaps(x))
        xp.nanmin(gaps(x)), xp.nanmax(gaps(x))
    """,
    "statistics": """
        xp.median(A, 1), xp.nanmedian(gaps(x)), xp.percentile(x, 30), xp.quantile(x, [s, 0.1])
        xp.unique(x), xp.unique_all(x)[0], xp.unique_counts(x)[0], xp.unique_inverse(x)[0]
        xp.sort(xp.unique_values(x)), xp.sort(w + x), xp.cov(A), xp.corrcoef(A)
        xp.bincount(np.array([0, 2, 2, 1, 0, 2]), x), xp.histogram(x, 3, weights=p)
        xp.histogram(x, [-2, s, t], density=True), xp.histogram(x, 2, (-s, t))[1]
    """,
    "samples": """
        xp.interp(x, p - 0.95, y, left=s), xp.interp(x, p, y, period=t)
        xp.interp(p[:2], np.arange(3.0) * 0.2, 1 + u[:3] * [1, 1, 0])
        xp.gradient(y, p), xp.trapezoid(y, p), xp.convolve(x, y[:3])
    """,
    "products": """
        xp.dot(x, y), xp.vdot(z, w), xp.inner(A, A), xp.outer(x, y), xp.vecdot(C, A), A @ x[:3]
        xp.kron(A, B), xp.cross(A, x[:3]), xp.tensordot(T, B, 1), xp.einsum('bij,ib,jk->k', T, B, S)
        !xp.matmul(L, M), L[:1] @ L.mT
        L[0] @ N, N.T @ N
        xp.linalg.matmul(A, B), xp.linalg.tensordot(A, A), xp.linalg.vecdot(A, A)
        xp.linalg.cross(A, x[:3]), xp.linalg.outer(x, y), xp.linalg.trace(T), xp.linalg.diagonal(T)
        xp.linalg.vector_norm(z), xp.linalg.norm(x, 3), xp.linalg.matrix_norm(A, ord=1)
    """,
    "solutions": """
        !xp.linalg.inv(S), xp.linalg.det(S), xp.linalg.solve(S, x[:3])
        xp.linalg.inv(Z), xp.linalg.det(Z), xp.linalg.slogdet(Z), xp.linalg.solve(S, Z)
        xp.linalg.slogdet(T), xp.linalg.solve(T, S), xp.linalg.matrix_power(S, -2)
        xp.linalg.pinv(A), xp.linalg.pinv(C.T), xp.linalg.pinv(B @ A, rtol=1e-9)
    """,
    "factorisations": """
        !xp.linalg.cholesky(P), xp.linalg.eigvalsh(S), xp.linalg.svdvals(S)
        xp.linalg.cholesky(Z, upper=True), xp.linalg.eigh(S), xp.linalg.qr(B), xp.linalg.qr(Z, 'r')
        xp.linalg.eigh(Z), xp.linalg.eigh(Z, 'U')
        xp.linalg.svd(S), xp.linalg.svd(A, False), xp.linalg.svd(B, False), xp.linalg.svd(C).S
        xp.linalg.matrix_norm(S, ord='nuc'), xp.linalg.norm(S, 2)
    """,
    "transforms": """
        xp.fft.fft(x), xp.fft.ifft(z, 4), xp.fft.fft(z, 8, norm='ortho')
        !xp.fft.rfft(x * x), xp.fft.rfft(x, 5), xp.fft.ihfft(x, norm='forward')
        xp.fft.irfft(z), xp.fft.irfft(z, 7), xp.fft.hfft(z, 14), xp.fft.hfft(z, 4)
        xp.fft.fftn(C), xp.fft.ifftn(C), xp.fft.fft2(C), xp.fft.ifft2(C)
        xp.fft.rfft2(C.real), xp.fft.irfft2(C)
        xp.fft.rfftn(A), xp.fft.irfftn(C, (2, 5), (0, 1))
        xp.fft.fftshift(x), xp.fft.ifftshift(x), xp.fft.fftfreq(6, s), xp.fft.rfftfreq(10, s)
    """,
    "through NumPy": """
        np.sin(x), np.ones(6) * x, np.concatenate([x, y]), np.linalg.inv(S), np.rollaxis(T, 2)
    """,
}

# What a GPU does in its own way.
EVERYWHERE = {
    "sorting": "xp.sort(A, 0)",
    "matrices": "T @ B",
    "scatters": "put(x, [1, 4, 1], y[:3]), xp.pad(x, 2, 'edge'), xp.roll(x, 1)",
    "complex scatters": "at(w, 'multiply', [1, 4, 1], z[3:])",
    "the host": "xp.fft.rfft(x), xp.linalg.det(S), x.to_device('cpu')",
}

# Their results are integers, booleans or descriptions, or do not depend on the values of floats.
NOTHING_TO_DIFFERENTIATE = """
    __array_namespace_info__ all allclose any argmax argmin argsort argwhere array_equal bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_shapes
    can_cast count_nonzero digitize empty empty_like equal errstate eye finfo flatnonzero greater
    greater_equal identity iinfo indices isclose isdtype isfinite isin isinf isnan ix_ less
    less_equal logical_and logical_not logical_or logical_xor matrix_rank ndim nonzero not_equal
    ones ones_like result_type searchsorted shape signbit size unravel_index zeros zeros_like
    iscomplexobj isrealobj isscalar may_share_memory seterr shares_memory
"""

UFUNCS = {"min": "minimum", "max": "maximum"}


def changed(function, array, *arguments):
    array = array.copy()
    function(array, *arguments)
    return array


def put(array, key, value):
    return changed(type(array).__setitem__, array, key, value)


def at(array, name, key, value):
    if isinstance(array, np.ndarray):
        return changed(getattr(np, UFUNCS.get(name, name)).at, array, key, value)
    return getattr(array.at[key], name)(value)


def gaps(array):
    return put(array, slice(1, 2), np.nan)


HELPERS = {"np": np, "changed": changed, "put": put, "at": at, "gaps": gaps}


def ours(code, arguments):
    return as_arrays(eval(code, {"xp": xp, **HELPERS, **arguments}))


def numpys(code, arguments):
    return listed(eval(code, {"xp": np, **HELPERS, **arguments}))


needs_numpy_2 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="the reference needs the standard's names"
)


@needs_numpy_2
@pytest.mark.only("cpu")
@pytest.mark.parametrize("group", ON_THE_CPU)
def test_derivatives_match_differences_of_numpy(group):
    sweep(lines(ON_THE_CPU[group]), SAMPLES, ours, numpys)


@needs_numpy_2
@pytest.mark.parametrize("group", EVERYWHERE)
def test_derivatives_match_on_every_device(group):
    sweep(lines(EVERYWHERE[group]), SAMPLES, ours, numpys)


def test_every_function_is_swept_or_has_nothing_to_differentiate():
    modules = {"xp": xp, "xp.linalg": xp.linalg, "xp.fft": xp.fft}
    tables, exempt = [*ON_THE_CPU.values(), *EVERYWHERE.values()], NOTHING_TO_DIFFERENTIATE.split()
    known = [getattr(xp, name, None) or getattr(xp.linalg, name) for name in exempt]
    known += [
        getattr(m, name) for prefix, m in modules.items() for name in mentioned(tables, prefix)
    ]
    missing = [
        f"{prefix}.{name}"
        for prefix, module in modules.items()
        for name in module.__all__
        if inspect.isfunction(function := vars(module).get(name))
        and not any(inspect.unwrap(function) is inspect.unwrap(other) for other in known)
    ]
    assert not missing
