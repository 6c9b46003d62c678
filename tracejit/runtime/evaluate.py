"""Evaluates nodes, along with whatever the calling thread has left pending.

One lock covers all evaluation: kernels use every core anyway. Tracing takes no lock, since it only
creates nodes, and reads nothing of them that evaluation changes.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING

from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import BUFFER, Node
from tracejit.runtime import faults
from tracejit.runtime.device import Device
from tracejit.runtime.walk import Walk

if TYPE_CHECKING:
    from tracejit.runtime.plans import Cache

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_running = False


class _Pending(threading.local):
    def __init__(self) -> None:
        # What the next evaluation on each device also computes.
        self.by_device: dict[Device, list[Callable[[], Node | None]]] = {}


_pending = _Pending()


def add_effect(device: Device, node: Node) -> None:
    """The effect runs with the next evaluation, if anything can still see it by then."""
    _pending.by_device.setdefault(device, []).append(weakref.ref(node))


def add_scheduled(device: Device, node: Node) -> None:
    _pending.by_device.setdefault(device, []).append(lambda: node)


def pending_devices() -> list[Device]:
    return list(_pending.by_device)


def _unevaluated(references: list[Callable[[], Node | None]]) -> list[Node]:
    nodes = [reference() for reference in references]
    return [node for node in nodes if node is not None and node.op is not BUFFER]


def _cache(device: Device) -> Cache:
    from tracejit.runtime.plans import cache_of  # It brings in the compiler.

    return cache_of(device)


def evaluate(device: Device, nodes: list[Node]) -> bool:
    """Gives each node a buffer. True if that took a kernel."""
    global _running
    with lock:
        if _running:
            raise RuntimeError(
                "eval(): called while this thread is already evaluating, as from a signal "
                "handler or a finaliser. Set a flag there, and evaluate afterwards."
            )
        roots = []
        for node in nodes:
            if node.op is not BUFFER:
                roots.append(node)
        # Effects leave the list whether they succeed or not. One that has not run stays in the
        # graph, and is tried again when its array is needed, rather than by every evaluation.
        if _pending.by_device:
            roots += _unevaluated(_pending.by_device.pop(device, []))
        if not roots:
            return False
        try:
            _running = True
            walk = Walk(roots)
            if walk.failed:
                walk = _without_failures(walk, nodes)
            plan = device.cache and device.cache.plans.get(walk.key)
            (plan or _cache(device).plan(walk)).run(walk)
        finally:
            _running = False
    return True


def _without_failures(walk: Walk, wanted: list[Node]) -> Walk:
    roots = walk.nodes[: walk.root_count]
    failures = dict(zip(roots, faults.spread(roots, faults.failure_of), strict=True))
    walk.forget()
    for node in wanted:
        if failure := failures.get(node):
            raise failure.kind(failure.message)
    return Walk([root for root in roots if failures[root] is None])


def read(device: Device, node: Node) -> HostArray:
    """A node's elements. The result may share its memory, and must not be written to."""
    if node.op is not BUFFER:
        evaluate(device, [node])
    if node.data.failure is not None and (failure := faults.failure_of(node)):
        raise failure.kind(failure.message)
    return device.read(node.data, node.dtype, prod(node.shape))


def preview(device: Device, nodes: list[Node]) -> Walk:
    """The walk that evaluating would make. Call with the lock held, and `forget` it afterwards."""
    pending = _pending.by_device.get(device, [])
    pending[:] = [reference for reference in pending if reference() is not None]
    return Walk([node for node in nodes if node.op is not BUFFER] + _unevaluated(pending))


def sources(device: Device, nodes: list[Node], target: str | None) -> list[str]:
    with lock:
        walk = preview(device, nodes)
        try:
            return _cache(device).sources(walk, device.target(target))
        finally:
            walk.forget()
