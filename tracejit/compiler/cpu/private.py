"""Scatter-reduce without atomics: each worker has a copy of the target, and they merge at the end.

Start at `PrivateScatter`. The first worker's copy is the target itself, so a launch with one worker
copies nothing.

Scatter-adds that share their indices, as those to the components of a vector do, form a *bundle*.
Every worker's copy then has all their targets side by side, in rows that are padded to whole
vectors. So a lane reaches one cache line and adds once, and not once for each target.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tracejit.compiler import rows
from tracejit.compiler.cpu.memory import PADDING
from tracejit.compiler.cpu.queue import Queue, QueueLayout, QueueStorage, packets_per_run
from tracejit.compiler.cpu.tiling import ChunkTiling, sweep
from tracejit.compiler.lanes import common_value, masked, reduce_lanes
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.effect import Effect
from tracejit.compiler.strategies.tiling import Span
from tracejit.compiler.terms import Output, Term
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64
from tracejit.ir.kernel import CPU_ROW, Value
from tracejit.ir.reductions import identity
from tracejit.ir.sizes import Size, size_of

_WIDEST = 8  # Columns in a bundle.


def scatters_of(values: Values, position: int) -> list[Term]:
    """The scatters behind an output: its chain, or the statements of its region."""
    terms, owned = values.terms, [p for p, owner in values.owners.items() if owner == position]
    inside = [terms[p] for p in owned if terms[p].op is g.SCATTER]
    return inside or [terms[p] for p in values.fusion.chain(position)]


def row_length(values: Values, position: int) -> int | None:
    """The row length that all scatters behind an output share, if they can add a row at once."""
    term, lengths = values.terms[position], {x.row_length for x in scatters_of(values, position)}
    adds = term.attribute.combine is ops.ADD and term.dtype is not FLOAT16
    return lengths.pop() if adds and len(lengths) == 1 else None


def is_narrow(values: Values, position: int) -> bool:
    """Whether all the scatters behind an output add float32 to float64. See `Access.narrow`."""
    return all(link.attribute.narrow for link in scatters_of(values, position))


class PrivateScatter(Effect[ChunkTiling]):
    """Pushes updates to a `Queue`, which applies them to the worker's own copy of the target."""

    def __init__(self, values: Values, tiling: ChunkTiling, position: int) -> None:
        super().__init__(values, tiling, position)
        links, length = scatters_of(values, position), row_length(values, position)
        self._pushes = len(links) if length else sum(link.row_length for link in links)
        self.packets_per_run = packets_per_run(self._pushes, self.term.attribute.prefetches)
        widest = max(values.terms[link.operands[1]].dtype.bits for link in links)
        self._index_type = INT64 if self.term.attribute.huge or widest == 64 else INT32
        self._queued_type = FLOAT32 if is_narrow(values, position) else self.output.dtype
        self._is_queued = not all(link.is_outer for link in links)
        self._lay_out(length or 1)
        self._storage = QueueStorage(self.b, self._layout(), tiling.busy)

    def _lay_out(self, length: int) -> None:
        """Sets the shape of a queue's entries, and allocates the copies, for rows of `length`."""
        self._shape = (length, length)  # The columns and the width of a `QueueLayout`.
        self._make_copies(size_of(self.position), (self.tiling.busy - 1).at_least(0))

    def _make_copies(self, size: Size, count: Size) -> None:
        self._stride, self._count = (size.ceil_div(PADDING) + 1) * PADDING, count
        self._copies = self.b.scratch("copies", self.output.dtype, self._stride * count)

    def before(self) -> None:
        super().before()
        self._prepare()

    def _prepare(self) -> None:
        neutral = self.b.constant(identity(self.combine, self.term.dtype), self.term.dtype)

        def clear(place: Place) -> None:
            assert place.start is not None
            # The copies are whole packets.
            self.b.store_packet(self._copies, place.start, neutral.cast(self.output.dtype))

        sweep(self.b, "clear", self._stride * self._count, clear, peels_tail=False)

    def _copy(self, number: Value) -> Value:
        return self.b.offset(self._copies, number * self.b.size("stride", self._stride))

    def _own_copy(self) -> Value:
        return self.b.choose(self.b.worker.eq(0), self.output, self._copy(self.b.worker - 1))

    def _layout(self) -> QueueLayout:
        types, prefetches = (self._index_type, self._queued_type), self.term.attribute.prefetches
        return QueueLayout(*types, *self._shape, self._pushes, prefetches)

    def start_span(self, span: Span) -> None:
        self._own = self._own_copy().named("own")
        self._queue = Queue(self._storage, self.b.worker, self._own, self.combine)

    def _may_update_at_once(self, where: Place) -> bool:
        return self.values.may_agree(where)

    def _is_usually_whole(self, link: int, place: Place) -> bool:
        active = self.values.at(self.values.terms[link].operands[2], place)
        return active.is_true and (place.mask.is_true or place.whole is not None)

    def apply(self, links: Sequence[int], place: Place) -> None:
        b, queue = self.b, self._queue
        for link in links:
            is_whole = self._is_usually_whole(link, place)
            if self._shape[0] > 1:
                target, columns = self.row(link, place)
                queue.push(target.index, target.mask, columns, is_whole)
                continue
            for index, mask, value in self.updates([link], place):
                if self.combine in (ops.MIN, ops.MAX):
                    mask = self.only_improving(self._own, index, mask, value)
                    with b.when(b.any(mask), "improves"):
                        queue.push(index, mask, [value])
                elif self._may_update_at_once(Place(index, mask)):
                    self._push_agreed(index, mask, value, place.mask)
                else:
                    queue.push(index, mask, [value], is_whole)

    def add_packet(self, start: Value, mask: Value, value: Value) -> None:
        old = self.b.load_packet(self._own, start, mask)
        self.b.store_packet(self._own, start, old + value.cast(old.dtype), mask)

    def _push_agreed(self, index: Value, mask: Value, value: Value, running: Value) -> None:
        """Makes one update at once if the `running` lanes have one index, and else queues them."""
        b, (first, agree) = self.b, common_value(index, running)

        def together() -> None:
            with b.when(b.any(mask), "used"):
                part = masked(self.combine, mask, value.cast(self._queued_type))
                total = reduce_lanes(self.combine, part).cast(self._own.dtype)
                b.store(self._own, first, b.apply(self.combine, b.load(self._own, first), total))

        b.branch(agree, "one_index", together, lambda: self._queue.push(index, mask, [value]))

    def finish_iteration(self) -> None:
        if self._is_queued:
            with self.b.when(self._queue.is_full, "full"):
                self._queue.drain()

    def finish_run(self) -> None:
        is_due = self.term.op is not g.UPDATED or self.values.regions.is_outside_loops(self)
        if is_due and self._is_queued:
            self._queue.drain()

    def finish_span(self, span: Span) -> None:
        if self._is_queued:
            self._queue.empty()

    def after(self) -> None:
        b = self.b

        def merge(place: Place) -> None:
            total = b.variable("total", place.load(self.output))
            with b.range("copy", 0, b.size("copies.count", self._count)) as number:
                part = place.load(self._copy(number).named("copy"))
                total.set(b.apply(self.combine, total.get(), part))
            place.store(self.output, total.get())

        sweep(b, "merge", size_of(self.position), merge, times=self._count.at_most(1))


