"""Finds what a body does to the Python state outside it.

Python does that once, where each lane should do it for itself, and nothing reports it. So a `Watch`
compares all that the body can reach, before and after. Each difference is one of these:

| Difference | Treatment |
|---|---|
| An array is changed in place or replaced, or a flag is set | Undone, and done again by lane |
| A cache is filled, a log grows, or another package counts something | Left as it is |
| Any other, such as a Python number or an iterator moving on | Undone, and refused |

What a body has done outside its state, and how that is done again by lane.

A `watching.Watch` finds it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from tracejit._ops.flat import reduce, scopes
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped, describe, wrap
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._ops.flat.trees import children_of, leaves, map_leaves
from tracejit._transforms.control import tracing
from tracejit._transforms.control.state import Merger, Tree, is_traced, snapshot, zero_like
from tracejit._transforms.reflection import facets, libraries
from tracejit._transforms.reflection.changes import Baseline, Change
from tracejit._transforms.reflection.facets import MISSING, Place
from tracejit._transforms.reflection.libraries import Owner
from tracejit._transforms.reflection.reach import Reach, signature
from tracejit._transforms.reflection.snapshot import Reading, Snapshot, arrays_in
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import EFFECTS, MEMORY, SCALARS, SINGLE, Node
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.recorder import is_recording, need_values


class Effects:
    """Those of one run of a body. It can be switched between the states before and after."""

    def __init__(self) -> None:
        self.places: dict[Place, str] = {}  # Outside the state, each with its name.
        self.arrays: dict[int, tuple[Any, str]] = {}  # Outside the state, and changed in place.
        self.refusals: list[tuple[Place | None, str]] = []
        self.values: dict[Place, tuple[Any, Any]] = {}  # Old and new, for the state too.
        self.nodes: list[tuple[Any, Node, Node]] = []  # The same for arrays.
        self.wholes: list[Change] = []
        self.kept: list[Any] = []  # Values that have changed outside, with all lanes running.

    def __bool__(self) -> bool:
        return bool(self.places or self.arrays or self.refusals)

    def undo(self) -> None:
        for change in self.wholes:
            change.undo()
        self.wholes = []
        self.show(is_after=False)

    def show(self, is_after: bool) -> None:
        for place, values in self.values.items():
            place.set(values[is_after])
        for array, *nodes in self.nodes:
            if array._node.op is not MEMORY:
                array._node = nodes[is_after]


def seen_in(place: Place) -> Any:
    """What code gets from it."""
    return place.default() if (value := place.get()) is MISSING else value


def refuse_unmergeable(construct: Construct, runs: Sequence[Effects]) -> None:
    """If every arm assigns to a place, its old value does not matter."""
    for place, reason in [x for run in runs for x in run.refusals]:
        if construct.is_loop or not all(place in run.places for run in runs):
            raise ScopeError(
                f"{construct.operation}(): {construct} {reason}. Python would do that once, and "
                "for all lanes. Keep the value in an array that is there beforehand, as in "
                "count = Int(0), or pass strict=False if once is enough."
            )


def merge(merger: Merger, runs: Sequence[Effects]) -> dict[Place, Any]:
    """What the places are to hold once the merger has committed. There is a run for each arm."""
    arrays = {key: x for run in runs for key, x in run.arrays.items()}.values()
    places = {place: name for run in runs for place, name in run.places.items()}
    if not arrays and not places:
        return {}
    if any(array._node.op is MEMORY for array, _ in arrays):
        raise scopes.rewritten_target(merger.construct)
    arms = []
    for run in runs:
        try:
            run.show(is_after=True)
            arms.append([snapshot(x) for x, _ in arrays] + [snapshot(seen_in(x)) for x in places])
        finally:
            run.show(is_after=False)
    names: Iterable[str] = [name for _, name in arrays] + list(places.values())
    merged = [merger.merge(trees, (name,)) for name, *trees in zip(names, *arms, strict=True)]
    return dict(zip(places, merged[len(arrays) :], strict=True))


_MOST_REACHES = 512


@dataclass(frozen=True, slots=True)
class Managed:
    """A body that passes some variables of the user's code in and out by itself, for `@syntax`."""

    run: Callable[..., Any]
    code: Sequence[Any]  # The user's functions that it calls.
    variables: frozenset[Place]
    excluded: frozenset[Place]  # Python values in these may change.
    load: Callable[..., None] | None = None  # Puts the arguments in the variables.

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)


