"""Decides how a `Snapshot` reads each type, from the usage of all the code that it has met.

Of the user's objects, only the attributes that some of that code names are read. So a scene's other
parts cost nothing, and a counter that the code never looks at may change freely. Start at
`WalkPolicy`, whose `layout` gives the accessors of a type.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import logging
import operator
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped
from tracejit._ops.flat.convert import host_view
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.trees import field_names
from tracejit._transforms.reflection import accessors as f
from tracejit._transforms.reflection import bytecode as u
from tracejit._transforms.reflection import libraries
from tracejit._transforms.reflection.accessors import Accessor, State
from tracejit._transforms.reflection.bytecode import usage_of
from tracejit._transforms.reflection.libraries import Owner, module_of
from tracejit.runtime.interrupts import WeakTable


class Role(enum.Enum):
    """The special handling that a `Snapshot` gives a value, besides reading its accessors."""

    ARRAY = enum.auto()
    FUNCTION = enum.auto()
    MODULE = enum.auto()
    CLASS = enum.auto()
    CALLABLE = enum.auto()  # Of C code.
    CONTAINER = enum.auto()  # It may be read in part.
    STRUCT = enum.auto()  # Its fields may be read without being named.
    VALUE = enum.auto()  # It never changes, but may have methods that look outside.
    GENERATOR = enum.auto()  # Of random numbers. Its state only matters if it is drawn from.
    OPAQUE = enum.auto()  # Its state cannot all be read.


class Layout(NamedTuple):
    """How the instances of one type are walked."""

    accessors: tuple[Accessor, ...]
    role: Role | None = None
    has_methods: bool = False  # Its class has code to be analysed.


class Identity:
    """Wraps an object so that a cache key compares it by identity."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", type(self.value).__name__)


def has_free_rows(shape: Sequence[int]) -> bool:
    """Whether a tensor's first extent may change from call to call of a frozen function."""
    return bool(shape) and shape[0] > 1 and 0 not in shape


class _Shaped(f.Attributes):
    """A tensor or an array of `tracejit.numpy`: its layout, and the flat array that stores it."""

    has_names = False

    def read(self, holder: Any) -> State:
        if issubclass(type(holder), ArrayBase):
            shape = holder.shape
            return ((None, *shape[1:]) if has_free_rows(shape) else shape), (holder._stored(),)
        view, source = holder._view, holder._origin and holder._origin.source
        layout = (view.shape, view.strides, view.offset, view.base.shape, holder.dtype)
        return (*layout, holder._is_scalar, holder._is_locked), (view.base, source)

    def save(self, holder: object, state: State) -> State:
        return super().read(holder)


class _Components(f.Items):
    """The components of a nested array."""

    def store(self, holder: Nested) -> object:
        return holder._items

    def read(self, holder: Nested) -> State:
        return len(holder._items), holder._items[:]

    def write(self, holder: Nested, entries: f.Entries) -> None:
        holder._items = [value for _, value in entries]


class _HostArray(f.Saved):
    """A flat array of `tracejit.scalar`. Its values enter the key."""

    def read(self, holder: FlatBase) -> State:
        return host_view(holder).tobytes(), ()

    def save(self, holder: FlatBase, state: State) -> State:
        return holder._node, ()

    def restore(self, holder: FlatBase, saved: State) -> None:
        holder._node = saved[0]


def _referent(proxy: Any) -> State:
    """Reads the object behind a weak proxy."""
    try:
        return None, (proxy.__getattribute__.__self__,)
    except (ReferenceError, AttributeError):
        return None, ()


def _native_callable(function: object) -> State:
    """Reads a callable of C code. A ufunc from `numpy.frompyfunc` holds a user's function."""
    held = f.referents(function) if type(function) is np.ufunc else ()
    return Identity(function), [x for x in held if type(x) is types.FunctionType]


def _by_repr(base: type[object]) -> Accessor:
    return Accessor(lambda x: (base.__repr__(x), ()))  # Unlike `==`, this tells -0.0 from 0.0.


def _builtin(function: types.BuiltinFunctionType) -> State:
    """Reads a built-in function, or a built-in method with the object that it is bound to."""
    owner = function.__self__
    if owner is None or isinstance(owner, types.ModuleType):
        return function, ()
    return function.__name__, (owner,)


