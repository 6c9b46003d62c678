"""Planted bugs. The assembler accepts each program that runs here, and the simulator must not."""

import numpy as np
import pytest

from tests.simulator.toolchain import assembled, kernel, run
from tools.simulator import Memory, Module, SimulationError

# Gives each of 64 threads a cell at %r7 that holds its number. %p1 is odd; %p2 is the first warp.
SETUP = """.shared .align 16 .b8 cells[256]; .shared .align 4 .b8 spare[4];
    mov.u32 %r7, cells; mad.lo.u32 %r7, %thread, 4, %r7;
    st.shared.u32 [%r7], %thread; bar.sync 0;
    and.b32 %r1, %thread, 1; setp.eq.u32 %p1, %r1, 1; setp.lt.u32 %p2, %thread, 32;
    setp.eq.u32 %p3, %thread, 0;
"""
SPIN = "$spin: {} %r0, [%data]; setp.eq.u32 %p0, %r0, 0; @%p0 bra $spin;"
WAKE_LATE = """@%p2 bra $spin; mov.b32 %r0, 0;
    $delay: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 9999; @%p0 bra $delay;
    st.relaxed.gpu.global.u32 [%data], 1; ret;
"""

BUGS = [
    ("ld.global.u32 %r0, [%own+4];", "out-of-bounds.*offset 256 from"),
    ("st.global.u8 [%own+-1], 0;", "out-of-bounds.*offset -1 from"),
    ("mov.u64 %d0, 0; red.global.add.u32 [%d0], 1;", "out-of-bounds"),
    ("ld.shared.u32 %r0, [%r7+4];", "out-of-bounds.*shared"),
    ("ld.shared.u64 %d0, [cells+-8];", "out-of-bounds.*shared"),
    ("cvt.u64.u32 %d0, %r7; ld.global.u32 %r0, [%d0];", "out-of-bounds"),
    ("red.global.add.u32 [%data+2], 1;", "misaligned"),
    ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%data+8];", "misaligned access to 16 bytes"),
    ("ld.shared.v2.u32 {%r0, %r1}, [cells+4];", "misaligned"),
    ("@%p1 mov.b32 %r2, 0; add.u32 %r0, %r2, 1;", "never wrote: %r2"),
    ("@%p1 mov.pred %p0, 0; @%p0 ret;", "guard register that this lane never wrote"),
    ("@%p1 mov.b32 %r2, 0; match.any.sync.b32 %r0, %r2, -1;", "never wrote: %r2"),
    ("@%p1 mov.b32 %r2, 0; shfl.sync.idx.b32 %r0, %r2, 4, 31, -1;", "lane 4, which never wrote"),
    ("@%p1 shfl.sync.idx.b32 %r0, %r1, 4, 31, 0xaaaaaaaa;", "lane 4, which is outside"),
    ("@%p1 ret; shfl.sync.down.b32 %r0, %r1, 1, 31, -1;", "has exited"),
    ("ld.shared.u32 %r0, [spare];", "this block never wrote"),
    ("red.shared.add.u32 [spare], 1;", "this block never wrote"),
    ("@%p3 st.shared.u8 [spare], 1; bar.sync 0; ld.shared.u16 %h0, [spare];", "never wrote"),
    ("vote.sync.ballot.b32 %r0, %p1, 0xffff;", "outside its member mask"),
    ("@%p1 bra.uni $end; add.u32 %r1, %r1, 1; $end:", "bra.uni is not uniform"),
    ("@%p2 bra $other; bar.sync 0; ret; $other: bar.sync 0;", "different barriers"),
    ("@%p1 bar.warp.sync -1; bar.sync 0;", "deadlock"),
    ("selp.b32 %r2, -1, 0x55555557, %p1; bar.warp.sync %r2;", "deadlock"),
    ("@%p1 vote.sync.any.pred %p0, %p1, -1; @!%p1 vote.sync.all.pred %p0, %p1, -1;", "deadlock"),
    ("st.shared.u32 [cells], 1;", "race.*plain write"),
    ("@%p3 st.shared.u32 [%r7+4], 1; @%p1 ld.shared.u32 %r0, [%r7];", "race"),
    ("ld.shared.u32 %r0, [cells]; bar.warp.sync -1; @%p3 st.shared.u32 [cells], 1;", "race"),
    ("red.shared.add.u32 [cells], 1; @%p3 ld.shared.u32 %r0, [cells];", "race"),
    ("@%p3 st.shared.u8 [cells+3], 1; ld.volatile.shared.u32 %r0, [cells];", "race"),
    (
        "@%p3 st.shared.u32 [%r7+4], 1; vote.sync.any.pred %p0, %p1, -1; ld.shared.u32 %r0, [%r7];",
        "race",
    ),
    (
        "@%p3 st.shared.u32 [%r7+4], 1; selp.b32 %r2, 0xaaaaaaaa, 0x55555555, %p1;"
        "bar.warp.sync %r2; ld.shared.u32 %r0, [%r7];",
        "race",
    ),
    ("ld.global.nc.u32 %r0, [%own]; st.global.u32 [%own], %r0;", "ld.global.nc of an allocation"),
    ("red.global.add.u32 [%own], 1; ld.global.nc.u32 %r0, [%own];", "ld.global.nc"),
    ("div.u32 %r0, 1, %r1;", "division by zero"),
    ("rem.s32 %r0, 1, %r1;", "division by zero"),
    ("abs.s32 %r0, 0x80000000;", "abs of the lowest number"),
    (SPIN.format("ld.relaxed.gpu.global.u32"), "livelock"),
    ("@!%p3 ret;" + SPIN.format("ld.global.u32"), "livelock"),
]


