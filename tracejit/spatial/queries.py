"""Searches the tree for rays and points. Start at `search`, the one loop that every query runs.

It goes depth first, nearest child first, and in each iteration a lane is at one record. The
children that a node leaves to be visited are one `_Group`, so a lane pushes or pops at most once in
an iteration, and its stack has at most an entry for each level of the tree. Boxes are ordered by
*rank*: an integer, such as the bits of a distance, which compare as the distance does.

A `Query` says what to look for. `cast` runs those for rays, and `nearest_face` that for points.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, Protocol, TypeVar

import tracejit as tj
from tracejit.llvm import Array2f64, Array3f, Array3f64, Bool, Float, Float64, Int32, UInt32, UInt64
from tracejit.spatial.arrays import NOTHING, float_of, greater, lesser, longest, types_of
from tracejit.spatial.records import WIDTH, Node, Record, Triangle, plane

Real = TypeVar("Real", Float, Float64)
Best = TypeVar("Best")

_FARTHEST = 1e38
_MISSED = 2**31 - 1  # A rank beyond infinity's.
_SLOT_BITS, _SLOT = 2, 0b11
_EMPTY, _QUEUE = 1, 0b111_1111  # A queue with no slot, and the bits of one with three.
_SORTING_NETWORK = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))

# In box tests, a ray moves along every axis by at least this share of its speed along the fastest.
# That is no more than a rounding error.
_LEAST_SLOPE = 2.0**-24
_UNIT = 2.0**-20  # Box tests scale distances along that axis by this, so that none overflows.
# Twice an area between these has lost nothing to underflow, and has a normal reciprocal.
_LEAST_AREA, _MOST_AREA = 2.0**-100, 2.0**120
_INFINITE_RANK = 0x7F80_0000
_TIE = 1 + 2.0**-40  # Within this factor, a point inside a triangle beats one on its edge.


class Tree(NamedTuple):
    records: UInt32
    depth: int  # No path from the root has more nodes.


class Query(Protocol[Best]):
    """What to look for. `Best` is a PyTree that describes the best triangle so far."""

    def limit(self, best: Best) -> Int32:
        """The highest rank at which a better triangle could be."""

    def reach(self, node: Node, best: Best) -> list[tuple[Int32, Bool]]:
        """For each slot, a rank that nothing in its box is below, and whether to look there."""

    def improved(self, triangle: Triangle, best: Best) -> Best:
        """`best`, or this triangle if it is better."""


class _Group(NamedTuple):
    """Children of one node that are yet to be visited."""

    first_child: UInt32
    queue: Int32  # Their slots, with the next one lowest, under a leading 1.
    floor: Int32  # None of them has a lower rank, and nor has anything under them on the stack.

    @staticmethod
    def unpacked(word: UInt64) -> _Group:
        types = types_of(word)
        high = types.Int32(word >> 32)
        return _Group(types.UInt32(word), high & _QUEUE, high & ~_QUEUE)

    def packed(self) -> UInt64:
        wide = types_of(self.queue).UInt64
        return wide(self.floor & ~_QUEUE | self.queue) << 32 | wide(self.first_child)


def rank_of(distance: Float) -> Int32:
    return tj.reinterpret_array(types_of(distance).Int32, distance)


def is_in_range(point: Array3f) -> Bool:
    """Whether the point's differences from all vertices are finite."""
    return tj.all(abs(point) <= _FARTHEST)


def _ranked(node: Node, reach: list[tuple[Int32, Bool]], floor: Int32) -> _Group:
    """The children worth visiting. Its floor is for when the first of them has been taken."""
    keys = [
        tj.select(is_reached & (node.children > slot), rank & ~_SLOT | slot, _MISSED)
        for slot, (rank, is_reached) in enumerate(reach)
    ]
    for a, b in _SORTING_NETWORK:
        keys[a], keys[b] = tj.minimum(keys[a], keys[b]), tj.maximum(keys[a], keys[b])
    queue = type(floor)(_EMPTY)
    for key in reversed(keys):
        queue = tj.select(key == _MISSED, _EMPTY, queue << _SLOT_BITS | key & _SLOT)
    return _Group(node.first_child, queue, tj.minimum(keys[1] & ~_SLOT, floor))


