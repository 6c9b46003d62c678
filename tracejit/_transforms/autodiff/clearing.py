"""Which edges a reverse pass clears behind it.

It *spares* those that another result still leads through, so that each of several losses can have
its own pass. They only last until the thread's next pass that does not spare them too. So a tracked
value that a program merely logs keeps no more than one step's computation alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterable, Sequence

from tracejit._ops.flat import tracking
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._transforms.autodiff.passes import ancestors


class _Thread(threading.local):
    spared: Sequence[weakref.ref[TapeEntry]] = ()


_thread = _Thread()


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
    earlier, _thread.spared = _thread.spared, list(map(weakref.ref, entries))
    clear([x for reference in earlier if (x := reference()) is not None and x not in entries])


def clear(entries: Iterable[TapeEntry]) -> None:
    for entry in entries:
        if any(sources := entry.sources):
            entry.sources, entry.is_cut = (None,) * len(sources), True
            entry.saved, entry.data = (), None
