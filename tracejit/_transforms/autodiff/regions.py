"""The rules of loops and branches. A region's derivative is another region.

Its body traces the first one's again (`replay`), and runs a pass of its own over that. Forward mode
carries the tangents as more state. Reverse mode goes back through the iterations (`checkpoints`),
unless the loop only sums. Start at `_Forward.run` and `_Backward.run`.

Scatters take part in the inner pass as custom derivatives. Those are chained by a *token*, a piece
of state with no meaning, so that the pass reaches them in order, through inner regions too.

A region's results are numbered by *slot*, and its scatter targets by the complement of theirs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tracejit._ops.flat import reduce, scopes, tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.convert import literal
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff import passes
from tracejit._transforms.autodiff.accumulator import Accumulator, Indexing
from tracejit._transforms.autodiff.checkpoints import in_reverse
from tracejit._transforms.autodiff.factors import array_of, at_least, at_most, total
from tracejit._transforms.autodiff.indexing import Visitor, Writes, region_writes
from tracejit._transforms.autodiff.replay import Operand, RegionInterpreter, Rows, TargetStandIn
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.control.closing import choose, repeat
from tracejit._transforms.control.tapes import NeedsValues, RegionTape
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT32, FLOAT64, working_type
from tracejit.ir.graph import Node
from tracejit.runtime.context import EVERYTHING

# The operands whose values no partial derivative needs.
_ADDENDS: dict[ops.Op, tuple[int, ...]] = {ops.ADD: (0, 1), ops.SUB: (0, 1), ops.SELECT: (1, 2)}
_ADDENDS |= dict.fromkeys((ops.FMA, ops.MULADD, ops.MULSUB), (2,))


class _WriteRule(Rule):
    """The derivative of a scatter in a body, from the token and a row to the next token."""

    def __init__(self, writes: dict[int, Writes], slot: int, access: g.Access) -> None:
        self._writes, self._slot, self._access = writes, slot, access

    def _indexing(self, saved: list[FlatBase]) -> Indexing:
        return Indexing(self._access, saved[-2]._node, saved[-1]._node)

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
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


def _chain_write(
    writes: dict[int, Writes], slot: int, token: Rows, indexing: Indexing, row: Sequence[FlatBase]
) -> None:
    """Puts a replayed scatter on the tape, as a step from the present token to the next."""
    old, *place = (
        array_of(row[0]._family, x) for x in (token.nodes[0], indexing.indices, indexing.mask)
    )
    token.nodes = [
        with_rule([old], [old, *row], _WriteRule(writes, slot, indexing.access), place)[0]._node
    ]


class _RegionRule:
    """What the two modes share. Derivatives of the state are nodes here, by their slots."""

    def __init__(self, producer: TapeEntry, written: Sequence[int]) -> None:
        """`producer` is the region's tape entry. The targets in `written` have derivatives."""
        self.producer, self.family = producer, producer.family
        self.tape: RegionTape = producer.data
        self.writes = {slot: self._writes_of(slot) for slot in written}
        self._tally()
        token = Rows([literal("token", FLOAT32, 0)] if written else [])
        visitors = {slot: partial(_chain_write, self.writes, slot, token) for slot in written}
        self.body = self.interpreter(visitors, token)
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

    def interpreter(
        self, visitors: Mapping[int, Visitor], token: Rows | None = None
    ) -> RegionInterpreter:
        """An interpreter of the region, which shows each target's writes to its visitor."""
        count = len(self.tape.writes)
        operands: list[Operand] = [TargetStandIn(visitors.get(slot)) for slot in range(count)]
        for node in self.producer.saved[count : len(self.producer.saved) - count]:
            if node.op is g.LOCAL:
                raise NeedsValues("a pass inside a body goes through memory that the body writes")
            operands.append(TargetStandIn() if node.op is g.MEMORY else node)
        return RegionInterpreter(self.tape, self.family, operands, token)

    def _tally(self) -> None:
        """Runs the region beforehand, for targets whose partials depend on all their writes."""
        found = {slot: visit for slot, x in self.writes.items() if (visit := x.tally())}
        if found:
            self.interpreter(found).run()

    def zero(self, slot: int) -> Node:
        return literal("derivative", self.body.first[slot - self.offset].dtype, 0)

    def first_state(self) -> list[Node]:
        """The loop's first state, in which lanes that were not running take no iteration."""
        going, entering = (
            array_of(self.family, x[0]) for x in (self.body.first, self.body.conditions)
        )
        return [(going & entering)._node, *self.body.first[1:]]

    @contextmanager
    def tracked(
        self, state: Sequence[Node]
    ) -> Iterator[tuple[list[Node], dict[int, TapeEntry], int]]:
        """Turns tracking on for one replay of the body, and makes inputs of the active state.

        Yields the new state, its tape entries by slot, and the first serial of the replay.
        """
        oldest, state, identities = next(tracking.serials), list(state), {}
        with tracking.in_grad_mode(EVERYTHING):
            for slot in self.active:
                if slot >= self.offset and (self.is_loop or slot == self.token):
                    place = slot - self.offset
                    state[place] = node = tracking.fresh(state[place], self.family)
                    identities[slot] = node.entry
            yield state, identities, oldest

    def branch(self, arm: Callable[[int], list[Node | None]]) -> list[Node | None]:
        """A branch under the region's own conditions. `arm` traces the one with that number."""
        conditions = self.body.conditions
        if scopes.symbolic_scope() is None:  # An evaluated body may have turned some lanes off.
            idle = reduce.none([array_of(self.family, x) for x in conditions])
            conditions = [*conditions, (idle & array_of(self.family, self.lanes))._node]
        arms = [(condition, partial(arm, number)) for number, condition in enumerate(conditions)]
        return choose(self.label, self.family, arms)


