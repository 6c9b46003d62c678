"""Cuts a graph into fusions, by deciding which terms to store in memory.

A term is either *stored*, by exactly one kernel, or *inline*, and computed by every kernel that
needs it. A stored term has a *level*, the earliest at which its operands exist, and a *domain*, the
range that is iterated to compute it. The stored terms with one level and one domain make a kernel.
A term is *named* if the user's program still holds it. Every pass is linear in the graph's size.

Start at `schedule`, which lists the reasons for storing a term.
"""

from __future__ import annotations

from tracejit.compiler.splitting import computed_by, long_cuts, wide_groups
from tracejit.compiler.steps import Decisions, ScheduledKernel, make_step
from tracejit.compiler.terms import LONG_GRAPH, LONGEST_CHAIN, Graph, Output, operands_first
from tracejit.ir import graph as g
from tracejit.ir.reductions import ReduceMode
from tracejit.ir.sizes import BLOCK, COLUMN_LANES, LANES, NEST_ARGUMENTS

# Costs, in the units of `Op.cost`.
_LOAD = 12  # At a random index.
_WORTH_STORING = 32  # More than this is not computed twice in one evaluation.
_WORTH_KEEPING = 4  # The least that is stored so that later evaluations can reuse a named term.
_WORTH_LARGE = 256  # Both of the above for a large array, where memory is the greater worry.
_WORTH_SHARING, _COSTLIEST_TERM = 4000, 40  # In vector instructions.
_CEILING = 1 << 20
# In one kernel. LLVM's time grows with their square, and thousands of loops overflow its stack.
_MOST_BRANCHES, _BRANCHES_IN_LOOP = 1024, 8

_MOST_STEPS = 6  # Of a running total, in one kernel.
_TOO_WIDE = "it has too many results to compile in one piece"

_Group = tuple[int, tuple[int, ...]]  # level, domain
_Kernel = tuple[_Group, list[int]]  # With its stored terms.
_SEVERAL: _Group = (-1, ())  # Stands for more than one kernel.
_BACKWARDS, _ALONE, _FOLDED, _TALL = -1, -2, -3, -4  # Tags that keep domains of one size apart.
_BYPRODUCTS = (g.FETCHED, g.RESULT, g.UPDATED)  # Made by the kernel that stores their last operand.


def schedule(graph: Graph) -> list[ScheduledKernel]:
    """The kernels that compute a graph's roots, in the order in which they must run."""
    scheduler = _Scheduler(graph)
    scheduler.chain_scatters()
    scheduler.keep_repeated()
    scheduler.keep_costly_scalars()
    scheduler.keep_regions_in_lane()
    scheduler.limit_regions_per_kernel()
    scheduler.store_costly_sources()
    scheduler.update_in_place()
    scheduler.store_running_totals()
    scheduler.store_shared()
    kernels = scheduler.kernels()
    return scheduler.steps(scheduler.kernels() if scheduler.cut_long(kernels) else kernels)


