"""`backward`, `forward` and their kin: passes that start from and end in stored gradients.

Inside a loop, a branch or `isolate_grad`, a reverse pass stops at the entries from outside, which
are *held*. What reaches them is accumulated, and sent on once the block has ended. Nothing of the
caller's changes until a pass has succeeded. Start at `_from`, and then `_Pass`.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext
from enum import IntEnum, IntFlag
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from tracejit._ops.flat import escapes, scopes, tracking
from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.base import (
    FlatBase,
    common_shape,
    describe,
    require_device_of_scope,
    require_member,
    wrap,
)
from tracejit._ops.flat.create import arange, zeros
from tracejit._ops.flat.custom_derivatives import MULTI_OUTPUT
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.gradients import at_full_size, derivatives, detached, fitted, matched
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._transforms.autodiff import clearing, passes, state
from tracejit._transforms.autodiff.accumulator import (
    Accumulator,
    Indexing,
    added,
    await_gradient,
    sink_for,
)
from tracejit._transforms.autodiff.caching import cached
from tracejit._transforms.autodiff.factors import Derivative, at_most, total
from tracejit._transforms.control.tapes import NeedsValues
from tracejit.compiler.terms import LARGE
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, UINT32, UINT64
from tracejit.ir.graph import Node
from tracejit.runtime import timing
from tracejit.runtime.context import NOTHING, thread
from tracejit.runtime.interrupts import completely
from tracejit.runtime.pending import add_effect, add_pending
from tracejit.runtime.recorder import is_recording, need_values, refuse_in_transformation


class ADMode(IntEnum):
    Primal = 0
    Forward = 1
    Backward = 2


class ADFlag(IntFlag):
    """What a pass clears behind it. The gradients at which it ends always stay."""

    ClearNone = 0
    ClearEdges = 1  # The computation itself, which frees its memory.
    ClearInput = 2  # The gradients that it starts from.
    ClearInterior = 4
    ClearVertices = 6
    Default = 7
    AllowNoGrad = 8  # An argument that is not tracked is no error.


def accumulate(entry: TapeEntry, value: FlatBase) -> None:
    """Adds to a stored gradient. In a symbolic body, each running lane adds its own value."""
    scope, accumulator = scopes.symbolic_scope(), state.catcher(entry)
    if accumulator is not None and accumulator.scope is thread.scope:
        accumulator.add_each(entry, value)
    elif scope is not None and not entry.depth:
        size = entry.shape[0]
        index = arange(entry.family[UINT32 if size <= UINT32.highest else UINT64], size)
        access = g.Access(
            "accum_grad", None, 0, common_shape("accum_grad", index._node, value._node)
        )
        Indexing(access, index._node, entry.family[BOOL](True)._node).write(
            ops.ADD, _sink(entry), [value]
        )
    elif scope is not None and entry.depth < scope.depth:
        raise NeedsValues("an inner body adds to the gradient of an array of the body around it")
    elif accumulator is not None:
        accumulator.add_each(entry, value)
    else:
        with scopes.lock:
            await_gradient(entry)
            entry.grad = added(entry, fitted("accum_grad", entry, value))
        settle(entry)


def _sink(entry: TapeEntry) -> FlatBase:
    """The array that a symbolic body scatters to, in order to add to the entry's gradient."""
    if (accumulator := state.catcher(entry)) is not None:
        return accumulator.sink(entry)
    with scopes.lock:
        await_gradient(entry)
        if entry.grad is None or entry.grad._node.op is not g.MEMORY:
            with scopes.lifted():
                start = zeros(entry.cls) if entry.grad is None else entry.grad
                entry.grad = wrap(entry.cls, at_full_size(start, entry.shape)._node)
        return sink_for(entry)


def _masked(operation: str, scope: scopes.Scope, value: FlatBase, lanes: g.Shape) -> FlatBase:
    """The value, with zeros in those lanes of an evaluated body that are not running."""
    require_device_of_scope(operation, value._family, scope)
    mask = value._family[BOOL]
    running = scope.restrict(mask(True)._node, lanes)
    return select(wrap(mask, running), at_full_size(value, running.shape), 0)


