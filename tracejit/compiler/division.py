"""Integer division by a Python scalar, as a multiplication and two shifts.

The method is Granlund and Montgomery's. The host works out the multiplier and the shift, whether
they end up as constants or as launch arguments, so both give the same bits.
"""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.kernel import Value


def _width(dtype: DType, divisor: bytes) -> int:
    return max(abs(dtype.decode(divisor)) - 1, 0).bit_length()


def shift_for(dtype: DType, divisor: bytes) -> bytes:
    return dtype.unsigned.encode(_width(dtype, divisor))


def multiplier_for(dtype: DType, divisor: bytes) -> bytes:
    size = abs(dtype.decode(divisor)) or 1
    return dtype.unsigned.encode(((2 ** _width(dtype, divisor) - size) << dtype.bits) // size + 1)


def divide(x: Value, divisor: Value, multiplier: Value, shift: Value) -> Value:
    """`x // divisor`, truncated, given the results of the two functions above."""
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
