"""What a code object names, and what it does with each name. Start at `usage_of`.

Every answer errs towards more: a pattern that is not recognised counts as any use of the value.
"""

from __future__ import annotations

import dis
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

# These stand among the names, for code that reaches attributes without naming them.
ANY_DATA = "<any data>"  # As `vars` and `copy` do.
ANY_MEMBER = "<any member>"  # As `getattr` does, so methods too.
ANY_STORE = "<any store>"
ANY_GLOBAL = "<any global>"
TEXT = "<text>"  # It formats values, which calls `__repr__` and its kin.
EQUALITY = "<equality>"
OWN_CLASS = "<own class>"  # It may make another instance of an object's class.

CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})

_IMPLIED_BY_ATTRIBUTE = {
    "__dict__": (ANY_DATA, ANY_STORE),
    "__getattribute__": (ANY_MEMBER,),
    "__setattr__": (ANY_DATA, ANY_STORE),
    "__delattr__": (ANY_DATA, ANY_STORE),
    "__getstate__": (ANY_DATA,),
    "__reduce__": (ANY_DATA,),
    "__reduce_ex__": (ANY_DATA,),
    "__globals__": (ANY_GLOBAL,),
    "__class__": (OWN_CLASS,),
    "format": (TEXT,),
    "format_map": (TEXT,),
}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ATTRIBUTE_USES = _ATTRIBUTE_LOADS + _ATTRIBUTE_STORES
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF", "LOAD_CLASSDEREF")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "NOP", "TO_BOOL", "NOT_TAKEN")
_EMPTINESS_TESTS = ("CONTAINS_OP", "IS_OP", "CHECK_EXC_MATCH")
GENERATED = "_tj_"  # The variables of `@syntax`, which looks after them.
_MOST_CODES = 8192

# The attributes that are taken of a global, and of those in turn. None stands for any use.
Chains = dict[str, "Chains | None"]


class Index(NamedTuple):
    """The key in `container[key]`."""

    kind: str  # "constant", "global", "free" or "local"
    value: Any  # The constant, or the variable's name.


@dataclass(slots=True)
class Usage:
    """Below `names`, a name is that of an attribute, a global or a free variable."""

    names: set[str] = field(default_factory=set)  # Of attributes. Strings count, for `getattr`.
    globals: Chains = field(default_factory=dict)
    imports: set[tuple[str, int]] = field(default_factory=set)  # Each with its number of dots.
    stores: set[str] = field(default_factory=set)
    memos: set[str] = field(default_factory=set)  # Filled if found empty, as is one of its items.
    overwrites: set[str] = field(default_factory=set)  # Stored to in any other way.
    passed: set[str] = field(default_factory=set)  # Used whole: as an argument, or by a call.
    opened: set[str] = field(default_factory=set)  # An attribute is taken, other than `append`.
    appended: set[str] = field(default_factory=set)
    indexed: dict[str, set[Index]] = field(default_factory=dict)

    def include(self, other: Usage) -> None:
        """Adds all but its `globals`, `imports` and keys, which depend on the function."""
        for name in ("names", "stores", "memos", "overwrites", "passed", "opened", "appended"):
            getattr(self, name).update(getattr(other, name))
        for name in other.indexed:
            self.indexed.setdefault(name, set())


def merge_chains(chains: Chains, more: Chains) -> bool:
    """Adds to `chains`, and says whether that changed them."""
    has_grown = False
    for name, further in list(more.items()):
        if name not in chains:
            chains[name], has_grown = {}, True
        if (known := chains[name]) is None:
            continue
        if further is None:
            chains[name], has_grown = None, True
        else:
            has_grown |= merge_chains(known, further)
    return has_grown


_usages: dict[int, tuple[CodeType, Usage]] = {}  # By identity, since hashing code is slow.


def usage_of(code: CodeType) -> Usage:
    """That of the code, and of the functions that it defines. It must not be changed."""
    if (known := _usages.get(id(code))) is None:
        if len(_usages) >= _MOST_CODES:
            _usages.clear()
        known = _usages[id(code)] = (code, _Reader(code).read())
    return known[1]


class _Step(NamedTuple):
    name: str
    value: Any
    effect: int  # On the height of the stack.
    offset: int


_END = _Step("", None, 0, 2**62)


