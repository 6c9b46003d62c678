"""The arithmetic of a lookup, as a function of flat arrays so that it can be one composite.

A vertex of a level's lattice has a *code*: each of its coordinates times a factor, combined by sums
or by exclusive or, in 32 bits. Its features are in the row `code % size` of that level. A dense
level is the case in which the factors are the strides of a grid. Start at `look_up`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from tracejit._ops.flat.arithmetic import floor, fma
from tracejit._ops.flat.base import require_integer, require_size
from tracejit._ops.flat.convert import cast, convert
from tracejit._ops.flat.elementwise import apply, family_of, select
from tracejit._ops.flat.gradients import detached
from tracejit._ops.flat.reads import read_rows
from tracejit._ops.flat.transcendental import cos
from tracejit._ops.flat.trees import is_tracked
from tracejit._typed.arrays.copying import replace_grad
from tracejit._typed.arrays.flat import FlatArray
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT32

T = TypeVar("T")
Combine = Callable[[FlatArray, FlatArray], FlatArray]
# From a vertex's coordinates and the number of its level, its row in the whole table.
RowOf = Callable[[list[FlatArray], int], FlatArray]


class Hash(NamedTuple):
    factors: tuple[int, ...]
    combine: Combine

    def terms(self, vertex: Sequence[FlatArray]) -> list[FlatArray]:
        return [x if by == 1 else x * by for x, by in zip(vertex, self.factors, strict=True)]

    def code(self, vertex: Sequence[FlatArray]) -> FlatArray:
        return functools.reduce(self.combine, self.terms(vertex))


class Level(NamedTuple):
    scale: float  # The cells in a unit of the position.
    start: int  # Its first row in the table.
    size: int
    hash: Hash

    def row(self, code: FlatArray) -> FlatArray:
        is_power_of_two = self.size & (self.size - 1) == 0
        within = code & (self.size - 1) if is_power_of_two else code % self.size
        return within + self.start if self.start else within


class Lookup(NamedTuple):
    operation: str
    levels: tuple[Level, ...]
    features: int  # In a row.
    shift: float  # Of the lattices, in cells.
    has_simplices: bool  # Or else its cells are boxes.
    smoothing: float
    is_masked: bool = False


def div_round_up(num: int, divisor: int) -> int:
    """The quotient of two integers, rounded up."""
    divisor = require_size("div_round_up", "the divisor", divisor, 1)
    return -(-require_integer("div_round_up", "num", num) // divisor)


def next_multiple(num: int, multiple: int) -> int:
    """The least multiple of `multiple` that is `num` or more."""
    multiple = require_size("next_multiple", "multiple", multiple, 1)
    return div_round_up(require_integer("next_multiple", "num", num), multiple) * multiple


def cosine_ramp(x: T) -> T:
    """`(1 - cos(pi * x)) / 2`, which goes from 0 to 1 over [0, 1] and is level at both ends."""
    return fma(cos(apply("cosine_ramp", ops.MUL, x, math.pi)), -0.5, 0.5)


def _box_weights(fractions: Sequence[FlatArray]) -> list[FlatArray]:
    """The weights of a cell's corners in multilinear interpolation. Axis 0 varies fastest."""
    weights = [1 - fractions[0], fractions[0]]
    for t in fractions[1:]:
        weights = [weight * side for side in (1 - t, t) for weight in weights]
    return weights


def _box_codes(hash: Hash, cell: Sequence[FlatArray]) -> list[FlatArray]:
    """The codes of a cell's corners, in the order of `_box_weights`."""
    sides = [(low, low + by) for low, by in zip(hash.terms(cell), hash.factors, strict=True)]
    codes = list(sides[0])
    for pair in sides[1:]:
        codes = [hash.combine(code, side) for side in pair for code in codes]
    return codes


