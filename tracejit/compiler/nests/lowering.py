"""Turns a nest into a kernel. Start at `lower_nest`.

If each lane has a row, a GPU's thread has one, and no lane is ever off: the last packet overlaps
the one before. Otherwise a row goes to a warp, or to all of a CPU's lanes, which run along its
innermost loops. An expression is computed in the outermost loop that has all of its axes.

`read_runs` and `write_runs` emit a CPU's `Transfer`s, as transposes by shuffles.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tracejit.compiler.lanes import reduce_lanes, regrouped, transposed
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.reduce import Arithmetic, Total
from tracejit.compiler.strategies.tiling import partial_packet
from tracejit.compiler.terms import LONGEST_RUN
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import nest as n
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT64, DType
from tracejit.ir.kernel import UNIFORM, VARYING, Kernel, Value
from tracejit.ir.nest import Element, Order, Space, Statement, Transfer
from tracejit.ir.sizes import NEST_ARGUMENTS, THREADS, Size, size_of

_MOST_REGROUPED = 5  # The longest run for `regrouped`, which takes its square in shuffles.
_TABULATED_PACKETS = 256  # In a task.
_PACKETS_AHEAD, _ELEMENTS_AHEAD = 2, 1024  # How far a CPU prefetches, across rows and along one.
_GAP = 64  # Elements between two workers' local arrays.


class Point(NamedTuple):
    """The current index of each open loop. A register tile has a point for each of its copies."""

    indices: dict[int, tuple[Value, int]]  # For each axis, its variable and a constant to add.
    mask: Value  # The lanes that are inside a vector loop's range.

    def at(self, axis: int, index: Value, copy: int = 0, mask: Value | None = None) -> Point:
        return Point(self.indices | {axis: (index, copy)}, self.mask if mask is None else mask)


# Emits a loop's body. It takes the points, and for each copy of the body a mask of where it counts,
# since the last tile repeats some iterations.
LoopBody = Callable[[list[Point], list[Value]], None]


def lower_nest(values: Values) -> Kernel:
    return _Lowering(values).kernel()


class _Lowering:
    def __init__(self, values: Values) -> None:
        self.b, self._values = values.b, values
        parts = sorted(values.fusion.outputs, key=lambda x: values.terms[x].attribute.output)
        self._position, self._outputs = parts[0], [values.pointer(x) for x in parts]
        self._inputs = values.terms[parts[0]].operands
        self._nest: n.Nest = values.terms[parts[0]].attribute.nest
        self._tables: dict[int, Value] = {}
        self._known: dict[tuple[object, ...], Value] = {}
        self._true = self.b.constant(True, BOOL)

    def _size(self, number: n.Argument) -> Size:
        return size_of(self._position, NEST_ARGUMENTS + number.number)

    def _number(self, name: str, number: n.Integer) -> Value:
        if isinstance(number, int):
            return self.b.constant(number, INT64)
        return self.b.size(name, self._size(number))

    def _extent(self, axis: int) -> Value:
        return self._number("extent", self._nest.axes[axis].extent)

    # Rows

    def kernel(self) -> Kernel:
        b, nest = self.b, self._nest
        if not nest.is_across_rows and not b.target.gpu:
            self._values.read_ahead = _ELEMENTS_AHEAD
        for number in nest.tabulated:
            if self._values.terms[self._inputs[number]].op is not g.BUFFER:
                self._tabulate(number)
        counts = [self._size(axis.extent) for axis in nest.axes[: nest.rows]]
        counts[-1] = counts[-1].ceil_div(b.lanes) if nest.is_across_rows else counts[-1]
        total = functools.reduce(Size.__mul__, counts)
        with self._stage("main", total, self._size(nest.grain)) as row:
            self._locals = [self._workspace("local", x.dtype.stored, x.length) for x in nest.locals]
            point = self._row(row, counts)
            for step in nest.body:
                if isinstance(step, Transfer):
                    self._fill(step, point)
                else:
                    self._statement(step, point)
        return b.finish(THREADS)

    @contextmanager
    def _stage(self, name: str, count: Size, grain: Size | int) -> Iterator[Value]:
        """A stage that shares `count` iterations among tasks. Yields the current one's number."""
        b, warps = self.b, self.b.target.warps
        tasks = count.ceil_div(warps).at_most(THREADS) if b.target.gpu else count.ceil_div(grain)
        with b.stage(name, tasks):
            self._values.hoist_broadcasts()
            stop, step = b.size("count", count), b.constant(1, INT64)
            if b.target.gpu:
                self._workers, self._worker = tasks * warps, b.task * warps + b.warp.cast(INT64)
                start, step = self._worker, b.size("warps", self._workers)
            else:
                self._workers, self._worker = tasks.at_most(THREADS), b.worker
                each = grain if isinstance(grain, int) else b.size("grain", grain)
                start, stop = b.task * each, b.minimum(b.task * each + each, stop)
            with b.range("row", start, stop, step) as number:
                yield number
            self._values.forget_broadcasts()

    def _tabulate(self, number: int) -> None:
        """Adds a stage that computes an input into scratch memory, for all rows to read."""
        b, values, position = self.b, self._values, self._inputs[number]
        size = size_of(position)
        table = b.scratch("table", values.terms[position].dtype.stored, size)
        with self._stage("tabulate", size.ceil_div(b.lanes), _TABULATED_PACKETS) as packet:
            place = partial_packet(packet * b.lanes, b.size("table.size", size))
            place.store(table, values.at(position, place))
        self._tables[number] = table

    def _row(self, number: Value, counts: list[Size]) -> Point:
        """The point of the row, or of the packet of rows, with this flat number."""
        b, indices = self.b, []
        for count in counts[:0:-1]:
            outer = number // b.size("rows", count)
            indices.append(number - outer * b.size("rows", count))
            number = outer
        indices = [number, *reversed(indices)]
        if self._nest.is_across_rows:
            last = self._extent(len(indices) - 1) - b.lanes
            indices[-1] = b.minimum(indices[-1] * b.lanes, last).named("first_row")
        return Point({axis: (x, 0) for axis, x in enumerate(indices)}, self._true)

    def _workspace(self, name: str, dtype: DType, count: n.Integer) -> Value:
        """A pointer to room for `count` elements of each row that this worker has at once."""
        b, lanes = self.b, self.b.lanes if self._nest.is_across_rows else 1
        size = Size("max", (count if isinstance(count, int) else self._size(count), b.lanes))
        size = ((size * lanes).ceil_div(_GAP) + 1) * _GAP
        everyone = b.scratch(f"{name}.all", dtype, self._workers * size)
        return b.offset(everyone, self._worker * b.size(f"{name}.size", size)).named(name)

    # Memory

    def _address(self, element: Element, point: Point) -> tuple[Value, n.Integer]:
        """The first lane's index, and the step from lane to lane."""
        index, offset = self._number("base", element.base), element.offset
        step: n.Integer = 0
        for axis, stride in element.strides:
            variable, copy = point.indices[axis]
            index += variable * self._number("stride", stride)
            if isinstance(stride, int):
                offset += copy * stride
            elif copy:
                index += self._number("stride", stride) * copy
            step = stride if self._nest.axes[axis].is_vector else step
        if element.space is Space.LOCAL and self._nest.is_across_rows:
            return index * self.b.lanes + offset * self.b.lanes, 1
        return index + offset, step

    def _place(self, element: Element, point: Point) -> Place:
        start, step = self._address(element, point)
        if step == 0:
            return Place(start, self._true)
        if step == 1:
            return Place.packet(start, point.mask)
        return Place(start + self.b.lane_numbers(INT64) * self._number("stride", step), point.mask)

    def _input(self, number: int, place: Place) -> Value:
        if number in self._tables:
            return place.load(self._tables[number])
        return self._values.at(self._inputs[number], place)

    def _store(self, element: Element, point: Point, value: Value) -> None:
        pointer = (self._locals if element.space is Space.LOCAL else self._outputs)[element.array]
        place = self._place(element, point)
        if place.ramp is None and place.index.kind is UNIFORM:
            self.b.store(pointer, place.index, value.cast(pointer.dtype))
        else:
            place.store(pointer, value)

    def _runs(self, transfer: Transfer, point: Point) -> LaneRuns:
        start, stride = self._address(transfer.first, point)
        numbers = self._number("stride", stride), self._number("count", transfer.length)
        return LaneRuns(transfer, start, *numbers)

    def _fill(self, transfer: Transfer, point: Point) -> None:
        """Fills a local array, and prefetches the runs of a later packet."""
        runs, position = self._runs(transfer, point), self._inputs[transfer.first.array]

        def read(place: Place) -> Value:
            if self._values.terms[position].op is g.BUFFER:
                place.prefetch(
                    self._values.pointer(position), runs.stride * (_PACKETS_AHEAD * self.b.lanes)
                )
            return self._input(transfer.first.array, place)

        read_runs(self._locals[transfer.local], runs, read)

    # Expressions

    def _key(self, number: int, point: Point) -> tuple[object, ...]:
        return number, *[point.indices[axis] for axis in self._nest.expressions[number].loops]

    def _value(self, number: int, point: Point) -> Value:
        return self._known[self._key(number, point)]

    def _evaluate(self, numbers: Iterable[int], points: list[Point]) -> None:
        """Computes the expressions, or as much of them as the open loops allow."""
        expressions, open_axes = self._nest.expressions, points[0].indices.keys()
        seen, stack, missing = set(numbers), list(numbers), []
        while stack:
            expression = expressions[number := stack.pop()]
            if expression.loops <= open_axes:
                if all(self._key(number, point) in self._known for point in points):
                    continue
                missing.append(number)
                if expression.op is n.FOLD:
                    continue
            stack += (fresh := set(expression.operands) - seen)
            seen |= fresh
        for number in sorted(missing):
            for point in points:
                if (key := self._key(number, point)) in self._known:
                    continue
                if expressions[number].op is n.FOLD:
                    self._reduce(expressions[number].attribute.axis, points)
                else:
                    self._known[key] = self._compute(expressions[number], point)

    def _compute(self, expression: n.Expression, point: Point) -> Value:
        op, dtype, operands, _, attribute = expression
        if op is n.NUMBER:
            return self.b.constant(attribute, dtype)
        if op is not n.READ:
            return self.b.elementwise(op, dtype, tuple([self._value(x, point) for x in operands]))
        place = self._place(attribute, point)
        if attribute.space is Space.LOCAL:
            return place.load(self._locals[attribute.array]).cast(dtype)
        return self._input(attribute.array, place).cast(dtype)

    # Loops

    def _each(
        self,
        axis: int,
        points: list[Point],
        bounds: tuple[Value, Value, int],
        wanted: Sequence[int],
        body: LoopBody,
    ) -> None:
        """Emits an axis's loop over `range(*bounds)`, computing `wanted` before each `body`."""
        b, (start, stop, step), loop, known = self.b, bounds, self._nest.axes[axis], self._known

        def run(inner: list[Point], counts: list[Value]) -> None:
            self._known = dict(known)
            self._evaluate(wanted, inner)
            body(inner, counts)
            self._known = known

        if loop.is_vector:
            tail = (stop - ((stop - start) & (b.lanes - 1))).named("tail.start")
            with b.range("packet", start, tail, b.lanes) as index:
                run([x.at(axis, index) for x in points], [self._true])
            with b.when(tail < stop, "tail"):
                mask = partial_packet(tail, stop).mask
                run([x.at(axis, tail, 0, mask) for x in points], [mask])
            return
        with b.range("tile" if loop.copies > 1 else "step", start, stop, step * loop.copies) as due:
            # The last tile overlaps the one before it.
            index = b.minimum(due, stop - loop.copies) if loop.copies > 1 else due
            counts = [index + x >= due for x in range(loop.copies - 1)] + [self._true]
            run([x.at(axis, index, copy) for copy in range(loop.copies) for x in points], counts)

    def _statement(self, statement: Statement, point: Point) -> None:
        b, wanted, zero = self.b, [x for _, x in statement.stores], self.b.constant(0, INT64)

        def visit(
            loops: Sequence[int], bounds: tuple[Value, Value] | None, points: list[Point]
        ) -> None:
            if loops:
                start, stop = bounds or (zero, self._extent(loops[0]))
                inner: LoopBody = lambda points, _: visit(loops[1:], None, points)  # noqa: E731
                return self._each(loops[0], points, (start, stop, 1), wanted, inner)
            for each in points:
                for element, number in statement.stores:
                    self._store(element, each, self._value(number, each))
            return None

        def flush(first: Value) -> None:
            for transfer in statement.flushes:
                runs, output = self._runs(transfer, point), self._outputs[transfer.first.array]
                runs = runs._replace(start=runs.start + first)
                write_runs(whole[transfer.local], runs, lambda x, y: x.store(output, y))  # noqa: B023

        self._evaluate(wanted, [point])
        whole = self._locals[:]
        if not statement.block:
            visit(statement.loops, None, [point])
            return flush(zero)
        axis, stride = statement.stores[0][0].strides[0]
        block = self._number("block", statement.block)
        with b.range("block", 0, self._extent(axis), block) as start:
            start = b.minimum(start, self._extent(axis) - block)
            first = start * self._number("stride", stride)
            for transfer in statement.flushes:
                self._locals[transfer.local] = b.offset(whole[transfer.local], -first * b.lanes)
            visit(statement.loops, (start, start + block), [point])
            return flush(first)

    # Reductions

    def _reduce(self, axis: int, points: list[Point]) -> None:
        """Runs one loop for all the reductions that have it, at all the points."""
        b, nest, loop = self.b, self._nest, self._nest.axes[axis]
        folds = [
            number
            for number, x in enumerate(nest.expressions)
            if x.op is n.FOLD and x.attribute.axis == axis
        ]
        points = list({self._key(folds[0], point): point for point in points}.values())
        members = [(number, point) for point in points for number in folds]
        self._evaluate([x for number in folds for x in nest.expressions[number].operands], points)
        kinds = [_arithmetic(nest.expressions[number]) for number, _ in members]
        if loop.is_vector:
            lanes = self._accumulate(axis, folds, points, b.constant(0, INT64), b.lanes)
            totals = [reduce_lanes(kind.op, x) for kind, x in zip(kinds, lanes, strict=True)]
        elif loop.order in (Order.LANES, Order.LANE_RUNS) and nest.is_across_rows:
            totals = self._as_if_by_lanes(axis, folds, points, kinds)
        else:
            totals = self._accumulate(axis, folds, points, b.constant(0, INT64), 1)
        for (number, point), kind, total in zip(members, kinds, totals, strict=True):
            if loop.is_vector or loop.order is not Order.PLAIN:
                total = b.apply(kind.op, total, kind.empty)
            self._known[self._key(number, point)] = total.cast(nest.expressions[number].dtype)

    def _as_if_by_lanes(
        self, axis: int, folds: list[int], points: list[Point], kinds: list[Arithmetic]
    ) -> list[Value]:
        """Sums in `Order.LANES` though each lane has its own row, by playing every lane in turn."""
        b, is_wide = self.b, self._nest.axes[axis].order is Order.LANE_RUNS
        types = [x.wide if is_wide else x.narrow for x in kinds]
        arrays = [self._workspace("partials", dtype, b.lanes) for dtype in types]
        with b.range("lane", 0, b.lanes) as lane:
            sums = self._accumulate(axis, folds, points, lane, b.lanes)
            for array, value in zip(arrays, sums, strict=True):
                b.store_packet(array, lane * b.lanes, value)
        totals = []
        for array in arrays:
            parts = [b.load_packet(array, lane * b.lanes) for lane in range(b.lanes)]
            while half := len(parts) // 2:
                parts = [x + y for x, y in zip(parts[:half], parts[half:], strict=True)]
            totals.append(parts[0])
        return totals

    def _accumulate(
        self, axis: int, folds: list[int], points: list[Point], start: Value, step: int
    ) -> list[Value]:
        """The folds over iterations `start`, `start + step` and so on, point by point."""
        b, loop, stop = self.b, self._nest.axes[axis], self._extent(axis)
        members = [self._nest.expressions[number] for _ in points for number in folds]
        kinds = list(map(_arithmetic, members))
        is_shared = not (loop.is_vector or self._nest.is_across_rows)
        kind, is_whole = UNIFORM if is_shared else VARYING, step == 1 and loop.order is Order.PLAIN

        def run(start: Value, stop: Value) -> list[Value]:
            firsts = [
                b.constant(x.empty if is_whole else x.identity, x.narrow, kind) for x in kinds
            ]
            sums = [b.variable("subtotal", x) for x in firsts]

            def add(inner: list[Point], counts: list[Value]) -> None:
                rows = [(point, counts[x // len(points)]) for x, point in enumerate(inner)]
                for place, (point, counted) in enumerate([x for x in rows for _ in folds]):
                    member, total = members[place % len(members)], sums[place % len(members)]
                    terms = [self._value(x, point).cast(total.get().dtype) for x in member.operands]
                    new = b.apply(member.attribute.op, *terms, total.get())
                    total.set(b.select(counted, new, total.get()))

            wanted = [x for member in members[: len(folds)] for x in member.operands]
            self._each(axis, points, (start, stop, step), wanted, add)
            return [x.get() for x in sums]

        if loop.order not in (Order.RUNS, Order.LANE_RUNS):
            return run(start, stop)
        totals = [Total(b, x, x.initial(), kind) for x in kinds]
        with b.range("run", start, stop, step * LONGEST_RUN) as first:
            sums = run(first, b.minimum(first + step * LONGEST_RUN, stop))
            for total, value in zip(totals, sums, strict=True):
                total.add(value)
        return [total.value() for total in totals]


def _arithmetic(fold: n.Expression) -> Arithmetic:
    return Arithmetic(ops.ADD if fold.attribute.op is ops.MULADD else fold.attribute.op, fold.dtype)


class LaneRuns(NamedTuple):
    """The memory of a `Transfer`: `length` contiguous elements for each lane, `stride` apart."""

    transfer: Transfer
    start: Value  # Of the first lane's.
    stride: Value
    length: Value

    @property
    def packets(self) -> list[Place] | None:
        """The few whole packets that cover short, dense runs. None for any other runs."""
        b, count = self.start.builder, self.length.number
        if not self.transfer.is_dense or count > _MOST_REGROUPED:
            return None
        return [
            Place.packet(self.start + x * b.lanes, b.constant(True, BOOL)) for x in range(count)
        ]

    @contextmanager
    def squares(self) -> Iterator[tuple[Value, list[Place]]]:
        """Loops over the columns, a packet at a time. Yields the first, and each lane's place."""
        b, count = self.start.builder, self.length
        starts = [self.start + self.stride * lane for lane in range(b.lanes)]
        if not self.transfer.is_long:
            mask = partial_packet(b.constant(0, INT64), count).mask
            yield b.constant(0, INT64), [Place.packet(x, mask) for x in starts]
            return
        with b.range("square", 0, count, b.lanes) as column:
            column = b.minimum(column, count - b.lanes)  # The last overlaps the one before.
            yield column, [Place.packet(x + column, b.constant(True, BOOL)) for x in starts]


def read_runs(local: Value, runs: LaneRuns, read: Callable[[Place], Value]) -> None:
    """Transposes the runs into a local array, which always has room for a whole square."""
    b = local.builder

    def load(places: list[Place]) -> list[Value]:
        return [b.splat(read(place).cast(local.dtype)) for place in places]

    if (places := runs.packets) is not None:
        count, packets = len(places), load(places)
        for column in range(count):
            packet = regrouped(packets, [lane * count + column for lane in range(b.lanes)])
            b.store_packet(local, column * b.lanes, packet)
        return
    with runs.squares() as (first, places):
        for column, packet in enumerate(transposed(load(places))[: runs.length.number]):
            b.store_packet(local, first * b.lanes + column * b.lanes, packet)


def write_runs(local: Value, runs: LaneRuns, write: Callable[[Place, Value], None]) -> None:
    """Transposes a local array into the runs."""
    b = local.builder

    def load(first: Value, count: int) -> list[Value]:
        return [b.load_packet(local, first * b.lanes + x * b.lanes) for x in range(count)]

    if (places := runs.packets) is not None:
        count, columns = len(places), load(b.constant(0, INT64), len(places))
        sources = [x % count * b.lanes + x // count for x in range(count * b.lanes)]
        for number, place in enumerate(places):
            write(place, regrouped(columns, sources[number * b.lanes :][: b.lanes]))
        return
    with runs.squares() as (first, places):
        columns = load(first, min(runs.length.number or b.lanes, b.lanes))
        columns += columns[:1] * (b.lanes - len(columns))
        for place, packet in zip(places, transposed(columns), strict=True):
            write(place, packet)
