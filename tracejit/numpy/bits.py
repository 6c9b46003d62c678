"""`x.view(dtype)`. A base has one type, so a view as another gets its own base: see `Origin`."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import TYPE_CHECKING, ClassVar

from numpy.typing import DTypeLike

from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.nd.strided import Strided, coordinate, row_major
from tracejit.ir.dtypes import BOOL, BY_NAME, UINT8, DType
from tracejit.numpy.core import Array, as_reals, copied, make, viewing
from tracejit.numpy.hosted import refused
from tracejit.numpy.indexing import set_item
from tracejit.numpy.promotion import PARTS, Dtype, as_dtype
from tracejit.runtime.context import JitFlag
from tracejit.runtime.settings import flag

if TYPE_CHECKING:
    from tracejit.numpy.methods import Reinterpreted


class Origin:
    """Keeps `base` equal to the bytes of `source`, read as another type, for all views of it.

    Each look at such a view renews `base` if the source has changed, and each write is assigned
    back to the source. Both are lazy.
    """

    public: ClassVar[type[Reinterpreted]]  # The class of those views. Set by `methods`.

    def __init__(self, source: Array, part: DType) -> None:
        self.source, self._part = source, part
        self.base = _as_part(source, part, source)
        self._version = weakref.ref(source._view.base._node)
        self._is_recorded = flag(JitFlag.FreezingScope)

    def array(self, view: Strided, dtype: Dtype) -> Array:
        """An array with the layout of `view`, over `base`."""
        array = object.__new__(self.public)
        array._host = array._guard = None
        array._strided = Strided(self.base, view.shape, view.strides, view.offset)
        array._origin, array.dtype, array._depth, array._is_boxed = self, dtype, 0, True
        array._signature = None
        is_narrowed = self.source.dtype.kind == "b" and self._part is not BOOL  # To 0 or 1.
        array._is_locked = self.source._is_locked or is_narrowed
        return array

    def renew(self) -> None:
        """Brings `base` up to date, if the source has been written to."""
        if self._version() is not self.source._view.base._node:
            self._adopt(_as_part(self.source, self._part, [self.source, self.base]))

    def _adopt(self, flat: FlatBase) -> None:
        self.base._node, self._version = flat._node, weakref.ref(self.source._view.base._node)

    def write(self, operation: str, x: Array, key: object, value: Array) -> None:
        """`x[key] = value`, for one of the views. If it raises, nothing has changed."""
        if flag(JitFlag.FreezingScope) and not self._is_recorded:
            raise ValueError(
                f"{operation}(): a frozen function cannot write through a view() as another type "
                "that was made outside it. Pass the array itself, and call view() inside."
            )
        source, view = self.source, x._view
        # The bytes that are not written may be other than 0 and 1, and must stay so.
        flat = _as_part(source, UINT8, source) if self._part is BOOL else +self.base
        dtype = UINT8.numpy if self._part is BOOL else x.dtype
        scratch = make(Strided(flat, view.shape, view.strides, view.offset), dtype)
        set_item(scratch, key, value, operation)
        back = _as_part(make(Strided(flat, flat.shape)), PARTS[source.dtype], [source, flat])
        strides = row_major(source.shape, 1 + (source.dtype.kind == "c"))
        set_item(source, ..., make(Strided(back, source.shape, strides), source.dtype), operation)
        if self._part is not BOOL:
            self._adopt(flat)


def _as_part(x: Array, part: DType, inputs: object) -> FlatBase:
    """The bytes of `x` as a flat array of `part`. A derivative by `inputs` is refused."""
    flat = _reinterpreted(as_reals(x).flat(), part)
    if part is PARTS[x.dtype]:
        return flat
    message = (
        f"view(): the bits of {x.dtype}, read as {part.name}, have no derivative. Use astype(), or "
        "detach() the array first."
    )
    return refused(make(Strided(flat, flat.shape)), inputs, message)._stored()


def view(x: Array, dtype: DTypeLike | None = None) -> Array:
    """A view of the same bytes as another type. One of another width changes the last extent.

    A view of booleans as numbers is read-only.
    """
    dtype = x.dtype if dtype is None else as_dtype("view", dtype)
    if x.dtype.kind == "b" and dtype.kind != "b" and x._origin is not None:
        x = Origin(x._origin.source, UINT8).array(x._view, UINT8.numpy)
    if dtype == x.dtype:
        return viewing(x, x._view)
    shape, own, part = x.shape, x._view, PARTS[dtype]
    if dtype.itemsize != x.dtype.itemsize:
        if not shape or shape[-1] * x.dtype.itemsize % dtype.itemsize:
            raise SizeError(
                f"view(): {x.dtype} of shape {shape} cannot be seen as {dtype}. Give the last axis "
                f"a multiple of {dtype.itemsize} bytes."
            )
        if x.size and shape[-1] > 1 and own.strides[-1] != 1 + (x.dtype.kind == "c"):
            raise ValueError("view(): the last axis is not contiguous. Make a copy() first.")
        shape = (*shape[:-1], shape[-1] * x.dtype.itemsize // dtype.itemsize)
    step = 1 + (dtype.kind == "c")
    # A complex number starts at an even place in its base.
    if part is PARTS[x.dtype] and not any(
        n % step for n in (own.offset, len(own.base), *own.strides[:-1])
    ):
        return viewing(x, Strided(own.base, shape, (*own.strides[:-1], step), own.offset), dtype)
    # Going back and forth between two types must not make a chain of views.
    source = x._origin.source if x._origin is not None and as_reals(x).is_whole else x
    origin = Origin(source, part)
    result = origin.array(Strided(origin.base, shape, row_major(shape, step)), dtype)
    return copied(result) if x._is_scalar else result


def _reinterpreted(flat: FlatBase, dtype: DType) -> FlatBase:
    """The bytes of `flat` as `dtype`, of any width. Both devices are little-endian."""
    family, size, own = flat._family, len(flat), flat._dtype
    if own is dtype:
        return flat
    old, new = (family[BY_NAME[f"uint{8 * one.size}"]] for one in (own, dtype))
    words = cast(old, flat) if own is BOOL else reinterpret_array(old, flat)
    if dtype.size < own.size:
        shape = (size, own.size // dtype.size)
        shifts = coordinate(old, shape, 1).flat() * (8 * dtype.size)
        words = cast(new, Strided(words, shape, (1, 0)).flat() >> shifts)
    elif dtype.size > own.size:
        count = dtype.size // own.size
        pieces = [
            cast(new, Strided(words, (size // count,), (count,), n).flat()) << (8 * own.size * n)
            for n in range(count)
        ]
        words = functools.reduce(operator.or_, pieces)
    return words != 0 if dtype is BOOL else reinterpret_array(family[dtype], words)
