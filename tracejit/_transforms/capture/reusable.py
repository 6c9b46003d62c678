"""Whether a call's Python state lets one tracing stand for others, without anyone noticing."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tracejit._transforms.reflection import facets, libraries
from tracejit._transforms.reflection.facets import Facet
from tracejit._transforms.reflection.reach import PREPARED, Reach
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit.ir.graph import Node

_MOST_VALUES = 20_000
_MOST_BYTES = 2**16  # Of a NumPy array.
# What a frozen function may do while it is recorded, and then never again.
_SIDE_EFFECTS = frozenset({
    "FreezingScope", "VarState", "enqueue", "expand_threshold", "flush_kernel_cache",
    "flush_malloc_cache", "flush_thread", "graphviz", "graphviz_ad", "kernel_history",
    "kernel_history_clear", "kernel_source", "label", "log_level", "logging", "make_opaque",
    "pprint", "print", "profile_enable", "profile_mark", "profile_range", "schedule", "set_backend",
    "set_expand_threshold", "set_flag", "set_label", "set_log_level", "set_thread_count", "seterr",
    "sleep", "sync_thread", "thread_count", "warn", "warnings", "whos", "whos_ad",
})  # fmt: skip


class TooLarge(Exception):
    """Making a key would take longer than tracing does."""


class BoundedSnapshot(Snapshot):
    """It gives up on much state, and leaves optimisers as they are."""

    def _read(self, holder: Any, facet: Facet, position: int, is_fixed: bool) -> None:
        if facet is facets.KEYED_BUFFER and np.asarray(holder).nbytes > _MOST_BYTES:
            raise TooLarge
        if facet is not PREPARED:
            super()._read(holder, facet, position, is_fixed)
        if len(self.found) > _MOST_VALUES:
            raise TooLarge


def is_reusable(snapshot: Snapshot) -> bool:
    if snapshot.obstacles or not _SIDE_EFFECTS.isdisjoint(_names(snapshot)):
        return False
    if any(x.facet is facets.CACHE for x in snapshot.readings):  # Filling one cannot be undone.
        return False
    kinds = {id(kind): kind for kind in map(type, snapshot.found)}
    kinds |= {id(x): x for x in snapshot.found if issubclass(type(x), type)}
    for value in snapshot.found:
        if type(value) is Node or value is sys.stdout or value is sys.stderr:
            return False
        if type(value) is FunctionType and libraries.is_output(libraries.module_of(value)):
            return False
        if type(value) is ModuleType and sys.modules.get(value.__name__) is not value:
            return False
    bases = [base for kind in kinds.values() for base in kind.__mro__]
    return not any(libraries.is_output(libraries.module_of(x)) or _holds_data(x) for x in bases)


def _names(snapshot: Snapshot) -> Iterator[str]:
    """Those that the code uses, and the true ones of what it reaches."""
    yield from snapshot.reach.usage.names
    for namespace in snapshot.reach.namespaces.values():
        yield from namespace.chains
    for value in snapshot.found:
        if type(value) in (FunctionType, BuiltinFunctionType, ModuleType):
            yield value.__name__


def _holds_data(kind: type) -> bool:
    """A key keeps its classes alive. That must cost no memory that would otherwise be freed."""
    module = sys.modules.get(libraries.module_of(kind))
    if libraries.is_native(kind) or getattr(module, kind.__name__, None) is kind:
        return False
    if libraries.package_of(libraries.module_of(kind)) == "tracejit":
        return False
    held = Snapshot(Reach(None, is_keyed=False), list(vars(kind).values()))
    functions = [x for x in held.found if type(x) is FunctionType]
    is_lasting = all(x.__module__ in sys.modules or x.__module__ is None for x in functions)
    return not is_lasting or bool(held.arrays) or np.ndarray in map(type, held.found)
