"""The base classes of all arrays, and checks of array arguments.

A flat array is a mutable handle on an immutable graph node. Every other array is made of flat ones.
Start at `FlatBase`, and then read `wrap`, `rebind` and `record`, which make and change them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import numpy.typing

from tracejit._ops.flat.arguments import Axis, ShapeLike, shown
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import (
    Family,
)
from tracejit._ops.flat.scopes import (
    Scope,
    across_lanes,
    note_change,
    note_size_read,
    opened,
)
from tracejit._ops.flat.tracking import track
from tracejit.ir import graph as g
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import SINGLE, Fold, Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode
from tracejit.runtime.auto_eval import on_tick
from tracejit.runtime.context import thread
from tracejit.runtime.settings import ticks
from tracejit.runtime.symints import SymInt

MAX_SIZE = 2**56  # Leaves room in 64 bits for counts of bytes, and for rounding them up.
_ACROSS_LANES = frozenset({g.VIEW, g.ROLL, g.CALL, g.COMPRESS, g.INTERLEAVE, *g.FOLDS})


class ArrayBase:
    """The base class of all typed arrays."""

    __slots__ = ()
    __module__ = "tracejit"
    __array_priority__ = 100  # NumPy's operators then defer to ours.

    _dtype: ClassVar[DType]
    _family: ClassVar[Family]

    @property
    def shape(self) -> Shape:
        raise NotImplementedError("An ArrayBase has no shape. Use a type such as Float.")

    if TYPE_CHECKING:  # Every kind of array defines these.

        def __add__(self, other: object) -> Any: ...
        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __pow__(self, other: ArrayLike, /) -> Any: ...
        def __neg__(self) -> Self: ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lshift__ = __rshift__ = __add__
        __and__ = __or__ = __xor__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __rfloordiv__ = __rmod__ = __rand__ = __ror__ = __rxor__ = __add__
        __invert__ = __pos__ = __abs__ = __neg__


class FlatBase(ArrayBase):
    """A typed array of one dimension: the only kind of array that has a graph node."""

    __slots__ = ("_birth", "_node")

    _birth: tuple[object, int]  # See `TracingContext.birth`.
    _node: Node

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def _size(self) -> int:
        """The number of elements. Unlike `len`, it stays symbolic in a frozen function."""
        return self._node.shape[0]

    @property
    def shape(self) -> Shape:
        if opened:
            note_size_read(self._node)
        return self._node.shape

    if TYPE_CHECKING:  # The typed front end defines these.

        def __init__(self, *values: object) -> None: ...
        def __int__(self) -> int: ...
        def __copy__(self) -> Self: ...


class Compound(ArrayBase):
    """A tensor or a nested array. The functions of this package reach both through these hooks."""

    __slots__ = ()

    @classmethod
    def _converted(cls, operation: str, value: object) -> Self:
        """What `cls(value)` gives, except that nothing moves between devices."""
        raise NotImplementedError

    @classmethod
    def _each(cls, operation: str, function: Callable[..., Any], arrays: Sequence[Self]) -> Any:
        """Applies an elementwise function of flat arrays to arrays of this class."""
        raise NotImplementedError

    def _spread(self, operation: str, shape: ShapeLike) -> Self:
        """This array, broadcast to a shape that the user gave."""
        raise NotImplementedError

    def _length(self, operation: str, axis: Axis) -> int:
        """How many elements a reduction along `axis` makes into one."""
        raise NotImplementedError

    def _places(self, operation: str, counter: DType, axis: Axis) -> ArrayBase:
        """An array of `counter` in which each element holds its own index along `axis`."""
        raise NotImplementedError

    def _reduced(self, operation: str, op: Op, axis: Axis, keepdims: bool) -> Self:
        raise NotImplementedError

    def _scanned(self, operation: str, fold: Fold, axis: Axis) -> Self:
        raise NotImplementedError


class Nested(Compound):
    """A vector, a matrix, a complex number or a quaternion: a list of components.

    The components are flat arrays, nested arrays, or Python numbers in `tracejit.scalar`. No two
    arrays share a component's handle, and an assignment changes the flat arrays in place.
    """

    __slots__ = ("_items",)

    _items: list[Any]
    _dims: ClassVar[Shape]  # Of the components, without the lanes. The first may be `Dynamic`.
    _value: ClassVar[Any]  # The class of a component.

    @classmethod
    def _of(cls, items: list[Any]) -> Self:
        """An array that takes over the list of components, with no copy or check."""
        array = object.__new__(cls)
        array._items = items
        return array

    def _plain(self) -> Any:
        """The very same components, in the class whose operations are elementwise."""
        family = self._family
        return family.module[family.form.plain][self._dtype]._of(self._items[:])

    def _apply(self, operation: str, op: Op, values: Sequence[Any]) -> Any:
        """Implements `apply`, where this array is the operand with the most structure."""
        raise NotImplementedError

    def _select(self, condition: object, a: Any, b: Any) -> Any:
        """Implements `select`, where this array is one of the operands."""
        raise NotImplementedError

    def _dot(self, operation: str, a: object, b: object) -> Any:
        """Implements `dot`, where this array is one of the operands."""
        raise NotImplementedError

    def _float_components(self) -> list[FlatBase] | None:
        """The components, if this is a vector of flat float32 or float64 arrays."""
        return None

    def _matmul(self, a: object, b: object) -> Any:
        """Implements `matmul`, where this array is one of the operands."""
        raise NotImplementedError

    def _scatter(
        self,
        operation: str,
        combine: Op | None,
        target: object,
        index: object,
        active: object,
        mode: ReduceMode,
    ) -> None:
        """Scatters this array into a flat target, or into a target of its own class."""
        raise NotImplementedError


class Shaped:
    """A tensor or an array of `tracejit.numpy`: a view, of any rank, of one flat array."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def _stored(self) -> FlatBase:
        """The flat array that holds the elements."""
        raise NotImplementedError

    def _over(self, flat: FlatBase) -> Any:
        """The same view of another flat array, which has the size of `_stored()`."""
        raise NotImplementedError

    def _as_flat(self, operation: str) -> FlatBase:
        """The elements as a flat array, for an operation that takes one dimension."""
        raise NotImplementedError

    def _as_tensor(self, operation: str) -> ArrayBase:
        """The tensor with the elements of this array of `tracejit.numpy`."""
        raise NotImplementedError

    def _from_typed(self, array: ArrayBase) -> Shaped:
        """The array of `tracejit.numpy` with the elements of a typed array."""
        raise NotImplementedError


