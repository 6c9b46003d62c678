"""`NestedBase`: how the functions in `_ops` act on a nested array, component by component.

The components are flat arrays, nested arrays, or in `tracejit.scalar` Python numbers. Numbers are
computed by NumPy, and always rounded to the element type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from tracejit._ops.flat import writes
from tracejit._ops.flat.arguments import require_few
from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    Nested,
    an_instance,
    describe,
    plain,
    require_size,
)
from tracejit._ops.flat.convert import NUMBERS, convert, encode, rounded
from tracejit._ops.flat.create import copy, full
from tracejit._ops.flat.elementwise import (
    apply,
    check_accepts,
    family_of,
    promote,
    promoted_type,
    select,
)
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Dynamic, Form
from tracejit._ops.flat.reduce import reduced
from tracejit._ops.flat.scan import scanned
from tracejit._ops.flat.trees import leaves
from tracejit._ops.nd.axes import axes_of
from tracejit._typed.arrays.operators import multiply_add
from tracejit._typed.nested.conversion import component, components
from tracejit._typed.tensors.core import checked_shape
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, DType, Number
from tracejit.ir.graph import Fold, Shape
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode, identity

if TYPE_CHECKING:
    from tracejit._typed.nested.array import NestedArray

N = TypeVar("N", bound=Nested)

# Scalar arrays of a fixed size divide as Python does.
_FLOORED = {ops.QUOTIENT: np.floor_divide, ops.REMAINDER: np.remainder}


def related(like: ArrayBase | type[ArrayBase], kind: str, *dims: int) -> type[NestedArray[Any]]:
    """The class of that kind and those extents, with the module and the element type of `like`."""
    return like._family.module[Form(kind, dims)][like._dtype]


def promoted_class(operation: str, values: Sequence[object], typed: Sequence[object] = ()) -> Any:
    """The class that the values promote to. If `typed` is given, it alone decides the dtype."""
    family = family_of(operation, *values)
    assert family is not None
    return family[promoted_type(operation, typed or values)]


def _holds_numbers(cls: type[Nested]) -> bool:
    """Whether the components are Python numbers."""
    return len(cls._dims) == 1 and not cls._family.is_traced


def _column(operation: str, cls: type[Nested], value: object) -> list[object]:
    """The components of `value` as a `cls`. They may be its own, so must not be changed."""
    if type(value) is cls:
        return value._items
    if type(value) is cls._value and not cls._family.is_algebra:
        return [value]
    return components(operation, cls, value)


def _rows(operation: str, columns: Sequence[list[Any]]) -> Iterator[tuple[Any, ...]]:
    """`zip(*columns)`, except that a column of one component broadcasts."""
    sizes = set(map(len, columns))
    if len(sizes) > 1:
        if len(sizes - {1}) > 1:
            raise SizeError(
                f"{operation}(): arrays of {' and '.join(map(str, sorted(sizes - {1})))} "
                "components do not match. The lengths must be equal, or 1 to broadcast."
            )
        size = max(sizes - {1})
        columns = [column if len(column) == size else column * size for column in columns]
    return zip(*columns, strict=True)


def _filled_out(cls: type[N], items: list[object]) -> N:
    """A `cls` of the items. A single one, as from operands that all broadcast, is repeated."""
    size = cls._dims[0]
    return cls._of(items if size in (len(items), Dynamic) else copy(items * size))


def elementwise(operation: str, op: Op, cls: type[ArrayBase], values: Sequence[object]) -> Any:
    """The operation on each component, after converting the values to `cls`."""
    if not issubclass(cls, Nested):
        return apply(operation, op, *[convert(operation, cls, value) for value in values])
    check_accepts(operation, op, cls)
    result = cls._family[BOOL] if op.compares else cls
    columns = [_column(operation, cls, value) for value in values]
    if not _holds_numbers(cls):
        rows = _rows(operation, columns)
        return _filled_out(result, [apply(operation, op, *row) for row in rows])
    try:
        arrays = [np.array(column, cls._dtype.numpy) for column in columns]
    except OverflowError:
        for number in chain(*columns):
            encode(operation, cls._dtype, number)
        raise
    with np.errstate(all="ignore"):
        found = _FLOORED[op](*arrays) if op in _FLOORED else op.evaluate(arrays, result._dtype)
    return _filled_out(result, found.tolist())


class NestedBase(Nested):
    """Implements what `Nested` and `Compound` declare. `NestedArray` adds the public methods."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._items)

    def _assign(self, value: Nested) -> None:
        ours, theirs = self._items, value._items
        if _holds_numbers(type(self)):
            ours[:] = theirs
            return
        for old, new in zip(ours, theirs, strict=False):
            old._assign(new)
        ours[len(theirs) :] = []
        ours += theirs[len(ours) :]

    @property
    def shape(self) -> Shape:
        """The components first, and then the lanes."""
        dims = (len(self._items), *self._dims[1:])
        if Dynamic in dims:  # As `sphdir` makes of an `ArrayXf`.
            dims = (dims[0], len(self._items[0]), *dims[2:])
        if not self._family.is_traced:
            return dims
        sizes = {leaf._node.shape[0] for leaf in leaves(self)}
        if len(sizes - {1}) > 1:
            raise SizeError(
                f"This {describe(self)} is ragged: its components have the sizes {sorted(sizes)}. "
                "They must be equal, or 1 to broadcast."
            )
        return (*dims, max(sizes - {1} or sizes, default=0))

    @classmethod
    def _made(cls, items: list[Any]) -> Self:
        """An array that takes over computed components. Python numbers are rounded to its type."""
        if _holds_numbers(cls):
            items = [rounded(cls.__name__, cls._dtype, item) for item in items]
        return cls._of(items)

    @classmethod
    def _converted(cls, operation: str, value: object) -> Self:
        return cls._of(components(operation, cls, value))

    @classmethod
    def _each(
        cls, operation: str, function: Callable[..., Any], arrays: Sequence[Self]
    ) -> NestedBase:
        if _holds_numbers(cls):
            flats = [convert(operation, x._family.flat[x._dtype], x) for x in arrays]
            return cls._of(list(function(*flats)))
        rows = _rows(operation, [x._items for x in arrays])
        if len(cls._dims) > 1:
            return cls._of([cls._value._each(operation, function, row) for row in rows])
        return cls._of([function(*row) for row in rows])

    def _apply(self, operation: str, op: Op, values: Sequence[object]) -> Any:
        return elementwise(operation, op, promoted_class(operation, values), values)

    def _select(self, condition: object, a: object, b: object) -> Nested:
        cls = promoted_class("select", (condition, a, b), (a, b))
        if not issubclass(cls, Nested):
            mask = convert("select", cls._family[BOOL], condition)
            return select(mask, convert("select", cls, a), convert("select", cls, b))
        if promoted_type("select", [condition]).is_float:
            raise OperandError(
                f"select(): the mask must hold booleans or integers, and is a "
                f"{describe(condition)}. Compare it with something, as in x != 0."
            )
        masks = _column("select", cls._family[BOOL], condition)
        rows = _rows("select", [masks, _column("select", cls, a), _column("select", cls, b)])
        return _filled_out(cls, [select(*row) for row in rows])

    def _dot(self, operation: str, a: object, b: object) -> ArrayBase | float:
        x, y = map(plain, promote(operation, a, b))
        check_accepts(operation, ops.MUL, type(x))
        if not x._family.is_traced or not x._items:
            return reduced(operation, ops.ADD, x * y, 0)
        return sum_of_products(*zip(*_rows(operation, [x._items, y._items]), strict=True))

    def _spread(self, operation: str, shape: object) -> Self:
        cls, lanes = type(self), int(self._family.is_traced)
        dims, items = self._dims, self._items
        if isinstance(shape, NUMBERS):
            shape = (len(items), *dims[1:], require_size(operation, "the size", shape))
            shape = shape[: len(dims) + lanes]
        shape = checked_shape(operation, shape)
        if dims[0] == Dynamic and shape:
            require_few(operation, "the number of components", shape[0])
            dims, items = shape[:1], items * shape[0] if len(items) == 1 else items
        if len(shape) != len(dims) + lanes or shape[: len(dims)] != dims or len(items) != dims[0]:
            raise SizeError(
                f"{operation}(): this {describe(self)} cannot have the shape {shape}. Give the "
                "components first and the lanes last, or just the number of lanes."
            )
        if len(dims) > 1:
            return cls._of([item._spread(operation, shape[1:]) for item in items])
        return cls._of([full(cls._value, x, shape[1:]) for x in items] if lanes else list(items))

    def _axes(self, operation: str, axis: object) -> tuple[int, ...]:
        """The axes that `axis` names. `...`, the default of reductions, is the first."""
        ndim = len(self._dims) + self._family.is_traced
        return axes_of(operation, 0 if axis is ... else axis, ndim)

    def _length(self, operation: str, axis: object) -> int:
        return prod([self.shape[one] for one in self._axes(operation, axis)])

    def _reduced(self, operation: str, op: Op, axis: object, keepdims: bool) -> Any:
        axes = sorted(self._axes(operation, axis))
        if keepdims and axes and axes[0] < len(self._dims):
            raise OperandError(
                f"{operation}(): keepdims=True would change the type of {an_instance(self)}. "
                "Convert it to a tensor first."
            )
        result = self._plain() if axes else copy(self)
        for done, one in enumerate(axes):
            result = _reduced_along(operation, op, result, one - done)
        return result

    def _scanned(self, operation: str, fold: Fold, axis: object) -> NestedBase:
        result = copy(self._plain())
        for one in self._axes(operation, axis):
            result = _scanned_along(operation, fold, result, one)
        return self._of(result._items)

    def _scatter(
        self,
        operation: str,
        combine: Op | None,
        target: object,
        index: object,
        active: object,
        mode: ReduceMode,
    ) -> None:
        values = self._leaves_for(operation, target)
        if isinstance(target, FlatBase):
            if values:
                writes.write(operation, combine, target, values, index, active, mode)
            return
        for leaf, value in zip(leaves(target), values, strict=True):
            writes.write(operation, combine, leaf, [value], index, active, mode)

    def _leaves_for(self, operation: str, target: Any) -> list[FlatBase]:
        """The values to scatter: a row for a flat target, or else one for each of its leaves."""
        if not self._family.is_traced:
            return np.ravel(self._plain()).tolist()
        if isinstance(target, FlatBase) or len(self._items) == len(target._items):
            return leaves(self)
        return leaves(self._spread(operation, (len(target._items), self.shape[-1])))


