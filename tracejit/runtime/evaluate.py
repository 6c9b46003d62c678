"""Evaluates nodes, along with whatever the calling thread has left pending, and reads results.

One lock covers all evaluation: kernels use every core anyway. Tracing takes no lock, since it only
creates nodes, and reads nothing of them that evaluation changes. Start at `evaluate`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tracejit.ir.dtypes import HostArray
from tracejit.ir.function import INPUT
from tracejit.ir.graph import BUFFER, Node, Reference
from tracejit.runtime import collector, faults, pending, recorder, system
from tracejit.runtime.collector import raised
from tracejit.runtime.context import JitFlag, thread, tracers
from tracejit.runtime.device import Device
from tracejit.runtime.interrupts import new_lock
from tracejit.runtime.recorder import recordings
from tracejit.runtime.settings import scoped_set_flag
from tracejit.runtime.walk import Walk

if TYPE_CHECKING:
    from tracejit.ir.kernel import Kernel, Target
    from tracejit.runtime.caches import Cache
    from tracejit.runtime.plans import Observer


A = TypeVar("A")
T = TypeVar("T")

_CHECK_NAN = int(JitFlag.CheckNaN)

lock = new_lock()
system.on_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_running = False


def evaluate(device: Device, nodes: list[Node], observe: Observer | None = None) -> bool:
    """Gives each node a buffer. True if that took a kernel. `observe` is shown each launch.

    This is the hottest path of all, so it has its own copy of `exclusively`.
    """
    global _running
    if recordings and (cuts := thread.cuts) is not None:
        cuts.append((device, [*nodes, *pending.take(device)]))
        return True
    if tracers and thread.flags & _CHECK_NAN and observe is None:
        return _evaluate_checked(device, nodes)
    postponed = None
    try:
        with lock:
            if _running:
                raise _reentered()
            roots = []
            for node in nodes:
                if node.op is not BUFFER:
                    roots.append(node)
            # After an interruption or a lack of memory, an effect that has not run waits until its
            # array is needed. Otherwise it could spoil every evaluation that follows.
            if thread.pending and observe is None:
                roots += pending.nodes(device)
                postponed = thread.pending.pop(device, None)
            if not roots:
                return False
            try:
                _running = True
                if device.gpu and device.journal is not None:
                    device.journal.trim()
                walk = Walk(roots, device.gpu)
                if walk.is_abstract and not (walk := _without_placeholders(walk)).nodes:
                    return True
                if walk.failed:
                    walk = _without_failures(device, walk, nodes)
                cache = device.cache or _new_cache(device)
                (cache.plans.get(walk.key) or cache.new_plan(walk)).run(walk, observe)
            except (IndexError, ValueError, faults.ScopeError):
                if postponed:
                    thread.pending[device] = list(filter(_can_be_walked, postponed))
                raise
            finally:
                _running = False
        return True
    finally:
        if postponed and thread.followers:
            pending.call_followers(device)
        if raised:
            walk = roots = None  # type: ignore[assignment]  # Or it would go through the graph now.
            collector.restore()


def _evaluate_checked(device: Device, nodes: list[Node]) -> bool:
    from tracejit.runtime.nans import evaluate_checked

    with lock, scoped_set_flag(JitFlag.CheckNaN, False):
        return evaluate_checked(device, nodes, partial(evaluate, device))


def exclusively(gpus: Sequence[Device], launch: Callable[[A], T], argument: A) -> T:
    """`launch(argument)` under the evaluation lock, for a function that repeats kept launches.

    A context manager would not do: Ctrl-C can strike as its `__exit__` begins.
    """
    global _running
    with lock:
        if _running:
            raise _reentered()
        try:
            _running = True
            for device in gpus:
                if device.journal is not None:
                    device.journal.trim()
            return launch(argument)
        finally:
            _running = False


def kernels(device: Device, nodes: list[Node], target: Target) -> list[Kernel]:
    """The kernels that `evaluate` would launch, if the device were that target."""
    with lock:
        roots = [node for node in nodes if node.op is not BUFFER] + pending.nodes(device)
        walk = Walk(roots, target.gpu)
        if walk.is_abstract and not (walk := _without_placeholders(walk)).nodes:
            return []
        try:
            return (device.cache or _new_cache(device)).kernels(walk, target)
        finally:
            walk.forget()


def _new_cache(device: Device) -> Cache:
    from tracejit.runtime.caches import Cache  # It brings in the compiler.

    device.cache = Cache(device)
    return device.cache


def _reentered() -> RuntimeError:
    return RuntimeError(
        "eval(): called while this thread is already evaluating, as from a signal handler or a "
        "finaliser. Set a flag there, and evaluate afterwards."
    )


def _can_be_walked(reference: Reference) -> bool:
    """False for a pending node that uses an array from a loop that has ended."""
    try:
        Walk([node] if (node := reference()) is not None else []).forget()
    except faults.ScopeError:
        return False
    return True


def _without_placeholders(walk: Walk) -> Walk:
    """A walk of only those roots that depend on no parameter of a function being traced."""
    users: dict[Node, list[Node]] = {node: [] for node in walk.nodes}
    for node in walk.nodes:
        for operand in node.operands:
            users[operand].append(node)
    stack = [node for node in walk.nodes if node.op is INPUT]
    while stack:
        stack += users.pop(stack.pop(), ())
    walk.forget()
    return Walk([root for root in walk.nodes[: walk.root_count] if root in users], walk.gpu)


def _without_failures(device: Device, walk: Walk, wanted: list[Node]) -> Walk:
    """A walk of the roots that depend on no unreadable array. Raises if a `wanted` one does."""
    roots = walk.nodes[: walk.root_count]
    failures = dict(zip(roots, faults.spread(roots), strict=True))
    walk.forget()
    for node in wanted:
        faults.refuse(device, failures.get(node))
    return Walk([root for root in roots if failures[root] is None], walk.gpu)


def read(device: Device, node: Node, start: int, count: int) -> HostArray:
    """Some of a node's elements. The result may share its memory, and must not be written to."""
    if node.op is not BUFFER:
        if recorder.is_recording():
            raise recorder.FreezeError(
                "A frozen function cannot read the values of an array, since a replay would keep "
                "those of the first call. Return the array, or choose by select() or if_stmt()."
            )
        evaluate(device, [node])
        if node.op is not BUFFER:
            raise recorder.TracingError(
                f"{thread.transformation or 'vmap'}(): this array stands for any argument "
                "of the function, and has no values. Return it, or choose by where() or select()."
            )
    if node.data.failure is not None:
        faults.refuse(device, faults.failure_of(node))
    if not device.gpu:
        # While the result holds the node, no other thread will update it in place.
        return device.read(node.data, node.dtype, start, count, node)
    with lock, faults.waiting(device):
        values = device.read(node.data, node.dtype, start, count)
    faults.refuse(device, faults.failure_of(node))
    return values


def wait(device: Device) -> None:
    """Waits for a GPU, and raises what its kernels have reported."""
    if not device.gpu:  # Its launches have finished, and raised what they found.
        return
    with lock, faults.waiting(device):
        device.wait()
