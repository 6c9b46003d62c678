"""Lets tracing do something now and then, at the cost of one `next(ticks)` for each operation."""

from __future__ import annotations

from typing import Any

INTERVAL = 127  # Operations. They make fewer objects than set off the cycle collector twice.

# Zeros, then ones. Stepping through bytes allocates nothing, unlike counting with an integer. The
# spare ones are for other threads, which may trace on until a checkpoint has rewound it.
ticks: Any = iter(bytes(INTERVAL - 1) + b"\1" * 2**16)


def ring(is_due: bool) -> None:
    """Makes the next tick true, or else the one after a whole interval."""
    ticks.__setstate__(INTERVAL - 1 if is_due else 0)
