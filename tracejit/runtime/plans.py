"""Plans: the launches that evaluate one shape of graph, whatever its sizes, scalars and buffers.

A plan refers to nodes by their numbers in a `Walk`, and holds none of them.

Plans for graphs that apply `Function`s. Those are only expanded when such a plan is made.

A copy of the graph, with each application inlined, is planned like any other. An evaluation then
gives that plan its own nodes and scalars, and new nodes for what is stored inside an application.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracejit.compiler.steps import Step
from tracejit.compiler.terms import Graph
from tracejit.ir import graph as g
from tracejit.ir.function import APPLY, OUTPUT, instantiate, step_of
from tracejit.ir.graph import CheckedAccess, Node, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.device import Device
from tracejit.runtime.launches import Call, Launch
from tracejit.runtime.programs import Variants, build
from tracejit.runtime.sequences import WORTH_SEQUENCING, LaunchSequence, runs_of
from tracejit.runtime.settings import LOGGING, REPORTING, process, thread
from tracejit.runtime.walk import Frame, Walk

_RUNS_TO_SETTLE = 2  # By then, most scalars that ever change have done so.
_NODES_PER_LAUNCH = 40  # Searching so many for names takes the time that sequencing one saves.
_MOST_SEQUENCINGS = 8  # For one plan, each for other names.

Observer = Callable[[Launch | Call, Frame], None]


def scalar_slots(graph: Graph) -> dict[int, int]:
    """For each scalar term, its place in the walk's list of them."""
    scalars = (position for position, term in enumerate(graph.terms) if term.op in g.SCALARS)
    return {position: slot for slot, position in enumerate(scalars)}


class Plan:
    def __init__(
        self, device: Device, graph: Graph, steps: list[Step], variants: Callable[[Step], Variants]
    ) -> None:
        slots = scalar_slots(graph)
        self.launches: list[Launch | Call] = []
        for step in steps:
            if (term := graph.terms[output := step.members[-1]]).op is g.CALL:
                self.launches.append(Call(device, list(term.operands), output))
            else:
                self.launches.append(Launch(device, step, variants(step), graph, slots))
        self._sizes: list[int] = []
        self._device, self._threads, self._repeats, self._runs = device, 0, 0, 0
        self._scalars: list[bytes] = []  # Of the last run.
        self._operands = [term.operands for term in graph.terms] if len(steps) > 1 else []
        self._sequences: dict[tuple[int, ...], dict[int, tuple[range, LaunchSequence]]] = {}
        # A long plan lets go of each node as early as it can, so that temporaries do not pile up.
        last_use = {}
        for launch in self.launches:
            last_use.update(dict.fromkeys(launch.inputs + launch.outputs, launch))
        for position, launch in last_use.items():
            launch.finished.append(position)
        self._inline = [p for p in range(len(graph.terms)) if p not in last_use]

    def run(self, frame: Frame, observe: Observer | None = None) -> None:
        launches = self.launches
        if frame.sizes != self._sizes or process.threads != self._threads:
            for launch in launches:
                launch.stale = True
            self._sizes, self._threads, self._repeats = frame.sizes, process.threads, 0
            self._sequences.clear()
        if len(launches) == 1 and observe is None:
            return launches[0].run(frame, frame.nodes)
        if self._runs < _RUNS_TO_SETTLE:
            self._build(frame)
        sequences = self._sequences_for(frame) if observe is None else {}
        nodes: list[Any] = frame.nodes
        for position in self._inline:
            nodes[position] = None
        done = 0
        for place, launch in enumerate(launches):
            if place in sequences:
                members, sequence = sequences[place]
                if sequence.run(frame.scalars, nodes):
                    done = members.stop
                else:
                    self._repeats = 0
                    self._sequences.clear()
            if place >= done:
                launch.run(frame, nodes)
                if observe is not None:
                    observe(launch, frame)
            for position in launch.finished:
                nodes[position] = None
        self._repeats += 1
        self._scalars = frame.scalars
        return None

    def _build(self, frame: Frame) -> None:
        """Compiles at once all the kernels that this run lacks."""
        uses: dict[Variants, list[dict[int, bytes]]] = {}
        for launch in self.launches:
            if type(launch) is Launch:
                uses.setdefault(launch.variants, []).append(launch.scalars(frame))
        if wanted := {x: found for x, found in uses.items() if not all(map(x.serves, found))}:
            build(self._device, wanted)
        self._runs += 1

    def _sequences_for(self, frame: Frame) -> dict[int, tuple[range, LaunchSequence]]:
        """By the place of the first member."""
        is_watched = thread.flags & REPORTING or process.log_level >= LOGGING
        if min(self._repeats, len(self.launches)) < WORTH_SEQUENCING or is_watched:
            return {}
        if frame.search_length > _NODES_PER_LAUNCH * len(self.launches):
            return {}
        if (found := self._sequences.get(visible := frame.visible())) is None:
            if len(self._sequences) >= _MOST_SEQUENCINGS:
                return {}
            found = self._sequences[visible] = dict(self._sequence(visible))
        return found

    def _sequence(self, visible: tuple[int, ...]) -> Iterator[tuple[int, Any]]:
        launches: list[Any] = self.launches
        stored = {position for launch in launches for position in launch.outputs}
        stack, exposed = list(visible), set(visible)
        while stack:  # What is not stored will be computed again from its operands.
            if (position := stack.pop()) not in stored:
                stack += (fresh := set(self._operands[position]) - exposed)
                exposed |= fresh
        last = {position: place for place, x in enumerate(launches) for position in x.inputs}
        for members in runs_of(launches):
            own = launches[members.start : members.stop]
            made = [position for launch in own for position in launch.outputs]
            kept = {x for x in made if x in exposed or last.get(x, 0) >= members.stop}
            yield members.start, (members, LaunchSequence(own, [self._scalars] * len(own), kept))