class Watch:
    def __init__(
        self, functions: Sequence[Any], state: Tree, strict: bool, count: int | None = None
    ) -> None:
        """The `functions` are about to get the `state`, or `count` of it, and may change it."""
        self._state, self._strict = state, strict
        self._managed = next((x for x in functions if type(x) is Managed), None)
        if self._managed is not None:
            functions = self._managed.code
        others = [x.value for x in state.children if x.node is None]
        self._snapshot = _walk(functions, others, len(state.children[:count]))
        self._function_count = len(functions)
        self._baseline = Baseline(self._snapshot, partial(_is_foreign, self._snapshot, state))

    def reaches(self, value: FlatBase) -> bool:
        return id(value) in self._snapshot.positions

    def other_name(self, array: FlatBase) -> str | None:
        """If code can get at an array of the state by a way of its own, the name of that."""
        snapshot, variables = self._snapshot, self._managed.variables if self._managed else ()
        for position in snapshot.positions_of(array) if self.reaches(array) else ():
            top = position
            while (origin := snapshot.origin_at(top)) and origin.position >= 0:
                if Place(origin.holder) in variables:
                    break
                top = origin.position
            else:
                is_global = (
                    origin is not None
                    and Place(origin.holder, snapshot.name_at(top), True) not in variables
                )
                if is_global or (origin is None and top < self._function_count):
                    return snapshot.path_at(position)
        return None

    def covers(self, place: Place) -> bool:
        return self._baseline.covers(place.holder)

    @contextmanager
    def running(self) -> Iterator[None]:
        """If the body raises, the arrays and flags that it has put outside are taken back."""
        try:
            yield
        except BaseException:
            for change in self._baseline.changes():
                for place, old, new in change.places() or ():
                    is_ours = self._baseline.may_assign(change.reading, place, old, new)
                    if is_ours and (self._arrays(new) or type(old) is type(new) is bool):
                        place.set(old)
            raise

    def finish(self, scope: Scope, followed: Iterable[Place] = ()) -> Effects:
        """What is left to be done by lane, or to be refused. All of that has been undone.

        The caller sees to the `followed` places.
        """
        effects = Effects()
        self._followed = {*followed, *(self._managed.variables if self._managed else ())}
        if found := self._baseline.changes():
            own = _keys_by_container(self._state)
            for change in found:
                self._sort_change(effects, change, scope, own)
        if scope.changed:
            self._sort_arrays(effects, scope)
        lanes = _lanes_running(scope, effects) if effects and not scope.depth else "some"
        if lanes != "all":
            effects.undo()
            return effects if lanes == "some" else Effects()
        if scope.parent is not None:
            scope.parent.changed = scope.changed | scope.parent.changed
        rest = Effects()
        rest.kept = [x for x, _ in effects.arrays.values()] + [x.get() for x in effects.places]
        return rest

    def _sort_arrays(self, effects: Effects, scope: Scope) -> None:
        """An array reports its own changes, so this does not depend on the walk having found it."""
        own, snapshot = {id(x.value) for x in self._state.leaves()}, self._snapshot
        for key, (array, old) in scope.changed.items():
            is_unseen = key not in own and key not in snapshot.positions
            if is_unseen and (scope.has_made(array) or scopes.is_from_other_thread(array)):
                continue
            effects.nodes.append((array, old, array._node))
            position = snapshot.positions.get(key, -1)
            name = "its state" if key in own else describe(array)
            name = name if key in own or position < 0 else snapshot.path_at(position)
            if key in scope.scattered:
                effects.refusals.append((None, f"both scatters to {name!r} and changes it by lane"))
            elif key in own:
                continue
            elif array._node.op is MEMORY:
                raise scopes.rewritten_target(scope.root)
            elif not (reason := _why_not_by_lane(array, old, snapshot.origin_at(position), scope)):
                effects.arrays[key] = (array, name)
            elif self._strict or scope.depth:
                effects.refusals.append((None, f"changes {name!r} from outside it, {reason}"))
            else:
                effects.nodes.pop()

    def _sort_change(
        self, effects: Effects, change: Change, scope: Scope, own: dict[int, Any]
    ) -> None:
        reading, places = change.reading, change.places()
        if reading.facet is facets.LOG:
            self._clear_log(reading.holder, change.old[0], scope)
        elif reading.facet is facets.CACHE:
            if self._strict and self._depends_on_lanes(change.new[1], scope):
                name = self._snapshot.path_at(reading.position)
                effects.refusals.append((None, f"leaves its own arrays in the cache of {name!r}"))
        elif places is None and id(reading.holder) not in own:
            values = [*change.old[1], *change.new[1]]
            if self._baseline.may_have_made(change) and not self._may_stand(reading, values):
                effects.wholes.append(change)
                effects.refusals.append((None, self._described(reading)))
        for place, old, new in places or ():
            keys = own.get(id(reading.holder))
            if keys is not None and (place.is_item or place.key in keys):
                effects.values[place] = (old, new)
            elif self._concerns_lanes(reading, place, old, new, scope):
                self._add_place(effects, reading, place, old, new)

    def _add_place(
        self, effects: Effects, reading: Reading, place: Place, old: Any, new: object
    ) -> None:
        effects.values[place] = (old, new)
        effects.places[place] = name = self._snapshot.path_of(reading, place)
        first = place.default() if old is MISSING else old
        if first is None or first is MISSING:
            reason = f"assigns to {name!r}, which has no value for the other lanes"
            effects.refusals.append((place, reason))
        elif not _can_be_merged(first, new):
            reason = f"assigns to {name!r} a Python {describe(new)}, which cannot differ by lane"
            effects.refusals.append((place, reason))

    def _concerns_lanes(
        self, reading: Reading, place: Place, old: Any, new: Any, scope: Scope
    ) -> bool:
        managed, first = self._managed, place.default() if old is MISSING else old
        if not self._strict or place in self._followed or _is_equal(first, new):
            return False
        if not self._baseline.may_assign(reading, place, old, new):
            return False
        if (first is None or first is MISSING) and self._baseline.is_memo(reading, place, new):
            return self._depends_on_lanes(new, scope)
        if managed is not None and place in managed.excluded:
            return _has_lanes(new)
        return _has_lanes(new) or not self._may_stand(reading, [new])

    def _depends_on_lanes(self, value: Any, scope: Scope) -> bool:
        """Whether it would have been different if other lanes had been running.

        Scatters to it do not count, since they see to their own lanes.
        """
        sources, stack = {scope.mask, *[leaf.node for leaf in self._state.leaves()]}, []
        for array in self._arrays(value):
            if id(array) in scope.changed:
                return True
            node = array._node
            while node.op is MEMORY or (node.op in EFFECTS and id(array) in scope.scattered):
                node = node.operands[0]
            stack.append(node)
        seen = set(stack)
        while stack:
            if (node := stack.pop()) in sources or scopes.depth_of(node):
                return True
            stack += (fresh := set(node.operands) - seen)
            seen |= fresh
        return False

    def _clear_log(self, log: list[Any], start: int, scope: Scope) -> None:
        """The arrays in its new entries become copies, with zeros in the other lanes."""
        for number, entry in enumerate(log[start:], start):
            if set(map(id, leaves(entry))) - set(map(id, self._made(entry))):
                entry = log[number] = map_leaves(lambda x: x.__copy__(), entry)
            for array in self._made(entry):
                _clear_other_lanes(array, scope)

    def _arrays(self, value: Any) -> list[FlatBase]:
        return [*leaves(value), *self._made(value)]

    def _made(self, value: Any) -> list[FlatBase]:
        """The arrays in it that the body has made."""
        own = {id(x.value) for x in self._state.leaves()}
        return [x for x in arrays_in(value, self._snapshot.positions) if id(x) not in own]

    def _may_stand(self, reading: Reading, values: list[Any]) -> bool:
        """Whether only Python values have changed, which are excluded or a package's own."""
        if not self._strict:
            return True
        if facets.is_generator(reading.facet) or self._made(values):
            return False
        excluded = {id(x.get()) for x in self._managed.excluded} if self._managed else ()
        while id(reading.holder) not in excluded:
            outer = self._snapshot.origin_at(reading.position)
            module = _module_of(reading)
            owner = self._snapshot.reach.owner(module)
            is_part = isinstance(reading.holder, Nested | Iterator) or (
                owner is Owner.STANDARD
                and type(reading.holder) is not FunctionType
                and _is_data(module)
            )
            if outer is None or not is_part:
                return owner in (Owner.INSTALLED, Owner.UNREAD) or (
                    owner is Owner.STANDARD and not is_part
                )
            reading = outer
        return True

    def _described(self, reading: Reading) -> str:
        name = self._snapshot.path_at(reading.position)
        if facets.is_generator(reading.facet):
            return "draws from another library's generator, where tracejit.rng() would serve"
        if isinstance(reading.holder, Iterator):
            return f"advances the iterator {name!r}"
        return f"changes the {describe(reading.holder)} {name!r}"