class _Forward(_RegionRule):
    def __init__(self, producer: TapeEntry, tangents: list[FlatBase | None]) -> None:
        super().__init__(
            producer, [n for n, write in enumerate(producer.data.writes) if write is not None]
        )
        pairs = zip(producer.sources, tangents, strict=True)
        self._outer = {source: x for source, x in pairs if source is not None and x is not None}
        for slot, writes in self.writes.items():
            writes.start_forward(tangents[slot])

    def run(self) -> dict[int, FlatBase]:
        """The tangents of the region's results and targets."""
        if self.is_loop:
            first = self.first_state()
            tangents = [self._outer.get(first[slot].entry) for slot in self.active]
            first += [
                self.zero(n) if x is None else x._node
                for n, x in zip(self.active, tangents, strict=True)
            ]
            last = repeat(self.label, self.family, self.lanes, first, self._iteration)
            found: Sequence[Node | None] = last[len(self.body.first) :]
        else:
            found = self.branch(self._arm)
        results = {
            slot: array_of(self.family, x) for slot, x in zip(self.active, found, strict=True)
        }
        results |= {~slot: writes.end_forward() for slot, writes in self.writes.items()}
        self.writes.clear()
        return results

    def _push(
        self,
        number: int,
        state: list[Node],
        tangents: dict[int, Node],
        slots: Container[int] | None = None,
    ) -> tuple[list[Node], list[Node | None]]:
        """Replays block `number`. Returns its results, and the tangents of the active ones."""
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


def _working(cotangent: FlatBase) -> Node:
    return at_least(working_type(cotangent._dtype), cotangent)._node


def _sum_slots(tape: RegionTape) -> list[int]:
    """The slots of a loop's state that are only added to. No derivative needs their values."""
    control, found = tape.region.control, []
    (block,) = control.blocks
    hidden = {x for multi, _ in tape.multis.values() for x in multi.hidden}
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


