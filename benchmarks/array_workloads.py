"""The workloads of `compare.py --arrays`: one function, which each library runs on its own arrays.

It takes the library's namespace, then the arrays. JAX and PyTorch compile it.
"""

import numpy as np
from row_programs import PROGRAMS, softmax
from workloads import floats, formula, rng


def of_arrays(function, *inputs, **others):
    return formula(function, *inputs, arrays=function, lanes=None, **others)


def shaped(function, *shapes, **others):
    return lambda: of_arrays(function, *map(floats, shapes), **others)


def mixed_dot(size):
    a, b = floats(size), (floats(size) + 1j * floats(size)).astype(np.complex64)
    return of_arrays(lambda m, a, b: a @ b, a, b, torch=None)


def moving(function, dtype):
    """Of an image, and as many random places in it."""
    x, places = rng.integers(0, 256, IMAGE).astype(dtype), rng.integers(0, 2**22, 2**22, np.int32)
    return of_arrays(function, x, places, torch=None)


def roll(m, x, _):
    return m.roll(x, 5, axis=1)


def take(m, x, places):
    return m.take(x, places)


def stencil(m, u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + 4 * u[1:-1, 1:-1]


FIELD, IMAGE = (50, 5, 5, 2, 5400), (2048, 2048)
ARRAY_WORKLOADS = {
    "pointwise_5d": shaped(lambda m, x, y: x * y + x, FIELD, FIELD),
    "broadcast_rgb": shaped(lambda m, x, w, c: x * w + c, (*IMAGE, 3), (*IMAGE, 1), 3),
    "stencil": shaped(stencil, (4096, 4096)),
    # A compiled function cannot have a result of unknown size.
    "mask_extract": shaped(lambda m, x: x[x > 0.5], (4096, 4096), jax=None, torch=None),
    "mixed_dot_1M": lambda: mixed_dot(10**6),
    "mixed_dot_10k": lambda: mixed_dot(10**4),
    "roll_float32": lambda: moving(roll, np.float32),
    "roll_uint8": lambda: moving(roll, np.uint8),
    "take_float32": lambda: moving(take, np.float32),
    "take_uint8": lambda: moving(take, np.uint8),
}
for shape in [(4096, 4096), (100_003, 100), (250_001, 17), (4_000_003, 3), (3, 4_000_003)]:
    name = "x".join(map(str, shape))
    ARRAY_WORKLOADS |= {
        f"row_sums_{name}": shaped(lambda m, x: m.sum(x, axis=1), shape),
        f"column_sums_{name}": shaped(lambda m, x: m.sum(x, axis=0), shape),
        f"softmax_{name}": shaped(softmax, shape),
        f"transposed_{name}": shaped(lambda m, x, y: x.T + y, shape, shape[::-1]),
    }
ARRAY_WORKLOADS |= {name: shaped(*program) for name, program in PROGRAMS.items()}
