"""`while_loop`. The condition is asked once beforehand, and then at the end of each iteration.

A symbolic loop's body gets copies of the state, so other threads may go on reading the originals.
If it also reaches an original through a closure, that means the first value if the state is
rebound, and the present one if it is changed in place. In the second case the body is traced again,
with the original itself.

What the body turns out to change outside its state is *captured*: the next tracing has it as state.
Start at `while_loop`, and then `_Loop`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tracejit._ops.flat import evaluation, reduce, scopes, tracking
from tracejit._ops.flat.arguments import listed
from tracejit._ops.flat.base import FlatBase, an_instance, count_operation, wrap
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.create import full
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.scopes import Construct, Scope
from tracejit._ops.flat.tracking import track_state
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._transforms.capture.memo import memoised
from tracejit._transforms.control import side_effects, tracing
from tracejit._transforms.control.closing import Body
from tracejit._transforms.control.side_effects import EffectMonitor, Effects, Managed, seen_in
from tracejit._transforms.control.state import Merger, Tree, record_tree
from tracejit._transforms.control.tapes import NeedsValues
from tracejit._transforms.reflection.accessors import Place
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import MEMORY, Node, make_node
from tracejit.runtime.context import JitFlag
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.recorder import need_values

State = tuple[Any, ...]
_OPERATION = "while_loop"
_node = partial(tracing.lanewise, _OPERATION)


class _Captures:
    """The arrays and Python places that a body changes outside its state, each with its name."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[FlatBase, str]] = {}
        self.places: dict[Place, str] = {}

    def add(self, effects: Effects) -> None:
        # An array in such a place goes round with it, unless it proves to have another name too.
        held = {id(x) for place in effects.places for x in leaves(seen_in(place))}
        self.arrays |= {key: x for key, x in effects.arrays.items() if key not in held}
        self.places |= effects.places

    def within_reach(self, monitor: EffectMonitor) -> _Captures:
        """Those that still apply when the same loop is met again."""
        found = _Captures()
        found.arrays = {key: x for key, x in self.arrays.items() if monitor.reaches(x[0])}
        found.places = {x: name for x, name in self.places.items() if monitor.covers(x)}
        return found

    def names(self) -> list[str]:
        return [name for _, name in self.arrays.values()] + list(self.places.values())

    def values(self) -> list[PyTree]:
        return [*[array for array, _ in self.arrays.values()], *map(seen_in, self.places)]

    def assign(self, values: Sequence[PyTree]) -> None:
        for place, value in zip(self.places, values[len(self.arrays) :], strict=True):
            place.set(value)

    @contextmanager
    def holding(self, values: Sequence[PyTree]) -> Iterator[None]:
        """A block in which the captured places have these values."""
        before = {place: place.get() for place in self.places}
        try:
            self.assign(values)
            yield
        finally:
            for place, value in before.items():
                place.set(value)


class _StateBinder:
    """Gives a symbolic loop's body its state, with the scope's parameters for the arrays' nodes."""

    def __init__(self, scope: Scope, shared: dict[int, bool], wide: dict[int, g.Shape]) -> None:
        """`shared` has the identities of the flat arrays that are not to be copied.

        False marks one that is only shared as part of a container, which is changed in place.
        `wide` has the shapes that some leaves are broadcast to, by their positions.
        """
        self._scope, self._shared, self._wide = scope, shared, wide
        self._positions = itertools.count()
        self._copied: set[int] = set()
        self._repeated: set[int] = set()  # Those that are in the state twice.
        self._bound: set[int] = set()
        self._containers: dict[int, Tree] = {}  # Those copied, by their own and their copies' ids.

    def bind(self, tree: Tree, is_shared: bool = False) -> PyTree:
        """The tree for the body: a copy, except for the parts that are shared."""
        if tree.node is not None:
            is_shared |= self._shared.get(id(tree.value), False)
            return self._bind_array(tree.value, tree.node, is_shared)
        if tree.keys is None:
            return tree.value
        if self._shared and tree.is_mutable:
            is_shared |= any(id(leaf.value) in self._shared for leaf in tree.leaves())
        children = [self.bind(child, is_shared) for child in tree.children]
        if all(x is child.value for x, child in zip(children, tree.children, strict=True)):
            return tree.value
        copy = tree.holding(children)
        for container in (tree.value, copy):
            self._containers[id(getattr(container, "_items", container))] = tree
        return copy

    def _bind_array(self, array: FlatBase, node: Node, is_shared: bool) -> FlatBase:
        key, shape = id(array), self._wide.get(next(self._positions))
        if node.op is MEMORY or (is_shared and key in self._bound):
            return array
        first = node if shape is None else full(type(array), wrap(type(array), node), shape)._node
        parameter = self._scope.parameter(first)
        track_state(parameter, array._family, self._scope.construct.tracks_state)
        if is_shared:
            self._scope.changed[key] = (array, node)
            array._node = parameter
            self._bound.add(key)
            self._scope.originals[key] = (array, array)
            return array
        (self._repeated if key in self._copied else self._copied).add(key)
        copy = wrap(type(array), parameter)
        self._scope.originals[id(copy)] = (copy, array)
        return copy

    def finds_conflicts(
        self, before: Tree, given: Tree, left: Tree, monitor: EffectMonitor, effects: Effects
    ) -> bool:
        """Whether more has to be shared, and the body traced again.

        `left` is what the body has made of the objects that it was `given`.
        """
        shared, known = self._shared, dict(self._shared)
        shared |= dict.fromkeys(effects.arrays.keys() & self._copied, True)
        for place in effects.places:
            if (tree := self._containers.get(id(place.holder))) is not None:
                for leaf in tree.leaves():
                    shared.setdefault(id(leaf.value), False)
        for old, bound, now in _aligned(before, given, left):
            key = id(old.value)
            is_changed = now.node is not bound.node and getattr(now.node, "op", None) is not MEMORY
            is_twice = key in self._repeated or (key in self._bound and key in self._copied)
            if is_changed and (is_twice or monitor.reaches(old.value)):
                is_in_place = (
                    now.value is bound.value
                    or id(bound.value) in self._scope.changed.keys() - self._bound
                )
                shared[key] = shared.get(key, False) or is_in_place
        return shared != known


