"""What a region's derivative needs besides its terms, which say nothing of tracking.

The derivative replays those terms, and never calls the user's functions again. A region that cannot
be replayed raises `NeedsValues` before it is published, and is then run in evaluated mode.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._ops.flat.ties import TIE, attach
from tracejit._ops.flat.tracking import REACHED, Vertex, counted
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Node
from tracejit.runtime.faults import ScopeError


class NeedsValues(ScopeError):
    def __init__(self, reason: str) -> None:
        self._reason = f"This derivative cannot be taken inside one kernel, since {reason}."
        super().__init__(f"{self._reason} Make the loop or branch an evaluated one.")

    def give_way(self, construct: Construct) -> Construct:
        """An evaluated construct to take the place of a symbolic one, if that is the outermost."""
        if scopes.symbolic_scope() is not None or not construct.symbolic:
            raise self
        text = f"{self._reason} So {construct} runs as with mode='evaluated', which is slower."
        warnings.warn_explicit(text, RuntimeWarning, *construct.location, registry=_warned)
        return construct.evaluated()


_warned: dict[Any, Any] = {}


class Knot(NamedTuple):
    """A hub of the body: a tie, or an inner region."""

    data: Any
    edges: tuple[bool, ...]
    # What it has saved, past the operands of its term: terms, or the complement of an extra.
    hidden: tuple[int, ...]


class Script(NamedTuple):
    """The `data` of a region's hub, which saves the operands, the extras and the final targets.

    *Extras* are the nodes from outside that only derivatives use.
    """

    region: g.Region
    edges: dict[int, tuple[bool, ...]]  # For each tracked term, the operands that count.
    knots: dict[int, tuple[Knot, int]]  # For each term that is a hub or a tie's result, with slot.
    active: frozenset[int]  # The tracked ones among its results, and then all of its local rows.
    writes: tuple[g.Access | None, ...]  # For each target that is tracked, how it is written.
    targets: tuple[tuple[DType, g.Shape], ...] = ()


def _hub_of(node: Node) -> Vertex | None:
    vertex = node.vertex
    if vertex is None or node.op is g.REGION:
        return vertex
    return vertex.sources[0] if vertex.op is g.RESULT and node.op is not g.RESULT else None


class Scribe:
    """Takes a `Script` down while a `Body` is closed, and tracks the region's results."""

    def __init__(self, construct: Construct, depth: int) -> None:
        self._construct, self._depth = construct, depth
        self._targets = list(construct.targets.values())
        self._columns = [c for local in construct.locals.values() for c in local.columns]
        self._edges: dict[int, tuple[bool, ...]] = {}
        self._knots: dict[int, tuple[Knot, int]] = {}
        self._extras: dict[Node, int] = {}
        self._scopes: list[Scope] = []
        self._results: list[Sequence[Node]] = []  # Of each block.
        self._state: Sequence[Node] = ()
        self._active: set[Vertex] = set()

    def add_block(
        self,
        scope: Scope,
        results: Sequence[Node],
        state: Sequence[Node],
        own: list[Node],
        first: int,
        convert: Callable[[Node], int],
    ) -> None:
        """The block's nodes are those of `own` from `first` on, and `convert` may add to them."""
        self._scopes.append(scope)
        self._results.append(results)
        self._state = state
        knots: dict[Vertex, Knot] = {}

        def reference(node: Node) -> int:
            if node.op is g.PARAMETER and node.data is self._construct and node not in state:
                node = node.operands[0]
            if scopes.depth_of(node) >= self._depth:
                return convert(node)
            return ~self._extras.setdefault(node, len(self._extras))

        while scope.vertices and tracking.is_on() and first < len(own):
            node, first = own[first], first + 1
            if node.vertex is None:
                continue
            if node.op is ops.CAST and node.vertex is node.operands[0].vertex:
                self._edges[convert(node)] = (True,)  # The vertex is borrowed.
                continue
            if (hub := _hub_of(node)) is None:
                self._edges[convert(node)] = _edges(node.vertex)
                continue
            if hub not in knots:
                hidden = hub.saved if hub.op is TIE else hub.saved[len(node.operands) :]
                knots[hub] = Knot(hub.data, _edges(hub), tuple(map(reference, hidden)))
            self._knots[convert(node)] = (knots[hub], node.vertex.data if hub.op is TIE else 0)

    def finish(self, region: Node, results: list[Node], versions: list[Node]) -> list[Node]:
        """`versions` has the node for each target. Returns those that are to be used."""
        if any(x.vertex for x in (*region.operands, *self._extras)):
            self._find_active()
            if any(x.vertex in self._active and x.vertex.data is REACHED for x in self._state):
                raise NeedsValues(
                    "a pass inside a loop reaches state that has derivatives from earlier turns "
                    "(detach it, if those are not wanted)"
                )
            versions = self._track(region, results, versions)
        for scope in self._scopes:
            tracking.release(scope.vertices)
        return versions

    def _find_active(self) -> None:
        """Those vertices that depend on one from outside."""
        carried = [*zip(self._results[0], self._state, strict=False)]
        carried += [(target.memory.operands[0], target.memory) for target in self._targets]
        carried += [(row, column.memory) for column in self._columns for row in column.first]
        feeds: defaultdict[Vertex, list[Vertex]] = defaultdict(list)
        for source, user in carried:
            if counted(source.vertex) and user.vertex:
                feeds[source.vertex].append(user.vertex)
        for vertex in chain(*[scope.vertices for scope in self._scopes]):
            for used in filter(None, vertex.sources):
                feeds[used].append(vertex)
                if tracking.is_memory(used) and vertex.op is not g.GATHER:
                    feeds[vertex].append(used)
        stack = [vertex for vertex in feeds if vertex.depth < self._depth]
        while stack:
            if (vertex := stack.pop()) not in self._active:
                self._active.add(vertex)
                stack += feeds.get(vertex, ())

    def _is_active(self, node: Node) -> bool:
        vertex = counted(node.vertex)
        return vertex is not None and (vertex.depth < self._depth or vertex in self._active)

    def _track(self, region: Node, results: list[Node], versions: list[Node]) -> list[Node]:
        outputs: list[Sequence[Node]] = [[x] for x in self._state]
        outputs = outputs or list(zip(*self._results, strict=True))
        outputs += [[column.memory] for column in self._columns for _ in range(column.size)]
        active = frozenset(n for n, x in enumerate(outputs) if any(map(self._is_active, x)))
        shown = active.intersection(range(len(results)))
        memories = [x for x in region.operands if x.op in (g.MEMORY, g.LOCAL)]
        if not shown and not any(map(self._is_active, [*memories, *self._memories()])):
            return versions
        writes = tuple(map(self._writing, self._targets))
        # The old contents only matter to an operation that compares or multiplies.
        saved = [*region.operands, *self._extras]
        sources = tuple([counted(node.vertex) for node in saved])
        olds = [x if _is_nonlinear(w) else None for x, w in zip(saved, writes, strict=False)]
        finals = [x if _needs_final(w) else None for x, w in zip(versions, writes, strict=True)]
        kinds = tuple([(x.dtype, x.shape) for x in versions])
        script = Script(region.data, self._edges, self._knots, active, writes, kinds)
        held = (*olds, *saved[len(olds) :], *finals)
        family = self._construct.family.flat
        family = next((source.family for source in sources if source), family)
        hub = tracking.make_vertex(g.REGION, region, family, sources, held, script)
        region.vertex = None if writes else hub  # For the region around it, if there is one.
        for slot in sorted(shown):
            attach(results[slot], hub, slot)
        # The hub may hold a final version, which must then not hold the hub.
        versions = [tracking.alias(x) if f else x for x, f in zip(versions, finals, strict=True)]
        for slot, write in enumerate(writes):
            if write is not None:
                attach(versions[slot], hub, ~slot)
        return versions

    def _memories(self) -> list[Node]:
        return [target.memory for target in self._targets]

    def _writing(self, target: scopes.Target) -> g.Access | None:
        if target.is_read:
            raise NeedsValues("a body reads what it scatters, or uses what an atomic found")
        if not self._is_active(target.memory):
            return None
        if len({access.combine for access in target.accesses}) > 1:
            raise NeedsValues("a body scatters to one array with several operations")
        return target.accesses[0]


def _is_nonlinear(write: g.Access | None) -> bool:
    return write is not None and write.combine not in (None, ops.ADD)


def _needs_final(write: g.Access | None) -> bool:
    return write is not None and write.combine is not ops.ADD


def _edges(vertex: Vertex) -> tuple[bool, ...]:
    return tuple([source is not None for source in vertex.sources])
