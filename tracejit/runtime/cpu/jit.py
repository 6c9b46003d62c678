"""LLVM, through llvmlite: what it knows of the host, IR to object files, and those into memory.

We call llvmlite's C functions directly, with plain pointers that the caller frees. Its classes each
have a `__del__` in Python, as has every string that LLVM returns, and Ctrl-C would be lost in
those: see `interrupts`. Start at `Library`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm

from tracejit.codegen_llvm.machines import LEVELS, Level
from tracejit.runtime import system
from tracejit.runtime.interrupts import Finaliser, leakproof, take_all

Handle = object  # A ctypes pointer to an object of LLVM's.

_SYMBOL_TABLE = 2  # The type of that section, in ELF.

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
VERSION: tuple[int, ...] = llvm.llvm_version_info
# The lock is shared with llvmlite's other users. Its own wrapper is Python, where Ctrl-C could
# strike before the release.
_library, lock = llvm.ffi.lib._lib, leakproof(llvm.ffi.lib._lock._lock)


class _Thread(threading.local):
    # It works for a thread that holds the lock, and only on contexts and machines of its own.
    is_helper = False


thread = _Thread()


def call(name: str, *arguments: object) -> Any:
    """Calls `LLVMPY_<name>`. Strings are encoded."""
    encoded = [x.encode() if isinstance(x, str) else x for x in arguments]
    if thread.is_helper:
        return getattr(_library, f"LLVMPY_{name}")(*encoded)
    with lock:
        return getattr(_library, f"LLVMPY_{name}")(*encoded)


def _call_with_text(name: str, *arguments: object) -> tuple[Handle, str]:
    """The result of a function whose last parameter receives a string, and that string."""
    pointer = ctypes.c_char_p()
    try:
        result = call(name, *arguments, ctypes.byref(pointer))
        return result, (pointer.value or b"").decode(errors="replace")
    finally:
        call("DisposeString", pointer)


def text(name: str, *arguments: object) -> str:
    """The string that a function leaves in its last parameter."""
    return _call_with_text(name, *arguments)[1]


def create(name: str, *arguments: object) -> Handle:
    """The result of a function that gives null if it fails, with the reason as `text` would."""
    result, reason = _call_with_text(name, *arguments)
    if not result:
        raise RuntimeError(f"LLVM's {name} failed: {reason}")
    return result


def target_machine(triple: str, cpu: str = "", features: str = "", level: int = 2) -> Handle:
    """A code generator for position-independent code in the small code model, for a JIT."""
    target = create("GetTargetFromTriple", triple)
    machine = call(
        "CreateTargetMachine", target, triple, cpu, features, level, "pic", "small", 0, 1, ""
    )
    if not machine:
        raise RuntimeError(f"LLVM has no code generator for the CPU {cpu!r} of {triple}.")
    return machine


def translate(source: str, machine: Handle, to_object: bool) -> bytes:
    """LLVM IR, as an object file or as assembly."""
    # A context keeps every constant and type that it has seen, so each module gets its own.
    context, layout = call("ContextCreate"), call("CreateTargetMachineData", machine)
    try:
        module = create("ParseAssembly", context, source)
        call("SetTarget", module, text("GetTargetMachineTriple", machine))
        call("SetDataLayout", module, text("CopyStringRepOfTargetData", layout))
        is_broken, reason = _call_with_text("VerifyModule", module)
        if is_broken:
            raise RuntimeError(f"LLVM refused a kernel: {reason}")
        buffer = create("TargetMachineEmitToMemory", machine, module, to_object)
        try:
            return ctypes.string_at(call("GetBufferStart", buffer), call("GetBufferSize", buffer))
        finally:
            call("DisposeMemoryBuffer", buffer)
    finally:
        call("DisposeTargetData", layout)
        call("ContextDispose", context)  # With its module.


def new_engine(machine: Handle) -> Handle:
    """An empty MCJIT engine, which takes the machine over."""
    empty = create("ParseAssembly", call("GetGlobalContext"), "")
    # Without llvmlite's memory manager, code and constants can land over 2 GiB apart, which ends
    # the process.
    return create("CreateMCJITCompiler", empty, machine, True)


def link(engine: Handle, code: bytes) -> None:
    """Loads an object file into an engine, and makes it executable."""
    file = call("CreateObjectFile", code, len(code))
    try:
        call("MCJITAddObjectFile", engine, file)
    finally:
        call("DisposeObjectFile", file)
    call("FinalizeObject", engine)


TRIPLE = system.elf_triple(text("GetProcessTriple"))
_defined = {"_GLOBAL_OFFSET_TABLE_"}
_dead_engines: list[Handle] = []


@functools.cache
def _host_features() -> dict[str, bool]:
    """Whether the CPU has each feature. On Apple silicon it is empty, and the CPU's name tells."""
    listed = text("GetHostCPUFeatures").split(",")
    return {feature[1:]: feature[0] == "+" for feature in listed if feature}


