"""Floored division and remainders. Those of floats are exact for all finite operands.

There is no loop, so every lane pays for the largest quotient that its type can have. All rests on
one fact: when `q` is a whole number near `x / y`, a fused `x - q * y` is not rounded.
"""

from __future__ import annotations

import math

from tracejit._ops.flat.arithmetic import copysign, floor, round
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import decompose, power_of_two
from tracejit._ops.formulas.floats import (
    Formula,
    exact_fma,
    exact_product,
    widened,
    with_partials,
)
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64

# A reduction in float64 takes 51 bits or more off a quotient, and these have up to 40 and 277.
_REDUCTIONS = {FLOAT16: 1, FLOAT32: 6}
# Float64 exponents differ by up to 2,097. That leaves 2**131, which two reductions can take.
_SQUARINGS = 4


def _opposes(rest: FlatBase, divisor: FlatBase) -> FlatBase:
    """Where a remainder shows that its quotient is above the floor."""
    return select(divisor < 0, rest > 0, rest < 0)


def floor_divide(x: FlatBase, y: FlatBase) -> FlatBase:
    if x._dtype.is_float:
        return _floor_divide_floats(x, y)
    quotient = x // y
    if not x._dtype.is_signed:
        return quotient
    return select(_opposes(x % y, y), quotient - 1, quotient)


@widened
def _floor_divide_floats(x: FlatBase, y: FlatBase) -> FlatBase:
    # The division may have rounded up to a whole number. With an infinity, `rest` is NaN.
    quotient = floor(x / y)
    rest = exact_fma(-quotient, y, x)
    return select(_opposes(rest, y) & (abs(quotient) < math.inf), quotient - 1, quotient)


def _less_whole_multiples(formula: Formula) -> Formula:
    """Gives a remainder the derivative of `x - n * y`, for a constant whole number `n`.

    That number comes from the remainder, since `x / y` may round up to the next one.
    """

    @widened
    def count(x: FlatBase, y: FlatBase) -> FlatBase:
        return round(formula(x, y) / y - x / y)

    return with_partials(lambda x, y: type(x)(1), count)(formula)


@_less_whole_multiples
def remainder(x: FlatBase, y: FlatBase) -> FlatBase:
    """The remainder of floored division, which has the sign of `y`."""
    rest = fmod(x, y)
    if not x._dtype.is_signed:
        return rest
    rest = select(_opposes(rest, y), rest + y, rest)
    return copysign(rest, y) if x._dtype.is_float else rest


@_less_whole_multiples
def fmod(x: FlatBase, y: FlatBase) -> FlatBase:
    """The remainder of truncated division, which has the sign of `x`."""
    if not x._dtype.is_float:
        return x % y
    size, modulus = abs(x), abs(y)
    rest = (_fmod_float64 if x._dtype is FLOAT64 else _fmod_narrow)(size, modulus)
    return copysign(select(size < modulus, size, rest), x)


def _reduce(x: FlatBase, modulus: FlatBase, quotient: FlatBase) -> FlatBase:
    return exact_fma(-round(quotient), modulus, x)


def _fmod_narrow(x: FlatBase, y: FlatBase) -> FlatBase:
    wide = x._family[FLOAT64]
    rest, modulus = cast(wide, x), cast(wide, y)
    inverse = 1 / modulus
    for _ in range(_REDUCTIONS[x._dtype]):
        rest = _reduce(rest, modulus, rest * inverse)
    return cast(type(x), select(rest < 0, rest + modulus, rest))


def _fmod_float64(x: FlatBase, y: FlatBase) -> FlatBase:
    """With both as 53-bit integers times powers of two, this is a modular exponentiation.

    Residues stay within half the modulus of zero, which leaves the bit that `multiply` needs.
    """
    digits, x_exponent = decompose(x, 2.0**52)
    modulus, y_exponent = decompose(y, 2.0**52)
    inverse = 1 / modulus

    def residue(value: FlatBase) -> FlatBase:
        return _reduce(value, modulus, value * inverse)

    def multiply(a: FlatBase, b: FlatBase) -> FlatBase:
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