class _Backward(_RegionRule):
    """Reverse mode. Cotangents of state have their `working_type`, and sums are float64."""

    def __init__(
        self, producer: TapeEntry, cotangents: dict[int, FlatBase], accumulator: Accumulator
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
        """Adds the cotangents of the region's operands to the outer pass's accumulator."""
        found = self._loop() if self.is_loop else self.branch(self._arm)
        for entry, node in zip(self._wanted, found, strict=True):
            value = at_most(working_type(entry.dtype), array_of(self.family, node))
            self._accumulator.add(entry, value, self.producer.shape)
        for slot, writes in self.writes.items():
            if (source := self.producer.sources[slot]) in self._accumulator.wanted:
                self._accumulator.add(source, writes.end_backward())
        self.writes.clear()

    def _pull(
        self, number: int, state: list[Node], seeds: dict[int, Node], slots: Container[int] | None
    ) -> tuple[list[Node], dict[int, Node], list[FlatBase | None]]:
        """Replays block `number`. Returns its results, and the cotangents of state and operands."""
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
        """The cotangents of the wanted operands, summed over the iterations."""
        zeros = [literal("derivative", FLOAT64, 0) for _ in self._wanted]
        first = self.first_state()
        before, sums = self._in_program_order(first, zeros) or self._in_reverse_order(first, zeros)
        for slot, node in before.items():
            if first[slot].entry in self._wanted:
                self._accumulator.add(
                    first[slot].entry, array_of(self.family, node), self.producer.shape
                )
        return [None if x is zero else x for x, zero in zip(sums, zeros, strict=True)]

    def _in_program_order(self, first: list[Node], zeros: list[Node]) -> _Outcome | None:
        """Tries to do without checkpoints, which works if the tracked state is only added to."""
        kind = (*self._seeds, *[x in self._wanted for x in self.producer.sources])
        if kind in self.tape.unsummed:
            return None
        try:
            state = repeat(
                self.label, self.family, self.lanes, first + zeros, self._summing_iteration
            )
        except _NotSummed:
            self.tape.unsummed.add(kind)
            return None
        return self._seeds, state[len(first) :]

    def _in_reverse_order(self, first: list[Node], zeros: list[Node]) -> _Outcome:
        """Takes the cotangents back through the iterations, with checkpoints of the state."""
        plain = self.interpreter({})
        idle = {slot: _RegionRule.zero(self, slot) for slot in _sum_slots(self.tape)}
        kept = [slot for slot in range(len(plain.first)) if slot not in idle]

        def whole(state: list[Node]) -> list[Node]:
            known = idle | dict(zip(kept, state, strict=True))
            return [known[slot] for slot in range(len(known))]

        def step(state: list[Node]) -> list[Node]:
            results = plain.step(0, whole(state), set(kept))
            return [results[slot] for slot in kept]

        def undo(state: list[Node], carried: list[Node]) -> list[Node]:
            return self._reverse_iteration(whole(state), carried)

        start = [first[slot] for slot in kept]
        last = [self._seeds.get(slot) or self.zero(slot) for slot in self.active] + zeros
        state = in_reverse(self.label, self.family, self.lanes, start, step, last, undo)
        return dict(zip(self.active, state, strict=False)), state[len(self.active) :]

    def _summing_iteration(self, state: list[Node]) -> list[Node]:
        count = len(self.body.first)
        results, before, found = self._pull(0, state[:count], self._seeds, None)
        if before != self._seeds:
            raise _NotSummed
        return results + self._added(state[count:], found)

    def _reverse_iteration(self, state: list[Node], carried: list[Node]) -> list[Node]:
        seeds, count = dict(zip(self.active, carried, strict=False)), len(self.active)
        _, before, found = self._pull(0, state + self.body.first[len(state) :], seeds, seeds)
        cotangents = [before.get(slot) or self.zero(slot) for slot in self.active]
        return cotangents + self._added(carried[count:], found)


RULES[g.REGION] = Rules(
    lambda producer, tangents: _Forward(producer, tangents).run(),
    lambda producer, cotangents, accumulator: _Backward(producer, cotangents, accumulator).run(),
)
