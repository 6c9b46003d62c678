"""Repeats an elementwise operation on operands like earlier ones. This is tracing's hot path.

Promotion and broadcasting depend only on the operands' types and layouts. So they are worked out
once, and a later call just makes the nodes.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tracejit._ops.flat.create import empty
from tracejit._ops.flat.scopes import opened
from tracejit._ops.flat.tracking import track
from tracejit._ops.nd.elementwise import Frame
from tracejit._ops.nd.strided import Strided, affine_map
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, DType
from tracejit.ir.graph import INTERLEAVE, LITERAL, SCALARS, SINGLE, VIEW, Node, make_node
from tracejit.numpy.core import Array, require_shape
from tracejit.numpy.pacing import DEEPEST, settle
from tracejit.runtime.checkpoint import checkpoint
from tracejit.runtime.recorder import recordings
from tracejit.runtime.ticks import ticks

_MOST_RECIPES = 512  # For each function.
_NUMBERS = (bool, int, float)
_SIMPLIFIED = SCALARS | {INTERLEAVE}  # A view of one of these needs no node.
_new = object.__new__


class Recipe:
    """What to record for one operation in the type `dtype`."""

    __slots__ = ("cls", "dtype", "maps", "op", "result", "shape", "size", "strides")

    def __init__(self, name: str, op: ops.Op, dtype: DType, operands: Sequence[Any]) -> None:
        views = [x._view if isinstance(x, Array) else None for x in operands]
        arrays = [x for x in views if x is not None]
        frame, self.op, self.dtype = Frame(name, arrays), op, dtype
        self.maps = [None if x is None else affine_map(frame.lined_up(x)) for x in views]
        self.size = (size,) if (size := require_shape(name, frame.shape)) != 1 else SINGLE
        self.cls = arrays[0].base._family[BOOL if op.compares else dtype]
        result = frame.result(empty(self.cls, size))
        self.shape, self.strides = result.shape, result.strides
        self.result = self.cls._dtype, self.cls._dtype.numpy


class Recipes:
    """Those of one function. Its general path teaches them, so errors are only raised there."""

    def __init__(self, write: Callable[[Sequence[Any]], Recipe | None]) -> None:
        self._write = write
        self._known: dict[tuple[Any, ...], Recipe | None] = {}

    def learn(self, operands: Sequence[Any]) -> None:
        """A signature gets its recipe when it is met for the second time."""
        is_plain = all(isinstance(x, Array) or type(x) in _NUMBERS for x in operands)
        if not is_plain or opened or recordings:
            return
        key = sum(map(_signature, operands), ())
        if len(self._known) >= _MOST_RECIPES:
            self._known.clear()
        if key not in self._known:
            self._known[key] = None
        elif self._known[key] is None:
            self._known[key] = self._write(operands)

    def follow(self, operands: Sequence[Any]) -> Any:
        """The result, or None if the general path has to be taken."""
        if opened or recordings:
            return None
        key: tuple[Any, ...] = ()
        for x in operands:  # `_signature`, written out.
            if isinstance(x, Array):
                view = x._view
                base = view.base
                key += (type(base), x.dtype, view.shape, view.strides, base._node.shape)
            elif type(x) in _NUMBERS:
                key += (type(x),)
            else:
                return None
        if (recipe := self._known.get(key)) is None:
            return None
        dtype, nodes, depth, is_tracked, place = recipe.dtype, [], 0, False, 0
        for mapping in recipe.maps:
            x = operands[place]
            place += 1
            if type(x) in _NUMBERS:
                try:
                    nodes.append(make_node(LITERAL, dtype, SINGLE, (), dtype.pack(x)))
                except (OverflowError, struct.error):
                    return None
                continue
            view = x._view
            node = view.base._node
            if node.operands and x._depth > depth:
                depth = x._depth
            if mapping is not None:
                if node.op in _SIMPLIFIED:
                    return None
                if view.offset != mapping.offset:
                    mapping = mapping._replace(offset=view.offset)
                size = recipe.size if mapping.extents or view.size != 1 else SINGLE
                node = _derived(VIEW, node.dtype, size, node, mapping)
            if node.dtype is not dtype:
                node = _derived(ops.CAST, dtype, node.shape, node, dtype)
            is_tracked |= node.entry is not None
            nodes.append(node)
        flat, view, array = _new(recipe.cls), _new(Strided), _new(Array.public)
        flat._node = node = Node()
        node.dtype, array.dtype = recipe.result
        node.op = recipe.op
        node.shape = recipe.size
        node.operands = tuple(nodes)
        node.data = node.entry = None
        node.stamp = view.offset = 0
        view.base = flat
        view.shape = recipe.shape
        view.strides = recipe.strides
        array._view = view
        array._depth = depth + 1
        array._is_boxed = array._is_locked = False
        if is_tracked:
            track(node)
        if next(ticks):
            checkpoint(recipe.cls._family.device, node)
        if depth >= DEEPEST:
            settle(array)
        return array


def _signature(x: Any) -> tuple[Any, ...]:
    if not isinstance(x, Array):
        return (type(x),)
    view = x._view
    return type(view.base), x.dtype, view.shape, view.strides, view.base._node.shape


def _derived(op: ops.Op, dtype: DType, shape: tuple[int, ...], source: Node, data: Any) -> Node:
    node = make_node(op, dtype, shape, (source,), data)
    if source.entry is not None:
        track(node)
    return node
