"""The forward and the reverse pass over a list of tape entries, oldest first.

They keep no state: `traversal` stores gradients and clears edges. The caller decides whether the
rules are themselves tracked.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

from tracejit._ops.flat import evaluation, scopes, tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.tracking import Iteration, TapeEntry
from tracejit._transforms.autodiff.accumulator import Accumulator
from tracejit._transforms.autodiff.caching import cached
from tracejit._transforms.autodiff.factors import at_most, total
from tracejit._transforms.autodiff.rules import RULES
from tracejit._transforms.control.tapes import NeedsValues
from tracejit.ir import graph as g
from tracejit.ir.dtypes import FLOAT16
from tracejit.runtime import lines
from tracejit.runtime.context import thread

_ANYWHERE = nullcontext()


def in_order(entries: Iterable[TapeEntry]) -> list[TapeEntry]:
    return sorted(entries, key=attrgetter("serial"))


def ancestors(outputs: Iterable[TapeEntry | None], oldest: int = 0) -> set[TapeEntry]:
    """The entries and all that they depend on, without going behind the serial `oldest`."""
    queue: list[Any] = [x for x in outputs if x is not None]
    found = {None, *queue}
    for entry in queue:
        if entry.op is g.MEMORY or entry.op is g.LOCAL:
            found.discard(entry)
        elif entry.serial >= oldest:
            for source in entry.sources:
                if source not in found:
                    found.add(source)
                    queue.append(source)
    found.remove(None)
    return found  # type: ignore[return-value]


def descendants(inputs: Iterable[TapeEntry], among: Iterable[TapeEntry]) -> set[TapeEntry]:
    """The inputs, and all `among` some entries that depend on them. Those come oldest first."""
    found = set(inputs)
    for entry in among:
        if not found.isdisjoint(entry.sources):
            found.add(entry)
    return found


def between(
    inputs: Iterable[TapeEntry], outputs: Iterable[TapeEntry | None], oldest: int
) -> list[TapeEntry]:
    """The entries on the paths from the inputs to the outputs, without the inputs, oldest first."""
    ends = set(inputs)
    later = in_order(x for x in ancestors(outputs, oldest) if x.serial >= oldest and x not in ends)
    reached = descendants(ends, later)
    return [entry for entry in later if entry in reached]


def enter_body(entries: Iterable[TapeEntry]) -> None:
    """Notes which state a pass inside a symbolic body reaches, and refuses one through memory."""
    for entry in entries:
        if entry.op is g.PARAMETER:
            entry.data = tracking.REACHED
        for source in filter(None, entry.sources):
            if source.op is g.LOCAL or (source.op is g.MEMORY and entry.op is g.GATHER):
                raise NeedsValues("a pass inside a body goes through memory that the body writes")


def _starts_iteration(entry: TapeEntry, iteration: Iteration | None) -> bool:
    """Whether the pass has come to another iteration of an evaluated loop, and should evaluate."""
    return type(entry.data) is Iteration and entry.data is not iteration and not scopes.opened


def _on_line(entry: TapeEntry) -> AbstractContextManager[None]:
    return lines.in_derivative(entry) if lines.noted else _ANYWHERE


def forward(order: Sequence[TapeEntry], tangents: dict[TapeEntry, Any]) -> None:
    """Forward mode: adds the tangent of each entry to `tangents`, which has the seeds."""
    iteration, state = None, list[FlatBase]()
    is_inside = thread.scope is not None
    for entry in order:
        incoming = [None if x is None else tangents.get(x) for x in entry.sources]
        if all(x is None for x in incoming):
            continue
        if _starts_iteration(entry, iteration):
            evaluation.eval(state)
            iteration, state = entry.data, []
        with scopes.lifted() if is_inside and not entry.depth else nullcontext(), _on_line(entry):
            tangent = RULES[entry.op].forward(entry, incoming)
        if (tangent := total((tangents.get(entry), tangent))) is not None:
            tangents[entry] = tangent
            if entry.data is iteration is not None:
                state.append(tangent)


def backward(
    order: Sequence[TapeEntry], accumulator: Accumulator, keeps: Container[TapeEntry] = ()
) -> dict[TapeEntry, FlatBase]:
    """Reverse mode, from the accumulator's seeds. Returns the cotangents of those in `keeps`."""
    kept, iteration, wanted = {}, None, accumulator.wanted
    was_in_pass = thread.is_in_pass
    try:
        thread.is_in_pass = True
        for entry in reversed(order):
            if _starts_iteration(entry, iteration):
                iteration = entry.data
                accumulator.evaluate()
            with _on_line(entry):
                if (cotangent := accumulator.take(entry)) is None:
                    continue
                if entry in keeps:
                    kept[entry] = at_most(entry.dtype, cotangent)
                if entry.is_cut:
                    raise cut_short("backward")
                if any(source in wanted for source in entry.sources):
                    rules = RULES[entry.op]
                    if entry.dtype is FLOAT16 and not rules.takes_wide:
                        cotangent = at_most(entry.dtype, cotangent)
                    rules.backward(entry, cotangent, accumulator)
    finally:
        thread.is_in_pass = was_in_pass
    return kept


def cut_short(operation: str) -> RuntimeError:
    return RuntimeError(
        f"{operation}(): an earlier pass has already gone through this part of the computation "
        "and cleared it, so this derivative would stop short. Give the earlier one "
        "flags=ADFlag.ClearVertices, or detach() the value if stopping there is intended."
    )


def pull_back(
    inputs: Iterable[TapeEntry],
    seeds: Sequence[tuple[TapeEntry | None, FlatBase | None]],
    oldest: int,
    sink: Callable[[TapeEntry], FlatBase] | None,
    rounds: bool = True,
) -> dict[TapeEntry, FlatBase]:
    """A whole reverse pass, from pairs of an output and its cotangent to the inputs' cotangents.

    It goes through no entry older than serial `oldest`. `sink` is as for `Accumulator`, and
    `rounds` as for its `take_all`.
    """
    ends = list(dict.fromkeys(inputs))
    order = between(ends, [entry for entry, _ in seeds], oldest)
    numbers = {entry: number for number, entry in enumerate([*ends, *order])}
    seeds = [(entry, x) for entry, x in seeds if entry in numbers and x is not None]
    places = tuple([numbers[entry] for entry, _ in seeds])

    def run(entries: list[TapeEntry], cotangents: list[FlatBase]) -> dict[TapeEntry, FlatBase]:
        accumulator = Accumulator(set(entries), sink)
        for place, cotangent in zip(places, cotangents, strict=True):
            accumulator.add(entries[place], cotangent)
        backward(entries[len(ends) :], accumulator)
        return dict(accumulator.take_all(rounds))

    arguments = list(numbers), [x for _, x in seeds if x is not None]
    may_cache = sink is None and not tracking.is_on()
    found = cached(run, (len(ends), places, rounds), *arguments) if may_cache else None
    return run(*arguments) if found is None else found
