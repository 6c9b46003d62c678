"""Simulated global memory. Device addresses are host addresses, inside buffers that we own."""

import mmap
import threading
from array import array
from bisect import bisect_right
from collections import deque

import numpy as np

from tools.simulator.errors import SimulationError

ALIGNMENT = 256
POISON = 0xCD
LARGEST_POISONED = 256 << 20
# Freed buffers are kept for a while, so that a dangling address does not land in a new allocation.
QUARANTINE_BYTES = 64 << 20
QUARANTINE_COUNT = 4096


class Memory:
    """A set of allocations with exact bounds. Safe to use from several threads."""

    def __init__(self):
        # Held during a launch. Reentrant, since a finaliser may free at any moment.
        self.lock = threading.RLock()
        # The start and end of each allocation, sorted: odd insertion points are inside one.
        self.bounds = array("Q")
        self._live: dict[int, np.ndarray] = {}
        self._freed: deque[tuple[int, np.ndarray]] = deque()
        self._freed_bytes = 0

    def allocate(self, size: int) -> int:
        """The address of `size` new bytes, poisoned unless there are very many."""
        if size < 0:
            raise SimulationError(f"cannot allocate {size} bytes")
        buffer = _reserve(size + 2 * ALIGNMENT)
        skipped = -buffer.ctypes.data % ALIGNMENT
        address = buffer.ctypes.data + skipped
        contents = buffer[skipped : skipped + size]
        if size <= LARGEST_POISONED:
            contents.fill(POISON)
        pair = array("Q", (address, address + size))
        with self.lock:
            index = bisect_right(self.bounds, address)
            self.bounds[index:index] = pair
            self._live[address] = contents
        return address

    def free(self, address: int) -> None:
        with self.lock:
            contents = self._live.pop(address, None)
            if contents is None:
                raise SimulationError(
                    f"free of {address:#x}, which starts no live allocation{self.describe(address)}"
                )
            index = self.bounds.index(address, max(bisect_right(self.bounds, address) - 2, 0))
            del self.bounds[index : index + 2]
            if contents.size > QUARANTINE_BYTES:
                return
            self._freed.append((address, contents))
            self._freed_bytes += contents.size
            while self._freed_bytes > QUARANTINE_BYTES or len(self._freed) > QUARANTINE_COUNT:
                self._freed_bytes -= self._freed.popleft()[1].size

    def check(self, address: int, size: int) -> None:
        """Raise unless the `size` bytes at `address` are inside one live allocation."""
        self._bytes(address, size)

    def array(self, address: int, dtype, count: int) -> np.ndarray:
        """A view of `count` elements at `address`."""
        return self._bytes(address, count * np.dtype(dtype).itemsize).view(dtype)

    def describe(self, address: int) -> str:
        """A remark on the allocation that a bad address was probably meant for, or nothing."""
        with self.lock:
            for start, contents in list(self._freed):
                if start <= address < start + contents.size:
                    return f" (use after free of an allocation of {contents.size} bytes)"
            spans = [(start, contents.size) for start, contents in list(self._live.items())]
        if not spans:
            return ""
        start, size = min(spans, key=lambda span: max(span[0] - address, address - sum(span)))
        return f" (offset {address - start} from the nearest allocation, of {size} bytes)"

    def _bytes(self, address: int, size: int) -> np.ndarray:
        with self.lock:
            index = (bisect_right(self.bounds, address) - 1) & ~1
            if index >= 0 and 0 <= size <= self.bounds[index + 1] - address:
                start = self.bounds[index]
                return self._live[start][address - start : address - start + size]
        raise SimulationError(
            f"out-of-bounds access to {size} bytes at {address:#x}{self.describe(address)}"
        )


def _reserve(size: int) -> np.ndarray:
    if size <= LARGEST_POISONED:
        return np.empty(size, np.uint8)
    try:
        return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot map {size} bytes") from error
