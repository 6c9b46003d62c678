"""Turns a fusion into a kernel: one loop over its elements, with a sink for each output."""

from __future__ import annotations

from collections.abc import Mapping

from tracejit.compiler.expand import ExpandingBuilder
from tracejit.compiler.loops import RowTiling, Span, Tiling, each_packet
from tracejit.compiler.strategies import make_sink, worker_limit
from tracejit.compiler.strategies.sink import Context, Sink
from tracejit.compiler.terms import Fusion
from tracejit.compiler.values import Place, Values
from tracejit.ir import graph as g
from tracejit.ir.kernel import Kernel, Value
from tracejit.ir.sizes import DOMAIN, size_of
from tracejit.ir.target import Target

# Above this cost, masking every packet is lost in the work, and saves half the compile time.
_WORTH_TWO_COPIES = 150
# The cost of a task that is long enough to be worth handing to another thread.
_TASK_COST = 2**17


def lower(fusion: Fusion, constants: Mapping[int, bytes], target: Target) -> Kernel:
    """`constants` gives the scalar terms to compile in. The others become parameters."""
    b = ExpandingBuilder(target)
    cost = sum(term.op.cost for term in fusion.terms if term.operands)
    tiling, workers = _tiling(fusion, cost, target), worker_limit(fusion)
    values = Values(b, fusion, constants)
    context = Context(b, values, tiling, workers.at_most(tiling.tasks))
    sinks = [make_sink(context, position) for position in fusion.outputs]
    for sink in sinks:
        sink.before()
    with b.stage("main", tiling.tasks):
        values.hoist_broadcasts()
        with tiling.each_span(b) as span:
            _span(span, sinks, twice=cost <= _WORTH_TWO_COPIES and not fusion.single)
        values.forget_broadcasts()
    for sink in sinks:
        sink.after()
    return b.finish(workers)


def _tiling(fusion: Fusion, cost: int, target: Target) -> Tiling:
    for position in fusion.outputs:
        term = fusion.terms[position]
        if term.op is g.REDUCE and term.attribute.blocked and not term.attribute.short:
            return RowTiling(DOMAIN, target.task_size, size_of(position, 1))
    folds = [term.attribute for term in fusion.terms if term.op in (g.REDUCE, g.SCAN)]
    chunk = target.task_size
    # The chunk decides how a sum rounds, so it must not depend on what else is in the kernel.
    while not folds and chunk * cost > _TASK_COST and chunk > 16 * target.lanes:
        chunk //= 2
    return Tiling(DOMAIN, chunk, backwards=any(fold.reverse for fold in folds))


def _span(span: Span, sinks: list[Sink], twice: bool) -> None:
    b = span.start.builder

    def packet(place: Place) -> None:
        for sink in sinks:
            sink.packet(place)

    def run(start: Value, stop: Value) -> None:
        for sink in sinks:
            sink.start_run()
        each_packet(start, stop, packet, twice)
        for sink in sinks:
            sink.finish_run()

    for sink in sinks:
        sink.start_span(span)
    length = max(sink.packets_per_run for sink in sinks)
    if length:
        with b.range("run", span.start, span.stop, length * b.lanes) as start:
            run(start, b.minimum(start + length * b.lanes, span.stop).named("run.stop"))
    else:
        run(span.start, span.stop)
    for sink in sinks:
        sink.finish_span(span)
