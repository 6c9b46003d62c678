"""A kernel on the card, and the layout of its launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.codegen_ptx.entry import MOST_PARAMETERS
from tracejit.ir.dtypes import UINT64
from tracejit.ir.kernel import Kernel, Role
from tracejit.runtime import disk
from tracejit.runtime.cuda import assembler
from tracejit.runtime.cuda.driver import DriverError, assembler_version, check
from tracejit.runtime.cuda.memory import CardMemory
from tracejit.runtime.device import Buffer, Executable, NotStartedError, Runner

_MOST_BLOCKS = 2**31 - 1


class CudaExecutable(Executable):
    _module: Any = None

    def __init__(self, memory: CardMemory, kernel: Kernel, source: str) -> None:
        self._memory, self._card = memory, memory.card
        cubin = self._cubin(source)
        with self._card as cuda:
            loaded = memory.with_room(cuda.cuModuleLoadData, cubin) if cubin else None
            if loaded is None or loaded[0]:  # The driver has an assembler that suits its own age.
                loaded = cuda.cuModuleLoadData(source.encode() + b"\0")
            self._module = check(loaded, "loading a kernel")
            self._entries = [
                check(cuda.cuModuleGetFunction(self._module, symbol.encode()), "loading a kernel")
                for symbol in kernel.symbols
            ]
        self._main = [stage.name for stage in kernel.stages].index("main")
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
        if max(tasks) > _MOST_BLOCKS:
            raise MemoryError(
                f"A kernel needs {max(tasks)} blocks, and a GPU can launch {_MOST_BLOCKS}. Work in "
                "pieces."
            )
        stages = [(number, blocks) for number, blocks in enumerate(tasks) if blocks]
        layout = struct.Struct(f"={self._count - self._scalars}q" + "8s" * self._scalars)
        # The driver wants the address of each parameter, and copies them before it returns.
        slots = (ctypes.c_uint64 * self._count)()
        first = ctypes.addressof(slots)
        addresses = (ctypes.c_uint64 * self._count)(*range(first, first + layout.size, 8))
        memory, card, entries, threads = self._memory, self._card, self._entries, self._threads

        def run(buffers: list[Buffer], scalars: Sequence[bytes]) -> None:
            layout.pack_into(slots, 0, *sizes, *[buffer.address for buffer in buffers], *scalars)
            number = 0
            try:
                if self._count > MOST_PARAMETERS:
                    table = memory.upload(np.array(slots, np.uint64), UINT64)
                    slots[0] = table.address
                rest = threads, 1, 1, 0, card.stream, ctypes.addressof(addresses), 0
                with card as cuda:
                    for number, blocks in stages:
                        launch = entries[number], blocks, 1, 1, *rest
                        check(memory.with_room(cuda.cuLaunchKernel, *launch), "launching a kernel")
            except (MemoryError, DriverError) as error:
                if number <= self._main:
                    raise NotStartedError from error
                raise

        return run
