"""From LLVM IR to code in memory, through llvmlite's MCJIT and the disk cache."""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import replace
from typing import Any

from tracejit.codegen_llvm.machines import LEVELS, Level
from tracejit.runtime import disk
from tracejit.runtime.cpu import binding
from tracejit.runtime.cpu.symbols import undefined_symbols
from tracejit.runtime.interrupts import Finaliser, completely, take_all

_KNOWN_VERSIONS = range(20, 23)
# The first would move arithmetic down past every check of an index, and undo `cpu.ordering`. The
# second takes time, and gains nothing on a CPU that reorders instructions itself.
_SKIPPED = ("machine-sink", "post-ra")
# llvmlite's memory manager sets aside nothing for the table of outside functions, and aborts for
# want of it. This makes it reserve a writable page, and the table fits in the rest of that.
_SOME_DATA = "\n@tracejit.data = global i8 0\n"
_TRIPLE = binding.text("GetProcessTriple")
_defined = {"_GLOBAL_OFFSET_TABLE_"}
_dead_engines: list[Any] = []


@functools.cache
def _host_features() -> dict[str, bool]:
    listed = binding.text("GetHostCPUFeatures").split(",")
    return {feature[1:]: feature[0] == "+" for feature in listed if feature}


def host_levels() -> list[Level]:
    """The levels that this CPU can run, widest first."""
    architecture = _TRIPLE.split("-")[0].replace("arm64", "aarch64")
    return [
        level
        for level in LEVELS.values()
        if level.architecture == architecture and all(map(_host_features().get, level.needs))
    ]


def chosen_level() -> Level:
    levels = {level.target.name: level for level in host_levels()}
    if not levels:
        raise RuntimeError(f"tracejit runs on x86-64 and AArch64, and this is {_TRIPLE}.")
    name = os.environ.get("TRACEJIT_CPU") or next(iter(levels))
    if name not in levels:
        raise ValueError(
            f"TRACEJIT_CPU is {name!r}, which this CPU cannot run. Unset it, or use one of "
            f"{', '.join(levels)}."
        )
    level, is_amd = levels[name], _host_features().get("sse4a", False)
    return level._replace(target=replace(level.target, reads_ahead=is_amd))


@functools.cache
def _description(level: Level) -> tuple[str, str, str]:
    """A triple, a CPU and its features."""
    runnable = host_levels()
    triple, cpu, features = _TRIPLE, level.cpu, []
    if level.architecture != runnable[0].architecture:
        triple = f"{level.architecture}-unknown-linux-gnu"
    elif level.target.name == runnable[0].target.name:
        cpu = binding.text("GetHostCPUName")
        features = [("+" if on else "-") + name for name, on in sorted(_host_features().items())]
    if level.target.name == "avx2":
        features.append("+fast-gather")  # The alternative is a branch for each lane.
    return triple, cpu, ",".join(features)


def _new_machine(level: Level, optimises: bool = True) -> Any:
    return binding.target_machine(*_description(level), 2 * optimises)


_machine = functools.cache(_new_machine)


def _skip_passes(is_on: bool) -> None:
    """Options are shared with Numba, and one that LLVM does not know ends the process."""
    for name in _SKIPPED if binding.VERSION[0] in _KNOWN_VERSIONS else ():
        binding.call("SetCommandLine", "tracejit", f"-disable-{name}={is_on:d}")


def _translate(source: str, machine: Any, to_object: bool) -> bytes:
    try:
        _skip_passes(True)
        return binding.translate(source, machine, to_object)
    finally:
        completely(functools.partial(_skip_passes, False))


def compile_object(source: str, level: Level, optimises: bool = True) -> bytes:
    return _translate(source, _machine(level, optimises), to_object=True)


def assembly(source: str, level: str) -> str:
    machine = _new_machine(LEVELS[level])
    try:
        # Its comments name the blocks, and show the spills.
        binding.call("SetTargetMachineAsmVerbosity", machine, True)
        return _translate(source, machine, to_object=False).decode()
    finally:
        binding.call("DisposeTargetMachine", machine)


def define(symbol: str, address: int) -> None:
    """Tells LLVM where a function is."""
    binding.call("AddSymbol", symbol, address)
    _defined.add(symbol)


def _provide(symbol: str) -> None:
    """Finds a function of Python or of the C library."""
    function = getattr(ctypes.pythonapi, symbol, None) or getattr(ctypes.CDLL(None), symbol, None)
    if function is None:
        from ctypes.util import find_library

        function = getattr(ctypes.CDLL(find_library("m")), symbol, None)
    if function is None:
        raise RuntimeError(
            f"A kernel needs the function {symbol}, which this system does not have. Please "
            "report this, with the output of tracejit.kernel_source()."
        )
    define(symbol, ctypes.cast(function, ctypes.c_void_p).value or 0)


def unload_dead_libraries() -> None:
    for engine in take_all(_dead_engines):
        binding.call("DisposeExecutionEngine", engine)


class Library:
    """A module's machine code, which stays in memory while this object lives, or else for ever."""

    def __init__(
        self, source: str, level: Level, optimises: bool = True, is_permanent: bool = False
    ) -> None:
        unload_dead_libraries()
        source += _SOME_DATA
        options = str((binding.VERSION, optimises, _SKIPPED))
        name = disk.entry_name(source, *_description(level), options)
        code = disk.load(name)
        self.from_disk = code is not None
        if code is None:
            code = compile_object(source, level, optimises)
            disk.save(name, code)
        for symbol in undefined_symbols(code):
            if symbol not in _defined:
                _provide(symbol)
        self._engine = binding.new_engine(_new_machine(level))
        self._finaliser = None if is_permanent else Finaliser(_dead_engines, self._engine)
        binding.link(self._engine, code)

    def address(self, symbol: str) -> int:
        return binding.call("GetFunctionAddress", self._engine, symbol)
