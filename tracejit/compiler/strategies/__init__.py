"""What a kernel does with the values that it computes: store, reduce, scan, compress or scatter.

Each output gets a `sink.Sink`.
"""

from __future__ import annotations

from tracejit.compiler.choice import PRIVATE_BYTES
from tracejit.compiler.strategies.fetch import Fetch
from tracejit.compiler.strategies.private import PrivateScatter
from tracejit.compiler.strategies.reduce import Reduce, ShortReduce
from tracejit.compiler.strategies.scan import Compress, Scan
from tracejit.compiler.strategies.scatter import AtomicScatter, PlainScatter
from tracejit.compiler.strategies.sink import Context, Sink, Store
from tracejit.compiler.terms import Fusion
from tracejit.ir import graph as g
from tracejit.ir.reductions import ReduceMode
from tracejit.ir.sizes import THREADS, Size, size_of

_SCATTERS: dict[ReduceMode, type[Sink]] = {
    ReduceMode.Direct: AtomicScatter,
    ReduceMode.Local: AtomicScatter,
    ReduceMode.Expand: PrivateScatter,
    ReduceMode.NoConflicts: PlainScatter,
}


def make_sink(context: Context, position: int) -> Sink:
    term = context.values.terms[position]
    if term.op is g.SCATTER:
        return _SCATTERS[term.attribute.mode](context, position)
    if term.op in g.EFFECTS:
        return Fetch(context, position)
    if term.op is g.REDUCE and term.attribute.short:
        return ShortReduce(context, position)
    kinds = {g.REDUCE: Reduce, g.SCAN: Scan, g.COMPRESS: Compress}
    return kinds.get(term.op, Store)(context, position)


def worker_limit(fusion: Fusion) -> Size:
    """Every thread, unless their private copies would take too much memory."""
    copied = [
        size_of(position) * fusion.terms[position].dtype.size
        for position in fusion.outputs
        if fusion.terms[position].op is g.SCATTER
        and fusion.terms[position].attribute.mode is ReduceMode.Expand
    ]
    if not copied:
        return THREADS
    copies = Size("div", (PRIVATE_BYTES, sum(copied[1:], copied[0]).at_least(1)))
    return THREADS.at_most(copies + 1)
