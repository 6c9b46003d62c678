"""The pytrees that go through loops and branches, and how the results of bodies are merged.

A body may mutate its arguments, so a `Tree` records a pytree's structure and nodes at one moment.
`Merger` then matches a loop's state before and after its body, or the results of a branch's arms.
What a body does to an object that it was given reaches the caller's object, as in plain Python.
Nothing of the caller's changes until `Merger.commit`, so a mismatch leaves everything as it was.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeGuard

from tracejit._ops.flat.base import (
    ArrayBase,
    FlatBase,
    Shaped,
    an_instance,
    describe,
    rebind,
    require_device,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.scopes import Construct, is_taken, lock
from tracejit._ops.flat.trees import PyTree, children_of, rebuilt, set_child
from tracejit._transforms.reflection.accessors import MISSING
from tracejit._typed.tensors.core import make
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import LITERAL, SINGLE, Node, make_node

_DEEPEST = 50
_COMPARED = (*NUMBERS, str, bytes, complex, range)
Unset = MISSING  # A value that is not assigned yet. Merged with an array, it counts as zeros.
Path = tuple[Any, ...]  # The name of a pytree, and then the keys down to one of its parts.


class Opaque:
    """A pytree that masks its own updates, so that loops and branches treat it as a leaf."""

    __slots__ = ()
    _follows_masks = True  # So `tracejit._transforms.reflection` need not watch it.


class Tree(NamedTuple):
    """A PyTree as it was at one moment."""

    value: Any
    node: Node | None = None  # Of a flat array.
    keys: tuple[Hashable, ...] | None = None  # Of a container.
    children: tuple[Tree, ...] = ()
    shape: Any = None  # Of a tensor, which holds a flat array.

    def leaves(self) -> Iterator[Any]:
        """The subtrees that are flat arrays, in order."""
        if self.node is not None:
            yield self
        for child in self.children:
            yield from child.leaves()

    @property
    def is_mutable(self) -> bool:
        return not isinstance(self.value, tuple)

    def holding(self, children: Sequence[Any]) -> Any:
        """A new container like this one, with the given children."""
        if self.shape is not None:
            return make(children[0], self.shape)
        if isinstance(self.value, dict | list):  # It may have other keys by now.
            result = rebuilt(self.value, [child for _, child in children_of(self.value) or ()])
            self._replace(value=result).fill(children)
            return result
        return rebuilt(self.value, children)

    def fill(self, children: Sequence[PyTree]) -> None:
        """Puts the given children into the original container."""
        container = self.value
        if self.shape is not None:
            container._array, container._shape = children[0], self.shape
        elif isinstance(container, list):
            container[:] = children
        elif self.is_mutable:
            if isinstance(container, dict) and tuple(container) != self.keys:
                container.clear()
            for key, child in zip(self.keys or (), children, strict=True):
                set_child(container, key, child)

    def restore(self) -> None:
        """Gives each container the children that it had."""
        if self.keys is not None:
            self.fill([child.value for child in self.children])
            for child in self.children:
                child.restore()

    def zeros(self) -> PyTree:
        """A value of this structure, whose arrays are zero."""
        if self.node is not None:
            return wrap(type(self.value), zero_like(self.node))
        if self.shape is not None:
            node = self.children[0].node
            assert node is not None
            return self.holding([wrap(type(self.children[0].value), zero_like(node, node.shape))])
        return self.value if self.keys is None else self.holding([x.zeros() for x in self.children])


def zero_like(node: Node, shape: tuple[int, ...] = SINGLE) -> Node:
    return make_node(LITERAL, node.dtype, shape, (), bytes(node.dtype.size))


def is_traced(value: object) -> TypeGuard[ArrayBase]:
    """Whether `value` is a typed array with lanes, and so not one of `tracejit.scalar`."""
    return isinstance(value, ArrayBase) and value._family.is_traced


def record_tree(value: object, depth: int = 0) -> Tree:
    """Records the present structure and nodes of a pytree."""
    if isinstance(value, FlatBase | Shaped) and not is_traced(value):
        return Tree(value)
    if isinstance(value, FlatBase):
        with lock:  # Another thread's body may be scattering to it, and is soon over.
            return Tree(value, value._node.operands[0] if is_taken(value) else value._node)
    if isinstance(value, Shaped):
        return Tree(value, None, ("array",), (record_tree(value._stored()),), value.shape)
    if isinstance(value, Opaque) or (found := children_of(value)) is None:
        return Tree(value)
    if depth > _DEEPEST:
        raise OperandError(
            f"This {describe(value)} holds itself, or is nested over {_DEEPEST} deep, so it cannot "
            "go through a loop or a branch. Pass the arrays that are in it."
        )
    children = tuple([record_tree(child, depth + 1) for _, child in found])
    return Tree(value, None, tuple([key for key, _ in found]), children)


class Slot(NamedTuple):
    """An array of the merged result, which gets its node in `Merger.commit`."""

    array: FlatBase
    is_callers: bool  # It is the caller's own array, to be updated in place.
    nodes: list[Node]  # What each arm gives, or a loop's state before and after its body.
    path: Path


def _kind(value: object) -> str:
    """Describes a value's type, or a plain value itself, for an error message."""
    if isinstance(value, ArrayBase):
        return f"a {type(value).__module__}.{describe(value)}"
    return repr(value) if isinstance(value, _COMPARED) or value is None else f"{an_instance(value)}"


