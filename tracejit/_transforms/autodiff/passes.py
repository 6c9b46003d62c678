"""The two passes. They keep no state: `traversal` adds gradients that stay, and cuts edges.

Each takes entries in the order in which they were made. The caller decides whether the rules are
themselves tracked.

Which edges a reverse pass clears behind it.

It *spares* those that another result still leads through, so that each of several losses can have
its own pass. They only last until the thread's next pass that does not spare them too. So a tracked
value that a program merely logs keeps no more than one step's computation alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Sequence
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
from tracejit.runtime import lines, recorder

_ANYWHERE = nullcontext()


def in_order(entries: Iterable[TapeEntry]) -> list[TapeEntry]:
    return sorted(entries, key=attrgetter("serial"))


def ancestors(outputs: Iterable[TapeEntry | None], oldest: int = 0) -> set[TapeEntry]:
    """The entries themselves and all that they depend on. Older ones are not followed further."""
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
    """The entries themselves and all that depend on them. `among` is in order."""
    found = set(inputs)
    for entry in among:
        if not found.isdisjoint(entry.sources):
            found.add(entry)
    return found


def between(
    inputs: Iterable[TapeEntry], outputs: Iterable[TapeEntry | None], oldest: int
) -> list[TapeEntry]:
    """What lies on the paths from the ones to the others, without the inputs, in order."""
    ends = set(inputs)
    later = in_order(x for x in ancestors(outputs, oldest) if x.serial >= oldest and x not in ends)
    reached = descendants(ends, later)
    return [entry for entry in later if entry in reached]


def enter_body(entries: Iterable[TapeEntry]) -> None:
    """For a pass that a user starts inside a symbolic body."""
    for entry in entries:
        if entry.op is g.PARAMETER:
            entry.data = tracking.REACHED
        for source in filter(None, entry.sources):
            if source.op is g.LOCAL or (source.op is g.MEMORY and entry.op is g.GATHER):
                raise NeedsValues("a pass inside a body goes through memory that the body writes")


def _starts_iteration(entry: TapeEntry, iteration: Iteration | None) -> bool:
    return type(entry.data) is Iteration and entry.data is not iteration and not scopes.opened


def _on_line(entry: TapeEntry) -> AbstractContextManager[None]:
    return lines.in_derivative(entry) if lines.noted else _ANYWHERE


def forward(order: Sequence[TapeEntry], tangents: dict[TapeEntry, Any]) -> None:
    """Adds to the `tangents` those of the entries."""
    iteration, state = None, list[Any]()
    is_inside = scopes.thread.scope is not None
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
) -> dict[TapeEntry, Any]:
    """Sends the cotangents of the entries on. Returns those of the ones that it `keeps`."""
    before = recorder.thread.is_in_pass
    try:
        recorder.thread.is_in_pass = True
        return _backward(order, accumulator, keeps)
    finally:
        recorder.thread.is_in_pass = before


def _backward(
    order: Sequence[TapeEntry], accumulator: Accumulator, keeps: Container[TapeEntry]
) -> dict[TapeEntry, Any]:
    kept, iteration, wanted = {}, None, accumulator.wanted
    for entry in reversed(order):
        if _starts_iteration(entry, iteration):
            iteration = entry.data
            accumulator.evaluate()
        with _on_line(entry):
            cotangent = accumulator.take(entry)
        if cotangent is None:
            continue
        if entry in keeps:
            kept[entry] = at_most(entry.dtype, cotangent)
        if entry.is_cut:
            raise RuntimeError(
                "backward(): an earlier pass has already gone through this part of the computation "
                "and cleared it, so this gradient would stop short. Give the earlier one "
                "flags=ADFlag.ClearVertices, or detach() the value if stopping there is intended."
            )
        if any(source in wanted for source in entry.sources):
            rules = RULES[entry.op]
            if entry.dtype is FLOAT16 and not rules.takes_wide:
                cotangent = at_most(entry.dtype, cotangent)
            with _on_line(entry):
                rules.backward(entry, cotangent, accumulator)
    return kept


def pull_back(
    inputs: Iterable[TapeEntry],
    seeds: Sequence[tuple[TapeEntry | None, Any]],
    oldest: int,
    sink: Callable[[TapeEntry], Any] | None,
    rounds: bool = True,
) -> dict[TapeEntry, Any]:
    """A whole reverse pass, which goes through nothing older than `oldest`. See `take_all`."""
    ends = list(dict.fromkeys(inputs))
    order = between(ends, [entry for entry, _ in seeds], oldest)
    numbers = {entry: number for number, entry in enumerate([*ends, *order])}
    seeds = [(entry, x) for entry, x in seeds if entry in numbers and x is not None]
    places = tuple([numbers[entry] for entry, _ in seeds])

    def run(entries: list[TapeEntry], cotangents: list[FlatBase]) -> dict[TapeEntry, Any]:
        accumulator = Accumulator(set(entries), sink)
        for place, cotangent in zip(places, cotangents, strict=True):
            accumulator.add(entries[place], cotangent)
        backward(entries[len(ends) :], accumulator)
        return dict(accumulator.take_all(rounds))

    arguments = list(numbers), [x for _, x in seeds]
    may_cache = sink is None and not tracking.is_on()
    found = cached(run, (len(ends), places, rounds), *arguments) if may_cache else None
    return run(*arguments) if found is None else found


class _Thread(threading.local):
    spared: Sequence[weakref.ref[TapeEntry]] = ()


_thread = _Thread()


def still_needed(
    order: Sequence[TapeEntry], members: set[TapeEntry], seeds: Collection[TapeEntry]
) -> set[TapeEntry]:
    """The members of a pass that entries outside it depend on, other than through its seeds."""
    first = next((entry for entry in order if any(entry.sources)), None)
    if first is None:
        return set()
    others = set(tracking.tape.since(first)) - members
    shared = {x for entry in others for x in entry.sources if x in members and x not in seeds}
    return {entry for entry in ancestors(shared) & members if any(entry.sources)}


def spare(entries: set[TapeEntry]) -> None:
    """For a pass that has ended. What only the pass before it spared is cleared now."""
    earlier, _thread.spared = _thread.spared, list(map(weakref.ref, entries))
    clear([x for reference in earlier if (x := reference()) is not None and x not in entries])


def clear(entries: Iterable[TapeEntry]) -> None:
    for entry in entries:
        if any(sources := entry.sources):
            entry.sources, entry.is_cut = (None,) * len(sources), True
            entry.saved, entry.data = (), None
