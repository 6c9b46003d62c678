"""Elementwise functions: promotion and broadcasting around the `formulas`.

Start at `_function`, which makes each of the `FUNCTIONS`. A call takes the first of three paths
that accepts it: `eager` for small operands, a recipe for familiar ones, and `_compute` for all.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat import reads
from tracejit._ops.flat.base import ArrayBase, ArrayLike, FlatBase, Shaped
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.formulas import COMPLEX, REAL, Complex
from tracejit._ops.nd.strided import Frame, interleave
from tracejit.ir.dtypes import UINT64
from tracejit.numpy import indexing
from tracejit.numpy.core import (
    Array,
    Elements,
    as_type,
    asarray,
    common_type,
    complex_type,
    converted,
    copied,
    extended,
    filled,
    gathered,
    host_only,
    integer,
    make,
    operand_types,
    parts,
    promoted,
    require_shape,
    viewing,
)
from tracejit.numpy.eager import functions as eager
from tracejit.numpy.eager.elementwise import applier
from tracejit.numpy.host_views import is_eager
from tracejit.numpy.promotion import (
    DEFAULTS,
    NUMPY_NAMES,
    PARTS,
    REAL_SCALARS,
    Dtype,
    OperandType,
    as_dtype,
    floating,
    promote,
)
from tracejit.numpy.recipes import Recipes, with_recipes

_IN_FLOATS = """
    acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh deg2rad divide exp exp2 expm1
    heaviside hypot log log10 log1p log2 logaddexp logaddexp2 nextafter rad2deg rint signbit sin
    sinc sinh sqrt tan tanh
