"""Sharing a GPU with a library that has a stream of its own.

The stand-in driver runs a stream only when something waits for it, so a missing order gives wrong
values every time.
"""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support import devices
from tracejit._typed.arrays import dlpack
from tracejit.auto import Array3f, Float, TensorXf
from tracejit.runtime.cuda import CUDA, memory
from tracejit.runtime.cuda.driver import check

pytestmark = pytest.mark.only("simulator")
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ROW = VALUES[0, 1]
has_versions = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class Neighbour:
    def __init__(self):
        self.stream = int(self.call("cuStreamCreate", 1))

    def call(self, name, *arguments):
        with CUDA.card as cuda:
            return check(getattr(cuda, name)(*arguments), name)

    def read(self, address, count):
        values = np.empty(count, np.float32)
        self.call("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes, self.stream)
        return values

    def write(self, address, values):
        self.call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, self.stream)

    def array(self, base, view, protocol):
        """A view of `base` on the GPU, whose values are still on their way."""
        address = int(self.call("cuMemAlloc", base.nbytes))
        self.write(address, base)
        start = address + view.ctypes.data - base.ctypes.data
        elements = dlpack.Memory(start, view.shape, view.strides, view.dtype.name, (2, 0), None)
        return protocol(self, elements), address


class ByDlpack:
    def __init__(self, library, elements):
        self._library, self._elements = library, elements

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version):
        event = self._library.call("cuEventCreate", 0)
        self._library.call("cuEventRecord", event, self._library.stream)
        self._library.call("cuStreamWaitEvent", stream, event, 0)
        return dlpack.pack(self._elements, False, max_version)


class ByInterface:
    def __init__(self, library, elements):
        self.__cuda_array_interface__ = elements.interface(True) | {"stream": library.stream}


@pytest.fixture
def neighbour():
    return Neighbour()


