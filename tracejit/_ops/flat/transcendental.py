"""Transcendental functions, of arrays or Python numbers. `docs/accuracy.md` lists their errors."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from tracejit._ops.flat.base import ArrayLike
from tracejit._ops.flat.elementwise import apply
from tracejit.ir import ops

T = TypeVar("T")


def exp(x: T, /) -> T:
    """e to the power `x`."""
    return apply("exp", ops.EXP, x)


def exp2(x: T, /) -> T:
    """2 to the power `x`."""
    return apply("exp2", ops.EXP2, x)


def log(x: T, /) -> T:
    """The natural logarithm."""
    return apply("log", ops.LOG, x)


def log2(x: T, /) -> T:
    """The logarithm to base 2."""
    return apply("log2", ops.LOG2, x)


def sin(x: T, /) -> T:
    """The sine of an angle in radians."""
    return apply("sin", ops.SIN, x)


def cos(x: T, /) -> T:
    """The cosine of an angle in radians."""
    return apply("cos", ops.COS, x)


def tan(x: T, /) -> T:
    """The tangent of an angle in radians."""
    return apply("tan", ops.TAN, x)


def asin(x: T, /) -> T:
    """The inverse sine."""
    return apply("asin", ops.ASIN, x)


def acos(x: T, /) -> T:
    """The inverse cosine."""
    return apply("acos", ops.ACOS, x)


def atan(x: T, /) -> T:
    """The inverse tangent."""
    return apply("atan", ops.ATAN, x)


def sinh(x: T, /) -> T:
    """The hyperbolic sine."""
    return apply("sinh", ops.SINH, x)


def cosh(x: T, /) -> T:
    """The hyperbolic cosine."""
    return apply("cosh", ops.COSH, x)


def tanh(x: T, /) -> T:
    """The hyperbolic tangent."""
    return apply("tanh", ops.TANH, x)


def asinh(x: T, /) -> T:
    """The inverse hyperbolic sine."""
    return apply("asinh", ops.ASINH, x)


def acosh(x: T, /) -> T:
    """The inverse hyperbolic cosine."""
    return apply("acosh", ops.ACOSH, x)


def atanh(x: T, /) -> T:
    """The inverse hyperbolic tangent."""
    return apply("atanh", ops.ATANH, x)


def erf(x: T, /) -> T:
    """The error function."""
    return apply("erf", ops.ERF, x)


def erfinv(x: T, /) -> T:
    """The inverse of the error function."""
    return apply("erfinv", ops.ERFINV, x)


def lgamma(x: T, /) -> T:
    """The logarithm of the magnitude of the gamma function."""
    return apply("lgamma", ops.LGAMMA, x)


def atan2(y: ArrayLike, x: ArrayLike, /) -> Any:
    """The angle of the point (x, y), from -pi to pi."""
    return apply("atan2", ops.ATAN2, y, x)


def sincos(x: T, /) -> tuple[T, T]:
    """The sine and the cosine."""
    return apply("sincos", ops.SIN, x), apply("sincos", ops.COS, x)


def sincosh(x: T, /) -> tuple[T, T]:
    """The hyperbolic sine and cosine."""
    return apply("sincosh", ops.SINH, x), apply("sincosh", ops.COSH, x)


def deg2rad(x: T, /) -> T:
    """Degrees as radians."""
    return apply("deg2rad", ops.MUL, x, math.pi / 180)


def rad2deg(x: T, /) -> T:
    """Radians as degrees."""
    return apply("rad2deg", ops.MUL, x, 180 / math.pi)
