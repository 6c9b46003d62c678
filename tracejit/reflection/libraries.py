"""Whose code a value belongs to, and what is known of the code that is not read.

The standard library, NumPy and tracejit are not read. The tables here say which of their functions
give the same result for the same arguments. Whatever they do not list is taken to have effects.
"""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from types import BuiltinFunctionType, ModuleType
from typing import Any

from tracejit.reflection import bytecode as b


class Owner(enum.Enum):
    USER = enum.auto()
    INSTALLED = enum.auto()  # A package that imports tracejit.
    UNAWARE = enum.auto()  # One that does not, and so has no arrays but those that it is given.
    STANDARD = enum.auto()  # NumPy too.
    OURS = enum.auto()


_PURE_MODULES = frozenset({
    "abc", "argparse", "array", "base64", "binascii", "bisect", "builtins", "cmath", "collections",
    "colorsys", "contextlib", "copy", "dataclasses", "decimal", "enum", "fractions", "functools",
    "heapq", "itertools", "json", "math", "numbers", "numpy", "operator", "pprint", "re",
    "reprlib", "statistics", "string", "struct", "textwrap", "types", "typing", "unicodedata",
    "weakref", "zlib",
})  # fmt: skip
_IMPURE_FUNCTIONS = {
    "builtins": {"open", "input", "id", "hash", "eval", "exec", "breakpoint", "__import__"},
    "numpy": {
        "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "save",
        "savez", "savez_compressed", "savetxt",
    },
}  # fmt: skip
# Their objects only carry messages out, as `print` does.
_OUTPUT_MODULES = frozenset({"logging", "warnings"})
# Their objects never change, but some of the methods look outside.
VALUE_MODULES = frozenset({"pathlib", "datetime", "decimal", "uuid", "re", "zoneinfo"})
OUTWARD_METHODS = frozenset({
    "now", "today", "utcnow", "open", "read_text", "read_bytes", "write_text", "write_bytes",
    "stat", "lstat", "exists", "is_file", "is_dir", "glob", "rglob", "iterdir", "walk", "resolve",
    "touch", "mkdir", "rmdir", "unlink", "rename", "cwd", "home", "expanduser", "absolute",
    "readlink",
})  # fmt: skip
# These use the state of a generator of random numbers, and may leave it as it was.
PEEKS = frozenset({"state", "getstate", "get_state", "spawn", "jumped", "seed", "setstate"})

_ANYTHING = (b.ANY_MEMBER, b.ANY_DATA, b.ANY_STORE, b.ANY_GLOBAL)
# What functions get at that no code names, by their module and their name.
_REFLECTIVE: dict[str, dict[str, tuple[str, ...]]] = {
    "builtins": {
        "getattr": (b.ANY_MEMBER,), "hasattr": (b.ANY_DATA,), "dir": (b.ANY_DATA,),
        "vars": (b.ANY_DATA, b.ANY_STORE), "setattr": (b.ANY_MEMBER, b.ANY_STORE),
        "delattr": (b.ANY_DATA, b.ANY_STORE), "globals": (b.ANY_GLOBAL, b.ANY_STORE),
        "eval": _ANYTHING, "exec": _ANYTHING,
        "str": (b.TEXT,), "repr": (b.TEXT,), "format": (b.TEXT,), "ascii": (b.TEXT,),
    },
    "operator": {"attrgetter": (b.ANY_MEMBER,), "methodcaller": (b.ANY_MEMBER,)},
    "dataclasses": {
        "asdict": (b.ANY_DATA,), "astuple": (b.ANY_DATA,), "replace": (b.ANY_DATA, b.OWN_CLASS),
    },
    "copy": {
        "copy": (b.ANY_DATA,), "deepcopy": (b.ANY_DATA,), "replace": (b.ANY_DATA, b.OWN_CLASS),
    },
    "pickle": {"dumps": (b.ANY_DATA,), "dump": (b.ANY_DATA,)},
    "inspect": {"getmembers": (b.ANY_MEMBER,), "getattr_static": (b.ANY_MEMBER,)},
    "pprint": {"pformat": (b.TEXT,)},
}  # fmt: skip
NOTABLE_BUILTINS = frozenset({*_IMPURE_FUNCTIONS["builtins"], *_REFLECTIVE["builtins"]})
_IMMUTABLE_TYPE = 1 << 8


def is_native(kind: type) -> bool:
    """Whether a class is written in C, and so may have state that is in no attribute."""
    has_own_new = type(vars(kind).get("__new__")) is BuiltinFunctionType
    return kind is not object and (bool(kind.__flags__ & _IMMUTABLE_TYPE) or has_own_new)


def module_of(value: Any) -> str:
    """That of a class, or of something that is called."""
    owner = value if isinstance(value, type) else getattr(value, "__objclass__", value)
    for name in (getattr(owner, "__module__", None), type(value).__module__):
        if isinstance(name, str):
            return name
    return "builtins"


def package_of(module: str) -> str:
    """A module of C code counts as the one that it serves, as `_operator` does as `operator`."""
    package = module.partition(".")[0]
    return package if package.startswith("__") else package.removeprefix("_")


@functools.cache
def _folders(*names: str) -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) + os.sep for name in names})


def owner_of(module: str, own_package: str) -> Owner:
    """The package that the traced function is from is the user's, even if it is installed."""
    package = module.partition(".")[0]
    if package in ("tracejit", "numpy"):
        return Owner.OURS if package == "tracejit" else Owner.STANDARD
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return Owner.STANDARD if package in sys.stdlib_module_names else Owner.USER
    is_installed = file.startswith(_folders("purelib", "platlib")) or "site-packages" in file
    if package in sys.stdlib_module_names and file.startswith(_folders("stdlib", "platstdlib")):
        return Owner.STANDARD
    if not is_installed or package == own_package:
        return Owner.USER
    return Owner.INSTALLED if _imports_us(package, len(sys.modules)) else Owner.UNAWARE


@functools.lru_cache(256)
def _imports_us(package: str, module_count: int) -> bool:
    modules = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] == package]
    found = [x for module in modules for x in getattr(module, "__dict__", {}).copy().values()]
    names = {x.__name__ for x in found if type(x) is ModuleType}
    names |= {str(x.__module__) for x in found if issubclass(type(x), type)}
    return any(name.partition(".")[0] == "tracejit" for name in names)


def is_pure_module(module: str) -> bool:
    return package_of(module) in _PURE_MODULES and not module.startswith("numpy.random")


def is_output(module: str) -> bool:
    return package_of(module) in _OUTPUT_MODULES


def is_inert(module: str) -> bool:
    """Whether nothing in a module needs to be looked at."""
    return module in ("math", "cmath") or is_output(module)


def is_pure(module: str, name: str) -> bool:
    """For a function or a class that is not read."""
    if name in _IMPURE_FUNCTIONS.get(package_of(module), ()):
        return False
    return is_pure_module(module) or is_output(module)


def names_implied_by(module: str, name: str) -> tuple[str, ...]:
    return _REFLECTIVE.get(package_of(module), {}).get(name, ())
