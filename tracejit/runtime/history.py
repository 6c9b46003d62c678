"""Telling the user about launches: the kernel history, `JitFlag.PrintIR` and the log."""

from __future__ import annotations

import io
import os
import reprlib
import sys
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from enum import EnumMeta, IntEnum
from functools import partial
from typing import TYPE_CHECKING, Any

from tracejit.ir.text import table
from tracejit.runtime import timing
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.settings import LogLevel, flag, log_level

if TYPE_CHECKING:
    from tracejit.runtime.launches import Launch


class KernelType(IntEnum):
    """Every kernel is `JIT`, since reductions and the like fuse with their producers."""

    JIT = 0
    BlockReduce = 1
    BlockPrefixReduce = 2
    Dot = 3
    BatchedGemm = 4
    Compress = 5
    MkPerm = 6
    Memcpy = 7
    Memset = 8
    Poke = 9
    Aggregate = 10
    LLVMHostFunc = 11


class KernelRecordingMode(IntEnum):
    Inactive = 0
    Recorded = 1
    Replayed = 2


class History(list[dict[str, Any]]):
    """A list of launches, which prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (
                *(entry["hash"][:8], os.path.basename(entry["location"]), entry["size"]),
                *(entry["operation_count"], f"{entry['execution_time']:.3f}", entry["cut"]),
                _compilation(entry),
            )
            for entry in self
        ]
        header = ("Kernel", "Line", "Size", "Operations", "ms", "Why separate", "Compiled")
        return "\n".join(table(header, rows)) if rows else "[]"


def _compilation(entry: dict[str, Any]) -> str:
    if entry["compiled"] is None:
        return ""
    time = entry["codegen_time"] + entry["backend_time"]
    return f"{time:.0f} ms{', from disk' * entry['cache_disk']}: {entry['compiled']}"


_entries: list[dict[str, Any]] = []


@contextmanager
def occasion(text: str) -> Iterator[None]:
    """For a block that evaluates without having been asked to."""
    before, thread.occasion = thread.occasion, text
    try:
        yield
    finally:
        thread.occasion = before


def kernel_history(types: Sequence[KernelType] = ()) -> list[dict[str, Any]]:
    """Takes the launches made with `JitFlag.KernelHistory` on, oldest first, off the record.

    Given `types`, only launches of those types are returned. Times are in milliseconds. The list
    prints as a table, with why each kernel is separate from the last, and why it was compiled.
    """
    is_listed = isinstance(types, list | tuple | Set | Iterator | EnumMeta)
    wanted: list[Any] = list(types) if is_listed else [None]
    if not all(isinstance(kind, int) and kind in list(KernelType) for kind in wanted):
        raise ValueError(
            f"kernel_history(): types is {reprlib.repr(types)}. Pass a list of KernelType."
        )
    taken = _entries[:]
    del _entries[: len(taken)]
    chosen = (entry for entry in taken if not wanted or entry["type"] in wanted)
    return History({**entry, "execution_time": entry["execution_time"]()} for entry in chosen)


def kernel_history_clear() -> None:
    """Empties the record of launches."""
    _entries.clear()


def _mode(launch: Launch) -> KernelRecordingMode:
    if launch.is_replica:
        return KernelRecordingMode.Replayed
    return KernelRecordingMode(flag(JitFlag.FreezingScope))


@contextmanager
def reporting(launch: Launch, size: int) -> Iterator[None]:
    program = launch.program
    if flag(JitFlag.PrintIR):
        print(program.source, flush=True)
    timing.charge()
    started = launch.device.mark()
    yield
    elapsed = partial(launch.device.mark().milliseconds_since, started)  # On a GPU, this waits.
    if (watch := timing.stopwatch()) is not None:
        watch.charge("tracing" if launch.device.gpu else "kernels")
        watch.on_card += [(user_location(), elapsed)] * launch.device.gpu
    codegen_time, backend_time = program.times or (0.0, 0.0)
    from_disk = program.times is not None and program.executable.from_disk
    if log_level() >= LogLevel.Info:
        origin = "cached" if program.times is None else "from disk" if from_disk else "compiled"
        sys.stderr.write(f"tracejit: {program.hash} ({origin}), size {size}, {elapsed():.3f} ms\n")
    if flag(JitFlag.KernelHistory):
        _entries.append(
            {
                "backend": launch.device.backend,
                "type": KernelType.JIT,
                "recording_mode": _mode(launch),
                "size": size,
                "input_count": len(launch.inputs),
                "output_count": len(launch.outputs),
                "operation_count": len(launch.members),
                "hash": program.hash,
                "ir": io.StringIO(program.source),
                "location": at(user_location()),
                "cut": launch.cut or thread.occasion,
                "compiled": None if program.times is None else program.reason,
                "uses_optix": False,
                "cache_hit": program.times is None or from_disk,
                "cache_disk": from_disk,
                "codegen_time": codegen_time,
                "backend_time": backend_time,
                "execution_time": elapsed,
            }
        )
