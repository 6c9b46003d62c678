"""A tracejit function inside JAX, as a primitive whose derivatives are that primitive again.

Outside `jit` it is a plain call, and inside it a callback. A run that is being differentiated
`keeps` its trace, and gives a ticket for it as one more output. JAX hands that to the run's passes,
through any loop or batch. Start at `call`, and then `_differentiated`.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from tracejit._ops.flat import tracking
from tracejit._ops.flat.create import zeros
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import PyTree
from tracejit._transforms.autodiff.custom import difference
from tracejit._transforms.reflection.accessors import is_generator
from tracejit._transforms.reflection.changes import Baseline
from tracejit._transforms.reflection.policy import WalkPolicy
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit._typed.arrays.exporting import Placement, copies, narrowed, to_jax
from tracejit._typed.arrays.importing import typed_family
from tracejit._typed.tensors.core import make
from tracejit._typed.tensors.tensor import Tensor
from tracejit.interop.hosts import (
    Caller,
    Flattened,
    Settings,
    TensorFunction,
    Tensors,
    Trace,
    refuse_strays,
)
from tracejit.interop.packing import jax_side, split, tensor_from
from tracejit.ir.dtypes import BY_NAME, HostArray
from tracejit.random.generator import Generator
from tracejit.runtime.context import NOTHING
from tracejit.runtime.interrupts import new_lock

jax = import_module("jax")
_ad, _batching, _mlir, _partial_eval = (
    import_module(f"jax.interpreters.{x}") for x in ("ad", "batching", "mlir", "partial_eval")
)
_SIDE = jax_side(jax)
MOST_KEPT = 2**28  # Bytes of traces that wait for their passes, for each place that makes a call.


class _Aval(Protocol):
    """A JAX array, or JAX's abstract value for one: a shape and a type."""

    shape: tuple[int, ...]
    size: int
    dtype: np.dtype[np.generic]


def _family() -> Family:
    """The family on JAX's default device. Under `jit`, arguments do not say where they are."""
    return typed_family(jax.default_backend() == "gpu")


def _type_of(x: Tensor | _Aval) -> Any:
    dtype = x._dtype.numpy if isinstance(x, Tensor) else x.dtype
    return jax.core.ShapedArray(tuple(x.shape), jax.dtypes.canonicalize_dtype(dtype))


def _blank(like: _Aval) -> Tensor:
    """Zeros with a node of their own, whose stamp shows whether an evaluation has met them."""
    if like.dtype.name not in BY_NAME:
        raise OperandError(f"wrap(): tracejit has no type {like.dtype}. Convert it first.")
    flat = zeros(_family()[BY_NAME[like.dtype.name]], like.size)
    return make(Placement(flat, like.shape).renewed().flat, like.shape)


@contextmanager
def _undone(function: Flattened) -> Iterator[None]:
    """For a run that does not count. Arrays and generators that it can reach are put back."""
    roots = [function.function, function.arguments.tree]
    found = Snapshot(WalkPolicy(function.function, is_keyed=False), roots)
    baseline, nodes = Baseline(found), [(x, x._node) for x in found.arrays]
    try:
        yield
    finally:
        for change in baseline.changes():
            if is_generator(change.reading.accessor) or isinstance(
                change.reading.holder, Generator
            ):
                change.undo()
        for array, node in nodes:
            array._node = node


