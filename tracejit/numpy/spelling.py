"""Makes a module of ours a drop-in for NumPy's: all of its names, and all of their signatures.

- `accept_numpys_calls` lets our functions take NumPy's parameter names, order and options.
- `mirror` supplies the names that we lack. Types, constants and classes are NumPy's own.

Whatever we cannot do runs in NumPy, through `fallback`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import ModuleType
from typing import Any

import numpy as np

from tracejit.numpy.fallback import in_numpy, without_derivatives

# Our names for those of NumPy's parameters that we have under another name and in another place.
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# Options that make no difference to our arrays.
_IDLE = frozenset({"subok", "like", "overwrite_input", "optimize"})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_MIRRORED_MODULES = ("emath",)
# `from numpy import *` would import these too, which takes long.
_UNLISTED = ("core", "f2py", "test")

Function = Callable[..., object]


def accept_numpys_calls(variables: dict[str, Any], module: ModuleType) -> None:
    """Wraps each function in the `__all__` of our module's `variables` that `module` has too."""
    for name in variables["__all__"]:
        ours = variables[name]
        if inspect.isfunction(ours) and not hasattr(ours, "nin") and hasattr(module, name):
            variables[name] = function = _accepting(ours, getattr(module, name))
            function.__module__, function.__qualname__ = variables["__name__"], name  # For pickle.


def _accepting(ours: Function, theirs: Function) -> Function:
    """`ours`, except that a call which only `theirs` takes is respelled, or run in NumPy."""

    @functools.wraps(ours)
    def function(*arguments: object, **options: object) -> object:
        try:
            return ours(*arguments, **options)
        except NotImplementedError:
            pass
        except TypeError:
            if _fits(ours, arguments, options) or not _fits(theirs, arguments, options):
                raise
        if (call := _respelled(ours, theirs, arguments, options)) is not None:
            try:
                return ours(*call[0], **call[1])
            except NotImplementedError:
                pass
        return in_numpy(theirs, arguments, options)

    return function


@functools.cache
def _signature(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # An old NumPy's built-in function.
        return None


def _fits(function: Function, arguments: Sequence[object], options: Mapping[str, object]) -> bool:
    """Whether the call binds to the function's signature. An unknown signature takes all."""
    try:
        if (signature := _signature(function)) is not None:
            signature.bind(*arguments, **options)
    except TypeError:
        return False
    return True


def _respelled(
    ours: Function, theirs: Function, arguments: Sequence[object], options: Mapping[str, object]
) -> tuple[list[object], dict[str, object]] | None:
    """The arguments of a call of `theirs`, for `ours`. None if it has options that we lack."""
    own, signature = _signature(ours), _signature(theirs)
    if own is None or signature is None or not _fits(theirs, arguments, options):
        return None
    given = signature.bind(*arguments, **options).arguments
    leading = [x for x in own.parameters.values() if x.kind is Parameter.POSITIONAL_ONLY]
    positional, named = [x.default for x in leading], {}
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        value = given.get(name, parameter.default)
        is_default = type(value) is type(parameter.default) and value == parameter.default
        if parameter.kind is Parameter.VAR_KEYWORD:
            named.update(given.get(name, {}))
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            positional += given.get(name, ())
        elif is_default or name in _IDLE:
            continue
        elif place < len(leading) and parameter.kind in _POSITIONAL:
            positional[place] = value
        else:
            named[_RENAMED.get(name, name)] = value
    is_whole = not any(x is Parameter.empty for x in positional)
    return (positional, named) if is_whole and _fits(ours, positional, named) else None


def hosted(function: Function) -> Callable[..., Any]:
    """One of NumPy's functions, as one that takes and gives our arrays."""

    @functools.wraps(function, updated=())
    def call(*arguments: object, **options: object) -> object:
        return in_numpy(function, arguments, options)

    if isinstance(function, np.ufunc):
        vars(call).update({name: hosted(getattr(function, name)) for name in _UFUNC_METHODS})
        vars(call).update(nin=function.nin, nout=function.nout, identity=function.identity)
    return call


class _Subscripted:
    """`r_` or `c_`."""

    def __init__(self, original: Any) -> None:
        self._get = hosted(original.__getitem__)

    def __getitem__(self, key: object) -> object:
        return self._get(key)


class vectorize:
    """NumPy's `vectorize`. It calls the function for each element, on the host."""

    def __init__(self, pyfunc: Function | None = None, *arguments: Any, **options: Any) -> None:
        self._settings, self._call = (arguments, options), None
        if pyfunc is not None:
            inner = np.vectorize(without_derivatives("vectorize", pyfunc), *arguments, **options)
            self.pyfunc, self._call = pyfunc, hosted(inner.__call__)
            functools.update_wrapper(self, pyfunc, updated=())

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._call is None:  # It decorates the function.
            return vectorize(*arguments, *self._settings[0], **self._settings[1])
        return self._call(*arguments, **options)


def _counterpart(name: str, value: Any) -> Any:
    """What stands for NumPy's `value` in our module."""
    if value is np.vectorize:
        return vectorize
    if value is np.r_ or value is np.c_:
        return _Subscripted(value)
    if name in _MIRRORED_MODULES:
        module = ModuleType(f"tracejit.numpy.{name}")
        module.__getattr__ = mirror(module.__name__, value)  # type: ignore[method-assign]
        return module
    return hosted(value) if runs_in_numpy(value) else value


def runs_in_numpy(value: object) -> bool:
    """Whether `value` is a function or a ufunc, and not a class or another object."""
    return inspect.isroutine(value) or isinstance(value, np.ufunc | type(np.sum))


def mirror(name: str, module: ModuleType) -> Callable[[str], Any]:
    """The `__getattr__` for our module of that name, which stands for one of NumPy's."""

    @functools.cache
    def find(attribute: str) -> object:
        if attribute.startswith("_") and attribute != "__version__":
            raise AttributeError(f"{name} has no {attribute!r}.")
        try:
            found = _counterpart(attribute, value := getattr(module, attribute))
        except AttributeError as error:
            raise AttributeError(
                f"{name} has no {attribute!r}, as NumPy has none: {error}"
            ) from None
        if runs_in_numpy(value):
            found.__module__, found.__qualname__ = name, attribute  # For pickle.
        return found

    return find


def missing(module: ModuleType, own: Sequence[str]) -> list[str]:
    """The public names of NumPy's module that are not among ours."""
    names = {*getattr(module, "__all__", ())} - {*own, *_UNLISTED}
    return sorted([name for name in names if not name.startswith("_")])
