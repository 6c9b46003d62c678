"""Runs a script on tracejit and on NumPy, several times, and compares all that it leaves."""

import re
from copy import deepcopy

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.scripts import drawing, model
from tracejit import functional
from tracejit.auto import ad
from tracejit.runtime.recorder import FreezeError, TracingError

SUFFIXES = {"float32": "f", "float64": "f64", "int64": "i64"}
STEP = 1e-6


def traced_names(dtype):
    tensor, vector = (getattr(ad, name + SUFFIXES[dtype]) for name in ("TensorX", "Array3"))
    return {
        "xp": xp,
        "tj": tj,
        "Real": tj.value_t(vector),
        "Index": ad.UInt32,
        "Mask": ad.Bool,
        "Tensor": tensor,
        "Vector": vector,
        "as_numpy": lambda x: xp.asarray(x if tj.depth_v(x) == 1 else tensor(x), copy=True),
        "borrow": np.asarray,
        "at": lambda method, x, key, values: getattr(x.at[key], method)(values),
    }


def _named(lines):
    return sorted(set(re.findall(r"\b[a-bd-z]\d+\b", "\n".join(lines))))


def source(script):
    """Defines `program(data, fixed, seen)`, which returns most arrays that the script names.

    The others die before they are evaluated, so that they can be updated in place.
    """
    lines, part, text = script.lines, script.frozen, []
    if part and script.is_exact:
        inside, known = lines[part.start : part.stop], _named(drawing.INPUTS + lines[: part.start])
        given = ", ".join(["c0, c1", *[name for name in _named(inside) if name in known]])
        results = f"[{', '.join(_named(inside))}]"
        text += ["@tj.freeze", f"def frozen({given}):"]
        text += [f"    {line}" for line in (*inside, f"return {results}")]
        lines = [*lines[: part.start], f"{results} = frozen({given})", *lines[part.stop :]]
    unused = [name for name in _named(drawing.INPUTS) if name not in _named(script.lines)]
    kept = [name for name in _named(script.lines) if script.is_exact or name[0] in "xzftv"]
    kept = [name for name in kept if (int(name[1:]) + script.sizes[0]) % 4] or kept
    body = [*drawing.INPUTS, f"del {', '.join(unused)}", *lines, f"return [{', '.join(kept)}]"]
    return "\n".join([*text, "def program(data, fixed, seen):", *[f"    {x}" for x in body]])


def programs(script):
    found = []
    for names in (traced_names(script.dtype), model.names(script.dtype)):
        exec(source(script), drawing.namespace(names))
        found.append(names["program"])
    return found


def _calls(script, seed, count):
    """Inputs, at first with the sizes that the script was drawn for. Scalars seldom change."""
    rng, (n, k) = np.random.default_rng(seed), script.sizes
    scalars = drawing.inputs(np.random.default_rng(seed), script.dtype, script.is_exact, n, k)[1]
    for number in range(count):
        growth = int(rng.choice([1, 3, 16])) if number and number == count - 1 else 0
        again = rng if number else np.random.default_rng(seed)
        data, fixed = drawing.inputs(again, script.dtype, script.is_exact, n + growth, k + growth)
        yield data, fixed if number == 1 and seed % 4 == 0 else fixed[:-2] + scalars[-2:]


def _suits(script, data, fixed):
    """Not if NumPy refuses these sizes, or the values grow too large to be exact."""
    names = drawing.namespace(model.names(script.dtype))
    names["data"], names["fixed"] = deepcopy((data, fixed))
    try:
        exec("\n".join(drawing.INPUTS), names)
        for line in script.lines:
            exec(line, names)
            if not all(drawing.is_tame(names[name]) for name in _named([line])):
                return False
    except (ValueError, IndexError, TypeError):
        return False
    return True


def check_values(script, seed):
    traced, eager = programs(script)
    rng = np.random.default_rng(seed)
    for data, fixed in _calls(script, seed, 7 if script.frozen else 2):
        with np.errstate(all="ignore"):
            if not _suits(script, data, fixed):
                continue
            wanted = eager(*deepcopy((data, fixed)), due := []) + due
        results = traced(data, fixed, seen := []) + seen
        tj.eval(results[:: 1 + (seed % 5 == 0)])
        for place in rng.permutation(len(wanted)):
            got, want = np.array(results[place]), np.array(wanted[place])
            assert_array_equal(got, want, f"in result {place}", strict=True)


