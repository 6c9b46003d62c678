"""One recording of a frozen function: traced once on stand-ins, and then run for any like call.

- `Recording` has the traced `Function`, and makes a `Replay` for each set of sizes. Start there.
- `Replay` repeats the launches of one evaluation on other buffers.
- `Derivatives` repeats what the call did to the tape, as if it ran inside `isolate_grad`. Passes
  that the function ran are among its launches, so a replay only stores the gradients, and sends on
  those that reached an argument which was itself computed from tracked arrays. Results that are
  still tracked get the derivative of the call as a whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any, NamedTuple

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.custom_derivatives import CUSTOM, Refusal, Rule, with_rule
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.reads import timestamps
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.writing import WORTH_WRITING, Writer
from tracejit._transforms.autodiff import passes, state
from tracejit._transforms.autodiff.traversal import Postponed, resume, settle
from tracejit._transforms.capture.calls import Capture, Inputs, StandIns
from tracejit._transforms.capture.taped import Resolver, TapedFunction, close
from tracejit._transforms.capture.treedefs import TreeDef
from tracejit._transforms.functions.tracing import FunctionRule
from tracejit._transforms.reflection.obstacles import call_avoiding_obstacles
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import DType
from tracejit.ir.function import FunctionBuilder
from tracejit.ir.graph import BUFFER, REGION, Node, Shape
from tracejit.runtime import batches, evaluate, pending
from tracejit.runtime.context import EVERYTHING, JitFlag, thread
from tracejit.runtime.device import Device
from tracejit.runtime.lru import LruCache
from tracejit.runtime.sequences import LaunchSequence, runs_of
from tracejit.runtime.settings import LOGGING, REPORTING, process, scoped_set_flag
from tracejit.runtime.symints import ShapeEnv
from tracejit.runtime.walk import Frame

if TYPE_CHECKING:
    from tracejit.runtime.launches import Call, Launch

_REFUSAL = Refusal(
    "This array comes from a frozen function, and depends on an input that the function has made, "
    "or on a part that its own pass has cleared. Call backward() or forward() inside the function, "
    "or set its `enabled` to False."
)
_MOST_RULES = 32  # For one recording, each for other sizes.
_MOST_REPLAYS = 32  # For one recording, each for other sizes.
Sizes = tuple[int, ...]


class _Result(NamedTuple):
    """A tracked result of the call."""

    place: int  # Among the results.
    family: Family
    entry: int  # The number of its tape entry. Those of the inputs come first.
    is_computed: bool  # Its entry has sources, and so is no leaf.


def _taped(
    inputs: Sequence[Node], results: list[Node], made: set[TapeEntry]
) -> TapedFunction | None:
    """The results as a differentiable function of the inputs, if their tape allows that.

    None if they depend on a leaf that the function has `made`, or on a cleared part of the tape.
    """
    entries = passes.ancestors([x.entry for x in results])
    if not made.isdisjoint(entries) or any(x.is_cut for x in entries):
        return None
    if any(x.op in (CUSTOM, REGION) for x in entries):  # Their rules hold sizes of their own.
        for node in inputs:
            int(node.shape[0])
    return close(inputs, results, oldest=0, captures=False)[0]


class Derivatives:
    """What a recorded call does to the tape and to gradients. It is false if that is nothing."""

    def __init__(
        self,
        treedef: TreeDef,
        entries: Sequence[TapeEntry],
        gradients: Sequence[Node | None],
        inputs: Sequence[Node],
        postponed: Postponed,
        shape_env: ShapeEnv,
    ) -> None:
        """The `entries` are those of the stand-ins, and they began with these `gradients`."""
        numbers = {entry: number for number, entry in enumerate(entries)}
        self._results, computed = [], dict[int, Node]()
        for node, (place, family) in treedef.nodes.items():
            if node.entry is not None and not any(node is x for x in inputs):
                number = numbers.setdefault(node.entry, len(numbers))
                is_computed = number >= len(entries) and any(node.entry.sources)
                self._results.append(_Result(place, family, number, is_computed))
                if is_computed:
                    computed.setdefault(number, node)
        self._computed, self._shape_env = list(computed), shape_env
        made = {entry for entry, n in numbers.items() if n >= len(entries) and n not in computed}
        self._function = _taped(inputs, list(computed.values()), made) if computed else None
        self._rules: LruCache[Rule] = LruCache(_MOST_RULES)
        self._gradients: list[tuple[int, int | None]] = []
        for entry, number in numbers.items():
            before = gradients[number] if number < len(gradients) else None
            if (None if entry.grad is None else entry.grad._node) is not before:
                result = None if entry.grad is None else treedef.place(entry.grad)
                self._gradients.append((number, result))
        self._reached = [n for n, entry in enumerate(entries) if entry in postponed.members]
        self._flags = postponed.flags

    def __bool__(self) -> bool:
        return bool(self._results or self._gradients or self._reached)

    @property
    def keeps_inputs(self) -> bool:
        """Whether the results' derivative needs the inputs, which must then not be donated."""
        return bool(self._computed)

    def attach(
        self,
        nodes: list[Node],
        arrays: Sequence[FlatBase],
        entries: Sequence[TapeEntry],
        sizes: Sizes,
    ) -> Callable[[], None]:
        """Puts the result `nodes` on the tape, and returns a function that stores gradients.

        The nodes must be no aliases of others. `arrays`, `entries` and `sizes` are the inputs'.
        """
        made: dict[int, TapeEntry] = dict(enumerate(entries))
        sources, outputs = list(arrays), dict[int, FlatBase]()
        for place, family, number, is_computed in self._results:
            array = wrap(family[nodes[place].dtype], nodes[place])
            if is_computed:
                outputs.setdefault(number, array)
            elif number not in made:
                made[number] = tracking.make_entry(ops.CAST, array._node, family, (None,))
                array._node.entry = made[number]
                sources += [array] * (self._function is None)
        if outputs:
            with tracking.in_grad_mode(EVERYTHING):
                tracked = with_rule(list(outputs.values()), sources, self._rule(sizes))
            for number, array in zip(outputs, tracked, strict=True):
                made[number] = array._node.entry or tracking.fresh(array._node, array._family).entry
        for place, _, number, _ in self._results:
            nodes[place].entry = made[number]

        def hand_out() -> None:
            for number, result in self._gradients:
                entry = made[number]
                entry.grad = None if result is None else wrap(entry.cls, nodes[result])
                settle(entry)

        return hand_out

    def _rule(self, sizes: tuple[int, ...]) -> Rule:
        if self._function is None:
            return _REFUSAL
        if (rule := self._rules.get(sizes)) is None:
            function = Resolver(self._shape_env, sizes).taped(self._function)
            rule = self._rules.add(sizes, FunctionRule(function, lasts=True), 1)
        return rule

    def resume(self, entries: Sequence[TapeEntry]) -> None:
        """Continues the function's reverse passes from its inputs into the caller's tape."""
        if reached := [entries[n] for n in self._reached if any(entries[n].sources)]:
            resume(reached, self._flags)


