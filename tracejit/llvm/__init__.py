"""Array types that run on the CPU."""

from tracejit.arrays.flat import flat_types
from tracejit.llvm import ad
from tracejit.runtime.cpu import CPU

Bool, Int8, UInt8, Int16, UInt16, Int, UInt, Int64, UInt64, Float16, Float, Float64 = flat_types(
    __name__, CPU, differentiable=False
)
Int32, UInt32, Float32 = Int, UInt, Float

__all__ = [
    "Bool",
    "Float",
    "Float16",
    "Float32",
    "Float64",
    "Int",
    "Int16",
    "Int32",
    "Int64",
    "Int8",
    "UInt",
    "UInt16",
    "UInt32",
    "UInt64",
    "UInt8",
    "ad",
]
