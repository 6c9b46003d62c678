"""A kernel on the card, and the layout of its launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.codegen_ptx.entry import MOST_PARAMETERS
from tracejit.compiler.gpu.tiling import MOST_TASKS
from tracejit.ir.dtypes import UINT64
from tracejit.ir.kernel import Kernel, Role
from tracejit.runtime import disk
from tracejit.runtime.cuda import assembler
from tracejit.runtime.cuda.driver import assembler_version, check
from tracejit.runtime.cuda.memory import CardMemory
from tracejit.runtime.device import Buffer, Executable, Runner


class CudaExecutable(Executable):
    _module: Any = None

    def __init__(self, memory: CardMemory, kernel: Kernel, source: str) -> None:
        self._memory, self._card = memory, memory.card
        cubin = self._cubin(source)
        with self._card as cuda:
            loaded = cuda.cuModuleLoadData(cubin) if cubin else None
            if loaded is None or loaded[0]:  # The driver has an assembler that suits its own age.
                loaded = cuda.cuModuleLoadData(source.encode() + b"\0")
            self._module = check(loaded, "loading a kernel")
            self._entries = [
                check(cuda.cuModuleGetFunction(self._module, symbol.encode()), "loading a kernel")
                for symbol in kernel.symbols
            ]
        self._threads = kernel.target.warps * kernel.target.lanes
        roles = [parameter.role for parameter in kernel.parameters]
        self._scalars = roles.count(Role.SCALAR)
        self._count = len(roles)

    def __del__(self) -> None:
        if self._module is not None:  # It may still be running, so it goes after the next wait.
            self._card.dead_modules.append(self._module)

    def _cubin(self, source: str) -> bytes | None:
        capability = self._card.capability
        name = disk.entry_name(source, f"sm_{capability}", str(assembler_version()))
        cubin = disk.load(name)
        self.from_disk = cubin is not None
        if cubin is None:
            try:
                cubin = assembler.assemble(source, capability).cubin
            except assembler.UnknownArchitectureError:
                return None
            disk.save(name, cubin)
        return cubin

    def bind(self, sizes: list[int], tasks: list[int], workers: int) -> Runner:
        if max(tasks) > MOST_TASKS:
            raise MemoryError(
                f"A kernel needs {max(tasks)} blocks, and a GPU can launch {MOST_TASKS}. Work in "
                "pieces."
            )
        stages = [stage for stage in zip(self._entries, tasks, strict=True) if stage[1]]
        layout = struct.Struct(f"={self._count - self._scalars}q" + "8s" * self._scalars)
        # The driver wants the address of each parameter, and copies them before it returns.
        slots = (ctypes.c_uint64 * self._count)()
        first = ctypes.addressof(slots)
        addresses = (ctypes.c_uint64 * self._count)(*range(first, first + layout.size, 8))
        card, threads = self._card, self._threads

        def run(buffers: list[Buffer], scalars: Sequence[bytes]) -> None:
            layout.pack_into(slots, 0, *sizes, *[buffer.address for buffer in buffers], *scalars)
            if self._count > MOST_PARAMETERS:
                table = self._memory.upload(np.array(slots, np.uint64), UINT64)
                slots[0] = table.address
            parameters = ctypes.addressof(addresses)
            with card as cuda:
                for entry, blocks in stages:
                    result = cuda.cuLaunchKernel(
                        entry, blocks, 1, 1, threads, 1, 1, 0, card.stream, parameters, 0
                    )
                    if result[0]:
                        check(result, "launching a kernel")

        return run
