"""Float scatter-reduces that round alike on every run, with any number of threads.

Each task collects its updates in a *slot* of a `Ring`: in a dense table like the target if they are
many for its size, and otherwise in a queue. The ring applies the slots to the target in the order
of the tasks, whichever finishes first. Nothing that decides that order depends on the threads, or
on the kernel's other outputs. Start at `deterministic_scatter`.
"""

from __future__ import annotations

from collections.abc import Callable

from tracejit.compiler.choice import LONGEST_TASK, task_length
from tracejit.compiler.cpu.memory import PADDING
from tracejit.compiler.cpu.private import PrivateScatter, scatters_of
from tracejit.compiler.cpu.queue import Queue, QueueStorage
from tracejit.compiler.cpu.tiling import ChunkTiling, EvenTiling, each_packet, waiting
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Span, partial_packet
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64
from tracejit.ir.kernel import UNIFORM, Value
from tracejit.ir.reductions import identity
from tracejit.ir.sizes import DOMAIN, Size, size_of

_LINE = 16  # So many counters keep two workers off each other's cache lines.
_SHORTEST_STRIPE = 4096  # Rows.

# Takes a slot, its number of updates, and a start and a stop. Applies the updates to those rows.
Apply = Callable[[Value, Value, Value, Value], None]
_MOST_QUEUED = 2**19  # A task with more updates waits for all before it, and only then goes on.
_SPARE_ELEMENTS = 2**16  # In further slots for a small table, so that no task has to wait.


def deterministic_tiling(values: Values) -> ChunkTiling | None:
    """A tiling that depends on the size alone, or None if no output is a deterministic effect."""
    terms = values.terms
    effects = [terms[x] for x in values.fusion.outputs if terms[x].op in g.EFFECTS]
    if not (found := [term for term in effects if term.attribute.deterministic]):
        return None
    loops = any(x.op is g.UPDATED and terms[x.operands[1]].attribute.loops for x in found)
    return EvenTiling(task_length(DOMAIN, loops), LONGEST_TASK)


def deterministic_scatter(values: Values, tiling: ChunkTiling, position: int) -> PrivateScatter:
    """The sink for a deterministic scatter."""
    links = [values.terms[position], *scatters_of(values, position)]
    has_table = any(link.attribute.dense or link.is_outer for link in links)
    return (_DenseUpdates if has_table else _QueuedUpdates)(values, tiling, position)


class _OrderedScatter(PrivateScatter):
    """A scatter whose private memory belongs to a task, and not to a worker."""

    _ring: Ring

    def __init__(self, values: Values, tiling: ChunkTiling, position: int) -> None:
        super().__init__(values, tiling, position)
        self.packets_per_run = 0  # Other outputs have a say in the length of a run.

    def _prepare(self) -> None:
        self._ring.before()

    def packet(self, place: Place) -> None:
        super().packet(place)
        if self.term.op is not g.UPDATED or self.values.regions.is_outside_loops(self):
            self.finish_iteration()

    def finish_run(self) -> None:
        pass

    def after(self) -> None:
        self._ring.after(self.tiling.tasks)


class _DenseUpdates(_OrderedScatter):
    """Each slot is a copy of the target, which starts as the identity."""

    def _lay_out(self, length: int) -> None:
        self._shape, size = (length, length), size_of(self.position)
        slots = self.tiling.busy * 2 + _SPARE_ELEMENTS // (size + PADDING)
        self._ring = Ring(self.b, self.tiling, size, slots, self._merge)
        self._make_copies(size, self._ring.slots)

    def _own_copy(self) -> Value:
        return self._copy(self._ring.own_slot)

    def start_span(self, span: Span) -> None:
        b, dtype = self.b, self.term.dtype
        self._ring.claim()
        super().start_span(span)
        with b.range("clear", 0, self.values.size(self.position), b.lanes) as start:
            b.store_packet(self._own, start, b.constant(identity(self.combine, dtype), dtype))

    def finish_span(self, span: Span) -> None:
        super().finish_span(span)
        self._ring.publish(self.values.size(self.position))

    def _merge(self, slot: Value, _: Value, start: Value, stop: Value) -> None:
        def merge(place: Place) -> None:
            old, part = place.load(self.output), place.load(self._copy(slot))
            place.store(self.output, self.b.apply(self.combine, old, part))

        each_packet(start, self.b.maximum(start, stop), merge)


