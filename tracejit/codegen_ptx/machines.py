"""The GPU architectures that kernels are written for."""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.dtypes import FLOATS, INT32, INT64, UINT32, UINT64
from tracejit.ir.target import Target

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
    )


TARGETS = {f"sm_{capability}": _target(capability) for capability in VERSIONS}


def capability_of(target: Target) -> int:
    return int(target.name.removeprefix("sm_"))
