"""The threads that run kernels. Their code is in `pool.ll`; they never run Python."""

from __future__ import annotations

import ctypes
import functools
import os
import time
from importlib import resources

from tracejit.runtime.cpu import jit
from tracejit.runtime.cpu.compiling import compile_all
from tracejit.runtime.settings import MAX_THREADS

_SPIN_HINTS = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}


def pool_source(architecture: str) -> str:
    declaration, hint = _SPIN_HINTS[architecture]
    text = resources.files(__package__).joinpath("pool.ll").read_text()
    text = text.replace("$CLOCK", str(time.CLOCK_MONOTONIC)).replace("$THREADS", str(MAX_THREADS))
    return text.replace("$SPIN_HINT", hint) + declaration


class Pool:
    def __init__(self) -> None:
        level = jit.host_levels()[-1]
        source = pool_source(level.architecture)
        (compiled,) = compile_all([source], level, optimises=False)
        # Workers are still inside this code when the interpreter exits.
        library = jit.Library(compiled.code, level, is_permanent=True)
        self.launch = ctypes.PYFUNCTYPE(ctypes.py_object)(library.address("new_launch_function"))()
        self._start = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_int64)(library.address("start"))
        jit.define("tracejit_poll", library.address("tracejit_poll"))
        self.size = 1  # The calling thread is worker 0.
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.size = 1

    def grow(self, size: int) -> None:
        """If the system refuses a thread, launches manage with those that there are."""
        while self.size < size and self._start(self.size):
            self.size += 1


the_pool = functools.cache(Pool)
