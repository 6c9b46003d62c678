"""Keeps a value whole when a symbolic body scatters its parts one by one.

Lanes run in no promised order, so any lane that writes to an index may count as the last to do so.
The first to come claims the index until the outermost region ends, and the others stay away.
"""

from __future__ import annotations

from typing import Any

from tracejit.arrays import scopes, writes
from tracejit.arrays.base import common_shape, record
from tracejit.arrays.create import zeros
from tracejit.ir.dtypes import UINT64
from tracejit.ir.graph import IOTA


def lane_numbers(operation: str, scope: scopes.Scope, *arrays: Any) -> Any:
    shape = common_shape(operation, scope.mask, *[x._node for x in arrays])
    lane = record(scope.construct.family[UINT64], IOTA, shape, (), UINT64)
    lane._node.stamp = scope.mask.stamp  # As part of the body, it widens if the region does.
    return lane


def sole_writers(
    operation: str, scope: scopes.Scope, part: Any, size: int, index: Any, active: Any
) -> Any:
    """The `active` lanes that own their index. `part` is a flat array of the target.

    A lane with a bad index stays on, for the scatter itself to report.
    """
    with scopes.lock:
        target = scopes.target_of(operation, scope, part)
    if target.owners is None:
        target.owners = zeros(scope.construct.family[UINT64], size)
        scopes.take_over(scope, target.owners, target.owners._node)
    name = lane_numbers(operation, scope, index, active) + 1
    found = writes.compare_swap(operation, target.owners, 0, name, index, active, checked=False)
    return active & ((found == 0) | (found == name))
