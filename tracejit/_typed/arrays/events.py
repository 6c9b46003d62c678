"""`Event`: a point in a device's work, to wait for or to time."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

from tracejit._ops.flat.base import describe
from tracejit._ops.flat.errors import OperandError
from tracejit.runtime.context import JitFlag
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.device import Device, Moment
from tracejit.runtime.recorder import need_values
from tracejit.runtime.settings import flag

if TYPE_CHECKING:
    from tracejit.runtime.cuda.driver import KeptEvent


class Event:
    """A point among the kernels that have been launched. It evaluates nothing itself."""

    _device: ClassVar[Device]

    def __init__(self, enable_timing: bool = True) -> None:
        self._is_timed = bool(enable_timing)
        self._moment: Moment | None = None  # Until it is recorded.
        self._cuda_event: KeptEvent | None = None
        if self._device is CUDA:
            from tracejit.runtime.cuda import driver

            self._cuda_event = driver.KeptEvent(CUDA.card)

    def _snapshot_children(self) -> tuple[()]:
        """None of its state is part of a frozen function's key, so `record` causes no new trace."""
        return ()

    @property
    def handle(self) -> int:
        """The driver's `CUevent`, valid while this object lives. It is 0 on the CPU."""
        return 0 if self._cuda_event is None else self._cuda_event.handle

    def record(self) -> None:
        """Moves the event to the end of what has been launched so far."""
        need_values("an Event")
        if self._cuda_event is None:
            self._moment = self._device.mark()
        else:
            self._cuda_event.record()
            self._moment = self._cuda_event

    def query(self) -> bool:
        """Whether all that was launched before `record` has finished. It never waits."""
        need_values("an Event")
        return self._moment is None or self._moment.has_passed()

    def wait(self) -> None:
        """Returns once `query` would be true."""
        need_values("an Event")
        if self._cuda_event is not None and self._moment is not None:
            if flag(JitFlag.ForbidSynchronization):
                raise RuntimeError(
                    "Event: this would wait for the GPU, and JitFlag.ForbidSynchronization is on. "
                    "Use query(), or turn the flag off."
                )
            self._cuda_event.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to the other. It waits for both."""
        if not isinstance(end_event, Event) or end_event._device is not self._device:
            raise OperandError(
                f"elapsed_time(): the end is a {type(end_event).__module__}.{describe(end_event)}. "
                f"Pass a {type(self).__module__}.Event."
            )
        start = self._awaited("start")
        return end_event._awaited("end").milliseconds_since(start)

    def _awaited(self, role: str) -> Moment:
        """Waits for one end of `elapsed_time`, and returns where it was recorded."""
        if not self._is_timed:
            raise RuntimeError(
                f"elapsed_time(): the {role} event keeps no time. Make it with enable_timing=True."
            )
        if self._moment is None:
            raise RuntimeError(
                f"elapsed_time(): the {role} event has no place yet. Call its record() first."
            )
        self.wait()
        return self._moment


@functools.cache
def _class_for(device: Device) -> type[Event]:
    module = f"tracejit.{device.backend.name.lower()}"
    members = {"__module__": module, "__doc__": Event.__doc__, "_device": device}
    return type("Event", (Event,), members)


def event_type(types: ModuleType, name: str) -> type[Event]:
    """The class for one type module, which shares it with its `ad` module."""
    return _class_for(types.Float._family.device)
