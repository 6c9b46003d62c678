"""A kernel in memory, and the layout of its launches."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tracejit.codegen_llvm.machines import Level
from tracejit.ir.kernel import Kernel, Role
from tracejit.runtime.cpu.compiling import Compiled
from tracejit.runtime.cpu.jit import Library
from tracejit.runtime.cpu.pool import the_pool
from tracejit.runtime.device import Buffer, Executable, Job, Runner


class Signature(NamedTuple):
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
