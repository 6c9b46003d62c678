"""Integer formulas that the host works out before a launch: counts of tasks, sizes of scratch.

They keep every size out of a kernel's text, so that a new size compiles nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass


def _width(divisor: int, _: int = 0) -> int:
    """The base-2 logarithm of `divisor`, rounded up."""
    return (divisor - 1).bit_length()


def _reciprocal(divisor: int, bits: int) -> int:
    """As an int64, an m for which `n * m >> bits + width` is `n // divisor` if n < 2**bits."""
    multiplier = 2 ** (bits + _width(divisor)) // divisor + 1
    return multiplier - (multiplier >> 63 << 64)


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min,
    "max": max,
    "width": _width,
    "reciprocal": _reciprocal,
}


@dataclass(frozen=True, slots=True)
class Size:
    """A formula, as an expression tree. Its leaves are `THREADS`, `DOMAIN` and `size_of` a term."""

    function: str  # A key of `_FUNCTIONS`, or the kind of leaf.
    operands: tuple[Size | int, ...] = ()

    def __add__(self, other: Size | int) -> Size:
        return Size("add", (self, other))

    def __sub__(self, other: Size | int) -> Size:
        return Size("sub", (self, other))

    def __mul__(self, other: Size | int) -> Size:
        return Size("mul", (self, other))

    def __floordiv__(self, other: Size | int) -> Size:
        return Size("div", (self, other))

    def __rfloordiv__(self, other: int) -> Size:
        return Size("div", (other, self))

    def ceil_div(self, other: Size | int) -> Size:
        return (self + other - 1) // other

    def at_most(self, other: Size | int) -> Size:
        return Size("min", (self, other))

    def at_least(self, other: Size | int) -> Size:
        return Size("max", (self, other))

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.operands))})"


THREADS = Size("threads")  # How many tasks the device runs at once.
DOMAIN = Size("domain")  # How many elements the kernel iterates over.


# Each term has a list of numbers, which `runtime.walk` fills in. These are the places in it.
ELEMENTS = 0
LANES = 1  # Of an effect.
BLOCK, WIDTH, COLUMN_LANES = 1, 2, 3  # Of a fold, with blocks and with columns.
OFFSET, STRIDES = 1, 2  # Of a view. Its strides are followed by the extents of all axes but one.
EXTENTS = 1  # Of a matrix product, or of a roll, whose shifts follow them.
NEST_ARGUMENTS = 1  # The first of them.


def size_of(term: int, which: int = ELEMENTS) -> Size:
    """The number at place `which` in a term's list: by default, how many elements the term has."""
    return Size("term", (term, which))


def evaluate(size: Size | int, fact: Callable[[Size], int]) -> int:
    """The value of a formula, where `fact` gives the value of each leaf."""
    if isinstance(size, int):
        return size
    function = _FUNCTIONS.get(size.function)
    if function is None:
        return fact(size)
    return function(evaluate(size.operands[0], fact), evaluate(size.operands[1], fact))
