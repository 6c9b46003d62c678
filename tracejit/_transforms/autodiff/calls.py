"""The rules of entries with several results: composites, custom derivatives, and the results.

A composite's rule inlines its tape, and takes the pass on through that.
"""

from __future__ import annotations

from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.custom_derivatives import CUSTOM, CustomDerivative
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff import passes
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit._transforms.autodiff.state import isolated
from tracejit._transforms.capture.taped import TapedFunction
from tracejit.ir import graph as g
from tracejit.ir.function import APPLY


def _inlined(producer: TapeEntry) -> tuple[list[TapeEntry], dict[int, TapeEntry]]:
    """Inlines a composite. Gives the new tape entries in order, and the results' by slot."""
    taped: TapedFunction = producer.data
    nodes, entries = taped.expand(producer.saved, producer.sources)
    results = {slot: nodes[slot].entry for slot in taped.function.results if nodes[slot].entry}
    return list(filter(None, entries[len(producer.sources) :])), results


def _composite_forward(
    producer: TapeEntry, tangents: list[FlatBase | None]
) -> dict[int, FlatBase | None]:
    order, results = _inlined(producer)
    pairs = zip(producer.sources, tangents, strict=True)
    known = {source: x for source, x in pairs if source is not None and x is not None}
    passes.forward(order, known)
    return {slot: known.get(entry) for slot, entry in results.items()}


def _composite_backward(
    producer: TapeEntry, cotangents: dict[int, FlatBase], accumulator: Accumulator
) -> None:
    (order, results), wanted = _inlined(producer), accumulator.wanted
    try:
        accumulator.wanted = passes.descendants(
            [x for x in producer.sources if x is not None and x in wanted], order
        )
        for slot, cotangent in cotangents.items():
            accumulator.add(results.get(slot), cotangent)
        passes.backward(order, accumulator)
    finally:
        accumulator.wanted = wanted


RULES[APPLY] = Rules(_composite_forward, _composite_backward, takes_wide=True)


def _saved(producer: TapeEntry) -> list[FlatBase]:
    return [
        wrap(cls, node) for cls, node in zip(producer.data.classes, producer.saved, strict=True)
    ]


def _whole(x: FlatBase | None, shape: g.Shape) -> FlatBase | None:
    return x if x is None or x._size != 1 else at_full_size(x, shape)


def _custom_forward(
    producer: TapeEntry, tangents: list[FlatBase | None]
) -> dict[int, FlatBase | None]:
    tangents = [_whole(x, node.shape) for x, node in zip(tangents, producer.saved, strict=False)]
    with isolated():
        return dict(enumerate(producer.data.rule.forward(_saved(producer), tangents)))


def _custom_backward(
    producer: TapeEntry, cotangents: dict[int, FlatBase], accumulator: Accumulator
) -> None:
    custom: CustomDerivative = producer.data
    given = [_whole(cotangents.get(slot), shape) for slot, shape in enumerate(custom.shapes)]
    with isolated(accumulator, producer):
        found = custom.rule.backward(
            _saved(producer), given, [x in accumulator.wanted for x in producer.sources]
        )
    for source, value in zip(producer.sources, found, strict=True):
        if value is not None:
            accumulator.add_each(source, value)


def _result_backward(entry: TapeEntry, cotangent: FlatBase, accumulator: Accumulator) -> None:
    (producer,) = entry.sources
    assert producer is not None
    accumulator.add_result(producer, entry.data, cotangent)


RULES[CUSTOM] = Rules(_custom_forward, _custom_backward)
RULES[g.RESULT] = Rules(lambda entry, tangents: tangents[0].get(entry.data), _result_backward)