""".split()  # noqa: SIM905
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_USUAL_OPTIONS = {"casting": "same_kind", "order": "K", "subok": True}
_TAKE_REALS_AS_THEY_ARE = ("add", "subtract", "multiply", "divide")
_COUNT_BOOLEANS = {"floor_divide", "remainder", "fmod", "pow", "square", "reciprocal"}
_COUNT_BOOLEANS |= {"bitwise_left_shift", "bitwise_right_shift"}
_BINARY = {*_COMPARISONS, *_TAKE_REALS_AS_THEY_ARE, *_COUNT_BOOLEANS} - {"square", "reciprocal"}
_BINARY |= {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor")}
_BINARY |= {"atan2", "copysign", "heaviside", "hypot", "logaddexp", "logaddexp2", "nextafter"}
_BINARY |= {"maximum", "minimum", "fmax", "fmin"}


def _working_type(name: str, dtype: Dtype) -> Dtype:
    """The dtype in which the function `name` computes operands that promote to `dtype`."""
    if name.startswith("logical"):
        return DEFAULTS[bool]
    if name in _IN_FLOATS and dtype.kind in "biu":
        return DEFAULTS[float] if name in ("divide", "sinc") else floating(dtype)
    return np.dtype("int8") if dtype.kind == "b" and name in _COUNT_BOOLEANS else dtype


def _operand_types(
    name: str, kinds: Sequence[OperandType], dtype: Dtype | None = None
) -> list[Dtype]:
    """The dtype that each operand is converted to. In complex arithmetic, a real one stays real."""
    dtype = _working_type(name, promote(*kinds)) if dtype is None else dtype
    if dtype.kind == "c" and name in _TAKE_REALS_AS_THEY_ARE and promote(*kinds).kind == "c":
        return [dtype if promote(kind).kind == "c" else PARTS[dtype].numpy for kind in kinds]
    return [dtype] * len(kinds)


def lifted(operation: str, formula: Callable[..., Any], arrays: Sequence[Array]) -> Array:
    """Applies a function of flat arrays, or of `Complex` pairs of them, to arrays of any shape."""
    frame = Frame(operation, [x._view for x in arrays])
    size = require_shape(operation, frame.shape)
    flats = [[frame.flat(part) for part in parts(x)] for x in arrays]
    result = formula(*[Complex(*flat) if len(flat) == 2 else flat[0] for flat in flats])
    if isinstance(result, Complex):
        return make(frame.result(interleave(*result, size), 2), complex_type(result.real))
    return make(frame.result(result))


def _compute(name: str, operands: Sequence[object], dtype: DTypeLike | None = None) -> Array:
    """The general path: checks, promotes and broadcasts the operands, and traces the formula."""
    items, family = gathered(name, operands)
    if name in _COMPARISONS and (exact := _compare_integers(name, items)) is not None:
        return exact
    dtype = None if dtype is None else as_dtype(name, dtype)
    if dtype is not None and not np.can_cast(common_type(items), dtype, "same_kind"):
        raise OperandError(
            f"{name}(): operands of {common_type(items)} cannot be computed as {dtype}. "
            "Use astype() first."
        )
    dtype = _working_type(name, common_type(items) if dtype is None else dtype)
    formula = (COMPLEX if dtype.kind == "c" else REAL).get(name)
    if formula is None:
        raise OperandError(f"{name}(): this has no meaning for {dtype}. Use real or imag first.")
    types = _operand_types(name, operand_types(items), dtype)
    arrays = [as_type(name, x, wanted, family) for x, wanted in zip(items, types, strict=True)]
    if name == "pow" and dtype.kind == "i" and common_type(items[1:]).kind == "i":
        arrays[1] = _natural(operands[1], arrays[1]) if arrays[0].size else arrays[1]
    return lifted(name, formula, arrays)


def _natural(given: Any, exponent: Array) -> Array:
    """Checks that an integer `exponent` is not negative. `given` is what the user passed for it."""
    problem = "an integer cannot be raised to a negative power"
    way_out = "Convert the base to a float type first."
    if isinstance(given, ArrayBase | Shaped | Elements):
        return lifted(
            "pow", lambda y: reads.required("pow", y, y < 0, problem, way_out), [exponent]
        )
    if (least := np.min(given, initial=0)) < 0:
        raise ValueError(f"pow(): {problem}, such as {least}. {way_out}")
    return exponent


def _compare_integers(name: str, items: list[Any]) -> Array | None:
    """The comparisons of integers for which no one type holds both sides, or else None."""
    reference, kinds = getattr(np, name), [common_type([x]).kind for x in items]
    if not set(kinds) <= set("iu"):
        return None
    for side, (x, other) in enumerate((items, items[::-1])):
        if type(x) is int and isinstance(other, Array):
            part = PARTS[other.dtype]
            if not part.lowest <= x <= part.highest:
                signs = (1 if x > 0 else -1, 0)[:: -1 if side else 1]
                return filled(
                    name, bool(reference(*signs)), other.shape, DEFAULTS[bool], other._family
                )
    if common_type(items).kind != "f":
        return None
    signed = kinds.index("i")
    if_negative = bool(reference(*(-1, 0)[:: -1 if signed else 1]))

    def compare(*flats: FlatBase) -> FlatBase:
        unsigned = [cast(flat._family[UINT64], flat) for flat in flats]
        return select(flats[signed] < 0, if_negative, REAL[name](*unsigned))

    return lifted(name, compare, items)


def _number_type(name: str, operands: Sequence[object]) -> Dtype | None:
    """The dtype in which a recipe takes the Python numbers among the operands, if there is one."""
    dtype = common_type(operands)
    return None if dtype.kind == "c" else _working_type(name, dtype)


def _with_own_scalars(operands: Sequence[Any]) -> Sequence[object]:
    """Two operands, with NumPy's scalar replaced by ours, which recipes take."""
    a, b = operands
    if type(a) in REAL_SCALARS and isinstance(b, Array) and is_eager(b._family):
        return host_only(a), b
    if type(b) in REAL_SCALARS and isinstance(a, Array) and is_eager(a._family):
        return a, host_only(b)
    return operands


def _with_options(
    name: str,
    function: Callable[..., Array],
    operands: Sequence[object],
    named: dict[str, object],
    options: dict[str, object],
) -> Array:
    """A call with `options` that we lack, such as `casting=`. NumPy runs it if they matter."""
    if name == "sinc" and not operands and "x" in options:  # NumPy's is no ufunc, and has a name.
        operands = (options.pop("x"),)
    if not operands or all(
        [_USUAL_OPTIONS.get(option, name) == value for option, value in options.items()]
    ):
        return function(*operands, **named)
    (first, *rest), family = gathered(name, operands)
    first = as_type(name, first, common_type([first]), family)
    named = {key: value for key, value in named.items() if value is not None}
    if not isinstance(ufunc := getattr(np, NUMPY_NAMES.get(name, name), None), np.ufunc):
        raise TypeError(f"{name}(): got the options {list(options)}. Leave them out.")
    return ufunc(first, *rest, **named, **options)  # See `interop`.


