"""Photons in short, unequal loops: rejection sampling, Newton's method and Russian roulette.

Each starts from a disc, meets a rippled surface, and leaves some energy in a film at each bounce.
A step returns the film's total, and its sum of squares.
"""

SIDE = 128


def build(dr, T, scale=1.0):
    Float, UInt32, Bool = T.Float, T.UInt32, T.Bool
    count = max(64, round(2**20 * scale))

    def in_disc(rng):
        def draw(rng, x, y):
            return rng, 2 * rng.next_float32() - 1, 2 * rng.next_float32() - 1

        state = rng, dr.ones(Float, count), dr.ones(Float, count)
        return dr.while_loop(state, lambda _, x, y: x * x + y * y > 1, draw)

    def depth_below(x, y):
        """Where t = 1 + 0.1 sin(5 x t) cos(3 y)."""
        height = 0.1 * dr.cos(3 * y)

        def improve(t, _):
            sine, cosine = dr.sincos(5 * x * t)
            change = (t - 1 - height * sine) / (1 - 5 * x * height * cosine)
            return t - change, dr.abs(change)

        state = dr.ones(Float, count), dr.ones(Float, count)
        return dr.while_loop(state, lambda _, change: change > 1e-4, improve)[0]

    def step():
        rng, x, y = in_disc(T.PCG32(count))
        t, film = depth_below(x, y), dr.zeros(Float, SIDE * SIDE)

        def bounce(rng, _, x, y):
            column, row = (UInt32(dr.clip(z * 0.4 + 0.5, 0, 0.999) * SIDE) for z in (x, y))
            dr.scatter_add(film, 1 / count, row * SIDE + column)
            return rng, rng.next_float32() < 0.4, 0.7 * y + 0.1, -0.7 * x

        dr.while_loop((rng, dr.ones(Bool, count), x * t, y * t), lambda _, on, *__: on, bounce)
        numbers = [dr.sum(film), dr.sum(dr.square(film))]
        dr.eval(numbers)
        return [x[0] for x in numbers]

    return step
