"""Plans: the launches that evaluate one shape of graph, whatever its sizes, scalars and buffers.

A plan refers to nodes by their numbers in a `Walk`, and holds none of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

from tracejit.compiler.lower import lower
from tracejit.compiler.nests.forming import form_nests, has_axes
from tracejit.compiler.schedule import schedule
from tracejit.compiler.steps import Step
from tracejit.compiler.terms import Graph
from tracejit.ir import graph as g
from tracejit.ir.graph import Node
from tracejit.ir.kernel import Kernel
from tracejit.ir.target import Target
from tracejit.runtime.calls import Call
from tracejit.runtime.device import Device
from tracejit.runtime.launches import Launch
from tracejit.runtime.lru import LruCache
from tracejit.runtime.programs import Variants, outline
from tracejit.runtime.settings import process
from tracejit.runtime.walk import Walk

# The caches are bounded in terms, with a surcharge for each entry.
_CAPACITY = 1_000_000
_PLAN_WEIGHT = 250
_KERNEL_WEIGHT = 500
_MOST_SIZES, _MOST_NESTINGS = 256, 16  # For one graph.

Observer = Callable[[Launch | Call, Walk], None]


def _scalar_slots(graph: Graph) -> dict[int, int]:
    """For each scalar term, its place in the walk's list of them."""
    scalars = (position for position, term in enumerate(graph.terms) if term.op in g.SCALARS)
    return {position: slot for slot, position in enumerate(scalars)}


class Plan:
    def __init__(self, cache: Cache, graph: Graph) -> None:
        slots = _scalar_slots(graph)
        self.launches: list[Launch | Call] = []
        for step in schedule(graph):
            if (term := graph.terms[output := step.members[-1]]).op is g.CALL:
                self.launches.append(Call(cache.device, list(term.operands), output))
            else:
                self.launches.append(Launch(cache.device, step, cache.variants(step), graph, slots))
        self._sizes: list[int] = []
        self._threads = 0
        # A long plan lets go of each node as early as it can, so that temporaries do not pile up.
        last_use = {}
        for launch in self.launches:
            last_use.update(dict.fromkeys(launch.inputs + launch.outputs, launch))
        for position, launch in last_use.items():
            launch.finished.append(position)
        self._inline = [p for p in range(len(graph.terms)) if p not in last_use]

    def run(self, walk: Walk, observe: Observer | None = None) -> None:
        if walk.sizes != self._sizes or process.threads != self._threads:
            for launch in self.launches:
                launch.stale = True
            self._sizes, self._threads = walk.sizes, process.threads
        if len(self.launches) == 1 and observe is None:
            return self.launches[0].run(walk, walk.nodes)
        nodes: list[Node | None] = walk.nodes  # type: ignore[assignment]
        for position in self._inline:
            nodes[position] = None
        for launch in self.launches:
            launch.run(walk, walk.nodes)
            if observe is not None:
                observe(launch, walk)
            for position in launch.finished:
                nodes[position] = None
        return None


class NestedPlans:
    """For a graph with reductions along axes, whose loop nests depend on the sizes."""

    def __init__(self, cache: Cache, graph: Graph) -> None:
        self._cache, self._graph = weakref.proxy(cache), graph
        self._by_sizes: LruCache[tuple[Plan, list[int]]] = LruCache(_MOST_SIZES)
        self._by_nests: LruCache[Plan] = LruCache(_MOST_NESTINGS)

    def run(self, walk: Walk, observe: Observer | None = None) -> None:
        sizes = tuple(walk.sizes)
        plan, numbers = self._by_sizes.get(sizes) or self._by_sizes.add(sizes, self._new(sizes), 1)
        walk.sizes += numbers
        plan.run(walk, observe)

    def _new(self, sizes: tuple[int, ...]) -> tuple[Plan, list[int]]:
        graph, numbers = form_nests(self._graph, sizes, self._cache.device.target())
        key = tuple([(position, x) for position, x in enumerate(graph.terms) if x.op is g.NEST])
        plan = self._by_nests.get(key) or self._by_nests.add(key, Plan(self._cache, graph), 1)
        return plan, numbers


class Cache:
    """A device's plans and kernels."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.plans: LruCache[Plan | NestedPlans] = LruCache(_CAPACITY)
        self._by_fusion: LruCache[Variants] = LruCache(_CAPACITY)
        self._outlines: dict[int, weakref.ref[Variants]] = {}  # The newest with each outline.

    def new_plan(self, walk: Walk) -> Plan | NestedPlans:
        plan = (NestedPlans if has_axes(graph := walk.graph()) else Plan)(self, graph)
        return self.plans.add(walk.key, plan, _PLAN_WEIGHT + len(walk.nodes))

    def variants(self, step: Step) -> Variants:
        if known := self._by_fusion.get(step.fusion):
            return known
        key = outline(step.fusion)
        relative = self._outlines.get(key)
        variants = Variants(step.fusion, None if relative is None else relative())
        self._outlines[key] = weakref.ref(variants, partial(self._outlines.pop, key))
        return self._by_fusion.add(step.fusion, variants, _KERNEL_WEIGHT + len(step.members))

    def kernels(self, walk: Walk, target: Target) -> list[Kernel]:
        """Those that evaluating would launch. The caches learn nothing of them."""
        graph, found = form_nests(walk.graph(), walk.sizes, target)[0], []
        slots = _scalar_slots(graph)
        for step in schedule(graph):
            if step.fusion.terms[-1].op is g.CALL:
                continue
            variants = self._by_fusion.get(step.fusion) or Variants(step.fusion, None)
            scalars = {t: walk.scalars[slots[p]] for t, p in enumerate(step.members) if p in slots}
            found.append(lower(step.fusion, variants.constants(scalars), target))
        return found
