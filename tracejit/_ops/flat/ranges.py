"""The limits and exponents of floats, and exact scales that keep a formula's steps in range."""

from __future__ import annotations

from tracejit._ops.flat.arithmetic import maximum
from tracejit._ops.flat.base import A, ArrayBase, FlatBase
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.create import ones_like
from tracejit._ops.flat.elementwise import select
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64

PRECISION = {FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}  # The bits of a significand.
MAX_EXPONENT = {FLOAT16: 15, FLOAT32: 127, FLOAT64: 1023}
_SPARE_BITS = 6


def to_bits(x: FlatBase) -> FlatBase:
    """The bits of floats, as signed integers of the same width."""
    return reinterpret_array(x._family[x._dtype.signed], x)


def decompose(x: FlatBase, least: float) -> tuple[FlatBase, FlatBase]:
    """A positive finite `x` as `fraction * 2**exponent`, with `least <= fraction < 2 * least`."""
    dtype = x._dtype
    precision = PRECISION[dtype]
    subnormal = x < 2.0 ** (1 - MAX_EXPONENT[dtype])
    bits = to_bits(select(subnormal, x * 2.0**precision, x))
    exponent = (bits - dtype.signed.decode(dtype.encode(least))) >> (precision - 1)
    fraction = reinterpret_array(type(x), bits - (exponent << (precision - 1)))
    return fraction, select(subnormal, exponent - precision, exponent)


def power_of_two(cls: type[A], exponent: FlatBase) -> A:
    """`2**exponent`, which must be normal, for integers as wide as `cls`."""
    dtype = cls._dtype
    return reinterpret_array(cls, (exponent + MAX_EXPONENT[dtype]) << (PRECISION[dtype] - 1))


def safe_scale(size: FlatBase) -> FlatBase:
    """A power of four that brings `size` away from overflow, or well clear of the subnormals."""
    top, precision = MAX_EXPONENT[size._dtype], PRECISION[size._dtype]
    upwards = select(size < 2.0 ** (precision - top), type(size)(4.0**precision), 1)
    return select(size > 2.0 ** (top - 2), 0.25, upwards)


def scale_to_one(size: FlatBase) -> FlatBase:
    """The normal power of two that brings a magnitude closest to the range from 1 to 2."""
    top = MAX_EXPONENT[size._dtype]
    exponent = ((to_bits(size) >> (PRECISION[size._dtype] - 1)) & (2 * top + 1)) - top
    return power_of_two(type(size), maximum(-exponent, 1 - top))


def scale_for_squares(squares: ArrayBase) -> ArrayBase:
    """A power of two that brings the sum of the squares of some values into range, given that sum.

    It is 1 unless the sum is beyond an end of the range, or close to one.
    """
    top, precision = MAX_EXPONENT[squares._dtype], PRECISION[squares._dtype]
    bound, scale = 2.0 ** (top - _SPARE_BITS), 2.0 ** ((top + precision - 1) // 2)
    upwards = select(squares < 1 / bound, scale, ones_like(squares))
    return select(squares > bound, 1 / scale, upwards)
