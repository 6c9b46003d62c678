"""Detects the side effects of a loop's or branch's body on Python state, and redoes them by lane.

Python performs a side effect once, where each lane should perform its own. So a `EffectMonitor`
compares all that the body can access, before and after it runs, and sorts each difference:

| Difference | Treatment |
|---|---|
| An array is changed in place or replaced, or a flag is set | Undone, and done again by lane |
| A cache is filled, a log grows, or another package counts something | Left as it is |
| Any other, such as a Python number or an iterator moving on | Undone, and refused |

"The state" is what the body is given explicitly: a loop's carry, or a branch's arguments.
Start at `EffectMonitor.finish`. It gives the `Effects`, which `merge` then turns into selects.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Literal

from tracejit._ops.flat import reduce, scopes
from tracejit._ops.flat.base import ArrayBase, FlatBase, Nested, Shaped, describe, wrap
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._ops.flat.trees import PyTree, children_of, leaves, map_leaves
from tracejit._transforms.control import tracing
from tracejit._transforms.control.state import Merger, Tree, is_traced, record_tree, zero_like
from tracejit._transforms.reflection import accessors, libraries
from tracejit._transforms.reflection.accessors import MISSING, Place
from tracejit._transforms.reflection.changes import Baseline, Change
from tracejit._transforms.reflection.libraries import Owner
from tracejit._transforms.reflection.policy import WalkPolicy, signature
from tracejit._transforms.reflection.snapshot import Reading, Snapshot, arrays_in
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import EFFECTS, MEMORY, SCALARS, SINGLE, Node
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.recorder import is_recording, need_values

_MOST_CACHED_REACHES = 512
# By the bodies' signatures. A walk that starts from a complete reach need not be repeated.
_reaches: dict[Hashable, WalkPolicy] = {}


class Effects:
    """The side effects of one run of a body, which can be undone and shown again."""

    def __init__(self) -> None:
        self.places: dict[Place, str] = {}  # Outside the state, each with its name.
        self.arrays: dict[int, tuple[FlatBase, str]] = {}  # Outside it, and changed in place.
        self.refusals: list[tuple[Place | None, str]] = []  # Why it cannot be done by lane.
        self.values: dict[Place, tuple[object, object]] = {}  # Old and new, for the state too.
        self.nodes: list[tuple[FlatBase, Node, Node]] = []  # The same for arrays.
        self.wholes: list[Change] = []  # Objects that changed as a whole. They are only undone.
        self.kept: list[PyTree] = []  # Values that have changed outside, with all lanes running.

    def __bool__(self) -> bool:
        return bool(self.places or self.arrays or self.refusals)

    def undo(self) -> None:
        for change in self.wholes:
            change.undo()
        self.wholes = []
        self.show(is_after=False)

    def show(self, is_after: bool) -> None:
        """Sets all places and arrays to their values after the body, or else before it."""
        for place, values in self.values.items():
            place.set(values[is_after])
        for array, *nodes in self.nodes:
            if array._node.op is not MEMORY:
                array._node = nodes[is_after]


def seen_in(place: Place) -> PyTree:
    """The value that code reads from a place, which may be a class's default."""
    return place.visible(place.get())


def refuse_unmergeable(construct: Construct, runs: Sequence[Effects]) -> None:
    """Raises for a side effect that lanes cannot each have. There is a run for each arm.

    A place that every arm of a branch assigns is allowed, since its old value does not matter.
    """
    for place, reason in [x for run in runs for x in run.refusals]:
        if construct.is_loop or not all(place in run.places for run in runs):
            raise ScopeError(
                f"{construct.operation}(): {construct} {reason}. Python would do that once, and "
                "for all lanes. Keep the value in an array that is there beforehand, as in "
                "count = Int(0), or pass strict=False if once is enough."
            )