def opened(capsule):
    """The address, the device and the flags, read by their offsets in dlpack.h."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = repr(capsule).split('"')[1].encode()
    start, flags = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name), None
    if name == b"dltensor_versioned":
        (flags,), start = struct.unpack("Q", ctypes.string_at(start + 24, 8)), start + 32
    address, kind, index, offset = struct.unpack("Qii24xQ", ctypes.string_at(start, 48))
    return address + offset, (kind, index), flags


@pytest.mark.parametrize(("copy", "flags"), [(None, 1), (True, 2)])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_an_export_orders_the_streams_and_does_not_wait(neighbour, copy, flags, version):
    x, driver = Float(ROW) * 2, devices.stand_in()
    waits = driver.waits
    capsule = x.__dlpack__(stream=neighbour.stream, max_version=version, copy=copy)
    assert driver.waits == waits
    address, device, found = opened(capsule)
    assert (device, found) == ((2, 0), flags if version and has_versions else None)
    np.testing.assert_array_equal(neighbour.read(address, 4), ROW * 2)
    assert (address == x.__cuda_array_interface__["data"][0]) == (not copy)


def test_an_empty_array_has_no_address():
    assert opened(Float().__dlpack__())[0] == 0


def test_no_stream_means_the_default_one_and_minus_one_none(neighbour):
    for stream, is_ordered in ((None, True), (-1, False)):
        neighbour.stream, capsule = 1, (Float(ROW) + 1).__dlpack__(stream=stream)
        assert np.array_equal(neighbour.read(opened(capsule)[0], 4), ROW + 1) == is_ordered


def test_memory_is_not_reused_while_the_consumer_has_work_queued(neighbour, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_RETURNED", 3)
    kept = int(neighbour.call("cuMemAlloc", 16 * 12))
    addresses = set()
    for step in range(12):
        capsule = (Float(ROW) + step).__dlpack__(stream=neighbour.stream)
        addresses.add(address := opened(capsule)[0])
        neighbour.call("cuMemcpyDtoDAsync", kept + 16 * step, address, 16, neighbour.stream)
        del capsule
        assert tj.sum(Float(ROW) * 0).item() == 0
    np.testing.assert_array_equal(neighbour.read(kept, 48), (ROW + np.c_[:12]).ravel())
    assert len(addresses) < 12


def test_the_interface_describes_a_view(neighbour):
    view = xp.asarray(VALUES)[1, :, 1::2]
    found = view.__cuda_array_interface__
    wanted = {"version": 3, "shape": (3, 2), "strides": (16, 8), "typestr": "<f4"}
    assert wanted.items() <= found.items() and found["data"][1]
    neighbour.call("cuStreamSynchronize", found["stream"])
    np.testing.assert_array_equal(neighbour.read(found["data"][0], 11), np.arange(13, 24))
    assert Float().__cuda_array_interface__["data"][0] == 0
    assert not hasattr(tj.llvm.Array3f(1), "__cuda_array_interface__")


@pytest.mark.parametrize("cls", [Float, TensorXf, Array3f])
def test_what_the_interface_showed_lasts_as_long_as_the_handle(neighbour, cls):
    x = cls(ROW[:3])
    first = x.__cuda_array_interface__
    assert x.__cuda_array_interface__ == first
    x += 1
    second = x.__cuda_array_interface__
    tj.flush_malloc_cache()
    for found, wanted in ((first, ROW[:3]), (second, ROW[:3] + 1)):
        np.testing.assert_array_equal(neighbour.read(found["data"][0], 3), wanted)


VIEWS = {
    "whole": lambda x: x,
    "unaligned": lambda x: x.ravel()[1:],
    "turned": lambda x: x.transpose(2, 0, 1)[::-2, :, 1:],
    "broadcast": lambda x: np.broadcast_to(x[0, :, :1], (2, 3, 5)),
    "number": lambda x: x[1, 1, 1, ...],
    "complex": lambda x: x.view(np.complex64)[:, ::2].T,
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("protocol", [ByDlpack, ByInterface])
@pytest.mark.parametrize("name", VIEWS)
def test_an_import_is_a_copy_in_the_order_of_both_streams(neighbour, name, protocol):
    wanted, calls = VIEWS[name](VALUES), devices.stand_in().calls
    theirs, address = neighbour.array(VALUES, wanted, protocol)
    downloads = calls["cuMemcpyDtoHAsync"]
    x = xp.from_dlpack(theirs)
    assert x.device == "cuda" and calls["cuMemcpyDtoHAsync"] == downloads
    neighbour.write(address, VALUES * 0)
    neighbour.call("cuStreamSynchronize", neighbour.stream)
    assert x.shape == wanted.shape
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("protocol", [ByDlpack, ByInterface])
def test_constructors_of_either_device_take_it(neighbour, protocol):
    for cls in (Array3f, tj.llvm.Array3f, tj.llvm.TensorXi):
        theirs, _ = neighbour.array(VALUES, VALUES[0], protocol)
        np.testing.assert_array_equal(cls(theirs), VALUES[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [({"mask": 1}, "mask"), ({"stream": 0}, "stream is 0"), ({"strides": (3,)}, "whole elements")],
)
def test_an_interface_that_cannot_be_followed_is_refused(neighbour, change, words):
    theirs, _ = neighbour.array(VALUES, ROW, ByInterface)
    theirs.__cuda_array_interface__ |= change
    with pytest.raises(BufferError, match=words):
        Float(theirs)


def test_another_cards_array_comes_through_the_host():
    class Elsewhere:
        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, max_version, dl_device):
            assert dl_device == (1, 0)
            return ROW.__dlpack__()

    np.testing.assert_array_equal(Float(Elsewhere()), ROW)


def test_an_interface_on_another_card_cannot_be_ordered(neighbour, monkeypatch):
    driver = devices.stand_in()
    theirs, address = neighbour.array(VALUES, ROW, ByInterface)
    monkeypatch.setattr(driver.allocations[address], "context", SimpleNamespace(device=1))
    theirs.__cuda_array_interface__["stream"] = 1
    with pytest.raises(BufferError, match="on GPU 1, and tracejit uses GPU 0"):
        Float(theirs)


def test_pytorch_exports_from_a_card_that_it_has_not_selected(torch, monkeypatch):
    selected = [0]

    class OnTheSecond(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

        def __dlpack__(self, **options):
            assert selected[-1] == 1
            return ROW.__dlpack__()

    def select(index):
        selected.append(index)
        return selected[-2]

    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, select)
    np.testing.assert_array_equal(Float(torch.zeros(4).as_subclass(OnTheSecond)), ROW)
    assert selected == [0, 1, 0]
