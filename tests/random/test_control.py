"""Generators inside loops and branches give what they would give line by line."""

import pytest

import tracejit as tj
from tests.support.generators import Pcg, philox
from tracejit.auto import PCG32, Float, Philox4x32, UInt32, UInt64

TURNS = [0, 3, 1, 5]


def reference_pcg(lane):
    return iter(Pcg(lane=lane).next, None)


def reference_philox(lane):
    return (philox(7, [lane, 0, 0, step])[0] for step in range(99))


def reference_rng(lane):
    return (philox(7, [step, lane, 0, 0])[3] for step in range(99))


KINDS = {
    "PCG32": (lambda: PCG32(4), lambda rng: rng.next_uint32(), reference_pcg),
    "Philox4x32": (
        lambda: Philox4x32(7, UInt32(0, 1, 2, 3)),
        lambda rng: rng.next_uint32x4().x,
        reference_philox,
    ),
    "rng": (lambda: tj.rng(UInt64(7)), lambda rng: rng.integers(UInt32, 4, 2**32), reference_rng),
}


def drawn_in_a_loop(rng, draw, mode=None):
    """The generator afterwards, and the sum of each lane's draws."""
    turns = UInt32(TURNS)
    return tj.while_loop(
        (rng, UInt32(0), UInt32(0)),
        lambda rng, total, i: i < turns,
        lambda rng, total, i: (rng, total + UInt32(draw(rng)), i + 1),
        mode=mode,
    )[:2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["symbolic", "evaluated"])
def test_each_lane_advances_when_it_draws(kind, mode):
    make, draw, reference = KINDS[kind]
    rng, total = drawn_in_a_loop(make(), draw, mode)
    branch = tj.if_stmt((rng,), UInt32(TURNS) > 2, draw, lambda rng: UInt32(0), mode=mode)
    after = draw(rng)
    tj.eval(total, branch, after)
    for lane, count in enumerate(TURNS):
        stream = reference(lane)
        assert total[lane] == sum(next(stream) for _ in range(count)) % 2**32
        assert branch[lane] == (next(stream) if count > 2 else 0)
        assert after[lane] == next(stream)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("kind", KINDS)
def test_one_that_is_left_out_of_the_state_advances_by_lane(kind):
    make, draw, reference = KINDS[kind]
    rng = make()
    total, after = drawn_in_a_loop(None, lambda _: draw(rng))[1], draw(rng)
    for lane, count in enumerate(TURNS):
        stream = reference(lane)
        assert total[lane] == sum(next(stream) for _ in range(count)) % 2**32
        assert after[lane] == next(stream)


def test_bounded_draws_and_skips_nest_in_a_loop():
    def draw(rng):
        rng += UInt32(0, 1, 2, 3)
        return rng.next_uint32_bounded(2**31 + 1)

    _, total = drawn_in_a_loop(PCG32(4), draw)
    for lane, count in enumerate(TURNS):
        reference, wanted = Pcg(lane=lane), 0
        for _ in range(count):
            for _ in range(lane):
                reference.next()
            wanted += reference.below(2**31 + 1, 32)
        assert total[lane] == wanted % 2**32


def test_a_draw_of_another_size_goes_on_from_the_furthest_lane():
    rng = tj.rng(7)
    rng.random(Float, 1)
    rng, _ = drawn_in_a_loop(rng, lambda rng: rng.random(Float, 4))
    assert list(rng.integers(UInt32, 2, 2**32)) == [philox(7, [6, i, 0, 0])[3] for i in (0, 1)]


@pytest.mark.only("cpu")
def test_python_numbers_are_never_drawn_or_counted_in_symbolic_code():
    for rng, cls in ((tj.rng(7), Float), (tj.rng(UInt64(7)), float)):
        with pytest.raises(RuntimeError, match="would repeat"):
            drawn_in_a_loop(rng, lambda rng, cls=cls: rng.random(cls, 1))
        assert rng.integers(UInt32, 1, 2**32)[0] == next(reference_rng(0))
