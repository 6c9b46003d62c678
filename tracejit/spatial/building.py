"""Builds a mesh's tree, and writes its records.

`build` gives the `Topology`, which a refit keeps, in three steps: `morton_order` sorts the
triangles, `cluster` joins them into a binary tree, and `_cut` makes wide nodes of that, one level
at a time. `fit` then writes the records from the topology and the vertices, which is all of a
refit.

Records are numbered breadth first, so a node's children are side by side. Leaves are numbered depth
first, so those below a node are a range. Boxes are numbered through the leaves, and then on through
the nodes.
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import NamedTuple

import tracejit as tj
from tracejit._ops.flat.scan import extract
from tracejit.llvm import Array3f, Array3u, Bool, Float, UInt32, UInt64
from tracejit.spatial.arrays import (
    BOX_WORDS,
    NOTHING,
    Box,
    argument,
    at,
    bits_of,
    frozen,
    longest,
    padded,
    read_row,
    table_of,
    types_of,
    write_row,
)
from tracejit.spatial.records import WIDTH, WORDS, Node, Triangle

_CROWD = 8  # Fewer points than this may share a cell, since clustering looks that far.
_MOST_AXIS_BITS = 21

_RADIUS = 4  # How many neighbours on each side a cluster looks at.
_TIE_BITS = 20  # Areas that differ only in so many low bits count as equal.
# If fewer clusters than one in so many merge, the next round pairs them all off. That keeps the
# number of rounds, and so the depth, logarithmic.
_LEAST_SHARE = 32
_PLAN_BITS = 4

_REACH = 2.0**40  # Boxes are scaled to this for clustering, so that their areas are in range.
_DEPTH_STEP = 32  # Stacks are multiples of this, so that meshes share kernels and recordings.

_FAN = 8  # How many boxes join into one on the next level of the pyramid.
_LEVELS = 4  # Above the leaves. The few nodes with longer ranges go along the top one.


class Leaves(NamedTuple):
    record: UInt32
    face: UInt32
    corners: Array3u


class Nodes(NamedTuple):
    record: UInt32
    first_child: UInt32  # A record.
    children: list[UInt32]  # For each slot a box, or `NOTHING` in the last ones.
    start: UInt32  # The range of the leaves below it.
    stop: UInt32


class Topology(NamedTuple):
    leaves: Leaves
    nodes: Nodes
    depth: int  # No path from the root has more nodes.


def build(vertices: Array3f, faces: Array3u) -> Topology:
    """The topology for at least one face."""
    order, tree = _clustered(vertices, faces)
    subtrees, starts, levels = _cut(tree)
    leaves, nodes = _numbered(tree, subtrees, starts, order, faces)
    tj.eval(leaves, nodes)
    return Topology(leaves, nodes, levels + -levels % _DEPTH_STEP)


def _clustered(vertices: Array3f, faces: Array3u) -> tuple[UInt32, BinaryTree]:
    """The face for each leaf of the binary tree, and that tree."""
    types, count = types_of(vertices), tj.width(faces)
    largest = tj.maximum(tj.max(abs(vertices), axis=None), 1 / _REACH**2)
    points = table_of(list(vertices * (_REACH / largest)), tj.width(vertices))
    boxes = Box.around(*[types.Array3f(read_row(points, 3, corner)) for corner in faces])
    table, centres = boxes.as_table(count), boxes.low + boxes.high
    tj.eval(table, centres)
    order = morton_order(centres)
    return order, cluster(Box.read(table, order))


def morton_order(points: Array3f) -> UInt32:
    """The indices that sort the points along a Morton curve, which keeps near ones together.

    A sort key is one 64-bit word: a group, a cell of the grid over that group, and an index. At
    first all points are one group. Those that crowd into one cell, as a teapot's do in a stadium,
    become a group for another pass, so the order is as fine as the coordinates are.
    """
    types = types_of(points)
    bounds = Box(tj.min(points, axis=1), tj.max(points, axis=1))
    order, cells = _sorted(points, types.UInt32(0), 1, bounds)
    places = tj.arange(types.UInt32, len(order))  # In `order`, of the points that `cells` are for.
    while len(crowded := _crowded(cells)):
        places, cells = at(places, crowded), at(cells, crowded)
        number, members = tj.arange(types.UInt32, len(cells)), at(order, places)
        group = tj.cumsum(types.UInt32(at(cells, tj.maximum(number, 1) - 1) != cells))
        own = at(points, members)
        tj.eval(places, members, group, own)
        bounds = _bounds(own, group, groups := group[-1] + 1)
        if not tj.any(bounds.high > bounds.low, axis=None):
            break
        within, cells = _sorted(own, group, groups, at(bounds, group))
        tj.scatter(order, at(members, within), places)
    return order


def _bounds(points: Array3f, group: UInt32, groups: int) -> Box:
    low, high = (tj.full(type(points), x, (3, groups)) for x in (tj.inf, -tj.inf))
    tj.scatter_reduce(tj.ReduceOp.Min, low, points, group)
    tj.scatter_reduce(tj.ReduceOp.Max, high, points, group)
    return Box(low, high)


def _crowded(cells: UInt64) -> UInt32:
    """The places in a sorted array whose value comes up at least `_CROWD` times."""
    types, count = types_of(cells), len(cells)
    last = tj.arange(types.UInt32, count) + (_CROWD - 1)
    has_room = last < argument(cells, count)
    starts = tj.compress(has_room & (at(cells, last, has_room) == cells))
    if not len(starts):
        return starts
    is_crowded = tj.zeros(types.Bool, count)
    for step in range(_CROWD):
        tj.scatter(is_crowded, True, starts + step)
    return tj.compress(is_crowded)


def _sorted(points: Array3f, group: UInt32, groups: int, bounds: Box) -> tuple[UInt32, UInt64]:
    """The indices that sort by group and then along the curve, and each one's group and cell."""
    types, count = types_of(points), tj.width(points)
    spare = 64 - count.bit_length() - (groups - 1).bit_length()
    index_bits = argument(points, count.bit_length())
    axis_bits = argument(points, min(spare // 3, _MOST_AXIS_BITS))
    # The cells are cubes. A group of equal points gives NaN, and so cell 0.
    share, side = (points - bounds.low) / longest(bounds.high - bounds.low), 1 << axis_bits
    grid = tj.minimum(types.Array3u(share * types.Float(side)), side - 1)
    x, y, z = (_spread(types.UInt64(along)) for along in grid)
    cell = types.UInt64(group) << 3 * axis_bits | x << 2 | y << 1 | z
    keys = tj.sort(cell << index_bits | tj.arange(types.UInt64, count))
    order, cells = types.UInt32(keys) & (1 << index_bits) - 1, keys >> index_bits
    tj.eval(order, cells)
    return order, cells


def _spread(x: UInt64) -> UInt64:
    """Moves each bit from place `n` to place `3 * n`, in ever shorter runs."""
    for run in (16, 8, 4, 2, 1):
        kept = sum(1 << (n // run * 3 * run + n % run) for n in range(_MOST_AXIS_BITS))
        x = (x | x << 2 * run) & kept
    return x


class Branch(NamedTuple):
    """A node of the binary tree."""

    left: UInt32
    right: UInt32
    leaves: UInt32  # How many are below it.
    plan: UInt32

    def left_share(self, slots: UInt32) -> UInt32:
        """How many of the branch's `slots` in a wide node should go to its left child.

        0 means that the branch should not be split, and take one slot itself.
        """
        return self.plan >> slots * _PLAN_BITS & 2**_PLAN_BITS - 1


class BinaryTree(NamedTuple):
    """The leaves are numbered from 0, in the order of the boxes. The branches follow them."""

    leaves: UInt32  # How many there are.
    branches: UInt32  # A row for each.
    root: UInt32

    def branch(self, node: UInt32) -> Branch:
        """The branch at `node`. For a leaf, it is a branch whose plan is never to split."""
        is_branch = self.is_branch(node)
        row = Branch(*read_row(self.branches, len(Branch._fields), node - self.leaves, is_branch))
        return row._replace(leaves=tj.select(is_branch, row.leaves, 1))

    def is_branch(self, node: UInt32) -> Bool:
        return (node >= self.leaves) & (node != NOTHING)


class _Clusters(NamedTuple):
    box: Box
    node: UInt32
    first: UInt32  # Its lowest leaf.
    leaves: UInt32
    # The least area of the wide nodes within it, if it may take 1, 2 or more of its parent's slots.
    costs: list[Float]


def cluster(boxes: Box) -> BinaryTree:
    """A binary tree over at least one box, by locally ordered clustering from the bottom up.

    The boxes come in Morton order, each as a cluster of its own. In a round, every cluster chooses
    the neighbour in that order with which it makes the smallest box, and those that choose each
    other merge. So a large box waits until the small ones around it have grown. A merge also works
    out how its subtree is best cut into nodes of `WIDTH` children, by the surface area heuristic.

    The sum of all the boxes' areas must not overflow.
    """
    types, size = types_of(boxes.low), tj.width(boxes)
    number, ones = tj.arange(types.UInt32, size), tj.ones(types.UInt32, size)
    costs = [tj.zeros(types.Float, size) for _ in range(WIDTH - 1)]
    clusters = _Clusters(boxes, number, number, ones, costs)
    tj.make_opaque(clusters)
    branches = tj.empty(types.UInt32, size * len(Branch._fields))
    tree, is_stalled = BinaryTree(tj.opaque(types.UInt32, size), branches, types.UInt32(0)), False
    while size > 1:
        place, end = tj.arange(types.UInt32, len(clusters.node)), tj.opaque(types.UInt32, size)
        partner = tj.minimum(place ^ 1, end - 1) if is_stalled else _partners(clusters.box, end)
        kept = tj.compress((partner >= place) & (place < end))
        clusters = _merged(clusters, padded(kept, len(place)), partner, tree)
        size, is_stalled = len(kept), (size - len(kept)) * _LEAST_SHARE < size
    return tree._replace(root=clusters.node[:1])


@frozen
def _partners(boxes: Box, end: UInt32) -> UInt32:
    """For each box before `end`, the neighbour that it chooses and is chosen by, or else itself.

    Both ends of a pair give it the same cost, so the cheapest pair always merges. Among equal
    areas, near neighbours win, and then those that pair all boxes off.
    """
    place = tj.arange(type(end), tj.width(boxes))
    least, choice = type(end)(NOTHING), place
    for step in range(1, _RADIUS + 1):
        for other, lower in ((place - step, place - step), (place + step, place)):
            exists = other < end
            area = bits_of(boxes.joined(at(boxes, other, exists)).half_area())
            cost = area >> _TIE_BITS << _TIE_BITS | step * 2 | lower & 1
            least, choice = tj.select(exists & (cost < least), (cost, other), (least, choice))
    tj.eval(choice)
    return tj.select(at(choice, choice) == place, choice, place)


@frozen
def _merged(clusters: _Clusters, kept: UInt32, partner: UInt32, tree: BinaryTree) -> _Clusters:
    """The clusters that are kept, each with any partner. It writes a branch for each merge."""
    is_used = kept != NOTHING
    left, right = (at(clusters, x, is_used) for x in (kept, at(partner, kept, is_used)))
    merges, box = left.first != right.first, left.box.joined(right.box)
    leaves = left.leaves + right.leaves
    costs, plan = _planned(left.costs, right.costs, box.half_area())
    # A leaf is the lowest of a right child only once, so that numbers the branches.
    write_row(tree.branches, Branch(left.node, right.node, leaves, plan), right.first, merges)
    union = _Clusters(box, right.first + tree.leaves, left.first, leaves, costs)
    tj.eval(clusters := tj.select(merges, union, left))
    return clusters


def _planned(left: list[Float], right: list[Float], area: Float) -> tuple[list[Float], UInt32]:
    """A branch's costs and plan, from its children's costs."""
    integer = types_of(area).UInt32

    def cheapest_split(slots: int) -> tuple[Float, UInt32]:
        least, share = left[0] + right[slots - 2], integer(1)
        for taken in range(2, slots):
            cost = left[taken - 1] + right[slots - taken - 1]
            is_better = cost <= least if 2 * taken <= slots else cost < least  # Ties split evenly.
            least, share = tj.select(is_better, (cost, integer(taken)), (least, share))
        return least, share

    below, share = cheapest_split(WIDTH)
    costs, plan = [area + below], share << WIDTH * _PLAN_BITS
    for slots in range(2, WIDTH):
        cost, share = cheapest_split(slots)
        splits = cost <= costs[0]
        costs.append(tj.select(splits, cost, costs[0]))
        plan |= tj.select(splits, share, 0) << slots * _PLAN_BITS
    return costs, plan


class _Slot(NamedTuple):
    """A subtree, on the way to being a wide node's child."""

    node: UInt32  # Of the binary tree.
    start: UInt32  # The first of its leaves.
    budget: UInt32  # How many slots it may yet be split into.
    branch: Branch


def _cut(tree: BinaryTree) -> tuple[UInt32, UInt32, int]:
    """The subtree and its first leaf for the root, and then for each slot of each wide node.

    The last result is the number of levels.
    """
    subtrees, starts = [tree.root], [type(tree.root)(0)]
    while True:
        nodes, own = extract(tree.is_branch(subtrees[-1]), subtrees[-1], starts[-1])
        if not len(nodes):
            return tj.concat(subtrees), tj.concat(starts), len(subtrees)
        tables = _children(tree, padded(nodes), padded(own))
        subtrees.append(tables[0][: len(nodes) * WIDTH])
        starts.append(tables[1][: len(nodes) * WIDTH])


@frozen
def _children(tree: BinaryTree, node: UInt32, start: UInt32) -> tuple[UInt32, UInt32]:
    """The subtree and first leaf for each slot of these wide nodes, by following the plans."""
    integer = type(node)
    slots = [_Slot(node, start, integer(WIDTH), tree.branch(node))]
    while len(slots) < WIDTH:
        chosen, place = slots[-1], integer(len(slots) - 1)
        for number, slot in list(enumerate(slots))[-2::-1]:
            splits = slot.branch.left_share(slot.budget) > 0
            chosen, place = tj.select(splits, (slot, integer(number)), (chosen, place))
        share = chosen.branch.left_share(chosen.budget)
        left, right = (tj.select(share > 0, x, NOTHING) for x in chosen.branch[:2])
        first = _Slot(left, chosen.start, share, tree.branch(left))
        middle = chosen.start + first.branch.leaves
        slots = [tj.select((share > 0) & (place == n), first, x) for n, x in enumerate(slots)]
        slots.append(_Slot(right, middle, chosen.budget - share, tree.branch(right)))
    rows = tj.width(node)
    tables = table_of([x.node for x in slots], rows), table_of([x.start for x in slots], rows)
    tj.eval(tables)
    return tables


def _numbered(
    tree: BinaryTree, subtrees: UInt32, starts: UInt32, order: UInt32, faces: Array3u
) -> tuple[Leaves, Nodes]:
    """Numbers the records and boxes, from what `_cut` gives and the face of each leaf."""
    integer, count = type(subtrees), len(order)
    is_node, is_leaf = tree.is_branch(subtrees), subtrees < tree.leaves
    records, numbers = tj.prefix_sum(integer(is_node | is_leaf)), tj.prefix_sum(integer(is_node))
    boxes = tj.select(is_leaf, starts, tj.select(is_node, numbers + tree.leaves, NOTHING))
    by_leaf = tj.empty(integer, 2 * count)
    write_row(by_leaf, [records, at(order, subtrees, is_leaf)], starts, is_leaf)
    tj.eval(records, boxes, by_leaf)
    record, face = read_row(by_leaf, 2, tj.arange(integer, count))
    leaves = Leaves(record, face, at(faces, face))

    record, start, node = extract(is_node, records, starts, subtrees)
    slot = tj.arange(integer, len(node)) * WIDTH + 1
    children, stop = [at(boxes, slot + n) for n in range(WIDTH)], start + tree.branch(node).leaves
    return leaves, Nodes(record, at(records, slot), children, start, stop)


@frozen
def fit(vertices: Array3f, leaves: Leaves, nodes: Nodes) -> UInt32:
    """The table of records for these vertices.

    A node's box is that of a range of leaves, so no node waits for its children. Ranges are looked
    up in a pyramid, where each box joins 8 of the level below. So the launches are the same for
    every tree, and none needs a value on the host.
    """
    types, count, node_count = types_of(vertices), tj.width(leaves), tj.width(nodes)
    points = table_of(list(vertices), tj.width(vertices))
    a, b, c = (types.Array3f(read_row(points, 3, corner)) for corner in leaves.corners)
    records = tj.empty(types.UInt32, (count + node_count) * WORDS)
    boxes = tj.empty(types.Float, (count + node_count) * BOX_WORDS)
    write_row(records, Triangle(a, b, c, leaves.face).words(), leaves.record)
    Box.around(a, b, c).write(boxes, tj.arange(types.UInt32, count))
    tj.eval(records, boxes)
    if node_count:
        tj.eval(found := _around(_pyramid(boxes, count), nodes.start, nodes.stop))
        found.write(boxes, tj.arange(types.UInt32, node_count) + argument(boxes, count))
        write_row(records, _nodes(nodes, boxes).words(), nodes.record)
        tj.eval(records)
    return records


def _nodes(nodes: Nodes, boxes: Float) -> Node:
    """The nodes' records, from their children's boxes. An unused slot repeats the first."""
    slots, integer = nodes.children, type(nodes.record)
    own = [Box.read(boxes, tj.select(slot == NOTHING, slots[0], slot)) for slot in slots]
    return Node.around(own, nodes.first_child, reduce(add, [integer(x != NOTHING) for x in slots]))


def _pyramid(boxes: Float, count: int) -> list[Float]:
    """Tables of boxes, starting with the one given, of which only `count` rows matter."""
    levels = [boxes]
    for _ in range(_LEVELS):
        # There is one to spare, since arrays of size 1 would need kernels of their own.
        end, count = argument(boxes, count), count // _FAN + 2
        start = tj.arange(type(end), count) * _FAN
        box = _joined(Box.empty(boxes), levels[-1], start, tj.minimum(start + _FAN, end))
        levels.append(box.as_table(count))
        tj.eval(levels[-1])
    return levels


def _around(pyramid: list[Float], start: UInt32, stop: UInt32) -> Box:
    """The box of a range of leaves."""

    def climb(box: Box, level: int, start: UInt32, stop: UInt32) -> Box:
        """Takes the ends that the next level is too coarse for, or all of a short range."""
        if level == _LEVELS:
            return _joined(box, pyramid[level], start, stop)
        is_long = stop - start >= 2 * _FAN
        first, last = (start + (_FAN - 1)) // _FAN, stop // _FAN
        box = _joined(box, pyramid[level], start, tj.select(is_long, first * _FAN, stop))

        def rest(box: Box) -> Box:
            return climb(_joined(box, pyramid[level], last * _FAN, stop), level + 1, first, last)

        return tj.if_stmt((box,), is_long, rest, lambda box: box, mode="symbolic")

    return climb(Box.empty(start), 0, start, stop)


def _joined(box: Box, table: Float, start: UInt32, stop: UInt32) -> Box:
    """`box`, grown to enclose the boxes in a range of the table's rows."""

    def join(row: UInt32, box: Box) -> tuple[UInt32, Box]:
        return row + 1, box.joined(Box.read(table, row))

    return tj.while_loop((start, box), lambda row, _: row < stop, join, mode="symbolic")[1]
