"""Arrays that cannot be read: computed with a bad index, left half-written, or symbolic.

A GPU's launch returns before its kernel has run, and later launches may use its results. So from
the first launch that checks indices, the `Journal` lists every launch until the next wait. If a
kernel did report a fault, the list is replayed to find which arrays that has spoiled. A CPU's
launch is settled at once. Callers hold the evaluation lock.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

from tracejit.compiler.terms import Fusion
from tracejit.ir.dtypes import UINT64, DType
from tracejit.ir.graph import BUFFER, CheckedAccess, Node
from tracejit.runtime import timing
from tracejit.runtime.context import JitFlag
from tracejit.runtime.device import Buffer, Device, Failure, Moment
from tracejit.runtime.settings import flag


class ScopeError(RuntimeError):
    """A symbolic loop or branch was asked for something that it cannot do."""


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


def refuse(device: Device, failure: Failure | None) -> None:
    """Raises the failure, if there is one."""
    if failure is not None:
        if device.journal is not None:
            device.journal.count_as_reported(failure)
        raise failure.kind(failure.message)


@contextmanager
def waiting(device: Device) -> Iterator[None]:
    """For a block that waits for a GPU, under the lock. It then raises what kernels reported."""
    if flag(JitFlag.ForbidSynchronization):
        raise RuntimeError(
            "This would wait for the GPU, and JitFlag.ForbidSynchronization is on. Keep the value "
            "in an array, or turn the flag off."
        )
    timing.charge()
    yield
    timing.charge("waiting")
    if device.journal is not None:
        device.journal.settle()
        device.journal.raise_unreported()


def spread(roots: Iterable[Node]) -> list[Failure | None]:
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
            found[stack.pop()] = next(filter(None, inherited), None) or failure_of(node)
        results.append(found[root])
    return results


_TRIM_INTERVAL = 256  # Launches. A program that never waits must not grow the journal for ever.


class FaultRecord:
    """Where one launch reports bad indices. `Role.FAULTS` gives the layout."""

    def __init__(self, device: Device, sites: int) -> None:
        self.site_count = sites
        self.buffer, self.words = device.allocate_visible(1 + 2 * sites)
        self.words[:] = 0


class _Unreported(threading.local):
    def __init__(self) -> None:
        self.failures: list[Failure] = []  # At most one, for the next wait of this thread.


class _Entry(NamedTuple):
    fusion: Fusion
    # By term. An object has one plain weak reference, so these still tell dead buffers apart.
    buffers: dict[int, weakref.ref[Buffer]]
    record: FaultRecord | None
    sites: dict[int, CheckedAccess]  # By term, in the order of the record.
    unreported: list[Failure]

    @property
    def has_fault(self) -> bool:
        return self.record is not None and bool(self.record.words[0])


class Journal:
    """A device's launches since its last wait, from the first one that checks indices."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.entries: list[_Entry] = []
        self.is_ahead = False  # It may list launches that a batch is still holding back.
        self._trims: deque[tuple[Moment, int]] = deque()  # With the entries since the last one.
        self._untrimmed = 0
        self._spare: defaultdict[int, list[FaultRecord]] = defaultdict(list)
        self._unreported = _Unreported()

    def take_record(self, sites: int) -> FaultRecord:
        spare = self._spare[sites]
        return spare.pop() if spare else FaultRecord(self._device, sites)

    def add(
        self,
        fusion: Fusion,
        buffers: dict[int, Buffer],
        record: FaultRecord | None,
        sites: dict[int, CheckedAccess],
    ) -> None:
        sites = sites if flag(JitFlag.BoundsCheck) else {}
        references = {term: weakref.ref(buffer) for term, buffer in buffers.items()}
        self.entries.append(_Entry(fusion, references, record, sites, self._unreported.failures))
        self._untrimmed += 1
        if not self._device.gpu:
            self.settle()

    def trim(self) -> None:
        """Now and then, drops the launches that have finished. It waits only if one has a fault.

        This comes before a walk, so that no plan goes on to use a buffer that is marked here.
        """
        if self.entries and flag(JitFlag.LaunchBlocking):
            self._device.wait()
            self.settle()
        if self._untrimmed < _TRIM_INTERVAL:
            return
        self._trims.append((self._device.mark(), self._untrimmed))
        self._untrimmed = 0
        while self._trims and self._trims[0][0].has_passed():
            count = self._trims.popleft()[1]
            if any(entry.has_fault for entry in self.entries[:count]):
                self._device.wait()
                self.settle()
            else:
                self._drop(count)
        if all(entry.record is None for entry in self.entries):
            self.settle()

    def _drop(self, count: int) -> None:
        dropped, self.entries = self.entries[:count], self.entries[count:]
        for entry in dropped:
            if entry.record is not None:
                if entry.has_fault:
                    entry.record.words[:] = 0
                self._spare[entry.record.site_count].append(entry.record)

    def settle(self) -> None:
        """Marks every spoiled buffer. Every launch with a record must have finished."""
        if self.is_ahead:
            raise RuntimeError(
                "Cannot wait for the GPU while this thread is replaying a frozen function, as from "
                "a signal handler or a finaliser. Set a flag there, and read the array afterwards."
            )
        self._trims.clear()
        self._untrimmed = 0
        spoiled: dict[int, Failure] = {}  # By the identity of a weak reference.
        for entry in self.entries:
            if spoiled or entry.has_fault:
                _replay(entry, spoiled)
        self._drop(len(self.entries))

    def count_as_reported(self, failure: Failure) -> None:
        if failure in self._unreported.failures:
            self._unreported.failures.clear()

    def raise_unreported(self) -> None:
        failures = self._unreported.failures
        if failures and flag(JitFlag.BoundsCheck):
            first = failures.pop()
            raise first.kind(first.message)


