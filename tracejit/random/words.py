"""Words of 32 and 64 bits, as the arrays of one type module or as Python's integers.

A generator is written once, with operators and the methods of `Words`. Python's integers do not
wrap, so each result that could overflow must go through `u32` or `u64`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.arithmetic import fma, maximum, minimum
from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    an_instance,
    common_shape,
    describe,
    rebind,
    require_integer,
)
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import cast, convert, encode
from tracejit._ops.flat.create import arange
from tracejit._ops.flat.elementwise import as_mask, promoted_type
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.transcendental import erfinv
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType

Word = FlatBase | int
Real = FlatBase | float

_BELOW_ONE_IN_HALF = 1 - 2.0**-11


class Words:
    """Arithmetic on Python's numbers, for `tracejit.scalar`. `ArrayWords` has it for arrays."""

    def take(self, operation: str, name: str, dtype: DType, value: object) -> Word:
        """Checks a user's integer, and gives a copy of it as a word of `dtype`."""
        value = require_integer(operation, name, value)
        encode(operation, dtype, value)
        return value

    def fetched(self, dtype: DType, word: Any) -> Word:
        """Converts a word that may belong to another type module, or to another device."""
        return word if isinstance(word, int) else word.item()

    def mask(self, operation: str, value: object, *beside: Word) -> FlatBase | bool:
        """Checks and converts a user's mask, whose size must suit the words `beside` it."""
        if not isinstance(value, int | np.bool_):
            raise OperandError(
                f"{operation}(): the mask is {an_instance(value)}, and this generator has one "
                "lane. Pass a bool, or use a generator from tracejit.auto."
            )
        return bool(value)

    def updated(self, old: Word, new: Word) -> Word:
        """The word to store in place of `old`. An array changes in place, where loops see it."""
        return new

    def lanes(self, dtype: DType, size: int) -> Word:
        """The index of each of `size` lanes."""
        return 0

    def u32(self, x: Word) -> Any:
        return x & 0xFFFF_FFFF

    def u64(self, x: Word) -> Word:
        return x & 0xFFFF_FFFF_FFFF_FFFF

    def i64(self, x: Word) -> Word:
        return self.u64(x + 2**63) - 2**63

    def rounded(self, dtype: DType, x: Any) -> Real:
        return dtype.numpy.type(x).item()

    def _fraction(self, dtype: DType, mantissa: Word) -> Real:
        """The float in [0, 1) that has these 23 or 52 bits after the point."""
        return mantissa * (2.0**-23 if dtype is FLOAT32 else 2.0**-52)

    def joined(self, low: Word, high: Word) -> Word:
        """The 64-bit word with these halves."""
        return self.u64(low) | (self.u64(high) << 32)

    def uniform(self, dtype: DType, word: Word) -> Real:
        """A float in [0, 1), from the top bits of a word: of 64 for float64, and else of 32."""
        if dtype is FLOAT64:
            return self._fraction(dtype, word >> 12)
        single = self._fraction(FLOAT32, word >> 9)
        if dtype is FLOAT32:
            return single
        return self.rounded(FLOAT16, minimum(single, _BELOW_ONE_IN_HALF))

    def normal(self, dtype: DType, word: Word) -> Real:
        """A finite standard normal variate: the quantile of what `uniform` gives."""
        exact, least = (FLOAT64, 2.0**-53) if dtype is FLOAT64 else (FLOAT32, 2.0**-24)
        centred = fma(maximum(self.uniform(exact, word), least), 2.0, -1.0)
        return self.rounded(dtype, erfinv(centred) * math.sqrt(2))


class ArrayWords(Words):
    """The same arithmetic on the flat arrays of one family."""

    def __init__(self, family: Family) -> None:
        self.family = family

    def take(self, operation: str, name: str, dtype: DType, value: object) -> FlatBase:
        if promoted_type(operation, [value]).is_float:
            raise OperandError(
                f"{operation}(): {name} must hold integers, and this {describe(value)} has floats. "
                f"Convert it first, as in {self.family[dtype].__name__}(x)."
            )
        return convert(operation, self.family[dtype], value)

    def fetched(self, dtype: DType, word: Word) -> FlatBase:
        return self.family[dtype](word)

    def mask(self, operation: str, value: object, *beside: Any) -> FlatBase:
        mask = as_mask(operation, self.family, value)
        common_shape(operation, mask._node, *(word._node for word in beside))
        return mask

    def updated(self, old: Any, new: Any) -> FlatBase:
        rebind(old, new._node)
        return old

    def lanes(self, dtype: DType, size: int) -> FlatBase:
        return arange(self.family[dtype], size)

    def u32(self, x: Any) -> FlatBase:
        return x if x._dtype is UINT32 else cast(self.family[UINT32], x)

    def u64(self, x: Any) -> FlatBase:
        return x if x._dtype is UINT64 else cast(self.family[UINT64], x)

    def i64(self, x: Any) -> FlatBase:
        return cast(self.family[INT64], x)

    def rounded(self, dtype: DType, x: Any) -> FlatBase:
        return cast(self.family[dtype], x)

    def _fraction(self, dtype: DType, mantissa: Word) -> FlatBase:
        one = 0x3F80_0000 if dtype is FLOAT32 else 0x3FF0_0000_0000_0000
        return reinterpret_array(self.family[dtype], mantissa | one) - 1.0


def words_of(cls: type) -> Words:
    """The arithmetic for a flat array type, or for one of Python's number types."""
    return ArrayWords(cls._family) if issubclass(cls, FlatBase) else Words()


def float_dtype(operation: str, cls: type) -> DType:
    """The element type of a float type. Python's `float` is a float64."""
    if cls is float:
        return FLOAT64
    dtype = getattr(cls, "_dtype", None) if isinstance(cls, type) else None
    if dtype is None or not issubclass(cls, ArrayBase) or not dtype.is_float:
        raise OperandError(
            f"{operation}(): {shown(cls)} is not a float type. Pass one such as Float."
        )
    return dtype
