"""Traced vectors of flat arrays: the fast paths of `NestedArray`, with the same results.

Renderers trace little else, so the usual cases call the flat arrays' operators directly. All others
fall back on the base class.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, ClassVar, Self

from tracejit._ops.flat.base import MAX_SIZE, ArrayLike, FlatBase, Nested, record, wrap
from tracejit._ops.flat.convert import literal
from tracejit._ops.flat.elementwise import apply, select
from tracejit._ops.flat.scopes import opened
from tracejit._ops.flat.tracking import copied
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.arrays.operators import Method, binary, define_operators, in_place
from tracejit._typed.nested import array
from tracejit._typed.nested.array import Component, NestedArray
from tracejit._typed.nested.core import NestedBase, sum_of_products
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tracejit.ir.graph import LITERAL, SINGLE
from tracejit.ir.ops import Op
from tracejit.runtime.context import thread

_new = object.__new__


def _as_vector(cls: type[Vector[FlatArray]], value: Any) -> NestedBase | None:
    """A sequence or a scalar vector as a `cls`. None if promotion might choose another class."""
    if isinstance(value, Nested):
        is_alike = value._family.form == cls._family.form and value._dtype is cls._dtype
        value = value._items if is_alike else None
    if type(value) in (list, tuple) and len(value) == cls._dims[0] > 1:
        return cls(*value) if cls._scalars.issuperset(map(type, value)) else None
    return None


def _operator(name: str, op: Op, reflected: bool) -> Method[Vector[FlatArray]]:
    flat, general = binary(name, op, reflected), array.operator(name, op, reflected)
    compares = op.compares

    def method(self: Vector[FlatArray], other: object) -> object:
        cls, a = type(self), self._items
        if type(other) is cls and len(b := other._items) == len(a):
            if len(a) == 3:
                items = [flat(a[0], b[0]), flat(a[1], b[1]), flat(a[2], b[2])]
            else:
                items = []
                for i in range(len(a)):
                    items.append(flat(a[i], b[i]))
        elif type(other) not in cls._scalars:
            vector = _as_vector(cls, other)
            return general(self, other) if vector is None else method(self, vector)
        elif len(a) == 3:
            items = [flat(a[0], other), flat(a[1], other), flat(a[2], other)]
        else:
            items = []
            for i in range(len(a)):
                items.append(flat(a[i], other))
        result = _new(cls._family[BOOL] if compares else cls)
        result._items = items
        return result

    return method


def _in_place(name: str, op: Op) -> Method[Vector[FlatArray]]:
    flat, general = binary(name, op, in_place=True), in_place(array.operator(name, op))

    def method(self: Vector[FlatArray], other: Any) -> object:
        cls = type(self)
        if type(other) is cls and len(b := other._items) == len(self._items):
            for item, operand in zip(self._items, b, strict=False):
                flat(item, operand)
        elif type(other) in cls._scalars:
            if type(other) is cls._value:
                other = wrap(cls._value, other._node)  # It may be one of the components.
            for item in self._items:
                flat(item, other)
        else:
            return general(self, other)
        return self

    return method


class Vector(NestedArray[Component]):
    __slots__ = ()
    __doc__ = NestedArray.__doc__

    _scalars: ClassVar[frozenset[type]]  # The operands that keep the element type as it is.

    def __init__(self, *values: ArrayLike | Iterable[ArrayLike], flip_axes: bool = False) -> None:
        flat, items = self._value, []
        given: Sequence[Any] = values
        if len(values) == 1:
            given = values[0]._items if type(values[0]) is type(self) else values * self._dims[0]
        for value in given:
            item = _new(flat)
            if opened:
                item._birth = thread.birth
            if type(value) is flat:
                node = value._node
                item._node = node if node.entry is None else copied(node, flat._family)
            elif type(value) in self._scalars:
                item._node = literal(type(self).__name__, self._dtype, value)
            else:
                break
            items.append(item)
        if len(items) == len(given) == self._dims[0] and items:
            self._items = items
        else:
            super().__init__(*values, flip_axes=flip_axes)

    def __neg__(self) -> Self:
        return self._of(list(map(apply, repeat("neg"), repeat(ops.NEG), self._items)))

    def _columns(self, values: Sequence[object]) -> list[list[object]] | None:
        """Each value's components, if all are of this class or adapt to it, and otherwise None."""
        cls, size, columns = type(self), len(self._items), []
        for value in values:
            if type(value) is cls and len(value._items) == size:
                columns.append(value._items)
            elif type(value) in cls._scalars:
                columns.append([value] * size)
            else:
                return None
        return columns

    def _apply(self, operation: str, op: Op, values: Sequence[object]) -> Nested:
        if self._dtype not in op.accepts or (columns := self._columns(values)) is None:
            return super()._apply(operation, op, values)
        cls = self._family[BOOL] if op.compares else type(self)
        return cls._of(list(map(apply, repeat(operation), repeat(op), *columns)))

    def _select(self, condition: Any, a: Any, b: Any) -> Nested:
        cls = type(self)
        is_usual = type(a) is cls is type(b) and type(condition) is cls._family.flat[BOOL]
        if is_usual and len(a._items) == len(b._items):
            return cls._of(list(map(select, repeat(condition), a._items, b._items)))
        if (self is a or self is b) and (columns := self._columns((a, b))) is not None:
            if type(condition) is cls._family.flat[BOOL]:
                return cls._of(list(map(select, repeat(condition), *columns)))
            if type(condition) is cls._family[BOOL] and len(condition) == len(self._items):
                return cls._of(list(map(select, condition._items, *columns)))
        return super()._select(condition, a, b)

    def _reduced(self, operation: str, op: Op, axis: object, keepdims: bool) -> Any:
        if axis is not ... or keepdims or len(self._items) < 2:
            return super()._reduced(operation, op, axis, keepdims)
        return functools.reduce(functools.partial(apply, operation, op), self._items)

    def _float_components(self) -> list[FlatBase] | None:
        return self._items if self._dtype is FLOAT32 or self._dtype is FLOAT64 else None

    def _spread(self, operation: str, shape: object) -> Self:
        nodes = [x._node for x in self._items]
        is_plain = all([x.op is LITERAL and x.entry is None and x.shape == SINGLE for x in nodes])
        if not is_plain or type(shape) is not int or not 0 <= shape <= MAX_SIZE:
            return super()._spread(operation, shape)
        return self._of([record(self._value, LITERAL, (shape,), (), x.data) for x in nodes])

    def _dot(self, operation: str, a: Any, b: Any) -> Any:
        if type(a) is type(b) and self._dtype is not BOOL and len(a._items) == len(b._items) > 0:
            return sum_of_products(a._items, b._items)
        return super()._dot(operation, a, b)


define_operators(Vector, _operator, _in_place)
