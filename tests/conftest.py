"""Every graph and kernel of a test is verified. `--device` and the fixtures choose what runs them.

Tests take their types from `tracejit.auto`, and run on every device unless marked `only`.
"""

import dataclasses
import gc
import os
from pathlib import Path

import pytest

import tracejit as tj
from tests.support import devices, seeds
from tests.support.interpreted import InterpretedExecutable
from tracejit.codegen_llvm.machines import LEVELS
from tracejit.codegen_ptx.machines import TARGETS
from tracejit.compiler.nests.forming import form_nests
from tracejit.compiler.schedule import schedule
from tracejit.compiler.verifying import verify_graph, verify_steps
from tracejit.ir.verifier import verify
from tracejit.numpy import host_views
from tracejit.runtime import caches, programs
from tracejit.runtime.context import thread
from tracejit.runtime.cpu import CPU, jit
from tracejit.runtime.cuda import CUDA, executable
from tracejit.runtime.settings import is_anyone_debugging, process
from tracejit.runtime.walk import Walk

FOLDERS = {
    "codegen_llvm": {"cpu"},
    "codegen_ptx": {"simulator"},
    "simulator": {"simulator"},
    "cuda": {"simulator", "gpu"},
}
# What these test only puts together operations that the others assemble for every architecture.
COMPOSITE = {
    "autodiff", "distributed", "freezing", "images", "inspection", "interop", "nn", "numpy", "opt",
    "random", "spatial", "syntax", "tensors", "test_libraries", "textures",
}  # fmt: skip
# The other tests of `tracejit.numpy` run twice: with small arrays traced, and computed at once.
TRACED = {"compiler", "test_fusion", "test_recipes"}
EAGER = {"test_consumers", "test_eager", "test_names"}
CPU_MACHINES = ["host", "sse2", "other width", "interpreted avx512", "interpreted sm_90"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=devices.CHOICES, default="cpu")
    parser.addoption("--slow", action="store_true", help="also run the slow sweeps")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*devices): run on these devices alone")
    config.addinivalue_line("markers", "slow(*devices): needs --slow, on these devices or on all")
    os.environ[devices.VARIABLE] = config.getoption("device")
    os.environ[seeds.SLOW] = "1" * config.getoption("slow")
    try:
        devices.activate()
    except RuntimeError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_ignore_collect(collection_path):
    is_folder = collection_path.parent == Path(__file__).parent
    wanted = FOLDERS.get(collection_path.name, devices.CHOICES)
    return (is_folder and devices.name() not in wanted) or None


def pytest_collection_modifyitems(config, items):
    def runs_here(item):
        is_slow = any(
            devices.name() in (x.args or devices.CHOICES) for x in item.iter_markers("slow")
        )
        if is_slow and not config.getoption("slow"):
            return False
        return all(devices.name() in marker.args for marker in item.iter_markers("only"))

    items[:] = filter(runs_here, items)
    gc.freeze()  # Or every full collection would go through all that has been imported.


