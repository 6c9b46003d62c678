"""The arithmetic of derivatives, and the values that a tape entry has saved.

None stands for zero, and zero times anything is zero, even infinity or NaN.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import apply, select
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.tracking import TapeEntry
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.function import INPUT
from tracejit.ir.graph import Node, make_node
from tracejit.runtime.lines import note_line, noted

T = TypeVar("T")
Derivative = FlatBase | None


@dataclass(slots=True)
class Harmless:
    """A factor that is finite and not zero in every lane, so that a plain product is safe."""

    array: FlatBase


Factor = FlatBase | Harmless | float | tuple["Factor", ...] | None  # See `times`.


def at_least(dtype: DType, x: T) -> T:
    """A float array in that type, if its own is narrower. Anything else is left as it is."""
    if isinstance(x, FlatBase) and x._dtype.is_float and x._dtype.size < dtype.size:
        return cast(x._family[dtype], x)
    return x


def at_most(dtype: DType, x: T) -> T:
    """A float array in that type, if its own is wider. Anything else is left as it is."""
    if isinstance(x, FlatBase) and x._dtype.size > dtype.size:
        return cast(x._family[dtype], x)
    return x


def is_harmless(node: Node) -> bool:
    """Whether it is a finite constant other than zero, so that a plain product with it is safe.

    A placeholder in a cached pass has the answer as its `data`.
    """
    if node.op is g.LITERAL:
        return node.entry is None and _is_ordinary(node.dtype, node.data)
    return node.op is INPUT and node.data is True


@functools.lru_cache(4096)
def _is_ordinary(dtype: DType, data: bytes) -> bool:
    value = dtype.decode(data)
    return value != 0 and math.isfinite(value)


def times(x: Derivative, factor: Factor) -> Any:
    """A derivative times a partial derivative.

    The factor is an array, a mask, a nonzero number, None, or a tuple of those to apply in order.
    """
    if x is None or factor is None:
        return None
    if not isinstance(factor, FlatBase):
        if isinstance(factor, tuple):
            return functools.reduce(times, factor, x)
        if isinstance(factor, Harmless):
            return x * factor.array
        return x if factor == 1 else -x if factor == -1 else x * factor
    if factor._dtype is BOOL:
        return select(factor, x, 0)
    is_plain = is_harmless(x._node) or is_harmless(factor._node)
    return apply("scale", ops.MUL if is_plain else ops.SCALE, x, factor)


def total(terms: Iterable[Derivative]) -> Any:
    """The sum of some derivatives."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def array_of(family: Family, node: Node | None) -> Any:
    """A flat array of that family for a node, or None for None."""
    return None if node is None else wrap(family[node.dtype], node)


def saved(entry: TapeEntry) -> list[Any]:
    """The entry's operands as arrays, with None for any that its rule does not need."""
    arrays = [array_of(entry.family, node) for node in entry.saved]
    return arrays + [None] * (len(entry.sources) - len(arrays))


def result(entry: TapeEntry) -> Any:
    """The entry's own value as an array. It is computed again if nothing has kept it."""
    if entry.result is None:
        return None
    if (node := entry.result()) is None:
        node = make_node(entry.op, entry.dtype, entry.shape, (*entry.saved,), entry.data)
        node.entry = entry
        if noted:
            note_line(node, noted.find(entry))
    return wrap(entry.cls, node)
