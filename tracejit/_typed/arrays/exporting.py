"""Giving arrays to other libraries, on the device that they are on. It is loaded at its first use.

Memory is either *shared*, and then nobody may write to it, or a *copy* that no array of ours can
see. Start at `Parcel`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import escapes
from tracejit._ops.flat.base import FlatBase, describe, wrap
from tracejit._ops.flat.convert import host_view, upload
from tracejit._ops.flat.errors import RangeError
from tracejit._ops.flat.families import FLAT, TYPE_MODULES
from tracejit._ops.nd.strided import row_major
from tracejit._typed.arrays import dlpack
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape, make_node
from tracejit.runtime import evaluate
from tracejit.runtime.context import JitFlag
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.device import Device
from tracejit.runtime.lines import PACKAGE, user_location
from tracejit.runtime.recorder import need_values
from tracejit.runtime.settings import flag

if TYPE_CHECKING:
    from tracejit._typed.arrays.methods import Exportable

_NO_ORDER, _DEFAULT_STREAM = -1, 1  # Values of DLPack's `stream`.
# An array warns once it keeps more copies and more bytes than these for `cuda_interface`.
_MANY_COPIES, _MANY_BYTES = 8, 2**28
_warned: dict[str | tuple[str, type[Warning], int], int] = {}


class Placement(NamedTuple):
    """Where an array's elements are in a flat one. A complex element takes two of those."""

    flat: FlatBase
    shape: Shape
    is_complex: bool = False
    strides: tuple[int, ...] | None = None  # None stands for row-major order.
    offset: int = 0

    @property
    def device(self) -> Device:
        return self.flat._family.device

    def renewed(self) -> Placement:
        """The same elements in a new node. Whatever is pending is computed straight into that."""
        node = self.flat._node
        copy = make_node(ops.CAST, node.dtype, node.shape, (node,), node.dtype)
        return self._replace(flat=wrap(type(self.flat), copy))

    def on_host(self) -> Placement:
        """The same elements in a new array on the CPU."""
        cls = TYPE_MODULES["tracejit.llvm"][FLAT][self.flat._dtype]
        return self._replace(flat=upload(cls, host_view(self.flat)))


def device_of(device: Device) -> tuple[int, int]:
    """DLPack's name for a device: its kind and its number."""
    return (dlpack.CUDA, CUDA.index) if device is CUDA else dlpack.HOST


class Parcel:
    """Evaluated memory, on its way to one consumer."""

    def __init__(self, placement: Placement, is_copy: bool) -> None:
        node, device = placement.flat._node, placement.device
        evaluate.evaluate(device, [node])
        if node.op is not g.BUFFER or node.data.failure is not None or may_have_fault(device):
            evaluate.read(device, node, 0, 0)  # It raises if the array came from a bad index.
        node.data.shared = True
        size, strides = node.dtype.size, placement.strides
        self.is_copy = is_copy
        self.memory = dlpack.Memory(
            node.data.address + placement.offset * size,
            tuple(map(int, placement.shape)),
            strides and tuple([stride * size for stride in strides]),
            f"complex{2 * node.dtype.bits}" if placement.is_complex else node.dtype.name,
            device_of(device),
            CUDA.memory.lease(node.data, node.shape[0] * size) if device is CUDA else node.data,
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.memory.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: tuple[int, int] | None = None, **_: object
    ) -> object:
        if self.memory.device != dlpack.HOST and stream != _NO_ORDER:
            CUDA.card.order(CUDA.card.stream, stream or _DEFAULT_STREAM)
        return dlpack.pack(self.memory, self.is_copy, max_version)


def may_have_fault(device: Device) -> bool:
    """Whether a GPU may yet report a bad index. A consumer would never hear of it."""
    if device.journal is None or not flag(JitFlag.BoundsCheck):
        return False
    return any(entry.sites for entry in device.journal.entries[:])


def _shared(array: Exportable) -> Parcel:
    """The array's own memory, evaluated."""
    need_values("an array that is given to another library")
    placement = array._placement(compact=False)
    escapes.check_read([placement.flat])
    is_constant = placement.flat._node.op in g.SCALARS  # It has no memory to share.
    return Parcel(placement.renewed() if is_constant else placement, is_copy=False)


def copies(arrays: Sequence[Any], on_host: bool = False) -> list[Parcel]:
    """A row-major copy of each `Exportable`. They are evaluated together, and so share kernels."""
    need_values("an array that is given to another library")
    placements = [array._placement(compact=True) for array in arrays]
    escapes.check_read([x.flat for x in placements])
    placements = [x.on_host() if on_host and x.device is CUDA else x.renewed() for x in placements]
    for device in {x.device for x in placements}:
        evaluate.evaluate(device, [x.flat._node for x in placements if x.device is device])
    return [Parcel(x, is_copy=True) for x in placements]


