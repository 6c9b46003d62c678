"""Traces a call on stand-ins, and carries out any call that is like it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from sys import getrefcount
from typing import Any

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.sites import moments
from tracejit._ops.nd.strided import row_major
from tracejit._transforms.autodiff import isolation
from tracejit._transforms.autodiff.traversal import Postponed
from tracejit._transforms.freezing.derivatives import Derivatives
from tracejit._transforms.freezing.inputs import Inputs, StandIns
from tracejit._transforms.freezing.overlay import is_stranger, overlaid
from tracejit._transforms.freezing.replays import Replay
from tracejit._transforms.freezing.specialising import Resolver
from tracejit._transforms.freezing.treedefs import TreeDef
from tracejit._transforms.reflection import facets
from tracejit._transforms.reflection.changes import Baseline
from tracejit._transforms.reflection.reach import has_free_rows
from tracejit._transforms.reflection.snapshot import Snapshot, arrays_in
from tracejit._transforms.reflection.tripwire import guarded
from tracejit._typed.tensors.core import TensorBase
from tracejit.ir import graph as g
from tracejit.ir.function import INPUT, FunctionBuilder
from tracejit.ir.graph import Node
from tracejit.runtime import evaluate, pending, recorder
from tracejit.runtime.interrupts import completely
from tracejit.runtime.lru import LruCache
from tracejit.runtime.recorder import Cut, FreezeError, Unrecordable
from tracejit.runtime.settings import JitFlag, process, scoped_set_flag, thread
from tracejit.runtime.symints import ShapeEnv

Sizes = tuple[int, ...]

_SCOPE = int(JitFlag.FreezingScope)
_MOST_REPLAYS = 32  # For one recording, each for other sizes.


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


def _recorded(
    shape_env: ShapeEnv, grad_mode: tracking.GradMode, action: Callable[[], None]
) -> list[Cut]:
    """Where it evaluates. A context manager would not do: Ctrl-C can strike as it ends."""
    cuts: list[Cut] = []
    before, isolations = tracking.thread.grad_mode, len(isolation.thread.isolations)
    try:
        recorder.recordings.add(shape_env)
        recorder.thread.cuts, tracking.thread.grad_mode = cuts, grad_mode
        thread.flags |= _SCOPE
        row_major.cache_clear()  # A symbolic int and the number that it holds are equal as keys.
        action()
        return cuts
    finally:
        shape_env.owner = recorder.thread.cuts = None
        thread.flags &= ~_SCOPE
        tracking.thread.grad_mode = before
        del isolation.thread.isolations[isolations:]
        recorder.recordings.discard(shape_env)
        row_major.cache_clear()


class Recording:
    def __init__(self, inputs: Inputs, opaque: set[int]) -> None:
        """The inputs outside `opaque` are literals, whose values become part of it."""
        self.shape_env, self.opaque = ShapeEnv(), opaque
        nodes = [array._node for array in inputs.arrays]
        self.literals = [(n, x.op, x.data) for n, x in enumerate(nodes) if n not in opaque]
        self._allowed = tuple(inputs.sizes)  # The last sizes that passed the guards.
        self._replays: LruCache[Replay] = LruCache(_MOST_REPLAYS)
        self._last: tuple[Any, Replay | None] = (None, None)
        self._stand_ins = StandIns(inputs, opaque, self.shape_env)

    @property
    def held_bytes(self) -> int:
        return self._function.held_bytes

    def trace(self, function: Callable[[], Any], snapshot: Snapshot, inputs: Inputs) -> None:
        """It leaves everything as it found it."""
        pairs = zip(snapshot.arrays, inputs.places, strict=False)
        nodes = {id(array): self._stand_ins.nodes[place] for array, place in pairs}
        shapes = {
            id(x): (nodes[id(x._stored())].shape[0] // prod(x.shape[1:]), *x.shape[1:])
            for x in snapshot.objects
            if issubclass(type(x), TensorBase)
            and has_free_rows(x.shape)
            and id(x._stored()) in nodes
        }
        gradients = [x.grad for x in self._stand_ins.entries if x.grad is not None]
        try:
            overlaid(partial(self._trace, function, snapshot, inputs), nodes, shapes, gradients)
        finally:
            for device in pending.devices():
                pending.take(device)
            stand_ins = [x for x in self._stand_ins.nodes if x.op is INPUT]
            scopes.end(stand_ins, _Left)  # type: ignore[arg-type]
            del self._stand_ins
        self._is_plain = not self._aliased and not self._derivatives

    def _trace(self, function: Callable[[], Any], snapshot: Snapshot, inputs: Inputs) -> None:
        def is_foreign(old: Any, new: Any) -> bool:
            return any(map(is_stranger, arrays_in(new, snapshot.positions)))

        stand_ins, baseline = self._stand_ins, Baseline(snapshot, is_foreign)
        gradients = [None if x.grad is None else x.grad._node for x in stand_ins.entries]
        self._treedef = treedef = TreeDef(snapshot.objects, self.shape_env)
        builder = FunctionBuilder(stand_ins.nodes)
        rebound: dict[int, list[int | None]] = {}

        def run() -> None:
            with isolation.isolated() as boundary:
                result = guarded(function, snapshot)
                postponed = Postponed.among(boundary.followers)
                boundary.followers.clear()
            rebound.update(self._note_changes(snapshot, inputs, baseline))
            treedef.finish(result)
            self._derivatives = Derivatives(
                treedef, stand_ins.entries, gradients, stand_ins.nodes, postponed, self.shape_env
            )

        try:
            cuts = _recorded(self.shape_env, stand_ins.grad_mode, run)
        finally:
            completely(baseline.restore)
        self._cuts = [(device, builder.add(roots)) for device, roots in cuts]
        self._results = builder.add(treedef.nodes)
        for device in pending.devices():
            builder.add(pending.take(device))
        self._function = builder.function(self._results)
        self._note_results(stand_ins.nodes, rebound)
        for node in builder.slots:
            node.entry = None

    def _note_changes(
        self, snapshot: Snapshot, inputs: Inputs, baseline: Baseline
    ) -> dict[int, list[int | None]]:
        """For each input, it returns what has become of its arrays."""
        for change in baseline.changes():
            facet, position = change.reading.facet, change.reading.position
            if facet is facets.CACHE or not baseline.may_have_made(change):
                raise Overtaken
            if facets.is_generator(facet):
                raise Unrecordable(f"a draw from the generator {snapshot.path_at(position)!r}")
            if not facet.is_replayable:
                raise Unrecordable(f"a write to {snapshot.path_at(position)!r}")
            self._treedef.change(change)
        rebound: dict[int, list[int | None]] = {}
        places = {id(value): place for place, value in enumerate(snapshot.objects)}
        for array, slot in zip(snapshot.arrays, inputs.places, strict=False):
            is_same = array._node is self._stand_ins.nodes[slot]
            new = None if is_same else self._treedef.rebind(places[id(array)], array)
            rebound.setdefault(slot, []).append(new)
        return rebound

    def _note_results(self, inputs: list[Node], rebound: dict[int, list[int | None]]) -> None:
        function, owned = self._function, set()
        self._aliased = []  # The results that share a slot, and need nodes of their own.
        last: dict[Any, list[int]] = {}
        for (node, (place, family)), slot in zip(
            self._treedef.nodes.items(), self._results, strict=True
        ):
            if function.is_computed(slot) and slot not in owned:
                owned.add(slot)
                last.setdefault(family.device, []).append(slot)
            elif slot >= len(inputs) or node is not inputs[slot]:
                self._aliased.append(place)
        self._cuts += last.items()
        self._treedef.nodes = {}
        # Inputs that may be updated in place, with the result that takes over from each.
        self._consumed = [
            (slot, self._results[new[0]])
            for slot, new in rebound.items()
            if slot in function.targets() and slot in self.opaque and slot not in self._results
            if len(new) == 1 and new[0] is not None and not self._derivatives.keeps_inputs
        ]

    def run(self, objects: list[Any], arrays: list[Any], sizes: Sizes, entries: Any) -> Any:
        """For a snapshot's objects, and the rest as in `Inputs`. They are evaluated. A hot path."""
        key: Any = (sizes, process.threads)
        if self._consumed:
            key += tuple([x for x in self._consumed if _is_free(arrays[x[0]])])
        last, replay = self._last
        if key != last and (replay := self._replays.get(key)) is not None:
            self._last = key, replay
        nodes = (
            self._evaluate(arrays, sizes, key[2:], key) if replay is None else replay.run(arrays)
        )
        if self._is_plain:
            return self._treedef.apply(objects, nodes, sizes)
        for place in self._aliased:
            nodes[place] = tracking.alias(nodes[place])
        hand_out = self._derivatives.attach(nodes, arrays, entries, sizes)
        return self._treedef.apply(objects, nodes, sizes, hand_out)

    def resume(self, entries: Any) -> None:
        """After `run`, it takes the function's passes on past its arguments."""
        self._derivatives.resume(entries)

    def allows(self, inputs: Inputs) -> bool:
        if (sizes := tuple(inputs.sizes)) != self._allowed and not self.shape_env.allows(sizes):
            return False
        self._allowed = sizes
        return True

    def _evaluate(self, arrays: list[Any], sizes: Sizes, free: Any, key: Any) -> list[Node]:
        """Makes the graph for these sizes, and notes the launches that evaluate it."""
        replay = Replay([array._node for array in arrays])
        resolver = Resolver(self.shape_env, sizes)
        nodes = self._function.inline(
            [array._node for array in arrays], next(moments), resolver.step
        )
        results = [nodes[slot] for slot in self._results]
        cuts = [(device, [nodes[slot] for slot in roots]) for device, roots in self._cuts]
        held = [array._node for array in arrays]  # Or it could be updated in place just this once.
        for slot, successor in free:
            held[slot] = arrays[slot]._node = nodes[successor]
        del nodes
        with scoped_set_flag(JitFlag.FreezingScope):
            while cuts:
                device, roots = cuts.pop(0)
                evaluate.evaluate(device, [x for x in roots if x.op not in g.SCALARS], replay.note)
        replay.finish(results)
        self._replays.add(key, replay, 1)
        return results


def _is_free(array: Any) -> bool:
    """Whether nothing else can see its memory. If that is wrong, the others raise when read."""
    is_alone = getrefcount(array._node) == _HELD_ONCE and process.in_place
    return is_alone and not array._node.data.shared


def _held_once() -> int:
    array = FlatBase()
    array._node = Node()
    return getrefcount(array._node)


_HELD_ONCE = _held_once()
