"""The one pass over a pending graph that every evaluation makes. It is a hot path.

Nodes are numbered breadth first, which needs no stack. The key lists each node's operation, then
its operands: None for one seen for the first time, else its number. Sizes and scalars go into
lists of their own, so they do not change the key.

A node's `stamp` is its number plus a base that rises from walk to walk, so nothing needs clearing,
and an old stamp shows that a node has been computed before. Negative stamps are for
`flat.scopes`. Callers hold the evaluation lock.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from math import prod
from sys import getrefcount
from typing import Any

from tracejit.compiler import choice
from tracejit.compiler.terms import HUGE, LARGE, LONG_GRAPH, SMALL, Graph, Term
from tracejit.ir import graph as g
from tracejit.ir.dtypes import DType
from tracejit.ir.function import APPLY, INPUT, OUTPUT
from tracejit.ir.graph import BUFFER, IOTA, SINGLE, CheckedAccess, Node, Shape, make_node
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.lines import line_of, noted
from tracejit.runtime.lru import LruCache
from tracejit.runtime.settings import process

_NOTHING: tuple[int, ...] = ()
_NO_ROUTINES: dict[int, g.Routine] = {}
_FEW = 3
_WIDE = 2**22  # Lanes of a loop.
_repeated: LruCache[bool] = LruCache(4096)  # By the hash of its body.
_next_base = 1


def _reference_counts(nodes: list[Node]) -> list[int]:
    return list(map(getrefcount, nodes))


_UNREFERENCED = _reference_counts([Node()])[0]


@functools.lru_cache(1024)
def _run(start: int, stop: int) -> tuple[int, ...]:
    return tuple(range(start, stop))


def _unreadable(node: Node) -> ScopeError:
    """The error for a node of a symbolic body. It keeps its stamp, since the body may go on."""
    while node.op not in g.SYMBOLS:
        if not node.operands:  # It was made part of the body by its stamp alone.
            return ScopeError(
                "This needs the values of an array that belongs to a symbolic loop or branch. Use "
                "tracejit.print() to see them, or pass mode='evaluated'."
            )
        node = min(node.operands, key=lambda operand: operand.stamp)
    return node.data.unreadable()


class Frame:
    """What the launches of a plan need of one evaluation."""

    __slots__ = ("nodes", "routines", "scalars", "sites", "sizes")

    def __init__(
        self,
        nodes: list[Node],
        scalars: list[bytes],
        sizes: list[int],
        sites: dict[int, CheckedAccess],
        routines: dict[int, g.Routine],
    ) -> None:
        self.nodes, self.scalars, self.sizes = nodes, scalars, sizes
        self.sites, self.routines = sites, routines  # The second is for nodes that lack theirs.

    def visible(self) -> tuple[int, ...]:
        """The nodes that something outside the graph may ask for afterwards."""
        raise NotImplementedError

    @property
    def search_length(self) -> int:
        """How many nodes `visible` has to go through."""
        return 0


class Walk(Frame):
    """The nodes that some roots depend on, numbered, with the key of their plan.

    A node is *named* if something outside the graph refers to it. Then it may be needed again, so
    it is worth storing, and must not be updated in place.
    """

    __slots__ = (
        "_structure_length", "accesses", "again", "applies", "attributes", "base", "failed",
        "fetched", "gpu", "is_abstract", "joined", "key", "named", "needs_names", "offered",
        "root_count", "shapes",
    )  # fmt: skip

    def __init__(self, roots: list[Node], gpu: bool = False) -> None:
        """May empty `roots`, so that the list does not count as a name for them."""
        global _next_base
        self.base = _next_base
        self.gpu = gpu
        self.nodes: list[Node] = []
        self.scalars: list[bytes] = []
        self.sizes = [1]
        self.shapes: dict[Shape, int] = {SINGLE: 0}  # Where each shape's size is in `sizes`.
        self.attributes: dict[int, tuple[object, tuple[int, ...]]] = {}  # With further sizes.
        self.sites: dict[int, CheckedAccess] = {}  # The gathers and effects.
        self.again: list[int] = []  # Nodes that an earlier evaluation has computed inline.
        self.accesses = self.fetched = self.offered = self.named = _NOTHING
        self.joined: list[int] = []  # Nodes that were added before any user had met them.
        self.routines = _NO_ROUTINES
        self.failed = self.needs_names = self.applies = self.is_abstract = False
        structure: list[object] = []
        details: list[object] = []
        try:
            self._visit(roots, structure, details)
        except ScopeError:
            self.forget()
            raise
        finally:
            _next_base += len(self.nodes) + 1  # One more, in case of an interruption.
        self._structure_length = len(structure)
        if self.needs_names or self.again:
            roots.clear()
            self._find_names(structure)
            is_small = max(self.sizes) < LARGE
            magnitudes = None if is_small else (self._at_least(LARGE), self._at_least(HUGE))
            details.append((self.named, tuple(self.again), self._program_order(), magnitudes))
        if len(self.nodes) >= LONG_GRAPH:
            details.append(self._small())
        if noted and any(lines := tuple(map(line_of, self.nodes))):
            details.append(lines)
        structure += details
        self.key = tuple(structure)

    def _visit(self, roots: list[Node], structure: list[object], details: list[object]) -> None:
        fresh = base = self.base
        nodes = self.nodes
        for node in roots:
            if node.stamp < base:
                if node.stamp < -1:
                    raise _unreadable(node)
                node.stamp = fresh
                fresh += 1
                nodes.append(node)
        self.root_count = count = fresh - base
        details.append(count)
        for node in nodes:
            structure.append(node.op)
            if node.operands:
                for operand in node.operands:
                    stamp = operand.stamp
                    if stamp:
                        if stamp >= base:
                            structure.append(stamp - base)
                            continue
                        if stamp < -1:
                            raise _unreadable(operand)
                        if stamp > 0 and operand.operands:
                            self.again.append(fresh - base)
                    operand.stamp = fresh
                    fresh += 1
                    nodes.append(operand)
                    structure.append(None)
                if node.data is None:
                    continue
                if type(node.data) is not DType:
                    self._describe(node, details)
                    fresh = base + len(nodes)
            elif node.op is BUFFER:
                if node.data.failure is not None:
                    self.failed = True
            elif node.op is INPUT:
                self.is_abstract = True
            elif node.op is not IOTA:
                self.scalars.append(node.data)
            details.append(node.dtype)
            shape = node.shape
            details.append(0 if shape is SINGLE else self.shapes.get(shape) or self._size(shape))

    def _size(self, shape: Shape) -> int:
        if shape not in self.shapes:
            count = prod(shape)
            self.shapes[shape] = 0 if count == 1 else len(self.sizes)
            self.sizes.append(count)
            if count >= LARGE:
                self.needs_names = True
        return self.shapes[shape]

    def _describe(self, node: Node, details: list[object]) -> None:
        """Adds a node's attributes to the key, and its further sizes to `sizes`."""
        op, data = node.op, node.data
        attribute: object
        further: tuple[int, ...] = ()
        if op is g.GATHER:
            attribute = choice.gather_attributes(node)
            self.sites[node.stamp - self.base] = (data, node.operands[0].shape)
        elif op is g.VIEW:
            attribute, first = choice.view_attributes(node), len(self.sizes)
            self.sizes.append(data.offset)
            self.sizes += data.strides
            further = _run(first, len(self.sizes))
            for extent in data.extents:
                further += (self._size((extent,)),)
        elif op is g.ROLL:
            attribute, first = choice.roll_attributes(node), len(self.sizes)
            self.sizes += data.extents + data.shifts
            further = _run(first, len(self.sizes))
        elif op in g.EFFECTS:
            attribute = choice.scatter_attributes(
                node, self.gpu, process.threads, process.expand_threshold
            )
            if op is not g.UPDATED:
                self.sites[node.stamp - self.base] = (data, node.shape)
            further, self.needs_names = (self._size(data.lanes),), True
            if fetched := data.fetched and data.fetched():
                self.fetched += (self._join(fetched),)
            details.append(self.fetched[-1] if fetched else None)
        elif op is g.RESULT or op is OUTPUT or op is g.MATVEC:
            attribute = data
        elif op is APPLY:
            attribute, self.applies, self.needs_names = data.function, True, True
            self.sites[node.stamp - self.base] = (data.access, node.shape)
            outputs = [reference() for reference in data.outputs]
            details.append(tuple([self._join(x) for x in outputs if x is not None and x.operands]))
        elif op is g.MATMUL:
            attribute, first = choice.product_attributes(node), len(self.sizes)
            self.sizes += data
            further = _run(first, len(self.sizes))
        elif op is g.CALL:
            attribute = data.name
        elif op is g.REGION:
            attribute = data.control
            self.sites[node.stamp - self.base] = (data.access, node.shape)
            details.append(self._join_results(node))
        else:
            attribute = choice.fold_attributes(node, self.gpu)
            further = () if data.block is None else (self._size((data.block,)),)
            if data.width:
                lanes = node.operands[0].shape[0] // data.block * data.width
                further += (self._size((data.width,)), self._size((lanes,)))
        described = self.attributes[node.stamp - self.base] = (attribute, further)
        details.append(described)

    def _join(self, node: Node) -> int:
        """Adds a node that no root depends on. An effect runs once, so all it fetches is kept."""
        if node.stamp < self.base:
            node.stamp = self.base + len(self.nodes)
            self.joined.append(len(self.nodes))
            self.nodes.append(node)
        return node.stamp - self.base

    def _join_results(self, node: Node) -> tuple[int, ...]:
        """A loop with no effects only offers its results: those with names are stored.

        A wide one does not, until a loop like it has had to run a second time.
        """
        region: g.Region = node.data
        if not region.updates and prod(node.shape) >= _WIDE and not self._has_repeated(node):
            return ()
        found = [reference() for reference in region.results]
        for target, (reference, access) in zip(node.operands, region.updates, strict=False):
            operands = (target, node)
            found.append(
                reference() or make_node(g.UPDATED, target.dtype, target.shape, operands, access)
            )
        positions = tuple([self._join(x) for x in found if x is not None and x.operands])
        if region.updates:
            self.fetched += positions
        elif positions:
            self.offered += positions
            self.needs_names = True
        return positions

    def _has_repeated(self, region: Node) -> bool:
        if prod(region.shape) >= HUGE:
            return False
        digest = hash(region.data.control)
        if region.stamp - self.base in self.again:
            _repeated.add(digest, True, 1)
        return bool(_repeated.get(digest))

    def _held_outside(self, structure: Sequence[Any], positions: Sequence[int]) -> list[int]:
        """Those of the nodes that something outside this graph refers to."""
        counts, joined = _reference_counts(self.nodes), self.joined and set(self.joined)
        if len(positions) <= _FEW:
            repeats = {position: structure.count(position) for position in positions}
        else:
            repeats = Counter(filter(int.__instancecheck__, structure))
        first, once, get = self.root_count, _UNREFERENCED + 1, repeats.get
        return [
            position
            for position in positions
            if (counts[position] > once or position < first or position in joined)
            and counts[position] - _UNREFERENCED
            > get(position, 0) + (position >= first and position not in joined)
        ]

    def _find_names(self, structure: list[object]) -> None:
        """Finds the named nodes, by reference counts. That only decides about copies and stores.

        An array that is updated in place is marked as lost, so a wrong guess of "unnamed" would
        raise, and never give a wrong value.
        """
        nodes = self.nodes
        targets = [
            nodes[position].operands[0].stamp - self.base
            for position in self.attributes
            if nodes[position].op in g.EFFECTS
        ]
        every = self.again or self.offered or self.applies
        named = self._held_outside(structure, range(len(nodes)) if every else targets)
        self.named = (*named, *[p for p in targets if self._is_frozen(nodes[p])])

    @property
    def search_length(self) -> int:
        return 0 if self.again or self.offered or self.applies else len(self.nodes)

    def visible(self) -> tuple[int, ...]:
        named = self.named
        if self.search_length:
            structure = self.key[: self._structure_length]
            named = tuple(self._held_outside(structure, range(self.root_count, len(self.nodes))))
        return (*range(self.root_count), *self.fetched, *named)

    def hoarded_bytes(self) -> int:
        """The size of the buffers that only this graph keeps alive."""
        buffers = [p for p in range(len(self.nodes)) if self.nodes[p].op is BUFFER]
        unnamed = set(buffers) - set(
            self._held_outside(self.key[: self._structure_length], buffers)
        )
        return sum(prod(self.nodes[p].shape) * self.nodes[p].dtype.size for p in unnamed)

    @staticmethod
    def _is_frozen(node: Node) -> bool:
        if not process.in_place:
            return True
        return node.op is BUFFER and (node.data.shared or node.data.failure is not None)

    def _program_order(self) -> tuple[int, ...]:
        if self.needs_names:
            sites = self.sites
            self.accesses = tuple(sorted(sites, key=lambda position: sites[position][0].timestamp))
        return self.accesses

    def _at_least(self, size: int) -> frozenset[int]:
        return frozenset([place for place in self.shapes.values() if self.sizes[place] >= size])

    def _small(self) -> frozenset[int]:
        places = self.shapes.values() if len(self.nodes) >= LONG_GRAPH else ()
        return frozenset([place for place in places if self.sizes[place] <= SMALL])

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
            terms.append(Term(node.op, node.dtype, operands, size == 0, attribute, line_of(node)))
            sizes.append((size, *further))
        named, again = frozenset(self.named), frozenset(self.again)
        roots = [*range(self.root_count), *self.fetched, *sorted(named.intersection(self.offered))]
        magnitudes = self._at_least(LARGE), self._at_least(HUGE), self._small()
        return Graph(terms, sizes, roots, self.accesses, named, again, *magnitudes)