def _fits(number: object, tree: Tree) -> bool:
    """Whether `number` is a Python number that converts without loss to the array in `tree`."""
    is_array = isinstance(tree.value, ArrayBase) and any(tree.leaves())
    if not is_array or not isinstance(number, NUMBERS):
        return False
    dtype = tree.value._dtype
    is_lossy = isinstance(number, float) and not dtype.is_float
    return not is_lossy and (dtype is not BOOL or isinstance(number, bool))


class Merger:
    """Builds the result of a loop or a branch, with a `Slot` for each array that may differ.

    `labels` has the user's names for the items of each pytree, for error messages.
    """

    def __init__(
        self, construct: Construct, strict: bool, labels: Mapping[str, Sequence[str | None]]
    ) -> None:
        self.construct, self._family, self._strict = construct, construct.family, strict
        self._labels = labels
        self.slots: list[Slot] = []
        self._fills: list[tuple[Tree, list[PyTree]]] = []
        self._tensors: list[tuple[Any, Sequence[Tree]]] = []  # Each with its sources.
        self._met: set[int] = set()
        self.has_widened = False
        # The arrays that a body has changed in place. If any other has changed, a scatter or
        # another thread did that, and it needs no merging.
        self.changed: set[int] = set()

    def commit(self, nodes: Sequence[Node]) -> None:
        """Gives each slot its node, and updates the caller's containers."""
        for slot, node in zip(self.slots, nodes, strict=True):
            if slot.is_callers:
                rebind(slot.array, node)
            else:
                slot.array._node = node
        for tree, children in self._fills:
            tree.fill(children)
        for tensor, trees in self._tensors:
            # One of a single element may have been broadcast, to another or to the condition.
            size = len(tensor._array)
            shapes = sorted((x.shape for x in trees if x.shape is not None), key=len, reverse=True)
            fitting = (x for x in (*shapes, self.construct.shape) if prod(x) == size)
            tensor._shape = next(fitting, (size,))

    def _container(self, trees: Sequence[Tree], is_same: bool, children: list[PyTree]) -> PyTree:
        """A container like the first of `trees`: that very object, if it `is_same` in all."""
        model = trees[0]
        if is_same and model.is_mutable:
            self._fills.append((model, children))
            result = model.value
        else:
            result = model.holding(children)
        if model.shape is not None:
            self._tensors.append((result, trees))
        return result

    def name(self, path: Path) -> str:
        """The user's name for a part of a pytree, in quotes."""
        text, *keys = path
        labels = self._labels.get(text, ())
        if keys and isinstance(keys[0], int) and keys[0] < len(labels) and labels[keys[0]]:
            text = labels[keys.pop(0)]
        return repr(text + "".join(f".{k}" if isinstance(k, str) else f"[{k!r}]" for k in keys))

    def _mismatch(self, path: Path, first: str, second: str, way_out: str) -> OperandError:
        construct = self.construct
        places = (
            ("before the body", "after it") if construct.is_loop else ("in one arm", "in another")
        )
        return OperandError(
            f"{construct.operation}(): in {construct}, {self.name(path)} is {first} {places[0]} "
            f"and {second} {places[1]}. {way_out}"
        )

    def _alike(self, model: Tree, other: Tree, path: Path) -> Tree:
        """`other`, converted and reordered to match `model`. Raises if they cannot match."""
        a, b = model.value, other.value
        if _fits(b, model):
            other = record_tree(b := convert(self.construct.operation, type(a), b))
        if type(a) is not type(b) and (self._strict or any(model.leaves()) or any(other.leaves())):
            way_out = "Its type must stay the same: make it an array of that type from the start."
            raise self._mismatch(path, _kind(a), _kind(b), way_out)
        if model.shape != other.shape and 1 not in (prod(x.shape or ()) for x in (model, other)):
            first, second = (f"of shape {tree.shape}" for tree in (model, other))
            raise self._mismatch(path, first, second, "Its shape must stay the same.")
        if model.keys != other.keys and type(a) is type(b):
            if model.keys and other.keys and set(model.keys) == set(other.keys):
                children = dict(zip(other.keys, other.children, strict=True))
                ordered = tuple([children[key] for key in model.keys])
                return other._replace(keys=model.keys, children=ordered)
            first, second = (
                f"{_kind(a)} with the entries {list(x.keys or ())}" for x in (model, other)
            )
            raise self._mismatch(path, first, second, "Its structure must stay the same.")
        return other

    def _require_same(self, a: object, b: object, path: Path) -> None:
        if a is b or not self._strict or (isinstance(a, _COMPARED) and a == b):
            return
        if isinstance(a, NUMBERS):
            way_out = "A Python number cannot differ from lane to lane: make it an array."
        else:
            way_out = "Only arrays can differ from lane to lane: give its class a DRJIT_STRUCT."
        second = _kind(b) if isinstance(b, _COMPARED) else "a different one"
        raise self._mismatch(path, _kind(a), second, f"{way_out} Or pass strict=False.")

    def _slot(self, array: FlatBase, is_callers: bool, nodes: list[Node], path: Path) -> FlatBase:
        require_device(self.construct.operation, self._family, array)
        sizes = sorted({node.shape[0] for node in nodes} - {1})
        if len(sizes) > 1:
            first, second = (f"of size {size}" for size in sizes[:2])
            error = self._mismatch(path, first, second, "Sizes must be equal, or 1 to broadcast.")
            raise SizeError(*error.args)
        array = array if is_callers else wrap(type(array), nodes[0])
        self.slots.append(Slot(array, is_callers, nodes, path))
        return array

    def widened(self, before: Tree, after: Tree) -> Any:
        """A loop's initial state, with an array wherever the body turns a plain value into one."""
        old, new = before.value, after.value
        if old is Unset:
            return after.zeros()
        if isinstance(old, bool) and old is not new:
            is_flag = isinstance(new, bool) or (after.node is not None and new._dtype is BOOL)
            return (
                (self._family[BOOL] if after.node is None else type(new))(old) if is_flag else old
            )
        if _fits(old, after):
            return convert(self.construct.operation, type(new), old)
        if before.keys is None or before.keys != after.keys or type(old) is not type(new):
            return old
        children = list(map(self.widened, before.children, after.children))
        if all(x is child.value for x, child in zip(children, before.children, strict=True)):
            return old
        self.has_widened = True
        before.fill(children)
        return old if before.is_mutable else before.holding(children)

    def follow(self, before: Tree, given: Tree, after: Tree, path: Path) -> Any:
        """A loop's result for one part of its state.

        The caller passed `before`, the body was `given` its stand-in, and it returned `after`.
        """
        if after.value is Unset:
            after = record_tree(before.zeros())
        after = self._alike(before, after, path)
        is_same = after.value is given.value
        if given.node is not None:
            assert after.node is not None and before.node is not None
            if after.node is given.node or (is_same and id(given.value) not in self.changed):
                return before.value if is_same else wrap(type(before.value), before.node)
            return self._slot(before.value, is_same, [given.node, after.node], path)
        if before.keys is None or after.keys is None:
            self._require_same(before.value, after.value, path)
            return after.value
        parts = zip(before.keys, before.children, given.children, after.children, strict=True)
        children = [self.follow(old, lent, new, (*path, key)) for key, old, lent, new in parts]
        return self._container([before if is_same else after, before, after], is_same, children)

    def merge(self, trees: Sequence[Tree], path: Path) -> Any:
        """A branch's result for one part of its outputs. There is a tree for each arm."""
        present = [tree for tree in trees if tree.value is not Unset]
        if not present:
            return Unset
        model = next((x for x in present if isinstance(x.value, ArrayBase)), present[0])
        if isinstance(model.value, bool) and any(x.value is (not model.value) for x in present):
            model = record_tree(self._family[BOOL](model.value))
        is_same = all(tree.value is model.value for tree in trees)
        if is_same and id(model.value) in self._met:
            return model.value
        if is_same and (model.node is not None or (model.keys and model.is_mutable)):
            self._met.add(id(model.value))
        trees = [x if x.value is Unset else self._alike(model, x, path) for x in trees]
        if model.node is not None:
            return self._merge_arrays(model, trees, is_same, path)
        if model.keys is None or any(x.keys is None and x.value is not Unset for x in trees):
            for tree in present:
                self._require_same(model.value, tree.value, path)
            return model.value
        children = [
            self.merge([x.children[n] if x.keys else x for x in trees], (*path, key))
            for n, key in enumerate(model.keys)
        ]
        return self._container([model, *trees], is_same, children)

    def _merge_arrays(
        self, model: Tree, trees: Sequence[Tree], is_same: bool, path: Path
    ) -> FlatBase:
        assert model.node is not None
        array = model.value
        nodes = [zero_like(model.node) if x.node is None else x.node for x in trees]
        is_target = array._node.op is g.MEMORY and all(
            x.value is array or x.value is Unset for x in trees
        )
        if is_target or (is_same and id(array) not in self.changed):
            return array
        return self._slot(array, is_same, nodes, path)
