"""The table of elementwise operations, which graphs and kernels share. Start at `Op`.

Every operation is total: no operand traps or gives an undefined result, so any of them may be
computed early, twice, or in a masked-off lane. Operands have one type, except for the condition of
`SELECT`. A *primitive* is spelled by each back end; the others are expanded into primitives by
`compiler.expand`.

The functions before the table define, in NumPy, the operations that no ufunc matches exactly. They
fold constants and drive the interpreter, and each takes arrays of one shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tracejit.ir.dtypes import (
    BOOL,
    DTYPES,
    FLOAT32,
    FLOATS,
    INTEGERS,
    LOGICALS,
    REALS,
    DType,
    HostArray,
)


def _each(function: Callable[..., float], *arrays: HostArray) -> HostArray:
    results = [function(*row) for row in zip(*(a.tolist() for a in arrays), strict=True)]
    return np.array(results, np.float64).astype(arrays[0].dtype)


def _each_integer(function: Callable[..., int], *arrays: HostArray) -> HostArray:
    """Applies `function` in unbounded integers, and wraps the results."""
    results = [function(*row) for row in zip(*(a.tolist() for a in arrays), strict=True)]
    return np.array([result % 2**64 for result in results], np.uint64).astype(arrays[0].dtype)


def _each_pattern(function: Callable[[str], int], x: HostArray) -> HostArray:
    """Applies `function` to each element's bits, written as a string of 0s and 1s."""
    bits = 8 * x.itemsize
    return _each_integer(lambda value: function(f"{value % 2**bits:0{bits}b}"), x)


