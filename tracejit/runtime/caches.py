"""A device's plans and kernels, and the plans that depend on sizes too."""

from __future__ import annotations

import weakref
from functools import partial

from tracejit.compiler.lower import lower
from tracejit.compiler.nests.forming import form_nests, has_axes
from tracejit.compiler.schedule import schedule
from tracejit.compiler.steps import ScheduledKernel
from tracejit.compiler.terms import Graph
from tracejit.ir import graph as g
from tracejit.ir.function import APPLY
from tracejit.ir.kernel import Kernel, Target
from tracejit.runtime import timing
from tracejit.runtime.device import Device
from tracejit.runtime.expansion import ExpandedPlan, expanded
from tracejit.runtime.lru import LruCache
from tracejit.runtime.plans import Observer, Plan, scalar_slots
from tracejit.runtime.programs import Variants, outline
from tracejit.runtime.settings import process
from tracejit.runtime.walk import Walk

# The caches are bounded in terms, with a surcharge for each entry.
_CAPACITY = 1_000_000
_PLAN_WEIGHT = 250
_KERNEL_WEIGHT = 500
_MOST_SIZES, _MOST_NESTINGS, _MOST_EXPANSIONS = 256, 16, 16  # For one graph.


class NestedPlans:
    """The plans of a graph with reductions along axes, whose loop nests depend on the sizes."""

    def __init__(self, cache: Cache, graph: Graph) -> None:
        self._cache, self._graph = weakref.proxy(cache), graph
        self._by_sizes: LruCache[tuple[Plan, list[int]]] = LruCache(_MOST_SIZES)
        self._by_nests: LruCache[Plan] = LruCache(_MOST_NESTINGS)

    def run(self, walk: Walk, observe: Observer | None = None) -> None:
        self.plan_for(walk).run(walk, observe)

    def plan_for(self, walk: Walk) -> Plan:
        """The plan for the walk's sizes, to which it adds the arguments of the nests."""
        sizes = tuple(walk.sizes)
        plan, numbers = self._by_sizes.get(sizes) or self._by_sizes.add(sizes, self._new(sizes), 1)
        walk.sizes += numbers
        return plan

    def _new(self, sizes: tuple[int, ...]) -> tuple[Plan, list[int]]:
        graph, numbers = form_nests(self._graph, sizes, self._cache.device.target())
        key = tuple([(position, x) for position, x in enumerate(graph.terms) if x.op is g.NEST])
        plan = self._by_nests.get(key) or self._by_nests.add(key, self._cache.plan_of(graph), 1)
        return plan, numbers


class ExpandedPlans:
    """The plans of a graph that applies functions, one for each set of sizes."""

    def __init__(self, cache: Cache) -> None:
        self._cache = weakref.proxy(cache)
        self._by_sizes: LruCache[ExpandedPlan] = LruCache(_MOST_EXPANSIONS)

    def run(self, walk: Walk, observe: Observer | None = None) -> None:
        settings = (process.threads, process.expand_threshold, process.in_place)
        # Only loop nests depend on the offsets and strides of views.
        keys = (settings, *walk.shapes), (settings, None, *walk.sizes)
        found = self._by_sizes.get(keys[0]) or self._by_sizes.get(keys[1])
        if found is None:
            copy, origins = expanded(walk)
            plan = self._cache.plans.get(copy.key) or self._cache.new_plan(copy)
            has_nests = type(plan) is NestedPlans
            plan = plan.plan_for(copy) if type(plan) is NestedPlans else plan
            found = self._by_sizes.add(keys[has_nests], ExpandedPlan(walk, copy, origins, plan), 1)
        found.run(walk, observe)


class Cache:
    """A device's plans and kernels."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.plans: LruCache[Plan | NestedPlans | ExpandedPlans] = LruCache(_CAPACITY)
        self._by_fusion: LruCache[Variants] = LruCache(_CAPACITY)
        self._outlines: dict[int, weakref.ref[Variants]] = {}  # The newest with each outline.

    def new_plan(self, walk: Walk) -> Plan | NestedPlans | ExpandedPlans:
        plan: Plan | NestedPlans | ExpandedPlans
        if walk.applies:
            plan = ExpandedPlans(self)
        elif has_axes(graph := walk.graph()):
            plan = NestedPlans(self, graph)
        else:
            plan = self.plan_of(graph)
        steps = sum(len(x.data.function.steps) for x in walk.nodes if x.op is APPLY)
        return self.plans.add(walk.key, plan, _PLAN_WEIGHT + len(walk.nodes) + steps)

    @timing.phase("compiling")
    def plan_of(self, graph: Graph) -> Plan:
        return Plan(self.device, graph, schedule(graph), self.variants)

    def variants(self, step: ScheduledKernel) -> Variants:
        """The kernels of a step's fusion, which plans of other graphs may share."""
        if known := self._by_fusion.get(step.fusion):
            return known
        key = outline(step.fusion)
        relative = self._outlines.get(key)
        variants = Variants(step.fusion, None if relative is None else relative())
        self._outlines[key] = weakref.ref(variants, partial(self._outlines.pop, key))
        return self._by_fusion.add(step.fusion, variants, _KERNEL_WEIGHT + len(step.members))

    def kernels(self, walk: Walk, target: Target) -> list[Kernel]:
        """The kernels that evaluating would launch. The caches learn nothing of them."""
        walk = expanded(walk)[0] if walk.applies else walk
        graph, found = form_nests(walk.graph(), walk.sizes, target)[0], []
        slots = scalar_slots(graph)
        for step in schedule(graph):
            if step.fusion.terms[-1].op is g.CALL:
                continue
            variants = self._by_fusion.get(step.fusion) or Variants(step.fusion, None)
            scalars = {t: walk.scalars[slots[p]] for t, p in enumerate(step.members) if p in slots}
            found.append(lower(step.fusion, variants.constants(scalars), target))
        return found
