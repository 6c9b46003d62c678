"""The strategies for a GPU: many blocks of a few warps, which talk through shared memory.

This module has what `compiler.lower` asks of a machine. Start at `choose_tiling` and `SINKS`.
"""

from __future__ import annotations

from tracejit.compiler.gpu.deterministic import DeterministicScatter
from tracejit.compiler.gpu.matmul import lower_matmul as lower_matmul
from tracejit.compiler.gpu.products import GpuProducts
from tracejit.compiler.gpu.reduce import (
    Reduce,
    RowReduce,
    ShortRowReduce,
    TallColumnReduce,
    TeamTiling,
)
from tracejit.compiler.gpu.regions import GpuRegions
from tracejit.compiler.gpu.scan import Compress, Scan
from tracejit.compiler.gpu.scatter import AtomicScatter, BinnedScatter, Fetch
from tracejit.compiler.gpu.tiling import (
    OrderedTiling,
    RowTiling,
    SquareTiling,
    WarpTiling,
    choose_unrolling,
    views_for_squares,
)
from tracejit.compiler.products import Products
from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.columns import ColumnReduce, ColumnScan, Dot
from tracejit.compiler.strategies.effect import Effect, PlainScatter
from tracejit.compiler.strategies.sink import Interleave, MakeSink, Store
from tracejit.compiler.terms import Output
from tracejit.compiler.values import Values
from tracejit.ir.kernel import Target, Value
from tracejit.ir.sizes import BLOCK, DOMAIN, THREADS, size_of

SINKS: dict[Output, MakeSink] = {
    Output.STORE: Store,
    Output.REDUCE: Reduce,
    Output.ROW_REDUCE: RowReduce,
    Output.SHORT_REDUCE: ShortRowReduce,
    Output.COLUMN_REDUCE: ColumnReduce,
    Output.TALL_COLUMN_REDUCE: TallColumnReduce,
    Output.DOT: Dot,
    Output.SCAN: Scan,
    Output.COLUMN_SCAN: ColumnScan,
    Output.INTERLEAVE: Interleave,
    Output.COMPRESS: Compress,
    Output.PLAIN_SCATTER: PlainScatter,
    Output.ATOMIC_SCATTER: AtomicScatter,
    Output.SCATTER_TO_COPIES: BinnedScatter,
    Output.DETERMINISTIC_SCATTER: DeterministicScatter,
    Output.FETCH: Fetch,
    Output.UPDATE: Effect,
}
REGIONS: type[Regions] = GpuRegions
PRODUCTS: type[Products] = GpuProducts


def choose_tiling(values: Values) -> WarpTiling:
    fusion, target = values.fusion, values.b.target
    if fusion.outputs_of(Output.TALL_COLUMN_REDUCE):
        return TeamTiling(target)
    if views := views_for_squares(values):
        return SquareTiling(values, views)
    unrolling = choose_unrolling(values)
    if rows := fusion.outputs_of(Output.ROW_REDUCE):
        return RowTiling(target, DOMAIN, unrolling, size_of(rows[0], BLOCK))
    if fusion.outputs_of(Output.SCAN, Output.COMPRESS):
        return OrderedTiling(target, DOMAIN, unrolling, fusion.runs_backwards)
    # Where each task has work to do at its end, there are only enough of them to fill the card.
    if fusion.outputs_of(Output.SCATTER_TO_COPIES):
        return WarpTiling(target, DOMAIN, unrolling, THREADS)
    most_tasks = target.most_partials if fusion.outputs_of(Output.REDUCE) else None
    return WarpTiling(target, DOMAIN, unrolling, most_tasks)


def postprocess(body: list[Value], target: Target) -> None:
    """A GPU needs no pass over a finished stage: the assembler orders the instructions itself."""
