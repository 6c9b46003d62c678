"""The driver's events and profiler switch, as users see them."""

from __future__ import annotations

from tracejit.runtime.cuda.driver import Card, Event, check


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
