"""Graphs, loop nests and schedules as text, for people. `#n` is the launch's nth size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tracejit.compiler.steps import ScheduledKernel
from tracejit.compiler.terms import Graph, Term, operands_first
from tracejit.ir import graph as g
from tracejit.ir import nest as n


def print_graph(graph: Graph) -> str:
    """The terms that the roots need, numbered with operands first."""
    order = operands_first(graph.terms, graph.roots)
    names, lines = {position: f"%{number}" for number, position in enumerate(order)}, []
    for position in order:
        lines += _term(graph.terms[position], names, position, f"[#{graph.sizes[position][0]}]")
    return _text([*lines, f"return {', '.join(names[x] for x in graph.roots)}"])


def print_steps(graph: Graph, steps: Sequence[ScheduledKernel]) -> str:
    """Each kernel with its terms, which have the names that `print_graph` gives them."""
    order = {position: x for x, position in enumerate(operands_first(graph.terms, graph.roots))}
    lines = []
    for step in steps:
        terms, names = step.fusion.terms, [f"%{order[x]}" for x in step.members]
        lines.append(f"kernel over #{step.domain}:" + f"  # {step.cut}" * bool(step.cut))
        for position, term in enumerate(terms):
            lines += _indented(_term(term, names, position, ""))
        lines.append(f"  store {', '.join(names[x] for x in step.fusion.outputs)}")
    return _text(lines)


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _term(
    term: Term, names: Mapping[int, str] | Sequence[str], position: int, size: str
) -> list[str]:
    operands = ", ".join(names[x] for x in term.operands)
    line = f"{names[position]}: {term.dtype}{size} = {term.op}{_attribute(term)} {operands}"
    has_nest = term.op is g.NEST and not term.attribute.output
    return [
        line.rstrip(),
        *_indented(_NestPrinter(term.attribute.nest).lines() if has_nest else ()),
    ]


def _attribute(term: Term) -> str:
    """A term's attribute in angle brackets, without the fields that are unset or default."""
    attribute = term.attribute
    if term.op in (g.NEST, g.REGION):
        attribute = attribute.output if term.op is g.NEST else attribute.label
    if not hasattr(attribute, "_asdict"):
        return "" if attribute is None else f"<{attribute}>"
    defaults = attribute._field_defaults
    fields = [
        name if value is True else f"{name}={value}"
        for name, value in attribute._asdict().items()
        if value is not None and value is not False and value != defaults.get(name)
    ]
    return f"<{' '.join(fields)}>"


class _NestPrinter:
    """Axes are `i0`, `i1` and so on, and the nest's arguments `$0`, `$1`."""

    def __init__(self, nest: n.Nest) -> None:
        self._nest = nest
        self._shown: set[int] = set()

    def lines(self) -> list[str]:
        nest, lines = self._nest, []
        for step in nest.body:
            if isinstance(step, n.Transfer):
                lines.append(f"local{step.local} = {self._transfer(step)}")
            else:
                lines += self._statement(step.loops, step.stores, set())
                lines += [f"{self._transfer(x)} = local{x.local}" for x in step.flushes]
        return [f"parallel {', '.join(map(self._axis, range(nest.rows)))}:", *_indented(lines)]

    def _axis(self, number: int) -> str:
        axis = self._nest.axes[number]
        notes = ["lanes"] * axis.is_vector + [f"tile {axis.copies}"] * (axis.copies > 1)
        notes += [f"sum in {axis.order.value}"] * (axis.order is not n.Order.PLAIN)
        return f"i{number} < {_number(axis.extent)}" + f" ({', '.join(notes)})" * bool(notes)

    def _transfer(self, transfer: n.Transfer) -> str:
        return f"transposed {_element(transfer.first)} x {_number(transfer.length)}"

    def _statement(
        self, loops: Sequence[int], stores: Sequence[tuple[n.Element, int]], axes: set[int]
    ) -> list[str]:
        lines = [line for _, value in stores for line in self._expression(value, axes)]
        if not loops:
            return lines + [f"{_element(element)} = e{value}" for element, value in stores]
        inner = self._statement(loops[1:], stores, axes | {loops[0]})
        return [*lines, f"for {self._axis(loops[0])}:", *_indented(inner)]

    def _expression(self, number: int, axes: set[int]) -> list[str]:
        """The lines for the parts of an expression that need only `axes`, and are not yet shown."""
        op, dtype, operands, loops, attribute = self._nest.expressions[number]
        if number in self._shown:
            return []
        lines = [line for x in operands for line in self._expression(x, axes)]
        if not loops <= axes:
            return lines
        self._shown.add(number)
        text = ", ".join(f"e{x}" for x in operands)
        if op is n.FOLD:
            inner = [y for x in operands for y in self._expression(x, axes | {attribute.axis})]
            head = f"e{number} = {attribute.op} over {self._axis(attribute.axis)}:"
            return [*lines, head, *_indented([*inner, f"yield {text}"])]
        if op in (n.READ, n.NUMBER):
            return [
                f"e{number} = {_element(attribute) if op is n.READ else dtype.decode(attribute)}"
            ]
        return [*lines, f"e{number} = {op} {text}"]


def _number(number: n.Integer) -> str:
    return str(number) if isinstance(number, int) else f"${number.number}"


def _element(element: n.Element) -> str:
    parts = [f"i{axis}" + f"*{_number(x)}" * (x != 1) for axis, x in element.strides]
    parts += [_number(x) for x in (element.base, element.offset) if x != 0]
    return f"{element.space.value}{element.array}[{' + '.join(parts) or 0}]"
