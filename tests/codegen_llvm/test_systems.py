"""Code for macOS and Windows is built and linked here, whichever system this is."""

import re

import numpy as np
import pytest

import tracejit as tj
from tests.support.processes import run_python
from tests.support.samples import everything
from tests.support.systems import on_posix
from tracejit.llvm import Float, UInt32
from tracejit.runtime import system
from tracejit.runtime.cpu import compiling, executable, jit
from tracejit.runtime.cpu.jit import undefined_symbols

APPLE = {"clock_gettime", "sched_yield", "usleep"}, {"bzero", "__bzero"}
WINDOWS = {"QueryPerformanceCounter", "QueryPerformanceFrequency", "SwitchToThread"}, {"__chkstk"}
# A triple, a level and a CPU; what the pool needs of that system, and what kernels may.
SYSTEMS = {
    "Apple silicon": ("arm64-apple-darwin24.1.0", "neon", "apple-m1", *APPLE),
    "Intel Mac": ("x86_64-apple-darwin21.6.0", "avx2", "skylake", *APPLE),
    "Windows": ("x86_64-pc-windows-msvc", "avx512", "x86-64-v4", *WINDOWS),
}
EVERYWHERE = {*executable.FOR_KERNELS, "fma", "fmaf", "memset", "_GLOBAL_OFFSET_TABLE_"}


def looping(x, index):
    """A loop of unknown length with local memory, a branch, a gather and a scatter."""
    stack, film = tj.alloc_local(Float, 8, value=Float(0)), tj.zeros(Float, 100)

    def turn(i, y):
        stack.write(y, i % 8)
        tj.scatter_add(film, y, i % 100)
        y = tj.if_stmt((y,), y > 1, tj.log, lambda y: tj.gather(Float, x, i % 100))
        return i + 1, y + stack.read(index % 8)

    return tj.while_loop((UInt32(index), Float(x)), lambda i, y: y < 9, turn), film


def arrays_of_every_kind():
    x, index = Float(np.arange(100)), UInt32(np.arange(100) // 2)
    matrix, queued = tj.llvm.TensorXf(np.ones((40, 40))), tj.zeros(Float, 100)
    yield from map(everything, ["bool", "int8", "uint64", "float16", "float64"])
    yield looping(x, index)
    yield matrix @ matrix, tj.sum(matrix, axis=0), tj.transpose(matrix) + matrix
    rows, stored, added = tj.gather(tj.llvm.Array4f, x, index // 4), Float(x), Float(x)
    tj.scatter(stored, rows, index // 4)
    tj.scatter_add(added, rows, index // 4)
    yield stored, added, tj.trunc(x), tj.ceil(x), tj.copysign(x, x - 5)
    yield tj.scatter_inc(tj.zeros(UInt32, 100), index), tj.arange(Float, 2**24) + 1
    yield tj.scatter_exch(UInt32(index), index + 1, index)
    with tj.scoped_set_flag(tj.JitFlag.Deterministic):
        tj.scatter_add(queued, x, index)
    yield queued


def compiled(source, name, optimises=True):
    triple, _, cpu, *_ = SYSTEMS[name]
    machine = jit.target_machine(system.elf_triple(triple), cpu, level=2 * optimises)
    code = jit.translate(source + compiling._SOME_DATA, machine, to_object=True)
    jit.call("DisposeTargetMachine", machine)
    assert code.startswith(b"\x7fELF") and b".eh_frame" not in code
    return code


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_pool_and_kernels_need_only_what_is_there_and_link_to_it_from_afar(name, tmp_path):
    triple, level, _, for_pool, for_kernels = SYSTEMS[name]
    objects = [compiled(executable.pool_source(triple), name, optimises=False)]
    assert {x for x in undefined_symbols(objects[0]) if not x.startswith("Py")} == for_pool
    for arrays in arrays_of_every_kind():
        for source in re.split("(?=; tracejit kernel)", tj.kernel_source(arrays, target=level))[1:]:
            objects.append(compiled(source, name))
    needed = {symbol for code in objects[1:] for symbol in undefined_symbols(code)}
    assert set(executable.FOR_KERNELS) <= needed <= EVERYWHERE | for_kernels

    for number, code in enumerate(objects):
        (tmp_path / f"{number}.o").write_bytes(code)
    linking = f"""
        from pathlib import Path
        from tracejit.runtime import system
        from tracejit.runtime.cpu import jit

        for path in Path({str(tmp_path)!r}).iterdir():
            for symbol in jit.undefined_symbols(code := path.read_bytes()):
                jit.define(symbol, 2**16)  # Further from the code than any branch reaches.
            machine = jit.target_machine(system.elf_triple({triple!r}))
            jit.link(jit.new_engine(machine), code)
            print("linked")
    """
    assert run_python(linking, activate=False).count("linked") == len(objects)


@on_posix
def test_code_for_a_mac_runs_wherever_functions_are_called_alike():
    run_python("""
        from tracejit.runtime import system
        from tracejit.runtime.cpu import jit
        jit.TRIPLE = system.elf_triple(jit.TRIPLE.split("-")[0] + "-apple-darwin24.1.0")
        tj.set_thread_count(3)
        x = tj.arange(UInt32, 10**5) % 7
        x = tj.while_loop((x,), lambda x: x < 5, lambda x: (x + 1,))[0]
        assert np.array_equal(tj.cumsum(x), np.maximum(np.arange(10**5) % 7, 5).cumsum())
    """)


def test_functions_of_python_and_of_the_c_library_are_found():
    assert all(map(system.c_function, ["PyErr_CheckSignals", "memset", "fma", "fmaf"]))
    assert system.c_function("tracejit_has_no_such_function") is None
