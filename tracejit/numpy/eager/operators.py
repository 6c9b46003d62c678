"""Python's operators on small arrays and scalars. Start at `binary`, then `scalar_class`.

This is the hottest path of a script, so `core.host_only` and `host_views.held` are inlined by hand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tracejit._ops.flat.scopes import lock
from tracejit.numpy.core import Array, host_only
from tracejit.numpy.eager.operands import REAL_NUMBERS, REFUSALS
from tracejit.numpy.host_views import HOST_ONLY, MOST, SILENCE, owned, small_values
from tracejit.runtime.context import tracers

T = TypeVar("T")
Method = Callable[[Array, object], Array]

# By the name of its function, each operator for which NumPy gives our bits with real operands.
_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv",
    "floor_divide": "floordiv", "remainder": "mod", "bitwise_and": "and", "bitwise_or": "or",
    "bitwise_xor": "xor", "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift",
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt",
    "greater_equal": "ge",
}  # fmt: skip
_FOR_INTEGERS = ("floor_divide", "remainder")  # For floats, they differ from the standard's.
_PARTWISE = ("add", "subtract")  # These give our bits for two complex operands too.
# What an array of the scalar class has in place of these slots.
_IMPLIED = {
    "_guard": HOST_ONLY, "_strided": None, "_signature": None, "_depth": 0, "_is_boxed": False,
    "_is_locked": False,
}  # fmt: skip
_MIRRORS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_WIDE, _NARROW = np.dtype("complex128"), np.dtype("complex64")
_new, _run, _host_array = object.__new__, SILENCE.run, np.ndarray


def binary(name: str, lazy: Method, reflected: bool = False) -> Method:
    """The operator for the function `name`: eager for small operands, and otherwise `lazy`."""
    if name not in _OPERATORS:
        return lazy
    function = getattr(operator, f"__{_OPERATORS[name]}__")
    is_for_integers, is_partwise = name in _FOR_INTEGERS, name in _PARTWISE

    def method(self: Array, other: Any) -> Array:
        guard, a, dtype = self._guard, self._host, self.dtype
        if tracers or guard is None:
            return lazy(self, other)
        if guard is not HOST_ONLY:
            node = guard.base._node
            if node.data is not guard.data or node.entry is not None or a.size > MOST:
                return lazy(self, other)
        if type(other) is type(self):
            guard, b = other._guard, other._host
            if guard is not HOST_ONLY:
                if guard is None or (node := guard.base._node).data is not guard.data:
                    return lazy(self, other)
                if node.entry is not None or b.size > MOST:
                    return lazy(self, other)
            if a.size * b.size > MOST and a.shape != b.shape:
                return lazy(self, other)
            if other.dtype is dtype:
                if not is_partwise and (dtype is _WIDE or dtype is _NARROW):
                    return lazy(self, other)
            elif dtype.kind == "c" or other.dtype.kind == "c":
                return lazy(self, other)
        elif type(other) in REAL_NUMBERS and dtype is not _WIDE and dtype is not _NARROW:
            b = other
        else:
            return lazy(self, other)
        try:
            values = _run(function, b, a) if reflected else _run(function, a, b)
        except REFUSALS:
            return lazy(self, other)
        if is_for_integers and values.dtype.kind == "f":
            return lazy(self, other)
        if type(values) is not _host_array:
            return host_only(values)
        x = _new(type(self))
        x.dtype = values.dtype
        x._host = values
        x._guard = HOST_ONLY
        x._strided = x._signature = None
        x._is_boxed = x._is_locked = False
        x._depth = 0
        return x

    return method


def in_place(name: str, lazy: Method) -> Method:
    """`binary` for `+=` and its kin."""
    function = getattr(operator, f"__i{_OPERATORS.get(name)}__", None)
    if function is None or name in _FOR_INTEGERS:
        return lazy
    is_partwise = name in _PARTWISE

    def method(self: Array, other: Any) -> Array:
        target, dtype = self._host, self.dtype
        if tracers or type(target) is not _host_array or target.size > MOST:
            return lazy(self, other)
        is_complex = dtype is _WIDE or dtype is _NARROW
        if type(other) is type(self):
            value = other._host if other._guard is HOST_ONLY else small_values(other)
            if value is None or (is_complex and not (is_partwise and other.dtype is dtype)):
                return lazy(self, other)
        else:
            value = other._host if type(other) is Array.scalar else other
            if is_complex or type(value) not in REAL_NUMBERS:
                return lazy(self, other)
        with lock:
            if target is owned(self):
                try:
                    _run(function, target, value)
                    return self
                except REFUSALS:
                    pass
        return lazy(self, other)

    return method


def scalar_class(ndarray: type[Array]) -> type[Array]:
    """The subclass for real host-only scalars, which loops over elements make in great numbers.

    An instance stores only its `_host`, and properties imply the other slots. Assigning to one of
    those, as giving it a base does, turns the instance into a plain `ndarray`. Users see no
    difference, so the class has the same name.
    """
    members: dict[str, object] = {"__slots__": (), "__module__": ndarray.__module__}
    members |= {name: _implied(ndarray, name, value) for name, value in _IMPLIED.items()}
    members["dtype"] = property(operator.attrgetter("_host.dtype"))
    members["__hash__"] = ndarray.__hash__
    for kind in (bool, int, float, operator.index):
        members[f"__{kind.__name__}__"] = _conversion(
            kind, getattr(ndarray, f"__{kind.__name__}__")
        )
    for short in ("neg", "abs", "invert"):
        members[f"__{short}__"] = _unary(getattr(operator, short), getattr(ndarray, f"__{short}__"))
    for name, short in _OPERATORS.items():
        own, mirror = f"__{short}__", f"__{_MIRRORS.get(short, 'r' + short)}__"
        members[own] = _operator(ndarray, name, own, mirror, reflected=False)
        if short not in _MIRRORS:
            members[mirror] = _operator(ndarray, name, mirror, own, reflected=True)
            members[f"__i{short}__"] = members[own]
    return type(ndarray.__name__, (ndarray,), members)


def _implied(ndarray: type[Array], name: str, value: object) -> property:
    """A property that reads as `value`. Setting it first makes the scalar a plain `ndarray`."""

    def change(self: Array, new: object) -> None:
        with lock:
            if type(self) is not ndarray:
                for each, implied in (_IMPLIED | {"dtype": self.dtype}).items():
                    getattr(ndarray, each).__set__(self, implied)
                self.__class__ = ndarray
            setattr(self, name, new)

    return property(lambda self: value, change)


def _conversion(convert: Callable[..., T], general: Callable[[Array], T]) -> Callable[[Array], T]:
    def method(self: Array) -> T:
        try:
            return general(self) if tracers else convert(self._host)
        except TypeError:
            return general(self)

    return method


def _unary(
    function: Callable[[np.generic], np.generic], general: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    def method(self: Array) -> Array:
        try:
            return general(self) if tracers else host_only(_run(function, self._host))
        except REFUSALS:
            return general(self)

    return method


def _operator(ndarray: type[Array], name: str, own: str, mirror: str, reflected: bool) -> Method:
    """A scalar's method `own`. With an array, it calls that array's method `mirror`."""
    function, is_for_integers = getattr(operator, f"__{_OPERATORS[name]}__"), name in _FOR_INTEGERS
    general, mirrored = getattr(ndarray, own), getattr(ndarray, mirror)

    def method(self: Array, other: Any) -> Array:
        """A hot path."""
        cls = type(self)
        if tracers or cls is ndarray:
            return general(self, other)
        if type(other) is cls:
            b = other._host
        elif type(other) in REAL_NUMBERS:
            b = other
        elif type(other) is ndarray and type(other._host) is np.ndarray:
            return mirrored(other, self._host)
        else:
            return general(self, other)
        x = _new(cls)
        try:
            x._host = _run(function, b, self._host) if reflected else _run(function, self._host, b)
        except REFUSALS:
            return general(self, other)
        return general(self, other) if is_for_integers and x.dtype.kind == "f" else x

    return method
