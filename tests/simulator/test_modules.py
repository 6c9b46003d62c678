"""Memory, module variables and the checks on a launch."""

import numpy as np
import pytest

from tests.simulator.toolchain import assembled, kernel, run
from tools.simulator import Memory, Module, SimulationError


def test_allocations_are_aligned_poisoned_and_exact():
    memory = Memory()
    sizes = {memory.allocate(size): size for size in (0, 1, 255, 256, 1000, 0)}
    for address, size in sizes.items():
        assert address % 256 == 0
        assert memory.array(address, np.uint8, size).all()
        for start, length in [(address, size + 1), (address - 1, 1), (address + size, 1)]:
            with pytest.raises(SimulationError, match="out-of-bounds"):
                memory.check(start, length)
    for address, size in sizes.items():
        memory.free(address)
        with pytest.raises(SimulationError):
            memory.check(address, size)
        with pytest.raises(SimulationError, match="no live allocation"):
            memory.free(address)


def test_huge_allocations_cost_only_what_is_touched():
    memory = Memory()
    address = memory.allocate(5 << 30)
    body = "add.u64 %own, %own, 0x100000000; st.global.u32 [%own], %thread;"
    entry = Module(assembled(kernel(body)), memory).entries["main"]
    entry.launch(1, 4, [address.to_bytes(8, "little")])
    assert memory.array(address + (4 << 30), np.uint32, 4).tolist() == [0, 1, 2, 3]
    for size in (1 << 60, 1 << 70):
        with pytest.raises(MemoryError):
            memory.allocate(size)


def test_variables_have_their_initial_values():
    declarations = """
        .global .align 8 .f32 floats[3] = {0f3FC00000,
            -2.25};
        .const .align 8 .s16 shorts[] = {-2, 0x10};
    """
    body = """ld.global.v2.b32 {%r0, %r1}, [floats];
        mov.u64 %d0, floats; ld.global.nc.b32 %r2, [%d0+8];
        ld.const.s16 %r3, [shorts];
        { .reg .f32 %r0; cvt.rn.f32.s32 %r0, %r3; mov.b32 %r3, %r0; }
        st.global.v4.b32 [%data], {%r0, %r1, %r2, %r3};"""
    data = np.ones(4, np.float32)
    run(assembled(kernel(body, declarations)), data)
    assert data.tolist() == [1.5, -2.25, 0, -2]


def test_unloading_frees_variables_and_entries():
    memory = Memory()
    module = Module(assembled(kernel("", ".global .b32 counter;")), memory)
    assert (module.target, module.entries["main"].parameter_sizes) == (90, [8])
    assert memory.bounds
    module.unload()
    assert not memory.bounds
    with pytest.raises(SimulationError, match="unloaded"):
        module.entries["main"].launch(1, 32, [bytes(8)])


@pytest.mark.parametrize(
    ("tuning", "change", "message"),
    [
        (".reqntid 64", {"threads": 32}, "asks for 64 threads"),
        (".maxntid 64, 1, 1", {"threads": 65}, "1 to 64 threads"),
        ("", {"threads": 1025}, "1 to 1024 threads"),
        ("", {"blocks": 0}, "no grid"),
        ("", {"parameters": [bytes(4)]}, r"have \[8\] bytes"),
        ("", {"shared_bytes": 49153}, "shared memory"),
    ],
)
def test_bad_launches(tuning, change, message):
    entry = Module(assembled(kernel("", tuning=tuning)), Memory()).entries["main"]
    good = {"blocks": 1, "threads": 64, "parameters": [bytes(8)]}
    entry.launch(**good)
    with pytest.raises(SimulationError, match=message):
        entry.launch(**good | change)