def sum_of_products(first: Sequence[ArrayBase | float], second: Sequence[ArrayBase | float]) -> Any:
    """The dot product of two sequences that are not empty, as a chain of multiply-adds."""
    total = first[0] * second[0]
    for i in range(1, len(first)):
        total = multiply_add(first[i], second[i], total)
    return total


def _neutral(op: Op, dtype: DType) -> Number:
    """What a reduction of no components gives."""
    return rounded("reduce", dtype, 0 if op is ops.ADD else identity(op, dtype))


def _combined(operation: str, op: Op, array: Nested, a: object, b: object) -> object:
    """The operation on two components of an array."""
    if not _holds_numbers(type(array)):
        return apply(operation, op, a, b)
    operands = [np.array([x], array._dtype.numpy) for x in (a, b)]
    return op.evaluate(operands, array._dtype).item()


def _reduced_along(operation: str, op: Op, array: object, axis: int) -> Any:
    if not isinstance(array, Nested):
        return reduced(operation, op, array, 0)
    items = array._items
    if axis:
        dims = array._dims[:axis] + array._dims[axis + 1 :]
        found = [_reduced_along(operation, op, item, axis - 1) for item in items]
        return related(array, "Array", *dims)._of(found)
    if len(items) < 2:
        return component(operation, type(array), items[0] if items else _neutral(op, array._dtype))
    return functools.reduce(functools.partial(_combined, operation, op, array), items)


def _scanned_along(operation: str, fold: Fold, array: FlatBase | Nested, axis: int) -> Any:
    if not isinstance(array, Nested):
        return scanned(operation, array, fold)
    if axis:
        return array._of([_scanned_along(operation, fold, x, axis - 1) for x in array._items])
    step = -1 if fold.reverse else 1
    totals = [component(operation, type(array), _neutral(fold.op, array._dtype))]
    for item in array._items[::step]:
        totals.append(_combined(operation, fold.op, array, totals[-1], item))
    return array._of((totals[:-1] if fold.exclusive else totals[1:])[::step])
