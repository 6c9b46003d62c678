"""Checks of the plain Python and NumPy values among a call's arguments. Arrays' are in `base`.

`plain_array` reads another library's value through NumPy, and refuses those that would lose a mask
or a unit that way.
"""

from __future__ import annotations

import inspect
import operator
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from tracejit._ops.flat.errors import OperandError, RangeError, SizeError
from tracejit.ir.dtypes import HostArray

MOST_ITEMS = 2**28  # Of what takes a Python object for each: more would fill any memory.
MOST_STEPS = 2**16  # Of what is traced one step at a time.
_MOST_LEVELS = 64  # NumPy refuses sequences that are nested deeper.

Axes = SupportsIndex | Sequence[SupportsIndex] | None  # None stands for all of them.
Axis = Axes | EllipsisType  # Of a reduction, where ... stands for the default of its array.
ShapeLike = SupportsIndex | Sequence[SupportsIndex]

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxlist, _SHORT.maxtuple = 3, 8, 8
_SHORT.maxstring = _SHORT.maxother = 200


def shown(value: object) -> str:
    """A value, for an error message. Unlike its `repr`, this is short however large it is."""
    return _SHORT.repr(value)


def require_callable(operation: str, function: object) -> None:
    if not callable(function):
        raise OperandError(f"{operation}(): {shown(function)} cannot be called. Pass a function.")


def bound_arguments(
    operation: str,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> inspect.BoundArguments:
    """Binds arguments that are passed on to `function`. An error names `operation` instead."""
    signature = inspect.signature(function)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters) or "none"
        raise OperandError(f"{operation}(): {error}. The parameters are: {names}.") from None


def as_integer(value: Any) -> int | None:
    """The value as an `int`, or None if Python would not take it as an index."""
    try:
        return operator.index(value)
    except TypeError:
        return None


def require_number(operation: str, name: str, value: Any) -> float:
    """A real number, or an array that holds exactly one, as a `float`."""
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except OverflowError:
        raise RangeError(f"{operation}(): {name} is too big for any float.") from None
    except OperandError:  # It says more than ours would.
        raise
    except (TypeError, ValueError):
        pass
    raise OperandError(f"{operation}(): {name} is {shown(value)}. Pass one real number.")


def require_few(operation: str, name: str, count: int, most: int = MOST_ITEMS) -> int:
    if count > most:
        raise SizeError(
            f"{operation}(): {name} is {count}, and Python would handle each by itself. Ask for "
            f"at most {most}."
        )
    return count


def require_short(operation: str, value: object) -> None:
    """Raises for a `range` that is too long to iterate. No other sequence can outgrow memory."""
    if type(value) is range and value[MOST_ITEMS:]:
        raise SizeError(
            f"{operation}(): {value} is too long to go through. For an array of it, use arange()."
        )


def listed(operation: str, name: str, value: object) -> list[Any]:
    """The items of a sequence or another iterable. Strings and mappings are refused."""
    require_short(operation, value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        try:
            items = iter(value)
        except TypeError:  # An array with no dimensions.
            pass
        else:
            return list(items)
    raise OperandError(f"{operation}(): {name} is {shown(value)}. Pass a list or a tuple.")


def slice_error(operation: str, key: slice) -> Exception:
    """The error to raise for a slice that Python has refused."""
    is_zero = isinstance(key.step, int) and key.step == 0
    return (SizeError if is_zero else OperandError)(
        f"{operation}(): cannot index with {shown(key)}. Use integers or None, and a step that "
        "is not 0."
    )


def plain_array(operation: str, value: object, dtype: DTypeLike | None = None) -> HostArray:
    """`np.asarray`, except that it raises where a mask or a unit would be dropped."""
    if type(value) is not np.ndarray:
        if hasattr(value, "__array__"):
            value = np.asanyarray(value, dtype)  # A variable in a file may give a masked array.
        require_plain(operation, value)
    return np.asarray(value, dtype)


def require_plain(operation: str, value: object) -> None:
    """Raises for a NumPy array with a mask or a unit, also inside lists and tuples."""
    level = [value]
    for _ in range(_MOST_LEVELS + 1):
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ndarray) for kind in kinds - {np.ndarray}):
            for item in level:
                _require_plain_array(operation, item)
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return
        rows = {id(item): item for item in level if isinstance(item, (list, tuple))}
        level = list(chain.from_iterable(rows.values()))


def _require_plain_array(operation: str, value: object) -> None:
    if not isinstance(value, np.ndarray):
        return
    name, masked = type(value).__name__, sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        if not value.dtype.names and masked.is_masked(value):
            raise OperandError(
                f"{operation}(): this {name} masks {masked.count_masked(value)} of its "
                f"{value.size} elements, and tracejit's arrays have no mask. Pass x.filled(value) "
                "or x.compressed()."
            )
    elif type(value).__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise OperandError(
            f"{operation}(): a {name} has arithmetic of its own, as arrays with units do, which "
            "would be lost. To use its bare numbers, pass np.asarray(x)."
        )
