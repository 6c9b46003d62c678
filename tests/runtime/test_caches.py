import numpy as np
import pytest

import tracejit as tj
from tests.support import devices
from tests.support.processes import run_python
from tests.support.samples import assert_same
from tracejit.auto import Float
from tracejit.runtime.cpu import CPU
from tracejit.runtime.lru import LruCache


def kernels(launches):
    return len({entry["hash"] for entry in launches()})


def test_a_new_size_compiles_nothing(launches):
    for size in (3, 8, 1000, 100_001):
        x = tj.linspace(Float, 0, 1, size)
        assert tj.sum(x[1:] - x[:-1])[0] == pytest.approx(1)
    assert kernels(launches) == 1


def test_a_scalar_is_compiled_in_until_it_changes(launches):
    data = np.float32([1, 2, 3])
    x = Float(data)
    for factor in (2.5, 2.5, 0.0, -0.0, 1.0, np.inf, 2.5):
        assert_same(x * factor - 7.25, data * np.float32(factor) - np.float32(7.25))
    sources = [entry["ir"].getvalue() for entry in launches()]
    assert len(set(sources)) == 2
    changing, steady = ("2.5", "7.25") if devices.name() == "cpu" else ("0f40200000", "0f40E80000")
    assert changing in sources[0] and changing not in sources[-1] and steady in sources[-1]


def test_scalars_that_change_one_by_one_stop_compiling(launches):
    for changed in range(20):
        y = Float(0, 0)
        for position in range(20):
            y = y + (2.0 if position < changed else 1.0)
        assert y[0] == 20 + changed
    assert kernels(launches) <= 6


def test_a_scalar_gives_the_same_bits_as_a_constant_and_as_an_argument(launches):
    x = Float(np.random.default_rng(0).normal(size=999))

    def compute(scale):
        return (tj.sin(Float(scale)) * x + x * x * scale + x / scale + x ** (scale + 0.5)).numpy()

    for scale in (1.0, 3.0, 4.0):
        tj.flush_kernel_cache()
        compiled_in = compute(scale)
        compute(scale + 0.25)
        assert_same(compute(scale), compiled_in)


def test_the_memory_cache_keeps_what_is_in_use():
    cache = LruCache(10)
    cache.add("busy", "kept", 1)
    for number in range(100):
        cache.add(number, number, 1)
        assert cache.get("busy") == "kept"
    assert cache.get(0) is None and cache.get(99) == 99


@pytest.mark.parametrize("size", [0, 1, 100, 5_000_000])
@pytest.mark.only("cpu")
def test_memory_is_aligned_and_reused(size):
    first = CPU.allocate(size)
    address = first.address
    assert address % 64 == 0 and len(first.block[1]) >= size
    assert CPU.allocate(size).address != address
    del first
    assert CPU.allocate(size).address == address


@pytest.mark.only("cpu")
def test_importing_loads_neither_llvm_nor_the_compiler():
    run_python("""
        assert list(tj.ones(Float, 2)) == [1, 1]
        assert not {"llvmlite", "cuda", "tracejit.compiler.lower"} & set(sys.modules)
    """)
