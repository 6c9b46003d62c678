"""The format of pickled arrays.

A pickle names `tracejit._from_pickle` or `tracejit.numpy._from_pickle`, and so those stay for ever.
Besides them it holds only a version, plain values and NumPy's arrays. Any change to those needs a
new version, and a way to read the old ones.

Textures and generators are stored as Python stores any object: by the names of their class and of
their attributes, which therefore stay too.
"""

from __future__ import annotations

import pickle
from importlib import import_module
from types import ModuleType
from typing import Any

from tracejit._ops.flat.base import ArrayBase, Nested
from tracejit._ops.flat.families import TYPE_MODULES, Form
from tracejit._ops.flat.trees import leaves
from tracejit.ir.dtypes import BY_NAME
from tracejit.runtime.cuda import CUDA

VERSION = 1


def check_version(what: str, found: object, newest: int) -> None:
    """Raises unless the version that was `found` in a pickle is from 1 to `newest`."""
    if found not in range(1, newest + 1):
        raise pickle.UnpicklingError(
            f"This {what} was saved in version {found} of the format, and this tracejit reads "
            f"version {newest}. Load it with the tracejit that saved it."
        )


def reduced(array: Any) -> tuple[object, ...]:
    """The `__reduce__` of typed arrays. A class is stored by description, as some have no name."""
    family, cls = array._family, type(array)
    description = (family.module.name, *family.form, array._dtype.name)
    contents = list(array._items) if isinstance(array, Nested) else array.numpy()
    subclass = None if cls is family[array._dtype] else cls
    state = getattr(array, "__dict__", None) or None
    return from_pickle, (VERSION, description, contents, subclass), state


def _on_cpu(module: str) -> ModuleType:
    return import_module(module.replace("cuda", "llvm"))


def from_pickle(version: int, *stored: Any) -> ArrayBase:
    """Rebuilds what `reduced` stored. Without a GPU, an array from one opens on the CPU."""
    check_version("array", version, VERSION)
    (name, kind, dims, dtype), contents, subclass = stored
    import_module(name)
    if TYPE_MODULES[name].device.obstacle():
        name, subclass = _on_cpu(name).__name__, None
    cls = TYPE_MODULES[name][Form(kind, dims)][BY_NAME[dtype]]
    array = object.__new__(subclass or cls)
    cls.__init__(array, contents)
    return array


from_pickle.__module__, from_pickle.__qualname__ = "tracejit", "_from_pickle"


def restore(holder: object, state: object) -> None:
    """The `__setstate__` of a type module's class that holds arrays, such as a texture.

    If the arrays have come from a GPU and opened on the CPU, `holder` gets the CPU's class too.
    """
    parts = state if isinstance(state, tuple) else (state,)  # With slots, there are two.
    attributes = {name: value for part in parts if part for name, value in part.items()}
    cls = next(base for base in type(holder).__mro__ if base.__module__ in TYPE_MODULES)
    devices = {array._family.device for array in leaves(attributes)}
    if TYPE_MODULES[cls.__module__].device is CUDA and CUDA not in devices:
        try:
            object.__setattr__(holder, "__class__", getattr(_on_cpu(cls.__module__), cls.__name__))
        except TypeError:
            raise pickle.UnpicklingError(
                f"This {type(holder).__name__} adds attributes to {cls.__module__}.{cls.__name__},"
                " and there is no GPU here. Load it where there is one, and save its arrays."
            ) from None
    for name, value in attributes.items():
        object.__setattr__(holder, name, value)
