"""A GPU's reductions: lanes by shuffles, warps through shared memory, and tasks in a second stage.

No atomics are involved, so a sum has the same bits on every run. A result that one task can finish
alone is stored at once, and the second stage is not launched.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tracejit.compiler.gpu.tiling import (
    MOST_COST,
    RowTiling,
    Unrolling,
    WarpTiling,
    reduce_warps,
    thread_numbers,
)
from tracejit.compiler.lanes import masked, reduce_lanes
from tracejit.compiler.places import Place, Row
from tracejit.compiler.strategies.columns import ColumnReduce
from tracejit.compiler.strategies.reduce import ShortReduce, SpanReduce, Total
from tracejit.compiler.strategies.tiling import Span
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64, UINT64
from tracejit.ir.kernel import ROW_BYTES, VARYING, Target, Value
from tracejit.ir.sizes import DOMAIN, Size, size_of

W = TypeVar("W", bound=WarpTiling)
_LOADS_AT_ONCE = 4
_LONGEST_ROW = 4


class _InTwoStages(SpanReduce[W]):
    def per_row(self) -> Size:
        """How many partial results each element of the output has."""
        raise NotImplementedError

    def before(self) -> None:
        self._count = self.b.size("partials_per_row", self.per_row())
        # 1 if the second stage must run, as it must for no partial results too, and else 0.
        self._unfinished = ((self.per_row() - 1) * (self.per_row() - 1)).at_most(1)
        self._rows = size_of(self.position) // len(self.term.operands)
        count = self._rows * self.per_row() * self._unfinished
        self._partials = self.b.scratch("partials", self.arithmetic.wide, count)

    def store_partial(self, number: Value, total: Value) -> None:
        """Stores a partial result for the second stage, or as the result if it is the only one."""
        b, arithmetic = self.b, self.arithmetic
        b.branch(
            self._count.eq(1),
            "only",
            lambda: self.store_result(number, b.apply(arithmetic.op, total, arithmetic.empty)),
            lambda: b.store(self._partials, number, total),
        )

    def after(self) -> None:
        b, arithmetic, op = self.b, self.arithmetic, self.arithmetic.op
        threads = b.target.warps * b.lanes
        with b.stage("finish", self._rows * self._unfinished):
            row = b.offset(self._partials, b.task * self._count).named("row")
            total = Total(b, arithmetic, arithmetic.initial(arithmetic.empty), VARYING)
            with b.range("partial", 0, self._count, threads * _LOADS_AT_ONCE) as first:
                for load in range(_LOADS_AT_ONCE):
                    index = first + (thread_numbers(b) + load * threads).cast(INT64)
                    inside = index < self._count
                    total.add(masked(op, inside, b.load(row, index, inside)))
            result = reduce_warps(op, reduce_lanes(op, total.value()))
            with b.when(b.warp.eq(0), "first_warp"):
                self.store_result(b.task, result)


class Reduce(_InTwoStages[WarpTiling]):
    def per_row(self) -> Size:
        return self.tiling.tasks

    def finish_span(self, span: Span) -> None:
        total = reduce_warps(self.arithmetic.op, self.total.value())
        with self.b.when(self.b.warp.eq(0), "first_warp"):
            self.store_partial(self.b.task, total)


class RowReduce(_InTwoStages[RowTiling]):
    def per_row(self) -> Size:
        return self.tiling.spans_per_row

    def finish_span(self, span: Span) -> None:
        self.store_partial(span.number, self.total.value())


class ShortRowReduce(ShortReduce):
    """Short blocks. Lanes read far apart, so each loads a few elements at once where it can."""

    def fold(self, place: Place) -> None:
        b, terms, by_element = self.b, self.values.terms, super().fold
        widest = max([term.dtype.size for term in terms if term.op is g.BUFFER], default=ROW_BYTES)
        length = min(ROW_BYTES // widest, _LONGEST_ROW)
        if length == 1 or self.values.fusion.cost * length > MOST_COST:
            return by_element(place)

        def by_row() -> None:
            first = self.first_indices(place)
            with b.range("row", 0, self.block, length) as step:
                index = first + step.cast(first.dtype)
                inside = (index < self.size.cast(first.dtype)) & place.mask
                row = Row(b.select(inside, index, 0), length)  # Rows have no mask.
                for column in range(length):
                    here = Place(row.index + column, inside)
                    here.row = (row, column)
                    self.add(masked(self.arithmetic.op, inside, self.element(here)))

        aligned = ((self.block | self.size) & length - 1).eq(0).named("aligned")
        return b.branch(aligned, "rows", by_row, lambda: by_element(place))


class TeamTiling(WarpTiling):
    """Gives all of a task's warps the same packet, for `TallColumnReduce`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, DOMAIN, Unrolling(1, 1))
        self.tasks = DOMAIN.ceil_div(target.lanes)

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        yield self.span(b.task)


class TallColumnReduce(ColumnReduce):
    """A task's warps each fold a share of the rows, and combine their results in shared memory."""

    def packet(self, place: Place) -> None:
        b, warps, narrow = self.b, self.b.target.warps, self.arithmetic.narrow
        share = b.size("share", (self.group // self.width).ceil_div(warps))
        start = b.minimum(b.warp.cast(INT64) * share, self.rows)
        own = self.folded(place, start, b.minimum(start + share, self.rows))
        parts = b.retype(b.shared("parts", UINT64, warps * b.lanes), narrow)
        b.scatter(parts, thread_numbers(b), own, b.constant(True, BOOL))
        b.statement(k.BARRIER)
        with b.when(b.warp.eq(0), "first_warp"):
            found: list[Value] = [
                b.load(parts, b.lane_numbers() + n * b.lanes) for n in range(warps)
            ]
            while len(found) > 1:
                pairs = zip(found[::2], found[1::2], strict=True)
                found = [b.apply(self.arithmetic.op, *pair) for pair in pairs]
            self.finish(place, found[0])
        b.statement(k.BARRIER)  # The next reduction uses the same memory.
