"""sin, cos, tan and their inverses.

`reduce_angle` writes an angle as k right angles plus a small rest r, which has a small *relative*
error however close the angle is to a multiple of pi / 2. Moderate angles subtract pi / 2 in pieces
(Cody and Waite). Huge ones are multiplied by just those digits of 2 / pi that do not make whole
turns (Payne and Hanek).
"""

from __future__ import annotations

import math
from enum import Enum
from functools import cache

from tracejit.compiler.math.coefficients import (
    ASIN,
    ATAN,
    COS,
    HALF_PI,
    HALF_PI_FUSED,
    HALF_PI_SHORT,
    SIN,
    SIN_WIDE,
    TWO_OVER_PI,
    TWO_OVER_PI_PLACES,
)
from tracejit.compiler.math.floats import (
    ROUNDER,
    bits,
    copysign,
    exact_product,
    exact_sum,
    halves,
    is_negative,
    like,
    muladd,
    odd_polynomial,
    polynomial,
    sqrt,
)
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT32, UINT64
from tracejit.ir.kernel import Value

# Where the pieces stop being enough. With an FMA, it is k that goes wrong first.
_FUSED_LIMIT = {FLOAT32: 2.0**17, FLOAT64: 2.0**40}
_SHORT_LIMIT = {FLOAT32: 6400.0, FLOAT64: 1.6e6}

_DIGIT_BITS = 24  # A digit times half of a float64 is exact.
_DIGITS_USED = 9  # They cover a misaligned digit, x, 62 bits that may cancel, and the result.


class Multiples(Enum):
    """The k to choose from, as k = step * n + offset. Only float32 can skip any."""

    ALL = (1, 0)
    EVEN = (2, 0)
    ODD = (2, -1)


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


def reduce_angle(b: Builder, x: Value, multiples: Multiples) -> tuple[Value, Value]:
    """An unsigned integer whose two lowest bits are those of n, and r. Infinity gives NaN."""

    def huge() -> tuple[Value, Value]:
        return _reduce_single(b, x, multiples) if x.dtype is FLOAT32 else _reduce_double(b, x)

    def build() -> list[Value]:
        limit = (_FUSED_LIMIT if b.target.fma else _SHORT_LIMIT)[x.dtype]
        return b.rarely("angle.huge", abs(x) > limit, _reduce_moderate(b, x, multiples), huge)

    count, rest = b.once(("angle", x, multiples), build)
    return count, rest


def _nearest(x: Value, right_angles: float, multiples: Multiples) -> tuple[Value, Value]:
    """The bits of n, and k / step, for an angle of x times that many right angles."""
    step, offset = multiples.value
    rounder = ROUNDER[x.dtype]
    if not offset:
        rounded = muladd(x, right_angles / step, rounder)
        return bits(rounded), rounded - rounder
    rounded = muladd(x, right_angles / step, -offset / step) + rounder
    return bits(rounded), (rounded - rounder) + offset / step


def _reduce_moderate(b: Builder, x: Value, multiples: Multiples) -> tuple[Value, Value]:
    count, steps = _nearest(x, 2 / math.pi, multiples)
    for piece in (HALF_PI_FUSED if b.target.fma else HALF_PI_SHORT)[x.dtype]:
        x = muladd(steps, -piece * multiples.value[0], x)
    return count, x


def _window(first: int, last: int) -> int:
    """The binary places of 2 / pi from `first` to `last`, where place p is worth 2^-p."""
    return (TWO_OVER_PI >> (TWO_OVER_PI_PLACES - last)) % (1 << (last - first + 1))


@cache
def _single_table() -> list[float]:
    """For each exponent from 1 up, the 29 places that count first, and then the next 53."""
    table = []
    for exponent in range(1, 129):
        first = max(exponent - 24, 1)  # Earlier places make multiples of 4.
        for start, end in (first, first + 28), (first + 29, first + 81):
            table.append(math.ldexp(_window(start, end), -end))
    return table


def _reduce_single(b: Builder, x: Value, multiples: Multiples) -> tuple[Value, Value]:
    table = b.table("two_over_pi.single", _single_table(), FLOAT64)
    index = ((bits(x) >> 22) & 254).bitcast(INT32)
    wide = x.cast(FLOAT64)
    high, low = wide * b.load(table, index), wide * b.load(table, index + 1)
    count, steps = _nearest(high + low, 1.0, multiples)
    rest = muladd(steps, -multiples.value[0], high) + low
    return count.cast(UINT32), (rest * (math.pi / 2)).cast(FLOAT32)


@cache
def _double_table() -> list[float]:
    starts = range(1, TWO_OVER_PI_PLACES - _DIGIT_BITS, _DIGIT_BITS)
    return [float(_window(start, start + _DIGIT_BITS - 1)) for start in starts]


def _reduce_double(b: Builder, x: Value) -> tuple[Value, Value]:
    """Adds up exact products, modulo 4, in a pair of floats. A loop keeps the code short."""
    table = b.table("two_over_pi.double", _double_table(), FLOAT64)
    rounder = ROUNDER[FLOAT64]
    exponent = ((bits(x) >> 52) & 2047).cast(INT32) - 1023
    # The first 24 * skipped places make multiples of 4. The product and shift divide by 24.
    skipped = (b.maximum(exponent - 54, 0) * 2731) >> 16
    unit = ((1023 - _DIGIT_BITS * (skipped + 1)).cast(UINT64) << 52).bitcast(FLOAT64)

    zero = b.coerce(0.0, FLOAT64, x.kind)
    scaled = b.variable("scaled", x * unit)
    count, high, low = (b.variable(name, zero) for name in ("count", "high", "low"))
    with b.range("angle.digit", 0, _DIGITS_USED) as position:
        digit = b.load(table, skipped + position.cast(INT32))
        factor, whole, total, error = scaled.get(), count.get(), high.get(), low.get()
        for half in halves(factor):
            term = half * digit
            # Twice, since a term may be too large for the second to round it to a multiple of 4.
            for coarse in (rounder * 2.0**40, rounder * 4):
                term = term - ((term + coarse) - coarse)
            total, lost = exact_sum(total, term)
            error = error + lost
        nearest = (total + rounder) - rounder
        total, error = exact_sum(total - nearest, error)
        for variable, value in (count, whole + nearest), (high, total), (low, error):
            variable.set(value)
        scaled.set(factor * 2.0**-_DIGIT_BITS)

    total, (pi_high, pi_low) = high.get(), HALF_PI[FLOAT64]
    rest, error = exact_product(total, like(x, pi_high))
    rest = rest + muladd(low.get(), pi_high, muladd(total, pi_low, error))
    return bits(count.get() + rounder), rest
