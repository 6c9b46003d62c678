"""What a frozen call does to derivatives. It is as if it ran inside `isolate_grad`.

Its passes are in its launches. All that is left for a replay is to hand out the gradients, and to
send on those that reached an argument which was itself computed from tracked arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.custom_derivatives import Refusal, with_rule
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.traversal import Postponed, resume, settle
from tracejit._transforms.freezing.treedefs import TreeDef
from tracejit.ir import ops
from tracejit.ir.graph import Node

_REFUSAL = Refusal(
    "This array comes from a frozen function, and no derivative goes through one from outside. "
    "Call backward() or forward() inside the function, or set its `enabled` to False."
)


class _Result(NamedTuple):
    place: int
    family: Any
    entry: int  # Among those of the inputs, and then those that are made.
    is_computed: bool  # It still has edges, which a replay cannot give it.


class Derivatives:
    def __init__(
        self,
        treedef: TreeDef,
        entries: Sequence[TapeEntry],
        gradients: Sequence[Node | None],
        inputs: Sequence[Node],
        postponed: Postponed,
    ) -> None:
        """The `entries` are those of the stand-ins, and they began with these `gradients`."""
        numbers = {entry: number for number, entry in enumerate(entries)}
        self._results = []
        for node, (place, family) in treedef.nodes.items():
            if node.entry is not None and not any(node is x for x in inputs):
                number = numbers.setdefault(node.entry, len(numbers))
                is_computed = number >= len(entries) and any(node.entry.sources)
                self._results.append(_Result(place, family, number, is_computed))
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

    def attach(
        self, nodes: list[Node], arrays: Sequence[Any], entries: list[TapeEntry]
    ) -> Callable[[], None]:
        """Tracks the results, which must be nodes of their own. The others are the inputs'.

        It returns a function that hands out the gradients.
        """
        made: dict[int, TapeEntry] = dict(enumerate(entries))
        sources = [x for x in arrays if x._node.entry is not None]
        for place, family, number, is_computed in sorted(self._results, key=lambda x: x[-1]):
            node = nodes[place]
            if number not in made and is_computed and sources:
                with tracking.in_grad_mode(tracking.EVERYTHING):
                    (tracked,) = with_rule([wrap(family[node.dtype], node)], sources, _REFUSAL)
                made[number] = tracked._node.entry
            elif number not in made:
                made[number] = tracking.make_entry(ops.CAST, node, family, (None,))
                sources.append(wrap(family[node.dtype], node))
            node.entry = made[number]

        def hand_out() -> None:
            for number, result in self._gradients:
                entry = made[number]
                entry.grad = None if result is None else wrap(entry.cls, nodes[result])
                settle(entry)

        return hand_out

    def resume(self, entries: list[TapeEntry]) -> None:
        if reached := [entries[n] for n in self._reached if any(entries[n].sources)]:
            resume(reached, self._flags)
