"""What a worker keeps of a sharded function, and how it runs one shard.

Nothing is kept from one task to the next but the function and its recordings. A derivative runs
its shard again, so any worker can take any task over. Start at `run_shard`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any, NamedTuple

from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, an_instance, describe, wrap
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.escapes import Watch
from tracejit._ops.flat.gradients import clear_grad, grad, map_stored, set_grad
from tracejit._ops.flat.trees import PyTree, children_of, leaves, map_leaves
from tracejit._transforms.autodiff.custom import difference
from tracejit._transforms.autodiff.passes import ancestors
from tracejit._transforms.autodiff.state import detach, enable_grad
from tracejit._transforms.autodiff.traversal import ADFlag, ADMode, backward, forward_to
from tracejit._transforms.freezing.function import FrozenFunction
from tracejit._transforms.reflection.policy import WalkPolicy
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit._typed.arrays.copying import as_argument
from tracejit.distributed.parcels import (
    PackedClass,
    Parcel,
    WorkerPlugin,
    distributed,
    put_together,
    restore,
    returned,
    take_apart,
)
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import SCALARS, Node
from tracejit.numpy import asarray
from tracejit.random.generator import Philox4x32Generator
from tracejit.runtime import pending
from tracejit.runtime.context import JitFlag
from tracejit.runtime.interrupts import new_lock
from tracejit.runtime.settings import scoped_set_flag

Function = Callable[..., PyTree]
Args = tuple[object, ...]
Kwargs = dict[str, object]
Call = tuple[Args, Kwargs, bool]  # With `is_watched`, as `run_shard` takes it.
Seeds = Sequence[FlatBase | None]

# A shard runs with the caller's choice of these.
SHARED_FLAGS = (
    JitFlag.FastMath | JitFlag.Debug | JitFlag.BoundsCheck | JitFlag.KernelFreezing
    | JitFlag.Deterministic | JitFlag.CheckNaN
    | JitFlag.SymbolicLoops | JitFlag.SymbolicCalls | JitFlag.SymbolicConditionals
)  # fmt: skip
_PASS = ADFlag.Default | ADFlag.AllowNoGrad
# Shards share their constants, and each is checked for leaving those as they were.
_one_at_a_time = new_lock()


def _copy(array: FlatBase) -> FlatBase:
    return wrap(type(array), array._node)


def _compact(array: FlatBase | Shaped) -> ArrayBase | Shaped:
    """Makes a view contiguous, since shards' results are added up through their flat arrays."""
    return array if isinstance(array, ArrayBase) else asarray(array, copy=True, order="C")


def _outline(value: object) -> str:
    """The structure, types and shapes of a result. It raises if there is no sum of such things."""
    if isinstance(value, ArrayBase | Shaped):
        flats = leaves(value)
        if flats and all(x._family.is_traced and x._dtype is not BOOL for x in flats):
            if isinstance(value, FlatBase | Shaped):
                kind = getattr(value, "dtype", describe(value))
                return f"{flats[0]._family.module.name}.{kind}{list(value.shape)}"
        elif flats or not value._family.is_traced:  # type: ignore[union-attr]
            raise _no_sum(value)
    if value is None:
        return "None"
    if (children := children_of(value)) is None:
        raise _no_sum(value)
    return f"{describe(value)}({', '.join(f'{key!r}: {_outline(x)}' for key, x in children)})"


def _no_sum(value: object) -> OperandError:
    return OperandError(
        f"sharded(): the function returned {an_instance(value)}, and only traced arrays of numbers "
        "are added up. Convert it, as in Float(x) or UInt32(x), or leave it out."
    )


def refuse_tracked(held: Sequence[FlatBase]) -> None:
    if held:
        raise OperandError(
            f"sharded(): the function holds a tracked {describe(held[0])}, which would get no "
            "gradient. Pass it as an argument, or detach() it."
        )


# A step for each `ADMode`. `state` is only there for `freeze` to see. A pass gives the outputs too.


