"""The host's memory. Touching fresh pages costs ten times a streaming kernel, so it is cached."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

import numpy as np

from tracejit.ir.dtypes import DType
from tracejit.runtime.allocator import Allocator, Block

_ALIGNMENT = 64
_HUGE_PAGE = 2**21
_PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Window:
    """Shows NumPy some memory. While NumPy looks, whatever is `kept` stays alive."""

    def __init__(self, address: int, dtype: DType, count: int, kept: object) -> None:
        self.kept = kept
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": (count,),
            "typestr": dtype.numpy.str,
            "data": (address, False),
        }


class HostAllocator(Allocator):
    def __init__(self) -> None:
        super().__init__("a machine", _PHYSICAL, min(2**30, _PHYSICAL // 8))
        self._colour = 0

    def new_block(self, capacity: int) -> Block:
        if capacity < _HUGE_PAGE:
            raw = np.empty(capacity + _ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % _ALIGNMENT
        else:
            try:
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
                pages = mmap.mmap(-1, capacity + 2 * _HUGE_PAGE, flags)
            except OSError as error:
                raise MemoryError from error
            raw = np.frombuffer(pages, np.uint8)
            start = -raw.ctypes.data % _HUGE_PAGE
            with contextlib.suppress(AttributeError, OSError):  # Not a mostly empty last page.
                pages.madvise(mmap.MADV_HUGEPAGE, start, capacity & -_HUGE_PAGE)
            # Arrays that all began on a page boundary would compete for the same cache sets.
            self._colour = (self._colour + 67) % 1024
            start += self._colour * _ALIGNMENT
        return raw.ctypes.data + start, raw[start : start + capacity]