def _real_parts(m, results, as_numpy):
    arrays = [x if isinstance(x, m.ndarray) else as_numpy(x) for x in results]
    return [part for x in arrays for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def _dot(first, second):
    return sum(np.sum(np.array(a) * b) for a, b in zip(first, second, strict=True))


def _unless_it_needs_values(transform):
    def transformed(function):
        def call(*data):
            try:
                return transform(function)(*data)
            except (TracingError, FreezeError):
                return function(*data)

        return call

    return transformed


@_unless_it_needs_values
def _mapped(function):
    """The second example of three."""
    mapped = functional.vmap(function)
    return lambda *data: [y[1] for y in mapped(*[xp.stack([x * 0.5, x, x]) for x in data])]


def _scanned(function):
    def scanned(*data):
        ys = functional.scan(lambda carry, _: (carry, function(*carry)), data, length=2)[1]
        return [y[1] for y in ys]

    return scanned


# None of these changes what a function gives.
TRANSFORMATIONS = [
    lambda function: function,
    _mapped,
    _scanned,
    functional.checkpoint,
    _unless_it_needs_values(tj.freeze),
    lambda function: _mapped(functional.checkpoint(function)),
]


def check_derivatives(script, seed):
    """Forward or in reverse, in a random direction, against central differences."""
    traced, eager = programs(script)
    rng, as_numpy = np.random.default_rng(seed), traced_names(script.dtype)["as_numpy"]

    def derivative(data, fixed, steps, weights):
        def function(*data):
            given = tj.copy((data, fixed))  # The script may change them, and may run again.
            return _real_parts(xp, traced(*given, []), as_numpy)

        function = TRANSFORMATIONS[seed // 3 % len(TRANSFORMATIONS)](function)
        if seed % 3 == 0:
            return functional.jvp(function, data, steps)
        results, pull_back = functional.vjp(function, *data)
        return results, pull_back(weights)

    if script.frozen:
        derivative = tj.freeze(derivative)
    for data, fixed in _calls(script, seed, 3 if script.frozen else 1):
        steps = [rng.uniform(-1, 1, x.shape) for x in data]
        with np.errstate(all="ignore"):
            if not _suits(script, data, fixed):
                continue
            moved = [
                [x + by * s for x, s in zip(data, steps, strict=True)] for by in (-STEP, 0, STEP)
            ]
            near = [_real_parts(np, eager(x, deepcopy(fixed), []), np.array) for x in moved]
        weights = [rng.uniform(-1, 1, y.shape) for y in near[1]]
        behind, here, ahead = (_dot(values, weights) for values in near)
        arguments = [[_on_device(x) for x in xs] for xs in (data, fixed, steps, weights)]
        for _ in range(3 if seed % 5 == 0 else 1):  # The third pass comes from the cache.
            results, rates = derivative(*arguments)
        tj.eval(results, rates)
        for got, want in zip(results, near[1], strict=True):
            assert_allclose(np.array(got), np.array(want), 1e-9, 1e-9, strict=True)
        rate = (ahead - behind) / (2 * STEP)
        if abs((ahead - here) / STEP - rate) < 1e-4 * (1 + abs(rate)):  # Not at a kink.
            assert_allclose(_dot(rates, steps if seed % 3 else weights), rate, 1e-4, 1e-4)


def _on_device(x):
    return xp.asarray(x) if isinstance(x, np.ndarray) else x


def shortest(script, seed, check):
    """Of a script that fails, the fewest lines that still fail in that way."""

    def outcome(script):
        try:
            check(script, seed)
        except Exception as error:
            return type(error)

    failure = outcome(script)
    for number in reversed(range(len(script.lines) if failure else 0)):  # Threads may pass now.
        shorter = script.without(number)
        if shorter.lines and outcome(shorter) is failure:
            script = shorter
    return script
