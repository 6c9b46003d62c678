"""Real functions that take several operations. Division with a remainder is in `division`.

Floored division and remainders. Those of floats are exact for all finite operands.

There is no loop, so every lane pays for the largest quotient that its type can have. All rests on
one fact: when `q` is a whole number near `x / y`, a fused `x - q * y` is not rounded.
"""

from __future__ import annotations

import math

from tracejit._ops.flat.arithmetic import copysign, floor, fma, maximum, minimum, round
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import decompose, power_of_two, to_bits
from tracejit._ops.flat.transcendental import cos, exp, exp2, log, sin
from tracejit._ops.formulas.floats import (
    LN2,
    Flat,
    Formula,
    either,
    exact_fma,
    exact_product,
    unless_nan,
    widened,
    with_partials,
)
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64

# Beyond this, `exp(x) - 1` cancels at most one bit.
EXPM1_SERIES_LIMIT = 0.7
_EXPM1_DEGREE = {FLOAT32: 9, FLOAT64: 16}

_SINC_DEGREE = 18
# log10(2) in two parts. The first is so short that its product with an exponent is exact.
_LOG10_2_HIGH, _LOG10_2_LOW = 1233 / 4096, 4.605038981195214e-06


def sign(x: Flat) -> Flat:
    """As in NumPy, either zero gives +0."""
    if x._dtype.is_float:
        return select(abs(x) > 0, copysign(1, x), abs(x))
    positive = cast(type(x), x > 0)
    return select(x < 0, -1, positive) if x._dtype.is_signed else positive


def signbit(x: Flat) -> Flat:
    return to_bits(x) < 0


def heaviside(x: Flat, at_zero: Flat) -> Flat:
    return select(x == 0, at_zero, select(x > 0, 1, select(x < 0, 0, x)))


@with_partials(lambda x, target: type(x)(1), None)
def nextafter(x: Flat, target: Flat) -> Flat:
    bits = to_bits(x)
    neighbour = select((x < target) == (x > 0), bits + 1, bits - 1)
    least = (to_bits(target) & bits._dtype.lowest) | 1
    moved = reinterpret_array(type(x), select(x == 0, least, neighbour))
    return select((x < target) | (x > target), moved, select(x == x, target, x))


def integer_power(base: Flat, exponent: Flat) -> Flat:
    """Wraps. Only the exponent's low third needs squaring and multiplying.

    After `k` squarings an odd base is `1 + t`, where `2**(k + 2)` divides `t`. Once `t**3` wraps
    to zero, the binomial series for the rest of the exponent has three terms. An even base has
    itself wrapped to zero by then.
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


def expm1_series(x: Flat) -> Flat:
    """Taylor's series, for `abs(x) < EXPM1_SERIES_LIMIT`. Either zero gives +0."""
    degree = _EXPM1_DEGREE[x._dtype]
    total: Flat = 1 / math.factorial(degree)
    for power in range(degree - 1, 1, -1):
        total = x * total + 1 / math.factorial(power)
    return x * x * total + x


@widened
@with_partials(exp)
def expm1(x: Flat) -> Flat:
    return select(abs(x) < EXPM1_SERIES_LIMIT, copysign(expm1_series(x), x), exp(x) - 1)


@widened
@with_partials(lambda x: 1 / (1 + x))
def log1p(x: Flat) -> Flat:
    rounded = 1 + x
    dropped = x - (rounded - 1)
    return copysign(log(rounded) + unless_nan(dropped / rounded, 0), x)


@widened
@with_partials(lambda x: math.log10(math.e) / x)
def log10(x: Flat) -> Flat:
    """Taking out the exponent first is what makes powers of ten give whole numbers."""
    fraction, exponent = decompose(x, math.sqrt(0.5))
    twos = cast(type(x), cast(x._family[FLOAT32.signed], exponent))
    rest = log(select((x > 0) & (x < math.inf), fraction, x))
    return fma(twos, _LOG10_2_HIGH, fma(rest, math.log10(math.e), twos * _LOG10_2_LOW))


def _log_of_sum(x: Flat, y: Flat, exponential: Formula, log_of_base: float) -> Flat:
    larger, smaller = maximum(x, y), minimum(x, y)
    gap = select(x == y, 0, smaller - larger)  # Equal infinities have no difference.
    # The exponential magnifies the gap's rounding, which shows when `larger` is near zero.
    dropped = smaller - gap - larger
    ratio = exponential(gap) * (1 + select(abs(dropped) < 1, dropped, 0) * log_of_base)
    return larger + log1p(ratio) / log_of_base


def _shares(exponential: Formula) -> tuple[Formula, Formula]:
    """The partials of the logarithm of a sum: each term's share in it."""

    def share(x: Flat, y: Flat) -> Flat:
        gap = select((x == y) & (abs(x) == math.inf), 0, y - x)
        ratio = exponential(select(gap > 0, -gap, gap))
        return select(gap > 0, ratio, 1) / (1 + ratio)

    return share, lambda x, y: share(y, x)


@widened
@with_partials(*_shares(exp))
def logaddexp(x: Flat, y: Flat) -> Flat:
    return _log_of_sum(x, y, exp, 1)


