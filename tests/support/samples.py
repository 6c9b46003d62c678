"""Array classes by NumPy type, and values that tend to find faults."""

import numpy as np

import tracejit as tj
from tracejit import auto

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
REALS = INTEGERS + FLOATS
EVERY = ["bool", *REALS]


def array_type(dtype):
    return getattr(auto, np.dtype(dtype).name.capitalize().replace("Uint", "UInt"))


def array(values):
    return array_type(values.dtype)(values)


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            0.5,
            1,
            1.5,
            2.5,
            3,
            0.1,
            127.9,
            256,
            2.0**info.nmant - 0.5,
            2.0**info.nmant + 1,
        ]
        sizes += [2.0**31, 2.0**32, 2.0**63, 2.0**64, info.max, info.tiny, info.smallest_subnormal]
        with np.errstate(over="ignore"):
            return np.array([*sizes, np.inf, *np.negative(sizes), -np.inf, np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 2, info.max - 1, info.max]
    if info.min:
        numbers += [-1, -2, -7, -100, info.min + 1, info.min]
    return np.array(numbers, dtype)


def random_values(rng, dtype, size):
    """Ordinary values, with some edge cases among them."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(size) < 0.6
    if dtype.kind == "f":
        values = (rng.normal(size=size) * 8).astype(dtype)
    else:
        values = rng.integers(0, 256, size * dtype.itemsize, np.uint8).view(dtype)
    return np.where(rng.random(size) < 0.1, rng.choice(edge_values(dtype), size), values)


def assert_same(got, want, message=""):
    """Equal in type, size and bits, except that all NaNs are alike."""
    got, want = np.asarray(got), np.asarray(want)
    np.testing.assert_array_equal(got, want, err_msg=message, strict=True)
    if want.dtype.kind == "f":
        signs = [np.signbit(x[~np.isnan(x)]) for x in (got, want)]
        np.testing.assert_array_equal(*signs, err_msg=f"signs of zeros {message}")


def everything(dtype):
    """Pending arrays that need most kinds of instruction."""
    x = array(random_values(np.random.default_rng(0), dtype, 100))
    index, mask = auto.UInt32(np.arange(100) // 2), auto.Bool(np.arange(100) % 3 == 0)
    op = tj.ReduceOp.Xor if dtype == "bool" else tj.ReduceOp.Mul
    results = [array_type(name)(x) for name in EVERY]
    results += [tj.gather(type(x), x, index, mask), tj.reduce(op, x), tj.prefix_reduce(op, x)]
    for mode in (tj.ReduceMode.Local, tj.ReduceMode.Expand, tj.ReduceMode.NoConflicts):
        results.append(tj.copy(x))
        tj.scatter_reduce(op, results[-1], x, index, mask, mode)
    if dtype.startswith("float"):
        results += [tj.sin(x), tj.exp(x), tj.round(x), tj.floor(x), tj.minimum(x, 1), x * x + x]
    elif dtype != "bool":
        results += [x // x, x % 7, tj.mul_hi(x, x), tj.lzcnt(x), tj.brev(x), x >> x]
    return results


def negated_extremes(m, a, b):
    """Expressions that some versions of NVIDIA's assembler get wrong. `m` is tracejit or NumPy."""
    select = np.where if m is np else tj.select
    larger = select(-a > b, -a, b)
    return [
        m.max(-a),
        m.min(0 - a),
        m.maximum(m.maximum(a, -a), b),
        m.minimum(m.minimum(-a, -b), a),
        select(~(larger < -b), larger, -b),
    ]
