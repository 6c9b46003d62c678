"""The user's source lines: where an error belongs, and when `DEBUGGING`, each operation."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tracejit.ir import ops
from tracejit.ir.graph import Location, Node
from tracejit.ir.ops import Op
from tracejit.runtime.context import thread
from tracejit.runtime.interrupts import WeakTable
from tracejit.runtime.settings import DEBUGGING

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = (PACKAGE, contextlib.__file__)
_NAMES = {ops.SCALE: "mul", ops.MULADD: "fma", ops.MULSUB: "fma"}

noted = WeakTable[object, Location]()  # For nodes, and for their tape entries.


class DerivativeLine(tuple[str, int]):
    """The line of an operation, as that of a part of its derivative."""

    operation: str


def user_location() -> Location:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def at(location: Location) -> str:
    return f"{location[0]}:{location[1]}"


def note_line(node: Node, line: Location | None = None) -> None:
    """By default, the line that is being run. Does nothing unless `DEBUGGING`."""
    if thread.flags & DEBUGGING:
        noted.put(node, line := line or thread.line or user_location())
        if node.entry is not None and noted.find(node.entry) is None:
            noted.put(node.entry, line)


@contextmanager
def on_line(line: Location | None) -> Iterator[None]:
    """What is traced in here gets that line, if it is one."""
    before = thread.line
    try:
        thread.line = line or before
        yield
    finally:
        thread.line = before


def in_derivative(entry: Any) -> AbstractContextManager[None]:
    """`on_line`, for the rule of a tape entry."""
    if (line := noted.find(entry)) is None:
        return on_line(None)
    derivative = DerivativeLine(line)
    derivative.operation = getattr(line, "operation", name_of(entry.op))
    return on_line(derivative)


def name_of(op: Op) -> str:
    """As users know it."""
    return _NAMES.get(op, op.name.removeprefix("fast_"))


def line_of(node: Node) -> Location | None:
    """None for an array in memory: the line that made it is no part of what reads it."""
    return noted.find(node) if node.operands else None
