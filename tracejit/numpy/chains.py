"""Evaluates long chains of operations as they grow, so that a loop repeats a few short kernels.

Array scripts step through time without ever calling `eval`. Left alone, a thousand steps would be
one enormous kernel, compiled afresh for each number of steps. Fusing past a few dozen operations
gains nothing, since memory has stopped being the limit by then.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracejit._ops.nd.folds import is_broadcast
from tracejit.compiler.terms import LARGE
from tracejit.numpy.core import Array
from tracejit.runtime.evaluate import evaluate
from tracejit.runtime.history import occasion
from tracejit.runtime.settings import JitFlag, flag

LONGEST = 32
# A time step most often begins by reading its state's neighbours, and few arrays are alive there.
_LONG = LONGEST // 2
_WITHOUT_VALUES = JitFlag.SymbolicScope | JitFlag.FreezingScope


def extended(result: Array, operands: Sequence[Any]) -> Any:
    """Notes how many unevaluated operations lead to `result`, and evaluates it if they are many."""
    depth = 0
    for x in operands:
        if isinstance(x, Array) and x._depth > depth and x._view.base._node.operands:
            depth = x._depth
    result._depth = depth + 1
    if depth >= LONGEST:
        settle(result)
    return result


def before_shifting(x: Array) -> None:
    """For an array that is about to be sliced or rolled."""
    if x._depth >= _LONG:
        settle(x)


def settle(x: Array) -> None:
    """Evaluates it, unless it is a broadcast or is large. Those may never be needed whole."""
    base = x._view.base
    if not base._node.operands:
        x._depth = 0
    elif len(base) < LARGE and not flag(_WITHOUT_VALUES) and not is_broadcast(base._node):
        with occasion("a long chain of operations of tracejit.numpy"):
            evaluate(base._family.device, [base._node])