def _squared(x: object, two: float, out: object, dtype: DTypeLike | None, where: object) -> Array:
    """`x ** 2`, as a product in the dtype that `pow` would give."""
    if not isinstance(x, Array) or x.dtype.kind not in ("iufc" if type(two) is int else "fc"):
        items, family = gathered("pow", (x, two))
        x = as_type("pow", items[0], common_type(items), family)
    if out is None and dtype is None and x.dtype.kind == "f":
        return x * x  # The operator has the shortest path.
    return FUNCTIONS["square"](x, out=out, dtype=dtype, where=where)


class Ufunc(Protocol):
    """An elementwise function. Like NumPy's, a binary one also has `reduce`, `at` and so on."""

    def __call__(self, *operands: object, **options: object) -> Array: ...
    def __getattr__(self, name: str) -> Any: ...


def _function(name: str) -> Any:
    arity = 1 + (name in _BINARY)

    def lazy(*operands: object) -> Array:
        return _compute(name, operands)

    recipes = Recipes(lazy, arity, partial(_number_type, name))
    apply, at_once = recipes.applier(), applier(name, partial(_operand_types, name), lazy)

    def function(
        *operands: Any,
        out: object = None,
        dtype: DTypeLike | None = None,
        where: object = True,
        **options: object,
    ) -> Array:
        if options:
            named = {"out": out, "dtype": dtype, "where": where}
            return _with_options(name, function, operands, named, options)
        if type(out) is tuple and len(out) == 1:
            (out,) = out
        if len(operands) != arity:
            if len(operands) == arity + 1 and out is None:
                return function(*operands[:-1], out=operands[-1], dtype=dtype, where=where)
            raise TypeError(f"{name}(): got {len(operands)} operands. Pass {arity}.")
        if name == "pow" and type(operands[1]) in (int, float) and operands[1] == 2:
            return _squared(operands[0], operands[1], out, dtype, where)
        if dtype is not None:
            result = extended(_compute(name, operands, dtype), operands)
        elif (found := at_once(operands)) is not None:
            result = found
        else:
            result = apply(*(_with_own_scalars(operands) if arity > 1 else operands))
        return result if out is None else store(name, out, result, where)

    # Operators look recipes up themselves. One of `pow` would take any exponent, and miss squares.
    vars(function).update(nin=arity, nout=1, _recipes={} if name == "pow" else recipes.known)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The elementwise `{name}`, with NumPy's promotion and broadcasting."
    return function


