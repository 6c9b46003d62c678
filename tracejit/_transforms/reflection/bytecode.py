"""Reads the `Usage` of a code object from its instructions. Start at `usage_of`.

Every answer errs towards more: a pattern that is not recognised counts as any use of the value.

What some code names, and what it does with each name. `bytecode` finds that out.

The instructions of a code object, spelled alike for all versions of Python.
"""

from __future__ import annotations

import dis
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

from tracejit.runtime.interrupts import WeakTable

# These stand among the names, for what code does without naming it.
ANY_DATA = "<any data>"  # It reads attributes as `vars` and `copy` do.
ANY_MEMBER = "<any member>"  # It reads them as `getattr` does, so methods too.
ANY_STORE = "<any store>"
ANY_GLOBAL = "<any global>"
ITEM_STORE = "<item store>"  # It may change a container or a NumPy array.
IN_PLACE = "<in place>"  # It has an operator such as `+=`.
TEXT = "<text>"  # It formats values, which calls `__repr__` and its kin.
EQUALITY = "<equality>"
OWN_CLASS = "<own class>"  # It may make another instance of an object's class.
REFLECTIVE = (ANY_DATA, ANY_MEMBER, ANY_GLOBAL)

CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
GENERATED = "_tj_"  # The start of the names of `@syntax`'s variables, which it looks after.

# The attributes that are taken of a global, and of those in turn. None stands for any use.
Chains = dict[str, "Chains | None"]
# The object whose attribute is used: the name that it has, the identity of the code whose first
# parameter it is, or None for any object.
Receiver = str | int | None


class Index(NamedTuple):
    """The key in `container[key]`."""

    kind: str  # "constant", "global", "free" or "local"
    value: Any  # The constant, or the variable's name.


@dataclass(slots=True)
class Usage:
    """After the first three fields, a name is that of an attribute, a global or a free variable."""

    names: set[str] = field(default_factory=set)  # Of attributes. Strings count, for `getattr`.
    globals: Chains = field(default_factory=dict)
    imports: set[tuple[str, int]] = field(default_factory=set)  # Each with its number of dots.
    loads: dict[str, set[Receiver]] = field(default_factory=dict)
    stores: dict[str, set[Receiver]] = field(default_factory=dict)
    # For these two, the name of a container stands for its items too.
    tested: set[str] = field(default_factory=set)  # Code asks whether it is empty.
    overwritten: set[str] = field(default_factory=set)  # It may be assigned though it is not.
    # What is done with the value that a name holds.
    passed: set[str] = field(default_factory=set)  # It is used whole: as an argument, or called.
    opened: set[str] = field(default_factory=set)  # An attribute is taken, but for those below.
    measured: set[str] = field(default_factory=set)  # Its length, shape or truth is taken.
    appended: set[str] = field(default_factory=set)
    indexed: dict[str, set[Index]] = field(default_factory=dict)

    def include(self, other: Usage) -> None:
        """Adds all but its `globals`, `imports` and keys, which depend on the function."""
        for part in ("names", "tested", "overwritten", "passed", "opened", "measured", "appended"):
            getattr(self, part).update(getattr(other, part))
        for ours, theirs in ((self.loads, other.loads), (self.stores, other.stores)):
            for name, receivers in theirs.items():
                ours.setdefault(name, set()).update(receivers)
        for name in other.indexed:
            self.indexed.setdefault(name, set())

    @property
    def is_reflective(self) -> bool:
        return not self.names.isdisjoint(REFLECTIVE)


def includes(chains: Chains, others: Chains) -> bool:
    for name, further in others.items():
        if name not in chains:
            return False
        known = chains[name]
        if known is not None and (further is None or not includes(known, further)):
            return False
    return True


def merge_chains(chains: Chains, more: Chains) -> None:
    for name, further in list(more.items()):
        known = chains.setdefault(name, {})
        if further is None:
            chains[name] = None
        elif known is not None:
            merge_chains(known, further)


GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
NAMED_LOADS = (*GLOBAL_LOADS, *ATTRIBUTE_LOADS, "LOAD_DEREF", "LOAD_CLASSDEREF", "IMPORT_FROM")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "NOP", "TO_BOOL", "NOT_TAKEN")


class Step(NamedTuple):
    name: str
    value: Any
    effect: int = 0  # On the height of the stack.
    offset: int = 2**62
    line: int | None = None
    is_joined: bool = False  # A jump leads here.


END = Step("", None)


def steps_of(code: CodeType) -> Iterator[Step]:
    effect, is_joined = 0, False
    for each in dis.get_instructions(code):
        name, value = each.opname.replace("_BORROW", "").replace("_CHECK", ""), each.argval
        effect += dis.stack_effect(each.opcode, each.arg, jump=False)
        is_joined |= each.is_jump_target
        if name in _IGNORED:
            continue
        line = each.positions and each.positions.lineno
        step = Step(name, value, effect, each.offset, line, is_joined)
        effect, is_joined = 0, False
        if name.endswith(("_LOAD_FAST", "_STORE_FAST")):  # Two in one.
            second = "LOAD_FAST" if name.endswith("_LOAD_FAST") else "STORE_FAST"
            own = 1 if second == "LOAD_FAST" else -1
            yield step._replace(
                name=name[: -len(second) - 1], value=value[0], effect=step.effect - own
            )
            yield step._replace(name=second, value=value[1], effect=own, is_joined=False)
        elif name == "BINARY_OP":
            yield step._replace(
                name="BINARY_SUBSCR" if each.argrepr == "[]" else name, value=each.argrepr
            )
        else:
            yield step


def strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
        if "{" in constant:  # `str.format` takes attributes.
            yield from "".join(x if x.isalnum() or x == "_" else " " for x in constant).split()
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from strings_in(item)


