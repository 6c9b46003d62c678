"""Gathers and scatters of vectors from and to flat arrays."""

import re

import numpy as np
import pytest

import tracejit as tj
from tests.support.samples import array, assert_same
from tracejit import auto

SUFFIXES = {"bool": "b", "uint8": "u8", "float16": "f16", "float32": "f", "float64": "f64"}
CASES = [("float32", n) for n in (2, 3, 4, 5, 8)]
CASES += [("float64", 3), ("float64", 4), ("float16", 4), ("uint8", 3), ("bool", 2)]
ROWS, LANES = 23, 77


def vector(dtype, columns=None):
    cls = getattr(auto, "ArrayX" + SUFFIXES[dtype])
    return cls if columns is None else cls([array(column) for column in columns.T])


def draw(dtype, length):
    rng = np.random.default_rng(length)
    table, values = (rng.integers(0, 3, (n, length)).astype(dtype) for n in (ROWS, LANES))
    index = rng.integers(0, ROWS, LANES).astype(np.uint32)
    index[32:64] = 5
    return table, values, index, rng.random(LANES) < 0.7


def test_rows_are_read(machine):
    got, want = [], []
    for dtype, length in CASES:
        table, _, index, active = draw(dtype, length)
        wild, source = array(np.where(active, index, 2**31)), array(table.ravel())
        for flat in (source, tj.select(source == source, source, False)):
            got.extend(tj.gather(vector(dtype), flat, wild, array(active), shape=(length, LANES)))
            want += list((table[index] * active[:, None]).T)
    tj.eval(got)
    for pair in zip(got, want, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("mode", ["Identity", "Expand", "Local", "NoConflicts", "Max"])
def test_rows_are_written(machine, mode):
    got, want = [], []
    for dtype, length in CASES[:-1] if mode in ("Identity", "Expand") else CASES[:3]:
        table, values, index, active = draw(dtype, length)
        if mode in ("Identity", "NoConflicts"):
            active &= np.isin(np.arange(LANES), np.unique(index, return_index=True)[1])
        got.append(array(table.ravel()))
        lanes = vector(dtype, values), array(index), array(active)
        if mode in ("Identity", "Max"):
            tj.scatter_reduce(tj.ReduceOp[mode], got[-1], *lanes)
        else:
            tj.scatter_add(got[-1], *lanes, tj.ReduceMode[mode])
        if mode == "Identity":
            table[index[active]] = values[active]
        else:
            (np.maximum if mode == "Max" else np.add).at(table, index[active], values[active])
        want.append(table.ravel())
    for pair in zip(got, want, strict=True):
        assert_same(*pair)


def test_a_loop_reads_and_writes_rows():
    lane, own, film = tj.arange(auto.UInt32, 40), tj.zeros(auto.Float, 120), tj.zeros(auto.Float, 8)

    def body(turn):
        tj.scatter(own, tj.gather(auto.Array3f, own, lane) + auto.Array3f(1, 2, 3), lane)
        tj.scatter_add(film, auto.Array4f(1, 2, 3, 4), turn % 2)
        return (turn + 1,)

    tj.while_loop((auto.UInt32(0),), lambda turn: turn < lane % 4, body)
    assert own.numpy().tolist() == np.outer(np.arange(40) % 4, [1, 2, 3]).ravel().tolist()
    assert film.numpy().tolist() == np.outer([40, 20], [1, 2, 3, 4]).ravel().tolist()


def test_a_row_that_is_partly_outside_spoils_every_column():
    row = tj.gather(auto.Array3f, auto.Float(*range(8)), auto.UInt32(1, 2))
    with pytest.raises(IndexError, match="index 2 is out of range for 2 rows of 3 elements"):
        tj.eval(row)
        tj.sync_thread()
    for column in row:
        with pytest.raises(IndexError):
            column.numpy()


@pytest.mark.only("cpu")
def test_each_lane_makes_one_wide_access():
    source, index = auto.Float(np.ones(64)), auto.UInt32(np.arange(16))
    row, written, added = tj.gather(auto.Array4f, source, index), *tj.copy([source, source])
    tj.scatter(written, row, index)
    tj.scatter_add(added, row, index, mode=tj.ReduceMode.Local)
    ptx = tj.kernel_source(target="sm_90")
    for instruction in (r"ld\.global\.nc\.v4", r"st\.global\.v4", r"red\.\S+\.v4"):
        assert re.search(instruction, ptx[ptx.index("_main") :])
    tj.eval()
    tj.scatter(written, row, index, mode=tj.ReduceMode.NoConflicts)
    tj.scatter_add(added, row, index, mode=tj.ReduceMode.Expand)
    text = tj.kernel_source(target="avx2")
    assert "load <4 x float>" in text and "store <4 x float>" in text and "fadd <4 x float>" in text
    assert "masked.gather" not in text and "masked.scatter" not in text


@pytest.mark.parametrize("mode", ["Direct", "Local", "Expand", "NoConflicts"])
def test_a_row_that_is_turned_off_may_have_any_index(mode):
    target, rows = tj.zeros(auto.Float, 8), np.arange(1, 17, dtype=np.float32).reshape(4, 4)
    index, active = auto.UInt32(0, 2**29 + 1, 1, 2**32 - 1), auto.Bool(False, False, True, False)
    tj.scatter_add(target, vector("float32", rows), index, active, tj.ReduceMode[mode])
    assert list(target) == [0, 0, 0, 0, 9, 10, 11, 12]
