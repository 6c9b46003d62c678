"""Runs one of NumPy's functions on the host, as if it took our arrays. Start at `in_numpy`.

An argument that the function may write to is passed as a copy, and assigned back. All others are
read-only, so an unexpected write raises. A result that is a view of an argument becomes a view of
our array.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracejit._ops.flat import escapes, trees
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.nd.strided import Strided
from tracejit._transforms.reflection.libraries import is_pure
from tracejit.ir.dtypes import HostArray
from tracejit.numpy.core import Array, asarray, copied, gathered, to_numpy, viewing
from tracejit.numpy.hosted import refused
from tracejit.numpy.promotion import PARTS, device_name
from tracejit.runtime.recorder import is_recording, need_values

# These change their first argument, which has this name.
_WRITERS = {
    "copyto": "dst", "fill_diagonal": "a", "place": "arr", "put": "a", "put_along_axis": "arr",
    "putmask": "a", "shuffle": "x",
}  # fmt: skip
_WRITING_METHODS = ("partition",)
# For each method of a ufunc, the position of the argument that it writes to.
_OUT_OF_METHODS = {"at": 0, "reduce": 3, "accumulate": 3, "reduceat": 4}


def leaves(tree: Iterable[object]) -> Iterator[object]:
    """What nested lists and tuples hold."""
    for item in tree:
        if isinstance(item, list | tuple):
            yield from leaves(item)
        else:
            yield item


def _mapped(function: Callable[[object], object], tree: Any) -> object:
    """Nested lists, tuples and named tuples, with `function` applied to their leaves."""
    if type(tree) in (list, tuple):
        return type(tree)([_mapped(function, item) for item in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([_mapped(function, item) for item in tree])
    return function(tree)


def _laid_out_alike(x: Array) -> HostArray:
    """The values, read-only and with the strides of `x`, so that addresses translate back."""
    values, unit = to_numpy(x, lasting=True), PARTS[x.dtype].size
    strides = [stride * unit for stride in x._view.strides]
    axes = list(zip(x.shape, strides, values.strides, strict=True))
    if not x.size or all(own == theirs for extent, own, theirs in axes if extent > 1):
        return values
    reaches = [(extent - 1) * stride for extent, stride, _ in axes]
    memory = np.empty(sum(map(abs, reaches)) + values.itemsize, np.uint8)
    start = -sum([reach for reach in reaches if reach < 0])
    spread = as_strided(memory[start : start + values.itemsize].view(x.dtype), x.shape, strides)
    distinct = (*[slice(None if stride else 1) for stride in strides], ...)
    spread[distinct] = values[distinct]
    spread.flags.writeable = False
    return spread


def _view_of(x: Array, values: HostArray, result: HostArray) -> Array | None:
    """If `result` is a view of `values`, the host values of `x`, the same view of `x`."""
    unit = PARTS[x.dtype].size
    if result.dtype not in (x.dtype, PARTS[x.dtype].numpy) or not np.may_share_memory(
        values, result
    ):
        return None
    distances = [result.ctypes.data - values.ctypes.data, *result.strides]
    if any(distance % unit for distance in distances):
        return None
    shift, *strides = [distance // unit for distance in distances]
    view = Strided(x._view.base, result.shape, tuple(strides), x._view.offset + shift)
    return viewing(x, view, result.dtype)


def _tracked(tree: object) -> list[FlatBase]:
    """The flat arrays that have derivatives, as they are before any write."""
    return [+x for x in trees.leaves(tree) if trees.is_tracked(x)] if trees.is_tracked(tree) else []


def _is_discrete(result: object) -> bool:
    """Whether a result can have no derivative. None is not, as it may mean a written file."""
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "fcOV"
    return isinstance(result, int | str | np.dtype)


def _on_host(
    function: Callable[..., object],
    arguments: Sequence[object],
    options: Mapping[str, object],
    written: Sequence[object],
    device: str,
    wraps: bool = True,
) -> object:
    """`in_numpy`, given the `written` arguments: all that may change, ours or not."""
    given: dict[int, tuple[Array, HostArray]] = {}
    targets = [x for x in written if isinstance(x, Array)]
    name, sources = function.__name__, _tracked([arguments, options])
    if is_recording() and not is_pure("numpy", name):
        need_values(f"{name}(), which NumPy carries out")
    refusal = (
        f"{name}(): NumPy ran this call on the host, so it has no derivative. Write it with "
        "the functions of tracejit.numpy, or detach() its arguments."
    )
    if sources and any(isinstance(x, np.ndarray) and x.dtype.kind in "fc" for x in written):
        raise OperandError(
            f"{name}(): a NumPy array cannot hold derivatives, and an operand has them. Write to "
            "one of tracejit.numpy, or detach() the operand."
        )
    for x in targets:
        given[id(x)] = x, np.array(escapes.unwatched(to_numpy)(x))

    @escapes.unwatched
    def to_host(x: object) -> object:
        if inspect.isfunction(x):
            return without_derivatives(name, x)
        if isinstance(x, Array) and x._is_scalar and id(x) not in given:
            return to_numpy(x)[()]
        if isinstance(x, ArrayBase):
            return to_numpy(asarray(x), lasting=True)
        if isinstance(x, Array) and id(x) not in given:
            given[id(x)] = x, _laid_out_alike(x)
        return given[id(x)][1] if isinstance(x, Array) else x

    def from_host(result: Any) -> object:
        is_plain = type(result) is np.ndarray or isinstance(result, np.generic)
        if not is_plain or result.dtype not in PARTS or any(result is x for x in written):
            is_from_write = result is None and any(x is not None for x in written)
            if not is_from_write and not _is_discrete(result):
                escapes.check_read(sources)
            return result
        for x, values in given.values() if isinstance(result, np.ndarray) else ():
            if result is values:
                return x
            if not values.flags.writeable and (view := _view_of(x, values, result)) is not None:
                return view
        array = refused(asarray(result, device=device), sources, refusal)
        return copied(array) if isinstance(result, np.generic) else array

    try:
        named = {key: _mapped(to_host, value) for key, value in options.items()}
        positional = [
            x if type(x) is list and any(x is y for y in written) else _mapped(to_host, x)
            for x in arguments
        ]
    except RecursionError:
        trees.require_shallow([arguments, options], name)
        raise
    results = function(*positional, **named)
    for x in targets:
        x[...] = refused(asarray(given[id(x)][1], device=device), sources, refusal)
    return _mapped(from_host, results) if wraps else results


def without_derivatives(operation: str, function: Callable[..., object]) -> Callable[..., object]:
    """Wraps a callback of NumPy's, so that it raises where a derivative would be dropped."""

    @functools.wraps(function, updated=())
    def call(*arguments: object, **options: object) -> object:
        if trees.is_tracked(result := function(*arguments, **options)):
            raise OperandError(
                f"{operation}(): the function gave a tracked array, and NumPy would drop its "
                "derivative. Apply the function to whole arrays, or detach() its result."
            )
        return result

    return call if inspect.isfunction(function) else function


