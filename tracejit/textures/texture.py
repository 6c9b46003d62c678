"""The texture classes: their storage, and the types that go into a lookup and come out of it.

A position's first coordinate runs along the last axis before the channels. No lookup reads a value
on the host, except in `tracejit.scalar`, whose results are Python numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from functools import partial
from math import prod
from types import ModuleType
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from tracejit._ops.flat import writes
from tracejit._ops.flat.arguments import bound_arguments, listed
from tracejit._ops.flat.arithmetic import fma, power
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    Nested,
    an_instance,
    describe,
    require_member,
    require_size,
)
from tracejit._ops.flat.convert import cast, convert
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.elementwise import as_mask, select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.families import ANY_LENGTH, FLAT, TENSOR, Form, TypeModule
from tracejit._transforms.capture.composites import composite
from tracejit._typed.arrays.access import sole_writers
from tracejit._typed.arrays.events import Event
from tracejit._typed.arrays.pickling import restore
from tracejit._typed.nested.core import NestedBase
from tracejit._typed.tensors.tensor import Tensor
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType, HostArray
from tracejit.ir.reductions import ReduceMode
from tracejit.textures import lookups
from tracejit.textures.lookups import CUBIC, LINEAR, NEAREST, Lookup, derivatives, is_alpha, look_up
from tracejit.textures.modes import FilterMode, WrapMode

_STORAGE = {"f16": FLOAT16, "f": FLOAT32, "f64": FLOAT64, "f8u": UINT8}
# Texels are numbered with an Int32, which must also hold a mirrored period.
_MOST_TEXELS, _LONGEST_AXIS = 2**31 - 1, 2**30 - 1


def _is_shape(value: object) -> bool:
    """Whether a constructor's first argument is a shape. A list of texels would be nested."""
    return isinstance(value, list | tuple) and not any(isinstance(x, Sized) for x in value)


def _srgb_table() -> HostArray:
    """The linear value of each 8-bit sRGB code."""
    x = np.arange(256) / 255
    return np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


def _srgb_encoded(x: FlatBase) -> FlatBase:
    return select(x <= 0.0031308, x * 12.92, fma(power(x, 1 / 2.4), 1.055, -0.055))


