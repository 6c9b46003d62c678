"""Arrays that cannot be read: those computed with a bad index, and those left half-written."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import TYPE_CHECKING

from tracejit.ir.dtypes import INT64, UINT64
from tracejit.ir.graph import BUFFER, Node
from tracejit.runtime.device import Buffer, Device, Failure
from tracejit.runtime.settings import JitFlag, flag

if TYPE_CHECKING:
    from tracejit.runtime.walk import Walk

# What an array has in place of its buffer, once that has been given away to be updated.
LOST = Buffer()
LOST.shared = False
LOST.failure = Failure(
    RuntimeError,
    "This array was being updated in place by a scatter when the kernel was interrupted, so its "
    "contents are lost. Create it again.",
)


def failure_of(node: Node) -> Failure | None:
    """Why a node's buffer may not be read now, if it has one and may not."""
    failure = node.data.failure if node.op is BUFFER else None
    if failure is not None and failure.kind is IndexError and not flag(JitFlag.BoundsCheck):
        return None
    return failure


def spread(roots: Iterable[Node], own: Callable[[Node], Failure | None]) -> list[Failure | None]:
    """For each root, the failure of any node that it is computed from."""
    found: dict[Node, Failure | None] = {}
    results = []
    for root in roots:
        stack = [root]
        while stack:
            node = stack[-1]
            waiting = [operand for operand in node.operands if operand not in found]
            if waiting:
                stack += waiting
                continue
            inherited = (found[operand] for operand in node.operands)
            found[stack.pop()] = next(filter(None, inherited), None) or own(node)
        results.append(found[root])
    return results


class Record:
    """Where a launch reports bad indices. `Role.FAULTS` gives the layout.

    The host reads and clears it directly, so it must be in memory that both sides can see.
    """

    def __init__(self, device: Device, sites: list[int]) -> None:
        self._sites = sites
        self._buffer = device.allocate(INT64.size * (1 + 2 * len(sites)))
        self._words = device.read(self._buffer, INT64, 1 + 2 * len(sites))
        self._words[:] = 0

    def cleared(self) -> Buffer:
        if self._words[0]:
            self._words[:] = 0
        return self._buffer

    def inspect(self, walk: Walk, results: dict[int, Buffer]) -> Failure | None:
        """Marks the results that depend on a bad index, and gives the failure to raise, if any."""
        if not self._words[0] or not flag(JitFlag.BoundsCheck):
            return None
        reports = zip(self._sites, self._words[1:].reshape(-1, 2).tolist(), strict=True)
        indices = {walk.base + site: index for site, (failed, index) in reports if failed}

        def own(node: Node) -> Failure | None:
            return _bad_index(node, indices[node.stamp]) if node.stamp in indices else None

        failures = spread((walk.nodes[position] for position in results), own)
        for buffer, failure in zip(results.values(), failures, strict=True):
            buffer.failure = failure
        return next(filter(None, failures))


def _bad_index(node: Node, index: int) -> Failure:
    array, indices = node.operands[:2]
    file, line = node.data.location
    index = index % 2**64 if indices.dtype is UINT64 else index
    return Failure(
        IndexError,
        f"{node.data.operation}(): index {index} is out of range for an array of size "
        f"{prod(array.shape)}, at {file}:{line}. Correct the index, or turn its lane off with "
        "active=.",
    )
