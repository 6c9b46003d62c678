"""Gives some arrays other contents, as seen by one thread alone.

A recording traces on stand-ins for the very arrays that its function can reach, and other threads
may be using those. So while any thread records, the slots that hold an array's contents are read
and written through a descriptor that asks who is looking. At other times they cost nothing.

That also shows every use of an array that has no stand-in, which a replay could not follow.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from tracejit._ops.flat.base import ArrayBase, FlatBase, an_instance
from tracejit._typed.tensors.core import TensorBase
from tracejit.ir.graph import Node, Shape
from tracejit.runtime.evaluate import lock
from tracejit.runtime.interrupts import with_cleanup
from tracejit.runtime.recorder import Unrecordable, is_recording

T = TypeVar("T")


class _Slot(threading.local):
    """A descriptor in place of a slot. Only a recording thread sees the values that it holds."""

    is_slot = True  # For `tracejit._transforms.reflection`.

    def __init__(self, real: Any) -> None:
        self.real = real
        self.own: dict[int, Any] = {}  # This thread's values, by the identities of their arrays.
        self.made: set[int] | None = None  # The other arrays that it may use. None allows all.

    def __get__(self, array: ArrayBase | None, kind: type[ArrayBase] | None = None) -> object:
        if array is None:
            return self
        if (value := self.own.get(id(array))) is not None:
            return value
        is_known = self.made is None or id(array) in self.made
        if not is_known and array._family.is_traced and is_recording():
            raise Unrecordable(
                f"{an_instance(array)} in a place that it cannot follow (return that from state_fn)"
            )
        return self.real.__get__(array)

    def __set__(self, array: ArrayBase, value: object) -> None:
        if id(array) in self.own:
            self.own[id(array)] = value
            return
        if self.made is not None:
            self.made.add(id(array))  # One that is changed has been read first.
        self.real.__set__(array, value)


_NODES, _SHAPES = _Slot(vars(FlatBase)["_node"]), _Slot(vars(TensorBase)["_shape"])
_users: set[int] = set()


def overlaid(
    action: Callable[[], T],
    nodes: dict[int, Node],
    shapes: dict[int, Shape],
    others: Iterable[FlatBase],
) -> T:
    """Calls `action` while flat arrays have these nodes, and tensors these shapes, by identity.

    Whatever it assigns to those is dropped at the end. It may also use the `others`, and arrays
    that it makes.
    """

    def run() -> T:
        _install(nodes, shapes, set(map(id, others)))
        return action()

    return with_cleanup(run, partial(_install, {}, {}, None))


def is_stranger(array: FlatBase) -> bool:
    """Whether this thread's recording has neither a stand-in for an array, nor made it."""
    return id(array) not in _NODES.own and id(array) not in (_NODES.made or ())


def _install(nodes: dict[int, Node], shapes: dict[int, Shape], made: set[int] | None) -> None:
    with lock:
        (_users.discard if made is None else _users.add)(threading.get_ident())
        _NODES.own, _NODES.made, _SHAPES.own = nodes, made, shapes
        for kind, name, slot in ((FlatBase, "_node", _NODES), (TensorBase, "_shape", _SHAPES)):
            setattr(kind, name, slot if _users else slot.real)
