"""Turns the scopes of a symbolic loop or branch into one `REGION` node. Start at `Body`.

The nodes that depend on the scopes become its body, as terms, and end. Whatever else they use
becomes its operands, literals too: so those are compiled in or not, like any others.

`repeat` and `choose` make regions from plain lists of nodes, for derivatives and `vmap`. They trace
a body exactly once, so it must keep to what `while_loop` would find out by tracing again: it
changes nothing from outside in place, and reads no array that it scatters to.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tracejit._ops.flat import reads, scopes, tracking, writes
from tracejit._ops.flat.base import FlatBase, count_operation, wrap
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.scopes import OTHER_MODE, Construct, Scope, depth_of
from tracejit._transforms.control import tracing
from tracejit._transforms.control.local import Column
from tracejit._transforms.control.state import Tree, zero_like
from tracejit._transforms.control.tapes import RegionTapeBuilder
from tracejit.compiler import choice
from tracejit.compiler.terms import LOOP_COST, Block, Control, Term
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.graph import SINGLE, Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.ir.reductions import ReduceMode
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.lines import line_of, note_line, noted, user_location
from tracejit.runtime.pending import add_effect

_STATEMENTS = g.EFFECTS - {g.UPDATED}
_new_term = partial(tuple.__new__, Term)  # Twice as fast as calling the class.


def _is_ordered(target: scopes.ScatterTarget) -> bool:
    """Whether anything but one commuting operation reaches the target."""
    kinds = {(access.combine, access.mode) for access in target.accesses}
    return len(kinds) != 1 or next(iter(kinds))[0] is None


def _is_deterministic(target: scopes.ScatterTarget) -> bool:
    return any(access.deterministic for access in target.accesses)


class Body:
    """Builds a region's node. Add a block for a loop's body or for each arm, and then `close`."""

    def __init__(self, construct: Construct, depth: int) -> None:
        self._construct, self._depth = construct, depth
        self._terms: list[Term] = []
        self._blocks: list[Block] = []
        self._state: tuple[tuple[int, int], ...] = ()
        self._sites: list[g.CheckedAccess] = []
        self._own: list[Node] = []
        self._inner: dict[int, g.Region] = {}
        self._tape = RegionTapeBuilder(construct, depth)
        self._shapes: set[Shape] = set()
        # The operands, and the terms that stand for them.
        self._sources: dict[Node, int] = {}
        self._values: dict[Node, int] = {}
        self._memories = {
            target.memory: self._add(g.MEMORY, target.memory.dtype, (self._input(target.memory),))
            for target in construct.targets.values()
        }
        self._columns = [c for local in construct.locals.values() for c in local.columns]
        for column in self._columns:
            self._memories[column.memory] = self._add(g.LOCAL, column.memory.dtype, (), column.size)

    def _add(
        self, op: Op, dtype: DType, operands: tuple[int, ...] = (), data: object = None
    ) -> int:
        self._terms.append(_new_term((op, dtype, operands, False, data, None)))
        return len(self._terms) - 1

    def _input(self, node: Node) -> int:
        return self._add(g.BUFFER, node.dtype)

    def _source(self, node: Node) -> int:
        """The term for an array that is read or written through indices."""
        if node not in self._memories and node not in self._sources:
            self._sources[node] = self._input(node)
        return self._memories[node] if node in self._memories else self._sources[node]

    def _value(self, node: Node) -> int:
        """The term for a value from outside, which each lane reads its own element of."""
        if node not in self._values:
            if node.op is g.MEMORY:
                raise self._read_as_a_value(node)
            self._values[node] = self._add(g.BUFFER, node.dtype)
            self._shapes.add(node.shape)
        return self._values[node]

    def _read_as_a_value(self, node: Node) -> ScopeError:
        return ScopeError(
            f"{self._construct.operation}(): {self._construct} both scatters to an array of size "
            f"{node.shape[0]} and computes with all of it. Use gather(), which sees each lane's "
            f"own writes, or {OTHER_MODE}."
        )

    def add_block(self, scope: Scope, results: Sequence[Node], state: Sequence[Node] = ()) -> None:
        """Adds a traced scope. A parameter of it that is not in `state` keeps its first value."""
        condition = self._value(scope.condition)
        firsts = [self._value(x.operands[0]) for x in state]
        known = {x: self._add(g.PARAMETER, x.dtype) for x in (scope.mask, *state)}
        self._state = tuple(zip([known[x] for x in state], firsts, strict=True))
        constant, first = set(scope.parameters), len(self._own)
        roots = [self._convert(x, known, constant, scope) for x in (*scope.statements, *results)]
        count = len(scope.statements)
        block = Block(condition, known[scope.mask], tuple(roots[:count]), tuple(roots[count:]))
        self._blocks.append(block)
        convert = partial(self._convert, known=known, constant=constant, scope=scope)
        self._tape.add_block(scope, results, state, self._own, first, convert)
        self._own += scope.parameters

    def _convert(
        self, root: Node, known: dict[Node, int], constant: set[Node], scope: Scope
    ) -> int:
        """The term for a node, made after those of its operands. This is a hot path."""
        depth_of(root)
        stack, outside, terms = [root], -1 - self._depth, self._terms
        if root not in known and (root.stamp > outside or root.op in g.SYMBOLS):
            known[root] = self._leaf(root, constant)
        while root not in known:
            node, data = stack[-1], stack[-1].data
            indexed = 0 if data is None else self._indexed(node)
            operands = []
            for operand in node.operands[indexed:]:
                if operand not in known:
                    if operand.stamp <= outside and operand.op not in g.SYMBOLS:
                        stack.append(operand)
                        break
                    known[operand] = self._leaf(operand, constant)
                operands.append(known[operand])
            else:
                if data is not None:
                    operands[:0] = map(self._source, node.operands[:indexed])
                    data = self._attribute(node, scope)
                known[stack.pop()] = len(terms)
                line = line_of(node) if noted else None
                terms.append(_new_term((node.op, node.dtype, tuple(operands), False, data, line)))
                self._shapes.add(node.data.lanes if node.op in _STATEMENTS else node.shape)
                self._own.append(node)
        return known[root]

    def _leaf(self, node: Node, constant: set[Node]) -> int:
        """The term for a node from outside, or for a parameter that is not state."""
        if node.stamp > -1 - self._depth:
            return self._value(node)
        if node not in constant:
            raise node.data.ended() if node.op is g.PARAMETER else self._read_as_a_value(node)
        return self._value(node.operands[0])

    @staticmethod
    def _indexed(node: Node) -> int:
        """How many of the node's first operands are arrays that it indexes."""
        if node.op is g.REGION:
            return node.data.control.indexed
        return 2 if node.op is g.MATVEC else int(node.op is g.GATHER or node.op in _STATEMENTS)

    def _attribute(self, node: Node, scope: Scope) -> object:
        op, data = node.op, node.data
        if op.reference is not None or op is g.IOTA:
            return None
        if op is g.RESULT or op is g.MATVEC:
            return data
        if op is g.REGION:
            self._sites += data.access.inner
            self._inner[len(self._terms)] = data
            return data.control
        source = node.operands[0]
        if op is g.GATHER and (source.op in g.SYMBOLS or not depth_of(source)):
            attribute: Any = choice.gather_attributes(node, is_in_region=True)
        elif op in _STATEMENTS and source.op in (g.MEMORY, g.LOCAL):
            attribute = choice.statement_attributes(node, self._is_ordered(source, scope))
        else:
            raise ScopeError(
                f"{getattr(data, 'operation', op.name)}(): this needs all lanes at once, and "
                f"cannot be inside {self._construct}. Move it out, or {OTHER_MODE}."
            )
        if attribute.checked:
            self._sites.append((data, source.shape))
        return attribute

    def _is_ordered(self, node: Node, scope: Scope) -> bool:
        """Only the outermost region has seen everything that reaches a target."""
        targets = (t for t in scope.root.targets.values() if t.memory is node)
        is_complete = scope.root is self._construct or scope.root.knows_targets
        return not is_complete or any(map(_is_ordered, targets))

    def _width(self) -> Shape:
        wide = sorted(self._shapes - {SINGLE})
        if len(wide) > 1:
            raise SizeError(
                f"{self._construct.operation}(): {self._construct} computes with arrays of sizes "
                f"{wide[0][0]} and {wide[1][0]}. Sizes must be equal, or 1 to broadcast."
            )
        return wide[0] if wide else SINGLE

    def _require_determinism(self, targets: list[scopes.ScatterTarget]) -> None:
        """Refuses ordered, deterministic scatters on a GPU. A CPU runs those on one thread."""
        for target in targets:
            if (
                _is_deterministic(target)
                and _is_ordered(target)
                and target.array._family.device.gpu
            ):
                raise NotImplementedError(
                    f"{self._construct.operation}(): {self._construct} adds to an array that it "
                    "also reads, or writes in another way. Under JitFlag.Deterministic, a GPU "
                    f"cannot do that. Use two arrays, or {OTHER_MODE}."
                )

    def close(self, dtypes: Sequence[DType]) -> list[Node]:
        """Makes the region, and returns its results. Targets and local memory get new nodes too."""
        construct, targets = self._construct, list(self._construct.targets.values())
        rows = tuple(
            (self._memories[c.memory], tuple([self._value(row) for row in c.first]))
            for c in self._columns
        )
        shape = self._width()
        self._require_determinism(targets)
        memories = tuple([self._memories[target.memory] for target in targets])
        inner = [term.attribute for term in self._terms if term.op is g.REGION]
        cost = sum([term.cost for term in self._terms if term.operands])
        control = Control(
            label=re.sub("[^A-Za-z0-9]+", "_", construct.label or construct.operation)[:40],
            blocks=tuple(self._blocks),
            state=self._state,
            locals=rows,
            memories=memories,
            indexed=len(targets) + len(self._sources),
            cost=cost + (LOOP_COST if self._state else len(self._blocks)),
            loops=bool(self._state) or any(region.loops for region in inner),
            terms=tuple(self._terms),
            inputs=(*[x - 1 for x in memories], *self._sources.values(), *self._values.values()),
        )
        timestamp = next(reads.timestamps)
        access = g.Access(construct.operation, None, timestamp, shape, inner=self._sites)
        operands = (*[t.memory.operands[0] for t in targets], *self._sources, *self._values)
        region = make_node(
            g.REGION, BOOL, shape, operands, g.Region(control, access, [], [], self._inner)
        )
        note_line(region)
        dtypes = [*dtypes, *[c.memory.dtype for c in self._columns for _ in c.first]]
        results = [make_node(g.RESULT, x, shape, (region,), n) for n, x in enumerate(dtypes)]
        count = len(self._blocks[0].results)
        if targets or control.loops:
            first = bool(self._state)  # A loop's condition is no result that a kernel can give.
            region.data.results.extend(
                map(weakref.ref, results[first : None if targets else count])
            )
        versions = [self._version(region, slot, target) for slot, target in enumerate(targets)]
        self._publish(region, results[count:], self._tape.finish(region, results, versions))
        return results[:count]

    def _version(self, region: Node, slot: int, target: scopes.ScatterTarget) -> Node:
        """The node of a scatter target after the region."""
        access = g.Access(self._construct.operation, None, 0, region.shape, slot=slot)
        access.deterministic = _is_deterministic(target)
        if not _is_ordered(target):
            first = target.accesses[0]
            access.combine, access.mode = first.combine, first.mode
            access.aggregate = first.aggregate
            access.outer = max(x.outer for x in target.accesses)
        if access.mode not in (ReduceMode.Auto, ReduceMode.Expand):
            access.combine = None
        (old,) = target.memory.operands
        node = make_node(g.UPDATED, old.dtype, old.shape, (old, region), access)
        region.data.updates.append((weakref.ref(node), access))
        return node

    def _publish(self, region: Node, rows: list[Node], versions: list[Node]) -> None:
        """Hands targets and local memory back to their arrays, and ends the construct."""
        construct, outer = self._construct, scopes.symbolic_scope()
        if outer is not None and any(x.op in g.SYMBOLS for x in self._sources):
            outer.statements.append(region)
        for column in self._columns:
            count = len(column.first)
            column.give_back(rows[:count])
            rows = rows[count:]
        targets = list(construct.targets.values())
        for target, (reference, _) in zip(targets, region.data.updates, strict=True):
            scopes.note_write(target.array)
            add_effect(target.array._family.device, reference())
        scopes.release([(x.array, node) for x, node in zip(targets, versions, strict=True)])
        construct.targets.clear()
        construct.locals.clear()
        scopes.end([*self._own, *self._memories], construct)
        construct.finish()
        for target in targets[:1]:
            count_operation(target.array)


