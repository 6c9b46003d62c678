"""Arrays to and from NumPy, PyTorch and JAX."""

import gc

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tracejit import scalar
from tracejit.auto.ad import Array3f, Bool, Complex2f, Float, Int, Matrix2f, TensorXf, UInt32

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
ROW = VALUES[0, 0]
# Each with what it holds.
ARRAYS = {
    "flat": (lambda: Float(ROW), ROW),
    "pending": (lambda: Float(ROW) * 2, ROW * 2),
    "constant": (lambda: tj.full(Int, 7, 3), np.full(3, 7, np.int32)),
    "empty": (lambda: tj.zeros(TensorXf, (0, 3)), np.zeros((0, 3), np.float32)),
    "mask": (lambda: Bool(ROW > -4), ROW > -4),
    "tensor": (lambda: TensorXf(VALUES), VALUES),
    "number": (lambda: TensorXf(3), np.float32(3)),
    "vector": (lambda: Array3f(Float(ROW), 1, 2), np.stack([ROW, ROW * 0 + 1, ROW * 0 + 2])),
    "matrix": (lambda: Matrix2f(VALUES[:, :2]), VALUES[:, :2]),
    "complex": (lambda: Complex2f(Float(ROW), 1), ROW + np.complex64(1j)),
    "scalar": (lambda: scalar.Array3f(1, 2, 3), np.float32([1, 2, 3])),
    "scalar complex": (lambda: scalar.Complex2f(1, 2), np.complex64(1 + 2j)),
    "view": (lambda: xp.asarray(VALUES)[:, 1:, ::2].T, VALUES[:, 1:, ::2].T),
    "reversed": (lambda: xp.asarray(VALUES * 1j)[::-1, 0], VALUES[::-1, 0] * np.complex64(1j)),
    "lazy part": (lambda: xp.arange(2**40, dtype=xp.float32)[1:3], np.float32([1, 2])),
}
each_array = pytest.mark.parametrize("name", ARRAYS)


def same(found, wanted):
    found = found.cpu() if hasattr(found, "cpu") else found
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(found, wanted)


