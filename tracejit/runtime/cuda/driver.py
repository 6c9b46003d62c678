"""The CUDA driver: finding a card, ordering work on it, and its events.

All work goes to one stream in the card's primary context, which other libraries share. That
context is current only inside `with card:`, so their choice of GPU is never disturbed.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tracejit.codegen_ptx.machines import VERSIONS, target_for
from tracejit.runtime.device import Moment
from tracejit.runtime.interrupts import Finaliser, take_all

_INSTALL = "Install it with: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
_ON_THE_CPU = "To run on the CPU, use tracejit.llvm; tracejit.auto picks whichever works."
OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE, _NOT_READY = 2, 3, 100, 600
_FORKED = (
    "CUDA cannot be used in a process forked from one that has used it. Start workers with "
    "multiprocessing's 'spawn' method."
)
# A wait spins for so many seconds. Then it naps, for this share of the time that it has taken.
_SPIN, _NAP_SHARE, _LONGEST_NAP = 0.01, 0.01, 0.01
_started_in: int | None = None  # The process that first used the driver.


class UnavailableError(RuntimeError):
    """A package, the driver or a card is missing."""


class DriverError(RuntimeError):
    pass


def bindings(name: str) -> Any:
    try:
        return import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise UnavailableError(
            f"CUDA arrays need the package cuda-bindings ({error}). {_INSTALL}"
        ) from None


def _name_of(status: Any) -> str:
    return getattr(status, "name", str(status))


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call, if it has one."""
    status = result[0]
    if not status:
        return result[-1]
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"The GPU ran out of memory while {doing}. Free some, and try again.")
    raise DriverError(
        f"The CUDA driver reported {_name_of(status)} while {doing}. The cause may be an earlier "
        "kernel, which JitFlag.LaunchBlocking shows. If the error stays, restart the process."
    )


def card_count() -> int:
    global _started_in
    cuda = bindings("driver")
    if _started_in not in (None, os.getpid()):
        raise UnavailableError(_FORKED)
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:
        raise UnavailableError(
            "CUDA arrays need NVIDIA's driver, and its library libcuda.so.1 was not found. "
            f"Install a driver of version 580 or later. {_ON_THE_CPU}"
        ) from None
    if status == _NOT_INITIALISED:  # As after a fork, if another library had used the driver.
        raise UnavailableError(f"NVIDIA's driver did not start: {_name_of(status)}. {_FORKED}")
    if status and status != _NO_DEVICE:
        raise UnavailableError(
            f"NVIDIA's driver did not start: {_name_of(status)}. See what nvidia-smi says. "
            + _ON_THE_CPU
        )
    _started_in = os.getpid()
    count = 0 if status else check(cuda.cuDeviceGetCount(), "counting GPUs")
    if not count:
        raise UnavailableError(
            "CUDA arrays need a GPU, and NVIDIA's driver sees none. Check CUDA_VISIBLE_DEVICES. "
            + _ON_THE_CPU
        )
    return count


def _attribute(device: Any, name: str) -> int:
    cuda = bindings("driver")
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return check(cuda.cuDeviceGetAttribute(which, device), "examining the GPU")


def assembler_version() -> tuple[int, ...]:
    nvrtc = bindings("nvrtc")
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except RuntimeError:
        raise UnavailableError(
            f"CUDA arrays need the package nvidia-cuda-nvrtc, for its assembler. {_INSTALL}"
        ) from None