def architecture_of(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def host_levels() -> list[Level]:
    """The levels that this CPU can run, widest first."""
    architecture = architecture_of(TRIPLE)
    return [
        level
        for level in LEVELS.values()
        if level.architecture == architecture and all(map(_host_features().get, level.needs))
    ]


def chosen_level() -> Level:
    """The instruction set to compile for: the one in TRACEJIT_CPU, or else the widest."""
    levels = {level.target.name: level for level in host_levels()}
    if not levels:
        raise RuntimeError(f"tracejit runs on x86-64 and AArch64, and this is {TRIPLE}.")
    name = os.environ.get("TRACEJIT_CPU") or next(iter(levels))
    if name not in levels:
        raise ValueError(
            f"TRACEJIT_CPU is {name!r}, which this CPU cannot run. Unset it, or use one of "
            f"{', '.join(levels)}."
        )
    level, is_amd = levels[name], _host_features().get("sse4a", False)
    return level._replace(target=replace(level.target, reads_ahead=is_amd))


@functools.cache
def description(level: Level) -> tuple[str, str, str]:
    """The triple, the CPU's name and the features that LLVM is given for a level."""
    runnable = host_levels()
    triple, cpu, features = TRIPLE, level.cpu, []
    if level.architecture != runnable[0].architecture:
        triple = f"{level.architecture}-unknown-linux-gnu"
    elif level.target.name == runnable[0].target.name:
        cpu = text("GetHostCPUName")
        features = [("+" if on else "-") + name for name, on in sorted(_host_features().items())]
    if level.target.name == "avx2":
        features.append("+fast-gather")  # The alternative is a branch for each lane.
    return triple, cpu, ",".join(features)


def new_machine(level: Level, optimises: bool = True) -> Handle:
    return target_machine(*description(level), 2 * optimises)


def define(symbol: str, address: int) -> None:
    """Tells LLVM where a function is."""
    call("AddSymbol", system.linker_name(symbol), address)
    _defined.add(symbol)


def _provide(symbol: str) -> None:
    """Finds a function of Python or of the C library."""
    address = system.c_function(symbol)
    if address is None:
        raise RuntimeError(
            f"A kernel needs the function {symbol}, which this system does not have. Please "
            "report this, with the output of tracejit.kernel_source()."
        )
    define(symbol, address)


def undefined_symbols(code: bytes) -> list[str]:
    """The symbols that an object file needs. It is 64-bit little-endian ELF on every system.

    MCJIT does not report a symbol that it cannot resolve: the kernel would jump to address zero.
    """
    first, size, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + n * size) for n in range(count)]
    return [
        _string(code, sections[strings][1] + name)
        for kind, start, length, strings in sections
        if kind == _SYMBOL_TABLE
        for name, section in struct.iter_unpack("<I2xH16x", code[start : start + length])
        if name and not section
    ]


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def unload_dead_libraries() -> None:
    for engine in take_all(_dead_engines):
        call("DisposeExecutionEngine", engine)


class Library:
    """A module's machine code, which stays in memory while this object lives, or else for ever."""

    def __init__(self, code: bytes, level: Level, is_permanent: bool = False) -> None:
        unload_dead_libraries()
        for symbol in undefined_symbols(code):
            if symbol not in _defined:
                _provide(symbol)
        self._engine = new_engine(new_machine(level))
        self._finaliser = None if is_permanent else Finaliser(_dead_engines, self._engine)
        link(self._engine, code)

    def address(self, symbol: str) -> int:
        return call("GetFunctionAddress", self._engine, symbol)
