"""Copies of arrays that get other derivatives than the original: `deepcopy` and `replace_grad`.

The deep copy of an input is an input of its own, so training a copy of a model leaves the original
alone. The copy of a computed array depends on the copies of the inputs that the same call of
`deepcopy` meets, in any order, and otherwise on the inputs themselves. The argument of a function
that is being differentiated counts as computed, so there a copy is the identity. Start at
`deep_copy`.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.elementwise import promote
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.gradients import at_full_size, detached, map_stored
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.trees import PyTree, map_pairs
from tracejit._typed.arrays.labels import label_node, node_label
from tracejit.ir import ops
from tracejit.ir.graph import SINGLE, Node
from tracejit.runtime.context import thread

Memo = dict[Any, Any]  # That of `deepcopy`, in which a `_TapeCopy` is kept as well.
ARGUMENT = "argument"  # The `data` of a tape entry that a caller's derivative starts or ends at.


def as_argument(node: Node) -> Node:
    """Marks a new input as an argument that a function is differentiated by, and returns it."""
    node.entry.data = ARGUMENT
    return node


def _starts_history(entry: TapeEntry) -> bool:
    """Whether copying the tape stops at this entry: it has no sources, or is an argument."""
    return entry.data is ARGUMENT or not any(entry.sources)


def _is_input(entry: TapeEntry) -> bool:
    """Whether the entry is one that `enable_grad` made, and so depends on nothing."""
    is_bare = entry.op is ops.CAST and entry.data is None and not entry.is_cut
    return is_bare and not any(entry.sources)


class _TapeCopy:
    """The copies of tracked nodes and their entries, for one call of `deepcopy`."""

    def __init__(self) -> None:
        self._nodes: dict[Node, Node] = {}
        self._entries: dict[TapeEntry, TapeEntry] = {}
        # Computed arrays share the originals' entries until an input is met, which saves copying
        # their whole history. These are their handles until then, and afterwards it is None.
        self._waiting: list[FlatBase] | None = []

    def add(self, array: FlatBase, can_wait: bool) -> None:
        """Rebinds a tracked array to the copy of its node. With `can_wait`, that may be later."""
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
        """Copies `last` and the entries that it depends on.

        The copy of an entry that starts the history depends on the original, until `add` meets that
        as an input.
        """
        stack, found = [last], set()
        while stack:
            if (entry := stack.pop()) not in found and entry not in self._entries:
                found.add(entry)
                stack += () if _starts_history(entry) else filter(None, entry.sources)
        for entry in sorted(found, key=lambda entry: entry.serial):
            self._entries[entry] = self._copy(entry)

    def _copy(self, entry: TapeEntry) -> TapeEntry:
        like: Any = entry  # It has a node's type and shape.
        if _starts_history(entry):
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
    """Gives `array`, a new handle of the original's node, the derivative of a deep copy.

    With `can_wait`, the handle may be rebound later, so nothing must be computed from it yet. In a
    loop or a branch the copy stays the identity: symbolic loop state is never an input, and the
    evaluated mode must agree with that.
    """
    if array._node.entry is not None and thread.scope is None:
        if _TapeCopy not in memo:
            memo[_TapeCopy] = _TapeCopy()
        memo[_TapeCopy].add(array, can_wait)


def deep_copy(array: Any, memo: Memo) -> Any:
    """The `__deepcopy__` of typed arrays."""
    twin = memo[id(array)] = object.__new__(type(array))
    if isinstance(array, FlatBase):
        twin._node, twin._birth = array._node, thread.birth
        separate(twin, memo)
    elif isinstance(array, Nested):
        twin._items = deepcopy(array._items, memo)
    else:
        twin._array, twin._shape = deepcopy(array._array, memo), array._shape
    if attributes := getattr(array, "__dict__", None):
        vars(twin).update(deepcopy(attributes, memo))
    return twin


class _Identity(Rule):
    """Passes derivatives through unchanged."""

    key = ()

    def forward(self, saved: list[FlatBase], tangents: list[Any]) -> list[Any]:
        return tangents

    def backward(
        self, saved: list[FlatBase], cotangents: list[Any], wanted: list[bool]
    ) -> list[Any]:
        return cotangents


def _replace_flat(value: FlatBase, other: FlatBase) -> FlatBase:
    if SINGLE not in (value.shape, other.shape) and value.shape != other.shape:
        raise SizeError(
            f"replace_grad(): the sizes {len(value)} and {len(other)} do not match. Sizes must be "
            "equal, or 1 to broadcast."
        )
    value, other = at_full_size(value, other.shape), at_full_size(other, value.shape)
    if scopes.opened and any(scopes.depth_of(x._node) for x in (value, other)):
        return with_rule([value], [other], _Identity())[0]
    node = tracking.alias(value._node)
    node.entry = tracking.if_tracked(other._node.entry)
    return wrap(type(value), node)


def _replace(value: object, other: object) -> object:
    """`replace_grad` for one pair of matching arrays, or of plain values."""
    if not isinstance(value, ArrayBase | Shaped) and not isinstance(other, ArrayBase | Shaped):
        return value
    if not all(isinstance(x, (ArrayBase, Shaped, *NUMBERS)) for x in (value, other)):
        raise OperandError(
            f"replace_grad(): got {an_instance(value)} and {an_instance(other)}. Pass two arrays, "
            "or two structures of one layout."
        )
    if not all(isinstance(x, (ArrayBase, *NUMBERS)) for x in (value, other)):
        return map_stored(detached, value) + (other - map_stored(detached, other))
    value, other = promote("replace_grad", value, other)
    if isinstance(value, FlatBase):
        return _replace_flat(value, other)
    if isinstance(value, Nested):
        if not value._family.is_traced:
            return value
        plain = value._plain()
        return value._of(plain._each("replace_grad", _replace_flat, [plain, other._plain()])._items)
    return value._each("replace_grad", _replace_flat, [value, other])


def replace_grad(a: PyTree, b: PyTree, /) -> Any:
    """The values of `a`, with the derivatives of `b`."""
    return map_pairs("replace_grad", _replace, a, b)
