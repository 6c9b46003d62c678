"""Which back end `tracejit.auto` stands for."""

from __future__ import annotations

from importlib import import_module

# Looking for a GPU would add this to `vars(tracejit)`, perhaps while a program walks through that.
import tracejit.codegen_ptx  # noqa: F401
from tracejit._ops.flat.arguments import shown
from tracejit.runtime.settings import JitBackend
from tracejit.runtime.targets import DEVICES

_chosen: str | None = None


def set_backend(backend: JitBackend | str, /) -> None:
    """Makes `tracejit.auto` give the types of "cuda" or "llvm" from now on."""
    global _chosen
    name = backend.name.lower() if isinstance(backend, JitBackend) else backend
    if not isinstance(name, str) or name not in DEVICES:
        known = " or ".join(map(repr, DEVICES))
        raise ValueError(f"set_backend(): there is no back end {shown(backend)}. Use {known}.")
    if obstacle := DEVICES[name].obstacle():
        raise RuntimeError(f"set_backend(): {obstacle}")
    _chosen = name


def look_up(module: str, public: list[str], name: str) -> object:
    """The attribute `name` of `tracejit.auto` or its `ad`. The first call decides the back end."""
    global _chosen
    if name not in public:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if _chosen is None:
        _chosen = next(key for key, device in DEVICES.items() if not device.obstacle())
    return getattr(import_module(module.replace(".auto", f".{_chosen}")), name)