def _primal(
    function: Function, call: Call, state: object, inputs: list[FlatBase], seeds: Seeds
) -> PyTree:
    args, kwargs, is_watched = call
    with Watch("sharded", [x._node.entry for x in inputs if is_watched]):
        result = function(*args, **kwargs)
    return map_stored(_copy, map_leaves(_compact, result))


def _forward(
    function: Function, call: Call, state: object, inputs: list[FlatBase], seeds: Seeds
) -> list[FlatBase]:
    outputs = leaves(_primal(function, call, state, inputs, seeds))
    for array, tangent in zip(inputs, seeds, strict=True):
        set_grad(array, tangent)
    return detach(outputs) + forward_to(outputs, flags=_PASS)


def _backward(
    function: Function, call: Call, state: object, inputs: list[FlatBase], seeds: Seeds
) -> list[FlatBase]:
    outputs = leaves(_primal(function, call, state, inputs, seeds))
    clear_grad(inputs)  # The function may have run a pass of its own.
    backward([x * seed for x, seed in zip(outputs, seeds, strict=True) if seed is not None], _PASS)
    return detach(outputs)


_STEPS = {ADMode.Primal: _primal, ADMode.Forward: _forward, ADMode.Backward: _backward}


def _unbound(function: object) -> tuple[Any, Args, Kwargs]:
    """What a partial application or a method calls, and the arguments that it adds."""
    if isinstance(function, MethodType):
        return function.__func__, (function.__self__,), {}
    if isinstance(function, functools.partial):
        inner, args, kwargs = _unbound(function.func)
        return inner, args + function.args, kwargs | function.keywords
    return function, (), {}


class _Loaded:
    """A function on its worker, with the arrays that came with it."""

    def __init__(self, layout: bytes, constants: list[FlatBase]) -> None:
        self._constants, self._classes = constants, list[PackedClass]()
        self._tracked = [x for x in constants if x._node.entry is not None]
        function = put_together(layout, constants, self._classes)
        self._function, self._args, self._kwargs = _unbound(function)
        self._steps: dict[tuple[ADMode, int], Function] = {}
        self._has_run = self._has_changed = False

    def checked(self, task: Callable[[], Parcel]) -> Parcel:
        """Runs a task. If the first changes Python state, a repeat must give the same."""
        restore(self._classes)
        if self._has_run:
            return task()
        before, result = self._pickled(), task()
        if before is None or before != self._pickled():  # It may only have filled a cache.
            self._has_changed |= difference(result.values, task().values) is not None
            self._require_unchanged()
        return result

    def require_independent(self, result: PyTree) -> None:
        """Raises if the result depends on tracked arrays that came with the function."""
        if self._tracked:
            reached = ancestors([x._node.entry for x in leaves(result)])
            refuse_tracked([x for x in self._tracked if x._node.entry in reached])

    def _pickled(self) -> bytes | None:
        with suppress(Exception):  # Whatever it has made for itself need not be able to travel.
            return take_apart((self._function, self._args, self._kwargs), pack_class=None)[0]
        return None

    def run(
        self, mode: ADMode, shard: int, call: Call, inputs: list[FlatBase], seeds: Seeds
    ) -> Any:
        function = self._function
        args, kwargs = (*self._args, shard, *call[0]), self._kwargs | call[1]
        call = args, kwargs, call[2]
        with self._unchanged(), Watch("sharded", [x._node.entry for x in self._tracked]):
            if isinstance(function, FrozenFunction) and function.enabled:
                # With the pass inside the recording, the function runs once and not twice.
                if (mode, shard) not in self._steps:
                    self._steps[mode, shard] = function._inside(_STEPS[mode])
                return self._steps[mode, shard](call, function._state(args, kwargs), inputs, seeds)
            return _STEPS[mode](function, call, None, inputs, seeds)

    def _held(self) -> list[FlatBase | int]:
        """The arrays that the function can reach, and the counters of its generators."""
        roots = [self._function, self._args, self._kwargs]
        found = Snapshot(WalkPolicy(self._function, is_keyed=False), roots)
        generators = [x for x in found.objects if isinstance(x, Philox4x32Generator)]
        return found.arrays + [x._counter for x in generators]

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Raises if the block changes an array or a generator that came with the function.

        Only the first shard pays for a search, which also sees arrays that are replaced.
        """
        held = [] if self._has_run else self._held()
        # `make_opaque` gives a literal another node, and that is no change.
        nodes = [(x, x._node) for x in leaves([self._constants, held]) if x._node.op not in SCALARS]
        try:
            yield
        finally:
            still_held = set(map(id, self._held() if held else ()))
            self._has_changed |= any(id(x) not in still_held for x in held)
            self._has_changed |= any(array._node is not node for array, node in nodes)
        self._has_run = True
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if self._has_changed:
            raise RuntimeError(
                "sharded(): the function changed an array or a random generator that came with "
                "it, or a value such as a counter, so its result would depend on what its worker "
                "ran before. Make that inside the function, or pass it as an argument."
            )


class Place(NamedTuple):
    """Where the workers have one of a function's arrays."""

    cls: type[FlatBase]
    is_tracked: bool
    plugin: str
    number: int