_Output = tuple[int, DType, Shape]  # A slot, and the node to make there.


class _Step(NamedTuple):
    launch: Any  # A `Launch` or a `Call`. `runs_of` tells them apart.
    frame: Frame
    outputs: list[_Output]
    used: list[int]  # The slots that it reads or writes.
    finished: list[int]  # The slots that no later step needs.


class _Sequence(NamedTuple):
    """Consecutive steps that can run in one native call."""

    stop: int  # The index of the step after them.
    sequence: LaunchSequence
    outputs: list[_Output]  # Only those that are needed afterwards.
    finished: list[int]


def _make_nodes(nodes: list[Node | None], outputs: list[_Output]) -> None:
    for slot, dtype, shape in outputs:
        nodes[slot] = node = Node()
        node.dtype = dtype
        node.shape = shape
        node.stamp = 0
        node.entry = None


class Replay:
    """The launches of one evaluation, with their nodes numbered as slots, inputs first.

    Call `note` for every launch, and then `finish`. After that, `run` repeats them.
    """

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._slots = {weakref.ref(node): slot for slot, node in enumerate(inputs)}
        self._count = len(inputs)
        self._rest: list[Node | None] = []  # Constants, and room for what is computed.
        self._steps: list[_Step] = []
        self._results: list[int] = []
        self._runs = 0
        self._sequences: dict[int, _Sequence] = {}  # By the index of their first step.
        self._written: Callable[[list[FlatBase]], list[Node]] | None = None

    def _slot(self, node: Node, is_made: bool = False) -> int:
        if (key := weakref.ref(node)) not in self._slots:
            self._slots[key] = self._count + len(self._rest)
            self._rest.append(None if is_made else node)
        return self._slots[key]

    def note(self, launch: Launch | Call, frame: Frame) -> None:
        nodes = frame.nodes
        slots = {position: self._slot(nodes[position]) for position in launch.inputs}
        slots |= {position: self._slot(nodes[position], True) for position in launch.outputs}
        outputs = [(slots[p], nodes[p].dtype, nodes[p].shape) for p in launch.outputs]
        kept = Frame([], frame.scalars, frame.sizes, frame.sites, {})
        self._steps.append(_Step(launch.replica(slots), kept, outputs, list(slots.values()), []))

    def finish(self, results: Sequence[Node]) -> None:
        self._results = [self._slot(node) for node in results]
        last = {slot: step.finished for step in self._steps[:-1] for slot in step.used}
        for slot in last.keys() - self._results - {x for s in self._steps[-1:] for x in s.used}:
            last[slot].append(slot)
        self._slots.clear()
        self._sequences = dict(self._find_sequences())
        self._launch = batches.launcher([step.launch for step in self._steps])

    def run(self, arrays: list[FlatBase]) -> list[Node]:
        """Launches everything on these inputs, and returns the results. A hot path."""
        if self._written and not thread.flags & REPORTING and process.log_level < LOGGING:
            return self._launch(self._written, arrays)
        self._runs += 1
        if self._runs == WORTH_WRITING and not self._sequences:
            self._written = self._write()
        return self._launch(self._step_by_step, arrays)

    def _step_by_step(self, arrays: list[FlatBase]) -> list[Node]:
        nodes: list[Any] = [array._node for array in arrays] + self._rest
        is_watched = thread.flags & REPORTING or process.log_level >= LOGGING
        sequences, place = {} if is_watched else self._sequences, 0
        while place < len(self._steps):
            if place in sequences:
                stop, sequence, outputs, finished = sequences[place]
                _make_nodes(nodes, outputs)
                if sequence.run(None, nodes):
                    place = stop
                    for slot in finished:
                        nodes[slot] = None
                    continue
            launch, frame, outputs, _, finished = self._steps[place]
            _make_nodes(nodes, outputs)
            launch.run(frame, nodes)
            for slot in finished:
                nodes[slot] = None
            place += 1
        return [nodes[slot] for slot in self._results]

    def _find_sequences(self) -> Iterator[tuple[int, _Sequence]]:
        last = {slot: place for place, step in enumerate(self._steps) for slot in step.used}
        last |= dict.fromkeys(self._results, len(self._steps))
        for members in runs_of([step.launch for step in self._steps]):
            own = self._steps[members.start : members.stop]
            made = [output for step in own for output in step.outputs]
            kept = [output for output in made if last[output[0]] >= members.stop]
            scalars, slots = [step.frame.scalars for step in own], {x[0] for x in kept}
            sequence = LaunchSequence([step.launch for step in own], scalars, slots)
            finished = {slot for step in own for slot in step.finished} - {x[0] for x in made}
            yield members.start, _Sequence(members.stop, sequence, kept, list(finished))

    def _write(self) -> Callable[[list[FlatBase]], list[Node]] | None:
        """`_step_by_step` as straight-line code, if no launch needs the nodes in between."""
        writer, made = Writer(), {}

        def node(slot: int) -> str:
            if slot < self._count:
                return f"arrays[{slot}]._node"
            return f"n{slot}" if slot in made else writer.constant(self._rest[slot - self._count])

        for launch, frame, outputs, _, finished in self._steps:
            if (call := launch.as_call(frame)) is None:
                return None
            (buffers, scratch, arguments), allocate = call, writer.constant(launch.device.allocate)
            made.update({slot: (dtype, shape) for slot, dtype, shape in outputs})
            lines = [f"b{slot} = {allocate}({size})" for slot, size in buffers if size is not None]
            given = [f"b{slot}" if slot in made else f"{node(slot)}.data" for slot, _ in buffers]
            given += [f"{allocate}({size})" for size in scratch]
            runner = writer.constant(launch.runner)
            lines.append(f"{runner}([{', '.join(given)}], {writer.constant(arguments)})")
            lines += [f"del b{slot}" for slot in finished if slot in made]
            writer.lines += lines
        for slot in made.keys() & self._results:
            writer.node(f"n{slot}", BUFFER, *made[slot], (), f"b{slot}")
        writer.lines.append(f"return [{', '.join(map(node, self._results))}]")
        return writer.function("arrays")