Arm = tuple[Node, Callable[[], list[Node | None]]]


def _construct(label: str, family: Family, is_loop: bool) -> Construct:
    return Construct(label, user_location(), family, True, is_loop, label)


def repeat(
    label: str,
    family: Family,
    entering: Node,
    state: Sequence[Node],
    body: Callable[[list[Node]], list[Node]],
) -> list[Node]:
    """Traces a loop for the lanes in `entering`, and returns its last state.

    The state's first node says whether a lane goes on.
    """
    construct = _construct(label, family, is_loop=True)
    with tracing.attempt(construct, Tree(None)) as attempt:
        with attempt.scope(tracing.running(entering)) as scope:
            parameters = [scope.parameter(node) for node in state]
            for parameter in parameters:
                parameter.entry = None
                if tracking.is_on():
                    tracking.track_state(parameter, family, always=True)
            following = body(parameters[:])
        slots = [n for n, x in enumerate(parameters) if n == 0 or following[n] is not x]
        closing = Body(construct, scope.depth)
        closing.add_block(scope, [following[n] for n in slots], [parameters[n] for n in slots])
        results = dict(zip(slots, closing.close([state[n].dtype for n in slots]), strict=True))
    return [results.get(slot, node) for slot, node in enumerate(state)]


def choose(label: str, family: Family, arms: Sequence[Arm]) -> list[Node | None]:
    """Traces a branch, and returns each lane's results. None is zero, and stays if all give it."""
    construct = _construct(label, family, is_loop=False)
    conditions = [tracing.running(condition) for condition, _ in arms]
    with tracing.attempt(construct, Tree(None)) as attempt:
        given = []
        for condition, (_, arm) in zip(conditions, arms, strict=True):
            with attempt.scope(condition):
                given.append(arm())
        depth, columns = attempt.scopes[0].depth, list(zip(*given, strict=True))
        differing: dict[int, list[Node]] = {}
        for slot, column in enumerate(columns):
            model = next(filter(None, column), None)
            if model and (len(set(column)) > 1 or scopes.depth_of(model) >= depth):
                differing[slot] = [node or zero_like(model) for node in column]
        closing = Body(construct, depth)
        for number, scope in enumerate(attempt.scopes):
            closing.add_block(scope, [column[number] for column in differing.values()])
        nodes = closing.close([column[0].dtype for column in differing.values()])
    results = dict(zip(differing, nodes, strict=True))
    return [results.get(slot, column[0]) for slot, column in enumerate(columns)]


class Scratch:
    """Local memory that starts undefined, and ends with the loop in whose body it is made."""

    def __init__(self, family: Family, dtypes: Sequence[DType], size: int) -> None:
        scope = scopes.symbolic_scope()
        assert scope is not None
        self.columns = [Column(family[dtype], (), size) for dtype in dtypes]
        scope.construct.locals[id(self)] = self
        for column in self.columns:
            column.take_over(scope)
            if tracking.is_on() and column.memory.dtype.is_float:
                column.memory.entry = tracking.make_entry(g.LOCAL, column.memory, family)

    def read(self, index: FlatBase, active: FlatBase | bool = True) -> list[Node]:
        return [
            reads.read("scratch", c.cls, wrap(c.cls, c.memory), index, active, False)._node
            for c in self.columns
        ]

    def write(self, index: FlatBase, nodes: Sequence[Node], active: FlatBase | bool = True) -> None:
        for column, node in zip(self.columns, nodes, strict=True):
            target, value = wrap(column.cls, column.memory), wrap(column.cls, node)
            writes.write(
                "scratch", None, target, [value], index, active, ReduceMode.Auto, checked=False
            )