# What can be converted to an array: ours, NumPy's or another library's, numbers, and lists of them.
ArrayLike: TypeAlias = ArrayBase | Shaped | numpy.typing.ArrayLike | Sequence["ArrayLike"]
A = TypeVar("A", bound=FlatBase)
Typed = TypeVar("Typed", bound=ArrayBase)
E = TypeVar("E", bound=Enum)


def wrap(cls: type[A], node: Node) -> A:
    """A new array of the class `cls`, whose value is an existing node."""
    array = object.__new__(cls)
    array._node = node
    if opened:
        array._birth = thread.birth
    return array


def rebind(array: FlatBase, node: Node) -> None:
    """Changes an array in place, by giving it another node."""
    if opened:
        note_change(array)
    array._node = node


def record(
    cls: type[A], op: Op, shape: Shape, operands: tuple[Node, ...] = (), data: object = None
) -> A:
    """A new array whose value is a new node. The operation is taped if an operand is tracked."""
    array = object.__new__(cls)
    array._node = make_node(op, cls._dtype, shape, operands, data)
    if opened:
        array._birth = thread.birth
        if operands and op in _ACROSS_LANES:
            across_lanes(array._node)
    if operands:
        for operand in operands:
            if operand.entry is not None:
                track(array._node)
                break
        count_operation(array)
    return array


