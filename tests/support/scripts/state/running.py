"""Runs a script on arrays, and on each lane by itself, and compares all that it has seen."""

import importlib
import linecache
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal

import tracejit as tj
from tests.support.scripts.drawing import UnfitError
from tests.support.scripts.state import model, things
from tracejit.auto import Array2i, Int, UInt32

LANES = 5
REFUSAL = re.compile("strict=False|(type|structure) must stay the same")
MODULES = "array collections dataclasses functools itertools operator random types"


def in_threads(function, arguments):
    start = threading.Barrier(len(arguments))
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(lambda x: [start.wait(), function(x)][1], arguments))


def _run(code, names, x, lane, total):
    names |= {name: x for name, x in vars(things).items() if not name.startswith("_")}
    names |= {name: importlib.import_module(name) for name in MODULES.split()}
    names |= {"np": np, "__name__": "script"}
    exec(code, names)
    names["program"](x, lane, total, seen := [])
    return [*seen, total]


def _by_lane(text, inputs):
    """A shortened script may be no program at all."""
    try:
        code = compile(text, "<one lane>", "exec")
        lanes = [_run(code, model.names(), model.Int(x), 0, model.Int(0)) for x in inputs]
        return np.array([[int(x) for x in seen] for seen in lanes]).T
    except Exception as error:
        raise UnfitError from error


def _on_arrays(text, seed, inputs):
    name = f"<script {seed}>"
    names = {"tj": tj, "Int": Int, "Index": UInt32, "Vector": Array2i, "in_threads": in_threads}
    linecache.cache[name] = (0, None, text.splitlines(True), name)  # For `@syntax`.
    try:
        arrays = Int(inputs), tj.arange(UInt32, LANES), Int([0] * LANES)
        return _run(compile(text, name, "exec"), names, *arrays)
    finally:
        linecache.cache.pop(name, None)


def check(script, seed):
    """Returns whether it ran to its end, and was not refused."""
    text, inputs = str(script), np.random.default_rng(seed).permutation(16)[:LANES].tolist()
    wanted = _by_lane(text, inputs)
    try:
        seen = _on_arrays(text, seed, inputs)
    except RuntimeError as error:
        if script.may_be_refused and REFUSAL.search(str(error)):
            return False
        raise
    tj.eval(seen)
    assert_array_equal([np.broadcast_to(np.array(x), LANES) for x in seen], wanted)
    return True
