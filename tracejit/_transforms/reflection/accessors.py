"""Accessors that read and write each kind of container without running any of the user's code.

An `Accessor` accesses one aspect of an object, and an object may have several: a subclass of `dict`
has its items and its attributes. Reading an accessor gives a `State`. A container is copied in one
call of C code, so other threads cannot change it half way. A `Place` is one entry of a container.
"""

from __future__ import annotations

import array
import ctypes
import gc
import hashlib
import itertools
import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Sequence
from types import CellType, GeneratorType, MemberDescriptorType
from typing import Any

import numpy as np

from tracejit._transforms.reflection.bytecode import ANY_DATA, ANY_MEMBER
from tracejit.runtime.interrupts import WeakTable

Entries = list[tuple[object, Any]]  # Keys and values to write. The accessor decides their types.
# A token, such as a length or the keys, which is compared by equality and enters cache keys; and
# the objects that the container holds, which are compared by identity and walked in turn.
State = tuple[Any, Sequence[object]]


class _Missing:
    def __repr__(self) -> str:
        return "Unset"


MISSING = _Missing()  # What an empty place holds.


_known_slots = WeakTable[type, tuple[str, ...]]()


def _slots(kind: type) -> tuple[str, ...]:
    """The names of the `__slots__` of a class and its bases."""
    if (known := _known_slots.get(id(kind))) is not None:
        return known[1]
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    names = [
        name
        for name, x in members.items()
        if type(x) is MemberDescriptorType or hasattr(type(x), "is_slot")
    ]
    return _known_slots.put(kind, tuple([x for x in names if not x.startswith("__")]))


def has_attributes(kind: type) -> bool:
    """Whether instances of the class can have attributes of their own."""
    return bool(kind.__dictoffset__ or _slots(kind)) or issubclass(kind, threading.local)


def attributes(holder: object) -> dict[str, object]:
    """A copy of the attributes that an object, class or module has itself, slots included."""
    kind = type(holder)
    if issubclass(kind, type):
        return dict(vars(holder))
    try:
        found = dict(_namespace(holder))
    except AttributeError:
        found = {}
    for name in _slots(kind):
        try:  # noqa: SIM105  A context manager would triple the cost.
            found[name] = object.__getattribute__(holder, name)
        except AttributeError:
            pass
    return found


def _namespace(holder: object) -> dict[str, object]:
    base: type[object] = threading.local if issubclass(type(holder), threading.local) else object
    return base.__getattribute__(holder, "__dict__")


def cell_value(cell: CellType) -> object:
    """The value of a closure's variable, or `MISSING` if it is unbound."""
    return CELL.read(cell)[1][0]


def _base(holder: object) -> Any:
    """The built-in base class of a container. A subclass's own methods might do anything."""
    return next(x for x in (OrderedDict, dict, list, deque, set) if issubclass(type(holder), x))


class Place:
    """A closure cell, an attribute or an item. Setting it to `MISSING` deletes the value."""

    __slots__ = ("holder", "is_item", "key")

    def __init__(self, holder: Any, key: Any = None, is_item: bool = False) -> None:
        self.holder, self.key, self.is_item = holder, key, is_item

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Place) or self.holder is not other.holder:
            return False
        return (self.key, self.is_item) == (other.key, other.is_item)

    def get(self) -> Any:
        """The value, or `MISSING`."""
        holder, key = self.holder, self.key
        if type(holder) is CellType:
            return cell_value(holder)
        if not self.is_item:
            return attributes(holder).get(key, MISSING)
        if isinstance(holder, dict):
            return dict.get(holder, key, MISSING)
        return _base(holder).__getitem__(holder, key)

    def visible(self, value: object) -> object:
        """What code reads while the place holds `value`: an unset attribute shows its class's."""
        if value is not MISSING or self.is_item or type(self.holder) is CellType:
            return value
        kinds = (
            self.holder.__mro__[1:] if isinstance(self.holder, type) else type(self.holder).__mro__
        )
        value = next((vars(x)[self.key] for x in kinds if self.key in vars(x)), MISSING)
        return MISSING if hasattr(type(value), "__get__") else value

    def set(self, value: object) -> None:
        holder, key, kind = self.holder, self.key, type(self.holder)
        if value is MISSING and self.get() is MISSING:
            return
        if self.is_item:
            owner, verb = _base(holder), "item"
        elif kind is CellType:
            owner, verb, key = CellType, "attr", "cell_contents"
        elif issubclass(kind, type) or key in _slots(kind):
            owner, verb = type if issubclass(kind, type) else object, "attr"
        else:
            owner, verb, holder = dict, "item", _namespace(holder)
        if value is MISSING:
            getattr(owner, f"__del{verb}__")(holder, key)
        else:
            getattr(owner, f"__set{verb}__")(holder, key, value)


