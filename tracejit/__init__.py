"""tracejit: a tracing JIT compiler for array programs.

Operations on the types in `tracejit.llvm`, `tracejit.cuda` and `tracejit.auto` record a graph, and
`eval` runs it as fused kernels.
"""

# fmt: off
# isort: off
from importlib import import_module as _import
from typing import TYPE_CHECKING

from tracejit import auto, cuda, llvm, scalar
from tracejit._typed.arrays.access import gather, scatter, scatter_add, scatter_reduce
from tracejit._ops.flat.arithmetic import (
    abs, cbrt, ceil, clip, copysign, floor, fma, fmax, fmin, hypot, lerp, maximum, minimum, mulsign,
    power, rcp, round, rsqrt, safe_acos, safe_asin, safe_sqrt, sign, sqrt, square, step, trunc,
)
from tracejit._ops.flat.base import ArrayBase
from tracejit._ops.flat.families import Dynamic
from tracejit._ops.flat.bits import (
    brev, log2i, lzcnt, mul_hi, mul_wide, popcnt, reinterpret_array, tzcnt,
)
from tracejit._ops.flat.checks import allclose, assert_allclose, isfinite, isinf, isnan
from tracejit._typed.arrays.constants import (
    e, epsilon, four_pi, inf, inv_four_pi, inv_log_two, inv_pi, inv_sqrt_four_pi, inv_sqrt_pi,
    inv_sqrt_two, inv_sqrt_two_pi, inv_two_pi, largest, log_two, nan, one_minus_epsilon, pi,
    recip_overflow, smallest, sqrt_four_pi, sqrt_pi, sqrt_two, sqrt_two_pi, two_pi,
)
from tracejit._ops.flat.create import (
    arange, copy, empty, empty_like, full, identity, linspace, meshgrid, ones, ones_like, opaque,
    zeros, zeros_like,
)
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.evaluation import (
    eval, flush_kernel_cache, flush_malloc_cache, flush_thread, has_backend, kernel_source,
    make_opaque, opaque_width, schedule, shape, sync_thread, width,
)
from tracejit._typed.arrays.flat import VarState
from tracejit._ops.flat.gradients import clear_grad, grad, set_grad
from tracejit._typed.arrays.copying import replace_grad
from tracejit._typed.arrays.labels import set_label
from tracejit._typed.arrays.pickling import from_pickle as _from_pickle  # noqa: F401
from tracejit._ops.flat.reduce import (
    abs_dot, all, any, argmax, argmin, block_reduce, block_sum, count, dot, max, mean, min, none,
    norm, prod, reduce, squared_norm, std, sum, var,
)
from tracejit._ops.flat.scan import (
    block_prefix_reduce, block_prefix_sum, compress, cumsum, prefix_reduce, prefix_sum,
)
from tracejit._ops.flat.traits import (
    VarType, array_t, backend_v, depth_v, detached_t, diff_array_t, expr_t, float16_array_t,
    float32_array_t, float64_array_t, float_array_t, int32_array_t, int64_array_t, int8_array_t,
    int_array_t, is_arithmetic_v, is_array_v, is_complex_v, is_diff_v, is_dynamic_v, is_float_v,
    is_half_v, is_integral_v, is_jit_v, is_mask_v, is_matrix_v, is_quaternion_v, is_signed_v,
    is_special_v, is_struct_v, is_tensor_v, is_unsigned_v, is_vector_v, itemsize_v, leaf_t, mask_t,
    matrix_t, reinterpret_array_t, replace_shape_t, replace_type_t, scalar_t, size_v, tensor_t,
    type_v, uint32_array_t, uint64_array_t, uint8_array_t, uint_array_t, value_t,
)
from tracejit._ops.flat.transcendental import (
    acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, deg2rad, erf, erfinv, exp, exp2,
    lgamma, log, log2, rad2deg, sin, sincos, sincosh, sinh, tan, tanh,
)
from tracejit.auto.choice import set_backend
from tracejit._ops.flat.writes import scatter_cas, scatter_exch, scatter_inc
from tracejit._transforms.autodiff.custom import CustomOp, custom
from tracejit._transforms.autodiff.state import (
    detach, disable_grad, enable_grad, grad_enabled, isolate_grad, relative_grad, resume_grad,
    set_grad_enabled, suspend_grad,
)
from tracejit._transforms.autodiff.traversal import (
    ADFlag, ADMode, accum_grad, backward, backward_from, backward_to, enqueue, forward,
    forward_from, forward_to, traverse,
)
from tracejit._transforms.control.branches import Instances, dispatch, if_stmt, switch
from tracejit._transforms.control.hints import func, reorder_threads
from tracejit._transforms.control.local import Local, alloc_local
from tracejit._transforms.control.loops import while_loop
from tracejit._transforms.control.printing import (
    assert_equal, assert_false, assert_true, format, print,
)
from tracejit._transforms.freezing.decorator import freeze
from tracejit.ir.reductions import ReduceMode, ReduceOp
from tracejit._typed.nested.geometry import (
    arg, conj, cross, det, diag, euler_to_quat, frob, imag, matrix_to_quat, normalize, polar_decomp,
    quat_apply, quat_to_euler, quat_to_matrix, real, rotate, slerp, sphdir, trace,
    transform_compose, transform_decompose, unit_angle,
)
from tracejit._typed.nested.lanes import slice
from tracejit import random
from tracejit.random.generator import rng
from tracejit._libraries.search import binary_search
from tracejit.textures.modes import FilterMode, WrapMode
from tracejit._transforms.syntax.decorator import hint, syntax
from tracejit.runtime.history import (
    KernelRecordingMode, KernelType, kernel_history, kernel_history_clear,
)
from tracejit.runtime.settings import (
    JitBackend, LogLevel, expand_threshold, flag, log_level, scoped_set_flag, set_expand_threshold,
    set_flag, set_log_level, set_thread_count, thread_count,
)
from tracejit.runtime.context import JitFlag
from tracejit._typed.tensors.indexing import newaxis, slice_index, take, take_interp
from tracejit._typed.tensors.shapes import (
    array_split, column_stack, concat, dstack, expand_dims, hstack, moveaxis, ravel, repeat,
    reshape, reverse, row_stack, split, squeeze, stack, swapaxes, tile, transpose, unravel, vstack,
)
from tracejit._typed.tensors.tensor import matmul
from tracejit._typed.tensors.sorting import argsort, median, sort