class _CopyWalk(Walk):
    """It is told which nodes have names."""

    __slots__ = ("_held",)

    def __init__(self, roots: list[Node], gpu: bool, held: set[Node]) -> None:
        self._held = held
        super().__init__(roots, gpu)

    def _held_outside(
        self, structure: Sequence[Op | int | None], positions: Sequence[int]
    ) -> list[int]:
        return [position for position in positions if self.nodes[position] in self._held]


def expanded(walk: Walk) -> tuple[Walk, dict[Node, int]]:
    """The walk of a copy with no applications, and the position of each node's original."""
    copies = _copies(walk)
    origins = {x: position for position, x in enumerate(copies) if type(x) is Node}
    for position in walk.again:  # An old stamp says so.
        if walk.nodes[position].op is not APPLY and not _comes_once(walk.nodes[position]):
            copies[position].stamp = 1
    # An application that an error has cut short starts again from its operands.
    applications = [x for x in walk.nodes if x.op is APPLY]
    operands = {copies[x.stamp - walk.base] for node in applications for x in node.operands}
    targets = {x.operands[0] for x in _all_nodes(copies) if x.op in g.EFFECTS}
    named = {copies[p] for p in walk.named if type(copies[p]) is Node} | (targets & operands)
    roots = [copies[position] for position in (*range(walk.root_count), *_exposed_outputs(walk))]
    return _CopyWalk(roots, walk.gpu, named), origins


def _copies(walk: Walk) -> list[Any]:
    """For each position a new node, or for an application, one for each of its slots."""
    copies: list[Any] = [None] * len(walk.nodes)
    for first in walk.nodes:
        stack = [first]
        while stack:
            node = stack[-1]
            operands = [copies[x.stamp - walk.base] for x in node.operands]
            if None in operands:
                stack += [x for x in node.operands if copies[x.stamp - walk.base] is None]
            elif copies[position := stack.pop().stamp - walk.base] is not None:
                continue
            elif node.op is APPLY:
                copies[position] = node.data.function.inline(operands, node.data.access.moment)
            elif node.op is OUTPUT:
                copies[position] = operands[0][node.data]
            else:
                copies[position] = instantiate(step_of(node, ()), tuple(operands))
    return copies


def _all_nodes(copies: list[Any]) -> list[Node]:
    return [node for x in copies for node in (x if type(x) is list else [x])]


def _comes_once(node: Node) -> bool:
    """Whether it is an application that runs once, or an output of one."""
    node = node.operands[0] if node.op is OUTPUT else node
    return node.op is APPLY and node.data.function.runs_once


