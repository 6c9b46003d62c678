"""Code for every level is built here, whether or not this CPU can run it."""

import numpy as np
import pytest

import tracejit as tj
from tests.support.samples import EVERY, everything
from tracejit.codegen_llvm.machines import LEVELS
from tracejit.llvm import Bool, Float, Float64, UInt32
from tracejit.runtime.cpu import compiling, jit
from tracejit.runtime.cpu.compiling import compile_all
from tracejit.runtime.cpu.executable import FOR_KERNELS, pool_source
from tracejit.runtime.cpu.jit import undefined_symbols

C_LIBRARY = {*FOR_KERNELS, "fma", "fmaf", "memset", "__chkstk", "_GLOBAL_OFFSET_TABLE_"}


@pytest.mark.parametrize("dtype", EVERY)
@pytest.mark.parametrize("name", LEVELS)
def test_compiles_and_needs_only_the_c_library(name, dtype):
    source = tj.kernel_source(everything(dtype), target=name)
    assert f"{LEVELS[name].target.lanes} lanes" in source
    assert set(undefined_symbols(compile_all([source], LEVELS[name])[0].code)) <= C_LIBRARY


@pytest.mark.parametrize("name, register", [("avx512", "zmm"), ("avx2", "ymm"), ("neon", ".4s")])
def test_math_uses_the_widest_registers(name, register):
    source = tj.kernel_source(tj.exp(Float(1, 2)), target=name)
    assembly = compiling.assembly(source, name)
    assert register in assembly and "expf" not in assembly


@pytest.mark.parametrize("cls, dtype", [(Float, np.float32), (Float64, np.float64)])
def test_constants_keep_their_bits_through_the_text(cls, dtype):
    limits = np.finfo(dtype)
    drawn = np.frombuffer(np.random.default_rng(0).bytes(800), dtype)
    edges = np.array([limits.max, limits.tiny, limits.smallest_subnormal, -0.0, 0.1, 1e22], dtype)
    numbers = np.concatenate([drawn[np.isfinite(drawn)], edges])
    lane, x = tj.arange(UInt32, len(numbers)), cls(0)
    for place, number in enumerate(numbers):
        x = tj.select(lane == place, float(number), x)
    assert repr(float(dtype(0.1))) in tj.kernel_source(x)
    assert x.numpy().tobytes() == numbers.tobytes()


def test_avx2_does_not_pack_the_masks_that_go_round_a_loop():
    def turn(x, is_over):
        return tj.if_stmt((x,), is_over, lambda x: x - 3, lambda x: x * 0.5), x > 9

    x = tj.while_loop((Float(5, 40), Bool(False, True)), lambda x, _: x > 1, turn)[0]
    assembly = tj.kernel_source(x, target="avx2", form="assembly")
    assert "vblendvps" in assembly and "vpack" not in assembly


@pytest.mark.parametrize("name", ["sse2", "neon"])
def test_the_thread_pool_compiles(name):
    source = pool_source(jit.description(LEVELS[name])[0])
    ((code, _),) = compile_all([source], LEVELS[name], optimises=False)
    assert "PyErr_CheckSignals" in undefined_symbols(code)


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_undefined_symbols_are_found(triple):
    source = "declare void @absent()\ndefine void @present() {\n call void @absent()\n ret void\n}"
    code = jit.translate(source, jit.target_machine(triple), to_object=True)
    assert undefined_symbols(code) == ["absent"]


def test_a_missing_helper_is_an_exception():
    source = "declare void @absent()\ndefine void @present() {\n call void @absent()\n ret void\n}"
    level = jit.host_levels()[0]
    with pytest.raises(RuntimeError, match="absent"):
        jit.Library(compile_all([source], level)[0].code, level)
