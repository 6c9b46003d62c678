"""`vmap`: which arrays are mapped, and along which axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tracejit._ops.flat import scopes
from tracejit._ops.flat.arguments import as_integer, require_callable, shown
from tracejit._ops.flat.base import FlatBase, an_instance, require_size, wrap
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import PyTree, children_of, rebuilt
from tracejit._ops.nd.axes import axis_of
from tracejit._transforms.functions.batching import BatchAxes, batched_slots, mapped
from tracejit._transforms.functions.tracing import trace, without_effects
from tracejit.functional import trees
from tracejit.functional.trees import Function, Layout, Leaf
from tracejit.numpy import moveaxis
from tracejit.numpy.core import Array, asarray


def _with_axes(
    name: str, axes: PyTree, tree: PyTree, visit: Callable[[PyTree, int | None], PyTree]
) -> Any:
    """`tree` with `visit(subtree, axis)` in place of each subtree that `axes` has an entry for.

    `axes` is a prefix of the tree, whose leaves are integers or None. `name` is its name in errors.
    """
    if axes is None or as_integer(axes) is not None:
        return visit(tree, None if axes is None else as_integer(axes))
    given, children = dict(children_of(axes) or ()), children_of(tree)
    if children_of(axes) is None or children is None or given.keys() != dict(children).keys():
        entries = "" if children is None else f" with the entries {[key for key, _ in children]}"
        raise OperandError(
            f"vmap(): {name} has {shown(axes)} for {an_instance(tree)}{entries}. Give an integer, "
            "None, or one of those for each entry."
        )
    return rebuilt(tree, [_with_axes(name, given[key], x, visit) for key, x in children])


class _Arguments:
    """The arguments of one call, sorted into those that are mapped and those that are shared."""

    def __init__(self, tree: PyTree, axes: PyTree) -> None:
        self.arrays: list[Array] = []  # With the mapped axis moved to the front.
        self.shared: list[PyTree] = []
        self._models: list[Leaf] = []  # The `arrays`, as they were passed.
        self._axes, self._tree = axes, _with_axes("in_axes", axes, tree, self._note)

    def _note(self, part: PyTree, axis: int | None) -> PyTree:
        if axis is None:
            self.shared.append(part)
            return part
        part = trees.all_as_arrays(part)
        for x in trees.flatten(part):
            array = asarray(x)
            self.arrays.append(moveaxis(array, axis_of("vmap", axis, array.ndim), 0))
            self._models.append(x)
        return part

    def count(self, given: int | None) -> int:
        """The number of examples. A flat array of size 1 is broadcast to it."""
        pairs = list(zip(self.arrays, self._models, strict=True))
        counts = {len(x) for x, model in pairs if not (isinstance(model, FlatBase) and len(x) == 1)}
        counts |= set() if given is None else {int(require_size("vmap", "axis_size", given))}
        if len(counts) > 1 or not (counts or pairs):
            found = f"have the extents {sorted(counts)}" if counts else "are none"
            raise SizeError(
                f"vmap(): the mapped axes {found}. Give them one extent, map others with in_axes, "
                "or pass axis_size."
            )
        return min(counts, default=1)

    def of_one_example(self, flats: list[FlatBase]) -> Any:
        """The arguments to trace the function with, given a flat array for each mapped slice."""
        found = iter(trees.rows_like(self._models, self.arrays, flats))

        def fill(part: PyTree, axis: int | None) -> PyTree:
            return part if axis is None else trees.unflatten(part, found)

        return _with_axes("in_axes", self._axes, self._tree, fill)


def vmap(
    function: Function,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: object = None,
    axis_size: int | None = None,
) -> Function:
    """A function that applies `function` to each slice of its arguments, and stacks the results.

    The function is traced once, and its graph is widened by an axis. `in_axes` has the axis to
    slice, or None to share the value: one for all arguments, or for each, down to each array.
    Keyword arguments are sliced along axis 0. `out_axes` says in the same way where the new axis
    goes. `axis_size` is needed only if nothing is sliced, and `axis_name` changes nothing.
    """
    require_callable("vmap", function)

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> Any:
        arguments, results = _Arguments((args, kwargs), (in_axes, 0)), []
        count = arguments.count(axis_size)

        def body(flats: list[FlatBase]) -> list[FlatBase]:
            positional, named = arguments.of_one_example(flats)
            bound = functools.partial(function, **named) if named else function
            found = without_effects(
                "vmap", bound, *positional, shared=arguments.shared, strict=False
            )
            results.append(trees.all_as_arrays(found))
            return trees.flats_of(results[0])

        flats = [_concrete(trees.flat_of(x)) for x in arguments.arrays]
        parameters = list(map(trees.row_parameter, arguments.arrays))
        family = trees.family_of("vmap", [*arguments.arrays, *trees.flatten(arguments.shared)])
        traced, captured = trace("vmap", body, parameters, family)
        are_mapped = [len(x) == count for x in arguments.arrays] + [False] * len(captured)
        slots = traced.function.results
        with scopes.lifted():
            found = mapped(
                traced, flats + captured, BatchAxes(count, family, are_mapped, [True] * len(slots))
            )
        is_batched = batched_slots(traced.function, are_mapped)
        rest = zip(found, [is_batched[slot] for slot in slots], strict=True)

        def stack(part: PyTree, axis: int | None) -> PyTree:
            stacked = [_stacked(x, *next(rest), count, axis) for x in trees.flatten(part)]
            return trees.unflatten(part, stacked)

        return _with_axes("out_axes", out_axes, results[0], stack)

    return wrapped


def _concrete(flat: FlatBase) -> FlatBase:
    return wrap(type(flat), scopes.concrete("vmap", flat._node))


def _stacked(model: Leaf, flat: FlatBase, is_batched: bool, count: int, axis: int | None) -> Leaf:
    """One result for all `count` examples, along `axis`. For None, the result that they share."""
    x = Layout.of(model).over(flat, count)
    if axis is not None:
        return trees.like(model, moveaxis(x, 0, axis_of("vmap", axis, x.ndim)))
    if is_batched or not count:
        raise SizeError(
            "vmap(): out_axes is None for a result that may differ between the examples. Give it "
            "an axis."
        )
    return trees.like(model, x[0])
