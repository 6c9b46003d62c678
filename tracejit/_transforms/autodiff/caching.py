"""Runs the rules of a reverse pass once for each kind of tape. After that the pass is one node.

A tape's key has all that its rules can see, apart from values. When a key comes up for the second
time, the pass is run on a copy of the tape, with placeholders for the values. That gives a
`Function`, which is applied from then on.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from tracejit._ops.flat import reads, scopes, tracking
from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.custom_derivatives import MULTI_OUTPUT, CustomDerivative
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.factors import is_harmless
from tracejit._transforms.capture.taped import TapedFunction
from tracejit._transforms.control.tapes import RegionTape
from tracejit.compiler.terms import LARGE
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.function import INPUT, Function
from tracejit.ir.graph import LEAST_BROADCAST, Node, make_node
from tracejit.runtime.context import NOTHING, JitFlag, thread
from tracejit.runtime.lru import LruCache
from tracejit.runtime.settings import DEBUGGING, OBSERVING

Found = TypeVar("Found", bound=FlatBase | None)  # A cotangent, or None for one that is cleared.
# From entries and seeds.
Pass = Callable[[list[TapeEntry], list[FlatBase]], dict[TapeEntry, Found]]

_LEAST_ENTRIES = 8  # Fewer simple rules take less time than a key does.
_CAPACITY, _SURCHARGE = 1_000_000, 200  # In entries and steps.
_NEVER = int(JitFlag.FreezingScope) | DEBUGGING
_PLAIN = frozenset({int, str, DType, g.AffineMap, g.Rotation, g.Fold, g.Matrix})
_SPECIAL = frozenset({g.LITERAL, g.IOTA})  # Rules take shortcuts for these.

_head = attrgetter("op", "dtype", "shape", "family", "is_cut")
_sources, _saved, _entry = attrgetter("sources"), attrgetter("saved"), attrgetter("entry")
_layout = attrgetter("dtype", "shape")
_access = attrgetter(
    "operation", "location", "lanes", "combine", "mode", "aggregate", "wraps", "ordered", "narrow",
    "row", "guarded_row", "complaint", "slot", "outer", "deterministic",
)  # fmt: skip


class _Traced(NamedTuple):
    function: Function
    outputs: list[tuple[int, Any]]  # The number of an entry, and the class of its array or None.


class _Uncacheable(Exception):
    """A rule has Python in it, or decides by more than the key has."""


_passes: LruCache[_Traced] = LruCache(_CAPACITY)
_seen: LruCache[bool] = LruCache(_CAPACITY)  # By the hash of a key.


def cached(
    run: Pass[Found], options: Hashable, entries: list[TapeEntry], arrays: list[FlatBase]
) -> dict[TapeEntry, Found] | None:
    """What `run(entries, arrays)` gives with tracking off, or None if the caller has to run it.

    `run` must change nothing, and depend on nothing but its arguments and the `options`.
    """
    is_short = len(entries) < _LEAST_ENTRIES and not any(x.op in MULTI_OUTPUT for x in entries)
    if is_short or thread.flags & _NEVER or thread.isolations:
        return None
    if scopes.opened and thread.scope is not None:
        return None
    try:
        tape = _KeyedTape(entries, arrays)
    except _Uncacheable:
        return None
    key = (options, thread.flags & ~OBSERVING, *tape.key)
    with scopes.lock:
        if (traced := _passes.get(key)) is None:
            if not _seen.get(digest := hash(key)):
                _seen.add(digest, True, _SURCHARGE)
                return None
            if not tape.is_worth_tracing():
                return None
            traced = tape.trace(run)
            _passes.add(key, traced, _SURCHARGE + len(entries) + len(traced.function.steps))
    nodes = iter(traced.function.applied(tape.nodes, next(reads.timestamps)))
    return {tape.entries[n]: cls and wrap(cls, next(nodes)) for n, cls in traced.outputs}


class _KeyedTape:
    """A pass's entries and nodes, numbered, and their key. It is hot, so `map` does the loops."""

    def __init__(self, own: list[TapeEntry], arrays: list[FlatBase]) -> None:
        self._count, self._arrays = len(own), arrays
        sources, saved = list(map(_sources, own)), list(map(_saved, own))
        self._results = [None if x.result is None else x.result() or False for x in own]
        given = [None if x is None else x._node for x in arrays]
        used = [*chain.from_iterable(saved), *self._results, *given]
        node_numbers: dict[Any, int] = dict(zip(dict.fromkeys([None, False, *used]), count(-2)))
        self.nodes: list[Node] = list(node_numbers)[2:]
        # Entries from outside the pass come last.
        linked = [*chain.from_iterable(sources), *map(_entry, self.nodes)]
        numbers: dict[Any, int] = dict(zip(dict.fromkeys([None, *own, *linked]), count(-1)))
        self.entries: list[TapeEntry] = list(numbers)[1:]
        self._exact = {x.saved[1] for x in own if x.op is ops.POW and x.saved}
        self._exact.update(given)
        self.key = (
            tuple(map(_head, self.entries)),
            tuple(map(len, sources + saved)),
            tuple(map(numbers.__getitem__, linked)),
            tuple(map(node_numbers.__getitem__, used)),
            tuple(map(_layout, self.nodes)),
            tuple([(n, self._leaf(x)) for n, x in enumerate(self.nodes) if x.op in _SPECIAL]),
            tuple([(n, _data_key(x.data)) for n, x in enumerate(own) if x.data is not None]),
            tuple(map(type, arrays)),
        )

    def _leaf(self, node: Node) -> Hashable:
        """What rules may see of a literal or a range: a value only for seeds and exponents."""
        if node.op is g.LITERAL:
            return node.data if node in self._exact else is_harmless(node)
        return node.op

    def is_worth_tracing(self) -> bool:
        """Not for large arrays: rules look at how those are computed, and update in place."""
        given = [x._node for x in self._arrays if x is not None]
        if any(x.op not in g.SCALARS and x.shape[0] >= LEAST_BROADCAST for x in given):
            return False
        for entry in self.entries[: self._count]:
            is_broadcast = entry.op is g.VIEW and entry.data.extents and 0 in entry.data.strides
            if entry.shape[0] >= (LEAST_BROADCAST if is_broadcast else LARGE):
                return False
        return True

    def _stand_in(self, node: Node) -> Node:
        seen = self._leaf(node) if node.op in _SPECIAL else None
        if seen is g.IOTA or type(seen) is bytes:
            return make_node(node.op, node.dtype, node.shape, (), node.data)
        return make_node(INPUT, node.dtype, node.shape, (), seen is True)

    def trace(self, run: Pass[Found]) -> _Traced:
        """Runs the pass on a copy of the tape, with placeholders for the values."""
        nodes: dict[Any, Any] = {x: self._stand_in(x) for x in self.nodes}
        copies: dict[Any, Any] = {None: None}
        for entry in sorted(self.entries, key=attrgetter("serial")):
            copies[entry] = tracking.make_entry(entry.op, entry, entry.family)  # type: ignore[arg-type]
        own = self.entries[: self._count]
        for entry, result in zip(own, self._results, strict=True):
            copy = copies[entry]
            copy.sources = tuple(map(copies.__getitem__, entry.sources))
            copy.saved = tuple(map(nodes.get, entry.saved))
            copy.data, copy.is_cut = entry.data, entry.is_cut
            copy.result = None if result is None else weakref.ref(nodes.get(result) or Node())
        for node, stand_in in nodes.items():
            stand_in.entry = copies[node.entry]
        arrays = [None if x is None else wrap(type(x), nodes[x._node]) for x in self._arrays]
        with tracking.in_grad_mode(NOTHING):
            found = run([copies[x] for x in own], arrays)
        numbers = {copies[entry]: number for number, entry in enumerate(self.entries)}
        results = [x._node for x in found.values() if x is not None]
        outputs = [(numbers[entry], None if x is None else type(x)) for entry, x in found.items()]
        for copy in numbers:
            copy.grad = None  # Or the next evaluation would look at it.
        return _Traced(Function.between(list(nodes.values()), results), outputs)


def _data_key(data: Any) -> object:
    """The key of a tape entry's `data`. Raises `_Uncacheable` if it has none."""
    kind = type(data)
    if kind in _PLAIN:
        return data
    if kind is g.Access:
        return _access(data), tuple([(_access(x), shape) for x, shape in data.inner])
    if kind is CustomDerivative and data.rule.key is not None:
        return type(data.rule), data.rule.key, data.classes, data.shapes
    if kind is TapedFunction:
        return data.function
    if kind is RegionTape:
        multis = [(n, _data_key(x.data), *x[1:], slot) for n, (x, slot) in data.multis.items()]
        writes = [x and _access(x) for x in data.writes]
        parts = (data.edges.items(), multis, writes, data.targets)
        return data.region.control, _data_key(data.region.access), data.active, *map(tuple, parts)
    raise _Uncacheable
