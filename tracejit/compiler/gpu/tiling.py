"""How a GPU's warps divide a kernel's elements. Start at `WarpTiling`.

Each warp has one span, which may be empty, and goes through it in *steps*: one copy of the body for
each element that `Unrolling` gives a lane. Sizes alone decide the division, unless the number of
tasks is tied to the card.

`share` and `reduce_warps` exchange values between a task's warps, which must all reach them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tracejit.compiler.lanes import masked, reduce_lanes
from tracejit.compiler.places import Place, Row, coordinates
from tracejit.compiler.strategies.tiling import Body, Span, Tiling, partial_packet
from tracejit.compiler.terms import Output
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT32, INT64, UINT64, DType
from tracejit.ir.kernel import ROW_BYTES, Target, Value
from tracejit.ir.ops import Op
from tracejit.ir.sizes import DOMAIN, Size

_MOST_COPIES = 16
_COPIES_OF_ONE = 8  # Copies of a body whose lanes move one element at a time.
MOST_COST = 400  # Of all copies together, in the units of `Op.cost`.
_MOST_COST_IN_ORDER = 1600  # Small tasks would spend their time waiting for each other.
_MOST_WORDS = 48  # Registers for the elements that are loaded, or are waiting to be stored.
_SINK_COSTS = {
    Output.SHORT_REDUCE: MOST_COST,
    Output.COLUMN_REDUCE: MOST_COST,
    Output.DOT: MOST_COST,
    Output.COLUMN_SCAN: MOST_COST,
    Output.PLAIN_SCATTER: 20,
    Output.ATOMIC_SCATTER: 80,
    Output.SCATTER_TO_COPIES: 40,
    Output.DETERMINISTIC_SCATTER: MOST_COST,
    Output.FETCH: 120,
}
# Stores, scans and sums are the only outputs that do not need neighbours in neighbouring lanes.
_TAKE_ROWS = (Output.STORE, Output.SCAN, Output.REDUCE)
_STEPS_PER_PIECE = 16  # A row is only split among warps if each gets this many steps.
_MOST_VIEWS = 4  # Views in a `SquareTiling`. Their squares take up to 33 KiB.
_MOST_SQUARE_COST = 100  # Of a body that is repeated for each of a warp's rows.


class Unrolling(NamedTuple):
    """How many elements each lane takes in one step."""

    width: int  # Consecutive elements that a lane moves as one row.
    depth: int  # Rows.
    load: Callable[[Place], object] = lambda place: None  # Starts the loads of one copy.

    @property
    def copies(self) -> int:
        return self.width * self.depth


def _words(dtype: DType) -> int:
    return max(dtype.size // 4, 1)


def choose_unrolling(values: Values) -> Unrolling:
    """Repeats a cheap body, with all its loads first, since memory needs many bytes in flight.

    A costly body is not repeated: it hides the latency with its own work.
    """
    fusion, terms = values.fusion, values.terms
    if fusion.single:
        return Unrolling(1, 1)
    inputs = [position for position in fusion.lanewise() if terms[position].op is g.BUFFER]
    ordered = fusion.outputs_of(Output.SCAN, Output.COMPRESS)
    moved = [terms[p].dtype for p in inputs + fusion.outputs_of(Output.STORE) + ordered]
    moved += [terms[p].dtype for p in fusion.outputs_of(Output.INTERLEAVE)] * 2
    width = ROW_BYTES // max([dtype.size for dtype in moved], default=4)
    folds = ordered or fusion.outputs_of(Output.REDUCE)
    copies = min(width * (4 if folds else 2), _MOST_COPIES)
    if any(term.op in (g.VIEW, g.ROLL) for term in terms):  # Those move one element at a time.
        copies = max(copies, _COPIES_OF_ONE)
    if fusion.outputs_of(Output.ROW_REDUCE):
        copies = _COPIES_OF_ONE
    cost = fusion.cost + sum(
        _SINK_COSTS.get(terms[p].output, 0) * len(fusion.chain(p)) for p in fusion.outputs
    )
    most_cost = _MOST_COST_IN_ORDER if ordered else MOST_COST
    # A scan of blocks also keeps each element's place in its block.
    blocked = sum(terms[p].attribute.blocked for p in fusion.outputs_of(Output.SCAN))
    words = sum(map(_words, moved)) + 2 * blocked
    while copies > 1 and (copies * cost > most_cost or copies * words > _MOST_WORDS):
        copies //= 2
    is_indexed = any(term.op in (g.GATHER, g.VIEW, g.ROLL) and not term.single for term in terms)
    if is_indexed or len(fusion.outputs_of(*_TAKE_ROWS)) < len(fusion.outputs):
        width = 1
    width = min(width, copies)
    return Unrolling(width, copies // width, lambda place: [values.at(p, place) for p in inputs])


class WarpTiling(Tiling):
    """One span for each warp, which is one step long unless `most_tasks` forbids that.

    With spans of one step, the body is in no loop. The assembler would hoist all it could out of a
    loop, and so keep every pointer and constant of a large kernel in a register.
    """

    def __init__(
        self, target: Target, size: Size, unrolling: Unrolling, most_tasks: Size | int | None = None
    ) -> None:
        self.size, self.unrolling = size, unrolling
        self.step = target.lanes * unrolling.copies
        self.chunk: Size | int = self.step
        self.has_long_spans = most_tasks is not None
        if most_tasks is not None:
            steps = size.ceil_div(most_tasks * target.warps * self.step)
            self.chunk = steps.at_least(1) * self.step
        self.tasks = size.ceil_div(self.chunk * target.warps)

    @staticmethod
    def span_number(b: Builder, task: Value) -> Value:
        return (task * b.target.warps + b.warp.cast(INT64)).named("span")

    def span(self, number: Value) -> Span:
        b = number.builder
        chunk = self.chunk if isinstance(self.chunk, int) else b.size("chunk", self.chunk)
        start = (number * chunk).named("start")
        stop = b.maximum(b.minimum(start + chunk, b.size("size", self.size)), start)
        return Span(number, start, stop.named("stop"))

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        yield self.span(self.span_number(b, b.task))

    def places(self, start: Value, stop: Value | None = None) -> list[Place]:
        """A place for each copy of the body, in the step at `start`, masked from `stop` on."""
        b, width = start.builder, self.unrolling.width
        places: list[Place] = []
        own = b.lane_numbers() * width
        index = (start + own.cast(INT64)).named("index")
        room = None if stop is None else ((stop - start).cast(INT32) - own).named("room")
        for first in range(0, self.step, width * b.lanes):
            row = Row(index + first, width)
            for column in range(width):
                mask = b.constant(True, BOOL) if room is None else room > first + column
                place = Place(index + (first + column), mask)
                place.ramp = Place.packet(start + first, mask).ramp if width == 1 else None
                place.row = (row, column) if width > 1 and stop is None else None
                place.slot = len(places)
                places.append(place)
        return places

    def visit(self, places: list[Place], body: Body) -> None:
        """Emits the loads of all the places, and then the body for each."""
        if len(places) > 1:
            for place in places:
                self.unrolling.load(place)
        for place in places:
            body(place)

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        b, is_unrolled = start.builder, self.unrolling.copies > 1

        def packets(first: Value) -> None:
            with b.range("packet", first, stop, b.lanes) as packet:
                body(partial_packet(packet, stop))

        if self.has_long_spans and is_unrolled:
            tail = (stop - ((stop - start) & (self.step - 1))).named("tail.start")
            with b.range("step", start, tail, self.step) as first:
                self.visit(self.places(first), body)
            packets(tail)
        elif self.has_long_spans:
            packets(start)
        elif is_unrolled:
            whole = (start + self.step <= b.size("size", self.size)).named("whole")
            b.branch(
                whole, "whole", lambda: self.visit(self.places(start), body), lambda: packets(start)
            )
        else:
            with b.when(start < stop, "used"):
                body(partial_packet(start, stop))

    def sweep(self, b: Builder, name: str, size: Size, dtype: DType, body: Body) -> None:
        tiling = WarpTiling(b.target, size, Unrolling(min(ROW_BYTES // dtype.size, 8), 1))
        with b.stage(name, tiling.tasks), tiling.each_span(b) as span:
            tiling.each_packet(span.start, span.stop, body)


class RowTiling(WarpTiling):
    """No span crosses a row's end. A warp takes a short row, or a piece of a long one."""

    def __init__(self, target: Target, size: Size, unrolling: Unrolling, row: Size) -> None:
        super().__init__(target, size, unrolling, target.most_partials)
        self._row = row
        self._piece = Size("max", (self.chunk, _STEPS_PER_PIECE * self.step))
        self.spans_per_row = row.ceil_div(self._piece)
        self.spans = size.ceil_div(row) * self.spans_per_row
        self.tasks = self.spans.ceil_div(target.warps)

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        number, chunk = self.span_number(b, b.task), b.size("chunk", self._piece)
        per_row, length = b.size("spans_per_row", self.spans_per_row), b.size("block", self._row)
        with b.when(number < b.size("spans", self.spans), "used"):
            row = b.variable("row", number)
            with b.when(per_row.ne(1), "split"):
                row.set(number // per_row)
            row_start = row.get() * length
            row_stop = b.minimum(row_start + length, b.size("size", self.size))
            start = b.minimum(row_start + (number - row.get() * per_row) * chunk, row_stop)
            yield Span(number, start.named("start"), b.minimum(start + chunk, row_stop))

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        """Many rows are shorter than a step, so the last step starts its loads together too."""
        with start.builder.range("step", start, stop, self.step) as first:
            self.visit(self.places(first, stop), body)


class OrderedTiling(WarpTiling):
    """A span is one step, and a task takes its `ticket` from a counter.

    Blocks start in no promised order. With the counter, the task that another waits for has
    always started, so the wait ends.
    """

    progress: Value  # The counter, and then what `reserve` hands out. It starts as zeros.
    ticket: Value
    tile_start: Value  # The first element of the task.

    def __init__(self, target: Target, size: Size, unrolling: Unrolling, backwards: bool) -> None:
        super().__init__(target, size, unrolling)
        self.tile = self.step * target.warps
        self.tasks = size.ceil_div(self.tile)
        self._backwards = backwards
        self._words = 0

    def reserve(self, words: int) -> int:
        """Reserves `words` of `progress` for each task. Gives how many were reserved before."""
        self._words += words
        return self._words - words

    def before(self, b: Builder) -> None:
        count = self.tasks * self._words + 1
        self.progress = b.scratch("progress", UINT64, count)
        threads = b.target.warps * b.lanes
        with b.stage("reset", count.ceil_div(threads)):
            word = b.task * threads + thread_numbers(b).cast(INT64)
            b.scatter(self.progress, word, b.constant(0, UINT64), word < b.size("words", count))

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        zero, one = b.constant(0, INT32), b.constant(1, UINT64)
        drawn = b.lane_atomic(ops.ADD, self.progress, zero, thread_numbers(b).eq(0), one)
        self.ticket = share(b.extract(drawn, 0), 0).bitcast(INT64).named("turn")
        tile = b.size("tasks", self.tasks) - 1 - self.ticket if self._backwards else self.ticket
        self.tile_start = (tile * self.tile).named("tile.start")
        yield self.span(self.span_number(b, tile))

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        self._either_way(start, stop, lambda places: self.visit(places, body))

    def revisit(self, span: Span, body: Body) -> None:
        """The places of `each_packet` again, for storing."""
        self._either_way(span.start, span.stop, lambda places: [*map(body, places)])

    def _either_way(self, start: Value, stop: Value, run: Callable[[list[Place]], object]) -> None:
        """Emits `run` on a step's places: without masks for a whole step, and else with."""
        if self.unrolling.copies == 1:
            run(self.places(start, stop))
            return
        start.builder.branch(
            (stop - start).eq(self.step).named("whole"),
            "whole",
            lambda: run(self.places(start)),
            lambda: run(self.places(start, stop)),
        )


def views_for_squares(values: Values) -> list[int]:
    """The transposed views of one layout that a `SquareTiling` should read, if any."""
    views = [(x, values.terms[x].attribute) for x in values.crossing_views()]
    views = [(x, (view.like, view.crosses)) for x, view in views if view.is_tall]
    return [x for x, layout in views if layout == views[0][1]][:_MOST_VIEWS]


class SquareTiling(WarpTiling):
    """Reads transposed views through shared memory, so that loads and stores both coalesce.

    The output is taken as a matrix whose rows are the view's axes behind the one that is contiguous
    in its source. A task loads a square of it column by column, and then computes it row by row.
    The task's one span is only a placeholder.
    """

    def __init__(self, values: Values, views: list[int]) -> None:
        super().__init__(values.b.target, DOMAIN, Unrolling(1, 1))
        self._values, self._views, side = values, views, values.b.lanes
        first = values.terms[views[0]].attribute
        self._row = functools.reduce(Size.__mul__, values.extents(views[0])[first.crosses :])
        self._counter = INT64 if first.huge else INT32
        self._across = self._row.ceil_div(side)
        self.tasks = DOMAIN.ceil_div(self._row * side) * self._across

    def _place(self, row: Value, column: Value) -> Place:
        b, (top, left) = self._values.b, self._corner
        length = b.size("row", self._row).cast(self._counter)
        height = b.size("rows", DOMAIN // self._row).cast(self._counter)
        row, column = top + row.cast(self._counter), left + column.cast(self._counter)
        return Place(row * length + column, ((row < height) & (column < length)).named("inside"))

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        self._corner = [
            x * b.lanes for x in coordinates(b.task.cast(self._counter), [self._across])
        ]
        self._squares, lanes, every = {}, b.lane_numbers(), b.constant(True, BOOL)
        columns = [b.warp + start for start in range(0, b.lanes, b.target.warps)]
        for view in self._views:
            dtype = self._values.terms[view].dtype.stored
            # With an odd stride, a row and a column each have all banks.
            square = self._squares[view] = b.shared(f"square{view}", dtype, b.lanes * (b.lanes + 1))
            found = [self._values.at(view, self._place(lanes, column)) for column in columns]
            for column, x in zip(columns, found, strict=True):
                b.scatter(square, lanes * (b.lanes + 1) + column, x.cast(dtype), every)
        b.statement(k.BARRIER)
        yield Span(b.task, b.task, b.task)

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        b = start.builder

        def visit(row: Value) -> None:
            place = self._place(row, b.lane_numbers())
            for view, square in self._squares.items():
                found = b.load(square, row * (b.lanes + 1) + b.lane_numbers())
                place.known[view] = found.cast(self._values.terms[view].dtype)
            body(place)

        if self._values.fusion.cost <= _MOST_SQUARE_COST:
            for first in range(0, b.lanes, b.target.warps):
                visit(b.warp + first)
        else:
            with b.range("line", b.warp.cast(INT64), b.lanes, b.target.warps) as row:
                visit(row.cast(INT32))


def thread_numbers(b: Builder) -> Value:
    """Each lane's number among all the lanes of its task."""
    return (b.warp * b.lanes + b.lane_numbers()).named("thread")


def share(x: Value, warps: Value | int) -> Value:
    """Each warp offers a uniform `x`, and each lane gets the offer of the warp that it names."""
    b = x.builder
    offers = b.retype(b.shared("offers", UINT64, b.target.warps), x.dtype)
    b.store(offers, b.warp, x)
    b.statement(k.BARRIER)
    taken = b.load(offers, warps)
    b.statement(k.BARRIER)  # The next exchange uses the same memory.
    return taken


def reduce_warps(op: Op, x: Value) -> Value:
    """Folds a uniform `x` over the warps of a task. Every warp gets the result."""
    b, count = x.builder, x.builder.target.warps
    totals = share(x, b.lane_numbers() & (count - 1))
    return reduce_lanes(op, masked(op, b.lane_numbers() < count, totals), count)
