"""Rehearses `tools/gpu_report.py`, on tests of its own so that it cannot run itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.only("simulator")

TOOL = Path(__file__).parents[1] / "tools" / "gpu_report.py"
CONFTEST = "def pytest_addoption(parser):\n    parser.addoption('--device')\n"
SAMPLES = """
import time, pytest
def test_good(pytestconfig): assert pytestconfig.option.device == "simulator"
def test_bad(): assert 1 + 1 == 3
def test_skipped(): pytest.skip()
def test_stuck(): time.sleep(600)
"""


@pytest.fixture
def rehearse(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_samples.py").write_text(SAMPLES)

    def run(selection, *options):
        report = tmp_path / "new" / "report.md"
        command = [sys.executable, TOOL, "--rehearse", "--workers=1", f"--output={report}"]
        done = subprocess.run([*command, *options, "--", tmp_path, "-k", selection], cwd=tmp_path)
        return done.returncode, report.read_text(encoding="utf-8")

    return run


def test_a_rehearsal_has_every_part(rehearse):
    status, report = rehearse("test_good or test_skipped", "--compare=stream cumsum --peers cupy")
    assert status == 0, report
    assert "mean nothing" in report.split("##")[0]
    assert "Simulated sm_90" in report and "cuda-bindings 1" in report
    assert "The tests passed**: 1 passed, 0 failed, 1 skipped and 0 not finished" in report
    assert "benchmarks ran" in report, report
    assert "| `cumsum` | at most 1.2x CuPy's time |  | not measured |" in report
    assert "CuPy was skipped: " in report


@pytest.mark.parametrize(
    "selection, sign",
    [
        ("test_good or test_bad", "assert (1 + 1) == 3"),
        ("test_skipped", "No test passed"),
        ("test_absent", "No test ran"),
    ],
)
def test_it_fails_unless_tests_pass(rehearse, capfd, selection, sign):
    status, report = rehearse(selection, "--compare=no_such_workload")
    assert status == 1
    assert "The tests failed" in report and "no such workload" in report
    assert sign in report and sign in capfd.readouterr().err


def test_the_plugins_and_options_of_the_machine_are_ignored(rehearse, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (metadata := site / "meddler-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: meddler\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[pytest11]\nmeddler = meddler\n")
    (site / "meddler.py").write_text("def pytest_configure():\n    raise RuntimeError\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_PLUGINS", "meddler")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:benchmark --collect-only")
    status, report = rehearse("test_good", "--workers=2", "--compare=no_such_workload")
    assert status == 0, report
    assert "The tests passed**: 1 passed" in report and "-n 2" in report


def test_a_stuck_test_is_stopped_and_named(rehearse):
    status, report = rehearse("test_good or test_stuck", "--seconds=20", "--compare=no_such")
    assert status == 1
    assert "did not finish**: 1 passed, 0 failed, 0 skipped and 1 not finished" in report
    assert "test_stuck` was still running" in report
