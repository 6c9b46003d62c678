"""The flat array classes: one dimension, and one element type each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import indexing, scopes
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    Compound,
    FlatBase,
    Nested,
    an_instance,
    describe,
    rebind,
    require_type,
    wrap,
)
from tracejit._ops.flat.convert import (
    NUMBERS,
    as_flat,
    constant_view,
    convert,
    host_copy,
    host_view,
    move,
)
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.reduce import dot
from tracejit._ops.flat.scopes import opened
from tracejit._typed.arrays.methods import CommonMethods, exporting
from tracejit._typed.arrays.operators import binary, define_operators
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, HostArray
from tracejit.runtime.context import thread

if TYPE_CHECKING:
    from tracejit._typed.arrays.exporting import Placement

MOST_PRINTED = 20
_PRINTED_AT_EACH_END = 3


class VarState(IntEnum):
    """The values of an array's `state`."""

    Invalid = 0
    Literal = 1
    Undefined = 2
    Unevaluated = 3
    Evaluated = 4
    Dirty = 5
    Symbolic = 6
    Mixed = 7


_STATES = {
    g.BUFFER: VarState.Evaluated,
    g.LITERAL: VarState.Literal,
    g.UNDEFINED: VarState.Undefined,
    **dict.fromkeys(g.EFFECTS | {g.MEMORY}, VarState.Dirty),
}


class FlatArray(FlatBase, CommonMethods):
    """A lazy one-dimensional array.

    Make one from numbers, a sequence, another library's array (which is copied) or one of ours
    (which is cast, and copied if it is on another device). Operations only record what to compute,
    until a value is needed.
    """

    __slots__ = ("_shown",)

    def __init__(self, *values: ArrayLike | Iterable[ArrayLike]) -> None:
        cls = type(self)
        require_type(cls.__name__, cls)
        if opened:
            self._birth = thread.birth
        value: Any = values[0] if len(values) == 1 else values
        if type(value) is cls and value._node.entry is None:
            self._node = value._node
            return
        is_movable = isinstance(value, ArrayBase) and not isinstance(value, Nested)
        if is_movable and value._family.device is not cls._family.device:
            value = move(cls, as_flat(cls.__name__, value))
        self._node = convert(cls.__name__, cls, value)._node

    __getitem__, __setitem__ = indexing.get_item, indexing.set_item

    def _assign(self, value: FlatBase) -> None:
        rebind(self, value._node)

    def __matmul__(self, other: object) -> Any:
        return _product(self, other, reflected=False)

    def __rmatmul__(self, other: object) -> Any:
        return _product(self, other, reflected=True)

    def __copy__(self) -> Self:
        return wrap(type(self), self._node)

    __pos__ = __copy__

    def __iter__(self) -> Iterator[Any]:
        return iter(host_view(self).tolist())

    def __bool__(self) -> bool:
        if self._dtype is not BOOL:
            raise OperandError(
                f"bool(): {an_instance(self)} has no truth value. Compare it, as in x != 0."
            )
        if len(self) > 1:
            raise SizeError(
                f"bool(): this mask has {len(self)} elements, so its truth is ambiguous. Reduce "
                "it with all() or any(), or choose for each element with select()."
            )
        return len(self) == 1 and self.item()

    def __index__(self) -> int:
        if not self._dtype.is_integer or len(self) != 1:
            raise OperandError(f"A {describe(self)} of size {len(self)} is not one integer.")
        return self.item()

    def __repr__(self, limit: int = MOST_PRINTED) -> str:
        return printed(partial(as_text, self), self.shape, limit)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        converts = dtype is not None and np.dtype(dtype) != self._dtype.numpy
        if copy is False and (converts or self._family.device.gpu):
            place = f"as {dtype}" if converts else "from the host"
            raise ValueError(
                f"asarray(): {an_instance(self)} cannot be seen {place} without a copy. "
                "Leave copy=False out."
            )
        if copy or converts:
            return np.array(host_view(self), dtype) if converts else host_copy(self)
        values = host_view(self)
        if self._node.op is g.BUFFER and not values.flags.owndata:
            self._node.data.shared = True
        values.flags.writeable = False
        return values

    def _placement(self, compact: bool) -> Placement:
        return exporting().Placement(self, self.shape)

    def numpy(self) -> HostArray:
        """A copy that is independent and writable. `np.asarray(x)` shares a CPU's memory."""
        return host_copy(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if len(self) != 1:
            raise SizeError(f"item(): this array has {len(self)} elements. Pick one, as in x[0].")
        return host_view(self).item()

    @property
    def ndim(self) -> int:
        return 1

    @property
    def array(self) -> Self:
        return self

    @property
    def index(self) -> int:
        """A number that only an array's unchanged copies share with it, while they live."""
        return id(self._node) if self._family.is_traced else 0

    @property
    def index_ad(self) -> int:
        """A number that stands for the array's derivative, or 0 if none is tracked."""
        return 0 if self._node.entry is None else self._node.entry.serial + 1

    @property
    def state(self) -> VarState:
        """How far along the array is. `Dirty` means that a scatter to it is pending."""
        if self._node.op is not g.MEMORY and scopes.opened and scopes.depth_of(self._node):
            return VarState.Symbolic
        return _STATES.get(self._node.op, VarState.Unevaluated)


define_operators(FlatArray, binary, partial(binary, in_place=True))


def _product(array: FlatBase, other: object, reflected: bool) -> Any:
    """`array @ other`, as in NumPy, except that a number scales."""
    if isinstance(other, Compound):
        return NotImplemented
    ndim = other.ndim if isinstance(other, np.ndarray) else int(not isinstance(other, NUMBERS))
    if ndim < 2:
        return dot(array, other) if ndim else array * other
    vector = array._family.tensors[array._dtype](array)
    result = vector.__rmatmul__(other) if reflected else vector @ other
    return result.array if ndim == 2 else result


def number_texts(values: HostArray) -> list[str]:
    """The text of each element of an array with one axis."""
    return list(map("{:g}".format if values.dtype.kind == "f" else str, values.tolist()))


def as_text(array: FlatBase, start: int, count: int) -> list[str]:
    """The text of `count` elements, from `start` on. Only those are read."""
    return number_texts(constant_view(array, start, count))


def printed(
    read: Callable[[int, int], list[str]],
    shape: g.Shape,
    limit: int,
    offset: int = 0,
    depth: int = 1,
) -> str:
    """An array of that shape as nested lists, with each axis `abridged` to `limit`.

    `read(start, count)` gives the text of elements in row-major order, and is only asked for those
    that are shown. `offset` and `depth` are for the recursion.
    """
    if not shape:
        return read(offset, 1)[0]
    size, inner = shape[0], shape[1:]

    def listed(start: int, count: int) -> list[str]:
        if not inner:
            return read(offset + start, count)
        rows = range(start, start + count)
        return [printed(read, inner, limit, offset + row * prod(inner), depth + 1) for row in rows]

    return "[" + (",\n" + " " * depth if inner else ", ").join(abridged(listed, size, limit)) + "]"


def abridged(read: Callable[[int, int], list[str]], size: int, limit: int) -> list[str]:
    """`read(0, size)`, or if that is more than `limit` items, both ends and a note between them."""
    if size <= max(limit, 2 * _PRINTED_AT_EACH_END):
        return read(0, size)
    end = _PRINTED_AT_EACH_END
    return [*read(0, end), f".. {size - 2 * end} skipped ..", *read(size - end, end)]
