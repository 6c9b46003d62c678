"""Float vectors of `tracejit.scalar`, whose usual arithmetic is done by Python and then rounded.

For one sum, difference, product or quotient, that gives the bits of the narrower operation.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterable
from typing import Any, ClassVar

from tracejit._ops.flat.base import ArrayLike
from tracejit._typed.arrays.operators import Method, define_operators
from tracejit._typed.nested import array
from tracejit._typed.nested.array import Component, NestedArray
from tracejit.ir import ops

# Python raises where floats give infinity or NaN, so the general path then takes over.
_UNUSUAL = (ArithmeticError, struct.error)


def _operator(name: str, op: ops.Op, reflected: bool) -> Method[ScalarVector[float]]:
    function, general = getattr(operator, name), array.operator(name, op, reflected)

    def method(self: ScalarVector[float], other: object) -> object:
        cls, a = type(self), self._items
        if type(other) is cls:
            b = other._items
        elif type(other) is float or type(other) is int:
            b = cls._made([other])._items * len(a)
        else:
            return general(self, other)
        try:
            exact = map(function, b, a) if reflected else map(function, a, b)
            return cls._of(list(cls._layout.unpack(cls._layout.pack(*exact))))
        except _UNUSUAL:
            return general(self, other)

    return method


class ScalarVector(NestedArray[Component]):
    __slots__ = ()
    __doc__ = NestedArray.__doc__

    _layout: ClassVar[struct.Struct]  # Of all the components.

    def __init__(self, *values: ArrayLike | Iterable[ArrayLike], flip_axes: bool = False) -> None:
        if len(values) == self._dims[0] and {float, int}.issuperset(map(type, values)):
            try:
                self._items = list(self._layout.unpack(self._layout.pack(*values)))
                return
            except _UNUSUAL:
                pass
        super().__init__(*values, flip_axes=flip_axes)

    def _dot(self, operation: str, a: Any, b: Any) -> Any:
        if type(a) is not type(b):
            return super()._dot(operation, a, b)
        return self._made([sum(map(operator.mul, a._items, b._items))])._items[0]


define_operators(ScalarVector, _operator, names=("add", "sub", "mul", "truediv"))
