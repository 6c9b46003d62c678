"""Gives some arrays other contents, as seen by one thread alone.

A recording traces on stand-ins for the very arrays that its function can reach, and other threads
may be using those. So while any thread records, the slots that hold an array's contents are read
and written through a descriptor that asks who is looking. At other times they cost nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tracejit.arrays.base import FlatBase
from tracejit.runtime.evaluate import lock
from tracejit.runtime.interrupts import completely
from tracejit.tensors.core import TensorBase

T = TypeVar("T")


class _Slot(threading.local):
    is_slot = True  # For `tracejit.reflection`.

    def __init__(self, real: Any) -> None:
        self.real = real
        self.own: dict[int, Any] = {}  # This thread's values, by the identities of their arrays.

    def __get__(self, array: Any, kind: Any = None) -> Any:
        if array is None:
            return self
        value = self.own.get(id(array))
        return self.real.__get__(array) if value is None else value

    def __set__(self, array: Any, value: Any) -> None:
        if id(array) in self.own:
            self.own[id(array)] = value
        else:
            self.real.__set__(array, value)


_NODES, _SHAPES = _Slot(vars(FlatBase)["_node"]), _Slot(vars(TensorBase)["_shape"])
_users: set[int] = set()


def overlaid(action: Callable[[], T], nodes: dict[int, Any], shapes: dict[int, Any]) -> T:
    """Calls `action` while flat arrays have these nodes, and tensors these shapes, by identity.

    Whatever it assigns to those is dropped at the end.
    """
    try:
        _install(True, nodes, shapes)
        return action()
    finally:
        completely(partial(_install, False, {}, {}))


def _install(is_used: bool, nodes: dict[int, Any], shapes: dict[int, Any]) -> None:
    with lock:
        (_users.add if is_used else _users.discard)(threading.get_ident())
        _NODES.own, _SHAPES.own = nodes, shapes
        for kind, name, slot in ((FlatBase, "_node", _NODES), (TensorBase, "_shape", _SHAPES)):
            setattr(kind, name, slot if _users else slot.real)
