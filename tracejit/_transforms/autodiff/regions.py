"""The rules of loops and branches. Each is another region, whose body replays the first one's.

There a pass of its own goes over the replayed block. Scatters take part in it as custom
derivatives, which are chained by a *token*, so that they are reached in order, through inner
regions too.

Runs the iterations of a loop last to first, for any number of them, in a fixed amount of memory.

Each lane keeps its state at the positions that are its own with the low digits cleared, or with the
next digit lowered too: the last few iterations, the last few multiples of 16, of 256, and so on.
When it has gone back over one run of iterations, it computes the one before again from the nearest
of those. So `n` iterations take `n` steps forwards for each digit that `n` has.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tracejit._ops.flat import reduce, scopes, tracking
from tracejit._ops.flat.base import Family, FlatBase
from tracejit._ops.flat.bits import tzcnt
from tracejit._ops.flat.convert import cast, literal
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff import passes
from tracejit._transforms.autodiff.accumulator import Accumulator, Indexing
from tracejit._transforms.autodiff.factors import array_of, at_least, at_most, total
from tracejit._transforms.autodiff.indexing import Writes, region_writes
from tracejit._transforms.autodiff.replay import RegionInterpreter, Rows, TargetStandIn
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.control.closing import Scratch, choose, repeat
from tracejit._transforms.control.tapes import NeedsValues, RegionTape
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, UINT32, UINT64, working_type
from tracejit.ir.graph import Node

# The bits in a digit, and the digits. Beyond those, a lane starts again from its first state.
# They take 769, 97 and 29 slots. A CPU only pays for those that a loop gets as far as.
_AMPLE, _USUAL, _THRIFTY = (8, 3), (4, 6), (2, 7)
_FEW_COLUMNS, _MOST_COLUMNS = 24, 64  # For the first two.

Nodes = list[Node]


class _Slots:
    def __init__(self, family: Family, first: Sequence[Node]) -> None:
        # A second derivative has all of this memory in its state.
        if tracking.is_on() or len(first) > _MOST_COLUMNS:
            self._bits, self._digits = _THRIFTY
        else:
            is_ample = len(first) <= _FEW_COLUMNS and not family.device.gpu
            self._bits, self._digits = _AMPLE if is_ample else _USUAL
        self.radix = 1 << self._bits
        self._family = family
        self._memory = Scratch(family, [x.dtype for x in first], self._digits * self.radix + 1)

    def _lowest_digit(self, position: FlatBase) -> tuple[Any, Any]:
        """The low word, and how many bits are below the first digit that is not zero."""
        top = 1 << (self._bits * self._digits)
        low = cast(self._family[UINT32], position) & (top - 1)
        return low, tzcnt(low | top) & (32 - self._bits)

    def _slot(self, position: FlatBase) -> FlatBase:
        low, shift = self._lowest_digit(position)
        return shift * (self.radix // self._bits) + ((low >> shift) & (self.radix - 1))

    def read(self, position: Any) -> Nodes:
        return self._memory.read(self._slot(position))

    def write(self, position: Any, state: Nodes) -> None:
        self._memory.write(self._slot(position), state)

    def before(self, position: Any) -> Any:
        """The nearest earlier position that is still kept."""
        low, shift = self._lowest_digit(position)
        return select(low == 0, 0, position - cast(type(position), 1 << shift))


def in_reverse(
    label: str,
    family: Any,
    lanes: Node,
    first: Nodes,
    step: Callable[[Nodes], Nodes],
    carried: Nodes,
    undo: Callable[[Nodes, Nodes], Nodes],
) -> Nodes:
    """Gives `carried` after `undo(state, carried)` for each iteration's state, last first.

    A state's first node says whether a lane takes the iteration. `lanes` is a mask of all of them.
    """
    yes, counter = family[BOOL](True)._node, family[UINT64]

    def one_run(outer: Nodes) -> Nodes:
        start, limit = array_of(family, outer[1]), array_of(family, outer[2])
        slots = _Slots(family, first[1:])

        def advance(inner: Nodes) -> Nodes:
            position = array_of(family, inner[1])
            slots.write(position, inner[2:])
            going, *state = step([yes, *inner[2:]])
            position = position + 1
            return [(array_of(family, going) & (position < limit))._node, position._node, *state]

        def retreat(inner: Nodes) -> Nodes:
            position = array_of(family, inner[1]) - 1
            found = undo([yes, *slots.read(position)], inner[2:])
            return [((position & (slots.radix - 1)) != 0)._node, position._node, *found]

        state = [
            select(start == 0, array_of(family, a), array_of(family, b))._node
            for a, b in zip(first[1:], slots.read(start), strict=True)
        ]
        end = repeat(f"{label}_again", family, yes, [yes, start._node, *state], advance)[1]
        _, left, *found = repeat(f"{label}_back", family, yes, [yes, end, *outer[3:]], retreat)
        position = array_of(family, left)
        return [(position != 0)._node, slots.before(position)._node, left, *found]

    bounds = [counter(0)._node, counter(UINT64.highest)._node]
    return repeat(f"{label}_runs", family, lanes, [first[0], *bounds, *carried], one_run)[3:]


# The operands whose values no partial derivative needs.
_ADDENDS: dict[ops.Op, tuple[int, ...]] = {ops.ADD: (0, 1), ops.SUB: (0, 1), ops.SELECT: (1, 2)}
_ADDENDS |= dict.fromkeys((ops.FMA, ops.MULADD, ops.MULSUB), (2,))


class _Write(Rule):
    """Its inputs are the token and a row, and it saves the index and the mask."""

    def __init__(self, writes: dict[int, Writes], slot: int, access: g.Access) -> None:
        self._writes, self._slot, self._access = writes, slot, access

    def _indexing(self, saved: list[FlatBase]) -> Indexing:
        return Indexing(self._access, saved[-2]._node, saved[-1]._node)

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase | None]) -> list[Any]:
        if self._slot in self._writes:  # A later pass, for a second derivative, must not write.
            self._writes[self._slot].push(self._indexing(saved), saved[1:-2], tangents[1:])
        return tangents[:1]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase], wanted: list[bool]
    ) -> list[Any]:
        if (writes := self._writes.get(self._slot)) is None:
            return cotangents + [None] * (len(wanted) - 1)
        # A token that changes keeps every loop around it from running in the forward order.
        token = -cotangents[0] if writes.is_ordered else cotangents[0]
        return [token, *writes.pull(self._indexing(saved), saved[1:-2])]


def _chain(
    writes: dict[int, Writes], slot: int, indexing: Indexing, row: list[Any], token: Rows
) -> None:
    old, *place = (
        array_of(row[0]._family, x) for x in (token.nodes[0], indexing.indices, indexing.mask)
    )
    token.nodes = [
        with_rule([old], [old, *row], _Write(writes, slot, indexing.access), place)[0]._node
    ]


class _Derivative:
    """What the two modes share. Derivatives of state are nodes here, by their slots."""

    def __init__(self, producer: TapeEntry, written: Sequence[int]) -> None:
        """The targets in `written` take part."""
        self.producer, self.family = producer, producer.family
        self.tape: RegionTape = producer.data
        self.writes = {slot: self._writes_of(slot) for slot in written}
        self._tally()
        token = Rows([literal("token", FLOAT32, 0)] if written else [])
        self.body = self.interpreter(
            {slot: partial(_chain, self.writes, slot) for slot in written}, token
        )
        control = self.body.control
        self.is_loop, self.label = bool(control.state), control.label
        # Where the state begins among the results of a step. That of a branch is only its rows.
        self.offset = 0 if self.is_loop else len(control.blocks[0].results)
        self.token = self.offset + len(self.body.first) - 1 if written else None
        self.active = sorted(self.tape.active | ({self.token} if self.token is not None else set()))
        self.lanes = literal("lanes", BOOL, True, producer.shape)

    def _writes_of(self, slot: int) -> Writes:
        access, saved = self.tape.writes[slot], self.producer.saved
        assert access is not None
        dtype, shape = self.tape.targets[slot]
        new = saved[len(saved) - len(self.tape.writes) + slot]
        contents = (array_of(self.family, saved[slot]), array_of(self.family, new))
        return region_writes(access.combine, self.family[dtype], shape, *contents)

    def interpreter(self, visitors: dict[int, Any], token: Rows | None = None) -> RegionInterpreter:
        count = len(self.tape.writes)
        operands: list[Any] = [TargetStandIn(visitors.get(slot)) for slot in range(count)]
        for node in self.producer.saved[count : len(self.producer.saved) - count]:
            if node.op is g.LOCAL:
                raise NeedsValues("a pass inside a body goes through memory that the body writes")
            operands.append(TargetStandIn() if node.op is g.MEMORY else node)
        return RegionInterpreter(self.tape, self.family, operands, token)

    def _tally(self) -> None:
        found = {slot: visit for slot, x in self.writes.items() if (visit := x.tally())}
        if found:
            self.interpreter({n: lambda *args, v=v: v(*args[:2]) for n, v in found.items()}).run()

    def zero(self, slot: int) -> Node:
        return literal("derivative", self.body.first[slot - self.offset].dtype, 0)

    def first_state(self) -> list[Node]:
        """Lanes that were not running when the loop was traced take no iteration."""
        going, entering = (
            array_of(self.family, x[0]) for x in (self.body.first, self.body.conditions)
        )
        return [(going & entering)._node, *self.body.first[1:]]

    @contextmanager
    def tracked(
        self, state: Sequence[Node]
    ) -> Iterator[tuple[list[Node], dict[int, TapeEntry], int]]:
        """For a replay: the state with new identities, those by slot, and the first serial."""
        oldest, state, identities = next(tracking.serials), list(state), {}
        with tracking.in_grad_mode(tracking.EVERYTHING):
            for slot in self.active:
                if slot >= self.offset and (self.is_loop or slot == self.token):
                    state[slot - self.offset] = node = tracking.fresh(
                        state[slot - self.offset], self.family
                    )
                    identities[slot] = node.entry
            yield state, identities, oldest

    def branch(self, arm: Callable[[int], list[Node | None]]) -> list[Node | None]:
        conditions = self.body.conditions
        if scopes.symbolic_scope() is None:  # An evaluated body may have turned some lanes off.
            idle = reduce.none([array_of(self.family, x) for x in conditions])
            conditions = [*conditions, (idle & array_of(self.family, self.lanes))._node]
        arms = [(condition, partial(arm, number)) for number, condition in enumerate(conditions)]
        return choose(self.label, self.family, arms)


class _Forward(_Derivative):
    def __init__(self, producer: TapeEntry, tangents: list[FlatBase | None]) -> None:
        super().__init__(
            producer, [n for n, write in enumerate(producer.data.writes) if write is not None]
        )
        pairs = zip(producer.sources, tangents, strict=True)
        self._outer = {source: x for source, x in pairs if source is not None and x is not None}
        for slot, writes in self.writes.items():
            writes.start_forward(tangents[slot])

    def run(self) -> dict[int, Any]:
        if self.is_loop:
            first = self.first_state()
            tangents = [self._outer.get(first[slot].entry) for slot in self.active]
            first += [
                self.zero(n) if x is None else x._node
                for n, x in zip(self.active, tangents, strict=True)
            ]
            found: Any = repeat(self.label, self.family, self.lanes, first, self._iteration)
            found = found[len(self.body.first) :]
        else:
            found = self.branch(self._arm)
        results = {
            slot: array_of(self.family, x) for slot, x in zip(self.active, found, strict=True)
        }
        results |= {~slot: writes.end_forward() for slot, writes in self.writes.items()}
        self.writes.clear()
        return results

    def _push(
        self, number: int, state: list[Node], tangents: dict[int, Node], slots: Any = None
    ) -> tuple[list[Node], list[Node | None]]:
        with self.tracked(state) as (state, identities, oldest):
            results = self.body.step(number, state, slots)
        known = self._outer | {x: array_of(self.family, tangents[n]) for n, x in identities.items()}
        outputs = [results[slot] and results[slot].entry for slot in self.active]
        passes.forward(passes.between(known, outputs, oldest), known)
        return results, [known[x]._node if x in known else None for x in outputs]

    def _iteration(self, state: list[Node]) -> list[Node]:
        count = len(self.body.first)
        tangents = dict(zip(self.active, state[count:], strict=True))
        results, found = self._push(0, state[:count], tangents)
        return results + [x or self.zero(n) for n, x in zip(self.active, found, strict=True)]

    def _arm(self, number: int) -> list[Node | None]:
        tangents = {} if self.token is None else {self.token: self.zero(self.token)}
        return self._push(number, self.body.first, tangents, self.active)[1]


class _NotSummed(Exception):
    """The cotangents of a loop's state differ between iterations."""


