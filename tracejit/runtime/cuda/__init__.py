"""An NVIDIA GPU as a device.

`driver` finds the card, `memory` holds buffers, `assembler` makes machine code and `executable`
launches it, alone or in one of the `graphs`. None of them is imported until a GPU is asked for.
NVIDIA's optional `libraries` carry out the `routines`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracejit.ir.dtypes import DType, HostArray
from tracejit.runtime import system
from tracejit.runtime.device import Batch, Buffer, Device, Executable, Moment, Runner
from tracejit.runtime.interrupts import new_lock
from tracejit.runtime.settings import JitBackend

if TYPE_CHECKING:
    from tracejit.ir.kernel import Kernel, Target
    from tracejit.runtime.cuda.driver import Card
    from tracejit.runtime.cuda.memory import CardMemory

# So many blocks of ours fit on a multiprocessor of any architecture.
_BLOCKS_PER_MULTIPROCESSOR = 4
# A graph holds all of its temporaries at once, so it may take only this share of the memory.
_GRAPH_SHARE = 1 / 64


class CudaDevice(Device):
    backend = JitBackend.CUDA

    def __init__(self) -> None:
        super().__init__(gpu=True)
        self.index = 0
        self._close()
        system.on_fork(after_in_child=self._close)

    def _close(self) -> None:
        """A forked child has none of the card's state, not even its pinned memory."""
        self.cache = self.journal = None
        self._memory: CardMemory | None = None
        self._opening = new_lock()

    @property
    def memory(self) -> CardMemory:
        if self._memory is None:
            from tracejit.runtime.cuda.driver import Card
            from tracejit.runtime.cuda.memory import CardMemory

            with self._opening:
                self._memory = self._memory or CardMemory(Card(self.index))
        return self._memory

    @property
    def card(self) -> Card:
        return self.memory.card

    def choose(self, index: int) -> None:
        from tracejit.runtime.cuda.driver import card_count

        count = card_count()
        if not 0 <= index < count:
            raise ValueError(f"set_device(): there is no GPU {index}. Pass 0 to {count - 1}.")
        with self._opening:
            if self._memory is not None and index != self.index:
                raise RuntimeError(
                    f"set_device(): GPU {self.index} is in use already, and a process has one. "
                    f"Choose GPU {index} before making any CUDA array."
                )
            self.index = index

    def obstacle(self) -> str | None:
        from tracejit.runtime.cuda.driver import UnavailableError, find_card

        try:
            find_card(self.index)
        except UnavailableError as error:
            return str(error)
        return None

    def target(self) -> Target:
        return self.card.target

    def parallelism(self) -> int:
        return self.card.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR

    def load(self, kernels: Iterable[tuple[Kernel, str]], count: int) -> list[Executable]:
        from tracejit.runtime.cuda.executable import CudaExecutable

        return [CudaExecutable(self.memory, kernel, source) for kernel, source in kernels]

    def batch(self, runners: list[Runner], size: int) -> Batch | None:
        from tracejit.runtime.cuda.executable import BoundKernel
        from tracejit.runtime.cuda.graphs import GraphBatch

        stages = sum(len(runner.stages) for runner in runners if isinstance(runner, BoundKernel))
        if stages < 2 or size > self.card.total_memory * _GRAPH_SHARE:
            return None
        return GraphBatch(self.memory, self.allocate)

    def allocate(self, size: int) -> Buffer:
        return self.memory.allocate(size)

    def allocate_visible(self, count: int) -> tuple[Buffer, HostArray]:
        return self.memory.allocate_visible(count)

    def upload(self, array: HostArray, dtype: DType) -> Buffer:
        return self.memory.upload(array, dtype)

    def read(
        self, buffer: Buffer, dtype: DType, start: int, count: int, owner: object = None
    ) -> HostArray:
        return self.memory.download(buffer, dtype, start, count)

    def release_memory(self) -> None:
        if self._memory is not None:
            self._memory.release()

    def mark(self) -> Moment:
        return self.card.mark()

    def wait(self) -> None:
        if self._memory is not None:
            self.card.wait()


CUDA = CudaDevice()