def _replay(entry: _Entry, spoiled: dict[int, Failure]) -> None:
    """Marks a launch's outputs that depend on a bad index, its own or one in `spoiled`."""
    terms = entry.fusion.terms
    # An output that is updated in place counts as an input too.
    own = {term: spoiled.get(id(reference)) for term, reference in entry.buffers.items()}
    if entry.record is not None:
        reports = entry.record.words[1:].reshape(-1, 2).tolist()
        for (term, site), (failed, index) in zip(entry.sites.items(), reports, strict=False):
            if failed and not own.get(term):
                own[term] = _bad_index(
                    site, index, terms[terms[term].operands[1]].dtype, terms[term].row_length
                )
    failures: list[Failure | None] = []
    for position in range(len(terms)):
        inherited = (failures[operand] for operand in terms[position].operands)
        failures.append(next(filter(None, inherited), None) or own.get(position))
    for position in entry.fusion.outputs:
        if failure := failures[position]:
            if not entry.unreported and failure not in spoiled.values():
                entry.unreported.append(failure)
            reference = entry.buffers[position]
            spoiled[id(reference)] = failure
            if (buffer := reference()) is not None:
                buffer.failure = failure


def _bad_index(site: CheckedAccess, index: int, dtype: DType, row_length: int) -> Failure:
    access, shape = site
    assert access.location is not None
    file, line = access.location
    if access.complaint is not None:
        kind, problem, way_out = access.complaint
        problem = problem.replace("{}", str(index - 2))
        return Failure(kind, f"{access.operation}(): {problem}, at {file}:{line}. {way_out}")
    index, size = index % 2**64 if dtype is UINT64 else index, prod(shape) // row_length
    length = 1 if access.wraps else max(row_length, access.guarded_row)  # NumPy's rows are complex.
    extent = f"an array of size {size}" if length == 1 else f"{size} rows of {length} elements"
    way_out = "mask it out first" if access.wraps else "turn its lane off with active="
    return Failure(
        IndexError,
        f"{access.operation}(): index {index} is out of range for {extent}, at {file}:{line}. "
        f"Correct the index, or {way_out}.",
    )
