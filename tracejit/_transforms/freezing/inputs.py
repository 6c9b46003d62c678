"""The arrays of one call: how they are related, and the stand-ins that a recording traces with."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.escapes import watches
from tracejit._ops.flat.tracking import Attention, Vertex
from tracejit._typed.arrays.copying import ARGUMENT
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.graph import Node, make_node
from tracejit.runtime.extents import Extent, Ledger
from tracejit.runtime.recorder import INPUT


class Inputs:
    """`arrays` has one for each distinct node, gradients included. It holds no node itself."""

    __slots__ = ("arrays", "places", "relations", "sizes", "vertices")

    def __init__(self, found: list[Any]) -> None:
        """A hot path."""
        self.relations = key = list[Any]()  # Which are the same, have one size, or are tracked.
        self.arrays: list[Any] = []
        self.places: list[int] = []  # In `arrays`, of each that was found and then each gradient.
        self.vertices: dict[Vertex, int] = {}
        self.sizes: dict[int, int] = {}  # Each that is above 1, with its place.
        nodes: dict[int, int] = {}
        queue = found[:]
        for array in queue:
            node = array._node
            place = nodes.setdefault(id(node), len(nodes))
            self.places.append(place)
            key.append(place)
            if place < len(self.arrays):
                continue
            self.arrays.append(array)
            size = node.shape[0]
            key.append(size if size < 2 else ~self.sizes.setdefault(size, len(self.sizes)))
            if (vertex := node.vertex) is not None:
                if vertex not in self.vertices and vertex.grad is not None:
                    queue.append(vertex.grad)
                number = self.vertices.setdefault(vertex, len(self.vertices))
                counts = tracking.counted(vertex) is not None
                key.append((number, counts, _origin(vertex), vertex.grad is None))


def are_readable(arrays: list[Any]) -> bool:
    """False if one only means something to a tracing that has ended, or is another thread's."""
    stack, seen = [array._node for array in arrays], set[int]()
    while stack:
        if type(node := stack.pop()) is not Node or node.op is INPUT or node.op is g.PARAMETER:
            return False
        if node.operands and id(node) not in seen:
            seen.add(id(node))
            stack += node.operands
    return True


class StandIns:
    """A node for each input. Those that are not `opaque` are literals, and keep their values."""

    def __init__(self, inputs: Inputs, opaque: set[int], ledger: Ledger) -> None:
        shapes: dict[int, Any]
        shapes = {size: (Extent(ledger, (n,), size),) for size, n in inputs.sizes.items()}
        self.nodes: list[Node] = []
        for place, array in enumerate(inputs.arrays):
            node = array._node
            op, data = (INPUT, None) if place in opaque else (node.op, node.data)
            shape = shapes.get(node.shape[0], g.SINGLE if node.shape[0] else (0,))
            self.nodes.append(make_node(op, node.dtype, shape, (), data))
        self.vertices = self._vertices(inputs)
        self.attention = self._attention(list(inputs.vertices))

    def _vertices(self, inputs: Inputs) -> list[Vertex]:
        vertices: list[Vertex] = []
        gradients = iter(inputs.places[len(inputs.places) - _gradients(inputs) :])
        for array, node in zip(inputs.arrays, self.nodes, strict=True):
            if (real := array._node.vertex) is None:
                continue
            if inputs.vertices[real] == len(vertices):
                vertices.append(
                    tracking.make_vertex(ops.CAST, node, real.family, (None,), (), _origin(real))
                )
                if real.grad is not None:
                    vertices[-1].grad = wrap(real.cls, self.nodes[next(gradients)])
            node.vertex = vertices[inputs.vertices[real]]
        return vertices

    def _attention(self, real: list[Vertex]) -> Attention:
        """Each stand-in counts if the real vertex does."""
        attention = tracking.thread.attention
        if attention is tracking.EVERYTHING or attention is tracking.NOTHING:
            return attention
        pairs = zip(self.vertices, map(tracking.counted, real), strict=True)
        default = attention.by_default
        return Attention(default, {own.serial for own, counts in pairs if bool(counts) != default})


def _origin(vertex: Vertex) -> str | None:
    """The `data` of its stand-in. One that is being differentiated by counts as computed."""
    if vertex.data is ARGUMENT:
        return tracking.OUTSIDE if any(x.inputs_behind([vertex]) for x in watches) else ARGUMENT
    return tracking.OUTSIDE if any(vertex.sources) else None


def _gradients(inputs: Inputs) -> int:
    return sum(vertex.grad is not None for vertex in inputs.vertices)
