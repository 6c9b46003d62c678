"""Gradients that a loop or a branch adds to, by passes inside its body.

A gradient has the type of its array. Until the outermost construct ends, it has a float64 *sum*
beside it, which takes the additions.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from tracejit.arrays import scopes
from tracejit.arrays.convert import cast
from tracejit.arrays.create import zeros
from tracejit.ir.dtypes import FLOAT64
from tracejit.runtime.pending import add_effect

# By the gradient's `id`, it and its sum. They outlast an attempt at tracing, as targets do.
_sums: WeakKeyDictionary[scopes.Construct, dict[int, tuple[Any, Any]]] = WeakKeyDictionary()


def claim(scope: scopes.Scope, target: Any) -> None:
    """Makes it a target of the region, with no need to trace the body again."""
    if id(target) not in scope.root.targets:
        scopes.take_over(scope, target, target._node)


class _Delivery:
    """Adds each sum to its gradient, once a symbolic construct is closed."""

    def __init__(self, construct: scopes.Construct) -> None:
        self._sums = _sums.setdefault(construct, {})

    def __call__(self) -> None:
        while self._sums:
            gradient, wide = self._sums.popitem()[1]
            gradient._node = cast(type(gradient), wide + gradient)._node
            add_effect(gradient._family.device, gradient._node)


def expect_sums(scope: scopes.Scope) -> None:
    """Call it before anything that needs the gradients is put among the region's followers."""
    if not any(isinstance(x, _Delivery) for x in scope.root.followers):
        scope.root.followers.append(_Delivery(scope.root))


def sink_for(gradient: Any) -> Any:
    """What the present symbolic body scatters to, in order to add to a gradient of full size."""
    scope = scopes.symbolic_scope()
    assert scope is not None
    if gradient._dtype is FLOAT64:
        return gradient
    expect_sums(scope)
    sums = _sums[scope.root]
    if id(gradient) not in sums:
        sums[id(gradient)] = gradient, zeros(gradient._family[FLOAT64], gradient.shape)
        claim(scope, gradient)  # It is incomplete inside the body, so reading it there must raise.
    return sums[id(gradient)][1]


def added(gradient: Any, value: Any) -> Any:
    """A new gradient. Either may be None. An evaluated body may read it after any turn."""
    if gradient is None or value is None:
        return value if gradient is None else gradient
    if (scope := scopes.thread.scope) is None or scope.depth or gradient._dtype is FLOAT64:
        return gradient + value
    sums = _sums.setdefault(scope.outwards()[-1].construct, {})
    _, wide = sums.pop(id(gradient), (None, cast(gradient._family[FLOAT64], gradient)))
    wide = wide + value
    add_effect(wide._family.device, wide._node)
    result = cast(type(gradient), wide)
    sums[id(result)] = result, wide
    return result
