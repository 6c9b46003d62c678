"""Which packages have their bytecode analysed, and what is assumed of the others.

The standard library, NumPy and tracejit are not analysed. The tables here say which of their
functions are pure, and which use reflection. Any other function is taken to have effects.
"""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import importlib.util
import os
import sys
import sysconfig
from types import BuiltinFunctionType, ModuleType

from tracejit._transforms.reflection import bytecode as u


class Owner(enum.Enum):
    """Whose module a value comes from. Only `USER` and `INSTALLED` code is analysed."""

    USER = enum.auto()
    INSTALLED = enum.auto()  # An installed package that imports tracejit, or is small.
    UNREAD = enum.auto()  # Any other, such as PyTorch. It may do anything with what it is given.
    STANDARD = enum.auto()  # NumPy too, and the pure parts of SciPy.
    OURS = enum.auto()  # tracejit.


_PURE_MODULES = frozenset({
    "abc", "argparse", "array", "base64", "binascii", "bisect", "builtins", "cmath", "collections",
    "colorsys", "contextlib", "copy", "dataclasses", "enum", "fractions", "functools",
    "heapq", "itertools", "json", "math", "numbers", "numpy", "operator", "pprint", "re",
    "reprlib", "statistics", "string", "struct", "textwrap", "types", "typing", "unicodedata",
    "weakref", "zlib",
})  # fmt: skip
_PURE_PARTS = (
    "scipy.constants", "scipy.fft", "scipy.integrate", "scipy.interpolate", "scipy.linalg",
    "scipy.ndimage", "scipy.signal", "scipy.spatial", "scipy.special", "scipy._lib", "configparser",
)  # fmt: skip
_PATH_FUNCTIONS = {"basename", "dirname", "join", "split", "splitext", "normpath"}
_PURE_FUNCTIONS = {"posixpath": _PATH_FUNCTIONS, "ntpath": _PATH_FUNCTIONS, "time": {"sleep"}}
_IMPURE_FUNCTIONS = {
    "builtins": {"open", "input", "id", "eval", "exec", "breakpoint", "__import__"},
    "numpy": {
        "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap", "save",
        "savez", "savez_compressed", "savetxt", "datetime64",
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

DELEGATES = ("start", "submit", "map", "apply_async", "put")  # These hand work to other threads.
ADVANCES = "<next>"
READS = (ADVANCES, "read", "readline", "readlines")  # These advance a file's position.
_MOST_READ_MODULES = 24  # Analysing a package of more would take seconds.

_ANYTHING = (u.ANY_MEMBER, u.ANY_DATA, u.ANY_STORE, u.ANY_GLOBAL)
# By module and function: the pseudo-names for what a call accesses without naming it.
_REFLECTIVE: dict[str, dict[str, tuple[str, ...]]] = {
    "builtins": {
        "getattr": (u.ANY_MEMBER,), "hasattr": (u.ANY_MEMBER,), "dir": (u.ANY_MEMBER,),
        "next": (ADVANCES,),
        "vars": (u.ANY_DATA, u.ANY_STORE), "setattr": (u.ANY_MEMBER, u.ANY_STORE),
        "delattr": (u.ANY_DATA, u.ANY_STORE), "globals": (u.ANY_GLOBAL, u.ANY_STORE),
        "eval": _ANYTHING, "exec": _ANYTHING,
        "str": (u.TEXT,), "repr": (u.TEXT,), "format": (u.TEXT,), "ascii": (u.TEXT,),
    },
    "operator": {"attrgetter": (u.ANY_MEMBER,), "methodcaller": (u.ANY_MEMBER,)},
    "dataclasses": {
        "asdict": (u.ANY_DATA,), "astuple": (u.ANY_DATA,), "replace": (u.ANY_DATA, u.OWN_CLASS),
    },
    "copy": {
        "copy": (u.ANY_DATA,), "deepcopy": (u.ANY_DATA,), "replace": (u.ANY_DATA, u.OWN_CLASS),
    },
    "pickle": {"dumps": (u.ANY_DATA,), "dump": (u.ANY_DATA,)},
    "inspect": {"getmembers": (u.ANY_MEMBER,), "getattr_static": (u.ANY_MEMBER,)},
    "pprint": {"pformat": (u.TEXT,)},
}  # fmt: skip
NOTABLE_BUILTINS = frozenset({*_IMPURE_FUNCTIONS["builtins"], *_REFLECTIVE["builtins"]})
_IMMUTABLE_TYPE = 1 << 8


def is_native(kind: type) -> bool:
    """Whether a class is written in C, and so may have state that is in no attribute."""
    has_own_new = type(vars(kind).get("__new__")) is BuiltinFunctionType
    return kind is not object and (bool(kind.__flags__ & _IMMUTABLE_TYPE) or has_own_new)


def module_of(value: object) -> str:
    """The name of the module that defines a class or a callable."""
    owner = value if isinstance(value, type) else getattr(value, "__objclass__", value)
    for name in (getattr(owner, "__module__", None), type(value).__module__):
        if isinstance(name, str):
            return name
    return "builtins"


def package_of(module: str) -> str:
    """The top-level package. An extension module such as `_operator` counts as `operator`."""
    package = module.partition(".")[0]
    return package if package.startswith("__") else package.removeprefix("_")


@functools.cache
def _folders(*names: str) -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) + os.sep for name in names})