def _is_foreign(snapshot: Snapshot, state: Tree, old: Any, new: Any) -> bool:
    """Whether a place has gained an array that the body has neither made nor been able to reach."""
    strange = arrays_in(new, {*snapshot.positions, *[id(x.value) for x in state.leaves()]})
    if any(map(scopes.is_from_other_thread, strange)):
        return True
    # Or another thread's body has been undone, which brings back an array from before all scopes.
    is_old = any(not hasattr(x, "_birth") for x in strange)
    return is_old and any(map(scopes.is_from_other_thread, leaves(old)))


def _why_not_by_lane(
    array: FlatBase, old: Node, origin: Reading | None, scope: Scope
) -> str | None:
    new, holder = array._node, origin and origin.holder
    if isinstance(holder, Shaped) and not isinstance(holder, ArrayBase):
        return "an array of tracejit.numpy"
    if array._family.device is not scope.construct.family.device:
        return "an array of the other back end"
    if new.entry is not None and new.entry.op is ops.CAST and old.entry is None:
        return None if any(new.entry.sources) else "by enable_grad()"
    return None


def _module_of(reading: Reading) -> str:
    """That whose code the holder belongs to."""
    holder = reading.holder
    if type(holder) is FunctionType or (reading.position < 0 and type(holder) is dict):
        variables: Any = getattr(holder, "__globals__", holder)
        return variables.get("__name__") or ""
    return libraries.module_of(holder if isinstance(holder, type) else type(holder))


