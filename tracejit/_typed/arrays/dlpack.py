"""DLPack's capsules, as version 1 of its C interface lays them out. Nothing here knows our arrays.

No function of ours is ever a destructor or a deleter, since those run in any thread, with an
exception pending, or after the interpreter has gone. NumPy makes the capsules that we give, and a
capsule that we get is only read, so that its own destructor still frees it.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import Shape

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # Kinds of device.
HOST = (CPU, 0)
VERSION = (1, 0)
_IS_COPIED = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# With prototypes of their own, since those of `ctypes.pythonapi` belong to every library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    """Elements on some device, which are there for as long as the `owner` lives."""

    address: int  # Of the first element.
    shape: Shape
    strides: tuple[int, ...] | None  # In bytes. None stands for row-major order.
    type_name: str  # As NumPy spells it, or "bfloat16".
    device: tuple[int, int]
    owner: object

    def interface(self, is_writable: bool) -> dict[str, object]:
        """What NumPy's array interface and CUDA's have in common."""
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": np.dtype(self.type_name).str,
            "data": (self.address, not is_writable),
        }

    def as_numpy(self, is_writable: bool = False) -> HostArray:
        """A NumPy array over the memory. Unless that is the host's, it must never be read."""
        interface = self.interface(is_writable)
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


def _opened(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    """The structures inside a capsule: its tensor, and from version 1 on, the header round it."""
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError(f"its __dlpack__() gave {capsule!r}, which is no unused DLPack capsule")
    header = _Versioned.from_address(_pointer_of(capsule, name))
    if header.major != VERSION[0]:
        raise BufferError(f"it has version {header.major} of DLPack, and tracejit reads 0 and 1")
    return header.tensor, header


def pack(memory: Memory, is_copy: bool, max_version: tuple[int, int] | None) -> object:
    """A capsule for the memory. Only a copy is writable, though only version 1 can say so."""
    if max_version is not None and max_version[0] >= VERSION[0] and _NUMPY_HAS_VERSIONS:
        capsule = memory.as_numpy(is_writable=is_copy).__dlpack__(max_version=VERSION)
    else:
        capsule = memory.as_numpy(is_writable=True).__dlpack__()
    tensor, header = _opened(capsule)
    tensor.device[:] = memory.device
    if 0 in memory.shape:
        tensor.data = None
    if header is not None and is_copy:
        header.flags |= _IS_COPIED
    return capsule


def unpack(capsule: object) -> Memory:
    """The memory that a capsule describes. The capsule stays its owner."""
    tensor, _ = _opened(capsule)
    kind = _KINDS.get(tensor.code, f"DLPack's type {tensor.code} of width ")
    name = "bool" if (tensor.code, tensor.bits) == (_BOOL, 8) else f"{kind}{tensor.bits}"
    name += f" x {tensor.lanes}" if tensor.lanes != 1 else ""
    axes, strides = range(tensor.ndim), None
    if tensor.strides:
        strides = tuple([tensor.strides[axis] * tensor.bits // 8 for axis in axes])
    shape = tuple([tensor.shape[axis] for axis in axes])
    address = (tensor.data or 0) + tensor.byte_offset
    return Memory(address, shape, strides, name, (tensor.device[0], tensor.device[1]), capsule)
