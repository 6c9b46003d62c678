"""Loops whose lanes take a new element when they finish, and do not wait for their packet.

Such a loop runs for a whole span before anything that follows it:

1. What each element brings to the loop is computed, and stored in columns of 32-bit words.
2. One packet of state works through those. Finished lanes append their results to a queue.
3. The queue is put back in order, and the kernel's packets load their results from there.

A refill costs about the same however many lanes it serves. So it is put off until the idle lanes
have wasted that much, which is never if they all finish together.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracejit.compiler.cpu.lanes import append
from tracejit.compiler.cpu.memory import workspace
from tracejit.compiler.cpu.tiling import EvenTiling
from tracejit.compiler.lanes import count_bits
from tracejit.compiler.placement import Nesting
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.tiling import Span, partial_packet
from tracejit.compiler.terms import Control, Term
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir.builder import Variable
from tracejit.ir.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from tracejit.ir.kernel import VARYING, Value
from tracejit.ir.sizes import DOMAIN, THREADS

if TYPE_CHECKING:
    from tracejit.compiler.cpu.regions import CpuRegions

_LONGEST_SPAN = 2048  # Lanes only idle at a span's end, and its columns should stay in the cache.
_SHORTEST_SPAN = 16  # Packets.
_SPANS_PER_THREAD = 16
_MOST_LOOPS = 4  # In one kernel. Each adds to the time that it takes to compile.
# Costs, in the units of `Op.cost`.
_REFILL, _REFILL_PER_VALUE = 80, 3
_ACCESS = 24
_INNER_ITERATIONS = 8
_WORTH_REFILLS = 0.125  # An iteration must cost this many.


class RefillTiling(EvenTiling):
    """Spans are as long as they can be while every thread gets enough of them."""

    def __init__(self, lanes: int, loops: dict[int, int]) -> None:
        """`loops` says for each, in order, how many idle iterations of a lane pay for a refill."""
        packets = (DOMAIN // (THREADS * (_SPANS_PER_THREAD * lanes))).at_least(_SHORTEST_SPAN)
        super().__init__((packets * lanes).at_most(_LONGEST_SPAN), _LONGEST_SPAN)
        self.loops = loops


def choose_loops(values: Values) -> dict[int, int]:
    """The loops to refill, as `RefillTiling` takes them. Marks their state as varying."""
    terms, nesting, chosen = values.terms, values.nesting, dict[int, int]()
    if nesting is None or values.fusion.single or not values.b.target.permute:
        return chosen
    for region in nesting.outermost:
        control: Control = terms[region].attribute
        if len(chosen) == _MOST_LOOPS or not _can_refill(terms, nesting, region, chosen):
            continue
        moved = len(nesting.slots[region]) + len(nesting.results[region])
        refill = _REFILL + _REFILL_PER_VALUE * (moved + len(_captured(nesting, region)))
        iteration = _cost(terms, nesting, region)
        varying = nesting.varying_with([*nesting.varying, *[x for x, _ in control.state]])
        if iteration >= _WORTH_REFILLS * refill and not _loses_much(
            terms, varying - nesting.varying
        ):
            nesting.varying = varying
            chosen[region] = -(-values.b.lanes * refill // iteration)
    return chosen


def _can_refill(
    terms: tuple[Term, ...], nesting: Nesting, region: int, done: dict[int, int]
) -> bool:
    control: Control = terms[region].attribute
    if not control.state or control.state[0][0] not in nesting.varying:
        return False
    # Local memory stays with its lane, and so must be nothing but scratch.
    if any(terms[row].op is not g.UNDEFINED for _, rows in control.locals for row in rows):
        return False
    if any(slot >= len(control.state) for slot in nesting.results[region]):
        return False
    seen, stack = set(done), nesting.before[region][:]
    while stack:  # These may be computed again for what follows the loop.
        if (position := stack.pop()) not in seen:
            seen.add(position)
            term = terms[position]
            if term.op is g.FETCHED:
                return False
            if term.op is g.REGION and (term.attribute.loops or term.attribute.memories):
                return False
            is_region = term.op is g.REGION
            stack += nesting.before[position] if is_region else term.operands[term.indexed :]
    return True


def _loses_much(terms: tuple[Term, ...], apart: set[int]) -> bool:
    """Whether an index or an inner loop is among the terms that refills would make varying."""
    for term in terms:
        if (term.op is g.GATHER or term.op in g.EFFECTS) and term.operands[1] in apart:
            return True
        if term.op is g.REGION and any(x in apart for x, _ in term.attribute.state[:1]):
            return True
    return False


def _cost(terms: tuple[Term, ...], nesting: Nesting, region: int) -> int:
    """The cost of running each block of a region once."""
    total = 0
    for number in range(len(terms[region].attribute.blocks)):
        for position in nesting.work[region, number]:
            term = terms[position]
            if term.op is g.REGION:
                iterations = _INNER_ITERATIONS if term.attribute.state else 1
                total += iterations * _cost(terms, nesting, position)
            elif term.op is g.GATHER:
                total += _ACCESS // min(term.row_length, 2)
            else:
                total += _ACCESS if term.op in g.EFFECTS else term.cost * bool(term.operands)
    return total


def _captured(nesting: Nesting, region: int) -> list[int]:
    """The varying terms from outside a region that its blocks use."""
    return [position for position in nesting.captured[region] if position in nesting.varying]


def _split(value: Value) -> list[Value]:
    """A value as one or two uint32 words, low first. `_joined` is the inverse."""
    if value.dtype is BOOL:
        return [value.cast(UINT32)]
    bits = value.bitcast(value.dtype.unsigned)
    low = bits.cast(UINT32)
    return [low, (bits >> 32).cast(UINT32)] if _is_wide(value.dtype) else [low]


def _joined(words: list[Value], dtype: DType) -> Value:
    if dtype is BOOL:
        return words[0].ne(0)
    if _is_wide(dtype):
        return (words[0].cast(UINT64) | words[1].cast(UINT64) << 32).bitcast(dtype)
    return words[0].cast(dtype.unsigned).bitcast(dtype)


def _is_wide(dtype: DType) -> bool:
    return dtype.size > UINT32.size


class _Column(NamedTuple):
    """A value for each element of a span."""

    dtype: DType
    words: list[Value]  # Pointers.

    def load(self, start: Value, order: Value | None = None) -> Value:
        b = start.builder
        words = [b.load_packet(pointer, start) for pointer in self.words]
        return _joined([x if order is None else b.permute(x, order) for x in words], self.dtype)


class RefilledLoop:
    """The constructor emits the loop for a whole span. `results` then loads a packet's results."""

    def __init__(self, regions: CpuRegions, region: int, span: Span, patience: int) -> None:
        self._regions, self._region, self._span = regions, region, span
        self.b, self._terms, nesting = regions.b, regions.terms, regions.nesting
        control: Control = self._terms[region].attribute
        self._firsts = {slot: control.state[slot][1] for slot in sorted(nesting.slots[region])}
        self._entering = control.blocks[0].condition
        self._captured = _captured(nesting, region)
        needed = dict.fromkeys([self._entering, *self._firsts.values(), *nesting.captured[region]])
        first = partial_packet(span.start, span.stop)
        self._shared = {p: regions.value_of(p, first) for p in needed if p not in nesting.varying}
        inputs = [position for position in needed if position not in self._shared]
        results = [slot for slot in sorted(nesting.results[region]) if slot]
        made = [self._terms[self._firsts[slot]].dtype for slot in results]
        *columns, self._owners = self._columns([*(self._terms[p].dtype for p in inputs), *made * 2])
        remaining = iter(columns)
        self._inputs = dict(zip(inputs, remaining, strict=False))
        self._queue = dict(zip(results, remaining, strict=False))
        self._results = dict(zip(results, remaining, strict=True))
        regions.tiling.each_packet(span.start, span.stop, self._store_inputs)
        regions.open_locals(control, first)
        self._put_in_order(self._run(control.label, patience))

    def _columns(self, dtypes: list[DType]) -> list[_Column]:
        """A new column for each type, and a last one for the numbers of elements."""
        b, stride = self.b, _LONGEST_SPAN + self.b.lanes
        widths = [1 + _is_wide(dtype) for dtype in (*dtypes, INT32)]
        memory = workspace(b, self._regions.tiling, "columns", UINT32, sum(widths) * stride)
        starts = (b.offset(memory, b.constant(n * stride, INT64)) for n in range(sum(widths)))
        return [
            _Column(dtype, [next(starts).named("column") for _ in range(width)])
            for dtype, width in zip((*dtypes, INT32), widths, strict=True)
        ]

    def _offset(self, place: Place) -> Value:
        assert place.start is not None
        return place.start - self._span.start

    def _store_inputs(self, place: Place) -> None:
        for position, column in self._inputs.items():
            words = _split(self._regions.values.at(position, place))
            for pointer, word in zip(column.words, words, strict=True):
                self.b.store_packet(pointer, self._offset(place), word)

    def _blank(self, name: str, dtype: DType) -> Variable:
        return self.b.variable(name, self.b.constant(0, dtype, VARYING))

    def _run(self, label: str, patience: int) -> Value:
        """Emits the loop. Gives how many elements finished: all, unless it was interrupted."""
        b, terms, count = self.b, self._terms, self._span.stop - self._span.start
        head, done = (b.variable(name, b.constant(0, INT64)) for name in ("head", "done"))
        going, occupied = self._blank("going", BOOL), self._blank("occupied", BOOL)
        state = {s: self._blank("state", terms[p].dtype) for s, p in self._firsts.items() if s}
        captured = {p: self._blank("captured", terms[p].dtype) for p in self._captured}
        owner = self._blank("element", INT32)
        with b.loop("refill"):
            idle, start = ~going.get(), head.get()
            done.set(self._retire(done.get(), occupied.get() & idle, owner.get(), state))
            below = b.constant_array(2 ** np.arange(b.lanes) - 1, UINT32)
            order = count_bits(b.ballot(idle) & below).bitcast(INT32).named("order")
            taken = (idle & (order < (count - start).cast(INT32))).named("taken")
            new = self._shared | {p: x.load(start, order) for p, x in self._inputs.items()}
            changes = [(variable, new[self._firsts[slot]]) for slot, variable in state.items()]
            changes += [(variable, new[position]) for position, variable in captured.items()]
            for variable, value in (*changes, (owner, start.cast(INT32) + order)):
                variable.set(b.select(taken, value, variable.get()))
            head.set(start + count_bits(b.ballot(taken)).cast(INT64))
            occupied.set(~idle | taken)
            going.set(~idle | (taken & new[self._firsts[0]] & new[self._entering]))
            b.loop_while(b.any(occupied.get()) & self._regions.is_uninterrupted())
            place = Place(owner.get(), occupied.get())
            place.known = self._shared | {p: variable.get() for p, variable in captured.items()}
            allowed = b.select(head.get() < count, b.constant(patience, INT64), INT64.highest)
            waste = b.variable("waste", b.constant(0, INT64))

            def is_worth_iterating() -> Value:
                waste.set(waste.get() + count_bits(b.ballot(~going.get())).cast(INT64))
                return waste.get() < allowed

            with self._regions.repeat(label, going, is_worth_iterating):
                self._regions.iteration(self._region, place, going.get(), going, state, {})
        return done.get()

    def _retire(self, done: Value, lanes: Value, owner: Value, state: dict[int, Variable]) -> Value:
        """Appends the results of the finished `lanes` to the queue, and gives its new length."""
        columns = [(self._owners.words[0], owner.bitcast(UINT32))]
        for slot, column in self._queue.items():
            columns += zip(column.words, _split(state[slot].get()), strict=True)
        return append(done, lanes, columns) if self._queue else done

    def _put_in_order(self, count: Value) -> None:
        b = self.b
        with b.range("finished", 0, count) as entry:
            element = b.load(self._owners.words[0], entry).cast(INT64).named("element")
            for slot, column in self._queue.items():
                for source, target in zip(column.words, self._results[slot].words, strict=True):
                    b.store(target, element, b.load(source, entry))

    def results(self, place: Place) -> dict[int, Value]:
        return {slot: column.load(self._offset(place)) for slot, column in self._results.items()}
