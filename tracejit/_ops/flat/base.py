"""What every array has: a type and a family of related types. A flat one has a node.

How the array classes are related: each is a type module, a form and an element type.

`module[form][dtype]` is the class, and is made when it is first asked for. So a result may have a
class that no module lists, such as the integers that count an `Array33b`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import numpy.typing

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.scopes import Scope, across_lanes, births, note_change, opened
from tracejit._ops.flat.tracking import track
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.graph import SINGLE, Fold, Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.device import Device
from tracejit.runtime.settings import ticks
from tracejit.runtime.symints import SymInt
from tracejit.runtime.unasked import checkpoint

Dynamic = -1


class Form(NamedTuple):
    """How a class arranges its elements."""

    kind: str  # "Flat", "Tensor", "Array", "CoopVec", "Matrix", "Complex" or "Quaternion".
    dims: tuple[int, ...] = ()  # Of the components, without the lanes.

    @property
    def is_algebra(self) -> bool:
        return self.kind in ("Matrix", "Complex", "Quaternion")

    @property
    def plain(self) -> Form:
        """The same components, with elementwise operations."""
        return Form("Array", self.dims) if self.is_algebra else self


FLAT, TENSOR, ANY_LENGTH = Form("Flat"), Form("Tensor"), Form("Array", (Dynamic,))


class Family(dict[DType, Any]):
    """The classes of one form in one module, by element type."""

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

    def __missing__(self, dtype: DType) -> Any:
        if dtype is BOOL and self.is_algebra:
            return self.setdefault(dtype, self.module[self.form.plain][dtype])
        return self.setdefault(dtype, self.module.make_class(self, dtype))


class TypeModule(dict[Form, Family]):
    """The families of one module, such as `tracejit.llvm.ad`.

    In `tracejit.scalar`, which is not traced, the flat classes go by the name of `ArrayX`.
    """

    def __init__(
        self, name: str, device: Device, make_class: Callable[[Family, DType], Any]
    ) -> None:
        self.name, self.device, self.make_class = name, device, make_class
        self.is_traced = name != SCALAR
        self.differentiable = name.endswith(".ad")
        self.rank = self.is_traced + self.differentiable  # The higher wins a promotion.
        self.approximates = device.gpu  # Under `JitFlag.FastMath`.
        TYPE_MODULES.setdefault(name, self)

    def exact(self) -> TypeModule:
        """One with the same names and arrays of its own, which never approximate."""
        twin = TypeModule(self.name, self.device, self.make_class)
        twin.approximates = False
        return twin

    def __missing__(self, form: Form) -> Family:
        is_flat = form == ANY_LENGTH and not self.is_traced
        return self.setdefault(form, self[FLAT] if is_flat else Family(self, form))


SCALAR = "tracejit.scalar"
TYPE_MODULES: dict[str, TypeModule] = {}


def _extent(a: int, b: int) -> int | None:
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
    """Where the result of an elementwise operation belongs, if the two can be mixed."""
    module = b.module if b.module.rank > a.module.rank else a.module
    forms = [a.form, b.form]
    if TENSOR not in forms:
        forms = [ANY_LENGTH if x.is_flat and not x.is_traced else x.form for x in (a, b)]
    form = _joined_form(*forms)
    return None if form is None else module[form]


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
        def __neg__(self) -> Any: ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lshift__ = __rshift__ = __add__
        __and__ = __or__ = __xor__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __invert__ = __neg__


class FlatBase(ArrayBase):
    """A typed array of one dimension. Nothing else has a node, or can be taken for one."""

    __slots__ = ("_birth", "_node")

    _birth: tuple[object, int]  # See `scopes.births`.
    _node: Node

    def __len__(self) -> int:
        return self._node.shape[0]

    @property
    def _size(self) -> int:
        """`len` would tie a frozen function's recording to one size. See `runtime.symints`."""
        return self._node.shape[0]

    @property
    def shape(self) -> Shape:
        return self._node.shape


class Compound(ArrayBase):
    """A typed array that is made of flat ones: what the shared functions need of it."""

    __slots__ = ()

    @classmethod
    def _converted(cls, operation: str, value: Any) -> Self:
        """What `cls(value)` gives, except that nothing moves between devices."""
        raise NotImplementedError

    @classmethod
    def _each(cls, operation: str, function: Callable[..., Any], arrays: Sequence[Self]) -> Any:
        """An elementwise function of flat arrays, applied to these. The result is a `cls`."""
        raise NotImplementedError

    def _spread(self, operation: str, shape: Any) -> Self:
        """Broadcast to a shape that has not been checked."""
        raise NotImplementedError

    def _length(self, operation: str, axis: Any) -> int:
        """How many elements a reduction along `axis` makes into one."""
        raise NotImplementedError

    def _places(self, operation: str, counter: DType, axis: Any) -> Any:
        """In each element, its index along one axis."""
        raise NotImplementedError

    def _reduced(self, operation: str, op: Op, axis: Any, keepdims: bool) -> Self:
        raise NotImplementedError

    def _scanned(self, operation: str, fold: Fold, axis: Any) -> Self:
        raise NotImplementedError


