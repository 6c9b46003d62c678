"""The workloads of `compare.py`, each written for every library as a skilled user of it would.

A workload gives its inputs, its exact answer, and a version for each library that has one. The
"lanes" version serves tracejit and Dr.Jit alike: it takes the module, then the arrays.
"""

from types import SimpleNamespace as Workload

import numpy as np

try:
    from numba import prange
except ImportError:
    prange = range

N = 2**24
rng = np.random.default_rng(1)


def floats(size):
    return rng.random(size, dtype=np.float32)


def formula(function, *inputs, **others):
    """A workload that every library spells alike, given its module."""
    want = function(np, *(x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs))
    versions = dict.fromkeys(("lanes", "numpy", "jax"), function)
    return Workload(inputs=inputs, want=want, **{**versions, **others})


def stream():
    def loop(x, y, out):
        for i in prange(len(x)):
            out[i] = np.float32(2.5) * x[i] + y[i]
        return out

    spare = (np.empty(N, np.float32),)
    return formula(lambda m, x, y: 2.5 * x + y, floats(N), floats(N), numba=loop, spare=spare)


def transcendental():
    return formula(
        lambda m, x: m.exp(-x) * m.sin(3 * x) + m.log(x) * m.sqrt(x),
        floats(N // 4) + 0.5,
        numba=lambda x: np.exp(-x) * np.sin(np.float32(3) * x) + np.log(x) * np.sqrt(x),
    )


def map_reduce():
    def loop(x, y):
        total = 0.0
        for i in prange(len(x)):
            total += (x[i] - y[i]) ** 2
        return total

    return formula(lambda m, x, y: m.sum(m.square(x - y)), floats(N), floats(N), numba=loop)


def cumsum():
    def loop(x, out):
        total = np.int32(0)
        for i in range(len(x)):
            total += x[i]
            out[i] = total
        return out

    def narrow(m, x):
        return m.cumsum(x, dtype=m.int32)

    x = rng.integers(0, 100, 10**7, np.int32)
    return formula(narrow, x, lanes=lambda m, x: m.cumsum(x), numba=loop, spare=(x.copy(),))


def compress():
    return formula(
        lambda m, x: m.flatnonzero(x > 0.5),
        floats(N),
        lanes=lambda m, x: m.compress(x > 0.5),
        jax=None,  # A compiled function cannot have a result of unknown size.
    )


def blocks(size, scan):
    def by_rows(m, x):
        return x.reshape(-1, size).cumsum(1).ravel() if scan else x.reshape(-1, size).sum(1)

    def lanes(m, x):
        return m.block_prefix_sum(x, size, exclusive=False) if scan else m.block_sum(x, size)

    return formula(by_rows, floats(N // 2), lanes=lanes)


def scatter(op, bins, index=None):
    ufunc, method, start = {
        "Add": (np.add, "add", 0),
        "Max": (np.maximum, "max", 0),
        "Mul": (np.multiply, "multiply", 1),
    }[op]
    index = rng.integers(0, bins, N // 2, np.uint32) if index is None else index
    values = 1 + (floats(N // 2) - 0.5) / 64

    def numpy(m, index, values):
        target = np.full(bins, start, values.dtype)
        ufunc.at(target, index, values)
        return target

    def lanes(m, index, values):
        target = m.full(type(values), start, bins)
        m.scatter_reduce(getattr(m.ReduceOp, op), target, values, index)
        return target

    def jax(m, index, values):
        return getattr(m.full(bins, start, values.dtype).at[index], method)(values)

    def loop(index, values, copies):
        for thread in prange(len(copies)):
            own, share = copies[thread], -(-len(index) // len(copies))
            own[:] = start
            for i in range(thread * share, min((thread + 1) * share, len(index))):
                own[index[i]] = ufunc(own[index[i]], values[i])
        for j in prange(bins):
            for other in range(1, len(copies)):
                copies[0, j] = ufunc(copies[0, j], copies[other, j])
        return copies[0]

    workload = formula(numpy, index, values, lanes=lanes, jax=jax, numba=loop)
    workload.spare_per_thread = np.empty(bins, np.float32)
    workload.refused_by = ("drjit",) if op == "Mul" else ()
    return workload


def small_eval():
    return formula(lambda m, x: (x * 2 + 1) * x - 3, floats(1024), jax=None)


def retrace_10k_ops():
    def chain(m, x):
        y = x
        for _ in range(5000):
            y = y * x + x
        return y

    return formula(chain, floats(16) * 0.9, jax=None)


WORKLOADS = {
    "stream": stream,
    "transcendental": transcendental,
    "map_reduce": map_reduce,
    "cumsum": cumsum,
    "compress": compress,
    "block_sum_16": lambda: blocks(16, scan=False),
    "block_scan_1k": lambda: blocks(1024, scan=True),
    "scatter_add_256": lambda: scatter("Add", 256),
    "scatter_add_4M": lambda: scatter("Add", 2**22),
    "scatter_add_runs": lambda: scatter("Add", N // 64, np.arange(N // 2, dtype=np.uint32) // 32),
    "scatter_max_1k": lambda: scatter("Max", 1024),
    "scatter_mul_1k": lambda: scatter("Mul", 1024),
    "small_eval": small_eval,
    "retrace_10k_ops": retrace_10k_ops,
}