class Texture:
    """A grid of texels with any number of channels, which covers [0, 1] along each axis.

    Make one in either way:

        Texture2f(tensor, use_accel, migrate, filter_mode, wrap_mode, srgb)
        Texture2f(shape, channels, use_accel, filter_mode, wrap_mode, writable, srgb)

    The tensor's last axis is the channels, and the second form starts as zeros. The defaults are
    linear filtering and clamping. `use_accel` and `migrate` change nothing. An 8-bit texture reads
    as [0, 1], and with `srgb` all but every fourth channel are decoded to linear.

    Results have the precision of the position, and are zero where `active` is false.
    """

    IsTexture = True

    _dimension: ClassVar[int]
    _dtype: ClassVar[DType]
    _module: ClassVar[TypeModule]

    def __init__(self, *args: Any, **options: Any) -> None:
        is_blank = _is_shape(args[0]) if args else "shape" in options
        if len(args) + len({"tensor", "shape", "channels"} & set(options)) < 1 + is_blank:
            raise OperandError(
                f"{describe(self)}(): pass a tensor or a NumPy array, or else a list of extents "
                "and the number of channels."
            )
        start: Callable[..., None] = self._from_shape if is_blank else self._from_tensor
        bound_arguments(describe(self), start, args, options)
        start(*args, **options)

    def _from_shape(
        self,
        shape: Sequence[int],
        channels: int,
        use_accel: bool = True,
        filter_mode: FilterMode = FilterMode.Linear,
        wrap_mode: WrapMode = WrapMode.Clamp,
        writable: bool = False,
        srgb: bool = False,
    ) -> None:
        shape = [require_size(describe(self), "an extent", size) for size in (*shape, channels)]
        blank = zeros(self._module[TENSOR][self._dtype], shape)
        self._from_tensor(blank, use_accel, False, filter_mode, wrap_mode, srgb)
        self._writable = bool(writable)

    def _from_tensor(
        self,
        tensor: ArrayLike,
        use_accel: bool = True,
        migrate: bool = True,
        filter_mode: FilterMode = FilterMode.Linear,
        wrap_mode: WrapMode = WrapMode.Clamp,
        srgb: bool = False,
    ) -> None:
        name = describe(self)
        if srgb and self._dtype is not UINT8:
            raise OperandError(
                f"{name}(): only 8-bit texels can be sRGB. Use a Texture{self._dimension}f8u, or "
                "decode the values first."
            )
        self._filter_mode: FilterMode = require_member(name, FilterMode, filter_mode)
        self._wrap_mode: WrapMode = require_member(name, WrapMode, wrap_mode)
        self._use_accel, self._writable = bool(use_accel), False
        self._tensor = self._checked(name, tensor)
        precisions = (FLOAT32, FLOAT64) if srgb else ()
        self._decoded = {x.name: self._module[FLAT][x](_srgb_table()) for x in precisions}

    def _checked(self, operation: str, tensor: ArrayLike) -> Tensor:
        """A copy of the texels as a tensor of the texture's type. It raises for a wrong shape."""
        texels = self._module[TENSOR][self._dtype](tensor)
        shape = texels.shape
        if len(shape) != self._dimension + 1 or 0 in shape:
            raise SizeError(
                f"{operation}(): {an_instance(self)} needs {self._dimension} extents and then the "
                f"channels, none of them 0, and the shape is {shape}. For one channel, add an axis "
                "as in x[..., None]."
            )
        if prod(shape[:-1]) > _MOST_TEXELS or max(shape) > _LONGEST_AXIS:
            raise SizeError(
                f"{operation}(): the shape {shape} is too large. Use fewer than 2**31 texels, and "
                "fewer than 2**30 along each axis."
            )
        return texels

    def __copy__(self) -> Self:
        """A texture with a tensor of its own, which `write` and `set_value` change in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _tensor=self._tensor.__copy__())
        return twin

    __setstate__ = restore

    def __repr__(self) -> str:
        modes = f"filter_mode={self._filter_mode.name}, wrap_mode={self._wrap_mode.name}"
        return f"{describe(self)}[shape={self.shape}, {modes}]"

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor, with the channels last."""
        return self._tensor.shape

    def channel_count(self) -> int:
        return self.shape[-1]

    def filter_mode(self) -> FilterMode:
        return self._filter_mode

    def wrap_mode(self) -> WrapMode:
        return self._wrap_mode

    def srgb(self) -> bool:
        return bool(self._decoded)

    def writable(self) -> bool:
        return self._writable

    def use_accel(self) -> bool:
        """What the constructor was given."""
        return self._use_accel

    def migrated(self) -> bool:
        """False, since the texels never leave the tensor."""
        return False

    def tensor(self) -> Any:
        """The texture's own tensor. Changing it in place changes the texture."""
        return self._tensor

    def value(self) -> Any:
        """The flat array of that tensor."""
        return self._tensor.array

    def set_tensor(self, tensor: ArrayLike, migrate: bool = False) -> None:
        """Replaces the texels with a copy of these. The shape may change."""
        tensor = self._checked("set_tensor", tensor)
        if tensor.shape == self.shape:
            self._tensor.array = tensor.array
        else:
            self._tensor = tensor

    def set_value(self, value: ArrayLike, migrate: bool = False) -> None:
        """Replaces the texels with a copy of a flat array, in row-major order."""
        flat = self._module[FLAT][self._dtype](value)
        if len(flat) != prod(self.shape):
            raise SizeError(
                f"set_value(): the shape {self.shape} holds {prod(self.shape)} values, and there "
                f"are {len(flat)}. To change the shape, use set_tensor()."
            )
        self._tensor.array = flat

    def set_value_with_event(self, value: ArrayLike, event: Event, migrate: bool = False) -> None:
        """`set_value(value)`, and then `event.record()`."""
        if not callable(getattr(type(event), "record", None)):
            raise OperandError(f"set_value_with_event(): got {an_instance(event)}. Pass an Event.")
        self.set_value(value)
        event.record()

    def update_inplace(self, migrate: bool = False) -> None:
        """Checks `tensor()` after it was changed. Lookups see the change with or without this."""
        self._checked("update_inplace", self._tensor)

    @classmethod
    def from_native_handle(cls, handle: int, *args: object, **options: object) -> NoReturn:
        raise NotImplementedError(
            "from_native_handle(): textures are not shared with graphics APIs. Copy the texels "
            f"into a tensor, and pass that to {cls.__name__}()."
        )

    def native_handle(self, sub_index: int = 0) -> int:
        """0, which says that no graphics API knows this texture."""
        return 0

    def map(self) -> None:
        """Does nothing, since the texels are always in reach."""

    unmap = map

    def _vector(self, dtype: DType, items: Sequence[Any]) -> NestedBase:
        """Flat arrays as the vector that users get. In `tracejit.scalar`, it holds numbers."""
        form = Form("Array", (len(items),)) if len(items) <= 4 else ANY_LENGTH
        items = items if self._module.is_traced else [item.item() for item in items]
        return self._module[form][dtype](*items)

    def _coordinates(self, operation: str, pos: ArrayLike, dtype: DType) -> list[FlatBase]:
        """A position as a flat array for each axis."""
        vector = self._module[Form("Array", (self._dimension,))][dtype]
        if isinstance(pos, Nested) and type(pos) is vector and self._module.is_traced:
            return pos._items
        return [self._module[FLAT][dtype](x) for x in convert(operation, vector, pos)]

    def _lookup(
        self, operation: str, pos: ArrayLike, active: ArrayLike | None, taps: int, order: int | None
    ) -> tuple[Lookup, list[list[FlatBase]], Callable[[list[FlatBase]], NestedBase]]:
        """Traces a lookup.

        Returns its description, the channels of each texel or derivative, and a function that makes
        a vector of such arrays in the position's precision.
        """
        parts = pos if isinstance(pos, list | tuple) else [pos]
        given = {x._dtype for x in parts if isinstance(x, ArrayBase) and x._dtype.is_float}
        precision = max(given, key=lambda dtype: dtype.bits, default=FLOAT32)
        working = FLOAT64 if precision is FLOAT64 else FLOAT32
        coordinates = self._coordinates(operation, pos, working)
        is_masked, count = active is not True and active is not None, self.channel_count()
        active = as_mask(operation, self._module[FLAT], active if is_masked else True)
        tables = [self._decoded[working.name]] if self._decoded else []
        lookup = Lookup(operation, self._wrap_mode, self._sizes, count, taps, order, is_masked)
        found = composite(look_up, lookup, [self.value(), active, *coordinates, *tables])
        rows = [found[start : start + count] for start in range(0, len(found), count)]
        return lookup, rows, partial(self._vector, precision)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The extents, in the order of a position's coordinates."""
        return self.shape[-2::-1]

    def eval(self, pos: ArrayLike, active: ArrayLike | None = True) -> Any:
        """The filtered channels at `pos`, as an `Array1f` to `Array4f`, or an `ArrayXf`."""
        taps = NEAREST if self._filter_mode is FilterMode.Nearest else LINEAR
        _, (channels,), vector = self._lookup("eval", pos, active, taps, 0)
        return vector(channels)

    def eval_fetch(self, pos: ArrayLike, active: ArrayLike | None = True) -> tuple[Any, ...]:
        """The 2, 4 or 8 texels that linear filtering would blend. Along x they vary fastest."""
        _, texels, vector = self._lookup("eval_fetch", pos, active, LINEAR, None)
        return tuple(map(vector, texels))

    def _cubic(
        self, operation: str, pos: ArrayLike, active: ArrayLike | None, order: int
    ) -> tuple[object, ...]:
        """The value, and for each channel the derivatives up to `order`."""
        lookup, found, vector = self._lookup(operation, pos, active, CUBIC, order)
        by_counts = dict(zip(derivatives(lookup), found, strict=True))
        directions, channels = range(self._dimension), range(self.channel_count())

        def along(*taken: int) -> list[FlatBase]:
            return by_counts[tuple(map(taken.count, directions))]

        def gradient(channel: int, *taken: int) -> NestedBase:
            return vector([along(*taken, direction)[channel] for direction in directions])

        value = vector(along())
        results: list[object] = [value]
        if order >= 1:
            results.append([gradient(channel) for channel in channels])
        if order >= 2:
            matrix = self._module[Form("Matrix", (self._dimension,) * 2)][value._dtype]
            rows = [[gradient(channel, row) for row in directions] for channel in channels]
            results.append(list(map(matrix._of, rows)))
        return tuple(results)

    def eval_cubic(
        self, pos: ArrayLike, active: ArrayLike | None = True, force_nonaccel: bool = False
    ) -> Any:
        """The cubic B-spline that has the texels as its coefficients. It smooths them a little."""
        return self._cubic("eval_cubic", pos, active, 0)[0]

    eval_cubic_helper = eval_cubic

    def eval_cubic_grad(self, pos: ArrayLike, active: ArrayLike | None = True) -> tuple[Any, ...]:
        """`eval_cubic`, and a list with each channel's gradient by `pos`."""
        return self._cubic("eval_cubic_grad", pos, active, 1)

    def eval_cubic_hessian(
        self, pos: ArrayLike, active: ArrayLike | None = True
    ) -> tuple[Any, ...]:
        """`eval_cubic_grad`, and a list with each channel's matrix of second derivatives."""
        return self._cubic("eval_cubic_hessian", pos, active, 2)

    def wrap(self, pos: ArrayLike) -> Any:
        """The texel that integer coordinates stand for, by the wrap mode."""
        cells = zip(self._coordinates("wrap", pos, INT32), self._sizes, strict=True)
        return self._vector(
            INT32, [lookups.wrapped(self._wrap_mode, *cell, range(1))[0] for cell in cells]
        )

    def write(self, pos: ArrayLike, value: Any, active: ArrayLike | None = True) -> None:
        """Scatters a value for each channel to the texel at integer coordinates."""
        if not self._writable:
            raise RuntimeError("write(): this texture is read-only. Make it with writable=True.")
        value = value if isinstance(value, ArrayBase) else listed("write", "the value", value)
        if len(value) != self.channel_count():
            raise SizeError(
                f"write(): the texture has {self.channel_count()} channels, and there are "
                f"{len(value)} values. Pass a list with one for each."
            )
        offset: ArrayLike = 0
        stride, inside = 1, True
        for x, size in zip(self._coordinates("write", pos, INT64), self._sizes, strict=True):
            offset, inside = x * stride + offset, (x >= 0) & (x < size) & inside
            stride *= size
        values = [self._encoded(channel, x) for channel, x in enumerate(value)]
        active = True if active is None else active
        width(offset, values, active)
        # Otherwise a texel past the end of a row would land in the next one, and not raise.
        offset = select(inside, offset, stride)
        if len(values) > 1:
            offset, active = sole_writers("write", self.value(), stride, values, offset, active)
        writes.write("write", None, self.value(), values, offset, active, ReduceMode.Auto)

    def _encoded(self, channel: int, value: FlatBase | float) -> FlatBase:
        """One channel's value as it is stored."""
        flat = self._module[FLAT]
        if self._dtype is not UINT8:
            return convert("write", flat[self._dtype], value)
        x = convert("write", flat[FLOAT32], value)
        x = _srgb_encoded(x) if self._decoded and not is_alpha(channel) else x
        return cast(flat[UINT8], fma(x, 255, 0.5))  # The cast saturates.


def texture_type(types: ModuleType, name: str) -> type[Texture]:
    """The class of one type module with a name such as `Texture2f16`."""
    kind = name.removeprefix("Texture")
    members = {
        "__module__": types.__name__,
        "__doc__": Texture.__doc__,
        "_dimension": int(kind[0]),
        "_dtype": _STORAGE[kind[1:]],
        "_module": types.TensorXf._family.module,
    }
    return type(name, (Texture,), members)
