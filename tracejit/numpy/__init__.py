"""Lazy arrays of any rank, with NumPy's rules and the Array API standard's names."""

# fmt: off
# isort: off
from importlib import import_module as _import
from typing import Any as _Any

import numpy as _numpy

from tracejit.numpy.methods import from_pickle as _from_pickle  # noqa: F401
from tracejit.numpy import fft, linalg
from tracejit.numpy.contractions import (
    cross, diagonal, dot, einsum, inner, kron, outer, tensordot, trace, vdot, vecdot,
)
from tracejit.numpy.conveniences import (
    absolute, allclose, amax, amin, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh,
    argwhere, around, array_equal, average, bitwise_not, conjugate, degrees, fabs, flatnonzero,
    invert, left_shift, mod, nan_to_num, nanmax, nanmean, nanmin, nanstd, nansum, nanvar, power,
    polyval, ptp, radians, right_shift, select, true_divide,
)
from tracejit.numpy.coordinates import fill_diagonal, ix_, mgrid, ogrid, unravel_index
from tracejit.numpy.creation import (
    arange, array, asanyarray, asarray, diag, empty, empty_like, eye, full, full_like,
    identity, indices, linspace, logspace, meshgrid, ones, ones_like, tril, triu, zeros, zeros_like,
)
from tracejit.numpy.datatypes import (
    __array_namespace_info__, astype, bool, bool_, can_cast, complex128, complex64, dtype, e,
    errstate, finfo, float16, float32, float64, iinfo, inf, int16, int32, int64, int8, intp,
    isdtype, nan, newaxis, pi, result_type, seterr, uint16, uint32, uint64, uint8,
)
from tracejit.numpy.elementwise import angle, clip, conj, imag, isclose, real, round, where
from tracejit.numpy.indexing import nonzero
from tracejit.numpy.interop import from_dlpack
from tracejit.numpy.joining import (
    append, column_stack, concat, concatenate, diff, dstack, hstack, stack, vstack,
)
from tracejit.numpy.methods import ndarray
from tracejit.numpy.contractions import matmul
from tracejit.numpy.rearranging import pad, repeat, roll, take, take_along_axis, tile
from tracejit.numpy.reductions import (
    all, any, argmax, argmin, count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, max,
    mean, min, prod, std, sum, var,
)
from tracejit.numpy.samples import convolve, gradient, interp, trapezoid
from tracejit.numpy.sets import (
    bincount, histogram, isin, unique, unique_all, unique_counts, unique_inverse, unique_values,
)
from tracejit.numpy.sorting import argsort, digitize, searchsorted, sort
from tracejit.numpy.statistics import corrcoef, cov, median, nanmedian, percentile, quantile
from tracejit.numpy.ufuncs import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, cbrt, ceil, copysign, cos,
    cosh, deg2rad, divide, equal, exp, exp2, expm1, floor, floor_divide, fmax, fmin, fmod, greater,
    greater_equal, heaviside, hypot, isfinite, isinf, isnan, less, less_equal, log, log10, log1p,
    log2, logaddexp, logaddexp2, logical_and, logical_not, logical_or, logical_xor, maximum,
    minimum, multiply, negative, nextafter, not_equal, positive, pow, rad2deg, reciprocal,
    remainder, rint, sign, signbit, sin, sinc, sinh, sqrt, square, subtract, tan, tanh, trunc,
)
from tracejit.numpy.views import (
    array_split, ascontiguousarray, atleast_1d, atleast_2d, atleast_3d, broadcast_arrays,
    broadcast_shapes, broadcast_to, copy, expand_dims, flip, fliplr, flipud, matrix_transpose,
    moveaxis, ndim, permute_dims, ravel, reshape, rot90, shape, size, split, squeeze, swapaxes,
    transpose, unstack,
)
from tracejit.numpy.views import iscomplexobj, isrealobj, isscalar, may_share_memory, shares_memory
from tracejit.numpy.interop import introduce_to_einops as _introduce_to_einops
from tracejit.numpy.spelling import mirror as _mirror, missing as _missing
from tracejit.numpy.spelling import accept_numpys_calls as _accept_numpys_calls

_OWN_MODULES = ("lib", "random")  # Few programs need these.
_from_numpy = _mirror(__name__, _numpy)


def __getattr__(name: str) -> _Any:
    return _import(f"{__name__}.{name}") if name in _OWN_MODULES else _from_numpy(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__array_api_version__ = "2024.12"

__all__ = [
    "__array_namespace_info__", "abs", "absolute", "acos", "acosh", "add", "all", "allclose",
    "amax", "amin", "angle", "any", "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "around", "array",
    "array_equal", "array_split", "asanyarray", "asarray", "ascontiguousarray", "asin", "asinh",
    "astype", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "atleast_3d", "average",
    "bincount", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "bool", "bool_", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "can_cast", "cbrt", "ceil", "clip", "column_stack", "complex128", "complex64",
    "concat", "concatenate", "conj", "conjugate", "convolve", "copy", "copysign", "corrcoef", "cos",
    "cosh", "count_nonzero", "cov", "cross", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "deg2rad", "degrees", "diag", "diagonal", "diff", "digitize", "divide", "dot",
    "dstack", "dtype", "e", "einsum", "empty", "empty_like", "equal", "errstate", "exp", "exp2",
    "expand_dims", "expm1", "eye", "fabs", "fft", "fill_diagonal", "finfo", "flatnonzero", "flip",
    "fliplr", "flipud", "float16", "float32", "float64", "floor", "floor_divide", "fmax", "fmin",
    "fmod", "from_dlpack", "full", "full_like", "gradient", "greater", "greater_equal", "heaviside",
    "histogram", "hstack", "hypot", "identity", "iinfo", "imag", "indices", "inf", "inner", "int16",
    "int32", "int64", "int8", "interp", "intp", "invert", "isclose", "iscomplexobj", "isdtype",
    "isfinite", "isin", "isinf", "isnan", "isrealobj", "isscalar", "ix_", "kron", "left_shift",
    "less", "less_equal", "linalg", "linspace", "log", "log10", "log1p", "log2", "logaddexp",
    "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "logspace", "matmul",
    "matrix_transpose", "max", "maximum", "may_share_memory", "mean", "median", "meshgrid", "mgrid",
    "min", "minimum", "mod", "moveaxis", "multiply", "nan", "nan_to_num", "nanmax", "nanmean",
    "nanmedian", "nanmin", "nanstd", "nansum", "nanvar", "ndarray", "ndim", "negative", "newaxis",
    "nextafter", "nonzero", "not_equal", "ogrid", "ones", "ones_like", "outer", "pad", "percentile",
    "permute_dims", "pi", "polyval", "positive", "pow", "power", "prod", "ptp", "quantile",
    "rad2deg", "radians", "ravel", "real", "reciprocal", "remainder", "repeat", "reshape",
    "result_type", "right_shift", "rint", "roll", "rot90", "round", "searchsorted", "select",
    "seterr", "shape", "shares_memory", "sign", "signbit", "sin", "sinc", "sinh", "size", "sort",
    "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace", "transpose", "trapezoid",
    "tril", "triu", "true_divide", "trunc", "uint16", "uint32", "uint64", "uint8", "unique",
    "unique_all", "unique_counts", "unique_inverse", "unique_values", "unravel_index", "unstack",
    "var", "vdot", "vecdot", "vstack", "where", "zeros", "zeros_like",
]
_accept_numpys_calls(globals(), _numpy)
__all__ += _missing(_numpy, __all__)
_introduce_to_einops()