class _Scheduler:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.terms = terms = list(graph.terms)
        self.users: list[list[int]] = [[] for _ in terms]
        time, order = [0] * len(terms), operands_first(terms, graph.roots)
        for timestamp, position in enumerate(graph.accesses, 1):
            time[position] = timestamp
        for position in order:
            for operand in terms[position].operands:
                self.users[operand].append(position)
                time[position] = max(time[position], time[operand])
        # The work behind each term, with what several use shared out among them. By depth alone,
        # a sum of random numbers would advance its generator to the end before adding any.
        weight = [0.0] * len(terms)
        for position in order:
            for operand in terms[position].operands:
                weight[position] += (weight[operand] + 1) / len(self.users[operand])
        # Two topological orders: one for code, and one that keeps accesses in program order.
        self.code_order = operands_first(terms, graph.roots, weight)
        self.rank = {position: place for place, position in enumerate(self.code_order)}
        self.order = sorted(self.code_order, key=time.__getitem__)
        self.stored = {p for p in graph.roots if terms[p].op is not g.BUFFER}
        self.stored.update(p for p in self.order if terms[p].op in g.BARRIERS)
        for position in self.order:
            if terms[position].op is g.REGION and terms[position].attribute.memories:
                self.store(position)
            elif terms[position].op is g.CALL:
                self.stored.update(
                    p for p in terms[position].operands if terms[p].op is not g.BUFFER
                )
        self.domains = list(map(self._domain, range(len(terms))))
        self._set_folds_apart()
        self.indexed = [term.indexed for term in terms]
        self.follows: dict[int, int] = {}  # Scatters that run in the kernel of the next one.
        self.after: dict[int, list[int]] = {}  # For a term, those that must be in earlier kernels.
        self.earliest: dict[int, int] = {}  # For some terms, the lowest level allowed.
        self.ready: list[int] = []  # Each term's level for use lane by lane. See `groups`.
        self.reasons: dict[int, str] = {}  # Why some of the terms are stored, for users.

    def store(self, position: int) -> None:
        """Stores a term. For one with several results, that stores them all, in one kernel."""
        self.stored.add(position)
        if self.terms[position].op in g.SEVERAL_RESULTS:
            self.stored.update(self.users[position])

    def _domain(self, position: int) -> tuple[int, ...]:
        """What the kernel that stores a term iterates over: a size, and perhaps in what way."""
        term, sizes = self.terms[position], self.graph.sizes
        if term.op in g.EFFECTS:
            return (sizes[position][LANES],)
        if term.op is g.CALL or term.op is g.MATMUL:
            return (sizes[position][0], _ALONE, position)
        if term.op is g.NEST:
            return (sizes[position][0], _ALONE, _ALONE, sizes[position][NEST_ARGUMENTS])
        if term.op in g.FOLDS and term.attribute.columns:
            return (sizes[position][COLUMN_LANES], *[_TALL] * term.attribute.tall)
        if term.op is g.REDUCE and not term.attribute.short:
            return (sizes[term.operands[0]][0], *sizes[position][BLOCK:])
        if term.op in (g.COMPRESS, g.INTERLEAVE):
            return (sizes[term.operands[0]][0],)
        if term.op is g.SCAN and term.attribute.reverse:
            return (sizes[position][0], _BACKWARDS)
        return (sizes[position][0],)

    def _set_folds_apart(self) -> None:
        """Keeps folds out of deterministic scatters' kernels: each needs its own length of task."""
        effects = [p for p in self.stored if self.terms[p].op in g.EFFECTS]
        taken = {self.domains[p] for p in effects if self.terms[p].attribute.deterministic}
        for position in self.stored if taken else ():
            is_fold = self.terms[position].output in (Output.REDUCE, Output.SCAN, Output.COMPRESS)
            if is_fold and self.domains[position] in taken:
                self.domains[position] += (_FOLDED,)

    def _worth(self, position: int, usual: int) -> int:
        """The cost above which a term is worth storing: `usual`, unless the array is large."""
        return _WORTH_LARGE if self.graph.sizes[position][0] in self.graph.large else usual

    def _cost(self, position: int, costs: list[int], load: int) -> int:
        """An upper bound on the work of computing a term from stored ones."""
        term = self.terms[position]
        if term.op is g.BUFFER or position in self.stored:
            return 0 if term.single else load
        if not term.operands:
            return 0
        return min(term.cost + sum([costs[p] for p in set(term.operands)]), _CEILING)

    def _costs(self, load: int) -> list[int]:
        costs = [0] * len(self.terms)
        for position in self.order:
            costs[position] = self._cost(position, costs, load)
        return costs

    def chain_scatters(self) -> None:
        """Lets commuting scatters share a kernel, if nothing sees the versions between them."""
        length: dict[int, int] = {}
        for position in self.order:
            term = self.terms[position]
            if term.op is not g.SCATTER or term.attribute.combine is None:
                continue
            previous = term.operands[0]
            if (
                self.terms[previous].op is g.SCATTER
                and self.terms[previous].attribute.strategy == term.attribute.strategy
                and term.attribute.mode is not ReduceMode.NoConflicts
                and self.domains[previous] == self.domains[position]
                and len(self.users[previous]) == 1
                and previous not in self.graph.named
                and length.get(previous, 1) < LONGEST_CHAIN
            ):
                self.follows[previous] = position
                length[position] = length.get(previous, 1) + 1

    def keep_repeated(self) -> None:
        """Stores named terms that would otherwise be computed by evaluation after evaluation.

        A repeated term without a name is a superseded state, such as a generator's. Its first
        named user is the current state, and storing that lets the history go. A loop counts as
        repeated from the start.
        """
        named, again = self.graph.named, self.graph.again
        regions = (p for p, term in enumerate(self.terms) if term.op is g.REGION)
        dragging = {p for p in regions if self.terms[p].attribute.loops}
        if not again and not dragging:
            return
        costs = self._costs(load=0)
        for position in self.order:
            term = self.terms[position]
            if position in self.stored or not term.operands:
                continue
            drags = position in again or not dragging.isdisjoint(term.operands)
            if drags and (position not in named or term.op in g.SEVERAL_RESULTS):
                dragging.add(position)
            elif drags:
                worth = self._worth(position, _WORTH_KEEPING) if position in again else 0
                if (
                    costs[position] >= worth
                    and self.graph.sizes[position][0] not in self.graph.huge
                ):
                    self.stored.add(position)

    def keep_costly_scalars(self) -> None:
        """Stores single values that take long, where every task would compute them again."""
        if len(self.terms) < _WORTH_SHARING // _COSTLIEST_TERM:
            return
        costs = [0] * len(self.terms)
        for position in self.order:
            term = self.terms[position]
            if term.single and term.op.reference is not None and position not in self.stored:
                # Its operands' costs are shared out among their users, so that none counts twice.
                costs[position] = term.cost + sum(
                    [costs[p] // len(self.users[p]) for p in term.operands]
                )
                is_spread = any(self.domains[user] != (0,) for user in self.users[position])
                if is_spread and costs[position] >= _WORTH_SHARING:
                    self.stored.add(position)
                    self.reasons[position] = "a costly single value is computed once"
                    costs[position] = 0

    def keep_regions_in_lane(self) -> None:
        """Stores a value that depends on a region before it is broadcast or read through indices.

        A value that depends on a loop is also stored before it is folded, since a fold's tasks are
        too long to share a loop's work among threads. A `MATVEC` counts as a loop.
        """
        loops: dict[int, bool] = {}  # For each term that a region feeds, whether one is a loop.
        for position in self.order:
            term = self.terms[position]
            if term.op in g.SEVERAL_RESULTS:
                loops[position] = term.op is g.MATVEC or term.attribute.loops
            for slot, operand in enumerate(term.operands):
                if operand not in loops:
                    continue
                is_broadcast = self.terms[operand].single and self.domains[position] != (0,)
                is_large = self.graph.sizes[operand][0] in self.graph.large
                if term.op in (g.REDUCE, g.SCAN) and loops[operand] and not is_large:
                    self.stored.add(operand)
                    self.after.setdefault(position, []).append(operand)
                    self.reasons[operand] = "a loop's result is stored before it is reduced"
                elif slot < term.indexed or is_broadcast:
                    self.stored.add(operand)
                elif term.op not in g.BARRIERS:
                    loops[position] = loops[operand] or loops.get(position, False)

    def limit_regions_per_kernel(self) -> None:
        """Cuts a long run of regions into batches, and stores what passes between those."""
        batches: dict[int, int] = {}  # For each term that a region feeds.
        count = 0
        for position in self.code_order:
            term = self.terms[position]
            if term.op is g.REGION:
                batches[position] = self.earliest[position] = count // _MOST_BRANCHES
                count += _BRANCHES_IN_LOOP if term.attribute.loops else 1
            if fed := count and [p for p in term.operands if p in batches]:
                batch = batches.setdefault(position, max(batches[p] for p in fed))
                if earlier := [p for p in fed if batches[p] < batch and p not in self.follows]:
                    self.stored.update(earlier)
                    self.after.setdefault(position, []).extend(earlier)
                    self.reasons |= dict.fromkeys(earlier, "too many loops and branches for one")

    def store_costly_sources(self) -> None:
        """Stores what is read through indices, unless computing it at each index is cheap."""
        costs = [0] * len(self.terms)
        for position in self.order:
            term = self.terms[position]
            sources = () if self._reads_once(position) else term.operands[: term.indexed]
            for source in sources:
                costly = costs[source] > self._worth(source, _WORTH_STORING)
                if self.terms[source].operands and (costly or term.op in g.EFFECTS):
                    self.stored.add(source)
                    costs[source] = _LOAD
            costs[position] = self._cost(position, costs, _LOAD)

    def _reads_once(self, position: int) -> bool:
        """Whether a term that reads through indices repeats none of its source's work."""
        term = self.terms[position]
        if term.op is g.ROLL or (term.op is g.VIEW and not term.attribute.repeats):
            return len(self.users[term.operands[0]]) == 1
        return term.op in g.FOLDS

    def update_in_place(self) -> None:
        """Gives an effect its target's buffer, if the target's other readers can finish first."""
        rank = {position: place for place, position in enumerate(self.order)}
        for position in self.order:
            term = self.terms[position]
            if term.op not in g.EFFECTS:
                continue
            target = term.operands[0]
            has_buffer = self.terms[target].op is g.BUFFER or target in self.stored
            if not has_buffer or target in self.graph.named or target in self.follows:
                continue
            readers = [p for p in self.users[target] if self.terms[p].op is not g.FETCHED]
            readers.remove(position)
            writer = term.operands[1] if term.op is g.UPDATED else position
            if writer != position:
                readers.remove(writer)
            if all(rank[p] < rank[writer] and self._can_finish(p) for p in readers):
                self.stored.update(readers)
                self.after.setdefault(writer, []).extend(readers)
                self.terms[position] = term._replace(
                    attribute=term.attribute._replace(in_place=True)
                )

    def _can_finish(self, reader: int) -> bool:
        """Whether storing a reader early is cheaper than copying what it reads."""
        term = self.terms[reader]
        small = term.single or (term.op in (g.GATHER, g.VIEW) and term.attribute.sparse)
        small = small and term.op not in g.SEVERAL_RESULTS
        return (small or reader in self.stored) and reader not in self.follows

    def groups(self) -> dict[int, _Group]:
        """The level and the domain of each stored term, which together name its kernel."""
        # The level at which a term can be read at a lane's own index, and at any index.
        ready, settled = [0] * len(self.terms), [0] * len(self.terms)
        levels: dict[int, int] = {}
        for position in self.order:
            term = self.terms[position]
            if not term.operands and position not in self.stored:
                continue
            if term.op in _BYPRODUCTS and term.operands[-1] in levels:
                level = levels[term.operands[-1]]
            else:
                level = self._level(position, ready, settled, levels)
            if position in self.stored:
                levels[position] = level
                settled[position] = level + 1
                ready[position] = level + (term.op in g.BARRIERS)
            else:
                settled[position] = max(map(settled.__getitem__, term.operands))
                ready[position] = level
        self.ready = ready
        for position in reversed(self.order):
            if position in self.follows:
                levels[position] = levels[self.follows[position]]
        return {position: (level, self.domains[position]) for position, level in levels.items()}

    def _level(
        self, position: int, ready: list[int], settled: list[int], levels: dict[int, int]
    ) -> int:
        """The earliest level at which a term can be computed."""
        sizes, domain, indexed = self.graph.sizes, self.domains[position], self.indexed[position]
        level = self.earliest.get(position, 0)
        for slot, operand in enumerate(self.terms[position].operands):
            if operand in self.follows:
                needed = levels[operand]
            elif slot < indexed or (sizes[operand][0],) != domain:
                needed = settled[operand]
            else:
                needed = ready[operand]
            if needed > level:
                level = needed
        for reader in self.after.get(position, ()):
            level = max(level, settled[reader])
        return level

    def store_running_totals(self) -> None:
        """Stores, every few kernels, a sum of many kernels' results, such as a weight's gradient.

        Otherwise the last kernel would do all the additions, and keep every addend alive until
        then.
        """
        if len(self.terms) < LONG_GRAPH:
            return
        self.groups()
        steps, ready = [0] * len(self.terms), self.ready
        for position in self.order:
            term = self.terms[position]
            if position in self.stored or term.op.reference is None:
                continue
            earlier = [x for x in term.operands if x not in self.stored and self.terms[x].operands]
            steps[position] = max(
                [steps[x] + (ready[x] < ready[position]) for x in earlier], default=0
            )
            is_last = all(ready[x] > ready[position] for x in self.users[position])
            is_large = self.graph.sizes[position][0] in self.graph.large
            if steps[position] >= _MOST_STEPS and is_last and not is_large:
                self.stored.add(position)

    def store_shared(self) -> None:
        """Stores costly terms that several kernels need."""
        costs, owner = self._costs(load=1), self.groups()
        for position in reversed(self.order):
            if position in owner or not self.terms[position].operands:
                continue
            owners = {owner[user] for user in self.users[position]}
            owner[position] = first = min(owners)
            if len(owners) > 1 or first is _SEVERAL:
                if costs[position] <= self._worth(position, _WORTH_STORING):
                    owner[position] = _SEVERAL
                    continue
                self.store(position)
                self.reasons[position] = "it shares a costly value with another kernel"
                if first[1] == self.domains[position]:
                    self.earliest[position] = first[0]  # Joining its first user saves a kernel.
                else:
                    owner[position] = (0, self.domains[position])

    def kernels(self) -> list[_Kernel]:
        """Each kernel's group and stored terms, in the order in which the kernels run."""
        groups = self.groups()
        members: dict[_Group, list[int]] = {}
        for position in self.code_order:
            if position in groups:
                members.setdefault(groups[position], []).append(position)
        return sorted(members.items(), key=lambda item: item[0][0])

    def cut_long(self, kernels: list[_Kernel]) -> bool:
        """Splits very long kernels where few values are live. Gives whether it split any."""
        terms, sizes, found = self.terms, self.graph.sizes, False
        for (_, domain), outputs in kernels if len(terms) >= LONG_GRAPH else ():
            members = sorted(computed_by(terms, outputs, self.stored), key=self.rank.__getitem__)
            plain = {x for x in members if sizes[x][0] in (0, domain[0]) and x not in self.follows}
            plain -= {x for x in plain if terms[x].op in g.SEVERAL_RESULTS}
            plain -= {x for x in plain if sizes[x][0] in self.graph.large}
            for operand, user in long_cuts(terms, members, plain, domain[0] in self.graph.small):
                self.stored.add(operand)
                self.after.setdefault(user, []).append(operand)
                self.reasons[operand] = "it would take too long to compile in one piece"
                found = True
        return found

    def steps(self, kernels: list[_Kernel]) -> list[ScheduledKernel]:
        """Writes the kernels out as steps, splitting those that have too many outputs."""
        terms, steps = self.terms, list[ScheduledKernel]()
        decisions = Decisions(terms, self.stored, self.follows, self.after, self.reasons, self.rank)
        for (_, domain), outputs in kernels:
            leaders = {x: self.follows[x] for x in outputs if x in self.follows}
            made = {x: terms[x].operands[-1] for x in outputs if terms[x].op in _BYPRODUCTS}
            leaders |= {x: maker for x, maker in made.items() if maker in self.stored}
            is_nest = terms[outputs[0]].op is g.NEST
            groups = [outputs] if is_nest else wide_groups(terms, outputs, self.stored, leaders)
            for group in groups:
                step = make_step(self.graph, decisions, group, domain[0], is_first=not steps)
                steps.append(step if group is groups[0] else step._replace(cut=_TOO_WIDE))
        return steps
