"""Keeps the objects of a pending graph from setting off Python's cycle collector.

They form no cycles, and yet it would go through each of them about seven times, which takes longer
than tracing does. So its first threshold is raised by as many objects as tracing makes, and is put
back by the next evaluation. Other garbage is collected about as soon as if nodes were not objects.
"""

from __future__ import annotations

import gc

_OBJECTS_PER_OPERATION = 12  # With a tape entry, and the keys of a pass and a plan.

raised: list[tuple[int, int]] = []  # If it is raised: from what, and to what.


def make_room(operations: int) -> None:
    """Raises the threshold for so many operations. One that the user sets meanwhile is kept."""
    now = gc.get_threshold()[0]
    if now:
        own = next((own for own, ours in raised if ours == now), now)
        raised[:] = [(own, higher := min(now + operations * _OBJECTS_PER_OPERATION, 2**31 - 1))]
        gc.set_threshold(higher)


def restore() -> None:
    """Puts the threshold back, unless someone else has changed it."""
    for own, ours in raised[:]:
        if gc.get_threshold()[0] == ours:
            gc.set_threshold(own)
    raised.clear()
