"""How other libraries take our arrays: NumPy's dispatch protocols, DLPack, pandas and einops.

Start at `array_ufunc` and `array_function`. NumPy's call goes to our function of the same name,
and stays lazy. If there is none, or it refuses the arguments with a `TypeError` or a
`NotImplementedError`, NumPy's runs on the host: see `fallback`.

pandas and einops have no public protocol for this, so their hooks use private names. If those
change, a hook does nothing, and the library treats our arrays as it does any unknown class.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from tracejit._ops.flat.arguments import require_plain
from tracejit._ops.flat.base import ArrayBase, Shaped, an_instance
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
    from_flat,
    gathered,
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
_EINOPS = "einops._backends"
_PANDAS_MASK_TESTS = ("is_bool_indexer", "check_bool_indexer")
# For each ufunc, the method of `x.at[key]` that does its `at`.
_UPDATES = {
    "add": "add", "subtract": "subtract", "multiply": "multiply", "minimum": "min", "maximum": "max"
}  # fmt: skip


def _ours(name: str, module: str = "numpy") -> Callable[..., Array] | None:
    """Our function of that name, or None."""
    found = vars(import_module(f"tracejit.{module}")).get(name)
    return found if inspect.isfunction(found) else None


def _are_plain(values: Iterable[object]) -> bool:
    """Whether none is of a subclass of NumPy's array, which means more than its values."""
    return all(type(x) is np.ndarray or not isinstance(x, np.ndarray) for x in values)


def _update_at(name: str, x: object, key: object, value: object) -> None:
    """`ufunc.at(x, key, value)`, for the ufunc of that name."""
    dtype = common_type(gathered(f"{name}.at", (x, value))[0])
    if not isinstance(x, Array) or (dtype != x.dtype and dtype.kind + x.dtype.kind != "ff"):
        raise NotImplementedError  # NumPy converts each result, where `at` converts the value.
    x[...] = getattr(x.at[key], _UPDATES[name])(value)


def _lazily(
    name: str, method: str, operands: Sequence[Any], options: dict[str, Any], device: str
) -> Array | None:
    """Traces a ufunc's `method`, or raises `NotImplementedError`. It uses `options` up."""
    (out,), mask = options.pop("out", (None,)), options.pop("where", True)
    function = _ours(name)
    if method == "at" and name in _UPDATES:
        _update_at(name, *operands)
        return None
    if name in _FOLDS.get(method, ()) and np.ndim(operands[0]):
        options = {"axis": 0, "out": out, **options} | ({} if mask is True else {"where": mask})
        if options.get("dtype") is None:
            options.pop("dtype", None)
        has_no_axis = method == "accumulate" and options["axis"] is None
        if has_no_axis or options.get("initial", 0) is None:
            raise NotImplementedError
        return _FOLDS[method][name](*operands, **options)
    if method == "outer" and name != "matmul":
        first, second = (asarray(x, device=device) for x in operands)
        operands = (first[(..., *[None] * second.ndim)], second)
    elif method != "__call__":
        raise NotImplementedError
    if function is None or options.keys() - {"dtype"} or not isinstance(out, Array | None):
        raise NotImplementedError
    result = function(*operands, **options)
    return result if out is None else store(name, out, result, mask)


def array_ufunc(x: Array, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> Any:
    """`ndarray.__array_ufunc__`."""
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


def _is_idle(option: str, value: object) -> bool:
    """Whether an option that we may lack asks for what we do anyway."""
    return option in ("out", "device") and value is None


def array_function(
    x: Array,
    function: Callable[..., object],
    types: Iterable[type],
    arguments: Iterable[object],
    options: Mapping[str, object],
) -> Any:
    """`ndarray.__array_function__`."""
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
    return in_numpy(function, tuple(arguments), options, device)


def unshareable(x: Array) -> str | None:
    """Why DLPack cannot share the memory of `x`, or None if it can."""
    view, is_complex = x._view, x.dtype.kind == "c"
    if min(view.strides, default=0) < 0:  # PyTorch ends the process when it is given that.
        return "has a negative stride"
    if is_complex and any(step % 2 for step in (view.offset, *view.strides)):
        return "has parts that are not aligned in pairs"
    return None


def placement(x: Array, compact: bool) -> Placement:
    """Where the elements of `x` are for DLPack. A `compact` placement is of a row-major copy."""
    node = x._view.base._node
    is_partial = node.op is not g.BUFFER and as_reals(x).size != node.shape[0]
    if compact or is_partial or not x.size:
        return exporting().Placement(copied(x)._view.base, x.shape, x.dtype.kind == "c")
    view = x._view
    return exporting().Placement(view.base, x.shape, x.dtype.kind == "c", view.strides, view.offset)


def from_dlpack(x: object, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """A copy of another library's array, on the same kind of device by default.

    It also takes one that has only a `__cuda_array_interface__`.
    """
    from tracejit._typed.arrays.importing import copy_in, home_of

    if isinstance(x, _OURS):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__") and not hasattr(x, "__cuda_array_interface__"):
        raise AttributeError(f"from_dlpack(): {an_instance(x)} has no __dlpack__. Use asarray().")
    if copy is False:
        raise BufferError(f"from_dlpack(): {an_instance(x)} must be copied. Leave copy=False out.")
    require_plain("from_dlpack", x)
    family = home_of(x) if device is None else family_on("from_dlpack", device)
    flat, shape, is_complex, *_ = copy_in("from_dlpack", x, family)
    return boxed(from_flat(flat, shape, is_complex))


# pandas and einops.


def kind_for_pandas(x: Array) -> str:
    """`x._typ`, by which pandas tells arrays. Without it, a mask would be taken for labels.

    Only pandas' tests for masks get an answer, since its other code would then expect more of `x`.
    """
    frame = sys._getframe()
    for _ in range(5):
        if frame.f_back is None:
            break
        frame = frame.f_back
        if frame.f_code.co_name in _PANDAS_MASK_TESTS:
            return "extension"
    raise AttributeError("An ndarray has no '_typ'.")


def _add_backend(backends: ModuleType) -> None:
    """Gives einops a back end that is its NumPy one, with our module in place of NumPy's."""
    with contextlib.suppress(AttributeError, TypeError):

        class Backend(backends.NumpyBackend):  # type: ignore[name-defined, misc]
            framework_name = "tracejit.numpy"

            def __init__(self, *arguments: object, **options: object) -> None:
                super().__init__(*arguments, **options)
                self.np = sys.modules[self.framework_name]

        vars(backends)["TracejitBackend"] = Backend  # einops finds subclasses, while they live.


class _EinopsFinder:
    """An import hook that adds the back end once einops is imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _EINOPS else None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_add(module: ModuleType) -> None:
                load(module)
                _add_backend(module)

            spec.loader.exec_module = load_and_add
        return spec


def introduce_to_einops() -> None:
    """Adds the back end now or when einops is imported, and does not import einops."""
    if _EINOPS in sys.modules:
        _add_backend(sys.modules[_EINOPS])
    else:
        sys.meta_path.insert(0, _EinopsFinder())
