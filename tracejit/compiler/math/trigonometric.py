"""sin, cos, tan and their inverses."""

from __future__ import annotations

import math

from tracejit.compiler.math.angles import Multiples, reduce_angle
from tracejit.compiler.math.coefficients import ASIN, ATAN, COS, HALF_PI, SIN, SIN_WIDE
from tracejit.compiler.math.floats import (
    bits,
    copysign,
    is_negative,
    like,
    muladd,
    odd_polynomial,
    polynomial,
    sqrt,
)
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32
from tracejit.ir.kernel import Value


def sin(b: Builder, x: Value) -> Value:
    if _one_polynomial(b, x):
        return _from_nearest_zero(*reduce_angle(b, x, Multiples.EVEN))
    quadrant, sine, cosine = _in_quadrant(b, x)
    return _negate_if(b.select(_is_odd(quadrant), cosine, sine), quadrant >> 1)


def cos(b: Builder, x: Value) -> Value:
    if _one_polynomial(b, x):
        return _from_nearest_zero(*reduce_angle(b, abs(x), Multiples.ODD))
    quadrant, sine, cosine = _in_quadrant(b, x)
    return _negate_if(b.select(_is_odd(quadrant), sine, cosine), (quadrant + 1) >> 1)


def tan(b: Builder, x: Value) -> Value:
    quadrant, sine, cosine = _in_quadrant(b, x)
    odd = _is_odd(quadrant)
    return b.select(odd, -cosine, sine) / b.select(odd, sine, cosine)


def _one_polynomial(b: Builder, x: Value) -> bool:
    """Whether one polynomial may span half a turn, which saves a quarter of the instructions.

    Its rounding errors are largest at the peak, and must not take it above 1. The tests try every
    float32 there, which cannot be done for float64.
    """
    return x.dtype is FLOAT32 and b.target.fma


def _from_nearest_zero(half_turns: Value, rest: Value) -> Value:
    return _negate_if(odd_polynomial(rest, rest * rest, SIN_WIDE[FLOAT32]), half_turns)


def _in_quadrant(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """The nearest multiple of a right angle, and the sine and cosine of the rest."""
    quadrant, rest = reduce_angle(b, x, Multiples.ALL)
    square = rest * rest
    cosine = polynomial(square, (1.0, *COS[x.dtype]))
    return quadrant, odd_polynomial(rest, square, SIN[x.dtype]), cosine


def _is_odd(count: Value) -> Value:
    # A blend reads the top bit, so this needs no comparison.
    return is_negative(count << (count.dtype.bits - 1))


def _negate_if(x: Value, odd: Value) -> Value:
    return (bits(x) ^ (odd << (x.dtype.bits - 1))).bitcast(x.dtype)


def asin(b: Builder, x: Value) -> Value:
    steep, angle = _small_arcsine(b, x)
    high, low = HALF_PI[x.dtype]
    return copysign(b.select(steep, muladd(angle, -2.0, high) + low, angle), x)


def acos(b: Builder, x: Value) -> Value:
    steep, angle = _small_arcsine(b, x)
    angle = copysign(angle, x)
    right_angles = b.select(steep, b.select(x < 0.0, like(x, 2.0), 0.0), 1.0)
    return _add_right_angles(right_angles, b.select(steep, angle + angle, -angle))


def _small_arcsine(b: Builder, x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2, and then acos|x| / 2, or otherwise asin|x|. Both are below pi / 6."""
    size = abs(x)
    steep = size > 0.5
    square = b.select(steep, muladd(size, -0.5, 0.5), x * x)
    return steep, odd_polynomial(b.select(steep, sqrt(square), size), square, ASIN[x.dtype])


def atan(b: Builder, x: Value) -> Value:
    size = abs(x)
    steep = size > 1.0
    angle = _small_arctangent(b.select(steep, -1.0 / size, size))
    return copysign(_add_right_angles(b.select(steep, like(x, 1.0), 0.0), angle), x)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep, left = rise > run, is_negative(x)
    slope = b.select(steep, run, rise) / b.select(steep, rise, run)
    # Two zeros lie on the axis and two infinities on the diagonal, though both divide to NaN.
    slope = b.select(rise.eq(run), b.select(run.eq(0.0), run, 1.0), slope)
    angle = _small_arctangent(slope)
    right_angles = b.select(steep, 1.0, b.select(left, like(x, 2.0), 0.0))
    return copysign(_add_right_angles(right_angles, b.select(steep ^ left, -angle, angle)), y)


def _small_arctangent(slope: Value) -> Value:
    angle = odd_polynomial(slope, slope * slope, ATAN[slope.dtype])
    if slope.dtype is FLOAT32:
        return angle
    # The longer polynomial misses pi / 4 by an ULP, and a diagonal should be exactly 45 degrees.
    return slope.builder.select(slope.eq(1.0), math.pi / 4, angle)


def _add_right_angles(count: Value, angle: Value) -> Value:
    high, low = HALF_PI[angle.dtype]
    return muladd(count, high, muladd(count, low, angle))
