"""What keeps Ctrl-C from being lost, and from leaving a change half made.

Python raises `KeyboardInterrupt` on entering a function, at the end of a loop's body and after a
call into C. So a change of several objects is worked out first, without touching any, and is then
assigned by `completely`.

An exception in a finaliser is printed and dropped. So no Python code may run when an object dies:
no `def __del__`, no weak reference with a Python callback, which the containers of `weakref` and
`weakref.finalize` all have, and no generator left suspended inside `try` or `with`. Use a
`Finaliser` or a `WeakTable`.

A lock that the main thread takes by `with` must come from `new_lock` or `leakproof`.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar, cast

K = TypeVar("K")
T = TypeVar("T")


class Finaliser:
    """Appends `item` to `dead` when it dies, in any thread. The list's owner frees it later."""

    __slots__ = ("__del__",)

    def __init__(self, dead: list[T], item: T) -> None:
        self.__del__ = partial(dead.append, item)


class WeakTable(dict[int, tuple["weakref.ref[K]", T]], Generic[K, T]):
    """Values for objects, by identity, for as long as those live."""

    def find(self, key: K) -> T | None:
        entry = self.get(id(key))
        return None if entry is None else entry[1]

    def put(self, key: K, value: T) -> T:
        # The callback passes the dead reference as the default of `pop`.
        self[id(key)] = weakref.ref(key, partial(self.pop, id(key))), value
        return value

    def pairs(self) -> list[tuple[K, T]]:
        found = [(reference(), value) for reference, value in list(self.values())]
        return [(key, value) for key, value in found if key is not None]


class _LeakproofLock:
    """From Python 3.14 on, Ctrl-C can strike after an `__enter__` in C, and `__exit__` is skipped.

    That cannot happen after one in Python. `__exit__` stays in C, which nothing cuts short.
    """

    __slots__ = ("__exit__", "_depth", "_lock")

    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self.__exit__ = lock, lock.__exit__
        self._depth: Callable[[], int] = lock._recursion_count  # type: ignore[attr-defined]

    def __enter__(self) -> None:
        depth = self._depth()
        try:
            self._lock.acquire()
        except BaseException:
            if self._depth() > depth:
                self._lock.release()
            raise

    def __getattr__(self, name: str) -> object:
        return getattr(self._lock, name)


def leakproof(lock: threading.RLock) -> threading.RLock:
    """The same lock, in a form that a `with` releases wherever Ctrl-C strikes."""
    return cast("threading.RLock", _LeakproofLock(lock)) if sys.version_info >= (3, 14) else lock


def new_lock() -> threading.RLock:
    """A reentrant one that is `leakproof`."""
    return leakproof(threading.RLock())


def take_all(items: list[T]) -> list[T]:
    """Empties a list that other threads and finalisers may be changing."""
    taken = []
    try:
        while items:
            taken.append(items.pop())
    except IndexError:  # Another thread has taken the last one.
        pass
    return taken


def completely(action: Callable[[], None]) -> None:
    """Calls `action`. If an exception cuts it short, calls it again and then raises that exception.

    So either `action` has not begun or it has run to its end. It must be idempotent, and brief,
    since Ctrl-C does not stop it.
    """
    try:
        action()
    except BaseException:
        while True:
            try:
                action()
            except KeyboardInterrupt:  # Pressed again.
                continue
            raise


def with_cleanup(action: Callable[[], T], cleanup: Callable[[], None]) -> T:
    """`try: return action()` and `finally: cleanup()`, in a form that Ctrl-C cannot cut short.

    In a real `finally`, it could strike before `cleanup` had begun. That must be idempotent.
    """
    try:
        result = action()
        cleanup()
    except BaseException:
        completely(cleanup)
        raise
    return result
