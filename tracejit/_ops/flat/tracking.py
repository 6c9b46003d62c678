"""What tracing keeps for derivatives. The rules and the passes are in `_transforms.autodiff`.

A tracked node has a `TapeEntry`, which outlives the node's evaluation, until a pass cuts its edges
or the last handle dies. Invariants:

- A tape entry holds the nodes that its rule needs, and its own node only weakly, so there is no
  cycle.
- A tape entry is newer than its sources, so `serial` is a topological order.
- Only floats of the `.ad` modules are tracked. A node's entry is never replaced: see `alias`.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, call
from typing import TYPE_CHECKING, Any

from tracejit._ops.flat import scopes
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Node, Shape, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.context import EVERYTHING, NOTHING, GradMode, thread

if TYPE_CHECKING:
    from tracejit._ops.flat.base import FlatBase
    from tracejit._ops.flat.families import Family

# Their derivative is zero wherever they have one, so their results are not tracked.
PIECEWISE_CONSTANT = frozenset({ops.FLOOR, ops.CEIL, ops.TRUNC, ops.ROUND, ops.BITCAST})
_LINEAR = frozenset({ops.ADD, ops.SUB, ops.NEG, ops.CAST, g.VIEW, g.ROLL, g.INTERLEAVE})
_PRODUCTS = frozenset({ops.MUL, ops.SCALE, ops.FMA, ops.MULADD, ops.MULSUB})
_ARITHMETIC = frozenset({ops.ADD, ops.SUB, ops.MUL})
_SPARING = _LINEAR | {g.REDUCE, g.SCAN, ops.SELECT, g.GATHER, g.SCATTER}  # See `_needed`.
_LEAST_TAPE = 1024
_entry_of = attrgetter("entry")
REACHED = "reached"  # The `data` of a parameter's entry, once a pass inside the body has met it.
OUTSIDE = "outside"  # That of a frozen function's argument, if the real one has sources.


class TapeEntry:
    """An operation, as derivatives see it.

    One with several results is a *multi-output* entry: a `REGION`, a `MATVEC`, a composite or
    a custom derivative. Each result is then a `RESULT`.
    """

    __slots__ = (
        "__weakref__", "data", "depth", "dtype", "family", "grad", "is_cut", "lost", "op",
        "result", "saved", "serial", "shape", "sources",
    )  # fmt: skip

    op: Op
    dtype: DType
    shape: Shape
    data: Any
    family: Family  # Of flat arrays.
    sources: tuple[TapeEntry | None, ...]  # For each operand.
    saved: tuple[Any, ...]  # The first operands, with None for those that the rule does not need.
    result: g.Reference | None
    serial: int
    depth: int  # As `scopes.depth_of` gives it.
    grad: Any  # A flat array of its size or of size 1, or None for zeros.
    is_cut: bool  # A pass has removed some of its edges.
    lost: list[weakref.ref[TapeEntry]]  # The inputs of the passes that did. Otherwise it is unset.

    @property
    def cls(self) -> type[FlatBase]:
        return self.family[self.dtype]


serials = itertools.count()


@contextmanager
def in_grad_mode(grad_mode: GradMode) -> Iterator[None]:
    before, thread.grad_mode = thread.grad_mode, grad_mode
    try:
        yield
    finally:
        thread.grad_mode = before


def is_on() -> bool:
    """Whether anything can be tracked in this thread's grad mode."""
    return thread.grad_mode is not NOTHING


def origin(entry: TapeEntry) -> TapeEntry:
    """The entry that stands for `entry`: for a loop's state, that of its first value."""
    while entry.op is g.PARAMETER and entry.sources and entry.sources[0] is not None:
        entry = entry.sources[0]
    return entry


def if_tracked(entry: TapeEntry | None) -> TapeEntry | None:
    """The entry if it counts as tracked in this thread's grad mode, and otherwise None."""
    grad_mode = thread.grad_mode
    if entry is None or grad_mode is EVERYTHING:
        return entry
    if grad_mode is NOTHING:
        return None
    is_exception = origin(entry).serial in grad_mode.exceptions
    return entry if is_exception != grad_mode.by_default or is_memory(entry) else None


