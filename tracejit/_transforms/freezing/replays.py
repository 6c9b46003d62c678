"""The launches that one call of a recording took, to be repeated on other buffers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tracejit._ops.writing import WORTH_WRITING, Writer
from tracejit.ir.dtypes import DType
from tracejit.ir.graph import BUFFER, Node, Shape
from tracejit.runtime import batches
from tracejit.runtime.settings import LOGGING, REPORTING, process, thread

if TYPE_CHECKING:
    from tracejit.runtime.calls import Call
    from tracejit.runtime.launches import Launch
    from tracejit.runtime.walk import Walk


class _Frame:
    """What a launch needs of a `Walk`."""

    __slots__ = ("scalars", "sites", "sizes")

    def __init__(self, walk: Walk) -> None:
        self.scalars, self.sizes, self.sites = walk.scalars, walk.sizes, walk.sites


# A launch, its frame, its outputs, the slots that it uses, and those that no later one needs.
_Step = tuple[Any, Any, list[tuple[int, DType, Shape]], list[int], list[int]]


class Replay:
    """Show it every launch, then `finish` it. The inputs have the first slots."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._slots = {weakref.ref(node): slot for slot, node in enumerate(inputs)}
        self._count = len(inputs)
        self._rest: list[Node | None] = []  # Constants, and room for what is computed.
        self._steps: list[_Step] = []
        self._results: list[int] = []
        self._runs = 0
        self._written: Callable[[list[Any]], list[Node]] | None = None

    def _slot(self, node: Node, is_made: bool = False) -> int:
        if (key := weakref.ref(node)) not in self._slots:
            self._slots[key] = self._count + len(self._rest)
            self._rest.append(None if is_made else node)
        return self._slots[key]

    def note(self, launch: Launch | Call, walk: Walk) -> None:
        nodes = walk.nodes
        slots = {position: self._slot(nodes[position]) for position in launch.inputs}
        slots |= {position: self._slot(nodes[position], True) for position in launch.outputs}
        outputs = [(slots[p], nodes[p].dtype, nodes[p].shape) for p in launch.outputs]
        step: _Step = (launch.replica(slots), _Frame(walk), outputs, list(slots.values()), [])
        self._steps.append(step)

    def finish(self, results: Sequence[Node]) -> None:
        self._results = [self._slot(node) for node in results]
        last = {slot: finished for *_, used, finished in self._steps[:-1] for slot in used}
        for slot in last.keys() - self._results - {x for s in self._steps[-1:] for x in s[3]}:
            last[slot].append(slot)
        self._slots.clear()
        self._launch = batches.launcher([step[0] for step in self._steps])

    def run(self, arrays: list[Any]) -> list[Node]:
        """A hot path."""
        if self._written and not thread.flags & REPORTING and process.log_level < LOGGING:
            return self._launch(self._written, arrays)
        self._runs += 1
        if self._runs == WORTH_WRITING:
            self._written = self._write()
        return self._launch(self._step_by_step, arrays)

    def _step_by_step(self, arrays: list[Any]) -> list[Node]:
        nodes: list[Any] = [array._node for array in arrays] + self._rest
        for launch, frame, outputs, _, finished in self._steps:
            for slot, dtype, shape in outputs:
                nodes[slot] = node = Node()
                node.dtype = dtype
                node.shape = shape
                node.stamp = 0
                node.entry = None
            launch.run(frame, nodes)
            for slot in finished:
                nodes[slot] = None
        return [nodes[slot] for slot in self._results]

    def _write(self) -> Callable[[list[Any]], list[Node]] | None:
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
