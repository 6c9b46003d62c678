"""The user's source lines: where an error belongs, and under `JitFlag.Debug`, each operation."""

from __future__ import annotations

import contextlib
import os
import sys

from tracejit.ir.graph import Location, Node
from tracejit.runtime.interrupts import WeakTable
from tracejit.runtime.settings import JitFlag, thread

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = (PACKAGE, contextlib.__file__)
_DEBUG = int(JitFlag.Debug)

noted = WeakTable[Node, Location]()


def user_location() -> Location:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def at(location: Location) -> str:
    return f"{location[0]}:{location[1]}"


def note_line(node: Node) -> None:
    """Does nothing without `JitFlag.Debug`."""
    if thread.flags & _DEBUG:
        noted.put(node, user_location())


def line_of(node: Node) -> Location | None:
    """None for an array in memory: the line that made it is no part of what reads it."""
    return noted.find(node) if node.operands else None
