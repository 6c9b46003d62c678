"""A report of where time goes, and annotations for NVIDIA's profilers.

Without the package `nvtx`, ranges and marks do nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ContextDecorator
from importlib import import_module
from types import ModuleType

from tracejit._ops.flat import evaluation
from tracejit._ops.flat.arguments import require_callable
from tracejit._ops.flat.base import an_instance
from tracejit._ops.flat.errors import OperandError
from tracejit.ir.text import printable
from tracejit.runtime import timing
from tracejit.runtime.context import thread
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.evaluate import lock
from tracejit.runtime.recorder import is_recording

_DOMAIN = "tracejit"


def time_report(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> timing.TimeReport:
    """Calls a function, and gives a table of where its time went, by your source lines.

    It tells tracing, compiling, kernels and waiting apart, and why each kernel was compiled. What
    the function returns or scatters is evaluated too.
    """
    require_callable("time_report", function)
    if is_recording() or thread.scope is not None:
        raise RuntimeError(
            "time_report(): a frozen function or a body is traced once, and not timed. Make the "
            "report outside it."
        )

    def evaluated() -> object:
        evaluation.eval(result := function(*args, **kwargs))
        return result

    return timing.measure(evaluated, evaluation.sync_thread)


@functools.cache
def _nvtx() -> ModuleType | None:
    try:
        return import_module("nvtx")
    except ImportError:
        return None


def _checked(operation: str, message: object) -> str:
    if not isinstance(message, str):
        raise OperandError(f"{operation}(): the message is {an_instance(message)}. Pass a string.")
    return printable(message)  # NVTX takes a C string.


def profile_mark(message: str, /) -> None:
    """Puts a mark on the host's timeline."""
    message = _checked("profile_mark", message)
    if nvtx := _nvtx():
        nvtx.mark(message, domain=_DOMAIN)


class profile_range(ContextDecorator):
    """A `with` block, or a decorator, that names a stretch of the host's timeline."""

    def __init__(self, message: str, /) -> None:
        self._message = _checked("profile_range", message)

    def __enter__(self) -> None:
        if nvtx := _nvtx():
            nvtx.push_range(self._message, domain=_DOMAIN)

    def __exit__(self, *exception: object) -> None:
        if nvtx := _nvtx():
            nvtx.pop_range(domain=_DOMAIN)


class profile_enable(ContextDecorator):
    """A `with` block during which a CUDA profiler collects. Without a GPU it does nothing."""

    _open = 0  # The profiler has one switch for the process, so only the outermost block counts.

    @staticmethod
    def _count(change: int) -> None:
        with lock:
            count = profile_enable._open + change
            if not (count and profile_enable._open) and not CUDA.obstacle():
                from tracejit.runtime.cuda.driver import switch_profiler

                switch_profiler(CUDA.card, bool(count))
            profile_enable._open = count

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *exception: object) -> None:
        self._count(-1)
