"""What formulas share: `Complex`, exact products, and the decorators that wrap a formula.

`widened` computes float16 as float32. `with_partials` gives a formula its derivative in closed
form, since differentiating its steps would be wrong wherever they read bits, fold a sign or pick
out a special value, as most do at zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.custom_derivatives import Rule, by_rule
from tracejit._ops.flat.elementwise import apply, select
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32

Formula = Callable[..., FlatBase]
MixedFormula = Callable[..., Any]  # Its operands and its result are flat arrays or `Complex`.

LN2 = math.log(2)


class Complex(NamedTuple):
    """Both parts are Float32, or both Float64. Either may have size 1 when the other does not."""

    real: FlatBase
    imag: FlatBase


def widened(formula: Formula) -> Formula:
    """Runs a formula of several steps in float32 when given float16, so that it rounds once."""

    @functools.wraps(formula)
    def wrapper(x: FlatBase, *others: FlatBase) -> FlatBase:
        if x._dtype is not FLOAT16:
            return formula(x, *others)
        wide = x._family[FLOAT32]
        return cast(type(x), formula(*[cast(wide, operand) for operand in (x, *others)]))

    return wrapper


def exact_fma(a: FlatBase, b: FlatBase, c: FlatBase) -> FlatBase:
    """`a * b + c`, rounded once on every machine and under any flags."""
    return apply("fma", ops.FMA, a, b, c)


def exact_product(a: FlatBase, b: FlatBase) -> tuple[FlatBase, FlatBase]:
    """The rounded product, and what the rounding dropped."""
    product = a * b
    return product, exact_fma(a, b, -product)


def either(condition: FlatBase, like: FlatBase, a: float, b: FlatBase | float) -> FlatBase:
    """`select` with the type of `like`, which two Python numbers would not give it."""
    return select(condition, type(like)(a), b)


def unless_nan(x: FlatBase, substitute: float) -> FlatBase:
    return select(x == x, x, substitute)


def scaled(x: FlatBase, factor: FlatBase) -> FlatBase:
    """A product in which zero times anything is zero."""
    return apply("scale", ops.SCALE, x, factor)


def _weighted(
    weights: Sequence[FlatBase | None], values: Sequence[FlatBase | None]
) -> FlatBase | None:
    """The sum of the values times their weights. None stands for zero, in the result too."""
    pairs = zip(values, weights, strict=True)
    terms = [scaled(x, weight) for x, weight in pairs if x is not None and weight is not None]
    return functools.reduce(operator.add, terms) if terms else None


class _Partials(Rule):
    """The derivative of an elementwise formula, from a partial for each operand."""

    def __init__(self, partials: Sequence[MixedFormula | None], are_complex: list[bool]) -> None:
        self._partials, self._are_complex = partials, are_complex
        self.key = (*partials, *are_complex)

    def _grouped(self, flats: Sequence[Any]) -> list[Any]:
        """An item for each operand: the two of a complex operand are paired in a `Complex`."""
        rest = iter(flats)
        return [Complex(next(rest), next(rest)) if x else next(rest) for x in self._are_complex]

    def _columns(self, saved: list[FlatBase], used: list[bool]) -> list[list[FlatBase | None]]:
        """For each flat operand, the partial derivative of each part of the result."""
        operands = self._grouped(saved)
        columns: list[list[FlatBase | None]] = []
        for partial, needs in zip(self._partials, self._grouped(used), strict=True):
            is_complex = type(needs) is Complex
            if not partial or not any(needs if is_complex else [needs]):
                columns += [[None] * (1 + any(self._are_complex))] * (1 + is_complex)
            elif not any(self._are_complex):
                columns.append([partial(*operands)])
            else:
                real, imag = partial(*operands)
                columns += [[real, imag], [-imag, real]][: 1 + is_complex]
        return columns

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
        columns = self._columns(saved, [x is not None for x in tangents])
        return [_weighted(row, tangents) for row in zip(*columns, strict=True)]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[FlatBase | None]:
        return [_weighted(column, cotangents) for column in self._columns(saved, wanted)]


def _parts(value: Complex | FlatBase) -> list[FlatBase]:
    return list(value) if isinstance(value, Complex) else [value]


def with_partials(*partials: MixedFormula | None) -> Callable[[MixedFormula], MixedFormula]:
    """A decorator that gives a formula these partial derivatives, one for each operand.

    Each takes all the operands, or is None for zero. They are ordinary array code, so they have
    derivatives too. If an operand is complex then so is the result, and the formula must be
    holomorphic.
    """

    def decorate(formula: MixedFormula) -> MixedFormula:
        @functools.wraps(formula)
        def wrapper(*operands: Complex | FlatBase) -> Complex | FlatBase:
            flats = [y for x in operands for y in _parts(x)]
            if not any([x._node.entry for x in flats]):
                return formula(*operands)
            rule = _Partials(partials, [type(x) is Complex for x in operands])
            found = by_rule(rule, flats, lambda: _parts(formula(*operands)))
            return Complex(*found) if len(found) == 2 else found[0]

        return wrapper

    return decorate
