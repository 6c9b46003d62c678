"""What evaluation does while a frozen function is being recorded: it only notes where it would.

What needs values stops such a recording, and also the tracing of a function by `vmap` or the like.
"""

from __future__ import annotations

from tracejit.ir.graph import Node
from tracejit.runtime.context import thread
from tracejit.runtime.device import Device

Cut = tuple[Device, list[Node]]

_MOST_PARTS = 35_000  # Planning so many takes some seconds.

recordings: set[object] = set()  # One for each, in any thread. Hot paths test this first.


class FreezeError(RuntimeError):
    """A frozen function does something that a replay could not repeat."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        thread.refusal = "a read of values"


class TracingError(RuntimeError):
    """A function does something that its one tracing for a transformation cannot stand for."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        thread.refusal = "an error in a transformation"


class Unrecordable(BaseException):
    """The function has to be run as it is."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        thread.refusal = reason


def is_recording() -> bool:
    return bool(recordings) and thread.cuts is not None


def count_part() -> None:
    """For a read or a write of a part of an array, which would be quick outside a recording."""
    if thread.cuts is not None:
        thread.parts += 1
        if thread.parts > _MOST_PARTS:
            raise Unrecordable(f"more than {_MOST_PARTS:,} accesses to small parts of arrays")


def need_values(what: str) -> None:
    """For an operation whose launches depend on values, or that computes on the host."""
    if is_recording():
        raise Unrecordable(what)
    refuse_in_transformation(what)


def refuse_in_transformation(what: str) -> None:
    if thread.transformation is not None:
        raise TracingError(
            f"{thread.transformation}(): the function is traced once, with no values, so it cannot "
            f"have {what}. Move that out of it."
        )
