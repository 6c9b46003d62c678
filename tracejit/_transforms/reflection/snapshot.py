"""Walks the Python state that some functions can access, breadth first from a list of roots.

The walk appends each value that it meets to `found`, and a value's *position* is its index there.
Each function that is met adds to the `WalkPolicy`, and the walk is repeated until that stops
growing. `Provenance` answers how the walk came to a value. Start at `Snapshot._visit`.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tracejit._ops.flat.base import FlatBase, Shaped
from tracejit._ops.flat.trees import field_names
from tracejit._transforms.reflection import accessors as f
from tracejit._transforms.reflection import bytecode as u
from tracejit._transforms.reflection import libraries
from tracejit._transforms.reflection.accessors import (
    CELL,
    EVERY_ATTRIBUTE,
    MISSING,
    Accessor,
    Attributes,
    Place,
    State,
)
from tracejit._transforms.reflection.bytecode import usage_of
from tracejit._transforms.reflection.libraries import Owner, module_of
from tracejit._transforms.reflection.policy import (
    IDENTITY,
    Identity,
    Namespace,
    Role,
    SealedError,
    WalkPolicy,
    full_name,
)
from tracejit.runtime.symints import SymInt

_ATOM_IDS = frozenset(map(id, (int, bool, str, bytes, type(None), range, type(...), type(MISSING))))
_MANY = 16  # From this many values on, a container of plain ones is skipped in one test.
_TORCH_GENERATOR = f.Chosen(["default_generator"], has_names=True)
_MODULE_HOOK: u.Chains = {"__getattr__": None}


class Reading(NamedTuple):
    """The state of one accessor of one object, and where the walk met that object."""

    holder: Any
    accessor: Accessor
    state: State
    position: int  # Of the holder, among the values that were `found`. -1 for a class or a module.
    start: int  # The position of the first of its values.
    is_fixed: bool  # The holder is the same in any walk whose other readings are equal.


_new_reading = functools.partial(tuple.__new__, Reading)  # Skips the Python-level constructor.


class Obstacle(NamedTuple):
    """A value whose state or results no cache key can describe, such as a file or a clock."""

    position: int
    name: str | None  # The name that code must load to use it. None: any that leads to `position`.
    reason: str


class Provenance:
    """The values that a walk has found, and the reading that led to each."""

    def __init__(self, roots: Sequence[object]) -> None:
        self.found: list[Any] = list(roots)  # Every value, as often as it was met.
        self.readings: list[Reading] = []
        self.codes: set[int] = set()  # The identities of the code objects that were read.
        self._origins: list[Reading | None] = [None] * len(roots)

    def origin_at(self, position: int) -> Reading | None:
        """The reading that found the value at `position`. None for a root."""
        return self._origins[position] if position >= 0 else None

    def name_at(self, position: int) -> Any:
        """The name of the variable or attribute that held the value at `position`, or None."""
        origin = self.origin_at(position)
        if origin is None:
            return None
        holder, accessor, state, outer, start, _ = origin
        if type(holder) is CellType:
            return self.name_at(outer)
        if type(holder) is FunctionType and not accessor.has_names:
            names = holder.__code__.co_freevars
            is_variable = position - start < len(names) and id(holder.__code__) in self.codes
            return names[position - start] if is_variable else None
        keys = accessor.keys(state) if accessor.has_names else None
        return None if keys is None else keys[position - start]

    @cached_property
    def _occurrences(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for position, value in enumerate(self.found):
            found[id(value)].append(position)
        return found

    def positions_of(self, value: object) -> list[int]:
        """Every position at which this very object was found."""
        return self._occurrences.get(id(value), [])

    def names_leading_to(self, position: int, is_reflective: bool) -> set[str] | None:
        """Names of which code must load one to get the value. None if it needs no name.

        Code that `is_reflective` can take any attribute, so then only variables count.
        """
        names, pending, seen = set(), [position], set[int]()
        while pending:
            for each in set(self.positions_of(self.found[pending.pop()])) - seen:
                seen.add(each)
                origin, name = self.origin_at(each), self.name_at(each)
                if origin is None:
                    return None
                is_open = isinstance(origin.accessor, Attributes) and is_reflective
                if name and not (name.startswith("__") or is_open or _is_library_state(origin)):
                    names.add(name)
                elif origin.position >= 0:
                    pending.append(origin.position)
                elif origin.holder is not sys.modules:
                    return None
        return names

    def is_shown_to_library(self, position: int) -> bool:
        """Whether the value is held, at any depth, by an object whose code is not analysed."""
        while (origin := self.origin_at(position)) is not None:
            holder, kind = origin.holder, type(origin.holder)
            is_plain = origin.accessor.is_replayable or kind in (tuple, MethodType)
            is_plain |= kind is FunctionType and id(holder.__code__) in self.codes
            if _is_library_state(origin) or not is_plain:
                return True
            position = origin.position
        return False

    def path_at(self, position: int) -> str:
        """An expression for the value, such as `scene.lights[0]`, for error messages."""
        path = ""
        while (origin := self.origin_at(position)) is not None:
            holder, accessor, state, outer, start, _ = origin
            name = self.name_at(position)
            if name is not None and (accessor.is_item or not accessor.has_names):
                return name + path
            keys = accessor.keys(state) if name is not None or accessor.is_item else None
            if keys is not None and position - start < len(keys):
                path = _accessor_text(keys[position - start], accessor.is_item) + path
            elif isinstance(holder, tuple) and self.name_at(outer) is not None:
                path = f"[{position - start}]{path}"
            elif not accessor.is_watched:
                break
            if outer < 0:
                return getattr(holder, "__name__", "") + path
            position = outer
        return type(self.found[position]).__name__ + path

    def path_of(self, reading: Reading, place: Place) -> str:
        """An expression for a place within a reading, for error messages."""
        if reading.accessor is CELL:
            return str(self.name_at(reading.position))
        if reading.position >= 0:
            return self.path_at(reading.position) + _accessor_text(place.key, place.is_item)
        owner = getattr(reading.holder, "__name__", None)
        return place.key if owner is None else f"{owner}.{place.key}"


def _is_library_state(reading: Reading) -> bool:
    """Whether a reading is of an object's attributes that unanalysed code may use."""
    is_whole = reading.accessor is EVERY_ATTRIBUTE
    return is_whole and field_names(type(reading.holder)) is None