class Recording:
    """A traced call, which stands for all calls with its key and with sizes that it `allows`."""

    def __init__(self, inputs: Inputs, opaque: set[int], has_fixed_sizes: bool) -> None:
        """The inputs outside `opaque` are literals, whose values become part of it."""
        self.shape_env, self.opaque = ShapeEnv(), opaque
        nodes = [array._node for array in inputs.arrays]
        self.literals = [(n, x.op, x.data) for n, x in enumerate(nodes) if n not in opaque]
        self._allowed = tuple(inputs.sizes)  # The last sizes that passed the guards.
        self._replays: LruCache[Replay] = LruCache(_MOST_REPLAYS)
        self._last: tuple[Hashable, Replay | None] = (None, None)
        self._stand_ins = StandIns(inputs, opaque, None if has_fixed_sizes else self.shape_env)
        if has_fixed_sizes:
            self.shape_env.guards = {(place,): size for size, place in inputs.sizes.items()}

    @property
    def held_bytes(self) -> int:
        return self._function.held_bytes

    def trace(self, function: Callable[[], object], snapshot: Snapshot, inputs: Inputs) -> None:
        """Traces the call `function()`, and undoes all its effects."""
        stand_ins, isolations = self._stand_ins, len(thread.isolations)
        capture = Capture(snapshot, inputs, stand_ins, self.shape_env)
        self._treedef, gradients, postponed = capture.treedef, stand_ins.gradients(), Postponed()
        # The key has the identities of the modules' variables, which must not be used again.
        self._kept = [reading.holder for reading in snapshot.readings if reading.is_fixed]

        def run() -> object:
            nonlocal postponed
            with state.isolated() as boundary:
                result = call_avoiding_obstacles(function, snapshot)
                postponed = Postponed.among(boundary.followers)
                boundary.followers.clear()
            return result

        try:
            capture.trace(run, lambda: self._close(capture, gradients, postponed))
        finally:
            del thread.isolations[isolations:], self._stand_ins
        self._is_plain = not self._aliased and not self._derivatives

    def _close(self, capture: Capture, gradients: list[Node | None], postponed: Postponed) -> None:
        treedef, entries, inputs = self._treedef, capture.stand_ins.entries, capture.stand_ins.nodes
        self._derivatives = Derivatives(
            treedef, entries, gradients, inputs, postponed, self.shape_env
        )
        builder = FunctionBuilder(inputs)
        self._cuts = [(device, builder.add(roots)) for device, roots in capture.cuts]
        self._results = builder.add(treedef.nodes)
        for device in pending.devices():
            builder.add(pending.take(device))
        self._function = builder.function(self._results)
        self._note_results(inputs, capture.rebound)
        for node in builder.slots:
            node.entry = None

    def _note_results(self, inputs: list[Node], rebound: dict[int, list[int | None]]) -> None:
        """Finds the results that need aliases, and the inputs that may be updated in place."""
        function, owned = self._function, set()
        self._aliased = []  # The results that share a slot, and need nodes of their own.
        last: dict[Device, list[int]] = {}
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

    def run(
        self,
        objects: list[object],
        arrays: list[FlatBase],
        sizes: Sizes,
        entries: Sequence[TapeEntry],
    ) -> object:
        """Carries out one call, and returns its result. A hot path.

        `objects` are those of the call's snapshot, and the rest is from its evaluated `Inputs`.
        """
        key: tuple[Any, ...] = (sizes, process.threads)
        if self._consumed:
            key += tuple([x for x in self._consumed if _can_donate(arrays[x[0]])])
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

    def resume(self, entries: Sequence[TapeEntry]) -> None:
        """After `run`, continues the function's reverse passes beyond its arguments."""
        self._derivatives.resume(entries)

    def allows(self, inputs: Inputs) -> bool:
        """Whether the inputs' sizes satisfy all that the trace has assumed of them."""
        if (sizes := tuple(inputs.sizes)) != self._allowed and not self.shape_env.allows(sizes):
            return False
        self._allowed = sizes
        return True

    def _evaluate(
        self, arrays: list[FlatBase], sizes: Sizes, free: Sequence[tuple[int, int]], key: Hashable
    ) -> list[Node]:
        """Builds and evaluates the graph for these sizes, and keeps a `Replay` under `key`.

        `free` has each input that may be donated, with the slot of the result that replaces it.
        """
        replay = Replay([array._node for array in arrays])
        resolver = Resolver(self.shape_env, sizes)
        nodes = self._function.inline(
            [array._node for array in arrays], next(timestamps), resolver.step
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


def _can_donate(array: FlatBase) -> bool:
    """Whether nothing else can see an array's memory. If that is wrong, others raise when read."""
    is_alone = getrefcount(array._node) == _HELD_ONCE and process.in_place
    return is_alone and not array._node.data.shared


def _held_once() -> int:
    array = FlatBase()
    array._node = Node()
    return getrefcount(array._node)


_HELD_ONCE = _held_once()