class Accessor:
    """An accessor for one aspect of an object, the `holder`.

    The base class is read-only, and takes `read` as a function. Subclasses can also write.
    """

    is_watched = False  # Whether the state can change, and is read again to detect that.
    is_replayable = False  # Whether `write` can repeat a change on another call's object.
    is_item = False  # Whether its keys are those of items, and not attributes.
    has_names = False  # Whether its keys are names in code.

    def __init__(self, read: Callable[[Any], State] | None = None) -> None:
        if read is not None:
            self.read = read  # type: ignore[assignment]

    def read(self, holder: Any) -> State:
        raise NotImplementedError

    def save(self, holder: Any, state: State) -> State:
        """A state with all that is needed to notice and undo a change. `state` was just read."""
        return state

    def store(self, holder: Any) -> object:
        """The object that a `Place` of this accessor refers to."""
        return holder

    def keys(self, state: State) -> Sequence[Hashable] | None:
        """The key of each value in a state, or None if the values have no `Place` each."""
        return None

    def entries(self, old: State, new: State) -> Entries:
        """What to pass to `write`, to turn the state `old` into `new`."""
        before, after = (dict(zip(self.keys(x) or (), x[1], strict=False)) for x in (old, new))
        found = [(key, after.get(key, MISSING)) for key in before | after]
        return [(key, value) for key, value in found if value is not before.get(key, MISSING)]

    def write(self, holder: Any, entries: Entries) -> None:
        for key, value in entries:
            Place(holder, key, self.is_item).set(value)


class _Assignable(Accessor):
    is_watched = is_replayable = True


class _Cell(_Assignable):
    def read(self, holder: CellType) -> State:
        try:
            return None, (holder.cell_contents,)
        except ValueError:
            return None, (MISSING,)

    def keys(self, state: State) -> Sequence[Hashable]:
        return (None,)


class Attributes(_Assignable):
    """The attributes whose names are in `names`, a set that may still grow. None means all."""

    has_names = True

    def __init__(self, names: Container[str] | None = None, wider: Sequence[str] = ()) -> None:
        """Every attribute is read once `names` has a reflective pseudo-name, or one of `wider`."""
        self.names, self._wider = names, (ANY_DATA, ANY_MEMBER, *wider)

    def is_whole(self) -> bool:
        return self.names is None or any(map(self.names.__contains__, self._wider))

    def read(self, holder: object) -> State:
        found = attributes(holder)
        if self.names is None or self.is_whole():
            return tuple(found), list(found.values())
        names = tuple(filter(self.names.__contains__, found))
        return names, [found[name] for name in names]

    def keys(self, state: State) -> Sequence[Hashable]:
        return state[0]


class Members(Attributes):
    """The members of a class or a module for which `accepts(name, value)` holds."""

    def __init__(self, accepts: Callable[[str, object], bool], is_item: bool = False) -> None:
        """With `is_item`, the holder is the dictionary of a module's globals."""
        self._accepts, self.is_item = accepts, is_item

    def is_whole(self) -> bool:
        return False

    def read(self, holder: Any) -> State:
        variables = holder if self.is_item else vars(holder)
        found = [x for x in list(variables.items()) if self._accepts(*x)]
        return tuple([name for name, _ in found]), [value for _, value in found]


class Chosen(_Assignable):
    """Some items of a dictionary or a list, such as the globals that a function names."""

    is_item = True

    def __init__(self, chosen: Sequence[Any] = (), has_names: bool = False) -> None:
        self.chosen, self.has_names = tuple(chosen), has_names

    def read(self, holder: Any) -> State:
        if isinstance(holder, dict):
            return self.chosen, [holder.get(key, MISSING) for key in self.chosen]
        return self.chosen, [holder[key] if key < len(holder) else MISSING for key in self.chosen]

    def keys(self, state: State) -> Sequence[Hashable]:
        return state[0]


