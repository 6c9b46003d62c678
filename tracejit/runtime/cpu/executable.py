"""A kernel in memory, the layout of its launches, and the pool of threads that run them.

The pool's code is in `pool.ll`. Its threads never run Python.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from tracejit.codegen_llvm.machines import Level
from tracejit.ir.kernel import Kernel, Role
from tracejit.runtime import system
from tracejit.runtime.cpu import jit
from tracejit.runtime.cpu.compiling import Compiled, compile_all
from tracejit.runtime.cpu.jit import Library
from tracejit.runtime.device import Buffer, Executable, Job, Runner
from tracejit.runtime.settings import MAX_THREADS

FOR_KERNELS = ("tracejit_poll", "tracejit_sleep")
_SPIN_HINTS = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}


def pool_source(triple: str) -> str:
    """The pool's LLVM IR, for the architecture and the system that `triple` names."""
    declaration, hint = _SPIN_HINTS[jit.architecture_of(triple)]
    parts = "pool.ll", "windows.ll" if "-windows-" in triple else "posix.ll"
    folder = resources.files(__package__)
    text = "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in parts)
    text = text.replace("$CLOCK", str(system.CLOCK)).replace("$THREADS", str(MAX_THREADS))
    return text.replace("$SPIN_HINT", hint) + declaration


class Pool:
    """The worker threads of the process, and the native function that launches a job on them."""

    def __init__(self) -> None:
        level = jit.host_levels()[-1]
        source = pool_source(jit.TRIPLE)
        (compiled,) = compile_all([source], level, optimises=False)
        # Workers are still inside this code when the interpreter exits.
        library = jit.Library(compiled.code, level, is_permanent=True)
        self.launch = ctypes.PYFUNCTYPE(ctypes.py_object)(library.address("new_launch_function"))()
        self._start = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_int64)(library.address("start"))
        for symbol in FOR_KERNELS:
            jit.define(symbol, library.address(symbol))
        self.size = 1  # The calling thread is worker 0.
        system.on_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self.size = 1

    def grow(self, size: int) -> None:
        """If the system refuses a thread, launches manage with those that there are."""
        while self.size < size and self._start(self.size):
            self.size += 1


the_pool = functools.cache(Pool)


class Signature(NamedTuple):
    """What launching needs to know of a kernel: its stages, and how many arguments of each kind."""

    symbols: Sequence[str]  # Of the stages.
    pointers: int
    scalars: int

    @classmethod
    def of(cls, kernel: Kernel) -> Signature:
        roles = [parameter.role for parameter in kernel.parameters]
        scalars = roles.count(Role.SCALAR)
        return cls(kernel.symbols, len(roles) - roles.count(Role.SIZE) - scalars, scalars)


class CpuExecutable(Executable):
    def __init__(self, signature: Signature, compiled: Compiled, level: Level) -> None:
        the_pool()  # Kernels call into it.
        self._library, self.from_disk = Library(compiled.code, level), compiled.from_disk
        self._stages = [self._library.address(symbol) for symbol in signature.symbols]
        self._pointers, self._scalars = signature.pointers, signature.scalars

    def bind(self, sizes: list[int], tasks: list[int], workers: int) -> Runner:
        pool = the_pool()
        workers = min(workers, max(tasks))
        stages = [word for stage in zip(self._stages, tasks, strict=True) for word in stage]
        words = [0, workers, len(tasks), *stages, *sizes]  # The job that `pool.ll` describes.
        head = struct.pack(f"={len(words)}q", *words)
        pack = struct.Struct(f"={len(head)}s{self._pointers}Q" + "8s" * self._scalars).pack
        launch = pool.launch

        def run(buffers: list[Buffer], scalars: Sequence[bytes]) -> None:
            if workers > pool.size:
                pool.grow(workers)
            addresses = []
            for buffer in buffers:
                addresses.append(buffer.address)
            launch(pack(head, *addresses, *scalars))

        def launch_jobs(jobs: bytes) -> None:
            pool.grow(workers)
            launch(jobs)

        run.job = Job(head, workers, launch_jobs, self)  # type: ignore[attr-defined]
        return run
