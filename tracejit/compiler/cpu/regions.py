"""A CPU's loops, which Ctrl-C can stop, and its local memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tracejit.compiler.cpu.memory import workspace
from tracejit.compiler.cpu.refill import RefilledLoop, RefillTiling
from tracejit.compiler.cpu.tiling import ChunkTiling
from tracejit.compiler.lanes import common_value
from tracejit.compiler.places import Place
from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.strategies.tiling import Span
from tracejit.ir import kernel as k
from tracejit.ir.builder import Builder, Variable
from tracejit.ir.dtypes import BOOL, INT64, DType
from tracejit.ir.kernel import UNIFORM, VARYING, Value

_BETWEEN_POLLS = 2**23  # In the units of `Op.cost`: a few milliseconds at most.


class CpuRegions(Regions):
    tiling: ChunkTiling

    def start_task(self) -> None:
        self._cost = self.values.fusion.cost  # No iteration of a loop costs more.
        # All loops draw on one budget, so that nesting short ones cannot put off the poll.
        self._budget = self.b.variable("budget", self.b.constant(_BETWEEN_POLLS, INT64))
        self._refilled: dict[int, RefilledLoop] = {}
        self._is_refilling = False

    def start_span(self, span: Span) -> None:
        if isinstance(self.tiling, RefillTiling):
            self._is_refilling = True
            for region, patience in self.tiling.loops.items():
                self._refilled[region] = RefilledLoop(self, region, span, patience)
            self._is_refilling = False

    def needs(self, region: int) -> list[int]:
        return [] if region in self._refilled else super().needs(region)

    def run(self, region: int, place: Place) -> dict[int, Value]:
        if region in self._refilled:
            return self._refilled[region].results(place)
        return super().run(region, place)

    def is_uninterrupted(self) -> Value:
        """Whether no poll has seen Ctrl-C. It is only meaningful outside `repeat`."""
        return self._budget.get() > 0

    @contextmanager
    def repeat(
        self, name: str, going: Variable, stays: Callable[[], Value] | None = None
    ) -> Iterator[None]:
        """Loops while any lane is `going` and `stays()` holds, and polls for Ctrl-C now and then.

        The poll is outside the inner loop, since a call clobbers every vector register.
        """
        b, budget = self.b, self._budget
        with b.loop("resume"):
            with b.loop(name):
                goes_on = b.any(going.get()) & (budget.get() > 0)
                b.loop_while(goes_on if stays is None else goes_on & stays())
                budget.set(budget.get() - self._cost)
                yield
            resumes = b.variable("resumes", b.constant(False, BOOL))
            with b.when(budget.get() <= 0, "poll", rare=True):
                resumes.set(b.emit(k.POLL, BOOL, UNIFORM, b.worker))
                budget.set(resumes.get().cast(INT64) * _BETWEEN_POLLS)
            b.loop_while(resumes.get())

    def local_memory(self, position: int) -> LocalMemory:
        term = self.terms[position]
        rows = CpuLocalMemory(self.b, self.tiling, "local", term.dtype, term.attribute)
        rows.may_agree = not self._is_refilling
        return rows


class CpuLocalMemory(LocalMemory):
    """A packet for each index, so that lanes at one index, as is common, need no gather."""

    may_agree = True  # In a refilled loop they are out of step, and the test does not pay.

    def __init__(self, b: Builder, tiling: ChunkTiling, name: str, dtype: DType, rows: int) -> None:
        super().__init__(b, dtype)
        self._memory = workspace(b, tiling, name, self.stored, rows * b.lanes)

    def _access(
        self, index: Value, mask: Value, row: Callable[[Value], None], each: Callable[[Value], None]
    ) -> None:
        """Emits `row(start)` for when the lanes have one index, and else `each(indices)`."""
        b = self.b
        if index.kind is UNIFORM:
            return row(index.cast(INT64) * b.lanes)
        if not self.may_agree:
            return each(index * b.lanes + b.lane_numbers())
        first, agree = common_value(index, mask)
        return b.branch(
            ~agree,
            "apart",
            lambda: each(index * b.lanes + b.lane_numbers()),
            lambda: row(first.cast(INT64) * b.lanes),
        )

    def read(self, index: Value, mask: Value) -> Value:
        b = self.b
        if index.kind is UNIFORM:
            return b.load_packet(self._memory, index.cast(INT64) * b.lanes, mask)
        found = b.variable("found", b.constant(0, self.stored, VARYING))
        self._access(
            index,
            mask,
            lambda start: found.set(b.load_packet(self._memory, start, mask)),
            lambda places: found.set(b.gather(self._memory, places, mask)),
        )
        return found.get()

    def write(self, index: Value, mask: Value, value: Value) -> None:
        b, memory = self.b, self._memory

        def row(start: Value) -> None:
            # A load soon after a masked store would have to wait for it.
            with b.when(b.any(mask), "used"):
                b.store_packet(memory, start, b.select(mask, value, b.load_packet(memory, start)))

        self._access(index, mask, row, lambda places: b.scatter(memory, places, value, mask))