def is_memory(entry: TapeEntry) -> bool:
    return entry.op is g.MEMORY or entry.op is g.LOCAL


class _Tape:
    """Weak references to all live entries, oldest first. Forward passes search it for users."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[TapeEntry]] = []
        self.room = _LEAST_TAPE
        self._lock = threading.Lock()

    def trim(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                count = len(self.references)  # Other threads may append meanwhile.
                self.references[:count] = [x for x in self.references[:count] if x() is not None]
                self.room = 2 * len(self.references) + _LEAST_TAPE
            finally:
                self._lock.release()

    def since(self, first: TapeEntry) -> list[TapeEntry]:
        """The live entries that are newer than `first`."""
        references = self.references[:]  # Other threads may trim it meanwhile.
        later = references[references.index(weakref.ref(first)) + 1 :]
        return list(filter(None, map(call, later)))


tape = _Tape()


def make_entry(
    op: Op,
    like: Node,
    family: Family,
    sources: tuple[TapeEntry | None, ...] = (),
    saved: tuple[Node | None, ...] = (),
    data: object = None,
) -> TapeEntry:
    """Appends an entry to the tape, with the type, the shape and the scope depth of `like`."""
    entry = TapeEntry()
    entry.op = op
    entry.dtype = like.dtype
    entry.shape = like.shape
    entry.family = family
    entry.sources = sources
    entry.saved = saved
    entry.data = data
    entry.result = entry.grad = None
    entry.is_cut = False
    entry.serial = serial = next(serials)
    entry.depth = 0
    if scopes.opened and (scope := thread.scope) is not None and scope.depth:
        entry.depth = depth = scopes.depth_of(like)
        while scope.parent is not None and scope.depth > depth:
            scope = scope.parent
        if depth and not is_memory(entry):
            scope.entries.append(entry)
    grad_mode = thread.grad_mode
    if grad_mode is not EVERYTHING and grad_mode is not NOTHING and not grad_mode.by_default:
        grad_mode.exceptions.add(serial)
    references = tape.references
    references.append(weakref.ref(entry))
    if len(references) > tape.room:
        tape.trim()
    return entry


def track_pair(node: Node) -> None:
    """`track`, for arithmetic on two floats of which one is tracked. A hot path."""
    op, (a, b) = node.op, node.operands
    if scopes.opened or thread.grad_mode is not EVERYTHING or op not in _ARITHMETIC:
        return track(node)
    x, y = a.entry, b.entry
    saved = (y and a, x and b) if op is ops.MUL else ()
    node.entry = make_entry(op, node, (x or y).family, (x, y), saved)
    return None


def track(node: Node, edges: Sequence[bool] | None = None) -> None:
    """Gives a new node a tape entry, if an operand is tracked. `edges` may rule operands out."""
    grad_mode, op, operands = thread.grad_mode, node.op, node.operands
    if grad_mode is NOTHING or not node.dtype.is_float or op in PIECEWISE_CONSTANT:
        return
    sources = (operands[0].entry,) if len(operands) == 1 else (*map(_entry_of, operands),)
    if grad_mode is not EVERYTHING:
        sources = tuple(map(if_tracked, sources))
    if edges is not None:
        sources = tuple([x if edge else None for x, edge in zip(sources, edges, strict=True)])
    for source in sources:
        if source is not None:
            break
    else:
        return
    if scopes.opened and (op.reference is not None or op is g.MATVEC):
        _join_arm(node, sources)
    if op in _PRODUCTS:
        needed = (sources[1] and operands[0], sources[0] and operands[1])
        node.entry = make_entry(op, node, source.family, sources, needed)
    elif op in _SPARING and (spared := _needed(node)) is not None:
        node.entry = make_entry(op, node, source.family, sources, spared, node.data)
    else:  # In a tuple of its own, or the reference counts would not show that they are held.
        node.entry = make_entry(op, node, source.family, sources, (*operands,), node.data)
        node.entry.result = weakref.ref(node)


def _join_arm(node: Node, sources: Sequence[TapeEntry | None]) -> None:
    """Puts what an arm computes from its arguments in that arm, so its derivative is masked too."""
    scope = thread.scope
    while scope is not None and scope.depth > scopes.depth_of(node):
        if node.shape in (g.SINGLE, scope.mask.shape) and not scope.arguments.isdisjoint(sources):
            node.stamp = -1 - scope.depth
        scope = scope.parent


def _needed(node: Node) -> tuple[Node | None, ...] | None:
    """The operands that a node's derivative needs, or None for all of them and the result.

    Saving few matters, since a saved node cannot be freed or updated in place.
    """
    op, operands = node.op, node.operands
    if op in _LINEAR or (op in (g.REDUCE, g.SCAN) and node.data.op is ops.ADD):
        return ()
    if op is ops.SELECT:
        return (operands[0],)
    if op is g.SCATTER and node.data.outer:
        return (None, *operands[1:])
    if op is g.GATHER or (op is g.SCATTER and node.data.combine in (None, ops.ADD)):
        return (None, operands[1], operands[2])
    return None


def alias(node: Node) -> Node:
    """A new, untracked node with the same value."""
    with scopes.lock:  # Another thread may be evaluating it.
        op, data = node.op, node.data
        if op is g.BUFFER:
            data.shared = True  # Neither may now be updated in place.
        if op is g.BUFFER or op in g.SCALARS:
            return make_node(op, node.dtype, node.shape, (), data)
    return make_node(ops.CAST, node.dtype, node.shape, (node,), node.dtype)


def lane_alias(node: Node, scope: scopes.Scope) -> Node:
    """An `alias` that belongs to a symbolic body, whatever its value depends on."""
    new = make_node(ops.CAST, node.dtype, node.shape, (node,), node.dtype)
    scopes.depth_of(node)  # Nothing looks behind a node that has its stamp.
    new.stamp = -1 - scope.depth
    return new


def detached(node: Node) -> Node:
    return node if node.entry is None else alias(node)


def copied(node: Node, family: Family) -> Node:
    """The node for a copy of a tracked node in `family`: itself, unless the copy is untracked."""
    return node if family.differentiable and if_tracked(node.entry) else alias(node)


def fresh(node: Node, family: Family) -> Node:
    """An alias with a tape entry of its own, whose source is the node's entry if that counts."""
    scope, new = scopes.symbolic_scope(), alias(node)
    if scope is not None and node.shape in (g.SINGLE, scope.mask.shape):
        new = lane_alias(node, scope)
    new.entry = make_entry(ops.CAST, new, family, (if_tracked(node.entry),))
    return new


def track_state(parameter: Node, family: Family, always: bool) -> None:
    """Tracks a loop's parameter if its first value is, or `always`, for later iterations."""
    source = parameter.operands[0].entry
    if source is not None or (always and parameter.dtype.is_float and family.differentiable):
        parameter.entry = make_entry(g.PARAMETER, parameter, family, (source,))


def track_memory(memory: Node, family: Family) -> None:
    """Tracks a `MEMORY` or a `LOCAL`, and tells enclosing loops, which may have read it already."""
    if memory.entry is None:
        memory.entry = make_entry(memory.op, memory, family)
        scope = thread.scope
        for outer in scope.outwards() if scope else ():
            if outer.depth >= memory.entry.depth:
                outer.construct.found_tracked = True


class Iteration:
    """The `data` of the entries that end an evaluated loop's iteration. Passes evaluate there."""


def end_iteration(state: Sequence[Node]) -> None:
    iteration = Iteration()
    for node in state:
        if node.entry is not None:
            node.entry.data = iteration


def release(entries: list[TapeEntry]) -> None:
    """Drops the edges and saved nodes of the entries of a symbolic body that has ended."""
    for entry in entries:
        entry.sources = entry.saved = ()
    entries.clear()