__version__ = "0.1.0"

# What few programs use is loaded at its first use, to keep the import quick.
_DEFERRED = {
    "harmonics": "sh_eval",
    "colour": "linear_srgb_to_oklab linear_to_srgb oklab_to_linear_srgb srgb_to_linear",
    "resampling": "convolve resample",
    "census": "graphviz graphviz_ad whos whos_ad",
    "profiling": "profile_enable profile_mark profile_range time_report",
}
_HOMES = {x: f"_libraries.{module}" for module, names in _DEFERRED.items() for x in names.split()}
_HOMES["wrap"] = "interop"

if TYPE_CHECKING:
    from tracejit._libraries.harmonics import sh_eval
    from tracejit._libraries.colour import (
        linear_srgb_to_oklab, linear_to_srgb, oklab_to_linear_srgb, srgb_to_linear,
    )
    from tracejit._libraries.resampling import convolve, resample
    from tracejit._libraries.census import graphviz, graphviz_ad, whos, whos_ad
    from tracejit._libraries.profiling import (
        profile_enable, profile_mark, profile_range, time_report,
    )
    from tracejit.interop import wrap
else:
    def __getattr__(name: str) -> object:
        if name in ("detail", "hashgrid", "interop", "nn"):
            return _import(f"tracejit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tracejit' has no attribute {name!r}", name=name)
        value = globals()[name] = getattr(_import(f"tracejit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

__all__ = [
    "ADFlag", "ADMode", "ArrayBase", "CustomOp", "Dynamic", "FilterMode", "Instances", "JitBackend",
    "JitFlag", "KernelRecordingMode", "KernelType", "Local", "LogLevel", "ReduceMode", "ReduceOp",
    "VarState", "VarType", "WrapMode", "abs", "abs_dot", "accum_grad", "acos", "acosh", "all",
    "allclose", "alloc_local", "any", "arange", "arg", "argmax", "argmin", "argsort", "array_split",
    "array_t", "asin", "asinh", "assert_allclose", "assert_equal", "assert_false", "assert_true",
    "atan", "atan2", "atanh", "auto", "backend_v", "backward", "backward_from", "backward_to",
    "binary_search", "block_prefix_reduce", "block_prefix_sum", "block_reduce", "block_sum", "brev",
    "cbrt", "ceil", "clear_grad", "clip", "column_stack", "compress", "concat", "conj", "convolve",
    "copy", "copysign", "cos", "cosh", "count", "cross", "cuda", "cumsum", "custom", "deg2rad",
    "depth_v", "det", "detach", "detached_t", "diag", "diff_array_t", "disable_grad", "dispatch",
    "dot", "dstack", "e", "empty", "empty_like", "enable_grad", "enqueue", "epsilon", "erf",
    "erfinv", "euler_to_quat", "eval", "exp", "exp2", "expand_dims", "expand_threshold", "expr_t",
    "flag", "float16_array_t", "float32_array_t", "float64_array_t", "float_array_t", "floor",
    "flush_kernel_cache", "flush_malloc_cache", "flush_thread", "fma", "fmax", "fmin", "format",
    "forward", "forward_from", "forward_to", "four_pi", "freeze", "frob", "full", "func", "gather",
    "grad", "grad_enabled", "graphviz", "graphviz_ad", "has_backend", "hint", "hstack", "hypot",
    "identity", "if_stmt", "imag", "inf", "int32_array_t", "int64_array_t", "int8_array_t",
    "int_array_t", "inv_four_pi", "inv_log_two", "inv_pi", "inv_sqrt_four_pi", "inv_sqrt_pi",
    "inv_sqrt_two", "inv_sqrt_two_pi", "inv_two_pi", "is_arithmetic_v", "is_array_v",
    "is_complex_v", "is_diff_v", "is_dynamic_v", "is_float_v", "is_half_v", "is_integral_v",
    "is_jit_v", "is_mask_v", "is_matrix_v", "is_quaternion_v", "is_signed_v", "is_special_v",
    "is_struct_v", "is_tensor_v", "is_unsigned_v", "is_vector_v", "isfinite", "isinf", "isnan",
    "isolate_grad", "itemsize_v", "kernel_history", "kernel_history_clear", "kernel_source",
    "largest", "leaf_t", "lerp", "lgamma", "linear_srgb_to_oklab", "linear_to_srgb", "linspace",
    "llvm", "log", "log2", "log2i", "log_level", "log_two", "lzcnt", "make_opaque", "mask_t",
    "matmul", "matrix_t", "matrix_to_quat", "max", "maximum", "mean", "median", "meshgrid", "min",
    "minimum", "moveaxis", "mul_hi", "mul_wide", "mulsign", "nan", "newaxis", "none", "norm",
    "normalize", "oklab_to_linear_srgb", "one_minus_epsilon", "ones", "ones_like", "opaque",
    "opaque_width", "pi", "polar_decomp", "popcnt", "power", "prefix_reduce", "prefix_sum", "print",
    "prod", "profile_enable", "profile_mark", "profile_range", "quat_apply", "quat_to_euler",
    "quat_to_matrix", "rad2deg", "random", "ravel", "rcp", "real", "recip_overflow", "reduce",
    "reinterpret_array", "reinterpret_array_t", "relative_grad", "reorder_threads", "repeat",
    "replace_grad", "replace_shape_t", "replace_type_t", "resample", "reshape", "resume_grad",
    "reverse", "rng", "rotate", "round", "row_stack", "rsqrt", "safe_acos", "safe_asin",
    "safe_sqrt", "scalar", "scalar_t", "scatter", "scatter_add", "scatter_cas", "scatter_exch",
    "scatter_inc", "scatter_reduce", "schedule", "scoped_set_flag", "select", "set_backend",
    "set_expand_threshold", "set_flag", "set_grad", "set_grad_enabled", "set_label",
    "set_log_level", "set_thread_count", "sh_eval", "shape", "sign", "sin", "sincos", "sincosh",
    "sinh", "size_v", "slerp", "slice", "slice_index", "smallest", "sort", "sphdir", "split",
    "sqrt", "sqrt_four_pi", "sqrt_pi", "sqrt_two", "sqrt_two_pi", "square", "squared_norm",
    "squeeze", "srgb_to_linear", "stack", "std", "step", "sum", "suspend_grad", "swapaxes",
    "switch", "sync_thread", "syntax", "take", "take_interp", "tan", "tanh", "tensor_t",
    "thread_count", "tile", "time_report", "trace", "transform_compose", "transform_decompose",
    "transpose", "traverse", "trunc", "two_pi", "type_v", "tzcnt", "uint32_array_t",
    "uint64_array_t", "uint8_array_t", "uint_array_t", "unit_angle", "unravel", "value_t",
    "var", "vstack",
    "while_loop", "whos", "whos_ad", "width", "wrap", "zeros", "zeros_like",
]
