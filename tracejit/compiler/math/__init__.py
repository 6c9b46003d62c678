"""Transcendental functions, expanded into primitive operations.

An expansion takes a `Builder` and float32 or float64 values. It holds over the whole domain, with
or without an FMA, and a lane's result never depends on its neighbours. What few arguments need
(subnormals, huge angles, special values) sits behind `Builder.rarely`.

Start with `floats`, then `exponential`. `docs/accuracy.md` has the measured errors.
"""

from collections.abc import Callable

from tracejit.compiler.math import exponential, special, trigonometric
from tracejit.ir import ops
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op

EXPANSIONS: dict[Op, Callable[..., Value]] = {
    ops.EXP: exponential.exp,
    ops.EXP2: exponential.exp2,
    ops.LOG: exponential.log,
    ops.LOG2: exponential.log2,
    ops.POW: exponential.power,
    ops.CBRT: exponential.cbrt,
    ops.HYPOT: exponential.hypot,
    ops.SIN: trigonometric.sin,
    ops.COS: trigonometric.cos,
    ops.TAN: trigonometric.tan,
    ops.ASIN: trigonometric.asin,
    ops.ACOS: trigonometric.acos,
    ops.ATAN: trigonometric.atan,
    ops.ATAN2: trigonometric.atan2,
    ops.SINH: exponential.sinh,
    ops.COSH: exponential.cosh,
    ops.TANH: exponential.tanh,
    ops.ASINH: exponential.asinh,
    ops.ACOSH: exponential.acosh,
    ops.ATANH: exponential.atanh,
    ops.ERF: special.erf,
    ops.ERFINV: special.erfinv,
    ops.LGAMMA: special.lgamma,
}
