"""erf, erfinv and lgamma. The breakpoints here match the intervals of the fitted polynomials."""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import (
    ERF,
    ERF_TAIL,
    ERFINV,
    ERFINV_FAR,
    ERFINV_TAIL,
    LGAMMA,
    SIN_PI,
    STIRLING,
)
from tracejit.compiler.math.exponential import bounded_exp, log
from tracejit.compiler.math.floats import (
    at_most,
    copysign,
    like,
    muladd,
    odd_polynomial,
    polynomial,
    sqrt,
)
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.ir.kernel import Value

_ERF_IS_ONE = {FLOAT32: 4.0, FLOAT64: 6.0}
_HALF_LOG_TWO_PI = 0.9189385332046728


def erf(b: Builder, x: Value) -> Value:
    size = abs(x)
    beyond_one = at_most(size, _ERF_IS_ONE[x.dtype]) - 1.0
    tail = 1.0 - bounded_exp(polynomial(beyond_one, ERF_TAIL[x.dtype]))
    return b.select(size > 1.0, copysign(tail, x), muladd(x, polynomial(x * x, ERF[x.dtype]), x))


def erfinv(b: Builder, x: Value) -> Value:
    """erfinv(x) / x is nearly linear in w = -log(1 - x^2) at first, and in sqrt(w) later."""
    gap = muladd(x, -x, 1.0) if b.target.fma else (1.0 - x) * (1.0 + x)
    w = -log(b, gap)

    def tail() -> list[Value]:
        root = sqrt(w)
        ratio = polynomial(root - 3.0, ERFINV_TAIL[x.dtype])
        if x.dtype is FLOAT64:
            ratio = b.select(root > 3.75, polynomial(root - 5.0, ERFINV_FAR[FLOAT64]), ratio)
        return [b.select(w < math.inf, ratio, w)]

    return x * b.rarely("erfinv.tail", w > 5.0, [polynomial(w - 2.0, ERFINV[x.dtype])], tail)[0]


def lgamma(b: Builder, x: Value) -> Value:
    size = abs(x)
    positive = _lgamma_of_positive(b, size)

    def reflected() -> list[Value]:
        # |gamma(x) gamma(-x)| = pi / |x sin(pi x)|
        gap = abs(size - b.apply(ops.ROUND, size))
        sine = odd_polynomial(gap, gap * gap, SIN_PI[x.dtype])
        return [b.select(gap > 0.0, -log(b, size * sine) - positive, math.inf)]

    # Closer to zero, both signs give -log|x|, and the reflection would underflow.
    return b.rarely("lgamma.negative", x < -(2.0**-60), [positive], reflected)[0]


def _lgamma_of_positive(b: Builder, x: Value) -> Value:
    """Stirling's series above 6.5. Below, gamma(x + 1) = x gamma(x) leads to between 1 and 2.5."""
    small, large = x < 1.0, x > 6.5
    moved, product = x, like(x, 1.0)
    for step in range(1, 5):
        further = x > step + 1.5
        moved = b.select(further, x - step, moved)
        product = b.select(further, product * (x - step), product)
    logarithm = log(b, b.select(small | large, x, product))

    # The zeros at 1 and 2 are exact factors, so the error stays relative beside them.
    from_one = b.select(small, x, moved - 1.0)
    from_two = b.select(small, x - 1.0, moved - 2.0)
    ratio = polynomial(from_two, LGAMMA[x.dtype])
    moderate = muladd(from_one * from_two, ratio, b.select(small, -logarithm, logarithm))

    inverse = 1.0 / x
    series = polynomial(inverse * inverse, STIRLING[x.dtype])
    rest = muladd(inverse, series, _HALF_LOG_TWO_PI - 0.5)
    return b.select(large, muladd(x - 0.5, logarithm - 1.0, rest), moderate)
