"""The rules of a matrix-vector product, and of the scatter that adds up its matrix's gradient.

Each is bilinear, and its derivatives are made of the two.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.gradients import at_full_size
from tracejit._ops.flat.matvec import product
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.accumulator import Accumulator, Indexing
from tracejit._transforms.autodiff.factors import (
    Derivative,
    array_of,
    at_least,
    at_most,
    saved,
    total,
)
from tracejit._transforms.autodiff.rules import RULES, Rules
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.graph import Node


def _times(
    matrix: g.Matrix,
    weights: FlatBase,
    offset: Node,
    vector: Sequence[Derivative],
    bias: tuple[Node, Node] | None = None,
) -> list[FlatBase]:
    """A matrix times each lane's vector, in the type of the weights."""
    dtype = weights._dtype
    cls = weights._family[dtype]
    inputs = [(cls(0) if x is None else at_most(dtype, at_least(dtype, x)))._node for x in vector]
    results = product(matrix, (weights._node, offset), inputs, bias)
    return [array_of(cls._family, node) for node in results]


def _has_any(vector: Sequence[FlatBase | None]) -> bool:
    return any(x is not None for x in vector)


def _forward(entry: TapeEntry, tangents: list[Derivative]) -> dict[int, FlatBase]:
    weights, bias, offset, bias_offset, *inputs = saved(entry)
    of_weights, of_bias, _, _, *of_inputs = tangents
    addend, terms = None, []
    if of_bias is not None:
        addend = at_full_size(at_most(entry.dtype, of_bias), bias.shape)._node, bias_offset._node
    if of_weights is not None:
        of_weights = at_full_size(at_most(entry.dtype, of_weights), weights.shape)
        terms.append(_times(entry.data, of_weights, offset._node, inputs, addend))
        addend = None
    if _has_any(of_inputs) or addend is not None:
        terms.append(_times(entry.data, weights, offset._node, of_inputs, addend))
    return dict(enumerate(map(total, zip(*terms, strict=True))))


def _backward(entry: TapeEntry, cotangents: dict[int, FlatBase], accumulator: Accumulator) -> None:
    matrix: g.Matrix = entry.data
    weights, _, offset, bias_offset, *inputs = saved(entry)
    of_weights, of_bias, _, _, *of_inputs = entry.sources
    outputs = [cotangents.get(slot, entry.cls(0)) for slot in range(matrix.outputs)]
    if of_weights is not None and of_weights in accumulator.wanted:
        left, right = (inputs, outputs) if matrix.is_transposed else (outputs, inputs)
        accumulator.add_outer(of_weights, offset._node, left, right, entry.shape)
    if of_bias is not None and of_bias in accumulator.wanted:
        accumulator.add_outer(of_bias, bias_offset._node, [entry.cls(1)], outputs, entry.shape)
    if any(source in accumulator.wanted for source in of_inputs):
        turned = matrix._replace(is_transposed=not matrix.is_transposed)
        found = _times(turned, weights, offset._node, outputs)
        for source, value in zip(of_inputs, found, strict=True):
            accumulator.add(source, value, entry.shape)


def push_outer(
    where: Indexing, tangent: FlatBase, row: Sequence[FlatBase], tangents: Sequence[FlatBase | None]
) -> None:
    """Adds to the `tangent` of a target what a scatter of outer products adds to it."""
    cls, count = row[0]._family[row[0]._dtype], where.access.outer
    for sides in ((tangents[:count], row[count:]), (row[:count], tangents[count:])):
        if all(map(_has_any, sides)):
            values = [cls(0) if x is None else x for side in sides for x in side]
            where.write(ops.ADD, tangent, values)


def pull_outer(where: Indexing, cotangent: FlatBase, row: Sequence[FlatBase]) -> list[FlatBase]:
    """The cotangents of the two vectors of a scatter of outer products, from that of its target."""
    count, active = where.access.outer, array_of(cotangent._family, where.mask)
    shape = count, len(row) - count
    found = _times(g.Matrix(*shape, False), cotangent, where.indices, row[count:])
    found += _times(g.Matrix(*shape, True), cotangent, where.indices, row[:count])
    return [select(active, at_most(row[0]._dtype, x), 0) for x in found]


RULES[g.MATVEC] = Rules(_forward, _backward, takes_wide=True)
