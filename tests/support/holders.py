"""Objects that hold arrays, for the tests of pickles."""

import numpy as np

import tracejit as tj
from tracejit.opt import Adam, GradScaler


def holders(types):
    """Of one `ad` module, and each used once."""
    opt, scaler = Adam(types.Float(0.25), {"x": types.Array2f([1, 2], 3)}), GradScaler(4)
    texture = types.Texture2f(np.arange(4).reshape(2, 2, 1), wrap_mode=tj.WrapMode.Repeat)
    things = texture, tj.rng(seed=5), types.PCG32(3), types.Philox4x32(7, [1, 2]), opt, scaler
    used(types, *things)
    return things


def used(types, texture, generator, pcg, philox, opt, scaler):
    """Moves each on, and gives the results."""
    tj.backward(scaler.scale(opt["x"] * opt["x"]))
    scaler.step(opt)
    results = [
        texture.eval(types.Array2f([0.4, 1.1], 0.3)),
        generator.random(types.Float, 2),
        pcg.next_uint32(),
        philox.next_uint32x4(),
        opt["x"],
    ]
    assert {type(x).__module__ for x in results} == {types.__name__}
    return np.concatenate([np.ravel(x) for x in results], dtype=float)
