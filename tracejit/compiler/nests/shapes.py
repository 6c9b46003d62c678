"""A graph together with the sizes of one evaluation, and affine indices into its terms.

`Shapes` says what each term reads, and estimates what fusing it would cost and gain. `through` maps
an `AffineIndex`, which is linear in the variables of loops, from a view to its source.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.compiler.terms import Graph, operands_first
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16
from tracejit.ir.ops import Op
from tracejit.ir.sizes import BLOCK, OFFSET, STRIDES, WIDTH

FOLD_COST = 64  # The cap on a term's estimated cost, in the units of `Op.cost`.
_EXPANSION = 4  # A term with so many times the elements of any of its inputs is a broadcast.


class AxisFold(NamedTuple):
    """A reduction of the middle axis of operands that have the shape (outer, length, inner)."""

    op: Op  # `MULADD` for a dot product.
    operands: tuple[int, ...]
    length: int
    inner: int
    passes: tuple[int, ...]  # Earlier reductions of the same axis, which this one replaces.

    @property
    def first(self) -> g.AffineMap:
        """The map from a result's index to that of the first element that it folds."""
        if self.inner == 1:
            return g.AffineMap(0, (self.length,))
        return g.AffineMap(0, (self.length * self.inner, 1), (self.inner,))


class Shapes:
    """Facts about each term of a graph, in lists by position."""

    def __init__(self, graph: Graph, sizes: Sequence[int]) -> None:
        self.terms = terms = graph.terms
        self._numbers = [[sizes[slot] for slot in slots] for slots in graph.sizes]
        self.size = [numbers[0] for numbers in self._numbers]
        self.order = operands_first(terms, graph.roots)
        self.rank = {position: rank for rank, position in enumerate(self.order)}
        self.users: list[list[int]] = [[] for _ in terms]
        self.folds: dict[int, AxisFold] = {}
        # For each term, of all that a nest could compute on the way to it:
        self.cost = [0] * len(terms)  # The work for one element, but for what it broadcasts.
        self.level = [0] * len(terms)  # The longest chain of reductions.
        self.largest = self.size[:]  # The size of the largest input.
        self.gains = [False] * len(terms)  # Whether flat kernels would store or repeat something.
        for position in self.order:
            for operand in terms[position].operands:
                self.users[operand].append(position)
            if (fold := self._fold(position)) is not None:
                self.folds[position] = fold
            if self.is_fusible(position):
                self._measure(position)
            elif terms[position].op in g.SCALARS:
                self.largest[position] = 1

    def is_fusible(self, position: int) -> bool:
        """Whether a nest can compute a term from its operands, and need not take it as an input."""
        term = self.terms[position]
        is_known = term.op.reference is not None or term.op is g.VIEW or position in self.folds
        return is_known and self.size[position] > 1

    def operands(self, position: int) -> tuple[int, ...]:
        return (self.folds.get(position) or self.terms[position]).operands

    def is_broadcast(self, position: int, expansion: int = _EXPANSION) -> bool:
        """Whether a term has at least `expansion` times the elements of its largest input."""
        return self.size[position] >= expansion * self.largest[position]

    def view(self, position: int) -> g.AffineMap:
        numbers, end = self._numbers[position], STRIDES + self.terms[position].attribute.rank
        return g.AffineMap(numbers[OFFSET], tuple(numbers[STRIDES:end]), tuple(numbers[end:]))

    def _fold(self, position: int) -> AxisFold | None:
        """A term as a reduction of one whole axis, or None if it is not one."""
        term, numbers = self.terms[position], self._numbers[position]
        if term.op not in (g.REDUCE, g.DOT) or len(numbers) <= BLOCK or term.dtype is FLOAT16:
            return None
        block, inner = numbers[BLOCK], numbers[WIDTH] if term.attribute.columns else 1
        operands, passes = term.operands, list[int]()
        while term.op is g.REDUCE and self._is_earlier_pass(operands[0], position, block, inner):
            passes.append(operands[0])
            block, operands = self._numbers[operands[0]][BLOCK], self.terms[operands[0]].operands
        size = self.size[operands[0]]
        if not size or block <= inner or block % inner or size % block:
            return None
        op = ops.MULADD if term.op is g.DOT else term.attribute.op
        return AxisFold(op, operands, block // inner, inner, tuple(passes))

    def _is_earlier_pass(self, position: int, last: int, width: int, inner: int) -> bool:
        """Whether a term folds, a few rows at a time, the columns that `last` finishes."""
        term, numbers = self.terms[position], self._numbers[position]
        final = self.terms[last].attribute
        if term.op is not g.REDUCE or not (term.attribute.columns and final.columns):
            return False
        is_alike = term.attribute.op is final.op and numbers[WIDTH] == width
        return is_alike and not numbers[BLOCK] % inner

    def _measure(self, position: int) -> None:
        term, operands = self.terms[position], self.operands(position)
        cost = sum([self.cost[x] for x in set(operands)])
        level = max([self.level[x] for x in operands])
        gains = any([self.gains[x] for x in operands])
        if (fold := self.folds.get(position)) is not None:
            gains = term.op is g.DOT or level > 0 or self.is_broadcast(operands[0])
            cost, level = (cost + 1) * fold.length, level + 1
        elif term.op is not g.VIEW:
            cost += term.cost
        elif term.attribute.repeats:
            cost, gains = 0, level > 0
        self.cost[position], self.level[position] = min(cost, FOLD_COST), level
        self.largest[position] = max([self.largest[x] for x in operands])
        self.gains[position] = gains


class AffineIndex(NamedTuple):
    """`offset + sum(axis * stride)`. The axes rise, and no stride is zero."""

    offset: int = 0
    strides: tuple[tuple[int, int], ...] = ()

    def plus(self, offset: int, strides: Sequence[tuple[int, int]] = ()) -> AffineIndex:
        """This index with an offset and further strides, whose axes must be new to it."""
        return AffineIndex(self.offset + offset, tuple(sorted([*self.strides, *strides])))

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """Its least and greatest values."""
        reaches = [stride * (extents[axis] - 1) for axis, stride in self.strides]
        low = self.offset + sum([x for x in reaches if x < 0])
        return low, low + sum(map(abs, reaches))


class MisalignedError(Exception):
    """An index is not linear in a view's coordinates."""


class SplitNeededError(Exception):
    """An index would be linear if `axis` were two axes, the inner with the extent `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def through(index: AffineIndex, view: g.AffineMap, extents: Sequence[int]) -> AffineIndex:
    """The index into a view's source, for an index into the view. `extents` are the loops'."""
    weight, offset, strides = 1, view.offset, []
    for extent, stride in zip(view.extents[::-1], view.strides[::-1], strict=False):
        own = [(axis, x) for axis, x in index.strides if weight <= abs(x) < weight * extent]
        coordinate = AffineIndex(index.offset // weight % extent, _divided(own, weight))
        for axis, step in coordinate.strides:
            inner = extent // abs(step)
            if extents[axis] > inner and not extent % step and not extents[axis] % inner:
                raise SplitNeededError(axis, inner)
        low, high = coordinate.bounds(extents)
        if low < 0 or high >= extent:
            raise MisalignedError
        offset += coordinate.offset * stride
        strides += [(axis, step * stride) for axis, step in coordinate.strides]
        weight *= extent
    outermost = _divided([x for x in index.strides if abs(x[1]) >= weight], weight)
    strides += [(axis, step * view.strides[0]) for axis, step in outermost]
    offset += index.offset // weight * view.strides[0]
    return AffineIndex(offset, tuple(sorted([x for x in strides if x[1]])))


def _divided(strides: Sequence[tuple[int, int]], weight: int) -> tuple[tuple[int, int], ...]:
    if any(stride % weight for _, stride in strides):
        raise MisalignedError
    return tuple([(axis, stride // weight) for axis, stride in strides])