def iota(cls: type[A], size: int) -> A:
    """The integers of `range(size)`, as a lazy array."""
    return record(cls, g.IOTA, (size,), (), cls._dtype)


def count_operation(array: FlatBase) -> None:
    """Counts the operation that made `array` towards the next automatic evaluation."""
    if next(ticks):
        on_tick(array._family.device, array._node)


def plain(value: object) -> Any:
    """A nested array in the class whose operations are elementwise. Other values are unchanged."""
    return value._plain() if isinstance(value, Nested) else value


def describe(value: object) -> str:
    """The name of a value's type, for an error message."""
    return type(value).__name__


def an_instance(value: object) -> str:
    """`describe` with its article: "a Float", "an Array3f"."""
    name = describe(value)
    return f"{'an' if name[0] in 'AEIOaeio' or name == 'ndarray' else 'a'} {name}"


def common_shape(operation: str, *nodes: Node) -> Shape:
    """The shape that flat nodes broadcast to. Raises if their sizes do not match."""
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


def require_typed(operation: str, name: str, value: object) -> ArrayBase:
    if not isinstance(value, ArrayBase):
        raise OperandError(
            f"{operation}(): {name} must be a tracejit array, and is {an_instance(value)}. "
            "Convert it first, as in Float(values)."
        )
    return value


def require_array(operation: str, name: str, value: object) -> FlatBase:
    if not isinstance(value, FlatBase):
        shape = require_typed(operation, name, value).shape
        way_out = "its .array, or index it, as in x[index]"
        raise OperandError(
            f"{operation}(): {name} must be a flat array, and is {an_instance(value)} of shape "
            f"{shape}. Pass {'a component' if isinstance(value, Nested) else way_out}."
        )
    return value


def require_device(operation: str, family: Family, array: ArrayBase) -> None:
    if array._family.device is not family.device:
        theirs = type(array)
        wanted = family.module[array._family.form][array._dtype]
        raise OperandError(
            f"{operation}(): a {theirs.__module__}.{theirs.__name__} cannot be mixed with arrays "
            f"of {wanted.__module__}. Copy it over first, with "
            f"{wanted.__module__}.{wanted.__name__}(x)."
        )


def require_device_of_scope(operation: str, family: Family, scope: Scope | None) -> None:
    """Raises unless `family` is on the device of the scope's mask, which no other can read."""
    if scope is not None and scope.construct.family.device is not family.device:
        raise OperandError(
            f"{operation}(): arrays of {family.module.name} cannot be mixed with the condition of "
            f"{scope.construct}, which is of {scope.construct.family.module.name}. Copy them over "
            "first, or move this out of the body."
        )


def require_type(operation: str, cls: object, kind: type[ArrayBase] = ArrayBase) -> None:
    if not (isinstance(cls, type) and issubclass(cls, kind) and hasattr(cls, "_dtype")):
        wanted = "a flat array" if kind is FlatBase else "an array"
        raise OperandError(
            f"{operation}(): {shown(cls)} is not {wanted} type. Pass one such as "
            "tracejit.llvm.Float."
        )


def require_integer(operation: str, name: str, value: Any) -> int:
    """An index as an `int`. A symbolic size stays symbolic."""
    try:
        return value if type(value) is SymInt else operator.index(value)  # type: ignore[return-value]
    except TypeError:
        raise OperandError(
            f"{operation}(): {name} must be an integer, and is the {describe(value)} "
            f"{shown(value)}."
        ) from None


def require_size(operation: str, name: str, value: object, least: int = 0) -> int:
    size = require_integer(operation, name, value)
    if not least <= size <= MAX_SIZE:
        raise SizeError(f"{operation}(): {name} is {size}. It must be from {least} to 2**56.")
    return size


def require_member(operation: str, kind: type[E], value: object) -> E:
    if not isinstance(value, kind):
        names = ", ".join(kind.__members__)
        raise OperandError(
            f"{operation}(): {shown(value)} is not a {kind.__name__}. Use one of {names}."
        )
    return value
