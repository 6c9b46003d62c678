"""Catches values that leave as plain numbers while a function of them is being differentiated.

Whatever is computed from such numbers would count as a constant. Values leave only through
`convert.host_view` and `exporting`, and both call `check_read`. Code that supplies the derivative
itself, or whose result has none, is marked `unwatched`. Start at `Watch`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ParamSpec, Self, TypeVar

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.tracking import TapeEntry
from tracejit.runtime.context import NOTHING, thread
from tracejit.runtime.lines import at, user_location

P = ParamSpec("P")
T = TypeVar("T")

_READ = (
    "is read as plain numbers, so its derivative would be lost. Compute with tracejit's functions, "
    "or read detach(x) if it is meant to be a constant."
)

# Those of all threads, since a function may hand its arrays to others.
watches: list[Watch] = []


class Watch:
    """A `with` block around a function that is being differentiated with respect to `inputs`."""

    def __init__(self, operation: str, inputs: Iterable[TapeEntry | None]) -> None:
        self._operation, self._inputs = operation, set(filter(None, inputs))
        self.start = next(tracking.serials)
        self._independent: set[int] = set()  # Serials, so that many reads share one search.

    def __enter__(self) -> Self:
        watches.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        watches.remove(self)

    def inputs_behind(
        self, entries: Iterable[TapeEntry | None], ends: Sequence[TapeEntry | None] = ()
    ) -> set[TapeEntry]:
        """The watched inputs that `entries` depend on, by paths that avoid the `ends`."""
        stack, found, seen = list(entries), set(), {x.serial for x in ends if x is not None}
        while stack:
            entry = stack.pop()
            if entry is None or entry.serial in seen or entry.serial in self._independent:
                continue
            seen.add(entry.serial)
            if entry in self._inputs:
                found.add(entry)
            elif entry.serial > self.start:
                stack += entry.sources
        if not found and not ends:
            self._independent |= seen
        return found

    def message(self, fault: str) -> str:
        return (
            f"{self._operation}(): at {at(user_location())}, an array that depends on the "
            f"arguments being differentiated {fault}"
        )

    def lose(self, inputs: set[TapeEntry], fault: str) -> None:
        """Reports that part of the derivative with respect to `inputs` is about to be lost."""
        raise OperandError(self.message(fault))


class PatientWatch(Watch):
    """A watch that defers its errors until `require_whole`, when a derivative is asked for."""

    def __init__(self, operation: str, inputs: Iterable[TapeEntry | None]) -> None:
        super().__init__(operation, inputs)
        self._losses: dict[TapeEntry, str] = {}

    def lose(self, inputs: set[TapeEntry], fault: str) -> None:
        self._losses |= dict.fromkeys(inputs, self.message(fault))
        self._inputs -= inputs

    def require_whole(self, inputs: Iterable[TapeEntry | None]) -> None:
        for entry in inputs:
            if entry in self._losses:
                raise OperandError(self._losses[entry])


@contextmanager
def excused() -> Iterator[list[TapeEntry | None]]:
    """A block that enclosing watches ignore. It yields the entries that they would check."""
    before = thread.excused_since, thread.excused
    thread.excused_since, thread.excused = next(tracking.serials), []
    try:
        yield thread.excused
    finally:
        thread.excused_since, thread.excused = before


def check(
    entries: Iterable[TapeEntry | None], fault: str, ends: Sequence[TapeEntry | None] = ()
) -> None:
    """Tells the watches that the derivatives of `entries` are being lost.

    `fault` ends the error's sentence about such an array. Paths through the `ends` do not count.
    """
    if_tracked = [x for x in entries if tracking.if_tracked(x)]
    for watch in watches[::-1] if if_tracked else ():
        if watch.start < thread.excused_since:
            thread.excused += if_tracked
        elif inputs := watch.inputs_behind(if_tracked, ends):
            watch.lose(inputs, fault)


def check_read(arrays: Iterable[FlatBase]) -> None:
    """Tells the watches that the values of `arrays` are being read as plain numbers."""
    if watches:
        check([x._node.entry for x in arrays], _READ)


def is_watched(arrays: Iterable[FlatBase]) -> bool:
    """Whether any of the flat arrays depends on an argument that is being differentiated."""
    entries = [tracking.if_tracked(x._node.entry) for x in arrays]
    return any(x.start > thread.excused_since and x.inputs_behind(entries) for x in watches[:])


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a function read any array's values. The function must not return tracked arrays."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not watches:
            return function(*args, **kwargs)
        with tracking.in_grad_mode(NOTHING):
            return function(*args, **kwargs)

    return wrapped
