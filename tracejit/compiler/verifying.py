"""Checks what each pass over a graph has made. The tests run these on every plan."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tracejit.compiler.steps import ScheduledKernel
from tracejit.compiler.terms import Graph, Term, operands_first
from tracejit.ir import graph as g
from tracejit.ir import nest as n
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL
from tracejit.ir.sizes import BLOCK, NEST_ARGUMENTS, OFFSET, STRIDES


class InvalidGraphError(AssertionError):
    pass


def _require(condition: object, position: int, term: Term, rule: str) -> None:
    if not condition:
        raise InvalidGraphError(f"term {position}, a {term.dtype} {term.op}: {rule}")


def verify_graph(graph: Graph, sizes: Sequence[int]) -> None:
    """Checks each term's types and sizes, and that views and nests stay in range for `sizes`."""
    done: set[int] = set()
    for position in operands_first(graph.terms, graph.roots):
        term, numbers = graph.terms[position], [sizes[x] for x in graph.sizes[position]]
        operands = [graph.terms[x] for x in term.operands]
        lengths = [sizes[graph.sizes[x][0]] for x in term.operands]
        _require(done.issuperset(term.operands), position, term, "it depends on itself")
        done.add(position)
        for condition, rule in _rules(term, numbers, operands, lengths):
            _require(condition, position, term, rule)


def _rules(
    term: Term, numbers: list[int], operands: list[Term], lengths: list[int]
) -> list[tuple[bool, str]]:
    """Pairs of a condition on a term and what it means if that is false."""
    op, size = term.op, numbers[0]
    rules = [(op.arity in (-1, len(operands)), "it has the wrong number of operands")]
    rules.append((term.single == (size == 1), "it is wrong about having one element"))
    rules.append((op not in g.SYMBOLS, "it belongs inside a region"))
    if op.reference is not None:
        types = {x.dtype for x in operands[op is ops.SELECT :]}
        result = BOOL if op.compares else term.dtype if op in (ops.CAST, ops.BITCAST) else None
        rules.append(
            (len(types) == 1 and types <= set(op.accepts), "its operands' types are wrong")
        )
        rules.append((term.dtype is (result or operands[-1].dtype), "its type is wrong"))
        rules.append((set(lengths) <= {1, size}, "an operand has another size"))
    elif op is g.VIEW and size:
        strides, extents = (
            numbers[STRIDES:][: term.attribute.rank],
            numbers[STRIDES:][term.attribute.rank :],
        )
        first = -(-size // prod(extents))
        reaches = list(zip(strides, [first, *extents], strict=True))
        is_whole = size == first * prod(extents)
        rules.append(
            (not is_whole or _fits(numbers[OFFSET], reaches, lengths[0]), "it reads outside")
        )
    elif op is g.DOT:
        rules.append((lengths[0] == lengths[1], "its factors have unlike sizes"))
        rules.append((not lengths[0] % numbers[BLOCK], "its factors are not whole blocks"))
    elif op is g.MATMUL:
        rows, length, columns, parts = numbers[1:]
        count = size // (rows * columns * parts)
        is_whole = lengths == [count * rows * length, count * length * columns]
        rules.append((is_whole, "its factors are not as many matrices as it has"))
    elif op is g.MATVEC:
        types = {x.dtype for x in (*operands[:2], *operands[4:])}
        rules.append((types == {term.dtype}, "its operands' types are wrong"))
        rules.append((len(operands) == 4 + term.attribute.inputs, "its vector's length is wrong"))
        rules.append((set(lengths[2:]) <= {1, size}, "an operand has another size"))
    elif op is g.NEST:
        rules += _NestChecker(term.attribute.nest, numbers, operands, lengths).rules()
    if op in (g.VIEW, g.ROLL, g.GATHER, *g.FOLDS, *g.EFFECTS):
        rules.append((term.dtype is operands[0].dtype, "its type is not its source's"))
    return rules


def _fits(first: int, reaches: Sequence[tuple[int, int]], size: int) -> bool:
    """Whether these strides, each with its extent, stay inside an array."""
    spans = [stride * (extent - 1) for stride, extent in reaches]
    return (
        first + sum(min(x, 0) for x in spans) >= 0 and first + sum(max(x, 0) for x in spans) < size
    )


class _NestChecker:
    def __init__(
        self, nest: n.Nest, numbers: list[int], inputs: list[Term], lengths: list[int]
    ) -> None:
        self._nest, self._numbers, self._inputs, self._lengths = nest, numbers, inputs, lengths

    def _value(self, number: n.Integer) -> int:
        return number if isinstance(number, int) else self._numbers[NEST_ARGUMENTS + number.number]

    def _is_inside(self, element: n.Element, run: int = 1) -> bool:
        nest, value = self._nest, self._value
        if element.space is n.Space.LOCAL:
            size = value(nest.locals[element.array].length)
        else:
            size = (
                self._lengths[element.array] if element.space is n.Space.INPUT else self._numbers[0]
            )
        reaches = [(value(x), value(nest.axes[axis].extent)) for axis, x in element.strides]
        return _fits(value(element.base) + element.offset, [*reaches, (1, run)], size)

    def rules(self) -> list[tuple[bool, str]]:
        nest, rules = self._nest, []
        for number, (op, dtype, operands, loops, attribute) in enumerate(nest.expressions):
            rules.append((max(operands, default=-1) < number, f"e{number} precedes an operand"))
            inner = frozenset[int]().union(*[nest.expressions[x].loops for x in operands])
            bound = {attribute.axis} if op is n.FOLD else set()
            rules.append((inner - bound <= loops, f"e{number} is outside a loop that it needs"))
            if op is n.READ:
                rules.append((self._is_inside(attribute), f"e{number} reads outside"))
            if op is n.READ and attribute.space is n.Space.INPUT:
                rules.append(
                    (dtype is self._inputs[attribute.array].dtype, f"e{number} has a wrong type")
                )
        for step in nest.body:
            for transfer in [step] if isinstance(step, n.Transfer) else step.flushes:
                is_inside = self._is_inside(transfer.first, self._value(transfer.length))
                rules.append((is_inside, "a transfer reaches outside"))
            if isinstance(step, n.Statement) and not step.block:
                rules += [(self._is_inside(x), "it stores outside") for x, _ in step.stores]
        return rules


def verify_steps(graph: Graph, steps: Sequence[ScheduledKernel]) -> None:
    """Checks that kernels read only what is stored by then, and store each root exactly once."""
    stored = {position for position, term in enumerate(graph.terms) if term.op is g.BUFFER}
    for step in steps:
        for number, (position, term) in enumerate(
            zip(step.members, step.fusion.terms, strict=True)
        ):
            is_ready = term.op is not g.BUFFER or position in stored
            _require(is_ready, position, term, "a kernel reads it before it is stored")
            _require(
                max(term.operands, default=-1) < number, position, term, "it precedes an operand"
            )
        chains = [step.fusion.chain(x) for x in step.fusion.outputs]
        for position in [step.members[x] for chain in chains for x in chain]:
            _require(position not in stored, position, graph.terms[position], "it is stored twice")
            stored.add(position)
    for position in graph.roots:
        _require(position in stored, position, graph.terms[position], "it is never stored")
