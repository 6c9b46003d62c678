"""How a CPU's tasks divide a kernel's elements, and how one task waits for another.

The division depends on the sizes alone, never on the number of threads, which is what makes
floating-point sums repeatable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Body, Span, Tiling, partial_packet
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, INT64, UINT32, DType
from tracejit.ir.kernel import UNIFORM, Value
from tracejit.ir.sizes import DOMAIN, Size

# After this many looks, the awaited thread probably has no core. Sleeping frees one for it. Merely
# yielding would hand a whole time slice to any other busy process, at every task.
_PATIENCE = 20_000


class ChunkTiling(Tiling):
    """One span for each task. Spans start at multiples of the chunk."""

    peels_tail = True  # See `each_packet`.
    is_aligned = True  # Whole packets start at multiples of their length.

    def __init__(self, size: Size, chunk: int, backwards: bool = False) -> None:
        self.size = size
        self.chunk = chunk
        self.spans_per_row = self.spans = self.tasks = size.ceil_div(chunk)
        self._backwards = backwards

    @property
    def busy(self) -> Size:
        """How many workers take part."""
        return self.tasks.at_most(self.workers)

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        number = b.size("tasks", self.tasks) - 1 - b.task if self._backwards else b.task
        start = (number * self.chunk).named("start")
        stop = b.minimum(start + self.chunk, b.size("size", self.size))
        yield Span(number, start, stop.named("stop"))

    def each_packet(self, start: Value, stop: Value, body: Body) -> None:
        each_packet(start, stop, body, self.peels_tail)

    def sweep(self, b: Builder, name: str, size: Size, dtype: DType, body: Body) -> None:
        sweep(b, name, size, body)


class EvenTiling(ChunkTiling):
    """The length of a span is worked out for each launch, and is at most `chunk`."""

    def __init__(self, length: Size, chunk: int) -> None:
        super().__init__(DOMAIN, chunk)
        self._length = length
        self.spans_per_row = self.spans = self.tasks = DOMAIN.ceil_div(length)

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        length = b.size("span", self._length)
        start = (b.task * length).named("start")
        yield Span(b.task, start, b.minimum(start + length, b.size("size", DOMAIN)).named("stop"))


class RowTiling(ChunkTiling):
    """No span crosses a row's end. A task takes several short rows, or a piece of a long one."""

    def __init__(self, size: Size, chunk: int, row: Size) -> None:
        super().__init__(size, chunk)
        self._row = row
        self.spans_per_row = row.ceil_div(chunk)
        self.spans = size.ceil_div(row) * self.spans_per_row
        self._spans_per_task = (chunk // row).at_least(1)
        self.tasks = self.spans.ceil_div(self._spans_per_task)

    @contextmanager
    def each_span(self, b: Builder) -> Iterator[Span]:
        per_task = b.size("spans_per_task", self._spans_per_task)
        per_row, row = b.size("spans_per_row", self.spans_per_row), b.size("block", self._row)
        first = b.task * per_task
        last = b.minimum(first + per_task, b.size("spans", self.spans))
        # A task with several spans has whole rows, so only its first needs a division.
        origin = first // per_row * row
        piece = first % per_row * self.chunk
        with b.range("span", first, last) as number:
            row_start = origin + (number - first) * row
            row_stop = b.minimum(row_start + row, b.size("size", self.size))
            start = b.minimum(row_start + piece, row_stop).named("start")
            yield Span(number, start, b.minimum(start + self.chunk, row_stop).named("stop"))


def each_packet(
    start: Value,
    stop: Value,
    body: Body,
    peels_tail: bool = True,
    backwards: bool = False,
) -> None:
    """Emits a loop over the packets from `start` to `stop`.

    With `peels_tail`, whole packets get a copy of the body that has no masks, and a last, partial
    packet gets another.
    """
    b = start.builder
    if not peels_tail:
        with b.range("packet", start, stop, b.lanes) as first:
            place = partial_packet(first, stop)
            place.whole = (first + b.lanes <= stop).named("whole")
            body(place)
        return
    tail = (stop - ((stop - start) & (b.lanes - 1))).named("tail.start")

    def whole_packets() -> None:
        bounds = (tail - b.lanes, start - 1, -b.lanes) if backwards else (start, tail, b.lanes)
        with b.range("packet", *bounds) as first:
            body(Place.packet(first, b.constant(True, BOOL)))

    def last_packet() -> None:
        with b.when(tail < stop, "tail"):
            body(partial_packet(tail, stop))

    for part in (last_packet, whole_packets) if backwards else (whole_packets, last_packet):
        part()


def sweep(
    b: Builder, name: str, size: Size, body: Body, times: Size | int = 1, peels_tail: bool = True
) -> None:
    """Adds a stage that visits `size` elements, or none if `times` is 0."""
    tiling = ChunkTiling(size, b.target.task_size)
    with b.stage(name, tiling.tasks * times), tiling.each_span(b) as span:
        each_packet(span.start, span.stop, body, peels_tail)


@contextmanager
def waiting(b: Builder) -> Iterator[Callable[[Value], None]]:
    """A spin-wait loop. It yields a function, which the body calls with whether to keep waiting."""
    looks = b.variable("looks", b.constant(0, INT64))
    with b.loop("wait"):
        yield b.loop_while
        looks.set(looks.get() + 1)
        with b.when(looks.get() > _PATIENCE, "sleep", rare=True):
            # The awaited task may be in an endless loop, and only the first worker hears of Ctrl-C.
            b.emit(k.POLL, BOOL, UNIFORM, b.worker)
            b.statement(k.SLEEP, b.constant(1, UINT32))
