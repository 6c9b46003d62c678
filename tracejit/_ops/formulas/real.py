"""Real functions that take several operations. Division with a remainder is in `division`."""

from __future__ import annotations

import math

from tracejit._ops.flat.arithmetic import copysign, fma, maximum, minimum, round
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import decompose, to_bits
from tracejit._ops.flat.transcendental import cos, exp, exp2, log, sin
from tracejit._ops.formulas.floats import (
    LN2,
    Formula,
    either,
    unless_nan,
    widened,
    with_partials,
)
from tracejit.ir.dtypes import FLOAT32, FLOAT64

# Beyond this, `exp(x) - 1` cancels at most one bit.
EXPM1_SERIES_LIMIT = 0.7
_EXPM1_DEGREE = {FLOAT32: 9, FLOAT64: 16}

_SINC_DEGREE = 18
# log10(2) in two parts. The first is so short that its product with an exponent is exact.
_LOG10_2_HIGH, _LOG10_2_LOW = 1233 / 4096, 4.605038981195214e-06


def sign(x: FlatBase) -> FlatBase:
    """1, -1 or 0 by the sign of `x`. As in NumPy, either zero gives +0."""
    if x._dtype.is_float:
        return select(abs(x) > 0, copysign(1, x), abs(x))
    positive = cast(type(x), x > 0)
    return select(x < 0, -1, positive) if x._dtype.is_signed else positive


def signbit(x: FlatBase) -> FlatBase:
    return to_bits(x) < 0


def heaviside(x: FlatBase, at_zero: FlatBase) -> FlatBase:
    return select(x == 0, at_zero, select(x > 0, 1, select(x < 0, 0, x)))


@with_partials(lambda x, target: type(x)(1), None)
def nextafter(x: FlatBase, target: FlatBase) -> FlatBase:
    bits = to_bits(x)
    neighbour = select((x < target) == (x > 0), bits + 1, bits - 1)
    least = (to_bits(target) & bits._dtype.lowest) | 1
    moved = reinterpret_array(type(x), select(x == 0, least, neighbour))
    return select((x < target) | (x > target), moved, select(x == x, target, x))


def integer_power(base: FlatBase, exponent: FlatBase) -> FlatBase:
    """`base ** exponent`, wrapping on overflow. Only the exponent's low third is squared out.

    After `k` squarings an odd base is `1 + t`, where `2**(k + 2)` divides `t`. Once `t**3` wraps to
    zero, the binomial series for the rest of the exponent has three terms. An even base has itself
    wrapped to zero by then.
    """
    dtype = base._dtype
    squarings = max(math.ceil(dtype.bits / 3) - 2, 3)
    result, factor = type(base)(1), base
    for bit in range(squarings):
        result = select((exponent & (1 << bit)) != 0, result * factor, result)
        factor = factor * factor
    rest, t = exponent >> squarings, factor - 1
    pairs = (rest >> 1) * ((rest - 1) | 1)
    result = result * ((pairs * t + rest) * t + 1)
    vanishes = (factor == 0) & (rest != 0)
    if dtype.is_signed:
        vanishes = vanishes | ((exponent < 0) & (abs(base) != 1))
    return select(vanishes, 0, result)


def expm1_series(x: FlatBase) -> FlatBase:
    """Taylor's series, for `abs(x) < EXPM1_SERIES_LIMIT`. Either zero gives +0."""
    degree = _EXPM1_DEGREE[x._dtype]
    total: FlatBase | float = 1 / math.factorial(degree)
    for power in range(degree - 1, 1, -1):
        total = x * total + 1 / math.factorial(power)
    return x * x * total + x


@widened
@with_partials(exp)
def expm1(x: FlatBase) -> FlatBase:
    return select(abs(x) < EXPM1_SERIES_LIMIT, copysign(expm1_series(x), x), exp(x) - 1)


@widened
@with_partials(lambda x: 1 / (1 + x))
def log1p(x: FlatBase) -> FlatBase:
    rounded = 1 + x
    dropped = x - (rounded - 1)
    return copysign(log(rounded) + unless_nan(dropped / rounded, 0), x)


@widened
@with_partials(lambda x: math.log10(math.e) / x)
def log10(x: FlatBase) -> FlatBase:
    """Taking out the exponent first is what makes powers of ten give whole numbers."""
    fraction, exponent = decompose(x, math.sqrt(0.5))
    twos = cast(type(x), cast(x._family[FLOAT32.signed], exponent))
    rest = log(select((x > 0) & (x < math.inf), fraction, x))
    return fma(twos, _LOG10_2_HIGH, fma(rest, math.log10(math.e), twos * _LOG10_2_LOW))


def _log_of_sum(x: FlatBase, y: FlatBase, exponential: Formula, log_of_base: float) -> FlatBase:
    larger, smaller = maximum(x, y), minimum(x, y)
    gap = select(x == y, 0, smaller - larger)  # Equal infinities have no difference.
    # The exponential magnifies the gap's rounding, which shows when `larger` is near zero.
    dropped = smaller - gap - larger
    ratio = exponential(gap) * (1 + select(abs(dropped) < 1, dropped, 0) * log_of_base)
    return larger + log1p(ratio) / log_of_base


def _shares(exponential: Formula) -> tuple[Formula, Formula]:
    """The partials of the logarithm of a sum: each term's share in it."""

    def share(x: FlatBase, y: FlatBase) -> FlatBase:
        gap = select((x == y) & (abs(x) == math.inf), 0, y - x)
        ratio = exponential(select(gap > 0, -gap, gap))
        return select(gap > 0, ratio, 1) / (1 + ratio)

    return share, lambda x, y: share(y, x)


@widened
@with_partials(*_shares(exp))
def logaddexp(x: FlatBase, y: FlatBase) -> FlatBase:
    return _log_of_sum(x, y, exp, 1)


@widened
@with_partials(*_shares(exp2))
def logaddexp2(x: FlatBase, y: FlatBase) -> FlatBase:
    return _log_of_sum(x, y, exp2, LN2)


def _half_turns(x: FlatBase) -> tuple[FlatBase, FlatBase]:
    """The angle `pi * x` less its whole half turns, and the sign that those give a sine."""
    whole = round(x)
    half = whole * 0.5
    return (x - whole) * math.pi, either(round(half) == half, x, 1, -1)


def _sinc_slope(x: FlatBase) -> FlatBase:
    """Near zero the closed form cancels, so there it is Taylor's series."""
    angle, series = x * math.pi, 0.0
    for power in range(_SINC_DEGREE, 0, -2):
        series = series * angle * angle + (-1) ** (power // 2) * power / math.factorial(power + 1)
    rest, sign = _half_turns(x)
    return select(abs(angle) < 1, series * angle * math.pi, (cos(rest) * sign - sinc(x)) / x)


@widened
@with_partials(_sinc_slope)
def sinc(x: FlatBase) -> FlatBase:
    """Whole turns are removed before the product with pi, so integers give exactly zero."""
    rest, sign = _half_turns(x)
    return select(x == 0, 1, sin(rest) * sign / (x * math.pi) + 0.0)
