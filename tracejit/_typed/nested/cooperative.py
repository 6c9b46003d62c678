"""`CoopVec`: the vector of any length that goes through a network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tracejit._ops.flat.arguments import listed
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped, an_instance
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Dynamic, Form
from tracejit._ops.flat.trees import children_of, require_shallow
from tracejit._typed.nested.array import Component
from tracejit._typed.nested.conversion import is_lanes
from tracejit._typed.nested.vectors import Vector
from tracejit.ir.ops import Op

COOPERATIVE = Form("CoopVec", (Dynamic,))


def _flattened(value: object) -> list[object]:
    """The flat traced arrays and the numbers in a value. A tensor gives its rows."""
    if isinstance(value, NUMBERS) or is_lanes(value):
        return [value]
    if isinstance(value, Shaped):
        tensor: Any = value if isinstance(value, ArrayBase) else value._as_tensor("CoopVec")
        if not 1 <= tensor.ndim <= 2:
            raise SizeError(
                f"CoopVec(): this tensor has the shape {tensor.shape}. Pass one with the "
                "components along its first axis, and the lanes along its second."
            )
        return [part for row in tensor for part in _flattened(row.array)]
    if (children := children_of(value)) is not None:
        items = [child for _, child in children]
    elif isinstance(value, FlatBase | Iterator | range):
        items = listed("CoopVec", "an argument", value)
    else:
        raise OperandError(
            f"CoopVec(): {an_instance(value)} cannot be a component. Pass tracejit arrays, "
            "numbers, or structures of them."
        )
    return [part for item in items for part in _flattened(item)]


def _component_class(parts: Sequence[object]) -> type[FlatBase]:
    """The class of the first array among the parts, from the `ad` module if any array is."""
    arrays = [x for x in parts if isinstance(x, FlatBase)]
    if not arrays:
        raise OperandError(
            "CoopVec(): there is no traced array among the arguments, to take the type from. "
            "Convert a component, as in Float(1)."
        )
    first = arrays[0]
    if not first._dtype.is_float and any(x._dtype.is_float for x in arrays):
        raise OperandError(
            f"CoopVec(): the first array is {an_instance(first)}, and floats follow it. Convert it "
            "first, as in Float(x)."
        )
    families = [x._family for x in arrays if x._family.device is first._family.device]
    return max(families, key=lambda family: family.module.rank)[first._dtype]


class CoopVec(Vector[Component]):
    """A vector of any length for each lane: what `matvec` and the layers take and give.

    Its components are the arrays and numbers in the arguments, which may be structures. All take
    the element type of the first array. Unpack it as in `x, y = vector`, or convert it as in
    `Array2f(vector)`. Operators and elementwise functions give another `CoopVec`.
    """

    __slots__ = ()
    __module__ = "tracejit.nn"

    def __init__(self, *values: object) -> None:
        try:
            parts = _flattened(values)
        except RecursionError:
            require_shallow(values, "CoopVec")
            raise
        flat = getattr(self.__class__, "_value", None) or _component_class(parts)
        self._items = [convert("CoopVec", flat, x) for x in parts]
        if self.__class__ is CoopVec:
            self.__class__ = flat._family.module[COOPERATIVE][flat._dtype]

    def __iter__(self) -> Iterator[Component]:
        """Copies, so that changing one leaves the vector alone."""
        return iter([x.__copy__() for x in self._items])

    # `x += y` makes a new vector, so that a skip connection keeps the old one.
    __iadd__, __isub__ = Vector.__add__, Vector.__sub__
    __imul__, __itruediv__ = Vector.__mul__, Vector.__truediv__

    def _apply(self, operation: str, op: Op, values: Sequence[object]) -> Nested:
        """A flat array of floats adapts to a vector of floats, as a number does."""
        if self._dtype.is_float:
            values = [
                x._family[self._dtype](x) if isinstance(x, FlatBase) and x._dtype.is_float else x
                for x in values
            ]
        return super()._apply(operation, op, values)

    @property
    def type(self) -> Any:
        """The class of its components."""
        return self._value


def vector_of(items: list[Any]) -> CoopVec[Any]:
    """A `CoopVec` that takes over new flat arrays of one class, with no copy or check."""
    return items[0]._family.module[COOPERATIVE][items[0]._dtype]._of(items)
