"""Testing values: for NaN and infinity, and for closeness."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit._ops.flat import reduce
from tracejit._ops.flat.arguments import require_number, require_plain, require_short, shown
from tracejit._ops.flat.base import ArrayBase, ArrayLike, plain
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import apply, family_of
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.trees import leaves, map_leaves
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT64

_TOLERANCES = {"float16": (1e-1, 1e-2), "float32": (1e-3, 1e-5), "float64": (1e-5, 1e-8)}


def isnan(x: ArrayLike, /) -> Any:
    """Where `x` is NaN."""
    return apply("isnan", ops.NE, x, x)


def isinf(x: ArrayLike, /) -> Any:
    """Where `x` is infinite, of either sign. A complex number or quaternion is if any part is."""
    found = apply("isinf", ops.EQ, apply("isinf", ops.ABS, plain(x)), math.inf)
    return reduce.any(found) if _has_parts(x) else found


def isfinite(x: ArrayLike, /) -> Any:
    """Where `x` is neither NaN nor infinite, in all its parts if it is complex or a quaternion."""
    found = apply("isfinite", ops.LT, apply("isfinite", ops.ABS, plain(x)), math.inf)
    return reduce.all(found) if _has_parts(x) else found


def _has_parts(x: object) -> bool:
    return isinstance(x, ArrayBase) and x._family.form.kind in ("Complex", "Quaternion")


def _tolerances(
    operation: str, a: object, b: object, rtol: float | None, atol: float | None
) -> tuple[float, float]:
    names = [str(x._dtype if isinstance(x, ArrayBase) else getattr(x, "dtype", "")) for x in (a, b)]
    usual = max(_TOLERANCES.get(name, _TOLERANCES["float64"]) for name in names)
    return (
        usual[0] if rtol is None else require_number(operation, "rtol", rtol),
        usual[1] if atol is None else require_number(operation, "atol", atol),
    )


def _paired_items(a: object, b: object) -> list[tuple[ArrayLike, ArrayLike]]:
    """The items of two equally long lists of arrays, and nothing for any other values.

    Those are compared item by item, so that each may have its own size and precision.
    """
    if not (isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b)):
        return []
    return list(zip(a, b, strict=True)) if leaves(a) and leaves(b) else []


def _listed(value: object) -> object:
    """In a sequence, arrays of size 1 stand for numbers, unless they are beside longer ones."""
    if not isinstance(value, list | tuple) or any(len(x) != 1 for x in leaves(value)):
        return value
    return map_leaves(lambda x: x.item(), value)


def _in_float64(operation: str, a: object, b: object) -> list[Any]:
    """Two arrays if either is one, and else two NumPy arrays."""
    family = family_of(operation, a, b)
    if family is not None:
        pair = [plain(convert(operation, family[FLOAT64], x)) for x in (a, b)]
        apply(operation, ops.SUB, *pair)  # Raises if the shapes do not match.
        return pair
    for x in (a, b):
        require_short(operation, x)
        require_plain(operation, x)
    try:
        return list(np.broadcast_arrays(*[np.asarray(_listed(x), np.float64) for x in (a, b)]))
    except ValueError as error:
        raise SizeError(f"{operation}(): these cannot be compared: {error}") from None
    except (TypeError, OverflowError):
        raise OperandError(
            f"{operation}(): cannot compare {shown(a)} with {shown(b)}. Pass arrays or real "
            "numbers."
        ) from None


def _close(a: Any, b: Any, rtol: float, atol: float, equal_nan: bool) -> Any:
    with np.errstate(all="ignore"):
        gap = abs(a - b)
        close = (a == b) | ((gap <= abs(b) * rtol + atol) & (gap < math.inf))
    return close | ((a != a) & (b != b)) if equal_nan else close


@unwatched
def allclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> Any:
    """Whether `abs(a - b) <= abs(b) * rtol + atol` everywhere.

    The defaults suit the less precise operand: 1e-1 and 1e-2 for Float16, 1e-3 and 1e-5 for Float,
    and otherwise 1e-5 and 1e-8.
    """
    if pairs := _paired_items(a, b):
        return all(allclose(x, y, rtol, atol, equal_nan) for x, y in pairs)
    rtol, atol = _tolerances("allclose", a, b, rtol, atol)
    if rtol == atol == 0 and not equal_nan and family_of("allclose", a, b) is not None:
        return reduce.all(apply("allclose", ops.EQ, a, b), None)  # Float64 would round integers.
    a, b = _in_float64("allclose", a, b)
    close = _close(a, b, rtol, atol, equal_nan)
    return reduce.all(close, None) if isinstance(close, ArrayBase) else bool(close.all())


@unwatched
def assert_allclose(
    actual: ArrayLike,
    desired: ArrayLike,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    err_msg: str = "",
) -> None:
    """Raises `AssertionError`, and shows the first difference, unless `allclose` holds."""
    if pairs := _paired_items(actual, desired):
        for item, pair in enumerate(pairs):
            assert_allclose(*pair, rtol, atol, equal_nan, f"That is in item {item}. {err_msg}")
        return
    rtol, atol = _tolerances("assert_allclose", actual, desired, rtol, atol)
    if allclose(actual, desired, rtol, atol, equal_nan):
        return
    a, b = _in_float64("assert_allclose", actual, desired)
    a, b = np.broadcast_arrays(np.asarray(a), np.asarray(b))
    shape, a, b = a.shape, a.ravel(), b.ravel()
    wrong = np.flatnonzero(~_close(a, b, rtol, atol, equal_nan))
    first = wrong[0] if len(wrong) else 0
    place = tuple(map(int, np.unravel_index(first, shape))) if len(shape) > 1 else first
    raise AssertionError(
        f"assert_allclose(): {len(wrong)} of {len(a)} elements differ by more than rtol={rtol:g}, "
        f"atol={atol:g}. At index {place}, {a[first]} should be {b[first]}. {err_msg}".strip()
    )
