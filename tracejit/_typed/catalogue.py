"""The one description of what a type module holds. Each class is made when it is first named.

`tools/write_stubs.py` turns the same description into the stubs that editors read.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType

from tracejit._ops.flat.families import FLAT, Dynamic, Form, TypeModule
from tracejit._ops.flat.traits import python_type
from tracejit._typed.nested.classes import class_name, make_class
from tracejit.ir.dtypes import BOOLS, DTYPES, FLOAT32, FLOAT64, FLOATS, DType
from tracejit.runtime.device import Device

_ALIASES = {"Int32": "Int", "UInt32": "UInt", "Float32": "Float"}

# A kind, the components of its forms, and their element types.
_ARRAYS: list[tuple[str, list[tuple[int, ...]], tuple[DType, ...]]] = [
    ("Flat", [()], DTYPES),
    ("Array", [(0,), (1,), (2,), (3,), (4,), (Dynamic,)], DTYPES),
    ("Array", [(2, 2), (3, 3), (4, 4), (3, 4), (4, 1), (4, 3)], BOOLS + FLOATS),
    ("Array", [(3, 3, 4), (4, 4, 1), (4, 4, 3), (4, 4, 4)], BOOLS + FLOATS),
    ("Matrix", [(2, 2), (3, 3), (4, 4), (3, 3, 4), (4, 4, 1), (4, 4, 3), (4, 4, 4)], FLOATS),
    ("Complex", [(2,)], (FLOAT32, FLOAT64)),
    ("Quaternion", [(4,)], FLOATS),
    ("Tensor", [()], DTYPES),
]
_TEXTURES = [f"Texture{rank}{kind}" for rank in (1, 2, 3) for kind in ("f16", "f", "f64", "f8u")]

# The other classes, each made on first use by `factory(type_module, name)`. A row is the names, the
# module to import, its factory, and its class that editors are to take them for.
OTHERS: list[tuple[list[str], str, str, str]] = [
    (["PCG32"], "tracejit.random.pcg", "pcg32_type", "PCG32"),
    (["Philox4x32"], "tracejit.random.philox", "philox_type", "Philox4x32"),
    (_TEXTURES, "tracejit.textures.texture", "texture_type", "Texture"),
    (["Event"], "tracejit._typed.arrays.events", "event_type", "Event"),
]


_LISTED = {
    class_name(Form(kind, dims), dtype): (Form(kind, dims), dtype)
    for kind, forms, dtypes in _ARRAYS
    for dims in forms
    for dtype in dtypes
}
_LISTED |= {alias: _LISTED[original] for alias, original in _ALIASES.items()}


def populate(name: str, device: Device, *extras: str) -> None:
    """Gives the type module of that name its classes. `extras` are its other public names."""
    families, module = TypeModule(name, device, make_class), sys.modules[name]
    factories = {one: row[1:3] for row in OTHERS for one in row[0]}
    if not families.is_traced:
        del factories["Event"]  # It launches nothing.
    members = vars(module)
    members["__all__"] = sorted([*_LISTED, *factories, *extras])

    def made(wanted: str) -> type:
        if wanted in factories:
            home, factory = factories[wanted]
            return getattr(import_module(home), factory)(module, wanted)
        if wanted not in _LISTED:
            raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
        form, dtype = _LISTED[wanted]
        is_number = form == FLAT and not families.is_traced
        return python_type(dtype) if is_number else families[form][dtype]

    class LazyModule(ModuleType):
        """Making every class at once would double the time that `import tracejit` takes."""

        def __getattr__(self, wanted: str) -> type:
            return members.setdefault(wanted, made(wanted))

        def __dir__(self) -> list[str]:
            return members["__all__"]

        def __reduce__(self) -> tuple[object, ...]:
            """Picklers that send a function's globals only know plain modules."""
            return import_module, (name,)

        @property
        def __dict__(self) -> dict[str, object]:  # type: ignore[override]
            """Programs look for array types in `vars(module)`, so that makes the rest."""
            members.update({one: made(one) for one in _LISTED if one not in members})
            return members

    module.__class__ = LazyModule