def _steps(code: CodeType) -> Iterator[_Step]:
    """The instructions, spelled alike for all versions of Python."""
    carried = 0
    for each in dis.get_instructions(code):
        name, value = each.opname.replace("_BORROW", "").replace("_CHECK", ""), each.argval
        effect = carried + dis.stack_effect(each.opcode, each.arg, jump=False)
        carried = effect if name in _IGNORED else 0
        if name.endswith("_LOAD_FAST"):
            yield _Step(name.removesuffix("_LOAD_FAST"), value[0], effect - 1, each.offset)
            yield _Step("LOAD_FAST", value[1], 1, each.offset)
        elif name == "BINARY_OP" and each.argrepr == "[]":
            yield _Step("BINARY_SUBSCR", None, effect, each.offset)
        elif name == "BINARY_OP":
            yield _Step(name, each.argrepr, effect, each.offset)
        elif name not in _IGNORED:
            yield _Step(name, value, effect, each.offset)


def _strings(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
        if "{" in constant:  # `str.format` takes attributes.
            yield from "".join(x if x.isalnum() or x == "_" else " " for x in constant).split()
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _strings(item)


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self._code, self._usage = code, Usage()
        self._steps = [*_steps(code), _END, _END, _END]
        locals_ = [x.value for x in self._steps if x.name.startswith("STORE_FAST")]
        self._assigned = set(_strings(tuple(locals_)))
        self._stores: list[tuple[str | None, int]] = []  # With offsets. None is an unknown one.
        self._loaded: dict[str, int] = {}  # The offset of the first load.
        self._classes: set[int] = set()  # The places of the loads that `isinstance` gets.

    def read(self) -> Usage:
        usage = self._usage
        for constant in self._code.co_consts:
            usage.names.update(_strings(constant))
        for place, step in enumerate(self._steps):
            if not (isinstance(step.value, str) and step.value.startswith(GENERATED)):
                self._read_step(place, step)
        self._sort_stores()
        for constant in self._code.co_consts:
            if isinstance(constant, CodeType):
                self._include(usage_of(constant))
        return usage

    def _include(self, inner: Usage) -> None:
        usage = self._usage
        usage.include(inner)
        usage.imports |= inner.imports
        merge_chains(usage.globals, inner.globals)
        for name, keys in inner.indexed.items():
            for key in keys:
                if key.kind == "local" or key.value in self._code.co_cellvars:
                    usage.passed.add(name)
                else:
                    usage.indexed[name].add(key)

    def _read_step(self, place: int, step: _Step) -> None:
        usage, (name, value, *_) = self._usage, step
        if name in _ATTRIBUTE_STORES and self._initialises(place):
            return
        if name in _ATTRIBUTE_USES or name == "IMPORT_FROM":
            usage.names.add(value)
            if not self._is_routine(value):
                usage.names.update(_IMPLIED_BY_ATTRIBUTE.get(value, ()))
            if value in CONSTRUCTORS and self._code.co_name not in CONSTRUCTORS:
                usage.names.update((ANY_DATA, ANY_STORE, OWN_CLASS))
        if name in _LOADS or (name == "LOAD_FAST" and value == "self"):
            self._read_load(place, step)
        elif name in (*_ATTRIBUTE_STORES, "STORE_GLOBAL", "DELETE_GLOBAL") or (
            name in ("STORE_DEREF", "DELETE_DEREF") and value in self._code.co_freevars
        ):
            usage.stores.add(value)
            self._stores.append((value, step.offset))
            if name.endswith("GLOBAL"):
                merge_chains(usage.globals, {value: {}})
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            self._stores.append((self._container(place), step.offset))
        elif name == "IMPORT_NAME":
            usage.imports.add((value, self._steps[place - 2].value))
        elif name == "IMPORT_FROM":
            usage.passed.add(value)
        elif (
            name == "MATCH_CLASS" and value
        ):  # Its positions stand for the class's choice of names.
            usage.names.add(ANY_DATA)
        elif name.startswith("FORMAT_") or (name == "BINARY_OP" and self._has_template(value)):
            usage.names.add(TEXT)
        elif name == "CONTAINS_OP" or (name == "COMPARE_OP" and value in ("==", "!=")):
            usage.names.add(EQUALITY)

    def _is_routine(self, attribute: str) -> bool:
        """Whether a special method only hands on to its base, or fills or describes its object."""
        method = self._code.co_name
        if attribute == "__class__":
            return method in ("__eq__", "__repr__", "__str__")
        return attribute == method or (attribute == "__setattr__" and method in CONSTRUCTORS)

    def _has_template(self, operator: str) -> bool:
        return operator == "%" and any("%" in x for x in _strings(self._code.co_consts))

    def _initialises(self, place: int) -> bool:
        """Whether a constructor stores to its own object, which nothing else has seen yet."""
        code, owner = self._code, self._steps[place - 1]
        is_own = owner.name == "LOAD_FAST" and owner.value in code.co_varnames[:1]
        return is_own and code.co_name in CONSTRUCTORS

    def _read_load(self, place: int, step: _Step) -> None:
        usage, name, following = self._usage, step.value, self._steps[place + 1]
        self._loaded.setdefault(name, step.offset)
        if step.name in _GLOBAL_LOADS and not self._reads_builtin(place, name):
            merge_chains(usage.globals, {name: self._chain(place + 1)})
        if following.name in _ATTRIBUTE_USES:
            (usage.appended if following.value == "append" else usage.opened).add(name)
        elif (key := self._key(place)) is not None:
            usage.indexed.setdefault(name, set()).add(key)
        elif place not in self._classes:
            usage.passed.add(name)

    def _chain(self, place: int) -> Chains | None:
        step = self._steps[place]
        return {step.value: self._chain(place + 1)} if step.name in _ATTRIBUTE_USES else None

    def _reads_builtin(self, place: int, name: str) -> bool:
        """Sees through common calls of reflective functions. True if that is all there is to it."""
        end = place + 1
        while self._steps[end].name in (*_LOADS, *_CONSTANTS, "LOAD_FAST", "BUILD_TUPLE"):
            end += 1
        steps = self._steps[place + 1 : end]
        if (
            self._steps[end].name != "CALL"
            or sum(x.effect for x in steps) != self._steps[end].value
        ):
            return False
        if name in ("isinstance", "issubclass"):
            self._classes.update(range(place + 2, end))
        elif name == "type" and [x.value for x in steps] == ["self"]:
            self._usage.names.add(OWN_CLASS)
        elif name in ("getattr", "hasattr"):
            key = next((x for x in steps[1:] if x.name not in _ATTRIBUTE_LOADS), _END)
            if key.name == "LOAD_CONST" and isinstance(key.value, str):
                self._loaded.setdefault(key.value, key.offset)
                self._usage.passed.update([key.value] if name == "getattr" else [])
                return not key.value.startswith("__")
        return False

    def _key(self, place: int) -> Index | None:
        """If the value that is loaded here is only indexed, by a constant or a variable."""
        key, use = self._steps[place + 1 : place + 3]
        if use.name not in ("BINARY_SUBSCR", "STORE_SUBSCR") and use[:2] != ("COPY", 2):
            return None
        if key.name in _CONSTANTS:
            return Index("constant", key.value) if type(key.value) in (int, str) else None
        if key.name == "LOAD_DEREF" and key.value in self._code.co_freevars:
            return Index("free", key.value)
        if key.name == "LOAD_FAST" and key.value not in self._assigned:
            return Index("local", key.value)
        return Index("global", key.value) if key.name == "LOAD_GLOBAL" else None

    def _container(self, place: int) -> str | None:
        """The name of what the item that is stored here belongs to."""
        height = 0
        while height < 1 and place > 1 and self._steps[place - 1].name != "SWAP":
            place -= 1
            height += self._steps[place].effect
        owner = self._steps[place - 1]
        return owner.value if height == 1 and owner.name in _LOADS else None

    def _guards(self) -> Iterator[range]:
        """The offsets that run only if something is None, or is missing."""
        ends = {}  # For the start of an `else`, or of what follows an early `return`.
        for last, first in pairwise(self._steps):
            if last.name.startswith(("RETURN", "JUMP_FORWARD")):
                ends[first.offset] = last.value if "JUMP" in last.name else _END.offset
        for test, jump in pairwise(self._steps):
            is_test = test.name in _EMPTINESS_TESTS or "NONE" in jump.name
            is_test |= test.name == "CALL" and "hasattr" in self._code.co_names
            if is_test and jump.name.startswith("POP_JUMP"):
                yield range(jump.offset, ends.get(jump.value, jump.value))

    def _sort_stores(self) -> None:
        """A memo is looked at first, and then stored to in one place, if it was empty."""
        counts = Counter(name for name, _ in self._stores)
        guards = list(self._guards()) if counts else []
        for name, offset in self._stores:
            if name is not None:
                is_only = counts[name] == 1 and (name in self._usage.stores or None not in counts)
                is_memo = is_only and self._loaded.get(name, offset) < offset
                is_memo = is_memo and any(offset in guard for guard in guards)
                (self._usage.memos if is_memo else self._usage.overwrites).add(name)
