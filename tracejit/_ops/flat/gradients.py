"""The gradients that tracked arrays keep between passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tracejit._ops.flat import reduce, scopes, tracking
from tracejit._ops.flat.base import (
    A,
    ArrayBase,
    FlatBase,
    Nested,
    Shaped,
    an_instance,
    wrap,
)
from tracejit._ops.flat.convert import NUMBERS, convert
from tracejit._ops.flat.create import full, zeros, zeros_like
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.traits import detached_t
from tracejit._ops.flat.trees import (
    PyTree,
    Window,
    children_of,
    leaves,
    map_leaves,
    pairs,
    rebuilt,
    require_shallow,
)
from tracejit.ir.graph import SINGLE, Shape
from tracejit.runtime.faults import ScopeError

T = TypeVar("T")


def at_full_size(array: Any, shape: Shape) -> Any:
    """A derivative broadcast to `shape`. One of size 1 stands for that value in every lane."""
    return (
        array if array._node.shape == shape or shape == SINGLE else full(type(array), array, shape)
    )


def map_stored(function: Callable[[Any], FlatBase], tree: PyTree) -> Any:
    """A tree of the same structure, with `function` applied to every flat array behind it."""

    def mapped(x: FlatBase | Shaped) -> FlatBase | Shaped:
        return x._over(function(x._stored())) if isinstance(x, Shaped) else function(x)

    return map_leaves(mapped, tree)


def derivatives(tree: PyTree, of: Callable[[FlatBase], FlatBase | None]) -> Any:
    """A pytree with `of(x)` for each flat array `x`. None and plain numbers become zeros."""

    def whole(array: FlatBase) -> FlatBase:
        value = of(array)
        value = zeros(type(array)) if value is None else value
        return wrap(type(array), at_full_size(value, array.shape)._node)

    if isinstance(tree, FlatBase | Shaped) or (isinstance(tree, Nested) and leaves(tree)):
        return map_stored(whole, tree)
    if isinstance(tree, ArrayBase) or type(tree) in (bool, int, float):
        return zeros_like(tree)
    children = children_of(tree)
    try:
        return (
            tree if children is None else rebuilt(tree, [derivatives(x, of) for _, x in children])
        )
    except RecursionError:
        require_shallow(tree)
        raise


def matched(
    operation: str, target: PyTree, source: PyTree, seen: set[int] | None = None
) -> list[tuple[FlatBase, FlatBase]]:
    """Pairs each flat float array in `target` with its part of `source`, which may broadcast."""
    arrays = [x for x in leaves(target) if x._dtype.is_float]
    seen = set() if seen is None else seen
    if not arrays or (isinstance(target, Window) and target._is_repeat(seen)):
        return []
    if isinstance(source, NUMBERS) and not isinstance(target, Shaped):
        return [(x, convert(operation, type(x), source)) for x in arrays]
    if isinstance(target, Shaped):
        twin = target._over(zeros(type(arrays[0]), arrays[0]._size))
        if isinstance(source, FlatBase) and source._size == arrays[0]._size:
            return [(arrays[0], convert(operation, type(arrays[0]), source))]
        twin[...] = source
        return [(arrays[0], twin._stored())]
    if isinstance(target, ArrayBase):
        plain = target._plain() if isinstance(target, Nested) else target
        given = source._plain() if isinstance(source, Nested) else source
        found = leaves(convert(operation, type(plain), given))
        if len(found) not in (1, len(arrays)):
            raise SizeError(
                f"{operation}(): {an_instance(target)} of {len(arrays)} components got "
                f"{len(found)}. Pass one for each."
            )
        return list(zip(arrays, found * (len(arrays) // len(found)), strict=True))
    try:
        return [
            x
            for ours, its in pairs(operation, target, source) or ()
            for x in matched(operation, ours, its, seen)
        ]
    except RecursionError:
        require_shallow(target, operation)
        raise


def fitted(operation: str, entry: tracking.TapeEntry, value: FlatBase) -> Any:
    """`value` as the gradient of `entry`: summed if that has size 1, and None if it is empty."""
    if not value._size:
        return None
    if value.shape in (SINGLE, entry.shape) or (entry.shape == SINGLE and entry.depth):
        return value
    if entry.shape != SINGLE:
        raise SizeError(
            f"{operation}(): an array of size {entry.shape[0]} cannot have a gradient of size "
            f"{value._size}. Pass one of its own size, or of size 1."
        )
    return reduce.sum(value)


def detached(array: A) -> A:
    """A new array with the same value, which is not tracked."""
    return wrap(type(array), tracking.detached(array._node))


def plain_types(tree: PyTree) -> Any:
    """The same untracked values, in the classes outside the `ad` modules."""

    def retyped(x: object) -> Any:
        if not isinstance(x, ArrayBase):
            return x
        return x._over(retyped(x._stored())) if isinstance(x, Shaped) else detached_t(x)(x)

    return map_leaves(retyped, tree)


def grad(arg: T, preserve_type: bool = True) -> T:
    """The gradient of an array, or of each in a structure. Where none is tracked, it is zero."""
    result = derivatives(arg, lambda x: x._node.entry and tracking.origin(x._node.entry).grad)
    return result if preserve_type else plain_types(result)


def set_grad(target: PyTree, source: PyTree) -> None:
    """Replaces the gradient of each tracked array in `target`. `source` may broadcast."""
    changes = []
    for array, value in matched("set_grad", target, source):
        if (entry := tracking.if_tracked(array._node.entry)) is not None:
            if scopes.opened and scopes.depth_of(value._node) > entry.depth:
                raise ScopeError(
                    "set_grad(): each lane of a symbolic body has its own value for this gradient, "
                    "and the array is from outside. Use accum_grad()."
                )
            changes.append((entry, fitted("set_grad", entry, detached(value))))
    for entry, gradient in changes:
        entry.grad = gradient


def clear_grad(arg: PyTree, /) -> None:
    """Sets the gradient of each array in `arg` to zero."""
    for array in leaves(arg):
        if array._node.entry is not None:
            array._node.entry.grad = None
