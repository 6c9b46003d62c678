"""The one pass over a pending graph that every evaluation makes. It is a hot path.

Nodes are numbered breadth first, which needs no stack. The key lists each node's operation, then
its operands: None for one seen for the first time, else its number. Sizes and scalars go into
lists of their own, so they do not change the key.

A node's `stamp` is its number plus a base that rises from walk to walk, so nothing needs clearing,
and an old stamp shows that a node has been computed before. Callers hold the evaluation lock.
"""

from __future__ import annotations

from collections import Counter
from math import prod
from sys import getrefcount
from typing import Any

from tracejit.compiler import choice
from tracejit.compiler.terms import LARGE, Graph, Term
from tracejit.ir import graph as g
from tracejit.ir.graph import BUFFER, SCALARS, SINGLE, Node, Shape
from tracejit.runtime.settings import process

_NOTHING: tuple[int, ...] = ()
_next_base = 1


def _reference_counts(nodes: list[Node]) -> list[int]:
    return list(map(getrefcount, nodes))


_UNREFERENCED = _reference_counts([Node()])[0]


class Walk:
    __slots__ = (
        "accesses", "again", "attributes", "base", "details", "failed", "fetched", "key", "named",
        "nodes", "root_count", "scalars", "shapes", "sizes", "structure", "writes",
    )  # fmt: skip

    def __init__(self, roots: list[Node]) -> None:
        """Takes `roots` over, and empties it: a node that nothing else holds has no name."""
        global _next_base
        self.base = _next_base
        self.nodes: list[Node] = []
        self.structure: list[Any] = []
        self.details: list[Any] = []
        self.scalars: list[bytes] = []
        self.sizes = [1]
        self.shapes: dict[Shape, int] = {SINGLE: 0}  # Where each shape's size is in `sizes`.
        self.attributes: dict[int, tuple[Any, tuple[int, ...]]] = {}  # With further sizes.
        self.again: list[int] = []
        self.accesses = self.fetched = self.failed = self.named = _NOTHING
        self.writes = False
        try:
            self._visit(roots)
        finally:
            _next_base += len(self.nodes) + 1
        roots.clear()
        self.key = (self.root_count, *self.structure, *self.details)
        if self.writes or self.again or max(self.sizes) >= LARGE:
            self.find_names()
            self.key += ((self.named, tuple(self.again), self._program_order(), self._large()),)

    def _visit(self, roots: list[Node]) -> None:
        base, nodes, details, shapes = self.base, self.nodes, self.details, self.shapes
        structure = self.structure
        for node in roots:
            if node.stamp < base:
                node.stamp = base + len(nodes)
                nodes.append(node)
        self.root_count = len(nodes)
        for node in nodes:
            op = node.op
            structure.append(op)
            for operand in node.operands:
                stamp = operand.stamp
                if stamp >= base:
                    structure.append(stamp - base)
                    continue
                if stamp and operand.operands:
                    self.again.append(len(nodes))
                operand.stamp = base + len(nodes)
                nodes.append(operand)
                structure.append(None)
            data = node.data
            if data is not None:
                details.append(node.dtype)
                shape = shapes.get(node.shape)
                details.append(self._size(node.shape) if shape is None else shape)
                if op is BUFFER:
                    if data.failure is not None:
                        self.failed += (node.stamp - base,)
                elif op in SCALARS:
                    self.scalars.append(data)
                elif op.reference is None and node.operands:
                    self._describe(node)

    def _size(self, shape: Shape) -> int:
        if shape not in self.shapes:
            count = prod(shape)
            self.shapes[shape] = 0 if count == 1 else len(self.sizes)
            self.sizes.append(count)
        return self.shapes[shape]

    def _describe(self, node: Node) -> None:
        op, data = node.op, node.data
        attribute: Any
        further: tuple[int, ...] = ()
        if op is g.VIEW:
            attribute, further = data.strides == (1,), (len(self.sizes), len(self.sizes) + 1)
            self.sizes += (data.offset, *data.strides)
        elif op is g.GATHER:
            attribute = choice.reading(node)
        elif op in g.EFFECTS:
            attribute = choice.writing(node, process.threads, process.expand_threshold)
            further, self.writes = (self._size(data.lanes),), True
            self._add_fetched(data.fetched and data.fetched())
        else:
            attribute = choice.folding(node)
            further = () if data.block is None else (self._size((data.block,)),)
        described = self.attributes[node.stamp - self.base] = (attribute, further)
        self.details.append(described)

    def _add_fetched(self, node: Node | None) -> None:
        """An effect runs once, so what it fetches is stored then, if anything can still see it."""
        position = None
        if node is not None:
            if node.stamp < self.base:
                node.stamp = self.base + len(self.nodes)
                self.nodes.append(node)
            position = node.stamp - self.base
            self.fetched += (position,)
        self.details.append(position)

    def find_names(self) -> None:
        """Finds the nodes that something outside this graph refers to.

        A wrong guess of "named" costs a copy or a store. An array that is updated in place is
        marked as lost, so a wrong guess of "unnamed" would raise, and never give a wrong value.
        """
        nodes, repeats = self.nodes, Counter(self.structure)
        counts = _reference_counts(nodes)
        targets = {
            nodes[position].operands[0].stamp - self.base
            for position in self.attributes
            if nodes[position].op in g.EFFECTS
        }
        self.named = tuple(
            position
            for position in (range(len(nodes)) if self.again else sorted(targets))
            if counts[position] - _UNREFERENCED > repeats[position] + (position >= self.root_count)
            or (position in targets and self._is_frozen(nodes[position]))
        )

    @staticmethod
    def _is_frozen(node: Node) -> bool:
        # A fetched node may have joined the walk with no user, which the count above assumes.
        if not process.in_place or node.op is g.FETCHED:
            return True
        return node.op is BUFFER and (node.data.shared or node.data.failure is not None)

    def _program_order(self) -> tuple[int, ...]:
        if self.writes:
            data = {position: self.nodes[position].data for position in self.attributes}
            moments = {p: d.moment for p, d in data.items() if isinstance(d, g.Access)}
            self.accesses = tuple(sorted(moments, key=moments.__getitem__))
        return self.accesses

    def _large(self) -> frozenset[int]:
        return frozenset(place for place in self.shapes.values() if self.sizes[place] >= LARGE)

    def forget(self) -> None:
        """For a walk that computes nothing: its nodes do not count as computed."""
        again = set(self.again)
        for position, node in enumerate(self.nodes):
            if position not in again:
                node.stamp = 0

    def graph(self) -> Graph:
        terms, sizes, base = [], [], self.base
        for position, node in enumerate(self.nodes):
            attribute, further = self.attributes.get(position, (None, ()))
            size = self.shapes[node.shape]
            operands = tuple([operand.stamp - base for operand in node.operands])
            terms.append(Term(node.op, node.dtype, operands, size == 0, attribute))
            sizes.append((size, *further))
        roots = [*range(self.root_count), *self.fetched]
        named, again = frozenset(self.named), frozenset(self.again)
        return Graph(terms, sizes, roots, self.accesses, named, again, self._large())
