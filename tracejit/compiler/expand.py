"""Decomposes the elementwise operations that a target lacks into those that it has.

`ExpandingBuilder` does so as operations are built. It takes transcendental functions from
`compiler.math`, and computes float16, which kernels only store, in a wider type.

`divide` replaces integer division by a scalar with a multiplication and two shifts (Granlund and
Montgomery). The host works out the multiplier and the shift, whether they end up as constants or as
launch arguments, so both give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tracejit.compiler.math import EXPANSIONS
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8, UINT16, UINT32, DType
from tracejit.ir.kernel import CONSTANT, Value
from tracejit.ir.ops import Op

_REBIAS = (127 - 15) << 23
_INFINITY = 0x7F800000
_ROUNDINGS = (ops.ROUND, ops.FLOOR, ops.CEIL, ops.TRUNC)


class ExpandingBuilder(Builder):
    """A builder that takes any elementwise operation, and emits only what its target has."""

    def elementwise(self, op: Op, dtype: DType, operands: tuple[Value, ...]) -> Value:
        expanded = self._expand(op, dtype, operands)
        return super().elementwise(op, dtype, operands) if expanded is None else expanded

    def _expand(self, op: Op, dtype: DType, operands: tuple[Value, ...]) -> Value | None:
        """The operation in terms of others, or None if the target has it."""
        x = operands[-1]
        if op is ops.CAST:
            return self._cast_half(x, dtype) if (x.dtype is FLOAT16) != (dtype is FLOAT16) else None
        if x.dtype is FLOAT16 and op not in (ops.SELECT, ops.BITCAST):
            # Float32 is wide enough for a second rounding to be harmless, except after a product.
            wide = FLOAT64 if op.arity == 3 else FLOAT32
            op = ops.MULADD if op is ops.FMA else op
            return self.apply(op, *[operand.cast(wide) for operand in operands]).cast(dtype)
        if not op.primitive:
            return (_COMPOSITES.get(op) or EXPANSIONS[op])(self, *operands)
        if x.dtype is BOOL and op.compares and op not in (ops.EQ, ops.NE):
            return self.apply(op, *[operand.cast(UINT8) for operand in operands])
        if x.dtype.is_float and op in (ops.MIN, ops.MAX) and not self.target.extremes:
            return (
                None if any(y.op is CONSTANT for y in operands) else _extreme(self, op, *operands)
            )
        if x.dtype.is_float:
            return _round(self, op, x) if op in _ROUNDINGS and not self.target.rounding else None
        if op is ops.FMA:
            return operands[0] * operands[1] + x
        if op is ops.ABS and not x.dtype.is_signed:
            return x
        if op is ops.QUOTIENT and dtype.bits <= 32 and not self.target.divides:
            return _divide_as_floats(self, *operands)
        return None

    def _cast_half(self, x: Value, dtype: DType) -> Value | None:
        if x.dtype is FLOAT64:
            return narrow_to_odd(x).cast(dtype)
        if FLOAT32 not in (x.dtype, dtype):
            return x.cast(FLOAT32).cast(dtype)
        if self.target.half_casts:
            return None
        return from_float32(x) if dtype is FLOAT16 else to_float32(x)


def to_float32(x: Value) -> Value:
    """Widens float16 with integer arithmetic, for targets with no instruction for it."""
    b = x.builder
    bits = x.bitcast(UINT16).cast(UINT32)
    size = bits & 0x7FFF
    subnormal = (size.bitcast(INT32).cast(FLOAT32) * 2.0**-24).bitcast(UINT32)
    normal = (size << 13) + b.select(size >= 0x7C00, b.constant(2 * _REBIAS, UINT32), _REBIAS)
    return (b.select(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bitcast(FLOAT32)


def from_float32(x: Value) -> Value:
    """Narrows to float16 with integer arithmetic, rounding to nearest with ties to even."""
    b = x.builder
    bits = x.bitcast(UINT32)
    size = bits & 0x7FFFFFFF
    # Floats near 0.5 are as far apart as subnormal halves, so this addition does the rounding.
    subnormal = (abs(x) + 0.5).bitcast(UINT32) & 0x7FF
    normal = b.minimum((size - _REBIAS + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    result = b.select(size > _INFINITY, 0x7E00, b.select(abs(x) < 2.0**-14, subnormal, normal))
    return (result | bits >> 16 & 0x8000).cast(UINT16).bitcast(FLOAT16)


def narrow_to_odd(x: Value) -> Value:
    """A float64 as a float32 that rounds to the same float16: inexact results are made odd."""
    nearest = x.cast(FLOAT32)
    back = nearest.cast(FLOAT64)
    truncated = nearest.bitcast(UINT32) - (abs(back) > abs(x)).cast(UINT32)
    return (truncated | back.ne(x).cast(UINT32)).bitcast(FLOAT32)


def _round(b: Builder, op: Op, x: Value) -> Value:
    """`ROUND`, `FLOOR`, `CEIL` or `TRUNC`, by adding and subtracting a large power of two."""
    integral = 2.0 ** (23 if x.dtype is FLOAT32 else 52)  # From here on there is no fraction.
    size = abs(x)
    result = b.select(size < integral, size + integral - integral, size)
    if op is ops.TRUNC:
        result = b.select(result > size, result - 1, result)
    result = b.apply(ops.COPYSIGN, result, x)
    if op is ops.FLOOR:
        return b.select(result > x, result - 1, result)
    if op is ops.CEIL:
        return b.apply(ops.COPYSIGN, b.select(result < x, result + 1, result), x)
    return result


def _extreme(b: Builder, op: Op, x: Value, y: Value) -> Value:
    """`MIN` or `MAX` of floats, from two compare-and-selects that are one instruction each.

    The two differ only for a NaN, or for zeros of unlike sign, and their bits are then merged.
    """
    wins, bits = ops.LT if op is ops.MIN else ops.GT, x.dtype.unsigned
    one, other = (b.select(b.apply(wins, p, q), p, q).bitcast(bits) for p, q in ((x, y), (y, x)))
    either = one | other  # A NaN if one of them is, and negative if one of them is.
    if op is ops.MAX:
        either = either ^ ((one ^ other) & 1 << bits.bits - 1)
    return either.bitcast(x.dtype)


def _divide_as_floats(b: Builder, x: Value, y: Value) -> Value:
    """An integer quotient by float division, which vectorises and has enough bits to be exact."""
    wide = FLOAT64 if x.dtype.bits == 32 else FLOAT32
    quotient = (x.cast(wide) / y.cast(wide)).cast(x.dtype)
    if x.dtype.is_signed:
        quotient = b.select(y.eq(-1), -x, quotient)  # This wraps where the cast would saturate.
    return b.select(y.eq(0), 0, quotient)


def remainder(x: Value, y: Value, quotient: Value) -> Value:
    return x.builder.select(y.eq(0), 0, x - quotient * y)


def _ignoring_nan(op: Op) -> Callable[[Builder, Value, Value], Value]:
    def expansion(b: Builder, x: Value, y: Value) -> Value:
        if x.dtype.is_float:
            x, y = b.select(x.ne(x), y, x), b.select(y.ne(y), x, y)
        return b.apply(op, x, y)

    return expansion


def _fast(op: Op, exact: Callable[..., Value]) -> Callable[..., Value]:
    return lambda b, *xs: b.approximate(op, *xs) if b.target.gpu else exact(b, *xs)


def _width(dtype: DType, divisor: bytes) -> int:
    return max(abs(dtype.decode(divisor)) - 1, 0).bit_length()


def shift_for(dtype: DType, divisor: bytes) -> bytes:
    """The bytes of the shift that `divide` needs for a divisor."""
    return dtype.unsigned.encode(_width(dtype, divisor))


def multiplier_for(dtype: DType, divisor: bytes) -> bytes:
    """The bytes of the multiplier that `divide` needs for a divisor."""
    size = abs(dtype.decode(divisor)) or 1
    return dtype.unsigned.encode(((2 ** _width(dtype, divisor) - size) << dtype.bits) // size + 1)


def divide(x: Value, divisor: Value, multiplier: Value, shift: Value) -> Value:
    """`x / divisor`, truncated, given `multiplier_for` and `shift_for` that divisor."""
    b, dtype = x.builder, x.dtype
    size = abs(x).bitcast(dtype.unsigned)
    if multiplier.number == 1:  # A power of two.
        quotient = size >> shift
    else:
        high = b.apply(ops.MUL_HI, size, multiplier)
        first = b.minimum(shift, 1)
        quotient = (high + ((size - high) >> first)) >> (shift - first)
    quotient = quotient.bitcast(dtype)
    if dtype.is_signed:
        sign = (x ^ divisor) >> (dtype.bits - 1)
        quotient = (quotient ^ sign) - sign
    return b.select(divisor.eq(0), 0, quotient)


# The operations that are not primitive, besides those of `compiler.math`.
_COMPOSITES: dict[Op, Callable[..., Value]] = {
    ops.FMIN: _ignoring_nan(ops.MIN),
    ops.FMAX: _ignoring_nan(ops.MAX),
    ops.MULADD: lambda b, x, y, z: b.apply(ops.FMA, x, y, z) if b.target.fma else x * y + z,
    ops.MULSUB: lambda b, x, y, z: b.apply(ops.MULADD, x, y, -z),
    ops.SCALE: lambda b, x, y: b.select(x.ne(0) & y.ne(0), x * y, 0),
    ops.REMAINDER: lambda b, x, y: remainder(x, y, x // y),
    ops.FAST_DIV: _fast(ops.FAST_DIV, lambda b, x, y: x / y),
    ops.FAST_RCP: _fast(ops.FAST_RCP, lambda b, x: 1 / x),
    ops.FAST_SQRT: _fast(ops.FAST_SQRT, lambda b, x: b.apply(ops.SQRT, x)),
    ops.FAST_RSQRT: _fast(ops.FAST_RSQRT, lambda b, x: 1 / b.apply(ops.SQRT, x)),
    ops.FAST_EXP2: _fast(ops.FAST_EXP2, lambda b, x: b.apply(ops.EXP2, x)),
    ops.FAST_EXP: lambda b, x: b.apply(ops.FAST_EXP2, x * math.log2(math.e)),
}
