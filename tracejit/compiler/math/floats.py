"""What the expansions share: the layout of a float, polynomials, and error-free arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, FLOAT64, DType
from tracejit.ir.kernel import Operand, Value

FRACTION_BITS = {FLOAT32: 23, FLOAT64: 52}
BIAS = {FLOAT32: 127, FLOAT64: 1023}

# Adding this rounds a small number to an integer, which is then the low bits of the sum, in two's
# complement. That is cheaper than a cast, which must saturate.
ROUNDER = {dtype: 1.5 * 2.0**count for dtype, count in FRACTION_BITS.items()}


def bits(x: Value) -> Value:
    return x.bitcast(x.dtype.unsigned)


def bits_of(number: float, dtype: DType) -> int:
    return int(dtype.unsigned.decode(dtype.encode(number)))


def like(x: Value, number: float) -> Value:
    """A constant of the type of `x`."""
    return x.builder.constant(number, x.dtype)


def muladd(x: Value, y: Operand, z: Operand) -> Value:
    return x.builder.apply(ops.MULADD, x, y, z)


def sqrt(x: Value) -> Value:
    return x.builder.apply(ops.SQRT, x)


def copysign(magnitude: Value, sign: Value) -> Value:
    return sign.builder.apply(ops.COPYSIGN, magnitude, sign)


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return x.bitcast(x.dtype.signed) < 0


def at_most(x: Value, limit: float) -> Value:
    """`min(x, limit)` in one instruction, unlike `MIN`. A NaN stays."""
    return x.builder.select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return x.builder.select(x < limit, limit, x)


def scale(x: Value, rounded: Value) -> Value:
    """x 2^n, where `rounded` is n + `ROUNDER`. Both x and the result must be normal."""
    return (bits(x) + (bits(rounded) << FRACTION_BITS[x.dtype])).bitcast(x.dtype)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, lowest first, at `x`."""
    if len(coefficients) > 8:
        # Two chains halve the latency. The low terms decide the error, so they stay in one.
        coefficients, high = coefficients[:3], coefficients[3:]
        result = muladd(_horner(x * x, high[1::2]), x, _horner(x * x, high[::2]))
        return _horner(x, [*coefficients, result])
    return _horner(x, coefficients)


def _horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    result = x.builder.coerce(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = muladd(result, x, coefficient)
    return result


def odd_polynomial(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2). The constant term, +0, is what keeps the sign of x = -0."""
    return muladd(x, polynomial(square, (0.0, *coefficients)), x)


def ordered_sum(large: Operand, small: Value) -> tuple[Value, Value]:
    """A sum and its rounding error. `large` is zero, or has at least the exponent of `small`."""
    total = small + large
    return total, small - (total - large)


def exact_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """A sum and its rounding error."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def halves(x: Value) -> tuple[Value, Value]:
    """The leading half of the digits of x, and the rest. Masking them off cannot overflow."""
    dropped = FRACTION_BITS[x.dtype] // 2 + 1
    high = (bits(x) & (2**x.dtype.bits - 2**dropped)).bitcast(x.dtype)
    return high, x - high


def exact_product(x: Value, y: Value) -> tuple[Value, Value]:
    """A product and its rounding error. With no FMA, that is good to half its digits or more."""
    product = x * y
    if x.builder.target.fma:
        return product, x.builder.apply(ops.FMA, x, y, -product)
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    return product, (x_high * y_high - product) + x_high * y_low + x_low * y_high + x_low * y_low