IDENTITY = Accessor(lambda x: (Identity(x), ()))
PREPARED = Accessor(lambda x: (x._prepare_for_freezing(), ()))
_ITSELF = Accessor(lambda x: (x, ()))
_REFERENTS = Accessor(lambda x: (None, f.referents(x)))
_NATIVE_CALLABLE = Accessor(_native_callable)
_LEVEL = Accessor(lambda x: ((x.getEffectiveLevel(), x.disabled, x.manager.disable), ()))
_SURVEYED = Accessor(lambda x: (None, x._snapshot_children()))
_SHAPED = _Shaped({"_array", "_shape", "_strided", "dtype"})
_BOUND = Accessor(lambda x: (x.__name__, (x.__self__,)))
_BOUND_OR_FREE = Accessor(_builtin)
# Classes whose whole state is the objects that they refer to.
_TRANSPARENT: tuple[type, ...] = (
    types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), property, super,
    staticmethod, classmethod, operator.itemgetter, operator.attrgetter, operator.methodcaller,
)  # fmt: skip
# The classes of C code whose state can be read.
_NATIVE: list[tuple[type | tuple[type, ...], Accessor]] = [
    (enum.Enum, IDENTITY),
    (np.generic, Accessor(lambda x: ((x.dtype, x.tobytes()), ()))),
    *[(base, _by_repr(base)) for base in (int, float, complex, str, bytes)],
    (np.dtype, _ITSELF),
    (tuple, Accessor(lambda x: (tuple.__len__(x), tuple.__getitem__(x, slice(None))))),
    (frozenset, Accessor(lambda x: (len(x), list(x)))),
    (slice, Accessor(lambda x: (None, (x.start, x.stop, x.step)))),
    (list, f.SEQUENCE),
    (deque, f.SEQUENCE),
    (dict, f.MAPPING),
    (set, f.SET),
    (types.CellType, f.CELL),
    (types.MethodType, Accessor(lambda x: (None, (x.__self__, x.__func__)))),
    (types.MethodWrapperType, _BOUND),
    (functools.partial, Accessor(lambda x: (None, (x.func, x.args, x.keywords)))),
    (functools._lru_cache_wrapper, f.CACHE),
    (weakref.ref, Accessor(lambda x: (None, (weakref.ref.__call__(x),)))),
    (weakref.ProxyTypes, Accessor(_referent)),
    (_TRANSPARENT, _REFERENTS),
]
# Bases that keep no state in an instance but what its own class names.
_STATELESS_MODULES = ("builtins", "abc", "typing", "collections.abc", "enum", "_thread")
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace")
_LOCKS = ("_thread.lock", "_thread.RLock")
_INTERNALS = ("tracejit.ir.", "tracejit.runtime.", Family.__module__)
_TEXT_METHODS = ("__repr__", "__str__", "__format__")
_NEVER_CALLED = ("__del__", "__init_subclass__", "__set_name__", "__annotate_func__")


def full_name(kind: type) -> str:
    return f"{module_of(kind)}.{kind.__name__}"


def is_shared(kind: type) -> bool:
    """Whether instances are tracejit's internals, such as devices, which no traced code changes."""
    return module_of(kind).startswith(_INTERNALS)


def signature(function: Any) -> Hashable:
    """A key that is equal for callables that are likely to run the same code."""
    kind = type(function)
    if kind is types.FunctionType:
        return id(function.__code__)
    if kind is types.MethodType:
        return signature(function.__func__), id(type(function.__self__))
    if kind is functools.partial:
        return tuple(map(signature, (function.func, *function.args)))
    return id(kind)


class SealedError(Exception):
    """A sealed `WalkPolicy` has met new code. The walk starts again with an unsealed copy."""


