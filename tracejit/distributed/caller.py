"""`sharded`: the tasks of a call, its derivative, and the workers' copy of the function.

Everything that a task needs is in Dask's graph or in a plugin, and never scattered, so the
scheduler can make up for the loss of any worker.

Each call pickles the function without its arrays, and a `_Shipper` sends only what has changed. A
node's value never changes, so an array whose node was sent before is neither read nor sent again.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tracejit._ops.flat import escapes
from tracejit._ops.flat.arguments import require_callable, shown
from tracejit._ops.flat.base import FlatBase, require_size, wrap
from tracejit._ops.flat.custom_derivatives import Refusal, Rule, with_rule
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.trees import is_tracked
from tracejit._transforms.autodiff.custom import difference
from tracejit._transforms.autodiff.traversal import ADMode
from tracejit.distributed.parcels import (
    Parcel,
    StaysBehind,
    dask,
    distributed,
    put_together,
    take_apart,
)
from tracejit.distributed.worker import Place, Resident, refuse_tracked, run_shard
from tracejit.ir.graph import Node
from tracejit.runtime.context import thread
from tracejit.runtime.interrupts import WeakTable, new_lock
from tracejit.runtime.recorder import need_values

_expired: queue.SimpleQueue[tuple[_Client, str]] = (
    queue.SimpleQueue()
)  # Clients and plugins' names.
_REFUSAL = Refusal(
    "A sharded function has no second derivative. Take the first inside the function, with "
    "tracejit.functional, and return it."
)


class _Future(Protocol):
    """Dask's handle on a parcel that is on the cluster."""

    def result(self) -> Parcel: ...


class _Client(Protocol):
    """As much of Dask's `Client` as this module uses."""

    status: str
    loop: Any

    def submit(
        self, task: Callable[..., Parcel], /, *args: object, **options: object
    ) -> _Future: ...
    def nthreads(self) -> dict[str, int]: ...
    def register_plugin(self, plugin: Resident, name: str) -> None: ...
    async def unregister_worker_plugin(self, name: str) -> None: ...


def sharded(function: Callable[..., object], client: Any, shards: int) -> Callable[..., Any]:
    """A function that gives the sum of `function(shard, ...)` over `range(shards)`.

    The shards run on the workers of `client`, a `dask.distributed.Client`, and the sum can be
    differentiated by the arguments like any array. `function`, with all that it holds, is sent now,
    and each call sends what has changed in it. Its result must depend on nothing else but its
    arguments.
    """
    require_callable("sharded", function)
    if not isinstance(client, distributed.Client) or client.asynchronous:
        raise OperandError(
            f"sharded(): the client is {shown(client)}. Pass a dask.distributed.Client that is not "
            "asynchronous."
        )
    return _Sharded(function, client, require_size("sharded", "the number of shards", shards, 1))


async def _unregister(client: _Client, name: str) -> None:
    with contextlib.suppress(Exception):  # The cluster may be closing.
        await client.unregister_worker_plugin(name)


def _evict() -> None:
    while True:
        client, name = _expired.get()
        if client.status == "running":
            client.loop.add_callback(_unregister, client, name)
        del client


@functools.cache
def _start_evicting(process: int) -> None:
    """Starts the thread that removes expired plugins. A finaliser could swallow Ctrl-C."""
    threading.Thread(target=_evict, name="tracejit-evictor", daemon=True).start()


class _Lease:
    """The name of a plugin. The workers keep the plugin for as long as its lease lives."""

    __slots__ = ("__del__", "name")

    def __init__(self, client: _Client) -> None:
        self.name = f"tracejit-{uuid.uuid4().hex}"
        self.__del__ = functools.partial(_expired.put, (client, self.name))
        _start_evicting(os.getpid())


class _Version:
    """A function as it was at one moment. Its plugin has only the arrays that are new."""

    def __init__(
        self, client: _Client, layout: bytes, arrays: Sequence[FlatBase], earlier: _Version | None
    ) -> None:
        self._lease, self._layout = _Lease(client), layout
        self.name = self._lease.name
        # Weak, or the caller could neither free its arrays nor update them in place.
        self._sent = WeakTable[Node, tuple[_Lease, int]]()
        new: list[FlatBase] = []
        for array in arrays:
            if id(node := array._node) not in self._sent:
                found = None if earlier is None else earlier._sent.find(node)
                self._sent.put(node, found or (self._lease, len(new)))
                new += [] if found else [wrap(type(array), node)]
        self._leases = {x for _, (x, _) in self._sent.pairs()}  # A pass may outlive the nodes.
        self._places = self._places_of(arrays)
        client.register_plugin(Resident(Parcel(new, layout), self._places), name=self.name)

    def _places_of(self, arrays: Sequence[FlatBase]) -> list[Place]:
        found = [(x, self._sent.find(x._node)) for x in arrays]
        return [Place(type(x), is_tracked(x), sent[0].name, sent[1]) for x, sent in found if sent]

    def matches(self, layout: bytes, arrays: Sequence[FlatBase]) -> bool:
        return layout == self._layout and self._places_of(arrays) == self._places


