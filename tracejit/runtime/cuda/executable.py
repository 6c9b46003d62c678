"""A kernel's way from PTX to machine code, which needs no GPU, and its launches on the card.

The assembler is ptxas, which pip can only provide inside a library. nvJitLink takes PTX, but makes
relocatable code of it, which is up to twice as long. NVRTC compiles whole programs, but only from
C++. So it is given the PTX as inline assembly, which it hands to ptxas unread.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tracejit.codegen_ptx.entry import MOST_PARAMETERS
from tracejit.codegen_ptx.machines import target_for
from tracejit.codegen_ptx.module import emit_module
from tracejit.ir.dtypes import UINT64
from tracejit.ir.kernel import Kernel, Role
from tracejit.runtime import disk
from tracejit.runtime.cuda.driver import DriverError, assembler_version, bindings, check
from tracejit.runtime.cuda.memory import CardMemory
from tracejit.runtime.device import Buffer, Executable, NotStartedError, Runner
from tracejit.runtime.interrupts import Finaliser

_LAST_OF_HEADER = ".address_size 64"  # NVRTC writes a header of its own.
# Inline assembly must stand in a function. This ends that one, and begins another for its end.
_START = 'extern "C" __global__ void before() { asm volatile(R"PTX(ret; }'
_END = '.entry after() {)PTX"); }'
# Its own cache would start the driver.
_OPTIONS = (b"--minimal", b"--no-cache", b"-Xptxas=-v")


class AssemblerError(RuntimeError):
    pass


class UnknownArchitectureError(AssemblerError):
    pass


class Assembly(NamedTuple):
    cubin: bytes
    report: str  # The registers and spills of each entry.


def _output(nvrtc: Any, program: Any, name: str) -> bytes:
    data = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{name}")(program, data)
    return bytes(data)


def assemble(source: str, capability: int) -> Assembly:
    nvrtc, version = bindings("nvrtc"), ".".join(map(str, assembler_version()))
    if capability not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise UnknownArchitectureError(
            f"NVRTC {version} cannot assemble for sm_{capability}. Upgrade the package "
            "nvidia-cuda-nvrtc."
        )
    # Only comments hold text from users, which could end the string.
    text = _START + re.sub("//.*", "", source).partition(_LAST_OF_HEADER)[2] + _END
    options = [f"-arch=sm_{capability}".encode(), *_OPTIONS]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise AssemblerError(
                f"NVRTC {version} refused a kernel for sm_{capability}. Please report this, with "
                f"the output of tracejit.kernel_source().\n{log}"
            )
        return Assembly(_output(nvrtc, program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


_MOST_BLOCKS = 2**31 - 1


class CudaExecutable(Executable):
    def __init__(self, memory: CardMemory, kernel: Kernel, source: str) -> None:
        self.memory, self._card = memory, memory.card
        cubin = self._cubin(source)
        with self._card as cuda:
            loaded = memory.with_room(cuda.cuModuleLoadData, cubin) if cubin else None
            if loaded is None or loaded[0]:  # The driver has an assembler that suits its own age.
                loaded = cuda.cuModuleLoadData(self._for_driver(kernel).encode() + b"\0")
            module = check(loaded, "loading a kernel")
            # It may still be running when this dies, so it goes after the next wait.
            self._finaliser = Finaliser(self._card.dead_modules, module)
            find = cuda.cuModuleGetFunction, module  # Only this moves code to the card.
            self.entries = [
                check(memory.with_room(*find, symbol.encode()), "loading a kernel")
                for symbol in kernel.symbols
            ]
        self.main = [stage.name for stage in kernel.stages].index("main")
        self.threads = kernel.target.warps * kernel.target.lanes
        roles = [parameter.role for parameter in kernel.parameters]
        self.scalar_count = roles.count(Role.SCALAR)
        self.parameter_count = len(roles)

    def _for_driver(self, kernel: Kernel) -> str:
        may_misorder = target_for(self._card.capability, None).may_misorder
        return emit_module(
            replace(kernel, target=replace(kernel.target, may_misorder=may_misorder))
        )

    def _cubin(self, source: str) -> bytes | None:
        capability = self._card.capability
        name = disk.entry_name(source, f"sm_{capability}", f"NVRTC {assembler_version()}")
        cubin = disk.load(name)
        self.from_disk = cubin is not None
        if cubin is None:
            try:
                cubin = assemble(source, capability).cubin
            except UnknownArchitectureError:
                return None
            disk.save(name, cubin)
        return cubin

    def bind(self, sizes: list[int], tasks: list[int], workers: int) -> Runner:
        if max(tasks) > _MOST_BLOCKS:
            raise MemoryError(
                f"A kernel needs {max(tasks)} blocks, and a GPU can launch {_MOST_BLOCKS}. Work in "
                "pieces."
            )
        return BoundKernel(self, sizes, tasks)


class BoundKernel:
    """A `Runner`. It keeps its module loaded."""

    def __init__(self, executable: CudaExecutable, sizes: list[int], tasks: list[int]) -> None:
        self._executable, self._sizes = executable, sizes
        self.stages = [(number, blocks) for number, blocks in enumerate(tasks) if blocks]
        count, scalars = executable.parameter_count, executable.scalar_count
        self._layout = struct.Struct(f"={count - scalars}q" + "8s" * scalars)
        # The driver wants the address of each parameter, and copies them before it returns.
        self._slots = (ctypes.c_uint64 * count)()
        self._bytes = memoryview(self._slots).cast("B")
        first = ctypes.addressof(self._slots)
        self._addresses = (ctypes.c_uint64 * count)(*range(first, first + self._layout.size, 8))

    def __call__(self, buffers: list[Buffer], scalars: Sequence[bytes]) -> None:
        self.launch(self.pack(buffers, scalars))

    def pack(self, buffers: list[Buffer], scalars: Sequence[bytes]) -> bytes:
        return self._layout.pack(*self._sizes, *[buffer.address for buffer in buffers], *scalars)

    def load(self, parameters: bytes) -> Buffer | None:
        """Puts them where the driver looks. A result holds them, and must outlive the launch."""
        self._bytes[:] = parameters
        if len(self._slots) <= MOST_PARAMETERS:
            return None
        table = self._executable.memory.upload(np.frombuffer(parameters, np.uint64), UINT64)
        self._slots[0] = table.address
        return table

    def launch(self, parameters: bytes) -> None:
        executable, number = self._executable, 0
        memory, addresses = executable.memory, ctypes.addressof(self._addresses)
        rest = executable.threads, 1, 1, 0, memory.card.stream, addresses, 0
        try:
            _table = self.load(parameters)
            with memory.card as cuda:
                for number, blocks in self.stages:
                    launch = executable.entries[number], blocks, 1, 1, *rest
                    check(memory.with_room(cuda.cuLaunchKernel, *launch), "launching a kernel")
        except (MemoryError, DriverError) as error:
            if number <= executable.main:
                raise NotStartedError from error
            raise

    def describe_nodes(self) -> list[Any]:
        """Each stage as a node of a graph, with whatever parameters were last loaded."""
        executable, nodes = self._executable, []
        for number, blocks in self.stages:
            node = executable.memory.card.cuda.CUDA_KERNEL_NODE_PARAMS()
            node.func = executable.entries[number]
            node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = executable.threads, 1, 1
            node.kernelParams = ctypes.addressof(self._addresses)
            nodes.append(node)
        return nodes
