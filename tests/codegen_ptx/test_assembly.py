"""What the real assembler makes of our PTX. Nothing here runs a kernel."""

import re
import runpy
import subprocess
from importlib.metadata import files

import numpy as np
import pytest

import tracejit as tj
from tests.compiler.test_scatter import MEANINGFUL
from tests.support.devices import ARCHITECTURES, stand_in
from tests.support.processes import ROOT
from tests.support.samples import EVERY, array, array_type, everything, negated_extremes
from tools.simulator import driver_cubins
from tracejit.codegen_ptx.machines import TARGETS, capability_of, target_for
from tracejit.cuda import Float, Int32, UInt32
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.cuda.executable import AssemblerError, UnknownArchitectureError, assemble

WORKLOADS = runpy.run_path(ROOT / "benchmarks/workloads.py")["WORKLOADS"]


def modules(source):
    return re.split(r"(?m)^(?=// tracejit kernel)", source)[1:]


@pytest.mark.parametrize("name", TARGETS)
def test_every_architecture_assembles(name):
    for source in modules(tj.kernel_source(everything("float32"), target=name)):
        assert source.isascii() and f".target {name}\n" in source
        assert assemble(source, capability_of(TARGETS[name])).cubin.startswith(b"\x7fELF")
        driver_cubins.assemble(source.encode(), capability_of(TARGETS[name]))  # With its header.


@pytest.mark.parametrize("capability", ARCHITECTURES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_no_benchmark_kernel_spills(name, capability, gpu_level, launches):
    gpu_level(f"sm_{capability}")
    workload = WORKLOADS[name](2**18)
    tj.eval(workload.lanes(tj, *map(array, workload.inputs)))
    sources = [entry["ir"].getvalue() for entry in launches()]
    reports = "".join(assemble(source, capability).report for source in sources)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", reports)) == {"0"}
    assert max(map(int, re.findall(r"Used (\d+) registers", reports))) <= 128  # Two blocks fit.


def test_long_kernels_keep_few_registers():
    x, index = Float(1, 2, 3), UInt32(0, 1, 2)
    gathers = sum(tj.gather(Float, x, index + offset) for offset in range(100))
    for results in (gathers, [x * factor for factor in range(100)]):
        report = assemble(tj.kernel_source(results, target="sm_90"), 90).report
        assert int(re.search(r"Used (\d+) registers", report)[1]) <= 80


@pytest.mark.parametrize(
    "dtype, row",
    [("uint8", "v4.b32"), ("float16", "v4.b32"), ("int32", "v4.s32"), ("float64", "v2.f64")],
)
def test_streams_move_sixteen_bytes_at_once(dtype, row):
    x = array_type(dtype)(np.ones(9, dtype))
    for result in (x + x, tj.cumsum(x)):
        source = tj.kernel_source(result, target="sm_75")
        assert f"ld.global.nc.{row}" in source and f"st.global.{row}" in source
    assert f"ld.global.nc.{row}" in tj.kernel_source(tj.sum(x), target="sm_75")


@pytest.mark.parametrize(
    "cls, mode, instruction, first",
    [(UInt32, "Local", "redux.sync.add", 80), (Float, "Expand", "global.add.v4.f32", 90)],
)
def test_new_instructions_are_used_where_they_exist(cls, mode, instruction, first):
    target = tj.zeros(cls, 64)
    tj.scatter_add(target, 1, UInt32(1, 2, 3), mode=tj.ReduceMode[mode])
    for name, machine in TARGETS.items():
        used = instruction in tj.kernel_source(target, target=name)
        assert used == (capability_of(machine) >= first)


@pytest.mark.parametrize(
    "mode, bins, lanes, present, absent",
    [
        ("Auto", 256, 10**6, ".shared", "match.any"),
        ("Auto", 256, 1000, "match.any", ".shared"),
        ("Auto", 10**5, 10**8, "match.any", ".shared"),
        ("Expand", 8192, 9, ".shared", "match.any"),
        ("Expand", 8193, 9, "match.any", ".shared"),
        ("Direct", 9, 10**6, "red.", "match.any"),
        ("NoConflicts", 9, 9, "st.global", "red."),
    ],
)
def test_strategy(mode, bins, lanes, present, absent):
    target = tj.zeros(Float, bins)
    tj.scatter_add(target, 1, tj.arange(UInt32, lanes) % bins, mode=tj.ReduceMode[mode])
    source = tj.kernel_source(target, target="sm_90")
    assert present in source and absent not in source


@pytest.mark.parametrize(
    "capability, version, avoids",
    [
        (89, None, False),
        (90, (13, 0), True),
        (90, (13, 5), False),
        (90, None, True),
        (101, (13, 4), True),
        (120, None, False),
        (130, None, True),
    ],
)
def test_the_card_and_its_assembler_decide_on_the_workaround(capability, version, avoids):
    assert target_for(capability, version).may_misorder == avoids


def test_the_driver_gets_the_workaround_whatever_our_assembler_needs(monkeypatch, launches):
    monkeypatch.setattr(CUDA.card, "target", target_for(90, (13, 5)))
    monkeypatch.setattr(stand_in(), "accepts_cubins", False)
    before = stand_in().executed["max.s32"]
    assert list(tj.maximum(-Int32(1, -7), Int32(3, 4))) == [3, 7]
    assert "max.s32" in launches()[0]["ir"].getvalue() and stand_in().executed["max.s32"] == before


def test_a_users_line_cannot_end_the_inline_assembly():
    tj.set_flag(tj.JitFlag.Debug, True)
    result = Float(1, 2) + 1  # )PTX"); } ??/
    assert ')PTX"' in tj.kernel_source(result) and list(result) == [2, 3]


@pytest.mark.parametrize("capability, target", [(90, 75), (90, 90), (100, 100), (103, 103)])
def test_no_signed_three_way_extreme_is_assembled(capability, target, tmp_path):
    (disassembler,) = (f for f in files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    for result in negated_extremes(tj, Int32(1, 2), Int32(3, 4)):
        source = tj.kernel_source(result, target=f"sm_{target}")
        (tmp_path / "cubin").write_bytes(assemble(source, capability).cubin)
        code = subprocess.check_output([disassembler.locate(), "-c", tmp_path / "cubin"], text=True)
        assert "LDG" in code and "VIMNMX3 " not in code


def test_a_refusal_comes_with_the_log():
    source = tj.kernel_source(Float(1, 2) + 1, target="sm_90")
    with pytest.raises(AssemblerError, match=r"(?s)sm_90.*line \d+.*subtract"):
        assemble(source.replace("add.rn", "subtract.rn"), 90)
    with pytest.raises(UnknownArchitectureError, match="sm_999"):
        assemble(source, 999)
    assert assemble(source, 90).cubin


@pytest.mark.parametrize("dtype", EVERY)
def test_each_scatter_groups_its_warp_and_uses_its_own_atomic(dtype):
    """On sm_80, which the tests that run the whole matrix leave out."""
    for op in MEANINGFUL[dtype]:
        target = array(np.ones(2, dtype))
        values = array(np.ones(3, dtype))
        tj.scatter_reduce(tj.ReduceOp[op], target, values, [0, 0, 1], mode=tj.ReduceMode.Local)
        (source,) = modules(tj.kernel_source(target, target="sm_80"))
        assert "match.any.sync" in source and assemble(source, 80).cubin
        if op == "Mul":
            assert re.search(r"\batom\.\S*cas", source)
        elif np.dtype(dtype).itemsize >= 4:
            assert re.search(rf"\bred\.\S*{op.lower()}\.", source), op
        del target
