"""What has been pickled opens whole, in this version and every later one."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.holders import holders, others, others_used, used
from tests.support.processes import run_python
from tracejit import auto, scalar
from tracejit._typed.arrays import pickling
from tracejit.auto import ad

SAMPLE = Path(__file__).with_name("version_1.pickle")  # Of `arrays()`. Never write it again.
GPU_SAMPLE = SAMPLE.with_name("version_1_gpu.pickle")  # Of `holders(cuda.ad)`. Likewise.
HOLDERS_SAMPLE = SAMPLE.with_name("version_1_holders.pickle")  # With `others()`. Likewise.
FLAT = "Bool Int8 UInt8 Int16 UInt16 Int32 UInt32 Int64 UInt64 Float16 Float32 Float64"


class Radiance(auto.Float):
    def __init__(self, unit, *values):
        super().__init__(*values)
        self.unit = unit


def arrays():
    return [
        *[getattr(auto, name)(np.array([0, 1, 100])) for name in FLAT.split()],
        ad.Float(np.nan, -0.0, np.inf, 1e-45),
        auto.UInt64(2**64 - 1),
        auto.Float(),
        tj.zeros(auto.Int32, 3),
        auto.Array3f([1, 2], 3, [4, 5]),
        auto.Array1i([[1, 2]]),
        auto.Array0f(),
        auto.ArrayXu([1, 2], [3, 4]),
        auto.ArrayXf(),
        ad.Matrix2f64([1, [2, 3]], [4, 5]),
        auto.Complex2f([1, 2], -1),
        auto.Quaternion4f16(1, 2, 3, 4),
        tj.uint32_array_t(auto.Array22f)([1, 2], [3, 4]),
        ad.TensorXf(np.arange(6).reshape(2, 1, 3)),
        auto.TensorXb(True),
        tj.zeros(auto.TensorXi, (2, 0)),
        scalar.Array3f(1, 2, 3),
        scalar.ArrayXi(1, 2),
        scalar.Matrix2f(1, 2, 3, 4),
        scalar.TensorXf([[1], [2]]),
        xp.asarray([[1, 2j], [3, 4]]).T,
        xp.asarray(True),
    ]


def assert_same(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert type(a) is type(b) and a.shape == b.shape
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_every_kind_of_array_comes_back(protocol):
    assert_same(pickle.loads(pickle.dumps(arrays(), protocol)), arrays())


@pytest.mark.only("cpu")
def test_the_stored_sample_still_loads():
    assert_same(pickle.loads(SAMPLE.read_bytes()), arrays())


@pytest.mark.only("cpu")
def test_the_stored_holders_carry_on():
    first, second = pickle.loads(HOLDERS_SAMPLE.read_bytes())
    np.testing.assert_allclose(
        used(tj.llvm.ad, *first), used(tj.llvm.ad, *holders(tj.llvm.ad)), 1e-5
    )
    np.testing.assert_allclose(others_used(*second), others_used(*others()), 1e-3)


@pytest.mark.only("cpu")
def test_a_pickle_names_nothing_that_could_move():
    operations = pickletools.genops(pickle.dumps((arrays(), holders(tj.llvm.ad), others()), 2))
    names = {name for op, name, _ in operations if op.name == "GLOBAL" and "tracejit" in name}
    public = {"", ".numpy", ".opt", ".random", ".llvm.ad", ".scalar"}
    assert {name.split()[0].removeprefix("tracejit") for name in names} == public


@pytest.mark.only("cpu")
def test_a_subclass_keeps_its_type_and_attributes():
    back = pickle.loads(pickle.dumps(Radiance("W", 1, 2)))
    assert (type(back), back.unit, list(back)) == (Radiance, "W", [1, 2])


def test_only_values_are_stored():
    x = ad.Float(1, 2)
    tj.enable_grad(x)
    back = pickle.loads(pickle.dumps(x * x))
    assert list(back) == [1, 4] and not tj.grad_enabled(back)


def test_generators_and_textures_carry_on():
    things = auto.PCG32(3), tj.rng(seed=5), auto.Texture1f([[1], [3]])

    def used(pcg, generator, texture):
        return [pcg.next_uint32(), generator.random(auto.Float, 2), *texture.eval([0.4])]

    used(*things)
    assert_same(used(*pickle.loads(pickle.dumps(things))), used(*things))


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", 2)
        data = pickle.dumps(auto.Float(1))
    with pytest.raises(pickle.UnpicklingError, match=r"version 2 of the format.* reads version 1"):
        pickle.loads(data)


@pytest.mark.only("simulator")
def test_arrays_from_a_gpu_open_where_there_is_none(tmp_path):
    (tmp_path / "saved").write_bytes(pickle.dumps(ad.Array2f([1, 2], 3)))
    code = f"""
        import pickle
        x = pickle.load(open({str(tmp_path / "saved")!r}, "rb"))
        print(type(x) is tj.llvm.ad.Array2f, x.numpy().tolist())
    """
    output = run_python(code, activate=False, CUDA_VISIBLE_DEVICES="")
    assert output == "True [[1.0, 2.0], [3.0, 3.0]]\n"


@pytest.mark.only("simulator")
def test_holders_of_arrays_from_a_gpu_open_where_there_is_none(tmp_path):
    (tmp_path / "saved").write_bytes(pickle.dumps(holders(tj.cuda.ad), 2))
    code = f"""
        import pickle
        from tests.support.holders import holders, used
        import tracejit.llvm.ad as types
        fresh = holders(types)
        wanted = used(types, *fresh)
        for path in {[str(tmp_path / "saved"), str(GPU_SAMPLE)]}:
            things = pickle.load(open(path, "rb"))
            assert list(map(type, things)) == list(map(type, fresh))
            np.testing.assert_allclose(used(types, *things), wanted, 1e-6)
        print("same")
    """
    assert run_python(code, activate=False, CUDA_VISIBLE_DEVICES="") == "same\n"


@pytest.mark.only("simulator", "gpu")
def test_holders_of_arrays_stay_on_a_gpu_where_there_is_one():
    things = pickle.loads(GPU_SAMPLE.read_bytes())
    np.testing.assert_allclose(used(tj.cuda.ad, *things), used(tj.cuda.ad, *holders(tj.cuda.ad)))
