"""Complex numbers as pairs of flat arrays: arithmetic, square roots, comparisons and tests.

Either operand of the four arithmetic functions may be real, but not both. A real operand is never
given an imaginary part, whose zero would turn infinities into NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tracejit._ops.flat import arithmetic, checks
from tracejit._ops.flat.arithmetic import copysign, hypot, maximum
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import safe_scale
from tracejit._ops.formulas.floats import Complex as Complex
from tracejit._ops.formulas.floats import with_partials

Operand = Complex | FlatBase | float


def choose(condition: FlatBase, z: Complex, w: Complex) -> Complex:
    return Complex(select(condition, z.real, w.real), select(condition, z.imag, w.imag))


def partwise(function: Callable[[FlatBase], FlatBase]) -> Callable[[Complex], Complex]:
    return lambda z: Complex(function(z.real), function(z.imag))


def add(z: Operand, w: Any) -> Complex:
    if not isinstance(z, Complex):
        return Complex(z + w.real, +w.imag)
    if not isinstance(w, Complex):
        return Complex(z.real + w, +z.imag)
    return Complex(z.real + w.real, z.imag + w.imag)


def subtract(z: Operand, w: Any) -> Complex:
    if not isinstance(z, Complex):
        return Complex(z - w.real, -w.imag)
    if not isinstance(w, Complex):
        return Complex(z.real - w, +z.imag)
    return Complex(z.real - w.real, z.imag - w.imag)


def multiply(z: Operand, w: Any) -> Complex:
    if not isinstance(z, Complex):
        return Complex(z * w.real, z * w.imag)
    if not isinstance(w, Complex):
        return Complex(z.real * w, z.imag * w)
    # Named products are not fused, so a number times its conjugate is real.
    ac, bd, ad, bc = z.real * w.real, z.imag * w.imag, z.real * w.imag, z.imag * w.real
    return Complex(ac - bd, ad + bc)


def _rescaled(z: Complex) -> tuple[Complex, FlatBase]:
    scale = safe_scale(maximum(abs(z.real), abs(z.imag)))
    return multiply(z, scale), scale


def divide(z: Any, w: Operand) -> Complex:
    """`z / w`. As in NumPy, a zero divides each part by +0."""
    return _quotient(z, w) if isinstance(w, Complex) else Complex(z.real / w, z.imag / w)


@with_partials(lambda z, w: reciprocal(w), lambda z, w: divide(divide(z, w), multiply(w, -1)))
def _quotient(z: Complex | FlatBase, w: Complex) -> Complex:
    """Smith's method, on rescaled operands."""
    (c, d), w_scale = _rescaled(w)
    # Where the imaginary part is the larger, both operands are multiplied by -i.
    turned = abs(c) < abs(d)
    c, d = choose(turned, Complex(d, -c), Complex(c, d))
    ratio, by_zero = d / c, (c == 0) & (d == 0)
    d_ratio = d * ratio
    denominator = select(by_zero, 0, c + d_ratio)
    if isinstance(z, Complex):
        (a, b), z_scale = _rescaled(z)
        a, b = choose(turned, Complex(b, -a), Complex(a, b))
        a_ratio, b_ratio = a * ratio, b * ratio
        numerator = choose(by_zero, z, Complex(a + b_ratio, b - a_ratio))
    else:
        z_scale = safe_scale(abs(z))
        a = z * z_scale
        cross = -(a * ratio)
        numerator = choose(turned, Complex(cross, -a), Complex(a, cross))
    return multiply(divide(numerator, denominator), w_scale / z_scale)


def reciprocal(z: Complex) -> Complex:
    return divide(type(z.real)(1), z)


def sign(z: Complex) -> Complex:
    """`z / abs(z)`, or zero. One infinite part beside a finite one gives that axis."""
    (a, b), _ = _rescaled(z)
    size = hypot(a, b)

    def part(x: FlatBase, other: FlatBase) -> FlatBase:
        on_axis = checks.isinf(x) & checks.isfinite(other)
        return select(size == 0, 0, select(on_axis, copysign(1, x), x / size))

    return Complex(part(a, b), part(b, a))


@with_partials(lambda z: reciprocal(multiply(sqrt(z), 2)))
def sqrt(z: Complex) -> Complex:
    (a, b), scale = _rescaled(z)
    larger = arithmetic.sqrt((abs(a) + hypot(a, b)) * 0.5) / arithmetic.sqrt(scale)
    height = abs(z.imag)
    larger = select(height == math.inf, height, larger)
    smaller = select((larger == 0) | (height == math.inf), height, height / (larger + larger))
    real, imag = choose(a < 0, Complex(smaller, larger), Complex(larger, smaller))
    return Complex(real, copysign(imag, b))


def isnan(z: Complex) -> FlatBase:
    return checks.isnan(z.real) | checks.isnan(z.imag)


def isinf(z: Complex) -> FlatBase:
    return checks.isinf(z.real) | checks.isinf(z.imag)


def isfinite(z: Complex) -> FlatBase:
    return checks.isfinite(z.real) & checks.isfinite(z.imag)


def equal(z: Complex, w: Complex) -> FlatBase:
    return (z.real == w.real) & (z.imag == w.imag)


def _precedes(z: Complex, w: Complex, on_a_tie: FlatBase) -> FlatBase:
    """By real part, then by imaginary part. A NaN in any part makes it false."""
    ordered = (z.imag == z.imag) & (w.imag == w.imag)
    return select(z.real == w.real, on_a_tie, (z.real < w.real) & ordered)


def less(z: Complex, w: Complex) -> FlatBase:
    return _precedes(z, w, z.imag < w.imag)


def less_equal(z: Complex, w: Complex) -> FlatBase:
    return _precedes(z, w, z.imag <= w.imag)
