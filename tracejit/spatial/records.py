"""How the tree lies in memory: one table, in which each record is a triangle or a node.

Both have 12 words, so the lanes of a packet load theirs together whichever they are at. The root is
record 0.

| Words | A triangle | A node |
|---|---|---|
| 0 to 2 | Its first corner | The low corner of a grid of 256 planes along each axis |
| 3 to 8 | The other two | For each side of a box, the children's planes, in a byte each |
| 9 | Its face | Its first child's record. The others follow that. |
| 10, 11 | 0 | The grid's three spacings, as the high halves of floats; how many children it has |
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import tracejit as tj
from tracejit.llvm import Array3f, Array3u, Bool, Float, UInt32
from tracejit.spatial.arrays import Box, bits_of, float_of, greater, longest, read_row, types_of

WIDTH = 4  # The most children of a node.
WORDS = 12
LARGEST = 1e36  # Of a coordinate. Box tests multiply differences by up to 16.

_LAST_PLANE = 255
_HIGH_HALF, _LOW_HALF = 0xFFFF0000, 0xFFFF
_LEAST_SPACING = 2.0**-106  # It stays a normal number when a box test scales it down.
# Placing a plane, testing a box and testing a triangle round 17 times between them, each time by at
# most 2**-24 of the distance from the query to the far side of the node.
_ROUNDING = 24 * 2.0**-24


class Triangle(NamedTuple):
    a: Array3f
    b: Array3f
    c: Array3f
    face: UInt32

    def words(self) -> list[UInt32]:
        blank = type(self.face)(0)
        return [*map(bits_of, (*self.a, *self.b, *self.c)), self.face, blank, blank]


class Node(NamedTuple):
    corner: Array3f
    spacing: Array3f
    lows: Array3u  # The planes, which `plane` unpacks.
    highs: Array3u
    first_child: UInt32
    children: UInt32

    @staticmethod
    def around(boxes: Sequence[Box], first_child: UInt32, children: UInt32) -> Node:
        """A node whose planes enclose the box in each slot."""
        types, whole = types_of(children), reduce(Box.joined, boxes)
        exact = greater((whole.high - whole.low) / _LAST_PLANE, types.Array3f(_LEAST_SPACING))
        spacing = types.Array3f([float_of((bits_of(x) | _LOW_HALF) + 1) for x in exact])
        density, lows, highs = 1 / spacing, [], []
        for slot, box in enumerate(boxes):
            low, high = ((x - whole.low) * density for x in box)
            lows.append(types.Array3u(low) << 8 * slot)
            highs.append(tj.minimum(types.Array3u(tj.ceil(high)), _LAST_PLANE) << 8 * slot)
        return Node(
            whole.low, spacing, reduce(or_, lows), reduce(or_, highs), first_child, children
        )

    def words(self) -> list[UInt32]:
        x, y, z = map(bits_of, self.spacing)
        planes = [*map(bits_of, self.corner), *self.lows, *self.highs]
        return [*planes, self.first_child, x | y >> 16, z | self.children]

    def margin(self, offset: Array3f) -> Float:
        """How far to widen the node's boxes, so that no rounding hides a triangle from a query.

        `offset` goes from the query's point to the corner.
        """
        return tj.fma(longest(self.spacing), _LAST_PLANE, longest(abs(offset))) * _ROUNDING


def plane(planes: Array3u, slot: int) -> Array3f:
    """How many spacings from the corner a child's planes are."""
    types = types_of(planes)
    return types.Array3f(types.Array3i(planes >> 8 * slot & _LAST_PLANE))


class Record:
    """A loaded record, to be read as either kind. As a node, a triangle has no children."""

    def __init__(self, table: UInt32, index: UInt32) -> None:
        self._words, self._types = read_row(table, WORDS, index), types_of(table)
        self.is_triangle: Bool = self._words[11] == 0

    def _vector(self, words: Sequence[UInt32]) -> Array3f:
        return self._types.Array3f([float_of(word) for word in words])

    def as_node(self) -> Node:
        words, planes = self._words, self._types.Array3u
        spacing = self._vector([words[10] & _HIGH_HALF, words[10] << 16, words[11] & _HIGH_HALF])
        sides = planes(words[3:6]), planes(words[6:9])
        return Node(self._vector(words[:3]), spacing, *sides, words[9], words[11] & _LOW_HALF)

    def as_triangle(self) -> Triangle:
        # A node's planes could pass for subnormal floats, which are slow even in idle lanes.
        rest = [tj.select(self.is_triangle, word, 0) for word in self._words[3:9]]
        a, b, c = map(self._vector, (self._words[:3], rest[:3], rest[3:]))
        return Triangle(a, b, c, self._words[9])