def launch(body, **options):
    return run(assembled(kernel(SETUP + body)), np.zeros(64, np.uint32), threads=64, **options)


@pytest.mark.parametrize(("body", "message"), BUGS, ids=[message for _, message in BUGS])
def test_planted_bug(body, message):
    for seed in range(1 if message == "livelock" else 5):
        with pytest.raises(SimulationError, match=message):
            launch(body, seed=seed)


@pytest.mark.parametrize(
    "body",
    [
        WAKE_LATE + SPIN.format("ld.relaxed.gpu.global.u32"),
        "ld.shared.u32 %r0, [cells]; ld.volatile.shared.u32 %r0, [cells];",
        "red.shared.add.u32 [cells], 1; ld.relaxed.cta.shared.u32 %r0, [cells];",
        "st.volatile.shared.u32 [cells], %thread;",
        "@%p1 div.u32 %r0, 1, %r1;",
    ],
)
def test_a_near_miss_is_no_fault(body):
    launch(body, blocks=3)


def test_a_spin_on_a_weak_load_misses_the_store():
    with pytest.raises(SimulationError, match="livelock"):
        launch(WAKE_LATE + SPIN.format("ld.global.u32"))


def test_an_endless_loop_is_given_up():
    with pytest.raises(SimulationError, match="livelock"):
        launch("$again: bra $again;")


def test_a_block_inherits_nothing_from_the_one_before():
    first = "@%p3 atom.global.add.u32 %r2, [%data], 1; @!%p3 ret; setp.eq.u32 %p0, %r2, 0;"
    for body in (
        "@%p0 mov.b32 %r3, 1; add.u32 %r0, %r3, 1;",
        "@%p0 st.shared.u32 [spare], 1; ld.shared.u32 %r0, [spare];",
    ):
        launch(first + body)
        with pytest.raises(SimulationError, match="never wrote"):
            launch(first + body, blocks=2, resident=1)


def test_a_fault_says_where_it_happened():
    ptx = kernel("""mov.u32 %r0, %ctaid.x; // A comment.
        mad.lo.u32 %r0, %r0, 64, %thread; sub.u32 %r0, %r0, 169;
        div.u32 %r0, 1, %r0;""")
    line = 1 + next(number for number, text in enumerate(ptx.split("\n")) if "div" in text)
    with pytest.raises(SimulationError) as caught:
        run(assembled(ptx), np.zeros(1), blocks=4, threads=64, seed=7)
    assert str(caught.value).splitlines() == [
        "integer division by zero",
        f"  at line {line}: div.u32 %r0, 1, %r0;",
        "  in main, block 2, thread 41, seed 7",
    ]


def test_use_after_free():
    memory = Memory()
    entry = Module(assembled(kernel("st.global.u32 [%own], 1;")), memory).entries["main"]
    address = memory.allocate(128)
    memory.free(address)
    memory.allocate(128)
    with pytest.raises(SimulationError, match="use after free"):
        entry.launch(1, 32, [address.to_bytes(8, "little")])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("sin.approx.f32 %r0, %r0;", "unknown opcode"),
        ("add.rn.ftz.f32 %r0, %r0, %r0;", "unknown opcode"),
        ("add.s8 %h0, %h0, 1;", "unknown opcode"),
        ("cvt.f32.u32 %r0, %r0;", "unknown opcode"),
        ("min.NaN.f64 %d0, %d0, %d0;", "unknown opcode"),
        ("setp.lt.b32 %p0, %r0, 1;", "unknown opcode"),
        ("ld.global.u32.u32 %r0, [%own];", "unknown opcode"),
        ("ld.relaxed.global.u32 %r0, [%own];", "unknown opcode"),
        ("ld.shared.nc.u32 %r0, [%own];", "unknown opcode"),
        ("red.global.min.f32 [%own], %r0;", "unknown opcode"),
        ("red.shared.add.v2.f32 [%own], {%r0, %r1};", "unknown opcode"),
        ("add.u32 %r0, %r1;", "takes 3 operands"),
        ("bar.sync %r0;", "a barrier is a literal"),
        ("add.u32 %r8, %r0, 1;", "%r8 is not"),
        ("shl.b64 %d0, %d0, %d1;", r"%d1 is \.b64, not \.u32"),
        ("add.f32 %r0, %r0, 1;", "cannot have the type"),
        ("mov.u32 %tid.x, 1;", "can be written"),
        ("ld.global.v4.u32 {%r0, %r1}, [%own];", "should have 4 elements"),
        ("ld.param.u64 %d0, [data+8];", "out-of-bounds"),
        (".local .b8 stack[2] = {1, 2};", "unknown directive"),
        ("red.local.add.u32 [%own], 1;", "unknown opcode"),
        ("ld.relaxed.gpu.local.u32 %r0, [%own];", "unknown opcode"),
        (".local .b8 stack[8]; ld.shared.u8 %h0, [stack];", "another state space"),
    ],
)
def test_what_is_not_understood_is_refused(statement, message):
    with pytest.raises(SimulationError, match=message) as caught:
        Module(kernel(statement), Memory())
    assert str(caught.value).endswith(f"line 15: {statement}")
