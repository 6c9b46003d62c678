"""Runs a fixed sequence of launches, of which a device may take its share in one piece.

A launch in a batch commits its results before it has been issued. If the function raises, it never
is. So it must show its results to nothing until it has returned. An array that it was to
update in place is marked as lost by then, and raises when it is read.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.device import Batch
from tracejit.runtime.evaluate import exclusively
from tracejit.runtime.launches import Call
from tracejit.runtime.settings import LOGGING, REPORTING, process

if TYPE_CHECKING:
    from tracejit.runtime.faults import Journal
    from tracejit.runtime.launches import Launch

# These time each launch, or wait for it.
_WATCHING = REPORTING | int(JitFlag.LaunchBlocking)

A = TypeVar("A")
T = TypeVar("T")


class Launcher(Protocol):
    def __call__(self, run: Callable[[A], T], argument: A, /) -> T:
        """`run(argument)`, under the evaluation lock."""


def launcher(replicas: list[Launch | Call]) -> Launcher:
    """What calls a function that runs all these replicas, in order. Nothing else may run them."""
    gpus = list(dict.fromkeys(launch.device for launch in replicas if launch.device.gpu))
    for device in gpus:
        own = [launch for launch in replicas if launch.device is device]
        if any(isinstance(x, Call) and not x.is_on_card for x in own):
            continue  # A call on the host waits for the launches before it.
        batch = device.batch([x.runner for x in own], sum(x.allocated_bytes for x in own))
        if batch is not None:
            for launch in own:
                launch.join(batch)
            assert device.journal is not None
            batched = partial(_batched, batch, device.journal)
            return lambda run, argument: exclusively(gpus, partial(batched, run), argument)
    return partial(exclusively, gpus)


def _batched(batch: Batch, journal: Journal, run: Callable[[A], T], argument: A) -> T:
    try:
        if not thread.flags & _WATCHING and process.log_level < LOGGING:
            journal.is_ahead = batch.open()
        result = run(argument)
        if journal.is_ahead:
            batch.launch()
        return result
    finally:
        journal.is_ahead = False
        batch.close()
