"""What evaluation needs from a back end's runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tracejit.ir.dtypes import DType, HostArray
from tracejit.runtime.settings import JitBackend

if TYPE_CHECKING:
    from tracejit.ir.kernel import Kernel
    from tracejit.ir.target import Target


class Failure(NamedTuple):
    """Why an array cannot be read."""

    kind: type[Exception]
    message: str


class Buffer:
    """Memory on a device. Its contents change only when no node can see the old ones."""

    __slots__ = ("address", "failure", "shared")

    address: int
    shared: bool  # Something outside tracejit has seen this memory, so it is never written.
    failure: Failure | None


# Runs a kernel, given its pointer parameters and the bytes of its scalar ones.
Runner = Callable[[list[Buffer], Sequence[bytes]], None]


class Executable(ABC):
    from_disk = False

    @abstractmethod
    def bind(self, sizes: list[int], tasks: list[int], workers: int) -> Runner:
        """Fixes the size parameters, and the number of tasks in each stage."""


class Device(ABC):
    backend: JitBackend

    def __init__(self) -> None:
        self.cache: Any = None  # A `plans.Cache`, once something has been compiled.

    @abstractmethod
    def target(self, name: str | None = None) -> Target:
        """The machine that kernels run on, or another of this back end's."""

    @abstractmethod
    def source(self, kernel: Kernel) -> str: ...

    @abstractmethod
    def load(self, kernel: Kernel, source: str) -> Executable: ...

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """`size` bytes, aligned to 64, with undefined contents."""

    @abstractmethod
    def upload(self, array: HostArray, dtype: DType) -> Buffer:
        """A copy of a host array, in row-major order."""

    @abstractmethod
    def read(self, buffer: Buffer, dtype: DType, count: int, owner: object = None) -> HostArray:
        """The first `count` elements, on the host. If that is a view, it keeps `owner` alive."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives cached memory back to the system."""