def compute_soon(array: FlatBase) -> None:
    """Has the next evaluation store the array, if it still has a use by then."""
    if array._node.operands and scopes.symbolic_scope() is None:
        add_effect(array._family.device, array._node)


def settle(entry: TapeEntry) -> None:
    """Has the next evaluation store the gradient, unless it has been cleared by then.

    Until it is stored it may depend on the array itself, and that cycle keeps both in memory.
    """
    reference = weakref.ref(entry)

    def gradient() -> Node | None:
        found = reference()
        node = None if found is None or found.grad is None else found.grad._node
        return node if node is not None and node.operands and node.stamp >= -1 else None

    if gradient() and not entry.depth and entry.shape[0] < LARGE:
        add_pending(entry.family.device, gradient)


class Postponed:
    """The part of some reverse passes that lies outside a block."""

    def __init__(self) -> None:
        self.members: set[TapeEntry] = set()
        self.flags = ADFlag.Default

    def __call__(self) -> None:
        _Pass(self.members, self.flags, {}).backward(is_resumed=True)

    @classmethod
    def among(cls, followers: list[Callable[[], None]]) -> Postponed:
        found = next((x for x in followers if isinstance(x, cls)), None)
        if found is None:
            followers.append(found := cls())
        return found


class _Pass:
    """One pass over some tape entries, its members. It follows every edge between two of them."""

    def __init__(
        self, members: set[TapeEntry], flags: int, seeds: dict[TapeEntry, FlatBase]
    ) -> None:
        self._members, self._flags, self._seeds = members, flags, seeds
        self._order = passes.in_order(members)
        self._used = {x for entry in self._order for x in entry.sources if x in members}
        self._scope, self._isolation = thread.scope, state.innermost()
        self._depth = self._scope.depth if self._scope else 0
        block = self._isolation or (self._scope and self._scope.construct)
        self._first_serial = block.first_serial if block else 0
        if self._depth:
            passes.enter_body(self._order)

    def _follows_edge(self, entry: TapeEntry) -> bool:
        return not self._members.isdisjoint(entry.sources)

    def _keeps(self, entry: TapeEntry, goes_on: bool, is_fed: bool) -> bool:
        """Whether an entry's gradient stays, if the pass `goes_on` from it or it `is_fed`."""
        cleared = ADFlag.ClearInterior if is_fed else ADFlag.ClearInput
        return entry.op not in MULTI_OUTPUT and not (goes_on and self._flags & cleared)

    def _cut(self, entries: Iterable[TapeEntry]) -> None:
        """Clears the edges that the pass has followed, unless this is a loop or a branch.

        There a later iteration may need them, or the derivative of the whole.
        """
        if self._flags & ADFlag.ClearEdges and self._scope is None:
            clearing.clear_among(entries, self._members)

    def forward(self, is_to: bool) -> dict[TapeEntry, FlatBase]:
        """Runs in forward mode. Returns all tangents, whether they stay in the tape or not."""
        if is_recording() and any(x.data is tracking.OUTSIDE for x in self._order):
            need_values("a forward pass from an argument that is computed from tracked arrays")
        tangents = {x: x.grad for x in self._order if x.grad is not None} | self._seeds
        if clearing.stops_short(self._order, tangents, is_to):
            raise passes.cut_short("forward")
        with tracking.in_grad_mode(NOTHING):
            passes.forward(self._order, tangents)
        own = [x for x in self._order if x.serial >= self._first_serial]
        ends = [] if self._scope else [x for x in self._order if x not in self._used]
        for entry in (*own, *ends):
            keeps = self._keeps(entry, entry in self._used, self._follows_edge(entry))
            entry.grad = tangents.get(entry) if keeps else None
            if entry.result is not None or entry in self._used:
                settle(entry)
        self._cut(own)
        return tangents

    def _is_held(self, entry: TapeEntry) -> bool:
        if self._depth and (not entry.depth or self._isolation is None):
            return not entry.depth
        return entry.serial < self._first_serial

    def backward(self, is_resumed: bool = False, spared: Container[TapeEntry] = ()) -> None:
        """Runs in reverse mode. It `is_resumed` if a block that held it has ended."""
        inner = [x for x in self._order if not self._is_held(x)]
        own = [x for x in inner if x.depth == self._depth]
        # Other threads may be adding to these too, so their old gradients are read last.
        inputs = {x for x in own if self._is_input(x)}
        inner, own = ([x for x in entries if x not in inputs] for entries in (inner, own))
        starts = {x: x.grad for x in own if x.grad is not None} | self._seeds
        kept = {x for x in own if self._keeps(x, self._follows_edge(x), x in self._used)}
        # What was made in the body around this one cannot keep what only some lanes have.
        strays = {
            x for x in inner if x.depth < self._depth and x.op is ops.CAST and not any(x.sources)
        }
        is_evaluated = self._scope is not None and not self._depth
        with tracking.in_grad_mode(NOTHING):
            with scopes.lifted() if is_evaluated else nullcontext():
                accumulator = Accumulator(self._members, _sink if self._depth else None)
                for entry, value in starts.items():
                    is_start = entry in self._seeds or self._follows_edge(entry)
                    if self._scope and is_evaluated and is_start and not is_resumed:
                        value = _masked("traverse", self._scope, value, entry.shape)
                    accumulator.add_each(entry, value)
                found = passes.backward(inner, accumulator, kept | strays)
                self._add_to_inputs(inputs, accumulator)
                arrivals = [*accumulator.take_all(), *[(x, found[x]) for x in strays if x in found]]
            for entry, value in arrivals:
                accumulate(entry, value)
        for entry in own:
            entry.grad = found.get(entry)
            if entry.grad is not None:
                settle(entry)
        if len(inner) + len(inputs) < len(self._order):
            self._postpone(self._members.difference(inner, inputs))
        self._cut([x for x in inner if x not in spared])

    def _is_input(self, entry: TapeEntry) -> bool:
        is_end = entry.op is ops.CAST and not entry.is_cut and not self._follows_edge(entry)
        return is_end and not self._depth and entry not in self._seeds

    @staticmethod
    def _add_to_inputs(inputs: set[TapeEntry], accumulator: Accumulator) -> None:
        with scopes.lock:
            while busy := [x for x in inputs if x.grad is not None and scopes.is_taken(x.grad)]:
                await_gradient(busy[0])
            gradients = {}
            for entry in passes.in_order(inputs)[::-1]:
                if (old := entry.grad) is not None:
                    accumulator.add_each(entry, old)
                gradients[entry] = at_most(entry.dtype, accumulator.take(entry))
            completely(partial(_set_gradients, gradients))

    def _postpone(self, held: set[TapeEntry]) -> None:
        """Has a pass go on from the held entries, when the block around this one ends."""
        scope, block = self._scope, self._isolation
        if block is not None:
            followers = block.followers
        else:
            assert scope is not None
            followers = (scope.root if scope.depth else scope.construct).followers
        later = Postponed.among(followers)
        later.members |= held
        # A rule that is running belongs to a pass that still needs its edges.
        if not self._flags & ADFlag.ClearEdges or any(x.accumulator for x in thread.isolations):
            later.flags = ADFlag.ClearVertices


