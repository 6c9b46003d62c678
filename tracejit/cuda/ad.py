"""The GPU types for programs that take derivatives. They do not track any yet."""

from tracejit.arrays.flat import flat_types
from tracejit.runtime.cuda import CUDA
from tracejit.tensors.tensor import tensor_types

Bool, Int8, UInt8, Int16, UInt16, Int, UInt, Int64, UInt64, Float16, Float, Float64 = flat_types(
    __name__, CUDA, differentiable=True
)
Int32, UInt32, Float32 = Int, UInt, Float
(
    TensorXb, TensorXi8, TensorXu8, TensorXi16, TensorXu16, TensorXi, TensorXu, TensorXi64,
    TensorXu64, TensorXf16, TensorXf, TensorXf64,
) = tensor_types(__name__, Float._family)  # fmt: skip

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
    "TensorXb",
    "TensorXf",
    "TensorXf16",
    "TensorXf64",
    "TensorXi",
    "TensorXi16",
    "TensorXi64",
    "TensorXi8",
    "TensorXu",
    "TensorXu16",
    "TensorXu64",
    "TensorXu8",
    "UInt",
    "UInt16",
    "UInt32",
    "UInt64",
    "UInt8",
]
