"""What a region's derivative needs besides its terms, which say nothing of tracking.

The derivative replays those terms, and never calls the user's functions again. A region that cannot
be replayed raises `NeedsValues` before it is published, and is then run in evaluated mode.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.custom_derivatives import CUSTOM, attach
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._ops.flat.tracking import REACHED, TapeEntry, if_tracked
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Node
from tracejit.runtime.faults import ScopeError


class NeedsValues(ScopeError):
    """A derivative cannot be traced into one kernel, so the loop or branch must be evaluated."""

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


_warned: dict[str | tuple[str, type[Warning], int], int] = {}


class MultiOutput(NamedTuple):
    """A tape entry of the body with several results: a custom derivative, or an inner region."""

    data: Any
    edges: tuple[bool, ...]
    # What it has saved, past the operands of its term: terms, or the complement of an extra.
    hidden: tuple[int, ...]


class RegionTape(NamedTuple):
    """The `data` of a region's tape entry, which saves operands, extras and final targets.

    *Extras* are the nodes from outside that only derivatives use.
    """

    region: g.Region
    edges: dict[int, tuple[bool, ...]]  # For each tracked term, the operands that count.
    # For an inner region or a custom derivative's result, its multi-output entry and its slot.
    multis: dict[int, tuple[MultiOutput, int]]
    active: frozenset[int]  # The tracked ones among its results, and then all of its local rows.
    writes: tuple[g.Access | None, ...]  # For each target that is tracked, how it is written.
    targets: tuple[tuple[DType, g.Shape], ...]
    # The kinds of reverse pass for which a loop has proved to need checkpoints. Trying again in
    # each replay of the loops around it would take exponential time.
    unsummed: set[Hashable]

    @classmethod
    def untracked(cls, region: g.Region) -> RegionTape:
        return cls(region, {}, {}, frozenset(), (), (), set())


def _producer_of(node: Node) -> TapeEntry | None:
    entry = node.entry
    if entry is None or node.op is g.REGION:
        return entry
    return entry.sources[0] if entry.op is g.RESULT and node.op is not g.RESULT else None


class RegionTapeBuilder:
    """Notes a `RegionTape` while a `Body` is closed, and tracks the region's results."""

    def __init__(self, construct: Construct, depth: int) -> None:
        self._construct, self._depth = construct, depth
        self._targets = list(construct.targets.values())
        self._columns = [c for local in construct.locals.values() for c in local.columns]
        self._edges: dict[int, tuple[bool, ...]] = {}
        self._multis: dict[int, tuple[MultiOutput, int]] = {}
        self._extras: dict[Node, int] = {}
        self._scopes: list[Scope] = []
        self._results: list[Sequence[Node]] = []  # Of each block.
        self._state: Sequence[Node] = ()
        self._active: set[TapeEntry] = set()

    def add_block(
        self,
        scope: Scope,
        results: Sequence[Node],
        state: Sequence[Node],
        own: list[Node],
        first: int,
        convert: Callable[[Node], int],
    ) -> None:
        """Notes the edges of a block's nodes: `own[first:]`, and those that `convert` adds."""
        self._scopes.append(scope)
        self._results.append(results)
        self._state = state
        multis: dict[TapeEntry, MultiOutput] = {}

        def reference(node: Node) -> int:
            if node.op is g.PARAMETER and node.data is self._construct and node not in state:
                node = node.operands[0]
            if scopes.depth_of(node) >= self._depth:
                return convert(node)
            return ~self._extras.setdefault(node, len(self._extras))

        while scope.entries and tracking.is_on() and first < len(own):
            node, first = own[first], first + 1
            if node.entry is None:
                continue
            if node.op is ops.CAST and node.entry is node.operands[0].entry:
                self._edges[convert(node)] = (True,)  # The entry is borrowed.
                continue
            if (producer := _producer_of(node)) is None:
                self._edges[convert(node)] = _edges(node.entry)
                continue
            if producer not in multis:
                hidden = (
                    producer.saved
                    if producer.op is CUSTOM
                    else producer.saved[len(node.operands) :]
                )
                multis[producer] = MultiOutput(
                    producer.data, _edges(producer), tuple(map(reference, hidden))
                )
            self._multis[convert(node)] = (
                multis[producer],
                node.entry.data if producer.op is CUSTOM else 0,
            )

    def finish(self, region: Node, results: list[Node], versions: list[Node]) -> list[Node]:
        """Tracks the region's results. Returns the targets' `versions`, or aliases of them."""
        if any(x.entry for x in (*region.operands, *self._extras)):
            self._find_active()
            if any(x.entry in self._active and x.entry.data is REACHED for x in self._state):
                raise NeedsValues(
                    "a pass inside a loop reaches state with derivatives from earlier iterations "
                    "(detach it, if those are not wanted)"
                )
            versions = self._track(region, results, versions)
        for scope in self._scopes:
            tracking.release(scope.entries)
        return versions

    def _find_active(self) -> None:
        """Finds the body's entries that depend on a tracked value from outside."""
        carried = [*zip(self._results[0], self._state, strict=False)]
        carried += [(target.memory.operands[0], target.memory) for target in self._targets]
        carried += [(row, column.memory) for column in self._columns for row in column.first]
        feeds: defaultdict[TapeEntry, list[TapeEntry]] = defaultdict(list)
        for source, user in carried:
            if if_tracked(source.entry) and user.entry:
                feeds[source.entry].append(user.entry)
        for entry in chain(*[scope.entries for scope in self._scopes]):
            for used in filter(None, entry.sources):
                feeds[used].append(entry)
                if tracking.is_memory(used) and entry.op is not g.GATHER:
                    feeds[entry].append(used)
        stack = [entry for entry in feeds if entry.depth < self._depth]
        while stack:
            if (entry := stack.pop()) not in self._active:
                self._active.add(entry)
                stack += feeds.get(entry, ())

    def _is_active(self, node: Node) -> bool:
        entry = if_tracked(node.entry)
        return entry is not None and (entry.depth < self._depth or entry in self._active)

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
        sources = tuple([if_tracked(node.entry) for node in saved])
        olds = [x if _is_nonlinear(w) else None for x, w in zip(saved, writes, strict=False)]
        finals = [x if _needs_final(w) else None for x, w in zip(versions, writes, strict=True)]
        kinds = tuple([(x.dtype, x.shape) for x in versions])
        tape = RegionTape(region.data, self._edges, self._multis, active, writes, kinds, set())
        held = (*olds, *saved[len(olds) :], *finals)
        family = self._construct.family.flat
        family = next((source.family for source in sources if source), family)
        producer = tracking.make_entry(g.REGION, region, family, sources, held, tape)
        region.entry = None if writes else producer  # For the region around it, if there is one.
        for slot in sorted(shown):
            attach(results[slot], producer, slot)
        # If the region's entry holds a final version, an alias holds that entry, to avoid a cycle.
        versions = [tracking.alias(x) if f else x for x, f in zip(versions, finals, strict=True)]
        for slot, write in enumerate(writes):
            if write is not None:
                attach(versions[slot], producer, ~slot)
        return versions

    def _memories(self) -> list[Node]:
        return [target.memory for target in self._targets]

    def _writing(self, target: scopes.ScatterTarget) -> g.Access | None:
        """How a target is written, or None if it has no derivative."""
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


def _edges(entry: TapeEntry) -> tuple[bool, ...]:
    return tuple([source is not None for source in entry.sources])
