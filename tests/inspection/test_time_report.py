"""`time_report` books time by line and phase. The clock here only moves when a test says so."""

import inspect
from types import SimpleNamespace

import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support import devices
from tracejit.auto.ad import Float
from tracejit.runtime import programs, timing
from tracejit.runtime.context import thread


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(timing, "time", clock)
    tj.flush_kernel_cache()
    return clock


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_each_phase_goes_to_its_line(clock, monkeypatch):
    def slow(seconds, value):
        clock.now += seconds
        return value

    def step(x, scale):
        lines.append(next_line())
        y = slow(0.002, x) * scale
        lines.append(next_line())
        return y[0]

    lines, x, source_of = [], Float(1, 2), programs.source_of
    monkeypatch.setattr(programs, "source_of", lambda kernel: slow(0.03, source_of(kernel)))
    report = tj.time_report(step, x, scale=3)
    assert report.result == 3 and report.total == pytest.approx(32)
    assert list(report.lines)[:2] == lines[::-1]
    assert report.lines[lines[0]]["tracing"] == pytest.approx(2)
    assert report.lines[lines[1]]["compiling"] == pytest.approx(30)
    assert report.compilations == [(lines[1], "new operations")]
    again = tj.time_report(step, x, 4)
    assert "a Python scalar changed from 3.0 to 4.0" in repr(again)
    assert "test_time_report.py:" in repr(again) and not tj.time_report(step, x, 5).compilations


def test_kernels_and_waits_of_a_frozen_function_are_seen():
    step, x = tj.freeze(lambda x: tj.sum(x) * x), Float(1, 2)
    for _ in range(12):
        step(x)
    report = tj.time_report(lambda: step(x)[1])
    kernels, waiting = (sum(x[name] for x in report.lines.values()) for name in timing.PHASES[2:])
    assert report.result == 6 and step.n_recordings == 1 and not report.compilations
    assert kernels > 0 or devices.name() == "simulator"
    assert (waiting > 0) == (devices.name() != "cpu")


def test_it_ends_with_an_error_and_does_not_nest():
    flags = thread.flags
    with pytest.raises(RuntimeError, match="timed already"):
        tj.time_report(tj.time_report, list)
    assert tj.time_report(lambda: Float(1, 2) + 1).result.state is tj.VarState.Evaluated
    assert flags == thread.flags


def test_generated_code_has_no_lines_of_its_own():
    x, step = xp.ones(10**5), tj.freeze(lambda x: x + 1)
    report = tj.time_report(lambda: [(xp.sqrt(x), step(x)) for _ in range(70)][-1])
    assert all(line.startswith(__file__) for line in report.lines)
