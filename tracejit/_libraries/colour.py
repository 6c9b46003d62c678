"""The sRGB curve (IEC 61966-2-1), and Björn Ottosson's Oklab."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tracejit._ops.flat import arithmetic
from tracejit._ops.flat.arithmetic import cbrt, fma, mulsign, power
from tracejit._ops.flat.base import ArrayBase, FlatBase, an_instance, describe, require_typed
from tracejit._ops.flat.convert import NUMBERS
from tracejit._ops.flat.elementwise import select, takes_untyped
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._typed.tensors.core import TensorBase
from tracejit._typed.tensors.shapes import stack
from tracejit.ir.dtypes import HostArray

__all__ = ["linear_srgb_to_oklab", "linear_to_srgb", "oklab_to_linear_srgb", "srgb_to_linear"]

T = TypeVar("T")
A = TypeVar("A", bound=ArrayBase)

_RGB_TO_CONES = np.array(
    [
        [0.4122214708, 0.5363325363, 0.0514459929],
        [0.2119034982, 0.6806995451, 0.1073969566],
        [0.0883024619, 0.2817188376, 0.6299787005],
    ]
)
_ROOTS_TO_LAB = np.array(
    [
        [0.2104542553, 0.7936177850, -0.0040720468],
        [1.9779984951, -2.4285922050, 0.4505937099],
        [0.0259040371, 0.7827717662, -0.8086757660],
    ]
)
_CONES_TO_RGB, _LAB_TO_ROOTS = np.linalg.inv(_RGB_TO_CONES), np.linalg.inv(_ROOTS_TO_LAB)


@takes_untyped
def srgb_to_linear(x: T, clip: bool = True) -> T:
    """Decodes sRGB, after clipping it to [0, 1]. Without `clip`, the curve is continued as odd."""

    def curve(x: T) -> T:
        return power(fma(x, 1 / 1.055, 0.055 / 1.055), 2.4)

    return _transfer("srgb_to_linear", x, clip, 0.04045, 1 / 12.92, curve)


@takes_untyped
def linear_to_srgb(x: T, clip: bool = True) -> T:
    """Encodes as sRGB, after clipping to [0, 1]. Without `clip`, the curve is continued as odd."""

    def curve(x: T) -> T:
        return fma(power(x, 1 / 2.4) - 1, 1.055, 1)  # In this form, white stays exactly 1.

    return _transfer("linear_to_srgb", x, clip, 0.0031308, 12.92, curve)


def _transfer(
    operation: str, x: Any, clip: bool, knee: float, slope: float, curve: Callable[[T], T]
) -> T:
    """A line up to the knee, and the curve beyond."""
    if not isinstance(x, NUMBERS) and require_typed(operation, "x", x)._family.is_algebra:
        raise OperandError(f"{operation}(): {an_instance(x)} is no colour. Pass its .array.")
    if clip:
        # Unlike `clip`, this keeps the derivative at both black and white.
        x = select(x < 0, 0.0, select(x > 1, 1.0, x))
        return select(x <= knee, x * slope, curve(x))
    size = arithmetic.abs(x)
    return select(size <= knee, x * slope, mulsign(curve(size), x))


@takes_untyped
def linear_srgb_to_oklab(value: A) -> A:
    """Lightness, green to red, and blue to yellow, from linear RGB. A fourth channel is kept.

    The channels are a vector's components, or a tensor's last axis.
    """
    return _converted("linear_srgb_to_oklab", value, _RGB_TO_CONES, cbrt, _ROOTS_TO_LAB)


@takes_untyped
def oklab_to_linear_srgb(value: A) -> A:
    """The inverse of `linear_srgb_to_oklab`."""
    return _converted(
        "oklab_to_linear_srgb", value, _LAB_TO_ROOTS, lambda x: x * x * x, _CONES_TO_RGB
    )


def _converted(
    operation: str,
    value: Any,
    first: HostArray,
    bend: Callable[[ArrayBase | float], ArrayBase | float],
    second: HostArray,
) -> Any:
    """`second @ bend(first @ colour)`, on the first three channels."""
    family = require_typed(operation, "the colour", value)._family
    is_lanes = isinstance(value, FlatBase) and family.is_traced
    if is_lanes or family.is_algebra or not value._dtype.is_float:
        raise OperandError(
            f"{operation}(): this takes a vector or a tensor of floats, not {describe(value)}. "
            "Use an Array3f or a TensorXf."
        )
    is_tensor = isinstance(value, TensorBase)
    count = (value.shape or (0,))[-1] if is_tensor else len(value)
    if count not in (3, 4):
        raise SizeError(
            f"{operation}(): {an_instance(value)} of shape {value.shape} has {count} channels. "
            f"Give 3 or 4, along its {'last' if is_tensor else 'first'} axis."
        )
    channels = [value[..., i] if is_tensor else value[i] for i in range(count)]
    channels[:3] = _product(second, [bend(x) for x in _product(first, channels[:3])])
    return stack(channels, axis=-1) if is_tensor else type(value)(*channels)


def _product(matrix: HostArray, vector: list[ArrayBase | float]) -> list[ArrayBase | float]:
    x, y, z = vector
    return [fma(x, a, fma(y, b, z * c)) for a, b, c in matrix.tolist()]
