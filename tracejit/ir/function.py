"""A graph that is closed over its parameters, like JAX's jaxpr: traced once, applied many times.

Values are numbered by *slot*. The parameters have the first slots, and each `Step` defines the
next. `FunctionBuilder` turns traced nodes into steps. `Function.inline` turns those back into nodes
at once, and `Function.applied` puts that off until a plan is made.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.graph import Node, Shape, make_node
from tracejit.ir.ops import Op

INPUT = Op("input", 0)  # A node that stands for a parameter while a function is traced.
# A call that is inlined only when a plan is made. The comments give operands, then `data`.
APPLY = Op("apply", -1)  # the arguments; an `Application`. Its size is their largest.
OUTPUT = Op("output", 1)  # an `APPLY`; the slot of one of its results
_CONSTANTS = g.SCALARS | {g.BUFFER}


class Step(NamedTuple):
    """One equation of a function: a node's fields, with slots in place of operands."""

    op: Op
    dtype: DType
    shape: Shape
    operands: tuple[int, ...]
    data: Any
    is_offered: bool = False  # It is among its region's `Region.results`.


class Application(NamedTuple):
    """The `data` of an `APPLY` node."""

    function: Function
    access: g.Access  # Its timestamp places all the function's accesses in program order.
    outputs: list[g.Reference]  # Its `OUTPUT` nodes, if the function `runs_once`.


def placeholder(dtype: DType, shape: Shape) -> Node:
    """A node that stands for a parameter while a function is traced."""
    return make_node(INPUT, dtype, shape)


class Function:
    """Parameters, steps and the slots of the results. It keeps alive only the buffers it reads."""

    __slots__ = ("_timestamps", "parameters", "results", "runs_once", "steps")

    def __init__(
        self, parameters: Sequence[tuple[DType, Shape]], steps: Sequence[Step], results: list[int]
    ) -> None:
        self.parameters, self.steps, self.results = parameters, steps, results
        # Whether one evaluation computes all the outputs of an application that are still alive.
        # Clear it for a cheap function with no effects: each output is then as lazy as any other
        # node.
        self.runs_once = True
        timestamps = sorted({access.timestamp for x in steps if (access := access_of(x))})
        self._timestamps = {
            timestamp: rank / len(timestamps) for rank, timestamp in enumerate(timestamps)
        }

    @classmethod
    def between(cls, parameters: Sequence[Node], results: Iterable[Node]) -> Function:
        """The function that computes the traced `results` from the nodes in `parameters`."""
        builder = FunctionBuilder(parameters)
        return builder.function(builder.add(results))

    @property
    def held_bytes(self) -> int:
        return sum(int(x.shape[0]) * x.dtype.size for x in self.steps if x.op is g.BUFFER)

    def layouts(self) -> list[tuple[DType, Shape]]:
        """The type and the shape of each slot."""
        return [*self.parameters, *[(step.dtype, step.shape) for step in self.steps]]

    def is_computed(self, slot: int) -> bool:
        """Whether a slot is neither a parameter nor a constant."""
        count = len(self.parameters)
        return slot >= count and self.steps[slot - count].op not in _CONSTANTS

    def targets(self) -> set[int]:
        """The slots of the arrays that the function's effects write to."""
        return {step.operands[0] for step in self.steps if step.op in g.EFFECTS}

    def inline(
        self,
        arguments: Sequence[Node],
        timestamp: float,
        rewrite: Callable[[Step], Step] | None = None,
    ) -> list[Node]:
        """Copies the steps into the graph, and gives an untracked node for each slot.

        Gathers and effects keep their order, with timestamps between `timestamp` and the next. If
        `rewrite` is given, it maps each step before the copy is made.
        """
        nodes = list(arguments)
        for step in self.steps if rewrite is None else map(rewrite, self.steps):
            nodes.append(node := instantiate(step, tuple([nodes[x] for x in step.operands])))
            if access := access_of(node):
                access.timestamp = timestamp + self._timestamps[access.timestamp]
        return nodes

    def applied(self, arguments: Sequence[Node], timestamp: float) -> list[Node]:
        """Records a call as one `APPLY` node, and gives a node for each result.

        A result that is an argument or a leaf is given directly, and any other as an `OUTPUT`.
        """
        application = Application(self, g.Access("apply", None, timestamp, g.SINGLE), [])
        shape = max([shape for _, shape in self.parameters], default=g.SINGLE)
        node = make_node(APPLY, BOOL, shape, tuple(arguments), application)
        found = {}
        for slot in dict.fromkeys(self.results):
            if slot < len(arguments):
                found[slot] = arguments[slot]
            elif not (step := self.steps[slot - len(arguments)]).operands:
                found[slot] = instantiate(step, ())
            else:
                found[slot] = make_node(OUTPUT, step.dtype, step.shape, (node,), slot)
                if self.runs_once:
                    application.outputs.append(weakref.ref(found[slot]))
        return [found[slot] for slot in self.results]


def access_of(x: Node | Step) -> g.Access | None:
    """The `Access` of a gather, an effect or a region, and None for any other operation."""
    access = x.data.access if x.op is g.REGION else x.data
    return access if type(access) is g.Access else None


def instantiate(step: Step, operands: tuple[Node, ...]) -> Node:
    """A new node for a step.

    Effects and regions hold weak references to the nodes of their results. So each new node gets
    its own copy of that `data`, and a new result registers itself there.
    """
    op, data = step.op, step.data
    node = make_node(op, step.dtype, step.shape, operands, data)
    if op is g.UPDATED:
        updates = operands[1].data.updates
        node.data = updates[data.slot][1]
        updates[data.slot] = (weakref.ref(node), node.data)
    elif type(data) is g.Access:
        node.data = replace(data, fetched=None)
    elif op is g.FETCHED:
        operands[0].data.fetched = weakref.ref(node)
    elif op is g.REGION:
        updates = [(_nothing, replace(access)) for _, access in data.updates]
        node.data = data._replace(access=replace(data.access), results=[], updates=updates)
    elif step.is_offered:
        operands[0].data.results.append(weakref.ref(node))
    return node


def _nothing() -> None:
    """A dead weak reference."""
    return None


def step_of(node: Node, operands: tuple[int, ...]) -> Step:
    """The step for a node whose operands are in the given slots."""
    is_of_region = node.op is g.RESULT and node.operands[0].op is g.REGION
    offers = node.operands[0].data.results if is_of_region else ()
    is_offered = any(reference() is node for reference in offers)
    return Step(node.op, node.dtype, node.shape, operands, node.data, is_offered)


class FunctionBuilder:
    """Turns traced nodes into steps."""

    def __init__(self, parameters: Sequence[Node], keeps_aliases: bool = False) -> None:
        """A cast to the same type shares its operand's slot, unless `keeps_aliases` is set."""
        self._keeps_aliases = keeps_aliases
        self._parameters = [(node.dtype, node.shape) for node in parameters]
        self._steps: list[Step] = []
        self.slots = {node: slot for slot, node in enumerate(parameters)}

    def add(self, roots: Iterable[Node]) -> list[int]:
        """Adds steps for the roots and all that they depend on, and gives the roots' slots."""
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
        if node.op is ops.CAST and node.dtype is node.operands[0].dtype and not self._keeps_aliases:
            return operands[0]
        if node.op is g.BUFFER:
            node.data.shared = True  # Every application gets this very memory.
        self._steps.append(step_of(node, operands))
        return len(self._parameters) + len(self._steps) - 1

    def function(self, results: list[int]) -> Function:
        return Function(self._parameters, self._steps, results)