def search(tree: Tree, query: Query[Best], best: Best, active: Bool) -> Best:
    """`best`, improved by every triangle that can improve it."""
    types = types_of(tree.records)
    stack = tj.alloc_local(types.UInt64, tree.depth)

    def visit(
        index: UInt32, group: _Group, height: UInt32, best: Best
    ) -> tuple[UInt32, _Group, UInt32, Best]:
        record = Record(tree.records, index)
        # It is read before it is known to be needed, so as not to wait for the box tests.
        saved = _Group.unpacked(stack.read(height - 1, height > 0))
        has_siblings = group.queue != _EMPTY
        waiting = tj.select(has_siblings, group, saved)
        # The limit lags by an iteration, so that the next record can load during a triangle test.
        node, limit = record.as_node(), query.limit(best)
        children = _ranked(node, query.reach(node, best), waiting.floor)
        descends = children.queue != _EMPTY
        pushes, pops = descends & has_siblings, ~(descends | has_siblings)
        stack.write(group.packed(), height, pushes)
        best = tj.if_stmt(
            (best,),
            record.is_triangle,
            lambda best: query.improved(record.as_triangle(), best),
            lambda best: best,
            label="triangle",
            mode="symbolic",
        )
        first_child, queue, floor = tj.select(descends, children, waiting)
        goes_on = descends | (floor <= limit)
        index = tj.select(goes_on, first_child + types.UInt32(queue & _SLOT), NOTHING)
        height = height + types.UInt32(pushes) - types.UInt32(pops)
        return index, _Group(first_child, queue >> _SLOT_BITS, floor), height, best

    root = tj.select(active, types.UInt32(0), NOTHING)
    # The root has a sibling beyond every limit, so a search ends there if not before.
    last = _Group(types.UInt32(0), types.Int32(_EMPTY << _SLOT_BITS), types.Int32(_MISSED))
    start = (root, last, types.UInt32(0), best)
    return tj.while_loop(
        start, lambda index, *_: index != NOTHING, visit, label="search", mode="symbolic"
    )[-1]


class Crossing(NamedTuple):
    t: Float
    face: UInt32
    u: Float
    v: Float


class _Ray:
    """The query for the first hit. It leaves no gap through which a ray could slip.

    A triangle's corners are sheared so that the ray becomes an axis, and the ray hits if the
    triangle then covers the origin. A corner lands in the same place for all the triangles that
    share it, and the side of an edge that the origin is on is decided exactly. So the sheared mesh
    is as closed as the real one. Boxes are widened by more than that shear can move a corner.
    """

    def __init__(self, origin: Array3f, direction: Array3f) -> None:
        self._origin = origin
        size = abs(direction)
        self._speed = longest(size)
        self._is_x, self._is_y = size.x == self._speed, size.y == self._speed
        across, up, self._forwards = self._turned(direction)
        self._shear = -across / self._forwards, -up / self._forwards
        slope = greater(size / self._speed, type(size)(_LEAST_SLOPE))
        self._inverse = tj.copysign(_UNIT / slope, direction)

    def _turned(self, v: Array3f) -> tuple[Float, Float, Float]:
        """The components, with that along the fastest axis last."""
        is_x, is_y = self._is_x, self._is_y & ~self._is_x
        last = tj.select(is_x, v.x, tj.select(is_y, v.y, v.z))
        return tj.select(is_x, v.z, v.x), tj.select(is_y, v.z, v.y), last

    def limit(self, best: Crossing) -> Int32:
        return rank_of(best.t * self._speed * _UNIT)

    def reach(self, node: Node, best: Crossing) -> list[tuple[Int32, Bool]]:
        spans = self._spans(node, self.limit(best))
        return [(enters, enters <= leaves) for enters, leaves in spans]

    def _spans(self, node: Node, limit: Int32) -> Iterator[tuple[Int32, Int32]]:
        """For each slot, the ranks at which the ray enters its box and leaves it."""
        inverse, offset = self._inverse, node.corner - self._origin
        to_corner, step, margin = offset * inverse, node.spacing * inverse, node.margin(offset)
        early, late = (tj.fma(abs(inverse), x, to_corner) for x in (-margin, margin))
        near, far = tj.select(inverse < 0, (node.highs, node.lows), (node.lows, node.highs))
        for slot in range(WIDTH):
            # The ranks of negative distances are in the wrong order, but all below 0.
            x, y, z = map(rank_of, tj.fma(plane(near, slot), step, early))
            enters = tj.maximum(tj.maximum(x, y), tj.maximum(z, 0))
            x, y, z = map(rank_of, tj.fma(plane(far, slot), step, late))
            yield enters, tj.minimum(tj.minimum(x, y), tj.minimum(z, limit))

    def improved(self, triangle: Triangle, best: Crossing) -> Crossing:
        x, y, z = zip(*[self._turned(p - self._origin) for p in triangle[:3]], strict=True)
        across, up = (
            [tj.fma(shear, depth, p) for p, depth in zip(side, z, strict=True)]
            for shear, side in zip(self._shear, (x, y), strict=True)
        )
        is_inside, w, u, v = _covers_origin(across, up)
        t = tj.fma(w, z[0], tj.fma(u, z[1], v * z[2])) / self._forwards
        # The lowest face wins a tie, so that the result does not depend on the tree.
        is_nearer = (t < best.t) | ((t == best.t) & (triangle.face < best.face))
        return tj.select(is_inside & (t > 0) & is_nearer, Crossing(t, triangle.face, u, v), best)