def merge(merger: Merger, runs: Sequence[Effects]) -> dict[Place, object]:
    """Merges the side effects of all arms, and returns the value to store in each place.

    Those values get their nodes when `merger` commits.
    """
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
            arms.append(
                [record_tree(x) for x, _ in arrays] + [record_tree(seen_in(x)) for x in places]
            )
        finally:
            run.show(is_after=False)
    names: Iterable[str] = [name for _, name in arrays] + list(places.values())
    merged = [merger.merge(trees, (name,)) for name, *trees in zip(names, *arms, strict=True)]
    return dict(zip(places, merged[len(arrays) :], strict=True))


@dataclass(frozen=True, slots=True)
class Managed:
    """A body from `@syntax`, which itself moves the state in and out of the user's variables."""

    run: Callable[..., PyTree]
    code: Sequence[object]  # The user's functions that it calls.
    variables: frozenset[Place]  # Those that hold the state.
    excluded: frozenset[Place]  # Python values in these may change.
    load: Callable[..., None] | None = None  # Puts the arguments in the variables.

    def __call__(self, *arguments: object) -> Any:
        return self.run(*arguments)


class EffectMonitor:
    """Made just before a body runs, to find out afterwards what it has changed."""

    def __init__(
        self, functions: Sequence[object], state: Tree, strict: bool, count: int | None = None
    ) -> None:
        """The `functions` are about to be called with `state`, or its first `count` items."""
        self._state, self._strict = state, strict
        self._managed = next((x for x in functions if type(x) is Managed), None)
        if self._managed is not None:
            functions = self._managed.code
        others = [x.value for x in state.children if x.node is None]
        self._snapshot = _walk(functions, others, len(state.children[:count]))
        self._function_count = len(functions)
        self._baseline = Baseline(self._snapshot, partial(_is_foreign, self._snapshot, state))

    @cached_property
    def _state_ids(self) -> set[int]:
        return {id(x.value) for x in self._state.leaves()}

    def reaches(self, value: FlatBase) -> bool:
        """Whether the body's code can access this array."""
        return id(value) in self._snapshot.positions

    def other_name(self, array: FlatBase) -> str | None:
        """The expression by which code can get at a state array, other than as an argument."""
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
        """Whether changes to this place would be noticed."""
        return self._baseline.covers(place.holder)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the body's call. If that raises, arrays and flags that it stored are taken back."""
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
        """The side effects that must be merged by lane or refused. They have all been undone.

        Places in `followed` are ignored, since the caller carries them as state.
        """
        effects = Effects()
        self._followed = {*followed, *(self._managed.variables if self._managed else ())}
        if found := self._baseline.changes():
            own = _keys_by_container(self._state)
            for change in found:
                self._classify_change(effects, change, scope, own)
        if scope.changed:
            self._classify_arrays(effects, scope)
        lanes = _lanes_running(scope, effects) if effects and not scope.depth else "some"
        if lanes != "all":
            effects.undo()
            return effects if lanes == "some" else Effects()
        if scope.parent is not None:
            scope.parent.changed = scope.changed | scope.parent.changed
        rest = Effects()
        rest.kept = [x for x, _ in effects.arrays.values()] + [x.get() for x in effects.places]
        return rest

    def _classify_arrays(self, effects: Effects, scope: Scope) -> None:
        """Adds the arrays changed in place. They report to the scope, so no walk is needed."""
        own, snapshot = self._state_ids, self._snapshot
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

    def _classify_change(
        self, effects: Effects, change: Change, scope: Scope, own: dict[int, tuple[Hashable, ...]]
    ) -> None:
        """Adds one change to `effects`. `own` has the keys of the state's containers, by id."""
        reading, places = change.reading, change.places()
        if reading.accessor is accessors.LOG:
            self._mask_log_entries(reading.holder, change.old[0], scope)
        elif reading.accessor is accessors.CACHE:
            if self._strict and self._depends_on_lanes(change.new[1], scope):
                name = self._snapshot.path_at(reading.position)
                effects.refusals.append((None, f"leaves its own arrays in the cache of {name!r}"))
        elif places is None and id(reading.holder) not in own:
            values = [*change.old[1], *change.new[1]]
            if self._baseline.may_have_made(change) and not self._is_tolerated(reading, values):
                effects.wholes.append(change)
                effects.refusals.append((None, self._described(reading)))
        for place, old, new in places or ():
            keys = own.get(id(reading.holder))
            if keys is not None and (place.is_item or place.key in keys):
                effects.values[place] = (old, new)
            elif self._concerns_lanes(reading, place, old, new, scope):
                self._add_place(effects, reading, place, old, new)

    def _add_place(
        self, effects: Effects, reading: Reading, place: Place, old: object, new: object
    ) -> None:
        effects.values[place] = (old, new)
        effects.places[place] = name = self._snapshot.path_of(reading, place)
        first = place.visible(old)
        if first is None or first is MISSING:
            reason = f"assigns to {name!r}, which has no value for the other lanes"
            effects.refusals.append((place, reason))
        elif not _can_be_merged(first, new):
            reason = f"assigns to {name!r} a Python {describe(new)}, which cannot differ by lane"
            effects.refusals.append((place, reason))

    def _concerns_lanes(
        self, reading: Reading, place: Place, old: object, new: object, scope: Scope
    ) -> bool:
        """Whether an assignment must be merged or refused, and cannot simply be left."""
        managed, first = self._managed, place.visible(old)
        if not self._strict or place in self._followed or _is_equal(first, new):
            return False
        if not self._baseline.may_assign(reading, place, old, new):
            return False
        if (first is None or first is MISSING) and self._baseline.is_memo(reading, place, new):
            return self._depends_on_lanes(new, scope)
        if managed is not None and place in managed.excluded:
            return _has_lanes(new)
        return _has_lanes(new) or not self._is_tolerated(reading, [new])

    def _depends_on_lanes(self, value: object, scope: Scope) -> bool:
        """Whether the arrays in `value` would differ if other lanes had been running.

        Scatters to them do not count, since a scatter is masked already.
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

    def _mask_log_entries(self, log: list[object], start: int, scope: Scope) -> None:
        """Gives the entries from `start` on their own arrays, with zeros in the idle lanes."""
        for number, entry in enumerate(log[start:], start):
            if set(map(id, leaves(entry))) - set(map(id, self._made(entry))):
                entry = log[number] = map_leaves(lambda x: x.__copy__(), entry)
            for array in self._made(entry):
                _clear_other_lanes(array, scope)

    def _arrays(self, value: object) -> list[FlatBase]:
        return [*leaves(value), *self._made(value)]

    def _made(self, value: object) -> list[FlatBase]:
        """The arrays in `value` that the body has created."""
        found = arrays_in(value, self._snapshot.positions)
        return [x for x in found if id(x) not in self._state_ids]

    def _is_tolerated(self, reading: Reading, values: list[object]) -> bool:
        """Whether a change is only to Python values that are excluded, or a package's own."""
        if not self._strict:
            return True
        if accessors.is_generator(reading.accessor) or self._made(values):
            return False
        excluded = {id(x.get()) for x in self._managed.excluded} if self._managed else ()
        while id(reading.holder) not in excluded:
            outer = self._snapshot.origin_at(reading.position)
            module = _module_of(reading)
            owner = self._snapshot.policy.owner(module)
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
        """What the body has done to an object, as a phrase for an error message."""
        name = self._snapshot.path_at(reading.position)
        if accessors.is_generator(reading.accessor):
            return "draws from another library's generator, where tracejit.rng() would serve"
        if isinstance(reading.holder, Iterator):
            return f"advances the iterator {name!r}"
        return f"changes the {describe(reading.holder)} {name!r}"


