"""The CPU as a device: `memory` for buffers, `jit` for machine code, `executable` for launches."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tracejit.ir.dtypes import INT64, DType, HostArray
from tracejit.runtime.cpu.memory import HostAllocator, Window
from tracejit.runtime.device import Buffer, Device, Executable, Moment
from tracejit.runtime.settings import JitBackend, process

if TYPE_CHECKING:
    from tracejit.codegen_llvm.machines import Level
    from tracejit.ir.kernel import Kernel, Target

_LLVM_BYTES, _LLVM_BYTES_PER_CHARACTER = 2**25, 100  # More than compiling takes.
_memory = HostAllocator()


class _Now(Moment):
    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def has_passed(self) -> bool:
        return True

    def milliseconds_since(self, earlier: _Now) -> float:
        return 1e3 * (self._seconds - earlier._seconds)


class CpuDevice(Device):
    """Methods import the code generator and LLVM as they need them, to keep start-up quick."""

    backend = JitBackend.LLVM
    level: Level | None = None  # Chosen at the first compilation.

    allocate = staticmethod(_memory.allocate)
    release_memory = staticmethod(_memory.release)

    def _level(self) -> Level:
        if self.level is None:
            from tracejit.runtime.cpu import jit

            self.level = jit.chosen_level()
        return self.level

    def obstacle(self) -> None:
        return None

    def target(self) -> Target:
        return self._level().target

    def parallelism(self) -> int:
        return process.threads

    def load(self, kernels: Iterable[tuple[Kernel, str]], count: int) -> list[Executable]:
        from tracejit.runtime.cpu.compiling import compile_all
        from tracejit.runtime.cpu.executable import CpuExecutable, Signature

        signatures = []

        def sources() -> Iterator[str]:
            for kernel, source in kernels:
                _memory.require_address_space(_LLVM_BYTES + _LLVM_BYTES_PER_CHARACTER * len(source))
                signatures.append(Signature.of(kernel))
                yield source

        objects = compile_all(sources(), self._level(), min(count, process.threads))
        return [
            CpuExecutable(*pair, self._level()) for pair in zip(signatures, objects, strict=True)
        ]

    def unload_dead_kernels(self) -> None:
        if self.level is not None:
            from tracejit.runtime.cpu import jit

            jit.unload_dead_libraries()

    def allocate_visible(self, count: int) -> tuple[Buffer, HostArray]:
        buffer = self.allocate(count * INT64.size)
        return buffer, self.read(buffer, INT64, 0, count)

    def upload(self, array: HostArray, dtype: DType) -> Buffer:
        buffer = self.allocate(array.size * dtype.size)
        np.copyto(self.read(buffer, dtype, 0, array.size).reshape(array.shape), array, "unsafe")
        return buffer

    def read(
        self, buffer: Buffer, dtype: DType, start: int, count: int, owner: object = None
    ) -> HostArray:
        address = buffer.address + start * dtype.size
        return np.asarray(Window(address, dtype, count, (buffer, owner)))

    def mark(self) -> Moment:
        return _Now()

    def wait(self) -> None:
        """A launch has finished when it returns."""


CPU = CpuDevice()
