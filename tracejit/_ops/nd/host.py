"""Handing arrays to NumPy and taking results back. On the CPU, neither copies."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from tracejit._ops.flat.base import MAX_SIZE, FlatBase, record
from tracejit._ops.flat.convert import host_view, upload
from tracejit._ops.flat.errors import SizeError
from tracejit._ops.flat.gradients import detached
from tracejit._ops.nd.strided import Strided
from tracejit.ir import graph as g
from tracejit.ir.dtypes import HostArray
from tracejit.ir.function import INPUT
from tracejit.runtime.recorder import is_recording, need_values

MOST_AXES = 64 if int(np.__version__.split(".")[0]) >= 2 else 32


def host_shape(shape: g.Shape) -> g.Shape:
    """The shape, once it is checked that NumPy can have it."""
    if len(shape) > MOST_AXES:
        raise SizeError(
            f"asarray(): this array has {len(shape)} axes, and NumPy takes {MOST_AXES}. Drop some "
            "with squeeze() or reshape()."
        )
    if 0 in shape and prod(filter(None, shape)) > MAX_SIZE:
        raise SizeError(
            f"asarray(): NumPy cannot have the shape {shape}, even though it holds no elements. "
            "Use smaller extents."
        )
    return shape


def to_host(x: Strided, lasting: bool = False) -> HostArray:
    """The values as a read-only NumPy array. If `lasting`, later writes to `x` copy it first."""
    if is_recording():
        need_values("a read of values, by its own code or by NumPy")
    x = _readable(x)
    values = host_view(x.base)
    if lasting and x.base._node.op is g.BUFFER and not values.flags.owndata:
        x.base._node.data.shared = True
    return _laid_out(values, host_shape(x.shape), x.strides, x.offset)


def _readable(x: Strided) -> Strided:
    """`x`, or a copy if it is a small part of a base that would have to be computed or moved."""
    node = x.base._node
    is_at_hand = node.op in (g.BUFFER, g.CALL, INPUT) and not x.base._family.device.gpu
    return x if x.size and (is_at_hand or x.size >= node.shape[0]) else x.copy()


def _laid_out(values: HostArray, shape: g.Shape, strides: g.Shape, offset: int) -> HostArray:
    steps = [stride * values.strides[0] for stride in strides]
    return np.lib.stride_tricks.as_strided(values[offset:], shape, steps, writeable=False)


def from_host(cls: type[FlatBase], values: HostArray) -> Strided:
    """A copy, as the typed array class `cls`."""
    flat = upload(cls, values)
    flat._node.shape = (values.size,)
    return Strided(flat, values.shape)


def call(
    name: str, cls: type[FlatBase], shape: g.Shape, fill: Callable[..., object], *operands: Strided
) -> Strided:
    """A lazy array with no derivative, which `fill(result, *operands)` writes with NumPy.

    Under `vmap` all of those have one more axis in front, and the operands have one rank. A frozen
    function is recorded again for other sizes.
    """
    views = [_readable(x) for x in operands]
    layouts = [(_fixed(host_shape(x.shape)), _fixed(x.strides), int(x.offset)) for x in views]
    shape = _fixed(host_shape(shape))

    sizes, rank = [len(x.base) for x in views], max(len(x.shape) for x in views)

    def run(result: HostArray, *flats: HostArray) -> None:
        batch = () if result.size == prod(shape) else (result.size // prod(shape),)
        arrays = []
        for flat, size, (own, strides, offset) in zip(flats, sizes, layouts, strict=True):
            if batch:
                ones = (1,) * (rank - len(own))
                own, strides = (*batch, *ones, *own), (size * (flat.size > size), *ones, *strides)
            arrays.append(_laid_out(flat, own, strides, offset))
        with np.errstate(all="ignore"):
            fill(result.reshape(batch + shape), *arrays)

    nodes = tuple([detached(x.base)._node for x in views])
    routine = g.Routine(name, run, (prod(shape), *sizes))
    return Strided(record(cls, g.CALL, (prod(shape),), nodes, routine), shape)


def _fixed(numbers: g.Shape) -> g.Shape:
    return tuple(map(int, numbers))
