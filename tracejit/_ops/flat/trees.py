"""Trees of arrays: tuples, lists, dicts, dataclasses, `DRJIT_STRUCT` objects and nested arrays.

`children_of`, `rebuilt` and `set_child` know the containers, and everything else is written with
them.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped, describe
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit.runtime.lines import PACKAGE

PyTree: TypeAlias = object  # Any value is one: what is no container is a leaf.

_MOST_LEVELS = 100


class Window:
    """A container of one flat array, which others may show other parts of. That counts once."""

    buffer: Any

    def _as_matrix(self, operation: str) -> Any:
        """Its part, as a tensor."""
        raise NotImplementedError

    def _is_repeat(self, seen: set[int]) -> bool:
        """Whether its buffer is among these identities, as it is from now on."""
        count = len(seen)
        seen.add(id(getattr(self, "buffer", self)))
        return len(seen) == count


def field_names(cls: type) -> Any:
    """Those of a dataclass or a `DRJIT_STRUCT` class, and None for any other."""
    names = getattr(cls, "DRJIT_STRUCT", None)
    if names is None and hasattr(cls, "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(cls)]
    return names


def children_of(value: object) -> list[tuple[Any, Any]] | None:
    """A container's children, each after its index, key or name. None for anything else."""
    if isinstance(value, Nested):
        return list(enumerate(value._items))
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if (names := field_names(type(value))) is None:
        return None
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def rebuilt(value: Any, children: Sequence[Any]) -> Any:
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


def set_child(value: object, key: Any, child: Any) -> None:
    """Replaces a child of any container but a tuple."""
    if isinstance(value, Nested):
        value._items[key] = child
    elif isinstance(value, list | dict):
        value[key] = child
    else:
        object.__setattr__(value, key, child)


def require_shallow(tree: object, operation: str | None = None) -> None:
    """For when a walk has run out of stack. It raises if the tree is to blame, and else returns."""
    level = [tree]
    for _ in range(_MOST_LEVELS):
        level = list({id(x): x for value in level for _, x in children_of(value) or ()}.values())
        if not level:
            return
    raise SizeError(
        f"{operation or _called()}(): a {describe(tree)} here contains itself, or is nested more "
        f"than {_MOST_LEVELS} deep. Pass a flatter structure, with no cycle."
    ) from None


def _called() -> str:
    """The function that the user called. One that a factory made holds its name as `name`."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    code = frame.f_code
    if code.co_name == "__init__":
        return describe(frame.f_locals["self"])
    return frame.f_locals["name"] if "name" in code.co_freevars else code.co_name


def leaves(tree: Any, stored: bool = True) -> list[Any]:
    """Every flat array, in order. A container that is met again is skipped, so cycles are harmless.

    For an array of any rank, that is the flat one that stores it, unless `stored` is false.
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


def is_tracked(*trees: Any) -> bool:
    """Whether derivatives count for any array in them. It is free if none was ever tracked."""
    if not tracking.tape.references:
        return False
    return any(tracking.counted(array._node.entry) for array in leaves(trees))


def map_leaves(function: Callable[[Any], Any], tree: object) -> Any:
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


def _retyped(array: Nested, items: list[FlatBase]) -> Nested:
    """The components have changed their element type or module, so the class must follow."""
    first = items[0]
    if isinstance(first, FlatBase | Nested):
        return first._family.module[array._family.form][first._dtype]._of(items)
    return items


def map_arrays(function: Callable[[Any], Any], tree: object) -> Any:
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


def pairs(operation: str, a: object, b: object) -> list[tuple[Any, Any]] | None:
    """The matching children of two containers. None if `a` is an array or has no children."""
    if isinstance(a, ArrayBase) or (ours := children_of(a)) is None:
        return None
    is_alike = type(a) is type(b) or (isinstance(a, list | tuple) and isinstance(b, list | tuple))
    theirs = dict(children_of(b) or ())
    if not is_alike or theirs.keys() != dict(ours).keys():
        raise OperandError(
            f"{operation}(): a {describe(a)} with the entries {[key for key, _ in ours]} does not "
            f"match a {describe(b)} with {list(theirs)}. Pass structures of one layout."
        )
    return [(child, theirs[key]) for key, child in ours]


def map_pairs(operation: str, function: Callable[[Any, Any], Any], a: Any, b: object) -> Any:
    """A tree like the two, of what `function` gives for their matching arrays and plain values."""
    if isinstance(b, ArrayBase) or (children := pairs(operation, a, b)) is None:
        return function(a, b)
    try:
        return rebuilt(a, [map_pairs(operation, function, x, y) for x, y in children])
    except RecursionError:
        require_shallow(a, operation)
        raise
