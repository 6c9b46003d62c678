"""The rules of ties, and of the results of any hub."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.gradients import widened
from tracejit._ops.flat.ties import TIE, Tie
from tracejit._ops.flat.tracking import Vertex
from tracejit._transforms.autodiff.isolation import isolated
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.autodiff.totals import Totals
from tracejit.ir import graph as g


def _saved(hub: Vertex) -> list[Any]:
    return [wrap(cls, node) for cls, node in zip(hub.data.classes, hub.saved, strict=True)]


def _whole(x: Any, shape: g.Shape) -> Any:
    return x if x is None or x._size != 1 else widened(x, shape)


def _tie_forward(hub: Vertex, tangents: list[Any]) -> Any:
    tangents = [_whole(x, node.shape) for x, node in zip(tangents, hub.saved, strict=False)]
    with isolated():
        return dict(enumerate(hub.data.rule.forward(_saved(hub), tangents)))


def _tie_backward(hub: Vertex, cotangents: dict[int, Any], totals: Totals) -> None:
    tie: Tie = hub.data
    given = [_whole(cotangents.get(slot), shape) for slot, shape in enumerate(tie.shapes)]
    with isolated(totals, hub):
        found = tie.rule.backward(_saved(hub), given, [x in totals.wanted for x in hub.sources])
    for source, value in zip(hub.sources, found, strict=True):
        if value is not None:
            totals.add(source, value, None if value._size == 1 else value.shape)


def _result_backward(vertex: Vertex, cotangent: Any, totals: Totals) -> None:
    (hub,) = vertex.sources
    assert hub is not None
    totals.add_result(hub, vertex.data, cotangent)


RULES[TIE] = Rules(_tie_forward, _tie_backward)
RULES[g.RESULT] = Rules(lambda vertex, tangents: tangents[0].get(vertex.data), _result_backward)
