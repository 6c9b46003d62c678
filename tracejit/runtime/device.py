"""What evaluation needs from a back end's runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from tracejit.ir.dtypes import DType, HostArray
from tracejit.runtime.settings import JitBackend

if TYPE_CHECKING:
    from tracejit.ir.kernel import Kernel, Target
    from tracejit.runtime.caches import Cache
    from tracejit.runtime.faults import Journal


class Failure(NamedTuple):
    """Why an array cannot be read."""

    kind: type[Exception]
    message: str


class Buffer:
    """Memory on a device. Its contents change only when no node can see the old ones."""

    __slots__ = ("__weakref__", "address", "failure", "shared")

    address: int
    shared: bool  # Something outside tracejit has seen this memory, so it is never written.
    failure: Failure | None


class Span(NamedTuple):
    """Some bytes of a device's memory."""

    address: int
    size: int


class NotStartedError(Exception):
    """From a runner: its cause kept the kernel from changing any array."""


# Runs a kernel, given its pointer parameters and the bytes of its scalar ones.
Runner = Callable[[list[Buffer], Sequence[bytes]], None]


class Job(NamedTuple):
    """The `job` of a CPU's runner. Several can be launched together: see `cpu/pool.ll`."""

    head: bytes  # The addresses and the scalars follow it.
    workers: int
    launch: Callable[[bytes], object]  # For jobs with no more workers than that.
    code: object  # It keeps the machine code alive.


class Executable(ABC):
    from_disk = False

    @abstractmethod
    def bind(self, sizes: list[int], tasks: list[int], workers: int) -> Runner:
        """Fixes the size parameters, and the number of tasks in each stage."""


class Batch(ABC):
    """Launches that are held back, and issued together. They are the same ones every time."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """The allocation that its launches use in place of the device's."""

    @abstractmethod
    def holding(self, runner: Runner) -> Runner:
        """A runner that does the same, but is held back while the batch is open."""

    @abstractmethod
    def open(self) -> bool:
        """Starts to hold launches back. False if it cannot this time."""

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Forgets what it holds, launched or not."""


class Moment(ABC):
    """A point in a device's work."""

    @abstractmethod
    def has_passed(self) -> bool: ...

    @abstractmethod
    def milliseconds_since(self, earlier: Self) -> float:
        """Waits until this one has passed."""


class Device(ABC):
    backend: JitBackend
    _instances: ClassVar[list[Device]] = []

    def __init__(self, gpu: bool = False) -> None:
        self.gpu = gpu  # It has memory of its own, and a launch returns before its kernel has run.
        self.cache: Cache | None = None  # Once something has been compiled.
        self.journal: Journal | None = None  # Likewise, but it is never dropped.
        self._instances.append(self)

    @classmethod
    def forget_kernels(cls) -> None:
        """Those of every device. An evaluation that is under way keeps the ones that it needs."""
        for device in cls._instances:
            device.cache = None
            device.unload_dead_kernels()

    def unload_dead_kernels(self) -> None:  # noqa: B027
        """Frees the code of executables that have died. A GPU leaves that to its next wait."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why the device cannot be used, if it cannot."""

    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def parallelism(self) -> int:
        """How many tasks run at once."""

    @abstractmethod
    def load(self, kernels: Iterable[tuple[Kernel, str]], count: int) -> list[Executable]:
        """Compiles and loads `count` kernels, given with their sources, perhaps side by side."""

    def batch(self, runners: list[Runner], size: int) -> Batch | None:
        """A batch for these launches, which allocate `size` bytes in all, if that would pay."""
        return None

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """`size` bytes, aligned and rounded up to 64, with undefined contents."""

    @abstractmethod
    def allocate_visible(self, count: int) -> tuple[Buffer, HostArray]:
        """Room for `count` int64s that kernels and the host both see. It may never be freed."""

    @abstractmethod
    def upload(self, array: HostArray, dtype: DType) -> Buffer:
        """A copy of a host array, in row-major order."""

    @abstractmethod
    def read(
        self, buffer: Buffer, dtype: DType, start: int, count: int, owner: object = None
    ) -> HostArray:
        """Elements on the host, after a `wait`. A GPU's are a copy; a view keeps `owner` alive."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives cached memory back to the system."""

    @abstractmethod
    def mark(self) -> Moment:
        """The end of what has been launched so far."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when every launch has finished."""