def _set_gradients(gradients: dict[TapeEntry, Derivative]) -> None:
    for entry, value in gradients.items():
        entry.grad = value
        if value is not None:
            settle(entry)


def _backward_from_seeds(
    members: set[TapeEntry], flags: int, seeds: dict[TapeEntry, FlatBase]
) -> None:
    """A reverse pass through all that the seeds depend on."""
    order = passes.in_order(members)
    is_plain = thread.scope is None and state.innermost() is None
    spares = is_plain and flags & ADFlag.Default == ADFlag.Default
    spared = clearing.still_needed(order, members, seeds) if spares else set()
    if not _backward_from_cache(order, flags, seeds):
        _Pass(members, flags, seeds).backward(spared=spared)
    elif flags & ADFlag.ClearEdges:
        clearing.clear([x for x in order if x not in spared] if spared else order)
    if spares:
        clearing.spare(spared)


def _backward_from_cache(
    order: list[TapeEntry], flags: int, seeds: dict[TapeEntry, FlatBase]
) -> bool:
    """Sets the gradients without running a rule, if it can. It clears no edges."""
    places = tuple([bisect_left(order, x.serial, key=attrgetter("serial")) for x in seeds])

    def run(entries: list[TapeEntry], arrays: list[FlatBase]) -> dict[TapeEntry, Derivative]:
        for place, gradient in zip(having, arrays[len(seeds) :], strict=True):
            entries[place].grad = gradient
        starts = {entries[place]: x for place, x in zip(places, arrays, strict=False)}
        _Pass(set(entries), flags, starts).backward()
        changed = {entries[place] for place in having}
        return {x: x.grad for x in entries if x.grad is not None or x in changed}

    with scopes.lock:  # Other threads may be adding to the gradients.
        having = tuple([place for place, x in enumerate(order) if x.grad is not None])
        gradients = [order[place].grad for place in having]
        if any(x._node.op is g.MEMORY for x in gradients):
            return False
        found = cached(run, (flags, places, having), order, [*seeds.values(), *gradients])
        if found is None:
            return False
        completely(partial(_set_gradients, found))
    return True


