"""The loops and branches that are being traced, and what they mean for other operations.

A node is *symbolic* if it depends on one of a scope's `SYMBOLS`. Tracing never asks: the answer is
worked out when it is needed, and kept in the node's stamp, as minus one minus the depth of the
innermost such scope. When a scope closes, its nodes change class, and then raise if they are used.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.graph import SINGLE, Location, Node, Shape, make_node
from tracejit.runtime.context import JitFlag, thread, tracers
from tracejit.runtime.evaluate import lock as lock
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.interrupts import WeakTable
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.settings import set_flag

if TYPE_CHECKING:
    from tracejit._ops.flat.base import FlatBase
    from tracejit._ops.flat.families import Family
    from tracejit._ops.flat.tracking import TapeEntry

OTHER_MODE = "pass mode='evaluated'"
_DEEPEST = 100  # Of symbolic scopes. Compiling one takes a few of Python's frames.
_PATIENCE = 30  # Seconds.

_released = threading.Condition(lock)
opened: list[Scope] = []  # In any thread. Hot paths test this before they look any further.


def is_from_other_thread(array: FlatBase) -> bool:
    """Whether another thread made the array while some scope was open."""
    return getattr(array, "_birth", thread.birth)[0] is not thread.birth[0]


@dataclass
class ScatterTarget:
    """An array that a symbolic scope scatters to. Meanwhile its node is `memory`."""

    array: FlatBase
    memory: Node
    accesses: list[g.Access] = field(default_factory=list)  # Its reads too.
    is_read: bool = False
    owners: FlatBase | None = None  # Which lane has claimed each element: see `arrays.access`.


@dataclass(eq=False)
class Construct:
    """One call of `while_loop` or the like. Each tracing of a body has a scope."""

    operation: str
    location: Location
    family: Family  # That of its condition.
    symbolic: bool
    is_loop: bool = False
    label: str | None = None
    shape: Shape = ()  # Of its condition, which may be a tensor.
    # By the array's `id`. The outermost symbolic construct has those of all inside it.
    targets: dict[int, ScatterTarget] = field(default_factory=dict)
    locals: dict[int, Any] = field(default_factory=dict)  # Taken over, or written.
    # The outermost symbolic one has what each loop changed outside its state, by its location.
    captures: dict[Location, Any] = field(default_factory=dict)
    rewritten: set[int] = field(default_factory=set)  # Arrays of its own that changed in place.
    # For each entry that it adds to, the gradient and a float64 sum: see `autodiff.accumulator`.
    sums: WeakTable[TapeEntry, tuple[FlatBase, FlatBase]] = field(default_factory=WeakTable)
    followers: list[Callable[[], None]] = field(default_factory=list)  # Called once it is closed.
    knows_targets: bool = False  # A loop that has been traced before, and has met them all.
    found_target: bool = False
    tracks_state: bool = False  # A loop whose state gains derivatives as it runs.
    found_tracked: bool = False  # Its memory has gained them.
    first_serial: int = 0  # Older entries are from outside.
    thread: int = field(default_factory=threading.get_ident)

    def __str__(self) -> str:
        kind = "symbolic " * self.symbolic + ("loop" if self.is_loop else "branch")
        return f"the {kind} at {at(self.location)}"

    def evaluated(self) -> Construct:
        """A new construct for the same call, in evaluated mode."""
        fields = (self.operation, self.location, self.family, False, self.is_loop, self.label)
        return Construct(*fields, self.shape, first_serial=self.first_serial)

    def finish(self) -> None:
        while self.followers:
            self.followers.pop(0)()

    def unreadable(self) -> ScopeError:
        """The error for reading the values of an array that is computed inside this construct."""
        if not any(scope.construct is self for scope in opened):
            return self.ended()
        return ScopeError(
            f"This needs the values of an array that is computed inside {self}, and it has none "
            f"until the kernel runs. Use tracejit.print() to see them, or {OTHER_MODE}."
        )

    def ended(self) -> ScopeError:
        """The error for using such an array after the construct has ended."""
        way_out = "Add it to the loop's state" if self.is_loop else "Return it from every arm"
        return ScopeError(
            f"This array was computed inside {self}, and means nothing once that has been left. "
            f"{way_out}, or {OTHER_MODE}."
        )


class Scope:
    """A body that is being traced. Enter it with `with`."""

    def __init__(self, construct: Construct, condition: Node) -> None:
        """The `condition` says which lanes enter, and takes the enclosing scope into account."""
        self.construct, self.parent, self.condition = construct, thread.scope, condition
        self.depth: int = (self.parent.depth if self.parent else 0) + construct.symbolic
        self.root: Construct = self.parent.root if self.parent and self.parent.depth else construct
        if self.depth > _DEEPEST:
            raise RecursionError(
                f"{construct.operation}(): {construct} is nested {self.depth} deep, and the limit "
                f"is {_DEEPEST}. Every arm is traced, so a function cannot call itself under a "
                "mask: use a loop with a stack from alloc_local(), or switch() for many arms."
            )
        self._birth = thread.birth = (thread.birth[0], thread.birth[1] + 1)
        self.parameters: list[Node] = []
        self.mask = self.parameter(condition) if construct.symbolic else condition
        self.statements: list[Node] = []
        self.entries: list[TapeEntry] = []  # Of the tracked nodes that depend on it.
        self.changed: dict[int, tuple[FlatBase, Node]] = {}  # Rebound arrays, and their old nodes.
        self.scattered: set[int] = set()  # Arrays that an evaluated body has scattered to.
        self.arguments: set[TapeEntry | None] = set()  # The entries of an arm's arguments.
        # By `id`, each array that the body was given, and the array outside that it stands for.
        self.originals: dict[int, tuple[FlatBase, FlatBase]] = {}
        self.has_read_size = False  # See `note_size_read`.
        self.assumed: list[tuple[Node, str, Location]] = []  # State that must not change, and why.

    def parameter(self, first: Node) -> Node:
        """A new symbol of this body, which stands for the node `first` on entry."""
        node = make_node(g.PARAMETER, first.dtype, first.shape, (first,), self.construct)
        node.stamp, node.entry = -1 - self.depth, first.entry
        self.parameters.append(node)
        return node

    def __enter__(self) -> Scope:
        thread.scope = self
        opened.append(self)
        tracers.add(self)
        set_flag(JitFlag.SymbolicScope, self.depth > 0)
        return self

    def __exit__(self, *_: object) -> None:
        """It may be called again, in case Ctrl-C has cut it or `__enter__` short."""
        thread.scope = self.parent
        if self in opened:
            opened.remove(self)
        tracers.discard(self)
        set_flag(JitFlag.SymbolicScope, self.depth > self.construct.symbolic)

    def has_made(self, array: FlatBase) -> bool:
        """Whether this thread has made a flat array since the scope began."""
        maker, number = getattr(array, "_birth", (None, 0))
        return maker is self._birth[0] and number >= self._birth[1]

    def outwards(self) -> list[Scope]:
        """This scope and those around it."""
        return [self, *self.parent.outwards()] if self.parent else [self]

    def restrict(self, mask: Node, lanes: Shape, widens: bool = True) -> Node:
        """The `mask` of an operation of shape `lanes`, less the lanes that are not running here.

        If it `widens`, an operation on one lane becomes an operation on all that are here.
        """
        own = self.mask
        if lanes == SINGLE != own.shape and not widens:
            if not self.depth:
                own = make_node(g.REDUCE, own.dtype, SINGLE, (own,), g.Fold(ops.OR))
            return make_node(ops.AND, own.dtype, SINGLE, (mask, own))
        if own.shape != SINGLE and lanes not in (SINGLE, own.shape):
            if self.construct.symbolic:
                raise ScopeError(
                    f"An operation on {lanes[0]} lanes cannot be inside {self.construct}, which "
                    f"has {own.shape[0]}. Move it out, or {OTHER_MODE}."
                )
            own = make_node(g.REDUCE, own.dtype, SINGLE, (own,), g.Fold(ops.OR))
        shape = lanes if own.shape == SINGLE else own.shape
        return make_node(ops.AND, own.dtype, shape, (mask, own))


def symbolic_scope() -> Scope | None:
    """This thread's innermost scope, if it or a scope around it is symbolic."""
    scope = thread.scope if opened else None
    return scope if scope is not None and scope.depth else None


