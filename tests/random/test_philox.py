import copy

import numpy as np
import pytest

import tracejit as tj
from tests.support.generators import philox
from tracejit import auto, scalar
from tracejit.auto import Bool, Float, Philox4x32, UInt32

SEED = 0x0123_4567_89AB_CDEF
KINDS = ["uint32x4", "uint64x2", "float16x4", "float32x4", "float64x2"]
KINDS += [f"{kind}_normal" for kind in KINDS[2:]]


def expected(kind, words):
    wide = [words[0] + (words[1] << 32), words[2] + (words[3] << 32)]
    if "int" in kind:
        return wide if "64" in kind else words
    u = [(x >> 12) / 2**52 for x in wide] if "64" in kind else [(x >> 9) / 2**23 for x in words]
    if "normal" not in kind:
        return np.array(u, kind[:7]).tolist()
    pairs = [(u[1], u[0])] if "64" in kind else [(u[0], u[2]), (u[1], u[3])]
    points = [np.sqrt(-2 * np.log1p(-tail)) * np.exp(2j * np.pi * turn) for turn, tail in pairs]
    return pytest.approx(np.array(points).view(float), abs=20 * float(np.finfo(kind[:7]).eps))


def test_the_reference_gives_the_published_numbers():
    assert philox(0, [0] * 4, rounds=10) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("types", [auto, scalar], ids=["arrays", "numbers"])
def test_every_draw_follows_the_reference(types):
    rng = types.Philox4x32(SEED, 3 if types is scalar else UInt32(3, 4), 5, 2**32 - 1)
    draws = [getattr(rng, f"next_{kind}")() for kind in KINDS]
    tj.eval(draws)
    for step, (kind, draw) in enumerate(zip(KINDS, draws, strict=True)):
        assert draw.numpy().dtype == kind.split("x")[0]
        for lane, values in enumerate(draw.numpy().reshape(len(draw), -1).T):
            assert values.tolist() == expected(kind, philox(SEED, [3 + lane, 5, 2**32 - 1, step]))


def test_masks_rounds_and_copies():
    rng = Philox4x32(SEED, UInt32(1, 2), iterations=10)
    twin = copy.copy(rng)
    rng.next_float32x4(Bool(True, False))
    assert list(rng.counter[3]) == [1, 0]
    wanted = [philox(SEED, [1, 0, 0, 1], 10), philox(SEED, [2, 0, 0, 0], 10)]
    assert tj.copy(rng).next_uint32x4().numpy().T.tolist() == wanted
    assert list(twin.counter[3]) == [0]
    twin.counter = rng.counter
    assert twin.next_uint32x4().numpy().T.tolist() == wanted and list(rng.counter[3]) == [1, 0]


@pytest.mark.only("cpu")
def test_bad_input_raises():
    with pytest.raises(TypeError, match="the seed must hold integers"):
        Philox4x32(Float(1), 0)
    with pytest.raises(ValueError, match="iterations is 0"):
        Philox4x32(1, 0, iterations=0)
    with pytest.raises(ValueError, match="sizes"):
        Philox4x32(1, UInt32(1, 2), UInt32(1, 2, 3))
