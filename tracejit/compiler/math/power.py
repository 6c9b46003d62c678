"""pow, cbrt and hypot."""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import CBRT, LN2, POW_EXP2, POW_LOG, POW_LOG2, TWO_THIRDS
from tracejit.compiler.math.exponential import exp_of_sum
from tracejit.compiler.math.floats import (
    BIAS,
    FRACTION_BITS,
    ROUNDER,
    at_least,
    at_most,
    copysign,
    exact_product,
    is_negative,
    like,
    muladd,
    ordered_sum,
    polynomial,
    scale,
    sqrt,
)
from tracejit.compiler.math.logarithm import decompose
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.ir.kernel import Value


def power(b: Builder, x: Value, y: Value) -> Value:
    """exp(y log|x|). The exponential magnifies errors, so the logarithm carries extra digits."""
    size = abs(x)
    result = (_power_single if x.dtype is FLOAT32 else _power_double)(b, *decompose(b, size), y)

    def special() -> list[Value]:
        whole = _is_whole(b, y)
        odd = whole & ~_is_whole(b, y * 0.5)
        signed = b.select(is_negative(x) & odd, -result, result)
        signed = b.select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, signed)
        one = y.eq(0.0) | x.eq(1.0) | (size.eq(1.0) & abs(y).eq(math.inf))
        return [b.select(one, 1.0, signed)]

    return b.rarely("pow.special", is_negative(x) | result.ne(result), [result], special)[0]


def _is_whole(b: Builder, x: Value) -> Value:
    return b.apply(ops.TRUNC, x).eq(x)


def _power_single(b: Builder, exponent: Value, mantissa: Value, y: Value) -> Value:
    """Works in float64, so the last cast also sees to overflow and subnormals."""
    mantissa = mantissa.cast(FLOAT64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    log2 = muladd(s, polynomial(s * s, POW_LOG2[FLOAT32]), exponent.cast(FLOAT64))
    product = at_least(at_most(log2 * y.cast(FLOAT64), 200.0), -200.0)
    rounded = product + ROUNDER[FLOAT64]
    near_one = polynomial(product - (rounded - ROUNDER[FLOAT64]), (1.0, *POW_EXP2[FLOAT32]))
    # Scaling `near_one` itself could turn a NaN into a number.
    return (near_one * scale(like(rounded, 1.0), rounded)).cast(FLOAT32)


def _power_double(b: Builder, exponent: Value, mantissa: Value, y: Value) -> Value:
    high, low = _long_log(exponent, mantissa)
    product, error = exact_product(y, high)
    # An infinity makes the error terms NaN, and so `high`. There, a rough product will do.
    rough = y * (exponent + (mantissa - 1.0))
    return exp_of_sum(b, b.select(abs(rough) < 1e4, product, rough), muladd(y, low, error))


def _long_log(exponent: Value, mantissa: Value) -> tuple[Value, Value]:
    """The logarithm as a sum of two float64s, good to about 64 bits."""
    f = mantissa - 1.0
    divisor, divisor_low = ordered_sum(2.0, f)
    inverse = 1.0 / divisor
    s = f * inverse
    back, back_low = exact_product(s, divisor)
    s_low = muladd(s, -divisor_low, (f - back) - back_low) * inverse

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cube_low = muladd(square_low, s, cube_low)
    series = muladd(square, polynomial(square, POW_LOG[FLOAT64]), TWO_THIRDS[FLOAT64][1])
    factor, factor_low = ordered_sum(TWO_THIRDS[FLOAT64][0], series)
    tail, low = exact_product(cube, factor)
    low = muladd(cube, factor_low, muladd(cube_low, factor, low))
    # The slope of 2 atanh(s) is 2 (1 + s^2 + s^4 + ...).
    low = muladd(s_low + s_low, polynomial(square, (1.0, 1.0, 1.0)), low)

    ln2_high, ln2_low = LN2[FLOAT64]
    high, first_error = ordered_sum(exponent * ln2_high, s + s)
    high, second_error = ordered_sum(high, tail)
    return ordered_sum(high, muladd(exponent, ln2_low, low + first_error + second_error))


def cbrt(b: Builder, x: Value) -> Value:
    """With |x| = 8^n a, Newton's method refines a polynomial guess at the root of a."""
    rounder = ROUNDER[x.dtype]
    exponent, mantissa = decompose(b, abs(x))
    rounded = muladd(exponent, 1 / 3, rounder)
    left = muladd(rounded - rounder, -3.0, exponent)
    reduced = scale(mantissa, left + rounder)
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    # This parabola passes through the cube roots of 2^left, for left = -1, 0 and 1.
    root = polynomial(left, (1.0, (up - down) / 2, (up + down) / 2 - 1))
    root = root * polynomial(mantissa, CBRT[x.dtype])
    if x.dtype is FLOAT64:
        root = muladd(reduced / (root * root) - root, 1 / 3, root)
    square = root * root
    cube, cube_low = exact_product(square, root)
    root = root + ((reduced - cube) - cube_low) / (square * 3.0)
    return b.select(abs(exponent) < math.inf, copysign(scale(root, rounded), x), x)


def hypot(b: Builder, x: Value, y: Value) -> Value:
    bias = BIAS[x.dtype]
    total = muladd(x, x, y * y)
    # Below this, the digits that a subnormal square has lost could matter.
    small = total < 2.0 ** (FRACTION_BITS[x.dtype] + 2 - bias)

    def rescaled() -> list[Value]:
        step = 2.0 ** (3 * bias // 4)
        factor = b.select(small, like(x, step), 1 / step)
        u, v = x * factor, y * factor
        result = sqrt(muladd(u, u, v * v)) * b.select(small, like(x, 1 / step), step)
        return [b.select(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, result)]

    return b.rarely("hypot.extreme", small | ~(total < math.inf), [sqrt(total)], rescaled)[0]
