"""Small launches of a CPU that run in one native call, with no Python between them.

Their jobs are laid end to end once, and a run only fills in addresses and scalars. What nothing
else reads lives in one arena, and never gets a buffer. A sequence that checks indices changes no
memory from outside, so if it meets a bad one it can be run again launch by launch, to report it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tracejit.ir.graph import Node
from tracejit.runtime import faults
from tracejit.runtime.device import NotStartedError
from tracejit.runtime.faults import FaultRecord
from tracejit.runtime.launches import Launch, commit, picker

WORTH_SEQUENCING = 3  # So many like runs, and so many launches.
_MOST_BYTES = 2**22  # That a member allocates. A larger launch gains nothing.
_MOST_MEMBERS = 1024
_ALIGNMENT = 64


def runs_of(steps: Sequence[Any]) -> Iterator[range]:
    """The places of the launches that can form sequences."""
    start, made, checks, inherits = 0, set[int](), False, False
    for place, step in enumerate(list[Any]([*steps, None])):
        fits = type(step) is Launch and step.job is not None and step.allocated_bytes <= _MOST_BYTES
        if fits:
            checks |= bool(step.checked_count)
            inherits |= not made.issuperset(step.donors.values())
        if not fits or (checks and inherits) or place - start >= _MOST_MEMBERS:
            if place - start >= WORTH_SEQUENCING:
                yield range(start, place)
            fits = fits and not (step.checked_count and step.donors)
            checks, inherits = fits and bool(step.checked_count), fits and bool(step.donors)
            start, made = place + (not fits), set()
        if fits:
            made.update(step.outputs)


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        # An odd number of cache lines keeps arrays of one size out of each other's cache sets.
        start, self.size = self.size, self.size + (-(-size // _ALIGNMENT) | 1) * _ALIGNMENT
        return start

    def give_back(self, start: int, size: int) -> None:
        self._free[size].append(start)


class LaunchSequence:
    """Of the members' outputs, only those that are `kept` get buffers.

    Each member has just run, with the scalars that go with it. Only the scalars in `run` may differ
    from those.
    """

    def __init__(
        self, members: Sequence[Launch], scalars: Sequence[list[bytes]], kept: Collection[int]
    ) -> None:
        self._device = members[0].device
        self._record = FaultRecord(self._device, max(x.checked_count for x in members))
        self._inputs: list[int] = []
        self._sizes: list[int] = []  # Of the new buffers.
        self._results: dict[int, int] = {}  # For each kept node, which of those it gets.
        self._inherited: dict[int, int] = {}  # Or the input whose buffer it takes over.
        self._donors: list[int] = []  # The inputs that are updated in place.
        self._arguments: list[tuple[int, tuple[Any, ...]]] = []  # By their places among the words.
        words, pointers = [np.empty(0, np.uint64)], self._lay_out(members, kept)
        places, count = list[int](), 0
        for member, own, given in zip(members, pointers, scalars, strict=True):
            head = np.frombuffer(member.job.head, np.uint64)  # type: ignore[union-attr]
            values = [int.from_bytes(x, "little") for x in member.argument_bytes(given)]
            words.append(np.concatenate([head, np.array([0] * len(own) + values, np.uint64)]))
            places += range(count + len(head), first := count + len(head) + len(own))
            self._arguments += enumerate(member.arguments, first)
            count += len(words[-1])
            words[-1][0] = len(words[-1]) * (member is not members[-1])
        self._words, self._places = np.concatenate(words), np.array(places, np.intp)
        origin = {"arena": 0, "record": 1, "new": 2, "input": 2 + len(self._sizes)}
        flat = [pointer for own in pointers for pointer in own]
        self._bases = np.array([origin[kind] + number for kind, number, _ in flat], np.intp)
        self._offsets = np.array([offset for *_, offset in flat], np.uint64)
        self._pick_baked = picker([slot for x in members for slot in x.baked_slots])
        self._baked = None if members[0].is_replica else self._pick_baked(scalars[0])
        self._jobs = [x.job for x in members]  # They keep the machine code alive.
        self._widest = max(self._jobs, key=lambda job: job.workers)  # type: ignore[union-attr]

    def _lay_out(
        self, members: Sequence[Launch], kept: Collection[int]
    ) -> list[list[tuple[str, int, int]]]:
        """For each pointer of each member: a kind of memory, which one, and an offset into it."""
        heirs = {donor: output for x in members for output, donor in x.donors.items()}
        last = {position: member for member in members for position, _ in member.buffers}
        homes: dict[int, tuple[str, int, int]] = {}
        arena, sizes, pointers = _Arena(), {}, []
        for member in members:
            for position, size in member.buffers:
                if size is not None:
                    final = position
                    while final in heirs:
                        final = heirs[final]
                    if final in kept:
                        self._results[final] = len(self._sizes)
                        homes[position] = ("new", len(self._sizes), 0)
                        self._sizes.append(size)
                    else:
                        homes[position], sizes[position] = ("arena", 0, arena.take(size)), size
                elif position not in homes:
                    homes[position] = ("input", len(self._inputs), 0)
                    self._inputs.append(position)
            scratch = [(arena.take(size), size) for size in member.scratch]
            own = [homes[position] for position, _ in member.buffers]
            own += [("arena", 0, start) for start, _ in scratch]
            pointers.append(own + [("record", 0, 0)] * bool(member.checked_count))
            for output, donor in member.donors.items():
                kind, number, _ = homes[output] = homes[donor]
                if kind == "input" and self._inputs[number] == donor:
                    self._donors.append(donor)
                if kind == "input" and output in kept and output not in heirs:
                    self._inherited[output] = self._inputs[number]
                if donor in sizes:
                    sizes[output] = sizes.pop(donor)
            used = dict.fromkeys([*[position for position, _ in member.buffers], *member.donors])
            dead = [x for x in used if last.get(x, member) is member and x in sizes]
            for block in scratch + [(homes[x][2], sizes.pop(x)) for x in dead]:
                arena.give_back(*block)
        self._arena_size = arena.size
        return pointers

    @property
    def outputs(self) -> Collection[int]:
        return self._results.keys() | self._inherited.keys()

    def run(self, scalars: list[bytes] | None, nodes: list[Node]) -> bool:
        """False if the members have to be run one by one instead. Nothing has changed then."""
        words, allocate = self._words, self._device.allocate
        if scalars is not None:
            if self._pick_baked(scalars) != self._baked:
                return False
            for place, (slot, derive, dtype) in self._arguments:
                data = scalars[slot] if derive is None else derive(dtype, scalars[slot])
                words[place] = int.from_bytes(data, "little")
        new = list(map(allocate, self._sizes))
        buffers = [allocate(self._arena_size), self._record.buffer, *new]
        buffers += [nodes[position].data for position in self._inputs]
        addresses = np.array([buffer.address for buffer in buffers], np.uint64)
        words[self._places] = addresses[self._bases] + self._offsets
        self._record.words[0] = 0
        taken = {position: nodes[position].data for position in self._donors}
        for position in taken:  # If this is interrupted, their old contents are gone.
            nodes[position].data = faults.LOST
        try:
            self._widest.launch(words.tobytes())  # type: ignore[union-attr]
        except NotStartedError as error:
            for position, buffer in taken.items():
                nodes[position].data = buffer
            raise error.__cause__ or error from None
        if self._record.words[0]:
            self._record.words[:] = 0
            return False
        results = {position: new[number] for position, number in self._results.items()}
        results |= {position: taken[donor] for position, donor in self._inherited.items()}
        try:
            commit(nodes, results)
        except BaseException:  # Ctrl-C. An effect and what it fetched must not be parted.
            commit(nodes, results)
            raise
        return True