class WalkPolicy:
    """What a function can access: the merged `Usage` of all the code that a walk has met.

    A reach grows during one walk. It is then sealed, and later walks in any thread may share it. If
    `is_keyed`, walks build a cache key, which is equal only for states that would be traced alike.
    Otherwise they only have to find whatever the code may change.
    """

    def __init__(self, function: object, is_keyed: bool) -> None:
        """`function` is about to be traced. With None, walks read only data, and no code."""
        module = getattr(function, "__module__", None) or ""
        self.is_keyed, self._package = is_keyed, None if function is None else module.split(".")[0]
        self.version = 0  # Rises whenever a value could be read differently from before.
        self.is_sealed = False
        self.usage = u.Usage()  # Of all the code.
        self.codes = WeakTable[types.CodeType, None]()
        self.learnt = 0  # How many code objects were ever added, including any since freed.
        self.namespaces: dict[int, Namespace] = {}
        self.layouts = WeakTable[type, Layout]()
        self._owners: dict[str, Owner] = {}
        self.members = f.Members(self._is_member)
        self.constructors = f.Members(lambda name, _: name in u.CONSTRUCTORS)
        self.variables = f.Members(self._is_variable, is_item=True)
        self.named_variables = f.Members(lambda name, _: name in self.usage.names, is_item=True)
        self._named = f.Attributes(self.usage.names)

    def unsealed(self) -> WalkPolicy:
        """A copy that may grow."""
        twin = WalkPolicy(None, self.is_keyed)
        twin._package, twin._owners, twin.learnt = self._package, dict(self._owners), self.learnt
        twin.usage.include(self.usage)
        for code, _ in self.codes.pairs():
            twin.codes.put(code, None)
        twin.namespaces = {key: x.copy() for key, x in self.namespaces.items()}
        return twin

    def _grow(self) -> None:
        if self.is_sealed:
            raise SealedError
        self.version += 1

    def owner(self, module: str) -> Owner:
        if module not in self._owners:
            self._owners[module] = libraries.owner_of(module, self._package or "")
        return self._owners[module]

    def is_read(self, module: str) -> bool:
        """Whether the bytecode of a module's functions is analysed."""
        owner = self.owner(module) if self._package is not None else None
        return owner in (Owner.USER, Owner.INSTALLED)

    def learn(self, code: types.CodeType) -> u.Usage:
        """Adds the usage of `code`, and returns that usage."""
        usage = usage_of(code)
        if id(code) not in self.codes:
            self._grow()
            self.usage.include(usage)
            self.codes.put(code, None)
            self.learnt += 1
        return usage

    def imply(self, *names: str) -> None:
        """Counts these attribute names or pseudo-names as used, though no bytecode has them."""
        if not self.usage.names.issuperset(names):
            self._grow()
            self.usage.names.update(names)

    def namespace(self, variables: dict[str, object], chains: u.Chains) -> Namespace:
        """The accessor for a module's globals, extended to cover `chains`."""
        found = self.namespaces.get(id(variables))
        if found is None:
            self._grow()
            found = self.namespaces[id(variables)] = Namespace()
        if not u.includes(found.chains, chains):
            self._grow()
            found.add(chains)
        return found

    def _is_variable(self, name: str, value: object) -> bool:
        """Whether a global of a module that is passed around as a value must be read."""
        names = self.usage.names
        is_any = self.usage.is_reflective and not name.startswith("__")
        return is_any or name in names or name == "__getattr__"

    def _is_member(self, name: str, value: object) -> bool:
        """Whether a class's member must be read. Special methods are used without being named."""
        names = self.usage.names
        if not name.startswith("__"):
            return name in names or u.ANY_MEMBER in names
        if name in u.CONSTRUCTORS or name in _NEVER_CALLED:
            return False
        if type(value) is not types.FunctionType:
            return name in names or name == "__call__"
        # What `dataclass` writes only reads the fields.
        is_generated = value.__code__.co_filename == "<string>" and "__create_fn__" in (
            value.__code__.co_qualname
        )
        return not is_generated and (name not in _TEXT_METHODS or u.TEXT in names)

    def layout(self, kind: type) -> Layout:
        """How to walk the instances of a type."""
        return self.layouts.find(kind) or self.layouts.put(kind, self._layout(kind))

    def _layout(self, kind: Any) -> Layout:
        if issubclass(kind, FlatBase):
            return Layout((), Role.ARRAY) if kind._family.is_traced else Layout((_HostArray(),))
        if issubclass(kind, Nested | Shaped):
            parts = _Components() if issubclass(kind, Nested) else _SHAPED
            return Layout((parts,), None, self.is_read(module_of(kind)))
        if kind is types.FunctionType:
            return Layout((Accessor(self._function), f.EVERY_ATTRIBUTE), Role.FUNCTION)
        if issubclass(kind, types.ModuleType | type):
            return Layout((IDENTITY,), Role.CLASS if issubclass(kind, type) else Role.MODULE)
        if kind is types.BuiltinFunctionType:
            return Layout((_BOUND_OR_FREE,), Role.CALLABLE)
        if hasattr(kind, "_follows_masks") and not self.is_keyed:
            return Layout(())
        if hasattr(kind, "_snapshot_children"):
            return Layout((_SURVEYED,))
        if issubclass(kind, logging.Logger):
            return Layout((IDENTITY, _LEVEL))
        is_output = any(libraries.is_output(module_of(base)) for base in kind.__mro__)
        if is_output or is_shared(kind) or kind is object or full_name(kind) in _LOCKS:
            return Layout((IDENTITY,))
        if libraries.package_of(module_of(kind)) in libraries.VALUE_MODULES and kind.__hash__:
            return Layout((Accessor(lambda x: ((x, repr(x)), ())),), Role.VALUE)
        own, role = self._native(kind)
        accessors = [own] if own else []
        if self.is_keyed and hasattr(kind, "_prepare_for_freezing"):
            accessors.append(PREPARED)
        if role is None and kind in (list, tuple, dict, np.ndarray):
            role = Role.CONTAINER
        if own not in (IDENTITY, _NATIVE_CALLABLE) or issubclass(kind, enum.Enum):
            accessors += self._attributes(kind)
        if role is None and field_names(kind) is not None and not self.is_keyed:
            role = Role.STRUCT
        owners = [(x, self.owner(module_of(x))) for x in kind.__mro__]
        if any(owner is Owner.UNREAD for _, owner in owners) and role is not Role.GENERATOR:
            role = Role.OPAQUE
            self.imply(*() if self.is_keyed else (u.ANY_DATA, u.ANY_STORE))
        elif role is None and own is None:
            bases = [x for x, owner in owners if owner is Owner.STANDARD and not _is_local(x)]
            role = (
                None if all(libraries.is_pure_module(module_of(x)) for x in bases) else Role.OPAQUE
            )
        if role is Role.OPAQUE and self.is_keyed:  # A recording that uses it is not kept.
            return Layout((), role)
        return Layout(tuple(accessors), role, any(self.is_read(module_of(x)) for x in kind.__mro__))

    def _native(self, kind: type) -> tuple[Accessor | None, Role | None]:
        """The accessor and the role for the state that a type keeps in C, if any."""
        if issubclass(kind, operator.attrgetter | operator.methodcaller):
            self.imply(u.ANY_MEMBER)
        elif kind is classmethod:
            self.imply(u.OWN_CLASS)
        if issubclass(kind, f.BUFFERS):
            return (f.KEYED_BUFFER if self.is_keyed else f.BUFFER), None
        if (accessor := f.generator_accessor(kind)) is not None:
            return accessor, Role.GENERATOR
        for base, accessor in _NATIVE:
            if issubclass(kind, base):
                return accessor, None
        natives = [
            x for x in kind.__mro__ if libraries.is_native(x) and full_name(x) not in _NAMESPACES
        ]
        natives = [x for x in natives if not _is_local(x) and module_of(x) != "typing"]
        if not natives:
            return None, None
        module = module_of(natives[0])
        if libraries.package_of(module) == "io":
            return f.Saved(self._position_in_file), Role.OPAQUE
        if issubclass(kind, Iterator):
            return f.ITERATOR, Role.OPAQUE
        if kind is contextvars.ContextVar:
            return f.Saved(lambda x: (None, (x.get(None),))), Role.OPAQUE
        if "__call__" in vars(natives[0]) and kind is natives[0]:
            return _NATIVE_CALLABLE, Role.CALLABLE
        if libraries.is_pure_module(module):
            return IDENTITY, None
        return f.Saved(_REFERENTS.read), Role.OPAQUE

    def _position_in_file(self, file: IO[bytes] | IO[str]) -> State:
        """Reads a file's position, but only if some code reads files: writing is like `print`."""
        try:
            is_read = not self.usage.names.isdisjoint(libraries.READS) and file.readable()
            return file.tell() if is_read else None, ()
        except (OSError, ValueError) as error:  # A text file does not tell while it is iterated.
            return object() if type(error) is OSError else None, ()

    def _attributes(self, kind: type) -> list[Accessor]:
        """The accessor for instance attributes: those named, or all if a library may use them."""
        if not f.has_attributes(kind) or kind in (functools._lru_cache_wrapper, *_TRANSPARENT):
            return []
        unread = [x for x in kind.__mro__ if not self.is_read(module_of(x))]
        if self._package is None:
            return [f.EVERY_ATTRIBUTE]
        if any(full_name(x) in _NAMESPACES for x in unread):  # These compare and print them all.
            return [f.Attributes(self.usage.names, (u.TEXT, u.EQUALITY))]
        is_whole = any(module_of(x) not in _STATELESS_MODULES for x in unread)
        if is_whole or (self.is_keyed and field_names(kind) is not None):
            return [f.EVERY_ATTRIBUTE]
        return [self._named]

    def _function(self, function: types.FunctionType) -> State:
        """Reads a function's cells and defaults. A library's wrapper may hold a user's function."""
        code, variables, cells = function.__code__, function.__globals__, function.__closure__ or ()
        token = (code, id(variables))
        if not self.is_read(variables.get("__name__") or ""):
            return token, [f.cell_value(cell) for cell in cells]
        values: list[object] = [
            None if name.startswith(u.GENERATED) else cell
            for name, cell in zip(code.co_freevars, cells, strict=True)
        ]
        if function.__defaults__ or function.__kwdefaults__:
            values += (function.__defaults__, function.__kwdefaults__)
        return token, values


def _is_local(kind: type) -> bool:
    return full_name(kind) == "_thread._local"


class Namespace(f.Chosen):
    """The accessor for the globals of a module that code names, and for their attributes."""

    def __init__(self) -> None:
        super().__init__(has_names=True)
        self.chains: u.Chains = {}

    def add(self, chains: u.Chains) -> None:
        u.merge_chains(self.chains, chains)
        self.chosen = tuple(self.chains)

    def copy(self) -> Namespace:
        twin = Namespace()
        twin.add(self.chains)
        return twin
