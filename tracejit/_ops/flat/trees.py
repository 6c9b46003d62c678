"""Pytrees: tuples, lists, dicts, dataclasses, `DRJIT_STRUCT` objects and nested arrays.

Only `children_of`, `rebuilt` and `set_child` know the kinds of container. Start there: the walks
below are written with them.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped, an_instance, describe
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit.runtime.lines import PACKAGE

PyTree: TypeAlias = object  # Every value is one, since whatever is not a container is a leaf.

_MOST_LEVELS = 100


class Window:
    """A container that shows part of a flat array. Walks visit a shared `buffer` only once."""

    buffer: Any

    def _as_matrix(self, operation: str) -> Any:
        """The part of the buffer that this window shows, as a tensor."""
        raise NotImplementedError

    def _is_repeat(self, seen: set[int]) -> bool:
        """Whether the buffer's `id` was in `seen` already. Adds it if not."""
        count = len(seen)
        seen.add(id(getattr(self, "buffer", self)))
        return len(seen) == count


def field_names(cls: type) -> Any:
    """The field names of a dataclass or a `DRJIT_STRUCT` class, and None for any other class."""
    names = getattr(cls, "DRJIT_STRUCT", None)
    if names is None and hasattr(cls, "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(cls)]
    return names


def children_of(value: object) -> list[tuple[Any, Any]] | None:
    """A container's (key, child) pairs, where a key is an index or a name. None for a leaf."""
    if isinstance(value, Nested):
        return list(enumerate(value._items))
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if (names := field_names(type(value))) is None:
        return None
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def rebuilt(value: Any, children: Sequence[PyTree]) -> Any:
    """A new container like `value`, which takes over `children` in the order of `children_of`."""
    if isinstance(value, Nested):
        return value._of(list(children))
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(children)
    result = copy.copy(value)
    for (key, _), child in zip(children_of(value) or (), children, strict=True):
        set_child(result, key, child)
    if hasattr(type(value), "_share_like"):  # It holds one array in several places.
        result._share_like(value)
    return result


def set_child(value: object, key: Any, child: PyTree) -> None:
    """Replaces a child of any container but a tuple."""
    if isinstance(value, Nested):
        value._items[key] = child
    elif isinstance(value, list | dict):
        value[key] = child
    else:
        object.__setattr__(value, key, child)


def require_shallow(tree: PyTree, operation: str | None = None) -> None:
    """Explains a walk's `RecursionError`: raises if the tree is cyclic or too deep, or returns."""
    level = [tree]
    for _ in range(_MOST_LEVELS):
        level = list({id(x): x for value in level for _, x in children_of(value) or ()}.values())
        if not level:
            return
    raise SizeError(
        f"{operation or _called()}(): {an_instance(tree)} here contains itself, or is nested more "
        f"than {_MOST_LEVELS} deep. Pass a flatter structure, with no cycle."
    ) from None


def _called() -> str:
    """The name of the function that the user called. A closure keeps that in its `name`."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    code = frame.f_code
    if code.co_name == "__init__":
        return describe(frame.f_locals["self"])
    return frame.f_locals["name"] if "name" in code.co_freevars else code.co_name


def leaves(tree: PyTree, stored: bool = True) -> list[Any]:
    """The flat arrays in a pytree, in order. A container is visited once, so cycles are harmless.

    An array of any rank gives the flat array that stores it, or itself if `stored` is false.
    """
    found: list[Any] = []
    stack, seen = [tree], set[int]()
    while stack:
        value = stack.pop()
        if isinstance(value, FlatBase):
            found.append(value)
        elif isinstance(value, Shaped):
            found.append(value._stored() if stored else value)
        elif isinstance(value, Nested):
            stack += value._items[::-1]
        elif id(value) not in seen and not (isinstance(value, Window) and value._is_repeat(seen)):
            seen.add(id(value))
            stack += [child for _, child in reversed(children_of(value) or ())]
    return found


def is_tracked(*trees: PyTree) -> bool:
    """Whether any array in the pytrees is tracked, in the present grad mode."""
    if not tracking.tape.references:
        return False
    return any(tracking.if_tracked(array._node.entry) for array in leaves(trees))


def map_leaves(function: Callable[[Any], Any], tree: PyTree) -> Any:
    """A tree of the same structure, with `function` applied to its flat arrays and tensors."""
    if isinstance(tree, (FlatBase, Shaped)):
        return function(tree)
    if (children := children_of(tree)) is None:
        return tree
    try:
        items = [map_leaves(function, child) for _, child in children]
    except RecursionError:
        require_shallow(tree)
        raise
    if isinstance(tree, Nested) and items and type(items[0]) is not type(tree._items[0]):
        return _retyped(tree, items)
    return rebuilt(tree, items)


def _retyped(array: Nested, items: list[Any]) -> PyTree:
    """A nested array like `array`, whose class follows the new type or module of its `items`."""
    first = items[0]
    if isinstance(first, FlatBase | Nested):
        return first._family.module[array._family.form][first._dtype]._of(items)
    return items


def map_arrays(function: Callable[[Any], Any], tree: PyTree) -> Any:
    """`map_leaves`, except that `function` is given each nested array whole."""
    if isinstance(tree, (ArrayBase, Shaped)):
        return function(tree)
    if (children := children_of(tree)) is None:
        return tree
    try:
        return rebuilt(tree, [map_arrays(function, child) for _, child in children])
    except RecursionError:
        require_shallow(tree)
        raise


def pairs(operation: str, a: PyTree, b: PyTree) -> list[tuple[Any, Any]] | None:
    """The children of two containers, paired by key. None if `a` is an array or a leaf."""
    if isinstance(a, ArrayBase) or (ours := children_of(a)) is None:
        return None
    is_alike = type(a) is type(b) or (isinstance(a, list | tuple) and isinstance(b, list | tuple))
    theirs = dict(children_of(b) or ())
    if not is_alike or theirs.keys() != dict(ours).keys():
        raise OperandError(
            f"{operation}(): {an_instance(a)} with the entries {[key for key, _ in ours]} does not "
            f"match {an_instance(b)} with {list(theirs)}. Pass structures of one layout."
        )
    return [(child, theirs[key]) for key, child in ours]


def map_pairs(operation: str, function: Callable[[Any, Any], Any], a: PyTree, b: PyTree) -> Any:
    """A pytree like `a`, of `function(x, y)` for each leaf or array `x` and its match in `b`."""
    if isinstance(b, ArrayBase) or (children := pairs(operation, a, b)) is None:
        return function(a, b)
    try:
        return rebuilt(a, [map_pairs(operation, function, x, y) for x, y in children])
    except RecursionError:
        require_shallow(a, operation)
        raise
