"""Values on their way between processes: flat arrays, and a pickle of all that is around them.

The arrays are found by pickling, so no tracked array can leave unseen, whatever holds it. Start at
`take_apart` and `put_together`. This module also imports Dask, which tracejit does not require.
"""

from __future__ import annotations

import functools
import io
import pickle
import uuid
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from tracejit._ops.flat import evaluation
from tracejit._ops.flat.base import FlatBase, Nested
from tracejit._ops.flat.convert import host_copy, upload
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.nd.strided import Strided
from tracejit._typed.tensors import core as tensor_core
from tracejit.ir.graph import Node, Shape
from tracejit.numpy import core as numpy_core
from tracejit.opt import Optimizer
from tracejit.runtime.interrupts import WeakTable

try:
    dask = import_module("dask")
    distributed = import_module("distributed")
    Pickler: Any = import_module("cloudpickle").Pickler
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"tracejit.distributed needs Dask ({error}). Install it with: pip install distributed",
        name=error.name,
    ) from None

WorkerPlugin: Any = distributed.WorkerPlugin

# A class that travels by value: its ticket, and what `take_apart` gives for it.
PackedClass = tuple[str | None, bytes, list[FlatBase]]
PackClass = Callable[[type], PackedClass]


def _nested(cls: type[Nested], items: list[FlatBase]) -> Nested:
    return cls._of(items)


def _view(
    base: FlatBase, layout: tuple[Shape, Shape, int], dtype: np.dtype[np.generic], is_boxed: bool
) -> numpy_core.Array:
    array = numpy_core.make(Strided(base, *layout), dtype)
    array._is_boxed = is_boxed
    return array


class StaysBehind:
    """A sharded function. It is never sent, though what it shards may well hold it."""


def _left_behind(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("sharded(): a shard cannot call a sharded function. Call the plain one.")


def _stand_in() -> Callable[..., NoReturn]:
    return _left_behind


class _Packer(Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, arrays: list[FlatBase], pack_class: PackClass | None
    ) -> None:
        super().__init__(file)
        self._arrays, self._pack_class = arrays, pack_class and functools.cache(pack_class)
        self._places = {id(array): place for place, array in enumerate(arrays)}

    def persistent_id(self, value: object) -> int | PackedClass | None:
        if isinstance(value, FlatBase) and value._family.is_traced:
            if id(value) not in self._places:
                self._places[id(value)] = len(self._arrays)
                self._arrays.append(value)
            return self._places[id(value)]
        if self._pack_class and isinstance(value, type) and _travels_by_value(value):
            return self._pack_class(value)
        return None

    def reducer_override(self, value: object) -> object:
        """Reduces the values whose own pickles would copy their flat arrays, or evaluate them."""
        if isinstance(value, Nested):
            return _nested, (type(value), value._items)
        if isinstance(value, tensor_core.TensorBase):
            return tensor_core.make, (value._stored(), value.shape)
        if isinstance(value, numpy_core.Array):
            view = value._view
            layout = (view.shape, view.strides, view.offset)
            return _view, (view.base, layout, value.dtype, value._is_boxed)
        if isinstance(value, Optimizer):
            return dict, (dict(value),)
        if isinstance(value, StaysBehind):
            return _stand_in, ()
        return super().reducer_override(value)


# A script's classes travel by value. Loading one replaces its methods with copies, which would cut
# the caller's off from their globals, and make a worker's frozen function record again. So each has
# a ticket, by which its own process knows it.

_tickets = WeakTable[type, str]()
_own = WeakTable[type, str]()  # Those that this process has given out.
_loaded: dict[str | None, tuple[bytes, list[Node], type]] = {}  # By ticket, with their sources.
_MOST_LOADED = 256


def _travels_by_value(cls: type) -> bool:
    return id(cls) in _tickets or cls.__module__ == "__main__" or "<locals>" in cls.__qualname__


def _sent(cls: type) -> PackedClass:
    """How the caller packs a class: whole, and with a ticket."""
    ticket = _own.put(cls, _tickets.find(cls) or _tickets.put(cls, uuid.uuid4().hex))
    return ticket, *take_apart(cls, pack_class=None)


def returned(cls: type) -> PackedClass:
    """How a worker packs a class: by its ticket alone, if it came from the caller."""
    if (ticket := _tickets.find(cls)) is not None:
        return ticket, b"", []
    return None, *take_apart(cls, pack_class=None)


def _received(ticket: str | None, layout: bytes, arrays: list[FlatBase]) -> type:
    """Unpacks a class. The caller gets its own back, and a worker reuses an unchanged one."""
    for cls, own in _own.pairs():
        if own == ticket:
            return cls
    nodes, last = [x._node for x in arrays], _loaded.get(ticket)
    if last is not None and last[:2] == (layout, nodes):
        return last[2]
    cls = put_together(layout, arrays)
    if len(_loaded) >= _MOST_LOADED:
        _loaded.clear()
    _loaded[ticket] = layout, nodes, cls
    if ticket is not None:
        _tickets.put(cls, ticket)
    return cls


def restore(classes: Sequence[PackedClass]) -> None:
    """Loads one value's classes again, since loading another version changes them in place."""
    for packed in classes:
        _received(*packed)


def take_apart(
    value: object, known: Sequence[FlatBase] = (), pack_class: PackClass | None = _sent
) -> tuple[bytes, list[FlatBase]]:
    """A pickle without flat arrays, and a list of those arrays, with the `known` ones first."""
    file, arrays = io.BytesIO(), list(known)
    _Packer(file, arrays, pack_class).dump(value)
    return file.getvalue(), arrays


def put_together(
    layout: bytes, arrays: Sequence[FlatBase], classes: list[PackedClass] | None = None
) -> Any:
    """The inverse of `take_apart`. The value holds these very handles.

    The classes that it loads are added to `classes`, for `restore`.
    """

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int | PackedClass) -> FlatBase | type:
            if isinstance(place, int):
                return arrays[place]
            if classes is not None and all(place[0] != x[0] for x in classes):
                classes.append(place)
            return _received(*place)

    return Unpacker(io.BytesIO(layout)).load()


class Parcel:
    """Flat arrays in host memory, where None stands for zeros. Dask does not look inside it.

    Two can be added if their `outline`s, which describe them to the user, are equal.
    """

    def __init__(
        self, arrays: Sequence[FlatBase | None], layout: bytes = b"", outline: str = ""
    ) -> None:
        evaluation.eval(arrays)
        self.layout, self._outline = layout, outline
        self._classes: list[Any] = [type(x) for x in arrays]
        self.values: list[Any] = [None if x is None else unwatched(host_copy)(x) for x in arrays]

    def __sizeof__(self) -> int:
        return len(self.layout) + sum(x.nbytes for x in self.values if x is not None)

    def arrays(self, start: int = 0) -> list[Any]:
        """Uploads the values from `start` on, as new untracked arrays."""
        pairs = zip(self._classes[start:], self.values[start:], strict=True)
        return [None if values is None else upload(cls, values) for cls, values in pairs]

    def __add__(self, other: Parcel) -> Parcel:
        if self._outline != other._outline:
            raise SizeError(
                f"sharded(): one shard returned {self._outline} and another {other._outline}, so "
                "they cannot be added. Return one structure, with the same types and shapes."
            )
        total = object.__new__(Parcel)
        vars(total).update(vars(self))
        with np.errstate(all="ignore"):
            pairs = zip(self.values, other.values, strict=True)
            total.values = [None if a is None or b is None else a + b for a, b in pairs]
        return total
