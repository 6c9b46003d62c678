"""When to evaluate although nothing has asked for it, for every front end.

- `on_tick`: the graph has grown too large. Each traced operation takes one of the `ticks`, and
  calls it if that is true. That is all that the hot path pays; the graph is measured at every few
  hundredth of those. When debugging or timing, every tick is true, and notes the source line.
- `after_chain`: many operations lead to an array. Scripts step through time without ever calling
  `eval`, and a thousand steps would be one enormous kernel, compiled afresh for each count.
- `before_part`: a loop goes over the parts of an array, and so should find it in memory.
"""

from __future__ import annotations

import contextlib
from typing import Any

from tracejit.compiler.terms import LARGE
from tracejit.ir.graph import SCATTER, Node, is_broadcast
from tracejit.runtime import collector, pending, timing
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.device import Device
from tracejit.runtime.evaluate import evaluate, lock
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.history import occasion
from tracejit.runtime.lines import note_line
from tracejit.runtime.settings import INTERVAL, flag, is_anyone_debugging, ring
from tracejit.runtime.walk import Walk

_MOST_NODES = 50_000  # No renderer is split below this.
# Operations. With `INTERVAL` it has only large factors, so that each operation of a user's loop
# takes its turn at being examined.
_PERIOD = 509 * INTERVAL
_MOST_BYTES = 2**29  # Of buffers that nothing but one graph keeps alive.
_OPERATIONS_AFTER_GROWTH = 8
_TOO_HEAVY = "the graph had grown too large to stay pending"
_WITHOUT_VALUES = JitFlag.SymbolicScope | JitFlag.FreezingScope

LONGEST_CHAIN = 32  # Fusing more gains nothing, since memory has stopped being the limit by then.
# A time step most often begins by reading its state's neighbours, and few arrays are alive there.
LONG_CHAIN = LONGEST_CHAIN // 2
_ACCESS = 2**18  # Elements that can be stored in the time that a lazy access to a part takes.
_MOST_ACCOUNTS = 256

_spent: dict[int, int] = {}  # On lazy accesses, by the id of an array. A stale one is harmless.
_growth = 0  # Bytes, since they last had the graph measured.
_due = 0  # How many of the next operations measure the graph.
_operations = 0  # Since the graph was last measured.


def check_next(operations: int) -> None:
    """Has each of the next few operations measure its graph."""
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


def on_tick(device: Device, node: Node) -> None:
    """Called on a true tick. Evaluates the node's graph if that has grown too large."""
    global _due, _operations
    if is_anyone_debugging():
        ring(True)
        note_line(node)
        _operations += 1
    elif timing.running:
        ring(True)
        collector.make_room(1)
        timing.charge()
        _operations += 1
    else:
        ring(_due > 1)
        collector.make_room(INTERVAL)
        _operations += INTERVAL
    if not _due and _operations < _PERIOD:
        return
    _due, _operations = max(_due - 1, 0), 0
    collector.restore()
    if flag(_WITHOUT_VALUES) or thread.is_in_pass:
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


def store(device: Device, node: Node, reason: str) -> None:
    """Evaluates a node if this thread has values. A large one may never be needed whole."""
    if node.shape[0] < LARGE and not flag(_WITHOUT_VALUES):
        with contextlib.suppress(MemoryError, ScopeError), occasion(reason):
            evaluate(device, [node])


def after_chain(device: Device, node: Node) -> None:
    """Stores a node that ends a long chain of operations, unless it is only a broadcast."""
    if node.operands and not flag(_WITHOUT_VALUES) and not is_broadcast(node):
        store(device, node, "a long chain of operations on arrays of any rank")


def is_worth_storing(array: Any, count: int) -> bool:
    """Whether to store a flat array, of which `count` elements are about to be read or written.

    It is true once its lazy accesses have cost half as much as storing or copying all of it. So a
    loop soon stops making them, and k of them still cost O(k).
    """
    spent = _spent.pop(id(array), 0) + _ACCESS
    if 2 * spent >= array._node.shape[0]:
        return True
    if len(_spent) >= _MOST_ACCOUNTS:
        _spent.clear()
    _spent[id(array)] = spent + count
    return False


def before_part(array: Any, count: int, is_write: bool = False) -> None:
    """Carries out the assignments to parts that such an array is waiting for, once that pays."""
    is_waiting = array._node.op is SCATTER
    if not (is_waiting or is_write) or array._node.entry is not None or flag(_WITHOUT_VALUES):
        return
    if is_worth_storing(array, count) and is_waiting:
        store(array._family.device, array._node, "a loop over the parts of an array")
        _spent[id(array)] = count * is_write
