"""The hyperbolic functions and their inverses, in forms that do not cancel near zero."""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import SINH
from tracejit.compiler.math.exponential import bounded_expm1, half_exp
from tracejit.compiler.math.floats import at_most, copysign, muladd, odd_polynomial, sqrt
from tracejit.compiler.math.logarithm import log1p
from tracejit.ir.builder import Builder
from tracejit.ir.kernel import Value

# From here on, 1 is lost beside x in either type, and x^2 has not yet overflowed in float32.
_LARGE = 2.0**60


def sinh(b: Builder, x: Value) -> Value:
    half = _half_exp_of_size(b, x)
    small = odd_polynomial(x, x * x, SINH[x.dtype])
    return b.select(abs(x) < 1.0, small, copysign(half - 0.25 / half, x))


def cosh(b: Builder, x: Value) -> Value:
    half = _half_exp_of_size(b, x)
    return half + 0.25 / half


def _half_exp_of_size(b: Builder, x: Value) -> Value:
    return b.once(("half_exp", x), lambda: half_exp(b, abs(x)))


def tanh(b: Builder, x: Value) -> Value:
    # tanh(20) rounds to 1 in either type.
    grown = bounded_expm1(at_most(abs(x), 20.0) * 2.0)
    return copysign(grown / (grown + 2.0), x)


def asinh(b: Builder, x: Value) -> Value:
    size, square = abs(x), x * x
    large = size > _LARGE
    excess = size + square / (sqrt(muladd(x, x, 1.0)) + 1.0)
    return copysign(log1p(b, b.select(large, size, excess), doubled=large), x)


def acosh(b: Builder, x: Value) -> Value:
    above = b.select(x < 1.0, math.nan, x - 1.0)
    large = x > _LARGE
    excess = above + sqrt(muladd(above, above, above + above))
    return log1p(b, b.select(large, x, excess), doubled=large)


def atanh(b: Builder, x: Value) -> Value:
    size = abs(x)
    return copysign(log1p(b, (size + size) / (1.0 - size)) * 0.5, x)
