"""The product of one matrix with a vector that each lane has: a layer of a network."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import A, common_shape, count_operation, wrap
from tracejit._ops.flat.convert import literal
from tracejit._ops.flat.custom_derivatives import attach
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.reads import computed_outside
from tracejit.ir import graph as g
from tracejit.ir.dtypes import INT64
from tracejit.ir.graph import Node, make_node
from tracejit.runtime.lines import note_line


def matvec(
    weights: A,
    offset: int,
    shape: tuple[int, int],
    inputs: Sequence[A],
    transpose: bool = False,
    bias: A | None = None,
    bias_offset: int = 0,
) -> list[A]:
    """`W @ inputs + b`, as an array for each element of the result.

    `W` is the row-major matrix of that `shape` at `offset` in `weights`, or its transpose, and `b`
    starts at `bias_offset` in `bias`. The arrays are floats of one class.
    """
    matrix, cls = g.Matrix(*shape, transpose), type(weights)
    if len(inputs) != matrix.inputs or min(shape) < 1:
        raise SizeError(
            f"matvec(): the matrix has shape {shape}{', transposed' * transpose}, and the vector "
            f"has {len(inputs)} elements. It needs one for each column, and no extent may be 0."
        )
    _require_inside("matrix", weights, offset, matrix.rows * matrix.columns)
    addend = None
    if bias is not None:
        _require_inside("bias", bias, bias_offset, matrix.outputs)
        addend = bias._node, literal("matvec", INT64, bias_offset)
    place = weights._node, literal("matvec", INT64, offset)
    results = [wrap(cls, x) for x in product(matrix, place, [x._node for x in inputs], addend)]
    count_operation(results[0])
    return results


def _require_inside(name: str, array: A, offset: int, count: int) -> None:
    if not 0 <= offset <= array._size - count:
        raise SizeError(
            f"matvec(): the {name} has {count} elements from {offset} on, in an array of size "
            f"{array._size}. Give the array the size that it had when it was packed."
        )


def product(
    matrix: g.Matrix,
    weights: tuple[Node, Node],
    inputs: Sequence[Node],
    bias: tuple[Node, Node] | None = None,
) -> list[Node]:
    """`matvec` on nodes, unchecked. The weights and the bias are each an array and an offset."""
    dtype = weights[0].dtype
    bias = bias or (literal("matvec", dtype, 0, (matrix.outputs,)), literal("matvec", INT64, 0))
    arrays, lanes = [weights[0], bias[0]], (weights[1], bias[1], *inputs)
    if scopes.symbolic_scope() is not None:
        arrays = [computed_outside("matvec", x) for x in arrays]
    node = make_node(g.MATVEC, dtype, common_shape("matvec", *lanes), (*arrays, *lanes), matrix)
    tracking.track(node)
    note_line(node)
    results = [make_node(g.RESULT, dtype, node.shape, (node,), n) for n in range(matrix.outputs)]
    for slot, result in enumerate(results if node.entry is not None else ()):
        attach(result, node.entry, slot)
    return results
