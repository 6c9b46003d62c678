"""Mathematical constants, and the limits of each float type."""

from __future__ import annotations

import math

import numpy as np

from tracejit._ops.flat.base import ArrayBase
from tracejit._ops.flat.errors import OperandError
from tracejit.ir.dtypes import FLOAT64

_FloatOrType = ArrayBase | float | type

e, inf, nan = math.e, math.inf, math.nan
pi, two_pi, four_pi = math.pi, 2 * math.pi, 4 * math.pi
inv_pi, inv_two_pi, inv_four_pi = 1 / pi, 1 / two_pi, 1 / four_pi
# Written out, since taking roots of rounded values can miss the nearest float.
sqrt_pi, sqrt_two_pi, sqrt_four_pi = 1.772453850905516, 2.5066282746310007, 3.544907701811032
inv_sqrt_pi, inv_sqrt_two_pi = 0.5641895835477563, 0.3989422804014327
inv_sqrt_four_pi = inv_sqrt_pi / 2
sqrt_two, inv_sqrt_two = math.sqrt(2), math.sqrt(0.5)
log_two, inv_log_two = math.log(2), 1.4426950408889634


def _limits(operation: str, arg: object) -> np.finfo[np.floating]:
    dtype = FLOAT64 if arg is float or isinstance(arg, float) else getattr(arg, "_dtype", None)
    if dtype is None or not dtype.is_float:
        name = (arg if isinstance(arg, type) else type(arg)).__name__
        raise OperandError(f"{operation}(): this takes a float type or array, not {name}.")
    return np.finfo(dtype.numpy)


def epsilon(arg: _FloatOrType, /) -> float:
    """The largest relative error of one rounding: half the gap above 1."""
    return float(_limits("epsilon", arg).epsneg)


def one_minus_epsilon(arg: _FloatOrType, /) -> float:
    """The largest value below 1."""
    return 1 - float(_limits("one_minus_epsilon", arg).epsneg)


def recip_overflow(arg: _FloatOrType, /) -> float:
    """The largest value whose reciprocal overflows."""
    return 2.0 ** -_limits("recip_overflow", arg).maxexp


def smallest(arg: _FloatOrType, /) -> float:
    """The smallest positive value that is not subnormal."""
    return float(_limits("smallest", arg).smallest_normal)


def largest(arg: _FloatOrType, /) -> float:
    """The largest finite value."""
    return float(_limits("largest", arg).max)
