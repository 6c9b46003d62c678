"""Turns a fusion into a kernel. Start at `lower`.

A loop nest and a tiled matrix product have lowerings of their own. Any other fusion is *flat*: a
`Tiling` emits one loop over packets, and a `Sink` for each output adds its code to that loop. The
packages `cpu` and `gpu` offer the same names for this, and `machine` is one of the two.
"""

from __future__ import annotations

import linecache
import os
from collections.abc import Mapping
from types import ModuleType

from tracejit.compiler.expand import ExpandingBuilder
from tracejit.compiler.places import Place
from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.sink import Sink
from tracejit.compiler.strategies.tiling import Span, Tiling
from tracejit.compiler.terms import Fusion, Output
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir import kernel as k
from tracejit.ir.dtypes import BOOL
from tracejit.ir.graph import Location
from tracejit.ir.kernel import UNIFORM, Kernel, Target, Value
from tracejit.ir.text import printable

_LONGEST_CAPTION = 160
_UNKNOWN: Location = ("", 0)
_SILENT = (k.VARIABLE, k.READ, k.WRITE, k.WHILE)  # A listing may show nothing for these.


def lower(fusion: Fusion, constants: Mapping[int, bytes], target: Target) -> Kernel:
    """The kernel for a fusion. Scalars in `constants` are compiled in; others are parameters."""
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
        _annotate(stage.body)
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
        machine.postprocess(stage.body, b.target)
    return kernel


def _strategies(target: Target) -> ModuleType:
    """The package `cpu` or `gpu`. Importing both would slow the first kernel down."""
    if target.gpu:
        from tracejit.compiler import gpu

        return gpu
    from tracejit.compiler import cpu

    return cpu


def _span(span: Span, tiling: Tiling, sinks: list[Sink[Tiling]], regions: Regions | None) -> None:
    """Emits the loops over one span, and calls each sink's hooks at their points in them."""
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


def _caption(line: Location | None) -> str:
    """The comment for a source line: in ASCII and on one line, as a comment of PTX must be."""
    if line is None:
        return "(no source line)"
    try:
        source = linecache.getline(*line).strip()
    except ValueError:  # Code may have a name that no file could.
        source = ""
    text = f"{os.path.basename(line[0])}:{line[1]}  {source}"
    return (
        printable(text[:_LONGEST_CAPTION])
        .encode("ascii", "backslashreplace")
        .decode()
        .rstrip(" \\")
    )


def _annotate(block: list[Value], line: Location | None = None) -> None:
    """Inserts a comment wherever the user's source line changes. `line` is the one in effect."""
    annotated = []
    for value in block:
        if value.line != line and value.op not in _SILENT:
            line = value.line
            annotated.append(Value(value.builder, k.COMMENT, BOOL, UNIFORM, (), _caption(line)))
            annotated[-1].line = line
        annotated.append(value)
        for inner in value.blocks:
            _annotate(inner, line)
        if any(x.line != line for inner in value.blocks for x in k.instructions(inner)):
            line = _UNKNOWN
    block[:] = annotated
