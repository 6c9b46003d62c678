"""Sizes that remember how they were computed, while a frozen function is being recorded.

A `SymInt` passes for the integer that it holds. Arithmetic on it builds a formula, and whatever
lets its value decide something adds a guard to the shape environment: a comparison guards its
outcome, and any other use the value itself. So a recording is right for all sizes that pass its
guards.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# An integer, the place of an input's size as a tuple of one, or a function and its operands.
Formula: TypeAlias = "int | tuple[int] | tuple[Callable[[int, int], int], Formula, Formula]"

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEEPEST = 40  # A longer formula is given up, and its value guarded.


def value_of(formula: Formula, sizes: Sequence[int]) -> int:
    if not isinstance(formula, tuple):
        return formula
    if len(formula) == 1:
        return sizes[formula[0]]
    return formula[0](value_of(formula[1], sizes), value_of(formula[2], sizes))


class ShapeEnv:
    """The guards of one recording: what it has assumed about the sizes of its inputs."""

    def __init__(self) -> None:
        self.guards: dict[Formula, int] = {}  # The value that each must have.
        self.owner: int | None = threading.get_ident()  # To other threads, a size is a number.

    def allows(self, sizes: Sequence[int]) -> bool:
        """Whether these sizes pass all guards. Each guard may rely on those before it."""
        return all(value_of(formula, sizes) == value for formula, value in self.guards.items())


class SymInt:
    """An integer with the formula that gave it. It is *live* in the thread that is recording."""

    __slots__ = ("depth", "formula", "shape_env", "value")

    def __init__(self, shape_env: ShapeEnv, formula: Formula, value: int, depth: int = 0) -> None:
        self.shape_env, self.formula, self.value, self.depth = shape_env, formula, value, depth

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass of `int` could be read without our knowing."""
        return int

    @property
    def is_live(self) -> bool:
        return self.shape_env.owner == threading.get_ident()

    def __index__(self) -> int:
        if self.is_live:
            self.shape_env.guards[self.formula] = self.value
        return self.value

    __int__ = __trunc__ = __floor__ = __ceil__ = __index__

    def __hash__(self) -> int:
        """Our own tables go on to compare their keys. A user's might act on a miss."""
        is_ours = sys._getframe(1).f_code.co_filename.startswith(_PACKAGE)
        return hash(self.value if is_ours else self.__index__())

    def __bool__(self) -> bool:
        return operator.ne(self, 0)

    def __neg__(self) -> Any:
        return 0 - self  # type: ignore[operator]

    def __pos__(self) -> SymInt:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__index__(), name)

    def __array__(self, dtype: object = None, copy: object = None) -> object:
        return sys.modules["numpy"].array(self.__index__(), dtype)

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (self.__index__(),)


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "mod": None}


def _operation(name: str, is_reflected: bool) -> Callable[[SymInt, Any], Any]:
    function: Any = getattr(operator, name, None) or getattr(operator, f"{name}_", divmod)
    is_followed = name in _COMPARISONS or name in _NEUTRAL
    neutral = None if is_reflected and name not in ("add", "mul") else _NEUTRAL.get(name)

    def method(self: SymInt, other: Any) -> Any:
        if type(other) is SymInt and not (other.is_live and other.shape_env is self.shape_env):
            other = other.__index__()
        if type(other) not in (int, SymInt) or not is_followed or not self.is_live:
            if not isinstance(other, int | float | complex):
                return NotImplemented
            pair = [x.__index__() if type(x) is SymInt else x for x in (self, other)]
            return function(*pair[:: -1 if is_reflected else 1])
        if type(other) is int and other == neutral:
            return self
        if type(other) is int:
            other = SymInt(self.shape_env, other, other)
        a, b = (other, self) if is_reflected else (self, other)
        formula, value = (function, a.formula, b.formula), function(a.value, b.value)
        if name in _COMPARISONS:
            if a.formula != b.formula:
                self.shape_env.guards[formula] = value
            return value
        if name in ("floordiv", "mod") and type(b.formula) is tuple:
            bool(b)  # It is not zero.
        result = SymInt(self.shape_env, formula, value, a.depth + b.depth + 1)
        return result if result.depth < _DEEPEST else result.__index__()

    return method


def _by_value(function: Any) -> Callable[..., object]:
    return lambda self, *args: function(self.__index__(), *args)


for _name in _COMPARISONS:
    setattr(SymInt, f"__{_name}__", _operation(_name, False))
for _name in (*_NEUTRAL, "truediv", "pow", "lshift", "rshift", "and", "or", "xor", "divmod"):
    setattr(SymInt, f"__{_name}__", _operation(_name, False))
    setattr(SymInt, f"__r{_name}__", _operation(_name, True))
for _name, _function in {
    "float": float, "complex": complex, "repr": repr, "format": format, "round": round,
    "invert": operator.invert,
}.items():  # fmt: skip
    setattr(SymInt, f"__{_name}__", _by_value(_function))


class Encoded(bytes):
    """The `data` of a scalar node whose value is a symbolic int."""

    size: SymInt