class Resident(WorkerPlugin):  # type: ignore[misc]
    """A version of a function, as a plugin. Workers that start later get it too."""

    def __init__(self, parcel: Parcel, places: list[Place]) -> None:
        self._parcel, self._layout, self._places = parcel, parcel.layout, places

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The nodes of the arrays that it brought. Later versions of the function share them."""
        nodes = [x._node for x in self._parcel.arrays()]
        del self._parcel
        return nodes

    @functools.cached_property
    def loaded(self) -> _Loaded:
        """The function. It is loaded in a task, so that a failure reaches the caller."""
        plugins = distributed.get_worker().plugins
        arrays = [wrap(x.cls, plugins[x.plugin].nodes[x.number]) for x in self._places]
        enable_grad([x for x, place in zip(arrays, self._places, strict=True) if place.is_tracked])
        return _Loaded(self._layout, arrays)


def _result(result: PyTree) -> Parcel:
    outline, outputs = _outline(result), leaves(result)
    layout, arrays = take_apart(result, outputs, returned)
    if len(arrays) > len(outputs):
        raise OperandError(
            f"sharded(): the function returned {outline}, which also holds a "
            f"{describe(arrays[-1])} outside its fields. Declare that as a field, or remove it."
        )
    return Parcel(outputs, layout, outline)


def run_shard(
    name: str,
    shard: int,
    arguments: Parcel,
    derivatives: Parcel | None,
    flags: int,
    is_watched: bool,
    mode: ADMode,
    tracked: tuple[int, ...],
) -> Parcel:
    """A shard's result. In a pass, its tangents follow, or the cotangents at the `tracked` places.

    If the call `is_watched`, the function may not read those arrays as numbers: see `escapes`.
    """

    def task() -> Parcel:
        arrays = arguments.arrays()
        enable_grad([arrays[place] for place in tracked])
        for place in tracked:
            as_argument(arrays[place]._node)
        inputs = [_copy(arrays[place]) for place in tracked]  # The others may be assigned to.
        seeds = [] if derivatives is None else derivatives.arrays()
        call = (*put_together(arguments.layout, arrays), is_watched)
        result = loaded.run(mode, shard, call, inputs, seeds)
        if mode is ADMode.Primal:
            loaded.require_independent(result)
            return _result(result)
        return Parcel(result if mode is ADMode.Forward else result + grad(inputs))

    with (
        _one_at_a_time,
        scoped_set_flag(SHARED_FLAGS & flags, True),
        scoped_set_flag(SHARED_FLAGS & ~flags, False),
    ):
        try:
            loaded = distributed.get_worker().plugins[name].loaded
            return loaded.checked(task)
        finally:  # What a failure leaves pending must not run with the next shard.
            for device in pending.devices():
                pending.take(device)