def _simplex(
    fractions: Sequence[FlatArray], start: FlatArray, strides: Sequence[int]
) -> tuple[list[FlatArray], list[FlatArray]]:
    """The weights of a simplex's vertices, and for each, `start` plus the strides that lead to it.

    The simplex goes from a cell's first corner to its last, one axis at a time, in the order of
    falling fractions.
    """
    pairs = [(t, type(start)(stride)) for t, stride in zip(fractions, strides, strict=True)][::-1]
    for last in range(1, len(pairs)):
        for i in range(last, 0, -1):
            a, b = pairs[i - 1], pairs[i]
            is_rising = a[0] < b[0]
            pairs[i - 1], pairs[i] = select(is_rising, b, a), select(is_rising, a, b)
    falling, sums = [t for t, _ in pairs], [start]
    for _, stride in pairs[:-1]:
        sums.append(sums[-1] + stride)
    sums.append(start + sum(strides) % 2**32)
    return [1 - falling[0], *map(operator.sub, falling, falling[1:]), falling[-1]], sums


def _vertices(
    lookup: Lookup, number: int, position: Sequence[FlatArray], row_of: RowOf | None
) -> tuple[list[FlatArray], list[FlatArray]]:
    """The weights and the rows of the vertices that a position blends, in one level."""
    level, family = lookup.levels[number], position[0]._family
    scaled = [fma(x, level.scale, lookup.shift) for x in position]
    below = [floor(x) for x in scaled]
    fractions = list(map(operator.sub, scaled, below))
    cell = [cast(family[UINT32], cast(family[INT32], x)) for x in below]
    if row_of is None:
        if lookup.has_simplices:
            weights, codes = _simplex(fractions, level.hash.code(cell), level.hash.factors)
        else:
            weights, codes = _box_weights(fractions), _box_codes(level.hash, cell)
        return weights, list(map(level.row, codes))
    axes = range(len(cell))
    if lookup.has_simplices:  # A corner has a bit for each axis.
        weights, corners = _simplex(fractions, family[UINT32](0), [1 << axis for axis in axes])
    else:
        weights, corners = _box_weights(fractions), [*map(family[UINT32], range(1 << len(cell)))]
    vertices = [[cell[axis] + (corner >> axis & 1) for axis in axes] for corner in corners]
    return weights, [row_of(vertex, number) for vertex in vertices]


def _smoothed(weight: FlatArray, strength: float) -> FlatArray:
    """The weight, with `strength` times the derivative of its `cosine_ramp` added to its own."""
    if not strength or not is_tracked(weight):
        return weight
    return replace_grad(detached(weight), fma(cosine_ramp(weight), strength, weight))


def look_up(
    lookup: Lookup, arrays: Sequence[FlatArray], row_of: RowOf | None = None
) -> list[FlatArray]:
    """The features of each level in turn, from the table, the mask and the coordinates.

    `row_of` takes the place of the levels' own hashes.
    """
    table, active, *position = arrays
    is_double = any(x._dtype is FLOAT64 for x in (table, *position))
    family = family_of(lookup.operation, *arrays)
    assert family is not None
    stored, wide = family[table._dtype], family[FLOAT64 if is_double else FLOAT32]
    table = convert(lookup.operation, stored, table)
    position, results = [convert(lookup.operation, wide, x) for x in position], []
    for number in range(len(lookup.levels)):
        totals: list[FlatArray] = []
        for weight, row in zip(*_vertices(lookup, number, position, row_of), strict=True):
            weight = _smoothed(weight, lookup.smoothing)
            found = read_rows(lookup.operation, stored, table, row, active, lookup.features)
            if totals:
                totals = [fma(cast(wide, x), weight, y) for x, y in zip(found, totals, strict=True)]
            else:
                totals = [cast(wide, x) * weight for x in found]
        results += totals
    # A lane that is off reads zeros, but its weights may be NaN.
    return [cast(stored, select(active, x, 0) if lookup.is_masked else x) for x in results]