@functools.lru_cache(1024)
def _place_of_out(function: Callable[..., object]) -> int | None:
    """Where `out` comes among the positional arguments, if that is known."""
    with contextlib.suppress(TypeError, ValueError):
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.name == "out" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                return place
    return None


def _written(
    function: Callable[..., object], arguments: Sequence[object], options: Mapping[str, object]
) -> list[object]:
    """The arguments that this call of NumPy's function may write to."""
    written, name = list(leaves([options.get("out")])), function.__name__
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc):
        return [*written, *arguments[function.nin :]]
    if isinstance(owner, np.ufunc):
        return [*written, *arguments[_OUT_OF_METHODS.get(name, len(arguments)) :][:1]]
    if (place := _place_of_out(getattr(function, "__func__", function))) is not None:
        written += arguments[place - hasattr(function, "__func__") :][:1]
    is_own_method = getattr(function, "__objclass__", None) is np.ndarray
    if name in _WRITERS or (is_own_method and name in _WRITING_METHODS):
        written += arguments[:1] or [options.get(_WRITERS.get(name, ""))]
    return written


def device_of(operation: str, values: Iterable[object]) -> str:
    """The device of the arrays among `values`, or the default. Two devices are an error."""
    family = gathered(operation, [x for x in values if isinstance(x, Shaped | ArrayBase)])[1]
    return device_name(family)


def in_numpy(
    function: Callable[..., object],
    arguments: Sequence[object],
    options: Mapping[str, object],
    device: str | None = None,
    wraps: bool = True,
) -> Any:
    """Calls NumPy's `function`. Its results become arrays on `device`, unless `wraps` is False."""
    try:
        device = device or device_of(function.__name__, leaves([*arguments, *options.values()]))
    except RecursionError:
        trees.require_shallow([arguments, options], function.__name__)
        raise
    written = _written(function, arguments, options)
    return _on_host(function, arguments, options, written, device, wraps)