@widened
@with_partials(*_shares(exp2))
def logaddexp2(x: Flat, y: Flat) -> Flat:
    return _log_of_sum(x, y, exp2, LN2)


def _half_turns(x: Flat) -> tuple[Flat, Flat]:
    """The angle `pi * x` less its whole half turns, and the sign that those give a sine."""
    whole = round(x)
    half = whole * 0.5
    return (x - whole) * math.pi, either(round(half) == half, x, 1, -1)


def _sinc_slope(x: Flat) -> Flat:
    """Near zero the closed form cancels, so there it is Taylor's series."""
    angle, series = x * math.pi, 0.0
    for power in range(_SINC_DEGREE, 0, -2):
        series = series * angle * angle + (-1) ** (power // 2) * power / math.factorial(power + 1)
    rest, sign = _half_turns(x)
    return select(abs(angle) < 1, series * angle * math.pi, (cos(rest) * sign - sinc(x)) / x)


@widened
@with_partials(_sinc_slope)
def sinc(x: Flat) -> Flat:
    """Whole turns are removed before the product with pi, so integers give exactly zero."""
    rest, sign = _half_turns(x)
    return select(x == 0, 1, sin(rest) * sign / (x * math.pi) + 0.0)


# A reduction in float64 takes 51 bits or more off a quotient, and these have up to 40 and 277.
_REDUCTIONS = {FLOAT16: 1, FLOAT32: 6}
# Float64 exponents differ by up to 2,097. That leaves 2**131, which two reductions can take.
_SQUARINGS = 4


def _opposes(rest: Flat, divisor: Flat) -> Flat:
    """Where a remainder shows that its quotient is above the floor."""
    return select(divisor < 0, rest > 0, rest < 0)


def floor_divide(x: Flat, y: Flat) -> Flat:
    if x._dtype.is_float:
        return _floor_divide_floats(x, y)
    quotient = x // y
    if not x._dtype.is_signed:
        return quotient
    return select(_opposes(x % y, y), quotient - 1, quotient)


@widened
def _floor_divide_floats(x: Flat, y: Flat) -> Flat:
    # The division may have rounded up to a whole number. With an infinity, `rest` is NaN.
    quotient = floor(x / y)
    rest = exact_fma(-quotient, y, x)
    return select(_opposes(rest, y) & (abs(quotient) < math.inf), quotient - 1, quotient)


def _less_whole_multiples(formula: Formula) -> Formula:
    """The count comes from the result, since `x / y` may round to the next whole number."""

    @widened
    def count(x: Flat, y: Flat) -> Flat:
        return round(formula(x, y) / y - x / y)

    return with_partials(lambda x, y: type(x)(1), count)(formula)


@_less_whole_multiples
def remainder(x: Flat, y: Flat) -> Flat:
    """Has the sign of `y`."""
    rest = fmod(x, y)
    if not x._dtype.is_signed:
        return rest
    rest = select(_opposes(rest, y), rest + y, rest)
    return copysign(rest, y) if x._dtype.is_float else rest


@_less_whole_multiples
def fmod(x: Flat, y: Flat) -> Flat:
    """Has the sign of `x`."""
    if not x._dtype.is_float:
        return x % y
    size, modulus = abs(x), abs(y)
    rest = (_fmod_float64 if x._dtype is FLOAT64 else _fmod_narrow)(size, modulus)
    return copysign(select(size < modulus, size, rest), x)


def _reduce(x: Flat, modulus: Flat, quotient: Flat) -> Flat:
    return exact_fma(-round(quotient), modulus, x)


def _fmod_narrow(x: Flat, y: Flat) -> Flat:
    wide = x._family[FLOAT64]
    rest, modulus = cast(wide, x), cast(wide, y)
    inverse = 1 / modulus
    for _ in range(_REDUCTIONS[x._dtype]):
        rest = _reduce(rest, modulus, rest * inverse)
    return cast(type(x), select(rest < 0, rest + modulus, rest))


def _fmod_float64(x: Flat, y: Flat) -> Flat:
    """With both as 53-bit integers times powers of two, this is a modular exponentiation.

    Residues stay within half the modulus of zero, which leaves the bit that `multiply` needs.
    """
    digits, x_exponent = decompose(x, 2.0**52)
    modulus, y_exponent = decompose(y, 2.0**52)
    inverse = 1 / modulus

    def residue(value: Flat) -> Flat:
        return _reduce(value, modulus, value * inverse)

    def multiply(a: Flat, b: Flat) -> Flat:
        high, low = exact_product(a, b)
        return residue(_reduce(high, modulus, high / modulus) + low)

    gap = x_exponent - y_exponent
    power = power_of_two(type(x), gap >> _SQUARINGS)
    power = residue(_reduce(power, modulus, power / modulus))
    for _ in range(_SQUARINGS):
        power = multiply(power, power)
    rest = multiply(power, residue(digits * power_of_two(type(x), gap & (2**_SQUARINGS - 1))))
    rest = select(rest < 0, rest + modulus, rest)
    # For a subnormal `y`, `y / modulus` would underflow.
    rest = rest * 2.0**-52 * (y / (modulus * 2.0**-52))
    # The NaN is computed, since `JitFlag.CheckNaN` takes a literal one for data.
    return select((x < math.inf) & (y > 0), rest, (x - x) / y)
