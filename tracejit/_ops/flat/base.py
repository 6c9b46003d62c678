"""The base classes of all arrays, the families that relate them, and checks of array arguments.

An array class is identified by a type module, a form and an element type: `module[form][dtype]`.
Classes are made on first use, so a result may have one that no module lists, such as the integers
that count an `Array33b`.

A flat array is a mutable handle on an immutable graph node. Every other array is made of flat ones.
Start at `FlatBase`, and then read `wrap`, `rebind` and `record`, which make and change them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import numpy.typing

from tracejit._ops.flat.arguments import Axis, ShapeLike, shown
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.scopes import (
    Scope,
    across_lanes,
    note_change,
    note_size_read,
    opened,
)
from tracejit._ops.flat.tracking import track
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, INT32, INT64, DType
from tracejit.ir.graph import SINGLE, Fold, Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode
from tracejit.runtime.context import thread
from tracejit.runtime.device import Device
from tracejit.runtime.settings import ticks
from tracejit.runtime.symints import SymInt
from tracejit.runtime.unasked import checkpoint

Dynamic = -1  # An extent that is known only at run time.
MAX_SIZE = 2**56  # Leaves room in 64 bits for counts of bytes, and for rounding them up.
SCALAR = "tracejit.scalar"
TYPE_MODULES: dict[str, TypeModule] = {}
_ACROSS_LANES = frozenset({g.VIEW, g.ROLL, g.CALL, g.COMPRESS, g.INTERLEAVE, *g.FOLDS})


class Form(NamedTuple):
    """How a class arranges its elements."""

    kind: str  # "Flat", "Tensor", "Array", "CoopVec", "Matrix", "Complex" or "Quaternion".
    dims: tuple[int, ...] = ()  # Of the components, without the lanes.

    @property
    def is_algebra(self) -> bool:
        """Whether `*` is the product of matrices, complex numbers or quaternions."""
        return self.kind in ("Matrix", "Complex", "Quaternion")

    @property
    def plain(self) -> Form:
        """The same components, with elementwise operations."""
        return Form("Array", self.dims) if self.is_algebra else self


FLAT, TENSOR, ANY_LENGTH = Form("Flat"), Form("Tensor"), Form("Array", (Dynamic,))


class Family(dict[DType, Any]):
    """The classes of one form in one type module, by element type."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __init__(self, module: TypeModule, form: Form) -> None:
        self.module, self.form = module, form
        self.device = module.device
        self.differentiable = module.differentiable
        self.is_traced, self.approximates = module.is_traced, module.approximates
        self.is_flat, self.is_algebra = form == FLAT, form.is_algebra
        self.flat: Family = self if self.is_flat else module[FLAT]

    @cached_property
    def tensors(self) -> Family:
        return self.module[TENSOR]

    def counter(self, most: int) -> type[FlatBase]:
        """The flat class of int32, or of int64 if that is needed to count up to `most`."""
        return self.flat[INT32 if most <= INT32.highest else INT64]

    def __missing__(self, dtype: DType) -> Any:
        if dtype is BOOL and self.is_algebra:
            return self.setdefault(dtype, self.module[self.form.plain][dtype])
        return self.setdefault(dtype, self.module.make_class(self, dtype))


class TypeModule(dict[Form, Family]):
    """The families of one module, such as `tracejit.llvm.ad`.

    In `tracejit.scalar`, which is not traced, the flat classes go by the name of `ArrayX`.
    """

    def __init__(
        self, name: str, device: Device, make_class: Callable[[Family, DType], type[ArrayBase]]
    ) -> None:
        self.name, self.device, self.make_class = name, device, make_class
        self.is_traced = name != SCALAR
        self.differentiable = name.endswith(".ad")
        self.rank = self.is_traced + self.differentiable  # The higher wins a promotion.
        self.approximates = device.gpu  # Under `JitFlag.FastMath`.
        TYPE_MODULES.setdefault(name, self)

    def exact(self) -> TypeModule:
        """A module of the same name with classes of its own, which never approximate."""
        twin = TypeModule(self.name, self.device, self.make_class)
        twin.approximates = False
        return twin

    def __missing__(self, form: Form) -> Family:
        is_flat = form == ANY_LENGTH and not self.is_traced
        return self.setdefault(form, self[FLAT] if is_flat else Family(self, form))


def _extent(a: int, b: int) -> int | None:
    """What two extents broadcast to, or None if they do not."""
    if Dynamic in (a, b):
        return Dynamic
    return a if b in (a, 1) else b if a == 1 else None


def _joined_form(a: Form, b: Form) -> Form | None:
    if a == b or FLAT in (a, b):
        return b if a == FLAT else a
    if TENSOR in (a, b) or (a.kind != b.kind and a.is_algebra and b.is_algebra):
        return None
    if (len(b.dims), b.is_algebra) > (len(a.dims), a.is_algebra):
        a, b = b, a
    added = len(a.dims) - len(b.dims)
    if a.is_algebra or b.is_algebra:
        same = a.dims[: len(b.dims)] if a.kind == b.kind else a.dims[added:]
        fits = a.is_algebra and (b.dims == same or b == ANY_LENGTH)
        return a if fits else None
    dims = [_extent(x, y) for x, y in zip(a.dims[added:], b.dims, strict=True)]
    if None in dims or (added and tuple(dims) != a.dims[added:] and b != ANY_LENGTH):
        return None
    return a if added else Form("Array", tuple([extent or 0 for extent in dims]))


def joined(a: Family, b: Family) -> Family | None:
    """The family of the result of an elementwise operation, or None if the two cannot be mixed."""
    module = b.module if b.module.rank > a.module.rank else a.module
    forms = [a.form, b.form]
    if TENSOR not in forms:
        forms = [ANY_LENGTH if x.is_flat and not x.is_traced else x.form for x in (a, b)]
    form = _joined_form(*forms)
    return None if form is None else module[form]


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
        checkpoint(array._family.device, array._node)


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
