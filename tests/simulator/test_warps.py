"""Collectives, divergence and barriers in programs that are correct."""

import numpy as np
import pytest

from tests.simulator.toolchain import assembled, kernel, run

LANES = np.arange(32)
SPLIT = "and.b32 %r1, %thread, 1; setp.eq.u32 %p1, %r1, 1;"


def results(body, threads=32, **options):
    """What each thread leaves in `%r0`."""
    data = np.zeros(threads, np.uint32)
    run(assembled(kernel(f"{body}\nst.global.b32 [%own], %r0;")), data, threads=threads, **options)
    return data


@pytest.mark.parametrize("width", [8, 32])
def test_shuffles(width):
    place, segment = LANES % width, (32 - width) << 8
    for mode, clamp, source, valid in [
        ("idx", 31, LANES - place + 3, True),
        ("up", 0, LANES - 3, place >= 3),
        ("down", 31, LANES + 3, place + 3 < width),
        ("bfly", 31, LANES ^ 3, True),
    ]:
        body = f"""mov.b32 %r0, %thread;
            shfl.sync.{mode}.b32 %r0|%p0, %r0, 3, {segment | clamp}, -1;
            @!%p0 add.u32 %r0, %r0, 100;"""
        assert (results(body) == np.where(valid, source, LANES + 100)).all(), mode


def test_only_the_source_of_a_shuffle_needs_a_value():
    body = f"{SPLIT} @%p1 mov.b32 %r2, 7; shfl.sync.idx.b32 %r0, %r2, 5, 31, 0xffffffff;"
    assert (results(body) == 7).all()


@pytest.mark.parametrize(
    ("instruction", "even", "odd"),
    [
        ("vote.sync.ballot.b32 %r0, !%p1, -1", 0x55555, 0x55555),
        ("vote.sync.any.pred %p2, %p1, -1; selp.b32 %r0, 1, 0, %p2", 1, 1),
        ("vote.sync.all.pred %p2, %p1, %r2; selp.b32 %r0, 1, 0, %p2", 0, 1),
        ("vote.sync.uni.pred %p2, %p1, %r2; selp.b32 %r0, 1, 0, %p2", 1, 1),
        ("mov.b64 %d0, {%r3, %r1}; match.any.sync.b64 %r0, %d0, -1", 0x55555, 0xAAAAA),
        ("match.all.sync.b32 %r0, %r1, -1", 0, 0),
        ("match.all.sync.b32 %r0|%p2, %r1, %r2; @!%p2 exit", 0x55555, 0xAAAAA),
        ("redux.sync.add.u32 %r0, %thread, %r2", 90, 100),
        ("sub.s32 %r3, %thread, 1; redux.sync.max.s32 %r0, %r3, %r2", 17, 18),
        ("sub.s32 %r3, %thread, 1; redux.sync.min.u32 %r0, %r3, %r2", 1, 0),
    ],
)
def test_collectives_leave_out_lanes_that_exit(instruction, even, odd):
    body = f"""{SPLIT} selp.b32 %r2, 0xaaaaaaaa, 0x55555555, %p1; mov.b32 %r3, 9;
        setp.ge.u32 %p0, %thread, 20; @%p0 bra $leave;
        {instruction}; bra $store;
        $leave: ret;
        $store:"""
    for seed in range(4):
        assert results(body, seed=seed).tolist() == [even, odd] * 10 + [0] * 12


def test_lanes_can_meet_at_different_instructions():
    body = f"""{SPLIT} add.u32 %r2, %thread, 100; @%p1 bra $odd;
        shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1; bra $end;
        $odd: shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;
        $end:"""
    assert (results(body) == np.where(LANES % 2, LANES - 1, LANES + 101)).all()


def test_lane_masks():
    relations = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
    for name, relation in (relations | {"ge": np.greater_equal}).items():
        expected = (relation(LANES, LANES[:, None]) << LANES).sum(axis=1)
        assert (results(f"mov.u32 %r0, %lanemask_{name};", 64) == np.tile(expected, 2)).all()


def test_lanes_sometimes_reconverge_and_sometimes_do_not():
    body = f"{SPLIT} @%p1 bra $join; add.u32 %r1, %r1, 1; $join: activemask.b32 %r0;"
    assert set(results(body, 1024).tolist()) == {0xFFFFFFFF, 0x55555555, 0xAAAAAAAA}


def test_a_uniform_loop_may_hold_a_divergent_branch():
    body = f"""{SPLIT} mov.b32 %r0, 0;
        $loop: @%p1 bra $join; add.u32 %r1, %r1, 1;
        $join: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 50; @%p0 bra.uni $loop;"""
    assert (results(body, 1024, blocks=4) == 50).all()


def test_lanes_take_turns_in_any_order():
    tickets = [
        results("atom.global.add.u32 %r0, [%data], 1; bar.warp.sync -1;", seed=seed)
        for seed in range(8)
    ]
    assert all(sorted(order) == list(LANES) for order in tickets)
    assert len({order.argmin() for order in tickets}) > 2
    store = "st.global.u32 [%data], %thread; bar.warp.sync -1; ld.global.u32 %r0, [%data];"
    assert len({results(f"{store} bar.warp.sync -1;", seed=seed)[0] for seed in range(8)}) > 2


@pytest.mark.parametrize(
    ("barrier", "partner"),
    [
        ("bar.sync 0", 32),
        ("bar.warp.sync -1", 1),
        ("and.b32 %r4, %thread, 30; shl.b32 %r4, 3, %r4; bar.warp.sync %r4", 1),
    ],
)
def test_barriers_order_shared_memory(barrier, partner):
    body = f""".shared .b8 cells[64];
        mov.u64 %d0, cells; cvt.u64.u32 %d1, %thread; add.u64 %d2, %d0, %d1;
        xor.b64 %d1, %d1, {partner}; add.u64 %d1, %d0, %d1; cvta.shared.u64 %d1, %d1;
        st.shared.u8 [%d2], %thread; {barrier};
        ld.u8 %r0, [%d1]; {barrier};
        st.shared.u8 [%d2], 0;"""
    assert (results(body, 64, blocks=9) == np.arange(64) ^ partner).all()


def test_threads_that_exit_do_not_hold_up_a_barrier():
    body = """setp.ge.u32 %p0, %thread, 40; @%p0 bra $leave;
        bar.sync 0; mov.b32 %r0, 1; bra $store;
        $leave: exit;
        $store:"""
    assert results(body, 96, blocks=9).sum() == 40


def test_a_long_computation_is_no_livelock():
    body = """mov.b32 %r0, 0; setp.lt.u32 %p1, %thread, 32; @%p1 bra $work;
        $wait: ld.relaxed.gpu.global.u32 %r0, [%data]; setp.eq.u32 %p0, %r0, 0; @%p0 bra $wait;
        bra $end;
        $work: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 1000000; @%p0 bra $work;
        $end:"""
    assert (results(body, 33) == 1000000).all()