def loads_in(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """Each name of a variable or an attribute that it loads, with the line.

    Strings count if `getattr` may get them. What only goes into an error's message does not.
    """
    steps = list(steps_of(code))
    has_strings = "getattr" in code.co_names or any(x.name == "MATCH_CLASS" for x in steps)
    raising: set[int] = set()  # The offsets from which every path raises, on the same line.
    for following, step in pairwise([END, *reversed(steps)]):
        falls = following.offset in raising and following.line == step.line
        if "JUMP" in step.name:
            target = steps[bisect_left(steps, step.value, key=attrgetter("offset"))]
            falls = target.offset in raising and (falls or step.name == "JUMP_FORWARD")
        if step.name == "RAISE_VARARGS" or (falls and not step.name.startswith("RETURN")):
            raising.add(step.offset)
        elif step.name in NAMED_LOADS or (has_strings and step.name == "LOAD_CONST"):
            yield from [(name, step.line) for name in strings_in(step.value)]


_MUTATORS = (
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove",
    "clear", "sort", "reverse", "rotate", "update", "setdefault", "move_to_end", "add", "discard",
    "difference_update", "intersection_update", "symmetric_difference_update", "fill", "put",
    "itemset", "resize", "partition", "byteswap", "__setitem__", "__delitem__", "__iadd__",
)  # fmt: skip
_IMPLIED_BY_ATTRIBUTE: dict[str, tuple[str, ...]] = {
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
    **dict.fromkeys(_MUTATORS, (ITEM_STORE,)),
}
_ATTRIBUTE_USES = ATTRIBUTE_LOADS + ATTRIBUTE_STORES
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_SIZES = ("shape", "ndim", "size", "dtype")
_EMPTINESS_TESTS = ("CONTAINS_OP", "IS_OP", "CHECK_EXC_MATCH", "UNARY_NOT", *NAMED_LOADS)

_usages = WeakTable[CodeType, Usage]()


def usage_of(code: CodeType) -> Usage:
    """That of the code, and of the functions that it defines. It must not be changed."""
    return _usages.find(code) or _usages.put(code, _Reader(code).read())


class _Reader:
    """A `place` is the number of an instruction."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._usage = code, Usage()
        self._steps = [*steps_of(code), END, END, END]
        self._assigned = {x.value for x in self._steps if x.name in ("STORE_FAST", "STORE_DEREF")}
        self._stores: list[tuple[str | None, int]] = []  # With places. None is an unknown one.
        self._loaded: dict[str, int] = {}  # The place of the first load.
        self._special: dict[int, set[str]] = {}  # For loads that a builtin gets: where they go.

    def read(self) -> Usage:
        usage = self._usage
        for constant in self._code.co_consts:
            usage.names.update(strings_in(constant))
        if "out" in usage.names:
            usage.names.add(ITEM_STORE)
        for place, step in enumerate(self._steps):
            if not (isinstance(step.value, str) and step.value.startswith(GENERATED)):
                self._read_step(place, step)
        self._read_memos()
        for constant in self._code.co_consts:
            if isinstance(constant, CodeType):
                self._include(constant)
        return usage

    def _include(self, code: CodeType) -> None:
        usage, inner, cells = self._usage, usage_of(code), self._code.co_cellvars
        usage.include(inner)
        usage.imports |= inner.imports
        merge_chains(usage.globals, inner.globals)
        for receivers in (*usage.loads.values(), *usage.stores.values()):
            for receiver in receivers & {id(code), *cells}:
                receivers.remove(receiver)
                receivers.add(self._own_variable(receiver))
        for name, keys in inner.indexed.items():
            for key in keys:
                if key.kind == "local" or key.value in cells:
                    usage.passed.add(name)
                else:
                    usage.indexed[name].add(key)

    def _read_step(self, place: int, step: Step) -> None:
        usage, (name, value, *_) = self._usage, step
        if name in _ATTRIBUTE_USES:
            self._read_attribute(place, step)
        if name in NAMED_LOADS or (name == "LOAD_FAST" and value == "self"):
            self._read_load(place, step)
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            name in ("STORE_DEREF", "DELETE_DEREF") and value in self._code.co_freevars
        ):
            usage.stores.setdefault(value, set()).add(None)
            self._stores.append((value, place))
            merge_chains(usage.globals, {value: {}} if name.endswith("GLOBAL") else {})
        elif name in _ITEM_STORES:
            usage.names.add(ITEM_STORE)
            self._stores.append((self._container(place), place))
        elif name == "IMPORT_NAME":
            usage.imports.add((value, self._steps[place - 2].value))
        elif name == "IMPORT_FROM":
            usage.names.add(value)
        elif name == "MATCH_CLASS":  # Its positions stand for the class's choice of names.
            usage.passed.update(self._steps[place - 1].value)
            usage.names.update([ANY_DATA] if value else [])
        elif name == "BINARY_OP" and value.endswith("="):
            usage.names.add(ITEM_STORE if value == "|=" else IN_PLACE)
        elif name.startswith("FORMAT_") or (name == "BINARY_OP" and self._may_format(place)):
            usage.names.add(TEXT)
        elif name == "CONTAINS_OP" or (name == "COMPARE_OP" and value in ("==", "!=")):
            usage.names.add(EQUALITY)

    def _read_attribute(self, place: int, step: Step) -> None:
        usage, name, before = self._usage, step.value, self._steps[place - 1]
        method, is_store = self._code.co_name, step.name in ATTRIBUTE_STORES
        is_updated = before[:2] == ("COPY", 1)  # As in `x.name += y`, whose store follows a swap.
        receiver = self._receiver(place - is_updated)
        if is_store and method in CONSTRUCTORS and receiver == id(self._code):
            return  # Nothing else has seen the object yet.
        usage.names.add(name)
        if not self._is_routine(name):
            usage.names.update(_IMPLIED_BY_ATTRIBUTE.get(name, ()))
        if name in CONSTRUCTORS and method not in CONSTRUCTORS:
            usage.names.update((ANY_DATA, ANY_STORE, OWN_CLASS))
        if name in ("format", "format_map") and before.name != "LOAD_CONST":
            usage.names.add(ANY_DATA)
        if is_store:
            self._stores.append((name, place))
            usage.names.update([ITEM_STORE] if name in ("flat", "real", "imag", *_SIZES) else [])
        if is_updated or (is_store and before.name != "SWAP"):
            usage.stores.setdefault(name, set()).add(receiver)
        if not is_store:
            usage.loads.setdefault(name, set()).add(receiver)

    def _receiver(self, place: int) -> Receiver:
        name, value = self._steps[place - 1][:2]
        if self._steps[place].is_joined or self._steps[place].name == "LOAD_SUPER_ATTR":
            return None
        if name == "LOAD_FAST" or (name == "LOAD_DEREF" and value in self._code.co_cellvars):
            return self._own_variable(value)
        return value if name in NAMED_LOADS else None

    def _own_variable(self, name: object) -> Receiver:
        is_first = name in self._code.co_varnames[: min(self._code.co_argcount, 1)]
        return id(self._code) if is_first and name not in self._assigned else None

    def _is_routine(self, attribute: str) -> bool:
        """Whether a special method only hands on to its base, or fills or describes its object."""
        method = self._code.co_name
        if attribute == "__class__":
            return method in ("__eq__", "__repr__", "__str__")
        is_same = attribute == method and attribute not in _MUTATORS
        return is_same or (attribute == "__setattr__" and method in CONSTRUCTORS)

    def _may_format(self, place: int) -> bool:
        return self._steps[place].value == "%" and self._steps[place - 1].name not in CONSTANTS

    def _read_load(self, place: int, step: Step) -> None:
        usage, name, following = self._usage, step.value, self._steps[place + 1]
        self._loaded.setdefault(name, place)
        if step.name in GLOBAL_LOADS and not self._reads_builtin(place, name):
            merge_chains(usage.globals, {name: self._chain(place + 1)})
        if following.name in ATTRIBUTE_LOADS and following.value in (*_SIZES, "append"):
            (usage.appended if following.value == "append" else usage.measured).add(name)
        elif following.name in _ATTRIBUTE_USES:
            usage.opened.add(name)
            usage.tested.update([name] if following.value in ("get", "setdefault") else [])
        elif (key := self._key(place)) is not None:
            usage.indexed.setdefault(name, set()).add(key)
        elif self._is_only_tested(place):
            usage.measured.add(name)
        else:
            self._special.get(place, usage.passed).add(name)

    def _is_only_tested(self, place: int) -> bool:
        following, then = self._steps[place + 1 : place + 3]
        is_compared = following[:2] == ("LOAD_CONST", None) and then.name == "IS_OP"
        return is_compared or following.name.startswith("POP_JUMP")

    def _chain(self, place: int) -> Chains | None:
        step = self._steps[place]
        return {step.value: self._chain(place + 1)} if step.name in _ATTRIBUTE_USES else None

    def _reads_builtin(self, place: int, name: str) -> bool:
        """Sees through common calls of some builtins. True if that is all there is to it."""
        usage, end = self._usage, place + 1
        while self._steps[end].name in (*NAMED_LOADS, *CONSTANTS, "LOAD_FAST", "BUILD_TUPLE"):
            end += 1
        steps, call = self._steps[place + 1 : end], self._steps[end]
        if call.name != "CALL" or sum(x.effect for x in steps) != call.value:
            return False
        if name in ("isinstance", "issubclass"):
            self._special |= dict.fromkeys(range(place + 2, end), usage.opened)
        elif name == "len":
            self._special[end - 1] = usage.measured
        elif name == "type" and self._steps[end + 1].value not in ("__name__", "__qualname__"):
            usage.names.add(OWN_CLASS)
        elif name in ("getattr", "hasattr"):
            key = next((x for x in steps[1:] if x.name not in ATTRIBUTE_LOADS), END)
            if key.name == "LOAD_CONST" and isinstance(key.value, str):
                self._loaded.setdefault(key.value, place)
                usage.tested.add(key.value)
                usage.loads.setdefault(key.value, set()).add(None)
                usage.passed.update([key.value] if name == "getattr" else [])
                return not key.value.startswith("__")
        return False

    def _key(self, place: int) -> Index | None:
        """If the value that is loaded here is only indexed, by a constant or a variable."""
        key, use = self._steps[place + 1 : place + 3]
        if use.name not in ("BINARY_SUBSCR", "STORE_SUBSCR") and use[:2] != ("COPY", 2):
            return None
        if key.name in CONSTANTS:
            return Index("constant", key.value) if type(key.value) in (int, str) else None
        if key.name == "LOAD_DEREF" and key.value in self._code.co_freevars:
            return Index("free", key.value)
        if key.name == "LOAD_FAST" and key.value not in self._assigned:
            return Index("local", key.value)
        return Index("global", key.value) if key.name == "LOAD_GLOBAL" else None

    # A memo is a place that is filled if it is found empty, and is never assigned otherwise.

    def _container(self, place: int) -> str | None:
        """The name of what the item that is stored here belongs to."""
        height = 0
        while height < 1 and place > 1 and self._steps[place - 1].name != "SWAP":
            place -= 1
            height += self._steps[place].effect
        owner = self._steps[place - 1]
        return owner.value if height == 1 and owner.name in NAMED_LOADS else None

    def _guards(self) -> Iterator[range]:
        """The places that run only if something is None, false or missing."""
        place_at = partial(bisect_left, [step.offset for step in self._steps])
        for place, (test, jump) in enumerate(pairwise(self._steps), 1):
            is_test = test.name in _EMPTINESS_TESTS or "NONE" in jump.name
            is_test |= test.name == "CALL" and "hasattr" in self._code.co_names
            if not is_test or not jump.name.startswith("POP_JUMP"):
                continue
            subject = self._steps[place - 3 if test.name == "IS_OP" else place - 2]
            subject = test if test.name in NAMED_LOADS else subject
            if test.name == "CHECK_EXC_MATCH":
                self._usage.tested.update(self._loaded)
            elif subject.name in NAMED_LOADS:
                self._usage.tested.add(subject.value)
            end = place_at(jump.value)
            last = self._steps[end - 1]  # What follows an early return, or an `else`, counts too.
            end = place_at(last.value) if last.name == "JUMP_FORWARD" else end
            yield range(place, len(self._steps) if last.name.startswith("RETURN") else end)

    def _updates_variable(self, guard: range) -> bool:
        """Whether it does more than fill something, and so acts differently the first time."""
        first: dict[str, str] = {}
        for step in self._steps[guard.start : guard.stop]:
            if step.name in ("LOAD_FAST", "STORE_FAST"):
                is_read = first.setdefault(step.value, step.name) == "LOAD_FAST"
                if is_read and step.name == "STORE_FAST":
                    return True
        return False

    def _read_memos(self) -> None:
        """A store is a filling if it is the only one, and is guarded or has not read the name."""
        usage, counts = self._usage, Counter(name for name, _ in self._stores)
        guards = list(self._guards())
        for name, place in self._stores:
            if name is None:
                continue
            around = [guard for guard in guards if place in guard]
            is_only = counts[name] == 1 and (name in usage.stores or None not in counts)
            is_blind = self._loaded.get(name, place) >= place
            if not is_only or not (around or is_blind) or any(map(self._updates_variable, around)):
                usage.overwritten.add(name)
            elif around and not usage.tested.isdisjoint(
                x for x, at in self._stores if at in around[-1]
            ):
                usage.tested.add(name)  # It is filled along with one that is tested.
