"""Set RANDOM_PROGRAMS to run more than the quick slice."""

import os

import pytest

import tracejit as tj
from tests.support.programs import Eager, Program, Traced
from tests.support.samples import assert_same
from tracejit.runtime.cpu import jit
from tracejit.runtime.settings import process

COUNT = int(os.environ.get("RANDOM_PROGRAMS", 40))


def compare(got, want):
    for number, pair in enumerate(zip(got, want, strict=True)):
        assert_same(*pair, f"in result {number}")


@pytest.mark.parametrize("seed", range(COUNT))
def test_same_as_numpy_run_eagerly(machine, seed):
    tj.set_flag(tj.JitFlag.FastMath, False)
    process.in_place = seed % 4 != 0
    compare(Program(Traced(), seed).run(), Program(Eager(), seed).run())


@pytest.mark.parametrize("seed", range(10**6, 10**6 + COUNT))
@pytest.mark.only("cpu")
def test_compiled_equals_interpreted(seed, cpu_level, interpreted):
    levels = jit.host_levels()
    name = levels[seed % len(levels)].target.name
    cpu_level(name, task_size=64)
    compiled = Program(Traced(), seed, inexact=True).run()
    interpreted(name)
    compare(compiled, Program(Traced(), seed, inexact=True).run())
