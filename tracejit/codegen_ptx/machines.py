"""The GPU architectures that kernels are written for."""

from __future__ import annotations

import functools
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.dtypes import FLOATS, INT32, INT64, UINT32, UINT64
from tracejit.ir.kernel import Target

_ON_INTEGERS = (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)
_ATOMICS = frozenset(
    {(op, dtype) for op in _ON_INTEGERS for dtype in (INT32, UINT32, INT64, UINT64)}
    | {(ops.ADD, dtype) for dtype in FLOATS}
)
_REDUX = frozenset((op, dtype) for op in _ON_INTEGERS for dtype in (INT32, UINT32))

# The lowest version of PTX that has an architecture, and the instructions that we use on it.
VERSIONS = {
    75: "6.3", 80: "7.0", 86: "7.1", 87: "7.4", 88: "9.0", 89: "7.8", 90: "8.1",
    100: "8.6", 103: "8.8", 110: "9.0", 120: "8.7", 121: "8.8",
}  # fmt: skip
# For these, ptxas 13.0 merges two signed minima or maxima into a three-way instruction, and loses
# the negation of an operand. It also makes them out of comparisons and selections. The first
# version that has been seen not to is `_FIXED_IN`.
_MISORDERING, _FIXED_IN = range(90, 110), (13, 5)


def _target(capability: int) -> Target:
    return Target(
        f"sm_{capability}",
        lanes=32,
        atomics=_ATOMICS,
        fma=True,
        rounding=True,
        half_casts=True,
        permute=True,
        divides=True,
        gpu=True,
        warps=8,
        lane_folds=_REDUX if capability >= 80 else frozenset(),
        adds_rows=capability >= 90,
        may_misorder=True,
    )


TARGETS = {f"sm_{capability}": _target(capability) for capability in VERSIONS}


def capability_of(target: Target) -> int:
    return int(target.name.removeprefix("sm_"))


@functools.cache
def target_for(capability: int, assembler: tuple[int, ...] | None) -> Target:
    """The target for a card, given the version of its ptxas, or None if the driver assembles.

    PTX for one architecture is valid for every later one.
    """
    target = TARGETS[f"sm_{max(known for known in VERSIONS if known <= capability)}"]
    is_unaffected = capability < _MISORDERING.start or capability in VERSIONS.keys() - _MISORDERING
    is_fixed = assembler is not None and assembler >= _FIXED_IN
    return replace(target, may_misorder=False) if is_unaffected or is_fixed else target
