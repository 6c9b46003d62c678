"""Operations on the bits of integers. A Python integer counts as having 32."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    Compound,
    Typed,
    describe,
    record,
    require_array,
    require_device,
    require_type,
    require_typed,
    wrap,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import apply, promote
from tracejit._ops.flat.errors import OperandError
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, BY_NAME

T = TypeVar("T")


def popcnt(x: T, /) -> T:
    """The number of bits that are set."""
    return apply("popcnt", ops.POPCNT, x)


def lzcnt(x: T, /) -> T:
    """The number of leading zero bits."""
    return apply("lzcnt", ops.LZCNT, x)


def tzcnt(x: T, /) -> T:
    """The number of trailing zero bits."""
    return apply("tzcnt", ops.TZCNT, x)


def brev(x: T, /) -> T:
    """The bits in reverse order."""
    return apply("brev", ops.BREV, x)


def mul_hi(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The upper half of the full product."""
    return apply("mul_hi", ops.MUL_HI, a, b)


def log2i(x: T, /) -> T:
    """The position of the highest bit that is set. For 0, that is -1, wrapped if unsigned."""
    bits = x._dtype.bits if isinstance(x, ArrayBase) else 32
    return bits - 1 - apply("log2i", ops.LZCNT, x)


def mul_wide(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The full product, in the integer type of twice the width."""
    a, b = promote("mul_wide", a, b)
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if not isinstance(a, ArrayBase) or not a._dtype.is_integer or a._dtype.bits > 32:
        raise OperandError(
            f"mul_wide(): this takes integers of up to 32 bits, not {describe(a)}. "
            "For 64 bits, use a * b and mul_hi(a, b)."
        )
    wide = a._family[BY_NAME[f"{'int' if a._dtype.is_signed else 'uint'}{2 * a._dtype.bits}"]]
    return wide(a) * wide(b)


def reinterpret_array(dtype: type[Typed], value: Any, /) -> Typed:
    """The same bits as another type of the same width."""
    require_type("reinterpret_array", dtype)
    own, wanted = require_typed("reinterpret_array", "the value", value)._dtype, dtype._dtype
    if value._family.is_traced:
        require_device("reinterpret_array", dtype._family, value)
    if own is not wanted and (own.size != wanted.size or BOOL in (own, wanted)):
        raise OperandError(
            f"reinterpret_array(): {describe(value)} and {dtype.__name__} are not numbers of one "
            f"width. To convert the values, write {dtype.__name__}(x)."
        )
    cls = dtype._family.flat[wanted]
    if issubclass(dtype, Compound):
        value = convert("reinterpret_array", dtype._family[own], value)
        return dtype._each("reinterpret_array", partial(reinterpret_array, cls), [value])
    node = require_array("reinterpret_array", "the value for a flat type", value)._node
    return (
        wrap(cls, node) if own is wanted else record(cls, ops.BITCAST, node.shape, (node,), wanted)
    )
