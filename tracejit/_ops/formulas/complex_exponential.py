"""Complex exponentials, logarithms, powers and hyperbolic functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tracejit._ops.flat import transcendental
from tracejit._ops.flat.arithmetic import copysign, maximum, minimum, round, sqrt
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.checks import isfinite, isinf
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.ranges import MAX_EXPONENT
from tracejit._ops.flat.transcendental import atan2, sincos
from tracejit._ops.formulas import complex_arithmetic
from tracejit._ops.formulas.complex_arithmetic import (
    Complex,
    add,
    choose,
    multiply,
    reciprocal,
    subtract,
)
from tracejit._ops.formulas.floats import (
    LN2,
    either,
    exact_product,
    scaled,
    unless_nan,
    with_partials,
)
from tracejit._ops.formulas.real import EXPM1_SERIES_LIMIT, expm1_series
from tracejit.ir.dtypes import FLOAT64, INT32

# From here on, `exp(-x)` is lost beside `exp(x)`.
_ONE_SIDED = 20
# Whole exponents of up to this many bits are multiplied out, so that `1j ** 2` is exactly -1.
_MULTIPLIED_BITS = 5


def _in_float64(formula: Callable[..., Complex]) -> Callable[..., Complex]:
    """For formulas that magnify the rounding of an intermediate angle."""

    def convert(cls: type[FlatBase], z: Complex) -> Complex:
        return Complex(cast(cls, z.real), cast(cls, z.imag))

    @functools.wraps(formula)
    def wrapper(*operands: Complex) -> Complex:
        cls = type(operands[0].real)
        return convert(cls, formula(*[convert(cls._family[FLOAT64], z) for z in operands]))

    return wrapper


def _shift_growth(x: FlatBase, z: Complex, binary: bool = False) -> tuple[FlatBase, Complex]:
    """Moves factors from the exponential of `x` to `z`, where that alone would overflow.

    Two moves are enough, even for the least subnormal in `z`.
    """
    limit = int(MAX_EXPONENT[x._dtype] * (1 if binary else LN2))
    step = limit - _ONE_SIDED
    for _ in range(2):
        large = x > limit
        x = select(large, x - step, x)
        z = multiply(z, either(large, x, 2.0**step if binary else math.exp(step), 1))
    return x, z


def _exponential(a: FlatBase, angle: FlatBase, binary: bool = False) -> Complex:
    sine, cosine = sincos(angle)
    aimless = ~isfinite(angle)
    direction = Complex(
        select(aimless & isinf(a), 1, cosine), select(aimless & (a == -math.inf), 0, sine)
    )
    a, direction = _shift_growth(a, direction, binary)
    real, imag = multiply(direction, transcendental.exp2(a) if binary else transcendental.exp(a))
    return Complex(real, select(angle == 0, angle, imag))


@with_partials(lambda z: exp(z))
def exp(z: Complex) -> Complex:
    return _exponential(z.real, z.imag)


@with_partials(_in_float64(lambda z: multiply(exp2(subtract(z, 1)), 2 * LN2)))
@_in_float64
def exp2(z: Complex) -> Complex:
    return _exponential(z.real, z.imag * LN2, binary=True)


@with_partials(exp)
def expm1(z: Complex) -> Complex:
    real, imag = exp(z)
    sine, cosine = sincos(z.imag)
    versine = select(cosine > 0, sine * sine / (1 + cosine), 1 - cosine)
    near = expm1_series(z.real) * cosine - versine
    return Complex(select(abs(z.real) < EXPM1_SERIES_LIMIT, near, real - 1), imag)


def _log_size(a: FlatBase, b: FlatBase, a_low: FlatBase | None = None) -> FlatBase:
    """`log(hypot(a + a_low, b))`. The square has twice the precision, for sizes close to 1."""
    top = MAX_EXPONENT[a._dtype]
    bound, shift = 2.0 ** (top // 3), top * 3 // 4
    larger, smaller = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    huge, tiny = larger > bound, larger < 1 / bound
    scale = select(huge, 2.0**-shift, either(tiny, a, 2.0**shift, 1))
    offset = select(huge, shift * LN2, either(tiny, a, -shift * LN2, 0))
    larger, smaller = larger * scale, smaller * scale
    first, first_low = exact_product(larger, larger)
    second, second_low = exact_product(smaller, smaller)
    square = first + second
    low = (first - square + second) + (first_low + second_low)
    if a_low is not None:
        low = low + select(huge, 0, 2 * a * a_low)
    size = (transcendental.log(square) + unless_nan(low / square, 0)) * 0.5 + offset
    return select(isinf(a) | isinf(b), math.inf, size)


@with_partials(reciprocal)
def log(z: Complex) -> Complex:
    return Complex(_log_size(z.real, z.imag), atan2(z.imag, z.real))


@with_partials(lambda z: reciprocal(add(z, 1)))
def log1p(z: Complex) -> Complex:
    rounded = 1 + z.real
    return Complex(_log_size(rounded, z.imag, z.real - (rounded - 1)), atan2(z.imag, rounded))


def _scaled(z: Complex, w: Complex) -> Complex:
    (a, b), (c, d) = z, w
    return Complex(scaled(a, c) - scaled(b, d), scaled(a, d) + scaled(b, c))


@with_partials(
    _in_float64(lambda z, w: _scaled(w, power(z, subtract(w, 1)))),
    _in_float64(lambda z, w: _scaled(power(z, w), log(z))),
)
@_in_float64
def power(z: Complex, w: Complex) -> Complex:
    cls = type(z.real)
    size = abs(w.real)
    count = cast(cls._family[INT32], size)
    product, factor = choose((count & 1) != 0, z, Complex(cls(1), cls(0))), z
    for bit in range(1, _MULTIPLIED_BITS):
        factor = multiply(factor, factor)
        product = choose((count & (1 << bit)) != 0, multiply(product, factor), product)
    multiplied = choose(w.real < 0, reciprocal(product), product)
    is_whole = (w.imag == 0) & (round(size) == size) & (size < 2**_MULTIPLIED_BITS)
    in_range = complex_arithmetic.isfinite(product) & complex_arithmetic.isfinite(multiplied)
    return choose(is_whole & in_range, multiplied, exp(multiply(w, log(z))))


def _hyperbolic_factors(z: Complex) -> tuple[FlatBase, FlatBase, Complex]:
    """`sinh(a)`, `cosh(a)` and `exp(ib)`, scaled so that only their products are right."""
    a, b = z
    sine, cosine = sincos(b)
    size, direction = _shift_growth(
        abs(a), Complex(select(isinf(a) & ~isfinite(b), 1, cosine), sine)
    )
    return copysign(transcendental.sinh(size), a), transcendental.cosh(size), direction


@with_partials(lambda z: cosh(z))
def sinh(z: Complex) -> Complex:
    a, b = z
    odd, even, (cosine, sine) = _hyperbolic_factors(z)
    real = select((a == 0) & ~isfinite(b), a, odd * cosine)
    return Complex(real, select(b == 0, b, even * sine))


@with_partials(sinh)
def cosh(z: Complex) -> Complex:
    a, b = z
    odd, even, (cosine, sine) = _hyperbolic_factors(z)
    imag = select((a == 0) & ~isfinite(b), a, select(b == 0, copysign(1, a), odd) * sine)
    return Complex(even * cosine, imag)


def _sech_squared(z: Complex) -> Complex:
    """The derivative of `tanh`. For large real parts it uses the exponential that is small."""
    far = multiply(exp(multiply(z, either(z.real < 0, z.real, 1, -1))), 2)
    sech = choose(abs(z.real) > _ONE_SIDED, far, reciprocal(cosh(z)))
    return multiply(sech, sech)


@with_partials(_sech_squared)
def tanh(z: Complex) -> Complex:
    """`(sinh(a) cosh(a) + i sin(b) cos(b)) / (sinh(a)**2 + cos(b)**2)`, where nothing cancels."""
    a, b = z
    sine, cosine = sincos(b)
    odd = transcendental.sinh(a)
    flat = abs(a) > _ONE_SIDED
    denominator = odd * odd + cosine * cosine
    real = select(flat & isfinite(b), copysign(1, a), odd * sqrt(odd * odd + 1) / denominator)
    # The denominator overflows while the quotient is still a subnormal.
    imag = select(flat, sine * cosine / odd, sine * cosine) / select(flat, odd, denominator)
    return Complex(
        select(a == 0, a, select(isinf(a), copysign(1, a), real)),
        select(isinf(a) | (b == 0), copysign(0, b), imag),
    )
