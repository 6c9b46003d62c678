"""Turns a fusion into a kernel: a loop nest, a product, or a loop with a sink for each output."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tracejit.compiler.expand import ExpandingBuilder
from tracejit.compiler.places import Place
from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.sink import Sink
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.terms import Fusion, Output
from tracejit.compiler.values import Values, annotate
from tracejit.ir import graph as g
from tracejit.ir.kernel import Kernel, Target, Value


def lower(fusion: Fusion, constants: Mapping[int, bytes], target: Target) -> Kernel:
    """`constants` gives the scalar terms to compile in. The others become parameters."""
    machine = _strategies(target)
    target = target if target.gpu else machine.widened(fusion, target)
    values = Values(ExpandingBuilder(target), fusion, constants)
    if fusion.outputs_of(Output.NEST):
        from tracejit.compiler.nests.lowering import lower_nest

        kernel = lower_nest(values)
    elif fusion.outputs_of(Output.MATMUL):
        kernel = machine.lower_matmul(values)
    else:
        kernel = _lower_flat(values, machine)
    for stage in kernel.stages if any(values.lines) else ():
        annotate(stage.body)
    return kernel


def _lower_flat(values: Values, machine: ModuleType) -> Kernel:
    b, fusion = values.b, values.fusion
    tiling: Tiling = machine.choose_tiling(values)
    sinks = []
    for position in fusion.outputs:
        term = fusion.terms[position]
        for part in range(len(term.operands) if term.output is Output.REDUCE else 1):
            sinks.append(machine.SINKS[term.output](values, tiling, position))
            sinks[-1].part = part
    if has_regions := values.nesting is not None:
        values.regions = machine.REGIONS(values, tiling, machine.SINKS)
        values.regions.sinks = {sink.position: sink for sink in sinks}
    if any(term.op is g.MATVEC or term.is_outer for term in fusion.terms):
        values.products = machine.PRODUCTS(values, tiling)
        values.products.before()
    for sink in sinks:
        sink.before()
    tiling.before(b)
    with b.stage("main", tiling.tasks):
        values.hoist_broadcasts()
        if has_regions:
            values.regions.start_task()
        with tiling.each_span(b) as span:
            _span(span, tiling, sinks, values.regions)
        values.forget_broadcasts()
    for sink in sinks:
        sink.after()
    kernel = b.finish(tiling.workers)
    for stage in kernel.stages:
        machine.polish(stage.body, b.target)
    return kernel


def _strategies(target: Target) -> ModuleType:
    """Importing both would slow the first kernel down."""
    if target.gpu:
        from tracejit.compiler import gpu

        return gpu
    from tracejit.compiler import cpu

    return cpu


def _span(span: Span, tiling: Tiling, sinks: list[Sink[Any]], regions: Regions | None) -> None:
    b = span.start.builder

    def packet(place: Place) -> None:
        for sink in sinks:
            with b.on_line(sink.term.line):
                sink.packet(place)

    def run(start: Value, stop: Value) -> None:
        for sink in sinks:
            sink.start_run()
        tiling.each_packet(start, stop, packet)
        for sink in sinks:
            sink.finish_run()

    for sink in sinks:
        sink.start_span(span)
    if regions is not None:
        regions.start_span(span)
    length = max(sink.packets_per_run for sink in sinks)
    if length and tiling.has_long_spans:
        with b.range("run", span.start, span.stop, length * b.lanes) as start:
            run(start, b.minimum(start + length * b.lanes, span.stop).named("run.stop"))
    else:
        run(span.start, span.stop)
    for sink in sinks:
        sink.finish_span(span)
