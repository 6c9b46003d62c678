"""Custom derivatives: results whose derivative is a `Rule`, however they were computed.

Such a call is one multi-output tape entry, with a `RESULT` entry for each output. Start at
`with_rule`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import A, FlatBase, wrap
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.tracking import TapeEntry
from tracejit.ir import graph as g
from tracejit.ir.function import APPLY
from tracejit.ir.graph import Node
from tracejit.ir.ops import Op
from tracejit.runtime.context import NOTHING, thread

CUSTOM = Op("custom", -1)  # Only entries have it, and their `data` is a `CustomDerivative`.
# The results of these have `RESULT` entries.
MULTI_OUTPUT = frozenset({CUSTOM, APPLY, *g.SEVERAL_RESULTS})


class Rule:
    """The forward and reverse derivatives of a call. All arrays are flat, and None is zeros.

    `saved` has the inputs, and then whatever else was saved. A rule must take its arrays from
    there, since a loop's derivative runs the body again with others. A rule that is written as
    ordinary array code can itself be differentiated.
    """

    # Equal for rules of one class that record the same. With None, the rule runs in every pass.
    key: Hashable = None

    def forward(self, saved: list[Any], tangents: list[Any]) -> list[Any]:
        """The outputs' tangents, given those of the inputs."""
        raise NotImplementedError

    def backward(self, saved: list[Any], cotangents: list[Any], wanted: list[bool]) -> list[Any]:
        """The inputs' cotangents, given those of the outputs. One not `wanted` may be None."""
        raise NotImplementedError


class Refusal(Rule):
    """For results that have no derivative. It is only an error to ask for one."""

    def __init__(self, message: str) -> None:
        self._message = message

    def forward(self, saved: object, tangents: object) -> NoReturn:
        raise NotImplementedError(self._message)

    def backward(self, saved: object, cotangents: object, wanted: object) -> NoReturn:
        raise NotImplementedError(self._message)


class CustomDerivative(NamedTuple):
    """The `data` of a `CUSTOM` tape entry."""

    rule: Rule
    classes: tuple[type[FlatBase], ...]  # Of the saved arrays.
    shapes: tuple[g.Shape, ...]  # Of the outputs.


def with_rule(
    outputs: Sequence[A], inputs: Sequence[FlatBase], rule: Rule, saved: Sequence[FlatBase] = ()
) -> list[A]:
    """New flat arrays with the values of `outputs`, whose derivative is the rule's alone."""
    sources = tuple([tracking.if_tracked(x._node.entry) for x in inputs])
    if not any(sources) or not outputs:
        return [wrap(type(x), tracking.detached(x._node)) for x in outputs]
    arrays, scope = [*inputs, *saved], scopes.symbolic_scope()
    held = tuple([x._node for x in arrays])
    if scope is not None and any(map(scopes.depth_of, [*[x._node for x in outputs], *held])):
        nodes = [tracking.lane_alias(x._node, scope) for x in outputs]
    else:
        nodes = [tracking.alias(x._node) for x in outputs]
    data = CustomDerivative(rule, tuple(map(type, arrays)), tuple([node.shape for node in nodes]))
    producer = tracking.make_entry(CUSTOM, nodes[0], outputs[0]._family, sources, held, data)
    for slot, (node, output) in enumerate(zip(nodes, outputs, strict=True)):
        if node.dtype.is_float and output._family.differentiable:
            attach(node, producer, slot, output._family)
    return [wrap(type(x), node) for x, node in zip(outputs, nodes, strict=True)]


def by_rule(rule: Rule, inputs: Sequence[FlatBase], compute: Callable[[], list[A]]) -> list[A]:
    """The results of `compute()`, whose derivative by the `inputs` is the rule's alone.

    The operations inside `compute` stay off the tape.
    """
    for array in inputs:
        if array._node.entry is not None:
            break
    else:
        return compute()
    grad_mode = thread.grad_mode
    try:
        thread.grad_mode = NOTHING
        outputs = compute()
    finally:
        thread.grad_mode = grad_mode
    return with_rule(outputs, inputs, rule)


def attach(node: Node, producer: TapeEntry, slot: int, family: Family | None = None) -> None:
    """Makes a new node one of the results of a multi-output entry."""
    node.entry = tracking.make_entry(
        g.RESULT, node, family or producer.family, (producer,), (), slot
    )