def _aligned(first: Tree, *others: Tree) -> list[tuple[Tree, ...]]:
    """Each flat array of the first tree, with whatever the others have in its place."""
    if first.node is not None:
        return [(first, *others)]
    missing = Tree(None)
    return [
        found
        for number, child in enumerate(first.children)
        for found in _aligned(
            child, *[x.children[number] if x.keys == first.keys else missing for x in others]
        )
    ]


def _tensor_leaves(tree: Tree) -> Iterator[int]:
    """The identities of the subtrees that are the flat arrays of tensors."""
    for child in tree.children:
        yield from _tensor_leaves(child) if tree.shape is None else [id(child)]


def while_loop(
    state: State,
    cond: Callable[..., object],
    body: Callable[..., State],
    labels: Sequence[str] = (),
    label: str | None = None,
    mode: str | None = None,
    strict: bool = True,
    compress: bool | None = None,
    max_iterations: int | None = None,
) -> Any:
    """`while cond(*state): state = body(*state)`, for each lane by itself. Returns the state.

    With a Python condition that is just what happens. With a mask, `mode` is "symbolic", which
    traces the body into the kernel, or "evaluated", which runs a kernel for each iteration.
    `labels` name the state in errors, and `label` the loop in generated code. Unless `strict` is
    off, it is an error if a part of the state that is no array changes. The last two options change
    nothing.
    """
    tracing.check_options(_OPERATION, mode, label, cond, body)
    if not isinstance(state, tuple | list):
        raise OperandError(f"while_loop(): the state is {an_instance(state)}. Pass a tuple: (x,).")
    state, labels = tuple(state), listed(_OPERATION, "labels", labels)
    while True:
        going = cond(*state)
        shape = tracing.condition_shape(going)
        going = bool(going) if mode == "scalar" else tracing.as_condition(_OPERATION, going)
        if going is True and mode in ("symbolic", "evaluated"):
            going = next((x.value._family[BOOL](True) for x in record_tree(state).leaves()), True)
        if going is False:
            return state
        if going is not True:
            break
        state = _iteration(body, state)
    arguments = (cond, body, state, going, shape, mode, strict, label, labels)
    if type(body) is Managed or not tracing.is_symbolic(mode, JitFlag.SymbolicLoops):
        return _masked_loop(*arguments)
    return memoised(partial(_masked_loop, *arguments), (body, cond), arguments[2:])


def _masked_loop(
    cond: Callable[..., object],
    body: Callable[..., State],
    state: State,
    going: FlatBase,
    shape: g.Shape,
    mode: str | None,
    strict: bool,
    label: str | None,
    labels: Sequence[str],
) -> State:
    """`while_loop` with a mask for its condition: symbolic if possible, or else evaluated."""
    construct = tracing.start(_OPERATION, going._family, mode, JitFlag.SymbolicLoops, label)
    construct.shape = shape
    if construct.symbolic:
        try:
            return _Loop(construct, cond, body, going, strict, labels).symbolic(state)
        except NeedsValues as reason:
            construct = reason.give_way(construct)
    return _Loop(construct, cond, body, going, strict, labels).evaluated(state)


