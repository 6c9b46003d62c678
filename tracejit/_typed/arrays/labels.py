"""Labels: names that users give to values, for `whos` and the drawings of graphs.

A label belongs to a node, so copies of an array share it. It never changes a kernel.
"""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat.base import FlatBase, Shaped, describe
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.trees import PyTree, children_of
from tracejit.ir.graph import Node
from tracejit.runtime.interrupts import WeakTable

_labels = WeakTable[Node, str]()
node_label, labelled_nodes = _labels.find, _labels.pairs


def label_node(node: Node, label: str | None) -> None:
    """Sets the label of a node, or removes it if `label` is None."""
    if label is None:
        _labels.pop(id(node), None)
    else:
        _labels.put(node, label)


def label_of(array: object) -> str | None:
    """The label of a flat array or a tensor. A nested array has none: its components do."""
    array = array._stored() if isinstance(array, Shaped) else array
    return node_label(array._node) if isinstance(array, FlatBase) else None


def set_label(*args: Any, **kwargs: PyTree) -> None:
    """Labels one array or structure, as `set_label(x, "x")`, or several, as `set_label(x=x, y=y)`.

    The parts of a structure get its label with their own index or name, as in `ray_origin_0`.
    """
    if args and (len(args) != 2 or kwargs or not isinstance(args[1], str | None)):
        given = ", ".join([*map(describe, args), *[f"{key}=" for key in kwargs]])
        raise OperandError(
            f"set_label(): got ({given}). Pass an array and a string, or else only keywords."
        )
    stack, seen = [args] if args else [(x, name) for name, x in kwargs.items()], set()
    while stack:
        value, label = stack.pop()
        value = value._stored() if isinstance(value, Shaped) else value
        if isinstance(value, FlatBase):
            label_node(value._node, label)
        elif id(value) not in seen:
            seen.add(id(value))
            stack += [(x, label and f"{label}_{key}") for key, x in children_of(value) or ()]
