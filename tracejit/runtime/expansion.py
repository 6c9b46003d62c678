"""Plans for graphs that apply `Function`s. Those are only expanded when such a plan is made.

A copy of the graph, with each application inlined, is planned like any other. An evaluation then
gives that plan its own nodes and scalars, and new nodes for what is stored inside an application.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracejit.ir import graph as g
from tracejit.ir.function import APPLY, OUTPUT, instantiate, step_of
from tracejit.ir.graph import CheckedAccess, Node, make_node
from tracejit.runtime.plans import Observer, Plan
from tracejit.runtime.walk import Frame, Walk


class _CopyWalk(Walk):
    """A walk that is told which nodes have names, since reference counts of a copy cannot tell."""

    __slots__ = ("_held",)

    def __init__(self, roots: list[Node], gpu: bool, held: set[Node]) -> None:
        self._held = held
        super().__init__(roots, gpu)

    def _held_outside(self, structure: Sequence[object], positions: Sequence[int]) -> list[int]:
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
                copies[position] = node.data.function.inline(operands, node.data.access.timestamp)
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
    """The outputs of run-once functions that could be asked for later, and so must be stored."""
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
    """The plan of an expanded copy, for all graphs with the key and the shapes of the `walk`."""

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
