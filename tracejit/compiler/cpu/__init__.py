"""The strategies for a CPU: a few threads, each with a cache and a vector unit.

This module has what `compiler.lower` asks of a machine. Start at `choose_tiling` and `SINKS`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

from tracejit.compiler.choice import PRIVATE_BYTES
from tracejit.compiler.cpu.deterministic import deterministic_scatter, deterministic_tiling
from tracejit.compiler.cpu.memory import READ_AHEAD, StreamingStore, stop_streaming_beside_gathers
from tracejit.compiler.cpu.ordering import relieve_registers
from tracejit.compiler.cpu.private import PrivateScatter, bundled
from tracejit.compiler.cpu.products import CpuProducts
from tracejit.compiler.cpu.reduce import PacketReduce, Reduce
from tracejit.compiler.cpu.refill import RefillTiling, choose_loops
from tracejit.compiler.cpu.regions import CpuRegions
from tracejit.compiler.cpu.runs import RunTiling, terms_in_runs
from tracejit.compiler.cpu.scan import Compress, Scan
from tracejit.compiler.cpu.scatter import AtomicScatter, Fetch
from tracejit.compiler.cpu.squares import SquareTiling
from tracejit.compiler.cpu.tiling import ChunkTiling, RowTiling
from tracejit.compiler.products import Products
from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.columns import ColumnReduce, ColumnScan, Dot
from tracejit.compiler.strategies.effect import Effect, PlainScatter
from tracejit.compiler.strategies.sink import Interleave, MakeSink
from tracejit.compiler.terms import Fusion, Output
from tracejit.compiler.values import Values
from tracejit.ir import graph as g
from tracejit.ir.kernel import Target, Value
from tracejit.ir.sizes import BLOCK, DOMAIN, THREADS, Size, size_of

# Above this cost, masking every packet is lost in the work, and saves half the compile time.
_WORTH_TWO_COPIES = 150
_ACCESS_BULK = 24  # A gather or a scatter is spelled out for each lane.
# The cost of a task that is long enough to be worth handing to another thread.
_TASK_COST = 2**17
_PACKETS_IN_RUNS = 256
# Typically, how many input elements these outputs fold for each lane.
_FOLD_LENGTHS = {
    Output.SHORT_REDUCE: 16,
    Output.COLUMN_REDUCE: 8,
    Output.DOT: 8,
    Output.COLUMN_SCAN: 512,
}
_CHUNKED = (Output.REDUCE, Output.SCAN, Output.COMPRESS)  # They rely on the length of a span.


def _scatter_to_copies(values: Values, tiling: ChunkTiling, position: int) -> Effect[ChunkTiling]:
    return bundled(values, tiling, position) or PrivateScatter(values, tiling, position)


SINKS: dict[Output, MakeSink] = {
    Output.STORE: StreamingStore,
    Output.REDUCE: Reduce,
    Output.ROW_REDUCE: Reduce,
    Output.SHORT_REDUCE: PacketReduce,
    Output.COLUMN_REDUCE: ColumnReduce,
    Output.DOT: Dot,
    Output.SCAN: Scan,
    Output.COLUMN_SCAN: ColumnScan,
    Output.INTERLEAVE: Interleave,
    Output.COMPRESS: Compress,
    Output.PLAIN_SCATTER: PlainScatter,
    Output.ATOMIC_SCATTER: AtomicScatter,
    Output.SCATTER_TO_COPIES: _scatter_to_copies,
    Output.DETERMINISTIC_SCATTER: deterministic_scatter,
    Output.FETCH: Fetch,
    Output.UPDATE: Effect,
}
REGIONS: type[Regions] = CpuRegions
PRODUCTS: type[Products] = CpuProducts


def widened(fusion: Fusion, target: Target) -> Target:
    """The target, with more lanes if the fusion only moves narrow integers and computes on them."""
    width = 1
    for term in fusion.terms:
        is_moved = term.op is g.ROLL or (term.op is g.VIEW and term.attribute.stride == 1)
        is_plain = term.op.reference is not None or not term.operands
        if term.dtype.is_float or not (is_plain or (is_moved and term.attribute.is_long)):
            return target
        width = max(width, term.dtype.size)
    return replace(target, lanes=target.lanes * 4 // width) if width < 4 else target


def choose_tiling(values: Values) -> ChunkTiling:
    """The tiling for a flat fusion. Also decides whether its loads prefetch."""
    fusion, target, cost = values.fusion, values.b.target, values.fusion.cost
    if rows := fusion.outputs_of(Output.ROW_REDUCE):
        tiling: ChunkTiling = RowTiling(DOMAIN, target.task_size, size_of(rows[0], BLOCK))
    elif fixed := deterministic_tiling(values):
        tiling = fixed
    elif views := values.crossing_views():
        tiling = SquareTiling(values, views)
    elif not fusion.outputs_of(*_CHUNKED) and (loops := choose_loops(values)):
        tiling = RefillTiling(target.lanes, loops)
    else:
        folds = fusion.outputs_of(Output.REDUCE, Output.SCAN)
        chunk = target.task_size
        cost *= max(
            [_FOLD_LENGTHS.get(fusion.terms[position].output, 1) for position in fusion.outputs]
        )
        # The chunk decides how a sum rounds, so it must not depend on what else is in the kernel.
        while not folds and chunk * cost > _TASK_COST and chunk > 16 * target.lanes:
            chunk //= 2
        if members := terms_in_runs(values):  # Each span ends with a slow packet.
            tiling = RunTiling(values, members, max(chunk, _PACKETS_IN_RUNS * target.lanes))
        else:
            tiling = ChunkTiling(DOMAIN, chunk, fusion.runs_backwards)
    accesses = _scattered_accesses(values)
    is_short = fusion.cost + _ACCESS_BULK * accesses <= _WORTH_TWO_COPIES
    tiling.peels_tail = is_short and not fusion.single
    # Every CPU's own prefetcher loses its streams among scattered accesses, or a long body, and
    # Intel's stops at each page. Where it does keep up, help slows a sum by up to 45%.
    keeps_up = (target.reads_ahead and is_short and not accesses) or type(tiling) is RunTiling
    if not (keeps_up or fusion.single or fusion.runs_backwards):
        values.read_ahead = READ_AHEAD
    tiling.workers = _worker_limit(fusion)
    return tiling


def lower_matmul(values: Values) -> NoReturn:
    raise ValueError(
        "kernel_source(): a large matrix product is traced differently for a CPU, which calls "
        "BLAS. Make the arrays with device='cpu'."
    )


def postprocess(body: list[Value], target: Target) -> None:
    """Runs the CPU's passes over a finished stage."""
    stop_streaming_beside_gathers(body)
    relieve_registers(body, target.registers)


def _scattered_accesses(values: Values) -> int:
    return sum(
        (term.op is g.SCATTER or (term.op is g.GATHER and not term.attribute.column))
        and values.terms[term.operands[0]].op is not g.LITERAL
        and values.indices.is_scattered(position)
        for position, term in enumerate(values.terms)
    )


def _worker_limit(fusion: Fusion) -> Size:
    """How many threads may run: all, unless order matters or private copies would be too large."""
    if any(fusion.terms[p].attribute.ordered for p in fusion.outputs_of(Output.PLAIN_SCATTER)):
        return THREADS.at_most(1)
    if any(fusion.terms[p].attribute.deterministic for p in fusion.outputs_of(Output.UPDATE)):
        return THREADS.at_most(1)
    targets = {p: fusion.terms[p] for p in fusion.outputs_of(Output.SCATTER_TO_COPIES)}
    # With padding, a copy is less than twice as big.
    copied = [size_of(p) * (x.dtype.size * (1 + x.attribute.dense)) for p, x in targets.items()]
    if not copied:
        return THREADS
    copies = PRIVATE_BYTES // sum(copied[1:], copied[0]).at_least(1)
    return THREADS.at_most(copies + 1)