class _Function(ABC):
    """What the primitive calls. It keeps the traces of the runs that are being differentiated.

    Nothing says when JAX has finished with a run. So a trace is dropped once its pass has been
    followed by that of another, or when too many have piled up.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Trace, int]] = {}  # With their sizes, oldest first.
        self._last: dict[int, Trace] = {}  # The one that a pass last used.
        self._size, self._tickets, self._lock = 0, itertools.count(), new_lock()

    @abstractmethod
    def __call__(self, tensors: Tensors) -> Tensors: ...

    @abstractmethod
    def traced(self, tensors: Tensors) -> Trace: ...

    @abstractmethod
    def types(self, inputs: Sequence[_Aval]) -> list[_Aval]:
        """The abstract values of the outputs, from those of the inputs."""

    def with_ticket(self, tensors: Tensors) -> Tensors:
        """The outputs, and then the number by which `recalled` finds their trace."""
        trace = self.traced(tensors)
        size, ticket = trace.size(), next(self._tickets) % 2**32
        with self._lock:
            self._size += size
            while self._waiting and self._size > MOST_KEPT:
                self._size -= self._waiting.pop(next(iter(self._waiting)))[1]
            self._waiting[ticket] = trace, size
        return [*trace.outputs, tensor_from(np.array(ticket, np.uint32), tensors[0]._family.flat)]

    def recalled(self, tensors: Tensors, count: int) -> Trace:
        """The trace of a run, from its `count` inputs and then what `with_ticket` gave."""
        *outputs, ticket = tensors[count:]
        with self._lock:
            if (number := ticket.item()) in self._waiting:
                trace, size = self._waiting.pop(number)
                self._last, self._size = {number: trace}, self._size - size
            if number in self._last:
                return self._last[number]
        trace = self.traced(tensors[:count])
        types = [x._dtype.numpy for x in outputs]  # JAX may have narrowed them.
        again = [x.numpy().astype(dtype) for x, dtype in zip(trace.outputs, types, strict=True)]
        if found := difference([x.numpy() for x in outputs], again):
            raise RuntimeError(
                f"wrap(): the function had to run again for its derivative, and gave {found}. "
                "Seed its random numbers from an argument, and pass in whatever else changes."
            )
        self._last = {number: trace}
        return trace


class _Plain(_Function):
    """The user's function."""

    def __init__(self, function: Flattened) -> None:
        super().__init__()
        self._function = function
        self._types: list[_Aval] | None = None
        self._summary: list[object] = []

    def __call__(self, tensors: Tensors) -> Tensors:
        outputs = self._function(tensors)
        if self._types is not None and self._function.result.summary() != self._summary:
            raise SizeError(
                "wrap(): apart from its arrays, the function's result is not what it was when JAX "
                "traced it. Under jit or vmap, structure and plain values are fixed, and must not "
                "depend on values. Return arrays for whatever changes."
            )
        return outputs

    def traced(self, tensors: Tensors) -> Trace:
        return Trace(self, tensors)

    def types(self, inputs: Sequence[_Aval]) -> list[_Aval]:
        """Runs the function on zeros to find out. As a rule, that evaluates nothing."""
        if self._types is None:
            blanks = list(map(_blank, inputs))
            with _undone(self._function):
                types = list(map(_type_of, self._function(blanks)))
            # XLA would never call back for these, so nothing else could catch a wrong one.
            is_fixed = self._function.result.has_numbers() or not all(x.size for x in types)
            if (is_fixed or not types) and any(x.array._node.stamp > 0 for x in blanks):
                raise SizeError(
                    "wrap(): the function evaluates its arguments, and gives a plain value or an "
                    "empty array. Under jit or vmap, numbers and shapes must not depend on values. "
                    "Return arrays of fixed shapes."
                )
            self._summary, self._types = self._function.result.summary(), types
        return self._types


@dataclass(eq=False)
class _Pass(_Function):
    """A forward or reverse pass over a run of `function`.

    It takes the run's inputs, outputs and ticket, and then the `given` derivatives, in which it is
    linear. It gives the `wanted` derivatives.
    """

    function: _Function
    count: int  # Of that function's inputs.
    is_reverse: bool
    given: list[int]
    wanted: list[int]
    given_types: list[_Aval]
    wanted_types: list[_Aval]

    def __post_init__(self) -> None:
        super().__init__()

    def __call__(self, tensors: Tensors) -> Tensors:
        trace = self._recalled(tensors)
        with tracking.in_grad_mode(NOTHING):
            return self._over(trace, tensors)

    def traced(self, tensors: Tensors) -> Trace:
        trace = self._recalled(tensors)
        return Trace(partial(self._over, trace), tensors[self.count :], trace)

    def _recalled(self, tensors: Tensors) -> Trace:
        return self.function.recalled(tensors[: -len(self.given)], self.count)

    def _over(self, trace: Trace, tensors: Tensors) -> Tensors:
        if self.is_reverse and trace.has_strays():
            refuse_strays()
        run = trace.pull_back if self.is_reverse else trace.push_forward
        return run(self.given, self.wanted, tensors[-len(self.given) :])

    def types(self, inputs: Sequence[_Aval]) -> list[_Aval]:
        return self.wanted_types

    def transposed(self) -> _Pass:
        places, types = (self.wanted, self.given), (self.wanted_types, self.given_types)
        return _Pass(self.function, self.count, not self.is_reverse, *places, *types)


def _types(*inputs: _Aval, function: _Function, keeps: bool) -> list[_Aval]:
    return [*function.types(inputs), *[jax.core.ShapedArray((), np.uint32)] * keeps]


def _run(*arrays: _Aval, function: _Function, keeps: bool) -> list[_Aval]:
    """The primitive outside `jit`."""
    run = function.with_ticket if keeps else function
    return to_jax(run([tensor_from(jax.numpy.asarray(x)) for x in arrays]))


def _called_back(
    settings: Settings, run: TensorFunction, types: list[_Aval], family: Family, *arrays: HostArray
) -> list[HostArray]:
    """The callback. It may run in a thread of XLA's, where using JAX could wait for ever."""
    with settings.applied():
        return _on_host(run, types, family, arrays)


