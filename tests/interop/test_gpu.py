"""Sharing a GPU with a library that has a stream of its own.

The stand-in driver runs a stream only when something waits for it, so a missing order gives wrong
values every time. On a card, the stream that must go first is kept busy.
"""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support import devices
from tests.support.streams import Calls, keep_busy
from tracejit._typed.arrays import dlpack, exporting
from tracejit.auto import Array3f, Float, TensorXf
from tracejit.runtime.cuda import CUDA, memory
from tracejit.runtime.cuda.driver import check

pytestmark = pytest.mark.only("simulator", "gpu")
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ROW = VALUES[0, 1]
has_versions = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class Neighbour:
    def __init__(self):
        self.stream = int(self.call("cuStreamCreate", 1))
        self._addresses, self._sources = [], []
        self._ballast_size, self._fills = (2**28, 200) if devices.name() == "gpu" else (4, 1)
        self._ballast = self.allocate(self._ballast_size)

    def close(self):
        self.call("cuCtxSynchronize")
        for address in self._addresses:
            self.call("cuMemFree", address)
        self.call("cuStreamDestroy", self.stream)

    def allocate(self, size):
        self._addresses.append(int(self.call("cuMemAlloc", size)))
        return self._addresses[-1]

    def keep_busy(self):
        for _ in range(self._fills):
            self.call("cuMemsetD8Async", self._ballast, 0, self._ballast_size, self.stream)

    def call(self, name, *arguments):
        with CUDA.card as cuda:
            return check(getattr(cuda, name)(*arguments), name)

    def read(self, address, count, stream=None):
        values, stream = np.empty(count, np.float32), stream or self.stream
        self.call("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes, stream)
        self.call("cuStreamSynchronize", stream)
        return values

    def write(self, address, values):
        self._sources.append(values)
        self.call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, self.stream)

    def array(self, base, view, protocol):
        """A view of `base` on the GPU, whose values are still on their way."""
        address, staged = self.allocate(base.nbytes), self.allocate(base.nbytes)
        self.write(address, base * 0)
        self.write(staged, base)
        self.keep_busy()
        self.call("cuMemcpyDtoDAsync", address, staged, base.nbytes, self.stream)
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
    yield (neighbour := Neighbour())
    neighbour.close()


def late_double(copy=None):
    """`ROW * 2`, whose kernel must queue. Other values were in its memory before."""
    source = Float(ROW)
    (Float(-1 - ROW) * 2).__dlpack__(copy=copy)
    keep_busy()
    return source * 2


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
def test_an_export_orders_the_streams_and_does_not_wait(
    neighbour, monkeypatch, copy, flags, version
):
    tj.flush_malloc_cache()  # Or the memory of earlier exports could be due for its wait.
    x, calls = late_double(copy), Calls(monkeypatch)
    capsule = x.__dlpack__(stream=neighbour.stream, max_version=version, copy=copy)
    assert not calls.waits
    address, device, found = opened(capsule)
    assert (device, found) == ((2, 0), flags if version and has_versions else None)
    np.testing.assert_array_equal(neighbour.read(address, 4), ROW * 2)
    assert (address == opened(x.__dlpack__())[0]) == (not copy)


def test_an_empty_array_has_no_address():
    assert opened(Float().__dlpack__())[0] == 0


def test_no_stream_means_the_default_one_and_minus_one_none(neighbour, monkeypatch):
    capsule = late_double().__dlpack__(stream=None)
    np.testing.assert_array_equal(neighbour.read(opened(capsule)[0], 4, stream=1), ROW * 2)
    counts = Calls(monkeypatch).counts
    Float(ROW).__dlpack__(stream=-1)
    assert not counts["cuStreamWaitEvent"]


