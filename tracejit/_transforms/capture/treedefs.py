"""The tree definition of a captured call: how to rebuild its result and repeat its changes.

A `TreeDef` describes Python objects in terms of the call's snapshot and of its graph's results. So
it can be applied to any later call with the same key, which then gets its own objects and nodes.
"""

from __future__ import annotations

import copy
import enum
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tracejit._ops.flat.base import FlatBase, Shaped, describe, wrap
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import require_shallow
from tracejit._transforms.capture.overlay import is_stranger
from tracejit._transforms.capture.taped import Resolver
from tracejit._transforms.reflection import accessors
from tracejit._transforms.reflection.accessors import Accessor, Entries
from tracejit._transforms.reflection.changes import Change
from tracejit._transforms.reflection.libraries import Owner, module_of
from tracejit._transforms.reflection.policy import IDENTITY, Layout, Role, WalkPolicy
from tracejit._transforms.reflection.snapshot import arrays_in, is_atom
from tracejit.ir.graph import Node
from tracejit.runtime.interrupts import completely
from tracejit.runtime.recorder import Unrecordable
from tracejit.runtime.symints import ShapeEnv, SymInt


class Call(NamedTuple):
    """What a tree definition is applied to."""

    objects: list[Any]  # Those of its snapshot, and then those that are made for it.
    nodes: list[Node]  # The results.
    sizes: Sequence[int]


Maker = Callable[[Call], Any]  # Builds one Python value for a call.

_IMMUTABLE = (int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum, slice)
_EMPTY: accessors.State = ((), ())


