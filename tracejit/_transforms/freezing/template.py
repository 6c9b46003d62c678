"""A traced graph with its sizes left open, from which that of any call can be made."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Node, make_node
from tracejit.ir.ops import Op
from tracejit.runtime.symints import Encoded, ShapeEnv, SymInt, value_of


class _Step(NamedTuple):
    op: Op
    dtype: DType
    shape: Any
    operands: tuple[int, ...]
    data: Any
    is_offered: bool  # A result that its region stores, if it has a name.


def _nothing() -> None:
    return None


class Template:
    """Nodes have slots, and the inputs come first. Once sealed, it holds no traced node."""

    def __init__(self, shape_env: ShapeEnv, inputs: Sequence[Node]) -> None:
        self._shape_env = shape_env
        self._steps: list[_Step] = []
        self._count = len(inputs)
        self.slots = {node: slot for slot, node in enumerate(inputs)}
        self.held_bytes = 0  # Of the arrays that the function made from data on the host.

    def add(self, roots: Iterable[Node]) -> list[int]:
        """Their slots. A node that only gives another a new identity shares that one's."""
        roots, slots = list(roots), self.slots
        stack = roots[::-1]
        while stack:
            node = stack[-1]
            if waiting := node not in slots and [x for x in node.operands if x not in slots]:
                stack += waiting
            elif stack.pop() not in slots:
                slots[node] = self._slot(node)
        return [slots[root] for root in roots]

    def _slot(self, node: Node) -> int:
        operands = tuple([self.slots[x] for x in node.operands])
        if node.op is ops.CAST and node.dtype is node.operands[0].dtype:
            return operands[0]
        offers = node.operands[0].data.results if node.op is g.RESULT else ()
        is_offered = any(reference() is node for reference in offers)
        self._steps.append(_Step(node.op, node.dtype, node.shape, operands, node.data, is_offered))
        if node.op is g.BUFFER:
            node.data.shared = True  # Every call gets this very memory.
            self.held_bytes += int(node.shape[0]) * node.dtype.size
        return self._count + len(self._steps) - 1

    def seal(self) -> None:
        for node in self.slots:
            node.entry = None
        self.slots = {}

    def is_computed(self, slot: int) -> bool:
        return slot >= self._count and self._steps[slot - self._count].op not in _CONSTANTS

    def targets(self) -> set[int]:
        """The slots of what is scattered to."""
        return {step.operands[0] for step in self._steps if step.op in g.EFFECTS}

    def instance(self, inputs: list[Node], sizes: Sequence[int]) -> list[Node]:
        """The node for each slot."""
        nodes, resolver = inputs, Resolver(self._shape_env, sizes)
        for op, dtype, shape, slots, data, is_offered in self._steps:
            operands = tuple([nodes[slot] for slot in slots])
            if type(data) is Encoded and data.size.shape_env is self._shape_env:
                data = dtype.encode(resolver(data.size))
            elif op is g.UPDATED:
                data = operands[1].data.updates[data.slot][1]
            elif data is not None:
                data = resolver(data)
            nodes.append(node := make_node(op, dtype, resolver(shape), operands, data))
            if op is g.FETCHED:
                operands[0].data.fetched = weakref.ref(node)
            elif op is g.UPDATED:
                operands[1].data.updates[data.slot] = (weakref.ref(node), data)
            elif is_offered:
                operands[0].data.results.append(weakref.ref(node))
        return nodes


_CONSTANTS = g.SCALARS | {g.BUFFER}


class Resolver:
    """Gives a value with its symbolic ints worked out for these sizes, and no links to nodes."""

    def __init__(self, shape_env: ShapeEnv, sizes: Sequence[int]) -> None:
        self._shape_env, self._sizes = shape_env, sizes

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is SymInt:
            is_own = value.shape_env is self._shape_env
            return value_of(value.formula, self._sizes) if is_own else value.value
        if kind is tuple:
            return value if value is g.SINGLE else tuple(map(self, value))
        if kind in (g.AffineMap, g.Rotation, g.Fold):
            return kind(*map(self, value))
        if kind is g.Access:
            inner = [(access, self(shape)) for access, shape in value.inner]
            return replace(value, lanes=self(value.lanes), fetched=None, inner=inner)
        if kind is g.Region:
            updates = [(_nothing, self(access)) for _, access in value.updates]
            return value._replace(access=self(value.access), results=[], updates=updates)
        return value