def _exposed_outputs(walk: Walk) -> list[int]:
    """Those that come once, and that something could ask for later. They have to be stored."""
    stack = [position for position in (*walk.named, *walk.joined) if position >= walk.root_count]
    seen, found = set(stack), []
    while stack:
        node = walk.nodes[position := stack.pop()]
        if _comes_once(node):
            found += [position] * (node.op is OUTPUT)
        else:
            operands = {x.stamp - walk.base for x in node.operands}
            stack += (fresh := {x for x in operands if x >= walk.root_count} - seen)
            seen |= fresh
    return sorted(found)


class _Accesses(dict[int, CheckedAccess]):
    """Those inside applications, and by way of the `origins`, those of the present walk."""

    def __init__(self, inner: dict[int, CheckedAccess], origins: dict[int, int], walk: Walk):
        self._inner, self._origins, self._outer = inner, origins, walk.sites

    def __missing__(self, position: int) -> CheckedAccess:
        return self._inner.get(position) or self._outer[self._origins[position]]


class _ExpandedFrame(Frame):
    __slots__ = ("named",)

    named: tuple[int, ...]

    def visible(self) -> tuple[int, ...]:
        return self.named


class ExpandedPlan:
    """It serves graphs with the key and the shapes of the `walk`. Views may have moved."""

    def __init__(self, walk: Walk, copy: Walk, origins: dict[Node, int], plan: Plan) -> None:
        self._plan, self._sizes = plan, copy.sizes
        self._origins = {p: origins[x] for p, x in enumerate(copy.nodes) if x in origins}
        self._count = len(copy.nodes)
        self._shared, self._temporaries, self._constants = [], [], []
        for position in {p for x in plan.launches for p in (*x.inputs, *x.outputs)}:
            node = copy.nodes[position]
            if (origin := self._origins.get(position)) is not None:
                self._shared.append((position, origin))
            elif node.op is g.BUFFER:
                self._constants.append((position, node))
            else:
                self._temporaries.append((position, node.dtype, node.shape))
        own = {p for p, origin in self._origins.items() if walk.nodes[origin].op is not OUTPUT}
        calls = [p for p, node in enumerate(copy.nodes) if node.op is g.CALL and p not in own]
        self._routines = {position: copy.nodes[position].data for position in calls}
        visible = {*walk.visible(), *_exposed_outputs(walk)}
        for node in [walk.nodes[p] for p in visible if walk.nodes[p].op is APPLY]:
            visible.update(
                () if _comes_once(node) else [x.stamp - walk.base for x in node.operands]
            )
        if any(
            copy.nodes[x].op is g.BUFFER for step in plan.launches for x in step.donors.values()
        ):
            # What an application would start again from must not need an array that is given up.
            applications = [node for node in walk.nodes if node.op is APPLY]
            visible.update(x.stamp - walk.base for node in applications for x in node.operands)
        self._visible = tuple([p for p, origin in self._origins.items() if origin in visible])
        self._sites = {p: site for p, site in copy.sites.items() if p not in own}
        slots = {p: n for n, p in enumerate(_scalar_positions(walk))}
        self._given_sizes = [
            pair
            for position in own & copy.attributes.keys()
            if copy.nodes[position].op in (g.VIEW, g.ROLL)
            for pair in zip(
                copy.attributes[position][1],
                walk.attributes[self._origins[position]][1],
                strict=True,
            )
        ]
        self._scalars = copy.scalars
        self._given_scalars = [
            (slot, slots[self._origins[position]])
            for slot, position in enumerate(_scalar_positions(copy))
            if position in self._origins
        ]

    def run(self, walk: Walk, observe: Observer | None = None) -> None:
        nodes: list[Any] = [None] * self._count
        for position, origin in self._shared:
            nodes[position] = walk.nodes[origin]
        for position, node in self._constants:
            nodes[position] = node
        for position, dtype, shape in self._temporaries:
            nodes[position] = make_node(g.UNDEFINED, dtype, shape)
        scalars = self._scalars[:]
        for slot, given in self._given_scalars:
            scalars[slot] = walk.scalars[given]
        sizes = self._sizes[:] if self._given_sizes else self._sizes
        for slot, given in self._given_sizes:
            sizes[slot] = walk.sizes[given]
        sites = _Accesses(self._sites, self._origins, walk)
        frame = _ExpandedFrame(nodes, scalars, sizes, sites, self._routines)
        frame.named = self._visible
        walk.nodes.clear()
        self._plan.run(frame, observe)


def _scalar_positions(walk: Walk) -> list[int]:
    return [position for position, node in enumerate(walk.nodes) if node.op in g.SCALARS]