class TreeDef:
    """Built by `change`, `rebind` and `finish` while a call is captured, and used by `apply`."""

    def __init__(self, objects: Sequence[object], shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env
        self._only: type[FlatBase] | None = None  # Of the result, if one array is all there is.
        self._known = {id(value): place for place, value in enumerate(objects)}
        self._kept: list[object] = []  # So that no identity is used again meanwhile.
        self._blanks: list[Maker] = []
        self._data = WalkPolicy(None, is_keyed=True)  # For the objects that the function has made.
        self._assignments: list[tuple[Maker, Accessor, list[tuple[Maker, Maker]]]] = []
        self._rebindings: list[tuple[int, int]] = []
        self._result: Maker = lambda call: None
        self.nodes: dict[Node, tuple[int, Family]] = {}  # Each result, with its position.

    def place(self, array: FlatBase) -> int:
        """The array's position among the graph's results. It is added if it is new."""
        return self.nodes.setdefault(array._node, (len(self.nodes), array._family))[0]

    def rebind(self, place: int, array: FlatBase) -> int:
        """Notes that the snapshot's array at `place` has a new node, and gives its position."""
        self._rebindings.append((place, self.place(array)))
        return self._rebindings[-1][1]

    def change(self, change: Change) -> None:
        """Notes a write to a container or an attribute that existed before the call."""
        holder, accessor, *_, is_fixed = change.reading
        maker = (lambda call: holder) if is_fixed else self._maker(holder)
        self._assign(maker, accessor, accessor.entries(change.old, change.new))

    def _assign(self, holder: Maker, accessor: Accessor, entries: Entries) -> None:
        makers = [(self._maker(key), self._maker(value)) for key, value in entries]
        self._assignments.append((holder, accessor, makers))

    def finish(self, result: object) -> None:
        """Notes the call's return value, and drops what only building needed."""
        try:
            self._result = self._maker(result)
        except RecursionError:
            require_shallow(result, "freeze")
            raise
        self._known, self._kept = {}, []
        del self._data
        if isinstance(result, FlatBase) and len(self._blanks) == len(self.nodes) == 1:
            self._only = None if self._rebindings or self._assignments else type(result)

    def _maker(self, value: Any) -> Maker:
        kind = type(value)
        if kind is SymInt:
            return lambda call: Resolver(self._shape_env, call.sizes)(value)
        if is_atom(value):
            return lambda call: value
        if isinstance(value, tuple | frozenset):
            parts, build = list(map(self._maker, value)), getattr(kind, "_make", kind)
            return lambda call: build([part(call) for part in parts])
        is_new = id(value) not in self._known
        if is_new:
            if (blank := self._blank(value)) is None:
                return lambda call: value
            self._known[id(value)] = len(self._known)
            self._kept.append(value)
            self._blanks.append(blank)
        place = self._known[id(value)]
        maker: Maker = lambda call: call.objects[place]  # noqa: E731
        own = (
            [accessors.EVERY_ATTRIBUTE]
            if isinstance(value, Shaped) or hasattr(kind, "_snapshot_children")
            else self._data.layout(kind).accessors
        )
        for accessor in own if is_new else ():
            if accessor.is_replayable:
                self._assign(maker, accessor, accessor.entries(_EMPTY, accessor.read(value)))
        return maker

    def _blank(self, value: Any) -> Maker | None:
        """A maker of an empty object like `value`, or None if all calls can share the value."""
        kind = type(value)
        if isinstance(value, FlatBase):
            place = self.place(value)
            return lambda call: wrap(kind, call.nodes[place])
        if isinstance(value, (list, dict, set, deque, *accessors.BUFFERS[:-1])):
            model = copy.copy(value)
            if isinstance(model, list | dict | set | deque):
                model.clear()
            return lambda call: copy.copy(model)
        layout = self._data.layout(kind)
        if self._can_be_shared(value, layout):
            return None
        new: Any = object.__new__ if isinstance(value, Shaped) else kind.__new__
        is_plain = new is object.__new__ or kind is SimpleNamespace
        if layout.role is Role.OPAQUE or not is_plain or self._holds_own_arrays(kind):
            raise Unrecordable(f"a new {describe(value)}, of which each call would need its own")
        return lambda call: new(kind)

    def _holds_own_arrays(self, holder: type | ModuleType) -> bool:
        """Whether a class or a module has arrays that the function has made, and so is new."""
        lineage = holder.__mro__[:-1] if isinstance(holder, type) else (holder,)
        owners = [x for x in lineage if self._data.owner(module_of(x)) is not Owner.OURS]
        values = [x for owner in owners for x in vars(owner).values()]
        return not all(map(is_stranger, arrays_in(values, self._known)))

    def _can_be_shared(self, value: object, layout: Layout) -> bool:
        if isinstance(value, type | ModuleType):
            return not self._holds_own_arrays(value)
        if type(value) is weakref.ref:  # One to a node only asks whether an array has changed.
            return value() is None or type(value()) is Node
        if type(value) is FunctionType:
            return not (
                value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
            )
        is_fixed = isinstance(value, _IMMUTABLE) or layout.role in (Role.VALUE, Role.CALLABLE)
        return is_fixed or layout.accessors[:1] == (IDENTITY,)

    def apply(
        self,
        objects: list[Any],
        nodes: list[Node],
        sizes: Sequence[int],
        also: Callable[[], None] | None = None,
    ) -> Any:
        """Repeats the call's changes on these objects, and returns its result. A hot path.

        Either all changes are made and `also` is called, or none are.
        """
        if self._only is not None and also is None:
            array = object.__new__(self._only)
            array._node = nodes[0]
            return array
        call = Call(objects, nodes, sizes)
        for blank in self._blanks:
            objects.append(blank(call))
        assignments = [
            (accessor, holder(call), [(key(call), value(call)) for key, value in makers])
            for holder, accessor, makers in self._assignments
        ]
        completely(partial(self._commit, call, assignments, also))
        return self._result(call)

    def _commit(
        self,
        call: Call,
        assignments: list[tuple[Accessor, object, Entries]],
        also: Callable[[], None] | None,
    ) -> None:
        for place, result in self._rebindings:
            call.objects[place]._node = call.nodes[result]
        for accessor, holder, entries in assignments:
            accessor.write(holder, entries)
        if also is not None:
            also()
