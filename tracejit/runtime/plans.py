"""Plans: the launches that evaluate one shape of graph, whatever its sizes, scalars and buffers.

A plan refers to nodes by their numbers in a `Walk`, and holds none of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tracejit.compiler.steps import ScheduledKernel
from tracejit.compiler.terms import Graph
from tracejit.ir import graph as g
from tracejit.runtime.context import thread
from tracejit.runtime.device import Device
from tracejit.runtime.launches import Call, Launch
from tracejit.runtime.programs import Variants, build
from tracejit.runtime.sequences import WORTH_SEQUENCING, LaunchSequence, runs_of
from tracejit.runtime.settings import LOGGING, REPORTING, process
from tracejit.runtime.walk import Frame

_RUNS_TO_SETTLE = 2  # By then, most scalars that ever change have done so.
_NODES_PER_LAUNCH = 40  # Searching so many for names takes the time that sequencing one saves.
_MOST_SEQUENCINGS = 8  # For one plan, each for other names.

Observer = Callable[[Launch | Call, Frame], None]


def scalar_slots(graph: Graph) -> dict[int, int]:
    """For each scalar term, its place in the walk's list of them."""
    scalars = (position for position, term in enumerate(graph.terms) if term.op in g.SCALARS)
    return {position: slot for slot, position in enumerate(scalars)}


class Plan:
    def __init__(
        self,
        device: Device,
        graph: Graph,
        steps: list[ScheduledKernel],
        variants: Callable[[ScheduledKernel], Variants],
    ) -> None:
        slots = scalar_slots(graph)
        self.launches: list[Launch | Call] = []
        for step in steps:
            if (term := graph.terms[output := step.members[-1]]).op is g.CALL:
                self.launches.append(Call(device, list(term.operands), output))
            else:
                self.launches.append(Launch(device, step, variants(step), graph, slots))
        self._sizes: list[int] = []
        self._device, self._threads, self._repeats, self._runs = device, 0, 0, 0
        self._scalars: list[bytes] = []  # Of the last run.
        self._operands = [term.operands for term in graph.terms] if len(steps) > 1 else []
        self._sequences: dict[tuple[int, ...], dict[int, tuple[range, LaunchSequence]]] = {}
        # A long plan lets go of each node as early as it can, so that temporaries do not pile up.
        last_use = {}
        for launch in self.launches:
            last_use.update(dict.fromkeys(launch.inputs + launch.outputs, launch))
        for position, launch in last_use.items():
            launch.finished.append(position)
        self._inline = [p for p in range(len(graph.terms)) if p not in last_use]

    def run(self, frame: Frame, observe: Observer | None = None) -> None:
        """Runs the launches on the frame's nodes. `observe` is called after each."""
        launches = self.launches
        if frame.sizes != self._sizes or process.threads != self._threads:
            for launch in launches:
                launch.stale = True
            self._sizes, self._threads, self._repeats = frame.sizes, process.threads, 0
            self._sequences.clear()
        if len(launches) == 1 and observe is None:
            return launches[0].run(frame, frame.nodes)
        if self._runs < _RUNS_TO_SETTLE:
            self._build(frame)
        sequences = self._sequences_for(frame) if observe is None else {}
        nodes: list[Any] = frame.nodes
        for position in self._inline:
            nodes[position] = None
        done = 0
        for place, launch in enumerate(launches):
            if place in sequences:
                members, sequence = sequences[place]
                if sequence.run(frame.scalars, nodes):
                    done = members.stop
                else:
                    self._repeats = 0
                    self._sequences.clear()
            if place >= done:
                launch.run(frame, nodes)
                if observe is not None:
                    observe(launch, frame)
            for position in launch.finished:
                nodes[position] = None
        self._repeats += 1
        self._scalars = frame.scalars
        return None

    def _build(self, frame: Frame) -> None:
        """Compiles at once all the kernels that this run lacks."""
        uses: dict[Variants, list[dict[int, bytes]]] = {}
        for launch in self.launches:
            if type(launch) is Launch:
                uses.setdefault(launch.variants, []).append(launch.scalars(frame))
        if wanted := {x: found for x, found in uses.items() if not all(map(x.serves, found))}:
            build(self._device, wanted)
        self._runs += 1

    def _sequences_for(self, frame: Frame) -> dict[int, tuple[range, LaunchSequence]]:
        """The runs of launches that go in one native call, by the place of their first member."""
        is_watched = thread.flags & REPORTING or process.log_level >= LOGGING
        if min(self._repeats, len(self.launches)) < WORTH_SEQUENCING or is_watched:
            return {}
        if frame.search_length > _NODES_PER_LAUNCH * len(self.launches):
            return {}
        if (found := self._sequences.get(visible := frame.visible())) is None:
            if len(self._sequences) >= _MOST_SEQUENCINGS:
                return {}
            found = self._sequences[visible] = dict(self._sequence(visible))
        return found

    def _sequence(
        self, visible: tuple[int, ...]
    ) -> Iterator[tuple[int, tuple[range, LaunchSequence]]]:
        """Forms the sequences. Outputs that nothing `visible` can ask for get no buffer."""
        launches: list[Any] = self.launches
        stored = {position for launch in launches for position in launch.outputs}
        stack, exposed = list(visible), set(visible)
        while stack:  # What is not stored will be computed again from its operands.
            if (position := stack.pop()) not in stored:
                stack += (fresh := set(self._operands[position]) - exposed)
                exposed |= fresh
        last = {position: place for place, x in enumerate(launches) for position in x.inputs}
        for members in runs_of(launches):
            own = launches[members.start : members.stop]
            made = [position for launch in own for position in launch.outputs]
            kept = {x for x in made if x in exposed or last.get(x, 0) >= members.stop}
            yield members.start, (members, LaunchSequence(own, [self._scalars] * len(own), kept))
