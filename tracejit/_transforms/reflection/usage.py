"""What some code names, and what it does with each name. `bytecode` finds that out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
