"""A caching allocator. Fresh memory costs far more than a small kernel, so blocks are reused.

A buffer may die in any thread and at any point, even inside `allocate`. Its finaliser therefore
does one atomic thing, appending to a list, and runs no Python: see `interrupts`. A GPU may still be
using a block that is reused, which is safe because all of its work is in order, on one stream.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from tracejit.runtime.auto_eval import note_growth
from tracejit.runtime.device import Buffer, Device
from tracejit.runtime.interrupts import take_all

T = TypeVar("T")
Block = tuple[int, Any]  # An address, and whatever keeps it valid.


class CachedBuffer(Buffer):
    __slots__ = ("__del__", "block")

    block: Block
    __del__: Callable[[], None]  # As in a `Finaliser`, without the cost of another object.


@functools.lru_cache(1024)
def _capacity(size: int) -> int:
    """There are eight for each power of two, so a block is at most an eighth too big."""
    step = 1 << (size >> 4 | 63).bit_length()
    return (size + step - 1) & -step or step


class Allocator(ABC):
    def __init__(self, owner: str, total: int, most_cached: int) -> None:
        self._owner, self._total, self._most_cached = owner, total, most_cached
        # By capacity. Each block is paired with the finaliser that puts the pair back, since making
        # one for each buffer would slow allocation down.
        self._free: defaultdict[int, list[list[Any]]] = defaultdict(list)
        self._obtained = 0  # Bytes of new blocks since the cache's size was last checked.

    @abstractmethod
    def new_block(self, capacity: int) -> Block:
        """Raises `MemoryError` if there is no room."""

    def discard(self, blocks: list[Block]) -> None:  # noqa: B027
        """Frees blocks, unless dropping them is enough."""

    def allocate(self, size: int) -> CachedBuffer:
        capacity = _capacity(size)
        home = self._free[capacity]
        try:
            pair = home.pop()
        except IndexError:
            pair = [self._obtain(capacity)]
            pair.append(functools.partial(home.append, pair))
        buffer = CachedBuffer()
        buffer.block, buffer.__del__ = pair
        buffer.address = pair[0][0]
        buffer.shared = False
        buffer.failure = None
        return buffer

    def _obtain(self, capacity: int) -> Block:
        note_growth(capacity)
        self._obtained += capacity
        if self._obtained > self._most_cached // 16:
            self._obtained = 0
            cached = sum(size * len(blocks) for size, blocks in list(self._free.items()))
            if cached > self._most_cached:
                self.release()
        return self.insisting(self.new_block, capacity, "An array needs")

    def insisting(self, obtain: Callable[[int], T], size: int, need: str) -> T:
        """`obtain(size)`. If that finds no room, it is tried again with more and more freed."""
        if size <= self._total:
            for make_room in (self.release, self._free_everything, None):
                with contextlib.suppress(MemoryError):
                    return obtain(size)
                if make_room:
                    make_room()
        raise MemoryError(
            f"{need} {size / 2**30:.3g} GiB, and there is not that much free on {self._owner} with "
            f"{self._total / 2**30:.3g}. Delete some arrays, reduce this one before evaluating it, "
            "or work in pieces."
        )

    def _free_everything(self) -> None:
        Device.forget_kernels()
        gc.collect()  # Arrays may be left in cycles, as by a traceback.
        self.release()

    def release(self) -> None:
        pairs = [pair for home in list(self._free.values()) for pair in take_all(home)]
        for pair in pairs:
            del pair[1]  # Or the cycle would keep the block.
        self.discard([block for (block,) in pairs])
