"""The CPU as a device: `memory` for buffers, `jit` for machine code, and `pool` for threads."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tracejit.ir.dtypes import DType, HostArray
from tracejit.runtime.cpu import memory
from tracejit.runtime.device import Buffer, Device, Executable
from tracejit.runtime.settings import JitBackend

if TYPE_CHECKING:
    from tracejit.codegen_llvm.machines import Level
    from tracejit.ir.kernel import Kernel
    from tracejit.ir.target import Target


class CpuDevice(Device):
    """Methods import the code generator and LLVM as they need them, to keep start-up quick."""

    backend = JitBackend.LLVM
    level: Level | None = None  # Chosen at the first compilation.

    allocate = staticmethod(memory.allocate)
    release_memory = staticmethod(memory.release)

    def _level(self) -> Level:
        if self.level is None:
            from tracejit.runtime.cpu import jit

            self.level = jit.chosen_level()
        return self.level

    def target(self, name: str | None = None) -> Target:
        from tracejit.codegen_llvm.machines import LEVELS

        if name is None or name == "llvm":
            return self._level().target
        if name not in LEVELS:
            known = ", ".join(map(repr, ["llvm", *LEVELS]))
            raise ValueError(f"kernel_source(): there is no target {name!r}. Use one of {known}.")
        return LEVELS[name].target

    def source(self, kernel: Kernel) -> str:
        from tracejit.codegen_llvm.module import emit_module

        return emit_module(kernel)

    def load(self, kernel: Kernel, source: str) -> Executable:
        from tracejit.runtime.cpu.executable import CpuExecutable

        return CpuExecutable(kernel, source, self._level())

    def upload(self, array: HostArray, dtype: DType) -> Buffer:
        buffer = memory.allocate(array.size * dtype.size)
        np.copyto(self.read(buffer, dtype, array.size).reshape(array.shape), array, "unsafe")
        return buffer

    def read(self, buffer: Buffer, dtype: DType, count: int, owner: object = None) -> HostArray:
        return np.asarray(memory.Window(buffer, dtype, count, owner))


CPU = CpuDevice()