def _is_data(module: str) -> bool:
    """Whether the standard library's classes there belong to whatever holds them."""
    return libraries.is_pure_module(module) or module.lstrip("_") in ("queue", "contextvars")


_reaches: dict[Any, Reach] = {}  # What has been learnt of some bodies, which saves walking twice.


def _walk(functions: Sequence[Any], values: list[Any], arguments: int) -> Snapshot:
    roots, key = [*functions, *values], tuple(map(signature, functions))
    if (reach := _reaches.get(key)) is not None:
        found = Snapshot(reach, roots, arguments)
        # A verdict must not depend on what an earlier body was given.
        if len(found.codes) == found.reach.learnt:
            _reaches[key] = found.reach
            return found
    if len(_reaches) >= _MOST_REACHES:
        _reaches.clear()
    found = Snapshot(Reach(functions[0], is_keyed=False), roots, arguments)
    _reaches[key] = found.reach
    return found


def _keys_by_container(tree: Tree) -> dict[int, tuple[Any, ...]]:
    trees = [tree]
    for each in trees:
        trees += each.children
    return {id(x.value): (*x.keys, "_array", "_shape") for x in trees if x.keys is not None}


def _has_lanes(value: Any) -> bool:
    return any(map(is_traced, leaves(value, stored=False)))


def _is_equal(old: object, new: object) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    is_plain = type(old) is type(new) and type(old) in (int, float, str)
    return old is new or (is_plain and repr(old) == repr(new))


def _can_be_merged(old: object, new: object) -> bool:
    """If so, the merger sees to the details."""
    if new is None or new is MISSING:
        return False
    is_structure = children_of(old) is not None and type(old) is type(new)
    return _has_lanes(old) or _has_lanes(new) or is_structure or type(old) is type(new) is bool


def _clear_other_lanes(array: FlatBase, scope: Scope) -> None:
    """One that only a kernel has values for raises if it is used."""
    node, condition = array._node, scope.condition
    is_own = bool(scope.depth) and scopes.depth_of(node) >= scope.depth
    is_alike = array._family.device is scope.construct.family.device
    has_lanes = node.shape == condition.shape or (node.shape == SINGLE and node.op in SCALARS)
    is_input = node.entry is not None and not any(node.entry.sources)  # It must stay one.
    if has_lanes and is_alike and not is_own and not is_input:
        operands = (condition, node, zero_like(node))
        array._node = tracing.lanewise(scope.construct.operation, ops.SELECT, *operands)


def _lanes_running(scope: Scope, effects: Effects) -> str:
    """ "all", "none" or "some". In the first two cases, any Python value can follow them."""
    if is_recording():
        if effects.refusals:
            need_values("evaluated code that changes Python values")
        return "some"
    mask = wrap(scope.construct.family[BOOL], scope.condition)
    count = reduce.count(mask).item()
    return "none" if not count else "all" if count == len(mask) else "some"
