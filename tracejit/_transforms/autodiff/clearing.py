"""Which edges a pass clears behind it, and how a later forward pass finds that it needed them.

A reverse pass *spares* the edges that another result still leads through, so that each of several
losses can have its own pass. They only last until the thread's next pass that does not spare them
too. So a tracked value that a program merely logs keeps no more than one step's computation alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence

from tracejit._ops.flat import tracking
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.passes import ancestors
from tracejit.runtime.context import thread


def still_needed(
    order: Sequence[TapeEntry], members: set[TapeEntry], seeds: Collection[TapeEntry]
) -> set[TapeEntry]:
    """The members of a pass that entries outside it depend on, other than through its seeds."""
    first = next((entry for entry in order if any(entry.sources)), None)
    if first is None:
        return set()
    others = set(tracking.tape.since(first)) - members
    shared = {x for entry in others for x in entry.sources if x in members and x not in seeds}
    return {entry for entry in ancestors(shared) & members if any(entry.sources)}


def spare(entries: set[TapeEntry]) -> None:
    """For a pass that has ended. What only the pass before it spared is cleared now."""
    earlier, thread.spared = thread.spared, list(map(weakref.ref, entries))
    if stale := [x for ref in earlier if (x := ref()) is not None and x not in entries]:
        clear([*stale, *[x for x in ancestors(stale) if not any(x.sources)]])


def clear(entries: Iterable[TapeEntry]) -> None:
    """Removes all edges of the entries, among which must be the inputs that they depend on."""
    inputs: list[weakref.ref[TapeEntry]] = []
    for entry in entries:
        if any(sources := entry.sources):
            entry.sources, entry.is_cut, entry.lost = (None,) * len(sources), True, inputs
            entry.saved, entry.data = (), None
        else:
            inputs.append(weakref.ref(entry))


def clear_among(entries: Iterable[TapeEntry], members: set[TapeEntry]) -> None:
    """Removes the edges from the entries, oldest first, to the members of a pass.

    An edge stays if it also carries the derivative by an input that is not in the pass.
    """
    spent: set[TapeEntry | None] = set(members)
    inputs = [weakref.ref(x) for x in members if members.isdisjoint(x.sources)]
    for entry in [x for x in entries if not members.isdisjoint(x.sources)]:
        if not spent.isdisjoint(entry.sources):
            entry.lost = [*_lost(entry), *inputs] if entry.is_cut else inputs
            entry.is_cut = True
        entry.sources = tuple([None if x in spent else x for x in entry.sources])
        if any(entry.sources):
            spent.discard(entry)
        else:
            entry.saved, entry.data = (), None


def _lost(entry: TapeEntry) -> list[weakref.ref[TapeEntry]]:
    return getattr(entry, "lost", [])


def stops_short(order: Sequence[TapeEntry], seeded: Collection[TapeEntry], is_to: bool) -> bool:
    """Whether a forward pass over these entries would need an edge that has been cleared.

    It starts at the `seeded` ones. If it `is_to` some outputs, it should also have started at any
    input of theirs that has a gradient.
    """
    near = [x for entry in order for x in (entry, *entry.sources) if x is not None and x.is_cut]
    if seeded and not is_to and len(order) == len(seeded):  # Nothing uses them any longer.
        later = [x for x in tracking.tape.since(order[0]) if x.is_cut]
        # Results that still have their tangents from an earlier pass are right as they are.
        done = {id(_lost(x)) for x in later if x.grad is not None}
        near += [x for x in later if id(_lost(x)) not in done]
    groups = {id(lost): lost for x in near if x not in seeded and (lost := _lost(x))}
    inputs = {x for lost in groups.values() for reference in lost if (x := reference())}
    if is_to:
        return bool(inputs) and (not seeded or any(x.grad is not None for x in inputs))
    return not inputs.isdisjoint(seeded)