class Items(_Assignable):
    """All items of a list or a deque."""

    is_item = True

    def read(self, holder: Any) -> State:
        items = list.copy(holder) if isinstance(holder, list) else list(deque.__iter__(holder))
        return len(items), items

    def keys(self, state: State) -> Sequence[Hashable]:
        return range(state[0])

    def entries(self, old: State, new: State) -> Entries:
        return list(enumerate(new[1]))

    def write(self, holder: Any, entries: Entries) -> None:
        values = [value for _, value in entries]
        if isinstance(holder, list):
            list.__setitem__(holder, slice(None), values)
        else:
            deque.clear(holder)
            deque.extend(holder, values)


class _Mapping(_Assignable):
    """All items of a dictionary.

    String keys are the token. Other keys follow the values, so that 1, 1.0 and True differ.
    """

    is_item = True

    def read(self, holder: dict[Hashable, object]) -> State:
        base = OrderedDict if isinstance(holder, OrderedDict) else dict
        items = dict(base.items(holder))
        if set(map(type, items)) <= {str}:
            return tuple(items), list(items.values())
        return len(items), [*items.values(), *items]

    def keys(self, state: State) -> Sequence[Hashable]:
        token, values = state
        return token if type(token) is tuple else values[token:]

    def entries(self, old: State, new: State) -> Entries:
        return list(zip(self.keys(new), new[1], strict=False))

    def write(self, holder: object, entries: Entries) -> None:
        """Keys that keep their position are never removed, since other threads may be reading."""
        base, keys = _base(holder), [key for key, _ in entries]
        kept = 0
        for key in list(base.keys(holder)):
            if kept < len(keys) and type(key) is type(keys[kept]) and key == keys[kept]:
                kept += 1
            else:
                base.pop(holder, key, None)
        super().write(holder, entries)


class _Set(_Assignable):
    def read(self, holder: set[Hashable]) -> State:
        items = list(set.__iter__(holder))
        return len(items), items

    def entries(self, old: State, new: State) -> Entries:
        return [(None, value) for value in new[1]]

    def write(self, holder: set[Hashable], entries: Entries) -> None:
        set.clear(holder)
        set.update(holder, [value for _, value in entries])


class Saved(Accessor):
    """State that has no separate places, and is saved and restored as a whole."""

    is_watched = True

    def entries(self, old: State, new: State) -> Entries:
        return [(None, new)]

    def write(self, holder: object, entries: Entries) -> None:
        self.restore(holder, entries[0][1])

    def restore(self, holder: Any, saved: State) -> None:
        """Puts back what `save` gave. By default nothing, for state that can only be compared."""


class _Log(Saved):
    """A list that code only appends to. Only its length is read."""

    def read(self, holder: list[object]) -> State:
        return len(holder), ()

    def restore(self, holder: list[object], saved: State) -> None:
        del holder[saved[0] :]


BUFFERS = (np.ndarray, bytearray, array.array, memoryview)


class _Buffer(Saved):
    """A NumPy array or another buffer. If `is_keyed`, the token has a digest of its bytes."""

    def __init__(self, is_keyed: bool) -> None:
        self._is_keyed = is_keyed

    def read(self, holder: object) -> State:
        values = np.asarray(holder)
        if values.dtype.hasobject:
            return values.shape, values.ravel().tolist()
        digest = hashlib.blake2b(values.tobytes()).digest() if self._is_keyed else None
        return (values.shape, values.strides, values.dtype, digest), ()

    def save(self, holder: object, state: State) -> State:
        values = np.asarray(holder)
        return state if state[1] or not values.flags.writeable else (values.tobytes(), ())

    def restore(self, holder: Any, saved: State) -> None:
        data, objects = saved
        if isinstance(holder, np.ndarray | memoryview):
            values = np.asarray(holder)
            old = np.fromiter(objects, object) if objects else np.frombuffer(data, values.dtype)
            values.flat[:] = old
        else:  # It may have changed its length.
            del holder[:]
            getattr(holder, "frombytes", holder.extend)(data)


