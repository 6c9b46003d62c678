"""Lines operands up for an elementwise operation."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tracejit._ops.nd.strided import Strided, broadcast_shapes, inverse, row_major
from tracejit.ir.graph import Shape


class Frame:
    """The shape that some operands broadcast to, and the order in which to visit it.

    If they are all transposed alike, so is the result, and memory is read in order.
    """

    __slots__ = ("_order", "_visited", "shape")

    def __init__(self, operation: str, operands: Sequence[Strided]) -> None:
        self.shape = self._visited = shape = broadcast_shapes(
            operation, *[x.shape for x in operands]
        )
        self._order = None
        full = [x for x in operands if x.shape == shape] if len(shape) > 1 else []
        if full and all(x.strides is not row_major(shape) for x in full):
            order = full[0].memory_order()
            if order != sorted(order) and all(x.memory_order() == order for x in full):
                self._order, self._visited = order, tuple([shape[axis] for axis in order])

    def lined_up(self, x: Strided) -> Strided:
        """A view that has the elements in the order of visiting. One of a single element stays."""
        x = x if x.shape == self.shape or x.size == 1 else x.broadcast_to(self.shape)
        return x if self._order is None or x.size == 1 else x.permute(self._order)

    def flat(self, x: Strided) -> Any:
        return self.lined_up(x).flat()

    def result(self, flat: Any, step: int = 1) -> Strided:
        """With a `step`, the result is every so-manyth element of `flat`."""
        shape: Shape = self._visited
        if len(flat) != prod(shape) * step:  # It depends on none of the operands of full size.
            flat = Strided(flat, (prod(shape), step), (0, 1)).flat()
        x = Strided(flat, shape, None if step == 1 else row_major(shape, step))
        return x if self._order is None else x.permute(inverse(self._order))
