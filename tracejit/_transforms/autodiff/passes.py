"""The two passes. They keep no state: `traversal` adds gradients that stay, and cuts edges.

Each takes vertices in the order in which they were made. The caller decides whether the rules are
themselves tracked.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

from tracejit._ops.flat import evaluation, scopes, tracking
from tracejit._ops.flat.tracking import Turn, Vertex
from tracejit._transforms.autodiff.factors import at_most, total
from tracejit._transforms.autodiff.rules import RULES
from tracejit._transforms.autodiff.totals import Totals
from tracejit._transforms.control.scripts import NeedsValues
from tracejit.ir import graph as g
from tracejit.ir.dtypes import FLOAT16


def in_order(vertices: Iterable[Vertex]) -> list[Vertex]:
    return sorted(vertices, key=attrgetter("serial"))


def ancestors(outputs: Iterable[Vertex | None], oldest: int = 0) -> set[Vertex]:
    """The vertices themselves and all that they depend on. Older ones are not followed further."""
    stack, found = list(outputs), set()
    while stack:
        vertex = stack.pop()
        if vertex is not None and vertex not in found and not tracking.is_memory(vertex):
            found.add(vertex)
            if vertex.serial >= oldest:
                stack += vertex.sources
    return found


def descendants(inputs: Iterable[Vertex], among: Iterable[Vertex]) -> set[Vertex]:
    """The vertices themselves and all that depend on them. `among` is in order."""
    found = set(inputs)
    for vertex in among:
        if not found.isdisjoint(vertex.sources):
            found.add(vertex)
    return found


def between(
    inputs: Iterable[Vertex], outputs: Iterable[Vertex | None], oldest: int
) -> list[Vertex]:
    """What lies on the paths from the ones to the others, without the inputs, in order."""
    ends = set(inputs)
    later = in_order(x for x in ancestors(outputs, oldest) if x.serial >= oldest and x not in ends)
    reached = descendants(ends, later)
    return [vertex for vertex in later if vertex in reached]


def enter_body(vertices: Iterable[Vertex]) -> None:
    """For a pass that a user starts inside a symbolic body."""
    for vertex in vertices:
        if vertex.op is g.PARAMETER:
            vertex.data = tracking.REACHED
        for source in filter(None, vertex.sources):
            if source.op is g.LOCAL or (source.op is g.MEMORY and vertex.op is g.GATHER):
                raise NeedsValues("a pass inside a body goes through memory that the body writes")


def _starts_turn(vertex: Vertex, turn: Turn | None) -> bool:
    return type(vertex.data) is Turn and vertex.data is not turn and not scopes.opened


def forward(order: Sequence[Vertex], tangents: dict[Vertex, Any]) -> None:
    """Adds to the `tangents` those of the vertices."""
    turn, state = None, list[Any]()
    is_inside = scopes.thread.scope is not None
    for vertex in order:
        incoming = [None if x is None else tangents.get(x) for x in vertex.sources]
        if all(x is None for x in incoming):
            continue
        if _starts_turn(vertex, turn):
            evaluation.eval(state)
            turn, state = vertex.data, []
        with scopes.lifted() if is_inside and not vertex.depth else nullcontext():
            tangent = RULES[vertex.op].forward(vertex, incoming)
        if (tangent := total((tangents.get(vertex), tangent))) is not None:
            tangents[vertex] = tangent
            if vertex.data is turn is not None:
                state.append(tangent)


def backward(
    order: Sequence[Vertex], totals: Totals, keeps: Container[Vertex] = ()
) -> dict[Vertex, Any]:
    """Sends the totals of the vertices on. Returns those of the ones that it `keeps`."""
    kept, turn, wanted = {}, None, totals.wanted
    for vertex in reversed(order):
        if _starts_turn(vertex, turn):
            turn = vertex.data
            totals.evaluate()
        if (cotangent := totals.take(vertex)) is None:
            continue
        if vertex in keeps:
            kept[vertex] = at_most(vertex.dtype, cotangent)
        if vertex.is_cut:
            raise RuntimeError(
                "backward(): an earlier pass has already gone through this part of the computation "
                "and cleared it, so this gradient would stop short. Give the earlier one "
                "flags=ADFlag.ClearVertices, or detach() the value if stopping there is intended."
            )
        if any(source in wanted for source in vertex.sources):
            rules = RULES[vertex.op]
            if vertex.dtype is FLOAT16 and not rules.takes_wide:
                cotangent = at_most(vertex.dtype, cotangent)
            rules.backward(vertex, cotangent, totals)
    return kept


def pull_back(
    inputs: Iterable[Vertex],
    seeds: Sequence[tuple[Vertex | None, Any]],
    oldest: int,
    sink: Callable[[Vertex], Any] | None,
    rounds: bool = True,
) -> dict[Vertex, Any]:
    """A whole reverse pass, which goes through nothing older than `oldest`. See `take_all`."""
    ends = set(inputs)
    order = between(ends, [vertex for vertex, _ in seeds], oldest)
    totals = Totals({*order, *ends}, sink)
    for vertex, cotangent in seeds:
        totals.add(vertex, cotangent)
    backward(order, totals)
    return dict(totals.take_all(rounds))