def to_torch(arrays: Sequence[Any]) -> list[Any]:
    """Independent PyTorch tensors, on the CPU if PyTorch has no GPU."""
    torch = import_module("torch")
    on_host = any(x._family.device is CUDA for x in arrays) and not torch.cuda.is_available()
    return [torch.from_dlpack(parcel) for parcel in copies(arrays, on_host)]


def to_jax(arrays: Sequence[Any]) -> list[Any]:
    """Independent JAX arrays, on the CPU if JAX has no GPU."""
    jax = import_module("jax")
    on_host = any(x._family.device is CUDA for x in arrays) and jax.default_backend() != "gpu"
    parcels = copies(arrays, on_host)
    for array, parcel in zip(arrays, parcels, strict=True):
        name = parcel.memory.type_name
        if "int" in name and (dtype := jax.dtypes.canonicalize_dtype(name)) != name:
            narrowed(np.asarray(array), dtype)
    return [jax.numpy.from_dlpack(parcel) for parcel in parcels]


def narrowed(values: HostArray, dtype: DTypeLike) -> HostArray:
    """The values in JAX's `dtype` for them. It raises where JAX would silently wrap an integer."""
    result = values.astype(dtype, copy=False)
    if result is not values and values.dtype.kind in "iu" and (lost := result != values).any():
        raise RangeError(
            f"jax(): {values[lost][0]} does not fit the {dtype} that JAX makes of {values.dtype}. "
            "Turn jax_enable_x64 on, or convert the array to 32 bits first."
        )
    return result


def _needs_copy(array: Exportable) -> bool:
    """Whether the library that called `__dlpack__` cannot be given the array's own memory.

    PyTorch drops the read-only flag, and JAX takes no gaps. Their requests look like NumPy's, so
    only the stack tells them apart.
    """
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    consumer = str(frame.f_globals.get("__name__")).partition(".")[0]
    if consumer == "jax":
        _, shape, is_complex, strides, offset = array._placement(compact=False)
        return bool(offset) or strides not in (None, row_major(shape, 1 + is_complex))
    return consumer == "torch"


def _check_stream(stream: object, device: tuple[int, int]) -> None:
    if stream is not None and device == dlpack.HOST:
        raise ValueError(f"__dlpack__(): stream is {stream}, and the CPU has none. Pass None.")
    if stream is not None and not (isinstance(stream, int) and (stream > 0 or stream == _NO_ORDER)):
        raise ValueError(
            f"__dlpack__(): stream is {stream!r}. Pass a stream's address, 1 or 2 for a default "
            "stream, or -1 for no ordering."
        )


def to_dlpack(
    array: Exportable,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    """The capsule that `array.__dlpack__` returns for these arguments."""
    own = device_of(array._family.device)
    wanted = own if dl_device is None else tuple(dl_device)
    if wanted not in (own, dlpack.HOST):
        raise BufferError(
            f"__dlpack__(): dl_device is {wanted}, and this array is on {own}. Ask for its own "
            f"device or for the CPU, {dlpack.HOST}."
        )
    _check_stream(stream, wanted)
    if copy is False and (obstacle := "is on the GPU" if wanted != own else array._unshareable()):
        raise BufferError(
            f"__dlpack__(): this {describe(array)} {obstacle}, so it must be copied. Leave "
            "copy=False out."
        )
    if copy is None:
        copy = wanted != own or bool(array._unshareable()) or _needs_copy(array)
    parcel = copies([array], wanted != own)[0] if copy else _shared(array)
    return parcel.__dlpack__(stream=stream, max_version=max_version)


def cuda_interface(array: Any) -> dict[str, object]:
    """Describes a new, writable copy, which is complete and lasts as long as the array object.

    The protocol does not say who is asking, or when they have finished. PyTorch refuses read-only
    memory and CuPy writes to it, so no two consumers may get the same. Nor can all be relied on to
    wait for a stream.
    """
    memory = copies([array])[0].memory
    evaluate.wait(CUDA)
    array._shown = shown = [*getattr(array, "_shown", ()), memory]
    size = prod(memory.shape) * np.dtype(memory.type_name).itemsize
    if len(shown) > _MANY_COPIES and len(shown) * size > _MANY_BYTES:
        text = (
            f"This {describe(array)} keeps a copy for every use of its __cuda_array_interface__, "
            "and they are piling up. Use the other library's from_dlpack(), which frees them."
        )
        warnings.warn_explicit(text, RuntimeWarning, *user_location(), registry=_warned)
    memory = memory._replace(address=0) if 0 in memory.shape else memory
    return memory.interface(is_writable=True) | {"stream": None}