def _accessor_text(key: object, is_item: bool) -> str:
    return f"[{key!r}]" if is_item else f".{key}"


def _are_plain(values: Sequence[object]) -> bool:
    return set(map(id, map(type, values))) <= _ATOM_IDS | {id(float)}


def is_atom(value: object) -> bool:
    """Whether a value is immutable, holds nothing, and can enter a key as it is. Floats cannot."""
    return id(type(value)) in _ATOM_IDS


class Snapshot(Provenance):
    """The Python state that is accessible from some roots, at one moment.

    `objects` lists each object once, and `arrays` the traced flat arrays among them. If the reach
    is keyed, `key` is equal for states that would be traced alike, provided that the code uses none
    of the `obstacles`.
    """

    def __init__(
        self,
        policy: WalkPolicy,
        roots: Sequence[object],
        arguments: int = sys.maxsize,
        known: Iterable[int] = (),
    ) -> None:
        """Walks from `roots`. Functions among them will get at most `arguments`, by position.

        Objects whose ids are `known` are skipped, with all that only they lead to. `self.policy` is
        the given reach, or a grown copy if that was sealed.
        """
        self.policy, self._arguments, version = policy, arguments, -1
        self._root_count, self._known = len(roots), known
        while version != self.policy.version:
            version = self.policy.version
            try:
                self._walk(roots)
            except SealedError:
                self.policy, version = policy.unsealed(), -1
        self.policy.is_sealed = True

    def _walk(self, roots: Sequence[object]) -> None:
        super().__init__(roots)
        self.key: list[object] = []
        self.objects: list[Any] = []
        self.arrays: list[FlatBase] = []
        self.positions = dict.fromkeys(self._known, -1)  # By identity, where each was first met.
        self.obstacles: list[Obstacle] = []
        self._parts: set[tuple[int, Accessor | bool]] = set()  # What is only read once.
        self._keys: defaultdict[str, set[Hashable]] = defaultdict(set)  # Used to index each name.
        self._indexed: list[tuple[int, str, set[Hashable]]] = []  # With the keys read so far.
        done = 0
        while done < len(self.found):
            done = self._visit(done)
            self._read_indexed()

    def _visit(self, position: int) -> int:
        """Visits all values from `position` on, and returns the end of `found`. A hot path."""
        found, key, positions, policy = self.found, self.key, self.positions, self.policy
        layouts, position = policy.layouts, position - 1
        while (position := position + 1) < len(found):
            value = found[position]
            kind = type(value)
            if issubclass(kind, Shaped):
                value._stored()  # That settles the class of a scalar of `tracejit.numpy`.
                kind = type(value)
            key.append(kind if type(kind) is type else Identity(kind))  # It may be unhashable.
            if id(kind) in _ATOM_IDS:
                key.append(value)
                continue
            if kind is SymInt:  # One that an earlier recording left behind.
                key.append(value.value)
                continue
            known = layouts.get(id(kind))
            accessors, role, has_methods = policy.layout(kind) if known is None else known[1]
            if (
                role is not None
                and role is not Role.ARRAY
                and _HANDLERS[role](self, value, position)
            ):
                continue
            if kind is not float and kind is not tuple:  # Their identities make no difference.
                if positions.setdefault(id(value), position) != position:
                    key += (MISSING, positions[id(value)])
                    continue
                self.objects.append(value)
                if role is Role.ARRAY:
                    self.arrays.append(value)
            if has_methods:
                self._read_class(kind, u.OWN_CLASS in policy.usage.names)
            for accessor in accessors:
                self._read(value, accessor, position, False)
        return position

    def _read(self, holder: object, accessor: Accessor, position: int, is_fixed: bool) -> None:
        """Reads one accessor: its token joins the key, and its values join `found`."""
        state = token, values = accessor.read(holder)
        reading = _new_reading((holder, accessor, state, position, len(self.found), is_fixed))
        self.readings.append(reading)
        self.key.append(token)
        if values and (len(values) < _MANY or self.policy.is_keyed or not _are_plain(values)):
            self.found += values
            self._origins += [reading] * len(values)

    def _read_once(self, holder: object, accessor: Accessor, position: int = -1) -> None:
        if (part := (id(holder), accessor)) not in self._parts:
            self._parts.add(part)
            self._read(holder, accessor, position, True)

    # The handlers of the roles. One returns True if the value's accessors are not to be read as
    # well.

    def _function(self, function: FunctionType, position: int) -> bool:
        """Analyses a function's code, and reads the globals and modules that it names."""
        policy, variables = self.policy, function.__globals__
        module = variables.get("__name__") or ""
        if not policy.is_read(module):
            self._read_library_function(function, module, position)
            # Those of the NumPy front end hold only its caches, which are large and keep changing.
            is_closed = module.startswith("tracejit.numpy.")
            if is_bare := is_closed or (not function.__closure__ and not vars(function)):
                self._read(function, IDENTITY, position, False)
            return is_bare
        if id(function) in self.positions:
            return False
        usage = policy.learn(function.__code__)
        self.codes.add(id(function.__code__))
        if usage.globals:
            self._read_once(variables, policy.namespace(variables, usage.globals))
        for name in libraries.NOTABLE_BUILTINS.intersection(usage.globals):
            if name not in variables:
                self._note_call("builtins", name, position, name)
        if "__subclasses__" in usage.names:
            self._add_obstacle(position, "__subclasses__", "__subclasses__")
        for name, level in sorted(usage.imports):
            self._read_import(name, level, variables.get("__package__"))
        if u.ANY_GLOBAL in policy.usage.names:
            self._read_once(variables, policy.variables)
        if not policy.is_keyed:
            for name, indices in usage.indexed.items():
                self._keys[name].update([self._value_of(x, function, position) for x in indices])
        return False

    def _read_library_function(self, function: FunctionType, module: str, position: int) -> None:
        owner, variables = self.policy.owner(module), function.__globals__
        if owner is not Owner.OURS:
            self._note_call(module, function.__name__, position)
        if (
            owner is Owner.UNREAD
            and not self.policy.is_keyed
            and id(function) not in self.positions
        ):
            # The user may have put arrays in its module.
            names = usage_of(function.__code__).globals
            data = [x for x in names if not _is_code(variables.get(x, len))]
            self._read(variables, f.Chosen(data, has_names=True), -1, True)

    def _read_import(self, name: str, level: int, package: str | None) -> None:
        if level and package:
            name = importlib.util.resolve_name("." * level + name, package)
        if name not in sys.modules:
            libraries.import_early(name)
        for each in dict.fromkeys((name.partition(".")[0], name)):
            self._read_once(sys.modules, _import_of(each))

    def _value_of(self, index: u.Index, function: FunctionType, position: int) -> Hashable:
        """The int or string that `index` will be when `function` runs, or `MISSING` if unknown."""
        code, (kind, value) = function.__code__, index
        if kind != "constant" and value in self.policy.usage.stores:
            return MISSING
        if kind == "global":
            value = function.__globals__.get(value, MISSING)
        elif kind == "free":
            value = f.cell_value((function.__closure__ or ())[code.co_freevars.index(value)])
        elif kind == "local":
            unfilled = code.co_varnames[: code.co_argcount][self._arguments :][::-1]
            defaults = dict(zip(unfilled, (function.__defaults__ or ())[::-1], strict=False))
            is_root = position < self._root_count and code.co_name not in self.policy.usage.passed
            value = defaults.get(value, MISSING) if is_root else MISSING
        return value if type(value) in (int, str) else MISSING

    def _module(self, module: ModuleType, position: int) -> None:
        """Reads those of a module's globals that the code may take from it."""
        policy, origin, name = (
            self.policy,
            self._origins[position],
            vars(module).get("__name__", ""),
        )
        owner = policy.owner(name)
        if owner is Owner.OURS or (owner is Owner.STANDARD and libraries.is_inert(name)):
            return
        variables, is_read = vars(module), policy.is_read(name)
        if name == "torch" and not policy.is_keyed:
            self._read_once(variables, _TORCH_GENERATOR)
        chains = None
        if origin is not None and isinstance(origin.accessor, Namespace):
            chains = origin.accessor.chains[self.name_at(position)]
        if chains is None:
            self._read_once(variables, policy.variables if is_read else policy.named_variables)
            if u.ANY_MEMBER in policy.usage.names and not (
                is_read or libraries.is_pure_module(name)
            ):
                self._add_obstacle(position, f"what it may use of the module {name}")
            return
        if "__getattr__" in variables and not chains.keys() <= variables.keys():
            if is_read:
                policy.namespace(variables, _MODULE_HOOK)
            for attribute in () if is_read else chains.keys() - variables.keys():
                getattr(module, attribute, None)  # It may be a module that is imported lazily.
        self._read_once(variables, policy.namespace(variables, chains))

    def _class(self, kind: type, position: int) -> None:
        owner = self.policy.owner(module := module_of(kind))
        if owner in (Owner.STANDARD, Owner.UNREAD):
            self._note_call(module, kind.__name__, position)
        elif owner is not Owner.OURS:
            self._read_class(kind, self._is_passed(position))
            for base in kind.__mro__:
                if self.policy.owner(name := module_of(base)) is Owner.UNREAD or (
                    self.policy.is_read(name) and libraries.is_native(base)
                ):
                    self._note_call(name, base.__name__, position)

    def _read_class(self, kind: type, is_called: bool) -> None:
        """Reads the members of a class and its bases, and the constructors if it `is_called`."""
        policy = self.policy
        if (part := (id(kind), is_called)) in self._parts:
            return
        self._parts.add(part)
        unread = [x for x in kind.__mro__[:-1] if not policy.is_read(module_of(x))]
        for base in (*kind.__mro__, *type(kind).__mro__):
            if policy.is_read(module_of(base)) and not libraries.is_native(base):
                # Unanalysed code calls the methods that override its own.
                own = [
                    x
                    for x, member in vars(base).items()
                    if x[:2] != "__" and hasattr(type(member), "__get__")
                ]
                policy.imply(*[x for x in own if any(x in vars(other) for other in unread)])
                self._read_once(base, policy.members)
                if is_called:
                    self._read_once(base, policy.constructors)

    def _callable(self, function: object, position: int) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if owner is None or isinstance(owner, ModuleType):
            self._note_call(module_of(function), name, position)
        else:  # A bound method: the walk goes on to its object.
            self.policy.imply(name, u.ITEM_STORE)

    def _note_call(self, module: str, name: str, position: int, loaded: str | None = None) -> None:
        """Accounts for a call of an unanalysed function, which is an obstacle unless pure."""
        policy = self.policy
        policy.imply(*libraries.names_implied_by(module, name))
        if policy.owner(module) is Owner.UNREAD and not policy.is_keyed:
            policy.imply(u.ANY_DATA, u.ANY_STORE)
        if name in ("import_module", "__import__"):
            self._read_named_modules()
        if not libraries.is_pure(module, name):
            reason = f"{module.removeprefix('_')}.{name}, which may act differently in each call"
            self._add_obstacle(position, reason, loaded)

    def _read_named_modules(self) -> None:
        """Reads each module that a string in the code names, for dynamic imports."""
        for name in sorted(self.policy.usage.names & sys.modules.keys()):
            self._read_once(sys.modules, _import_of(name))

    def _container(self, container: object, position: int) -> bool:
        """Skips or defers a container that code only measures, appends to or indexes."""
        if container is sys.modules:
            self._add_obstacle(position, "sys.modules")
            self._read_named_modules()
            return True
        if self.policy.is_keyed or (name := self.name_at(position)) is None:
            return False
        usage = self.policy.usage
        if name in usage.passed or name in usage.opened:
            return False
        if name not in usage.appended and name not in usage.indexed:
            return name in usage.measured and not usage.is_reflective
        if type(container) is np.ndarray:
            return False
        if name not in usage.indexed and name not in usage.measured and type(container) is list:
            self._read_once(container, f.LOG, position)
            return True
        if name in usage.appended or name not in usage.indexed or usage.is_reflective:
            return False
        self._indexed.append((position, name, set()))
        return True

    def _read_indexed(self) -> None:
        """Reads the items of the deferred containers, now that the code's keys are known."""
        for position, name, done in self._indexed:
            container, keys = self.found[position], self._keys[name] - done
            if MISSING in done or not keys:
                continue
            done |= keys
            if MISSING in keys:
                self._read(
                    container, self.policy.layout(type(container)).accessors[0], position, False
                )
                continue
            if type(container) is not dict:
                keys = {key % len(container) for key in keys if type(key) is int and container}
            self._read(container, f.Chosen(list(keys)), position, False)

    def _struct(self, struct: object, position: int) -> None:
        """Reads all fields of a PyTree that is passed on whole, since tracejit may visit them."""
        if self._is_passed(position) or "self" in self.policy.usage.passed:
            self._read_once(struct, _fields(tuple(field_names(type(struct)))), position)

    def _value(self, value: object, position: int) -> None:
        for name in sorted(libraries.OUTWARD_METHODS & self.policy.usage.names):
            if hasattr(type(value), name):
                self._add_obstacle(position, f"{type(value).__name__}.{name}", name)

    def _generator(self, value: object, position: int) -> None:
        usage = self.policy.usage
        if usage.is_reflective or not usage.names.isdisjoint(libraries.PEEKS):
            self._opaque(value, position)

    def _opaque(self, value: object, position: int) -> None:
        if self.policy.is_keyed and value is not sys.stdout and value is not sys.stderr:
            kind = "an iterator" if isinstance(value, Iterator) else f"a {full_name(type(value))}"
            self._add_obstacle(position, f"{self.path_at(position)!r}, which is {kind}")

    def _add_obstacle(self, position: int, reason: str, name: str | None = None) -> None:
        if self.policy.is_keyed:
            self.obstacles.append(Obstacle(position, name, reason))

    def _is_passed(self, position: int) -> bool:
        """Whether code may do more with the value than take its attributes."""
        name, origin, usage = self.name_at(position), self.origin_at(position), self.policy.usage
        if origin is None or name is None or name in usage.passed or usage.is_reflective:
            return True
        return name not in usage.names and origin.accessor is f.EVERY_ATTRIBUTE


def arrays_in(value: object, known: Iterable[int]) -> list[FlatBase]:
    """The traced flat arrays anywhere in `value`, skipping the objects whose ids are `known`."""
    return Snapshot(WalkPolicy(None, is_keyed=False), [value], known=known).arrays


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


@functools.lru_cache(1024)
def _import_of(module: str) -> Accessor:
    return f.Chosen([module])


@functools.lru_cache(1024)
def _fields(names: tuple[str, ...]) -> Accessor:
    return f.Attributes(frozenset(names))


_HANDLERS: dict[Role, Callable[[Snapshot, Any, int], bool | None]] = {
    Role.FUNCTION: Snapshot._function,
    Role.MODULE: Snapshot._module,
    Role.CLASS: Snapshot._class,
    Role.CALLABLE: Snapshot._callable,
    Role.CONTAINER: Snapshot._container,
    Role.STRUCT: Snapshot._struct,
    Role.VALUE: Snapshot._value,
    Role.GENERATOR: Snapshot._generator,
    Role.OPAQUE: Snapshot._opaque,
}