@contextmanager
def lifted() -> Iterator[None]:
    """A block traced outside all scopes, for work that is the same whichever lanes are running."""
    scope, thread.scope = thread.scope, None
    try:
        yield
    finally:
        thread.scope = scope


def depth_of(root: Node) -> int:
    """The depth of the innermost symbolic scope that a node depends on, or 0 if there is none."""
    if not root.stamp and root.operands:
        with lock:  # An evaluation stamps nodes too.
            stack = [root]
            while stack:
                node, least = stack[-1], -1
                for operand in node.operands:
                    if operand.stamp < least:
                        least = operand.stamp
                    elif not operand.stamp and operand.operands:
                        stack.append(operand)
                if stack[-1] is node:
                    stack.pop().stamp = least
    return max(-1 - root.stamp, 0)


def concrete(operation: str, node: Node) -> Node:
    """The node outside all symbolic bodies with this value, for an operand that is needed whole.

    Loop state gives its first value, and is then `assumed` not to change. Other symbolic nodes
    raise.
    """
    scope = symbolic_scope()
    while scope is not None:
        depth = depth_of(node)
        if (source := _behind_alias(node)) is not node:
            node = source
            continue
        if not depth:
            break
        owner = next((s for s in scope.outwards() if s.construct is node.data), None)
        if node.op is not g.PARAMETER or owner is None:
            raise ScopeError(
                f"{operation}(): this needs all of an array, and each lane computes its own part "
                f"of it inside {scope.construct}. Move the operation out, or {OTHER_MODE}."
            )
        owner.assumed.append((node, operation, user_location()))
        node = node.operands[0]
    return node


def first_value(node: Node) -> Node:
    """What the node stands for, if it is a body's copy of state or of an argument."""
    while True:
        source = node.operands[0] if node.op is g.PARAMETER else _behind_alias(node)
        if source is node:
            return node
        node = source


