"""Copying the arrays of other libraries, on the device that they are on. Loaded at its first use.

Their memory is never written, and nothing reads it once `copy_in` has returned.
"""

from __future__ import annotations

import contextlib
import sys
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit._ops.flat.base import ArrayBase, FlatBase, describe, record, wrap
from tracejit._ops.flat.bits import reinterpret_array
from tracejit._ops.flat.convert import move, upload
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.families import FLAT, TYPE_MODULES, Family
from tracejit._typed.arrays import dlpack
from tracejit._typed.arrays.dlpack import Memory
from tracejit._typed.arrays.exporting import Placement
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BY_NAME, FLOAT32, FLOAT64, UINT16, UINT32
from tracejit.runtime import evaluate
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.recorder import need_values

if TYPE_CHECKING:
    from tracejit._typed.tensors.core import TensorBase

# For the name of each element type, the real type that its memory is read as.
_PARTS = BY_NAME | {"complex64": FLOAT32, "complex128": FLOAT64, "bfloat16": UINT16}
_ON_THE_HOST, _ON_A_GPU = (dlpack.CPU, dlpack.PINNED), (dlpack.CUDA, dlpack.MANAGED)


def typed_family(is_on_gpu: bool) -> Family:
    """The flat classes of `tracejit.cuda.ad` or `tracejit.llvm.ad`.

    On a GPU these are not the ones inside `tracejit.numpy`, which never approximate.
    """
    return TYPE_MODULES["tracejit.cuda.ad" if is_on_gpu else "tracejit.llvm.ad"][FLAT]


def home_of(value: Any) -> Family:
    """The differentiable types for the kind of device that another library's array is on."""
    is_on_gpu = not hasattr(value, "__dlpack_device__")
    with contextlib.suppress(AttributeError, BufferError):  # One that lies on several has none.
        is_on_gpu = value.__dlpack_device__()[0] in _ON_A_GPU
    return typed_family(is_on_gpu)


def _materialised(operation: str, value: object) -> object:
    """The value, except that a PyTorch tensor's lazy conjugation, negation or zeros are stored."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise OperandError(
            f"{operation}(): this tensor requires a gradient, which a copy would lose. Pass "
            "tensor.detach(), or keep the gradient with tracejit.wrap."
        )
    value = value.detach().resolve_conj().resolve_neg()
    return torch.zeros_like(value) if value._is_zerotensor() else value


def _selecting_its_gpu(value: object) -> contextlib.AbstractContextManager[object]:
    """Selects the GPU of a PyTorch tensor, since PyTorch exports from no other."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return contextlib.nullcontext()
    return torch.cuda.device_of(value)


def _unpacked(value: Any, **options: object) -> Memory:
    """The memory behind `value.__dlpack__(**options)`, in the newest version that it knows."""
    try:
        capsule = value.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # It is from before version 1.
        if "dl_device" in options:
            raise BufferError("it is on another device, and cannot move to the CPU") from None
        capsule = value.__dlpack__(**options)
    return dlpack.unpack(capsule)


def _by_dlpack(value: Any, family: Family) -> Memory:
    """The value's own memory if `family` can read it there, and otherwise a copy on the host."""
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else dlpack.HOST
    if kind in _ON_THE_HOST:
        return _unpacked(value)
    if kind in _ON_A_GPU and index == CUDA.index and (family.device is CUDA or not CUDA.obstacle()):
        return _unpacked(value, stream=int(CUDA.card.stream))
    memory = _unpacked(value, dl_device=dlpack.HOST)
    if memory.device[0] not in _ON_THE_HOST:
        raise BufferError(f"it was asked to move to the CPU, and stayed on {memory.device}")
    return memory


def _by_cuda_interface(value: Any) -> Memory:
    interface = value.__cuda_array_interface__
    dtype, stream = np.dtype(interface["typestr"]), interface.get("stream")
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    if stream == 0:
        raise BufferError("its stream is 0, which could mean either default stream")
    if stream is not None:
        # The interface names no GPU, and each has its own default streams.
        if (index := CUDA.card.index_holding(interface["data"][0])) not in (None, CUDA.index):
            raise BufferError(f"it is on GPU {index}, and tracejit uses GPU {CUDA.index}")
        CUDA.card.order(stream, CUDA.card.stream)
    name, shape = dtype.name if dtype.isnative else dtype.str, tuple(interface["shape"])
    device = (dlpack.CUDA, CUDA.index)
    return Memory(interface["data"][0], shape, interface.get("strides"), name, device, value)


