"""`scan` and `checkpoint`, for long computations.

Both mean just what plain Python would do. So where a function cannot be traced, because it reads
values or has effects, that is what they do.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tracejit._ops.flat import evaluation, tracking
from tracejit._ops.flat.arguments import require_callable
from tracejit._ops.flat.base import FlatBase, Nested, an_instance, require_size, wrap
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import PyTree, children_of, leaves, map_pairs
from tracejit._transforms.autodiff.traversal import compute_soon
from tracejit._transforms.capture.taped import TapedFunction
from tracejit._transforms.functions import tracing
from tracejit._transforms.functions.tracing import Parameter, trace, without_effects
from tracejit.functional import trees
from tracejit.functional.trees import Function, Layout
from tracejit.numpy import broadcast_to, empty, stack
from tracejit.numpy.core import asarray
from tracejit.numpy.promotion import device_name
from tracejit.runtime.context import thread
from tracejit.runtime.recorder import TracingError

_NUMBERS = (int, float, complex)
_STEPS_AT_ONCE = 512  # Of the traced function, roughly, between two evaluations.
_MOST_AT_ONCE = 32  # Iterations.


def _cut_here(flats: Sequence[FlatBase]) -> list[FlatBase]:
    """The same values, marked so that a derivative pass evaluates its work on reaching them."""
    if thread.transformation is not None:
        return list(flats)
    pairs = [(x, tracking.if_tracked(x._node.entry)) for x in flats]
    found = [
        wrap(type(x), tracking.fresh(x._node, x._family)) if entry else x for x, entry in pairs
    ]
    tracking.end_iteration([x._node for x, (_, entry) in zip(found, pairs, strict=True) if entry])
    return found


def checkpoint(function: Function, *, static_argnums: int | Sequence[int] = ()) -> Function:
    """The same function, except that it keeps only its arguments for its derivative.

    A pass computes the rest again, which trades time for memory. Arguments that are no arrays are
    passed on as they are, so `static_argnums` changes nothing.
    """
    require_callable("checkpoint", function)

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> PyTree:
        if tracking.tape.references and tracking.is_on() and thread.scope is None:
            with suppress(TracingError):
                return _checkpointed(function, args, kwargs)
        return function(*args, **kwargs)

    return wrapped


def _checkpointed(
    function: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> PyTree:
    """Traces `function` and calls the trace, whose derivative recomputes it from the arguments."""
    models, results = trees.flatten((args, kwargs)), []

    def body(flats: list[FlatBase]) -> list[FlatBase]:
        positional, named = trees.from_flats((args, kwargs), flats)
        arrays = trees.flatten((positional, named))
        nodes = [x._node for x in leaves(arrays)]
        bound = functools.partial(function, **named) if named else function
        results.append(without_effects("checkpoint", bound, *positional, shared=(args, kwargs)))
        if nodes != [x._node for x in leaves(arrays)]:
            raise TracingError("It changes an argument in place.")
        return trees.flats_of(results[0])

    flats, family = list(map(trees.flat_of, models)), trees.family_of("checkpoint", models)
    traced, captured = trace("checkpoint", body, list(map(Parameter.like, flats)), family)
    found = _cut_here(tracing.call(traced, flats + captured, family))
    for x in flats if any(y._node.entry for y in found) else ():
        compute_soon(x)
    return trees.from_flats(results[0], found)


def scan(
    function: Function,
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int = 1,
) -> tuple[Any, Any]:
    """`carry, y = function(carry, x)` for each `x` along the first axis of `xs`, from `init` on.

    Returns the last carry, and the `y` stacked. The carry must keep its structure, shapes and
    types, except that a Python number or a flat array of size 1 adapts. The function runs at most
    three times. `length` is needed only without `xs`, and `unroll` changes nothing.
    """
    require_callable("scan", function)
    xs = trees.all_as_arrays(xs)
    lengths = {len(x) if x.ndim else None for x in map(asarray, trees.flatten(xs))}
    lengths |= set() if length is None else {int(require_size("scan", "length", length))}
    if len(lengths) != 1 or (count := lengths.pop()) is None:
        raise SizeError(
            f"scan(): length is {length}, and xs has the shapes "
            f"{[x.shape for x in trees.flatten(xs)]}. Give all one first extent, or pass length."
        )
    loop = _Scan(function, xs, range(count)[:: -1 if reverse else 1])
    if count and any(map(_adapts, _values(init))):
        init = loop.step(init)
    if thread.scope is None:
        try:
            return loop.traced(init)
        except TracingError:
            if not count:
                raise
    return loop.plain(init)


def _values(tree: PyTree) -> list[object]:
    """Every leaf of a tree, whether it is an array or not."""
    children = children_of(tree)
    return [tree] if children is None else [x for _, child in children for x in _values(child)]


def _adapts(value: object) -> bool:
    """Whether an initial carry takes the dtype or shape that the function returns for it."""
    return isinstance(value, _NUMBERS) or (isinstance(value, FlatBase) and len(value) == 1)


class _Body(NamedTuple):
    """One iteration, traced. It takes the carry, a slice of `xs`, and what it captured."""

    function: TapedFunction
    captured: list[FlatBase]
    family: Family
    carry: PyTree  # What the function returned when it was traced.
    y: PyTree


class _Scan:
    """One call of `scan`. `order` has the indices of the iterations that are still to run."""

    def __init__(self, function: Function, xs: PyTree, order: range) -> None:
        self._function, self._xs, self._order = function, xs, order
        self._models = trees.flatten(xs)
        self._rows = list(map(asarray, self._models))
        self._taken: dict[int, PyTree] = {}  # The `y` of each iteration that has run as Python.

    def _checked(self, result: object) -> tuple[PyTree, PyTree]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise OperandError(
                f"scan(): the function returned {an_instance(result)}. It must return a pair, as "
                "in (carry, None)."
            )
        return result[0], trees.all_as_arrays(result[1])

    def step(self, carry: PyTree) -> PyTree:
        """Runs the next iteration as plain Python, and returns the new carry."""
        index, self._order = self._order[0], self._order[1:]
        row = map(trees.like, self._models, [x[index] for x in self._rows])
        result = self._function(
            trees.as_arrays(carry, (np.ndarray,)), trees.unflatten(self._xs, row)
        )
        carry, self._taken[index] = self._checked(result)
        return carry

    def plain(self, carry: PyTree) -> tuple[PyTree, PyTree]:
        """Runs the remaining iterations as plain Python."""
        while self._order:
            carry = self.step(carry)
        found, carry = self._taken, trees.all_as_arrays(carry)
        columns = zip(*[trees.flatten(found[index]) for index in sorted(found)], strict=True)
        stacked = [trees.like(x[0], stack(list(map(trees.as_ndarray, x)))) for x in columns]
        return carry, trees.unflatten(found.get(0), stacked)

    def _trace(self, carry: PyTree, is_tracked: bool) -> _Body:
        """Traces one iteration. With `is_tracked`, every float array of the carry is tracked."""
        models, results = trees.flatten(carry), list[PyTree]()

        def body(flats: list[FlatBase]) -> list[FlatBase]:
            row = trees.rows_like(self._models, self._rows, flats[len(models) :])
            given = trees.from_flats(carry, flats[: len(models)])
            found = without_effects("scan", self._function, given, trees.unflatten(self._xs, row))
            following, y = self._checked(found)
            results.extend([_aligned(carry, trees.all_as_arrays(following)), y])
            return trees.flats_of(results)

        flats = list(map(trees.flat_of, models))
        parameters = [Parameter(x._dtype, len(x), is_tracked and x._dtype.is_float) for x in flats]
        parameters += map(trees.row_parameter, self._rows)
        family = trees.family_of("scan", [*models, *self._rows])
        return _Body(*trace("scan", body, parameters, family), family, *results)

    def traced(self, init: PyTree) -> tuple[PyTree, PyTree]:
        """Runs the remaining iterations from one trace, or two if the carry has to adapt."""
        carry = trees.all_as_arrays(init)
        is_tracked = tracking.is_on() and bool(tracking.tape.references)
        body = self._trace(carry, is_tracked)
        if _layouts(body.carry) != _layouts(carry):
            carry = _adapted(init, body.carry)
            body = self._trace(carry, is_tracked)
        for old, new in zip(_layouts(carry), _layouts(body.carry), strict=True):
            if old != new:
                raise SizeError(
                    f"scan(): the carry goes in as {old.dtype} of shape {old.shape}, and comes out "
                    f"as {new.dtype} of shape {new.shape}. Give init the second type and shape."
                )
        return self._run(body, trees.flats_of(carry))

    def _run(self, body: _Body, state: list[FlatBase]) -> tuple[PyTree, PyTree]:
        """Inlines the body for each iteration, and evaluates every few so that kernels repeat."""
        family, steps = body.family, len(body.function.function.steps)
        at_once = min(max(_STEPS_AT_ONCE // (steps or 1), 1), _MOST_AT_ONCE)
        layouts, count = _layouts(body.y), len(self._order) + len(self._taken)
        ys = [empty((count, *x.shape), x.dtype, device=device_name(family)) for x in layouts]
        for index, taken in self._taken.items():
            for y, value in zip(ys, trees.flatten(taken), strict=True):
                y[index] = trees.as_ndarray(value)
        for done, index in enumerate(self._order, 1):
            given = [*state, *[trees.flat_of(x[index]) for x in self._rows], *body.captured]
            found = [
                wrap(family[x.dtype], x) for x in body.function.inline([x._node for x in given])
            ]
            state, row = found[: len(state)], found[len(state) :]
            for y, layout, flat in zip(ys, layouts, row, strict=True):
                y[index] = layout.over(flat)
            if done % at_once == 0 and done < len(self._order) and thread.transformation is None:
                state = _cut_here(state)
                evaluation.eval(state, ys)
        carry = trees.from_flats(body.carry, state)
        return carry, trees.unflatten(body.y, map(trees.like, trees.flatten(body.y), ys))


def _layouts(tree: PyTree) -> list[Layout]:
    return list(map(Layout.of, trees.flatten(tree)))


def _aligned(carry: PyTree, following: PyTree) -> PyTree:
    """The next carry, `following`, with its entries in the order that they have in `carry`."""

    def leaf(old: object, new: object) -> PyTree:
        count = len(trees.flatten(old))
        if count != len(trees.flatten(new)) or not (count or old == new):
            raise OperandError(
                f"scan(): the carry has {an_instance(old)} going in, and {an_instance(new)} coming "
                "out. Keep its structure, and only change arrays and numbers."
            )
        return new

    return map_pairs("scan", leaf, carry, following)


def _adapted(init: PyTree, following: PyTree) -> PyTree:
    """`init`, adapted to the carry `following` that the function returns for it.

    Python numbers take the dtype and shape that come out, and flat arrays of size 1 the shape.
    """

    def leaf(old: object, new: object) -> PyTree:
        if _adapts(old):
            layout = Layout.of(new)
            x = trees.as_ndarray(old) if isinstance(old, FlatBase) else asarray(old, layout.dtype)
            return trees.like(new, broadcast_to(x, layout.shape)) if not x.ndim else old
        if isinstance(old, Nested) and type(new) is type(old):
            return trees.unflatten(old, map(leaf, trees.flatten(old), trees.flatten(new)))
        return trees.all_as_arrays(old)

    return map_pairs("scan", leaf, init, following)