def _iteration(body: Callable[..., State], state: State) -> State:
    result = body(*state)
    if not isinstance(result, tuple | list) or len(result) != len(state):
        found = (
            f"{len(result)} values"
            if isinstance(result, tuple | list)
            else f"{an_instance(result)}"
        )
        raise OperandError(
            f"while_loop(): the body returned {found}. It must return the whole state, as a tuple "
            f"of {len(state)}."
        )
    return tuple(result)


def _twice(name: str) -> ScopeError:
    return ScopeError(
        f"while_loop(): {name} is in the state under another name too, and is both changed in "
        "place and replaced. Pass a copy for one of them."
    )


def _changed_and_replaced(
    monitor: EffectMonitor, merger: Merger, before: Tree, scope: scopes.Scope
) -> dict[int, tuple[FlatBase, str]]:
    """Arrays of the state that the body changes through another name, and does not return."""
    kept = {id(slot.array) for slot in merger.slots}
    lost = scope.changed.keys() - kept
    arrays = [x.value for x in before.leaves() if id(x.value) in lost]
    return {id(x): (x, name) for x in arrays if (name := monitor.other_name(x)) is not None}


class _Loop:
    """One call of `while_loop` with a mask for its condition."""

    def __init__(
        self,
        construct: Construct,
        cond: Callable[..., object],
        body: Callable[..., State],
        going: FlatBase,
        strict: bool,
        labels: Sequence[str],
    ) -> None:
        self._construct, self._cond, self._body = construct, cond, body
        self._mask, self._first = type(going), going._node
        self._labels, self._strict = labels, strict
        self._shared: dict[int, bool] = {}
        self._wide: dict[int, g.Shape] = {}
        self._captures = _Captures()

    def _monitor(self, state: Tree) -> EffectMonitor:
        return EffectMonitor((self._body, self._cond), state, self._strict)

    def _run(self, state: State) -> tuple[State, Node]:
        """The next state, and which lanes go on with it."""
        state = _iteration(self._body, state)
        again = convert(
            _OPERATION, self._mask, tracing.as_condition(_OPERATION, self._cond(*state))
        )
        return state, again._node

    def evaluated(self, state: State) -> State:
        """Runs a kernel for each iteration, until no lane is left."""
        need_values("an evaluated loop")
        construct, active = self._construct, wrap(self._mask, tracing.running(self._first))
        changed: list[PyTree] = []
        while True:
            evaluation.eval(active, state, changed, list(construct.locals.values()))
            construct.locals.clear()
            if not reduce.any(active):
                construct.finish()
                return state
            state, active._node, changed = self._evaluated_iteration(state, active._node)

    def _evaluated_iteration(self, state: State, active: Node) -> tuple[State, Node, list[PyTree]]:
        """The next state, the lanes that go on, and what has changed outside the state."""
        merger = Merger(self._construct, self._strict, {"state": self._labels})
        with tracing.attempt(self._construct, record_tree(state)) as attempt:
            before = attempt.before
            monitor = self._monitor(before)
            with attempt.scope(active) as scope, monitor.running():
                state, again = self._run(state)
                after = record_tree(state)
            outside = monitor.finish(scope)
            attempt.restore()
            side_effects.refuse_unmergeable(self._construct, [outside])
            merger.changed.update(scope.changed)
            state = merger.widened(before, after)
            if merger.has_widened:
                before = record_tree(state)
            state = merger.follow(before, before, after, ("state",))
            outside.arrays |= _changed_and_replaced(monitor, merger, before, scope)
            assigned = side_effects.merge(merger, [Effects(), outside])
            nodes = [_node(ops.SELECT, active, *slot.nodes[::-1]) for slot in merger.slots]
            merger.commit(nodes)
            for place, value in assigned.items():
                place.set(value)
        tracking.end_iteration(nodes)
        changed = [slot.array for slot in merger.slots] + outside.kept
        return state, _node(ops.AND, active, again), changed

    def symbolic(self, state: State) -> State:
        """Traces the body into a region, as often as it takes to learn what its state is."""
        construct, count = self._construct, len(state)
        # Or each loop around this one would double the number of times that it is traced.
        around = scopes.symbolic_scope()
        earlier = (around.root if around else construct).captures
        if construct.location in earlier:
            self._captures = earlier[construct.location].within_reach(
                self._monitor(record_tree(state))
            )
        state = (*state, *self._captures.values())
        while True:
            self._shared |= dict.fromkeys(self._captures.arrays, True)
            with tracing.attempt(construct, record_tree(state)) as attempt:
                state, is_final = self._attempt(attempt, count)
            if is_final:
                self._captures.assign(state[count:])
                return state[:count]
            earlier[construct.location] = self._captures

    def _attempt(self, attempt: tracing.Attempt, count: int) -> tuple[State, bool]:
        """Traces the body once. Gives the loop's result and True, or a state to try again with.

        The state has the captures after its first `count` items.
        """
        construct, before, captures = self._construct, attempt.before, self._captures
        construct.found_tracked = False
        everyone = make_node(g.LITERAL, BOOL, self._first.shape, (), b"\1")
        with attempt.scope(tracing.running(everyone)) as scope:
            binder = _StateBinder(scope, self._shared, self._wide)
            given = record_tree(binder.bind(before))
            with captures.holding(given.value[count:]):
                if type(self._body) is Managed and self._body.load is not None:
                    self._body.load(*given.value[:count])
                monitor = EffectMonitor((self._body, self._cond), given, self._strict, count)
                with monitor.running():
                    state, again = self._run(given.value[:count])
                    after, left = (
                        record_tree((*state, *captures.values())),
                        record_tree(given.value),
                    )
                outside = monitor.finish(scope, captures.places)
        for node in (again, *[leaf.node for leaf in after.leaves()], *scope.statements):
            scopes.depth_of(node)
        attempt.restore()
        side_effects.refuse_unmergeable(construct, [outside])
        retries = binder.finds_conflicts(before, given, left, monitor, outside)
        if construct.found_target:
            construct.found_target, construct.knows_targets, retries = False, True, True
        if outside and not retries:
            attempt.undo()
            captures.add(outside)
            return (*before.value[:count], *captures.values()), False
        labels = [*self._labels[:count], *[None] * (count - len(self._labels)), *captures.names()]
        merger = Merger(construct, self._strict, {"state": labels})
        merger.changed.update(scope.changed)
        first = record_tree(merger.widened(before, after))
        if merger.has_widened:  # There are new leaves, so positions have changed.
            self._wide.clear()
        elif not retries and not (scope.has_read_size and self._widens(given, after, again)):
            result = merger.follow(before, given, after, ("state",))
            moved = {id(x.value) for x in left.leaves() if x.node.op not in (g.PARAMETER, g.MEMORY)}
            for key, (_, name) in _changed_and_replaced(monitor, merger, before, scope).items():
                if key in moved and key not in captures.arrays:
                    raise _twice(repr(name))
            if not self._finds_derivatives(merger):
                self._close(scope, merger, again)
                return result, True
        attempt.undo()
        first.restore()
        return first.value, False

    def _widens(self, given: Tree, after: Tree, again: Node) -> bool:
        """Whether some state of size 1 gets a value for each lane, and must start at full size."""
        known, in_tensors = len(self._wide), set(_tensor_leaves(given))
        for position, (old, new) in enumerate(_aligned(given, after)):
            if old.node and new.node and new.node is not old.node and id(old) not in in_tensors:
                lanes = max(new.node.shape, again.shape, self._first.shape)
                if old.node.shape == g.SINGLE != lanes:
                    self._wide[position] = lanes
        return len(self._wide) > known

    def _finds_derivatives(self, merger: Merger) -> bool:
        """Whether the body was traced without derivatives that later iterations would bring."""
        construct = self._construct
        found = construct.found_tracked
        for parameter, new in (slot.nodes for slot in merger.slots):
            if parameter.entry is None and tracking.if_tracked(new.entry):
                found, construct.tracks_state = found or not construct.tracks_state, True
        return found

    def _close(self, scope: scopes.Scope, merger: Merger, again: Node) -> None:
        """Makes the region, and gives its results to the state's arrays."""
        following: dict[Node, Node] = {scope.parameter(self._first): again}
        for slot in merger.slots:
            parameter, new = slot.nodes
            if parameter.op is g.MEMORY:
                raise scopes.rewritten_target(self._construct)
            if following.setdefault(parameter, new) is not new:
                raise _twice(merger.name(slot.path))
        tracing.check_assumptions(
            scope, [(slot.nodes[0], partial(merger.name, slot.path)) for slot in merger.slots]
        )
        parameters = list(following)
        body = Body(self._construct, scope.depth)
        body.add_block(scope, list(following.values()), parameters)
        results = dict(zip(parameters, body.close([x.dtype for x in parameters]), strict=True))
        merger.commit([results[slot.nodes[0]] for slot in merger.slots])
        for slot in merger.slots[:1]:
            count_operation(slot.array)
