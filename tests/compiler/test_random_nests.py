"""Random programs of broadcasts, views, reductions and products give NumPy's results."""

import random
from math import prod

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.seeds import seeds
from tracejit.ir.graph import NEST
from tracejit.runtime import caches

EXTENTS = [1, 2, 3, 3, 4, 8, 9, 12, 17, 33, 50, 64, 100, 130, 270]
LARGEST = 300_000


class Program:
    """Each value is a pair: ours and NumPy's. Floats hold small integers, so sums are exact."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtype = self.random.choice([np.float32] * 3 + [np.float64, np.int32, np.uint8])
        shape = [self.random.choice(EXTENTS) for _ in range(self.random.choice([1, 1, 1, 2, 3]))]
        while prod(shape) > 1000:
            shape.pop()
        shape.insert(self.random.choice([0, 0, 0, len(shape)]), self.random.choice([97, 128, 200]))
        self.values = [self.new(shape)]
        steps = [self.normalise] * 3 + [self.reduce, self.product, self.pairs] * 2
        steps += [self.combine, self.costly, self.view, self.view, self.position, self.take]
        for _ in range(self.random.randint(2, 7)):
            x = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            if x[1].ndim and x[1].size:
                self.values.append(self.random.choice(steps)(x))

    def new(self, shape):
        values = self.rng.integers(0, 4, shape).astype(self.dtype)
        if values.ndim > 1 and self.random.random() < 0.2:
            return xp.asarray(values.T.copy()).T, values
        return xp.asarray(values), values

    def both(self, function, *operands):
        return tuple(function(m, *[x[side] for x in operands]) for side, m in enumerate((xp, np)))

    def small(self, x):
        return self.both(lambda m, x: m.remainder(x, 5).astype(self.dtype), x)

    def axes(self, x):
        rank = x[1].ndim
        if rank > 2 and self.random.random() < 0.25:
            return tuple(self.random.sample(range(rank), 2))
        return self.random.choice([-1, -1, self.random.randrange(rank)])

    def reduce(self, x, keepdims=False):
        name, axis = self.random.choice(["sum", "sum", "max", "min", "any"]), self.axes(x)
        x = self.both(lambda m, x: x > 2, x) if name == "any" else x
        return self.small(self.both(lambda m, x: getattr(m, name)(x, axis, keepdims=keepdims), x))

    def normalise(self, x):
        return self.both(lambda m, x, y: m.where(x > y, x - y, y), x, self.reduce(x, True))

    def position(self, x):
        axis = self.random.randrange(x[1].ndim)
        return self.small(self.both(lambda m, x: m.argmin(x, axis), x))

    def product(self, x):
        extent, shape = self.random.choice(EXTENTS), x[1].shape
        if x[1].size * extent > 8 * LARGEST:
            return x
        batch = shape[:-2] if self.random.random() < 0.4 else ()
        if len(shape) > 1 and self.random.random() < 0.3:
            return self.small(self.both(lambda m, w, x: w @ x, self.new((extent, shape[-2])), x))
        factor = self.new((*batch, shape[-1], extent))
        return self.small(self.both(lambda m, x, w: x @ (w + 1), x, factor))

    def pairs(self, x):
        other = self.new((self.random.choice(EXTENTS), *x[1].shape[1:]))
        other = x if self.random.random() < 0.3 else other
        if x[1].size * len(other[1]) > LARGEST or x[1].ndim > 3:
            return x
        return self.reduce(self.both(lambda m, x, y: x[:, None] * y[None], x, other))

    def combine(self, x):
        alike = [y for y in self.values if y[1].shape == x[1].shape]
        shape = [self.random.choice([1, extent]) for extent in x[1].shape]
        return self.both(
            lambda m, x, y: m.maximum(x, y), x, self.random.choice([*alike, self.new(shape)])
        )

    def costly(self, x):
        return self.small(self.both(lambda m, x: m.round(m.exp(x.astype(m.float32))), x))

    def take(self, x):
        indices = self.rng.integers(0, len(x[1]), len(x[1]))
        return self.both(lambda m, x: x[m.asarray(indices)], x)

    def view(self, x):
        axis = self.random.randrange(x[1].ndim)
        part = self.random.choice([slice(1, None), slice(None, None, -1), slice(None, None, 2), 0])
        ways = [
            lambda m, x: x[(slice(None),) * axis + (part,)],
            lambda m, x: m.swapaxes(x, axis, -1),
            lambda m, x: x.reshape(len(x), -1),
            lambda m, x: x.reshape(-1, x.shape[0]),
            lambda m, x: m.roll(x, 2, axis),
        ]
        return self.both(self.random.choice(ways), x)

    def check(self):
        results = self.values[-self.random.choice([1, 1, 2, 3]) :]
        tj.eval([ours for ours, _ in results])
        for ours, wanted in results:
            np.testing.assert_array_equal(np.asarray(ours), wanted)


@pytest.mark.parametrize("seed", seeds(80, 16))
def test_on_this_machine(seed):
    Program(seed).check()


@pytest.mark.only("cpu")
@pytest.mark.parametrize("seed", seeds(16, 0))
def test_with_other_lanes(seed, cpu_level):
    cpu_level("sse2" if seed % 2 else "avx2")
    Program(seed + 10**6).check()


@pytest.mark.only("cpu")
def test_many_programs_have_nests(monkeypatch):
    form_nests, nested = caches.form_nests, set()

    def noted(*arguments):
        graph, numbers = form_nests(*arguments)
        nested.update(seed for term in graph.terms if term.op is NEST)
        return graph, numbers

    monkeypatch.setattr(caches, "form_nests", noted)
    for seed in range(20):
        tj.kernel_source(Program(seed).values[-1][0], form="ir")
    assert len(nested) >= 10
