"""Array types that run on an NVIDIA GPU."""

from tracejit.arrays.base import require_integer
from tracejit.arrays.flat import flat_types
from tracejit.cuda import ad
from tracejit.runtime.cuda import CUDA
from tracejit.tensors.tensor import tensor_types

Bool, Int8, UInt8, Int16, UInt16, Int, UInt, Int64, UInt64, Float16, Float, Float64 = flat_types(
    __name__, CUDA, differentiable=False
)
Int32, UInt32, Float32 = Int, UInt, Float
(
    TensorXb, TensorXi8, TensorXu8, TensorXi16, TensorXu16, TensorXi, TensorXu, TensorXi64,
    TensorXu64, TensorXf16, TensorXf, TensorXf64,
) = tensor_types(__name__, Float._family)  # fmt: skip


def set_device(index: int, /) -> None:
    """Chooses the GPU for this process, before any array is on one. The default is 0."""
    CUDA.choose(require_integer("set_device", "the index", index))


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
    "ad",
    "set_device",
]