def resume(entries: list[TapeEntry], flags: int) -> None:
    """Sends on the gradients that a block has left at these entries."""
    _Pass(passes.ancestors(entries), flags, {}).backward(is_resumed=True)


def _reached(mode: ADMode, entries: list[TapeEntry]) -> set[TapeEntry]:
    """The entries that a pass in that direction can reach from these."""
    if mode is ADMode.Backward:
        return passes.ancestors(entries)
    later = tracking.tape.since(passes.in_order(entries)[0]) if entries else []
    depth = scope.depth if (scope := thread.scope) else 0
    return passes.descendants(entries, [x for x in later if x.depth <= depth])


def _run(
    mode: ADMode,
    members: set[TapeEntry],
    flags: int,
    seeds: dict[TapeEntry, FlatBase],
    is_to: bool = False,
) -> dict[TapeEntry, FlatBase]:
    """Runs a pass over the members and the enqueued entries. Returns its tangents, if any."""
    refuse_in_transformation("backward() or forward(), which keep gradients")
    queued, thread.enqueued = thread.enqueued, set()
    if escapes.watches:
        escapes.check(
            members | queued,
            "is met by backward() or forward(), which would clear or lose its derivative. Use "
            "tracejit.functional inside too, or detach() the array.",
        )
    grad_mode = thread.grad_mode
    try:
        if mode is ADMode.Forward:
            return _Pass(members | queued, flags, seeds).forward(is_to)
        if seeds and not queued:
            _backward_from_seeds(members, flags, seeds)
        else:
            _Pass(members | queued, flags, seeds).backward()
        return {}
    finally:
        thread.grad_mode = grad_mode  # Ctrl-C can strike as a `with` block ends.


def _direction(operation: str, mode: ADMode) -> ADMode:
    if require_member(operation, ADMode, mode) is ADMode.Primal:
        raise OperandError(
            f"{operation}(): ADMode.Primal is no direction. Use Forward or Backward."
        )
    return mode


def _checked_flags(operation: str, flags: object) -> int:
    if not isinstance(flags, int) or not 0 <= flags <= ADFlag.Default | ADFlag.AllowNoGrad:
        raise OperandError(
            f"{operation}(): flags is {shown(flags)}. Combine members of ADFlag with |."
        )
    return int(flags)


def _tracked(operation: str, tree: object, flags: int) -> list[FlatBase]:
    arrays = [x for x in leaves(tree) if tracking.if_tracked(x._node.entry)]
    if not arrays and not flags & ADFlag.AllowNoGrad:
        raise OperandError(
            f"{operation}(): no derivative is tracked for this {describe(tree)}. Use the types of "
            "an `ad` module and call enable_grad() on the inputs first, or pass "
            "flags=ADFlag.Default | ADFlag.AllowNoGrad if that is intended."
        )
    return arrays


def enqueue(mode: ADMode, *args: PyTree) -> None:
    """Adds to the next `traverse` what depends on `args`, or for `Backward`, what they do on."""
    entries = [x._node.entry for x in _tracked("enqueue", args, ADFlag.AllowNoGrad)]
    thread.enqueued |= _reached(_direction("enqueue", mode), entries)


def traverse(mode: ADMode, flags: ADFlag | int = ADFlag.Default) -> None:
    """Propagates the gradients that are set, in that direction, through what has been enqueued."""
    _run(_direction("traverse", mode), set(), _checked_flags("traverse", flags), {})


