"""The host's memory. Touching fresh pages costs ten times a streaming kernel, so it is cached.

Linux grants more than it has, and ends the process when the pages are touched. So a large
allocation first asks what is free, on the machine and in the control groups, such as a container's,
that the process is in.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracejit.ir.dtypes import DType
from tracejit.runtime import system
from tracejit.runtime.allocator import Allocator, Block

_PROC, _GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
PHYSICAL = system.physical_memory()


class _Layout(NamedTuple):
    folder: str
    limit: str
    usage: str
    prefix: str  # Of the statistics that count the groups below too.


# By the controller that /proc/self/cgroup names: version 2, and version 1.
_LAYOUTS = {
    "": _Layout("", "memory.max", "memory.current", ""),
    "memory": _Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _text(path: Path) -> str:
    """The kernel's files hold numbers and paths, so they are encoded as paths are."""
    return os.fsdecode(path.read_bytes())


def _numbers(path: Path) -> dict[str, int]:
    rows = map(str.split, _text(path).splitlines())
    return {name.rstrip(":"): int(number) for name, number, *_ in rows}


@functools.cache
def _limited_groups() -> list[tuple[Path, _Layout]]:
    found = []
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controller, name = line.split(":", 2)
        if layout := _LAYOUTS.get(controller):
            own = Path(name.lstrip("/"))
            for folder in (_GROUPS / layout.folder / group for group in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # It is hidden, or says "max".
                    if int(_text(folder / layout.limit)) < PHYSICAL:
                        found.append((folder, layout))
    return found


def _free_in_group(folder: Path, layout: _Layout) -> int:
    limit, usage = (int(_text(folder / name)) for name in (layout.limit, layout.usage))
    statistics = _numbers(folder / "memory.stat")
    files = sum(statistics[f"{layout.prefix}{kind}_file"] for kind in ("active", "inactive"))
    return limit - usage + files


def room(mapped: int) -> int:
    """The bytes left, once all that is `mapped` has been touched. Elsewhere than Linux, a bound."""
    try:
        machine = _numbers(_PROC / "meminfo")
        free = 1024 * (machine["MemAvailable"] + machine["SwapFree"])
        free = min([free, *[_free_in_group(*group) for group in _limited_groups()]])
        resident, shared = map(int, _text(_PROC / "self/statm").split()[1:3])
    except (OSError, ValueError, KeyError):
        return PHYSICAL
    swapped = 1024 * (machine["SwapTotal"] - machine["SwapFree"])  # Some of it may be ours.
    return free - max(mapped - (resident - shared) * mmap.PAGESIZE - swapped, 0)


_ALIGNMENT = 64
_HUGE_PAGE = 2**21
_UNASKED = 2**25  # Bytes that are mapped between two questions to the system.
_SPARE = 2**26  # Bytes that are left for Python and LLVM.


class Window:
    """Shows NumPy some memory. While NumPy looks, whatever is `kept` stays alive."""

    def __init__(self, address: int, dtype: DType, count: int, kept: object) -> None:
        self.kept = kept
        self.__array_interface__: dict[str, object] = {
            "version": 3,
            "shape": (count,),
            "typestr": dtype.numpy.str,
            "data": (address, False),
        }


class HostAllocator(Allocator):
    def __init__(self) -> None:
        super().__init__("a machine", PHYSICAL, min(2**30, PHYSICAL // 8))
        self._colour = self._unasked = 0
        self._mappings: dict[weakref.ref[mmap.mmap], int] = {}  # With their capacities.

    def new_block(self, capacity: int) -> Block:
        self._require_room(capacity)
        if capacity < _HUGE_PAGE:
            raw = np.empty(capacity + _ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % _ALIGNMENT
        else:
            pages = _mapped(capacity + 2 * _HUGE_PAGE)
            self._mappings[weakref.ref(pages, self._mappings.pop)] = capacity
            raw = np.frombuffer(pages, np.uint8)
            start = -raw.ctypes.data % _HUGE_PAGE
            with contextlib.suppress(OSError):  # Not a mostly empty last page.
                system.prefer_huge_pages(pages, start, capacity & -_HUGE_PAGE)
            # Arrays that all began on a page boundary would compete for the same cache sets.
            self._colour = (self._colour + 67) % 1024
            start += self._colour * _ALIGNMENT
        return raw.ctypes.data + start, raw[start : start + capacity]

    def _require_room(self, capacity: int) -> None:
        if self._unasked + capacity <= _UNASKED:
            self._unasked += capacity
        elif capacity + _SPARE <= room(sum(self._mappings.copy().values())):
            self._unasked = 0
        else:
            raise MemoryError

    def require_address_space(self, size: int) -> None:
        """For LLVM, which ends the process if an allocation fails, as it can under `ulimit -v`."""
        self.insisting(_mapped, size, "Compiling a kernel may need").close()


def _mapped(size: int) -> mmap.mmap:
    try:
        return system.map_pages(size)
    except OSError as error:
        raise MemoryError from error
