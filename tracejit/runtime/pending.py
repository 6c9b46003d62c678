"""What each thread's next evaluation also has to do: its effects, and what it has scheduled."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack

from tracejit.ir.graph import BUFFER, Node, Reference
from tracejit.runtime import recorder
from tracejit.runtime.context import thread
from tracejit.runtime.device import Device


def add_pending(device: Device, reference: Reference) -> None:
    """The next evaluation also computes what this gives by then."""
    thread.pending.setdefault(device, []).append(reference)


def add_effect(device: Device, node: Node) -> None:
    """The effect runs with the next evaluation, if anything can still see it by then."""
    add_pending(device, weakref.ref(node))


def add_follower(device: Device, effect: Node, follower: Callable[[], None]) -> None:
    """Has it called once a pending effect has been launched, even if that evaluation raises."""
    recorder.need_values("a print or an assertion")
    thread.followers.setdefault(device, []).append((effect, follower))


def devices() -> list[Device]:
    return list(thread.pending)


def nodes(device: Device) -> list[Node]:
    references = thread.pending.get(device, [])
    references[:] = [reference for reference in references if reference() is not None]
    found = [reference() for reference in references]
    return [node for node in found if node is not None and node.op is not BUFFER]


def take(device: Device) -> list[Node]:
    found = nodes(device)
    thread.pending.pop(device, None)
    return found


def call_followers(device: Device) -> None:
    """If one raises, the others are still called."""
    followers = thread.followers.pop(device, [])
    if device in thread.pending:
        thread.followers[device] = [x for x in followers if x[0].op is not BUFFER]
    with ExitStack() as stack:
        for effect, follower in reversed(followers):
            if effect.op is BUFFER:
                stack.callback(follower)
