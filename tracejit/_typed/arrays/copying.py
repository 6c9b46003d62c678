"""What `copy.deepcopy` does to arrays, and to their derivatives.

The copy of an input is an input of its own, so training a copy of a model leaves the original
alone. The copy of a computed array depends on the copies of the inputs that the same call of
`deepcopy` meets, in any order, and otherwise on the inputs themselves. The argument of a function
that is being differentiated counts as computed, so there a copy is the identity.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase, Nested
from tracejit._ops.flat.scopes import births
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._typed.arrays.labels import label_node, node_label
from tracejit.ir import ops
from tracejit.ir.graph import Node

Memo = dict[Any, Any]
ARGUMENT = "argument"  # The `data` of a tape entry that a caller's derivative starts or ends at.


def as_argument(node: Node) -> Node:
    """Marks a new input as an argument that a function is differentiated by, and returns it."""
    node.entry.data = ARGUMENT
    return node


def _is_first(entry: TapeEntry) -> bool:
    """Whether a copy of a history starts here. It must not lead around an argument."""
    return entry.data is ARGUMENT or not any(entry.sources)


def _is_input(entry: TapeEntry) -> bool:
    is_bare = entry.op is ops.CAST and entry.data is None and not entry.is_cut
    return is_bare and not any(entry.sources)


class _Twins:
    """The copies of tracked nodes and their entries, for one call of `deepcopy`."""

    def __init__(self) -> None:
        self._nodes: dict[Node, Node] = {}
        self._entries: dict[TapeEntry, TapeEntry] = {}
        # Computed arrays share the originals' entries until an input is met, which saves copying
        # their whole history. These are their handles until then, and afterwards it is None.
        self._waiting: list[FlatBase] | None = []

    def add(self, array: FlatBase, can_wait: bool) -> None:
        entry = array._node.entry
        if self._waiting is not None and can_wait and not _is_input(entry):
            self._waiting.append(array)
            return
        arrays, self._waiting = [*(self._waiting or ()), array], None
        for each in arrays:
            if (original := each._node.entry) is not None:
                self._copy_history(original)
                each._node = self._node(each._node)
                each._node.entry.grad = None if original.grad is None else original.grad.__copy__()
        if _is_input(entry):
            self._entries[entry].sources = (None,)

    def _copy_history(self, last: TapeEntry) -> None:
        """The copy of a first entry depends on that entry, until `add` meets it as an input."""
        stack, found = [last], set()
        while stack:
            if (entry := stack.pop()) not in found and entry not in self._entries:
                found.add(entry)
                stack += () if _is_first(entry) else filter(None, entry.sources)
        for entry in sorted(found, key=lambda entry: entry.serial):
            self._entries[entry] = self._copy(entry)

    def _copy(self, entry: TapeEntry) -> TapeEntry:
        like: Any = entry  # It has a node's type and shape.
        if _is_first(entry):
            return tracking.make_entry(ops.CAST, like, entry.family, (entry,))
        sources = tuple([x and self._entries[x] for x in entry.sources])
        saved = tuple([x and self._node(x) for x in entry.saved])
        twin = tracking.make_entry(entry.op, like, entry.family, sources, saved, entry.data)
        twin.result, twin.is_cut = entry.result, entry.is_cut
        return twin

    def _node(self, node: Node) -> Node:
        if node.entry not in self._entries:
            return node
        if node not in self._nodes:
            twin = self._nodes[node] = tracking.alias(node)
            twin.entry = self._entries[node.entry]
            label_node(twin, node_label(node))
        return self._nodes[node]


def separate(array: FlatBase, memo: Memo, can_wait: bool = True) -> None:
    """Gives a new handle of an original's node the derivative of a deep copy.

    If it `can_wait`, the handle may be rebound later, so nothing must be computed from it yet. In
    a loop or a branch, where state is no input in one mode, a copy is the identity in both.
    """
    if array._node.entry is not None and scopes.thread.scope is None:
        if _Twins not in memo:
            memo[_Twins] = _Twins()
        memo[_Twins].add(array, can_wait)


def deep_copy(array: Any, memo: Memo) -> Any:
    """The `__deepcopy__` of typed arrays."""
    twin = memo[id(array)] = object.__new__(type(array))
    if isinstance(array, FlatBase):
        twin._node, twin._birth = array._node, births.stamp
        separate(twin, memo)
    elif isinstance(array, Nested):
        twin._items = deepcopy(array._items, memo)
    else:
        twin._array, twin._shape = deepcopy(array._array, memo), array._shape
    if attributes := getattr(array, "__dict__", None):
        vars(twin).update(deepcopy(attributes, memo))
    return twin
