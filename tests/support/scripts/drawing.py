"""Draws a script by trying statements on NumPy, and keeping those that it can run."""

import random
import re
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from tests.support.scripts import grammar, model

EXTENTS = [0, *[1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 70] * 2]
LARGEST = 4000  # Of a value. The product of two is still exact in float32.
LARGE_SIZES = [(190, 201), (257, 130), (1100, 33), (3, 2100)]  # These get other strategies.
MOST_ELEMENTS = 120_000
PLACEHOLDER = re.compile(r"\{(\w+)('*)\}")
INPUTS = """
x0, x1, x2, x3 = map(xp.asarray, data[:4])
f0, f1, f2 = map(Real, data[4:7])
t0, v0 = Tensor(data[7]), Vector(*map(Real, data[8:11]))
z0 = xp.asarray(data[11]) + 1j * x0
i0, i1, i2, m0, m1 = map(xp.asarray, fixed[:5])
u0, u1, p0, b0, c0, c1 = *map(Index, fixed[5:8]), Mask(fixed[8]), *fixed[9:]
del data
""".strip().splitlines()

# State that a loop leaves alone may stay narrow, so this widens it.
PRELUDE = """
def repeat(count, a, body, mode):
    state = tj.while_loop((Index(0), a), lambda turn, a: turn < count, body, mode=mode)
    return state[1] + Real(count & 0)
"""


def namespace(names):
    names.update(np=np, seen=[])
    exec(PRELUDE, names)
    return names


def inputs(rng, dtype, is_exact, n, k):
    """The values that may be differentiated by, and the rest."""
    shapes = [(n, k), (n,), (k,), (k, n), (n,), (n,), (k,), (n, k), (n,), (n,), (n,), (n, k)]
    data = [rng.integers(-3, 4, x) if is_exact else rng.uniform(-1, 1, x) for x in shapes]
    fixed = [rng.integers(0, 100, shape) for shape in ((n,), (k,), (n, k))]
    fixed += [rng.random(shape) < 0.5 for shape in ((n, k), (n,))]
    fixed += [rng.integers(0, 100, size, np.uint32) for size in (n, k)]
    fixed += [rng.permutation(n).astype(np.uint32), rng.random(n) < 0.6]
    scalars = rng.integers(-2, 4, 2).tolist() if is_exact else rng.uniform(-1, 1, 2).tolist()
    return [x.astype(dtype) for x in data], fixed + scalars


def variables(names):
    return {name: x for name, x in names.items() if re.fullmatch(r"[a-z]\d+", name)}


def is_tame(x):
    x = np.asarray(x)
    return x.size <= MOST_ELEMENTS and x.ndim < 5 and np.all(np.abs(x) <= LARGEST)


@dataclass
class Script:
    lines: list
    dtype: str
    sizes: tuple  # Those with which it is known to run.
    is_exact: bool
    frozen: range  # Which of the lines are in a frozen function.

    def without(self, number):
        ends = [end - (number < end) for end in (self.frozen.start, self.frozen.stop)]
        lines = self.lines[:number] + self.lines[number + 1 :]
        return replace(self, lines=lines, frozen=range(*ends))


class UnfitError(Exception):
    pass


class Writer:
    def __init__(self, seed, is_exact, freezes):
        self.random = pick = random.Random(seed)
        dtype = pick.choice(["float32", "float64", "int64"]) if is_exact else "float64"
        n, k = pick.choices(EXTENTS if is_exact else EXTENTS[1:9], k=2)
        sizes = (n, n if pick.random() < 0.3 else k)
        sizes = pick.choice(LARGE_SIZES) if is_exact and pick.random() < 0.03 else sizes
        self.script = Script([], dtype, sizes, is_exact, range(0))
        self.length = pick.choice([3, 4, 5, 6, 8, 10, 16])
        if freezes:
            ends = sorted(pick.sample(range(self.length + 1), 2)) if is_exact else (0, self.length)
            self.script.frozen = range(*ends)
        self.values = inputs(np.random.default_rng(seed), dtype, is_exact, *self.script.sizes)
        self.recent, self.count = [], 10
        self.rerun()

    def rerun(self):
        self.names = namespace(model.names(self.script.dtype))
        self.names["data"], self.names["fixed"] = deepcopy(self.values)
        exec("\n".join(INPUTS + self.script.lines), self.names)

    def expanded(self, choices, chosen, depth=0):
        """A rule picks its own variables, except `fancy`, which is a key for its line's `x`."""
        line = self.random.choice(choices)
        text, script = line.lstrip("!=~.") if line[:3] != "..." else line, self.script
        marks = line[: len(line) - len(text)]
        unfit = "!" * (len(script.lines) in script.frozen) + "=~"[script.is_exact]
        if depth > 6 or set(marks) & set(unfit + "." * (script.dtype == "int64")):
            raise UnfitError

        def filled(match):
            if match[0] not in chosen:
                name = match[1]
                if name in grammar.RULES:
                    inherited = {"{x}": chosen["{x}"]} if name == "fancy" else {}
                    chosen[match[0]] = self.expanded(grammar.RULES[name], inherited, depth + 1)
                else:
                    chosen[match[0]] = self.variable(name)
            return chosen[match[0]]

        return PLACEHOLDER.sub(filled, text)

    def variable(self, kind):
        if kind.isupper():
            self.count += 1
            return f"{kind.lower()}{self.count}"
        pool = self.recent[-6:] if self.random.random() < 0.7 else ()
        fitting = [name for name in pool if name[0] == kind and name in self.names]
        return self.random.choice(fitting or [x for x in variables(self.names) if x[0] == kind])

    def attempt(self, statements):
        try:
            line = self.expanded(statements, {})
            exec(line, self.names)
        except UnfitError:
            return
        except (ValueError, IndexError, MemoryError, TypeError):
            return self.rerun() if ";" in line else None
        used = re.findall(r"\b[a-z]\d+\b", line)
        arrays = [self.names[name] for name in used if name[0] != "c"]
        if not all(is_tame(x) and not np.isscalar(x) for x in arrays):
            return self.rerun()
        self.script.lines.append(line)
        self.recent += used[::-1]

    def draw(self):
        tables = [grammar.NUMPY, grammar.TYPED, grammar.CONTROL, grammar.EVALUATION]
        weights = self.random.choice([(9, 1, 0.1, 1), (5, 5, 0.5, 1), (1, 7, 2, 1)])
        with np.errstate(all="ignore"):
            while len(self.script.lines) < self.length:
                self.attempt(*self.random.choices(tables, weights))
        return self.script


def draw(seed, is_exact=True, freezes=False):
    """An exact script has small whole numbers, so no result depends on the order of its sums."""
    return Writer(seed, is_exact, freezes).draw()
