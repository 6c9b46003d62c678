"""Static analysis of bytecode: which names a function uses, and what it does with their values.

The analysis is conservative: a pattern that is not recognised counts as any use of the value.
`instructions_of` hides the differences between versions of Python. Start at `usage_of`.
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
from typing import Any, Literal, NamedTuple

from tracejit.runtime.interrupts import WeakTable

# Pseudo-names in `Usage.names`. Each stands for something that code does without naming it.
ANY_DATA = "<any data>"  # Reads any data attribute, as `vars` and `copy` do.
ANY_MEMBER = "<any member>"  # Reads any attribute or method, as `getattr` does.
ANY_STORE = "<any store>"
ANY_GLOBAL = "<any global>"
ITEM_STORE = "<item store>"  # May change a container or a NumPy array.
IN_PLACE = "<in place>"  # Has an operator such as `+=`.
TEXT = "<text>"  # Formats values, which calls `__repr__` and its kin.
EQUALITY = "<equality>"
OWN_CLASS = "<own class>"  # May make another instance of an object's class.
REFLECTIVE = (ANY_DATA, ANY_MEMBER, ANY_GLOBAL)

CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
GENERATED = "_tj_"  # The prefix of variables that `@syntax` generates. They are not user state.

# A trie of attribute accesses: `a.b.c` is {"a": {"b": {"c": None}}}. None stands for any use.
Chains = dict[str, "Chains | None"]
# The `x` in `x.attribute`: its name; or if it is a first parameter such as `self`, the id of the
# function's code; or None if it could be any object.
Receiver = str | int | None


class Index(NamedTuple):
    """The key in `container[key]`."""

    kind: Literal["constant", "global", "free", "local"]
    value: Any  # The constant, or the variable's name.


@dataclass(slots=True)
class Usage:
    """What some code names, and how. Keys and members are attributes, globals or free variables."""

    names: set[str] = field(default_factory=set)  # Of attributes. Strings count, for `getattr`.
    globals: Chains = field(default_factory=dict)
    imports: set[tuple[str, int]] = field(default_factory=set)  # Modules, with their levels.
    loads: dict[str, set[Receiver]] = field(default_factory=dict)
    stores: dict[str, set[Receiver]] = field(default_factory=dict)
    # These two identify lazily filled caches. The name of a container covers its items too.
    tested: set[str] = field(default_factory=set)  # Code asks whether it is empty.
    overwritten: set[str] = field(default_factory=set)  # It may be assigned when not empty.
    # What code does with the value that a name holds.
    passed: set[str] = field(default_factory=set)  # It is used whole: as an argument, or called.
    opened: set[str] = field(default_factory=set)  # An attribute is taken, but for those below.
    measured: set[str] = field(default_factory=set)  # Its length, shape or truth is taken.
    appended: set[str] = field(default_factory=set)
    indexed: dict[str, set[Index]] = field(default_factory=dict)

    def include(self, other: Usage) -> None:
        """Merges in `other`, except what is per function: `globals`, `imports` and index keys."""
        for part in ("names", "tested", "overwritten", "passed", "opened", "measured", "appended"):
            getattr(self, part).update(getattr(other, part))
        for ours, theirs in ((self.loads, other.loads), (self.stores, other.stores)):
            for name, receivers in theirs.items():
                ours.setdefault(name, set()).update(receivers)
        for name in other.indexed:
            self.indexed.setdefault(name, set())

    @property
    def is_reflective(self) -> bool:
        """Whether the code may access attributes or globals by computed names."""
        return not self.names.isdisjoint(REFLECTIVE)


def includes(chains: Chains, others: Chains) -> bool:
    """Whether `chains` covers every access in `others`."""
    for name, further in others.items():
        if name not in chains:
            return False
        known = chains[name]
        if known is not None and (further is None or not includes(known, further)):
            return False
    return True


def merge_chains(chains: Chains, more: Chains) -> None:
    """Adds the accesses in `more` to `chains`, in place."""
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


class Instruction(NamedTuple):
    """A bytecode instruction, normalised across versions of Python."""

    name: str
    value: Any
    effect: int = 0  # On the height of the stack.
    offset: int = 2**62
    line: int | None = None
    is_jump_target: bool = False


END = Instruction("", None)


def instructions_of(code: CodeType) -> Iterator[Instruction]:
    """The instructions of `code`, with superinstructions split and no-ops dropped."""
    effect, is_jump_target = 0, False
    for each in dis.get_instructions(code):
        name, value = each.opname.replace("_BORROW", "").replace("_CHECK", ""), each.argval
        effect += dis.stack_effect(each.opcode, each.arg, jump=False)
        is_jump_target |= each.is_jump_target
        if name in _IGNORED:
            continue
        line = each.positions and each.positions.lineno
        instr = Instruction(name, value, effect, each.offset, line, is_jump_target)
        effect, is_jump_target = 0, False
        if name.endswith(("_LOAD_FAST", "_STORE_FAST")):  # Two in one.
            second = "LOAD_FAST" if name.endswith("_LOAD_FAST") else "STORE_FAST"
            own = 1 if second == "LOAD_FAST" else -1
            yield instr._replace(
                name=name[: -len(second) - 1], value=value[0], effect=instr.effect - own
            )
            yield instr._replace(name=second, value=value[1], effect=own, is_jump_target=False)
        elif name == "BINARY_OP":
            yield instr._replace(
                name="BINARY_SUBSCR" if each.argrepr == "[]" else name, value=each.argrepr
            )
        else:
            yield instr


def strings_in(constant: object) -> Iterator[str]:
    """The strings in a constant, and the words of those that may be format strings."""
    if isinstance(constant, str):
        yield constant
        if "{" in constant:  # `str.format` takes attributes.
            yield from "".join(x if x.isalnum() or x == "_" else " " for x in constant).split()
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from strings_in(item)


def loads_in(code: CodeType) -> Iterator[tuple[str, int | None]]:
    """The name and line of each global, free variable and attribute that `code` loads.

    String constants count if `getattr` may receive them. Loads that only feed a `raise` do not.
    """
    instrs = list(instructions_of(code))
    has_strings = "getattr" in code.co_names or any(x.name == "MATCH_CLASS" for x in instrs)
    raising: set[int] = set()  # The offsets from which every path raises, on the same line.
    for following, instr in pairwise([END, *reversed(instrs)]):
        falls = following.offset in raising and following.line == instr.line
        if "JUMP" in instr.name:
            target = instrs[bisect_left(instrs, instr.value, key=attrgetter("offset"))]
            falls = target.offset in raising and (falls or instr.name == "JUMP_FORWARD")
        if instr.name == "RAISE_VARARGS" or (falls and not instr.name.startswith("RETURN")):
            raising.add(instr.offset)
        elif instr.name in NAMED_LOADS or (has_strings and instr.name == "LOAD_CONST"):
            yield from [(name, instr.line) for name in strings_in(instr.value)]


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
    """The usage of `code` and its nested functions. The result is cached: do not change it."""
    return _usages.find(code) or _usages.put(code, _Analyser(code).read())


class _Analyser:
    """Computes the `Usage` of one code object. `at` is always the index of an instruction."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._usage = code, Usage()
        self._instrs = [*instructions_of(code), END, END, END]
        self._assigned = {x.value for x in self._instrs if x.name in ("STORE_FAST", "STORE_DEREF")}
        self._stores: list[tuple[str | None, int]] = []  # Names, if known, and indices.
        self._loaded: dict[str, int] = {}  # The index of each name's first load.
        self._builtin_uses: dict[int, set[str]] = {}  # For builtins' arguments: the set to join.

    def read(self) -> Usage:
        usage = self._usage
        for constant in self._code.co_consts:
            usage.names.update(strings_in(constant))
        if "out" in usage.names:
            usage.names.add(ITEM_STORE)
        for at, instr in enumerate(self._instrs):
            if not (isinstance(instr.value, str) and instr.value.startswith(GENERATED)):
                self._read_instruction(at, instr)
        self._classify_stores()
        for constant in self._code.co_consts:
            if isinstance(constant, CodeType):
                self._include(constant)
        return usage

    def _include(self, code: CodeType) -> None:
        """Merges in the usage of a nested function, translated to this function's variables."""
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

    def _read_instruction(self, at: int, instr: Instruction) -> None:
        usage, (name, value, *_) = self._usage, instr
        if name in _ATTRIBUTE_USES:
            self._read_attribute(at, instr)
        if name in NAMED_LOADS or (name == "LOAD_FAST" and value == "self"):
            self._read_load(at, instr)
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            name in ("STORE_DEREF", "DELETE_DEREF") and value in self._code.co_freevars
        ):
            usage.stores.setdefault(value, set()).add(None)
            self._stores.append((value, at))
            merge_chains(usage.globals, {value: {}} if name.endswith("GLOBAL") else {})
        elif name in _ITEM_STORES:
            usage.names.add(ITEM_STORE)
            self._stores.append((self._container(at), at))
        elif name == "IMPORT_NAME":
            usage.imports.add((value, self._instrs[at - 2].value))
        elif name == "IMPORT_FROM":
            usage.names.add(value)
        elif name == "MATCH_CLASS":  # Its positions stand for the class's choice of names.
            usage.passed.update(self._instrs[at - 1].value)
            usage.names.update([ANY_DATA] if value else [])
        elif name == "BINARY_OP" and value.endswith("="):
            usage.names.add(ITEM_STORE if value == "|=" else IN_PLACE)
        elif name.startswith("FORMAT_") or (name == "BINARY_OP" and self._may_format(at)):
            usage.names.add(TEXT)
        elif name == "CONTAINS_OP" or (name == "COMPARE_OP" and value in ("==", "!=")):
            usage.names.add(EQUALITY)

    def _read_attribute(self, at: int, instr: Instruction) -> None:
        usage, name, before = self._usage, instr.value, self._instrs[at - 1]
        method, is_store = self._code.co_name, instr.name in ATTRIBUTE_STORES
        is_updated = before[:2] == ("COPY", 1)  # As in `x.name += y`, whose store follows a swap.
        receiver = self._receiver(at - is_updated)
        if is_store and method in CONSTRUCTORS and receiver == id(self._code):
            return  # Nothing else has seen the object yet.
        usage.names.add(name)
        if not self._is_boilerplate(name):
            usage.names.update(_IMPLIED_BY_ATTRIBUTE.get(name, ()))
        if name in CONSTRUCTORS and method not in CONSTRUCTORS:
            usage.names.update((ANY_DATA, ANY_STORE, OWN_CLASS))
        if name in ("format", "format_map") and before.name != "LOAD_CONST":
            usage.names.add(ANY_DATA)
        if is_store:
            self._stores.append((name, at))
            usage.names.update([ITEM_STORE] if name in ("flat", "real", "imag", *_SIZES) else [])
        if is_updated or (is_store and before.name != "SWAP"):
            usage.stores.setdefault(name, set()).add(receiver)
        if not is_store:
            usage.loads.setdefault(name, set()).add(receiver)

    def _receiver(self, at: int) -> Receiver:
        """The object whose attribute the instruction at `at` uses."""
        name, value = self._instrs[at - 1][:2]
        if self._instrs[at].is_jump_target or self._instrs[at].name == "LOAD_SUPER_ATTR":
            return None
        if name == "LOAD_FAST" or (name == "LOAD_DEREF" and value in self._code.co_cellvars):
            return self._own_variable(value)
        return value if name in NAMED_LOADS else None

    def _own_variable(self, name: object) -> Receiver:
        """The receiver for a local: known only for a first parameter that is never assigned."""
        is_first = name in self._code.co_varnames[: min(self._code.co_argcount, 1)]
        return id(self._code) if is_first and name not in self._assigned else None

    def _is_boilerplate(self, attribute: str) -> bool:
        """Whether a special method merely calls its base's, or fills or describes `self`."""
        method = self._code.co_name
        if attribute == "__class__":
            return method in ("__eq__", "__repr__", "__str__")
        is_same = attribute == method and attribute not in _MUTATORS
        return is_same or (attribute == "__setattr__" and method in CONSTRUCTORS)

    def _may_format(self, at: int) -> bool:
        """Whether the operator at `at` may be the `%` that formats strings."""
        return self._instrs[at].value == "%" and self._instrs[at - 1].name not in CONSTANTS

    def _read_load(self, at: int, instr: Instruction) -> None:
        """Classifies a loaded name by what the next instructions do with its value."""
        usage, name, following = self._usage, instr.value, self._instrs[at + 1]
        self._loaded.setdefault(name, at)
        if instr.name in GLOBAL_LOADS and not self._reads_builtin(at, name):
            merge_chains(usage.globals, {name: self._chain(at + 1)})
        if following.name in ATTRIBUTE_LOADS and following.value in (*_SIZES, "append"):
            (usage.appended if following.value == "append" else usage.measured).add(name)
        elif following.name in _ATTRIBUTE_USES:
            usage.opened.add(name)
            usage.tested.update([name] if following.value in ("get", "setdefault") else [])
        elif (key := self._key(at)) is not None:
            usage.indexed.setdefault(name, set()).add(key)
        elif self._is_only_tested(at):
            usage.measured.add(name)
        else:
            self._builtin_uses.get(at, usage.passed).add(name)

    def _is_only_tested(self, at: int) -> bool:
        following, then = self._instrs[at + 1 : at + 3]
        is_compared = following[:2] == ("LOAD_CONST", None) and then.name == "IS_OP"
        return is_compared or following.name.startswith("POP_JUMP")

    def _chain(self, at: int) -> Chains | None:
        """The run of attribute accesses that starts at `at`."""
        instr = self._instrs[at]
        return {instr.value: self._chain(at + 1)} if instr.name in _ATTRIBUTE_USES else None

    def _reads_builtin(self, at: int, name: str) -> bool:
        """Analyses a simple call of `len`, `isinstance`, `type`, `getattr` or their kin.

        Returns True if the builtin itself can then be ignored, as in `getattr(x, "constant")`.
        """
        usage, end = self._usage, at + 1
        while self._instrs[end].name in (*NAMED_LOADS, *CONSTANTS, "LOAD_FAST", "BUILD_TUPLE"):
            end += 1
        instrs, call = self._instrs[at + 1 : end], self._instrs[end]
        if call.name != "CALL" or sum(x.effect for x in instrs) != call.value:
            return False
        if name in ("isinstance", "issubclass"):
            self._builtin_uses |= dict.fromkeys(range(at + 2, end), usage.opened)
        elif name == "len":
            self._builtin_uses[end - 1] = usage.measured
        elif name == "type" and self._instrs[end + 1].value not in ("__name__", "__qualname__"):
            usage.names.add(OWN_CLASS)
        elif name in ("getattr", "hasattr"):
            key = next((x for x in instrs[1:] if x.name not in ATTRIBUTE_LOADS), END)
            if key.name == "LOAD_CONST" and isinstance(key.value, str):
                self._loaded.setdefault(key.value, at)
                usage.tested.add(key.value)
                usage.loads.setdefault(key.value, set()).add(None)
                usage.passed.update([key.value] if name == "getattr" else [])
                return not key.value.startswith("__")
        return False

    def _key(self, at: int) -> Index | None:
        """The key, if the value loaded at `at` is only indexed, by a constant or a variable."""
        key, use = self._instrs[at + 1 : at + 3]
        if use.name not in ("BINARY_SUBSCR", "STORE_SUBSCR") and use[:2] != ("COPY", 2):
            return None
        if key.name in CONSTANTS:
            return Index("constant", key.value) if type(key.value) in (int, str) else None
        if key.name == "LOAD_DEREF" and key.value in self._code.co_freevars:
            return Index("free", key.value)
        if key.name == "LOAD_FAST" and key.value not in self._assigned:
            return Index("local", key.value)
        return Index("global", key.value) if key.name == "LOAD_GLOBAL" else None

    # The rest recognises memos: names that are filled when found empty, and not assigned otherwise.

    def _container(self, at: int) -> str | None:
        """The name of `x`, for the `x[key] = value` at `at`. None if it is unknown."""
        height = 0
        while height < 1 and at > 1 and self._instrs[at - 1].name != "SWAP":
            at -= 1
            height += self._instrs[at].effect
        owner = self._instrs[at - 1]
        return owner.value if height == 1 and owner.name in NAMED_LOADS else None

    def _guarded_ranges(self) -> Iterator[range]:
        """The ranges of instructions that run only if something is None, false or missing."""
        index_of = partial(bisect_left, [instr.offset for instr in self._instrs])
        for at, (test, jump) in enumerate(pairwise(self._instrs), 1):
            is_test = test.name in _EMPTINESS_TESTS or "NONE" in jump.name
            is_test |= test.name == "CALL" and "hasattr" in self._code.co_names
            if not is_test or not jump.name.startswith("POP_JUMP"):
                continue
            subject = self._instrs[at - 3 if test.name == "IS_OP" else at - 2]
            subject = test if test.name in NAMED_LOADS else subject
            if test.name == "CHECK_EXC_MATCH":
                self._usage.tested.update(self._loaded)
            elif subject.name in NAMED_LOADS:
                self._usage.tested.add(subject.value)
            end = index_of(jump.value)
            last = self._instrs[end - 1]  # What follows an early return, or an `else`, counts too.
            end = index_of(last.value) if last.name == "JUMP_FORWARD" else end
            yield range(at, len(self._instrs) if last.name.startswith("RETURN") else end)

    def _updates_variable(self, guard: range) -> bool:
        """Whether a guarded range reads and then assigns a local, as no mere memo would."""
        first: dict[str, str] = {}
        for instr in self._instrs[guard.start : guard.stop]:
            if instr.name in ("LOAD_FAST", "STORE_FAST"):
                is_read = first.setdefault(instr.value, instr.name) == "LOAD_FAST"
                if is_read and instr.name == "STORE_FAST":
                    return True
        return False

    def _classify_stores(self) -> None:
        """Marks each stored name as `overwritten`, unless the store only fills a memo.

        A filling is the name's only store, and is guarded or precedes every load of the name.
        """
        usage, counts = self._usage, Counter(name for name, _ in self._stores)
        guards = list(self._guarded_ranges())
        for name, at in self._stores:
            if name is None:
                continue
            around = [guard for guard in guards if at in guard]
            is_only = counts[name] == 1 and (name in usage.stores or None not in counts)
            is_blind = self._loaded.get(name, at) >= at
            if not is_only or not (around or is_blind) or any(map(self._updates_variable, around)):
                usage.overwritten.add(name)
            elif around and not usage.tested.isdisjoint(
                x for x, at in self._stores if at in around[-1]
            ):
                usage.tested.add(name)  # It is filled along with one that is tested.
