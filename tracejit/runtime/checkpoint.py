"""Keeps the graph bounded in programs that never evaluate.

Tracing counts operations down, and calls `checkpoint` when it reaches zero. Counting is all that
the hot path pays; the graph is measured only then.
"""

from __future__ import annotations

import contextlib

from tracejit.ir.graph import Node
from tracejit.runtime.device import Device
from tracejit.runtime.evaluate import evaluate, lock, pending_nodes
from tracejit.runtime.walk import Walk

_MOST_NODES = 50_000  # No renderer is split below this.
# A prime, so that each operation of a user's loop takes its turn at being examined.
_INTERVAL = 65_521
_MOST_BYTES = 2**29  # Of buffers that nothing but one graph keeps alive.
_OPERATIONS_AFTER_GROWTH = 8


class _Countdown:
    __slots__ = ("growth", "operations", "repeats")

    def __init__(self) -> None:
        self.operations = _INTERVAL
        self.growth = 0  # Bytes, since the last checkpoint that they caused.
        self.repeats = 0


countdown = _Countdown()


def note_growth(size: int) -> None:
    """For allocators. Big buffers make a graph heavy long before it is long."""
    countdown.growth += size
    if countdown.growth > _MOST_BYTES // 4:
        countdown.growth = countdown.operations = 0
        countdown.repeats = _OPERATIONS_AFTER_GROWTH


def checkpoint(device: Device, node: Node) -> None:
    countdown.repeats = max(countdown.repeats - 1, 0)
    countdown.operations = 0 if countdown.repeats else _INTERVAL
    with contextlib.suppress(MemoryError):  # The program may never need this array whole.
        if _is_heavy([node]):
            evaluate(device, [node])
        elif _is_heavy(pending_nodes(device)):
            evaluate(device, [])
        else:
            return
        device.release_memory()  # Or the next graph could grow into it without being noticed.


def _is_heavy(roots: list[Node]) -> bool:
    with lock:
        walk = Walk(roots)
        walk.forget()
        return not walk.failed and (
            len(walk.nodes) > _MOST_NODES or walk.hoarded_bytes() > _MOST_BYTES
        )