def bundled(values: Values, tiling: ChunkTiling, position: int) -> Effect[ChunkTiling] | None:
    """The sink for an output that is in a bundle, or else None. The last member's does the work."""
    members, length = _bundle_of(values, position), row_length(values, position)
    if len(members) == 1 and (length != CPU_ROW - 1 or not values.terms[position].attribute.dense):
        return None
    if position != members[-1]:
        return _Member(values, tiling, position)
    return _Bundle(values, tiling, members)


def _bundle_of(values: Values, position: int) -> list[int]:
    """The positions of the outputs in a bundle with this one, itself included."""
    key, length = _key(values, position), row_length(values, position)
    if key is None or length is None or 2 * length > _WIDEST:
        return [position]
    alike = [
        p for p in values.fusion.outputs_of(Output.SCATTER_TO_COPIES) if _key(values, p) == key
    ]
    most = _WIDEST // length
    return alike[alike.index(position) // most * most :][:most]


def _key(values: Values, position: int) -> Hashable:
    """What the outputs in one bundle agree in, or None for an output that can be in none."""
    term = values.terms[position]
    if term.op is not g.SCATTER or not term.attribute.dense:
        return None
    if any(link.is_outer for link in scatters_of(values, position)):
        return None
    reached = [
        (*[values.indices.value_numbers[x] for x in link.operands[1:3]], link.attribute.wraps)
        for link in scatters_of(values, position)
    ]
    layout = row_length(values, position), is_narrow(values, position)
    return term.dtype, term.attribute.like, layout, *reached


class _Member(Effect[ChunkTiling]):
    """An output of a bundle. It only initialises its target."""

    def apply(self, links: Sequence[int], place: Place) -> None:
        pass


class _Bundle(PrivateScatter):
    """The sink of a bundle's last output, which queues and merges the updates of all."""

    def __init__(self, values: Values, tiling: ChunkTiling, members: list[int]) -> None:
        self._members = [_Member(values, tiling, position) for position in members]
        super().__init__(values, tiling, members[-1])

    def _lay_out(self, length: int) -> None:
        columns = length * len(self._members)
        self._length = length
        self._shape = (columns, columns if columns == 2 else columns + -columns % CPU_ROW)
        self._rows = size_of(self.position) // length
        self._make_copies((self._rows + self.b.lanes) * self._shape[1], self.tiling.busy)

    def _own_copy(self) -> Value:
        return self._copy(self.b.worker)

    def apply(self, links: Sequence[int], place: Place) -> None:
        for number, link in enumerate(links):
            found = [member.row(member.chain[number], place) for member in self._members[:-1]]
            target, last = self.row(link, place)
            columns = [value for _, values in (*found, (target, last)) for value in values]
            is_whole = self._is_usually_whole(link, place)
            self._queue.push(target.index, target.mask, columns, is_whole)

    def after(self) -> None:
        b, length, width = self.b, self._length, self._shape[1]

        def merge(place: Place) -> None:
            assert place.start is not None
            starts = [place.start * width + number * b.lanes for number in range(width)]
            with b.range("copy", 1, b.size("copies.count", self._count)) as number:
                for start in starts:
                    part = b.load_packet(self._copy(number).named("copy"), start)
                    b.store_packet(self._copies, start, b.load_packet(self._copies, start) + part)
            own = Place(place.index_as(INT32), place.mask)
            totals = iter(rows.load_all(self._copies, own, width))
            for member in self._members:
                where = place if length == 1 else own
                sums = [old + next(totals) for old in rows.load_all(member.output, where, length)]
                if length == 1:
                    place.store(member.output, *sums)
                else:
                    rows.store(member.output, own, sums)

        sweep(b, "merge", self._rows, merge, times=self._count.at_most(1), peels_tail=False)
