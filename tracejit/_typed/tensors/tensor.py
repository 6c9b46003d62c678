"""The tensor classes, with their operators and methods, and `matmul`. Start at `Tensor`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import DTypeLike

from tracejit._ops.flat.arguments import ShapeLike
from tracejit._ops.flat.base import (
    ArrayLike,
    Compound,
    an_instance,
    describe,
    rebind,
    require_type,
    require_typed,
)
from tracejit._ops.flat.convert import NUMBERS, adopted, cast, convert, is_foreign
from tracejit._ops.flat.elementwise import OPERANDS, apply, check_accepts, most_nested, promote
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.reduce import dot
from tracejit._ops.nd import views
from tracejit._ops.nd.host import host_shape
from tracejit._ops.nd.products import multiply
from tracejit._ops.nd.strided import Strided
from tracejit._typed.arrays import operators
from tracejit._typed.arrays.flat import MOST_PRINTED, VarState, as_text, printed
from tracejit._typed.arrays.methods import CommonMethods, exporting
from tracejit._typed.arrays.operators import Method, define_operators, in_place
from tracejit._typed.tensors import indexing
from tracejit._typed.tensors.core import TensorBase, as_view, checked_shape, make, tensor_of
from tracejit._typed.tensors.shapes import swapaxes
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray, working_type

if TYPE_CHECKING:
    from tracejit._typed.arrays.exporting import Placement


def _operand(name: str, tensor: TensorBase, transposed: bool) -> Strided:
    """A factor of `matmul` as a view. `name` is the argument that says if it is `transposed`."""
    if transposed and tensor.ndim < 2:
        raise SizeError(
            f"matmul(): {name} is set, and the shape {tensor.shape} has no two axes to exchange. "
            f"Leave {name} out."
        )
    return tensor._view.move_axis(tensor.ndim - 1, tensor.ndim - 2) if transposed else tensor._view


def _nested_operand(name: str, value: object, transposed: bool) -> object:
    """`_operand` for a product with a nested array, which takes its factors as they are."""
    if not transposed:
        return value
    if not hasattr(value, "mT"):
        raise SizeError(f"matmul(): {name} is set for {an_instance(value)}. Pass a matrix.")
    return value.mT


def matmul(A: ArrayLike, B: ArrayLike, At: bool = False, Bt: bool = False) -> Any:
    """`A @ B`, as in NumPy, except that a number scales. `At` and `Bt` stand for `A.mT` and `B.mT`.

    Float16 is multiplied and added up in float32.
    """
    if (nested := most_nested((A, B))) is not None:
        return nested._matmul(_nested_operand("At", A, At), _nested_operand("Bt", B, Bt))
    if not (At or Bt):
        if isinstance(A, NUMBERS) or isinstance(B, NUMBERS):
            return apply("matmul", ops.MUL, A, B)
        if not isinstance(A, Compound) and not isinstance(B, Compound):
            return dot(A, B)
    a, b = promote("matmul", A, B)
    family, dtype = require_typed("matmul", "an operand", a)._family.flat, a._dtype
    check_accepts("matmul", ops.MUL, type(a))
    wide = family.tensors[working_type(dtype)]
    left = _operand("At", convert("matmul", wide, a), At)
    right = _operand("Bt", convert("matmul", wide, b), Bt)
    result = multiply(left, right)
    return tensor_of(Strided(cast(family[dtype], result.flat()), result.shape))


def _operator(name: str, op: ops.Op, reflected: bool) -> Method[Tensor]:
    """The method for one operator. Tensors of one shape and numbers go straight to flat arrays."""
    of_flats = operators.binary(name, op, reflected)

    def method(self: Tensor, other: object) -> object:
        if type(other) is type(self) and other._shape == self._shape:
            return make(of_flats(self._stored(), other._stored()), self._shape)
        if type(other) is float or type(other) is int:
            return make(of_flats(self._stored(), other), self._shape)
        return operators.promoting(name, op, self, other, reflected)

    return method


def matmul_operator(a: object, b: object) -> Any:
    """`a @ b` for tensors and nested arrays."""
    return matmul(a, b) if isinstance(a, OPERANDS) and isinstance(b, OPERANDS) else NotImplemented


class Tensor(TensorBase, CommonMethods):
    """A lazy array of any rank, which broadcasts and is indexed as in NumPy.

    Make one from a number, nested sequences, another library's array (which is copied) or any of
    ours. With `shape`, those elements are taken in row-major order. `flip_axes` reverses the axes.
    """

    __slots__ = ("_shown",)

    def __init__(
        self,
        array: ArrayLike | Iterable[ArrayLike] = (),
        shape: ShapeLike | None = None,
        flip_axes: bool = False,
    ) -> None:
        name = describe(self)
        require_type(name, type(self))
        array = adopted(name, type(self), array) if is_foreign(array) else array
        x = as_view(name, self._family.flat[self._dtype], array, moves=True)
        if shape is not None:
            shape = checked_shape(name, shape)
            if prod(shape) != x.size:
                raise SizeError(
                    f"{name}(): the shape {shape} holds {prod(shape)} elements, and there are "
                    f"{x.size}. To repeat one value, use full()."
                )
            x = x.reshaped(shape)
        x = views.transpose(x) if flip_axes else x
        self._array, self._shape = x.flat(), x.shape

    __matmul__, __imatmul__ = matmul_operator, in_place(matmul_operator)
    __getitem__, __setitem__ = indexing.get_item, indexing.set_item

    def __rmatmul__(self, other: object) -> Any:
        return matmul_operator(other, self)

    def _assign(self, value: TensorBase) -> None:
        rebind(self._array, value._array._node)
        self._shape = value._shape

    def __copy__(self) -> Self:
        return tensor_of(self._view)

    __pos__ = __copy__

    def __len__(self) -> int:
        return self._shape[0] if self._shape else 0

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._stored())

    def __index__(self) -> int:
        if not self._dtype.is_integer or self._shape:
            raise OperandError(f"A {describe(self)} of shape {self._shape} is not one integer.")
        return self.item()

    def __repr__(self, limit: int = MOST_PRINTED) -> str:
        return printed(partial(as_text, self._stored()), self._shape, limit)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return self._stored().__array__(dtype, copy).reshape(host_shape(self._shape))

    @property
    def index(self) -> int:
        """That of `array`."""
        return self._stored().index

    @property
    def index_ad(self) -> int:
        """That of `array`."""
        return self._stored().index_ad

    def _placement(self, compact: bool) -> Placement:
        return exporting().Placement(self._stored(), self._shape)

    def numpy(self) -> HostArray:
        """A copy that is independent and writable. `np.asarray(x)` shares a CPU's memory."""
        return self._stored().numpy().reshape(host_shape(self._shape))

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._stored().item()

    @property
    def array(self) -> Any:
        """The elements in row-major order. Changing this flat array changes the tensor."""
        return self._array

    @array.setter
    def array(self, value: ArrayLike) -> None:
        flat = convert("array", type(self._array), value)
        rebind(self._array, make(flat, flat.shape)._spread("array", prod(self._shape))._array._node)

    @property
    def state(self) -> VarState:
        """That of `array`."""
        return self._array.state

    @property
    def T(self) -> Self:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise OperandError(
                f"T: this takes two axes, and the shape is {self._shape}. Use mT or transpose()."
            )
        return self.mT

    @property
    def mT(self) -> Self:
        """The last two axes exchanged."""
        if self.ndim < 2:
            raise OperandError(
                f"mT: this takes two axes or more, and the shape is {self._shape}. Add one first, "
                "as in x[None]."
            )
        return swapaxes(self, -1, -2)


define_operators(Tensor, _operator)