class _ShadowRay(_Ray):
    """The query for any hit. It looks first in the box that the ray is in for longest."""

    def limit(self, best: Crossing) -> Int32:
        return tj.select(best.face == NOTHING, types_of(best.t).Int32(_INFINITE_RANK), -1)

    def reach(self, node: Node, best: Crossing) -> list[tuple[Int32, Bool]]:
        end = tj.select(best.face == NOTHING, super().limit(best), -1)
        return [
            (_INFINITE_RANK - rank_of(float_of(leaves) - float_of(enters)), enters <= leaves)
            for enters, leaves in self._spans(node, end)
        ]


def _areas(x: Sequence[Real], y: Sequence[Real]) -> list[Real]:
    """For each corner, twice the signed area between the opposite edge and the origin.

    Kahan's difference of products keeps its digits however thin the triangle. On a CPU that does
    not fuse, both products are rounded, and it still has the right sign or is zero.
    """
    areas = []
    for b, c in ((1, 2), (2, 0), (0, 1)):
        rounded = y[b] * x[c]
        areas.append(tj.fma(x[b], y[c], -rounded) - tj.fma(y[b], x[c], -rounded))
    return areas


def _covers_origin(x: Sequence[Float], y: Sequence[Float]) -> tuple[Bool, Float, Float, Float]:
    """Whether a triangle in the plane covers the origin, and its corners' weights there."""
    types, areas = types_of(x[0]), _areas(x, y)
    total = areas[0] + areas[1] + areas[2]
    is_sure = (reduce(lesser, map(abs, areas)) > _LEAST_AREA) & (abs(total) < _MOST_AREA)

    def exactly(*_: Bool | Float) -> tuple[Bool | Float, ...]:
        """Products of float32 are exact in float64."""
        wide = _areas(*[list(map(types.Float64, side)) for side in (x, y)])
        weights = [area / (wide[0] + wide[1] + wide[2]) for area in wide]
        is_inside = (weights[0] >= 0) & (weights[1] >= 0) & (weights[2] >= 0)
        return is_inside, *map(types.Float, weights)

    is_inside = (reduce(lesser, areas) > 0) | (reduce(greater, areas) < 0)
    scale = 1 / total
    quick = (is_inside, *[area * scale for area in areas])
    return tj.if_stmt(quick, is_sure, lambda *same: same, exactly, label="edge", mode="symbolic")


def cast(
    tree: Tree, origin: Array3f, direction: Array3f, t_max: Float, active: Bool, wants_first: bool
) -> Crossing:
    """A hit with `0 < t <= t_max`: the first, or else any. A miss has `NOTHING` as its face."""
    types = types_of(origin)
    is_ray = is_in_range(origin) & tj.all(tj.isfinite(direction)) & tj.any(direction != 0)
    active = active & is_ray & (t_max > 0)
    limit = tj.minimum(t_max, tj.largest(types.Float))
    nothing = Crossing(limit, types.UInt32(NOTHING), types.Float(0), types.Float(0))
    found = search(tree, (_Ray if wants_first else _ShadowRay)(origin, direction), nothing, active)
    return found._replace(t=tj.select(found.face == NOTHING, tj.inf, found.t))


def solved(
    corners: Sequence[Array3f64], origin: Array3f64, direction: Array3f64
) -> tuple[Float64, Float64, Float64]:
    """The `t`, `u` and `v` at which a line meets a triangle's plane, in a form to differentiate."""
    a, b, c = corners
    first, second, offset = b - a, c - a, origin - a
    normal, moment = tj.cross(first, second), tj.cross(direction, offset)
    facing = tj.dot(normal, direction)
    # Rounding can let a ray hit a triangle that it sees edge on. That has no derivative.
    scale = tj.select(facing == 0, 0, 1 / tj.select(facing == 0, 1, facing))
    t = -tj.dot(normal, offset) * scale
    return t, tj.dot(second, moment) * scale, -tj.dot(first, moment) * scale


