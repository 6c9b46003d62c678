"""How NumPy's own functions, and DLPack, take our arrays.

A call goes to our function of the same name, and stays lazy. If there is none, or it refuses the
arguments with a `TypeError` or a `NotImplementedError`, NumPy's runs on the host: see `fallback`.

What two libraries need, that know only NumPy's own class as an array.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import require_plain
from tracejit._ops.flat.base import ArrayBase, Shaped, describe
from tracejit._ops.nd.strided import Strided
from tracejit._typed.arrays.exporting import Placement
from tracejit._typed.arrays.methods import exporting
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.numpy import reductions
from tracejit.numpy.core import (
    Array,
    as_reals,
    asarray,
    boxed,
    common_type,
    copied,
    from_pairs,
    gathered,
    make,
)
from tracejit.numpy.eager.operands import NUMPY_SCALARS
from tracejit.numpy.elementwise import store
from tracejit.numpy.fallback import device_of, in_numpy, leaves
from tracejit.numpy.promotion import family_on

_OURS = (Shaped, ArrayBase)
_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks")
_FOLDS: dict[str, dict[str, Any]] = {
    "reduce": {
        "add": reductions.sum, "multiply": reductions.prod, "minimum": reductions.min,
        "maximum": reductions.max, "logical_and": reductions.all, "logical_or": reductions.any,
    },
    "accumulate": {
        "add": reductions.cumsum, "multiply": reductions.cumprod,
        "minimum": functools.partial(reductions.running, "minimum.accumulate", ops.MIN),
        "maximum": functools.partial(reductions.running, "maximum.accumulate", ops.MAX),
    },
}  # fmt: skip
_REFLECTED = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__",
    np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__", np.greater_equal: "__le__",
}  # fmt: skip
_UPDATES = {
    "add": "add", "subtract": "subtract", "multiply": "multiply", "minimum": "min", "maximum": "max"
}  # fmt: skip


def _ours(name: str, module: str = "numpy") -> Any:
    """Our function of that name, or None."""
    found = vars(import_module(f"tracejit.{module}")).get(name)
    return found if inspect.isfunction(found) else None


def _are_plain(values: Iterable[Any]) -> bool:
    """A subclass of NumPy's array, such as a masked one, means more than its values."""
    return all(type(x) is np.ndarray or not isinstance(x, np.ndarray) for x in values)


def _update_at(name: str, x: object, key: Any, value: Array | float) -> None:
    dtype = common_type(gathered(f"{name}.at", (x, value))[0])
    if not isinstance(x, Array) or (dtype != x.dtype and dtype.kind + x.dtype.kind != "ff"):
        raise NotImplementedError  # NumPy converts each result, where `at` converts the value.
    target: Any = x
    target[...] = getattr(target.at[key], _UPDATES[name])(value)


def _lazily(
    name: str, method: str, operands: tuple[Any, ...], options: dict[str, Any], device: str
) -> Any:
    (out,), mask = options.pop("out", (None,)), options.pop("where", True)
    function = _ours(name)
    if method == "at" and name in _UPDATES:
        return _update_at(name, *operands)
    if name in _FOLDS.get(method, ()) and np.ndim(operands[0]):
        options = {"axis": 0, "out": out, **options} | ({} if mask is True else {"where": mask})
        if options.get("dtype") is None:
            options.pop("dtype", None)
        if (method == "accumulate" and options["axis"] is None) or options.get(
            "initial", 0
        ) is None:
            raise NotImplementedError
        return _FOLDS[method][name](*operands, **options)
    if method == "outer" and name != "matmul":
        first, second = (asarray(x, device=device) for x in operands)
        operands = (first[(..., *[None] * second.ndim)], second)
    elif method != "__call__":
        raise NotImplementedError
    if (
        options.keys() - {"dtype"}
        or function is None
        or not (out is None or isinstance(out, Array))
    ):
        raise NotImplementedError
    result = function(*operands, **options)
    if out is None:
        return result
    return store(name, out, result, mask)


