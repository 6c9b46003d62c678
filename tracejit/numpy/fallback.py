"""Running one of NumPy's functions on host values, so that it seems to have taken our arrays.

What it may write is given as a copy, and assigned back. All else is read-only, so a write that we
did not expect raises. A result that is a view of an argument becomes a view of our array.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_OUT_OF_METHODS = {"at": 0, "reduce": 3, "accumulate": 3, "reduceat": 4}  # Of a ufunc: its place.


def leaves(tree: Any) -> Iterator[Any]:
    """What nested lists and tuples hold."""
    for item in tree:
        if isinstance(item, list | tuple):
            yield from leaves(item)
        else:
            yield item


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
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
    """The view of `x` that `result` is of its values, or None."""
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


def _tracked(tree: Any) -> list[FlatBase]:
    """The flat arrays that have derivatives, as they are before any write."""
    return [+x for x in trees.leaves(tree) if trees.is_tracked(x)] if trees.is_tracked(tree) else []


def _is_discrete(result: object) -> bool:
    """Whether it can have no derivative. None may stand for a file that has been written."""
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "fcOV"
    return isinstance(result, int | str | np.dtype)


def _on_host(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: dict[str, Any],
    written: Sequence[Any],
    device: str,
    wraps: bool = True,
) -> Any:
    """`written` has the arguments that the function may change, whether or not they are ours."""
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
    def to_host(x: object) -> Any:
        if inspect.isfunction(x):
            return without_derivatives(name, x)
        if isinstance(x, Array) and x._is_scalar and id(x) not in given:
            return to_numpy(x)[()]
        if isinstance(x, ArrayBase):
            return to_numpy(asarray(x), lasting=True)
        if isinstance(x, Array) and id(x) not in given:
            given[id(x)] = x, _laid_out_alike(x)
        return given[id(x)][1] if isinstance(x, Array) else x

    def from_host(result: Any) -> Any:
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


def without_derivatives(operation: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that NumPy calls back, and of whose results it keeps only the values."""

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        if trees.is_tracked(result := function(*arguments, **options)):
            raise OperandError(
                f"{operation}(): the function gave a tracked array, and NumPy would drop its "
                "derivative. Apply the function to whole arrays, or detach() its result."
            )
        return result

    return call if inspect.isfunction(function) else function


@functools.lru_cache(1024)
def _place_of_out(function: Any) -> int | None:
    """Where `out` comes among the positional arguments, if that is known."""
    with contextlib.suppress(TypeError, ValueError):
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.name == "out" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                return place
    return None


def _written(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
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


def device_of(operation: str, values: Iterable[Any]) -> str:
    """That of the arrays among them, or else the default. It raises if they are on two."""
    family = gathered(operation, [x for x in values if isinstance(x, Shaped | ArrayBase)])[1]
    return device_name(family)


def in_numpy(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: dict[str, Any],
    device: str | None = None,
    wraps: bool = True,
) -> Any:
    """Calls one of NumPy's functions. Unless it `wraps` them, the results stay NumPy's."""
    try:
        device = device or device_of(function.__name__, leaves([*arguments, *options.values()]))
    except RecursionError:
        trees.require_shallow([arguments, options], function.__name__)
        raise
    written = _written(function, arguments, options)
    return _on_host(function, arguments, options, written, device, wraps)
