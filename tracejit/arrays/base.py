"""What every array has: a node, a type, and a family of related types."""

from __future__ import annotations

import operator
from typing import Any, ClassVar, TypeVar

from tracejit.arrays.errors import OperandError, SizeError
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import SINGLE, Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.checkpoint import checkpoint, ticks
from tracejit.runtime.device import Device

MAX_SIZE = 2**56  # Leaves room in 64 bits for counts of bytes, and for rounding them up.


class Family(dict[DType, Any]):
    """The array classes of one module, by element type."""

    def __init__(self, device: Device, differentiable: bool) -> None:
        self.device = device
        self.differentiable = differentiable


class ArrayBase:
    """The base class of all typed arrays."""

    __slots__ = ("_node",)

    _node: Node
    _dtype: ClassVar[DType]
    _family: ClassVar[Family]

    def __len__(self) -> int:
        return self._node.shape[0]


class Shaped:
    """The base class of arrays of any rank. Each reads its elements from a flat array."""

    __slots__ = ()

    def _stored(self) -> ArrayBase:
        """That flat array."""
        raise NotImplementedError

    def _as_flat(self, operation: str) -> ArrayBase:
        """The elements, for an operation that takes one dimension."""
        raise NotImplementedError


A = TypeVar("A", bound=ArrayBase)


def wrap(cls: type[A], node: Node) -> A:
    array = object.__new__(cls)
    array._node = node
    return array


def record(
    cls: type[A], op: Op, shape: Shape, operands: tuple[Node, ...] = (), data: Any = None
) -> A:
    array = object.__new__(cls)
    array._node = make_node(op, cls._dtype, shape, operands, data)
    if operands:
        count_operation(array)
    return array


def count_operation(array: ArrayBase) -> None:
    if next(ticks):
        checkpoint(array._family.device, array._node)


def describe(value: object) -> str:
    """A type, for an error message."""
    return type(value).__name__


def common_shape(operation: str, *nodes: Node) -> Shape:
    shape = SINGLE
    for node in nodes:
        if shape == SINGLE:
            shape = node.shape
        elif node.shape != shape and node.shape != SINGLE:
            raise SizeError(
                f"{operation}(): the sizes {shape[0]} and {node.shape[0]} do not match. "
                "Sizes must be equal, or 1 to broadcast."
            )
    return shape


def require_array(operation: str, name: str, value: Any) -> Any:
    if not isinstance(value, ArrayBase):
        raise OperandError(
            f"{operation}(): {name} must be a tracejit array, and is a {describe(value)}. "
            "Convert it first, as in Float(values)."
        )
    return value


def require_device(operation: str, family: Family, array: ArrayBase) -> None:
    if array._family.device is not family.device:
        theirs, wanted = type(array), family[array._dtype]
        raise OperandError(
            f"{operation}(): a {theirs.__module__}.{theirs.__name__} cannot be mixed with arrays "
            f"of {wanted.__module__}. Copy it over first, with "
            f"{wanted.__module__}.{wanted.__name__}(x)."
        )


def require_type(operation: str, cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, ArrayBase) and hasattr(cls, "_dtype")):
        raise OperandError(
            f"{operation}(): {cls!r} is not an array type. Pass one such as tracejit.llvm.Float."
        )


def require_integer(operation: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise OperandError(
            f"{operation}(): {name} must be an integer, and is the {describe(value)} {value!r}."
        ) from None


def require_size(operation: str, name: str, value: Any, least: int = 0) -> int:
    size = require_integer(operation, name, value)
    if not least <= size <= MAX_SIZE:
        raise SizeError(f"{operation}(): {name} is {size}. It must be from {least} to 2**56.")
    return size


def require_member(operation: str, kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        names = ", ".join(kind.__members__)
        raise OperandError(
            f"{operation}(): {value!r} is not a {kind.__name__}. Use one of {names}."
        )
    return value
