"""Objects that hold arrays, for the tests of pickles."""

import numpy as np

import tracejit as tj
from tracejit.opt import SGD, Adam, AdamW, GradScaler, Muon, RMSProp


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


def others():
    """Every other optimiser, mode and scalar holder."""
    types, texels = tj.llvm.ad, np.arange(4).reshape(2, 2, 1)
    kinds = SGD, RMSProp, AdamW, Muon
    optimisers = [kind(0.25, params={"x": types.TensorXf([[1, 2], [4, 3]])}) for kind in kinds]
    textures = [
        module.Texture2f(texels, filter_mode=filter_mode, wrap_mode=wrap_mode)
        for module in (types, tj.scalar)
        for filter_mode in tj.FilterMode
        for wrap_mode in tj.WrapMode
    ]
    things = optimisers, textures, tj.scalar.PCG32(initstate=3), tj.scalar.Philox4x32(7, 1)
    others_used(*things)
    return things


def others_used(optimisers, textures, pcg, philox):
    for opt in optimisers:
        tj.backward(opt["x"] * opt["x"])
        opt.step()
    results = [opt["x"] for opt in optimisers] + [x.eval([1.3, 0.4]) for x in textures]
    results += [pcg.next_uint32(), philox.next_uint32x4()]
    return np.concatenate([np.ravel(x) for x in results], dtype=float)
