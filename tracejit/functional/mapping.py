"""`vmap`: which arrays are mapped, and along which axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tracejit._ops.flat import scopes
from tracejit._ops.flat.arguments import as_integer, require_callable, shown
from tracejit._ops.flat.base import FlatBase, describe, require_size, wrap
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.trees import children_of, rebuilt
from tracejit._ops.nd.axes import axis_of
from tracejit._transforms.functions.batching import Mapping, batched_slots, mapped
from tracejit._transforms.functions.tracing import trace, without_effects
from tracejit.functional import trees
from tracejit.functional.trees import Layout
from tracejit.numpy import moveaxis
from tracejit.numpy.core import asarray

Function = Callable[..., Any]


def _with_axes(
    name: str, axes: object, tree: object, visit: Callable[[Any, int | None], Any]
) -> Any:
    """The tree, with what `visit` gives for each part that has an axis or None in `axes`."""
    if axes is None or as_integer(axes) is not None:
        return visit(tree, None if axes is None else as_integer(axes))
    given, children = dict(children_of(axes) or ()), children_of(tree)
    if children_of(axes) is None or children is None or given.keys() != dict(children).keys():
        entries = "" if children is None else f" with the entries {[key for key, _ in children]}"
        raise OperandError(
            f"vmap(): {name} has {shown(axes)} for a {describe(tree)}{entries}. Give an integer, "
            "None, or one of those for each entry."
        )
    return rebuilt(tree, [_with_axes(name, given[key], x, visit) for key, x in children])


class _Arguments:
    """Those of one call. Each array that is mapped has its axis moved to the front."""

    def __init__(self, tree: Any, axes: Any) -> None:
        self.arrays: list[Any] = []
        self.shared: list[Any] = []
        self._models: list[Any] = []
        self._axes, self._tree = axes, _with_axes("in_axes", axes, tree, self._note)

    def _note(self, part: Any, axis: int | None) -> Any:
        if axis is None:
            self.shared.append(part)
            return part
        part = trees.all_as_arrays(part)
        for x in trees.flatten(part):
            array = asarray(x)
            self.arrays.append(moveaxis(array, axis_of("vmap", axis, array.ndim), 0))
            self._models.append(x)
        return part

    def count(self, given: Any) -> int:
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
        rows = zip(self._models, self.arrays, flats, strict=True)
        found = iter(
            [trees.like(m, Layout(x.dtype, x.shape[1:]).over(flat)) for m, x, flat in rows]
        )

        def fill(part: Any, axis: int | None) -> Any:
            return part if axis is None else trees.unflatten(part, found)

        return _with_axes("in_axes", self._axes, self._tree, fill)


def vmap(
    function: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
) -> Function:
    """A function that applies this one to each slice of its arguments, and stacks the results.

    The function is traced once, and its graph is widened by an axis. `in_axes` has the axis to
    slice, or None to share the value: one for all arguments, or for each, down to each array.
    Keyword arguments are sliced along axis 0. `out_axes` says in the same way where the new axis
    goes. `axis_size` is needed only if nothing is sliced, and `axis_name` changes nothing.
    """
    require_callable("vmap", function)

    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arguments, results = _Arguments((args, kwargs), (in_axes, 0)), []
        count = arguments.count(axis_size)

        def body(flats: list[FlatBase]) -> list[Any]:
            positional, named = arguments.of_one_example(flats)
            bound = functools.partial(function, **named) if named else function
            found = without_effects(
                "vmap", bound, *positional, shared=arguments.shared, strict=False
            )
            results.append(trees.all_as_arrays(found))
            return list(map(trees.flat_of, trees.flatten(results[0])))

        flats = [_concrete(trees.flat_of(x)) for x in arguments.arrays]
        parameters = list(map(trees.row_parameter, arguments.arrays))
        family = trees.family_of("vmap", [*arguments.arrays, *trees.flatten(arguments.shared)])
        traced, captured = trace("vmap", body, parameters, family)
        are_mapped = [len(x) == count for x in arguments.arrays] + [False] * len(captured)
        slots = traced.function.results
        with scopes.lifted():
            found = mapped(
                traced, flats + captured, Mapping(count, family, are_mapped, [True] * len(slots))
            )
        is_batched = batched_slots(traced.function, are_mapped)
        rest = zip(found, [is_batched[slot] for slot in slots], strict=True)

        def stack(part: Any, axis: int | None) -> Any:
            stacked = [_stacked(x, *next(rest), count, axis) for x in trees.flatten(part)]
            return trees.unflatten(part, stacked)

        return _with_axes("out_axes", out_axes, results[0], stack)

    return wrapped


def _concrete(flat: Any) -> Any:
    return wrap(type(flat), scopes.concrete("vmap", flat._node))


def _stacked(model: Any, flat: FlatBase, is_batched: bool, count: int, axis: int | None) -> Any:
    x = Layout.of(model).over(flat, count)
    if axis is not None:
        return trees.like(model, moveaxis(x, 0, axis_of("vmap", axis, x.ndim)))
    if is_batched or not count:
        raise SizeError(
            "vmap(): out_axes is None for a result that may differ between the examples. Give it "
            "an axis."
        )
    return trees.like(model, x[0])