class _QueuedUpdates(_OrderedScatter):
    """Each slot is a queue of indices and values."""

    def _lay_out(self, length: int) -> None:
        self._shape, rows = (length, length), size_of(self.position) // length
        self._ring = Ring(self.b, self.tiling, rows, self.tiling.busy * 2 + 2, self._merge)
        most = _MOST_QUEUED if self.term.op is g.UPDATED else LONGEST_TASK * self._pushes
        self._may_overflow = most >= _MOST_QUEUED
        self._slots = QueueStorage(
            self.b, self._layout(), self._ring.slots, min(most, _MOST_QUEUED)
        )

    def start_span(self, span: Span) -> None:
        self._ring.claim()
        self._queue = Queue(self._slots, self._ring.own_slot, self.output, self.combine)

    def _may_update_at_once(self, where: Place) -> bool:
        return False

    def finish_iteration(self) -> None:
        if self._may_overflow:
            with self.b.when(self._queue.is_full, "full", rare=True):
                self._ring.catch_up(self.b.task)
                self._queue.drain()

    def finish_span(self, span: Span) -> None:
        self._queue.join_runs()
        self._ring.publish(self._queue.length)

    def _merge(self, slot: Value, count: Value, start: Value, stop: Value) -> None:
        """Applies a slot's updates to a stripe, unjoined, or stripes would affect rounding."""
        b, queue = self.b, Queue(self._storage, self.b.worker, self.output, self.combine)
        with b.range("entry", 0, count, b.lanes) as first:
            index, *row = (b.load_packet(x, first) for x in self._slots.queue(slot))
            is_inside = (index >= start.cast(index.dtype)) & (index < stop.cast(index.dtype))
            queue.push(index, is_inside & partial_packet(first, count).mask, row)
            with b.when(queue.is_full, "full"):
                queue.drain(joins=False)
        queue.empty()


class Ring:
    """A ring buffer through which tasks' updates reach a target in the order of the tasks.

    A task claims a slot, fills it and publishes it. The target is cut into *stripes*, each with a
    cursor that goes through the slots in order. A worker keeps one stripe up to date, so that it
    stays in its cache, and only helps with others when it needs a slot that they have yet to pass.
    Tasks start in order, so the oldest unpublished one is always running.
    """

    def __init__(
        self, b: Builder, tiling: ChunkTiling, rows: Size, slots: Size, apply: Apply
    ) -> None:
        self._b, self._apply = b, apply
        self.slots = slots.at_most(tiling.tasks).at_least(1)
        self._stripes = rows.ceil_div(_SHORTEST_STRIPE).at_most(tiling.busy).at_least(1)
        self._rows = rows
        self._height = rows.ceil_div(self._stripes * _SHORTEST_STRIPE) * _SHORTEST_STRIPE
        # For each slot, the task that has published it and its count.
        self._published = b.scratch("published", INT64, self.slots * _LINE)
        # For each stripe, twice the next task. It is odd while a worker applies that one.
        self._cursors = b.scratch("cursors", INT64, self._stripes * _LINE)

    def before(self) -> None:
        b = self._b
        with b.stage("reset", 1):
            with b.range("slot", 0, b.size("slots", self.slots)) as slot:
                b.store(self._published, slot * _LINE, -1)
            with b.range("stripe", 0, b.size("stripes", self._stripes)) as stripe:
                b.store(self._cursors, stripe * _LINE, 0)

    @property
    def own_slot(self) -> Value:
        return (self._b.task % self._b.size("slots", self.slots)).named("slot")

    def claim(self) -> None:
        """Waits until this task may fill its slot."""
        self.catch_up(self._b.task - self._b.size("slots", self.slots) + 1)

    def publish(self, count: Value) -> None:
        b, place = self._b, self.own_slot * _LINE
        b.store(self._published, place + 1, count)
        b.statement(k.RELEASE, self._published, place, b.task)

    def catch_up(self, task: Value) -> None:
        """Emits a wait until all tasks before `task` have been applied, helping meanwhile."""
        b, stripes = self._b, self._b.size("stripes", self._stripes)
        with b.range("stripe", 0, stripes) as number, waiting(b) as stay:
            stripe = (number + b.worker) % stripes
            self._advance(stripe, b.select(number.eq(0), b.task, task))
            stay(self._cursor(stripe) < task * 2)

    def after(self, tasks: Size) -> None:
        """Adds the stage that applies whatever is left."""
        with self._b.stage("merge", self._stripes):
            self._advance(self._b.task, self._b.size("tasks", tasks))

    def _cursor(self, stripe: Value) -> Value:
        return self._b.emit(k.ACQUIRE, INT64, UNIFORM, self._cursors, stripe * _LINE)

    def _advance(self, stripe: Value, end: Value) -> None:
        """Applies tasks before `end`, until one is unpublished or another worker has the stripe."""
        b = self._b
        start = stripe * b.size("stripe.rows", self._height)
        stop = b.minimum(start + b.size("stripe.rows", self._height), b.size("rows", self._rows))
        with b.loop("advance"):
            cursor, is_taken = self._cursor(stripe), b.variable("taken", b.constant(False, BOOL))
            slot = (cursor >> 1) % b.size("slots", self.slots)
            published = b.emit(k.ACQUIRE, INT64, UNIFORM, self._published, slot * _LINE)
            with b.when(cursor.eq(published * 2) & (published < end), "ready"):
                found = b.compare_swap(self._cursors, stripe * _LINE, cursor, cursor + 1)
                is_taken.set(found.bitcast(INT64).eq(cursor))
            b.loop_while(is_taken.get())
            self._apply(slot, b.load(self._published, slot * _LINE + 1), start, stop)
            b.statement(k.RELEASE, self._cursors, stripe * _LINE, cursor + 2)
