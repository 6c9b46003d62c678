"""What the modules of this package share: the types of a device, tables of rows, and boxes.

Annotations name the types of `tracejit.llvm`, which stand for those of either device.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NamedTuple, TypeVar

import tracejit as tj
from tracejit._ops.flat import convert, reads, writes
from tracejit.llvm import Array3f, Bool, Float, Int32, UInt32
from tracejit.runtime.cpu import CPU

Flat = TypeVar("Flat", Float, UInt32)
Real = TypeVar("Real", Float, Array3f)
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., object])

NOTHING = 2**32 - 1  # In place of an index.
BOX_WORDS = 6
_LEAST_PADDED = 64


def types_of(array: tj.ArrayBase) -> ModuleType:
    """The module of untracked types for the array's device."""
    return tj.llvm if array._family.device is CPU else tj.cuda


def frozen(function: Function) -> Function:
    """`freeze`, with no warning about recordings, since users cannot act on one."""
    return tj.freeze(function, warn_after=sys.maxsize)


def correctly_rounded(like: tj.ArrayBase) -> AbstractContextManager[object]:
    """A `with` block that turns off a GPU's approximate quotients and roots."""
    is_gpu = like._family.device is not CPU
    return tj.scoped_set_flag(tj.JitFlag.FastMath, False) if is_gpu else nullcontext()


def argument(like: tj.ArrayBase, number: int) -> UInt32:
    """A number that is never compiled in, so that meshes of all sizes share their kernels."""
    return convert.argument(types_of(like).UInt32, number)


def bits_of(x: Float) -> UInt32:
    return tj.reinterpret_array(types_of(x).UInt32, x)


def float_of(bits: UInt32 | Int32) -> Float:
    return tj.reinterpret_array(types_of(bits).Float, bits)


def lesser(a: Real, b: Real) -> Real:
    """`minimum` for values that are not NaN, which is one instruction on every machine."""
    return tj.select(a < b, a, b)


def greater(a: Real, b: Real) -> Real:
    return tj.select(a > b, a, b)


def longest(v: Array3f) -> Float:
    return greater(greater(v.x, v.y), v.z)


def at(source: T, index: UInt32, active: Bool | bool = True) -> T:
    """`gather` in the source's own type."""
    return tj.gather(type(source), source, index, active)


def padded(indices: UInt32, most: int = NOTHING) -> UInt32:
    """The indices followed by `NOTHING`, up to a size that is a power of two, or `most`.

    A frozen function is far cheaper to call with sizes that it has seen before.
    """
    size = min(max(1 << (len(indices) - 1).bit_length(), _LEAST_PADDED), most)
    lane = tj.arange(type(indices), size)
    is_used = lane < argument(indices, len(indices))
    return tj.select(is_used, at(indices, lane, is_used), NOTHING)


def read_row(table: Flat, length: int, row: UInt32, active: Bool | bool = True) -> list[Flat]:
    return reads.read_rows("Mesh", type(table), table, row, active, length)


def write_row(table: Flat, values: Sequence[Flat], row: UInt32, active: Bool | bool = True) -> None:
    """No two lanes may write the same row."""
    writes.write("Mesh", None, table, values, row, active, tj.ReduceMode.Permute)


def table_of(columns: Sequence[Flat], rows: int) -> Flat:
    """A flat array with the columns side by side."""
    table = tj.empty(type(columns[0]), rows * len(columns))
    write_row(table, columns, tj.arange(types_of(table).UInt32, rows))
    return table


class Box(NamedTuple):
    low: Array3f
    high: Array3f

    @staticmethod
    def around(a: Array3f, b: Array3f, c: Array3f) -> Box:
        return Box(lesser(lesser(a, b), c), greater(greater(a, b), c))

    @staticmethod
    def empty(like: tj.ArrayBase) -> Box:
        vector = types_of(like).Array3f
        return Box(vector(math.inf), vector(-math.inf))

    @staticmethod
    def read(table: Float, row: UInt32) -> Box:
        vector, values = types_of(table).Array3f, read_row(table, BOX_WORDS, row)
        return Box(vector(values[:3]), vector(values[3:]))

    def write(self, table: Float, row: UInt32) -> None:
        write_row(table, [*self.low, *self.high], row)

    def as_table(self, rows: int) -> Float:
        return table_of([*self.low, *self.high], rows)

    def joined(self, other: Box) -> Box:
        return Box(lesser(self.low, other.low), greater(self.high, other.high))

    def half_area(self) -> Float:
        x, y, z = self.high - self.low
        return tj.fma(x, y, (x + y) * z)
