"""Elementwise functions of small operands, with the bits of the lazy ones. Start at `applier`.

NumPy computes those for which it gives the same bits. Each of the rest, such as `exp`, has a cached
kernel that is launched directly. Operands are copied into staging buffers that all those kernels
share, so that nothing is traced, allocated or broadcast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tracejit._ops.flat.base import wrap
from tracejit._ops.nd.strided import Strided
from tracejit.ir import ops
from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import BUFFER, Shape, make_node
from tracejit.numpy.core import Array, host_only, make
from tracejit.numpy.eager.operands import (
    PYTHON_NUMBERS,
    REFUSALS,
    HostOperand,
    is_small_together,
    operands,
)
from tracejit.numpy.host_views import MOST, SILENCE, HostValues, lazily, small_values
from tracejit.numpy.promotion import FAMILIES, NUMPY_NAMES, PARTS, Dtype, OperandType
from tracejit.runtime.context import JitFlag, thread, tracers
from tracejit.runtime.cpu import CPU
from tracejit.runtime.device import Buffer
from tracejit.runtime.evaluate import evaluate, lock
from tracejit.runtime.settings import process

_FAST_MATH = int(JitFlag.FastMath)
_WIDEST = 16  # Bytes of an element.
_ANY_KIND = {"add", "equal", "isfinite", "isinf", "isnan", "negative", "not_equal", "subtract"}
_REAL = _ANY_KIND | {
    "abs", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "greater", "greater_equal", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "logical_xor", "multiply", "square",
}  # fmt: skip
_EXTREMES = {"fmax", "fmin", "maximum", "minimum"}
_BOOLEANS = _REAL | _EXTREMES | {"floor_divide", "fmod", "pow", "remainder"}
_INTEGERS = _BOOLEANS | {"positive", "sign"}
_FLOATS = _REAL | {
    "ceil", "copysign", "divide", "floor", "positive", "reciprocal", "rint", "round", "signbit",
    "sqrt", "trunc",
}  # fmt: skip
# By the `dtype.kind` that the operands are computed in, the functions that NumPy computes.
_BY_NUMPY = {
    "b": _BOOLEANS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS, "c": _ANY_KIND | {"positive"}
}  # fmt: skip


@functools.cache
def _memory(place: int) -> Buffer:
    """The staging buffer for the operand at that position."""
    buffer = CPU.allocate(MOST * _WIDEST)
    _elements(buffer, np.dtype(np.uint8), MOST * _WIDEST)[:] = 0
    buffer.shared = True
    return buffer


def _elements(buffer: Buffer, dtype: Dtype, count: int) -> HostArray:
    part = PARTS[dtype]
    return CPU.read(buffer, part, 0, count * dtype.itemsize // part.size).view(dtype)


class _Launch:
    """The kernels of `function`, for operands of one size and these dtypes in staging buffers."""

    shape: Shape | None = None

    def __init__(self, function: Callable[..., Array], dtypes: Sequence[Dtype], size: int) -> None:
        self.inputs = [_elements(_memory(n), dtype, size) for n, dtype in enumerate(dtypes)]
        arrays = []
        for place, dtype in enumerate(dtypes):
            part, step = PARTS[dtype], 1 + (dtype.kind == "c")
            flat = wrap(
                FAMILIES["cpu"][part], make_node(BUFFER, part, (size * step,), (), _memory(place))
            )
            arrays.append(make(Strided(flat, (size,), (step,)), dtype))
        with lazily():
            result = function(*arrays)
        self.calls: list[tuple[Callable[..., object], list[Buffer], object]] = []
        node = result._view.base._node
        evaluate(CPU, [node], self._note)
        if node.op is not BUFFER:
            raise TypeError("It needs no kernel.")
        self.output = _elements(node.data, result.dtype, size)

    def lay_out(self, shape: Shape) -> None:
        """Makes `operands` and `result` views of that shape."""
        self.shape = None  # In case this is interrupted.
        *self.operands, self.result = [
            x[: prod(shape)].reshape(shape) for x in (*self.inputs, self.output)
        ]
        self.shape = shape

    def _note(self, launch: Any, frame: Any) -> None:
        """Keeps a launch as a call that can be repeated."""
        if (call := launch.as_call(frame)) is None:
            raise TypeError("It checks its operands.")
        places, scratch, arguments = call
        buffers = [frame.nodes[place].data for place, _ in places]
        self.calls.append((launch.runner, buffers + list(map(CPU.allocate, scratch)), arguments))


@functools.lru_cache(128)
def _launch(
    function: Callable[..., Array], dtypes: tuple[Dtype, ...], size: int, *_: object
) -> _Launch:
    """The last arguments are settings that change the kernel, and only enter the cache key."""
    return _Launch(function, dtypes, size)


def _launched(
    function: Callable[..., Array], dtypes: tuple[Dtype, ...], *values: HostOperand
) -> HostValues:
    """Runs the lazy `function` on NumPy's operands, converted to `dtypes`."""
    shape = getattr(values[0], "shape", ())
    for value in values[1:]:
        if (other := getattr(value, "shape", ())) and other != shape:
            shape = np.broadcast(*values).shape if shape else other
    count = prod(shape)
    step = 1 << (count >> 3 | 15).bit_length()  # Four sizes for each power of two.
    size = (count + step - 1) & -step or step
    with lock:
        launch = _launch(function, dtypes, size, thread.flags & _FAST_MATH, process.threads)
        if shape != launch.shape:
            launch.lay_out(shape)
        for place, memory in enumerate(launch.operands):
            memory[...] = values[place]
        for run, buffers, arguments in launch.calls:
            run(buffers, arguments)
        found = launch.result
        if not shape:
            return found[()]
        if len(shape) > 1 and (like := _transposed(values, shape)) is not None:
            result = np.empty_like(like, found.dtype)
            result[...] = found
            return result
        return found.copy()