def _from(operation: str, mode: ADMode, tree: PyTree, flags: int, overrides: bool) -> None:
    """Runs a pass from a tree's arrays, with seeds of 1. Unless it `overrides`, set ones stay."""
    flags, seeds = _checked_flags(operation, flags), dict[TapeEntry, FlatBase]()
    arrays = _tracked(operation, tree, flags)
    if mode is ADMode.Backward:  # A view of `tracejit.numpy` may show an element several times.
        tree = [x.__copy__() for x in leaves(tree, stored=False)] or tree
        arrays = _tracked(operation, tree, flags)
    for array, one in chain(*[matched(operation, x, 1) for x in leaves(tree, stored=False)]):
        entry = tracking.if_tracked(array._node.entry)
        if entry is not None and (overrides or entry.grad is None or entry in seeds):
            # An array that is among the outputs twice counts twice.
            seeds[entry] = total((seeds.get(entry), one)) if mode is ADMode.Backward else one
    _run(mode, _reached(mode, [x._node.entry for x in arrays]), flags, seeds)
    for array in arrays if mode is ADMode.Backward else ():
        if array._size == 1:  # A loss, most likely. It then shares a kernel with its gradient.
            compute_soon(array)
    timing.charge()


def _to(operation: str, mode: ADMode, args: tuple[PyTree, ...], flags: int) -> Any:
    """Runs a pass that ends at the arrays in `args`, and returns their gradients."""
    if len(args) > 1 and isinstance(last := args[-1], ADFlag):
        args, flags = args[:-1], last
    flags, tree = _checked_flags(operation, flags), args[0] if len(args) == 1 else args
    entries = [x._node.entry for x in _tracked(operation, tree, flags)]
    opposite = ADMode.Forward if mode is ADMode.Backward else ADMode.Backward
    found = _run(mode, _reached(opposite, entries), flags, {}, is_to=True)
    return derivatives(
        tree, lambda x: x._node.entry and found.get(x._node.entry, x._node.entry.grad)
    )


def backward(arg: PyTree, flags: ADFlag | int = ADFlag.Default) -> None:
    """Adds the gradient of the sum of all of `arg` to the inputs that it depends on."""
    _from("backward", ADMode.Backward, arg, flags, overrides=True)


def backward_from(arg: PyTree, flags: ADFlag | int = ADFlag.Default) -> None:
    """`backward`, except that it starts from the gradient of `arg`, if one has been set."""
    _from("backward_from", ADMode.Backward, arg, flags, overrides=False)


def backward_to(*args: PyTree, flags: ADFlag | int = ADFlag.Default) -> Any:
    """Propagates the gradients that are set on outputs back to `args`, and returns theirs."""
    return _to("backward_to", ADMode.Backward, args, flags)


def forward(arg: PyTree, flags: ADFlag | int = ADFlag.Default) -> None:
    """Gives each output its rate of change, as all elements of `arg` rise at the rate 1."""
    _from("forward", ADMode.Forward, arg, flags, overrides=True)


def forward_from(arg: PyTree, flags: ADFlag | int = ADFlag.Default) -> None:
    """`forward`, except that it starts from the gradient of `arg`, if one has been set."""
    _from("forward_from", ADMode.Forward, arg, flags, overrides=False)


def forward_to(*args: PyTree, flags: ADFlag | int = ADFlag.Default) -> Any:
    """Propagates the gradients that are set on inputs on to `args`, and returns theirs."""
    return _to("forward_to", ADMode.Forward, args, flags)


def accum_grad(target: PyTree, source: PyTree) -> None:
    """Adds to the gradient of each tracked array in `target`. `source` may broadcast."""
    changes = []
    for array, value in matched("accum_grad", target, source):
        if (entry := tracking.if_tracked(array._node.entry)) is not None and value._size:
            if entry.shape != g.SINGLE:
                fitted("accum_grad", entry, value)
            changes.append((tracking.origin(entry), detached(value)))
    scope = thread.scope
    for entry, value in changes:
        if scope is not None and not scope.depth and not state.catcher(entry):
            lanes = common_shape(
                "accum_grad", value._node, *[] if value._size > 1 else [scope.mask]
            )
            value = _masked("accum_grad", scope, value, lanes)
        accumulate(entry, value)
