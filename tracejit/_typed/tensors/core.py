"""What a tensor is, and how anything becomes one.

No two tensors share a flat array's handle, so a write to one never shows in another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tracejit._ops.flat.arguments import plain_array, require_plain
from tracejit._ops.flat.base import (
    MAX_SIZE,
    ArrayBase,
    Compound,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    describe,
    require_array,
    require_size,
)
from tracejit._ops.flat.convert import NUMBERS, convert, move
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import Window, leaves, require_shallow
from tracejit._ops.nd import folds
from tracejit._ops.nd.axes import axes_of, axis_of, integers, kept
from tracejit._ops.nd.strided import Strided, broadcast_shapes, broadcast_value, coordinate
from tracejit._ops.nd.views import join
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Fold, Shape
from tracejit.ir.ops import Op

if TYPE_CHECKING:
    from tracejit._typed.arrays.flat import FlatArray


class TensorBase(Compound, Shaped):
    """Implements what `Compound` and `Shaped` declare. `Tensor` adds the public methods."""

    __slots__ = ("_array", "_shape")

    _array: Any
    _shape: Shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def _view(self) -> Strided:
        """The elements as a `Strided` over the tensor's own handle: writing to it changes them."""
        return Strided(self._stored(), self._shape)

    def _stored(self) -> FlatArray:
        if self._array._node.shape[0] != prod(self._shape):
            raise SizeError(
                f"The .array of this {describe(self)} has grown to {len(self._array)} elements, "
                f"and no longer fits the shape {self._shape}. Make a new tensor from it."
            )
        return self._array

    def _over(self, flat: FlatBase) -> TensorBase:
        return make(flat, self._shape)

    def _as_flat(self, operation: str) -> FlatBase:
        if self.ndim > 1:
            raise OperandError(
                f"{operation}(): this needs one dimension, and got {an_instance(self)} of shape "
                f"{self._shape}. Pass its .array."
            )
        return self._view.flat()

    @classmethod
    def _converted(cls, operation: str, value: object) -> Self:
        return tensor_of(as_view(operation, cls._family.flat[cls._dtype], value))

    @classmethod
    def _each(
        cls, operation: str, function: Callable[..., Any], arrays: Sequence[Self]
    ) -> TensorBase:
        shape = broadcast_shapes(operation, *[x._shape for x in arrays])
        require_size(operation, "the number of elements", prod(shape))
        flats = [x._stored() if x._shape == shape else x._view.operand(shape) for x in arrays]
        return make(function(*flats), shape)

    def _spread(self, operation: str, shape: object) -> Self:
        shape = checked_shape(operation, shape)
        flat = broadcast_value(operation, self._view, shape)
        return tensor_of(Strided(flat, shape, (0,) * len(shape) if len(flat) == 1 else None))

    def _length(self, operation: str, axis: object) -> int:
        return prod([self._shape[one] for one in axes_of(operation, axis, self.ndim)])

    def _places(self, operation: str, counter: DType, axis: object) -> TensorBase:
        cls = self._family.flat[counter]
        return tensor_of(coordinate(cls, self._shape, axis_of(operation, axis, self.ndim)))

    def _reduced(self, operation: str, op: Op, axis: object, keepdims: bool) -> Self:
        axes = axes_of(operation, axis, self.ndim)
        result = folds.reduce(self._view, op, axes)
        return make(result.flat(), kept(self._shape, axes) if keepdims else result.shape)

    def _scanned(self, operation: str, fold: Fold, axis: object) -> Self:
        if axis is None and self.ndim > 1:
            raise SizeError(
                f"{operation}(): axis is None, and the shape is {self._shape}. Name the axes, or "
                "pass the tensor's .array."
            )
        x = self._view
        for one in axes_of(operation, axis, self.ndim):
            x = folds.scan(x, fold.op, one, fold.exclusive, fold.reverse)
        return tensor_of(x)


def make(flat: Any, shape: Shape) -> Any:
    """A tensor of that shape, which takes over the handle `flat` with no copy or check."""
    tensor = object.__new__(flat._family.tensors[flat._dtype])
    tensor._array, tensor._shape = flat, shape
    return tensor


def tensor_of(x: Strided) -> Any:
    """A new tensor with the elements of a view."""
    return make(x.flat(), x.shape)


def view_of(operation: str, value: object) -> Strided:
    """A typed array as a `Strided`. The components of a nested one are copied end to end."""
    if isinstance(value, TensorBase):
        return value._view
    if not isinstance(value, Nested):
        flat = require_array(operation, "the value", value)
        return Strided(flat, flat.shape)
    cls, shape = value._family.flat[value._dtype], value.shape
    if not value._family.is_traced or not prod(shape):
        return Strided(convert(operation, cls, np.ravel(value._plain())), shape)
    rows = [Strided(x, x.shape).broadcast_to(shape[-1:]) for x in leaves(value)]
    return join(operation, rows, 0).reshaped(shape)


def like(value: object, x: Strided) -> Any:
    """The elements of `x` in the class of `value` if that can have the shape, or else a tensor."""
    if isinstance(value, Nested) and x.shape[: len(value._dims)] == value.shape[: len(value._dims)]:
        return convert(describe(value), type(value), tensor_of(x))
    return x.flat() if isinstance(value, FlatBase) and len(x.shape) == 1 else tensor_of(x)


def as_view(operation: str, cls: type[FlatBase], value: object, moves: bool = False) -> Strided:
    """An `ArrayLike` as a `Strided` of the flat class `cls`. With `moves`, from any device."""
    if isinstance(value, NUMBERS):
        return Strided(convert(operation, cls, value), ())
    if isinstance(value, ArrayBase | Shaped):
        if isinstance(value, ArrayBase):
            flat = view_of(operation, value).base
        else:
            flat = value.reshape(-1)._as_flat(operation)  # type: ignore[attr-defined]
        if moves and flat._family.device is not cls._family.device:
            flat = move(cls, flat)
        return Strided(convert(operation, cls, flat), value.shape)
    if isinstance(value, Window):
        return as_view(operation, cls, value._as_matrix(operation), moves)
    if hasattr(value, "__array__") or isinstance(value, memoryview):
        values = plain_array(operation, value)
        return Strided(convert(operation, cls, values.reshape(-1)), values.shape)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        return _from_rows(operation, cls, value, moves)
    flat = convert(operation, cls, value)
    return Strided(flat, flat.shape)


def _from_rows(operation: str, cls: type[FlatBase], rows: Sequence[Any], moves: bool) -> Strided:
    """`as_view` for a sequence of sequences or arrays."""
    ragged = OperandError(
        f"{operation}(): the rows of this sequence have different shapes. Pad them to one shape."
    )
    if leaves(rows):
        try:
            views = [as_view(operation, cls, row, moves) for row in rows]
        except RecursionError:
            require_shallow(rows, operation)
            raise
        if len({x.shape for x in views}) > 1:
            raise ragged
        return join(operation, [x.reshaped((1, *x.shape)) for x in views], 0)
    require_plain(operation, rows)
    try:
        shape = np.shape(rows)
    except ValueError:
        raise ragged from None
    # As objects, numbers keep their values, and are checked against the type's range.
    return Strided(convert(operation, cls, np.array(rows, object).ravel().tolist()), shape)


def checked_shape(operation: str, given: object) -> Shape:
    """A user's shape as a tuple of integers. It raises for one that no array can have."""
    shape = integers(operation, "each extent", given)
    for extent in shape:
        if not 0 <= extent <= MAX_SIZE:
            require_size(operation, f"an extent of the shape {shape}", extent)
    require_size(operation, "the number of elements", prod(shape))
    return shape
