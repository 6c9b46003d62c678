"""From LLVM IR to object files, by way of the disk cache. Several are compiled side by side."""

from __future__ import annotations

import _thread
import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tracejit.codegen_llvm.machines import LEVELS, Level
from tracejit.runtime import disk, system
from tracejit.runtime.cpu import jit
from tracejit.runtime.cpu.jit import description, new_machine
from tracejit.runtime.interrupts import new_lock, with_cleanup

T = TypeVar("T")

_KNOWN_VERSIONS = range(20, 23)
# The first would move arithmetic down past every check of an index, and undo `cpu.ordering`. The
# second takes time, and gains nothing on a CPU that reorders instructions itself.
_SKIPPED = ("machine-sink", "post-ra")
# llvmlite's memory manager sets aside nothing for the table of outside functions, and aborts for
# want of it. This makes it reserve a writable page, and the table fits in the rest of that.
_SOME_DATA = "\n@tracejit.data = global i8 0\n"
_MOST_THREADS = 8  # Each keeps some megabytes of LLVM's.
_WORTH_A_THREAD = 20_000  # Characters that are waiting.

# A machine serves one thread at a time, and takes milliseconds to warm up.
_idle_machines: dict[tuple[tuple[str, str, str], bool], deque[jit.Handle]] = {}


class Compiled(NamedTuple):
    code: bytes
    from_disk: bool


def _skip_passes(is_on: bool) -> None:
    """Turns LLVM's `_SKIPPED` passes off, or on again.

    Options are shared with Numba, and one that LLVM does not know ends the process.
    """
    for name in _SKIPPED if jit.VERSION[0] in _KNOWN_VERSIONS else ():
        jit.call("SetCommandLine", "tracejit", f"-disable-{name}={is_on:d}")


class _Batch:
    """Modules that are compiled side by side.

    The thread that runs the batch holds llvmlite's lock throughout, on behalf of its helpers too.
    """

    def __init__(self, level: Level, threads: int, optimises: bool) -> None:
        self._level, self._threads, self._optimises = level, min(threads, _MOST_THREADS), optimises
        self._machines = _idle_machines.setdefault((description(level), optimises), deque())
        self._waiting: deque[tuple[int, str, str]] = deque()  # A number, a name and the source.
        # Each holds one while it works. A `Thread` would run Python when it dies.
        self._helpers: list[threading.RLock] = []
        self._done: dict[int, Compiled] = {}
        self._errors: list[BaseException] = []

    def run(self, sources: Iterable[str]) -> list[Compiled]:
        with jit.lock:
            with_cleanup(functools.partial(self._compile, sources), self._finish)
        if self._errors:
            raise self._errors[0]
        return [self._done[number] for number in range(len(self._done))]

    def _compile(self, sources: Iterable[str]) -> None:
        options = str((jit.VERSION, self._optimises, _SKIPPED))
        _skip_passes(True)
        for number, source in enumerate(sources):
            name = disk.entry_name(source, *description(self._level), options)
            if (code := disk.load(name)) is not None:
                self._done[number] = Compiled(code, True)
            else:
                self._waiting.append((number, name, source + _SOME_DATA))
                self._call_for_help()
        self._work()

    def _call_for_help(self) -> None:
        """Starts a helper thread, if enough source is waiting.

        Under `ulimit -v` none is started: a thread's own heap could be too much, and end the
        process.
        """
        if len(self._helpers) + 1 >= self._threads:
            return
        if sum(len(source) for *_, source in self._waiting.copy()) < _WORTH_A_THREAD:
            return
        if not system.is_address_space_limited():
            self._helpers.append(working := new_lock())
            with contextlib.suppress(RuntimeError):  # If the system refuses, this thread does it.
                _thread.start_new_thread(self._help, (working,))

    def _help(self, working: threading.RLock) -> None:
        jit.thread.is_helper = True
        with working:
            try:
                self._work()
            except BaseException as error:
                self._errors.append(error)
            self._helpers.remove(working)

    def _work(self) -> None:
        while job := _first_of(self._waiting):
            number, name, source = job
            machine = _first_of(self._machines) or new_machine(self._level, self._optimises)
            code = jit.translate(source, machine, to_object=True)
            self._machines.append(machine)
            self._done[number] = Compiled(code, False)
            disk.save(name, code)

    def _finish(self) -> None:
        self._waiting.clear()
        for working in self._helpers[:]:
            with working:  # One that has yet to start will find nothing to do.
                pass
        _skip_passes(False)


def _first_of(items: deque[T]) -> T | None:
    """Pops the first item, or gives None. Other threads may be doing the same."""
    try:
        return items.popleft()
    except IndexError:
        return None


def compile_all(
    sources: Iterable[str], level: Level, threads: int = 1, optimises: bool = True
) -> list[Compiled]:
    """An object file for each module. The first may compile while `sources` makes the next."""
    return _Batch(level, threads, optimises).run(sources)


def assembly(source: str, level: str) -> str:
    """The assembly that LLVM IR compiles to, for the instruction set that `level` names."""
    machine = new_machine(LEVELS[level])

    def translate() -> bytes:
        _skip_passes(True)
        # Its comments name the blocks, and show the spills.
        jit.call("SetTargetMachineAsmVerbosity", machine, True)
        return jit.translate(source, machine, to_object=False)

    with jit.lock:
        try:
            return with_cleanup(translate, functools.partial(_skip_passes, False)).decode()
        finally:
            jit.call("DisposeTargetMachine", machine)
