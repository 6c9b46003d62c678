"""Stops a recording just before it does something that a replay could not repeat.

A function may be able to reach a clock or a file, and never do so, as behind `if self.debug`. Its
Python takes the same path in every call with the same key, so only the recording's path counts.
To get at an obstacle, code has to load one of its names, and a tracer watches those lines.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from tracejit._ops.flat.base import FlatBase
from tracejit._transforms.reflection.bytecode import loads_in
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit.runtime.recorder import Unrecordable


def guarded(function: Callable[[], Any], snapshot: Snapshot) -> Any:
    """What the function returns, unless it comes to an obstacle."""
    if not snapshot.obstacles:
        return function()
    wires = _wires(snapshot)
    other = sys.gettrace()  # A debugger's or a coverage tool's, which only misses the recording.

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if id(frame.f_code) in wires else None

    # Events for single instructions would be more exact, but they crash Python 3.12.
    def on_line(frame: FrameType, event: str, argument: FlatBase | None) -> Any:
        if event == "line" and (reason := wires[id(frame.f_code)].get(frame.f_lineno)):
            raise Unrecordable(reason)
        return on_line

    try:
        sys.settrace(on_call)
        return function()
    finally:
        sys.settrace(other)


def _wires(snapshot: Snapshot) -> dict[int, dict[int | None, str]]:
    """By the identity of the code, the lines that must not run, and why."""
    reasons, wires = _reasons_by_name(snapshot), dict[int, dict[int | None, str]]()
    codes = [code for code, _ in snapshot.reach.codes.pairs()]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
        for name, line in loads_in(code):
            if name in reasons:
                wires.setdefault(id(code), {})[line] = reasons[name]
    return wires


def _reasons_by_name(snapshot: Snapshot) -> dict[str, str]:
    reasons, is_reflective = {}, snapshot.reach.usage.is_reflective
    for position, name, reason in snapshot.obstacles:
        names = [name] if name is not None else snapshot.gates_of(position, is_reflective)
        if names is None:
            raise Unrecordable(reason)
        reasons.update(dict.fromkeys(names, reason))
    return reasons
