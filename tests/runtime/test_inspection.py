import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracejit as tj
from tests.support import devices
from tests.support.processes import run_python
from tests.support.systems import on_posix
from tracejit.auto import Float, Float64, UInt32
from tracejit.runtime import auto_eval, lines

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


def listed(text, comment):
    return {line.partition(comment)[2].partition("  ")[2] for line in text.splitlines()}


@pytest.mark.parametrize(
    ("options", "comment"),
    [({"form": "ir"}, "# "), ({"target": "avx2"}, "; "), ({"target": "sm_90"}, "// ")],
)
def test_debug_puts_source_lines_into_listings(options, comment):
    def body(x, i):
        tj.scatter_add(film, x, i)
        return x * 1.5, i + 1

    film, plain = tj.zeros(Float, 9), tj.exp(Float(1, 2))
    with tj.scoped_set_flag(tj.JitFlag.Debug):
        root = tj.sqrt(plain)
        x, _ = tj.while_loop((root, UInt32(0, 0)), lambda x, i: x < 4, body)
    lines = listed(tj.kernel_source(x + 1, **options), comment)
    assert {"root = tj.sqrt(plain)", "tj.scatter_add(film, x, i)"} < lines
    assert "return x * 1.5, i + 1" in lines and not any("tj.exp" in line for line in lines)
    first = np.sqrt(np.exp([1, 2]))
    np.testing.assert_allclose(x, first * [1.5**3, 1.5], 1e-6)
    np.testing.assert_allclose(film[:4], [first.sum(), *first[0] * np.array([1.5, 2.25, 0])], 1e-6)
    assert "test_inspection" not in tj.kernel_source(tj.sqrt(x), **options)


def test_a_line_belongs_to_its_own_operation_and_dies_with_it(launches):
    x = Float(1, 4)
    with tj.scoped_set_flag(tj.JitFlag.Debug):
        first = tj.sqrt(x)
        tj.eval(first)
        second = tj.sqrt(x)
        tj.eval(second)
    one, other = (entry["ir"].getvalue() for entry in launches())
    assert "first = " in one and "second = " in other and "first = " not in other
    known = {id(first._node), id(second._node)}
    del first, second
    assert known.isdisjoint(lines.noted)


@on_posix
def test_any_source_line_stays_a_comment(tmp_path):
    path = tmp_path / "odd\nname.py"
    path.write_text("y = x * 3  # \x0c é \u2028 */ \x1b ret; \\\n", "utf-8")
    with tj.scoped_set_flag(tj.JitFlag.Debug):
        y = runpy.run_path(path, {"x": Float(1, 2)})["y"]
    assert r"odd\nname.py:1  y = x * 3  # \x0c \xe9" in tj.kernel_source(y)
    assert list(y) == [3, 6]


@pytest.mark.only("cpu")
def test_other_threads_do_not_take_a_threads_lines_away():
    x = Float(1, 2)
    with tj.scoped_set_flag(tj.JitFlag.Debug), ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: x * 5 + x).result()
        own = tj.sqrt(other)
    assert {"own = tj.sqrt(other)"} == listed(tj.kernel_source(own, form="ir"), "# ") - {""}


@pytest.mark.only("cpu")
def test_debugging_still_keeps_the_graph_bounded(launches, monkeypatch):
    monkeypatch.setattr(auto_eval, "_MOST_NODES", 40)
    monkeypatch.setattr(auto_eval, "_PERIOD", 53)
    x = y = UInt32(1, 2)
    with tj.scoped_set_flag(tj.JitFlag.Debug):
        for _ in range(200):
            y = y + x
    assert {entry["cut"] for entry in launches()} == {
        "the graph had grown too large to stay pending"
    }
    assert list(y) == [201, 402]


def test_the_forms_of_a_listing():
    y = tj.sqrt(Float(1, 4))
    assert "float32[] = sqrt %in0.value" in tj.kernel_source(y, form="ir", target="avx2")
    assert "vsqrtps" in tj.kernel_source(y, form="assembly", target="avx2")
    assert "fsqrt" in tj.kernel_source(y, form="assembly", target="neon")
    with pytest.raises(TypeError, match="no assembly for sm_90"):
        tj.kernel_source(y, form="assembly", target="sm_90")
    with pytest.raises(TypeError, match="'sass'"):
        tj.kernel_source(y, form="sass")
    assert list(y) == [1, 2]


def scattered(x):
    tj.scatter_add(x, 1, UInt32(0, 1, 1))
    return x * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / tj.sum(x), "finished result of a reduction"),
        (lambda x: tj.cumsum(x) * 2, "finished result of a scan"),
        (scattered, "finished result of a scatter"),
        (lambda x: (x + 1, Float(1, 2) + 1), "another size"),
        (lambda x: (y := x + 1, tj.gather(Float, y, UInt32(2, 1, 0))), "at other indices"),
        (lambda x: tj.sum(tj.while_loop((x,), lambda x: x < 9, lambda x: (x * 2,))[0]), "a loop's"),
    ],
)
def test_the_history_says_why_a_kernel_is_separate(launches, function, reason):
    tj.eval(function(Float(1, 2, 3)))
    first, second = launches()
    assert first["cut"] == "a new evaluation" and reason in second["cut"]
    assert second["location"].startswith(__file__)


def test_the_history_says_why_a_kernel_was_compiled(launches):
    x = Float(1, 2, 3)
    for a, b in [(x, 0.1), (x, 0.1), (x, 0.2), (x, 0.3), (x, x + 0), (Float64(1, 2), 0.1)]:
        tj.make_opaque([b] if isinstance(b, Float) else [])
        tj.eval(a * b)
    history = launches()
    del history[4]
    assert [entry["compiled"] for entry in history] == [
        "new operations",
        None,
        "a Python scalar changed from 0.1 to 0.2, and is an argument from now on",
        None,
        "the same operations, on an input that is now in memory",
        "the same operations, on float64 where there was float32",
    ]
    header, *rows = str(history).splitlines()
    assert len(rows) == 6 and rows[2].index("a new evaluation") == header.index("Why separate")
    assert rows[2].endswith("from now on") and str(launches()) == "[]"
