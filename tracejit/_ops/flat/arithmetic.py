"""Elementwise arithmetic. Every function also takes plain Python numbers."""

from __future__ import annotations

import builtins
from typing import Any, TypeGuard, TypeVar

import numpy as np

from tracejit._ops.flat.arguments import plain_array, require_number
from tracejit._ops.flat.base import MAX_SIZE, ArrayBase, ArrayLike, FlatBase, an_instance
from tracejit._ops.flat.convert import NUMBERS
from tracejit._ops.flat.create import identity, ones_like
from tracejit._ops.flat.elementwise import (
    apply,
    approximates,
    check_accepts,
    fast_form,
    has_untyped,
    most_nested,
    promote,
    require_operands,
    select,
    through_tensors,
)
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.evaluation import width
from tracejit.ir import ops

T = TypeVar("T")

# Each multiplication adds half an ULP, so beyond this exponent the general routine is better.
_MOST_MULTIPLIED = 16


def abs(x: T, /) -> T:
    """The magnitude. That of the most negative integer wraps round to itself."""
    return apply("abs", ops.ABS, x)


def minimum(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The smaller value, or NaN if either is. -0 is below +0."""
    return apply("minimum", ops.MIN, a, b)


def maximum(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The larger value, or NaN if either is. +0 is above -0."""
    return apply("maximum", ops.MAX, a, b)


def fmin(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The smaller value. A NaN is passed over."""
    return apply("fmin", ops.FMIN, a, b)


def fmax(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The larger value. A NaN is passed over."""
    return apply("fmax", ops.FMAX, a, b)


def sqrt(x: T, /) -> T:
    """The square root. It is correctly rounded, except on a GPU under `JitFlag.FastMath`."""
    return apply("sqrt", ops.SQRT, x)


def cbrt(x: T, /) -> T:
    """The cube root."""
    return apply("cbrt", ops.CBRT, x)


def hypot(a: ArrayLike, b: ArrayLike, /) -> Any:
    """`sqrt(a*a + b*b)`, with no overflow or underflow on the way."""
    return apply("hypot", ops.HYPOT, a, b)


def round(x: T, /) -> T:
    """The nearest integer, as a float. Ties go to the even one."""
    return apply("round", ops.ROUND, x)


def trunc(x: T, /) -> T:
    """Rounds towards zero."""
    return apply("trunc", ops.TRUNC, x)


def floor(x: T, /) -> T:
    """Rounds down."""
    return apply("floor", ops.FLOOR, x)


def ceil(x: T, /) -> T:
    """Rounds up."""
    return apply("ceil", ops.CEIL, x)


def clip(value: ArrayLike, min: ArrayLike, max: ArrayLike) -> Any:
    """`value`, kept between `min` and `max`. NaN stays NaN."""
    return apply("clip", ops.MIN, apply("clip", ops.MAX, value, min), max)


def fma(a: Any, b: Any, c: Any, /) -> Any:
    """`a * b + c`, rounded once. With `JitFlag.FastMath`, twice on CPUs that cannot do that."""
    if type(a) is type(b) is type(c) and isinstance(a, FlatBase) and a._dtype.is_float:
        return apply("fma", fast_form(ops.FMA, type(a)), a, b, c)
    if (nested := most_nested((a, b, c))) is not None and nested._family.is_algebra:
        require_operands("fma", a, b, c)
        return a * b + c
    if not _holds_floats(a):
        a, b, c = promote("fma", a, b, c)
        if all(isinstance(x, int) for x in (a, b, c)):
            return a * b + c
    return apply("fma", fast_form(ops.FMA, type(a)) if _holds_floats(a) else ops.FMA, a, b, c)


def _holds_floats(value: object) -> TypeGuard[ArrayBase]:
    return isinstance(value, ArrayBase) and value._dtype.is_float


def lerp(a: ArrayLike, b: ArrayLike, t: ArrayLike) -> Any:
    """From `a` at `t = 0` to `b` at `t = 1`, exactly at both."""
    if (nested := most_nested((a, b, t))) is None or not nested._family.is_algebra:
        is_promoted = type(a) is type(b) and _holds_floats(a)
        a, b, t = (a, b, t) if is_promoted else promote("lerp", a, b, t)
    return fma(b, t, fma(apply("lerp", ops.NEG, a), t, a))


def _either(condition: object, like: object, a: int, b: int) -> Any:
    """`select(condition, a, b)`, in the type of `like`."""
    if has_untyped([like]):
        return through_tensors("select", lambda x, y: _either(x, y, a, b), (condition, like))
    cls: Any = type(like)
    if cls is not bool and isinstance(like, int | np.unsignedinteger):
        cls = int  # Its own class may not hold the answer.
    return select(condition, cls(a), cls(b))


def step(a: ArrayLike, b: ArrayLike, /) -> Any:
    """0 where `a < b`, and 1 elsewhere."""
    a, b = promote("step", a, b)
    return _either(apply("step", ops.LT, a, b), a, 0, 1)


def sign(x: T, /) -> T:
    """1 where `x >= 0`, either zero included, and -1 elsewhere."""
    non_negative = apply("sign", ops.GE, x, 0)
    if isinstance(x, ArrayBase) and not x._dtype.is_signed:
        return ones_like(x)
    return _either(non_negative, x, 1, -1)


def mulsign(a: object, b: ArrayLike, /) -> Any:
    """`a * sign(b)`."""
    a, b = promote("mulsign", a, b)
    return select(apply("mulsign", ops.GE, b, 0), a, apply("mulsign", ops.NEG, a))


def copysign(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The magnitude of `a` with the sign bit of `b`."""
    a, b = promote("copysign", a, b)
    if a._dtype.is_integer if isinstance(a, ArrayBase) else type(a) is type(b) is int:
        return mulsign(abs(a), b)
    return apply("copysign", ops.COPYSIGN, a, b)


def square(x: T, /) -> T:
    """`x * x`."""
    return x * x if isinstance(x, int) else apply("square", ops.MUL, x, x)  # type: ignore[return-value]


def rcp(x: T, /) -> T:
    """`1 / x`."""
    if isinstance(x, FlatBase) and approximates(type(x)):
        return apply("rcp", ops.FAST_RCP, x)
    return apply("rcp", ops.DIV, 1, x)


def rsqrt(x: T, /) -> T:
    """`1 / sqrt(x)`."""
    if isinstance(x, FlatBase) and approximates(type(x)):
        return apply("rsqrt", ops.FAST_RSQRT, x)
    return rcp(apply("rsqrt", ops.SQRT, x))


def power(x: object, y: object, /) -> Any:
    """`x ** y`. Small whole exponents become multiplications."""
    if isinstance(y, np.ndarray) and not y.ndim:
        y = plain_array("power", y)[()]
    if isinstance(x, int) and isinstance(y, ArrayBase):
        x = require_number("power", "the base", x)
    if not isinstance(x, ArrayBase) or not isinstance(y, NUMBERS):
        return apply("power", ops.POW, x, y)
    check_accepts("power", ops.MUL, type(x))
    is_matrix = x._family.form.kind == "Matrix"
    most = MAX_SIZE if is_matrix else _MOST_MULTIPLIED
    if x._dtype.is_float and not (-most <= y <= most and y == int(y)):
        return apply("power", ops.POW, x, y)
    if not x._dtype.is_float and not hasattr(y, "__index__"):
        return power(promote("power", x, y)[0], y)
    if y < 0 and not x._dtype.is_float:
        raise OperandError(
            f"power(): {an_instance(x)} cannot be raised to {y}. Convert it first, as in Float(x)."
        )
    # The reciprocal comes first, or a result that is merely tiny would pass through infinity.
    factor: Any = rcp(x) if y < 0 else +x
    result, exponent = None, builtins.abs(int(y))
    while exponent:
        if exponent & 1:
            result = factor if result is None else result * factor
        factor, exponent = factor * factor, exponent >> 1
    if result is None:
        return identity(type(x), width(x)) if is_matrix else ones_like(x)
    return result


def safe_sqrt(x: T, /) -> T:
    """`sqrt`, with negative values taken as 0."""
    return apply("safe_sqrt", ops.SQRT, apply("safe_sqrt", ops.MAX, x, 0))


def _unit(operation: str, x: object) -> ArrayBase | float:
    """`clip(x, -1, 1)`, in the order that gives the derivative to the bounds at both ends."""
    return apply(operation, ops.MIN, 1, apply(operation, ops.MAX, x, -1))


def safe_asin(x: T, /) -> T:
    """`asin`, with `x` clipped to its domain."""
    return apply("safe_asin", ops.ASIN, _unit("safe_asin", x))


def safe_acos(x: T, /) -> T:
    """`acos`, with `x` clipped to its domain."""
    return apply("safe_acos", ops.ACOS, _unit("safe_acos", x))
