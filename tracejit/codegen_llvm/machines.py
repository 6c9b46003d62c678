"""The kinds of CPU that kernels are written for."""

from __future__ import annotations

from typing import Any, NamedTuple

from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT32, FLOAT64, INTEGERS
from tracejit.ir.kernel import Target

# `atomicrmw` has no multiplication, and its floating-point minimum and maximum drop NaN.
_ATOMICS = frozenset(
    {(op, t) for op in (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR) for t in INTEGERS}
    | {(ops.ADD, FLOAT32), (ops.ADD, FLOAT64)}
)


class Level(NamedTuple):
    """A level of an instruction set, such as AVX2."""

    target: Target
    architecture: str
    cpu: str  # LLVM's name for the least CPU of this level.
    needs: tuple[str, ...]  # The features by which a host is seen to have it.


def _level(name: str, lanes: int, architecture: str, cpu: str, needs: str, **has: Any) -> Level:
    has["extremes"] = architecture != "x86_64"
    return Level(Target(name, lanes, _ATOMICS, **has), architecture, cpu, tuple(needs.split()))


_MODERN = {"fma": True, "rounding": True, "half_casts": True}
_AVX = {**_MODERN, "permute": True}
_AVX2 = "avx2 bmi bmi2 f16c fma lzcnt movbe"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"

# The widest of each architecture comes first.
LEVELS = {
    level.target.name: level
    for level in (
        _level("avx512", 16, "x86_64", "x86-64-v4", _AVX512, **_AVX, compress=True, registers=32),
        _level("avx2", 8, "x86_64", "x86-64-v3", _AVX2, **_AVX),
        _level("sse4.2", 4, "x86_64", "x86-64-v2", "sse4.2 popcnt cx16", rounding=True),
        _level("sse2", 4, "x86_64", "x86-64", ""),
        _level("neon", 4, "aarch64", "generic", "", **_MODERN, registers=32),
    )
}