def find_card(index: int) -> tuple[Any, int]:
    """A usable card's handle and compute capability. This takes none of its memory."""
    card_count()
    assembler_version()
    device = check(bindings("driver").cuDeviceGet(index), "choosing the GPU")
    major, minor = (_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if 10 * major + minor < min(VERSIONS):
        raise UnavailableError(
            f"GPU {index} has compute capability {major}.{minor}, and tracejit needs 7.5 or later. "
            + _ON_THE_CPU
        )
    return device, 10 * major + minor


class Card:
    def __init__(self, index: int) -> None:
        device, self.capability = find_card(index)
        self.cuda = cuda = bindings("driver")
        self.target = target_for(self.capability, assembler_version())
        self.multiprocessors = _attribute(device, "MULTIPROCESSOR_COUNT")
        self.has_pools = bool(_attribute(device, "MEMORY_POOLS_SUPPORTED"))
        self.total_memory = check(cuda.cuDeviceTotalMem(device), "examining the GPU")
        self._context = check(cuda.cuDevicePrimaryCtxRetain(device), "opening the GPU")
        # Finalisers leave their handles here, since they may run in the middle of a driver call.
        self.spare_events: list[Any] = []
        self.dead_modules: list[Any] = []
        self.dead_graphs: list[list[Any]] = []  # The executable one, if any, and its source.
        with self:
            flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream = check(cuda.cuStreamCreate(flags), "opening the GPU")

    def __enter__(self) -> Any:
        check(self.cuda.cuCtxPushCurrent(self._context), "selecting the GPU")
        return self.cuda

    def __exit__(self, *exception: object) -> None:
        self.cuda.cuCtxPopCurrent()

    def wait(self, then: Callable[[Any], object] | None = None) -> None:
        """Ctrl-C ends the wait, except for what `then` adds to the stream once that is idle.

        So a copy that is issued there, with the bindings that it is given, never outlasts the call.
        """
        with self as cuda:
            if cuda.cuStreamQuery(self.stream)[0] == _NOT_READY:
                self.mark().wait()  # Other threads could keep the stream itself busy for ever.
            dead = take_all(self.dead_modules)
            try:
                if then is not None:
                    then(cuda)
            finally:  # This is also when the driver's pool gives freed memory back.
                check(cuda.cuStreamSynchronize(self.stream), "waiting for kernels")
            self.destroy_dead_graphs()  # Before the modules that they name.
            for module in dead:
                check(cuda.cuModuleUnload(module), "unloading a kernel")

    def destroy_dead_graphs(self) -> None:
        """The context must be current. The driver lets a graph that is running finish."""
        for ready, outline in take_all(self.dead_graphs):
            if ready is not None:
                check(self.cuda.cuGraphExecDestroy(ready), "destroying a graph")
            check(self.cuda.cuGraphDestroy(outline), "destroying a graph")

    def mark(self, stream: Any = None) -> Event:
        stream = self.stream if stream is None else stream
        with self as cuda:
            spare = self.spare_events
            handle = spare.pop() if spare else check(cuda.cuEventCreate(0), "making an event")
            check(cuda.cuEventRecord(handle, stream), "recording an event")
        return Event(self, handle)

    def order(self, first: Any, second: Any) -> None:
        """What the second stream gets from now on runs after what the first one has so far."""
        event = self.mark(first)
        with self as cuda:
            check(cuda.cuStreamWaitEvent(second, event._handle, 0), "ordering two streams")

    def index_holding(self, address: int) -> int | None:
        """Of the GPU that some memory belongs to, if the driver knows it."""
        with self as cuda:
            which = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            status, index = cuda.cuPointerGetAttribute(which, address)
        return None if status else int(index)

    def wait_for_others(self) -> None:
        """Waits for every library's streams."""
        with self as cuda:
            check(cuda.cuCtxSynchronize(), "waiting for another library's kernels")


class Event(Moment):
    def __init__(self, card: Card, handle: Any) -> None:
        self._card, self._handle = card, handle
        self._finaliser = Finaliser(card.spare_events, handle)

    def has_passed(self) -> bool:
        with self._card as cuda:
            result = cuda.cuEventQuery(self._handle)
        if result[0] == _NOT_READY:
            return False
        check(result, "running kernels")
        return True

    def wait(self) -> None:
        """It polls, since Python handles no signal while the driver blocks."""
        started = time.monotonic()
        with self._card as cuda:
            while (result := cuda.cuEventQuery(self._handle))[0] == _NOT_READY:
                if (taken := time.monotonic() - started) >= _SPIN:
                    time.sleep(min(taken * _NAP_SHARE, _LONGEST_NAP))
        check(result, "waiting for kernels")

    def milliseconds_since(self, earlier: Event) -> float:
        self.wait()
        with self._card as cuda:
            return check(cuda.cuEventElapsedTime(earlier._handle, self._handle), "timing a kernel")


class KeptEvent(Event):
    """Unlike a mark, it keeps its handle when it is recorded again, so others may hold that."""

    def __init__(self, card: Card) -> None:
        with card as cuda:
            super().__init__(card, check(cuda.cuEventCreate(0), "making an event"))

    @property
    def handle(self) -> int:
        return int(self._handle)

    def record(self) -> None:
        with self._card as cuda:
            check(cuda.cuEventRecord(self._handle, self._card.stream), "recording an event")


def switch_profiler(card: Card, is_on: bool) -> None:
    with card as cuda:
        check(cuda.cuProfilerStart() if is_on else cuda.cuProfilerStop(), "calling the profiler")