def _rounded_once(a: float, b: float, c: float, narrow: bool) -> float:
    """`a * b + c` with one rounding. If `narrow`, the caller may round it to a narrower type."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if exact == 0:
        return a * b + c
    try:
        result = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if narrow and result != exact and result / math.ulp(result) % 2 == 0:
        # Rounding to odd here makes the caller's second rounding harmless.
        return math.nextafter(result, math.inf if exact > result else -math.inf)
    return result


def scale(a: HostArray, b: HostArray) -> HostArray:
    return np.where((a == 0) | (b == 0), a.dtype.type(0), a * b)


def fma(a: HostArray, b: HostArray, c: HostArray) -> HostArray:
    if a.dtype.kind != "f":
        return a * b + c
    return _each(lambda x, y, z: _rounded_once(x, y, z, a.itemsize < 8), a, b, c)


def minimum(a: HostArray, b: HostArray) -> HostArray:
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def maximum(a: HostArray, b: HostArray) -> HostArray:
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def fmin(a: HostArray, b: HostArray) -> HostArray:
    return np.where(a != a, b, np.where(b != b, a, minimum(a, b)))


def fmax(a: HostArray, b: HostArray) -> HostArray:
    return np.where(a != a, b, np.where(b != b, a, maximum(a, b)))


def quotient(a: HostArray, b: HostArray) -> HostArray:
    return _each_integer(lambda x, y: int(Fraction(x, y)) if y else 0, a, b)


def remainder(a: HostArray, b: HostArray) -> HostArray:
    return np.where(b == 0, b, a - quotient(a, b) * b)


def mul_hi(a: HostArray, b: HostArray) -> HostArray:
    return _each_integer(lambda x, y: x * y >> 8 * a.itemsize, a, b)


def shift_left(a: HostArray, b: HostArray) -> HostArray:
    return _each_integer(lambda x, y: x << (y if 0 <= y < 64 else 64), a, b)


def shift_right(a: HostArray, b: HostArray) -> HostArray:
    return _each_integer(lambda x, y: x >> (y if 0 <= y < 64 else 64), a, b)


def popcnt(x: HostArray) -> HostArray:
    return _each_pattern(lambda bits: bits.count("1"), x)


def lzcnt(x: HostArray) -> HostArray:
    return _each_pattern(lambda bits: len(bits) - len(bits.lstrip("0")), x)


def tzcnt(x: HostArray) -> HostArray:
    return _each_pattern(lambda bits: len(bits) - len(bits.rstrip("0")), x)


def brev(x: HostArray) -> HostArray:
    return _each_pattern(lambda bits: int(bits[::-1], 2), x)


def erf(x: HostArray) -> HostArray:
    return _each(math.erf, x)


def _erfinv(y: float) -> float:
    if not abs(y) < 1:
        return y * math.inf if abs(y) == 1 else math.nan
    size = abs(y)
    x = size if size < 0.5 else math.sqrt(-math.log(1 - size))
    for _ in range(40):  # Newton's method; near 1, erfc keeps the digits that erf has lost.
        excess = math.erf(x) - size if size < 0.5 else (1 - size) - math.erfc(x)
        x -= excess * math.exp(x * x) * math.sqrt(math.pi) / 2
    return math.copysign(x, y)


def erfinv(x: HostArray) -> HostArray:
    return _each(_erfinv, x)


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def lgamma(x: HostArray) -> HostArray:
    return _each(_lgamma, x)


def cast(x: HostArray, dtype: DType) -> HostArray:
    if dtype is BOOL:
        return np.not_equal(x, 0)
    if x.dtype.kind != "f" or dtype.is_float:
        return x.astype(dtype.numpy)
    wide = x.astype(np.float64)
    low, high = wide <= dtype.lowest, wide >= float(dtype.highest)
    result = np.where(low | high | np.isnan(wide), 0, wide).astype(dtype.numpy)
    result[low], result[high] = dtype.lowest, dtype.highest
    return result


def bitcast(x: HostArray, dtype: DType) -> HostArray:
    return np.ascontiguousarray(x).view(dtype.numpy)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Op:
    """An operation of a graph, a nest or a kernel. Each exists once, and compares by identity."""

    name: str
    arity: int  # Negative if it varies.
    accepts: tuple[DType, ...] = DTYPES
    reference: Callable[..., HostArray] | None = None  # Its meaning in NumPy, if it is elementwise.
    primitive: bool = True
    compares: bool = False  # The result is a boolean.
    cost: int = 1  # Roughly, in vector instructions.

    def __repr__(self) -> str:
        return self.name

    def evaluate(self, operands: Sequence[HostArray], result: DType) -> HostArray:
        """Computes an elementwise operation in NumPy. Only casts use the `result` type."""
        assert self.reference is not None
        extra = (result,) if self in (CAST, BITCAST) else ()
        with np.errstate(all="ignore"):
            return np.asarray(self.reference(*np.broadcast_arrays(*operands), *extra))


ELEMENTWISE: list[Op] = []


def _row(
    name: str,
    arity: int,
    accepts: tuple[DType, ...],
    reference: Callable[..., HostArray],
    primitive: bool = True,
    compares: bool = False,
    cost: int = 1,
) -> Op:
    """Makes an operation, and adds it to `ELEMENTWISE`."""
    ELEMENTWISE.append(Op(name, arity, accepts, reference, primitive, compares, cost))
    return ELEMENTWISE[-1]


def _transcendental(name: str, function: Callable[..., HostArray], arity: int = 1) -> Op:
    return _row(name, arity, FLOATS, function, primitive=False, cost=20 * arity)


ADD = _row("add", 2, REALS, np.add)
SUB = _row("sub", 2, REALS, np.subtract)
MUL = _row("mul", 2, REALS, np.multiply)
DIV = _row("div", 2, FLOATS, np.divide, cost=4)
NEG = _row("neg", 1, REALS, np.negative)
ABS = _row("abs", 1, REALS, np.abs)
MIN = _row("min", 2, REALS, minimum)
MAX = _row("max", 2, REALS, maximum)
FMIN = _row("fmin", 2, REALS, fmin, primitive=False)
FMAX = _row("fmax", 2, REALS, fmax, primitive=False)
FMA = _row("fma", 3, REALS, fma)
# An `FMA` where the hardware has one; elsewhere the product is rounded too. `MULSUB` is `a * b - c`
# in the same way.
MULADD = _row("muladd", 3, FLOATS, fma, primitive=False)
MULSUB = _row("mulsub", 3, FLOATS, lambda a, b, c: fma(a, b, -c), primitive=False)
# A product in which zero beats infinity and NaN, for the chain rule.
SCALE = _row("scale", 2, FLOATS, scale, primitive=False, cost=2)
SQRT = _row("sqrt", 1, FLOATS, np.sqrt, cost=4)
COPYSIGN = _row("copysign", 2, FLOATS, np.copysign)
FLOOR = _row("floor", 1, FLOATS, np.floor)
CEIL = _row("ceil", 1, FLOATS, np.ceil)
TRUNC = _row("trunc", 1, FLOATS, np.trunc)
ROUND = _row("round", 1, FLOATS, np.rint)

QUOTIENT = _row("quotient", 2, INTEGERS, quotient, cost=8)
REMAINDER = _row("remainder", 2, INTEGERS, remainder, primitive=False, cost=10)
MUL_HI = _row("mul_hi", 2, INTEGERS, mul_hi, cost=4)
AND = _row("and", 2, LOGICALS, np.bitwise_and)
OR = _row("or", 2, LOGICALS, np.bitwise_or)
XOR = _row("xor", 2, LOGICALS, np.bitwise_xor)
NOT = _row("not", 1, LOGICALS, np.invert)
SHL = _row("shl", 2, INTEGERS, shift_left)
SHR = _row("shr", 2, INTEGERS, shift_right)
POPCNT = _row("popcnt", 1, INTEGERS, popcnt, cost=4)
LZCNT = _row("lzcnt", 1, INTEGERS, lzcnt, cost=4)
TZCNT = _row("tzcnt", 1, INTEGERS, tzcnt, cost=4)
BREV = _row("brev", 1, INTEGERS, brev, cost=4)

EQ = _row("eq", 2, DTYPES, np.equal, compares=True)
NE = _row("ne", 2, DTYPES, np.not_equal, compares=True)
LT = _row("lt", 2, DTYPES, np.less, compares=True)
LE = _row("le", 2, DTYPES, np.less_equal, compares=True)
GT = _row("gt", 2, DTYPES, np.greater, compares=True)
GE = _row("ge", 2, DTYPES, np.greater_equal, compares=True)
SELECT = _row("select", 3, DTYPES, np.where)
CAST = _row("cast", 1, DTYPES, cast)
BITCAST = _row("bitcast", 1, REALS, bitcast)

EXP = _transcendental("exp", np.exp)
EXP2 = _transcendental("exp2", np.exp2)
LOG = _transcendental("log", np.log)
LOG2 = _transcendental("log2", np.log2)
POW = _transcendental("pow", np.power, arity=2)
CBRT = _transcendental("cbrt", np.cbrt)
HYPOT = _transcendental("hypot", np.hypot, arity=2)
SIN = _transcendental("sin", np.sin)
COS = _transcendental("cos", np.cos)
TAN = _transcendental("tan", np.tan)
ASIN = _transcendental("asin", np.arcsin)
ACOS = _transcendental("acos", np.arccos)
ATAN = _transcendental("atan", np.arctan)
ATAN2 = _transcendental("atan2", np.arctan2, arity=2)
SINH = _transcendental("sinh", np.sinh)
COSH = _transcendental("cosh", np.cosh)
TANH = _transcendental("tanh", np.tanh)
ASINH = _transcendental("asinh", np.arcsinh)
ACOSH = _transcendental("acosh", np.arccosh)
ATANH = _transcendental("atanh", np.arctanh)
ERF = _transcendental("erf", erf)
ERFINV = _transcendental("erfinv", erfinv)
LGAMMA = _transcendental("lgamma", lgamma)


def _fast(name: str, function: Callable[..., HostArray], arity: int = 1) -> Op:
    return Op(f"fast_{name}", arity, (FLOAT32,), function, primitive=False, cost=4)


# What a GPU's typed arrays take under `JitFlag.FastMath`. `docs/accuracy.md` has their errors.
FAST_DIV = _fast("div", np.divide, arity=2)
FAST_RCP = _fast("rcp", np.reciprocal)
FAST_SQRT = _fast("sqrt", np.sqrt)
FAST_RSQRT = _fast("rsqrt", lambda x: 1 / np.sqrt(x))
FAST_EXP = _fast("exp", np.exp)
FAST_EXP2 = _fast("exp2", np.exp2)
FAST = {DIV: FAST_DIV, SQRT: FAST_SQRT, EXP: FAST_EXP, EXP2: FAST_EXP2}