def store(operation: str, out: object, result: Array, mask: object = True) -> Array:
    """Writes `result` to `out` where `mask` holds, for `out=` and `+=`. Returns `out`."""
    if not isinstance(out, Array):
        raise OperandError(
            f"{operation}(): out must be a tracejit array. Convert it with asarray()."
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise OperandError(
            f"{operation}(): the result is {result.dtype}, which an array of {out.dtype} cannot "
            "hold. Make a new array, as in x = x + y."
        )
    if mask is not True:
        result = _choose(mask, converted(result, out.dtype), out)
    if result.ndim > out.ndim:
        raise SizeError(
            f"{operation}(): the result has the shape {result.shape}, and cannot go into an array "
            f"of shape {out.shape}. Make a new array, as in x = x + y."
        )
    indexing.set_item(out, ..., result, operation)
    out._depth = result._depth if out._strided is not None else 0
    return out


def _through_numpy(name: str, method: str) -> Callable[..., object]:
    """A method such as `add.reduce`. It calls NumPy's, which dispatches back to `interop`."""

    def call(x: Any, *arguments: Any, **options: object) -> object:
        is_outer = method == "outer" and len(arguments) == 1 and not options
        if is_outer and all([isinstance(y, Array) for y in (x, *arguments)]):
            return FUNCTIONS[name](x[(..., *[None] * arguments[0].ndim)], arguments[0])
        if method != "at":
            items, family = gathered(name, [x, *arguments[: method == "outer"]])
            x = as_type(name, items[0], common_type(items[:1]), family)
        elif name == "pow":  # Beyond 64 bits NumPy would use Python's integers, and never finish.
            for exponent in arguments[1:]:
                asarray(exponent)
        return getattr(getattr(np, NUMPY_NAMES.get(name, name)), method)(x, *arguments, **options)

    return call


FUNCTIONS: dict[str, Ufunc] = {name: _function(name) for name in REAL}
for _name in _BINARY:
    for _method in ("at", "reduce", "reduceat", "accumulate", "outer"):
        setattr(FUNCTIONS[_name], _method, _through_numpy(_name, _method))


def where(condition: ArrayLike, x1: ArrayLike | None = None, x2: ArrayLike | None = None, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere. With neither, this is `nonzero`."""
    if x1 is None and x2 is None:
        return indexing.nonzero(condition)
    return _choose(condition, x1, x2)


def _choices_type(operands: Sequence[object]) -> Dtype | None:
    """`_number_type` for `where`."""
    dtype = common_type(operands[1:])
    return dtype if isinstance(operands[0], Array) and dtype.kind != "c" else None


@eager.at_once(eager.where, 3)
@with_recipes(3, _choices_type)
def _choose(condition: object, x1: object, x2: object) -> Array:
    (mask, *choices), family = gathered("where", (condition, x1, x2))
    arrays = [as_type("where", mask, DEFAULTS[bool], family)]
    arrays += [as_type("where", x, common_type(choices), family) for x in choices]

    def choose(mask: FlatBase, a: object, b: Any) -> FlatBase | Complex:
        if isinstance(a, Complex):
            return Complex(select(mask, a.real, b.real), select(mask, a.imag, b.imag))
        return select(mask, a, b)

    return lifted("where", choose, arrays)


def clip(
    x: ArrayLike,
    /,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    out: Array | None = None,
) -> Array:
    """`x`, limited to a range. An end that is None sets no limit."""
    x = copied(asarray(x))
    for name, end in (("maximum", min), ("minimum", max)):
        if type(end) is int and x.dtype.kind in "iu":
            end = sorted([PARTS[x.dtype].lowest, end, PARTS[x.dtype].highest])[1]
        x = x if end is None else FUNCTIONS[name](x, end)
    return x if out is None else store("clip", out, x)


def real(x: ArrayLike, /) -> Array:
    """A view of the real parts."""
    x = asarray(x)
    return viewing(x, x._view, PARTS[x.dtype].numpy)


def imag(x: ArrayLike, /) -> Array:
    """A view of the imaginary parts, or read-only zeros."""
    x = asarray(x)
    if x.dtype.kind != "c":
        zeros = filled("imag", 0, x.shape, x.dtype, x._family)
        zeros._is_locked, zeros._is_boxed = True, x._is_boxed
        return zeros
    return viewing(x, parts(x)[1], PARTS[x.dtype].numpy)


def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate."""
    x = asarray(x)
    if x.dtype.kind != "c":
        return copied(x)
    return lifted("conj", lambda z: Complex(z.real, -z.imag), [x])


def angle(x: ArrayLike, /) -> Array:
    """The argument of a complex number, in radians."""
    x = asarray(x)
    return FUNCTIONS["atan2"](imag(x), real(x))


def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """The nearest multiple of `10**-decimals`. Ties go to the even one."""
    x, decimals = asarray(x), integer("round", "decimals", decimals)
    if decimals == 0 or (decimals > 0 and x.dtype.kind in "biu"):
        return FUNCTIONS["round"](x)
    scale, undo = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    factor = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
    return converted(
        FUNCTIONS[undo](FUNCTIONS["round"](FUNCTIONS[scale](x, factor)), factor), x.dtype
    )


def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-5,
    atol: ArrayLike = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Where `abs(a - b) <= atol + rtol * abs(b)`, or the two are the same infinity."""
    x, y = promoted("isclose", a, b)
    _, relative, absolute = gathered("isclose", (x, rtol, atol))[0]
    x, y = (converted(z, promote(x.dtype, float)) for z in (x, y))
    close = (abs(x - y) <= absolute + relative * abs(y)) & FUNCTIONS["isfinite"](y) | (x == y)
    return close | (x != x) & (y != y) if equal_nan else close
