"""Finds the arrays inside tuples, lists, dicts, dataclasses and `DRJIT_STRUCT` objects."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from tracejit.arrays.base import FlatBase, Shaped


def _fields(value: Any) -> list[str]:
    cls = type(value)
    names = getattr(cls, "DRJIT_STRUCT", None) or getattr(cls, "__dataclass_fields__", ())
    return [name for name in names if hasattr(value, name)]


def leaves(tree: Any, stored: bool = True) -> list[Any]:
    """Every array, in order. A container that is met again is skipped, so cycles are harmless.

    For an array of any rank, that is the flat one that stores it, unless `stored` is false.
    """
    found: list[Any] = []
    stack, seen = [tree], set()
    while stack:
        value = stack.pop()
        if isinstance(value, FlatBase):
            found.append(value)
        elif isinstance(value, Shaped):
            found.append(value._stored() if stored else value)
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, tuple | list):
                stack += reversed(value)
            elif isinstance(value, dict):
                stack += reversed(value.values())
            else:
                stack += [getattr(value, name) for name in reversed(_fields(value))]
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function` applied to its arrays, of whatever rank."""
    if isinstance(tree, (FlatBase, Shaped)):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        result.update({key: map_leaves(function, item) for key, item in tree.items()})
        return result
    names = _fields(tree)
    result = copy.copy(tree) if names else tree
    for name in names:
        object.__setattr__(result, name, map_leaves(function, getattr(tree, name)))
    return result
