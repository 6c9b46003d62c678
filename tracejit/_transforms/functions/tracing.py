"""Traces Python code on placeholders into a `TapedFunction`, and differentiates calls of one.

During the trace, evaluation skips whatever depends on a placeholder, and reading such an array
raises a `TracingError`. The derivative of a call keeps only the arguments, and recomputes the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase, require_device, wrap
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.gradients import detached
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff import passes
from tracejit._transforms.capture.taped import TapedFunction, close
from tracejit._transforms.reflection import accessors
from tracejit._transforms.reflection.changes import Baseline, Change
from tracejit._transforms.reflection.libraries import Owner, module_of
from tracejit._transforms.reflection.obstacles import call_avoiding_obstacles
from tracejit._transforms.reflection.policy import WalkPolicy
from tracejit._transforms.reflection.snapshot import Snapshot, arrays_in
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.function import placeholder
from tracejit.ir.graph import Node
from tracejit.runtime import recorder
from tracejit.runtime.context import EVERYTHING, NOTHING, JitFlag, thread, tracers
from tracejit.runtime.interrupts import completely
from tracejit.runtime.recorder import TracingError, Unrecordable

T = TypeVar("T")

_SCOPE = int(JitFlag.FreezingScope)


class Parameter(NamedTuple):
    """The abstract value of one flat argument."""

    dtype: DType
    size: int
    is_tracked: bool

    @classmethod
    def like(cls, array: FlatBase, size: int | None = None) -> Parameter:
        is_tracked = tracking.if_tracked(array._node.entry) is not None
        return cls(array._dtype, len(array) if size is None else size, is_tracked)


def trace(
    operation: str,
    body: Callable[[list[FlatBase]], Sequence[FlatBase]],
    parameters: Sequence[Parameter],
    family: Family,
) -> tuple[TapedFunction, list[FlatBase]]:
    """The function that `body` computes, and the arrays from outside that it closes over."""
    oldest, nodes = next(tracking.serials), []
    before = thread.transformation, thread.flags & _SCOPE
    with scopes.lifted():
        for dtype, size, is_tracked in parameters:
            nodes.append(node := placeholder(dtype, (size,)))
            if is_tracked:
                node.entry = tracking.make_entry(ops.CAST, node, family, (None,))
        try:
            thread.transformation = operation
            thread.flags |= _SCOPE
            tracers.add(oldest)
            results = body([wrap(family[node.dtype], node) for node in nodes])
        finally:
            thread.transformation = before[0]
            thread.flags = thread.flags & ~_SCOPE | before[1]
            tracers.discard(oldest)
    for result in results:
        require_device(operation, family, result)
    function, captured = close(nodes, [x._node for x in results], oldest)
    return function, [wrap(family[x.dtype], scopes.concrete(operation, x)) for x in captured]


def without_effects(
    operation: str,
    function: Callable[..., T],
    *args: object,
    shared: object = (),
    strict: bool = True,
) -> T:
    """Returns `function(*args)`, a call that stands for many and so may have no side effects.

    If it changes arrays or generators that it closes over or that are in `shared`, they are changed
    back, and this raises. With `strict`, the same goes for other Python values, except that a log
    may grow and a cache may be filled.
    """
    snapshot = Snapshot(WalkPolicy(function, is_keyed=False), [function, shared], len(args))
    baseline, nodes = Baseline(snapshot), [array._node for array in snapshot.arrays]

    def undo() -> None:
        baseline.restore()
        for array, node in zip(snapshot.arrays, nodes, strict=True):
            array._node = node

    try:
        result = _call_traceable(operation, function, args, shared) if strict else function(*args)
        pairs = zip(snapshot.arrays, nodes, strict=True)
        places = [snapshot.positions[id(array)] for array, node in pairs if array._node is not node]
        matters = partial(_is_forbidden, snapshot, baseline, strict)
        places += [change.reading.position for change in filter(matters, baseline.changes())]
        if places:
            raise TracingError(
                f"{operation}(): the function changes {snapshot.path_at(places[0])!r}, which is "
                "from outside it, and it runs only once. Pass that in and return it, and draw "
                "random numbers beforehand."
            )
    except TracingError:
        completely(undo)
        raise
    return result


def _call_traceable(
    operation: str, function: Callable[..., T], args: Sequence[object], shared: object
) -> T:
    """Calls `function`, but raises before what cannot be undone, such as advancing an iterator."""
    snapshot = Snapshot(WalkPolicy(function, is_keyed=True), [function, shared], len(args))
    try:
        return call_avoiding_obstacles(partial(function, *args), snapshot)
    except Unrecordable as reason:
        if recorder.is_recording():
            raise
        raise TracingError(f"{operation}(): the function cannot be traced, for {reason}.") from None


def _is_forbidden(snapshot: Snapshot, baseline: Baseline, strict: bool, change: Change) -> bool:
    holder, accessor = change.reading[:2]
    if not baseline.may_have_made(change):
        return False
    if accessor is accessors.LOG or accessor is accessors.CACHE:
        added = holder[change.old[0] :] if accessor is accessors.LOG else change.new[1]
        return strict and bool(arrays_in(added, snapshot.positions))
    is_ours = snapshot.policy.owner(module_of(type(holder))) is Owner.OURS
    return strict or is_ours or accessors.is_generator(accessor)


class FunctionRule(Rule):
    """Differentiates a call by inlining the function again, with tracking on.

    If the function `lasts` from step to step, passes through it can be cached.
    """

    def __init__(self, function: TapedFunction, lasts: bool = False) -> None:
        self._function, self.key = function, function.function if lasts else None

    def _recompute(
        self, arrays: list[FlatBase], chosen: list[bool]
    ) -> tuple[list[TapeEntry | None], list[Node], int]:
        """Inlines the function, tracking the `chosen` arguments.

        Returns their tape entries, the results, and the serial number where this tape begins.
        """
        oldest, pairs = next(tracking.serials), list(zip(arrays, chosen, strict=True))
        with tracking.in_grad_mode(EVERYTHING):
            nodes = [tracking.fresh(x._node, x._family) if is_on else x._node for x, is_on in pairs]
            results = self._function.inline(nodes)
        inputs = [x.entry if is_on else None for x, is_on in zip(nodes, chosen, strict=True)]
        return inputs, results, oldest

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
        inputs, results, oldest = self._recompute(saved, [x is not None for x in tangents])
        outputs = [x.entry for x in results]
        known = {x: y for x, y in zip(inputs, tangents, strict=True) if x and y is not None}
        passes.forward(passes.between(known, outputs, oldest), known)
        return list(map(known.get, outputs))

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase | None], wanted: list[bool]
    ) -> list[FlatBase | None]:
        inputs, results, oldest = self._recompute(saved, wanted)
        seeds = [(x.entry, y) for x, y in zip(results, cotangents, strict=True)]
        found = passes.pull_back(filter(None, inputs), seeds, oldest, None)
        return [None if x is None else found.get(x) for x in inputs]


def with_rule_of(
    function: TapedFunction, results: Sequence[FlatBase], arrays: Sequence[FlatBase], rule: Rule
) -> list[FlatBase]:
    """`results`, with `rule` as their derivative, except those that `function` never tracks."""
    tracked = with_rule(results, arrays, rule)
    pairs = zip(function.function.results, tracked, strict=True)
    return [x if function.may_be_tracked(slot) else detached(x) for slot, x in pairs]


def call(function: TapedFunction, arrays: Sequence[FlatBase], family: Family) -> list[FlatBase]:
    """Applies `function` to `arrays`. The tape keeps only those, as for `checkpoint`."""
    with tracking.in_grad_mode(NOTHING):
        results = [wrap(family[x.dtype], x) for x in function.inline([x._node for x in arrays])]
    return with_rule_of(function, results, arrays, FunctionRule(function))
