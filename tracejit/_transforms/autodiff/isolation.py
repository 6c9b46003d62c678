"""Boundaries at which a reverse pass waits, until the block that it was started in has ended."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.accumulator import Accumulator


@dataclass(eq=False)
class Isolation:
    first_serial: int  # Older entries are outside.
    scope: scopes.Scope | None
    accumulator: (
        Accumulator | None
    )  # Of the pass whose rule is running. It takes what is for the `caught`.
    caught: frozenset[TapeEntry | None]
    followers: list[Callable[[], None]] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.isolations: list[Isolation] = []


thread = _Thread()


@contextmanager
def isolated(
    accumulator: Accumulator | None = None, producer: TapeEntry | None = None
) -> Iterator[Isolation]:
    caught = frozenset(() if producer is None else producer.sources)
    isolation = Isolation(next(tracking.serials), scopes.thread.scope, accumulator, caught)
    thread.isolations.append(isolation)
    try:
        yield isolation
    finally:
        if isolation in thread.isolations:  # After Ctrl-C, someone else may have seen to it.
            thread.isolations.remove(isolation)
    for follower in isolation.followers:
        follower()


def innermost() -> Isolation | None:
    """The last one, unless a loop or a branch has begun since."""
    last = thread.isolations[-1] if thread.isolations else None
    return last if last is not None and last.scope is scopes.thread.scope else None


def catcher(entry: TapeEntry) -> Accumulator | None:
    """The running pass that takes whatever is accumulated into this entry."""
    for isolation in reversed(thread.isolations):
        if isolation.accumulator is not None and entry in isolation.caught:
            return isolation.accumulator
    return None
