"""How many atomics a warp issues, and the corners of the hardware's own."""

import numpy as np
import pytest

import tracejit as tj
from tests.compiler.test_scatter import MODES, check_matrix
from tests.support import devices
from tests.support.samples import EVERY, array, array_type, assert_same
from tracejit.cuda import Bool, Float, Float16, Float64, UInt32


def atomics_in(action, space="global"):
    tj.sync_thread()
    executed = devices.stand_in().executed
    executed.clear()
    action()
    tj.sync_thread()
    atomic = (name for name in executed if name.startswith(("red.", "atom.")) and space in name)
    return sum(executed[name] for name in atomic)


@pytest.mark.only("simulator")
@pytest.mark.parametrize(
    "op, dtype", [("Add", "float32"), ("Add", "uint64"), ("Max", "int32"), ("Mul", "float64")]
)
def test_a_warp_issues_one_atomic_for_each_address(machine, op, dtype):
    rng, ufunc = np.random.default_rng(0), {"Add": np.add, "Max": np.maximum, "Mul": np.multiply}
    for addresses, lanes in [(1, 32), (2, 32), (5, 32), (31, 32), (32, 32), (1, 7), (3, 7)]:
        index = rng.permutation(1000)[rng.permutation(lanes) % addresses]
        want, values = np.ones(1000, dtype), rng.integers(2, 4, lanes).astype(dtype)
        target = array(want)
        tj.scatter_reduce(tj.ReduceOp[op], target, array(values), UInt32(index))
        assert atomics_in(tj.eval) == addresses
        ufunc[op].at(want, index, values)
        assert_same(target, want)


@pytest.mark.only("simulator")
def test_atomics_of_the_other_ways():
    index, active = tj.arange(UInt32, 64) & 1, Bool(np.arange(64) < 40)
    direct, counters = tj.zeros(Float, 2), tj.zeros(UInt32, 2)
    tj.scatter_add(direct, 1, index, active, tj.ReduceMode.Direct)
    assert atomics_in(tj.eval) == 40
    tj.scatter_inc(counters, index, active)
    assert atomics_in(tj.eval) == 4
    tj.scatter_reduce(tj.ReduceOp.Max, counters, 7, index)
    assert atomics_in(tj.eval) == 0 and list(counters) == [20, 20]


@pytest.mark.only("simulator")
def test_bins_reach_global_memory_once_for_each_block(machine):
    target, blocks = tj.zeros(Float, 64), Float._family.device.parallelism()
    tj.scatter_add(target, 1, tj.arange(UInt32, 2**16) % 64)
    rows = 4 if Float._family.device.target().adds_rows else 1
    assert atomics_in(tj.eval) == blocks * 64 // rows
    assert list(target) == [1024] * 64


@pytest.mark.parametrize("mode", MODES[1:], ids=lambda mode: mode.name)
@pytest.mark.parametrize("dtype", EVERY)
def test_the_matrix_on_each_architecture(machine, dtype, mode):
    """Few bins, a divergent mask and a partial warp; then whole warps on one address."""
    check_matrix(dtype, mode, 1013, 7)
    check_matrix(dtype, mode, 1013, 7, index=np.arange(1013) // 150)


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_subnormals_are_not_flushed(machine, mode):
    tiny, normal = np.float32(2**-149), np.float32(2**-126)
    start = np.float32([tiny, 0, normal, tiny, tiny, -0.0, tiny, 1] * 4)
    values = np.float32([tiny, tiny, tiny - normal, 0, -0.0, 0, 2**-125, 1] * 4)
    target = Float(start)
    tj.scatter_add(target, Float(values), tj.arange(UInt32, 32), mode=mode)
    assert_same(target, start + values)


def test_a_half_leaves_its_neighbour_alone():
    start = np.float16([-0.0, 1, 2, 6e-8, 3])
    target = Float16(start)
    tj.scatter_add(target, 1, UInt32(1, 2, 4))
    assert_same(target, np.float16([-0.0, 2, 3, 6e-8, 4]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64"])
def test_increments_of_any_width(dtype):
    counters, index = tj.zeros(array_type(dtype), 3), np.arange(300) % 3
    slots = tj.scatter_inc(counters, UInt32(index)).numpy()
    assert list(counters) == [100] * 3
    assert all(sorted(slots[index == counter]) == list(range(100)) for counter in range(3))


def test_targets_that_outgrow_shared_memory_together(launches):
    index, targets = np.arange(9000) % 4096, [tj.zeros(Float64, 4096) for _ in range(3)]
    for weight, target in enumerate(targets, 1):
        tj.scatter_add(target, weight, UInt32(index), mode=tj.ReduceMode.Expand)
    for weight, target in enumerate(targets, 1):
        assert_same(target, np.bincount(index) * float(weight))
    assert len(launches()) == 1
