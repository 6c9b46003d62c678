"""The partial derivatives of the elementwise operations. Both modes use the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable

from tracejit._ops.flat.arithmetic import abs, copysign, hypot, power, round, rsqrt
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import apply, select
from tracejit._ops.flat.ranges import MAX_EXPONENT, PRECISION, decompose, safe_scale
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.transcendental import cos, cosh, exp, exp2, log, sin, sinh, tan
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit._transforms.autodiff.factors import (
    Factor,
    Harmless,
    at_least,
    at_most,
    result,
    saved,
    times,
    total,
)
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32, INT32, working_type
from tracejit.ir.ops import Op

Partial = Callable[..., Factor]

_LN2 = math.log(2)
_HALF_ROOT_PI = math.sqrt(math.pi) / 2
# B(2k) / 2k, for the asymptotic series of the digamma function.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10  # From here on, that series is as good as a float64.


def digamma(x: FlatBase) -> FlatBase:
    is_reflected = x <= 0
    z = select(is_reflected, 1 - x, x)
    steps = total([1 / (z + k) for k in range(_DIGAMMA_SHIFT)])
    z = z + _DIGAMMA_SHIFT
    square, series = 1 / (z * z), 0.0
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) * square
    turned = math.pi / tan(math.pi * select(is_reflected, x - round(x), 0.25))
    return log(z) - 0.5 / z - series - steps - select(is_reflected, turned, 0)


def _sign(x: FlatBase) -> FlatBase:
    return select(x == 0, 0, copysign(1, x))


def _either(first: Callable[[FlatBase, FlatBase], FlatBase]) -> tuple[Partial, Partial]:
    """The partials of an operation that picks its first operand where `first` is true."""
    return lambda y, a, b: first(a, b), lambda y, a, b: ~first(a, b)


def _reciprocal(x: FlatBase) -> tuple[FlatBase, Harmless]:
    """`1 / x` as two factors, since it overflows if `x` is subnormal."""
    is_subnormal = abs(x) < 2.0 ** (1 - MAX_EXPONENT[x._dtype])
    scale = select(is_subnormal, type(x)(2.0 ** PRECISION[x._dtype]), 1)
    return 1 / (x * scale), Harmless(scale)


def _sech_squared(x: FlatBase) -> FlatBase:
    """`1 - tanh(x)**2` would lose every digit in the tails."""
    small = exp(-2 * select(x < 0, -x, x))
    return 4 * small / ((1 + small) * (1 + small))


def _by_leg(y: FlatBase, a: FlatBase, b: FlatBase) -> FlatBase:
    """`a / hypot(a, b)`, even if that hypotenuse `y` has overflowed or lost digits."""
    scale = safe_scale(y)
    return times(a * scale, 1 / hypot(a * scale, b * scale))


def _by_height(a: FlatBase, b: FlatBase) -> FlatBase:
    """`b / (a*a + b*b)`, with no squares."""
    scale = safe_scale(abs(a) + abs(b))
    inverse = 1 / hypot(a * scale, b * scale)
    return times(times(b * scale, inverse), inverse) * scale


def _atan_slope(y: FlatBase, x: FlatBase) -> tuple[FlatBase, FlatBase]:
    is_far = abs(x) > 2.0 ** PRECISION[x._dtype]
    inverse = 1 / select(is_far, x, x * x + 1)
    return inverse, select(is_far, inverse, 1)


def _exp2_slope(y: FlatBase, x: FlatBase) -> FlatBase:
    """`y * log(2)`, computed so that it does not overflow as soon as `y` does."""
    is_high = x >= MAX_EXPONENT[x._dtype]
    return exp2(select(is_high, x - 1, x)) * select(is_high, x._family[x._dtype](2 * _LN2), _LN2)


def _is_moderate(exponent: float) -> bool:
    """Whether `a**(exponent - 1)` is in range wherever its product with the exponent is."""
    return 0.25 <= exponent <= 16 or -16 <= exponent <= -1


def _by_base(y: FlatBase, a: FlatBase, b: FlatBase) -> Factor:
    """`b * a**(b - 1)`. Where that power alone may be out of range, it is taken in two halves.

    Its sign then comes from `b` itself, since `b - 1` may have rounded to an even number.
    """
    if b._node.op is g.LITERAL and _is_moderate(b._dtype.decode(b._node.data)):
        return times(b, power(a, b - 1))
    bits = cast(type(a), cast(a._family[INT32], abs(decompose(abs(a), 1)[1]) + 1))
    is_real = (a > 0) | ((a < 0) & (round(b) == b))
    is_halved = is_real & (bits * abs(b - 1) >= MAX_EXPONENT[a._dtype])
    part = power(select(is_halved, abs(a), a), select(is_halved, (b - 1) * 0.5, b - 1))
    is_negative = (a < 0) & (round(b * 0.5) == b * 0.5)
    return times(b, part), select(is_halved, select(is_negative, -part, part), 1)


def _by_exponent(y: FlatBase, a: FlatBase, b: FlatBase) -> Factor:
    """`y * log(a)`. Where `y` is out of range, it is taken in two halves."""
    logarithm = log(a)
    is_halved = (y < 2.0 ** (1 - MAX_EXPONENT[y._dtype])) | (y == math.inf)
    half = exp(logarithm * b * 0.5)
    return times(select(is_halved, half, y), logarithm), select(is_halved, half, 1)


_PRODUCT = (lambda y, a, b, *_: b, lambda y, a, b, *_: a)

# For each operand: a number, None for zero, or a function of the result and the operands. That may
# give a tuple of factors, if the partial can be out of range while its product with a derivative is
# not. A tie goes to the first operand of a minimum and to the second of a maximum.
PARTIALS: dict[Op, tuple[Partial | float | None, ...]] = {
    ops.ADD: (1, 1),
    ops.SUB: (1, -1),
    ops.NEG: (-1,),
    ops.MUL: _PRODUCT,
    ops.SCALE: _PRODUCT,
    ops.FMA: (*_PRODUCT, 1),
    ops.MULADD: (*_PRODUCT, 1),
    ops.MULSUB: (*_PRODUCT, -1),
    ops.DIV: (lambda y, a, b: _reciprocal(b), lambda y, a, b: (_reciprocal(b), -y)),
    ops.ABS: (lambda y, x: _sign(x),),
    ops.MIN: _either(lambda a, b: a <= b),
    ops.MAX: _either(lambda a, b: a > b),
    ops.FMIN: _either(lambda a, b: (a <= b) | (b != b)),
    ops.FMAX: _either(lambda a, b: (a > b) | (b != b)),
    ops.COPYSIGN: (lambda y, a, b: _sign(a) * copysign(1, b), None),
    ops.SELECT: (None, lambda y, mask, a, b: mask, lambda y, mask, a, b: ~mask),
    ops.SQRT: (lambda y, x: 0.5 / y,),
    ops.CBRT: (lambda y, x: (1 / 3) / (y * y),),
    ops.HYPOT: (_by_leg, lambda y, a, b: _by_leg(y, b, a)),
    ops.EXP: (lambda y, x: y,),
    ops.EXP2: (_exp2_slope,),
    ops.LOG: (lambda y, x: _reciprocal(x),),
    ops.LOG2: (lambda y, x: (_reciprocal(x), math.log2(math.e)),),
    ops.POW: (_by_base, _by_exponent),
    ops.SIN: (lambda y, x: cos(x),),
    ops.COS: (lambda y, x: -sin(x),),
    ops.TAN: (lambda y, x: y * y + 1,),
    ops.ASIN: (lambda y, x: rsqrt((1 - x) * (1 + x)),),
    ops.ACOS: (lambda y, x: -rsqrt((1 - x) * (1 + x)),),
    ops.ATAN: (_atan_slope,),
    ops.ATAN2: (lambda y, a, b: _by_height(a, b), lambda y, a, b: _by_height(b, -a)),
    ops.SINH: (lambda y, x: cosh(x),),
    ops.COSH: (lambda y, x: sinh(x),),
    ops.TANH: (lambda y, x: _sech_squared(x),),
    ops.ASINH: (lambda y, x: 1 / hypot(x, 1),),
    ops.ACOSH: (lambda y, x: rsqrt(abs(x - 1)) * rsqrt(x + 1),),
    ops.ATANH: (lambda y, x: 1 / ((1 - x) * (1 + x)),),
    ops.ERF: (lambda y, x: exp(-x * x) * (1 / _HALF_ROOT_PI),),
    ops.ERFINV: (lambda y, x: exp(y * y) * _HALF_ROOT_PI,),
    ops.LGAMMA: (lambda y, x: digamma(x),),
    ops.FAST_RCP: (lambda y, x: (y, -y),),
    ops.FAST_RSQRT: (lambda y, x: (y * y, -0.5 * y),),
}
PARTIALS |= {fast: PARTIALS[op] for op, fast in ops.FAST.items()}


def _factors(entry: TapeEntry, used: list[bool]) -> list[Factor]:
    """The partials by the operands that are `used`, in the working type, not to overflow early."""
    arguments = [result(entry), *saved(entry)] if entry.saved else []
    if entry.dtype is FLOAT16 and arguments:
        arguments = [at_least(FLOAT32, x) for x in arguments]
        if entry.result is not None:
            arguments[0] = apply(entry.op.name, entry.op, *arguments[1:])
    return [
        None if not is_used else partial(*arguments) if callable(partial) else partial
        for partial, is_used in zip(PARTIALS[entry.op], used, strict=True)
    ]


def _forward(entry: TapeEntry, tangents: list[FlatBase | None]) -> FlatBase | None:
    if entry.op is ops.SELECT:
        return select(saved(entry)[0], *[0 if x is None else x for x in tangents[1:]])
    factors = _factors(entry, [x is not None for x in tangents])
    return at_most(entry.dtype, total(map(times, tangents, factors)))


def _backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    factors = _factors(entry, [source in accumulator.wanted for source in entry.sources])
    for source, factor in zip(entry.sources, factors, strict=True):
        accumulator.add(source, times(cotangent, factor), entry.shape)


def _cast_forward(entry: TapeEntry, tangents: list[FlatBase]) -> FlatBase:
    return cast(entry.cls, tangents[0])


def _cast_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    (source,) = entry.sources
    assert source is not None
    dtype = source.dtype if cotangent._dtype is FLOAT16 else working_type(source.dtype)
    accumulator.add(source, cast(source.family[dtype], cotangent), entry.shape)


RULES.update(dict.fromkeys(PARTIALS, Rules(_forward, _backward, takes_wide=True)))
RULES[ops.CAST] = RULES[g.PARAMETER] = Rules(_cast_forward, _cast_backward, takes_wide=True)
