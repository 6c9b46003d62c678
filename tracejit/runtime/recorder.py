"""What evaluation does while a frozen function is being recorded: it only notes where it would."""

from __future__ import annotations

import threading

from tracejit.ir.graph import Node
from tracejit.runtime.device import Device

Cut = tuple[Device, list[Node]]

recordings: set[object] = set()  # One for each, in any thread. Hot paths test this first.


class _Thread(threading.local):
    cuts: list[Cut] | None = None


thread = _Thread()


class FreezeError(RuntimeError):
    """A frozen function does something that a replay could not repeat."""


class Unrecordable(BaseException):
    """The function has to be run as it is."""


def is_recording() -> bool:
    return bool(recordings) and thread.cuts is not None


def need_values(what: str) -> None:
    """For an operation whose launches depend on values, or that computes on the host."""
    if is_recording():
        raise Unrecordable(what)
