import pytest

import tracejit as tj
from tests.support import devices
from tests.support.processes import run_python
from tracejit.auto import Float, UInt32

ON_CPU = devices.name() == "cpu"


def test_kernel_source_runs_nothing_and_is_what_runs(launches):
    x, bins = tj.sin(Float(1, 2)) + 1, tj.zeros(Float, 4)
    tj.scatter_add(bins, tj.sum(x), UInt32(0, 1, 1))
    source = tj.kernel_source(bins)
    assert source == tj.kernel_source(bins) and not launches()
    assert bins.state == tj.VarState.Dirty
    tj.eval(bins)
    assert source == "\n".join(entry["ir"].getvalue() for entry in launches())
    for text in ("; sin", "%in0.value = load") if ON_CPU else ("// sin", "nc.f32 %in0_value"):
        assert text in source
    assert tj.kernel_source(bins) == ""
    with pytest.raises(ValueError, match="neon"):
        tj.kernel_source(x, target="z80")


def test_history(launches):
    for _ in range(2):
        tj.eval(Float(1, 2, 3) + Float(4, 5, 6) / 0.123)
    first, second = tj.kernel_history([tj.KernelType.JIT])
    assert not tj.kernel_history()
    assert (first["size"], first["input_count"], first["output_count"]) == (3, 2, 1)
    assert first["backend"] == devices.device().backend
    assert first["backend_time"] > 0 and first["execution_time"] > 0
    assert (first["cache_hit"], second["cache_hit"]) == (False, True)
    assert first["hash"] == second["hash"] and len(first["hash"]) == 32
    tj.eval(Float(1, 2) + 1)
    assert not tj.kernel_history([tj.KernelType.Memcpy])


def test_print_ir_and_the_log_report_every_launch(capsys):
    tj.set_log_level(tj.LogLevel.Info)
    with tj.scoped_set_flag(tj.JitFlag.PrintIR):
        for _ in range(2):
            tj.eval(Float(1, 2) + 1)
    tj.eval(Float(1, 2) + 1)
    printed = capsys.readouterr()
    assert (
        printed.out.count("define void" if ON_CPU else ".entry") == 2
        and printed.err.count("size 2") == 3
    )


@pytest.mark.only("cpu")
def test_environment_variables():
    code = "print(tj.thread_count(), Float(1, 2) + 1)"
    output = run_python(code, TRACEJIT_PRINT_IR="1", TRACEJIT_THREADS="5")
    assert "fadd <" in output and "5 " in output and output.endswith("[2, 3]\n")
    for name in ("TRACEJIT_THREADS", "TRACEJIT_CPU"):
        with pytest.raises(AssertionError, match=f"ValueError: {name} is 'many'"):
            run_python(code, **{name: "many"})
