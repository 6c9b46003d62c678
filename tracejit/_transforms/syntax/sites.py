"""What the rewriter tells the running function about one branch or loop."""

from __future__ import annotations

from typing import NamedTuple

RESULT = "_tj_result"


class Site(NamedTuple):
    """Names are as compiled, so private ones are mangled.

    A *flag* is a variable that is true in the lanes that have not jumped. Code only runs for lanes
    in which all flags are true, and a traced jump clears those of the blocks that it leaves.
    """

    where: str
    used: tuple[str, ...]  # Variables that are read, and so may be changed in place.
    assigned: tuple[str, ...]
    live: tuple[frozenset[str], frozenset[str]]  # After each arm; or in and after a loop.
    excluded: frozenset[str]
    own: frozenset[str]  # Variables that no other function can assign.
    checked: frozenset[str]  # Variables that may be read before they are assigned.
    is_in_try: bool
    flags: tuple[str, ...] = ()  # That jumps in here may clear.
    guard: str | None = None  # The flag of the lanes that run this.
    cleared: tuple[str, ...] = ()  # Flags that are false wherever the guard is.
    endless: bool = False  # Only a jump ends this loop.
    has_pure_test: bool = False  # So any lane may run it.
