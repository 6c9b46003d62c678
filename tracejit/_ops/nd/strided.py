"""An array of any rank: a flat array, and where in it each element is.

Graph nodes are flat, so a contiguous array of any rank is the flat kernel, and reshaping it is
free. Slices, transposes and broadcasts only change the strides, until `flat` records one view.

Lines operands up for an elementwise operation.

Custom derivatives, for arrays of any rank. See `flat.custom_derivatives`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tracejit._ops.flat.base import FlatBase, record, wrap
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.gradients import detached
from tracejit._ops.flat.tracking import counted
from tracejit.ir import graph as g
from tracejit.ir.dtypes import INT64
from tracejit.ir.graph import Shape, make_node


@functools.lru_cache(1024)
def row_major(shape: Shape, step: int = 1) -> tuple[int, ...]:
    strides = []
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    return tuple(reversed(strides))


def merged_axes(shape: Shape, strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (extent, stride) pairs that visit the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == extent * stride and extent != 1:
            axes[-1] = (axes[-1][0] * extent, stride)
        elif extent != 1:
            axes.append((extent, stride))
    return axes


def _is_parted(node: g.Node) -> bool:
    """Whether its operands can stand in for the halves of a node, and for their derivatives."""
    if node.op is not g.INTERLEAVE:
        return False
    sources = (None, None) if node.entry is None else node.entry.sources
    return sources == tuple([part.entry for part in node.operands])


class Strided:
    """Views share their `base`. A write rebinds that handle, so all of them see it."""

    __slots__ = ("base", "offset", "shape", "strides")

    def __init__(
        self, base: Any, shape: Shape, strides: tuple[int, ...] | None = None, offset: int = 0
    ) -> None:
        self.base = base  # A typed flat array.
        self.shape = shape
        self.strides = row_major(shape) if strides is None else strides
        self.offset = offset

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its base, in the base's order."""
        size = self.base._node.shape[0]
        if self.strides is row_major(self.shape):
            return prod(self.shape) == size
        return self.size == size and (
            size < 2 or merged_axes(self.shape, self.strides) == [(size, 1)]
        )

    @property
    def repeats(self) -> bool:
        """Whether it is broadcast, so that some of its elements share their memory."""
        return 0 in self.strides and any(
            n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True)
        )

    @property
    def is_tracked(self) -> bool:
        return counted(self.base._node.entry) is not None

    def flat(self) -> Any:
        """The present values in row-major order, as a typed array of its own."""
        cls, node, shape, strides = type(self.base), self.base._node, self.shape, self.strides
        if shape == node.shape and strides == (1,):
            return wrap(cls, node)
        size = prod(shape)
        if len(shape) != 1 or size == 1:
            axes = [] if strides is row_major(shape) else merged_axes(shape, strides)
            shape, strides = zip(*axes, strict=True) if axes else ((size,), (1,))
        if size == node.shape[0] and strides == (1,):
            return wrap(cls, node)
        if (node.op in g.SCALARS and node.entry is None) or not size:
            op, data = (node.op, node.data) if size else (g.LITERAL, bytes(node.dtype.size))
            return wrap(cls, make_node(op, node.dtype, (size,), (), data))
        parts = node.operands
        if _is_parted(node) and parts and (size == 1 or not any(s % 2 for s in strides)):
            halved = tuple([stride // 2 for stride in strides])
            return Strided(
                wrap(cls, parts[self.offset % 2]), shape, halved, self.offset // 2
            ).flat()
        return record(cls, g.VIEW, (size,), (node,), g.AffineMap(self.offset, strides, shape[1:]))

    def copy(self) -> Strided:
        return Strided(self.flat(), self.shape)

    def operand(self, shape: Shape) -> Any:
        """The flat array to use in an elementwise operation of that shape."""
        return (self if self.shape == shape or self.size == 1 else self.broadcast_to(shape)).flat()

    def positions(self) -> Strided:
        """In place of each element, its index in the base."""
        indices = record(self.base._family[INT64], g.IOTA, self.base._node.shape, (), INT64)
        return Strided(indices, self.shape, self.strides, self.offset)

    def broadcast_to(self, shape: Shape) -> Strided:
        """The shapes must be compatible."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, shape[added:], self.strides, strict=True)
        strides = (0,) * added + tuple([stride * (old == new) for old, new, stride in kept])
        return Strided(self.base, shape, strides, self.offset)

    def permute(self, axes: Sequence[int]) -> Strided:
        """Axes of extent 1 may be left out."""
        shape = tuple([self.shape[axis] for axis in axes])
        return Strided(self.base, shape, tuple([self.strides[axis] for axis in axes]), self.offset)

    def move_axis(self, source: int, destination: int) -> Strided:
        axes = [axis for axis in range(len(self.shape)) if axis != source]
        axes.insert(destination, source)
        return self.permute(axes)

    def reshape(self, shape: Shape) -> Strided | None:
        """A view with another shape of the same size, if strides can describe one."""
        axes = merged_axes(self.shape, self.strides)
        if len(axes) < 2 or not self.size:
            step = axes[0][1] if axes and self.size else 1
            strides = row_major(shape) if step == 1 else row_major(shape, step)
            return Strided(self.base, shape, strides, self.offset)
        found, (left, stride) = [], axes.pop()
        for extent in reversed(shape):
            if left == 1 and axes:
                left, stride = axes.pop()
            if left % extent:
                return None
            found.append(stride)
            left, stride = left // extent, stride * extent
        return Strided(self.base, shape, tuple(reversed(found)), self.offset)

    def reshaped(self, shape: Shape) -> Strided:
        """A view if there is one, and otherwise a copy."""
        return self.reshape(shape) or Strided(self.flat(), shape)

    def memory_order(self) -> list[int]:
        """The axes from the longest stride to the shortest. Broadcast ones keep their places."""
        order = list(range(len(self.shape)))
        moving = [axis for axis in order if self.strides[axis] and self.shape[axis] > 1]
        by_stride = sorted(moving, key=lambda axis: -abs(self.strides[axis]))
        for place, axis in zip(moving, by_stride, strict=True):
            order[place] = axis
        return order


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def broadcast_shapes(operation: str, *shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape != result:
            longer, shorter = (shape, result) if len(shape) > len(result) else (result, shape)
            pairs = list(zip(longer, (1,) * (len(longer) - len(shorter)) + shorter, strict=True))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise SizeError(
                    f"{operation}(): the shapes {' and '.join(map(str, shapes))} do not broadcast. "
                    "From the last axis on, extents must be equal, or 1."
                )
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def broadcast_value(operation: str, value: Strided, shape: Shape) -> FlatBase:
    """The flat array to assign to that shape. It may have more leading axes, of extent 1."""
    if value.shape == shape:
        return value.flat()
    while len(value.shape) > len(shape) and (value.shape[0] == 1 or 0 in value.shape[1:]):
        value = value.permute(range(1, len(value.shape)))
    if broadcast_shapes(operation, value.shape, shape) != shape:
        raise SizeError(
            f"{operation}(): a value of shape {value.shape} does not fit the shape {shape}. "
            "From the last axis on, its extents must be equal to those, or 1."
        )
    return value.operand(shape)


def coordinate(cls: Any, shape: Shape, axis: int) -> Strided:
    """In each element, its index along `axis`, as the integer type `cls`."""
    strides = tuple([int(other == axis) for other in range(len(shape))])
    return Strided(record(cls, g.IOTA, (shape[axis],), (), cls._dtype), shape, strides)


def interleave(real: Any, imag: FlatBase, size: int) -> Any:
    """One flat array with the elements of two in turn. Each has that size, or broadcasts to it."""
    cls, a, b = type(real), real._node, imag._node
    if a.op is b.op is g.LITERAL and a.data == b.data and a.entry is b.entry is None:
        return record(cls, g.LITERAL, (2 * size,), (), a.data)
    parts = [x if len(x) == size else Strided(x, (size,), (0,)).flat() for x in (real, imag)]
    return record(cls, g.INTERLEAVE, (2 * size,), (parts[0]._node, parts[1]._node), cls._dtype)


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


# From the inputs, the outputs, and the tangents of the inputs, those of the outputs.
Forward = Callable[[list[Any], list[Any], list[Any]], Sequence[Any]]
# From the inputs, the outputs, their cotangents, and which inputs are wanted, their cotangents.
Backward = Callable[[list[Any], list[Any], list[Any], list[bool]], Sequence[Any]]


class _Layout(NamedTuple):
    """Arrays are flattened in the order of their memory, so a transposed one is not copied."""

    shape: Shape
    order: tuple[int, ...]

    def flat(self, x: Strided | None) -> Any:
        return None if x is None else x.broadcast_to(self.shape).permute(self.order).flat()

    def view(self, flat: FlatBase | None) -> Strided | None:
        shape = tuple([self.shape[axis] for axis in self.order])
        return None if flat is None else Strided(flat, shape).permute(inverse(self.order))


def _flats(layouts: Sequence[_Layout], views: Sequence[Strided | None]) -> list[FlatBase | None]:
    return [layout.flat(x) for layout, x in zip(layouts, views, strict=True)]


def _views(layouts: Sequence[_Layout], flats: Sequence[FlatBase | None]) -> list[Strided | None]:
    return [layout.view(x) for layout, x in zip(layouts, flats, strict=True)]


class _OfViews(Rule):
    def __init__(
        self, inputs: list[_Layout], outputs: list[_Layout], forward: Forward, backward: Backward
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._forward, self._backward = forward, backward
        if getattr(backward, "__closure__", True) is None:
            self.key = (backward.__code__, *inputs, None, *outputs)

    def _values(self, saved: list[FlatBase]) -> tuple[list[Any], list[Any]]:
        """Tracked outputs would hold themselves, so they are saved bare and tracked again here."""
        inputs, bare = saved[: len(self._inputs)], saved[len(self._inputs) :]
        outputs = _views(self._outputs, with_rule(bare, inputs, self, bare)) if bare else []
        return _views(self._inputs, inputs), outputs

    def forward(self, saved: list[FlatBase], tangents: list[FlatBase | None]) -> list[Any]:
        given = _views(self._inputs, tangents)
        return _flats(self._outputs, self._forward(*self._values(saved), given))

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase | None], wanted: list[bool]
    ) -> list[FlatBase | None]:
        given = _views(self._outputs, cotangents)
        return _flats(self._inputs, self._backward(*self._values(saved), given, wanted))


def with_derivative(
    outputs: Sequence[Strided],
    inputs: Sequence[Strided],
    forward: Forward,
    backward: Backward,
    keeps_outputs: bool = False,
) -> list[Any]:
    """The outputs, with a derivative in which None is zero. It is given them only if it keeps them.

    What it returns may broadcast to the shapes that it is for.
    """
    ins, outs = ([_Layout(x.shape, (*x.memory_order(),)) for x in xs] for xs in (inputs, outputs))
    bare = [detached(x) for x in _flats(outs, outputs)]
    rule = _OfViews(ins, outs, forward, backward)
    return _views(outs, with_rule(bare, _flats(ins, inputs), rule, bare if keeps_outputs else ()))


def moving_as(value: Strided, other: Strided) -> Any:
    """The values of one array, with the derivative of another of its shape."""
    return with_derivative(
        [value], [other], lambda _, __, given: given, lambda _, __, given, ___: given
    )[0]
