"""Local memory."""

import numpy as np
import pytest

from tests.simulator.toolchain import assembled, compile_cuda, kernel, run
from tools.simulator import SimulationError
from tools.simulator.memory import POISON
from tools.simulator.opcodes import ELEMENTS, width

STACK = """.local .align 8 .b8 stack[20]; .local .align 4 .b8 spare[4];
    mov.u64 %d7, stack;
"""


@pytest.mark.parametrize("kind", ELEMENTS.split())
def test_each_thread_reads_back_its_own_value(kind):
    size = width(kind) // 8
    value = {1: "%h0", 2: "%h0", 4: "%r0", 8: "%d0"}[size]
    body = f"""mad.wide.u32 %own, %thread, {size}, %data; ld.global.{kind} {value}, [%own];
        st.local.{kind} [%d7+8], {value}; st.global.b{8 * size} [%own], 0; bar.sync 0;
        ld.local.{kind} {value}, [stack+8]; st.global.{kind} [%own], {value};"""
    expected = np.random.default_rng(0).integers(1, 256, 70 * size, np.uint8)
    data = expected.copy()
    run(assembled(kernel(STACK + body)), data, threads=70)
    assert (data == expected).all()


def test_every_block_starts_with_poison_and_guards_hold():
    body = """ld.local.u32 %r0, [%d7]; red.global.and.b32 [%own], %r0;
        st.local.s8 [%d7], 0;
        setp.lt.u32 %p0, %thread, 3; @%p0 st.local.s8 [%d7+4], -2; @!%p0 add.u64 %d7, %d7, 99;
        mov.b32 %r1, 5; @%p0 ld.local.s8 %r1, [%d7+4]; st.global.u32 [%own+16], %r1;"""
    data = np.full(8, -1, np.int32)
    run(assembled(kernel(STACK + body)), data, blocks=3, threads=4, resident=1)
    assert (data[:4].view(np.uint8) == POISON).all()
    assert data[4:].tolist() == [-2, -2, -2, 5]


def test_an_array_that_nvrtc_puts_in_local_memory():
    ptx = compile_cuda("""KERNEL tally(int* data) {
        int counts[64] = {}, *row = data + 50 * threadIdx.x;
        for (int i = 0; i < 50; i++) row[i] = counts[row[i]]++;
    }""")
    data = np.random.default_rng(1).integers(0, 64, (40, 50), np.int32)
    expected = np.tril(data[:, :, None] == data[:, None, :], -1).sum(axis=2)
    assert "ld.local" in ptx
    run(ptx, data, name="tally", threads=40)
    assert (data == expected).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.local.u32 %r0, [%d7+20];", "out-of-bounds access to 4 bytes at local"),
        ("ld.local.u64 %d0, [%d7+16];", "out-of-bounds access to 8 bytes at local"),
        ("st.local.u8 [%d7+-1], 0;", "out-of-bounds.*local"),
        ("st.local.u32 [%own], 0;", "out-of-bounds.*local"),
        ("ld.global.u32 %r0, [%d7];", "out-of-bounds"),
        ("st.local.u32 [%d7+2], 0;", "misaligned"),
        ("ld.local.v4.u32 {%r0, %r1, %r2, %r3}, [%d7];", "misaligned"),
    ],
)
def test_planted_bug(body, message):
    with pytest.raises(SimulationError, match=message):
        run(assembled(kernel(STACK + body)), np.zeros(32, np.uint32))
