"""The steps of a plan: a kernel with its buffers and arguments, or a call of a library.

Start at `Launch.run`. A *replica* is a copy of a step that a frozen function runs on other buffers,
with the program, the sizes and the scalars that the original last had.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from tracejit.compiler.steps import ScheduledKernel
from tracejit.compiler.terms import Fusion, Graph, Term
from tracejit.ir import graph as g
from tracejit.ir import sizes as formulas
from tracejit.ir.graph import BUFFER, CALL, Node, Routine
from tracejit.ir.kernel import Role
from tracejit.runtime import faults, history, timing
from tracejit.runtime.context import JitFlag, thread
from tracejit.runtime.device import Batch, Buffer, Device, Job, NotStartedError, Runner, Span
from tracejit.runtime.faults import FaultRecord, Journal
from tracejit.runtime.programs import Variants
from tracejit.runtime.settings import LOGGING, REPORTING, flag, process
from tracejit.runtime.walk import Frame

_KEPT_SCRATCH = 1024  # Bytes. Allocating so few would cost as much as the kernel.
_BLOCKING = int(JitFlag.LaunchBlocking)


def picker(slots: list[int]) -> Callable[[list[bytes]], object]:
    """A fast function that takes these items out of a list of scalars."""
    return itemgetter(*slots) if slots else itemgetter(slice(0))


def commit(nodes: list[Node], results: dict[int, Buffer]) -> None:
    """Turns the nodes at those positions into buffers, which frees the graph behind them."""
    for position in results:
        node = nodes[position]
        node.data = results[position]
        node.op = BUFFER
        node.operands = ()


class Launch:
    """One kernel of a plan. It remembers the program and the sizes that it last ran with."""

    __slots__ = (
        "_allocate", "_baked", "_buffer_terms", "_checked", "_journal", "_kept_scratch", "_on_gpu",
        "_pick_baked", "_record", "_runner", "_scalar_slots", "_size_slots", "arguments",
        "baked_slots", "buffers", "cut", "device", "domain", "donors", "finished", "inputs",
        "is_replica", "members", "outputs", "program", "scratch", "stale", "variants",
    )  # fmt: skip

    _runner: Runner
    _record: FaultRecord | None  # One that is known to be clear.

    def __init__(
        self,
        device: Device,
        step: ScheduledKernel,
        variants: Variants,
        graph: Graph,
        slots: dict[int, int],
    ) -> None:
        self.device, self.variants, self.members = device, variants, step.members
        self.domain, self.cut, self._allocate = step.domain, step.cut, device.allocate
        self._journal = device.journal = device.journal or Journal(device)
        self._on_gpu = device.gpu
        terms = step.fusion.terms
        self.outputs = [step.members[term] for term in step.fusion.outputs]
        self.inputs = [p for p, term in zip(step.members, terms, strict=True) if term.op is BUFFER]
        self.finished: list[int] = []  # Nodes that no later launch needs.
        self._scalar_slots = {t: slots[p] for t, p in enumerate(step.members) if p in slots}
        self._size_slots = [graph.sizes[position] for position in step.members]
        self.donors = {}  # For an output that is updated in place, whose buffer it takes.
        for output in step.fusion.outputs:
            first = terms[step.fusion.chain(output)[0]]
            if first.op in g.EFFECTS and first.attribute.in_place:
                self.donors[step.members[output]] = step.members[first.operands[0]]
        # The scalars that the program has compiled in. There is no program yet, so none match.
        self._pick_baked = picker([])
        self._baked: object = None
        self.stale = True  # The sizes have changed.
        self.is_replica = False

    def run(self, frame: Frame, nodes: list[Node]) -> None:
        """Launches the kernel, and gives its output nodes their buffers.

        This is a hot path, where even an empty loop costs. Only for a replica do the `nodes` differ
        from the frame's.
        """
        if not self.is_replica:
            if self._pick_baked(frame.scalars) != self._baked:
                self._specialise(frame)
            if self.stale:
                self._resize(frame)
        results, buffers, allocate = {}, [], self._allocate
        for position, size in self.buffers:
            if size is None:
                buffers.append(nodes[position].data)
            else:
                results[position] = buffer = allocate(size)
                buffers.append(buffer)
        if self.scratch:
            buffers += self._kept_scratch or map(allocate, self.scratch)
        record = None
        if self._checked:
            record = self._record or self._journal.take_record(len(self._checked))
            self._record = None
            buffers.append(record.buffer)
        arguments = self.argument_bytes(frame.scalars) if self.arguments else ()
        if self.donors:  # If the kernel is interrupted, their old contents are gone.
            for position, donor in self.donors.items():
                results[position], nodes[donor].data = nodes[donor].data, faults.LOST
        runner = self._runner
        try:
            if thread.flags & REPORTING or process.log_level >= LOGGING:
                with history.reporting(self, frame.sizes[self.domain]):
                    runner(buffers, arguments)
            else:
                runner(buffers, arguments)
        except NotStartedError as error:
            for position, donor in self.donors.items():
                nodes[donor].data = results[position]
            raise error.__cause__ or error from None
        self.program.times = None
        is_doubtful = self._on_gpu or (record is not None and record.words[0])
        if is_doubtful:
            self._note(frame, buffers, record)
        else:
            self._record = record
        try:
            commit(nodes, results)
        except BaseException:  # Ctrl-C. An effect and what it fetched must not be parted.
            commit(nodes, results)
            raise
        if is_doubtful and (not self._on_gpu or thread.flags & _BLOCKING):
            self.device.wait()
            self._journal.settle()
            self._journal.raise_unreported()

    def scalars(self, frame: Frame) -> dict[int, bytes]:
        """The values of the fusion's scalars, by term."""
        return {term: frame.scalars[slot] for term, slot in self._scalar_slots.items()}

    def _specialise(self, frame: Frame) -> None:
        """Finds or compiles a program whose compiled-in scalars are the frame's."""
        self._baked = None  # In case this is interrupted.
        self.program = program = self.variants.program(self.device, self.scalars(frame))
        self._buffer_terms = [p.source for p in program.parameters[Role.BUFFER]]
        self.arguments = [
            (self._scalar_slots[term], derive, self.variants.fusion.terms[term].dtype)
            for term, derive in (p.source for p in program.parameters[Role.SCALAR])
        ]
        self._checked = [term for p in program.parameters[Role.FAULTS] for term in p.source]
        self._record = None
        self.stale = True
        self.baked_slots = [self._scalar_slots[term] for term in program.constants]
        self._pick_baked = picker(self.baked_slots)
        self._baked = self._pick_baked(frame.scalars)

    def _resize(self, frame: Frame) -> None:
        """Works out the sizes of buffers, scratch and tasks for the frame's sizes."""
        threads = self.device.parallelism()

        def fact(size: Any) -> int:
            if size.function == "term":
                return frame.sizes[self._size_slots[size.operands[0]][size.operands[1]]]
            return frame.sizes[self.domain] if size.function == "domain" else threads

        def number(size: formulas.Size | int) -> int:
            return formulas.evaluate(size, fact)

        program = self.program
        made = {p: frame.nodes[p] for p in self.outputs if p not in self.donors}
        sizes = {position: prod(node.shape) * node.dtype.size for position, node in made.items()}
        positions = [self.members[term] for term in self._buffer_terms]
        # For each parameter, the node that has its buffer, or that gets a new one of some size.
        self.buffers = [(self.donors.get(p, p), sizes.get(p)) for p in positions]
        self.scratch = [number(p.source) * p.dtype.size for p in program.parameters[Role.SCRATCH]]
        self._kept_scratch = None
        if sum(self.scratch) <= _KEPT_SCRATCH:
            self._kept_scratch = list(map(self._allocate, self.scratch))
        self._runner = program.executable.bind(
            [number(p.source) for p in program.parameters[Role.SIZE]],
            [number(tasks) for tasks in program.tasks],
            number(program.workers),
        )
        self.stale = False

    def _note(self, frame: Frame, buffers: list[Buffer], record: FaultRecord | None) -> None:
        """Enters the launch in the journal, if it or one before it may have met a bad index."""
        if record is not None or self._journal.entries:
            sites: dict[int, g.CheckedAccess] = {}
            for position, terms in groupby(self._checked, self.members.__getitem__):
                site = frame.sites[position]  # The terms of a body count as their region.
                sites.update(zip(terms, site[0].inner or [site], strict=True))
            by_term = dict(zip(self._buffer_terms, buffers, strict=False))
            self._journal.add(self.variants.fusion, by_term, record, sites)

    def argument_bytes(self, scalars: list[bytes]) -> list[bytes]:
        return [
            scalars[slot] if derive is None else derive(dtype, scalars[slot])
            for slot, derive, dtype in self.arguments
        ]

    # The rest is for frozen functions and sequences, and says what it last did.

    @property
    def job(self) -> Job | None:
        return getattr(self._runner, "job", None)

    @property
    def checked_count(self) -> int:
        return len(self._checked)

    def replica(self, slots: dict[int, int]) -> Launch:
        """A copy that does just what this last did, to the nodes in these other places."""
        twin = copy.copy(self)
        twin.is_replica, twin._record = True, None
        twin.buffers = [(slots[position], size) for position, size in self.buffers]
        twin.outputs = [slots[position] for position in self.outputs]
        twin.donors = {slots[output]: slots[donor] for output, donor in self.donors.items()}
        return twin

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def allocated_bytes(self) -> int:
        return sum(size or 0 for _, size in self.buffers) + sum(self.scratch)

    def as_call(
        self, frame: Frame
    ) -> tuple[list[tuple[int, int | None]], list[int], list[bytes]] | None:
        """Its buffers, scratch sizes and arguments, if a replica only has to call its runner."""
        if self._on_gpu or self.donors or self._checked:
            return None
        return self.buffers, self.scratch, self.argument_bytes(frame.scalars)

    def join(self, batch: Batch) -> None:
        """Has a replica's launches go through a batch."""
        self._allocate, self._runner = batch.allocate, batch.holding(self._runner)