def _is_foreign(snapshot: Snapshot, state: Tree, old: object, new: object) -> bool:
    """Whether a place's change from `old` to `new` shows that another thread made it."""
    strange = arrays_in(new, {*snapshot.positions, *[id(x.value) for x in state.leaves()]})
    if any(map(scopes.is_from_other_thread, strange)):
        return True
    # Or another thread's body has been undone, which brings back an array from before all scopes.
    is_old = any(not hasattr(x, "_birth") for x in strange)
    return is_old and any(map(scopes.is_from_other_thread, leaves(old)))


def _why_not_by_lane(
    array: FlatBase, old: Node, origin: Reading | None, scope: Scope
) -> str | None:
    """Why a change to `array` cannot be redone with a select, or None if it can."""
    new, holder = array._node, origin and origin.holder
    if isinstance(holder, Shaped) and not isinstance(holder, ArrayBase):
        return "an array of tracejit.numpy"
    if array._family.device is not scope.construct.family.device:
        return "an array of the other back end"
    if new.entry is not None and new.entry.op is ops.CAST and old.entry is None:
        return None if any(new.entry.sources) else "by enable_grad()"
    return None


def _module_of(reading: Reading) -> str:
    """The module that defines the object of a reading."""
    holder = reading.holder
    if type(holder) is FunctionType or (reading.position < 0 and type(holder) is dict):
        variables = holder.__globals__ if type(holder) is FunctionType else holder
        return variables.get("__name__") or ""
    return libraries.module_of(holder if isinstance(holder, type) else type(holder))


