"""Flat indices that are linear in the variables of loops, and their way through views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.ir.graph import AffineMap


class Index(NamedTuple):
    """`offset + sum(axis * stride)`. The axes rise, and no stride is zero."""

    offset: int = 0
    strides: tuple[tuple[int, int], ...] = ()

    def plus(self, offset: int, strides: Sequence[tuple[int, int]] = ()) -> Index:
        """The axes must be new ones."""
        return Index(self.offset + offset, tuple(sorted([*self.strides, *strides])))

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """Its least and greatest values."""
        reaches = [stride * (extents[axis] - 1) for axis, stride in self.strides]
        low = self.offset + sum([x for x in reaches if x < 0])
        return low, low + sum(map(abs, reaches))


class MisalignedError(Exception):
    """An index is not linear in a view's coordinates."""


class SplitNeededError(Exception):
    """It would be, if `axis` were two axes, of which the inner has the extent `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def through(index: Index, view: AffineMap, extents: Sequence[int]) -> Index:
    """The index into a view's source. `extents` are those of the axes."""
    weight, offset, strides = 1, view.offset, []
    for extent, stride in zip(view.extents[::-1], view.strides[::-1], strict=False):
        own = [(axis, x) for axis, x in index.strides if weight <= abs(x) < weight * extent]
        coordinate = Index(index.offset // weight % extent, _divided(own, weight))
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
    return Index(offset, tuple(sorted([x for x in strides if x[1]])))


def _divided(strides: Sequence[tuple[int, int]], weight: int) -> tuple[tuple[int, int], ...]:
    if any(stride % weight for _, stride in strides):
        raise MisalignedError
    return tuple([(axis, stride // weight) for axis, stride in strides])
