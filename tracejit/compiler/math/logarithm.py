"""log and log2.

With x = 2^e m, f = m - 1 and s = f / (m + 1), log(m) is 2 atanh(s), a fast series in s. It is
summed as f minus a small correction, because f is exact and s is not.
"""

from __future__ import annotations

import math

from tracejit.compiler.math.coefficients import LN2, LOG, LOG2_E
from tracejit.compiler.math.floats import (
    BIAS,
    FRACTION_BITS,
    bits,
    bits_of,
    like,
    muladd,
    polynomial,
    sqrt,
)
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, INT32
from tracejit.ir.kernel import Value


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
