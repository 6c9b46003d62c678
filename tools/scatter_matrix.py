"""Prints the table of atomics in docs/scatter-reduce.md, from the tables that the compiler uses."""

from itertools import groupby

from tracejit.codegen_llvm.machines import LEVELS
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.reductions import COMBINE


def cells(dtype):
    native = LEVELS["sse2"].target.atomics
    return [
        "" if dtype not in op.accepts else "atomic" if (op, dtype.stored) in native else "loop"
        for op in COMBINE.values()
    ]


def matrix():
    rows = [["Type", *(op.name for op in COMBINE)], ["---"] * (len(COMBINE) + 1)]
    for shared, dtypes in groupby(DTYPES, key=cells):
        rows.append([", ".join(dtype.name for dtype in dtypes), *shared])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(matrix())