class _Generator(Saved):
    """A random number generator of Python, NumPy or PyTorch, with functions for its state."""

    def __init__(self, get: Callable[[Any], object], put: Callable[[Any, Any], object]) -> None:
        self._get, self._put = get, put

    def read(self, holder: object) -> State:
        return None, ()

    def save(self, holder: object, state: State) -> State:
        return _Comparable(self._get(holder)), ()

    def restore(self, holder: object, saved: State) -> None:
        self._put(holder, saved[0].value)


class _Comparable:
    """Gives `==` to a generator's state, which may have NumPy arrays in nested dictionaries."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        a, b = self.value, other.value
        if isinstance(a, dict):
            return all(_Comparable(a[key]) == _Comparable(b[key]) for key in a)
        return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def generator_accessor(kind: type) -> Accessor | None:
    """The accessor for a class of random number generators, or None for any other class."""
    names = {f"{base.__module__}.{base.__name__}": base for base in kind.__mro__}
    base: Any = names.get("_random.Random")
    if base is not None and "random.SystemRandom" not in names:
        return _Generator(base.getstate, base.setstate)
    if "numpy.random.mtrand.RandomState" in names:
        return _Generator(lambda x: x.get_state(legacy=False), lambda x, to: x.set_state(to))
    if "numpy.random.bit_generator.BitGenerator" in names:
        return _Generator(lambda x: x.state, lambda x, to: setattr(x, "state", to))
    if "torch._C.Generator" in names:
        return _Generator(
            lambda x: x.get_state().numpy(), lambda x, to: x.set_state(x.get_state().new_tensor(to))
        )
    if "numpy.random._generator.Generator" in names:
        return Accessor(lambda x: (None, (x.bit_generator,)))
    return None


def is_generator(accessor: Accessor) -> bool:
    return isinstance(accessor, _Generator)


def referents(holder: object) -> list[object]:
    """The objects that an instance of a C class holds, as the garbage collector sees them."""
    kind = type(holder)
    return [x for x in gc.get_referents(holder) if x is not kind]


# These only advance when an iterator that they hold does.
_WRAPPERS = (itertools.chain, itertools.islice, itertools.starmap, itertools.zip_longest)
_COUNTING_MODULES = ("builtins", "_collections", "collections", "array")


class _Iterator(Saved):
    """An iterator of C code, or a generator. Its token changes whenever it advances."""

    def read(self, holder: Any) -> State:
        kind = type(holder)
        progress: object
        if kind is GeneratorType:
            progress = holder.gi_frame and holder.gi_frame.f_lasti
        elif kind is itertools.count:
            progress = repr(holder)
        elif kind is itertools.cycle:  # Only its C structure, past the header, shows the position.
            progress = ctypes.string_at(id(holder), kind.__basicsize__)[object.__basicsize__ :]
        elif kind.__module__ in _COUNTING_MODULES or kind is itertools.repeat:
            progress = operator.length_hint(holder)
        elif kind in _WRAPPERS:
            progress = None
        else:
            progress = object()  # There is no telling, so it counts as having moved.
        return progress, referents(holder)


class _Cache(Saved):
    """The contents of an `lru_cache`, in an order that a hit does not change. Never restored."""

    def read(self, holder: object) -> State:
        held = [x for x in referents(holder) if x is not vars(holder) and not isinstance(x, type)]
        held = [y for x in held for y in (x.values() if type(x) is dict else [x])]
        return None, sorted([x for x in held if type(x).__name__ != "_lru_list_elem"], key=id)


CACHE = _Cache()
CELL, SEQUENCE, LOG, MAPPING, SET = _Cell(), Items(), _Log(), _Mapping(), _Set()
EVERY_ATTRIBUTE, ITERATOR = Attributes(), _Iterator()
KEYED_BUFFER, BUFFER = _Buffer(is_keyed=True), _Buffer(is_keyed=False)


def is_same(a: State, b: State) -> bool:
    """Whether two states have equal tokens, and hold the very same objects."""
    return len(a[1]) == len(b[1]) and all(map(operator.is_, a[1], b[1])) and a[0] == b[0]