def _memory_of(value: Any, family: Family) -> Memory:
    """The value's memory, by DLPack, CUDA's array interface or NumPy's, whichever works."""
    if not hasattr(value, "__dlpack__"):
        return _by_cuda_interface(value)
    try:
        with _selecting_its_gpu(value):
            return _by_dlpack(value, family)
    except BufferError:
        if not hasattr(value, "__array__"):
            raise
    values = np.asarray(value)  # Such as one that JAX has spread over several devices.
    name = values.dtype.name if values.dtype.isnative else values.dtype.str
    return Memory(values.ctypes.data, values.shape, values.strides, name, dlpack.HOST, values)


def _in_parts(memory: Memory) -> Memory:
    """The same memory as real numbers, with strides. A complex one gets a last axis."""
    part, shape, strides = _PARTS[memory.type_name], memory.shape, memory.strides
    if memory.type_name.startswith("complex"):
        shape, strides = (*shape, 2), strides and (*strides, part.size)
    strides = strides or tuple([prod(shape[n + 1 :]) * part.size for n in range(len(shape))])
    return memory._replace(shape=shape, strides=strides, type_name=part.name)


def _from_gpu(memory: Memory, family: Family) -> FlatBase:
    """A row-major copy of a GPU's memory.

    Kernels rely on the alignment of our own buffers, so all that the elements span is copied first.
    """
    cls = TYPE_MODULES["tracejit.cuda"][FLAT][BY_NAME[memory.type_name]]
    size, count = cls._dtype.size, prod(memory.shape)
    axes = [x for x in zip(memory.shape, memory.strides or (), strict=True) if x[0] > 1]
    if any(stride % size for _, stride in axes):
        raise BufferError(f"its strides {memory.strides} are not whole elements of {size} bytes")
    extents, strides = [n for n, _ in axes], [stride // size for _, stride in axes]
    reaches = [(n - 1) * stride for n, stride in zip(extents, strides, strict=True)]
    before, span = -sum(x for x in reaches if x < 0), 1 + sum(map(abs, reaches))
    evaluate.wait(CUDA)  # The copy waits in any case. This raises what a wait should.
    buffer = CUDA.memory.duplicate(memory.address - before * size, span * size)
    flat = record(cls, g.BUFFER, (span,), (), buffer)
    if strides != [prod(extents[n + 1 :]) for n in range(len(extents))]:
        mapping = g.AffineMap(before, tuple(strides), tuple(extents[1:]))
        flat = record(cls, g.VIEW, (count,), (flat._node,), mapping)
        evaluate.evaluate(CUDA, [flat._node])
    wanted = family[cls._dtype]
    return wrap(wanted, flat._node) if family.device is CUDA else move(wanted, flat)


def _flat_copy(memory: Memory, family: Family) -> FlatBase:
    cls, count = family[BY_NAME[memory.type_name]], prod(memory.shape)
    if not count:
        return cls()
    if memory.device[0] in _ON_A_GPU:
        return _from_gpu(memory, family)
    flat = upload(cls, memory.as_numpy())
    flat._node.shape = (count,)
    return flat


def copy_in(operation: str, value: object, family: Family) -> Placement:
    """A row-major copy in a flat family. It keeps its type, except that bfloat16 is widened."""
    need_values("an array of another library")
    try:
        memory = _memory_of(_materialised(operation, value), family)
        if memory.type_name not in _PARTS:
            raise OperandError(
                f"{operation}(): this {describe(value)} holds {memory.type_name}, which tracejit "
                "lacks. Convert it to booleans, integers or floats of 16 to 64 bits first."
            )
        flat = _flat_copy(_in_parts(memory), family)
    except BufferError as error:
        raise BufferError(
            f"{operation}(): cannot read this {describe(value)}: {error}. Pass a plain, dense copy "
            "of it on the CPU."
        ) from error
    if memory.type_name == "bfloat16":
        flat = reinterpret_array(family[FLOAT32], family[UINT32](flat) << 16)
    return Placement(flat, memory.shape, memory.type_name.startswith("complex"))


def as_tensor(operation: str, value: object, cls: type[ArrayBase]) -> TensorBase:
    """A copy for the constructor of `cls`. Complex numbers get a first axis for their parts."""
    family = cls._family.flat
    flat, shape, is_complex, *_ = copy_in(operation, value, family)
    tensor = family.tensors[flat._dtype]
    if not is_complex:
        return tensor(flat, shape)
    if cls._family.form.kind != "Complex" or len(shape) > family.is_traced:
        raise OperandError(
            f"{operation}(): a {cls.__name__} cannot hold complex values of the shape {shape}. Use "
            "a Complex2f for a vector of them, or tracejit.numpy."
        )
    return tensor(flat, (*shape, 2), flip_axes=True)
