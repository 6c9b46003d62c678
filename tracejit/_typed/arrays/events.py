"""`Event`: a point in a device's work, to wait for or to time."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from tracejit._ops.flat.base import describe
from tracejit._ops.flat.errors import OperandError
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.device import Device
from tracejit.runtime.recorder import need_values
from tracejit.runtime.settings import JitFlag, flag


class Event:
    """A point among the kernels that have been launched. It evaluates nothing itself."""

    _device: ClassVar[Device]

    def __init__(self, enable_timing: bool = True) -> None:
        self._is_timed, self._is_recorded = bool(enable_timing), False
        self._moment: Any = None
        if self._device is CUDA:
            from tracejit.runtime.cuda.driver import KeptEvent

            self._moment = KeptEvent(CUDA.card)

    def _surveyed(self) -> tuple[Any, ...]:
        """Recording it does not make a frozen function's next call another kind of call."""
        return ()

    @property
    def handle(self) -> int:
        """The driver's `CUevent`, valid while this object lives. It is 0 on the CPU."""
        return self._moment.handle if self._device is CUDA else 0

    def record(self) -> None:
        """Moves the event to the end of what has been launched so far."""
        need_values("an Event")
        if self._device is CUDA:
            self._moment.record()
        else:
            self._moment = self._device.mark()
        self._is_recorded = True

    def query(self) -> bool:
        """Whether all that was launched before `record` has finished. It never waits."""
        need_values("an Event")
        return not self._is_recorded or self._moment.has_passed()

    def wait(self) -> None:
        """Returns once `query` would be true."""
        need_values("an Event")
        if self._device is CUDA and self._is_recorded:
            if flag(JitFlag.ForbidSynchronization):
                raise RuntimeError(
                    "Event: this would wait for the GPU, and JitFlag.ForbidSynchronization is on. "
                    "Use query(), or turn the flag off."
                )
            self._moment.wait()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to the other. It waits for both."""
        if not isinstance(end_event, Event) or end_event._device is not self._device:
            raise OperandError(
                f"elapsed_time(): the end is a {type(end_event).__module__}.{describe(end_event)}. "
                f"Pass a {type(self).__module__}.Event."
            )
        for name, event in (("start", self), ("end", end_event)):
            if not event._is_timed:
                raise RuntimeError(
                    f"elapsed_time(): the {name} event keeps no time. Make it with "
                    "enable_timing=True."
                )
            if not event._is_recorded:
                raise RuntimeError(
                    f"elapsed_time(): the {name} event has no place yet. Call its record() first."
                )
            event.wait()
        return end_event._moment.milliseconds_since(self._moment)


@functools.cache
def _class_for(device: Device) -> type[Event]:
    module = f"tracejit.{device.backend.name.lower()}"
    members = {"__module__": module, "__doc__": Event.__doc__, "_device": device}
    return type("Event", (Event,), members)


def event_type(types: Any, name: str) -> type[Event]:
    """The class for one type module, which shares it with its `ad` module."""
    return _class_for(types.Float._family.device)
