"""Conversions to and from float16, which is only a storage format in kernels."""

from __future__ import annotations

from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, UINT16, UINT32
from tracejit.ir.kernel import Value

_REBIAS = (127 - 15) << 23
_INFINITY = 0x7F800000


def to_float32(x: Value) -> Value:
    """For targets with no instruction."""
    b = x.builder
    bits = x.bitcast(UINT16).cast(UINT32)
    size = bits & 0x7FFF
    subnormal = (size.bitcast(INT32).cast(FLOAT32) * 2.0**-24).bitcast(UINT32)
    normal = (size << 13) + b.select(size >= 0x7C00, b.constant(2 * _REBIAS, UINT32), _REBIAS)
    return (b.select(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bitcast(FLOAT32)


def from_float32(x: Value) -> Value:
    """For targets with no instruction. Rounds to nearest, ties to even."""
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
