"""Spares a symbolic loop or branch its tracing, if it has come up before just as it does now.

The key of a call has all the Python state that its code can reach, as for `freeze`, and the types,
sizes and relations of its arrays. When a key comes up again, the call is captured as a
`TapedFunction`, which is inlined from then on. That gives the very graph that tracing would.

Nobody has asked for this, so it must not show. Code that could tell is always traced: what prints,
reads values, sets gradients or flags, or can reach anything that the walk cannot account for. Start
at `memoised`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tracejit._ops.flat import scopes, tracking
from tracejit._ops.flat.base import FlatBase, count_operation
from tracejit._ops.flat.custom_derivatives import CUSTOM
from tracejit._transforms.capture.calls import Capture, Inputs, StandIns
from tracejit._transforms.capture.taped import TapedFunction, close
from tracejit._transforms.capture.treedefs import TreeDef
from tracejit._transforms.reflection import accessors, libraries
from tracejit._transforms.reflection.accessors import Accessor
from tracejit._transforms.reflection.policy import PREPARED, WalkPolicy, signature
from tracejit._transforms.reflection.snapshot import Snapshot
from tracejit.ir import graph as g
from tracejit.ir.function import INPUT
from tracejit.ir.graph import Node
from tracejit.ir.ops import Op
from tracejit.runtime import pending
from tracejit.runtime.context import NOTHING, JitFlag, thread
from tracejit.runtime.device import Device
from tracejit.runtime.lines import user_location
from tracejit.runtime.lru import LruCache
from tracejit.runtime.recorder import Unrecordable
from tracejit.runtime.settings import DEBUGGING, OBSERVING
from tracejit.runtime.symints import ShapeEnv

_MOST_VALUES = 20_000
_MOST_ARRAY_BYTES = 2**16  # Of a NumPy array.
# What a frozen function may do while it is recorded, and then never again.
_SIDE_EFFECTS = frozenset({
    "FreezingScope", "VarState", "enqueue", "expand_threshold", "flush_kernel_cache",
    "flush_malloc_cache", "flush_thread", "graphviz", "graphviz_ad", "kernel_history",
    "kernel_history_clear", "kernel_source", "label", "log_level", "logging", "make_opaque",
    "pprint", "print", "profile_enable", "profile_mark", "profile_range", "schedule", "set_backend",
    "set_expand_threshold", "set_flag", "set_label", "set_log_level", "set_thread_count", "seterr",
    "sleep", "sync_thread", "thread_count", "warn", "warnings", "whos", "whos_ad",
})  # fmt: skip


class TooLarge(Exception):
    """Making a key would take longer than tracing does."""


class BoundedSnapshot(Snapshot):
    """A snapshot that raises `TooLarge` on much state, and does not look into optimisers."""

    def _read(self, holder: object, accessor: Accessor, position: int, is_fixed: bool) -> None:
        if accessor is accessors.KEYED_BUFFER and np.asarray(holder).nbytes > _MOST_ARRAY_BYTES:
            raise TooLarge
        if accessor is not PREPARED:
            super()._read(holder, accessor, position, is_fixed)
        if len(self.found) > _MOST_VALUES:
            raise TooLarge


def is_reusable(snapshot: Snapshot) -> bool:
    """Whether one tracing can stand for all calls with this state, without that showing."""
    if snapshot.obstacles or not _SIDE_EFFECTS.isdisjoint(_names(snapshot)):
        return False
    if any(
        x.accessor is accessors.CACHE for x in snapshot.readings
    ):  # Filling one cannot be undone.
        return False
    kinds = {id(kind): kind for kind in map(type, snapshot.found)}
    kinds |= {id(x): x for x in snapshot.found if issubclass(type(x), type)}
    for value in snapshot.found:
        if type(value) is Node or value is sys.stdout or value is sys.stderr:
            return False
        if type(value) is FunctionType and libraries.is_output(libraries.module_of(value)):
            return False
        if type(value) is ModuleType and sys.modules.get(value.__name__) is not value:
            return False
    bases = [base for kind in kinds.values() for base in kind.__mro__]
    return not any(libraries.is_output(libraries.module_of(x)) or _holds_data(x) for x in bases)


def _names(snapshot: Snapshot) -> Iterator[str]:
    """The names that the code uses, and the real names of the functions and modules it reaches."""
    yield from snapshot.policy.usage.names
    for namespace in snapshot.policy.namespaces.values():
        yield from namespace.chains
    for value in snapshot.found:
        if type(value) in (FunctionType, BuiltinFunctionType, ModuleType):
            yield value.__name__


def _holds_data(kind: type) -> bool:
    """Whether a key, by keeping this class alive, would keep arrays that could be freed."""
    module = sys.modules.get(libraries.module_of(kind))
    if libraries.is_native(kind) or getattr(module, kind.__name__, None) is kind:
        return False
    if libraries.package_of(libraries.module_of(kind)) == "tracejit":
        return False
    held = Snapshot(WalkPolicy(None, is_keyed=False), list(vars(kind).values()))
    functions = [x for x in held.found if type(x) is FunctionType]
    is_lasting = all(x.__module__ in sys.modules or x.__module__ is None for x in functions)
    return not is_lasting or bool(held.arrays) or np.ndarray in map(type, held.found)


T = TypeVar("T")

_DECIDING = int(JitFlag.KernelFreezing | JitFlag.FreezingScope) | DEBUGGING
_WANTED = int(JitFlag.KernelFreezing)
_MOST_SITES, _MOST_SIGHTINGS = 1024, 4096
_CAPACITY, _SURCHARGE = 500_000, 500  # In terms.
_MOST_BYTES = 2**16  # Of the data that a body takes from the host.
# A site gains credit by hits, and loses it by misses. With none, it only looks now and then.
_MOST_CREDIT, _HIT, _MISS, _CAPTURE, _PATIENCE = 16, 2, -1, -4, 17

Literals = dict[int, tuple[Op, bytes]]  # By input, the operation and the value.


@dataclass(slots=True)
class _CallSite:
    """The calls from one line, with the same code."""

    policy: WalkPolicy | None  # None once it has proved not to be worth looking at.
    credit: int = _MOST_CREDIT
    calls: int = 0
    opaque: set[int] = field(default_factory=set)  # The inputs that were not always one literal.

    def earn(self, credit: int) -> None:
        self.credit = max(min(self.credit + credit, _MOST_CREDIT), -_MOST_CREDIT)


class _Memo(NamedTuple):
    literals: Literals
    function: TapedFunction
    treedef: TreeDef
    effects: list[Device]  # For each of the function's last results, which are left pending.

    def fits(self, inputs: Inputs) -> bool:
        return not self.literals or self.literals.items() <= _literals(inputs).items()

    def apply(self, snapshot: Snapshot, inputs: Inputs) -> Any:
        nodes = self.function.inline([array._node for array in inputs.arrays])
        for device, node in zip(self.effects[::-1], nodes[::-1], strict=False):
            pending.add_effect(device, node)
        return self.treedef.apply(snapshot.objects, nodes, ())


_sites: LruCache[_CallSite] = LruCache(_MOST_SITES)
_sightings: LruCache[Literals] = LruCache(_MOST_SIGHTINGS)  # By the hash of a key.
_memos: LruCache[_Memo] = LruCache(_CAPACITY)


def memoised(call: Callable[[], T], functions: Sequence[object], values: Sequence[object]) -> T:
    """`call()`, which traces the user's `functions` into one region, or an equal result from the
    cache.

    `call` must depend only on what the `functions` and `values` lead to, and change nothing else.
    """
    grad_mode = thread.grad_mode
    if thread.flags & _DECIDING != _WANTED or thread.scope is not None or _is_debugged():
        return call()
    if grad_mode.is_selective:
        return call()
    location = user_location()
    with scopes.lock:
        if (site := _sites.get(name := (location, *map(signature, functions)))) is None:
            policy = WalkPolicy(functions[0], is_keyed=True)
            policy.is_sealed = True  # Several threads may be the first to use it.
            site = _sites.add(name, _CallSite(policy), 1)
        site.calls += 1
    if site.policy is None or site.calls == 1 or (site.credit <= 0 and site.calls % _PATIENCE):
        return call()
    try:
        snapshot = BoundedSnapshot(site.policy, [*functions, *values])
    except TooLarge:
        site.policy = None
        return call()
    site.policy = snapshot.policy
    setting = location, thread.flags & ~OBSERVING, grad_mode is NOTHING
    return _look_up(call, site, snapshot, (len(functions), len(values), *setting, *snapshot.key))


def _is_debugged() -> bool:
    """Whether a debugger or a coverage tool is waiting for lines to run."""
    monitoring = getattr(sys, "monitoring", None)
    return sys.gettrace() is not None or bool(monitoring and any(map(monitoring.get_tool, (0, 1))))


def _look_up(
    call: Callable[[], T], site: _CallSite, snapshot: Snapshot, state: tuple[Hashable, ...]
) -> T:
    """Applies the memo for this state. If the state has been seen once before, captures it first.

    The user's code never runs under the lock, since it may wait for another thread.
    """
    for may_capture in (True, False):
        with scopes.lock:
            if not all(map(_is_plain, snapshot.arrays)):
                break
            inputs = Inputs(snapshot.arrays)
            key = (state, *inputs.relations, *inputs.sizes)
            if (memo := _memos.get(key)) is not None and memo.fits(inputs):
                site.earn(_HIT)
                result: T = memo.apply(snapshot, inputs)
                count_operation(inputs.arrays[0])
                return result
            site.earn(_MISS)
            literals, earlier = _literals(inputs), _sightings.get(digest := hash(key))
            _sightings.add(digest, literals, 1)
            if earlier is None or not may_capture:
                break
            site.opaque.update(n for n, x in literals.items() if earlier.get(n) != x)
            site.opaque.update(earlier.keys() - literals.keys())
            literals = {n: x for n, x in literals.items() if n not in site.opaque}
            stand_ins = StandIns(inputs, set(range(len(inputs.arrays))) - literals.keys(), None)
        site.earn(_CAPTURE)
        if not _capture(call, snapshot, inputs, stand_ins, key, literals):
            site.policy = None
            break
    return call()


def _is_plain(array: FlatBase) -> bool:
    """False for a placeholder or a value of a symbolic body, of this thread or another."""
    node = array._node
    return type(node) is Node and node.op is not INPUT and node.stamp >= -1


def _literals(inputs: Inputs) -> Literals:
    nodes = [array._node for array in inputs.arrays]
    return {n: (x.op, x.data) for n, x in enumerate(nodes) if x.op in g.SCALARS}


def _capture(
    call: Callable[[], object],
    snapshot: Snapshot,
    inputs: Inputs,
    stand_ins: StandIns,
    key: Hashable,
    literals: Literals,
) -> bool:
    """Traces the call into a memo under `key`. Returns False if the call cannot be memoised."""
    if not is_reusable(snapshot):
        return False
    capture, oldest = Capture(snapshot, inputs, stand_ins, ShapeEnv()), next(tracking.serials)
    gradients = stand_ins.gradients()

    def finish() -> _Memo | None:
        effects = [(device, x) for device in pending.devices() for x in pending.take(device)]
        results = [*capture.treedef.nodes, *[node for _, node in effects]]
        function, captured = close(stand_ins.nodes, results, oldest, captures=False)
        capture.treedef.nodes = {}
        is_same = gradients == stand_ins.gradients()
        if captured or capture.cuts or capture.changes_globals or not is_same:
            return None
        return _Memo(literals, function, capture.treedef, [device for device, _ in effects])

    try:
        thread.transformation = "memoised"
        memo = capture.trace(call, finish)
    except (Exception, Unrecordable):  # If it is the user's, the plain call raises it again.
        return False
    finally:
        thread.transformation = None
    if memo is None or not _is_self_contained(memo.function):
        return False
    steps = memo.function.function.steps
    terms = sum(len(x.data.control.terms) if x.op is g.REGION else 1 for x in steps)
    with scopes.lock:
        _memos.add(key, memo, _SURCHARGE + terms + len(snapshot.key))
    return True


def _is_self_contained(taped: TapedFunction) -> bool:
    """Whether it holds nothing of the user's, and is tracked only by way of its arguments."""
    if taped.function.held_bytes > _MOST_BYTES or (taped.tape and not tracking.is_on()):
        return False
    if any(x.op is g.CALL for x in taped.function.steps):
        return False
    rules = [x.data for x in taped.tape if x.op is CUSTOM]
    tapes = [x.data for x in taped.tape if x.op is g.REGION]
    for tape in tapes:
        for multi, _ in tape.multis.values():
            (tapes if type(multi.data) is type(tape) else rules).append(multi.data)
    has_sources = all(set(step.sources) - {None} for step in taped.tape)
    return has_sources and all(x.rule.key is not None for x in rules)