def _on_host(
    run: TensorFunction, types: list[_Aval], family: Family, arrays: Sequence[HostArray]
) -> list[HostArray]:
    outputs = run([tensor_from(x, family) for x in arrays])
    found, traced = (
        [f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (map(_type_of, outputs), types)
    )
    if found != traced:
        raise SizeError(
            f"wrap(): the function gave {found}, and {traced} when JAX traced it. Under jit or "
            "vmap, shapes and types must not depend on values."
        )
    values = [parcel.memory.as_numpy() for parcel in copies(outputs, on_host=True)]
    return [narrowed(x, like.dtype) for x, like in zip(values, types, strict=True)]


def _staged(*arrays: _Aval, function: _Function, keeps: bool) -> list[_Aval]:
    """The primitive under `jit`. It fixes the settings now, long before XLA calls back."""
    types = _types(*arrays, function=function, keeps=keeps)
    run = function.with_ticket if keeps else function
    callback = partial(_called_back, Caller().settings(), run, types, _family())
    return jax.pure_callback(callback, types, *arrays)


def _never_recomputed(
    policy: object, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any
) -> tuple[object, ...]:
    """For `jax.checkpoint`, which would otherwise differentiate a second run and not the first."""
    flags = [any(unknown)] * len(equation.outvars)
    if not any(unknown):
        return equation, None, flags, flags, []
    needed = [x for x, is_at_hand in zip(equation.invars, at_hand, strict=True) if not is_at_hand]
    return None, equation, flags, flags, needed


def _is_zero(x: object) -> bool:
    return type(x) is _ad.Zero


def _differentiated(
    primals: Sequence[_Aval], tangents: Sequence[object], *, function: _Function, keeps: bool
) -> tuple[list[_Aval], list[object]]:
    """The JVP rule: a run that keeps its trace, and a forward pass over that."""
    primals = list(map(jax.numpy.asarray, primals))  # They may be Python's numbers.
    outputs = _primitive.bind(*primals, function=function, keeps=True)
    given = [n for n, x in enumerate(primals) if x.dtype.kind == "f" and not _is_zero(tangents[n])]
    wanted = [n for n, x in enumerate(outputs) if x.dtype.kind == "f"]
    types = [_type_of(primals[n]) for n in given], [_type_of(outputs[n]) for n in wanted]
    forward, found = _Pass(function, len(primals), False, given, wanted, *types), {}
    if given and wanted:
        operands = *primals, *jax.lax.stop_gradient(outputs), *[tangents[n] for n in given]
        pushed = _primitive.bind(*operands, function=forward, keeps=False)
        found = dict(zip(wanted, pushed, strict=True))
    outputs = outputs if keeps else outputs[:-1]
    still = [_ad.Zero(_type_of(x).to_tangent_aval()) for x in outputs]
    return outputs, [found.get(n, zero) for n, zero in enumerate(still)]


def _transposed(
    cotangents: Sequence[object], *arrays: object, function: _Function, keeps: bool
) -> list[object]:
    """The transpose rule, which turns a forward pass into a reverse one, and back."""
    count = len(arrays) - len(function.given) if isinstance(function, _Pass) else len(arrays)
    if not isinstance(function, _Pass) or any(map(_ad.is_undefined_primal, arrays[:count])):
        raise NotImplementedError(
            "wrap(): JAX cannot tell whether a tracejit function is linear. Use jax.vjp in place "
            "of jax.linear_transpose."
        )
    seeds = map(_ad.instantiate_zeros, cotangents[: len(function.wanted)])
    found = _primitive.bind(*arrays[:count], *seeds, function=function.transposed(), keeps=False)
    pairs = zip(arrays, [None] * count + found, strict=True)
    return [cotangent if _ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _batched(
    arrays: Sequence[_Aval], axes: Sequence[int | None], **options: object
) -> tuple[list[_Aval], list[int]]:
    """The batching rule: one call for each item of the batch."""
    pairs = enumerate(zip(arrays, axes, strict=True))
    moving = {n: jax.numpy.moveaxis(x, axis, 0) for n, (x, axis) in pairs if axis is not None}

    def one(items: dict[int, _Aval]) -> list[_Aval]:
        return _primitive.bind(*[items.get(n, x) for n, x in enumerate(arrays)], **options)

    outputs = jax.lax.map(one, moving)
    return outputs, [0] * len(outputs)


_primitive = import_module("jax.extend.core").Primitive("tracejit_call")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_types)
_ad.primitive_jvps[_primitive] = _differentiated
_ad.primitive_transposes[_primitive] = _transposed
_batching.primitive_batchers[_primitive] = _batched
_partial_eval.partial_eval_jaxpr_custom_rules[_primitive] = _never_recomputed
_mlir.register_lowering(_primitive, _mlir.lower_fun(_staged, multiple_results=True))


def call(
    function: Callable[..., PyTree], args: tuple[object, ...], kwargs: dict[str, object]
) -> PyTree:
    arrays, treedef = split(_SIDE, (args, kwargs))
    flattened = Flattened(function, treedef)
    outputs = _primitive.bind(*arrays, function=_Plain(flattened), keeps=False)
    return flattened.result.filled(_SIDE, outputs)
