"""Converts the arguments of an eager call to NumPy's values, and its result back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tracejit.numpy.core import Array, host_only
from tracejit.numpy.host_views import MOST, HostValues, is_eager, small_values
from tracejit.numpy.promotion import PARTS, REAL_SCALARS, family_on

HostOperand: TypeAlias = HostValues | complex  # NumPy's array or scalar, or a Python number.

PYTHON_NUMBERS = frozenset({bool, int, float, complex})
NUMPY_SCALARS = frozenset({dtype.type for dtype in PARTS})
REAL_NUMBERS = REAL_SCALARS | {bool, int, float}
# What NumPy raises for a call that it does not take. The lazy function then says why.
REFUSALS = (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError, AttributeError)


def operand(value: Any, computes: bool = False, most: int = MOST) -> Any:
    """The value as NumPy's array or a number, or None if it has no small form on the host.

    `computes` and `most` are as for `small_values`.
    """
    kind = type(value)
    if kind is Array.public or kind is Array.scalar:
        return small_values(value, computes, most)
    if kind in PYTHON_NUMBERS or kind in NUMPY_SCALARS:
        return value
    if kind is list or kind is tuple:
        is_flat = len(value) <= MOST and PYTHON_NUMBERS.issuperset(map(type, value))
        value = np.array(value) if is_flat else None
    is_plain = type(value) is np.ndarray and value.size <= most and value.dtype in PARTS
    return value if is_plain else None


def operands(values: Sequence[Any], computes: bool = False, most: int = MOST) -> list[Any] | None:
    """`operand` of each value, or None if any has none. Nothing is evaluated if one is large."""
    found, is_ours = [], False
    if computes and len(values) > 1 and any([getattr(x, "size", 0) > most for x in values]):
        return None
    for value in values:
        if type(value) is Array.public or type(value) is Array.scalar:
            is_ours = True
            if (value := small_values(value, computes, most)) is None:
                return None
        elif type(value) not in PYTHON_NUMBERS and (value := operand(value, False, most)) is None:
            return None
        found.append(value)
    return found if is_ours or is_eager(family_on("asarray", None)) else None


def result(values: HostValues) -> Array:
    """The array for a result of NumPy's. A view is copied, and a 0-d array becomes a scalar."""
    if type(values) is not np.ndarray:
        return host_only(values)
    if not values.ndim:
        return host_only(values[()])
    return host_only(values if values.base is None else values.copy("K"))


def is_small_together(*values: HostOperand) -> bool:
    """Whether the values broadcast to a small shape."""
    size = 1
    for value in values:
        if type(value) is np.ndarray:
            size *= value.size
    return size <= MOST or np.broadcast(*values).size <= MOST
