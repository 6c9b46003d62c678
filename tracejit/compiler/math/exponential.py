"""exp and exp2: the result is 2^n times a polynomial in what remains of the argument."""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import EXP, EXP2, LN2, LOG2_E
from tracejit.compiler.math.floats import (
    BIAS,
    ROUNDER,
    like,
    muladd,
    ordered_sum,
    polynomial,
    scale,
)
from tracejit.ir.builder import Builder
from tracejit.ir.kernel import Value


def exp(b: Builder, x: Value) -> Value:
    return _scale_anywhere(b, *_exp_parts(x))


def exp2(b: Builder, x: Value) -> Value:
    rounded = x + ROUNDER[x.dtype]
    rest = x - (rounded - ROUNDER[x.dtype])
    return _scale_anywhere(b, polynomial(rest, (1.0, *EXP2[x.dtype])), rounded)


def half_exp(b: Builder, x: Value) -> Value:
    """exp(x) / 2, which is finite for a little longer than exp(x)."""
    near_one, rounded = _exp_parts(x)
    return _scale_anywhere(b, near_one, rounded - 1.0)


def bounded_exp(x: Value) -> Value:
    """exp(x), where that is known to be normal."""
    return scale(*_exp_parts(x))


def bounded_expm1(x: Value) -> Value:
    """exp(x) - 1, where exp(x) is known to be normal or NaN."""
    rounded, rest = _reduce(x)
    power = scale(like(x, 1.0), rounded)
    return muladd(power, muladd(rest * rest, polynomial(rest, EXP[x.dtype]), rest), power - 1.0)


def exp_of_sum(b: Builder, high: Value, low: Value) -> Value:
    """exp(high + low), so close before its last rounding that an exact result comes out exact."""
    rounded = muladd(high, LOG2_E[high.dtype][0], ROUNDER[high.dtype])
    count = rounded - ROUNDER[high.dtype]
    ln2_high, ln2_low = LN2[high.dtype]
    rest, error = ordered_sum(muladd(count, -ln2_high, high), muladd(count, -ln2_low, low))
    linear, linear_error = ordered_sum(1.0, rest)
    small = linear_error + error * linear
    small = muladd(rest * rest, polynomial(rest, EXP[high.dtype]), small)
    return _scale_anywhere(b, linear + small, rounded)


def _reduce(x: Value) -> tuple[Value, Value]:
    """n + `ROUNDER` and r, where x = n ln(2) + r."""
    rounded = muladd(x, LOG2_E[x.dtype][0], ROUNDER[x.dtype])
    for piece in LN2[x.dtype]:
        x = muladd(rounded - ROUNDER[x.dtype], -piece, x)
    return rounded, x


def _exp_parts(x: Value) -> tuple[Value, Value]:
    rounded, rest = _reduce(x)
    return polynomial(rest, (1.0, 1.0, *EXP[x.dtype])), rounded


def _scale_anywhere(b: Builder, near_one: Value, rounded: Value) -> Value:
    """`scale` for any n. Where n is far out of range, `near_one` may be anything."""
    rounder, bias = ROUNDER[rounded.dtype], BIAS[rounded.dtype]
    count = rounded - rounder

    def in_two_steps() -> list[Value]:
        # Only the second product can be inexact, so a subnormal is rounded once.
        half = muladd(count, 0.5, rounder)
        one = like(count, 1.0)
        result = near_one * scale(one, half) * scale(one, rounded - (half - rounder))
        return [b.select(count > 1.5 * bias, math.inf, b.select(count < -1.5 * bias, 0.0, result))]

    extreme = ~(abs(count) <= bias - 2)
    return b.rarely("exp.extreme", extreme, [scale(near_one, rounded)], in_two_steps)[0]
