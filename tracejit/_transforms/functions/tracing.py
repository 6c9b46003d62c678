"""Traces Python code on placeholders, for a transformation.

Meanwhile, evaluating leaves out what depends on those, and reading it raises a `TracingError`.

The derivative of a call as a whole. It keeps only the arguments, and runs the function again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import Family, FlatBase, require_device, wrap
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.gradients import detached
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff import passes
from tracejit._transforms.autodiff.traversal import fill_rules
from tracejit._transforms.capture.taped import TapedFunction, close
from tracejit._transforms.reflection import facets
from tracejit._transforms.reflection.changes import Baseline, Change
from tracejit._transforms.reflection.libraries import Owner, module_of
from tracejit._transforms.reflection.reach import Reach
from tracejit._transforms.reflection.snapshot import Snapshot, arrays_in
from tracejit._transforms.reflection.tripwire import guarded
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.function import placeholder
from tracejit.ir.graph import Node
from tracejit.runtime import recorder
from tracejit.runtime.interrupts import completely
from tracejit.runtime.recorder import TracingError, Unrecordable
from tracejit.runtime.settings import JitFlag, thread, tracers

_SCOPE = int(JitFlag.FreezingScope)


class Parameter(NamedTuple):
    dtype: DType
    size: int
    is_tracked: bool

    @classmethod
    def like(cls, array: FlatBase, size: int | None = None) -> Parameter:
        is_tracked = tracking.counted(array._node.entry) is not None
        return cls(array._dtype, len(array) if size is None else size, is_tracked)


def trace(
    operation: str,
    body: Callable[[list[Any]], Sequence[Any]],
    parameters: Sequence[Parameter],
    family: Family,
) -> tuple[TapedFunction, list[Any]]:
    """The function that `body` computes, and the arrays that it captures."""
    oldest, nodes = next(tracking.serials), []
    before = recorder.thread.transformation, thread.flags & _SCOPE
    with scopes.lifted():
        for dtype, size, is_tracked in parameters:
            nodes.append(node := placeholder(dtype, (size,)))
            if is_tracked:
                node.entry = tracking.make_entry(ops.CAST, node, family, (None,))
        try:
            recorder.thread.transformation = operation
            thread.flags |= _SCOPE
            tracers.add(oldest)
            results = body([wrap(family[node.dtype], node) for node in nodes])
        finally:
            recorder.thread.transformation = before[0]
            thread.flags = thread.flags & ~_SCOPE | before[1]
            tracers.discard(oldest)
    for result in results:
        require_device(operation, family, result)
    function, captured = close(nodes, [x._node for x in results], oldest)
    return function, [wrap(family[x.dtype], scopes.concrete(operation, x)) for x in captured]


def without_effects(
    operation: str, function: Callable[..., Any], *args: Any, shared: Any = (), strict: bool = True
) -> Any:
    """Calls a user's function, whose one call stands for many. `shared` is from outside it.

    If it changes arrays or generators from outside, they are changed back, and it raises. So it
    does for other Python values, if `strict`. A log may grow, and a cache may be filled.
    """
    snapshot = Snapshot(Reach(function, is_keyed=False), [function, shared], len(args))
    baseline, nodes = Baseline(snapshot), [array._node for array in snapshot.arrays]

    def undo() -> None:
        baseline.restore()
        for array, node in zip(snapshot.arrays, nodes, strict=True):
            array._node = node

    try:
        result = _guarded(operation, function, args, shared) if strict else function(*args)
        pairs = zip(snapshot.arrays, nodes, strict=True)
        places = [snapshot.positions[id(array)] for array, node in pairs if array._node is not node]
        matters = partial(_matters, snapshot, baseline, strict)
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


def _guarded(operation: str, function: Any, args: Sequence[Any], shared: Any) -> Any:
    """It stops before what could not be undone, such as advancing an iterator."""
    snapshot = Snapshot(Reach(function, is_keyed=True), [function, shared], len(args))
    try:
        return guarded(partial(function, *args), snapshot)
    except Unrecordable as reason:
        if recorder.is_recording():
            raise
        raise TracingError(f"{operation}(): the function cannot be traced, for {reason}.") from None


def _matters(snapshot: Snapshot, baseline: Baseline, strict: bool, change: Change) -> bool:
    holder, facet = change.reading[:2]
    if not baseline.may_have_made(change):
        return False
    if facet is facets.LOG or facet is facets.CACHE:
        added = holder[change.old[0] :] if facet is facets.LOG else change.new[1]
        return strict and bool(arrays_in(added, snapshot.positions))
    is_ours = snapshot.reach.owner(module_of(type(holder))) is Owner.OURS
    return strict or is_ours or facets.is_generator(facet)


class FunctionRule(Rule):
    """If the function `lasts` from step to step, passes through it can be cached."""

    def __init__(self, function: TapedFunction, lasts: bool = False) -> None:
        self._function, self.key = function, function.function if lasts else None

    def _again(
        self, arrays: list[FlatBase], chosen: list[bool]
    ) -> tuple[list[TapeEntry | None], list[Node], int]:
        """The entries of the chosen arguments, the results, and the first serial."""
        fill_rules()
        oldest, pairs = next(tracking.serials), list(zip(arrays, chosen, strict=True))
        with tracking.in_grad_mode(tracking.EVERYTHING):
            nodes = [tracking.fresh(x._node, x._family) if is_on else x._node for x, is_on in pairs]
            results = self._function.inline(nodes)
        inputs = [x.entry if is_on else None for x, is_on in zip(nodes, chosen, strict=True)]
        return inputs, results, oldest

    def forward(self, saved: list[Any], tangents: list[Any]) -> list[Any]:
        inputs, results, oldest = self._again(saved, [x is not None for x in tangents])
        outputs = [x.entry for x in results]
        known: dict[Any, Any] = {x: y for x, y in zip(inputs, tangents, strict=True) if x}
        passes.forward(passes.between(known, outputs, oldest), known)
        return list(map(known.get, outputs))

    def backward(self, saved: list[Any], cotangents: list[Any], wanted: list[bool]) -> list[Any]:
        inputs, results, oldest = self._again(saved, wanted)
        seeds = [(x.entry, y) for x, y in zip(results, cotangents, strict=True)]
        found: dict[Any, Any] = passes.pull_back(filter(None, inputs), seeds, oldest, None)
        return list(map(found.get, inputs))


def with_rule_of(
    function: TapedFunction, results: Sequence[FlatBase], arrays: Sequence[FlatBase], rule: Rule
) -> list[FlatBase]:
    """The function's results, of which those that it tracks get the rule's derivative."""
    tracked = with_rule(results, arrays, rule)
    pairs = zip(function.function.results, tracked, strict=True)
    return [x if function.may_be_tracked(slot) else detached(x) for slot, x in pairs]


def call(function: TapedFunction, arrays: Sequence[Any], family: Family) -> list[Any]:
    """The results, which keep nothing but the arguments for their derivatives."""
    with tracking.in_grad_mode(tracking.NOTHING):
        results = [wrap(family[x.dtype], x) for x in function.inline([x._node for x in arrays])]
    return with_rule_of(function, results, arrays, FunctionRule(function))
