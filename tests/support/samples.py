"""Array classes by NumPy type, and values that tend to find faults."""

import numpy as np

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
