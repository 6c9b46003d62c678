"""Complex inverse trigonometric and hyperbolic functions.

Each works in the first quadrant and then restores the signs, so the sign of a zero picks the side
of a branch cut. The sine and cosine follow Kahan's "Branch Cuts for Complex Elementary Functions".
"""

from __future__ import annotations

import math

from tracejit._ops.flat import arithmetic, transcendental
from tracejit._ops.flat.arithmetic import copysign, hypot
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import PRECISION
from tracejit._ops.flat.transcendental import atan2
from tracejit._ops.formulas.complex_arithmetic import (
    Complex,
    add,
    isinf,
    multiply,
    reciprocal,
    sqrt,
    subtract,
)
from tracejit._ops.formulas.floats import LN2, with_partials
from tracejit._ops.formulas.real import log1p


def _is_far(x: FlatBase, y: FlatBase) -> FlatBase:
    """Where 1 is lost beside `x + iy`."""
    bound = 4 * 2.0 ** PRECISION[x._dtype]
    return (x > bound) | (y > bound)


def _arc(z: Complex) -> tuple[FlatBase, FlatBase]:
    """Where `asin(z)` is `u + iv`, these are `z.real / tan(u)` and `abs(v)`."""
    x, y = abs(z.real), abs(z.imag)
    p, q = sqrt(Complex(1 + x, y)), sqrt(Complex(1 - x, y))
    far = _is_far(x, y)
    adjacent = select(far, y, p.real * q.real + p.imag * q.imag)
    # Far out the size is halved, as it could overflow.
    height = transcendental.asinh(
        select(far, hypot(x * 0.5, y * 0.5), p.real * q.imag + p.imag * q.real)
    )
    # On the imaginary axis the angle is known, even if `y` is NaN.
    return select(x == 0, 1, adjacent), select(far, height + LN2, height)


def _over_roots(z: Complex, w: Complex) -> Complex:
    """`1 / (sqrt(z) * sqrt(w))`. Separate roots give a derivative its function's branch cuts."""
    return multiply(reciprocal(sqrt(z)), reciprocal(sqrt(w)))


def _asin_slope(z: Complex) -> Complex:
    return _over_roots(subtract(1, z), add(z, 1))


@with_partials(_asin_slope)
def asin(z: Complex) -> Complex:
    adjacent, height = _arc(z)
    return Complex(atan2(z.real, adjacent), copysign(height, z.imag))


@with_partials(lambda z: multiply(_asin_slope(z), -1))
def acos(z: Complex) -> Complex:
    adjacent, height = _arc(z)
    return Complex(atan2(adjacent, z.real), copysign(height, -z.imag))


@with_partials(lambda z: _over_roots(subtract(z, 1), add(z, 1)))
def acosh(z: Complex) -> Complex:
    adjacent, height = _arc(z)
    return Complex(height, copysign(atan2(adjacent, z.real), z.imag))


@with_partials(lambda z: multiply(reciprocal(subtract(1, z)), reciprocal(add(z, 1))))
def atanh(z: Complex) -> Complex:
    x, y = abs(z.real), abs(z.imag)
    gap = 1 - x
    # Beside the pole `y * y` underflows, so the ratio's fourth root is taken first.
    at_pole = (gap == 0) & (y < 4.0 ** -PRECISION[x._dtype])
    ratio = select(at_pole, math.sqrt(2) / arithmetic.sqrt(y), 4 * x / (gap * gap + y * y))
    logarithm = log1p(ratio)
    half_size = hypot(x * 0.5, y * 0.5)
    real = select(
        _is_far(x, y),
        x * 0.25 / half_size / half_size,
        select(at_pole, logarithm, logarithm * 0.25),
    )
    real = select(isinf(z) | (x == 0), 0, real)
    cosine = gap * (1 + x) - y * y
    imag = select(y == math.inf, math.pi / 2, atan2(y, cosine * 0.5) * 0.5)
    return Complex(copysign(real, z.real), copysign(imag, z.imag))
