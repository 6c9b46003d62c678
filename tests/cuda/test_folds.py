"""Reductions and scans across many blocks."""

import numpy as np
import pytest

import tracejit as tj
from tests.support import devices
from tests.support.programs import block_reduce, block_scan
from tests.support.samples import array, assert_same
from tracejit.cuda import Bool, Float64


@pytest.fixture
def crowded(gpu_level, monkeypatch):
    """Tiny blocks, and more of them at once than one look-back can see."""
    gpu_level("sm_75", warps=1)
    if devices.name() == "simulator":
        monkeypatch.setattr(devices.stand_in(), "resident", 80)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32", "float64"])
def test_look_back_over_many_unfinished_blocks(crowded, dtype):
    x = np.random.default_rng(0).integers(0, 9, 70_001).astype(dtype)
    for _ in range(3):
        assert_same(tj.cumsum(array(x)), np.cumsum(x, dtype=dtype))
    for block, reverse in [(700, False), (30_000, False), (30_000, True)]:
        got = tj.block_prefix_sum(array(x), block, False, reverse)
        assert_same(got, block_scan("Add", x, block, False, reverse))


def test_compaction_over_many_unfinished_blocks(crowded):
    mask = np.random.default_rng(1).random(70_001) < 0.6
    assert_same(tj.compress(Bool(mask)), np.flatnonzero(mask).astype(np.uint32))


@pytest.mark.parametrize("block", [4, 12, 32, 33, 512, 4096, 4097, 20_000])
def test_rows_of_every_length(machine, block):
    x = np.random.default_rng(2).integers(-9, 9, 41_000).astype(np.float32)
    assert_same(tj.block_sum(array(x), block) + 0, block_reduce("Add", x, block) + 0)


def test_a_sum_has_the_same_bits_on_every_run():
    x = Float64(np.random.default_rng(3).normal(size=100_001))
    assert len({tj.sum(x)[0] for _ in range(5)}) == 1


def test_many_scans_and_sums_share_a_kernel(launches):
    x = np.arange(3000, dtype=np.int64)
    source = array(x)
    results = [(tj.cumsum(source * n), tj.sum(source * n)) for n in range(2, 14)]
    tj.eval(results)
    for n, (scan, total) in enumerate(results, 2):
        assert_same(scan, np.cumsum(x * n))
        assert total[0] == x.sum() * n
    assert len(launches()) == 1
