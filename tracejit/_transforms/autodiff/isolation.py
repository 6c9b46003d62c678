"""Boundaries at which a reverse pass waits, until the block that it was started in has ended."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.tracking import Vertex
from tracejit._transforms.autodiff.totals import Totals


@dataclass(eq=False)
class Isolation:
    first_serial: int  # Older vertices are outside.
    scope: scopes.Scope | None
    totals: Totals | None  # Of the pass whose rule is running. It takes what is for the `caught`.
    caught: frozenset[Vertex | None]
    followers: list[Callable[[], None]] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.isolations: list[Isolation] = []


thread = _Thread()


@contextmanager
def isolated(totals: Totals | None = None, hub: Vertex | None = None) -> Iterator[Isolation]:
    caught = frozenset(() if hub is None else hub.sources)
    isolation = Isolation(next(tracking.serials), scopes.thread.scope, totals, caught)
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


def catcher(vertex: Vertex) -> Totals | None:
    """The running pass that takes whatever is accumulated into this vertex."""
    for isolation in reversed(thread.isolations):
        if isolation.totals is not None and vertex in isolation.caught:
            return isolation.totals
    return None
