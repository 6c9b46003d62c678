"""A caching allocator. Touching fresh pages costs ten times a streaming kernel, so they are reused.

A buffer may die in any thread and at any point, even inside `allocate`. Its finaliser therefore
does one atomic thing, appending to a list, and takes no lock.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections import defaultdict
from typing import Any

import numpy as np

from tracejit.ir.dtypes import DType, HostArray
from tracejit.runtime.checkpoint import note_growth
from tracejit.runtime.device import Buffer

_ALIGNMENT = 64
_HUGE_PAGE = 2**21
_PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_MOST_CACHED = min(2**30, _PHYSICAL // 8)

_Block = tuple[int, HostArray]  # An address, and the bytes that start there.
_free: defaultdict[int, list[_Block]] = defaultdict(list)  # By capacity.
_obtained = 0  # Bytes that came from the system since the cache's size was last checked.
_colour = 0


class CpuBuffer(Buffer):
    __slots__ = ("block", "home")

    block: _Block
    home: list[_Block]

    def __del__(self) -> None:
        try:  # noqa: SIM105  A context manager would cost as much as the allocation.
            self.home.append(self.block)
        except AttributeError:
            pass  # Ctrl-C came before the buffer was complete.


class Window:
    """Shows NumPy a buffer. While NumPy looks, the buffer and its owner stay alive."""

    def __init__(self, buffer: Buffer, dtype: DType, count: int, owner: object) -> None:
        self.kept = buffer, owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (count,),
            "typestr": dtype.numpy.str,
            "data": (buffer.address, False),
        }


@functools.lru_cache(1024)
def _capacity(size: int) -> int:
    """There are eight for each power of two, so a block is at most an eighth too big."""
    step = 1 << (size >> 4 | 63).bit_length()
    return (size + step - 1) & -step or step


def allocate(size: int) -> CpuBuffer:
    capacity = _capacity(size)
    home = _free[capacity]
    try:
        block = home.pop()
    except IndexError:
        block = _obtain(capacity)
    buffer = CpuBuffer()
    buffer.block = block
    buffer.home = home
    buffer.address = block[0]
    buffer.shared = False
    buffer.failure = None
    return buffer


def _obtain(capacity: int) -> _Block:
    global _obtained
    note_growth(capacity)
    _obtained += capacity
    if _obtained > _MOST_CACHED // 16:
        _obtained = 0
        if sum(size * len(blocks) for size, blocks in list(_free.items())) > _MOST_CACHED:
            release()
    # The system may grant more than it has, and end the process when the pages are touched.
    for _ in range(2 if capacity <= _PHYSICAL else 0):
        with contextlib.suppress(OSError, MemoryError):
            return _new_block(capacity)
        release()
    raise MemoryError(
        f"Cannot allocate {capacity / 2**30:.3g} GiB on a machine with {_PHYSICAL / 2**30:.3g}. "
        "Reduce the array before evaluating it, or work in pieces."
    )


def _new_block(capacity: int) -> _Block:
    global _colour
    if capacity < _HUGE_PAGE:
        raw = np.empty(capacity + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
    else:
        pages = mmap.mmap(-1, capacity + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        raw = np.frombuffer(pages, np.uint8)
        start = -raw.ctypes.data % _HUGE_PAGE
        with contextlib.suppress(AttributeError, OSError):  # Not a last page that is mostly empty.
            pages.madvise(mmap.MADV_HUGEPAGE, start, capacity & -_HUGE_PAGE)
        # Arrays that all began on a page boundary would compete for the same cache sets.
        _colour = (_colour + 67) % 1024
        start += _colour * _ALIGNMENT
    return raw.ctypes.data + start, raw[start : start + capacity]


def release() -> None:
    for blocks in list(_free.values()):
        blocks.clear()
