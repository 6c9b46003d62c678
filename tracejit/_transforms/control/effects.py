"""What a body has done outside its state, and how that is done again by lane.

A `watching.Watch` finds it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tracejit._ops.flat import scopes
from tracejit._ops.flat.scopes import Construct
from tracejit._transforms.control.merging import Merger
from tracejit._transforms.control.state import snapshot
from tracejit._transforms.reflection.changes import Change
from tracejit._transforms.reflection.facets import MISSING, Place
from tracejit.ir.graph import MEMORY, Node
from tracejit.runtime.faults import ScopeError


class Effects:
    """Those of one run of a body. It can be switched between the states before and after."""

    def __init__(self) -> None:
        self.places: dict[Place, str] = {}  # Outside the state, each with its name.
        self.arrays: dict[int, tuple[Any, str]] = {}  # Outside the state, and changed in place.
        self.refusals: list[tuple[Place | None, str]] = []
        self.values: dict[Place, tuple[Any, Any]] = {}  # Old and new, for the state too.
        self.nodes: list[tuple[Any, Node, Node]] = []  # The same for arrays.
        self.wholes: list[Change] = []
        self.kept: list[Any] = []  # Values that have changed outside, with all lanes running.

    def __bool__(self) -> bool:
        return bool(self.places or self.arrays or self.refusals)

    def undo(self) -> None:
        for change in self.wholes:
            change.undo()
        self.wholes = []
        self.show(is_after=False)

    def show(self, is_after: bool) -> None:
        for place, values in self.values.items():
            place.set(values[is_after])
        for array, *nodes in self.nodes:
            if array._node.op is not MEMORY:
                array._node = nodes[is_after]


def seen_in(place: Place) -> Any:
    """What code gets from it."""
    return place.default() if (value := place.get()) is MISSING else value


def refuse_unmergeable(construct: Construct, runs: Sequence[Effects]) -> None:
    """If every arm assigns to a place, its old value does not matter."""
    for place, reason in [x for run in runs for x in run.refusals]:
        if construct.is_loop or not all(place in run.places for run in runs):
            raise ScopeError(
                f"{construct.operation}(): {construct} {reason}. Python would do that once, and "
                "for all lanes. Keep the value in an array that is there beforehand, as in "
                "count = Int(0), or pass strict=False if once is enough."
            )


def merge(merger: Merger, runs: Sequence[Effects]) -> dict[Place, Any]:
    """What the places are to hold once the merger has committed. There is a run for each arm."""
    arrays = {key: x for run in runs for key, x in run.arrays.items()}.values()
    places = {place: name for run in runs for place, name in run.places.items()}
    if not arrays and not places:
        return {}
    if any(array._node.op is MEMORY for array, _ in arrays):
        raise scopes.rewritten_target(merger.construct)
    arms = []
    for run in runs:
        try:
            run.show(is_after=True)
            arms.append([snapshot(x) for x, _ in arrays] + [snapshot(seen_in(x)) for x in places])
        finally:
            run.show(is_after=False)
    names: Iterable[str] = [name for _, name in arrays] + list(places.values())
    merged = [merger.merge(trees, (name,)) for name, *trees in zip(names, *arms, strict=True)]
    return dict(zip(places, merged[len(arrays) :], strict=True))
