"""What the formulas share: their types, exact products, and float16 computed as float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import apply, select
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32

Flat = Any  # A typed flat array. Its class is only known when tracing.
Formula = Callable[..., Flat]

LN2 = math.log(2)


class Complex(NamedTuple):
    """Both parts are Float32, or both Float64. Either may have size 1 when the other does not."""

    real: Flat
    imag: Flat


def widened(formula: Formula) -> Formula:
    """Runs a formula of several steps in float32 when given float16, so that it rounds once."""

    @functools.wraps(formula)
    def wrapper(x: Flat, *others: Flat) -> Flat:
        if x._dtype is not FLOAT16:
            return formula(x, *others)
        wide = x._family[FLOAT32]
        return cast(type(x), formula(*[cast(wide, operand) for operand in (x, *others)]))

    return wrapper


def exact_fma(a: Flat, b: Flat, c: Flat) -> Flat:
    """`a * b + c`, rounded once on every machine and under any flags."""
    return apply("fma", ops.FMA, a, b, c)


def exact_product(a: Flat, b: Flat) -> tuple[Flat, Flat]:
    """The rounded product, and what the rounding dropped."""
    product = a * b
    return product, exact_fma(a, b, -product)


def either(condition: Flat, like: Flat, a: float, b: Flat) -> Flat:
    """`select` with the type of `like`, which two Python numbers would not give it."""
    return select(condition, type(like)(a), b)


def unless_nan(x: Flat, substitute: float) -> Flat:
    return select(x == x, x, substitute)
