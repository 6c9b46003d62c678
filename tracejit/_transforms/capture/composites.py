"""Makes one node, and one step of the tape, of a library function that records many.

Such a *composite* is traced once for each signature. Its `Function` is only inlined when a plan is
made, and its tape when a pass runs its rules, so that a warm call costs the same however long it
is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat import reads, scopes, tracking
from tracejit._ops.flat.base import FlatBase, count_operation, wrap
from tracejit._ops.flat.custom_derivatives import attach
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.capture.taped import TapedFunction, close
from tracejit.ir import ops
from tracejit.ir.function import APPLY, OUTPUT, placeholder
from tracejit.runtime.context import NOTHING, JitFlag, thread
from tracejit.runtime.lines import user_location
from tracejit.runtime.lru import LruCache
from tracejit.runtime.settings import DEBUGGING, OBSERVING

# From a value that says what to do, and flat arrays, to flat arrays. It has no effects.
Formula = Callable[[Any, Sequence[Any]], list[Any]]

# Whatever else is tracing wants the operations themselves.
_NEVER = int(JitFlag.SymbolicScope | JitFlag.FreezingScope) | DEBUGGING
_CAPACITY, _SURCHARGE = 200_000, 50  # In steps.
# A line that has had so many signatures, as where sizes keep changing, has further ones traced as
# they come, until one has come up so often.
_FEW_SIGNATURES, _WORTH_TRACING = 8, 32


class _Composite(NamedTuple):
    taped: TapedFunction
    classes: list[type[FlatBase]]  # Of the results.


_composites: LruCache[_Composite] = LruCache(_CAPACITY)
_misses: LruCache[list[int]] = LruCache(4096)  # By a line, and by the hash of a signature.


def composite(formula: Formula, options: Hashable, arrays: Sequence[Any]) -> list[Any]:
    """`formula(options, arrays)`, as one node and one tape entry where that is possible."""
    family, grad_mode = arrays[0]._family, thread.grad_mode
    if thread.flags & _NEVER or grad_mode.is_selective or thread.scope or not family.is_traced:
        return formula(options, arrays)
    nodes = [array._node for array in arrays]
    sources = tuple([None if grad_mode is NOTHING else x.entry for x in nodes])
    line = (formula, user_location())
    key = (
        line,
        options,
        thread.flags & ~OBSERVING,
        *map(type, arrays),
        *[(node.shape, source is None) for node, source in zip(nodes, sources, strict=True)],
    )
    with scopes.lock:
        if (found := _composites.get(key)) is None:
            if _count(line) > _FEW_SIGNATURES and _count(hash(key)) < _WORTH_TRACING:
                return formula(options, arrays)
            found = _traced(formula, options, arrays, sources)
            _composites.add(key, found, _SURCHARGE + len(found.taped.function.steps))
    taped, classes = found
    results = taped.function.applied(nodes, next(reads.timestamps))
    if taped.tape:
        like = max(results, key=lambda node: node.shape)
        family = next(filter(None, sources)).family
        producer = tracking.make_entry(APPLY, like, family, sources, (*nodes,), taped)
        for node, slot, cls in zip(results, taped.function.results, classes, strict=True):
            if node.op is OUTPUT and node.entry is None and slot in taped.entries:
                attach(node, producer, slot, cls._family)
    outputs = list(map(wrap, classes, results))
    count_operation(outputs[0])
    return outputs


def _count(key: Hashable) -> int:
    """Counts a miss of the cache under this key, and returns the count."""
    counter = _misses.get(key) or _misses.add(key, [0], 1)
    counter[0] += 1
    return counter[0]


def _traced(
    formula: Formula,
    options: Hashable,
    arrays: Sequence[FlatBase],
    sources: Sequence[TapeEntry | None],
) -> _Composite:
    oldest, nodes = next(tracking.serials), []
    for array, source in zip(arrays, sources, strict=True):
        nodes.append(node := placeholder(array._dtype, array._node.shape))
        if source is not None:
            node.entry = tracking.make_entry(ops.CAST, node, source.family, (None,))
    results = formula(options, list(map(wrap, map(type, arrays), nodes)))
    taped, _ = close(nodes, [x._node for x in results], oldest, captures=False)
    taped.function.runs_once = False
    return _Composite(taped, list(map(type, results)))
