"""Traces a call of the user's code on placeholders, and leaves Python's state as it found it.

`Inputs` describes the arrays that the call can reach, `StandIns` makes a placeholder node for each,
and `Capture.trace` runs the function on those.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import Any, TypeVar

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.escapes import watches
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.nd.strided import row_major
from tracejit._transforms.capture.overlay import is_stranger, overlaid
from tracejit._transforms.capture.treedefs import TreeDef
from tracejit._transforms.reflection import accessors
from tracejit._transforms.reflection.changes import Baseline
from tracejit._transforms.reflection.policy import has_free_rows
from tracejit._transforms.reflection.snapshot import Snapshot, arrays_in
from tracejit._typed.arrays.copying import ARGUMENT
from tracejit._typed.tensors.core import TensorBase
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.function import INPUT
from tracejit.ir.graph import Node, make_node
from tracejit.runtime import recorder
from tracejit.runtime.context import GradMode, JitFlag, thread, tracers
from tracejit.runtime.interrupts import with_cleanup
from tracejit.runtime.recorder import Cut, FreezeError, Unrecordable
from tracejit.runtime.symints import ShapeEnv, SymInt

T = TypeVar("T")

_SCOPE = int(JitFlag.FreezingScope)


class Inputs:
    """The distinct arrays that a call can reach, with their gradients, and how they are related.

    `relations` goes into the call's key. `arrays` has one array for each distinct node. No node is
    held here, since that would prevent updates in place.
    """

    __slots__ = ("arrays", "entries", "places", "relations", "sizes")

    def __init__(self, found: list[FlatBase]) -> None:
        """`found` has the flat arrays of the call's snapshot. This is a hot path."""
        self.relations = key = list[
            Hashable
        ]()  # Which are the same, have one size, or are tracked.
        self.arrays: list[FlatBase] = []
        self.places: list[int] = []  # In `arrays`, of each that was found and then each gradient.
        self.entries: dict[TapeEntry, int] = {}
        self.sizes: dict[int, int] = {}  # Each that is above 1, with its place.
        nodes: dict[int, int] = {}
        queue = found[:]
        for array in queue:
            node = array._node
            place = nodes.setdefault(id(node), len(nodes))
            self.places.append(place)
            key.append(place)
            if place < len(self.arrays):
                continue
            self.arrays.append(array)
            size = node.shape[0]
            key.append(size if size < 2 else ~self.sizes.setdefault(size, len(self.sizes)))
            if (entry := node.entry) is not None:
                if entry not in self.entries and entry.grad is not None:
                    queue.append(entry.grad)
                number = self.entries.setdefault(entry, len(self.entries))
                counts = tracking.if_tracked(entry) is not None
                key.append((number, counts, _origin(entry), entry.grad is None))


def are_readable(arrays: list[FlatBase]) -> bool:
    """Whether the arrays can be evaluated: none depends on a placeholder or on an ended body."""
    stack, seen = [array._node for array in arrays], set[int]()
    while stack:
        if type(node := stack.pop()) is not Node or node.op is INPUT or node.op is g.PARAMETER:
            return False
        if node.operands and id(node) not in seen:
            seen.add(id(node))
            stack += node.operands
    return True


class StandIns:
    """A node for each input: a placeholder for those in `opaque`, and a literal for the rest."""

    def __init__(self, inputs: Inputs, opaque: set[int], shape_env: ShapeEnv | None) -> None:
        """With a `shape_env`, their sizes are symbolic."""
        shapes: dict[int, Any] = {
            size: (size if shape_env is None else SymInt(shape_env, (n,), size),)
            for size, n in inputs.sizes.items()
        }
        self.nodes: list[Node] = []
        for place, array in enumerate(inputs.arrays):
            node = array._node
            op, data = (INPUT, None) if place in opaque else (node.op, node.data)
            shape = shapes.get(node.shape[0], g.SINGLE if node.shape[0] else (0,))
            self.nodes.append(make_node(op, node.dtype, shape, (), data))
        self.entries = self._entries(inputs)
        self.grad_mode = self._grad_mode(list(inputs.entries))

    def gradients(self) -> list[Node | None]:
        return [None if x.grad is None else x.grad._node for x in self.entries]

    def _entries(self, inputs: Inputs) -> list[TapeEntry]:
        entries: list[TapeEntry] = []
        gradients = iter(inputs.places[len(inputs.places) - _gradients(inputs) :])
        for array, node in zip(inputs.arrays, self.nodes, strict=True):
            if (real := array._node.entry) is None:
                continue
            if inputs.entries[real] == len(entries):
                entries.append(
                    tracking.make_entry(ops.CAST, node, real.family, (None,), (), _origin(real))
                )
                if real.grad is not None:
                    entries[-1].grad = wrap(real.cls, self.nodes[next(gradients)])
            node.entry = entries[inputs.entries[real]]
        return entries

    def _grad_mode(self, real: list[TapeEntry]) -> GradMode:
        """A grad mode under which each stand-in's tape entry counts if the real one does."""
        grad_mode = thread.grad_mode
        if not grad_mode.is_selective:
            return grad_mode
        pairs = zip(self.entries, map(tracking.if_tracked, real), strict=True)
        default = grad_mode.by_default
        return GradMode(default, {own.serial for own, counts in pairs if bool(counts) != default})