def _is_data(module: str) -> bool:
    """Whether a standard module's objects are plain data, owned by whoever holds them."""
    return libraries.is_pure_module(module) or module.lstrip("_") in ("queue", "contextvars")


def _walk(functions: Sequence[object], values: list[object], arguments: int) -> Snapshot:
    """A snapshot of all that `functions` can access, when called with `values`."""
    roots, key = [*functions, *values], tuple(map(signature, functions))
    if (policy := _reaches.get(key)) is not None:
        found = Snapshot(policy, roots, arguments)
        # A verdict must not depend on what an earlier body was given.
        if len(found.codes) == found.policy.learnt:
            _reaches[key] = found.policy
            return found
    if len(_reaches) >= _MOST_CACHED_REACHES:
        _reaches.clear()
    found = Snapshot(WalkPolicy(functions[0], is_keyed=False), roots, arguments)
    _reaches[key] = found.policy
    return found


def _keys_by_container(tree: Tree) -> dict[int, tuple[Hashable, ...]]:
    trees = [tree]
    for each in trees:
        trees += each.children
    return {id(x.value): (*x.keys, "_array", "_shape") for x in trees if x.keys is not None}


def _has_lanes(value: PyTree) -> bool:
    return any(map(is_traced, leaves(value, stored=False)))


def _is_equal(old: object, new: object) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(_is_equal, old, new))
    is_plain = type(old) is type(new) and type(old) in (int, float, str)
    return old is new or (is_plain and repr(old) == repr(new))


def _can_be_merged(old: object, new: object) -> bool:
    """Whether a select could choose between two values. `Merger` checks the details."""
    if new is None or new is MISSING:
        return False
    is_structure = children_of(old) is not None and type(old) is type(new)
    return _has_lanes(old) or _has_lanes(new) or is_structure or type(old) is type(new) is bool


def _clear_other_lanes(array: FlatBase, scope: Scope) -> None:
    """Zeroes the lanes that are not running. A symbolic array is left, to raise when used."""
    node, condition = array._node, scope.condition
    is_own = bool(scope.depth) and scopes.depth_of(node) >= scope.depth
    is_alike = array._family.device is scope.construct.family.device
    has_lanes = node.shape == condition.shape or (node.shape == SINGLE and node.op in SCALARS)
    is_input = node.entry is not None and not any(node.entry.sources)  # It must stay one.
    if has_lanes and is_alike and not is_own and not is_input:
        operands = (condition, node, zero_like(node))
        array._node = tracing.lanewise(scope.construct.operation, ops.SELECT, *operands)


def _lanes_running(scope: Scope, effects: Effects) -> Literal["all", "none", "some"]:
    """How many lanes ran an evaluated body. Unless only some did, no merging is needed."""
    if is_recording():
        if effects.refusals:
            need_values("evaluated code that changes Python values")
        return "some"
    mask = wrap(scope.construct.family[BOOL], scope.condition)
    count = reduce.count(mask).item()
    return "none" if not count else "all" if count == len(mask) else "some"
