"""Every formula, by its name in the Array API standard or in NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tracejit._ops.flat import arithmetic, checks, transcendental
from tracejit._ops.flat.base import FlatBase, record
from tracejit._ops.flat.elementwise import apply
from tracejit._ops.formulas import (
    complex_arithmetic,
    complex_exponential,
    complex_inverse,
    division,
    real,
)
from tracejit._ops.formulas.complex_arithmetic import Complex, choose, less, less_equal, partwise
from tracejit._ops.formulas.floats import LN2, Formula, MixedFormula, widened
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import LITERAL
from tracejit.ir.ops import Op

_ComplexFormula = Callable[[Complex], Complex]

_OPERATIONS = {
    "acos": ops.ACOS,
    "acosh": ops.ACOSH,
    "asin": ops.ASIN,
    "asinh": ops.ASINH,
    "atan": ops.ATAN,
    "atan2": ops.ATAN2,
    "atanh": ops.ATANH,
    "bitwise_and": ops.AND,
    "bitwise_invert": ops.NOT,
    "bitwise_left_shift": ops.SHL,
    "bitwise_or": ops.OR,
    "bitwise_right_shift": ops.SHR,
    "bitwise_xor": ops.XOR,
    "cbrt": ops.CBRT,
    "copysign": ops.COPYSIGN,
    "cos": ops.COS,
    "cosh": ops.COSH,
    "divide": ops.DIV,
    "equal": ops.EQ,
    "exp": ops.EXP,
    "exp2": ops.EXP2,
    "greater": ops.GT,
    "greater_equal": ops.GE,
    "hypot": ops.HYPOT,
    "less": ops.LT,
    "less_equal": ops.LE,
    "log": ops.LOG,
    "log2": ops.LOG2,
    "logical_and": ops.AND,
    "logical_not": ops.NOT,
    "logical_or": ops.OR,
    "logical_xor": ops.XOR,
    "negative": ops.NEG,
    "not_equal": ops.NE,
    "sin": ops.SIN,
    "sinh": ops.SINH,
    "sqrt": ops.SQRT,
    "subtract": ops.SUB,
    "tan": ops.TAN,
    "tanh": ops.TANH,
}
# The operation for numbers, and the one for booleans.
_ALSO_LOGICAL = {
    "add": (ops.ADD, ops.OR),
    "fmax": (ops.FMAX, ops.OR),
    "fmin": (ops.FMIN, ops.AND),
    "maximum": (ops.MAX, ops.OR),
    "minimum": (ops.MIN, ops.AND),
    "multiply": (ops.MUL, ops.AND),
}
# These leave the types that the operation does not take as they are.
_OR_UNCHANGED = {
    "abs": ops.ABS,
    "ceil": ops.CEIL,
    "floor": ops.FLOOR,
    "rint": ops.ROUND,
    "round": ops.ROUND,
    "trunc": ops.TRUNC,
}


def _operation(name: str, op: Op) -> Formula:
    if op.arity == 1:
        return lambda x: apply(name, op, x)
    return lambda x, y: apply(name, op, x, y)


def _also_logical(name: str, numeric: Op, logical: Op) -> Formula:
    return lambda x, y: apply(name, logical if x._dtype is BOOL else numeric, x, y)


def _or_unchanged(name: str, op: Op) -> Formula:
    return lambda x: apply(name, op, x) if x._dtype in op.accepts else +x


def _float_test(test: Formula, otherwise: bool) -> Formula:
    def formula(x: FlatBase) -> FlatBase:
        if x._dtype.is_float:
            return test(x)
        return record(x._family[BOOL], LITERAL, x._node.shape, (), BOOL.encode(otherwise))

    return formula


def _power(x: FlatBase, y: FlatBase) -> FlatBase:
    return apply("pow", ops.POW, x, y) if x._dtype.is_float else real.integer_power(x, y)


REAL: dict[str, Formula] = {
    **{name: _operation(name, op) for name, op in _OPERATIONS.items()},
    **{name: _also_logical(name, *pair) for name, pair in _ALSO_LOGICAL.items()},
    **{name: _or_unchanged(name, op) for name, op in _OR_UNCHANGED.items()},
    "deg2rad": widened(transcendental.deg2rad),
    "expm1": real.expm1,
    "floor_divide": division.floor_divide,
    "fmod": division.fmod,
    "heaviside": real.heaviside,
    "isfinite": _float_test(checks.isfinite, True),
    "isinf": _float_test(checks.isinf, False),
    "isnan": _float_test(checks.isnan, False),
    "log10": real.log10,
    "log1p": real.log1p,
    "logaddexp": real.logaddexp,
    "logaddexp2": real.logaddexp2,
    "nextafter": real.nextafter,
    "positive": operator.pos,
    "pow": _power,
    "rad2deg": widened(transcendental.rad2deg),
    "reciprocal": lambda x: 1 / x if x._dtype.is_float else 1 // x,
    "remainder": division.remainder,
    "sign": real.sign,
    "signbit": real.signbit,
    "sinc": real.sinc,
    "square": lambda x: apply("square", ops.MUL, x, x),
}


def _turned(formula: _ComplexFormula) -> _ComplexFormula:
    """`-i f(iz)`. For an odd function that commutes with conjugation, the parts just swap."""

    def turned(z: Complex) -> Complex:
        imag, real = formula(Complex(z.imag, z.real))
        return Complex(real, imag)

    return turned


def _logarithm(log_of_base: float) -> _ComplexFormula:
    return lambda z: complex_arithmetic.divide(complex_exponential.log(z), log_of_base)


COMPLEX: dict[str, MixedFormula] = {
    "abs": lambda z: arithmetic.hypot(z.real, z.imag),
    "acos": complex_inverse.acos,
    "acosh": complex_inverse.acosh,
    "add": complex_arithmetic.add,
    "angle": lambda z: transcendental.atan2(z.imag, z.real),
    "asin": complex_inverse.asin,
    "asinh": _turned(complex_inverse.asin),
    "atan": _turned(complex_inverse.atanh),
    "atanh": complex_inverse.atanh,
    "cos": lambda z: complex_exponential.cosh(Complex(-z.imag, z.real)),
    "cosh": complex_exponential.cosh,
    "divide": complex_arithmetic.divide,
    "equal": complex_arithmetic.equal,
    "exp": complex_exponential.exp,
    "exp2": complex_exponential.exp2,
    "expm1": complex_exponential.expm1,
    "greater": lambda z, w: less(w, z),
    "greater_equal": lambda z, w: less_equal(w, z),
    "isfinite": complex_arithmetic.isfinite,
    "isinf": complex_arithmetic.isinf,
    "isnan": complex_arithmetic.isnan,
    "less": less,
    "less_equal": less_equal,
    "log": complex_exponential.log,
    "log10": _logarithm(math.log(10)),
    "log1p": complex_exponential.log1p,
    "log2": _logarithm(LN2),
    "maximum": lambda z, w: choose(complex_arithmetic.isnan(z) | less_equal(w, z), z, w),
    "minimum": lambda z, w: choose(complex_arithmetic.isnan(z) | less_equal(z, w), z, w),
    "multiply": complex_arithmetic.multiply,
    "negative": partwise(operator.neg),
    "not_equal": lambda z, w: ~complex_arithmetic.equal(z, w),
    "positive": partwise(operator.pos),
    "pow": complex_exponential.power,
    "reciprocal": complex_arithmetic.reciprocal,
    "round": partwise(arithmetic.round),
    "sign": complex_arithmetic.sign,
    "sin": _turned(complex_exponential.sinh),
    "sinh": complex_exponential.sinh,
    "sqrt": complex_arithmetic.sqrt,
    "square": lambda z: complex_arithmetic.multiply(z, z),
    "subtract": complex_arithmetic.subtract,
    "tan": _turned(complex_exponential.tanh),
    "tanh": complex_exponential.tanh,
}