class Old:
    """A producer from before version 1 of DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


@each_array
def test_arrays_go_to_torch_and_back(torch, name):
    make, wanted = ARRAYS[name]
    x = make()
    same(x.torch(), wanted)
    same((xp.from_dlpack if isinstance(x, xp.ndarray) else type(x))(x.torch()), wanted)


@each_array
def test_arrays_go_to_jax_and_back(jax, name):
    make, wanted = ARRAYS[name]
    x = make()
    same(x.jax(), wanted)
    same((xp.from_dlpack if isinstance(x, xp.ndarray) else type(x))(x.jax()), wanted)


@pytest.mark.only("cpu")
@each_array
def test_dlpack_and_memview_show_the_values(name):
    make, wanted = ARRAYS[name]
    same(np.from_dlpack(make()), wanted)
    view = make().memview()
    assert view.readonly
    same(view, wanted)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "i8", "u8", "f2", "f8", "c16"])
def test_every_type_keeps_its_values(torch, dtype):
    values = np.arange(3).astype(dtype)
    same(xp.asarray(values).torch(), values)
    same(xp.from_dlpack(Old(values)), values)


@pytest.mark.only("cpu")
def test_shared_memory_outlives_the_array_and_is_never_written(jax):
    x = Float(ROW) + 1
    shared, immutable = np.from_dlpack(x), jax.numpy.from_dlpack(x)
    assert shared.ctypes.data == immutable.unsafe_buffer_pointer() == np.asarray(x).ctypes.data
    assert np.shares_memory(shared, x.memview()) and not shared.flags.writeable
    tj.scatter(x, 9, UInt32(0))
    assert x[0] == 9
    del x
    gc.collect()
    tj.eval([Float(ROW) * 0 for _ in range(4)])
    same(shared, ROW + 1)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("way", ["method", "from_dlpack", "as_tensor", "asarray"])
def test_what_torch_writes_reaches_no_array(torch, way):
    x = Float(ROW)
    copy, pending = Float(x), x * 2
    tensor = x.torch() if way == "method" else getattr(torch, way)(x)
    tensor += 100
    same(tensor, ROW + 100)
    same(x, ROW), same(copy, ROW), same(pending, ROW * 2)


@pytest.mark.only("cpu")
def test_torch_shares_when_told_to(torch):
    x = TensorXf(VALUES)
    assert torch.from_dlpack(x, copy=False).data_ptr() == np.asarray(x).ctypes.data
    for apart in (Array3f(1, 2, 3), xp.asarray(ROW)[::-1]):
        with pytest.raises(BufferError, match="Leave copy=False out"):
            torch.from_dlpack(apart, copy=False)


def test_a_pending_array_is_computed_straight_into_the_tensor(torch, launches):
    x = Float(ROW)
    tj.sqrt(x * x).torch()
    assert len(launches()) == 1


def test_constructors_copy_whatever_the_strides(torch):
    source = torch.tensor(VALUES)
    made = [
        (TensorXf(source.permute(2, 0, 1)[1::2]), VALUES.transpose(2, 0, 1)[1::2]),
        (TensorXf(source, flip_axes=True), VALUES.T),
        (Float(source[1, :, 2]), VALUES[1, :, 2]),
        (Float(source[0, 0, 1].expand(3)), VALUES[0, 0, [1, 1, 1]]),
        (Int(source[0, 0] / 2), (ROW / 2).astype(np.int32)),
        (Array3f(source[0].T, flip_axes=True), VALUES[0]),
        (Array3f(source[0, 0], source[0, 1], source[0, 2]), VALUES[0]),
        (scalar.Array3f(*source[0, :, 0]), VALUES[0, :, 0]),
        (Float(source.bfloat16()[1, :, 1]), VALUES[1, :, 1]),
        (xp.from_dlpack((source * 1j).mT), (VALUES * np.complex64(1j)).swapaxes(1, 2)),
    ]
    source.zero_()
    for found, wanted in made:
        same(found, wanted)


def test_a_tensor_is_read_for_what_it_means(torch):
    z = torch.tensor([1 + 2j])
    same(Complex2f(z.conj()), np.complex64([1 - 2j]))
    same(Float(z.conj().imag), np.float32([-2]))
    same(Float(torch._efficientzerotensor(2)), np.zeros(2, np.float32))


def test_a_gradient_is_not_dropped_in_silence(torch):
    weights = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"Float\(\).*detach.*wrap"):
        Float(weights)
    with torch.no_grad():
        same(Float(weights), np.ones(2, np.float32))


def test_what_does_not_fit_is_explained(torch):
    with pytest.raises(TypeError, match=r"shape \(2, 3, 4\).*ravel"):
        Float(torch.tensor(VALUES))
    with pytest.raises(TypeError, match="flip_axes"):
        Array3f(torch.zeros(5, 3))
    with pytest.raises(TypeError, match="Complex2f"):
        TensorXf(torch.tensor([1j]))
    with pytest.raises(TypeError, match="tracejit lacks"):
        Float(torch.zeros(2, dtype=torch.float8_e5m2))
    with pytest.raises(BufferError, match="no unused DLPack capsule"):
        Float(type("Broken", (Old,), {"__dlpack__": lambda self: 3})(None))
    with pytest.raises(BufferError, match="dl_device"):
        Float(1).__dlpack__(dl_device=(10, 0))
    with pytest.raises(ValueError, match="stream"):
        Float(1).__dlpack__(stream=0)


def test_an_array_from_a_bad_index_is_not_exported():
    with pytest.raises(IndexError, match="index 7"):
        tj.gather(Float, Float(ROW), UInt32(0, 7)).__dlpack__()


def test_a_frozen_function_never_keeps_a_tensor(torch):
    weights = torch.ones(2)
    frozen = tj.freeze(lambda x: x * Float(weights))
    with pytest.warns(RuntimeWarning, match="which is a torch.Tensor"):
        frozen(Float(1, 2))
    weights += 1
    assert list(frozen(Float(1, 2))) == [2, 4]


def test_the_machinery_loads_late_and_capsules_may_outlive_the_interpreter():
    run_python("""
        assert not [x for x in sys.modules if x.endswith(("dlpack", "exporting", ".interop"))]
        unused = [Float(1, 2).__dlpack__(max_version=v) for v in (None, (1, 0))]
        assert not {"torch", "jax"} & set(sys.modules)
    """)
