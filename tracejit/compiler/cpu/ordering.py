"""Reorders a kernel's arithmetic so that fewer values wait in registers.

Outputs are lowered one after another. Where they share loads, as the channels of a filter do, the
first output makes every load, and each loaded value then waits for the others. So the users of a
value that would wait long are moved up to it. Only pure instructions move, within their block.
"""

from __future__ import annotations

from collections import defaultdict

from tracejit.ir import kernel as k
from tracejit.ir.kernel import ROWS, VARYING, Value

_PINNED = k.EFFECTS | {k.LOAD, k.GATHER, k.LOAD_ROWS, k.VARIABLE, k.READ}
_LONG_WAIT = 48  # In instructions.
_MOST_USERS = 6
_MOST_MOVED = 8  # Instructions that may move with each of those users.

Operands = dict[Value, list[Value]]  # For each instruction of a block, those that it uses.


def relieve_registers(block: list[Value], registers: int) -> list[Value]:
    """Reorders a block and those inside it, in place. Gives the outside values that they use."""
    used: dict[Value, dict[Value, None]] = {}
    for value in block:
        used[value] = dict.fromkeys(value.operands)
        for inner in value.blocks:
            used[value].update(dict.fromkeys(relieve_registers(inner, registers)))
    if len(block) > _LONG_WAIT:
        operands = {value: [x for x in used[value] if x in used] for value in block}
        if excess := _excess(block, operands, registers):
            order = _reordered(block, operands)
            if _excess(order, operands, registers) < excess:
                block[:] = order
    return [x for inputs in used.values() for x in inputs if x not in used]


def _excess(order: list[Value], operands: Operands, registers: int) -> int:
    """Register pressure: the live vectors that have no register, summed over all instructions."""
    live, total = set[Value](), 0
    for value in reversed(order):
        live.discard(value)
        live.update([x for x in operands[value] if x.kind is VARYING or x.kind is ROWS])
        total += max(len(live) - registers * 3 // 4, 0)  # Constants need some too.
    return total


def _reordered(block: list[Value], operands: Operands) -> list[Value]:
    place = {value: number for number, value in enumerate(block)}
    waiting: defaultdict[Value, dict[Value, None]] = defaultdict(dict)  # Users, in order.
    for value in block:
        for operand in operands[value]:
            waiting[operand][value] = None
    order: dict[Value, None] = {}

    def missing(user: Value) -> list[Value] | None:
        found, stack = {user}, [user]
        while stack:
            if (value := stack.pop()).op in _PINNED or len(found) > _MOST_MOVED:
                return None
            fresh = [x for x in operands[value] if x not in order and x not in found]
            found.update(fresh)
            stack += fresh
        return sorted(found, key=place.__getitem__)

    def put(values: list[Value], touched: list[Value]) -> None:
        for value in values:
            if value not in order:
                order[value] = None
                for operand in operands[value]:
                    del waiting[operand][value]
                touched += (*operands[value], value)

    for now, value in enumerate(block):
        touched: list[Value] = []
        put([value], touched)
        while touched:
            users = waiting[held := touched.pop()]
            if held.kind in (VARYING, ROWS) and 0 < len(users) <= _MOST_USERS:
                is_long = place[next(iter(users))] > now + _LONG_WAIT
                moves = list(map(missing, users)) if is_long else []
                for moved in moves if None not in moves else ():
                    put(moved or [], touched)
    return list(order)
