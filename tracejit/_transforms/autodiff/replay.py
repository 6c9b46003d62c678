"""Traces a closed region's body again, from its terms, with other state and without its effects.

Where tracking is on, the new nodes are tracked just as the first ones were. Local memory is
replayed as a list of rows, which goes through loops and branches like any other state. Only
scratch memory may stay memory, where no derivative is wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tracejit._ops.flat import reads, tracking
from tracejit._ops.flat.base import FlatBase, common_shape
from tracejit._ops.flat.convert import cast, literal
from tracejit._ops.flat.custom_derivatives import CUSTOM, attach
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.families import Family
from tracejit._transforms.autodiff.accumulator import Indexing
from tracejit._transforms.autodiff.factors import array_of
from tracejit._transforms.control import closing
from tracejit._transforms.control.tapes import MultiOutput, NeedsValues, RegionTape
from tracejit.compiler.terms import Control, Term
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import UINT32
from tracejit.ir.graph import Node, make_node
from tracejit.runtime.context import thread
from tracejit.runtime.lines import note_line


@dataclass(eq=False)
class Rows:
    """Local memory as a node for each row, or other state that a body changes without naming it."""

    nodes: list[Node]


@dataclass(eq=False)
class TargetStandIn:
    """Stands in for an array that is scattered to. `visit` is shown each write."""

    visit: Callable[[Indexing, Sequence[FlatBase]], None] | None = None


@dataclass(eq=False)
class SourceStandIn:
    """Stands in for an array that is gathered from. `read` gives the result of each gather."""

    read: Callable[[Indexing], Node]
    relocate: Callable[[Node], tuple[Node, Node]]  # From a matrix's offset, its array and offset.


Operand = Node | Rows | TargetStandIn | SourceStandIn | closing.Scratch


class RegionInterpreter:
    """Traces one region again, on other operands.

    Its *state* is that of a loop, then the rows of all local memory, then the `token` that chains
    scatters. A step gives the results of a block, and then those rows and that token. With
    `keeps_scratch`, local memory that starts undefined stays memory.
    """

    def __init__(
        self,
        tape: RegionTape,
        family: Family,
        operands: Sequence[Operand],
        token: Rows | None = None,
        keeps_scratch: bool = False,
    ) -> None:
        self._keeps_scratch = keeps_scratch
        self._tape, self._family, self._token = tape, family, token or Rows([])
        self.control: Control = tape.region.control
        control = self.control
        self._given: dict[int, Any] = dict(zip(control.inputs, operands, strict=False))
        self._given.update(zip(control.memories, operands, strict=False))
        self._extras: Sequence[Any] = operands[len(control.inputs) :]
        foreign = [x for x in operands if isinstance(x, Rows)]
        self._scratch = [x for x, first in control.locals if keeps_scratch and not first]
        in_rows = [(x, first) for x, first in control.locals if x not in self._scratch]
        for position, first in in_rows:
            term = control.terms[position]
            blank = [literal("replay", term.dtype, 0)] * term.attribute
            self._given[position] = Rows([self._given[row] for row in first] or blank)
        self._rows = [*[self._given[x] for x, _ in in_rows], *foreign, self._token]
        self.conditions = [self._given[block.condition] for block in control.blocks]
        self.first = [self._given[first] for _, first in control.state]
        self.first += [node for rows in self._rows for node in rows.nodes]
        self._accesses = _checked_accesses(tape.region)

    def step(
        self, number: int, state: Sequence[Node], slots: Container[int] | None = None
    ) -> list[Any]:
        """Traces a block in the present scope. Results outside `slots` are left as None.

        The number after the last block's is for lanes that were not running.
        """
        if number == len(self.control.blocks):
            return [None] * len(self.control.blocks[0].results) + list(state)
        block, scope = self.control.blocks[number], thread.scope
        assert scope is not None
        self._known = self._given | {block.mask: scope.mask}
        self._known.update(zip([x for x, _ in self.control.state], state, strict=False))
        self._producers: dict[int, tracking.TapeEntry | None] = {}
        self._set_rows(state[len(self.control.state) :])
        for position in self._scratch:
            term = self.control.terms[position]
            self._known[position] = closing.Scratch(self._family, [term.dtype], term.attribute)
        for statement in block.statements:
            if self._matters(self.control.terms[statement]):
                self._value(statement)
        results = [
            self._value(position) if slots is None or slot in slots else None
            for slot, position in enumerate(block.results)
        ]
        return results + [node for rows in self._rows for node in rows.nodes]

    def run(self) -> list[Node]:
        """Traces the whole region."""
        label, family = self.control.label, self._family
        results: Any
        if self.control.state:
            body = partial(self.step, 0)
            results = closing.repeat(label, family, self.conditions[0], self.first, body)
        else:
            steps = [partial(self.step, n, self.first) for n in range(len(self.conditions))]
            results = closing.choose(label, family, list(zip(self.conditions, steps, strict=True)))
        self._set_rows(results[len(self.control.blocks[0].results) :])
        return results

    def _set_rows(self, nodes: Sequence[Node]) -> None:
        for rows in self._rows:
            count = len(rows.nodes)
            rows.nodes, nodes = list(nodes[:count]), nodes[count:]

    def _matters(self, statement: Term) -> bool:
        """Whether a statement has to be replayed: it writes local memory, or a visited target."""
        memories = [self._known.get(x) for x in statement.operands[: statement.indexed]]
        return any(
            isinstance(x, Rows | closing.Scratch) or (isinstance(x, TargetStandIn) and x.visit)
            for x in memories
        )

    def _multi(self, position: int) -> MultiOutput | None:
        found = self._tape.multis.get(position) if tracking.is_on() else None
        return found and found[0]

    def _value(self, root: int) -> Any:
        """The value of the term at `root`. What it needs is traced first."""
        known, terms, stack = self._known, self.control.terms, [root]
        while stack:
            position = stack[-1]
            if position not in known:
                multi = self._multi(position)
                needed = (*terms[position].operands, *(multi.hidden if multi else ()))
                if waiting := [x for x in needed if x >= 0 and x not in known]:
                    stack += waiting[::-1]
                    continue
                known[position] = self._make(position, terms[position], multi)
            stack.pop()
        return known[root]

    def _make(self, position: int, term: Term, multi: MultiOutput | None) -> Any:
        operands = [self._known[x] for x in term.operands]
        hidden = (
            [self._known[x] if x >= 0 else self._extras[~x] for x in multi.hidden] if multi else []
        )
        edges = self._tape.edges.get(position)
        if term.op is g.REGION:
            return self._region(position, operands, multi, hidden)
        if term.op is g.RESULT:
            return self._result(term, operands[0], edges is not None)
        if multi is not None:
            return self._custom(position, operands[0], multi, hidden)
        if term.op.reference is None and term.op not in (g.GATHER, g.SCATTER, g.MATVEC):
            raise NeedsValues("a body uses what an atomic found")
        for slot in range(term.indexed if term.op is g.MATVEC else 0):
            if isinstance(source := operands[slot], SourceStandIn):
                operands[slot], operands[2 + slot] = source.relocate(operands[2 + slot])
        if not isinstance(operands[0], Node):
            return self._memory_access(position, term, operands, edges)
        data: Any = term.dtype if term.op in (ops.CAST, ops.BITCAST) else term.attribute
        shape = common_shape("replay", *operands[term.indexed :])
        if term.op is g.GATHER:
            data = self._access(position, term, shape)
        node = make_node(term.op, term.dtype, shape, tuple(operands), data)
        if edges is not None:
            tracking.track(node, edges)
        note_line(node, term.line)
        return node

    def _access(self, position: int, term: Term, lanes: g.Shape) -> g.Access:
        operation, location = self._accesses.get(position, (self.control.label, None))
        access = g.Access(operation, location, next(reads.timestamps), lanes)
        access.wraps = term.attribute.wraps
        if term.op is g.GATHER:
            access.row = (term.row_length, term.attribute.column)
        else:
            access.combine, access.outer = term.attribute.combine, term.attribute.outer
        return access

    def _memory_access(
        self, position: int, term: Term, operands: list[Any], edges: tuple[bool, ...] | None
    ) -> Node | None:
        """Replays a gather or a scatter whose array is local memory or a stand-in."""
        place, index, mask, *values = operands
        family = self._family
        row = [
            array_of(family, node if edges and edges[3 + n] else tracking.detached(node))
            for n, node in enumerate(values)
        ]
        if isinstance(place, SourceStandIn):
            access = self._access(position, term, common_shape("replay", index, mask))
            return place.read(Indexing(access, index, mask))
        if isinstance(place, TargetStandIn):
            if term.op is g.GATHER or place.visit is None:
                raise NeedsValues("a body reads what it scatters")
            access = self._access(position, term, common_shape("replay", *operands[1:]))
            return place.visit(Indexing(access, index, mask), row)
        index, mask = cast(family[UINT32], array_of(family, index)), array_of(family, mask)
        if isinstance(place, closing.Scratch):
            if not values:
                return place.read(index, mask)[0]
            place.write(index, values, mask)
            return None
        rows = [array_of(family, node) for node in place.nodes]
        if row:
            place.nodes = [select(mask & (index == n), row[0], x)._node for n, x in enumerate(rows)]
            return None
        found = select(mask, _picked(rows, index), family[term.dtype](0))._node
        return tracking.detached(found) if edges is None else found

    def _producer(
        self, op: ops.Op, like: Node, multi: MultiOutput, saved: list[Node]
    ) -> tracking.TapeEntry | None:
        pairs = zip(multi.edges, saved, strict=False)
        sources = tuple([tracking.if_tracked(x.entry) if edge else None for edge, x in pairs])
        if not any(sources):
            return None
        return tracking.make_entry(op, like, self._family, sources, tuple(saved), multi.data)

    def _custom(self, position: int, value: Node, multi: MultiOutput, saved: list[Node]) -> Node:
        scope = thread.scope
        assert scope is not None
        node = tracking.lane_alias(value, scope)
        if id(multi) not in self._producers:
            self._producers[id(multi)] = self._producer(CUSTOM, node, multi, saved)
        if (producer := self._producers[id(multi)]) is not None:
            attach(node, producer, self._tape.multis[position][1])
        return node

    def _region(
        self, position: int, operands: list[Any], multi: MultiOutput | None, extras: list[Node]
    ) -> Node | list[Node]:
        """Replays an inner region if it reaches memory. Any other keeps its body as it is."""
        region = self._tape.region.inner[position]
        if not all(isinstance(x, Node) for x in operands):
            tape = multi.data if multi else RegionTape.untracked(region)
            is_shown = any(isinstance(x, TargetStandIn) and x.visit for x in operands)
            token = self._token if is_shown else None
            given = [*operands, *extras]
            return RegionInterpreter(tape, self._family, given, token, self._keeps_scratch).run()
        shape = common_shape("replay", *operands[region.control.indexed :])
        access = replace(region.access, timestamp=next(reads.timestamps), lanes=shape)
        data = region._replace(access=access, results=[])
        node = make_node(g.REGION, self.control.terms[position].dtype, shape, tuple(operands), data)
        node.entry = multi and self._producer(g.REGION, node, multi, [*operands, *extras])
        return node

    @staticmethod
    def _result(term: Term, region: Node | list[Node], is_tracked: bool) -> Node:
        if isinstance(region, list):
            found = region[term.attribute]
            return found if is_tracked else tracking.detached(found)
        node = make_node(g.RESULT, term.dtype, region.shape, (region,), term.attribute)
        if is_tracked and region.entry is not None:
            attach(node, region.entry, term.attribute)
        return node


def _picked(rows: list[FlatBase], index: FlatBase) -> FlatBase:
    """`rows[index]`, by one bit of the index at a time."""
    bit = 1
    while len(rows) > 1:
        is_odd = (index & bit) != 0
        pairs = [select(is_odd, b, a) for a, b in zip(rows[::2], rows[1::2], strict=False)]
        rows, bit = pairs + rows[2 * len(pairs) :], 2 * bit
    return rows[0]


def _checked_accesses(region: g.Region) -> dict[int, tuple[str, g.Location | None]]:
    """For each term whose bad indices are reported, its name and its line."""
    found, count = {}, 0
    for position, term in enumerate(region.control.terms if region.access.inner else ()):
        if term.op is g.REGION:
            count += len(region.inner[position].access.inner)
        elif getattr(term.attribute, "checked", False):
            access = region.access.inner[count][0]
            found[position], count = (access.operation, access.location), count + 1
    return found
