"""What a frozen call does to derivatives. It is as if it ran inside `isolate_grad`.

Its passes are in its launches. All that is left for a replay is to hand out the gradients, and to
send on those that reached an argument which was itself computed from tracked arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.ties import Refusal, tie
from tracejit._ops.flat.tracking import Vertex
from tracejit._transforms.autodiff.traversal import Postponed, resume, settle
from tracejit._transforms.freezing.outline import Outline
from tracejit.ir import ops
from tracejit.ir.graph import Node

_REFUSAL = Refusal(
    "This array comes from a frozen function, and no derivative goes through one from outside. "
    "Call backward() or forward() inside the function, or set its `enabled` to False."
)


class _Result(NamedTuple):
    place: int
    family: Any
    vertex: int  # Among those of the inputs, and then those that are made.
    is_computed: bool  # It still has edges, which a replay cannot give it.


class Derivatives:
    def __init__(
        self,
        outline: Outline,
        vertices: Sequence[Vertex],
        gradients: Sequence[Node | None],
        inputs: Sequence[Node],
        postponed: Postponed,
    ) -> None:
        """The `vertices` are those of the stand-ins, and they began with these `gradients`."""
        numbers = {vertex: number for number, vertex in enumerate(vertices)}
        self._results = []
        for node, (place, family) in outline.nodes.items():
            if node.vertex is not None and not any(node is x for x in inputs):
                number = numbers.setdefault(node.vertex, len(numbers))
                is_computed = number >= len(vertices) and any(node.vertex.sources)
                self._results.append(_Result(place, family, number, is_computed))
        self._gradients: list[tuple[int, int | None]] = []
        for vertex, number in numbers.items():
            before = gradients[number] if number < len(gradients) else None
            if (None if vertex.grad is None else vertex.grad._node) is not before:
                result = None if vertex.grad is None else outline.place(vertex.grad)
                self._gradients.append((number, result))
        self._reached = [n for n, vertex in enumerate(vertices) if vertex in postponed.members]
        self._flags = postponed.flags

    def __bool__(self) -> bool:
        return bool(self._results or self._gradients or self._reached)

    def attach(
        self, nodes: list[Node], arrays: Sequence[Any], vertices: list[Vertex]
    ) -> Callable[[], None]:
        """Tracks the results, which must be nodes of their own. The others are the inputs'.

        It returns a function that hands out the gradients.
        """
        made: dict[int, Vertex] = dict(enumerate(vertices))
        sources = [x for x in arrays if x._node.vertex is not None]
        for place, family, number, is_computed in sorted(self._results, key=lambda x: x[-1]):
            node = nodes[place]
            if number not in made and is_computed and sources:
                with tracking.attending(tracking.EVERYTHING):
                    (tied,) = tie([wrap(family[node.dtype], node)], sources, _REFUSAL)
                made[number] = tied._node.vertex
            elif number not in made:
                made[number] = tracking.make_vertex(ops.CAST, node, family, (None,))
                sources.append(wrap(family[node.dtype], node))
            node.vertex = made[number]

        def hand_out() -> None:
            for number, result in self._gradients:
                vertex = made[number]
                vertex.grad = None if result is None else wrap(vertex.cls, nodes[result])
                settle(vertex)

        return hand_out

    def resume(self, vertices: list[Vertex]) -> None:
        if reached := [vertices[n] for n in self._reached if any(vertices[n].sources)]:
            resume(reached, self._flags)
