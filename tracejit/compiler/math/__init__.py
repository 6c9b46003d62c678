"""Transcendental functions, expanded into primitive operations.

An expansion takes a `Builder` and float32 or float64 values. It holds over the whole domain, with
or without an FMA, and a lane's result never depends on its neighbours. What few arguments need
(subnormals, huge angles, special values) sits behind `Builder.rarely`.

Start with `floats`, then `exponential`. `docs/accuracy.md` has the measured errors.
"""

from collections.abc import Callable

from tracejit.compiler.math import exponential, hyperbolic, logarithm, power, special, trigonometric
from tracejit.ir import ops
from tracejit.ir.kernel import Value
from tracejit.ir.ops import Op

EXPANSIONS: dict[Op, Callable[..., Value]] = {
    ops.EXP: exponential.exp,
    ops.EXP2: exponential.exp2,
    ops.LOG: logarithm.log,
    ops.LOG2: logarithm.log2,
    ops.POW: power.power,
    ops.CBRT: power.cbrt,
    ops.HYPOT: power.hypot,
    ops.SIN: trigonometric.sin,
    ops.COS: trigonometric.cos,
    ops.TAN: trigonometric.tan,
    ops.ASIN: trigonometric.asin,
    ops.ACOS: trigonometric.acos,
    ops.ATAN: trigonometric.atan,
    ops.ATAN2: trigonometric.atan2,
    ops.SINH: hyperbolic.sinh,
    ops.COSH: hyperbolic.cosh,
    ops.TANH: hyperbolic.tanh,
    ops.ASINH: hyperbolic.asinh,
    ops.ACOSH: hyperbolic.acosh,
    ops.ATANH: hyperbolic.atanh,
    ops.ERF: special.erf,
    ops.ERFINV: special.erfinv,
    ops.LGAMMA: special.lgamma,
}
