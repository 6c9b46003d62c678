"""What the optimisers accept as settings."""

from __future__ import annotations

import math
from numbers import Real

import tracejit as tj
from tracejit._ops.flat.arguments import require_number
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, an_instance
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import leaves

Rate = float | ArrayBase | Shaped  # A learning rate, or another factor of a step.


class SettingError(ValueError, RuntimeError):
    """A setting is outside its range."""


def number(
    operation: str, name: str, value: object, least: float = 0, below: float = math.inf
) -> float:
    """A setting as a float. It must be finite, and in [least, below)."""
    if not isinstance(value, Real):
        raise OperandError(f"{operation}(): {name} is {an_instance(value)}. Pass a number.")
    if not (least <= require_number(operation, name, value) < below and math.isfinite(value)):
        limits = ["finite" if below == math.inf else f"below {below:g}"]
        limits += [f"at least {least:g}"] if least > -math.inf else []
        raise SettingError(f"{operation}(): {name} is {value}. It must be {' and '.join(limits)}.")
    return float(value)


def factor(operation: str, name: str, value: object) -> Rate:
    """Checks a factor of a step. It gives a finite float, or an untracked copy of an array."""
    if isinstance(value, Real):
        return number(operation, name, value, -math.inf)
    arrays = leaves(value) if isinstance(value, ArrayBase | Shaped) else []
    if not arrays or not tj.is_float_v(arrays[0]):
        raise OperandError(
            f"{operation}(): {name} is {an_instance(value)}. Pass a number, or an array of floats."
        )
    return tj.detach(tj.copy(value))


def single_mask(operation: str, value: object) -> FlatBase | bool:
    """Checks the `active` of a step. It gives a Python bool, or a flat mask of one element."""
    if isinstance(value, bool):
        return value
    arrays = leaves(tj.copy(value)) if isinstance(value, ArrayBase | Shaped) else []
    if len(arrays) != 1 or not tj.is_mask_v(arrays[0]):
        raise OperandError(f"{operation}(): active is {an_instance(value)}. Pass a bool or a Bool.")
    if len(arrays[0]) != 1:
        raise SizeError(
            f"{operation}(): active has {len(arrays[0])} elements, and switches the whole step. "
            "Reduce it with all() or any()."
        )
    return arrays[0]
