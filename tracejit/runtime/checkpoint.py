"""Keeps the graph bounded in programs that never evaluate.

Each traced operation takes one of the `ticks`, and calls `checkpoint` if it is true. That is all
that the hot path pays; the graph is measured at every few hundredth of those. Under `JitFlag.Debug`
every tick is true, and notes the operation's source line.
"""

from __future__ import annotations

import contextlib

from tracejit.ir.graph import Node
from tracejit.runtime import collector, pending, recorder
from tracejit.runtime.device import Device
from tracejit.runtime.evaluate import evaluate, lock
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.history import occasion
from tracejit.runtime.lines import note_line
from tracejit.runtime.settings import JitFlag, flag, is_anyone_debugging
from tracejit.runtime.ticks import INTERVAL, ring
from tracejit.runtime.walk import Walk

_MOST_NODES = 50_000  # No renderer is split below this.
# Operations. With `INTERVAL` it has only large factors, so that each operation of a user's loop
# takes its turn at being examined.
_PERIOD = 509 * INTERVAL
_MOST_BYTES = 2**29  # Of buffers that nothing but one graph keeps alive.
_OPERATIONS_AFTER_GROWTH = 8
_TOO_HEAVY = "the graph had grown too large to stay pending"

_growth = 0  # Bytes, since the last checkpoints that they caused.
_due = 0  # How many of the next operations are checkpoints.
_operations = 0  # Since the graph was last measured.


def check_next(operations: int) -> None:
    """Makes a checkpoint of each of the next few operations."""
    global _due
    _due = operations
    ring(True)


def note_growth(size: int) -> None:
    """For allocators. Big buffers make a graph heavy long before it is long."""
    global _growth
    _growth += size
    if _growth > _MOST_BYTES // 4:
        _growth = 0
        check_next(_OPERATIONS_AFTER_GROWTH)


def checkpoint(device: Device, node: Node) -> None:
    global _due, _operations
    if is_anyone_debugging():
        ring(True)
        note_line(node)
        _operations += 1
    else:
        ring(_due > 1)
        collector.make_room(INTERVAL)
        _operations += INTERVAL
    if not _due and _operations < _PERIOD:
        return
    _due, _operations = max(_due - 1, 0), 0
    collector.restore()
    if flag(JitFlag.SymbolicScope | JitFlag.FreezingScope) or recorder.thread.is_in_pass:
        return
    # The program may never need this array whole, and hears of misuse once it does.
    with contextlib.suppress(MemoryError, ScopeError), occasion(_TOO_HEAVY):
        if _is_heavy([node]):
            evaluate(device, [node])
        elif _is_heavy(pending.nodes(device)):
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
