"""The linear layer, and the elementwise layers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

from tracejit._ops.flat.arguments import require_number, shown
from tracejit._ops.flat.arithmetic import fma
from tracejit._ops.flat.base import ArrayBase, an_instance, describe, require_type
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import schedule
from tracejit._ops.flat.transcendental import exp, exp2, tanh
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.nested.cooperative import CoopVec
from tracejit._typed.tensors.shapes import reshape
from tracejit._typed.tensors.tensor import Tensor, matmul
from tracejit.ir.dtypes import FLOAT32, DType
from tracejit.nn.modules import UNKNOWN, Layer, Stage, require_features
from tracejit.nn.views import MatrixView, affine, as_view, multiply
from tracejit.random.generator import Generator

Constant = float | ArrayBase


class Linear(Layer):
    """`weights @ x + bias`. A tensor has the features along its last axis but one.

    With -1, `in_features` is whatever comes in, and `out_features` is the same as that. `alloc`
    draws the weights uniformly, up to `1 / sqrt(out_features)` in size, and zeroes the bias.
    """

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"weights": object, "bias": object}

    def __init__(self, in_features: int = -1, out_features: int = -1, bias: bool = True) -> None:
        self.config = (
            require_features("Linear", "in_features", in_features),
            require_features("Linear", "out_features", out_features),
            bool(bias),
        )
        self.weights: Tensor | MatrixView | None = None
        self.bias: Tensor | MatrixView | None = None

    def _alloc(self, dtype: type[ArrayBase], size: int, rng: Generator, /) -> tuple[Self, int]:
        if not (issubclass(dtype, Tensor) and dtype._dtype.is_float and dtype._family.is_traced):
            raise OperandError(
                f"alloc(): the weights cannot be a {dtype.__module__}.{dtype.__name__}. Pass a "
                "traced tensor type of floats, such as tracejit.auto.ad.TensorXf."
            )
        columns, rows, has_bias = self.config
        if (columns := size if columns == UNKNOWN else columns) < 0:
            raise SizeError(
                f"alloc(): nothing says how many inputs {self} has. Pass the network's as `size`."
            )
        rows = columns if rows == UNKNOWN else rows
        bound, result = math.sqrt(1 / rows), copy.copy(self)
        result.config = (columns, rows, has_bias)
        result.weights = dtype(rng.uniform(dtype._family[FLOAT32], (rows, columns), -bound, bound))
        result.bias = zeros(dtype, rows) if has_bias else None
        schedule(result.weights)  # Or each kernel would draw them again.
        return result, rows

    def _views(self) -> tuple[MatrixView, MatrixView | None]:
        if self.weights is None:
            raise RuntimeError(
                f"Linear(): {self} has no weights yet. Use the network that alloc() returns, as in "
                "net = net.alloc(TensorXf, size)."
            )
        bias = None if self.bias is None else as_view("Linear", self.bias)
        return as_view("Linear", self.weights), bias

    def _stage(self) -> Stage:
        return Stage(multiply, *affine("Linear", *self._views()))

    def _on_array(self, x: ArrayBase) -> Tensor:
        if not isinstance(x, Tensor):
            raise OperandError(f"Linear(): got {an_instance(x)}. Wrap it, as in nn.CoopVec(x).")
        matrix, bias = self._views()
        weights = matrix._as_matrix("Linear")
        if x.shape[-2:][:1] != weights.shape[1:]:
            raise SizeError(
                f"Linear(): this takes {weights.shape[1]} features, and the tensor has the shape "
                f"{x.shape}. Put the features first, and the samples last."
            )
        product = matmul(weights, x)
        if bias is None:
            return product
        column = (weights.shape[0], 1)[: x.ndim]
        return product + reshape(bias._as_matrix("Linear"), column)

    def __repr__(self) -> str:
        columns, rows, has_bias = self.config
        return f"{describe(self)}({columns}, {rows}{'' if has_bias else ', bias=False'})"


def _require_constant(operation: str, name: str, value: Constant) -> Constant:
    return value if isinstance(value, ArrayBase) else require_number(operation, name, value)


def _adapted(operation: str, constant: Constant, x: ArrayBase) -> Constant:
    """Gives an array `constant` the precision of the input `x`, as a number would get."""
    if isinstance(constant, ArrayBase) and x._dtype.is_float:
        return convert(operation, constant._family[x._dtype], constant)
    return constant


def _elementwise(
    options: tuple[str, Callable[..., FlatArray], tuple[str | None, ...]],
    inputs: Sequence[FlatArray],
    parameters: Sequence[FlatArray],
) -> list[FlatArray]:
    """The formula of an `_Elementwise`. A constant is a `hex()`, or None for a parameter."""
    operation, function, numbers = options
    arrays = iter([_adapted(operation, x, inputs[0]) for x in parameters])
    constants = [next(arrays) if x is None else float.fromhex(x) for x in numbers]
    return [function(x, *constants) for x in inputs]


class _Elementwise(Layer):
    """Applies `_function` to each component, with the attributes that `_unpacked` names."""

    _function: ClassVar[Callable[..., ArrayBase]]
    _unpacked: ClassVar[tuple[str, ...]] = ()  # They are no matrices, so `pack` leaves them.

    def _constants(self) -> list[Constant]:
        return [_require_constant(describe(self), x, getattr(self, x)) for x in self._unpacked]

    def _stage(self) -> Stage | None:
        constants = self._constants()
        arrays = [x for x in constants if isinstance(x, FlatArray) and x._family.is_traced]
        numbers = tuple([x.hex() if isinstance(x, float) else None for x in constants])
        if numbers.count(None) != len(arrays):
            return None
        return Stage(_elementwise, (describe(self), type(self)._function, numbers), arrays)

    def _on_array(self, x: ArrayBase) -> ArrayBase:
        constants = [_adapted(describe(self), constant, x) for constant in self._constants()]
        result = type(self)._function(x, *constants)
        return CoopVec(result) if isinstance(x, CoopVec) else result

    def __repr__(self) -> str:
        values = [shown(getattr(self, name)) for name in self._unpacked]
        return f"{describe(self)}({', '.join(values)})"


def _is_cut(x: ArrayBase) -> ArrayBase:
    """Where a rectifier is on its lower branch. At 0, that only matters for the derivative."""
    return x <= 0 if isinstance(x, Tensor) else x < 0


class ReLU(_Elementwise):
    """`x`, or 0 where that is negative."""

    @staticmethod
    def _function(x: ArrayBase) -> ArrayBase:
        return select(_is_cut(x), 0, x)


class LeakyReLU(_Elementwise):
    """`x`, or `negative_slope * x` where `x` is negative. The slope is a number or an array."""

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"negative_slope": object}
    _unpacked = ("negative_slope",)

    def __init__(self, negative_slope: Constant = 0.01) -> None:
        self.negative_slope = _require_constant("LeakyReLU", "negative_slope", negative_slope)

    @staticmethod
    def _function(x: ArrayBase, slope: Constant) -> ArrayBase:
        return select(_is_cut(x), x * slope, x)


class Exp(_Elementwise):
    """e to the power of each component."""

    _function = staticmethod(exp)


class Exp2(_Elementwise):
    """2 to the power of each component."""

    _function = staticmethod(exp2)


class Tanh(_Elementwise):
    """The hyperbolic tangent of each component."""

    _function = staticmethod(tanh)


class ScaleAdd(_Elementwise):
    """`x * scale + offset`. Each is a number or an array, and None leaves it out."""

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"scale": object, "offset": object}
    _unpacked = ("scale", "offset")
    _function = staticmethod(fma)

    def __init__(self, scale: Constant | None = None, offset: Constant | None = None) -> None:
        self.scale = _require_constant("ScaleAdd", "scale", 1 if scale is None else scale)
        self.offset = _require_constant("ScaleAdd", "offset", 0 if offset is None else offset)


def _converted(
    dtype: DType, inputs: Sequence[FlatArray], parameters: Sequence[FlatArray]
) -> list[FlatArray]:
    return [x._family[dtype](x) for x in inputs]


class Cast(Layer):
    """Converts to the element type of `dtype`, which is any array type."""

    def __init__(self, dtype: type[ArrayBase] | None = None) -> None:
        if dtype is not None:
            require_type("Cast", dtype)
        self.dtype = dtype

    def _element_type(self) -> DType:
        require_type("Cast", self.dtype)
        assert self.dtype is not None
        return self.dtype._dtype

    def _stage(self) -> Stage:
        return Stage(_converted, self._element_type())

    def _on_array(self, x: ArrayBase) -> ArrayBase:
        return convert("Cast", x._family[self._element_type()], x)

    def __repr__(self) -> str:
        return f"{describe(self)}({getattr(self.dtype, '__name__', '')})"
