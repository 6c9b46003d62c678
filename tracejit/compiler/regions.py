"""Lowers loops and branches to control flow that a whole packet follows, with masks for lanes.

A block only runs if some lane is in it. A value that `Nesting` proves the same in all of those
lanes is uniform, even where others have left. The lanes outside a region get any results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from tracejit.compiler import rows
from tracejit.compiler.lanes import first_lane
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.terms import Block, Control, Output
from tracejit.ir import graph as g
from tracejit.ir.builder import Variable
from tracejit.ir.dtypes import BOOL
from tracejit.ir.kernel import UNIFORM, VARYING, Value

if TYPE_CHECKING:
    from tracejit.compiler.strategies.sink import MakeSink, Sink
    from tracejit.compiler.values import Values

_WORTH_SKIPPING = 12  # An arm that costs less is cheaper than a wrong guess at a jump.


class Regions(ABC):
    """Emits a fusion's regions. A subclass says how to repeat a body, and where local memory is."""

    def __init__(self, values: Values, tiling: Tiling, kinds: Mapping[Output, MakeSink]):
        self.b, self.values, self.tiling, self._kinds = values.b, values, tiling, kinds
        self.terms = values.terms
        assert values.nesting is not None
        self.nesting = values.nesting
        self.sinks: dict[int, Sink[Tiling]] = {}  # The sink of each output, by position.
        self._locals: dict[int, LocalMemory] = {}
        # The sinks that the innermost open loop has run a statement through.
        self._applied: dict[Sink[Tiling], None] = {}

    def start_task(self) -> None:  # noqa: B027  Not all have something to add.
        """A hook at the start of the main stage."""

    def start_span(self, span: Span) -> None:  # noqa: B027
        """A hook before the first packet of a span."""

    @abstractmethod
    def repeat(self, name: str, going: Variable) -> AbstractContextManager[None]:
        """Runs its body for as long as any lane of the variable `going` is set."""

    @abstractmethod
    def local_memory(self, position: int) -> LocalMemory:
        """New memory for the `LOCAL` term at `position`."""

    def is_outside_loops(self, sink: Sink[Tiling]) -> bool:
        """Whether a sink has run a statement that no `finish_iteration` will follow."""
        return sink in self._applied

    def needs(self, region: int) -> list[int]:
        """The terms that must have been computed at a place before `run` is called there."""
        return self.nesting.before[region]

    def open_locals(self, control: Control, place: Place) -> None:
        """Allocates a region's local memory, and stores its initial rows."""
        for memory, first in control.locals:
            self._locals[memory] = self.local_memory(memory)
            for number, row in enumerate(first):
                if self.terms[row].op is not g.UNDEFINED:
                    self._locals[memory].store_row(number, place.known[row])

    def run(self, region: int, place: Place) -> dict[int, Value]:
        """Emits a region for one packet, and gives its results by slot."""
        control: Control = self.terms[region].attribute
        if self.values.fusion.single:
            for position in self.nesting.before[region]:
                if position not in self.nesting.varying and self.terms[position].op is not g.MATVEC:
                    place.known[position] = self.value_of(position, place)
        self.open_locals(control, place)
        results = (self._loop if control.state else self._branch)(region, control, place)
        slot = len(control.blocks[0].results)
        for memory, first in control.locals:
            for number in range(len(first)):
                if slot + number in self.nesting.results[region]:
                    results[slot + number] = self._locals[memory].load_row(number)
            slot += len(first)
        return results

    def value_of(self, position: int, place: Place, like: int | None = None) -> Value:
        """A term's value, made uniform or varying as `Nesting` finds it, or the term `like`."""
        value = self.values.at(position, place)
        if (position if like is None else like) in self.nesting.varying:
            return self.b.splat(value)
        return value if value.kind is UNIFORM else self.b.extract(value, first_lane(place.mask))

    @contextmanager
    def _inside(
        self, block: Block, place: Place, mask: Value, given: Mapping[int, Value]
    ) -> Iterator[Place]:
        """Emits a block's statements, and yields its place. Values computed there end with it."""
        inner, known = Place(lambda: place.index, mask), place.known
        inner.known, inner.is_occupied, count = known, True, len(known)
        known[block.mask] = self.b.constant(True, BOOL)
        known.update(given)
        for statement in block.statements:
            with self.b.on_line(self.terms[statement].line):
                self._execute(statement, inner)
        yield inner
        while len(known) > count:
            known.popitem()

    def _execute(self, position: int, place: Place) -> None:
        """Emits one statement: a nested region, or an access to memory that the region writes."""
        values, term = self.values, self.terms[position]
        memory = term.operands[0]
        if term.op is g.REGION:
            values.at(position, place)
        elif memory in self._locals:
            where = values.checked_place(position, place)
            if term.op is g.GATHER:
                place.known[position] = self._locals[memory].load(where)
            else:
                self._locals[memory].store(where, values.at(term.operands[3], place))
        elif term.op is g.GATHER:
            row = values.checked_place(position, place)
            where = rows.element(row, term.row_length, term.attribute.column)
            found = self.b.gather(values.pointer(memory), where.index, where.mask, relaxed=True)
            place.known[position] = found.cast(term.dtype)
        else:
            sink: Any = self.sinks[values.owners[memory]]
            if sink.term.output is Output.UPDATE:
                sink = self._kinds[term.output](values, self.tiling, position)
            sink.run([position], place)
            self._applied[sink] = None

    def _some(self, condition: Value, place: Place) -> Value:
        """Whether any running lane has the condition."""
        if condition.kind is UNIFORM and place.is_occupied:
            return condition
        return self.b.any(condition & place.mask)

    def _loop(self, region: int, control: Control, place: Place) -> dict[int, Value]:
        b, nesting, (block,) = self.b, self.nesting, control.blocks
        entering = place.known[block.condition]
        parameters = {slot: control.state[slot][0] for slot in sorted(nesting.slots[region])}
        first = {s: self.value_of(control.state[s][1], place, p) for s, p in parameters.items()}
        diverges = parameters.pop(0) in nesting.varying
        start = first.pop(0) & (entering & place.mask if diverges else self._some(entering, place))
        going = b.variable("going", start)
        state = {slot: b.variable("state", value) for slot, value in first.items()}
        # Lanes leave at different times, and each takes its own copy of what they shared.
        left = {
            slot: b.variable("left", b.splat(first[slot]))
            for slot in first
            if diverges and slot in nesting.results[region] and first[slot].kind is UNIFORM
        }
        with self.repeat(control.label, going):
            mask = going.get() if diverges else entering & place.mask
            self.iteration(region, place, mask, going, state, left)
        return {slot: variable.get() for slot, variable in (state | left).items()}

    def iteration(
        self,
        region: int,
        place: Place,
        mask: Value,
        going: Variable,
        state: Mapping[int, Variable],
        left: Mapping[int, Variable],
    ) -> None:
        """Emits a loop's body for the lanes in `mask`, and updates the loop's variables.

        `going` has the lanes that continue. `state` has the carried values by slot, and `left` has,
        for a uniform slot, the value with which each lane left the loop.
        """
        b, nesting, control = self.b, self.nesting, self.terms[region].attribute
        (block,), parameters = control.blocks, {slot: control.state[slot][0] for slot in state}
        diverges = control.state[0][0] in nesting.varying
        old = {slot: variable.get() for slot, variable in state.items()}
        given = {parameters[slot]: value for slot, value in old.items()}
        outer, self._applied = self._applied, {}
        self.values.loop_depth += 1
        with self._inside(block, place, mask, given) as inner:
            new = {s: self.value_of(block.results[s], inner, p) for s, p in parameters.items()}
            again = self.value_of(block.results[0], inner, control.state[0][0])
        self.values.loop_depth -= 1
        for slot, value in new.items():
            # Left to run on, a CPU's idle floats could sink into slow subnormals.
            is_kept = slot in nesting.results[region] or (value.dtype.is_float and not b.target.gpu)
            if slot in left:
                left[slot].set(b.select(mask, value, left[slot].get()))
            elif diverges and is_kept and value.kind is VARYING:
                value = b.select(mask, value, old[slot])
            state[slot].set(value)
        going.set(mask & again if diverges else again)
        for sink in self._applied:
            sink.finish_iteration()
        self._applied = outer

    def _branch(self, region: int, control: Control, place: Place) -> dict[int, Value]:
        b, nesting = self.b, self.nesting
        count = len(control.blocks[0].results)
        wanted = {s: p for s, p in nesting.results[region].items() if s < count}
        # A result starts as what some arm passes on from outside, which leaves that arm no work.
        ready, passed, results = set(nesting.before[region]), {}, {}
        for slot, result in sorted(wanted.items()):
            outside = (x for block in control.blocks[::-1] if (x := block.results[slot]) in ready)
            passed[slot] = next(outside, None)
            if (source := passed[slot]) is not None:
                start = self.value_of(source, place, result)
            else:
                kind = VARYING if result in nesting.varying else UNIFORM
                start = b.constant(0, self.terms[result].dtype, kind)
            results[slot] = b.variable("merged", start)
        for number, block in enumerate(control.blocks):
            slots = [slot for slot in results if block.results[slot] != passed[slot]]
            if not slots and not block.statements:
                continue
            condition = place.known[block.condition]
            if block.condition not in nesting.varying:
                condition = self.value_of(block.condition, place)
            is_cheap = self._is_cheap(nesting.work[region, number])
            taken = b.constant(True, BOOL) if is_cheap else self._some(condition, place)
            mask = place.mask & condition if condition.kind is VARYING else place.mask
            with b.when(taken, control.label), self._inside(block, place, mask, {}) as inner:
                for slot in slots:
                    value = self.value_of(block.results[slot], inner, wanted[slot])
                    is_first = number == 0 and passed[slot] is None
                    if not is_first and (is_cheap or condition.kind is VARYING):
                        value = b.select(condition, value, results[slot].get())
                    results[slot].set(value)
        return {slot: variable.get() for slot, variable in results.items()}

    def _is_cheap(self, work: list[int]) -> bool:
        """Whether an arm with these terms is better computed always than jumped over."""
        operations = [op for p in work if (op := self.terms[p].op) is not g.PARAMETER]
        is_pure = all(op.reference is not None for op in operations)
        return is_pure and sum(op.cost for op in operations) < _WORTH_SKIPPING
