"""The GPU types for programs that take derivatives. They do not track any yet."""

from tracejit.arrays.flat import flat_types
from tracejit.runtime.cuda import CUDA

Bool, Int8, UInt8, Int16, UInt16, Int, UInt, Int64, UInt64, Float16, Float, Float64 = flat_types(
    __name__, CUDA, differentiable=True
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
]
