"""The methods of every nested array: operators, and what NumPy and Python know it by."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import evaluation
from tracejit._ops.flat.arguments import plain_array
from tracejit._ops.flat.base import ArrayBase, ArrayLike, Shaped, an_instance, require_type
from tracejit._ops.flat.convert import adopted, host_view, is_foreign
from tracejit._ops.flat.create import copy
from tracejit._ops.flat.elementwise import OPERANDS
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Dynamic
from tracejit._ops.flat.trees import leaves
from tracejit._ops.nd import views
from tracejit._ops.nd.strided import interleave
from tracejit._typed.arrays.flat import MOST_PRINTED, VarState, as_text, number_texts, printed
from tracejit._typed.arrays.methods import CommonMethods, exporting
from tracejit._typed.arrays.operators import Method, define_operators, in_place, operate
from tracejit._typed.nested import indexing
from tracejit._typed.nested.conversion import components
from tracejit._typed.nested.core import NestedBase
from tracejit._typed.nested.products import product
from tracejit._typed.tensors.core import TensorBase, tensor_of, view_of
from tracejit._typed.tensors.tensor import matmul_operator
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, HostArray, working_type

if TYPE_CHECKING:
    from tracejit._typed.arrays.exporting import Placement

Component = TypeVar("Component")
_OPERANDS = (*OPERANDS, complex)


def operator(name: str, op: ops.Op, reflected: bool = False) -> Method[CommonMethods]:
    """The general method of nested arrays for one operator."""

    def method(self: CommonMethods, other: object) -> object:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return operate(name, op, other, self) if reflected else operate(name, op, self, other)

    return method


def _flipped(cls: type[NestedBase], value: Any) -> object:
    """The argument of `cls(value, flip_axes=True)`, with its axes reversed."""
    if is_foreign(value) and cls._family.form.kind != "Complex":
        value = adopted(cls.__name__, cls, value)
    if isinstance(value, TensorBase):
        return tensor_of(views.transpose(value._view))
    array: Any = value if isinstance(value, Shaped) else plain_array(cls.__name__, value)
    return array.T


class NestedArray(NestedBase, CommonMethods, Generic[Component]):
    """An array of components, on which operations act one by one.

    Make one from its components, a sequence of them, one value for all, or a tensor or another
    library's array with the lanes last. `flip_axes` takes them first. Arguments are always copied.
    """

    __slots__ = ("_shown",)

    def __init__(self, *values: ArrayLike | Iterable[ArrayLike], flip_axes: bool = False) -> None:
        cls = type(self)
        require_type(cls.__name__, cls)
        if not values and self._dims[0] != Dynamic:
            self._items = [self._value() for _ in range(self._dims[0])]
        else:
            value: object = values[0] if len(values) == 1 else values
            value = _flipped(cls, value) if flip_axes else value
            self._items = components(cls.__name__, cls, value, explicit=True)

    __matmul__, __imatmul__ = matmul_operator, in_place(matmul_operator)
    __getitem__, __setitem__ = indexing.get_item, indexing.set_item

    x: Component = indexing.named(0, "x")
    y: Component = indexing.named(1, "y")
    z: Component = indexing.named(2, "z")
    w: Component = indexing.named(3, "w")

    def __getattr__(self, name: str) -> Any:
        """A swizzle of five or more components. Shorter ones are properties, to be assignable."""
        if name and not name.strip(indexing.NAMES):
            return indexing.swizzled(self, name)
        return object.__getattribute__(self, name)

    def _matmul(self, a: object, b: object) -> ArrayBase:
        return product("matmul", a, b)

    def __rmatmul__(self, other: object) -> Any:
        return matmul_operator(other, self)

    def __copy__(self) -> Self:
        return copy(self)

    __pos__ = __copy__

    def __iter__(self) -> Iterator[Component]:
        return iter(self._items)

    def __bool__(self) -> bool:
        if self._dtype is BOOL and self.shape in ((0,), (1,)):
            return any(self._items)
        way_out = "Reduce it with all() or any()" if self._dtype is BOOL else "Compare it first"
        raise OperandError(f"bool(): {an_instance(self)} has no one truth value. {way_out}.")

    def _lane(self, lane: int) -> list[str]:
        """The text of each element of one lane, in row-major order."""
        if self._family.is_traced:
            return [as_text(x, lane if len(x) > 1 else 0, 1)[0] for x in leaves(self)]
        return number_texts(np.ravel(self._plain()))

    def _printed(self, shape: tuple[int, ...], lanes: int | None, limit: int) -> str:
        """The text of `lanes` values of that shape, or with None, of a scalar array's one."""

        def read(start: int, count: int) -> list[str]:
            lane, start = divmod(start, prod(shape) or 1)
            return self._lane(lane)[start : start + count] if count else []

        return printed(read, shape if lanes is None else (lanes, *shape), limit)

    def __repr__(self, limit: int = MOST_PRINTED) -> str:
        """The lanes come first."""
        try:
            shape = self.shape
        except SizeError:
            return "[ragged array]"
        if not self._family.is_traced:
            return self._printed(shape, None, limit)
        evaluation.eval(self)
        return self._printed(shape[:-1], shape[-1], limit)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(
                f"asarray(): the components of {an_instance(self)} lie apart, so it must be "
                "copied. Leave copy=False out."
            )
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def _unshareable(self) -> str:
        return "has components that lie apart"

    def _placement(self, compact: bool) -> Placement:
        shape = self.shape
        if self._family.form.kind != "Complex":
            return exporting().Placement(view_of("export", self).flat(), shape)
        cls = self._family.flat[working_type(self._dtype)]
        real, imag = map(cls, self._items)
        return exporting().Placement(interleave(real, imag, prod(shape[1:])), shape[1:], True)

    def numpy(self) -> HostArray:
        """An independent copy, with the components first and the lanes last."""
        result = np.empty(self.shape, self._dtype.numpy)
        if not self._family.is_traced:
            result[...] = self._items
        elif result.size:
            evaluation.eval(self)
            for row, leaf in zip(result.reshape(-1, result.shape[-1]), leaves(self), strict=True):
                row[:] = host_view(leaf)
        return result

    def item(self) -> Any:
        """The only element, as a Python number."""
        if prod(self.shape) != 1:
            raise SizeError(f"item(): this array has the shape {self.shape}. Pick one element.")
        return self.numpy().item()

    @property
    def ndim(self) -> int:
        return len(self._dims) + self._family.is_traced

    @property
    def array(self) -> Any:
        """For a matrix, complex number or quaternion, a copy whose operations are elementwise."""
        return copy(self._plain()) if self._family.is_algebra else self

    @property
    def index(self) -> int:
        """0, since only the components have one."""
        return 0

    index_ad = index

    @property
    def state(self) -> VarState:
        """That of the components, or `Mixed` if they differ."""
        states = {leaf.state for leaf in leaves(self)}
        return VarState.Mixed if len(states) > 1 else states.pop() if states else VarState.Invalid


define_operators(NestedArray, operator)

for _length in (2, 3, 4):
    for _name in map("".join, itertools.product(indexing.NAMES, repeat=_length)):
        setattr(NestedArray, _name, indexing.swizzle(_name))
