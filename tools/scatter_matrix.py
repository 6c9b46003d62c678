"""Prints the tables of atomics in docs/scatter-reduce.md, from those that the compiler uses."""

from itertools import groupby

from tracejit.codegen_llvm.machines import LEVELS
from tracejit.codegen_ptx.machines import TARGETS
from tracejit.compiler.gpu.atomics import method
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.reductions import COMBINE


def on_cpu(op, dtype):
    return "atomic" if (op, dtype) in LEVELS["sse2"].target.atomics else "loop"


def on_gpu(op, dtype):
    return method(TARGETS["sm_75"], op, dtype).value


def table(title, way):
    def cells(dtype):
        return [way(op, dtype.stored) if dtype in op.accepts else "" for op in COMBINE.values()]

    rows = [[title, *(op.name for op in COMBINE)], ["---"] * (len(COMBINE) + 1)]
    for shared, dtypes in groupby(DTYPES, key=cells):
        rows.append([", ".join(dtype.name for dtype in dtypes), *shared])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def matrix():
    return f"{table('On the CPU', on_cpu)}\n\n{table('On the GPU', on_gpu)}"


if __name__ == "__main__":
    print(matrix())