def array_ufunc(x: Array, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
    if method == "__call__" and not options and ufunc in _REFLECTED:
        first, second = operands  # NumPy's operators come here, as for `np.float64(2) * x`.
        if second is x and type(first) in NUMPY_SCALARS:
            return getattr(x, _REFLECTED[ufunc])(first)
    outputs, name = options.get("out", ()), ufunc.__name__
    values = [*operands, *outputs, options.get("where")]
    for value in values:
        if hasattr(value, "__array_ufunc__") and not isinstance(value, (*_OURS, np.ndarray)):
            return NotImplemented
    device = device_of(name, [x, *values])
    if ufunc.nout == 1 and getattr(np, name, None) is ufunc and _are_plain(values):
        with contextlib.suppress(TypeError, NotImplementedError):
            return _lazily(name, method, operands, dict(options), device)
    return in_numpy(
        ufunc if method == "__call__" else getattr(ufunc, method), operands, options, device
    )


def _is_idle(option: str, value: Any) -> bool:
    """Whether an option that we may lack asks for what we do anyway."""
    return option in ("out", "device") and value is None


def array_function(x: Array, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    if not all(issubclass(kind, (*_OURS, np.ndarray)) for kind in types):
        return NotImplemented
    name, module = function.__name__, function.__module__
    values = list(leaves([*arguments, *options.values()]))
    device = device_of(name, [x, *values])
    ours = _ours(name, module) if module in _MODULES and _are_plain(values) else None
    if ours is not None:
        named = {key: value for key, value in options.items() if not _is_idle(key, value)}
        if not any(isinstance(value, _OURS) for value in values):
            named.setdefault("device", device)  # `x` came as `like=`.
        with contextlib.suppress(TypeError, NotImplementedError):
            return ours(*arguments, **named)
    return in_numpy(function, arguments, options, device)


def unshareable(x: Array) -> str | None:
    view, is_complex = x._view, x.dtype.kind == "c"
    if min(view.strides, default=0) < 0:  # PyTorch ends the process when it is given that.
        return "has a negative stride"
    if is_complex and any(step % 2 for step in (view.offset, *view.strides)):
        return "has parts that are not aligned in pairs"
    return None


def placement(x: Array, compact: bool) -> Placement:
    node = x._view.base._node
    is_partial = node.op is not g.BUFFER and as_reals(x).size != node.shape[0]
    if compact or is_partial or not x.size:
        return exporting().Placement(copied(x)._view.base, x.shape, x.dtype.kind == "c")
    view = x._view
    return exporting().Placement(view.base, x.shape, x.dtype.kind == "c", view.strides, view.offset)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Any:
    """A copy of another library's array, on the same kind of device by default.

    It also takes one that has only a `__cuda_array_interface__`.
    """
    from tracejit._typed.arrays.importing import copy_in, home_of

    if isinstance(x, _OURS):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__") and not hasattr(x, "__cuda_array_interface__"):
        raise AttributeError(f"from_dlpack(): a {describe(x)} has no __dlpack__. Use asarray().")
    if copy is False:
        raise BufferError(f"from_dlpack(): a {describe(x)} must be copied. Leave copy=False out.")
    require_plain("from_dlpack", x)
    family = home_of(x) if device is None else family_on("from_dlpack", device)
    flat, shape, is_complex, *_ = copy_in("from_dlpack", x, family)
    return boxed(from_pairs(flat, shape) if is_complex else make(Strided(flat, shape)))


_EINOPS = "einops._backends"


def kind_for_pandas(x: Array) -> str:
    """`x._typ`. Without it, pandas would take a mask for the labels True and False.

    Only its test for masks gets an answer, since the rest would then expect more of the array.
    """
    frame: Any = sys._getframe()
    for _ in range(5):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name in ("is_bool_indexer", "check_bool_indexer"):
            return "extension"
    raise AttributeError("An ndarray has no '_typ'.")


def _add_backend(backends: ModuleType) -> None:
    class Backend(backends.NumpyBackend):  # type: ignore[name-defined, misc]
        framework_name = "tracejit.numpy"

        def __init__(self) -> None:
            self.np = sys.modules[self.framework_name]

    vars(backends)["TracejitBackend"] = Backend  # It finds its subclasses, while they live.


class _EinopsFinder:
    """Adds the back end once einops is imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _EINOPS else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_add(module: ModuleType) -> None:
                load(module)
                _add_backend(module)

            spec.loader.exec_module = load_and_add
        return spec


def introduce_to_einops() -> None:
    if _EINOPS in sys.modules:
        _add_backend(sys.modules[_EINOPS])
    else:
        sys.meta_path.insert(0, _EinopsFinder())
