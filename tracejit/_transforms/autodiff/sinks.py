"""Gradients that a loop or a branch adds to, by passes inside its body.

A gradient has the type of its array. Until the outermost construct ends, it has a float64 *sum*
beside it, which takes the additions.
"""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat import scopes
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.tracking import Vertex
from tracejit.ir.dtypes import FLOAT64
from tracejit.runtime.pending import add_effect


def claim(scope: scopes.Scope, target: Any) -> None:
    """Makes it a target of the region, with no need to trace the body again."""
    if id(target) not in scope.root.targets:
        scopes.take_over(scope, target, target._node)


class _Delivery:
    """Adds each sum to its gradient, once a symbolic construct is closed."""

    def __init__(self, construct: scopes.Construct) -> None:
        self._sums = construct.sums

    def __call__(self) -> None:
        for vertex, (_, wide) in self._sums.pairs():
            del self._sums[id(vertex)]
            with scopes.lock:  # Another thread may have replaced the gradient by now.
                await_gradient(vertex)
                vertex.grad = cast(vertex.cls, wide if vertex.grad is None else wide + vertex.grad)
            add_effect(vertex.family.device, vertex.grad._node)


def await_gradient(vertex: Vertex) -> None:
    """Call it with the lock before adding to a gradient, which another thread's body may have."""
    while (gradient := vertex.grad) is not None:
        scopes.await_release(gradient)
        if vertex.grad is gradient:
            return


def expect_sums(scope: scopes.Scope) -> None:
    """Call it before anything that needs the gradients is put among the region's followers."""
    if not any(isinstance(x, _Delivery) for x in scope.root.followers):
        scope.root.followers.append(_Delivery(scope.root))


def sink_for(vertex: Vertex) -> Any:
    """What the present symbolic body scatters to, in order to add to a gradient of full size."""
    scope, gradient = scopes.symbolic_scope(), vertex.grad
    assert scope is not None
    if gradient._dtype is FLOAT64:
        claim(scope, gradient)
        return gradient
    expect_sums(scope)
    if (found := scope.root.sums.find(vertex)) is None:
        wide = zeros(gradient._family[FLOAT64], gradient.shape)
        found = scope.root.sums.put(vertex, (gradient, wide))
        claim(scope, gradient)  # It is incomplete inside the body, so reading it there must raise.
    return found[1]


def added(vertex: Vertex, value: Any) -> Any:
    """Its gradient plus a value, or None for zero. An evaluated body may read it after any turn."""
    gradient, scope = vertex.grad, scopes.thread.scope
    if gradient is None or value is None:
        return value if gradient is None else gradient
    if scope is None or scope.depth or gradient._dtype is FLOAT64:
        return gradient + value
    sums = scope.outwards()[-1].construct.sums
    rounded, wide = sums.find(vertex) or (None, None)
    wide = (wide if rounded is gradient else cast(vertex.family[FLOAT64], gradient)) + value
    add_effect(vertex.family.device, wide._node)
    return sums.put(vertex, (cast(type(gradient), wide), wide))[0]