def _origin(entry: TapeEntry) -> str | None:
    """The `data` of a stand-in's tape entry, which tells whether the real array is computed.

    An argument that depends on something that is being differentiated by counts as computed.
    """
    if entry.data is ARGUMENT:
        return tracking.OUTSIDE if any(x.inputs_behind([entry]) for x in watches) else ARGUMENT
    return tracking.OUTSIDE if any(entry.sources) else None


def _gradients(inputs: Inputs) -> int:
    return sum(entry.grad is not None for entry in inputs.entries)


class Overtaken(Unrecordable):
    """The state that the function began with has changed, so only a later call can be recorded."""


class _Left:
    """What a stand-in becomes, if the function has left it somewhere."""

    @staticmethod
    def ended() -> FreezeError:
        return FreezeError(
            "This array was computed while a frozen function was being recorded, and has no "
            "values. Return it from the function."
        )


class Capture:
    """One tracing of a call. Nothing is evaluated: `cuts` notes where the code asked for that."""

    def __init__(
        self, snapshot: Snapshot, inputs: Inputs, stand_ins: StandIns, shape_env: ShapeEnv
    ) -> None:
        self._snapshot, self._inputs, self._shape_env = snapshot, inputs, shape_env
        self.stand_ins, self.treedef = stand_ins, TreeDef(snapshot.objects, shape_env)
        self.cuts: list[Cut] = []
        # For each input and each array that has it, the result that takes its place, or None.
        self.rebound: dict[int, list[int | None]] = {}
        self.changes_globals = False  # Those of a module or a class.

    def trace(self, function: Callable[[], object], close: Callable[[], T]) -> T:
        """Calls `function` on the stand-ins, and returns what `close` gives while they last."""
        snapshot, stand_ins = self._snapshot, self.stand_ins
        pairs = zip(snapshot.arrays, self._inputs.places, strict=False)
        nodes = {id(array): stand_ins.nodes[place] for array, place in pairs}
        shapes = {
            id(x): (nodes[id(x._stored())].shape[0] // prod(x.shape[1:]), *x.shape[1:])
            for x in snapshot.objects
            if issubclass(type(x), TensorBase)
            and has_free_rows(x.shape)
            and id(x._stored()) in nodes
        }
        gradients = [x.grad for x in stand_ins.entries if x.grad is not None]
        waiting = thread.pending
        try:
            thread.pending = {}
            return overlaid(partial(self._undone, function, close), nodes, shapes, gradients)
        finally:
            thread.pending = waiting
            scopes.end([x for x in stand_ins.nodes if x.op is INPUT], _Left)  # type: ignore[arg-type]

    def _undone(self, function: Callable[[], object], close: Callable[[], T]) -> T:
        """Records the call, and then undoes its changes to Python's state."""

        def is_foreign(old: object, new: object) -> bool:
            return any(map(is_stranger, arrays_in(new, self._snapshot.positions)))

        baseline = Baseline(self._snapshot, is_foreign)
        return with_cleanup(partial(self._recorded, function, close, baseline), baseline.restore)

    def _recorded(
        self, function: Callable[[], object], close: Callable[[], T], baseline: Baseline
    ) -> T:
        grad_mode = thread.grad_mode
        try:  # A context manager would not do: Ctrl-C can strike as it ends.
            recorder.recordings.add(self)
            tracers.add(self)
            thread.cuts, thread.refusal = self.cuts, None
            thread.parts = 0
            thread.grad_mode = self.stand_ins.grad_mode
            thread.flags |= _SCOPE
            row_major.cache_clear()  # A symbolic int and its number are equal as keys.
            result = function()
            if thread.refusal is not None:
                raise Unrecordable(thread.refusal)
            self._note_changes(baseline)
            self.treedef.finish(result)
            return close()
        finally:
            self._shape_env.owner = thread.cuts = None
            thread.flags &= ~_SCOPE
            thread.grad_mode = grad_mode
            recorder.recordings.discard(self)
            tracers.discard(self)
            row_major.cache_clear()

    def _note_changes(self, baseline: Baseline) -> None:
        """Adds the function's changes to Python's state and to arrays to the tree definition."""
        snapshot = self._snapshot
        for change in baseline.changes():
            accessor, position = change.reading.accessor, change.reading.position
            if accessor is accessors.CACHE or not baseline.may_have_made(change):
                raise Overtaken
            if accessors.is_generator(accessor):
                raise Unrecordable(f"a draw from the generator {snapshot.path_at(position)!r}")
            if not accessor.is_replayable:
                raise Unrecordable(f"a write to {snapshot.path_at(position)!r}")
            self.changes_globals |= change.reading.is_fixed
            self.treedef.change(change)
        places = {id(value): place for place, value in enumerate(snapshot.objects)}
        for array, slot in zip(snapshot.arrays, self._inputs.places, strict=False):
            is_same = array._node is self.stand_ins.nodes[slot]
            new = None if is_same else self.treedef.rebind(places[id(array)], array)
            self.rebound.setdefault(slot, []).append(new)