class _Shipper:
    """Keeps the workers' copy of a function the same as the caller's."""

    def __init__(self, function: Callable[..., object], client: _Client) -> None:
        self._function, self._client = function, client
        self._version: _Version | None = None
        self._lock = new_lock()

    def current(self, refuses_tracked: bool = False) -> _Version:
        """The function as it is now, after sending any changes to the workers.

        Only the first version refuses tracked arrays. Later, the function's object may come to hold
        an optimiser or a loss, which is an error only if a shard uses it.
        """
        layout, arrays = take_apart(self._function)
        if refuses_tracked:
            refuse_tracked([x for x in arrays if is_tracked(x)])
        with self._lock:
            if self._version is None or not self._version.matches(layout, arrays):
                self._version = _Version(self._client, layout, arrays, self._version)
            return self._version


def _itself(parcel: Parcel) -> Parcel:
    return parcel


class _Sharded(StaysBehind):
    def __init__(self, function: Callable[..., object], client: _Client, shards: int) -> None:
        self._client, self._shards, self._shipper = client, shards, _Shipper(function, client)
        self._shipper.current(refuses_tracked=True)

    def _snapshot_children(self) -> tuple[()]:
        """A frozen function need not look inside."""
        return ()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        need_values("a sharded call")
        layout, inputs = take_apart((args, kwargs))
        version, arguments = self._shipper.current(), self.send(Parcel(inputs, layout))
        call = _Call(self, version, arguments, escapes.is_watched(inputs))
        return put_together(call.result.layout, with_rule(call.result.arrays(), inputs, call))

    def send(self, parcel: Parcel) -> _Future:
        """Puts a parcel on the cluster. It reaches each worker once, however many shards run."""
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
            return self._client.submit(_itself, parcel, pure=False)

    def summed(self, task: Callable[..., Parcel], name: str, *futures: _Future | None) -> Parcel:
        """Adds up `task(name, shard, *futures)` over the shards, in a fixed tree of pairs."""
        submit = functools.partial(self._client.submit, pure=False)
        # A shard returns to the worker that has its kernels and recordings, while that one lives.
        homes = [
            {"workers": address, "allow_other_workers": True}
            for address in sorted(self._client.nthreads())
        ] or [{}]
        parts = [
            submit(task, name, shard, *futures, **homes[shard % len(homes)])
            for shard in range(self._shards)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            odd = parts[-1:] if len(parts) % 2 else []
            parts = [submit(operator.add, *pair) for pair in pairs] + odd
        return parts[0].result()


class _Call(Rule):
    """One call and its derivative. It keeps its function and arguments on the cluster."""

    def __init__(
        self, function: _Sharded, version: _Version, arguments: _Future, is_watched: bool
    ) -> None:
        self._function, self._version, self._arguments = function, version, arguments
        self._run = functools.partial(run_shard, flags=thread.flags, is_watched=is_watched)
        self.result = self._summed(ADMode.Primal)

    def _summed(
        self, mode: ADMode, tracked: Sequence[int] = (), derivatives: _Future | None = None
    ) -> Parcel:
        task = functools.partial(self._run, mode=mode, tracked=tuple(tracked))
        return self._function.summed(task, self._version.name, self._arguments, derivatives)

    def _derivatives(
        self, mode: ADMode, tracked: list[int], seeds: list[FlatBase | None], saved: list[FlatBase]
    ) -> list[FlatBase]:
        """Runs all shards again with a pass, and checks that they give what they gave before."""
        need_values("the derivative of a sharded call")
        total = self._summed(mode, tracked, self._function.send(Parcel(seeds)))
        count = len(self.result.values) if mode is ADMode.Forward else len(tracked)
        if found := difference(self.result.values, total.values[:-count]):
            raise RuntimeError(
                f"sharded(): the function ran again for its derivative, and gave {found}. Seed "
                "its random numbers from the shard and an argument, and pass in whatever else "
                "changes."
            )
        return with_rule(
            total.arrays(-count), [x for x in saved + seeds if x is not None], _REFUSAL
        )

    def forward(
        self, saved: list[FlatBase], tangents: list[FlatBase | None]
    ) -> list[FlatBase | None]:
        tracked = [place for place, x in enumerate(tangents) if x is not None]
        found = self._derivatives(ADMode.Forward, tracked, [tangents[n] for n in tracked], saved)
        return [x if x._dtype.is_float else None for x in found]

    def backward(
        self, saved: list[FlatBase], cotangents: list[FlatBase | None], wanted: list[bool]
    ) -> list[FlatBase | None]:
        tracked = [place for place, is_wanted in enumerate(wanted) if is_wanted]
        found = iter(self._derivatives(ADMode.Backward, tracked, cotangents, saved))
        return [next(found) if is_wanted else None for is_wanted in wanted]