def _behind_alias(node: Node) -> Node:
    source = (node.operands or (node,))[0] if node.op is ops.CAST else node
    is_same = source.dtype is node.dtype and source.entry is node.entry
    return source if is_same and source.shape == node.shape else node


def across_lanes(node: Node) -> None:
    """Checks a new node whose elements each depend on other lanes."""
    if symbolic_scope() is None:
        return
    source = node.operands[0]
    if node.op is g.VIEW and source.shape == SINGLE and depth_of(source):
        node.op, node.data = ops.CAST, node.dtype  # Each lane has a value of its own already.
    else:
        node.operands = tuple([concrete(node.op.name, x) for x in node.operands])


def note_size_read(node: Node) -> None:
    """Tells the open scopes if code has seen a size of 1 where each lane may have its own value.

    A loop is then traced again, with its changing state at the full size.
    """
    if (scope := symbolic_scope()) is not None and node.shape == SINGLE and depth_of(node):
        for outer in scope.outwards():
            outer.has_read_size = True


def note_change(array: FlatBase) -> None:
    """Tells the open scopes that an array is about to be rebound to another node."""
    if (scope := thread.scope) is None:
        return
    if array._node.op is g.MEMORY:
        raise rewritten_target(scope.root)
    for outer in scope.outwards():
        if outer.depth and id(array) in outer.originals:
            outer.construct.rewritten.add(id(_original(outer, array)))
    scope.changed.setdefault(id(array), (array, array._node))


def rewritten_target(construct: Construct) -> ScopeError:
    return ScopeError(
        f"{construct.operation}(): {construct} both scatters to an array and changes it lane by "
        "lane. Make every change with a scatter."
    )


def note_write(array: FlatBase) -> None:
    """Tells the open scopes, none of which is symbolic, that an array is scattered to."""
    for scope in thread.scope.outwards() if thread.scope else ():
        scope.scattered.add(id(array))


def is_taken(array: FlatBase) -> bool:
    """Whether another thread is tracing a body that scatters to the array."""
    node = array._node
    return node.op is g.MEMORY and node.data.thread != threading.get_ident()


def await_release(array: FlatBase) -> None:
    """Waits while the array `is_taken`. Call this with the `lock`, before changing an array."""
    while is_taken(array):
        construct = array._node.data
        if not _released.wait(_PATIENCE):
            raise ScopeError(
                f"This {type(array).__name__} cannot be changed while another thread traces "
                f"{construct}, which scatters to it. That has gone on for {_PATIENCE} s, so the "
                "threads may be waiting for each other. Give each an array of its own."
            )


def release(targets: Sequence[tuple[FlatBase, Node]]) -> None:
    """Ends `take_over`: gives each array its node, and wakes the threads that wait for it."""
    if targets:
        with _released:
            for array, node in targets:
                array._node = node
            _released.notify_all()


def _original(scope: Scope, array: FlatBase) -> FlatBase:
    for outer in scope.outwards():
        array = outer.originals.get(id(array), (array, array))[1]
    return array


def target_of(operation: str, scope: Scope, array: FlatBase) -> ScatterTarget:
    """The record of an array that a symbolic scope scatters to. The first call takes it over."""
    original, root = _original(scope, array), scope.root
    if (target := root.targets.get(id(original))) is None:
        loops = [s.construct for s in scope.outwards() if s.depth and s.construct.is_loop]
        await_release(original)
        node = array._node if array._node.op is not g.MEMORY else original._node
        if any(id(original) in outer.construct.rewritten for outer in scope.outwards()):
            raise rewritten_target(root)
        if node.op is g.MEMORY or (loops and loops[-1].knows_targets):
            raise ScopeError(
                f"{operation}(): this array was made inside {root}, where all lanes would have to "
                f"share it. Make it beforehand, use alloc_local(), or {OTHER_MODE}."
            )
        concrete(operation, node)
        # Another thread may have changed the original since a loop made its copy.
        target = take_over(scope, original, concrete(operation, original._node))
        if loops:
            loops[-1].found_target = True
    array._node = target.memory
    return target


def take_over(scope: Scope, array: FlatBase, node: Node) -> ScatterTarget:
    """Rebinds an array to a `MEMORY` that starts as `node`, until the outermost scope ends."""
    memory = make_node(g.MEMORY, node.dtype, node.shape, (node,), scope.root)
    memory.stamp, array._node = -2, memory
    target = scope.root.targets[id(array)] = ScatterTarget(array, memory)
    return target


def _refuse(node: Node, name: str) -> type[Node]:
    if name == "__class__":
        return Node
    raise object.__getattribute__(node, "data").ended()


_Ended = type("Ended", (Node,), {"__slots__": (), "__getattribute__": _refuse})


def end(nodes: list[Node], construct: Construct) -> None:
    """Makes the nodes of a closed scope raise `construct.ended()` when they are next used."""
    for node in nodes:
        if type(node) is Node:
            node.data, node.operands, node.entry = construct, (), None
            node.__class__ = _Ended
