"""Host views: an array's elements as NumPy sees them, for work too small to repay a kernel.

Besides its view of a base, an array may cache a `_host`: NumPy's view of the same elements.
Its `_guard` says whether that is still valid. A guard is:

- `HOST_ONLY`: NumPy has made the elements, and only this array has them. There is no base yet.
- Another `Guard`, which *holds* until the base gets other data or a derivative. Views share one.
- None: there is no host view.

Nothing tells a guard that it has stopped holding, so each use tests it. A node's value never
changes for anyone who could see it: memory is only written if just the base refers to its node.

Start at `small_values` for reads, `owned` for writes, and `strided_of` for the way into the graph.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from sys import getrefcount
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from tracejit._ops.flat import scopes
from tracejit._ops.flat.base import FlatBase, wrap
from tracejit._ops.flat.families import Family
from tracejit._ops.nd.host import MOST_AXES
from tracejit._ops.nd.strided import Strided, row_major
from tracejit.compiler.terms import LARGE
from tracejit.ir import graph as g
from tracejit.ir.dtypes import BOOL, HostArray
from tracejit.ir.graph import BUFFER, Node, make_node
from tracejit.numpy.promotion import FAMILIES, PARTS
from tracejit.runtime import auto_eval
from tracejit.runtime.context import JitFlag, thread, tracers
from tracejit.runtime.cpu import CPU
from tracejit.runtime.cpu.memory import Window
from tracejit.runtime.device import Buffer
from tracejit.runtime.recorder import Unrecordable, is_recording
from tracejit.runtime.settings import WATCHING, is_anyone_debugging, scoped_set_flag

if TYPE_CHECKING:
    from tracejit.numpy.core import Array, ArrayState


T = TypeVar("T")
HostValues: TypeAlias = HostArray | np.generic  # NumPy's array, or its scalar.

# The most elements of a small array. NumPy does so many in the time of a trace and a launch.
MOST = 3 * 2**14

_CPU = FAMILIES["cpu"]
_TRACING = WATCHING | int(JitFlag.FreezingScope | JitFlag.SymbolicScope)
_HAS_OUR_RULES = int(np.__version__.split(".")[0]) >= 2  # NumPy 1 promotes by values.

# Here NumPy does not warn. Its `run` raises `RuntimeError` while another thread is in it.
SILENCE = contextvars.Context()
if _HAS_OUR_RULES:
    SILENCE.run(np.seterr, "ignore")


def quietly(function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` with NumPy's floating-point warnings off."""
    return SILENCE.copy().run(function, *arguments)


def is_eager(family: Family = _CPU) -> bool:
    """Whether this thread computes small arrays of that family at once."""
    if tracers:
        if thread.flags & _TRACING or thread.scope is not None:
            return False
        is_anyone_debugging()
    return family is _CPU and _HAS_OUR_RULES


@contextmanager
def lazily() -> Iterator[None]:
    """A context in which this thread traces every operation, and evaluates nothing unasked."""
    token = object()
    try:
        tracers.add(token)
        with scoped_set_flag(JitFlag.FreezingScope):
            yield
    finally:
        tracers.discard(token)


class _Unplaced:
    """Stands in for the base of a host-only array's views, until one of them needs a real base."""

    def __init__(self) -> None:
        buffer = Buffer()
        buffer.shared = False
        self._node = make_node(BUFFER, BOOL, g.SINGLE, (), buffer)


_UNPLACED = _Unplaced()


def _references() -> int:
    node = _UNPLACED._node
    return getrefcount(node)


HELD_BY_BASE = _references()  # `getrefcount` of a node that has a base and one local name.


class Guard:
    """Guards a host view. It holds while the node of `base` has this `data` and no derivative.

    `root` is NumPy's view of all of the base, or None for a scalar that is in no buffer.
    """

    __slots__ = ("base", "data", "root")

    def __init__(self, root: Any, base: Any = _UNPLACED, data: Any = None) -> None:
        self.root, self.base, self.data = root, base, data or base._node.data


HOST_ONLY = Guard(None)  # Known by its identity.


def guard_of(x: ArrayState, values: HostArray) -> Guard:
    """The guard for a new view of `values`, which was the host view of `x` a moment ago."""
    with scopes.lock:
        if x._guard is HOST_ONLY:
            x._guard = Guard(values)
        elif x._guard is None or x._host is not values:
            view = x._view  # Another thread has moved the elements, so the new guard never holds.
            start = _address(values) - view.offset * view.base._dtype.size
            return Guard(
                np.asarray(Window(start, BOOL, 0, values)), view.base, _UNPLACED._node.data
            )
        return x._guard


