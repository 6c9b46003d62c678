"""exp and log, and what is built on them: pow, cbrt, hypot and the hyperbolic functions.

An exponential is 2^n times a polynomial in what remains of the argument.

With x = 2^e m, f = m - 1 and s = f / (m + 1), log(m) is 2 atanh(s), a fast series in s. It is
summed as f minus a small correction, because f is exact and s is not.

The hyperbolic functions and their inverses use forms that do not cancel near zero.
"""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import (
    CBRT,
    EXP,
    EXP2,
    LN2,
    LOG,
    LOG2_E,
    POW_EXP2,
    POW_LOG,
    POW_LOG2,
    SINH,
    TWO_THIRDS,
)
from tracejit.compiler.math.floats import (
    BIAS,
    FRACTION_BITS,
    ROUNDER,
    at_least,
    at_most,
    bits,
    bits_of,
    copysign,
    exact_product,
    is_negative,
    like,
    muladd,
    odd_polynomial,
    ordered_sum,
    polynomial,
    scale,
    sqrt,
)
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT32
from tracejit.ir.kernel import Value

# From here on, 1 is lost beside x in either type, and x^2 has not yet overflowed in float32.
_LARGE = 2.0**60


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
    """exp(r) and n + `ROUNDER`, where x = n ln(2) + r."""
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


def log(b: Builder, x: Value) -> Value:
    exponent, mantissa = decompose(b, x)
    return _add_exponent(b, exponent, muladd(*_correction(mantissa), mantissa - 1.0))


def log2(b: Builder, x: Value) -> Value:
    exponent, mantissa = decompose(b, x)
    high, low = LOG2_E[x.dtype]
    s, factor = _correction(mantissa)
    f = mantissa - 1.0
    return muladd(f, high, muladd(s * factor, high, f * low)) + exponent


def log1p(b: Builder, x: Value, doubled: Value | None = None) -> Value:
    """log(1 + x) for x >= 0, or log(2 (1 + x)) in the lanes where `doubled` is set."""
    total = x + 1.0
    exponent, mantissa = decompose(b, total)
    if doubled is not None:
        exponent = b.select(doubled, exponent + 1.0, exponent)
    lost = b.select(total < math.inf, (x - (total - 1.0)) / total, 0.0)
    return _add_exponent(b, exponent, muladd(*_correction(mantissa), lost) + (mantissa - 1.0))


def decompose(b: Builder, x: Value) -> tuple[Value, Value]:
    """Floats e and m, where x = 2^e m and m lies between sqrt(1/2) and sqrt(2).

    Where log(x) is infinite or NaN, that is e, and m is still in range. So a sum of e and anything
    made from m has the special values of a logarithm at no further cost.
    """
    dtype = x.dtype
    smallest = 2.0 ** (1 - BIAS[dtype])

    def unusual() -> list[Value]:
        exponent, mantissa = _decompose_normal(x * 2.0 ** FRACTION_BITS[dtype])
        # The root keeps infinity and NaN, and makes a negative number NaN.
        special = b.select(x.eq(0.0), -math.inf, sqrt(x))
        subnormal = (x > 0.0) & (x < smallest)
        return [b.select(subnormal, exponent - FRACTION_BITS[dtype], special), mantissa]

    def build() -> list[Value]:
        first, end = bits_of(smallest, dtype), bits_of(math.inf, dtype)
        outside = bits(x) - first >= end - first
        return b.rarely("log.unusual", outside, _decompose_normal(x), unusual)

    exponent, mantissa = b.once(("decompose", x), build)
    return exponent, mantissa


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    dtype, count = x.dtype, FRACTION_BITS[x.dtype]
    lowest = bits_of(math.sqrt(0.5), dtype)
    offset = bits(x) - lowest
    mantissa = ((offset & (2**count - 1)) + lowest).bitcast(dtype)
    if dtype is FLOAT32:
        return (offset.bitcast(INT32) >> count).cast(dtype), mantissa
    # AVX2 can neither shift 64-bit integers with their sign nor convert them.
    biased = (offset + bits_of(1.0, dtype)) >> count
    return (biased | bits(like(x, 2.0**count))).bitcast(dtype) - (2**count + BIAS[dtype]), mantissa


def _correction(mantissa: Value) -> tuple[Value, Value]:
    """Two factors of log(m) - f. It follows from 2 s = f - s f."""
    f = mantissa - 1.0
    s = f / (mantissa + 1.0)
    square = s * s
    return s, muladd(square, polynomial(square, LOG[f.dtype]), -f)


def _add_exponent(b: Builder, exponent: Value, log_mantissa: Value) -> Value:
    if b.target.fma and exponent.dtype is FLOAT32:
        # ln(2) happens to lie within 1/30 ULP of a float32.
        return muladd(exponent, math.log(2), log_mantissa)
    high, low = LN2[exponent.dtype]
    return muladd(exponent, high, muladd(exponent, low, log_mantissa))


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
    """A float32 power, in float64, so that the last cast handles overflow and subnormals."""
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
