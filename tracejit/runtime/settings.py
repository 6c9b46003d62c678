"""Functions that set a thread's flags, and the settings of the whole process.

`ticks` is here too, since some flags need to see every operation: see `auto_eval.on_tick`.
"""

from __future__ import annotations

import operator
import os
import reprlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, SupportsIndex

from tracejit.runtime import system
from tracejit.runtime.context import JitFlag, thread, tracers

INTERVAL = 127  # Operations. They make fewer objects than set off the cycle collector twice.

# Zeros, then ones. Stepping through bytes allocates nothing, unlike counting with an integer. The
# spare ones are for other threads, which may trace on until `on_tick` has rewound it.
ticks: Any = iter(bytes(INTERVAL - 1) + b"\1" * 2**16)


def ring(is_due: bool) -> None:
    """Makes the next tick true, or else the one after a whole interval."""
    ticks.__setstate__(INTERVAL - 1 if is_due else 0)


MAX_THREADS = 1024


class JitBackend(IntEnum):
    Invalid = 0
    CUDA = 1
    LLVM = 2
    Metal = 3


class LogLevel(IntEnum):
    Disable = 0
    Error = 1
    Warn = 2
    Info = 3
    InfoSym = 4
    Debug = 5
    Trace = 6


TIMING = 1 << 27  # A bit of `thread.flags` that `time_report` sets.
_SHOWING = int(JitFlag.PrintIR | JitFlag.KernelHistory)
# Each launch is reported with one of these flags, or from this level on.
REPORTING, LOGGING = _SHOWING | TIMING, int(LogLevel.Info)
OBSERVING = REPORTING | int(JitFlag.LaunchBlocking)  # These change nothing about tracing.
DEBUGGING = int(JitFlag.Debug | JitFlag.CheckNaN)  # Each operation is traced anew, with its line.
WATCHING = _SHOWING | DEBUGGING  # These ask for kernels, even where arrays are small.


def _initial_threads() -> int:
    text = os.environ.get("TRACEJIT_THREADS")
    if not text:
        return min(system.usable_cores(), MAX_THREADS)
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(
            f"TRACEJIT_THREADS is {text!r}. Set it to a number from 1 to {MAX_THREADS}, "
            "or unset it to use every core."
        )
    return int(text)


class _ProcessState:
    def __init__(self) -> None:
        self.threads = _initial_threads()
        self.expand_threshold = 2**26
        self.log_level = int(LogLevel.Warn)
        self.in_place = True  # Tests turn this off, to show that no result depends on it.


process = _ProcessState()
_watchers: dict[threading.Thread, dict[str, int]] = {}  # Each with the variables of its `thread`.


def is_anyone_debugging() -> bool:
    """Whether any thread has a `DEBUGGING` flag on. Drops those that have stopped `WATCHING`."""
    found = False
    for owner, state in list(_watchers.items()) if _watchers else ():
        if state["flags"] & WATCHING and owner.is_alive():
            found |= bool(state["flags"] & DEBUGGING)
        else:
            _watchers.pop(owner, None)
            tracers.discard(owner)
    return found


def _note_debugging() -> None:
    is_anyone_debugging()
    if thread.flags & WATCHING:
        _watchers[threading.current_thread()] = vars(thread)
        tracers.add(threading.current_thread())
    if thread.flags & DEBUGGING:
        ring(True)


def _bits(operation: str, which: JitFlag) -> int:
    if not isinstance(which, JitFlag):
        raise TypeError(
            f"{operation}(): {reprlib.repr(which)} is not a flag. Pass a member of JitFlag."
        )
    return int(which)


def _integer(operation: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}(): got {reprlib.repr(value)}. Pass an integer.") from None


def flag(which: JitFlag, /) -> bool:
    """Whether a flag is on in this thread."""
    return bool(thread.flags & _bits("flag", which))


def set_flag(which: JitFlag, value: bool, /) -> None:
    """Turns a flag on or off in this thread."""
    bits = _bits("set_flag", which)
    thread.flags = thread.flags | bits if value else thread.flags & ~bits
    _note_debugging()


@contextmanager
def scoped_set_flag(flag: JitFlag, value: bool = True) -> Iterator[None]:
    """Sets a flag for the length of a `with` block."""
    bits = _bits("scoped_set_flag", flag)
    before = thread.flags & bits
    try:
        set_flag(flag, value)
        yield
    finally:
        thread.flags = thread.flags & ~bits | before  # Before any call, where Ctrl-C could strike.
        _note_debugging()


def thread_count() -> int:
    """How many threads run a kernel, the calling one included."""
    return process.threads


def set_thread_count(count: int, /) -> None:
    """Sets `thread_count`. With 0 or 1, kernels run on the calling thread alone."""
    if not 0 <= _integer("set_thread_count", count) <= MAX_THREADS:
        raise ValueError(f"set_thread_count(): got {count}. Pass 0 to {MAX_THREADS}.")
    process.threads = max(int(count), 1)


def expand_threshold() -> int:
    """The most elements in a target for which `ReduceMode.Auto` considers private copies."""
    return process.expand_threshold


def set_expand_threshold(size: int, /) -> None:
    """Sets `expand_threshold`."""
    if _integer("set_expand_threshold", size) < 0:
        raise ValueError(f"set_expand_threshold(): got {size}. Pass a size of 0 or more.")
    process.expand_threshold = int(size)


def log_level() -> LogLevel:
    """How much is written to standard error. From `Info` on, that is a line for each launch."""
    return LogLevel(process.log_level)


def set_log_level(level: LogLevel | int, /) -> None:
    """Sets `log_level`."""
    if not min(LogLevel) <= _integer("set_log_level", level) <= max(LogLevel):
        raise ValueError(f"set_log_level(): there is no level {level}. Pass a member of LogLevel.")
    process.log_level = int(level)