class Nested(Compound):
    """A vector, a matrix, a complex number or a quaternion: a list of components.

    They are flat arrays, nested ones, or Python numbers in `tracejit.scalar`. No two arrays share
    a component's handle, and an assignment changes the flat arrays in place.
    """

    __slots__ = ("_items",)

    _items: list[Any]
    _dims: ClassVar[Shape]  # Of the components, without the lanes. The first may be `Dynamic`.
    _value: ClassVar[Any]  # The class of a component.

    @classmethod
    def _of(cls, items: list[Any]) -> Self:
        """Takes the list and its components over, with no copy or check."""
        array = object.__new__(cls)
        array._items = items
        return array

    def _plain(self) -> Any:
        """The very same components, in the class whose operations are elementwise."""
        family = self._family
        return family.module[family.form.plain][self._dtype]._of(self._items[:])

    def _apply(self, operation: str, op: Op, values: Sequence[Any]) -> Any:
        """`apply` for values of which this is one, and the one with the most structure."""
        raise NotImplementedError

    def _select(self, condition: Any, a: Any, b: Any) -> Any:
        """`select` for operands of which this is one."""
        raise NotImplementedError

    def _dot(self, operation: str, a: Any, b: Any) -> Any:
        """`dot` for operands of which this is one."""
        raise NotImplementedError

    def _float_components(self) -> list[Any] | None:
        """Those of a vector, if they are flat arrays of float32 or float64."""
        return None

    def _matmul(self, a: Any, b: Any) -> Any:
        """`matmul` for operands of which this is one."""
        raise NotImplementedError

    def _scatter(
        self, operation: str, combine: Op | None, target: Any, index: Any, active: Any, mode: Any
    ) -> None:
        """Writes this to a flat array, or to one of its own class."""
        raise NotImplementedError


class Shaped:
    """The base class of arrays of any rank. Each reads its elements from a flat array."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def _stored(self) -> Any:
        """That flat array."""
        raise NotImplementedError

    def _over(self, flat: Any) -> Any:
        """The array that reads another flat one, of the same size, in the same way."""
        raise NotImplementedError

    def _as_flat(self, operation: str) -> Any:
        """The elements, for an operation that takes one dimension."""
        raise NotImplementedError

    def _as_tensor(self, operation: str) -> Any:
        """For an array that is not typed, the typed one with its elements."""
        raise NotImplementedError

    def _from_typed(self, array: Any) -> Any:
        """The other way round."""
        raise NotImplementedError


# What can be converted to an array: ours, NumPy's or another library's, numbers, and lists of them.
ArrayLike: TypeAlias = ArrayBase | Shaped | numpy.typing.ArrayLike | Sequence["ArrayLike"]
A = TypeVar("A", bound=FlatBase)
Typed = TypeVar("Typed", bound=ArrayBase)


def wrap(cls: type[A], node: Node) -> A:
    array = object.__new__(cls)
    array._node = node
    if opened:
        array._birth = births.stamp
    return array


def rebind(array: FlatBase, node: Node) -> None:
    """Changes an array in place."""
    if opened:
        note_change(array)
    array._node = node


def record(
    cls: type[A], op: Op, shape: Shape, operands: tuple[Node, ...] = (), data: Any = None
) -> A:
    array = object.__new__(cls)
    array._node = make_node(op, cls._dtype, shape, operands, data)
    if opened:
        array._birth = births.stamp
        if operands and op in _ACROSS_LANES:
            across_lanes(array._node)
    if operands:
        for operand in operands:
            if operand.entry is not None:
                track(array._node)
                break
        count_operation(array)
    return array


def count_operation(array: FlatBase) -> None:
    if next(ticks):
        checkpoint(array._family.device, array._node)


def plain(value: object) -> Any:
    """The value, in a class whose operations are elementwise."""
    return value._plain() if isinstance(value, Nested) else value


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


def require_typed(operation: str, name: str, value: object) -> ArrayBase:
    if not isinstance(value, ArrayBase):
        raise OperandError(
            f"{operation}(): {name} must be a tracejit array, and is a {describe(value)}. "
            "Convert it first, as in Float(values)."
        )
    return value


def require_array(operation: str, name: str, value: Any) -> FlatBase:
    if not isinstance(value, FlatBase):
        require_typed(operation, name, value)
        way_out = "its .array, or index it, as in x[index]"
        raise OperandError(
            f"{operation}(): {name} must be a flat array, and is a {describe(value)} of shape "
            f"{value.shape}. Pass {'a component' if isinstance(value, Nested) else way_out}."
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
    """For what takes the mask of a loop or branch, which no other device can read."""
    if scope is not None and scope.construct.family.device is not family.device:
        raise OperandError(
            f"{operation}(): arrays of {family.module.name} cannot be mixed with the condition of "
            f"{scope.construct}, which is of {scope.construct.family.module.name}. Copy them over "
            "first, or move this out of the body."
        )


def require_type(operation: str, cls: Any, kind: type[ArrayBase] = ArrayBase) -> None:
    if not (isinstance(cls, type) and issubclass(cls, kind) and hasattr(cls, "_dtype")):
        wanted = "a flat array" if kind is FlatBase else "an array"
        raise OperandError(
            f"{operation}(): {shown(cls)} is not {wanted} type. Pass one such as "
            "tracejit.llvm.Float."
        )


def require_integer(operation: str, name: str, value: Any) -> int:
    try:
        return value if type(value) is SymInt else operator.index(value)  # type: ignore[return-value]
    except TypeError:
        raise OperandError(
            f"{operation}(): {name} must be an integer, and is the {describe(value)} "
            f"{shown(value)}."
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
            f"{operation}(): {shown(value)} is not a {kind.__name__}. Use one of {names}."
        )
    return value
