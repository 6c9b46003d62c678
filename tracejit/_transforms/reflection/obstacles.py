"""Aborts a recording just before the function does something that a replay could not repeat.

An `Obstacle` is a value that no cache key can describe, such as a clock or a file. A function may
have access to one and never use it, as behind `if self.debug`. Python takes the same path in every
call with the same key, so only the recording's path counts. To use an obstacle, code must load a
name that leads to it, and `sys.settrace` raises on the lines that have such a load.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, TypeVar

from tracejit._transforms.reflection.bytecode import loads_in
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit.runtime.recorder import Unrecordable

if TYPE_CHECKING:
    from _typeshed import TraceFunction

T = TypeVar("T")


def call_avoiding_obstacles(function: Callable[[], T], snapshot: Snapshot) -> T:
    """Returns `function()`, or raises `Unrecordable` before a line that may use an obstacle."""
    if not snapshot.obstacles:
        return function()
    forbidden = _forbidden_lines(snapshot)
    other = sys.gettrace()  # A debugger's or a coverage tool's, which only misses the recording.

    def on_call(frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        return on_line if id(frame.f_code) in forbidden else None

    # Events for single instructions would be more exact, but they crash Python 3.12.
    def on_line(frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        if event == "line" and (reason := forbidden[id(frame.f_code)].get(frame.f_lineno)):
            raise Unrecordable(reason)
        return on_line

    try:
        sys.settrace(on_call)
        return function()
    finally:
        sys.settrace(other)


def _forbidden_lines(snapshot: Snapshot) -> dict[int, dict[int | None, str]]:
    """For the id of each code object, the lines that must not run, each with the reason."""
    reasons, forbidden = _reasons_by_name(snapshot), dict[int, dict[int | None, str]]()
    codes = [code for code, _ in snapshot.policy.codes.pairs()]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        for name, line in loads_in(code):
            if name in reasons:
                forbidden.setdefault(id(code), {})[line] = reasons[name]
    return forbidden


def _reasons_by_name(snapshot: Snapshot) -> dict[str, str]:
    """The names that lead to obstacles. Raises if code can get to one without any name."""
    reasons, is_reflective = {}, snapshot.policy.usage.is_reflective
    for position, name, reason in snapshot.obstacles:
        names = [name] if name is not None else snapshot.names_leading_to(position, is_reflective)
        if names is None:
            raise Unrecordable(reason)
        reasons.update(dict.fromkeys(names, reason))
    return reasons
