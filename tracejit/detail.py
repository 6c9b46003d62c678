"""The few names from Dr.Jit's `detail` module that programs use, and that have a meaning here."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from tracejit._ops.flat.base import ArrayBase, Typed, require_member, require_type
from tracejit._ops.flat.create import full
from tracejit._ops.flat.errors import OperandError
from tracejit.ir.reductions import COMBINE, ReduceOp, identity
from tracejit.runtime.cuda import CUDA, driver

__all__ = [
    "can_scatter_reduce", "cuda_compute_capability", "cuda_version", "llvm_version",
    "reduce_identity", "scoped_rtld_deepbind",
]  # fmt: skip


def can_scatter_reduce(dtype: type[ArrayBase], op: ReduceOp, /) -> bool:
    """Whether `scatter_reduce` takes this operation for the elements of an array type."""
    require_type("can_scatter_reduce", dtype)
    combine = COMBINE.get(require_member("can_scatter_reduce", ReduceOp, op))
    return combine is None or dtype._dtype in combine.accepts


def reduce_identity(dtype: type[Typed], op: ReduceOp, size: int = 1, /) -> Typed:
    """An array of that width, each of whose elements leaves any other unchanged under `op`."""
    require_type("reduce_identity", dtype)
    combine = COMBINE.get(require_member("reduce_identity", ReduceOp, op))
    if combine is None or dtype._dtype not in combine.accepts:
        usable = ", ".join(x.name for x in COMBINE if can_scatter_reduce(dtype, x))
        raise OperandError(
            f"reduce_identity(): {op.name} has no identity for {dtype.__name__}. Use one of "
            f"{usable}."
        )
    return full(dtype, identity(combine, dtype._dtype), size)


def llvm_version() -> tuple[int, int, int]:
    """The version of the LLVM that compiles for the CPU."""
    return tuple(import_module("llvmlite.binding").llvm_version_info)


def cuda_version() -> tuple[int, int]:
    """The newest version of CUDA that the driver supports. It raises if there is no GPU."""
    driver.card_count()
    version = driver.check(driver.bindings("driver").cuDriverGetVersion(), "asking for its version")
    return version // 1000, version % 1000 // 10


def cuda_compute_capability() -> int:
    """The compute capability of the chosen GPU, such as 90. It raises if there is no GPU."""
    return driver.find_card(CUDA.index)[1]


@contextmanager
def scoped_rtld_deepbind() -> Iterator[None]:
    """A `with` block whose imports prefer their own native symbols, where the system allows it.

    tracejit itself needs none: its LLVM is hidden from other libraries.
    """
    before = sys.getdlopenflags()
    sys.setdlopenflags(before | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        yield
    finally:
        sys.setdlopenflags(before)
