"""The rules of reductions and scans."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat import reads
from tracejit._ops.flat.base import record
from tracejit._ops.flat.create import arange, view
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.gradients import widened
from tracejit._ops.flat.tracking import Vertex
from tracejit._ops.nd.folds import sum_together
from tracejit._transforms.autodiff.factors import (
    at_least,
    at_most,
    result,
    saved,
    times,
    total,
    working_type,
)
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.autodiff.sharing import sharing
from tracejit._transforms.autodiff.totals import Site, Totals
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT32, INT64
from tracejit.ir.reductions import identity


class _Groups:
    """Those of a fold of one operand. A scan has one for each element."""

    def __init__(self, vertex: Vertex) -> None:
        self._vertex, self._fold = vertex, vertex.data
        self._source = next(filter(None, vertex.sources))

    def collect(self, op: ops.Op, x: Any, **changes: Any) -> Any:
        vertex, node = self._vertex, widened(x, self._source.shape)._node
        fold = self._fold._replace(op=op, **changes)
        return record(type(x), vertex.op, vertex.shape, (node,), fold)

    def spread(self, y: Any) -> Any:
        """The transpose of collecting sums."""
        if self._vertex.op is g.SCAN:
            return self.collect(ops.ADD, y, reverse=not self._fold.reverse)
        block, width = self._fold.block, self._fold.width
        if y._size == 1:
            return y
        if width is None:
            return _view(y, self._source.shape[0], (1, 0), (block,))
        rows = -(-block // width)
        padded = _view(y, y._size * rows, (width, 0, 1), (rows, width))
        if rows * width == block:
            return padded
        return _view(padded, self._source.shape[0], (rows * width, 1), (block,))

    def factors(self, is_forward: bool) -> list[tuple[Any, Any]]:
        """Pairs of an own factor and a common one."""
        rule, (x,) = sharing(self._fold.op, self._vertex.dtype), saved(self._vertex)
        y = self.spread(result(self._vertex)) if rule.needs_result else None
        tallies = [self.collect(op, values) for op, values in rule.tallies(x, y)]
        return list(zip(rule.own(x, y, is_forward), rule.common(tallies, is_forward), strict=True))

    def leaders(self) -> Any:
        """Of a running extreme, where each element's is, or else a bad index."""
        (x,) = saved(self._vertex)
        cls = x._family[INT32 if x._size <= INT32.highest else INT64]
        leads = (x == self.collect(self._fold.op, x, exclusive=False)) | (x != x)
        latest = ops.MIN if self._fold.reverse else ops.MAX
        return self.collect(
            latest, select(leads, arange(cls, x._size), identity(latest, cls._dtype))
        )


def _view(x: Any, size: int, strides: g.Shape, extents: g.Shape) -> Any:
    return record(type(x), g.VIEW, (size,), (x._node,), g.AffineMap(0, strides, extents))


def _follows_leaders(vertex: Vertex) -> bool:
    return vertex.op is g.SCAN and vertex.data.op in (ops.MIN, ops.MAX)


def _forward(vertex: Vertex, tangents: list[Any]) -> Any:
    if len(tangents) > 1:
        shape = next(filter(None, vertex.sources)).shape
        return sum_together(*[widened(vertex.cls(0) if x is None else x, shape) for x in tangents])
    groups, (tangent,) = _Groups(vertex), tangents
    if _follows_leaders(vertex):
        source = widened(tangent, vertex.shape)
        return reads.read("scan", vertex.cls, source, groups.leaders(), checked=False)
    if vertex.data.op is not ops.ADD:
        tangent = at_least(working_type(vertex.dtype), tangent)
    terms = [
        times(groups.collect(ops.ADD, times(tangent, own)), common)
        for own, common in groups.factors(is_forward=True)
    ]
    return at_most(vertex.dtype, total(terms))


def _backward(vertex: Vertex, cotangent: Any, totals: Totals) -> None:
    if len(vertex.sources) > 1:
        for place, source in enumerate(vertex.sources):
            totals.add(source, cotangent if cotangent._size == 1 else view(cotangent, place, 1, 1))
        return
    groups, (source,) = _Groups(vertex), vertex.sources
    assert source is not None
    if _follows_leaders(vertex):
        access, everyone = g.Access("scan", None, 0, vertex.shape), vertex.family[BOOL](True)
        totals.add_at(source, Site(access, groups.leaders()._node, everyone._node), cotangent)
        return
    if vertex.op is g.SCAN:
        cotangent = at_least(working_type(vertex.dtype), cotangent)
    for own, common in groups.factors(is_forward=False):
        totals.add(source, times(groups.spread(times(cotangent, common)), own))


RULES[g.REDUCE] = RULES[g.SCAN] = Rules(_forward, _backward, takes_wide=True)
