"""Element types. Each exists once, so they compare by identity.

A single value travels through the compiler as its bytes, never as a Python number, because
`0.0 == -0.0` and `nan != nan` would both corrupt a cache.
"""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

Number = bool | int | float
HostArray = NDArray[Any]


class DType:
    """An element type. `pack` and `unpack` are those of its `struct.Struct`."""

    __slots__ = (
        "bits", "highest", "is_float", "is_integer", "is_signed", "lowest",
        "name", "numpy", "pack", "size", "unpack",
    )  # fmt: skip

    def __init__(self, name: str, code: str) -> None:
        layout = struct.Struct("=" + code)
        self.name = name
        self.numpy = np.dtype(name)
        self.size = layout.size
        self.bits = 8 * layout.size
        self.pack = layout.pack
        self.unpack = layout.unpack
        self.is_float = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind in "iu"
        self.is_signed = self.numpy.kind in "if"
        self.lowest: Number = False
        self.highest: Number = True
        if self.is_float:
            self.lowest, self.highest = -math.inf, math.inf
        elif self.is_integer:
            self.lowest, self.highest = int(np.iinfo(name).min), int(np.iinfo(name).max)

    def __repr__(self) -> str:
        return self.name

    def encode(self, value: Number) -> bytes:
        """The bytes of a number in this type.

        Floats round, and overflow to infinity. An integer that does not fit raises `OverflowError`.
        """
        try:
            return self.pack(value)
        except (OverflowError, struct.error):
            if self.is_float:
                return self.pack(math.inf if value > 0 else -math.inf)
        raise OverflowError(
            f"{value} does not fit in {self.name}, which holds {self.lowest} to {self.highest}. "
            "Use a wider type, or bring the value into that range."
        )

    def decode(self, data: bytes) -> Any:
        return self.unpack(data)[0]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer type of the same width."""
        return BY_NAME[f"uint{self.bits}"]

    @property
    def signed(self) -> DType:
        """The signed integer type of the same width."""
        return BY_NAME[f"int{self.bits}"]

    @property
    def stored(self) -> DType:
        """The type of this one's elements in memory, where booleans are bytes."""
        return UINT8 if self is BOOL else self


BOOL = DType("bool", "?")
INT8 = DType("int8", "b")
UINT8 = DType("uint8", "B")
INT16 = DType("int16", "h")
UINT16 = DType("uint16", "H")
INT32 = DType("int32", "i")
UINT32 = DType("uint32", "I")
INT64 = DType("int64", "q")
UINT64 = DType("uint64", "Q")
FLOAT16 = DType("float16", "e")
FLOAT32 = DType("float32", "f")
FLOAT64 = DType("float64", "d")

BOOLS = (BOOL,)
INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64)
FLOATS = (FLOAT16, FLOAT32, FLOAT64)
REALS = INTEGERS + FLOATS
LOGICALS = BOOLS + INTEGERS
DTYPES = BOOLS + REALS
BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def working_type(dtype: DType) -> DType:
    """The type in which sums, products and derivatives of `dtype` are computed."""
    return FLOAT32 if dtype is FLOAT16 else dtype
