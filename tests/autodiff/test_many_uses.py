"""However many uses an element has, and however they come about, its gradient counts them all."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tests.support.differences import inputs
from tracejit import functional
from tracejit.auto import ad

USES = 3000  # A float16 stops counting at 2,048.
# Once a float32 has the first, it rounds each of the others away.
FIRST, OTHERS = 2.0**24, 0.75


def lanes(count=USES):
    return tj.arange(ad.UInt, count)


def first(x, lane):
    return tj.gather(type(x), x, lane & 0)


def in_a_loop(term, turns, width=1):
    def body(turn, total):
        return turn + 1, total + ad.Float64(term(turn))

    return tj.while_loop((tj.zeros(ad.UInt, width), ad.Float64(0)), lambda n, _: n < turns, body)[1]


def weighted(y, use):
    """Each use is worth 1 in float16. In float32, see `FIRST`."""
    return y if tj.is_half_v(y) else y * tj.select(use == 0, FIRST, OTHERS)


def expected(cls):
    return USES if cls is ad.Float16 else FIRST + OTHERS * (USES - 1)


def in_branches(x):
    lane = lanes()
    return tj.if_stmt(
        (lane,), lane < USES, lambda n: weighted(first(x, n), n), lambda _: type(x)(0)
    )


def in_nested_loops(x):
    return in_a_loop(lambda i: in_a_loop(lambda j: weighted(first(x, j), i + j), 1), USES)


def sparse(x):
    table = tj.gather(type(x), x, tj.minimum(lanes(2**17), 3))
    return weighted(first(table, lanes()), lanes())


def from_a_texture(x):
    texture = (ad.Texture1f16 if tj.is_half_v(x) else ad.Texture1f)(tj.tensor_t(x)(x, (4, 1)))
    return weighted(type(x)(texture.eval(tj.full(ad.Float, 0.125, USES))[0]), lanes())


SPREADS = {
    "elements": lambda x: weighted(first(x, lanes()), lanes()),
    "rows": lambda x: weighted(
        tj.gather(ad.Array2f16 if tj.is_half_v(x) else ad.Array2f, x, lanes() & 0).x, lanes()
    ),
    "sparse": sparse,
    "texture": from_a_texture,
    "branches": in_branches,
    "gather in a loop": lambda x: in_a_loop(lambda n: weighted(first(x, n), n), USES),
    "captured by a loop": lambda x: in_a_loop(lambda n: weighted(x, n), USES, 4)[0:1],
    "nested loops": in_nested_loops,
}


@pytest.mark.parametrize("cls", [ad.Float16, ad.Float])
@pytest.mark.parametrize("how", SPREADS)
def test_uses_by_lanes_and_turns(how, cls):
    x = inputs([1, 2, 3, 4], cls=cls)
    tj.backward(SPREADS[how](x))
    assert type(x.grad) is cls
    assert_allclose(x.grad.numpy().astype(float), [expected(cls), 0, 0, 0], 1e-6)


@pytest.mark.parametrize(
    "spread",
    [
        lambda x: xp.broadcast_to(x, (USES, 2)),
        lambda x: xp.tile(x, USES),
        lambda x: xp.repeat(x, USES),
        lambda x: xp.repeat(x, xp.asarray([USES, USES])),
        lambda x: xp.pad(x, USES - 1, mode="wrap"),
        lambda x: xp.pad(x, USES - 1, mode="edge"),
        lambda x: xp.take(x, xp.arange(2 * USES) % 2),
        lambda x: xp.cumsum(xp.pad(x[:, None], ((0, 0), (0, USES - 1))), axis=1),
        lambda x: xp.ones((USES, 2), xp.float16) @ x,
        lambda x: (x / 64)[xp.arange(128 * USES) % 2],  # On the way, it is beyond float16.
    ],
)
def test_uses_in_numpy(spread):
    gradient = functional.grad(lambda x: xp.sum(spread(x)))(xp.ones(2, xp.float16))
    assert gradient.tolist() == [USES, USES]


@pytest.mark.parametrize(("cls", "large", "count"), [(ad.Float16, 2048, 8), (ad.Float, FIRST, 200)])
def test_uses_by_operations(cls, large, count):
    x = inputs([1, 2], cls=cls)
    tj.backward([*[x * 1 for _ in range(count)], x * large])
    assert_allclose(x.grad.numpy(), large + count, 0, 0 if cls is ad.Float16 else 64)


@pytest.mark.parametrize("cls", [ad.Float16, ad.Float])
def test_backward_inside_a_symbolic_body(cls):
    source = inputs([1, 2], cls=cls)
    x, single = source * 1, inputs([3], cls=cls)

    def body(turn):
        tj.backward(weighted(first(x, turn) + single, turn))
        return (turn + 1,)

    tj.while_loop((ad.UInt(0),), lambda turn: turn < USES, body)
    assert_allclose([*source.grad, *single.grad], [expected(cls), 0, expected(cls)], 1e-6)


def test_a_gradient_cannot_be_read_while_a_symbolic_body_adds_to_it():
    x = inputs([1, 2])

    def body(turn, seen):
        tj.backward(first(x, turn))
        return turn + 1, seen + x.grad

    with pytest.raises(RuntimeError, match="scatters"):
        tj.while_loop((ad.UInt(0), ad.Float(0)), lambda turn, _: turn < 3, body)
    assert list(x.grad) == [0, 0]


@pytest.mark.parametrize("is_inside", [False, True])
def test_uses_by_the_turns_of_an_evaluated_loop(is_inside):
    x = inputs([1, 2], cls=ad.Float16)

    def body(turn, total):
        term = first(x, turn) * tj.select((turn == 0) | (turn == 9), ad.Float16(1024), 0.5)
        if is_inside:
            tj.backward(term)
        return turn + 1, total if is_inside else total + term

    state = ad.UInt(0), ad.Float16(0)
    total = tj.while_loop(state, lambda turn, _: turn < 10, body, mode="evaluated")[1]
    if not is_inside:
        tj.backward(total)
    assert list(x.grad) == [2052, 0]


def test_state_that_every_turn_uses():
    x = inputs([1], cls=ad.Float16)
    state = tj.while_loop(
        (ad.UInt(0), x, ad.Float(0)),
        lambda turn, *_: turn < USES,
        lambda turn, y, total: (turn + 1, y + 1, total + y),
    )
    tj.backward(state[2])
    assert list(x.grad) == [USES]


@pytest.mark.only("cpu")
def test_a_million_lanes_read_one_element_of_a_large_table():
    x = inputs(np.ones(2**18, np.float32))
    tj.backward(first(x, lanes(10**6)) * 0.1)
    assert x.grad[0] == pytest.approx(1e5, 1e-6)


def test_a_sparse_gradient_keeps_what_it_does_not_touch():
    x, index = inputs(np.ones(2**16)), np.arange(100) ** 2 % 7 * 9000
    tj.backward([tj.gather(ad.Float, x, index), tj.gather(ad.Array2f, x, index // 2).y, 3 * x])
    counts = np.bincount([*index, *index + 1], minlength=2**16)
    assert_array_equal(x.grad.numpy(), counts + 3)


def test_the_tangents_of_many_ties_are_averaged():
    def largest(x):
        target = ad.Float16(0)
        tj.scatter_reduce(tj.ReduceOp.Max, target, x, lanes() & 0)
        return target, tj.max(x)

    tangents = functional.jvp(largest, [tj.ones(ad.Float16, USES)], [64])[1]
    assert [list(x) for x in tangents] == [[64], [64]]