def strided_of(x: ArrayState) -> Strided:
    """Gives an array that has only a host view its view of a base."""
    with scopes.lock:
        if x._strided is None:
            if is_recording():  # A recording starts by giving bases to the arrays in its reach.
                raise Unrecordable(
                    "an ndarray in a place that it cannot follow (return that from state_fn)"
                )
            x._strided = _of_scalar(x) if isinstance(x._host, np.generic) else _of_array(x)
        return x._strided


def _flat(node: Node) -> FlatBase:
    flat = wrap(_CPU[node.dtype], node)
    if thread.scope is not None:  # Its elements are from before this body.
        del flat._birth
    return flat


def _uploaded(values: HostArray) -> Node:
    part = PARTS[values.dtype]
    reals = values.ravel("K").view(part.numpy)
    return make_node(BUFFER, part, reals.shape, (), CPU.upload(reals, part))


def _of_scalar(x: ArrayState) -> Strided:
    value = x._host
    if value.dtype.kind == "c":
        node = _uploaded(np.array(value))
    else:
        node = make_node(g.ARGUMENT, PARTS[value.dtype], g.SINGLE, (), value.tobytes())
    x._guard = Guard(None, _flat(node))
    return Strided(x._guard.base, ())


def _of_array(x: ArrayState) -> Strided:
    values = x._host
    if (guard := guard_of(x, values)).base is _UNPLACED:
        counted = _UNPLACED._node  # The extra reference makes a concurrent write start over.
        guard.base = _flat(_uploaded(guard.root))
        del counted
    unit, offset = guard.base._dtype.size, 0
    if values is not guard.root and values.size:
        offset = (_address(values) - _address(guard.root)) // unit
    strides = tuple([stride // unit for stride in values.strides])
    is_plain = values.flags.c_contiguous and values.dtype.kind != "c"
    if not values.size:
        strides = row_major(values.shape, values.itemsize // unit)
    return Strided(guard.base, values.shape, None if is_plain else strides, offset)


def _address(values: HostArray) -> int:
    return values.__array_interface__["data"][0]


def held(x: Array) -> Any:
    """The host view of `x` if its guard holds, and otherwise None."""
    guard = x._guard
    if guard is HOST_ONLY or (
        guard and (node := guard.base._node).data is guard.data and node.entry is None
    ):
        return x._host
    return None


def owned(x: Array) -> Any:
    """The host view of `x` if nothing else would see a write to it, or None. Hold the lock."""
    if (guard := x._guard) is HOST_ONLY:
        return x._host
    if guard is None or guard.root is None or (node := guard.base._node).data is not guard.data:
        return None
    is_seen = node.entry or node.data.shared or node.__weakref__
    return None if is_seen or getrefcount(node) != HELD_BY_BASE else x._host


def small_values(x: Array, computes: bool = False, most: int = MOST) -> Any:
    """NumPy's view of `x`, not to be written to, or None if `x` is not for eager execution.

    It is None if `x` is tracked or has over `most` elements, or if this thread is not eager. A lazy
    array is evaluated if `computes` is set, and otherwise gives None too.
    """
    if (guard := x._guard) is not None and not tracers:  # The usual case, quickly.
        values = x._host
        if guard is HOST_ONLY or (
            guard.base._node.data is guard.data and guard.base._node.entry is None
        ):
            return values if values.size <= most else None
    if x.size > most or not is_eager():
        return None
    if (values := held(x)) is not None or not _may_be_guarded(x):
        return values
    view = x._view
    node = view.base._node
    if node.op is not BUFFER:
        if not node.operands and node.op in g.SCALARS:
            return _constant(x, node)
        if node.op is g.IOTA and node.shape[0] <= most:
            return _laid_out(x, np.arange(node.shape[0], dtype=node.dtype.numpy))[()]
        if not computes or not node.operands:
            return None
        if node.shape[0] > view.size and not auto_eval.is_worth_storing(view.base, view.size):
            return _computed_alone(x)
        auto_eval.store(CPU, node, "work that is too small for a kernel")
    return _guarded(x)


def _computed_alone(x: Array) -> HostValues | None:
    """Evaluates a small view of a lazy array, and leaves the rest of its base lazy."""
    view, step = x._view, 1 + (x.dtype.kind == "c")
    reals = Strided(view.base, (*view.shape, step), (*view.strides, 1), view.offset)
    node = reals.flat()._node
    auto_eval.store(CPU, node, "work that is too small for a kernel")
    if node.op is not BUFFER or node.data.failure is not None:
        return None
    return CPU.read(node.data, node.dtype, 0, reals.size).view(x.dtype).reshape(view.shape)[()]


def _may_be_guarded(x: Array) -> bool:
    """Whether `x` is an untracked CPU array with a shape that NumPy allows."""
    view = x._view
    is_plain = x._origin is None and view.base._family is _CPU and view.base._node.entry is None
    return (
        is_plain
        and len(view.shape) <= MOST_AXES
        and (0 not in view.shape or max(view.shape) < LARGE)
    )


def _constant(x: Array, node: Node) -> HostValues:
    """The values of an array whose base is the scalar `node`."""
    value = np.frombuffer(node.data, node.dtype.numpy)[0]
    value = x.dtype.type(complex(value, value)) if x.dtype.kind == "c" else value
    if not x._is_scalar:
        return np.full(x.shape, value)
    x._host, x._guard = value, Guard(None, x._view.base)
    return value


def _laid_out(x: Array, root: HostArray) -> HostArray:
    """The view of `root` that `x` is of its base."""
    view, unit = x._view, root.itemsize
    if 0 in view.shape:
        return np.ndarray(view.shape, x.dtype, root)
    strides = [stride * unit for stride in view.strides]
    return np.ndarray(view.shape, x.dtype, root, view.offset * unit, strides)


def _guarded(x: Array) -> HostValues | None:
    """Gives `x`, of any size, a host view and returns that. None if `x` is lazy or tracked."""
    with scopes.lock:
        if (values := held(x)) is not None or not _may_be_guarded(x):
            return values
        view = x._view
        node = view.base._node
        if node.op is not BUFFER or node.data.failure is not None:
            return None
        root = CPU.read(node.data, node.dtype, 0, node.shape[0])
        values = _laid_out(x, root)
        if x._is_locked or view.repeats:
            values.flags.writeable = False
        x._host, x._guard = values[()] if x._is_scalar else values, Guard(root, view.base)
        return x._host


def in_memory(x: Array, count: int, is_write: bool = False) -> Any:
    """The host view of `x`, or None, when a few (`count`) elements are to be read or written.

    A lazy array is evaluated first, if that pays. The caller of a write holds the lock.
    """
    if not is_eager():
        return None
    if (values := held(x)) is None:
        if not _may_be_guarded(x):
            return None
        base = x._view.base
        if base._node.op is not BUFFER and base._node.shape[0] < LARGE:
            # A write has to store whatever is not the result of other writes.
            is_due = is_write and base._node.op is not g.SCATTER
            if is_due or auto_eval.is_worth_storing(base, count):
                _store(base)
        values = _guarded(x)
    return _writable(x, count) if is_write and values is not None else values


def _store(base: FlatBase) -> None:
    """Puts the elements of `base` in a buffer. Constants and ranges need no kernel for that."""
    node = base._node
    if node.operands:
        return auto_eval.store(CPU, node, "a loop over the parts of an array")
    if node.op not in g.SCALARS and node.op is not g.IOTA:
        return None
    size, dtype = node.shape[0], node.dtype
    buffer = CPU.allocate(size * dtype.size)
    values = CPU.read(buffer, dtype, 0, size)
    if node.op is not g.UNDEFINED:
        values[:] = np.arange(size) if node.op is g.IOTA else np.frombuffer(node.data, dtype.numpy)
    with scopes.lock:
        if base._node is node:
            base._node = make_node(BUFFER, dtype, node.shape, (), buffer)
    return None


def _writable(x: Array, count: int) -> HostValues | None:
    """The host view of `x` in memory that nothing else can see. None if a copy would not pay."""
    if (guard := x._guard) is None:
        return None
    if (base := guard.base) is _UNPLACED:
        return x._host
    node = base._node
    if node.op is not BUFFER:
        return None
    if getrefcount(node) != HELD_BY_BASE or node.data.shared:
        if not auto_eval.is_worth_storing(base, count):
            return None
        strided_of(x)
        base._node = _uploaded(guard.root)
    elif node.__weakref__ is not None:  # A weak reference takes that node for the old values.
        base._node = make_node(BUFFER, node.dtype, node.shape, (), node.data)
    return _guarded(x)