def owner_of(module: str, own_package: str) -> Owner:
    """Classifies a module. `own_package`, the traced function's, always counts as the user's."""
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
    if module.startswith(_PURE_PARTS):
        return Owner.STANDARD
    return Owner.INSTALLED if _is_read(package, len(sys.modules)) else Owner.UNREAD


@functools.lru_cache(256)
def _is_read(package: str, module_count: int) -> bool:
    """Whether an installed package is analysed. `module_count` only invalidates the cache."""
    modules = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] == package]
    found = [x for module in modules for x in getattr(module, "__dict__", {}).copy().values()]
    names = {x.__name__ for x in found if type(x) is ModuleType}
    names |= {str(x.__module__) for x in found if issubclass(type(x), type)}
    return len(modules) <= _MOST_READ_MODULES or "tracejit" in map(package_of, names)


def is_pure_module(module: str) -> bool:
    is_listed = package_of(module) in _PURE_MODULES or module.startswith(_PURE_PARTS)
    return is_listed and not module.startswith("numpy.random")


def is_output(module: str) -> bool:
    """Whether a module only emits messages, as `logging` does."""
    return package_of(module) in _OUTPUT_MODULES


def is_inert(module: str) -> bool:
    """Whether a module has no state that could matter to a trace."""
    return module in ("math", "cmath") or is_output(module)


def is_pure(module: str, name: str) -> bool:
    """Whether a library's function or class is known to depend on its arguments alone."""
    if name in _IMPURE_FUNCTIONS.get(package_of(module), ()):
        return False
    return name in _PURE_FUNCTIONS.get(module, ()) or is_pure_module(module) or is_output(module)


def names_implied_by(module: str, name: str) -> tuple[str, ...]:
    """The pseudo-names of `bytecode` that describe a call of a library's function or class."""
    package = package_of(module)
    is_harmless = name in vars(builtins) if package == "builtins" else is_inert(module)
    return *_REFLECTIVE.get(package, {}).get(name, ()), *(() if is_harmless else (u.ITEM_STORE,))


def import_early(name: str) -> None:
    """Imports a module that a traced function would import, so that its state can be walked.

    Installed packages other than NumPy are skipped, since they may take long to load.
    """
    with contextlib.suppress(Exception):  # The function meets that itself, if it gets there.
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec is not None and (
            "site-packages" not in (spec.origin or "") or spec.name == "numpy"
        ):
            importlib.import_module(name)