def _transposed(values: Sequence[HostOperand], shape: Shape) -> HostArray | None:
    """An operand whose layout the result takes, unless that is row-major."""
    full = [x for x in values if isinstance(x, np.ndarray) and x.shape == shape]
    is_row_major = not full or any(x.flags.c_contiguous or 0 in x.strides for x in full)
    return None if is_row_major else full[0]


def _extreme(name: str, a: HostOperand, b: HostOperand) -> HostValues:
    """A minimum or maximum in which -0.0 is less than 0.0. NumPy may give either zero."""
    found = getattr(np, name)(a, b)
    if np.count_nonzero(found) < found.size and (ties := np.equal(a, b)).any():
        a, b = np.asarray(a, found.dtype), np.asarray(b, found.dtype)
        found = np.where(ties, getattr(ops, name)(a, b), found)[()]
    return found


def applier(
    name: str, types: Callable[[Sequence[OperandType]], list[Dtype]], lazy: Callable[..., Array]
) -> Callable[[Sequence[object]], Array | None]:
    """The eager form of `lazy`, which maps operands to the result, or to None if it declines.

    `types` maps the operands' types to the dtypes that they are computed in.
    """
    known: dict[tuple[OperandType, ...], Callable[..., HostValues]] = {}

    def choose(kinds: tuple[OperandType, ...]) -> Callable[..., HostValues]:
        dtypes = types(kinds)
        kind = dtypes[0].kind if len(set(dtypes)) == 1 else ""
        if name in _BY_NUMPY.get(kind, ()):
            return getattr(np, NUMPY_NAMES.get(name, name))
        if kind == "f" and name in _EXTREMES:
            return partial(_extreme, name)
        return partial(_launched, lazy, tuple(dtypes))

    def apply(given: Sequence[object]) -> Array | None:
        values: Sequence[Any] | None
        kinds: tuple[OperandType, ...]
        if len(given) == 1 and isinstance(x := given[0], Array):  # The usual case, quickly.
            one = x._host if type(x) is Array.scalar and not tracers else small_values(x)
            if one is None:
                return None
            values, kinds = (one,), (one.dtype,)
        elif (values := operands(given)) is None:
            return None
        else:
            kinds = ()
            for value in values:
                kinds += (type(value) if type(value) in PYTHON_NUMBERS else value.dtype,)
        try:
            if len(values) > 1 and not is_small_together(*values):
                return None
            function = known.get(kinds) or known.setdefault(kinds, choose(kinds))
            return host_only(SILENCE.copy().run(function, *values))
        except REFUSALS:
            return None

    return apply
