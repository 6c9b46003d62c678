"""Every kernel that a test builds is verified. Fixtures choose what runs them."""

import dataclasses
import os

import pytest

import tracejit as tj
from tests.support.interpreted import InterpretedExecutable
from tracejit.codegen_llvm.machines import LEVELS
from tracejit.ir.verifier import verify
from tracejit.runtime.cpu import CPU, CpuDevice, jit
from tracejit.runtime.settings import process, thread


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TRACEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def verified_and_isolated(monkeypatch):
    def load(kernel, source):
        verify(kernel, CPU.target())
        return CpuDevice.load(CPU, kernel, source)

    monkeypatch.setattr(CPU, "load", load)
    monkeypatch.setattr(thread, "flags", thread.flags)
    for name, value in vars(process).items():
        monkeypatch.setattr(process, name, value)
    tj.set_thread_count(3)  # Not the number of cores, and not a power of two.
    yield
    tj.eval()


@pytest.fixture
def cpu_level(monkeypatch):
    """Call it with a level's name, and any changes to its target, to compile for that."""

    def choose(name, **changes):
        if LEVELS[name] not in jit.host_levels():
            pytest.skip(f"this CPU cannot run {name}")
        level = LEVELS[name]
        target = dataclasses.replace(level.target, **changes)
        monkeypatch.setattr(CPU, "level", level._replace(target=target))
        monkeypatch.setattr(CPU, "cache", None)

    return choose


@pytest.fixture
def interpreted(monkeypatch):
    """Call it with any level's name to interpret that level's kernels, in very small tasks."""

    def load(kernel, source):
        verify(kernel, CPU.target())
        return InterpretedExecutable(kernel)

    def choose(name):
        target = dataclasses.replace(LEVELS[name].target, task_size=64)
        monkeypatch.setattr(CPU, "level", LEVELS[name]._replace(target=target))
        monkeypatch.setattr(CPU, "cache", None)
        monkeypatch.setattr(CPU, "load", load)

    return choose


@pytest.fixture(params=["host", "sse2", "16 lanes", "interpreted avx512"])
def machine(request, cpu_level, interpreted):
    """Runs a test on unlike machines. On all but the host, small arrays make many tasks."""
    if request.param == "sse2":
        cpu_level("sse2", task_size=64)
    elif request.param == "16 lanes":
        cpu_level(jit.host_levels()[0].target.name, lanes=16, task_size=64)
    elif request.param == "interpreted avx512":
        interpreted("avx512")


@pytest.fixture
def launches():
    """Call it for the history since the last call. No kernel is in memory at the start."""
    tj.flush_kernel_cache()
    tj.set_flag(tj.JitFlag.KernelHistory, True)
    tj.kernel_history_clear()
    yield tj.kernel_history
    tj.kernel_history_clear()
