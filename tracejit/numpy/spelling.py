"""Lets our functions be called as NumPy's are: with its names, its order and all its options.

NumPy's names that have no function of ours. Start at `mirror`.

A function runs in NumPy, through `fallback`. Types, constants and classes are NumPy's own.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import ModuleType
from typing import Any

import numpy as np

from tracejit.numpy.fallback import in_numpy, without_derivatives

# For each of NumPy's parameters that we have under another name and in another place, ours.
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# What these ask for makes no difference to our arrays.
_IDLE = frozenset({"subok", "like", "overwrite_input", "optimize"})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def accept_numpys_calls(variables: dict[str, Any], module: ModuleType) -> None:
    """Replaces each function in our module's `__all__` that NumPy's module has too."""
    for name in variables["__all__"]:
        ours = variables[name]
        if inspect.isfunction(ours) and not hasattr(ours, "nin") and hasattr(module, name):
            variables[name] = function = _accepting(ours, getattr(module, name))
            function.__module__, function.__qualname__ = variables["__name__"], name  # For pickle.


def _accepting(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def function(*arguments: Any, **options: Any) -> Any:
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
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # An old NumPy's built-in function.
        return None


def _fits(function: Callable[..., Any], arguments: Any, options: Any) -> bool:
    try:
        if (signature := _signature(function)) is not None:
            signature.bind(*arguments, **options)
    except TypeError:
        return False
    return True


def _respelled(ours: Any, theirs: Any, arguments: Any, options: Any) -> tuple[Any, Any] | None:
    """A call of NumPy's function as one of ours, if we have all that it asks for."""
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


_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_MIRRORED_MODULES = ("emath",)
# `from numpy import *` would import these too, which takes long.
_UNLISTED = ("core", "f2py", "test")


def hosted(function: Callable[..., Any]) -> Any:
    """One of NumPy's functions, as one that takes and gives our arrays."""

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        return in_numpy(function, arguments, options)

    if isinstance(function, np.ufunc):
        vars(call).update({name: hosted(getattr(function, name)) for name in _UFUNC_METHODS})
        vars(call).update(nin=function.nin, nout=function.nout, identity=function.identity)
    return call


class _Subscripted:
    """`r_` or `c_`."""

    def __init__(self, original: Any) -> None:
        self._get = hosted(original.__getitem__)

    def __getitem__(self, key: Any) -> Any:
        return self._get(key)


class vectorize:
    """NumPy's `vectorize`. It calls the function for each element, on the host."""

    def __init__(self, pyfunc: Any = None, *arguments: Any, **options: Any) -> None:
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
    if value is np.vectorize:
        return vectorize
    if value is np.r_ or value is np.c_:
        return _Subscripted(value)
    if name in _MIRRORED_MODULES:
        module = ModuleType(f"tracejit.numpy.{name}")
        module.__getattr__ = mirror(module.__name__, value)  # type: ignore[method-assign]
        return module
    return hosted(value) if runs_in_numpy(value) else value


def runs_in_numpy(value: Any) -> bool:
    """Whether it is one of NumPy's functions, and no class or other object."""
    return inspect.isroutine(value) or isinstance(value, np.ufunc | type(np.sum))


def mirror(name: str, module: ModuleType) -> Callable[[str], Any]:
    """The `__getattr__` for our module of that name, which stands for one of NumPy's."""

    @functools.cache
    def find(attribute: str) -> Any:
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