_Outcome = tuple[dict[int, Node], list[Node]]  # For a loop's first state, and for what it used.


def _working(cotangent: Any) -> Node:
    return at_least(working_type(cotangent._dtype), cotangent)._node


def _accumulators(tape: RegionTape) -> list[int]:
    """The slots of a loop's state that are only added to. No derivative depends on their values."""
    control, found = tape.region.control, []
    (block,), hidden = (
        control.blocks,
        {x for multi, _ in tape.multis.values() for x in multi.hidden},
    )
    users: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for position, term in enumerate(control.terms):
        for place, operand in enumerate(term.operands):
            users[operand].append((position, place))
    for slot, (parameter, _) in enumerate(control.state[1:], 1):
        stack, reached, is_added = [parameter], {parameter}, True
        while stack and is_added:
            for user, place in users[stack.pop()]:
                is_added &= place in _ADDENDS.get(control.terms[user].op, ())
                stack += [user] * (user not in reached)
                reached.add(user)
        others = {x for number, x in enumerate(block.results) if number != slot}
        if is_added and reached.isdisjoint(others | hidden):
            found.append(slot)
    return found


class _Backward(_Derivative):
    """The cotangents of state have its `working_type`, and sums over the iterations are float64."""

    def __init__(
        self, producer: TapeEntry, cotangents: dict[int, Any], accumulator: Accumulator
    ) -> None:
        super().__init__(producer, [~slot for slot in cotangents if slot < 0])
        self._accumulator = accumulator
        self._wanted = [x for x in dict.fromkeys(producer.sources) if x and x in accumulator.wanted]
        self._seeds = {slot: _working(x) for slot, x in cotangents.items() if slot >= 0}
        if self.token is not None:
            self._seeds[self.token] = self.zero(self.token)
        for slot, writes in self.writes.items():
            writes.start_backward(cotangents[~slot])

    def zero(self, slot: int) -> Node:
        return literal("derivative", working_type(super().zero(slot).dtype), 0)

    def run(self) -> None:
        found = self._loop() if self.is_loop else self.branch(self._arm)
        for entry, node in zip(self._wanted, found, strict=True):
            value = at_most(working_type(entry.dtype), array_of(self.family, node))
            self._accumulator.add(entry, value, self.producer.shape)
        for slot, writes in self.writes.items():
            if (source := self.producer.sources[slot]) in self._accumulator.wanted:
                self._accumulator.add(source, writes.end_backward())
        self.writes.clear()

    def _pull(
        self, number: int, state: list[Node], seeds: dict[int, Node], slots: Any
    ) -> tuple[list[Node], dict[int, Node], list[Any]]:
        """The results, and the cotangents of the state and of the wanted entries."""
        with self.tracked(state) as (state, identities, oldest):
            results = self.body.step(number, state, slots)
        outputs = [
            (results[n].entry, array_of(self.family, x)) for n, x in seeds.items() if results[n]
        ]
        inputs = [*identities.values(), *self._wanted]
        found = passes.pull_back(inputs, outputs, oldest, self._accumulator.sink, rounds=False)
        before = {slot: _working(found[x]) for slot, x in identities.items() if x in found}
        return results, before, [found.get(entry) for entry in self._wanted]

    def _arm(self, number: int) -> list[Node | None]:
        found = self._pull(number, self.body.first, self._seeds, self._seeds)[2]
        return [None if x is None else _working(x) for x in found]

    def _added(self, sums: list[Node], terms: list[FlatBase | None]) -> list[Node]:
        return [
            total((array_of(self.family, x), y))._node for x, y in zip(sums, terms, strict=True)
        ]

    def _loop(self) -> list[Node | None]:
        zeros = [literal("derivative", FLOAT64, 0) for _ in self._wanted]
        first = self.first_state()
        before, sums = self._summed(first, zeros) or self._reversed(first, zeros)
        for slot, node in before.items():
            if first[slot].entry in self._wanted:
                self._accumulator.add(
                    first[slot].entry, array_of(self.family, node), self.producer.shape
                )
        return [None if x is zero else x for x, zero in zip(sums, zeros, strict=True)]

    def _summed(self, first: list[Node], zeros: list[Node]) -> _Outcome | None:
        """A loop that only adds to its tracked state needs no trajectory, and can run forwards."""
        kind = (*self._seeds, *[x in self._wanted for x in self.producer.sources])
        if kind in self.tape.unsummed:
            return None
        try:
            state = repeat(
                self.label, self.family, self.lanes, first + zeros, self._summed_iteration
            )
        except _NotSummed:
            self.tape.unsummed.add(kind)
            return None
        return self._seeds, state[len(first) :]

    def _reversed(self, first: list[Node], zeros: list[Node]) -> _Outcome:
        plain = self.interpreter({})
        idle = {slot: _Derivative.zero(self, slot) for slot in _accumulators(self.tape)}
        kept = [slot for slot in range(len(plain.first)) if slot not in idle]

        def whole(state: list[Node]) -> list[Node]:
            known = idle | dict(zip(kept, state, strict=True))
            return [known[slot] for slot in range(len(known))]

        def step(state: list[Node]) -> list[Node]:
            results = plain.step(0, whole(state), set(kept))
            return [results[slot] for slot in kept]

        def undo(state: list[Node], carried: list[Node]) -> list[Node]:
            return self._undo(whole(state), carried)

        start = [first[slot] for slot in kept]
        last = [self._seeds.get(slot) or self.zero(slot) for slot in self.active] + zeros
        state = in_reverse(self.label, self.family, self.lanes, start, step, last, undo)
        return dict(zip(self.active, state, strict=False)), state[len(self.active) :]

    def _summed_iteration(self, state: list[Node]) -> list[Node]:
        count = len(self.body.first)
        results, before, found = self._pull(0, state[:count], self._seeds, None)
        if before != self._seeds:
            raise _NotSummed
        return results + self._added(state[count:], found)

    def _undo(self, state: list[Node], carried: list[Node]) -> list[Node]:
        seeds, count = dict(zip(self.active, carried, strict=False)), len(self.active)
        _, before, found = self._pull(0, state + self.body.first[len(state) :], seeds, seeds)
        cotangents = [before.get(slot) or self.zero(slot) for slot in self.active]
        return cotangents + self._added(carried[count:], found)


RULES[g.REGION] = Rules(
    lambda producer, tangents: _Forward(producer, tangents).run(),
    lambda producer, cotangents, accumulator: _Backward(producer, cotangents, accumulator).run(),
)
