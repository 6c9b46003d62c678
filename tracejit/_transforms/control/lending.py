"""Hands a symbolic loop's state to its body.

The body gets copies, so other threads may go on reading the originals. If it also reaches one of
those through a closure, that means the first value if the state is rebound, and the present one if
it is changed in place. In the second case it is traced again, with the original itself.

What the body turns out to change outside its state is *captured*: the next tracing has it as state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.scopes import Scope
from tracejit._ops.flat.tracking import track_state
from tracejit._ops.flat.trees import leaves
from tracejit._transforms.control.effects import Effects, seen_in
from tracejit._transforms.control.state import Tree
from tracejit._transforms.control.watching import Watch
from tracejit._transforms.reflection.facets import Place
from tracejit.ir.graph import MEMORY, Node


class Captures:
    """The arrays and the places that go through a loop after its own state, each with its name."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[Any, str]] = {}
        self.places: dict[Place, str] = {}

    def add(self, effects: Effects) -> None:
        # An array in such a place goes round with it, unless it proves to have another name too.
        held = {id(x) for place in effects.places for x in leaves(seen_in(place))}
        self.arrays |= {key: x for key, x in effects.arrays.items() if key not in held}
        self.places |= effects.places

    def within_reach(self, watch: Watch) -> Captures:
        """Those that still apply when the same loop is met again."""
        found = Captures()
        found.arrays = {key: x for key, x in self.arrays.items() if watch.reaches(x[0])}
        found.places = {x: name for x, name in self.places.items() if watch.covers(x)}
        return found

    def names(self) -> list[str]:
        return [name for _, name in self.arrays.values()] + list(self.places.values())

    def values(self) -> list[Any]:
        values = [array for array, _ in self.arrays.values()]
        return values + list(map(seen_in, self.places))

    def assign(self, values: Sequence[Any]) -> None:
        for place, value in zip(self.places, values[len(self.arrays) :], strict=True):
            place.set(value)

    @contextmanager
    def holding(self, values: Sequence[Any]) -> Iterator[None]:
        before = {place: place.get() for place in self.places}
        try:
            self.assign(values)
            yield
        finally:
            for place, value in before.items():
                place.set(value)


class Lender:
    def __init__(self, scope: Scope, shared: dict[int, bool]) -> None:
        """`shared` has the identities of the flat arrays that are not to be copied.

        False marks one that is only shared as part of a container, which is changed in place.
        """
        self._scope, self._shared = scope, shared
        self._copied: set[int] = set()
        self._repeated: set[int] = set()  # Those that are in the state twice.
        self._bound: set[int] = set()
        self._containers: dict[int, Tree] = {}  # Those copied, by their own and their copies' ids.

    def lend(self, tree: Tree, is_shared: bool = False) -> Any:
        if tree.node is not None:
            is_shared |= self._shared.get(id(tree.value), False)
            return self._lend_array(tree.value, tree.node, is_shared)
        if tree.keys is None:
            return tree.value
        if self._shared and tree.is_mutable:
            is_shared |= any(id(leaf.value) in self._shared for leaf in tree.leaves())
        children = [self.lend(child, is_shared) for child in tree.children]
        if all(x is child.value for x, child in zip(children, tree.children, strict=True)):
            return tree.value
        copy = tree.holding(children)
        for container in (tree.value, copy):
            self._containers[id(getattr(container, "_items", container))] = tree
        return copy

    def _lend_array(self, array: Any, node: Node, is_shared: bool) -> Any:
        key = id(array)
        if node.op is MEMORY or (is_shared and key in self._bound):
            return array
        parameter = self._scope.parameter(node)
        track_state(parameter, array._family, self._scope.construct.tracks_state)
        if is_shared:
            self._scope.changed[key] = (array, node)
            array._node = parameter
            self._bound.add(key)
            self._scope.originals[key] = (array, array)
            return array
        (self._repeated if key in self._copied else self._copied).add(key)
        copy = wrap(type(array), parameter)
        self._scope.originals[id(copy)] = (copy, array)
        return copy

    def finds_conflicts(
        self, before: Tree, given: Tree, left: Tree, watch: Watch, effects: Effects
    ) -> bool:
        """Whether more has to be shared. `left` is what has become of the `given` objects."""
        shared, known = self._shared, dict(self._shared)
        shared |= dict.fromkeys(effects.arrays.keys() & self._copied, True)
        for place in effects.places:
            if (tree := self._containers.get(id(place.holder))) is not None:
                for leaf in tree.leaves():
                    shared.setdefault(id(leaf.value), False)
        for old, lent, now in _aligned(before, given, left):
            key = id(old.value)
            is_changed = now.node is not lent.node and getattr(now.node, "op", None) is not MEMORY
            is_twice = key in self._repeated or (key in self._bound and key in self._copied)
            if is_changed and (is_twice or watch.reaches(old.value)):
                is_in_place = (
                    now.value is lent.value
                    or id(lent.value) in self._scope.changed.keys() - self._bound
                )
                shared[key] = shared.get(key, False) or is_in_place
        return shared != known


def _aligned(first: Tree, *others: Tree) -> list[tuple[Tree, ...]]:
    """Each flat array of the first tree, with whatever the others have in its place."""
    if first.node is not None:
        return [(first, *others)]
    missing = Tree(None)
    return [
        found
        for number, child in enumerate(first.children)
        for found in _aligned(
            child, *[x.children[number] if x.keys == first.keys else missing for x in others]
        )
    ]
