"""Keeps the graph bounded in programs that never evaluate.

Tracing counts operations down, and calls `checkpoint` when it reaches zero. Counting is all that
the hot path pays; the graph is measured only then.
"""

from __future__ import annotations

from math import prod

from tracejit.ir.graph import BUFFER, Node
from tracejit.runtime.device import Device
from tracejit.runtime.evaluate import evaluate, lock, preview

_MOST_NODES = 50_000  # No renderer is split below this.
# A prime, so that each operation of a user's loop takes its turn at being examined.
_INTERVAL = 65_521
_MOST_BYTES = 2**29  # Of inputs, beyond which a long graph is evaluated to let them go.
_MANY_INPUTS = 64
_OPERATIONS_AFTER_IMPORT = 8


class _Countdown:
    __slots__ = ("imported", "operations", "repeats")

    def __init__(self) -> None:
        self.operations = _INTERVAL
        self.imported = 0  # Bytes, since the last checkpoint that they caused.
        self.repeats = 0


countdown = _Countdown()


def note_import(size: int) -> None:
    """Large inputs make a graph heavy long before it is long, so they bring checkpoints forward."""
    countdown.imported += size
    if countdown.imported > _MOST_BYTES // 4:
        countdown.imported = countdown.operations = 0
        countdown.repeats = _OPERATIONS_AFTER_IMPORT


def checkpoint(device: Device, node: Node) -> None:
    countdown.repeats = max(countdown.repeats - 1, 0)
    countdown.operations = 0 if countdown.repeats else _INTERVAL
    if _is_heavy(device, node):
        evaluate(device, [node])


def _is_heavy(device: Device, node: Node) -> bool:
    with lock:
        walk = preview(device, [node])
        walk.forget()
    inputs = [prod(n.shape) * n.dtype.size for n in walk.nodes if n.op is BUFFER]
    hoards = len(inputs) > _MANY_INPUTS and sum(inputs) > _MOST_BYTES
    return not walk.failed and (hoards or len(walk.nodes) > _MOST_NODES)