class _Nearest(NamedTuple):
    square: Float64  # Of the distance.
    bound: Float  # The distance, for box tests.
    face: UInt32


class _Point:
    """The query for the nearest triangle.

    Triangles are measured in float64. The distance changes only with the square of a step along the
    surface, so float32 would find the point to just half of its digits.
    """

    def __init__(self, point: Array3f) -> None:
        self._point, self._types = point, types_of(point)

    def limit(self, best: _Nearest) -> Int32:
        return rank_of(best.bound)

    def reach(self, node: Node, best: _Nearest) -> list[tuple[Int32, Bool]]:
        """Lengths are squared in units of the margin, so that they are in range at any scale."""
        offset = node.corner - self._point
        margin = node.margin(offset)
        corner, step = offset * (1 / margin), node.spacing * (1 / margin)
        before, after, zero = corner - 1, -1 - corner, type(corner)(0)
        ranks = []
        for slot in range(WIDTH):
            below = tj.fma(plane(node.lows, slot), step, before)
            above = tj.fma(plane(node.highs, slot), -step, after)
            square = tj.squared_norm(greater(greater(below, above), zero))
            ranks.append(rank_of(tj.sqrt(square) * margin))
        return [(rank, rank <= self.limit(best)) for rank in ranks]

    def improved(self, triangle: Triangle, best: _Nearest) -> _Nearest:
        *corners, point = map(self._types.Array3f64, (*triangle[:3], self._point))
        square = nearest_in_triangle(corners, point).square
        # The lowest face wins a tie, so that the result does not depend on the tree.
        is_nearer = (square < best.square) | ((square == best.square) & (triangle.face < best.face))
        found = _Nearest(square, self._types.Float(tj.sqrt(square)), triangle.face)
        return tj.select(is_nearer, found, best)


class Foot(NamedTuple):
    """A point of a triangle, as seen from another point."""

    square: Float64  # Of the distance.
    uv: Array2f64


def nearest_in_triangle(corners: Sequence[Array3f64], point: Array3f64) -> Foot:
    """The nearest point of a triangle. Each edge is tried too, so the area may be zero."""
    a, b, c = corners
    first, second, offset = b - a, c - a, point - a
    pair = tj.replace_shape_t(type(offset), (2, tj.Dynamic))

    def foot(u: Float64 | float, v: Float64 | float, gap: Array3f64) -> Foot:
        return Foot(tj.squared_norm(gap), pair(u, v))

    u, gap = _along(first, offset)
    best = foot(u, 0, gap)
    v, gap = _along(second, offset)
    best = _nearer(foot(0, v, gap), best)
    v, gap = _along(c - b, point - b)
    best = _nearer(foot(1 - v, v, gap), best)

    normal = tj.cross(first, second)
    area = tj.squared_norm(normal)
    lever = tj.cross(normal, offset) * (1 / tj.select(area > 0, area, 1))
    u, v = tj.dot(second, lever), -tj.dot(first, lever)
    inside = foot(u, v, offset - first * u - second * v)
    is_inside = (area > 0) & (u >= 0) & (v >= 0) & (u + v <= 1)
    return tj.select(is_inside & (inside.square <= best.square * _TIE), inside, best)


def _along(edge: Array3f64, offset: Array3f64) -> tuple[Float64, Array3f64]:
    """The share of an edge at which it is nearest to a point, and the vector to that point."""
    square = tj.squared_norm(edge)
    share = tj.dot(edge, offset) / tj.select(square > 0, square, 1)
    share = tj.select(share > 0, tj.select(share < 1, share, 1), 0)
    return share, offset - edge * share


def _nearer(a: Foot, b: Foot) -> Foot:
    return tj.select(a.square < b.square, a, b)


def nearest_face(tree: Tree, point: Array3f, max_distance: Float, active: Bool) -> UInt32:
    """The face of the nearest triangle within the distance, or else `NOTHING`."""
    types = types_of(point)
    active = active & is_in_range(point) & (max_distance >= 0)
    nothing = _Nearest(
        tj.square(types.Float64(max_distance)), abs(max_distance), types.UInt32(NOTHING)
    )
    return search(tree, _Point(point), nothing, active).face
