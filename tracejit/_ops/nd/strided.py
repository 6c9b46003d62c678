"""Arrays of any rank, as strided views of flat arrays. Start at `Strided`.

Graph nodes are flat, so reshaping a contiguous array is free. Slices, transposes and broadcasts
only change the strides, until `Strided.flat` records them as one `VIEW` node.

`Frame` broadcasts the operands of an elementwise operation, and `with_derivative` gives views a
custom derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tracejit._ops.flat.base import A, FlatBase, iota, record, wrap
from tracejit._ops.flat.custom_derivatives import Rule, with_rule
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.gradients import detached
from tracejit._ops.flat.tracking import if_tracked
from tracejit.ir import graph as g
from tracejit.ir.dtypes import INT64
from tracejit.ir.graph import Shape, make_node


@functools.lru_cache(1024)
def row_major(shape: Shape, step: int = 1) -> tuple[int, ...]:
    """The strides of a contiguous array. They are cached, so `is` is a quick test for them."""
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


def _is_interleaved(node: g.Node) -> bool:
    """Whether a node interleaves two operands that can stand in for it, derivatives included."""
    if node.op is not g.INTERLEAVE:
        return False
    sources = (None, None) if node.entry is None else node.entry.sources
    return sources == tuple([part.entry for part in node.operands])


class Strided:
    """A view of the flat array `base`. A write rebinds that handle, so all its views see it."""

    __slots__ = ("base", "offset", "shape", "strides")

    def __init__(
        self, base: FlatBase, shape: Shape, strides: tuple[int, ...] | None = None, offset: int = 0
    ) -> None:
        self.base = base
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
        return if_tracked(self.base._node.entry) is not None

    def flat(self) -> Any:
        """The present values in row-major order, as a new flat array."""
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
        if _is_interleaved(node) and parts and (size == 1 or not any(s % 2 for s in strides)):
            halved = tuple([stride // 2 for stride in strides])
            return Strided(
                wrap(cls, parts[self.offset % 2]), shape, halved, self.offset // 2
            ).flat()
        return record(cls, g.VIEW, (size,), (node,), g.AffineMap(self.offset, strides, shape[1:]))

    def copy(self) -> Strided:
        return Strided(self.flat(), self.shape)

    def operand(self, shape: Shape) -> FlatBase:
        """The flat array to use in an elementwise operation of that shape."""
        return (self if self.shape == shape or self.size == 1 else self.broadcast_to(shape)).flat()

    def positions(self) -> Strided:
        """An int64 array of the same shape, which holds each element's index in the base."""
        indices = iota(self.base._family[INT64], self.base._size)
        return Strided(indices, self.shape, self.strides, self.offset)

    def broadcast_to(self, shape: Shape) -> Strided:
        """A view with another shape, which the caller has checked that this one broadcasts to."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, shape[added:], self.strides, strict=True)
        strides = (0,) * added + tuple([stride * (old == new) for old, new, stride in kept])
        return Strided(self.base, shape, strides, self.offset)

    def permute(self, axes: Sequence[int]) -> Strided:
        """A view with the axes in that order. Axes of extent 1 may be left out."""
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
        """`reshape`, with a copy where strides cannot describe a view."""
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
    """The permutation that undoes `axes`."""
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
    """`value` as the flat array to assign to `shape`. It may have extra leading axes of 1."""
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


def coordinate(cls: type[FlatBase], shape: Shape, axis: int) -> Strided:
    """An array of the integer class `cls`, in which each element holds its index along `axis`."""
    strides = tuple([int(other == axis) for other in range(len(shape))])
    return Strided(iota(cls, shape[axis]), shape, strides)


def interleave(real: A, imag: FlatBase, size: int) -> A:
    """A flat array that alternates the elements of two, each of which broadcasts to `size`."""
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
        """An operand, broadcast and permuted to the order of visiting. A single element stays."""
        x = x if x.shape == self.shape or x.size == 1 else x.broadcast_to(self.shape)
        return x if self._order is None or x.size == 1 else x.permute(self._order)

    def flat(self, x: Strided) -> FlatBase:
        return self.lined_up(x).flat()

    def result(self, flat: FlatBase, step: int = 1) -> Strided:
        """A view, in this shape, of a result that was computed from `flat` operands.

        With a `step` of n, the view takes every n-th element.
        """
        shape: Shape = self._visited
        if len(flat) != prod(shape) * step:  # It depends on none of the operands of full size.
            flat = Strided(flat, (prod(shape), step), (0, 1)).flat()
        x = Strided(flat, shape, None if step == 1 else row_major(shape, step))
        return x if self._order is None else x.permute(inverse(self._order))


# (inputs, outputs, tangents of the inputs) -> tangents of the outputs
Forward = Callable[[list[Strided], list[Strided], list[Any]], Sequence[Any]]
# (inputs, outputs, cotangents of the outputs, which inputs are wanted) -> cotangents of the inputs
Backward = Callable[[list[Strided], list[Strided], list[Any], list[bool]], Sequence[Any]]


class _Layout(NamedTuple):
    """Flattens views of one shape in the order of memory, so a transposed one is not copied."""

    shape: Shape
    order: tuple[int, ...]

    def flat(self, x: Strided) -> FlatBase:
        return x.broadcast_to(self.shape).permute(self.order).flat()

    def view(self, flat: FlatBase) -> Strided:
        shape = tuple([self.shape[axis] for axis in self.order])
        return Strided(flat, shape).permute(inverse(self.order))


def _flats(layouts: Sequence[_Layout], views: Sequence[Strided | None]) -> list[FlatBase | None]:
    return [None if x is None else at.flat(x) for at, x in zip(layouts, views, strict=True)]


def _views(layouts: Sequence[_Layout], flats: Sequence[FlatBase | None]) -> list[Strided | None]:
    return [None if x is None else at.view(x) for at, x in zip(layouts, flats, strict=True)]


class _OfViews(Rule):
    """Adapts the derivative of a function of views to a rule on flat arrays."""

    def __init__(
        self, inputs: list[_Layout], outputs: list[_Layout], forward: Forward, backward: Backward
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._forward, self._backward = forward, backward
        if getattr(backward, "__closure__", True) is None:
            self.key = (backward.__code__, *inputs, None, *outputs)

    def _values(self, saved: list[FlatBase]) -> tuple[list[Strided], list[Strided]]:
        """The inputs and outputs as views.

        A tracked output would hold itself through its tape entry, so the outputs were saved
        detached, and are tracked again here.
        """
        inputs, bare = saved[: len(self._inputs)], saved[len(self._inputs) :]
        outputs = with_rule(bare, inputs, self, bare) if bare else []
        return (
            list(map(_Layout.view, self._inputs, inputs)),
            list(map(_Layout.view, self._outputs, outputs)),
        )

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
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
) -> list[Strided]:
    """The `outputs` with a custom derivative by the `inputs`, in which None stands for zeros.

    `forward` and `backward` get the outputs only with `keeps_outputs`. Their results may broadcast
    to the shapes that they are for.
    """
    ins, outs = ([_Layout(x.shape, (*x.memory_order(),)) for x in xs] for xs in (inputs, outputs))
    bare = [detached(x) for x in map(_Layout.flat, outs, outputs)]
    rule = _OfViews(ins, outs, forward, backward)
    flats = list(map(_Layout.flat, ins, inputs))
    tracked = with_rule(bare, flats, rule, bare if keeps_outputs else ())
    return list(map(_Layout.view, outs, tracked))


def moving_as(value: Strided, other: Strided) -> Strided:
    """The values of `value`, with the derivative of `other`, which has the same shape."""
    return with_derivative(
        [value], [other], lambda _, __, given: given, lambda _, __, given, ___: given
    )[0]