def test_memory_is_not_reused_while_the_consumer_has_work_queued(neighbour, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_RETURNED", 3)
    kept = neighbour.allocate(16 * 12)
    addresses = set()
    for step in range(12):
        capsule = (Float(ROW) + step).__dlpack__(stream=neighbour.stream)
        addresses.add(address := opened(capsule)[0])
        neighbour.keep_busy()
        neighbour.call("cuMemcpyDtoDAsync", kept + 16 * step, address, 16, neighbour.stream)
        del capsule
        assert tj.sum(Float(ROW) * 0).item() == 0
    np.testing.assert_array_equal(neighbour.read(kept, 48), (ROW + np.c_[:12]).ravel())
    assert len(addresses) < 12


def test_the_interface_describes_a_writable_copy_of_a_view(neighbour):
    view = xp.asarray(VALUES)[1, :, 1::2]
    found = view.__cuda_array_interface__
    wanted = {"version": 3, "shape": (3, 2), "strides": None, "typestr": "<f4", "stream": None}
    assert wanted.items() <= found.items() and found["data"][1] is False
    np.testing.assert_array_equal(neighbour.read(found["data"][0], 6), VALUES[1, :, 1::2].ravel())
    assert Float().__cuda_array_interface__["data"][0] == 0
    assert not hasattr(tj.llvm.Array3f(1), "__cuda_array_interface__")


@pytest.mark.parametrize("cls", [Float, TensorXf, Array3f])
def test_what_the_interface_showed_lasts_as_long_as_the_handle(neighbour, cls):
    x = cls(ROW[:3])
    first = x.__cuda_array_interface__
    x += 1
    second = x.__cuda_array_interface__
    tj.flush_malloc_cache()
    for found, wanted in ((first, ROW[:3]), (second, ROW[:3] + 1)):
        np.testing.assert_array_equal(neighbour.read(found["data"][0], 3), wanted)


@pytest.mark.parametrize("make", [Float, TensorXf, xp.asarray])
def test_a_write_through_the_interface_reaches_no_array_and_no_other_consumer(neighbour, make):
    x = make(ROW)
    twin, pending = x.copy() if make is xp.asarray else make(x), x * 2
    earlier, written = (x.__cuda_array_interface__["data"][0] for _ in range(2))
    neighbour.write(written, ROW * 0)
    assert not neighbour.read(written, 4).any()
    for address in (earlier, x.__cuda_array_interface__["data"][0]):
        np.testing.assert_array_equal(neighbour.read(address, 4), ROW)
    np.testing.assert_array_equal(list(map(np.asarray, (x, twin, pending))), [ROW, ROW, ROW * 2])


def test_the_interface_needs_no_wait_from_its_consumer(neighbour):
    x = late_double(copy=True)
    np.testing.assert_array_equal(neighbour.read(x.__cuda_array_interface__["data"][0], 4), ROW * 2)


def test_copies_that_pile_up_behind_the_interface_warn(monkeypatch):
    monkeypatch.setattr(exporting, "_MANY_BYTES", 10 * ROW.nbytes)
    x = Float(ROW)
    assert len({x.__cuda_array_interface__["data"] for _ in range(10)}) == 10
    with pytest.warns(RuntimeWarning, match="piling up.*from_dlpack"):
        assert x.__cuda_array_interface__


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
def test_an_import_is_a_copy_in_the_order_of_both_streams(neighbour, monkeypatch, name, protocol):
    wanted, calls = VIEWS[name](VALUES), Calls(monkeypatch).counts
    theirs, address = neighbour.array(VALUES, wanted, protocol)
    x = xp.from_dlpack(theirs)
    assert x.device == "cuda" and not calls["cuMemcpyDtoHAsync"]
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


@pytest.mark.only("simulator")
def test_an_interface_on_another_card_cannot_be_ordered(neighbour, monkeypatch):
    driver = devices.stand_in()
    theirs, address = neighbour.array(VALUES, ROW, ByInterface)
    monkeypatch.setattr(driver.allocations[address], "context", SimpleNamespace(device=1))
    theirs.__cuda_array_interface__["stream"] = 1
    with pytest.raises(BufferError, match="on GPU 1, and tracejit uses GPU 0"):
        Float(theirs)


@pytest.mark.only("simulator")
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