def pytest_generate_tests(metafunc):
    path = metafunc.definition.path
    if path.parent.name == "numpy" and devices.name() == "cpu" and path.stem not in TRACED | EAGER:
        metafunc.parametrize("small_arrays", ["eager", "traced"], indirect=True)
    if "machine" in metafunc.fixturenames:
        gpus = [f"sm_{capability}" for capability in devices.ARCHITECTURES]
        machines = CPU_MACHINES if devices.name() == "cpu" else gpus
        metafunc.parametrize("machine", machines, indirect=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TRACEJIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def small_arrays(request, monkeypatch):
    is_about_tracing = TRACED & {request.path.stem, request.path.parent.name}
    if is_about_tracing or getattr(request, "param", None) == "traced":
        monkeypatch.setattr(host_views, "_HAS_OUR_RULES", False)


def checked_graph(walk, graph_of=Walk.graph):
    verify_graph(graph := graph_of(walk), walk.sizes)
    return graph


def checked_nests(graph, sizes, target):
    graph, numbers = form_nests(graph, sizes, target)
    verify_graph(graph, [*sizes, *numbers])
    return graph, numbers


def checked_steps(graph):
    verify_steps(graph, steps := schedule(graph))
    return steps


@pytest.fixture(autouse=True)
def verified_and_isolated(request, monkeypatch):
    if request.path.parent.name == "simulator":
        yield
        return
    lower = programs.lower
    # A test for each machine sees to the other architectures itself.
    everywhere = devices.name() == "simulator" and request.config.getoption("slow")
    everywhere = everywhere and "machine" not in request.fixturenames
    everywhere = everywhere and not COMPOSITE & {request.path.parent.name, request.path.stem}

    def checked(fusion, constants, target):
        kernel = lower(fusion, constants, target)
        verify(kernel)
        for capability in devices.ARCHITECTURES if everywhere and target is CUDA.target() else ():
            if (other := TARGETS[f"sm_{capability}"]).name != target.name:
                executable.assemble(programs.source_of(lower(fusion, constants, other)), capability)
        return kernel

    monkeypatch.setattr(programs, "lower", checked)
    monkeypatch.setattr(Walk, "graph", checked_graph)
    monkeypatch.setattr(caches, "form_nests", checked_nests)
    monkeypatch.setattr(caches, "schedule", checked_steps)
    monkeypatch.setattr(CUDA, "allocate", devices.poisoned)
    monkeypatch.setattr(thread, "flags", thread.flags)
    for name, value in vars(process).items():
        monkeypatch.setattr(process, name, value)
    tj.set_thread_count(3)  # Not the number of cores, and not a power of two.
    flags = thread.flags
    yield
    thread.flags = flags
    is_anyone_debugging()  # Or small arrays would miss their hot paths in the tests that follow.
    try:
        tj.eval()
        tj.sync_thread()
    finally:
        if devices.name() == "simulator":
            errors = devices.stand_in().errors[:]
            devices.stand_in().reset()
            if errors:
                raise errors[0]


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
def gpu_level(monkeypatch):
    """The same for an architecture. The stand-in becomes that card; a real one must be as new."""

    def choose(name, **changes):
        capability, card = int(name.removeprefix("sm_")), CUDA.card
        if devices.name() == "simulator":
            monkeypatch.setattr(devices.stand_in(), "cards", [capability])
            monkeypatch.setattr(card, "capability", capability)
        if capability > card.capability:
            pytest.skip(f"this GPU cannot run {name}")
        monkeypatch.setattr(card, "target", dataclasses.replace(TARGETS[name], **changes))
        monkeypatch.setattr(CUDA, "cache", None)

    return choose


@pytest.fixture
def interpreted(monkeypatch):
    """Call it with any target's name to interpret that one's kernels, in very small tasks."""

    def choose(name):
        target = TARGETS.get(name) or LEVELS[name].target
        small = {"warps": 2, "most_partials": 3} if target.gpu else {"task_size": 64}
        target = dataclasses.replace(target, **small)
        monkeypatch.setattr(CPU, "target", lambda: target)
        monkeypatch.setattr(CPU, "gpu", target.gpu)
        monkeypatch.setattr(CPU, "cache", None)
        monkeypatch.setattr(
            CPU, "load", lambda kernels, _: [InterpretedExecutable(x) for x, _ in kernels]
        )
        tj.set_flag(tj.JitFlag.LaunchBlocking, True)

    return choose


@pytest.fixture
def machine(request, cpu_level, gpu_level, interpreted):
    """Runs a test on unlike machines. On most of them, small arrays make many tasks."""
    name = request.param
    if name == "sse2":
        cpu_level("sse2", task_size=64)
    elif name == "other width" and jit.host_levels()[0].target.lanes == 16:
        cpu_level("avx2", task_size=64)
    elif name == "other width":
        cpu_level(jit.host_levels()[0].target.name, lanes=16, permute=False, task_size=64)
    elif name.startswith("interpreted"):
        interpreted(name.split()[1])
    elif name.startswith("sm_"):
        gpu_level(name, **({} if name == "sm_90" else {"warps": 2, "most_partials": 3}))


@pytest.fixture
def launches():
    """Call it for the history since the last call. No kernel is in memory at the start."""
    tj.flush_kernel_cache()
    tj.set_flag(tj.JitFlag.KernelHistory, True)
    tj.kernel_history_clear()
    yield tj.kernel_history
    tj.kernel_history_clear()


@pytest.fixture(params=["symbolic", "evaluated"])
def mode(request):
    tj.set_flag(tj.JitFlag.SymbolicLoops, request.param == "symbolic")
    tj.set_flag(tj.JitFlag.SymbolicConditionals, request.param == "symbolic")