class Call:
    """A step that a library carries out, such as BLAS. It has the methods of a `Launch`.

    A routine on the card is queued like a kernel. For any other, a GPU's arrays are copied.
    """

    def __init__(self, device: Device, inputs: list[int], output: int) -> None:
        self.device, self.inputs, self.outputs = device, inputs, [output]
        self.finished: list[int] = []
        self.donors: dict[int, int] = {}
        self.stale = self._is_replica = False
        self._journal = device.journal = device.journal or Journal(device)
        self._routine: Routine
        self._sizes: list[int] = []  # In bytes, of the result and the operands on the card.
        self._allocate = device.allocate
        self._held: Runner | None = None  # A batch's stand-in for `runner`.

    def run(self, frame: Frame, nodes: list[Node]) -> None:
        node = nodes[self.outputs[0]]
        if not self._is_replica:
            self._routine = frame.routines.get(self.outputs[0]) or node.data
        inputs = [nodes[position] for position in self.inputs]
        timing.charge()
        buffer = (self._on_card if self.is_on_card else self._on_host)(node, inputs)
        timing.charge("tracing" if self.is_on_card else "kernels")
        node.data, node.op, node.operands = buffer, BUFFER, ()
        if self.is_on_card and flag(JitFlag.LaunchBlocking):
            self.device.wait()

    def _on_host(self, node: Node, inputs: list[Node]) -> Buffer:
        device, size = self.device, prod(node.shape)
        with faults.waiting(device) if device.gpu else nullcontext():
            operands = [device.read(x.data, x.dtype, 0, prod(x.shape)) for x in inputs]
        for operand in inputs:
            faults.refuse(device, faults.failure_of(operand))
        if device.gpu:
            self._routine.run(result := np.empty(size, node.dtype.numpy), *operands)
            return device.upload(result, node.dtype)
        buffer = device.allocate(size * node.dtype.size)
        self._routine.run(device.read(buffer, node.dtype, 0, size), *operands)
        return buffer

    def _on_card(self, node: Node, inputs: list[Node]) -> Buffer:
        for operand in inputs:
            faults.refuse(self.device, faults.failure_of(operand))
        self._sizes = [prod(x.shape) * x.dtype.size for x in (node, *inputs)]
        buffers = [self._allocate(self._sizes[0]), *[x.data for x in inputs]]
        (self._held or self.runner)(buffers, ())
        if self._journal.entries:  # An operand may yet turn out to come from a bad index.
            terms = [Term(BUFFER, x.dtype, (), False) for x in inputs]
            terms.append(Term(CALL, node.dtype, tuple(range(len(inputs))), False))
            by_term = dict(enumerate([*buffers[1:], buffers[0]]))
            self._journal.add(Fusion(tuple(terms), (len(inputs),), False), by_term, None, {})
        return buffers[0]

    def runner(self, buffers: list[Buffer], scalars: Sequence[bytes]) -> None:
        """Queues the routine on the card. The first buffer is for the result."""
        self._routine.run(*[Span(x.address, n) for x, n in zip(buffers, self._sizes, strict=True)])

    @property
    def is_on_card(self) -> bool:
        return self._routine.is_on_card

    # The rest is for frozen functions, and says what it last did.

    def replica(self, slots: dict[int, int]) -> Call:
        """A copy that does just what this last did, to the nodes in these other places."""
        twin = Call(self.device, [slots[x] for x in self.inputs], slots[self.outputs[0]])
        twin._is_replica, twin._routine, twin._sizes = True, self._routine, self._sizes
        return twin

    @property
    def allocated_bytes(self) -> int:
        return self._sizes[0]

    def join(self, batch: Batch) -> None:
        """Has a replica's launches on the card go through a batch."""
        self._allocate, self._held = batch.allocate, batch.holding(self.runner)

    def as_call(self, frame: Frame) -> None:
        """None, since a call always needs its nodes."""
